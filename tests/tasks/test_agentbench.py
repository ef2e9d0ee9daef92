"""AgentBench's layout, with rows that were written for these tests."""

import json

import pytest

from shellcamp import InputError, load_tasks
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, stored
from tests.support.files import write_files
from tests.support.processes import cli

INTEGER = {"language": "python", "file": "check/integer.py"}
ROWS = {
    "count": {
        "description": "How many files are in ~/notes?",
        "create": {"init": "mkdir ~/notes; touch ~/notes/{a,b,c}; false"},
        "evaluation": {"check": [None, INTEGER], "example": "ls /nowhere; ls ~/notes | wc -l"},
    },
    "fixed": {"description": "What is $pet?", "start": "pet=cat", "evaluation": {"match": "cat"}},
    "pattern": {
        "description": "Name a shell.",
        "evaluation": {"match": {"regex": "sh$"}, "example": {"code": "echo bash"}},
    },
    "state": {
        "description": "Make ~/done.",
        "evaluation": {"check": {"code": "f() {\n[ -f $1 ]\n}\nf ~/done"}, "example": "touch ~/done"},
    },
}


def write_checkout(rows):
    files = {
        "res/dockerfiles/default": "FROM mirror.example.com/ubuntu\n",
        "scripts/1/check/integer.py": "import sys\nsys.exit(int(sys.argv[1]) != int(sys.argv[2]))\n",
        "data/dev.json": json.dumps([ROWS["fixed"]]),
        "train_0317/training.json": json.dumps([ROWS["state"]] * 2),
    } | {f"data/1/{name}.json": json.dumps(row) for name, row in rows.items()}
    write_files("checkout/data/os_interaction", files)
    return "checkout"


def rewards(folder):
    return {rollout.key.task.split("-")[2]: rollout.reward for rollout in stored(folder)}


def play(server, row, *commands):
    server.script = [call(command) for command in commands]
    settings = {"model__name": "m", "model__base_url": server.url}
    evaluate(write_checkout({row: ROWS[row]}), "bash", **settings)
    (rollout,) = stored("out")
    return rollout


def test_a_checkout_gives_its_test_set_unless_a_split_is_named():
    checkout = write_checkout(ROWS)
    tasks = load_tasks(checkout)
    assert load_tasks(f"{checkout}/data/os_interaction") == tasks
    assert [task.wants_answer for task in tasks] == [True, True, True, False]
    assert {task.images for task in tasks} == {("ubuntu",)}
    assert [task.name for task in load_tasks(f"{checkout}@dev")] == ["os-dev-000"]
    assert len(load_tasks(f"{checkout}@train")) == 2
    with pytest.raises(InputError, match="did you mean 'train'"):
        load_tasks(f"{checkout}@trian")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"description": "x", "evaluation": {"check": [None]}}, "row 1: evaluation"),
        ({"evaluation": {"match": "1"}}, "row 1: description"),
        ({"description": "x", "evaluation": {"check": {"file": "/etc/passwd"}}}, "outside this folder"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(InputError, match=message):
        load_tasks(write_checkout({"bad": row}))


@pytest.mark.heavy
def test_the_oracle_passes_and_doing_nothing_fails():
    checkout = write_checkout(ROWS)
    evaluate(checkout, "oracle", "oracle")
    evaluate(checkout, "nop", "nop")
    assert rewards("oracle") == dict.fromkeys(ROWS, 1)
    assert rewards("nop") == dict.fromkeys(ROWS, 0)
    assert {rollout.last_result.output for rollout in stored("oracle")} == {"3", "cat", "bash", ""}


@pytest.mark.heavy
def test_the_report_gives_the_best_constant_answer():
    report = evaluate(write_checkout(ROWS | {"again": ROWS["count"]}), "nop")
    assert (report.mean, report.floor_answer, report.floor) == (0, "3", 2 / 5)
    assert "always answering '3' would score 0.400" in cli("report", "out").stdout


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("row", "commands", "reward"),
    [
        ("count", ["ls ~/notes", "submit 3"], 1),
        ("count", ["ls ~/notes | wc -l", "submit"], 1),
        ("count", ["ls ~/notes | wc -l\nsubmit 4"], 0),
        ("count", ['submit "$(ls ~/notes | wc -l)"'], 1),
        ("fixed", ["submit $pet"], 1),
        ("pattern", ["submit it's bash"], 1),
    ],
)
def test_the_bash_agent_hands_in_an_answer(server, row, commands, reward):
    assert play(server, row, *commands).reward == reward
    assert [tool["function"]["name"] for tool in server.requests[0]["tools"]] == ["bash"]


@pytest.mark.heavy
def test_there_is_no_answer_after_eight_rounds(server):
    rollout = play(server, "count", "ls ~/notes | wc -l")
    assert (len(rollout.turns), rollout.stop, rollout.reward) == (8, "max_turns", 0)
    assert (rollout.last_result.output, rollout.last_result.exit_code) == ("3\n", 0)


@pytest.mark.heavy
def test_an_agent_that_cannot_answer_is_refused(server):
    with pytest.raises(InputError, match="no way to hand in an answer"):
        evaluate(
            write_checkout({"count": ROWS["count"]}), "tmax", model__name="m", model__base_url=server.url
        )
