"""`run` trains only on tasks and conversations that are fit for it."""

import pytest

import shellcamp
from shellcamp import InputError
from shellcamp.rollout.runner import Runner
from shellcamp.runs.plan import plan
from shellcamp.runs.task_sets import check_sft_data
from tests.support.audits import audited
from tests.support.files import write_chat_data
from tests.support.task_sets import CANARY, GUID, prepared, recipe, task

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("place", ["train", "more"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"instruction": f"<!-- {CANARY} -->\nDo it."}, "bad/instruction.md: carries a benchmark's canary"),
        ({"solve": "echo " + GUID.replace("abcd", "ffff")}, "solve.sh: carries a benchmark's canary"),
    ],
)
def test_run_refuses_a_canary_before_building(place, bad, message, monkeypatch):
    for folder in ("train", "more"):
        for index in range(3):
            task(f"{folder}/fine{index}", "Hold this.")
    task("held/one", "Hold this.", start="a\n", solve="# " + CANARY.replace("abcd", "ffff"))
    keys = {"tasks__mix__more__path": "more", "tasks__limit": 1}
    assert len(prepared(**keys).train) == 2
    task(f"{place}/bad", **bad)
    monkeypatch.setattr(Runner, "admit", lambda *_, **__: pytest.fail("went on to the images"))
    with pytest.raises(InputError, match=message):
        shellcamp.run(recipe(**keys), "out")


def test_a_dry_run_checks_folders_without_fetching_the_benchmark():
    audited(task("train/fine"))
    task("train/bad", solve=f"# {CANARY}")
    with pytest.raises(InputError, match="canary"):
        plan(recipe(tasks__held_out="terminal-bench@2.1"))
    assert plan(recipe(tasks__held_out="terminal-bench@2.1", tasks__audit="sound")).tasks["train"] == 1


def test_a_conversation_with_a_canary_is_not_trained_on():
    task("held/one")
    write_chat_data("a", CANARY)
    keys = {"tasks__train": "", "rl": False, "sft__data": "data.jsonl"}
    summary = check_sft_data(recipe(**keys).sft, prepared(**keys))
    assert summary["usable"] == 1 and list(summary["dropped"]) == ["carries a benchmark's canary"]


def test_a_recipe_selects_by_audit_status(caplog):
    for place in ("train/sound", "train/edited", "more/sound"):
        audited(task(place))
    audited(task("train/unproven"), has_solution=False)
    task("train/edited", "Another.")
    task("train/new")
    task("held/one")

    def selected(statuses, **keys):
        sets = prepared(tasks__audit=statuses, **keys)
        assert len(sets.held_out) == 1
        return [each.name for each in sets.train]

    assert selected(["Sound"], tasks__mix__more__path="more", tasks__limit=1) == ["sound", "more/sound"]
    assert "1 void, 1 unaudited, 1 unproven" in caplog.text and "was edited after its audit" in caplog.text
    assert selected("unproven, unaudited") == ["new", "unproven"]
    assert len(selected([])) == 4
    with pytest.raises(InputError, match="selects none of the tasks of train"):
        selected("blocked")
    with pytest.raises(InputError, match="'verified': Input should be 'sound'"):
        selected("verified")
    with pytest.raises(InputError, match=r"tasks\.audit selects among"):
        plan(recipe(tasks__audit="sound", tasks__train="", tasks__generate__train=1))
