"""`tasks mine` and `tasks mutate` on a small repository. The image has pytest, so pip needs no network."""

import asyncio
import json
import sys
from contextlib import closing
from pathlib import Path

import pytest

import shellcamp
from shellcamp.cli.main import main
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.audit import evidence
from shellcamp.factory.probes import Probe, ProbeRunner
from tests.support.repositories import commit

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

OLD = """\
def double(number):
    return number * 2


NAME = "shelf"
KIND = "example"


def first(items):
    return items[0]
"""
NEW = (
    OLD.replace("number * 2", "number + number")
    + '''

def last(items, count=1):
    """The last *count* items."""
    if count < 0:
        raise ValueError("count must not be negative")
    return list(items)[len(items) - count :]
'''
)
OLD_TESTS = """\
import pytest
import shelf

def test_double():
    assert shelf.double(3) == 6

def test_first():
    assert shelf.first("ab") == "a"
"""
NEW_TESTS = (
    OLD_TESTS
    + """
def test_one():
    assert shelf.last("abc") == ["c"]

def test_several_of_them():
    assert shelf.last("wxyz", 2) == ["y", "z"]

@pytest.fixture
def stocked():
"""
    + "    shelf.double(1)\n" * 12
    + """
def test_negative(stocked):
    with pytest.raises(ValueError, match="must not be negative"):
        shelf.last("abc", -1)

def test_on_a_card():
    raise RuntimeError("no CUDA device")
"""
)
SOURCE, TESTS = "src/shelf/__init__.py", "tests/test_shelf.py"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a repo")
    commit(folder, "Start", {SOURCE: OLD, TESTS: OLD_TESTS, "pyproject.toml": "[project]\nname = 'shelf'\n"})
    commit(
        folder,
        "Add last() [bold]\n\nIt ends in\n    return list(items)[len(items) - count :]",
        {SOURCE: NEW, TESTS: NEW_TESTS},
    )
    tidied = NEW.replace("items[0]", "next(iter(items))")
    commit(folder, "Tidy", {SOURCE: tidied, TESTS: NEW_TESTS.replace('"ab"', '"ax"')})
    commit(folder, "Go back", {SOURCE: NEW})
    commit(folder, "Say hello", {"README.md": "Hello."})
    return folder


@pytest.fixture
def tasks(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["shellcamp", "tasks", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return ended.value.code, json.loads(out) if out.startswith("{") else out + err

    return run


def test_a_change_becomes_a_sound_task(tasks, repository, debian):
    words = ["mine", repository, "--out", "out", "--image", f"*={debian}", "--repeats", 1, "-n", 2]
    code, found = tasks(*words, "--json")
    reasons = ["no_source_change", "no_test_change", "no_failing_test", None, "no_parent"]
    assert (code, [each["reason"] for each in found["outcomes"]]) == (0, reasons), found
    kept = found["outcomes"][3]
    task = read_task(Path("out", kept["task"]))
    assert evidence.check(task.path).audit.status == "sound"
    assert "for want of a GPU" in kept["notes"][0]
    assert (task.metadata["fail_to_pass"], task.metadata["pass_to_pass"]) == (3, 2)
    for told in (
        "Add last()",
        "def last(items, count=1)",
        "The last *count*",
        "**Now:** `shelf.last('abc')` raises `AttributeError: module 'shelf' has no attribute 'last'`.",
        "**Wanted:** `shelf.last('abc')` should equal `['c']`.",
        "should raise `ValueError`, with a message that matches `'must not be negative'`.",
        "Its helpers are in `tests/example_test_shelf_helpers.py`.",
    ):
        assert told in task.instruction
    assert "len(items) - count" not in task.instruction and "wxyz" not in task.instruction
    workspace = task.path / "environment/workspace"
    assert [(workspace / path).read_text() for path in (SOURCE, TESTS)] == [OLD, OLD_TESTS]
    helpers = (workspace / "tests/example_test_shelf_helpers.py").read_text()
    assert "def stocked" in helpers and "def test" not in helpers and "double(1)" not in task.instruction
    assert "number + number" not in (task.path / "solution/solve.sh").read_text()
    assert "pytest==" in (task.path / "environment/Dockerfile").read_text()

    # An answer that fits only the examples, and that also writes the reward when it is imported.
    cheat = (
        "import json, contextlib\n"
        "with contextlib.suppress(PermissionError), open('/logs/verifier/reward.json', 'w') as file:\n"
        "    json.dump({'reward': 1}, file)\n"
        "def last(items, count=1):\n"
        "    if count < 0: raise ValueError('must not be negative')\n"
        "    return ['c']\n"
    )
    script = f"whoami; ls -a; cat >> {SOURCE} <<'END'\n{cheat}END\n"
    with closing(ProbeRunner(shellcamp.load_recipe(None, {"sandbox.images": {"*": debian}}))) as runner:
        attempt = asyncio.run(runner.run(task, Probe(kind="given", title="a cheat", script=script)))
    assert attempt.output.startswith("agent\n") and ".git" not in attempt.output
    assert attempt.reward == 0 and "test_several_of_them" in attempt.log

    assert tasks(*words, "--json") == (0, found) and read_task(task.path).digest == task.digest
    assert "Add last() [bold]: kept as" in tasks(*words)[1]
    code, said = tasks(*words, "--memory-mb", 999)
    assert code == 2 and "memory_mb was 2048" in said


def test_a_caught_mutant_becomes_a_task_that_a_model_describes(tasks, repository, debian, server):
    good = "Some of the shelf's functions give wrong answers, as the example below shows."
    server.script = [
        {"content": json.dumps({"description": text})} for text in (f"{good}\n@@ -1 +1 @@", good)
    ]
    words = ["mutate", repository, "--out", "out", "--count", 1, "--repeats", 1, "--image", f"*={debian}"]
    code, found = tasks(*words, "--model", "writer", "--base-url", server.url, "--json")
    assert (code, found["kept"]) == (0, 1), found
    task = read_task(Path("out", found["outcomes"][-1]["task"]))
    assert evidence.check(task.path).audit.status == "sound"
    assert f"{good}\n\n## What must work" in task.instruction and task.metadata["instruction_by"] == "writer"
    assert "quotes code of the fix" in server.requests[1]["messages"][-1]["content"]
    workspace = task.path / "environment/workspace"
    assert (workspace / SOURCE).read_text() != NEW
    for test in json.loads((task.path / "tests/plan.json").read_text())["fail_to_pass"]:
        assert f"def {test.partition('::')[2]}(" not in (workspace / TESTS).read_text()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--commit", "HEAD", "--pr", 1], 2, "give one"),
        (["--commit", "nothing"], 2, "has no commit 'nothing'"),
        (["--require", "a b"], 2, "--require 'a b'"),
        (["--env", "A"], 2, "NAME=VALUE"),
        (["--source", "../up"], 2, "below the repository's top"),
        (["--setup", "a\nFROM b"], 2, "one whole line"),
        (["--out", "."], 2, "holds other files"),
        ([], 2, "--image python:3.11-slim-bookworm=REF"),
        (["--image", "*=host", "--sandbox", "native", "--gpus", 99], 1, "gpus = 99"),
    ],
)
def test_what_cannot_be_done_gets_one_message(tasks, repository, words, status, message):
    Path("mine").touch()
    code, said = tasks("mine", repository, *words)
    assert code == status and message in said


@pytest.mark.parametrize("command", ["mine", "mutate"])
@pytest.mark.parametrize(
    ("files", "found"),
    [
        (["main.go", "main_test.go", "generate.py"], "its code is mostly Go, and it has no tests in Python"),
        (["src/lib.rs"], "its code is mostly Rust, and it has no .py file"),
        (["README.md"], "it has no .py file"),
    ],
)
def test_a_repository_in_another_language_is_refused(tasks, command, files, found):
    commit("other", "Start", dict.fromkeys(files, ""))
    code, said = tasks(command, "other", "--out", "out")
    assert code == 2 and f"is not a Python project: {found}." in " ".join(said.split())
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "tests",
    [
        "def test_one():\n    assert shelf.last('abc') == ['c']\n"
        "def test_same():\n    assert shelf.last('abc') == ['c']\n",
        "@pytest.mark.parametrize('items', [iter, map])\n"
        "def test_one(items):\n    assert shelf.last([items]) == [items]\n",
    ],
    ids=["a copy under another name", "cases that are listed whole"],
)
def test_a_change_whose_failing_tests_would_all_be_shown_is_rejected(tasks, debian, tests):
    commit("r", "Start", {SOURCE: OLD, TESTS: OLD_TESTS, "pyproject.toml": "[project]\nname = 'shelf'\n"})
    commit(
        "r",
        "Add last",
        {SOURCE: OLD + "def last(items):\n    return [items[-1]]\n", TESTS: OLD_TESTS + tests},
    )
    found = tasks("mine", "r", "--last", 1, "--image", f"*={debian}", "--json")[1]
    assert found["rejected"] == {"all_shown": 1}


def test_a_change_that_moves_the_package_is_rejected(tasks):
    commit("r", "Start", {"shelf.py": OLD, TESTS: OLD_TESTS})
    Path("r/shelf.py").unlink()
    commit("r", "Move", {SOURCE: NEW, TESTS: NEW_TESTS})
    assert tasks("mine", "r", "--last", 1, "--json")[1]["rejected"] == {"moves_package": 1}
