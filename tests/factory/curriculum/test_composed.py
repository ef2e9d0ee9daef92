"""Composed tasks are solvable, strict and seeded, and their held-out splits are new to training."""

import gzip
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe, load_tasks
from shellcamp.factory.audit import command as audits
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.curriculum.composed import proof, sets
from shellcamp.factory.curriculum.composed.catalogue import Operation, catalogue
from shellcamp.factory.curriculum.composed.compose import COMPOSITIONS, draw_case
from shellcamp.factory.curriculum.composed.sets import SORTS, TaskPlace, left_out_of, share_out
from shellcamp.factory.curriculum.generate import FAMILIES, SPLITS, add_composed
from shellcamp.runs.plan import plan
from shellcamp.runs.task_sets import task_sources
from tests.support.evaluation import HOST, evaluate

EVEN_SORTS = dict.fromkeys(SORTS, 1)


def generate(folder, count, split="train", seed=0, sorts=EVEN_SORTS):
    settings = {"seed": seed, "tasks.generate.composed": count, "tasks.generate.sorts": sorts}
    return add_composed(Path(folder), load_recipe(None, HOST | settings), count=count, split=split)


def only(sort):
    return dict.fromkeys(SORTS, 0) | {sort: 1}


def cases(sort, split, count):
    return [TaskPlace(sort, number, split, 0).case() for number in range(count)]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composed")
    generate(folder, 20)
    return folder


@pytest.fixture(scope="module")
def one_of_each():
    return [draw_case(operation.task_sort, operation, "train", 0) for operation in catalogue().operations]


def test_the_families_keep_their_names_and_share_none_with_an_operation():
    names = [operation.name for operation in catalogue().operations]
    assert len(FAMILIES) == 42 and len(set(names)) == len(names)
    assert not set(FAMILIES) & {*names, *COMPOSITIONS}


def test_the_solutions_use_150_programs(one_of_each):
    drawn = [*one_of_each, *(case for sort in SORTS for case in cases(sort, "train", 30))]
    assert len(proof.programs_in("\n".join(turn for case in drawn for turn in case.turns))) >= 150


def test_no_request_shows_the_marks_of_a_wording(one_of_each):
    drawn = [*one_of_each, *(case for sort in COMPOSITIONS for case in cases(sort, "dev", 15))]
    marks = ("{it", "{source", "<show>", "|]", ",,", "\"'", "''")
    assert [case.instruction for case in drawn if any(mark in case.instruction for mark in marks)] == []


def test_no_task_is_graded_on_a_folder_that_an_image_fills():
    stories = [operation for operation in catalogue().operations if operation.topic == "stories_reports"]
    roots = {
        root
        for seed, story in enumerate(stories * 3)
        for root in draw_case("story", story, "train", seed).scene.roots
    }
    assert any(root.startswith("/usr/local/share/") for root in roots)
    assert not roots & {"/usr/local/share", "/usr/share", "/var/log", "/var/lib", "/opt", "/srv"}


def test_every_operation_holds_out_a_wording_for_dev_and_another_for_test():
    for operation in (*catalogue().operations, *catalogue().parts):
        splits = Counter(wording.split for wording in operation.wordings)
        assert splits["dev"] == splits["test"] == 1 and splits["train"] >= 3, operation.name
        assert len({wording.text for wording in operation.wordings}) == len(operation.wordings)


def test_a_split_draws_only_its_own_wordings():
    say = "\n".join(f"print {word}" for word in ("alpha", "beta", "gamma", "delta", "omega"))
    operation = Operation(name="greek", topic="", run="true", say=say)
    for split in SPLITS:
        requests = [draw_case("change", operation, split, seed).instruction for seed in range(40)]
        drawn = {wording for wording in operation.wordings if wording.text.split()[1] in " ".join(requests)}
        assert drawn == {wording for wording in operation.wordings if wording.split == split}


@pytest.mark.parametrize("sort", COMPOSITIONS)
def test_a_held_out_composition_is_in_no_other_split(sort):
    drawn = {split: cases(sort, split, 20 if sort in ("steps", "job") else 150) for split in SPLITS}
    assert {case.new for case in drawn["train"]} == {"nothing"}
    for split in ("dev", "test"):
        assert "nothing" not in {case.new for case in drawn[split]}
        new = {frozenset(case.parts) for case in drawn[split] if case.new != "wording"}
        others = {frozenset(case.parts) for other in SPLITS if other != split for case in drawn[other]}
        assert new and not new & others


def test_a_job_has_five_to_ten_steps():
    assert {len(case.parts) for case in cases("job", "train", 40)} == set(range(5, 11))


def test_a_step_that_leaves_some_modes_free_does_not_free_those_of_another():
    masked = [case for case in cases("job", "train", 150) if case.grading.mode_mask != 0o7777]
    assert masked and all(case.turns[0].count("chmod") == 1 for case in masked)


def test_a_larger_set_takes_no_task_from_any_sort():
    assert share_out(100, SORTS) == SORTS
    for count in range(1, 60):
        smaller, larger = share_out(count, SORTS), share_out(count + 1, SORTS)
        assert sum(smaller.values()) == count and all(larger[sort] >= smaller[sort] for sort in SORTS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sorts": {"jobs": 1}}, "unknown sort of composed task 'jobs'.*job"),
        ({"sorts": dict.fromkeys(SORTS, 0)}, "has the weight 0"),
        ({"split": "valid"}, "unknown split 'valid'"),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        generate("out", 1, **keys)


@pytest.mark.parametrize(
    ("match", "right", "answer", "passes"),
    [
        ("number", "12", "12 notes.txt", True),
        ("number", "12", "The mean is 12.00.", True),
        ("number", "12", "11 12 13", False),
        ("number", "12", "120", False),
        ("lines", "a b\nc", "a   b\nc\n", True),
        ("lines", "a\nb", "b\na", False),
        ("rows", "a\nb", "./b\n./a", True),
        ("rows", "a\nb", "a\nb\nc", False),
        ("counts", "3 a\n1 b", "b 1\na: 3", True),
        ("counts", "3 a\n1 b", "1 a\n3 b", False),
        ("items", "ann,bob", "bob\nann", True),
        ("items", "ann staff", "ann : ann staff", True),
        ("items", "ann,bob", "devs:x:7:ann,bob\nops:x:8:eve", False),
        ("value", "a", "", False),
    ],
)
def test_an_answer_may_differ_in_form_but_not_in_content(match, right, answer, passes):
    judge = Path(proof.__file__).with_name("judge.sh")
    script = 'source "$0"; match=$1; normalise "$2"; right=("$normal"); same_answer "$3"'
    result = subprocess.run(["bash", "-O", "extglob", "-c", script, judge, match, right, answer], check=False)
    assert (result.returncode == 0) == passes


@pytest.mark.parametrize(
    ("found", "answer", "log"),
    [
        (
            "f 644 ann:ann 1 b\na",
            "",
            "expected| a 1\nexpected| b\nactual| b\nactual| a\n/f has the wrong content",
        ),
        (
            "d 755 ann:ann  ",
            "",
            "expected| f 644 ann:ann 1\nactual| d 755 ann:ann \n"
            "/f has the wrong type, mode, owner or number of links",
        ),
        ("f 644 ann:ann 1 a 1\nb", "x\ny", "expected| z\nactual| x\nactual| y\nthe answer is wrong"),
    ],
)
def test_the_verifier_quotes_both_sides_and_ends_with_its_message(found, answer, log):
    judge = Path(proof.__file__).with_name("judge.sh")
    script = 'source "$0"; wanted[/f]=$1 found[/f]=$2 match=value right=(z); judge "$3" || echo "$why"'
    command = ["bash", "-O", "extglob", "-c", script, judge, "f 644 ann:ann 1 a 1\nb", found, answer]
    assert subprocess.check_output(command, text=True) == f"{log}\n"


@pytest.mark.heavy
def test_an_archive_under_another_name_is_the_same_however_it_was_packed():
    Path("a.backup").write_bytes(gzip.compress(b"text " * 100, compresslevel=0))
    Path("b.backup").write_bytes(gzip.compress(b"text " * 100))
    judge = Path(proof.__file__).with_name("judge.sh")
    script = 'LC_ALL=C; source "$0"; for file; do content_of $file $(wc -c < $file); echo "$text"; done'
    command = ["bash", "-O", "extglob", "-c", script, judge, "a.backup", "b.backup"]
    assert subprocess.check_output(command).splitlines() == [b"gzip of 500 bytes"] * 2


@pytest.mark.heavy
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_every_sort_passes_with_oracle_and_fails_with_nop(tasks, agent, reward):
    report = evaluate(tasks, agent)
    assert {task.metadata["sort"] for task in load_tasks(tasks)} == set(SORTS)
    assert [row.reward for row in report.rollouts] == [reward] * 20


@pytest.mark.heavy
def test_a_stray_file_fails_a_task_of_any_sort(tasks):
    for sort in tasks.glob("composed-*"):
        solution = shutil.copytree(min(sort.iterdir()), Path("spoilt", sort.name)) / "solution/solve.sh"
        solution.write_text(f"{solution.read_text()}touch ~/.stray\n")
    assert [row.reward for row in evaluate("spoilt").rollouts] == [0] * len(SORTS)


@pytest.mark.heavy
def test_a_set_keeps_the_weights_that_it_began_with(monkeypatch):
    first = generate("out", 2, sorts={})
    with pytest.raises(InputError, match="give the same weights"):
        generate("out", 2, sorts=only("job"))
    monkeypatch.setitem(SORTS, "job", 1000)
    assert generate("out", 2, sorts={}) == first


@pytest.mark.heavy
def test_generation_is_seeded_and_a_smaller_set_is_part_of_a_larger(tasks):
    generate("same", 10)
    generate("other", 10, seed=1)
    first, same, other = ({task.digest for task in load_tasks(path)} for path in (tasks, "same", "other"))
    assert same < first and not first & other


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"run": "no-such-program"}, "the image lacks no-such-program"),
        ({"run": "cat {file} > /dev/null"}, "doing nothing passes"),
        ({"run": "rm {new}"}, "the solution fails"),
        ({"run": "echo 0", "prints": "number"}, "the answer '0' can be guessed"),
    ],
)
def test_an_operation_that_cannot_be_proved_gives_up_its_place(keys, reason, monkeypatch):
    bad = Operation(name="bad", topic="", say="do the thing", **keys)
    good = Operation(name="good", topic="", run="touch {new}", say="create {new}")
    monkeypatch.setattr(sets, "_shuffled_deck", lambda *_: [bad])
    monkeypatch.setattr(sets, "_deck", lambda _: [good])
    generate("out", 1, sorts=only("change"))
    assert [task.family for task in load_tasks("out")] == ["good"]
    assert left_out_of(Path("out"))["bad"].startswith(reason)


@pytest.mark.heavy
def test_the_answer_does_not_change_what_a_reference_prints(monkeypatch):
    listing = Operation(
        name="env", topic="", run="env | grep -e ^HOME= -e ^PWD=", say="list", prints="rows", live=True
    )
    monkeypatch.setattr(sets, "_shuffled_deck", lambda *_: [listing])
    generate("made", 1, sorts=only("print"))
    assert evaluate("made").passed == 1


@pytest.mark.heavy
def test_a_recipe_trains_and_evaluates_on_composed_tasks():
    plan = {"train": 0, "held_out": 0, "composed": 3, "composed_held_out": 2, "split": "dev"}
    settings = {f"tasks.generate.{key}": value for key, value in plan.items()} | {"sft.demonstrations": 3}
    paths = task_sources(load_recipe(None, HOST | settings), Path("generated"))
    splits = {
        name: [task.metadata["split"] for task in load_tasks(paths[name])] for name in paths if paths[name]
    }
    assert splits == {"train": ["train"] * 3, "held_out": ["dev"] * 2}


@pytest.mark.heavy
def test_the_command_takes_the_seed_and_the_weights_of_the_sorts():
    options = ["--composed", "2", "--set", "tasks.generate.sorts.job=1000", "--image", "*=host"]
    options += ["--set", "seed=3"]
    subprocess.run([sys.executable, "-m", "shellcamp", "tasks", "generate", "out", *options], check=True)
    assert [task.path.name for task in load_tasks("out")] == ["job-train-3-00000", "job-train-3-00001"]


@pytest.mark.heavy
@pytest.mark.parametrize("of_a_family", [0, 1])
def test_a_dry_run_counts_composed_tasks_without_an_image(of_a_family):
    counts = {"train": of_a_family, "held_out": of_a_family, "composed": 90_000, "composed_held_out": 300}
    found = plan(load_recipe(None, {"model.name": "some/model", "sft": {}, "tasks.generate": counts}))
    families = of_a_family * len(FAMILIES)
    assert (found.tasks["train"], found.tasks["held_out"]) == (90_000 + families, 300 + families)
    with pytest.raises(InputError, match="did you mean 'job'"):
        plan(load_recipe("quickstart", {"tasks.generate.sorts.jobs": 1}))


@pytest.mark.slow
def test_every_operation_is_proved_and_no_constant_answer_pays():
    sizes = {sort: max(60, len(sets._deck(sort))) for sort in SORTS}
    generate("all", sum(sizes.values()), sorts=sizes)
    assert {name: why for name, why in left_out_of(Path("all")).items() if proof.LACKS not in why} == {}
    report = evaluate("all")
    assert report.passed == sum(sizes.values()) and report.floor < 0.02


@pytest.mark.slow
def test_a_sample_is_sound(tasks):
    found = audits.audit(str(tasks), load_recipe(None, HOST), AuditSettings(repeats=1))
    assert len(found) == 20
    assert {audit.task: audit.reasons for _, audit in found if audit.status != "sound"} == {}
