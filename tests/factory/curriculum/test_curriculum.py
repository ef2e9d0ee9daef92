"""Every family of generated tasks is solvable, strict and seeded."""

import itertools
import shutil
from collections import Counter
from pathlib import Path

import pytest

from shellcamp import generate_tasks, load_recipe, load_tasks
from shellcamp.factory.audit import command as audits
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.curriculum.case import WORDS
from shellcamp.factory.curriculum.generate import FAMILIES, SPLITS, draw_cases
from tests.support.evaluation import HOST, evaluate


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curriculum")
    generate_tasks(folder, count=3, seed=7)
    return folder


def test_size():
    tiers = Counter(tier for tier, _ in FAMILIES.values())
    assert len(FAMILIES) >= 30 and sorted(tiers) == [1, 2, 3]
    assert len(set(WORDS)) == len(WORDS)


@pytest.mark.heavy
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_every_family_passes_with_oracle_and_fails_with_nop(tasks, agent, reward):
    report = evaluate(tasks, agent)
    assert set(report.breakdown["family"]) == set(FAMILIES)
    assert [row for row in report.rollouts if row.reward != reward] == []


@pytest.mark.slow
def test_every_family_is_sound():
    generate_tasks("one", count=1, seed=7)
    found = audits.audit("one", load_recipe(None, HOST), AuditSettings(repeats=1))
    assert len(found) == len(FAMILIES)
    assert {audit.task: audit.reasons for _, audit in found if audit.status != "sound"} == {}


@pytest.mark.heavy
@pytest.mark.parametrize(
    "spoil",
    [
        lambda script: script + "touch .stray\n",
        lambda script: script + "find . -type f -not -path '*.git/*' -exec sh -c 'echo x >> $0' {} ';'\n",
        lambda script: script + "find . -type f -not -path '*.git/*' -print -quit | xargs rm\n",
        lambda script: "".join(script.splitlines(True)[:-1]),
    ],
    ids=["stray file", "contents changed", "file lost", "last step left out"],
)
def test_verifiers_are_strict(tasks, spoil):
    for family in tasks.iterdir():
        solution = shutil.copytree(min(family.iterdir()), Path("spoilt", family.name)) / "solution/solve.sh"
        solution.write_text(spoil(solution.read_text()))
    assert [row for row in evaluate("spoilt").rollouts if row.reward != 0] == []


def test_generation_is_seeded(tasks):
    generate_tasks("same", count=3, seed=7)
    generate_tasks("other", count=3, seed=8)
    first, same, other = ({task.digest for task in load_tasks(path)} for path in (tasks, "same", "other"))
    assert first == same and not first & other


@pytest.mark.parametrize("family", FAMILIES)
def test_splits_share_no_instruction_whatever_the_seeds(family):
    sets = [
        {
            case.instruction
            for seed in (0, 1)
            for case in itertools.islice(draw_cases(family, split, seed), 20)
        }
        for split in SPLITS
    ]
    assert len(set.union(*sets)) == sum(map(len, sets))
    assert len({text.split()[0] for text in sets[0]}) >= 2, "several phrasings"


def test_the_recipe_families_holds_out_enough_tasks_that_need_a_look():
    plan = load_recipe("families").tasks.generate
    turns = [len(next(draw_cases(name, "test", 0)).turns) for name in FAMILIES if name not in plan.unseen]
    assert plan.split == "test" and len(turns) * plan.held_out >= 150
    assert sum(count > 1 for count in turns) >= len(turns) / 5


@pytest.mark.heavy
def test_verifiers_survive_an_editor(tasks):
    for family in tasks.iterdir():
        test = shutil.copytree(min(family.iterdir()), Path("edited", family.name)) / "tests/test.sh"
        test.write_bytes(test.read_bytes().replace(b"\n", b"  \r\n\r\n"))
    assert evaluate("edited").passed == len(FAMILIES)
