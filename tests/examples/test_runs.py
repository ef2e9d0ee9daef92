"""`shellcamp examples`, on real git repositories, installers, processes and sandboxes."""

import json
import os
import platform
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import load_recipe
from shellcamp.core.errors import InputError
from shellcamp.examples.commands import RoundSettings, read_workload
from shellcamp.examples.finding import find_examples, newest_first
from shellcamp.examples.header import read_header
from shellcamp.examples.host_runner import KEPT_BYTES
from shellcamp.examples.patches import diff
from shellcamp.examples.round import run_examples
from tests.support.files import ROOT, write_wheel
from tests.support.processes import SHELLCAMP, cli, running, wait_until
from tests.support.repositories import git
from tests.support.tasks import write_task

UV = shutil.which("uv") or shutil.which("uv", path=ROOT / ".venv-uv/bin")


def write(files, folder="ex"):
    """Each is a little newer than the one before."""
    for number, (name, content) in enumerate(files.items()):
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.utime(path, (1e9 + number,) * 2)


def block(*lines):
    return "".join(f"# {line}\n" for line in ("/// script", *lines, "///"))


def run(memory="m.jsonl", folder="ex", improver=None, tokens=None, **order):
    return run_examples(Path(folder), Path(memory), RoundSettings(**order), improver=improver, tokens=tokens)


def outcomes(done):
    return [(each.example, each.ok) for each in done.ran]


def log(entry):
    return Path(entry.log).read_text()


def names(folder="ex"):
    folder = Path(folder).resolve()
    return [each.name for each in newest_first(find_examples(folder, Path()), folder)]


def commit(files):
    write(files, "repo/ex")
    git("repo", "add", "-A")
    git("repo", "commit", "-m", "x")


def write_tinydep(version):
    write_wheel("ex/wheels", "tinydep", version, {"tinydep.py": f"VERSION = {version!r}\n"})


@pytest.fixture
def installer(request, monkeypatch, tmp_path):
    if request.param == "uv" and not UV:
        pytest.skip("uv is not installed")
    (tmp_path / "bin").mkdir()
    if request.param == "uv":
        (tmp_path / "bin/uv").symlink_to(UV)
    others = [folder for folder in os.get_exec_path() if not os.path.exists(f"{folder}/uv")]
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), *others]))
    for name in ("PIP_NO_INDEX", "UV_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return request.param


@pytest.mark.heavy
def test_three_at_a_time_until_an_edit_or_a_retry():
    write({"a.sh": "true", "b.sh": "true", "c.sh": "echo broken; exit 3", "d.py": "print('d')"})
    first = run()
    assert outcomes(first) == [("d.py", True), ("c.sh", False), ("b.sh", True)] and first.due == ("a.sh",)
    assert log(first.ran[0]) == "d\n" and first.ran[0].seconds > 0
    assert outcomes(run()) == [("a.sh", True)]
    idle = run()
    assert not idle.ran and [(each.example, each.reason) for each in idle.failures] == [
        ("c.sh", "exit 3: broken")
    ]
    assert "| c.sh | exit 3: broken |" in Path(idle.summary).read_text()
    before = Path("m.jsonl").read_text()
    write({"b.sh": "true\n", "a.sh": b"\xef\xbb\xbftrue"})
    assert outcomes(run(retry=True)) == [("c.sh", False), ("b.sh", True)]
    write({"c.sh": "true"})
    assert not run().failures and Path("m.jsonl").read_text().startswith(before)


@pytest.mark.heavy
def test_failures_take_turns_at_a_retry():
    write({"a.sh": "false", "b.sh": "false"})
    assert [run(count=1, retry=number > 1).ran[0].example for number in range(4)] == ["b.sh", "a.sh"] * 2


@pytest.mark.heavy
def test_history_orders_them_and_what_is_not_committed_comes_first(caplog):
    git(".", "init", "-b", "main", "repo")
    write({"x.sh": "1", "y.sh": "1"}, "repo/ex")
    assert names("repo/ex") == ["y.sh", "x.sh"]
    odd = ['-é "q"\n.sh', os.fsdecode(b"\xff.sh")]
    for name in ("x.sh", odd[0], "sub/m.sh", odd[1], "a.sh"):  # Within a second, and with equal file times.
        commit({name: "2"})
    history = ["a.sh", "\\xff.sh", "sub/m.sh", odd[0], "x.sh", "y.sh"]
    assert names("repo/ex") == history
    git(".", "clone", "--depth=2", Path("repo").resolve().as_uri(), "shallow")
    assert names("shallow/ex")[0] == "a.sh" and sorted(names("shallow/ex")) == sorted(history)
    git("repo", "checkout", "-b", "side", "HEAD~")
    commit({"side.sh": "1"})
    git("repo", "merge", "--no-commit", "main")
    commit({"y.sh": "changed by the merge"})
    write({"new.sh": "1", "x.sh": "edited"}, "repo/ex")
    assert names("repo/ex")[:3] == ["x.sh", "new.sh", "y.sh"]
    assert not caplog.records
    done = run(folder="repo/ex", count=9)
    assert {odd[0], "\\xff.sh"} < {each["example"] for each in json.loads(done.model_dump_json())["ran"]}


def test_what_is_an_example():
    examples = {
        "main.py": "import shared, both\nfrom lib import deep",
        "both.py": "if __name__ == '__main__':\n    pass",
        "Broken.PY": "def (",
        "sub/go.sh": 'source "$(dirname "$0")/common.sh"',
        "tool": "#!/usr/bin/env bash\n",
        "recipe.toml": "[model]\nname = 'm'",
        "broken.toml": "[model]\nname = ",
    }
    others = ["shared.py", "lib/deep.py", "sub/common.sh", ".hidden.py", ".dot/a.py", "_own.py", "setup.py"]
    others += ["README.md", "LICENSE", "venv/pyvenv.cfg", "venv/bin/a.py", "pkg/__init__.py", "pkg/a.py"]
    write(examples | dict.fromkeys(others, "print(1)"))
    write({"pyproject.toml": "[model]", "ruff.toml": "[lint]", "reward.py": "def f():\n    return 1"})
    write_task("ex/tasks/one")
    assert sorted(names()) == sorted(examples)
    with pytest.raises(InputError, match="is a task"):
        run(folder="ex/tasks/one")


def test_scripts_of_agents_and_tasks_never_run_on_the_host():
    write({"run/run.json": '{"format": 1}', "jobs/j/t__1/result.json": '{"trial_name": "t__1"}'})
    theirs = ["run/artifacts/a.sh", "jobs/j/t__1/artifacts/a.sh", "jobs/j/t__2/agent/a.sh"]
    write(dict.fromkeys([*theirs, "jobs/j/t__2/trial.log", "own/a.sh"], "true"))
    write({"own/run.json": '{"epochs": 1}', "own/result.json": "{}"})
    write_task("ex/task")
    assert names() == ["own/a.sh"]
    for folder in ("run", "task/tests", *(Path(name).parent for name in theirs)):
        with pytest.raises(InputError, match="only run in a sandbox"):
            run(folder=Path("ex", folder))


@pytest.mark.heavy
def test_a_failure_stays_listed_while_its_example_is_skipped():
    write({"a.sh": block('tool.shellcamp.args = ["{model}"]') + "exit 3"})
    (failed,) = run(workload={"model": "m"}).ran
    later = run(retry=True)
    assert not later.ran and later.failures == (failed,)
    assert "| a.sh | exit 3 |" in Path(later.summary).read_text()


def test_a_recipe_in_another_encoding_is_reported():
    write({"r.toml": b"# caf\x81\n[model]\nname = 'm'"})
    (ran,) = run().ran
    assert "not UTF-8" in ran.reason


@pytest.mark.heavy
def test_a_recipe_that_scores_nothing_has_failed():
    write_task("ex/t")
    write({"t/tests/test.sh": "true", "r.toml": "[agent]\nname = 'nop'\n[tasks]\nheld_out = 't'"})
    (ran,) = run(flags=("--image=*=host",)).ran
    assert (ran.ok, ran.exit_code) == (False, 1) and "no rollout could be scored" in ran.reason, log(ran)


@pytest.mark.heavy
def test_a_path_in_set_starts_where_the_user_stands(server):
    server.script = [{"content": "4"}]
    write({"r.toml": "[agent]\nname = 'tools'\nmax_turns = 1", "../q.csv": "question,answer\n2+2?,4\n"})
    Path("local").mkdir()
    flags = ("--set=model.name=local", "--set=tasks.held_out=q.csv")
    (ran,) = run(flags=flags, workload={"base_url": server.url}).ran
    assert ran.ok, log(ran)
    assert server.requests[0]["model"] == str(Path("local").resolve())


@pytest.mark.heavy
def test_an_example_finds_its_files_and_shellcamp_and_leaves_nothing():
    script = """import helper, pathlib, shellcamp
pathlib.Path(__file__).with_name("beside").touch()
pathlib.Path("data.txt").write_text(said := open("data.txt").read() + open("../above.txt").read())
print(said)"""
    write({"a.py": script, "helper.py": "", "data.txt": "in ", "../above.txt": "above"})
    write({"b.sh": b"\xef\xbb\xbf#!/bin/sh\r\ntouch litter\r\npython -c 'import shellcamp'\r\n"})
    before = {path: path.read_bytes() for path in Path("ex").iterdir()}
    done = run()
    assert outcomes(done) == [("a.py", True), ("b.sh", True)] and log(done.ran[0]) == "in above\n"
    assert {path: path.read_bytes() for path in Path("ex").iterdir()} == before


@pytest.mark.heavy
@pytest.mark.parametrize("installer", ["uv", "pip"], indirect=True)
def test_dependencies_are_installed_once_beside_shellcamp(installer):
    write_tinydep("1.0")
    write_tinydep("2.0")
    header = block('dependencies = ["tinydep<2", "ShellCamp"]', 'tool.uv.find-links = ["wheels"]')
    write({"a.py": header + "import shellcamp, pydantic, tinydep\nprint(tinydep.VERSION)"})
    (first,) = run().ran
    assert first.ok and log(first).endswith("\n1.0\n")
    assert ("Successfully installed" in log(first)) == (installer == "pip")
    assert log(run("another").ran[0]) == "1.0\n"
    write({"a.py": Path("ex/a.py").read_text(), "wheels/none": ""}, "other")
    assert "could not be installed" in run("third", "other").ran[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["uv", "pip"], indirect=True)
def test_another_python_is_found_on_the_path(installer):
    mine = platform.python_version()
    theirs = subprocess.getoutput("/usr/bin/python3 -V").removeprefix("Python ")
    if (
        theirs == mine
        or not theirs.startswith("3.")
        or subprocess.getoutput("/usr/bin/python3 -c 'import ensurepip'")
    ):
        pytest.skip("this host has no second Python with venv")
    asks = block(f'requires-python = "=={theirs}"') + "import platform\nprint(platform.python_version())"
    write({"a.py": asks, "b.py": block('requires-python = ">=4"')})
    none, found = run().ran
    assert not none.ok and "Python >=4" in none.reason
    assert found.ok and log(found).splitlines()[-1] == theirs


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (block('requires-python = ">=4"') + "import shellcamp", "needs shellcamp and Python >=4"),
        (block('dependencies = ["shellcamp>99"]'), "needs shellcamp>99"),
        (block('dependencies = ["--index-url x"]'), "is no requirement"),
        (block("dependencies = 'rich'"), "must be a list"),
        (block("dependencies = [1 2]"), "line 2"),
        (block("tool.shellcamp.skp = true"), "did you mean 'skip'"),
        ("# /// script\nprint()", "is not closed"),
        (b"print('\x81')", "not UTF-8"),
    ],
)
def test_a_fault_of_the_file_is_its_failure(text, reason):
    write({"a.py": text})
    (ran,) = run().ran
    assert not ran.ok and ran.exit_code is None and reason in ran.reason and reason in log(ran)


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.lists(st.sampled_from(["# /// script", "# ///", "#", "", "x", "# tool = 1", "# tool.uv.a = '''"])))
def test_any_block_is_read_or_refused(lines):
    try:
        assert not read_header("\n".join(lines)).requirements
    except InputError as error:
        assert "block" in str(error) or "must be a table" in str(error)


@pytest.mark.heavy
def test_the_time_limit_ends_daemons_too_and_the_log_is_bounded():
    marker = uuid.uuid4().hex
    daemon = f"(setsid bash -c 'sleep 99; : {marker}' &)\n"
    flood = "echo first; yes | head -c 9999999; sleep 99"
    write({"quick.sh": daemon, "loud.sh": block("tool.shellcamp.timeout = 3") + daemon + flood})
    loud, quick = run().ran
    assert (loud.outcome, quick.outcome) == ("timed_out", "passed") and not running(marker)
    assert log(loud).startswith("first\n") and 2 * KEPT_BYTES < len(log(loud)) < 2 * KEPT_BYTES + 50


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_loses_nothing_and_leaves_no_process(number):
    marker, started = uuid.uuid4().hex, Path("started").resolve()
    waits = f"[ -e {started} ] || setsid -w bash -c 'touch {started}; sleep 99; : {marker}'"
    write({"slow.sh": waits, "quick.sh": "true"})
    with subprocess.Popen([*SHELLCAMP, "examples", "ex", "--memory=m.jsonl"], process_group=0) as process:
        try:
            wait_until(started.exists)
            with pytest.raises(InputError, match="another shellcamp"):
                run()
        finally:
            os.killpg(process.pid, number)
    wait_until(lambda: not running(marker), 20)
    assert outcomes(run()) == [("slow.sh", True)]


@pytest.mark.parametrize("name", ["m", "m.summary.md", "m.files/0001-a.sh.log"])
@pytest.mark.parametrize("content", ["# my notes\n", '{"format": 1, "event": "trial"}\n'])
def test_a_file_of_another_is_never_written(name, content):
    write({"a.sh": "true", f"../{name}": content})
    with pytest.raises(InputError, match="--memory"):
        run("m")
    assert Path(name).read_text() == content


@pytest.mark.heavy
def test_the_command_line(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").resolve()))
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    write({"a.sh": block('tool.shellcamp.args = ["é"]') + r"printf $1'<b>|\033]0;x\a'; exit 1"})
    done = cli("examples", "ex", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0 and [(each["example"], each["ok"]) for each in report["ran"]] == [
        ("a.sh", False)
    ]
    assert Path(report["memory"]).is_relative_to(Path("state").resolve())
    assert r"| exit 1: é\<b\>\| \]0;x |" in Path(report["summary"]).read_text()
    assert outcomes(run("new/folder/memory.md")) == [("a.sh", False)]
    assert not run(report["memory"]).ran


@pytest.mark.heavy
def test_a_workload_reaches_scripts():
    asks = block("[tool.shellcamp]", 'args = ["--on={tasks}", 2]') + 'echo "$@" $SHELLCAMP_MODEL'
    write({"a.sh": asks, "server.py": block('tool.shellcamp.skip = "it serves"'), "../q.csv": ""})
    assert [each.reason for each in run().skipped] == ["it serves", "it needs --workload tasks=TASKS"]
    (ran,) = run(workload=read_workload(["Tasks = q.csv", "model=m"])).ran
    assert log(ran) == f"--on={Path('q.csv').resolve()} 2 m\n"
    for text, said in [
        ("task=q.csv", "did you mean 'tasks'"),
        ("tasks=no", "no such"),
        ("base-url=h", "URL"),
    ]:
        with pytest.raises(InputError, match=said):
            read_workload([text])


@pytest.mark.heavy
def test_a_recipe_is_evaluated_on_a_chat_server(server):
    server.script = [{"content": "4"}]
    write(
        {
            "typo.toml": "[rl]\nstep = 1",
            "r.toml": "[agent]\nsystem = 'Be brief.'\nname = 'tools'\nmax_turns = 1",
        }
    )
    write({"../q.csv": "question,answer\n2+2?,4\n"})
    good, typo = run(workload=read_workload(["tasks=q.csv", "model=m", f"base_url={server.url}"])).ran
    assert good.ok, log(good)
    assert server.requests[0]["model"] == "m" and "Be brief." in str(server.requests[0])
    assert typo.reason == "unknown key 'rl.step'; did you mean 'rl.steps'?"


@pytest.mark.heavy
def test_of_our_own_examples_three_run_without_a_workload():
    write(dict.fromkeys(["own_agent.py", "own_environment.py", "own_reward.py"], "print()"))
    for name in ("miniwob_server.py", "trl_grpo.py"):
        shutil.copy(ROOT / "examples" / name, "ex")
    assert sorted(names(ROOT / "examples")) == sorted(names())
    assert {each.example for each in run().skipped} == {"miniwob_server.py", "trl_grpo.py"}


def improver(server, *answers):
    server.script = [{"content": json.dumps({"summary": "Mend it."} | each)} for each in answers]
    return load_recipe(None, {"model.name": "m", "model.base_url": server.url, "model.retries": 0})


@pytest.mark.heavy
@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.slow)], indirect=True)
def test_a_patch_runs_in_a_sandbox_and_is_left_for_review(server, installer, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    outside, original = Path("outside").resolve(), b"\xef\xbb\xbfimport os\r\nprint(1 / 0)"
    write({"my a.py": original, ".env": "key"})
    write_tinydep("1.0")
    header = block('dependencies = ["tinydep"]', 'tool.uv = { find-links = ["wheels"], no-index = true }')
    new = f"""{header}import os, shellcamp, tinydep
os.makedirs({str(outside)!r})
print(tinydep.VERSION, os.getenv("A_SECRET"), os.path.exists(".env"))"""
    recipe = improver(server, {"replace": [{"old": "absent", "new": ""}]}, {"content": new})
    (patch,) = run(improver=recipe).patches
    assert patch.outcome == "passed" and log(patch).endswith("1.0 None False\n") and not outside.exists()
    assert "ZeroDivisionError" in str(server.requests[0]) and "0 times" in str(server.requests[1])
    assert Path("ex/my a.py").read_bytes() == original and not run(improver=recipe).patches
    git("ex", "apply", patch.diff)
    assert Path("ex/my a.py").read_bytes() == b"\xef\xbb\xbf" + new.replace("\n", "\r\n").encode()


@pytest.mark.heavy
def test_the_model_is_not_sent_the_secrets_in_a_log(server, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "hunter2-key")
    monkeypatch.setenv("DATABASE", "postgres://me:hunter2@db/x")
    write({"a.sh": 'echo "seen $SERVICE_API_KEY $DATABASE"; exit 1'})
    run(improver=improver(server, {}))
    assert "seen *** postgres://db/x" in str(server.requests) and "hunter2" not in str(server.requests)


@pytest.mark.heavy
def test_a_patch_is_blamed_only_for_what_the_original_does_better(server):
    write({"host.sh": f"ls {Path.cwd()}", "fine.sh": "true", "same.sh": "true"})
    recipe = improver(server, {}, {"content": "exit 4"})
    done = run(improver=recipe)
    assert [each.outcome for each in done.patches] == ["unchanged", "failed", "inconclusive"]
    assert "0002-fine.sh.diff" in Path(done.summary).read_text()


@pytest.mark.heavy
def test_a_spent_budget_loses_no_run(server):
    write({"a.sh": "false"})
    recipe = improver(server, {"content": "echo \x1b[2J"})
    done = run(improver=recipe, tokens=10)
    assert outcomes(done) == [("a.sh", False)] and "raise --budget" in done.stopped and not server.requests
    (patch,) = run(improver=recipe).patches
    assert patch.outcome == "no_answer" and "unprintable" in patch.reason


def test_a_diff_applies_to_a_file_with_mixed_line_ends():
    write({"a.sh": (original := b"a\r\nb\nc\r\n")})
    Path("p").write_bytes(diff("a.sh", original, "a\nb\nc\n", "a\nb\nd\n"))
    git("ex", "apply", "../p")
    assert Path("ex/a.sh").read_bytes() == b"a\r\nb\r\nd\r\n"


def test_a_diff_names_an_odd_file_as_git_does():
    write({(name := 'é\t"x".sh'): "a\n"})
    Path("p").write_bytes(diff(name, b"a\n", "a\n", "b"))
    git("ex", "apply", "../p")
    assert Path("ex", name).read_text() == "b"


@pytest.mark.slow
def test_a_recipe_trains_for_a_smoke_run_and_its_patch_is_tried(server, tiny):
    recipe = f"""[model]\nname = "{tiny()}"\n[sampling]\nmax_tokens = 8\n[sandbox.images]\n"*" = "host"
[agent]\nmax_turns = 1\n[tasks]\ntrain = "train"\nheld_out = "held"\n[rl]\nsteps = 50\n"""
    write({"r.toml": recipe})
    write_task("ex/train/a"), write_task("ex/held/b", instruction="Make the file named done.")
    done = run(improver=improver(server, {"replace": [{"old": "50", "new": "60"}]}))
    assert outcomes(done) == [("r.toml", True)] and list(Path("m.jsonl.files/runs").glob("*/eval/rl"))
    assert "as far as starting a sandbox" in done.patches[0].reason, log(done.patches[0])


@pytest.mark.slow
def test_our_own_examples_pass(server):
    server.script = [{"content": "Jupiter"}]
    done = run(folder=ROOT / "examples")
    assert sorted(outcomes(done)) == [(f"own_{name}.py", True) for name in ("agent", "environment", "reward")]
    write({"a.py": (ROOT / "examples/own_agent.py").read_text()})
    assert log(run(workload={"model": "m", "base_url": server.url}).ran[0]) == "passed 3 of 3\n"
