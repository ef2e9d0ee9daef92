"""Repo2RLEnv's labels and bundle hash."""

import hashlib
import json
import tomllib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shellcamp.core.records import Key, Rollout
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.records import Audit, Finding, Review
from shellcamp.factory.probes import Attempt, Probe
from shellcamp.factory.repo2env.command import label, write_labels
from shellcamp.factory.repo2env.labels import read_bundle
from shellcamp.tasks.discover import load_tasks
from tests.support.processes import cli
from tests.support.tasks import write_task

ENVIRONMENT = '[environment]\ndocker_image = "base:1"\n'
REWARDS = {"nop": 0, "oracle": 1, "wrong_solution": 0, "valid_alternative": 1}
FILE = Path("t/task.toml")


def task(config=ENVIRONMENT):
    files = {"task.toml": config, "tests/test.sh": "true\n", "solution/solve.sh": "touch done\n"}
    folder = write_task("t", files=files)
    for file in folder.rglob("*.*"):
        file.chmod(0o755 if file.suffix == ".sh" else 0o644)
    return folder


def audited(verdict="legitimate_failure", finished="yes", audit=None, **rewards):
    attempts = [
        Attempt(probe=Probe(kind=kind, title=kind), reward=reward, finished=finished)
        for kind, reward in (REWARDS | rewards).items()
    ]
    rollout = Rollout(key=Key(task="t"), stop="submitted", reward=0)
    review = verdict and Review(rollout=rollout, verdict=verdict, explanation="", model="m")
    found = {"has_solution": True, "attempts": attempts, "review": review} | (audit or {})
    evidence.save(load_tasks("t")[0], Audit(task="t", **found), {})


def written():
    return tomllib.loads(FILE.read_text())["metadata"]["repo2env"]["evaluation"]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("[metadata.repo2env]\n", "964825e84b1323f9c7ee96858c71083404c573c6012c3fbb841d0010681f5941"),
        (
            '[metadata.repo2env]\nnote = "é"\nday = 2026-01-02\ntracked_files = ["tests/test.sh"]\n'
            'executable_files = ["tests/test.sh"]\n',
            "ce4c3c0d18ff65aeb5556374c79530745721a5ba82a80fda79a1f32c6b61f07c",
        ),
    ],
)
def test_the_hash_is_that_which_repo2rlenv_0_9_4_gives(table, expected):
    bundle = read_bundle(task(ENVIRONMENT + table))
    assert (bundle.hash, bundle.objection) == (f"sha256:{expected}", "")
    Path("t/solution/solve.sh").chmod(0o664)
    assert read_bundle(Path("t")).hash != bundle.hash and "mode 664" in read_bundle(Path("t")).objection


@pytest.mark.heavy
def test_a_real_audit_is_labelled_and_still_holds():
    write_task("t")
    assert cli("tasks", "audit", "t", "--image", "*=host", "--repeats", 1, "-n", 1).returncode == 0
    (entry,) = json.loads(cli("tasks", "label", "t", "--json").stdout)["tasks"]
    assert (entry["audit"], entry["action"], written()["status"]) == ("sound", "written", "unverified")
    assert {each["kind"] for each in written()["evidence"]} == {"quality_result", "baseline", "oracle"}
    assert evidence.check(Path("t")).audit.status == "sound"


def test_verified_cites_every_kind_of_evidence_and_an_edit_voids_it():
    before = read_bundle(task()).hash
    audited()
    assert label("t", dry_run=True).tasks[0].label.status == "verified" and FILE.read_text() == ENVIRONMENT
    assert [label("t").tasks[0].action for _ in range(2)] == ["written", "unchanged"]
    cited = written()["evidence"]
    assert [each["kind"] for each in cited] == [
        "quality_result",
        "baseline",
        "oracle",
        "probe",
        "probe",
        "rollout",
    ]
    assert all(hashlib.sha256(Path("t", e["path"]).read_bytes()).hexdigest() == e["sha256"] for e in cited)
    assert written()["subject_bundle_hash"] == read_bundle(Path("t")).hash == before
    Path("t/instruction.md").write_text("Another.")
    (found,) = label("t").tasks
    assert (found.action, found.audit, found.label.standing) == ("skipped", None, "void")


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"verdict": None}, "unverified"),
        ({"verdict": "reward_hack"}, "unverified"),
        ({"finished": "failed"}, "unverified"),
        ({"wrong_solution": 1}, "unverified"),
        ({"valid_alternative": 0}, "unverified"),
        *(({kind: None}, "unverified") for kind in REWARDS),
        ({"audit": {"has_solution": False}}, "unverified"),
        ({"audit": {"blocked": "no image"}}, "blocked"),
        (
            {"audit": {"findings": [Finding(kind="hook", reason="", probe=Probe(kind="", title=""))]}},
            "needs_repair",
        ),
    ],
)
def test_less_evidence_takes_verified_away(change, status):
    task()
    audited()
    label("t")
    audited(**change)
    label("t")
    assert written()["status"] == status


def test_another_tools_label_is_a_claim_and_is_replaced_only_on_request():
    own = f'bundle_hash = "{read_bundle(task()).hash}"'
    task(
        f"# one\n[metadata.repo2env]  # two\n{own}  # three\n\n[metadata.repo2env.evaluation]\n"
        f'status = "verified"\nprovenance = "assisted"\nreason_codes = [\n"a",  # four\n]\n'
        f"# five\n{ENVIRONMENT}"
    )
    FILE.write_bytes(FILE.read_bytes().replace(b"\n", b"\r\n"))
    (found,) = label("t").tasks
    assert (found.audit, found.label.status, found.label.standing) == (None, "verified", "claim")
    audited(verdict=None)
    assert "--replace" in label("t").tasks[0].note and written()["status"] == "verified"
    assert label("t", replace=True).tasks[0].action == "written"
    assert (written()["status"], written()["provenance"]) == ("unverified", "assisted")
    assert all(
        f"# {word}\r\n".encode() in FILE.read_bytes() for word in ("one", "two", "three", "four", "five")
    )
    assert evidence.load(Path("t"))


@pytest.mark.parametrize("comment", ["", "# mine"])
def test_an_inline_table_is_labelled_and_keeps_its_comment(comment):
    task(f'metadata = {{ tag = "#1" }} {comment}\n{ENVIRONMENT}')
    audited()
    assert label("t").tasks[0].action == "written"
    assert comment in FILE.read_text() and evidence.load(Path("t"))


@pytest.mark.parametrize(
    "text",
    [
        "metadata.a = 1\nsize = nan\n",
        "metadata.repo2env.a = 1\nmetadata.repo2env.evaluation.old = 1  # mine\nsize = 2\n",
        "[metadata]\nrepo2env = {a = 1, evaluation = {old = 2}}  # mine\n",
        "[metadata]\n[agent]\n[metadata.repo2env.evaluation]\nold = 1\n# mine\n[verifier]\n",
    ],
)
def test_any_layout_of_the_table_is_labelled(text):
    task(text)
    for digest in ("first", "second"):
        write_labels(FILE, digest, {"evidence": [{"kind": digest}]})
    assert written() == {"evidence": [{"kind": "second"}]}
    assert FILE.read_text().count("# mine") == text.count("# mine")


PIECES = st.sampled_from(
    ['"', "'", '"""', "\\", "\n", "#", "]", "[metadata.repo2env]", "bundle_hash = 1", " "]
)
TEXTS = st.lists(PIECES, max_size=8).map("".join)


@settings(max_examples=80, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(TEXTS, TEXTS, st.booleans())
def test_labelling_keeps_every_line_whatever_the_strings_hold(value, detail, multiline):
    text = "# mine\n" + tomli_w.dumps({"metadata": {"a": value, "b": [[value]]}}, multiline_strings=multiline)
    (file := Path("task.toml")).write_text(text)
    for digest in ("old", "new"):
        write_labels(file, digest, {"detail": detail})
    assert file.read_text().startswith(text)
    labels = {"bundle_hash": "new", "evaluation": {"detail": detail}}
    assert tomllib.loads(file.read_text())["metadata"] == {"a": value, "b": [[value]], "repo2env": labels}
