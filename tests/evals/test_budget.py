"""`eval --budget` stops at a number of tokens, stores no verdict for what it cut short, and resumes."""

import json

import pytest

import shellcamp
from tests.support.chat_server import call
from tests.support.evaluation import HOST, evaluate, stored
from tests.support.processes import cli
from tests.support.replies import completion
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy

USAGE = {"prompt_tokens": 400, "completion_tokens": 100}


@pytest.fixture
def tasks(server):
    server.script = [completion(usage=USAGE, **call("touch done\nsubmit"))]
    for number in range(4):
        write_task(f"tasks/t{number}")
    return "tasks"


def test_the_budget_holds_over_resumes(server, tasks):
    model = ["--model", "m", "--base-url", server.url, "--set", "sampling.max_tokens=100"]
    done = cli("eval", tasks, "--image", "*=host", *model, "--out", "out", "--budget", 1750, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["scored"], report["errors"], report["unfinished"]) == (1, 2, 0, 2)
    assert "raise --budget" in done.stderr and len(server.requests) == 2
    assert {(t.prompt_tokens, t.tokens) for rollout in stored("out") for t in rollout.turns} == {(400, 100)}

    settings = {"model.name": "m", "model.base_url": server.url, "sampling.max_tokens": 100}
    recipe = shellcamp.load_recipe(None, HOST | settings)
    assert shellcamp.evaluate(tasks, recipe, "out", budget=1750).unfinished == 2
    assert (shellcamp.evaluate(tasks, recipe, "out", budget=3000).passed, len(server.requests)) == (4, 4)


def test_what_was_spent_without_a_budget_counts(server, tasks):
    evaluate(tasks, "bash", model__name="m", model__base_url=server.url)
    settings = {"model.name": "m", "model.base_url": server.url, "eval.attempts": 2}
    report = shellcamp.evaluate(tasks, shellcamp.load_recipe(None, HOST | settings), "out", budget=2500)
    assert (report.scored, report.unfinished, len(server.requests)) == (4, 4, 4)
