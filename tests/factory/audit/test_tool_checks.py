"""`tasks audit` on tool tasks and questions."""

from datetime import date, timedelta
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.factory.audit import command as audits
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.repair.command import RepairSettings, audit_and_repair
from shellcamp.factory.sets.trainable import select_by_status
from shellcamp.tasks.discover import load_tasks
from tests.support.files import write_jsonl
from tests.support.lockers import GOLD, write_lockers

pytestmark = pytest.mark.heavy

RECIPE = load_recipe()
OPEN = "db.holders != [] and db.opened <= str(datetime.date.today()) <= db.closes"


def audited(source, **settings):
    return {task.name: found for task, found in audits.audit(source, RECIPE, AuditSettings(**settings))}


def kinds(found):
    return found.status, [each.kind for each in found.findings]


def test_each_fault_of_a_tool_task_is_named():
    cases = {
        "sound": ({}, "sound", []),
        "idle": ({"check": "True"}, "needs_repair", ["nop_passes"]),
        "wrong": ({"gold": [["rent", {"holder": "dev"}]]}, "needs_repair", ["solution_fails"]),
        "raises": ({"gold": [*GOLD, ["rent", {}]]}, "needs_repair", ["solution_fails"]),
        "syntax": ({"check": "1 +"}, "needs_repair", ["broken_tests"]),
        "crashes": ({"check": "db.holders[0] == 'ops'"}, "needs_repair", ["broken_tests"]),
        "lax": ({"check": "'ops' in db.holders", "gold": GOLD * 2}, "sound", ["left_out"]),
        "stamped": ({"stamp": "datetime.datetime.now()"}, "sound", ["clock"]),
        "token": ({"stamp": "secrets.token_hex(4)"}, "sound", ["random"]),
        "dice": ({"stamp": "random.random()", "check": "'' < db.stamp < '0.5'"}, "needs_repair", ["random"]),
    }
    for name, (task, _, _) in cases.items():
        write_lockers(f"set/{name}", **task)
    found = audited("set", repeats=1)
    assert {name: kinds(found[name]) for name in cases} == {name: case[1:] for name, case in cases.items()}
    assert "gold call 2 (rent) fails" in found["raises"].reasons[0]
    assert found["stamped"].findings[0].reason.startswith("only the hash varies: stamp")
    assert "verify varies too" in found["dice"].reasons[0]

    assert [task.name for task in select_by_status(load_tasks("set"), ["sound"], "set")] == [
        name for name in sorted(cases) if cases[name][1] == "sound"
    ]
    assert audited("set/lax", strict=True)["lax"].status == "needs_repair"
    Path("set/sound/db.json").write_text('{"holders": ["ops"]}')
    assert evidence.load(Path("set/sound")) is None
    rechecks = [audits.recheck_all(f"set/{name}", RECIPE)[0].recheck for name in ("sound", "lax", "syntax")]
    assert rechecks == ["void", "holds", "holds"]


def test_the_day_on_which_a_task_expires_is_found_with_its_field():
    def day(offset):
        return str(date.today() + timedelta(days=offset))

    # The stamp holds the same date, and has nothing to do with it.
    write_lockers("set/past", check=OPEN, db={"stamp": day(-200), "opened": day(-203), "closes": day(-200)})
    write_lockers("set/soon", check=OPEN, db={"closes": day(9)})
    found = audited("set", repeats=1)
    assert kinds(found["past"]) == ("needs_repair", ["solution_fails", "clock"])
    assert (
        f"fails on {day(-199)} (verify gives 0.0), because of closes = {day(-200)}"
        in found["past"].reasons[1]
    )
    assert kinds(found["soon"]) == ("needs_repair", ["clock"])
    assert f"passes on {day(9)}" in found["soon"].reasons[0]
    scripts = sorted(Path("set/.audit/past/findings").iterdir())
    rewards = [audits.probe("set/past", file, RECIPE, solution=False, step=0).reward for file in scripts]
    assert rewards == [0, 1]
    Path("probe.sh").write_text("ls")
    with pytest.raises(InputError, match=r"probe\.sh: this task has no shell"):
        audits.probe("set/past", Path("probe.sh"), RECIPE, solution=False, step=0)
    with pytest.raises(InputError, match="are for terminal tasks"):
        audit_and_repair("set", RECIPE, AuditSettings(), RepairSettings(model=True))


def test_each_question_has_its_own_audit():
    rows = [
        {
            "id": "read",
            "answer": 7,
            "file": "n.txt",
            "solution": ["n = open('n.txt').read()", "final_answer(n)"],
        },
        {"id": "wrong", "answer": 8, "solution": "final_answer(3 + 4)"},
        {"id": "bare", "answer": "blue"},
        {"id": "dot", "answer": "."},
        {"id": "lost", "answer": 1, "file": "gone.txt"},
    ]
    Path("n.txt").write_text("7")

    def write():
        write_jsonl("q.jsonl", *(row | {"question": "Which?"} for row in rows))

    write()
    found = audited("q.jsonl", repeats=1)
    assert {name: kinds(each) for name, each in found.items()} == {
        "read": ("sound", []),
        "wrong": ("needs_repair", ["solution_fails"]),
        "bare": ("unproven", []),
        "dot": ("needs_repair", ["placeholder"]),
        "lost": ("blocked", []),
    }
    assert "gone.txt" in found["lost"].reasons[0] and "answered '7'" in found["wrong"].reasons[0]
    rows[1]["answer"] = 7
    write()
    assert [task.name for task in select_by_status(load_tasks("q.jsonl"), ["sound", "unproven"], "q")] == [
        "read",
        "bare",
    ]
    assert [each.recheck for each in audits.recheck_all("q.jsonl", RECIPE)[:3]] == ["holds", "void", "holds"]
