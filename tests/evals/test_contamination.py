"""What training may not meet, and the label of a model that has met it."""

import shutil
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.evals.contamination import PROMPTS, contamination
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import Finding
from shellcamp.factory.probes import Probe
from shellcamp.factory.repo2env.command import label
from shellcamp.rollout.runner import Runner
from shellcamp.runs.plan import plan
from shellcamp.runs.task_sets import prepare_tasks
from shellcamp.tasks.discover import load_tasks
from tests.support.audits import audited
from tests.support.benchmarks import NAME
from tests.support.chat_server import call
from tests.support.evaluation import evaluate
from tests.support.files import write_chat_data
from tests.support.task_sets import prepared, prose, recipe, task
from tests.support.training import run, write_recipe

pytestmark = pytest.mark.usefixtures("chores_benchmark")

SEEN_B = "1 of 3 tasks are in the model's training data, such as b"


def faulty(place):
    nothing = Probe(kind="nop", title="nothing", script="")
    audited(task(place), findings=[Finding(kind="nop", reason="doing nothing passes", probe=nothing)])


@pytest.mark.heavy
def test_a_served_model_is_checked_by_its_recipes_data(server):
    server.script = [call("touch done\nsubmit")]
    served = {"model__name": "m", "model__base_url": server.url}
    evaluate(NAME, "bash", "teacher", tasks__select="b", **served)
    assert SEEN_B in evaluate(NAME, "bash", sft__data="teacher", **served).label_reasons
    write_chat_data("Task:\ncreate done, B.", "Something else.")
    settings = {"model.base_url": server.url, "sft.data": "data.jsonl"}
    assert contamination(load_tasks(NAME), "m", load_recipe(None, settings)) == (SEEN_B,)
    Path("data.jsonl").unlink()
    with pytest.raises(InputError, match="--set sft=false skips that"):
        contamination(load_tasks(NAME), "m", load_recipe(None, settings))


def test_an_exported_model_is_checked_by_its_recipes_data_and_a_hub_model_is_not():
    write_chat_data("Create done, b.")
    Path("merged").mkdir()
    trained = load_recipe(None, {"sft.data": "data.jsonl"})
    assert contamination(load_tasks(NAME), "merged", trained) == (SEEN_B,)
    assert contamination(load_tasks(NAME), "some/model", trained) == ()


@pytest.mark.heavy
def test_a_checkpoint_remembers_its_data(guesser):
    write_recipe(guesser, tasks={"limit": 1}, sft={"data": "data.jsonl", "epochs": 1})
    write_chat_data("Create done, b.", "Something else.")
    checkpoint, tasks = str(run(rl=None).checkpoint), load_tasks(NAME)
    Path("data.jsonl").rename("moved.jsonl")
    assert contamination(tasks, checkpoint) == (SEEN_B,)
    Path("out/sft", PROMPTS).unlink()  # Then the data itself has to tell.
    assert "cannot be checked: sft.data = 'data.jsonl'" in contamination(tasks, checkpoint)[0]
    Path("moved.jsonl").rename("data.jsonl")
    assert contamination(tasks, checkpoint) == (SEEN_B,)
    held_out = run("clean", rl=None, **{"eval.sets.chores.path": NAME})
    assert contamination(tasks, str(held_out.checkpoint)) == ()


@pytest.mark.heavy
def test_tasks_that_need_repair_are_left_out_by_default(caplog):
    task("held/one")
    task("train/unaudited")
    audited(task("train/fine"))
    for place in ("train/faulty", "train/labelled", "train/mended", "more/faulty"):
        faulty(place)
    label("train/labelled")
    shutil.rmtree(evidence.evidence_folder(Path("train/labelled")))
    Path("train/mended/tests/test.sh").write_text("mended")
    sets = prepared()
    assert sorted(task.name for task in sets.train) == ["fine", "mended", "unaudited"]
    assert sets.left_out == {"known to need repair": 2} and "leaves out 2 of the 5" in caplog.text
    assert plan(recipe(tasks__held_out=NAME)).tasks["train"] == 3
    assert [task.name for task in prepared(tasks__audit="needs_repair").train] == ["faulty"]
    with pytest.raises(InputError, match="every task of more has the status needs_repair"):
        prepared(tasks__mix__more__path="more")


@pytest.mark.heavy
def test_a_run_that_has_begun_keeps_its_tasks(caplog):
    task("held/one", prose(1))
    task("train/near", f"{prose(1)} Thanks.")
    faulty("train/faulty")
    begun = {task.digest for task in load_tasks("train")}
    runner = Runner(recipe())
    sets = prepare_tasks(runner.recipe, runner, Path("generated"), build=False, begun=begun)
    runner.close()
    assert len(sets.train) == 2 and "has begun to train" in caplog.text and "a near copy" in caplog.text
