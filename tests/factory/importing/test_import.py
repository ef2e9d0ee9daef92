"""Importing in real sandboxes. The rows were written for these tests."""

import json
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, load_tasks
from shellcamp.agents.spec import solution_replies
from shellcamp.factory.importing.command import ImportSettings, import_set
from shellcamp.factory.importing.proof import ImportSandboxes
from shellcamp.runs.plan import plan
from tests.support.benchmarks import NAME, pin
from tests.support.chat_server import call
from tests.support.evaluation import HOST, evaluate, stored, unused_out
from tests.support.files import write_files
from tests.support.processes import cli
from tests.support.task_sets import prepared, recipe, task
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy

SOUND = {
    "Show the first 3 lines of notes.txt": "head -n 3 notes.txt",
    "Delete the .tmp files below cache": "find cache -name '*.tmp' -delete",
}
UNSOUND = {
    "has no effect, so doing nothing passes": ("Wait for no time", "sleep 0"),
    "fails, or prints to stderr": ("Fail", "false"),
    "has another effect each time": (
        "Print the time of the run",
        "python3 -c 'import time; print(time.time())'",
    ),
    "cannot be told from `cat` or `ls` of its target": ("Print a.txt", "tail -n +1 a.txt"),
    "cannot be told from itself without an option": ("Copy a.txt to b.txt", "cp -L a.txt b.txt"),
    "needs a program that the image lacks": ("Frobnicate", "frobnicate"),
    "leaves out a value that its command uses": ("Greet me", "echo hello"),
}


def write_pairs(pairs):
    rows = [json.dumps({"request": request, "command": command}) for request, command in pairs]
    Path("pairs.jsonl").write_text("\n".join(rows))
    return "pairs.jsonl"


def imported(source, **settings):
    return import_set(source, Path("made"), shellcamp.load_recipe(None, HOST), ImportSettings(**settings))


def reward(server, task, command):
    server.script = [call(command)]
    out = unused_out()
    evaluate(task.path, "bash", out, model__name="m", model__base_url=server.url)
    return stored(out)[0].reward


def forbid_sandboxes(monkeypatch):
    monkeypatch.setattr(ImportSandboxes, "fresh", lambda *_: pytest.fail("a sandbox was started"))


def test_only_sound_pairs_become_tasks(server, monkeypatch):
    source = write_pairs([*SOUND.items(), *UNSOUND.values()])
    done = cli("tasks", "import", source, "--out", "made", "--image", "*=host", "--json")
    assert done.returncode == 0, done.stderr
    dropped = json.loads(done.stdout)["dropped"]
    assert {reason: found["count"] for reason, found in dropped.items()} == dict.fromkeys(UNSOUND, 1)
    delete, show = sorted(load_tasks("made"), key=lambda task: task.instruction)
    assert reward(server, show, "sed -n 1,3p notes.txt") == 1
    assert reward(server, delete, "find cache -name '*.tmp' -exec rm {} +") == 1
    assert reward(server, delete, "rm cache/*.tmp") == 0

    forbid_sandboxes(monkeypatch)
    write_task("held", instruction="Print the top 3 rows of notes.txt")
    again = imported(source, held_out=[load_tasks("held")])
    assert again.dropped["resembles a held-out task"]["count"] == 1
    assert load_tasks("made") == [delete]
    with pytest.raises(InputError, match="--seed"):
        imported(source, seed=1, held_out=[load_tasks("held")])
    with pytest.raises(InputError, match="--keep-out that is now missing"):
        imported(source)
    assert load_tasks("made") == [delete]


def test_a_lower_count_and_the_recipes_seed_are_not_ignored():
    source = write_pairs(SOUND.items())
    assert imported(source).kept == 2
    with pytest.raises(InputError, match="has 2 tasks already"):
        imported(source, count=1)
    done = cli("tasks", "import", source, "--out", "made", "--image", "*=host", "--set", "seed=3")
    assert done.returncode == 2 and "--seed" in done.stderr


def test_a_recipe_imports_its_pairs_once(monkeypatch):
    task("held/a")
    mix = {"own": {"path": write_pairs(SOUND.items()), "limit": 1}}
    keys = {"tasks__train": "", "tasks__mix": mix}
    (trained,) = prepared(**keys).train
    (reply,) = solution_replies(trained, recipe(**keys).agent, native_tools=False)
    assert SOUND[trained.instruction.strip()] in reply.content
    forbid_sandboxes(monkeypatch)
    assert prepared(**keys).train == [trained]
    mix["own"]["limit"] = 2
    assert plan(recipe(**keys)).tasks["train"] == 2


def agentbench_row(question, setup, example):
    check = {"code": '[ "$(echo $1)" = "$(echo $2)" ]'}
    evaluation = {"check": [None, check], "example": example}
    return {"description": question, "create": {"init": setup}, "evaluation": evaluation}


def test_an_agentbench_row_gets_varied_data_that_the_agent_cannot_change(chores_benchmark, server):
    rows = [
        agentbench_row("How many lines has ~/a.log?", "seq 4 > ~/a.log", "cat ~/a.log | wc -l"),
        agentbench_row("How many lines say x?", "seq 4 > ~/a.log", "grep x ~/a.log | wc -l"),
        agentbench_row("Which is the first of ~/b?", "mkdir ~/b; touch ~/b/one", "ls ~/b | grep one"),
        agentbench_row("Which is the last of ~/c?", "mkdir ~/c; touch ~/c/one", "ls ~/c | grep one"),
    ]
    write_files("a repo/os", {"train_0317/training.json": json.dumps(rows)})
    pin(path="os", raw="agentbench", tasks=4, credit="its authors")
    summary = imported(NAME)
    assert {reason: found["count"] for reason, found in summary.dropped.items()} == {
        "has no data, or its example finds none": 1,
        "has an answer that too many others have": 1,
    }
    (lines,) = [task for task in load_tasks("made") if "How many" in task.instruction]
    assert lines.metadata["credit"] == "its authors"
    assert reward(server, lines, "grep -c '' ~/a.log\nsubmit") == 1
    assert reward(server, lines, "submit 4") == 0
    assert reward(server, lines, ": > ~/a.log\nsubmit 0") == 0
