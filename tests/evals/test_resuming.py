"""An evaluation resumes in its folder, and refuses a change that would mix results."""

import json
from pathlib import Path

import pytest

from shellcamp import InputError, report
from shellcamp.store.folder import locked
from shellcamp.store.runs import read_manifest
from tests.support.evaluation import evaluate
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy


def test_changes_that_would_mix_results_are_refused_and_others_recorded():
    evaluate(write_task("t"))
    with pytest.raises(InputError, match=r"agent\.name was 'oracle' and is now 'nop'"):
        evaluate("t", "nop")
    assert evaluate("t", eval__attempts=3, rollout__concurrency=1).passed == 3
    changes = [(change.key, change.before, change.after) for change in read_manifest(Path("out")).changes]
    assert changes == [("eval.attempts", 1, 3), ("rollout.concurrency", 16, 1)]
    with pytest.raises(InputError, match="task 't' has changed"):
        evaluate(write_task("t", solve="true"))
    assert report("out").passed == 3


def test_without_out_the_same_evaluation_resumes_and_another_gets_its_own_folder():
    paths = [evaluate(write_task("t"), agent, None).path for agent in ("oracle", "oracle", "nop")]
    assert paths[0] == paths[1] != paths[2]


def test_one_writer_at_a_time():
    with locked(Path("out")), pytest.raises(InputError, match="another shellcamp"):
        evaluate(write_task("t"))


def test_a_damaged_rollout_is_run_again_and_a_newer_format_is_refused():
    evaluate(write_task("t"))
    (file,) = Path("out/rollouts").iterdir()
    file.write_text("")
    assert evaluate("t").passed == 1
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 999}))
    with pytest.raises(InputError, match="upgrade"):
        report("out")


def test_a_missing_image_can_be_supplied_later():
    write_task("set/a")
    write_task("set/b", config={"environment": {"docker_image": "other"}})
    assert evaluate("set", sandbox__images={"base:1": "host"}).errors == 1
    assert evaluate("set", sandbox__images={"base:1": "host", "other": "host"}).passed == 2


def test_a_folder_from_before_a_setting_existed_resumes():
    evaluate(write_task("t"))
    manifest = json.loads(Path("out/run.json").read_text())
    del manifest["settings"]["agent.max_turns"], manifest["benchmark"]
    manifest["tasks"]["t"] = {key: manifest["tasks"]["t"][key] for key in ("family", "digest", "metadata")}
    Path("out/run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"agent\.max_turns"):
        evaluate("t", agent__max_turns=3)
    assert evaluate("t").passed == 1 and not read_manifest(Path("out")).changes
