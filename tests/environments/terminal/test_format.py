"""Each part of Harbor's format, at work on both back ends."""

from pathlib import Path

import pytest

from shellcamp import InputError, load_tasks
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, grade, paid
from tests.support.tasks import REWARD, passes_if, write_task

pytestmark = pytest.mark.heavy


def built(*lines):
    return {"environment/Dockerfile": "\n".join(["FROM base:1", *lines, ""])}


def scores(rollout):
    return {score.name: score.value for score in rollout.scores}


def test_agent_and_verifier_users(backend):
    config = {"agent": {"user": "nobody"}, "verifier": {"user": 1}}
    test = passes_if('[ "$(cat /tmp/who) $(whoami)" = "nobody daemon" ]')
    assert (
        grade(on=backend, solve="whoami > /tmp/who; touch /logs/agent/x", test=test, config=config).reward
        == 1
    )
    assert "agent.user = 'absent'" in grade(on=backend, config={"agent": {"user": "absent"}}).error


def test_the_images_settings_and_entrypoint(backend):
    entry = '#!/bin/sh\nsleep 0.3; echo "$FROM_IMAGE $OWN" > /tmp/entered\nexec "$@"\n'
    lines = ["COPY entry /entry", "RUN chmod +x /entry", "ENV FROM_IMAGE=a", "WORKDIR /srv", "USER nobody"]
    files = built(*lines, 'ENTRYPOINT ["/entry"]', 'CMD ["false"]') | {"environment/entry": entry}
    files["task.toml"] = "version = '1.0'\n[environment]\nallow_internet = false\nenv = {OWN = 'b'}"
    test = passes_if('[ "$(cat /tmp/seen)" = "a b nobody /srv" ]')
    rollout = grade(
        on=backend, solve="echo $(cat /tmp/entered) $(whoami) $PWD > /tmp/seen", test=test, files=files
    )
    assert rollout.reward == 1


@pytest.mark.slow_on_docker
def test_a_verifier_that_is_not_root_can_inspect_its_users_services(backend):
    config = {"agent": {"user": "nobody"}, "verifier": {"user": "nobody"}}
    test = passes_if("readlink /proc/$(cat /tmp/pid)/{exe,fd/0} && ! touch /x")
    assert grade(on=backend, solve="sleep 100 & echo $! > /tmp/pid", test=test, config=config).reward == 1


def test_the_images_own_health_check(backend):
    files = built("HEALTHCHECK --interval=5s CMD echo >> /tries && [ $(wc -l < /tries) -ge 3 ]")
    assert grade(on=backend, test=passes_if("[ $(wc -l < /tries) = 3 ]"), files=files).reward == 1


def test_an_entrypoint_that_ends_is_an_error(backend):
    rollout = grade(on=backend, files=built('ENTRYPOINT ["sh", "-c", "echo broken; exit 3"]'))
    assert rollout.reward is None and "ENTRYPOINT ended with 3: broken" in rollout.error


@pytest.mark.slow_on_docker
def test_host_variables_only_by_name(backend, monkeypatch):
    for name in ("GIVEN", "KEPT"):
        monkeypatch.setenv(name, name.lower())
    env = {"A": "${GIVEN}", "B": "${KEPT:-default}", "C": "x${KEPT}", "GIVEN": "${GIVEN}"}
    task = {
        "test": passes_if("""[ "$A $B $C $GIVEN$KEPT" = 'given default x${KEPT} given' ]"""),
        "config": {"environment": {"env": env}},
    }
    with pytest.raises(InputError, match="--allow-env GIVEN"):
        grade(on=backend, **task)
    assert grade(on=backend | {"sandbox__allow_env": ["GIVEN"]}, **task).reward == 1
    assert not any("given" in path.read_text() for path in Path("out").rglob("*.json"))


@pytest.mark.parametrize("open_phase", ["agent", "verifier"])
@pytest.mark.slow_on_docker("verifier")
def test_a_network_mode_for_one_phase(backend, outer_server, open_phase):
    fetch = f"curl -sm 5 {outer_server.url}"
    expected = "hello," if open_phase == "agent" else ",hello"
    test = passes_if(f'[ "$(cat got),$({fetch})" = {expected} ]')
    assert (
        grade(
            on=backend,
            solve=f"{fetch} > got; true",
            test=test,
            config={open_phase: {"network_mode": "public"}},
        ).reward
        == 1
    )


@pytest.mark.slow_on_docker
def test_the_health_check_holds_the_agent_back(backend):
    check = {"command": "echo >> tries; [ $(wc -l < tries) = 3 ]", "interval_sec": 0.05, "retries": 3}
    task = {"solve": "cp tries seen", "test": passes_if("[ $(wc -l < seen) = 3 ]")}
    assert grade(on=backend, config={"environment": {"healthcheck": check}}, **task).reward == 1
    on = backend | {"rollout__retries": 0}
    rollout = grade(on=on, config={"environment": {"healthcheck": check | {"retries": 2}}}, **task)
    assert (rollout.reward, rollout.error_kind) == (None, "setup")
    patient = check | {"retries": 1, "start_period_sec": 60, "start_interval_sec": 0.05}
    assert grade(on=on, config={"environment": {"healthcheck": patient}}, **task).reward == 1


def stepped(rewards, **config):
    files = {
        "instruction.md": None,
        "tests/test.sh": f"[ -f /tests/shared ] && cp /tests/value {REWARD}",
        "tests/shared": "",
    }
    for index, reward in enumerate(rewards):
        files[f"steps/s{index}/instruction.md"] = f"Step {index}."
        files[f"steps/s{index}/tests/value"] = str(reward)
    steps = [{"name": f"s{index}", "min_reward": 0.5} for index in range(len(rewards))]
    return {"files": files, "config": {"steps": steps} | config}


def test_steps_share_a_sandbox_and_each_has_its_own_files(backend):
    task = stepped([1, 0.5])
    task["config"]["steps"][1] |= {
        "verifier": {"env": {"WANT": "first given"}},
        "healthcheck": {"command": "[ -f log ]"},
    }
    task["files"] |= {
        "steps/s0/solution/solve.sh": "echo first > log",
        "steps/s1/workdir/setup.sh": "\ufeffcat input >> log\r\n",
        "steps/s1/workdir/input": "given\n",
        "steps/s1/solution/solve.sh": "ls /tests/* /logs/verifier/* >> log 2>/dev/null; true",
        "steps/s1/tests/test.sh": f'[ "$(echo $(cat log))" = "$WANT" ] && cp /tests/value {REWARD}',
    }
    assert scores(grade(on=backend, **task)) == {
        "reward": 0.75,
        "all_steps": 0.75,
        "s0/reward": 1,
        "s1/reward": 0.5,
    }


@pytest.mark.parametrize(
    ("rewards", "strategy", "reported", "trained"),
    [
        ([1, 0.25, 1], "mean", 0.625, 1.25 / 3),
        ([1, 0.5, 0.75], "final", 0.75, 0.75),
        ([0.25, 1], "final", 0.25, 0),
    ],
)
def test_stopping_early_earns_nothing_and_harbors_number_stands_beside(rewards, strategy, reported, trained):
    rollout = grade(**stepped(rewards, multi_step_reward_strategy=strategy))
    assert (rollout.verifier_reward, rollout.reward, *paid([rollout])) == pytest.approx(
        (reported, trained, trained)
    )


def test_each_step_is_a_conversation_with_its_own_clock(server):
    server.script = [call("sleep 30"), call("submit")]
    task = stepped([1, 1])
    task["config"]["steps"][0]["agent"] = {"timeout_sec": 1}
    rollout = grade("bash", {"model__name": "m", "model__base_url": server.url}, **task)
    assert [(turn.parent, turn.messages[-1].content) for turn in rollout.turns] == [
        (None, "Step 0."),
        (None, "Step 1."),
    ]
    assert rollout.reward == 1


def test_a_later_step_that_the_agent_left_unfit_ends_the_task():
    task = stepped([0.5, 1])
    task["config"]["steps"][1]["healthcheck"] = {"command": "[ -f absent ]", "retries": 1}
    assert scores(grade(**task)) == {"reward": 0.5, "all_steps": 0.25, "s0/reward": 0.5}
    assert grade("nop", **task).reward == 0.25
    task["config"]["multi_step_reward_strategy"] = "final"
    assert grade(**task).reward == 0


@pytest.mark.parametrize(("condition", "reward"), [("true", None), ("[ -e done ]", 0.25)])
def test_a_later_steps_failed_download_is_an_error_unless_the_agent_caused_it(condition, reward):
    task = stepped([0.5, 1])
    task["files"]["steps/s1/workdir/setup.sh"] = (
        f"if {condition}; then echo 'E: Failed to fetch x'; exit 1; fi"
    )
    assert grade(**task).reward == reward


SEPARATE = {"environment_mode": "separate"}


@pytest.mark.slow_on_docker
def test_a_separate_verifier_gets_only_the_artifacts(backend):
    solve = """
        rm src/old; mkdir -p src/deep/__pycache__; touch src/{new,a.pyc,deep/b.pyc,deep/__pycache__/c} stray
        echo x > /logs/artifacts/note; sleep 100 &"""
    found = "$(find /app /logs/artifacts -type f | sort | xargs)"
    test = passes_if(
        f'[ "{found}" = "/app/hooked /app/src/new /logs/artifacts/note" ] && ! pgrep -f "sleep 10[0]"'
    )
    artifacts = [
        {"source": "/app/src", "exclude": ["__pycache__", "*.pyc"]},
        {"source": "hooked", "destination": "h"},
        "/absent",
    ]
    config = {"artifacts": artifacts, "verifier": SEPARATE | {"collect": [{"command": "touch hooked"}]}}
    rollout = grade(on=backend, solve=solve, test=test, config=config, files={"environment/src/old": ""})
    assert rollout.reward == 1 and "/absent was not collected" in rollout.scores[0].explanation
    (saved,) = Path("out/artifacts").iterdir()
    assert sorted(str(path.relative_to(saved)) for path in saved.rglob("*") if path.is_file()) == [
        "app/src/new",
        "h",
        "logs/artifacts/note",
    ]


def test_a_separate_verifier_has_no_health_check_and_may_write_beside_its_artifacts():
    files = {"environment/up": "", "tests/Dockerfile": "FROM base:1\nCOPY test.sh /tests/"}
    config = {
        "artifacts": ["/out"],
        "verifier": SEPARATE | {"user": "nobody"},
        "environment": {"healthcheck": {"command": "[ -f up ]", "retries": 1}},
    }
    assert grade(solve="mkdir /out", test=passes_if("touch /out/new"), files=files, config=config).reward == 1


def test_a_separate_verifier_built_from_its_tests(backend):
    files = {"tests/Dockerfile": "FROM base:1\nCOPY test.sh /tests/\nRUN touch /mine\n", "tests/unused": ""}
    config = {
        "artifacts": ["/app/done"],
        "verifier": {"environment": {"env": {"OWN": "1"}, "allow_internet": False}},
    }
    test = passes_if("[[ -f /mine && -f /app/done && ! -f /tests/unused && $OWN = 1 ]]")
    assert grade(on=backend, test=test, files=files, config=config).reward == 1
    assert grade("nop", backend, test=test, files=files, config=config).reward == 0


def test_artifacts_that_are_links_or_point_outside(backend, tmp_path):
    (tmp_path / "secret").write_text("host")
    solve = f"""
        mkdir -p out/sub; echo mine > out/file; ln out/file out/hard; cd out; mkfifo pipe
        ln -s ../file sub/good; ln -s /tests/answer absolute; ln -s ../../tests/answer up; ln -s .. sub/top
        ln -s sub/top/../../tests/answer around
        ln -s /tests/answer /app/answer; ln -s {tmp_path}/secret /app/host"""
    found = "$(find . ! -type d | sort | xargs) $(cat out/sub/good out/hard | xargs)"
    test = passes_if(f'[ "{found}" = "./out/file ./out/hard ./out/sub/good ./out/sub/top mine mine" ]')
    config = {"artifacts": ["/app/out", "/app/answer", "/app/host"], "verifier": SEPARATE}
    assert grade(on=backend, solve=solve, test=test, config=config, files={"tests/answer": "42"}).reward == 1
    saved = tmp_path / "out/artifacts"
    assert all(path.resolve().is_relative_to(saved) for path in saved.rglob("*"))
    assert {path.read_text() for path in saved.rglob("*") if path.is_file()} == {"mine\n"}


def test_harborignore_filters_the_tests():
    files = {f"tests/{name}": "" for name in ("a.log", "sub/b.log", "sub/c.log", "cache/d")}
    files |= {"tests/.harborignore": "\ufeff*.log\r\ncache/\r\n", "tests/sub/.harborignore": "!c.log"}
    test = passes_if('[ "$(find /tests -type f | sort | xargs)" = "/tests/sub/c.log /tests/test.sh" ]')
    assert grade(test=test, files=files).reward == 1


def test_the_agent_is_told_of_skills_and_servers():
    servers = [{"name": "db", "url": "http://db:80/mcp"}]
    (task,) = load_tasks(
        write_task("t", config={"environment": {"skills_dir": "/skills", "mcp_servers": servers}})
    )
    assert "/skills" in task.instruction and "http://db:80/mcp" in task.instruction


@pytest.mark.slow_on_docker
def test_a_built_task_saved_on_windows_gives_the_same_rewards(backend):
    files = built("COPY make.sh /make.sh", "RUN bash /make.sh \\", "  && true") | {
        "environment/make.sh": "touch /made\ntrue\n"
    }
    folder = write_task("my tasks/one task", test=passes_if("[[ -f done && -f /made ]]"), files=files)
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (evaluate(folder, **backend).mean, evaluate(folder, "nop", "nop", **backend).mean) == (1, 0)
