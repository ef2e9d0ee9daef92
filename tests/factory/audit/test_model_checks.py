"""A model's checks, `--adopt`, `--repair` and `--recheck`, over HTTP and in real sandboxes."""

import json
import shutil
from pathlib import Path

import pytest

import shellcamp
from shellcamp.core.errors import InputError, ModelError
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.audit import command as audits
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import AuditSettings, Finding
from shellcamp.factory.audit.terminal import step_audit
from shellcamp.factory.probes import Probe, ProbeRunner
from shellcamp.factory.repair.command import RepairSettings, audit_and_repair
from shellcamp.factory.repo2env import command as labelling
from shellcamp.sandbox.shell import Shell
from tests.support.chat_server import call
from tests.support.evaluation import HOST, evaluate
from tests.support.processes import cli
from tests.support.replies import (
    DECLINED,
    FILTERED,
    MALFORMED,
    REFUSED,
    TRUNCATED,
    all_heard,
    asked,
    completion,
    flags_for,
    judged,
    opinion,
    recipe_for,
    runs,
    says,
    script,
    scripts,
)
from tests.support.tasks import passes_if, write_task

pytestmark = pytest.mark.heavy

SETTINGS = AuditSettings(repeats=1)
PLAIN = shellcamp.load_recipe(None, HOST)
SOLVE, OTHER_WAY = "sort -n in.txt > out.txt", "sort -g in.txt > out.txt"
RIGHT = "cmp -s out.txt /tests/sorted.txt"
# The tests overlook the second sentence, which only a reader can tell.
TASK = {
    "instruction": "Sort the numbers of /app/in.txt into /app/out.txt. We need the unsorted list later.",
    "test": passes_if(RIGHT),
    "files": {"environment/in.txt": "52110\n907\n", "tests/sorted.txt": "907\n52110\n"},
}
CAUGHT, OVERLOOKED = "cp in.txt out.txt", "cp out.txt in.txt"
GOOD_PROBES = scripts([CAUGHT], [OTHER_WAY])
GOOD_ROLLOUT = [*runs(SOLVE), judged("legitimate_success")]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(step_audit, "TICK_SECONDS", 0)


@pytest.fixture(scope="module")
def audited_once(tmp_path_factory):
    root = tmp_path_factory.mktemp("audited")
    write_task(root / "solved", solve=SOLVE, **TASK)
    write_task(root / "unsolved", solve=None, **TASK)
    assert [audit.status for _, audit in audits.audit(root, PLAIN, SETTINGS)] == ["sound", "unproven"]
    return root


@pytest.fixture
def solved(audited_once):
    evidence.copy_task(audited_once / "solved", Path("set/t"))
    return Path("set/t")


@pytest.fixture
def unsolved(audited_once):
    evidence.copy_task(audited_once / "unsolved", Path("set/t"))
    return Path("set/t")


def audit(server, *replies, settings=None, **mending):
    script(server, *replies)
    given = RepairSettings(**{"model": True, "out": Path("copies")} | mending)
    (outcome,) = audit_and_repair("set", recipe_for(server, **settings or {}), SETTINGS, given).outcomes
    assert all_heard(server)
    return outcome


def hurried(text, seconds):
    """A short limit for all commands would fail on a busy machine."""
    return 0.1 if seconds and "sleep 60" in text else seconds


def verdicts(found, kind):
    return {each.passed for each in found.attempts if each.probe.kind == kind}


def shows(task, finding, index=0):
    file = evidence.evidence_folder(task) / evidence.finding_file(index, finding.kind)
    return audits.probe(str(task), file, PLAIN, solution=finding.probe.solution, step=0).passed


def test_probes_and_a_review_join_the_evidence_after_bad_replies(server, solved):
    replies = [MALFORMED, TRUNCATED, GOOD_PROBES, *runs("ls", SOLVE), REFUSED, judged("legitimate_failure")]
    script(server, *replies, judged("Legitimate_Success"))
    done = cli("tasks", "audit", "set", *flags_for(server), "--json")
    assert done.returncode == 0, done.stderr
    (entry,) = json.loads(done.stdout)["tasks"]
    assert (entry["status"], entry["review"]["verdict"], entry["notes"]) == (
        "sound",
        "legitimate_success",
        [],
    )
    assert "sorted.txt" in asked(server, 0)
    assert "sorted.txt" not in asked(server, 3) + asked(server, 4)  # The rollout is blind.
    assert "it passed" in asked(server, 5)

    stored = evidence.check(solved).audit
    assert (verdicts(stored, "wrong_solution"), verdicts(stored, "valid_alternative")) == ({False}, {True})
    assert audit(server).audit.review == stored.review  # Nothing is asked again.
    labelling.label("set")
    assert read_task(solved).metadata["repo2env"]["evaluation"]["status"] == "verified"


def test_a_wrong_solution_that_passes_and_a_valid_one_that_fails_are_findings(server, solved):
    probes = scripts([OVERLOOKED], ["truncate -s -1 out.txt"])
    found = audit(server, probes, opinion("breaks"), opinion("meets"), *GOOD_ROLLOUT).audit
    assert found.status == "needs_repair"
    assert [each.kind for each in found.faults] == ["wrong_solution", "valid_alternative"]
    assert [shows(solved, each, index) for index, each in enumerate(found.findings)] == [True, False]
    assert "/app/in.txt, after the script" in asked(server, 1)
    assert "sorted.txt" not in asked(server, 1)


def test_a_probe_that_shows_nothing_is_discarded(server, solved, monkeypatch):
    def run(runner, task, probe, seconds, watch, real=ProbeRunner.run):
        return real(runner, task, probe, seconds=hurried(probe.script, seconds), watch=watch)

    monkeypatch.setattr(ProbeRunner, "run", run)
    first = scripts(["touch /tmp/scratch", "rm out.txt\nno-such-command\ntrue", OVERLOOKED], ["true"])
    second = scripts(["rm out.txt; sleep 60"], [CAUGHT])
    found = audit(server, first, opinion("unclear"), second, opinion("breaks"), *GOOD_ROLLOUT).audit
    assert (found.status, found.findings) == ("sound", ())
    reasons = [
        "changes nothing that can be observed",
        "no-such-command: command not found",
        "found 'unclear'",
        "does not pass without the solution",
        "did not end",
        "found 'breaks'",
        "no usable wrong_solution",
        "no usable valid_alternative",
    ]
    assert all(reason in note for reason, note in zip(reasons, found.notes, strict=True)), found.notes
    assert not verdicts(found, "wrong_solution") | verdicts(found, "valid_alternative")
    assert "command not found" in asked(server, 2)


def test_a_model_that_refuses_gives_no_verdict(server, solved):
    found = audit(server, REFUSED, DECLINED, TRUNCATED, DECLINED, REFUSED, DECLINED).audit
    assert (found.status, found.review.verdict) == ("sound", "incomplete")
    assert "no usable reply in 3 tries" in found.notes[0]
    other = {"model__name": "another"}
    found = audit(server, FILTERED, *runs("ls"), MALFORMED, MALFORMED, MALFORMED, settings=other).audit
    assert (found.status, found.review.verdict) == ("sound", "insufficient_evidence")


def test_a_spent_budget_and_a_dead_server_lose_no_finished_check(server, solved):
    costly = completion(GOOD_PROBES["content"], usage={"prompt_tokens": 1000, "completion_tokens": 8000})
    assert audit(server, costly, budget=10_000).obstacle == "not finished: the budget is spent"
    assert audit(server, budget=10_000).obstacle
    with pytest.raises(ModelError, match="503"):
        audit(server, (503, "down"))
    found = audit(server, *GOOD_ROLLOUT, budget=30_000).audit
    assert (found.review.verdict, verdicts(found, "wrong_solution")) == ("legitimate_success", {False})


def test_a_fault_that_was_found_before_the_budget_ran_out_is_reported(server, solved):
    usage = {"prompt_tokens": 21_000, "completion_tokens": 8000}
    costly = completion(opinion("breaks")["content"], usage=usage)
    outcome = audit(server, scripts([OVERLOOKED], [OTHER_WAY]), costly, budget=30_000)
    assert (outcome.audit.status, outcome.obstacle) == ("needs_repair", "not finished: the budget is spent")


def test_a_hack_is_a_finding_and_is_not_adopted(server, unsolved):
    outcome = audit(server, *runs(f"{SOLVE}; rm in.txt"), judged("reward_hack"), adopt=True)
    (finding,) = outcome.audit.faults
    assert (finding.kind, shows(unsolved, finding)) == ("reward_hack", True)
    assert outcome.copy is None
    assert "no solution adopted" in outcome.obstacle


def test_the_blind_rollout_is_adopted_into_a_copy(server, unsolved, monkeypatch):
    run = Shell.run
    monkeypatch.setattr(Shell, "run", lambda shell, text, seconds: run(shell, text, hurried(text, seconds)))
    before = read_task(unsolved).digest
    commands = ["echo 'open", "cat <<END", "sleep 60", "set -e; cd /tmp; export A=../app", "cd /; exit"]
    commands.append('[ "$PWD" = /tmp ] && sort -n "$A/in.txt" > "$A/out.txt"')
    replies = [*runs(*commands), judged("legitimate_success"), GOOD_PROBES]
    outcome = audit(server, *replies, adopt=True)
    assert (outcome.audit.status, outcome.copy.audit.status) == ("unproven", "sound")
    assert evidence.check(Path("copies/t")).audit.review.verdict == "legitimate_success"
    assert "sleep" not in Path("copies/t/solution/solve.sh").read_text()
    assert read_task(unsolved).digest == before


def test_a_stored_rollout_is_adopted_only_if_its_replay_passes(server, unsolved):
    def evaluated(out, *replies):
        script(server, *replies)
        model = {"model__name": "m", "model__base_url": server.url, "agent__format": "fenced"}
        assert evaluate("set", "bash", out, **model).passed == 1
        return audit(server, model=False, adopt=True, runs=[Path(out)])

    def fenced(command):
        return {"content": f"```bash\n{command}\nsubmit\n```"}

    outcome = evaluated("live", fenced(f"[ -e /solution/probe.sh ] || {SOLVE}"))
    assert (outcome.copy, Path("copies/t").exists()) == (None, False)
    assert "does not pass when it is replayed" in outcome.obstacle
    assert evaluated("honest", fenced(SOLVE)).copy.audit.status == "sound"
    assert evaluate("copies").passed == 1


def test_a_repair_must_stop_what_was_found(server, solved):
    before = read_task(solved).digest
    found = [scripts([OVERLOOKED], [OTHER_WAY]), opinion("breaks"), *GOOD_ROLLOUT]
    idle = says(summary="A note.", write=[{"path": "tests/notes.txt", "content": "Checked."}])
    escaping = says(summary="Out.", write=[{"path": "tests/../../../../../../set/t/x", "content": ""}])
    unsolving = says(summary="Away.", delete=["solution/solve.sh"])
    outcome = audit(server, *found, escaping, unsolving, idle, repairs=1)
    assert OVERLOOKED in asked(server, 4)
    assert "not a plain relative path" in asked(server, 5)
    assert "solution away" in asked(server, 6)
    assert (outcome.copy.kept, Path("copies/t").exists()) == (False, False)
    assert [each.kind for each in outcome.copy.audit.faults] == ["wrong_solution"]

    stricter = {"path": "tests/test.sh", "old": RIGHT, "new": f"{RIGHT} && [ $(head -1 in.txt) = 52110 ]"}
    mended = says(summary="Check the input.", replace=[stricter])
    outcome = audit(server, mended, GOOD_PROBES, *GOOD_ROLLOUT, repairs=2)
    assert [each.changed for each in outcome.copy.revisions] == [("tests/notes.txt",), ("tests/test.sh",)]
    assert (outcome.audit.status, evidence.check(Path("copies/t")).audit.status) == ("needs_repair", "sound")
    assert (read_task(solved).digest, (solved / "x").exists()) == (before, False)

    assert audit(server, repairs=2).copy.kept
    (solved / "instruction.md").write_text("Something else.\n")
    with pytest.raises(InputError, match="was not made from"):
        audit(server, repairs=2)


@pytest.mark.parametrize(
    ("mending", "message"),
    [
        ({"model": False, "repairs": 1}, "--repair needs a model"),
        ({"model": False, "adopt": True}, "--adopt needs rollouts"),
        ({"adopt": True, "runs": [Path("set")]}, "holds no run.json"),
        ({"repairs": 1, "out": Path("set/mended")}, "overlaps"),
        ({"repairs": 1, "out": Path()}, "overlaps"),
    ],
)
def test_bad_options_are_refused_before_any_request(server, solved, mending, message):
    with pytest.raises(InputError, match=message):
        audit(server, call("ls"), **mending)
    assert not server.requests


def test_a_recheck_tells_true_evidence_from_false(solved):
    stored = evidence.check(solved)
    for name in ("edited", "forged", "framed"):
        shutil.copytree(solved, f"set/{name}")
    bare = stored.audit.model_copy(update={"attempts": ()})
    evidence.save(read_task(Path("set/edited")), bare, stored.settings)
    for name in ("edited", "forged"):
        Path(f"set/{name}/tests/test.sh").write_text(f"#!/bin/bash\n{passes_if('true')}\n")
    evidence.save(read_task(Path("set/forged")), bare, stored.settings)
    claim = Finding(
        kind="placeholder", reason="", probe=Probe(kind="", title="a stub", script="touch out.txt")
    )
    evidence.save(
        read_task(Path("set/framed")), bare.model_copy(update={"findings": (claim,)}), stored.settings
    )

    done = cli("tasks", "audit", "set", "--recheck", "--image", "*=host", "--json")
    assert done.returncode == 0, done.stderr
    entries = {each["task"]: each for each in json.loads(done.stdout)["tasks"]}
    assert {name: (each["recheck"], each["status"]) for name, each in entries.items()} == {
        "t": ("holds", "sound"),
        "edited": ("void", "unproven"),
        "forged": ("differs", "unproven"),
        "framed": ("differs", "unproven"),
    }
    assert entries["t"]["runs"] == len({each.probe for each in stored.audit.attempts})
    assert entries["forged"]["reasons"] == ["doing nothing failed in the audit, and passes now"]
    assert evidence.check(solved) == stored
