"""Several folders are shown in one table, with their settings, tokens, costs and causes of failure."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shellcamp.campaign.history import findings_of_evaluation
from shellcamp.cli.main import app
from shellcamp.core.errors import InputError
from shellcamp.core.records import Key, Rollout
from shellcamp.evals.report import report
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, TaskEntry, begin
from tests.support.rollouts import turn_of

REPLIES = {"pass": ["ls"], "loop": ["ls"] * 5, "limit": ["ls"]}


def shown(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False).stdout


def as_json(*arguments):
    return json.loads(shown(*arguments, "--json"))


def put(folder, outcomes, group=None):
    """Store a rollout of the tasks t0, t1 and so on. Each turn has 1000 tokens of prompt and 100 of reply."""
    for number, outcome in enumerate(outcomes):
        turns = [
            turn_of(f"```bash\n{text}\n```", prompt_tokens=1000, tokens=100) for text in REPLIES[outcome]
        ]
        key = Key(task=f"t{number}", group=group)
        rollout = Rollout(key=key, turns=turns, stop="max_turns", reward=float(outcome == "pass"))
        RolloutStore(Path(folder, "rollouts")).put(rollout)


def evaluation(folder, *outcomes, kind="eval", **settings):
    Path(folder).mkdir(parents=True)
    tasks = {f"t{number}": TaskEntry(family="f", digest="d") for number in range(len(outcomes))}
    settings = {"eval.attempts": 1, "seed": 0, "model.name": "m"} | settings
    begin(Path(folder), Manifest(kind=kind, settings=settings, tasks=tasks))
    put(folder, outcomes)


def test_compare_gates_each_folder_against_the_first_and_shows_the_causes_that_changed():
    evaluation("a", "loop", "loop", "limit", "pass")
    evaluation("b", "limit", "pass", "limit", "pass", **{"model.name": "n"})
    evaluation("c", "pass", "pass", "pass", "pass", "loop", **{"agent.max_turns": 9})
    result = as_json("compare", "a", "b", "c", "--price", "1,10", "--price", "n=0,1")
    assert (result["before"], result["after"], result["delta"]) == (0.25, 1, 0.75)
    assert [run["gate"] and run["gate"]["delta"] for run in result["runs"]] == [None, 0.25, 0.75]
    assert [run["cost"] for run in result["runs"]] == pytest.approx([0.024, 0.0004, 0.018])
    assert [set(run["settings"]) - {"tasks"} for run in result["runs"]] == [
        {"model.name"},
        {"model.name"},
        {"model.name", "agent.max_turns"},
    ]
    # The loop in the task that only `c` ran is not counted.
    causes = [(cause["cause"], cause["counts"], cause["change"]) for cause in result["causes"]]
    assert causes == [("loop", [2, 0, 0], -0.5), ("limit", [1, 2, 0], -0.25)]
    text = shown("compare", "a", "b")
    assert all(part in text for part in ("model.name=n", "-50.0 points", "+25.0 points", "Verdict:"))


def test_a_folder_of_runs_is_one_table_with_the_settings_of_training():
    for name, rate in (("fast", 0.1), ("slow", 0.01)):
        evaluation(f"runs/{name}", kind="run", **{"rl.learning_rate": rate, "rl.steps": 3})
        evaluation(f"runs/{name}/eval/rl", "pass", "loop" if name == "fast" else "pass")
    evaluation("runs/begun", kind="run")
    Path("runs/latest").symlink_to("slow")
    result = as_json("report", "runs", "--failures")
    rows = [(run["name"], run["mean"], run["settings"]) for run in result["runs"]]
    assert rows == [("fast", 0.5, {"rl.learning_rate": 0.1}), ("slow", 1, {"rl.learning_rate": 0.01})]
    assert [(group["cause"], group["count"]) for group in result["failures"]] == [("loop", 1)]
    assert "Left out: runs/begun: nothing has been evaluated yet" in shown("report", "runs")


def test_the_failures_of_an_rl_stage_name_their_groups_and_files():
    evaluation("run", kind="run")
    put("run/rl", ["pass", "loop"], group=0)
    put("run/rl", ["limit", "loop"], group=1)
    loops, _ = as_json("report", "run/rl", "--failures")["failures"]
    assert [rollout["group"] for rollout in loops["rollouts"]] == [0, 1]
    assert all(Path(rollout["path"]).is_file() for rollout in loops["rollouts"])
    text = shown("report", "run/rl", "--failures")
    assert "loop: 2 (67%)" in text and "rollouts of training tasks" in text


def test_a_report_gives_tokens_and_a_cost_and_a_campaign_reads_its_causes():
    evaluation("a", "loop", "pass")
    assert "cost" not in as_json("report", "a")
    assert "6,000 in prompts and 600 in replies; cost 0.0120" in shown("report", "a", "--price", "$1, $10")
    assert findings_of_evaluation(report("a")).causes == {"loop": 0.5}


@pytest.mark.parametrize("price", ["1", "a,b", "1,2,3", "-1,2", "nan,1", "other=1,2"])
def test_a_bad_price_is_refused(price):
    evaluation("a", "pass")
    with pytest.raises(InputError, match="--price"):
        shown("report", "a", f"--price={price}")
