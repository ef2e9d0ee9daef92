"""Several held-out sets in one run, and keeping their copies out of training."""

import shutil
from pathlib import Path

import httpx
import pytest

from shellcamp import InputError
from shellcamp.export.card import model_card
from shellcamp.runs.plan import plan
from shellcamp.runs.smoke import cut_down
from shellcamp.runs.task_sets import check_sft_data
from shellcamp.store.runs import read_manifest
from shellcamp.tasks import held_out
from tests.support.evaluation import stored
from tests.support.files import write_chat_data
from tests.support.processes import cli
from tests.support.task_sets import prepared, prose, recipe, task
from tests.support.training import run, write_recipe
from tests.support.viewer import viewing

pytestmark = pytest.mark.heavy

BOILERPLATE = prose("boilerplate", 30)


def trained(**keys):
    return sorted(task.name for task in prepared(**keys).train)


@pytest.fixture
def as_benchmark(monkeypatch):
    monkeypatch.setattr(held_out, "checkout_of", lambda tasks: "a checkout")


def test_each_set_has_its_own_settings_score_and_gate(guesser, caplog):
    sets = {
        "right": {"path": "held_out", "select": ["right*"], "limit": 2, "attempts": 2},
        "left": {
            "path": "held_out",
            "select": "left1?",
            "agent": {"max_turns": 2},
            "sampling": {"top_p": 0.5},
        },
    }
    write_recipe(guesser, tasks={"held_out": ""}, eval={"sets": sets}, sft={"demonstrations": 2, "epochs": 1})
    shutil.copytree("held_out/right7", "train/renamed")
    outcome = run(rl=None)
    assert list(outcome.sets) == ["right", "left"] and outcome.stages == outcome.sets["right"].stages
    assert [list(scores.gates) for scores in outcome.sets.values()] == [["sft"], ["sft"]]
    assert [rollout.key.task for rollout in stored("out/eval-left/sft")] == ["left10", "left11"]
    assert (outcome.stages["sft"].tasks, len(stored("out/eval/sft"))) == (2, 4)
    used = [read_manifest(Path("out", parent, "base")).settings for parent in ("eval", "eval-left")]
    assert [(keys["agent.max_turns"], keys["sampling.top_p"]) for keys in used] == [(1, 1), (2, 0.5)]
    assert outcome.left_out == {"copies of held-out tasks": 1} and "leaves out 1 of the 5" in caplog.text
    shown = cli("report", "out").stdout
    assert "Held-out set: left" in shown and "as copies of held-out tasks: 1" in shown
    card = model_card(outcome.checkpoint)
    assert "| 2 held out as left |" in card and "over the stage before on right" in card
    with viewing(Path()) as url:
        assert "Held-out tasks: left" in httpx.get(f"{url}?at=out").text
    with pytest.raises(InputError, match=r"eval-left/base: agent.max_turns was 2 and is now 3"):
        run(rl=None, **{"eval.sets.left.agent.max_turns": 3})


def test_dry_runs_and_smoke_runs_cover_every_set():
    for index in range(6):
        task(f"held/t{index}")
    keys = {
        "tasks__train": "",
        "tasks__held_out": "",
        "tasks__generate": {"train": 1, "families": ["last-lines"]},
    }
    named = {"path": "held", "attempts": 3, "limit": 5, "agent": {"max_turns": 50}}
    whole = recipe(**keys, eval__sets__mine=named, model__context=100)
    planned = plan(whole)
    assert planned.tasks == {"train": 1, "dev": 0, "held_out": 0, "unseen": 0, "mine": 5}
    assert planned.tokens["evaluation"] == 5 * 3 * 100
    small = cut_down(whole).eval.sets["mine"]
    assert (small.limit, small.attempts, small.agent) == (4, 1, {"max_turns": 4})
    assert (
        recipe(eval__sets__t={"path": "held", "agent": {"name": "tmax"}}).eval.sets["t"].sampling["top_p"]
        == 0.95
    )
    keys["tasks__generate"]["held_out"] = 2
    assert list(prepared(**keys, eval__sets__mine=named).gated) == ["held_out", "mine"]


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"a": {}}, r"eval.sets.a.path is required"),
        ({"a": {"path": "held", "limt": 1}}, r"did you mean 'eval.sets.a.limit'"),
        ({"a": {"path": "held", "agent": {"max_turn": 1}}}, r"did you mean 'eval.sets.a.agent.max_turns'"),
        ({"a": {"path": "held", "select": ["on", "o*"]}}, r"eval.sets.a.select 'on' matches no task of held"),
        ({"../a": {"path": "held"}}, "becomes a folder's"),
        ({"dev": {"path": "held"}}, "has a set of this name already"),
    ],
)
def test_a_bad_set_is_refused_by_name(sets, message):
    task("held/one")
    task("train/other")
    with pytest.raises(InputError, match=message):
        prepared(eval__sets=sets)


@pytest.mark.parametrize("place", ["train", "more"])
def test_exact_and_near_copies_of_any_set_are_left_out(place):
    task("held/one", "Hold this.", start="a\n")
    task("named/two", prose(2))
    task("named/three", "Count the lines of the log and print the total for me.", start="c")
    task("train/same-words", "Hold this.")
    task("more/same-files", start="a\n")
    keys = {"tasks__mix__more__path": "more", "eval__sets__named": {"path": "named", "limit": 1}}
    task(f"{place}/exact", "HOLD\u00a0 \uff54his.", start="a\r\n")
    task(f"{place}/edited", f"Please: {prose(2)} Thanks.")
    task(f"{place}/reworded", "Count the lines of the log and print the total for us.", start="c")
    assert trained(**keys) == ["more/same-files", "same-words"]


def test_a_training_set_of_nothing_but_copies_is_refused():
    shutil.copytree(task("held/one"), "train/renamed")
    with pytest.raises(InputError, match=r"held/one is also training task .*renamed"):
        prepared()


def test_tasks_of_one_template_are_no_copies():
    task("held/declared", f"{prose(1)} in a.txt", family="one")
    task("train/declared", f"{prose(1)} in b.txt", family="one")
    task("held/undeclared", f"{prose(2)} in a.txt")
    for index in range(5):
        task(f"train/undeclared{index}", f"{prose(2)} in {index}.txt")
    assert len(trained()) == 6


def write_benchmark():
    for index in range(8):
        task(f"held/t{index}", f"{prose(index, 12)}\n{BOILERPLATE}", start="shared")
    task("held/short", "list open files", start="shared")


def test_a_benchmarks_requests_are_known_by_their_wording_alone(as_benchmark):
    write_benchmark()
    task("train/sibling", f"{prose('new', 12)}\n{BOILERPLATE}", start="shared", files={"tests/answer": "7"})
    task("train/other-request", "list open ports", start="shared")
    task("train/short", "List open files.")
    for index in range(7):  # So many that they look like a template's.
        task(f"train/near{index}", f"{prose(3, 12)} now{index}")
    assert trained() == ["other-request", "sibling"]


def test_conversations_about_a_named_set_are_left_out(as_benchmark):
    write_benchmark()
    prompts = ["Task:\nlist open files\nBe quick.", f"{prose(3, 12)} now", BOILERPLATE, "list open ports"]
    write_chat_data(*prompts)
    keys = {"tasks__train": "", "tasks__held_out": "", "rl": False, "sft__data": "data.jsonl"}
    keys["eval__sets__named"] = {"path": "held", "limit": 1}
    summary = check_sft_data(recipe(**keys).sft, prepared(**keys))
    assert summary["usable"] == 2
    assert summary["dropped"]["is an attempt at a held-out task"]["first"] == [
        "data.jsonl:1 at 'short'",
        "data.jsonl:2 at 't3'",
    ]
