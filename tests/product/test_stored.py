"""What the first release stored still opens and resumes. stored/make.py wrote the archive with its code."""

import json
import sys
import tarfile
from pathlib import Path

import httpx
import pytest

import shellcamp
from shellcamp import InputError, load_recipe
from shellcamp.campaign.loop import loop
from shellcamp.campaign.settings import load_campaign
from shellcamp.factory.audit import evidence
from shellcamp.factory.sets.trainable import fit_to_train
from shellcamp.runs.command import run_or_plan
from shellcamp.store.campaigns import CampaignMemory
from shellcamp.store.runs import read_manifest
from shellcamp.tasks.discover import load_tasks
from tests.support.chat_server import call
from tests.support.evaluation import evaluate, stored
from tests.support.viewer import viewing

pytestmark = pytest.mark.heavy

ARCHIVE = Path(__file__).with_name("stored") / "e8b0069.tar.xz"
NATIVE = {"sandbox__backend": "native"}


@pytest.fixture(autouse=True)
def unpacked(own_folder, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="tar")
    for file in Path().rglob("*"):
        if file.is_file() and b"/ARCHIVE" in (data := file.read_bytes()):
            file.write_bytes(data.replace(b"/ARCHIVE", bytes(Path.cwd())))
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("stored_code", None)


def scored_files(folder):
    files = {path: path.read_bytes() for path in Path(folder).rglob("rollouts/**/*.json")}
    assert files
    return files


def unchanged(files):
    return all(path.read_bytes() == content for path, content in files.items())


@pytest.mark.parametrize(
    ("folder", "tasks", "agent", "rewards"),
    [
        ("eval-served", "held_out", "bash", [1, 0]),
        ("eval-own", "held_out", "stored_code:Agent", [1, 0]),
        ("eval-questions", "questions.csv", "oracle", [1]),
        ("eval-tools", "tools", "oracle", [1]),
    ],
)
def test_an_evaluation_opens_and_takes_more_attempts(folder, tasks, agent, rewards, server):
    assert [row.reward for row in shellcamp.report(folder).rollouts] == rewards
    before, server.script = scored_files(folder), [call("touch a\nsubmit")]
    model = {"model__name": "m", "model__base_url": server.url} if agent == "bash" else {}
    resumed = evaluate(tasks, agent, folder, eval__attempts=2, **NATIVE, **model)
    assert [row.reward for row in resumed.rollouts] == [reward for reward in rewards for _ in range(2)]
    assert unchanged(before)


def test_an_evaluation_that_had_no_out_resumes_in_its_folder_if_that_is_named():
    (folder,) = Path("runs").iterdir()
    before = scored_files(folder)
    assert evaluate("held_out", "oracle", folder, **NATIVE).path == folder and unchanged(before)


def test_an_edited_agent_is_refused():
    Path("stored_code.py").write_text(Path("stored_code.py").read_text().replace("touch a", "touch b"))
    with pytest.raises(InputError, match="was edited"):
        evaluate("held_out", "stored_code:Agent", "eval-own", **NATIVE)


@pytest.mark.parametrize("stage", ["sft", "rl"])
def test_a_run_that_was_stopped_finishes(stage):
    out = Path(f"stopped-in-{stage}")
    before, first_step = scored_files(out), (out / stage / "metrics.jsonl").read_text()
    outcome = shellcamp.run(load_recipe("recipe.toml"), out)
    assert list(outcome.stages) == ["base", "sft", "rl"] and outcome.checkpoint.name == "step-000002"
    metrics = (out / stage / "metrics.jsonl").read_text()
    assert metrics.startswith(first_step) and unchanged(before)
    assert [json.loads(line)["step"] for line in metrics.splitlines()] == [1, 2]
    assert len(stored(out / "rl")) == 4


def test_a_run_with_keys_that_nothing_uses_resumes_with_them_and_without_them():
    out, idle = Path("stopped-in-rl"), {"agent.compact_after": 500, "rl.clip": 0.3}
    for file in out.rglob("run.json"):
        manifest = json.loads(file.read_text())
        manifest["settings"] |= {key: value for key, value in idle.items() if key in manifest["settings"]}
        file.write_text(json.dumps(manifest))
    for overrides in (idle, {}):
        assert run_or_plan("recipe.toml", overrides, out).checkpoint.name == "step-000002"
    assert {change.key for change in read_manifest(out).changes} >= idle.keys()


def test_a_campaign_goes_on_from_its_memory(inline_jobs):
    trials, before = list(CampaignMemory(Path("campaign")).trials), scored_files("campaign")
    standing = loop(load_campaign("campaign.toml", {}), "campaign")
    assert (len(trials), len(standing.trials)) == (2, 3) and list(standing.trials[:2]) == trials
    assert standing.trials[2].outcome not in ("running", "failed") and unchanged(before)


def test_audit_evidence_holds_and_chooses_training_tasks():
    tasks = load_tasks("audited")
    assert [evidence.check(task).audit.status for task in tasks] == ["needs_repair", "sound"]
    assert [task.name for task in fit_to_train(tasks, load_recipe().tasks, "audited")] == ["sound"]


def test_the_viewer_shows_every_folder():
    with viewing(Path()) as url:
        for place in ("eval-served", "stopped-in-rl", "stopped-in-rl/rl", "campaign"):
            page = httpx.get(url, params={"at": place})
            assert page.status_code == 200 and "cannot be read" not in page.text
