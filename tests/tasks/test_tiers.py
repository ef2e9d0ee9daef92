"""Tiers and families, sets of tool tasks and questions, and the recipes for the general-agent corpus."""

from contextlib import closing
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, load_recipe
from shellcamp.factory.audit import command as audits
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.sets.calibration import calibrate
from shellcamp.factory.sets.overlap import overlap
from shellcamp.factory.sets.splitting import SplitSettings, split
from shellcamp.factory.sets.trainable import refuse_canaries, select_by_status
from shellcamp.rollout.runner import Runner
from shellcamp.runs.plan import plan
from shellcamp.runs.task_sets import prepare_tasks
from shellcamp.tasks.discover import load_tasks
from shellcamp.tasks.held_out import refuse_held_out
from tests.support.files import write_jsonl
from tests.support.lockers import write_lockers

HALVES = SplitSettings(shares={"a": 1, "b": 1})


@pytest.fixture
def corpus():
    for name in [f"{family}_t{tier}" for family in "pqrs" for tier in (0, 1)] + ["p_t1_backup"]:
        write_lockers(f"set/{name}", instruction=f"Rent a locker, {name}.")


def sets(**tasks):
    recipe = load_recipe(None, {"agent.name": "tools"} | {f"tasks.{key}": tasks[key] for key in tasks})
    with closing(Runner(recipe)) as runner:
        found = prepare_tasks(recipe, runner, Path("generated"), build=False)
    return [task.name for task in found.train], [task.name for task in found.held_out]


def questions(file, *rows):
    write_jsonl(file, *rows)
    return load_tasks(file)


def test_tiers_are_read_in_any_usual_form():
    for given, tiers in ((2, (2,)), ("4, 0-2", (0, 1, 2, 4)), ([3, 1, 3], (1, 3)), ("", ())):
        assert load_recipe(None, {"tasks.tiers": given}).tasks.tiers == tiers
    for bad in ("easy", "3-1", -1):
        with pytest.raises(InputError, match=r"tasks\.tiers"):
            load_recipe(None, {"tasks.tiers": bad})


@pytest.mark.heavy
def test_a_share_of_the_families_is_held_out_whatever_the_tiers(corpus, caplog):
    train, held = sets(train="set", held_out_share=0.5)
    assert len({name[0] for name in held}) == 2 and not {n[0] for n in train} & {n[0] for n in held}
    first = [[name for name in part if name.endswith("t0")] for part in (train, held)]
    assert list(sets(train="set", held_out_share=0.5, tiers=[0])) == first and not caplog.text

    recipe = load_recipe(None, {"agent.name": "nop", "tasks.tiers": 0, "tasks.held_out_share": 0.5})
    assert [row.task for row in shellcamp.evaluate("set", recipe, "out", held_out=True).rollouts] == first[1]
    with pytest.raises(InputError, match=r"tasks\.tiers was \[0\]"):
        shellcamp.evaluate("set", load_recipe(None, {"agent.name": "nop"}), "out")
    with pytest.raises(InputError, match=r"which has tiers \[0, 1\]"):
        sets(train="set", held_out_share=0.5, tiers=[4])
    with pytest.raises(InputError, match=r"replaces tasks\.held_out"):
        sets(train="set", held_out="set", held_out_share=0.5)
    assert {name[0] for name in sets(train="set", held_out="set/p_t1_backup")[0]} == set("qrs")
    with pytest.raises(InputError, match="near copy of a held-out task, such as p_t0 of p_t1_backup"):
        sets(train="set/p_t0", held_out="set/p_t1_backup")


def test_a_split_keeps_a_familys_tiers_and_strays_together(corpus):
    write_lockers("set/z_t0", instruction="rent a locker,  P_T0.")
    write_lockers("set/q_t2", instruction="Rent a locker, q_t1.", db={"stamp": "another database"})
    found = split("set", HALVES, Path("parts"))
    assert [(each.task, each.kind, each.of) for each in found.removed] == [("z_t0", "copy", "p_t0")]
    one, other = ({task.family for task in load_tasks(f"parts/{part}")} for part in "ab")
    assert one | other == set("pqrs") and not one & other


@pytest.mark.heavy
def test_questions_are_compared_and_copied_one_by_one():
    Path("questions.csv").write_text("a,b")
    rows = [
        {"id": f"../{n}", "question": f"What is {n} squared?", "answer": n * n, "Level": 1} for n in (2, 3)
    ]
    rows.append({"id": "file", "question": "What is 2 squared?", "answer": "b", "file": "questions.csv"})
    tasks = questions("all.jsonl", *rows)
    audits.audit("all.jsonl", load_recipe(), AuditSettings())
    assert not split("all.jsonl", HALVES, Path("parts")).removed
    copies = select_by_status(load_tasks("parts"), ["unproven"], "parts")
    assert {t.name: (t.digest, t.metadata) for t in copies} == {t.name: (t.digest, t.metadata) for t in tasks}
    oracle = load_recipe(None, {"agent.name": "oracle"})
    calibrate("all.jsonl", oracle, (1, 1), out=Path("easy"))
    assert len(load_tasks("easy")) == 3

    held = questions("held.jsonl", rows[1] | {"id": "renamed"})
    refuse_held_out([tasks[0], tasks[2]], "training", held)
    with pytest.raises(InputError, match=r"renamed of .* is also training task \.\./3"):
        refuse_held_out(tasks, "training", held)
    assert [hit.task for hit in overlap("all.jsonl", "held.jsonl", out=Path("clean")).overlapping] == ["../3"]
    assert len(load_tasks("clean")) == 2
    marked = questions("marked.jsonl", rows[0] | {"note": "-".join(["bench", "canary"])}, rows[1])
    with pytest.raises(InputError, match="carries a benchmark's canary"):
        refuse_canaries(marked)
    with pytest.raises(InputError, match="which a copy might lose"):
        split("marked.jsonl", HALVES, Path("laundered"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("size", "gpus", "batch", "fits"),
    [("0.6b", 2, 16, True), ("4b", 8, 512, True), ("30b-a3b", 16, 512, False)],
)
def test_the_general_agent_recipes_have_the_published_settings(size, gpus, batch, fits):
    recipe = load_recipe(f"general-agent-{size}")
    found = plan(recipe)
    assert (found.gpus, recipe.rl.groups * recipe.rl.group_size, not found.warnings) == (gpus, batch, fits)
    assert found.tasks["train"] + found.tasks["held_out"] == 4417
    changed = [line for line in found.not_honoured if "this recipe has" in line]
    assert changed == ["tasks.held_out_share = 0: this recipe has 0.05"]
