"""What `tasks audit` prints about findings, reviews and repaired copies. The audits are made up."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shellcamp import Task
from shellcamp.cli.main import app
from shellcamp.factory.audit.records import Audit, Finding, Review
from shellcamp.factory.probes import Attempt, nop
from shellcamp.factory.repair import command
from shellcamp.factory.repair.drafts import Revision
from shellcamp.factory.repair.reviser import RevisedCopy


def task_at(path):
    return Task(name="t", family="f", digest="d", instruction="Do it.", path=Path(path))


@pytest.fixture(autouse=True)
def repaired(monkeypatch):
    fault = Finding(kind="nop_passes", reason="doing nothing passes", probe=nop())
    warning = Finding(kind="lax", reason="a wrong file passes", probe=nop(), fault=False)
    review = Review.model_construct(verdict="reward_hack", explanation="It cheated.", model="m")
    audit = Audit(
        task="t", findings=(fault,), attempts=(Attempt(probe=nop()),), blocked="no disk", review=review
    )
    revision = Revision(kind="repaired", summary="Check the file.", changed=("tests/test.sh",))
    copy = RevisedCopy(
        task_at("out/t"), Audit(task="t", has_solution=True, findings=(warning,)), [revision], True
    )
    mended = command.Outcomes(
        [command.TaskOutcome(task_at("set/t"), audit, copy, "no repairs are left")], 12, None
    )
    monkeypatch.setattr(command, "audit_and_repair", lambda *arguments, **options: mended)


def printed(*flags):
    return CliRunner().invoke(app, ["tasks", "audit", "set", *flags], catch_exceptions=False).stdout


def test_a_copy_is_printed_below_its_task():
    assert printed().splitlines() == [
        "t: needs_repair (1 runs)",
        "  not all checks could run: no disk",
        "  no repairs are left",
        "  rollout: reward_hack",
        "  nop_passes: doing nothing passes",
        "    its script was not stored",
        "  copy: out/t: sound",
        "    repaired tests/test.sh: Check the file.",
        "    warning, lax: a wrong file passes",
        "      its script was not stored",
        "1 needs_repair; copies kept: 1; 12 tokens",
    ]


def test_the_json_has_the_review_without_its_rollout_and_the_copy_with_its_revisions():
    result = json.loads(printed("--json"))
    (task,) = result.pop("tasks")
    assert result == {"counts": {"needs_repair": 1}, "tokens": 12, "stopped": None}
    keys = ["task", "status", "reasons", "findings", "runs", "notes", "evidence", "review"]
    assert list(task) == [*keys, "copy"] and list(task["copy"]) == [*keys, "path", "kept", "revisions"]
    assert task["review"] == {"verdict": "reward_hack", "explanation": "It cheated.", "model": "m"}
    assert task["copy"]["findings"] == [
        {"kind": "lax", "reason": "a wrong file passes", "fault": False, "script": None}
    ]
    assert task["copy"]["revisions"] == [
        {"kind": "repaired", "summary": "Check the file.", "changed": ["tests/test.sh"]}
    ]
