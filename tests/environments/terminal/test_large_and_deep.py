"""Tasks and artifacts that are very large or very deeply nested."""

import subprocess
from pathlib import Path

import pytest

from shellcamp import load_tasks
from shellcamp.sandbox import archives
from shellcamp.tasks.canaries import find_canary
from tests.support.evaluation import evaluate, grade
from tests.support.tasks import passes_if, write_task

pytestmark = pytest.mark.heavy

SEPARATE = {"artifacts": ["/app/data"], "verifier": {"environment_mode": "separate"}}
KEPT = {"test": passes_if("grep -q good data"), "files": {"environment/data": "good"}}


def test_an_absurdly_nested_task_is_refused_by_name_and_the_rest_run():
    write_task("set/fine")
    values = {"array": "[" * 5000 + "]" * 5000, "shallower": "[" * 300 + "]" * 300}
    for name, text in {**{k: f"a = {v}" for k, v in values.items()}, "dotted": "a." * 2000 + "a = 1"}.items():
        with (write_task(f"set/{name}") / "task.toml").open("a") as file:
            file.write(f"[metadata]\n{text}\n")
    gold = f'[["a", {{"b": {values["shallower"]}}}]]'
    Path("set/gold").mkdir()
    for name, text in {"task.toml": "", "instruction.md": "Go.", "db.json": "{}", "tools.py": ""}.items():
        Path("set/gold", name).write_text(text)
    Path("set/gold/gold.json").write_text(gold)
    write_task("set/folders")
    try:
        subprocess.run(["mkdir", "-p", "set/folders/notes" + "/d" * 1200, "set" + "/d" * 1200], check=True)
        refusals = {task.name: task.refusal for task in load_tasks("set")}
        report = evaluate("set")
        assert find_canary(Path("set/folders")) is None
    finally:
        subprocess.run(["rm", "-rf", "set"], check=True)  # Python's own removal would overflow its stack.
    assert refusals.pop("fine") is None and len(refusals) == 5
    assert all(name in refusal and "nested more than" in refusal for name, refusal in refusals.items())
    assert (report.passed, report.errors) == (1, 5)


@pytest.mark.slow_on_docker
def test_an_artifact_over_the_limit_is_an_error(backend, monkeypatch):
    monkeypatch.setattr(archives, "MAX_BYTES", 1 << 20)
    solve = "head -c 2M /dev/zero > data"
    rollout = grade(on=backend, solve=solve, config=SEPARATE, **KEPT)
    assert rollout.reward is None and "/app/data is larger than the limit of 1 MiB" in rollout.error
    shared = grade(on=backend, solve=f"{solve}; touch done", config={"artifacts": ["/app/data"]})
    assert shared.reward == 1 and "/app/data was not collected" in shared.scores[0].explanation


@pytest.mark.parametrize(("solve", "reward"), [("true", 1), ("rm data", 0), ("rm data; mkfifo data", 0)])
def test_a_separate_verifier_never_grades_its_own_copy_of_an_artifact(solve, reward):
    assert grade(solve=solve, config=SEPARATE, **KEPT).reward == reward
