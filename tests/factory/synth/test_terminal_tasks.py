"""`tasks synth`, over HTTP and in real sandboxes."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

import shellcamp
from shellcamp.core.errors import InputError
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.synth import axes
from shellcamp.factory.synth.terminal import IMAGE, TerminalSynthSettings, synthesize_terminal
from tests.support.peers import run_harbor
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
    recipe_for,
    runs,
    says,
    script,
    scripts,
)
from tests.support.services import need

SOLVE = "awk '{ total += $1 } END { print total }' loads.txt > total.txt"
CHECK = "assert open('/app/total.txt').read().split() == ['53017']"
LOADS = {"path": "environment/loads.txt", "content": "52110\n907\n"}
DRAFT = {
    "title": "Add up loads",
    "instruction": "Write the sum of the numbers in /app/loads.txt to /app/total.txt.",
    "files": [LOADS],
    "solution": SOLVE,
    "check": CHECK,
}
IDLE_CHECK = says(**DRAFT | {"check": "pass"})


def writes(path, content):
    return says(summary=f"Rewrite {path}.", write=[{"path": path, "content": content}])


def synth(server, *replies, settings=None, **order):
    script(server, *replies)
    given = TerminalSynthSettings(**{"count": 1, "review": False} | order)
    recipe = recipe_for(server, **settings or {})
    made = synthesize_terminal(Path("made"), recipe, given, AuditSettings(repeats=1), concurrency=1)
    assert all_heard(server)
    return made


@pytest.mark.heavy
def test_a_draft_is_repaired_reviewed_and_kept_and_harbor_runs_it(server, harbor_python):
    escaping = says(**DRAFT | {"files": [{"path": "environment/../../../../../../escaped", "content": ""}]})
    first = [TRUNCATED, escaping, IDLE_CHECK, MALFORMED, writes("tests/check.py", CHECK)]
    probes = scripts(["echo 907 > total.txt"], [SOLVE.replace("total +=", "total = total +")])
    review = [probes, *runs(SOLVE), judged("legitimate_success")]
    script(server, *first, *review, REFUSED, DECLINED, REFUSED, FILTERED)
    arguments = [
        "tasks",
        "synth",
        "made",
        "--count",
        3,
        "--axis",
        "Language=BASH",
        *flags_for(server),
        "--json",
    ]
    done = cli(*arguments)
    assert done.returncode == 0, done.stderr
    made = json.loads(done.stdout)
    assert [(t["result"], t["repairs"]) for t in made["tasks"]] == [("kept", 1), *[("unanswered", 0)] * 2]
    assert all_heard(server)
    assert "language: Bash" in asked(server, 0)
    assert "doing nothing passes" in asked(server, 3)
    assert not list(Path().rglob("escaped"))

    task = read_task(Path("made/synth-0-00000"))
    assert made["tasks"][0]["brief"].items() <= task.metadata.items()
    assert evidence.check(task.path).audit.review.verdict == "legitimate_success"
    again = synth(server, count=3, review=True, axes={"language": ["bash"]})
    assert (again.counts, again.tokens) == (made["counts"], made["tokens"])

    run = ["run", "-p", "made", "-a", "oracle", "--env", "shellcamp.bridges.harbor_env:Native", "-y"]
    run += ["--ek", "images=*=host", "-o", "jobs"]
    run_harbor(harbor_python, "-c", "from harbor.cli.main import app; app()", *run)
    assert [row.reward for row in shellcamp.report("jobs").rollouts] == [1]


@pytest.mark.heavy
def test_repairs_are_bounded_and_a_changed_setting_is_refused(server):
    made = synth(server, IDLE_CHECK, writes("tests/check.py", "assert True"), repairs=1)
    assert (made.tasks[0].result, made.tasks[0].reasons) == (
        "rejected",
        ("nop_passes: doing nothing passes",),
    )
    for replies in ([REFUSED, TRUNCATED, MALFORMED], []):
        assert "not repaired" in synth(server, *replies, repairs=2).tasks[0].reasons[-1]
    assert os.listdir("made") == [".drafts"]
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        synth(server, settings={"seed": 1})


@pytest.mark.heavy
def test_the_budget_stops_the_run_and_a_larger_one_resumes_it(server):
    costly = completion(IDLE_CHECK["content"], usage={"prompt_tokens": 1000, "completion_tokens": 8000})
    made = synth(server, costly, count=2, budget=10_000)
    assert (made.counts, made.tokens) == ({"unfinished": 2}, 9000)
    assert "raise --budget" in made.stopped
    made = synth(server, IDLE_CHECK, count=2, repairs=0, budget=30_000)
    assert (made.counts, made.stopped) == ({"rejected": 2}, None)
    assert made.tokens > 9000


@pytest.mark.heavy
def test_a_folder_from_before_the_audits_checks_had_a_version_resumes(server):
    synth(server, IDLE_CHECK, repairs=0)
    (record,) = Path("made").glob(".*/synth.json")
    stored = json.loads(record.read_text())
    del stored["settings"]["checks"]
    record.write_text(json.dumps(stored))
    assert synth(server, IDLE_CHECK, count=2, repairs=0).counts == {"rejected": 2}


@pytest.mark.heavy
def test_a_failed_build_is_repaired_from_its_log(server):
    need("buildah")
    dockerfile = {"path": "environment/Dockerfile", "content": f"FROM {IMAGE}\nCOPY load.txt /app/\n"}
    mend = {"path": dockerfile["path"], "old": "load.txt", "new": "loads.txt"}
    made = synth(
        server, says(**DRAFT | {"files": [LOADS, dockerfile]}), says(summary="A typo.", replace=[mend])
    )
    assert "did not build" in asked(server, 1)
    assert (made.tasks[0].result, read_task(made.tasks[0].path).image) == ("kept", "")


@pytest.mark.heavy
def test_bad_input_costs_no_tokens(server):
    with pytest.raises(InputError, match="--base-image"):
        synth(server, settings={"sandbox__images": {}})
    with pytest.raises(InputError, match="did you mean 'python'"):
        axes.choose(["language=pyton"])
    Path("made/.drafts/synth.json").rename("made/mine.json")
    with pytest.raises(InputError, match="holds other files"):
        synth(server)
    assert not server.requests


def test_the_draw_is_seeded_and_balanced():
    briefs = [axes.draw(0, index, {}) for index in range(900)]
    assert briefs[7] == axes.draw(0, 7, {}) != axes.draw(1, 7, {})
    assert all(70 <= count <= 130 for count in Counter(each.domain for each in briefs).values())
    for axis, values in axes.axes().items():
        assert {getattr(each, axis) for each in briefs} == set(values)
    narrowed = axes.draw(0, 7, axes.choose([" Domain = data-analysis"]))
    assert (narrowed.domain, narrowed.language) == ("data_analysis", briefs[7].language)
    assert set(narrowed.skills) <= set(axes.axes()["domain"]["data_analysis"]["skills"])
