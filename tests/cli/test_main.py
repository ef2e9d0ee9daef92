"""The command line's imports, messages and exit statuses."""

import json
import logging
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import shellcamp
from shellcamp import report
from shellcamp.cli.main import main
from tests.support.processes import SHELLCAMP, cli, running, wait_until
from tests.support.tasks import write_task

ORACLE = ("--agent", "oracle", "--image", "base:1=host")


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "shellcamp", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.heavy
@pytest.mark.parametrize("arguments", ["--help", "--version", "eval --help", "tasks mine -h"])
def test_help_imports_nothing_but_the_command_line(arguments):
    modules = imported(*arguments.split())
    ours = {name for name in modules if name.startswith("shellcamp.") and name.split(".")[1] != "cli"}
    assert ours == {"shellcamp.agents", "shellcamp.agents.table", "shellcamp.core", "shellcamp.core.errors"}
    assert not modules & {"asyncio", "httpx", "numpy", "pydantic", "pydantic_core", "rich"}


@pytest.mark.heavy
def test_a_command_imports_only_what_it_uses():
    write_task("t")
    heavy = {"fastapi", "libcst", "mcp", "ray", "scipy", "torch", "tree_sitter"}
    assert not imported("eval", "t", *ORACLE, "--out", "out") & heavy
    assert not imported("report", "out") & {*heavy, "httpx"}
    assert not imported("tasks", "list", "t") & {*heavy, "httpx", "numpy"}


def test_the_lazy_names_are_the_public_ones_that_type_checkers_see():
    source = Path(shellcamp.__file__).read_text()
    typed = {}
    exec("\n".join(re.findall(r"from shellcamp\..*", source)), {}, typed)
    assert typed == {name: getattr(shellcamp, name) for name in shellcamp.__all__}
    assert set(dir(shellcamp)) >= typed.keys() and not hasattr(shellcamp, "evalute")


@pytest.mark.heavy
def test_generate_eval_report_compare():
    assert (
        json.loads(cli("tasks", "generate", "set", "--tier", 2, "--count", 1, "--json").stdout)["tasks"] == 10
    )
    assert len(json.loads(cli("tasks", "list", "set", "--json").stdout)["tasks"]) == 10
    for agent in ("nop", "oracle"):
        done = cli(
            "eval", "set", "--agent", agent, "--image", "*=host", "-k", 2, "-n", 4, "--out", agent, "--json"
        )
        assert done.returncode == 0 and "20/20" in done.stderr
    result = json.loads(done.stdout)
    assert result == json.loads(cli("report", "oracle", "--json").stdout)
    expected = {
        "tasks": 10,
        "attempts": 20,
        "scored": 20,
        "errors": 0,
        "passed": 20,
        "mean": 1,
        "label": "proxy",
    }
    assert result.items() >= (expected | {"mean_errors_as_zero": 1}).items() and len(result["ci95"]) == 2
    assert result["rollouts"][0].keys() >= {"task", "attempt", "reward", "stop", "error"}
    verdict = json.loads(cli("compare", "nop", "oracle", "--json").stdout)
    assert verdict.items() >= {"before": 0, "after": 1, "delta": 1, "verdict": "pass"}.items()
    assert "Verdict: fail" in cli("compare", "oracle", "nop").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param(("eval", "nowhere", *ORACLE), "nowhere: no such folder", marks=pytest.mark.heavy),
        (("eval", "t", "--agent", "orcle"), "did you mean 'oracle'"),
        pytest.param(("eval", "t", "--agent", "oracle"), "--image base:1=REF", marks=pytest.mark.heavy),
        (("eval", "t", "--agent", "oracle", "--image", "host"), "NAME=REF"),
        pytest.param(
            ("eval", "t", "--agent", "oracle", "--image", "base:1=t/task.toml"),
            "not a usable root file system",
            marks=pytest.mark.heavy,
        ),
        (("eval", "t", "--agent", "bash", "--image", "base:1=host"), "--model"),
        (("eval", "t", "--agent", "no.such:Agent"), "cannot be loaded"),
        (("eval", "t", *ORACLE, "-k", "0"), "eval.attempts = 0"),
        (("eval", "t", *ORACLE, "--sandbox", "vm"), "choose from auto, docker, harbor:TYPE, native"),
        pytest.param(("eval", "t", *ORACLE, "--out", "t"), "holds other files", marks=pytest.mark.heavy),
        pytest.param(
            ("eval", "t", *ORACLE, "--out", "t/task.toml"),
            "cannot be used as a folder",
            marks=pytest.mark.heavy,
        ),
        (("run", "quikstart"), "did you mean 'quickstart'"),
        (("run", "families", "--set", "rl.stepz=1"), "did you mean 'rl.steps'"),
        (("run", "families", "--set", "rl.group_size=1"), "set rl.group_size to 2 or more"),
        (("run", "families", "--set", "sampling.top_p=0.9"), "top_p"),
        (("report", "t"), "holds no run.json"),
        (("compare", "nowhere", "t"), "nowhere: no such folder"),
        (("export", "t", "--format", "atf", "--out", "x"), "did you mean 'atif'"),
        (("export", "t", "--format", "atif", "--out", "x"), "holds no run.json"),
        pytest.param(
            ("eval", "terminal-bnch@2.0", *ORACLE),
            "did you mean 'terminal-bench@2.0'",
            marks=pytest.mark.heavy,
        ),
        (("tasks", "generate", "x", "--family", "copy-fil"), "did you mean 'copy-file'"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, monkeypatch, capfd):
    write_task("t")
    monkeypatch.setattr(sys, "argv", ["shellcamp", *arguments])
    monkeypatch.setattr(logging.getLogger("shellcamp"), "handlers", [])
    with pytest.raises(SystemExit) as ended:
        main()
    stdout, stderr = capfd.readouterr()
    assert (ended.value.code, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert message in stderr


@pytest.mark.heavy
def test_exit_status_says_whether_the_work_could_be_done(server):
    server.script = [(401, "no")]
    write_task("t", test="true")
    assert cli("eval", "t", *ORACLE).returncode == 1
    done = cli("eval", "nowhere", *ORACLE)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    done = cli("eval", "t", "--image", "base:1=host", "--model", "m", "--base-url", server.url, "--json")
    assert (done.returncode, json.loads(done.stdout)["errors"]) == (1, 1) and "401" in done.stderr


@pytest.mark.heavy
def test_text_from_tasks_stays_text():
    write_task("t", test=r"printf '[/bold] \033[2J :smile:'", config={"task": {"name": "[red]x"}})
    output = cli("eval", "t", *ORACLE).stdout
    assert r"[/bold] \x1b[2J :smile:" in output and "[red]x" in output and "\033" not in output


@pytest.mark.heavy
def test_doctor():
    done = cli("doctor", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["ok"]


@pytest.mark.heavy
def test_dry_run_writes_nothing():
    done = cli("run", "families", "--dry-run", "--smoke", "--json")
    assert json.loads(done.stdout)["stages"] == ["base", "sft", "rl"] and not Path("runs").exists()


@pytest.mark.heavy
def test_all_but_local_models_works_without_torch():
    write_task("t")
    blocked = (
        "import sys; sys.modules.update(torch=None, transformers=None, peft=None); import shellcamp.__main__"
    )
    assert subprocess.run([sys.executable, "-c", blocked, "eval", "t", *ORACLE]).returncode == 0
    done = subprocess.run(
        [sys.executable, "-c", blocked, "run", "quickstart"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "`train` extra" in done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_evaluation_resumes(stop):
    marker = uuid.uuid4().hex
    write_task("t", solve=f"bash -c 'sleep 0.2; : {marker}'; touch done")
    arguments = ["eval", "t", *ORACLE, "-k", "12", "--out", "out"]
    # A shell's background job, as CI may be, inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", *SHELLCAMP, *arguments, "-n", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        wait_until(lambda: len(list(Path("out").glob("rollouts/*.json"))) >= 2)
        first.send_signal(stop)
        assert "Traceback" not in first.stderr.read()
    wait_until(lambda: not running(marker), 10)
    kept = {path: path.read_bytes() for path in Path("out").glob("rollouts/*.json")}
    assert len(kept) < 12 and cli(*arguments).returncode == 0
    assert [row.attempt for row in report("out").rollouts if row.reward == 1] == list(range(12))
    assert all(path.read_bytes() == content for path, content in kept.items())


@pytest.mark.heavy
def test_what_other_code_prints_stays_out_of_the_json():
    write_task("t")
    Path("chatty.py").write_text(
        "class Agent:\n    def __init__(self, settings): ...\n"
        "    async def run(self, environment, model): print('thinking')\n"
    )
    done = cli("eval", "t", "--agent", "chatty:Agent", "--image", "base:1=host", "--json")
    assert json.loads(done.stdout)["scored"] == 1 and "thinking" in done.stderr
