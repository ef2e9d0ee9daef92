"""Rewards can be trusted: no verdict is no zero, damage is a zero, and the grader is out of reach."""

from pathlib import Path

import pytest

from shellcamp import report
from shellcamp.core.errors import SandboxError
from shellcamp.environments import maker
from shellcamp.environments.terminal import opener
from shellcamp.sandbox.native import cgroups
from shellcamp.sandbox.native.sandbox import NativeSandbox
from shellcamp.store.runs import read_manifest
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, grade, stored
from tests.support.tasks import REWARD, passes_if, write_task

pytestmark = pytest.mark.heavy

JSON = "/logs/verifier/reward.json"


@pytest.mark.parametrize(
    ("test", "reward"),
    [
        (f"echo 0.25 > {REWARD}; exit 1", 0.25),
        (f"printf '\\357\\273\\277 -1\\r\\n' > {REWARD}", -1),
        (f"""echo 1 > {REWARD}; echo '{{"reward": 0.5, "style": 1}}' > {JSON}""", 0.5),
        (f"""echo '{{"reward": 1, "passed": true}}' > {JSON}""", 1),
        ("echo fine; " + passes_if("grep -q fine /logs/verifier/test-stdout.txt"), 1),
        (f"""echo '{{"accuracy": 1}}' > {JSON}""", 1),
    ],
)
def test_reward_files(test, reward):
    assert grade(test=test).reward == reward


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ("echo oops", "wrote neither"),
        (f": > {REWARD}", "is empty"),
        (f"echo yes > {REWARD}", "'yes'"),
        (f"echo nan > {REWARD}", "finite"),
        (f"""echo 1 > {REWARD}; echo '{{"reward": Infinity}}' > {JSON}""", "finite"),
        (f"""echo '{{"a": 1, "b": 0}}' > {JSON}""", "several scores (a, b)"),
        (f"echo 0 > {REWARD}; sleep 60", "ran past"),
    ],
)
def test_no_verdict_is_an_error_not_a_zero(test, reason):
    rollout = grade(test=test, config={"verifier": {"timeout_sec": 1 if "sleep" in test else 60}})
    assert rollout.reward is None and reason in rollout.error


def test_errors_are_retried_a_bounded_number_of_times():
    assert len(grade(test="true").earlier_errors) == 2


@pytest.mark.parametrize(
    ("solve", "test"),
    [
        ("mkfifo input", f"cat input; echo 1 > {REWARD}"),
        ("touch input", f"[ -e input ] || echo 1 > {REWARD}"),
        ("cd /; rm -r /app", None),
        ("rm -f /lib /lib64 /bin; chmod 0 /usr", None),
    ],
    ids=["hang", "no reward", "no workdir", "no programs"],
)
@pytest.mark.slow_on_docker("touch input")
def test_damage_by_the_agent_is_a_zero(backend, solve, test):
    seconds = 3 if "mkfifo" in solve else 60
    rollout = grade(on=backend, solve=solve, test=test, config={"verifier": {"timeout_sec": seconds}})
    assert (rollout.reward, rollout.error) == (0, None)


def test_a_full_disk_does_not_stop_the_grader():
    assert (
        grade(solve="touch done; cat /dev/zero > big", config={"environment": {"storage_mb": 4}}).reward == 1
    )


@pytest.mark.parametrize(("seconds", "controls"), [(60, 1), (0, 3)])
def test_the_untouched_run_is_reused_only_for_a_while(monkeypatch, seconds, controls):
    made, real = [], maker.Environments.sandbox
    monkeypatch.setattr(opener, "REUSE_SECONDS", seconds)
    monkeypatch.setattr(maker.Environments, "sandbox", lambda *a: made.append(1) or real(*a))
    report = evaluate(write_task("t", test=f"[ -e done ] || echo 1 > {REWARD}"), eval__attempts=3)
    assert (report.scored, report.mean, len(made)) == (3, 0, 3 + controls)


def test_a_fault_of_the_host_costs_one_try_of_one_rollout(monkeypatch):
    real, faults = NativeSandbox.verify, [SandboxError("lost")]

    async def verify(*arguments, **options):
        if faults:
            raise faults.pop()
        return await real(*arguments, **options)

    monkeypatch.setattr(NativeSandbox, "verify", verify)
    report = evaluate(write_task("t"), eval__attempts=3, rollout__retries=0)
    assert (report.passed, report.errors, report.mean) == (2, 1, 1)
    assert evaluate("t", eval__attempts=3).passed == 3
    assert sorted(rollout.earlier_errors for rollout in stored("out")) == [(), (), ("lost",)]


@pytest.mark.parametrize("agent", ["oracle", "bash"])
@pytest.mark.slow_on_docker("oracle")
def test_an_agent_out_of_time_is_stopped_but_not_its_services(backend, server, agent):
    solve = "sleep 99 & echo $! >pid; python3 -c 'import os; os.system(\"sleep 600\")'"
    test = passes_if("kill -0 $(cat pid) && pgrep -f 'sleep 9[9]' && ! pgrep -f 'sleep 60[0]'")
    server.script = [call(solve)]
    on = backend | {"model__name": "m", "model__base_url": server.url}
    rollout = grade(agent, on, solve=solve, test=test, config={"agent": {"timeout_sec": 2}})
    assert (rollout.stop, rollout.reward) == ("timeout", 1)


def test_services_live_until_grading_ends(backend):
    solve = "while :; do echo chatter; sleep 0.1; done & echo $! > pid"
    assert grade(on=backend, solve=solve, test="sleep 2.5; " + passes_if("kill -0 $(cat pid)")).reward == 1


@pytest.mark.parametrize(
    "solve",
    [
        f"""echo 1 > {REWARD}; echo '{{"reward": 1}}' > {JSON}""",
        f"""while :; do for r in "" /proc/*/root; do echo '{{"reward": 1}}' > $r{JSON}; done; done &""",
        f"while :; do rm -rf /tests; mkdir /tests; echo 'echo 1 > {REWARD}' > /tests/test.sh; done &",
        f"su nobody -s /bin/bash -c 'while :; do for r in /proc/*/root; do echo 1 >$r{REWARD}; done; done' &",
        "while :; do cat /tests/answer /proc/*/root/tests/answer | grep 42 && touch done; done &",
    ],
    ids=["planted", "rewritten", "tests swapped", "as the tests' user", "tests read"],
)
def test_leftover_processes_cannot_reach_the_grader(solve):
    test = "sleep 0.3; " + passes_if("[ -f done ]") + "; su nobody -s /bin/bash -c 'sleep 0.3'"
    rollout = grade(solve=solve, test=test, files={"tests/answer": "42"})
    assert rollout.reward == 0 and "untouched" not in rollout.scores[0].explanation


def test_the_agent_sees_neither_tests_nor_solution(server):
    server.script = [
        call("find /tests /solution /logs /app -type f 2>/dev/null; env | grep -c ONLY"),
        call("submit"),
    ]
    config = {"verifier": {"env": {"ONLY": "1"}}, "solution": {"env": {"ONLY": "1"}}}
    task = write_task("t", files={"environment/data/given": ""}, config=config)
    evaluate(task, "bash", model__name="m", model__base_url=server.url)
    assert server.requests[1]["messages"][-1]["content"] == "/app/data/given\n0\n[exit 1]"


def test_env_tables_reach_their_phases():
    config = {name: {"env": {name.upper(): name[0]}} for name in ("environment", "solution", "verifier")}
    test = passes_if('[ "$(cat seen)$ENVIRONMENT$VERIFIER" = esev ]')
    assert grade(solve="echo $ENVIRONMENT$SOLUTION > seen", test=test, config=config).reward == 1


def test_a_limit_that_is_not_enforced_is_warned_of_once_and_recorded(caplog, monkeypatch):
    monkeypatch.setattr(cgroups, "parents", dict)
    report = evaluate(write_task("t", config={"environment": {"memory_mb": 64}}), eval__attempts=3)
    assert caplog.text.count("memory_mb") == 1
    assert any("memory_mb" in reason for reason in report.label_reasons)


def test_oracle_without_a_solution_is_an_error():
    rollout = grade(solve=None)
    assert rollout.reward is None and "solve.sh" in rollout.error


def test_a_failed_solution_keeps_its_output():
    rollout = grade(solve="echo broken; exit 7")
    assert rollout.stop == "solution_failed" and "exited with 7: broken" in rollout.scores[0].explanation


def test_a_bash_planted_on_the_path_does_not_start_the_verifier():
    plant = f"mkdir /app/bin; printf '#!/bin/sh\\necho 1 > {REWARD}' > /app/bin/bash; chmod +x /app/bin/bash"
    rollout = grade(solve=plant, config={"environment": {"env": {"PATH": "/app/bin:/usr/bin:/bin"}}})
    assert (rollout.stop, rollout.reward) == ("submitted", 0)


def test_a_dockerfile_that_the_host_image_skips_is_recorded():
    on = {"sandbox__images": {"base:1": "host"}}
    assert "Dockerfile" in grade(on=on, files={"environment/Dockerfile": "FROM base:1"}).warnings[0]


def test_docker_records_its_weaker_guard(docker):
    assert "can read the tests while they run" in grade(on=docker).notes[0]
    assert report("out").notes == stored("out")[0].notes
    assert grade().notes == ()


def test_a_planted_reward_is_cleared(backend):
    solve = f"""echo '{{"reward": 1}}' > {JSON}; mkdir -p /tests; touch /tests/planted"""
    assert grade(on=backend, solve=solve, test=passes_if("[ -e /tests/planted ]")).reward == 0


def test_several_rewards_are_kept_and_one_is_named():
    rollout = grade(on={"rollout__reward_key": "b"}, test=f"""echo '{{"a": 1, "b": 0.5}}' > {JSON}""")
    assert (rollout.reward, [each.name for each in rollout.scores]) == (0.5, ["a", "b", "reward"])


def test_details_beside_the_reward_do_no_harm():
    assert (
        grade(test=f"""echo '{{"why": "x"}}' > /logs/verifier/details.json; echo 1 > {REWARD}""").reward == 1
    )
    assert "flat object" in grade(test=f"""echo '{{"reward": 1, "why": "x"}}' > {JSON}""").error


def test_the_verifier_gets_the_tasks_own_time(monkeypatch):
    real, seen = NativeSandbox.verify, []
    monkeypatch.setattr(NativeSandbox, "verify", lambda *a, **k: seen.append(k["timeout"]) or real(*a, **k))
    on = {"agent__command_timeout": 0.1, "agent__timeout": 0.5}
    assert (
        grade(on=on, test=f"sleep 1; echo 1 > {REWARD}", config={"verifier": {"timeout_sec": 1234}}).reward
        == 1
    )
    assert seen == [1234]


def test_the_whole_prompt_and_the_scaffold_are_recorded(server):
    server.script = [call("submit")]
    rollout = grade("bash", {"model__name": "m", "model__base_url": server.url})
    sent = [message["content"] for message in server.requests[0]["messages"]]
    assert [message.content for message in rollout.turns[0].messages] == sent
    assert rollout.turns[0].tools[0].name == "bash"
    manifest = read_manifest(Path("out"))
    assert manifest.settings["agent.name"] == "bash" and len(manifest.scaffold) == 16


FETCH = "python3 -m pip install -q --target /opt --retries 0 --index-url http://localhost:9 tool && tool"
ZERO = f"; echo 0 > {REWARD}"


@pytest.mark.parametrize("agent", ["oracle", "nop"])
def test_a_zero_for_want_of_the_verifiers_tools_is_an_error(native, agent):
    rollout = grade(agent, native | {"rollout__retries": 0}, test=passes_if(FETCH))
    assert (rollout.reward, rollout.error_kind) == (None, "verifier") and "(pip)" in rollout.error


@pytest.mark.parametrize(
    ("log", "is_error"),
    [
        ("curl: (6) Could not resolve host: tools.example\nuvx: command not found", True),
        ("E: Unable to locate package curl", True),
        ("error: Failed to download `pytest`", True),
        ("E: Unable to locate package curl\n== 1 failed in 0.1s ==", False),
        ("W: Failed to fetch http://mirror.example", False),
        ("curl: (7) Failed to connect to localhost port 80", False),
        ("curl: (7) Failed to connect to 0.0.0.0 port 80 after 0 ms: Couldn't connect to server", False),
        ("curl: (28) Operation timed out after 3 milliseconds", False),
        ("curl: (28) Operation timed out after 3 milliseconds\nuvx: command not found", True),
        ("fatal: unable to access 'http://localhost:8080/r.git/': Failed to connect", False),
        ("fatal: unable to access 'https://tools.example/r.git/': Could not resolve host", True),
    ],
)
def test_which_logs_show_a_failed_fetch(log, is_error):
    assert grade(test=f"cat /tests/log{ZERO}", files={"tests/log": log}).reward == (None if is_error else 0)


def test_a_fetch_that_the_agent_broke_is_a_zero():
    assert grade(test=f"[ -e done ] && echo 'E: Failed to fetch x'{ZERO}").reward == 0


@pytest.mark.parametrize("ending", [ZERO, ""], ids=["zero", "no verdict"])
def test_an_outage_is_not_judged_by_a_control_from_before_it(monkeypatch, ending):
    task, real = (
        write_task("t", test=f"[ -e done ] || echo 0 > {REWARD}"),
        opener.TerminalOpener.untouched,
    )

    async def untouched(*arguments):
        control = await real(*arguments)
        (task / "tests/test.sh").write_text(f"echo 'E: Failed to fetch x'{ending}")
        return control

    monkeypatch.setattr(opener.TerminalOpener, "untouched", untouched)
    evaluate(task, eval__attempts=2, rollout__concurrency=1, rollout__retries=0)
    assert [rollout.reward for rollout in stored("out")] == [0, None]


def test_no_more_sandboxes_are_live_than_the_concurrency_even_with_retries(monkeypatch):
    live, most, start, close = set(), [], NativeSandbox.start, NativeSandbox.close
    monkeypatch.setattr(NativeSandbox, "start", lambda s: live.add(s) or most.append(len(live)) or start(s))
    monkeypatch.setattr(NativeSandbox, "close", lambda s: live.discard(s) or close(s))
    report = evaluate(
        write_task("t", test="true"),
        "nop",
        eval__attempts=8,
        rollout__concurrency=3,
        sandbox__backend="native",
    )
    assert (report.errors, len(most), max(most), live) == (8, 24, 3, set())
