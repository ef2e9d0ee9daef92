"""Calibrating, splitting and comparing sets of tasks."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shellcamp
from shellcamp import InputError
from shellcamp.cli.sets import parse_shares
from shellcamp.factory.audit import evidence
from shellcamp.factory.curriculum.generate import generate_tasks
from shellcamp.factory.sets.calibration import calibrate, pass_rates
from shellcamp.factory.sets.overlap import overlap
from shellcamp.factory.sets.splitting import SplitSettings, split
from shellcamp.store.index import Row
from shellcamp.tasks.comparison import rare_in_common, words
from shellcamp.tasks.discover import load_tasks
from shellcamp.tasks.split import assign_families
from tests.support.audits import audited
from tests.support.chat_server import call
from tests.support.evaluation import HOST, stored
from tests.support.processes import cli
from tests.support.task_sets import CANARY, GUID, prose, task
from tests.support.tasks import REWARD, passes_if

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
HALVES = SplitSettings(shares={"train": 1, "test": 1})


def names(folder):
    return sorted(each.name for each in load_tasks(folder))


@pytest.mark.heavy
def test_calibrate_selects_a_band_and_reuses_its_rollouts(server):
    for name, check in (("easy", "true"), ("even", "[ -f done ]"), ("hard", "false")):
        task(f"t/{name}", test=passes_if(check))
    task("t/mute", test=f"rm -f {REWARD}")
    audited("t/even")
    server.script = [call("touch done\nsubmit"), call("submit")] * 20
    command = ["tasks", "calibrate", "t", "--model", "m", "--base-url", server.url, "--image", "*=host"]
    done = cli(*command, "-k", 2, "-n", 1, "--set", "rollout.retries=0", "--out", "band", "--json")
    result = json.loads(done.stdout)
    assert {each["task"]: (each["rate"], each["errors"], each["place"]) for each in result["tasks"]} == {
        "easy": (1, 0, "above"),
        "even": (0.5, 0, "inside"),
        "hard": (0, 0, "below"),
        "mute": (None, 2, "unmeasured"),
    }
    assert names("band") == ["even"] and evidence.load(Path("band/even"))
    asked = len(server.requests)
    shown = cli(*command, "-k", 2, "--set", "rollout.retries=0", "--out", "band", "--band", "0-0").stdout
    assert "1 of 4 tasks are in the band from 0 to 0" in shown
    assert len(server.requests) == asked + 2 and len(stored(result["results"])) == 8
    assert names("band") == ["hard"] and evidence.load(Path("band/.dropped/1/even"))


def test_errors_are_no_failures():
    def rate(*rewards):
        rows = [Row(task="t", attempt=0, reward=r, stop="", error=None, error_kind=None) for r in rewards]
        return pass_rates(rows, (0.1, 0.9))[0]

    assert (rate(1, 1, None).rate, rate(1, 1, None).place) == (1, "above")
    assert rate(1, 0, None, None, None).place == "unmeasured"
    assert rate(*[1, 0.5] * 4).ci95 == pytest.approx((0.215, 0.785), abs=1e-3)


@pytest.mark.parametrize(
    ("band", "out", "message"),
    [
        ((20, 80), None, "from 0 to 1"),
        ((float("nan"), 1), None, "from 0 to 1"),
        ((0.1, 0.2), None, "raise -k"),
        ((0, 1), "t/band", "lies in t"),
        ((0, 1), ".", "holds other files"),
    ],
)
def test_calibrate_refuses_before_any_rollout(band, out, message):
    task("t/one")
    recipe = shellcamp.load_recipe(None, HOST | {"agent.name": "nop", "eval.attempts": 2})
    with pytest.raises(InputError, match=message):
        calibrate("t", recipe, band, out=out and Path(out))
    assert not Path("runs").exists()


@pytest.mark.heavy
def test_split_keeps_families_whole_and_removes_no_instance_of_a_template():
    written = generate_tasks("t", count=2)
    result = json.loads(cli("tasks", "split", "t", "--out", "parts", "--json").stdout)
    parts = [load_tasks(f"parts/{name}") for name in ("train", "dev", "test")]
    assert result["removed"] == [] and sum(map(len, parts)) == len(written)
    assert set(Counter(family for part in parts for family in {t.family for t in part}).values()) == {1}
    assert len(parts[0]) / len(written) == pytest.approx(0.8, abs=0.08)


def test_split_removes_duplicates_and_keeps_the_best_audited():
    text, template = prose(1), prose(2, 200)
    task("t/a", text, start="one\n")
    task("t/b", text.upper().replace(" ", "\r\n"), start="\ufeffone\r\n")
    task("t/c", f"Please {text}", start="one\n")
    task("t/d", text.replace(text.split()[30], "other"))
    task("t/e", start="one\n")
    task("t/f", files={"tests/test.sh": None})
    for index in range(6):
        task(f"t/made{index}", f"{template} {prose(f'own{index}', 12)}")
    task("t/kin1", f"{prose(3)} one", family="kin")
    task("t/kin2", f"{prose(3)} two", family="Kin")
    audited("t/b")
    removed = {each.task: (each.kind, each.of) for each in split("t", HALVES, None).removed}
    assert removed == {"a": ("copy", "b"), "c": ("reworded", "b"), "d": ("alike", "b"), "f": ("broken", None)}


def test_split_resumes_and_never_moves_a_task():
    for index in range(4):
        task(f"t/{index}/same", family=["Logs", "logs ", "web", "WEB"][index], test="shared")
    shutil.move("t/0/same/tests", "tests")
    Path("t/0/same/tests").symlink_to("../../../tests")
    first = split("t", HALVES, Path("deep/er/parts"))
    assert sorted(part.tasks for part in first.parts.values()) == [["0/same", "1/same"], ["2/same", "3/same"]]
    shutil.rmtree("deep/er/parts/test")
    assert split("t", HALVES, first.path) == first
    assert {t.digest for t in load_tasks(first.path)} == {t.digest for t in load_tasks("t")}
    with pytest.raises(InputError, match="--seed was 0 and is now 1"):
        split("t", HALVES.model_copy(update={"seed": 1}), first.path)
    task("t/1/same", "Another.", family="logs")
    with pytest.raises(InputError, match="would change or move"):
        split("t", HALVES, first.path)
    with pytest.raises(InputError, match="3 parts need as many families, and the tasks have 2"):
        split("t", SplitSettings(shares={"a": 1, "b": 1, "c": 1}), None)
    with pytest.raises(InputError, match="did you mean 'family'"):
        split("t", HALVES.model_copy(update={"by": "famly"}), None)


@quick
@given(st.lists(st.integers(1, 40), min_size=3, max_size=40), st.integers(0, 9))
def test_no_part_is_empty_or_far_from_its_share(counts, seed):
    sizes, shares = {str(n): count for n, count in enumerate(counts)}, {"a": 8, "b": 1, "c": 1}
    places = assign_families(sizes, shares, seed)
    assert places == assign_families(dict(reversed(sizes.items())), shares, seed)
    for part, share in shares.items():
        got = sum(sizes[name] for name in sizes if places[name] == part)
        assert got and abs(got - share / 10 * sum(counts)) <= 2 * max(counts)


@quick
@given(st.lists(st.sets(st.integers(0, 12)), max_size=8))
def test_the_sorted_search_agrees_with_comparing_every_pair(sets):
    counts = Counter(gram for each in sets for gram in each)
    rare = [{gram for gram in each if counts[gram] <= 3} for each in sets]
    assert list(rare_in_common([np.array(sorted(each), np.uint64) for each in sets], 3)) == [
        (i, j, len(a & b), 2 * len(a & b) / (len(a) + len(b)))
        for i, a in enumerate(rare)
        for j, b in enumerate(rare)
        if i < j and a & b
    ]


@pytest.mark.parametrize("text", ["", "8,1,1", "a=0,b=1", "a=1,A=2", "../a=1", "a=nan", "a=" + "9" * 400])
def test_bad_shares_are_refused(text):
    assert parse_shares("Train = 90%, test=10%") == {"train": 90, "test": 10}
    with pytest.raises(InputError, match="--shares"):
        parse_shares(text)


@pytest.mark.heavy
def test_overlap_finds_passages_copies_and_canaries():
    text, stock = prose(1).split(), prose(2, 13)
    task("bench/other", f"{stock} {prose(3)}")
    task("bench/short", "Say hi.")
    task("bench/x", f"<!-- {CANARY} -->\n{stock} {' '.join(text)}")
    task("t/thirteen", f"{stock} and {',  '.join(text[5:18]).upper()}")
    task("t/twelve", f"{prose(4)} {' '.join(text[5:17])}")
    task("t/copy", "say  HI.")
    task("t/marked", files={"tests/data.txt": f"id: {GUID}"})
    task("t/unread", files={"instruction.md": None})
    result = json.loads(cli("tasks", "overlap", "t", "bench", "--out", "clean", "--json").stdout)
    hits = {each["task"]: each for each in result["overlapping"]}
    assert hits.keys() == {"thirteen", "copy", "marked"} and names("clean") == ["twelve"]
    assert hits["thirteen"]["passage"] == {
        "grams": 2,
        "share": 2 / 15,
        "text": " ".join(text[5:18]),
        "of": "x",
    }
    assert hits["copy"]["same_as"] == "short" and hits["marked"]["canary"].endswith("tests/data.txt")
    assert [Path(each).name for each in result["unread"]] == ["unread"]
    assert len(overlap("t", "bench", words=12).overlapping) == 4
    assert [each.task for each in overlap("t", "bench/short").overlapping] == ["copy"]


@settings(derandomize=True, database=None)
@given(st.text(st.characters(max_codepoint=127)))
def test_the_words_of_ascii_text_are_its_runs_of_word_characters(text):
    assert words(text) == re.findall(r"\w+", text.casefold())
