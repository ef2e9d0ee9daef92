"""Whole campaigns of a tiny model, in real sandboxes."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import tomli_w

from shellcamp import InputError
from shellcamp.campaign.loop import loop
from shellcamp.campaign.settings import load_campaign
from shellcamp.core.errors import ShellcampError
from shellcamp.evals.report import report
from shellcamp.store.campaigns import CampaignMemory
from shellcamp.store.folder import locked
from shellcamp.store.runs import read_manifest
from tests.support.evaluation import dotted
from tests.support.processes import SHELLCAMP, cli, running, wait_until
from tests.support.repositories import commit
from tests.support.tasks import passes_if, write_task
from tests.support.training import write_recipe

pytestmark = pytest.mark.heavy


def write_set(folder, count, **task):
    for index in range(count):
        for side, name in (("left", "a"), ("right", "b")):
            own = {
                "test": passes_if(f"[ -f {name} ]"),
                "files": {f"environment/{Path(folder).name}{index}": ""},
            }
            write_task(f"{folder}/{side}{index}", instruction=side, **own | task)


@pytest.fixture(autouse=True)
def campaign(guesser, own_folder):
    rl = {"steps": 1, "groups": 1, "group_size": 4}
    write_recipe(guesser, rl=rl, sft={"demonstrations": 4, "epochs": 5, "batch": 1, "learning_rate": 5e-3})
    write_set("dev", 4)
    table = {
        "recipe": "recipe.toml",
        "goal": {"model_size": "10M", "benchmark": "sides@1", "threshold": 0.5},
        "stages": ["sft"],
        "budget": {"trials": 2},
        "gates": {"smoke": False, "dev": {"tasks": "dev"}, "benchmark": {"enabled": False}},
    }
    Path("c.toml").write_text(tomli_w.dumps(table))


def go(once=False, **keys):
    return loop(load_campaign("c.toml", dotted(keys)), "out", once=once)


def publish(monkeypatch, image):
    """Its instructions differ from those of training, which would overlap it otherwise."""
    for index in range(3):
        config = {"environment": {"docker_image": image}}
        write_task(f"repo/t{index}", instruction=f"left {index}", test=passes_if("true"), config=config)
    revision = commit("repo", "Add tasks", {})
    Path("sides@1.toml").write_text(tomli_w.dumps({"url": "repo", "revision": revision, "tasks": 3}))
    monkeypatch.setenv("SHELLCAMP_BENCHMARKS", os.getcwd())


def test_a_gain_is_a_proxy_until_the_whole_benchmark_meets_the_goal(inline_jobs, monkeypatch, registry_image):
    first = go(once=True, gates__smoke=True)
    assert [t.outcome for t in first.trials] == ["baseline", "promoted"] and first.stop is None
    assert [gate.name for gate in first.trials[1].gates] == ["smoke", "dev", "held_out"]
    assert not any("held_out" in file.read_text() for file in Path("out").glob("trials/*/run/**/rollouts/*"))

    second = go()
    assert (second.trials[2].start, second.trials[2].outcome, second.best) == (1, "rejected", 1)
    assert (second.label, second.goal_met, second.stop.reason) == ("proxy", False, "budget")
    assert second.uses == {"dev": 2, "held_out": 1, "benchmark": 0}
    assert Path(second.checkpoint, "adapter_config.json").exists()
    assert [(each.name, bool(each.action)) for each in second.blockers] == [("benchmark", True)]
    assert "labelled proxy" in Path("out/memory.md").read_text()
    assert len(Path("out/results.tsv").read_text().splitlines()) == 4
    journal = Path("out/memory.jsonl").read_bytes()
    assert go().trials == second.trials and Path("out/memory.jsonl").read_bytes() == journal

    for key, value in (("goal__threshold", 0.1), ("set__sampling__temperature", 0.5), ("gates__alpha", 0.1)):
        with pytest.raises(InputError, match="would mix results"):
            go(**{key: value})
    with pytest.raises(InputError, match=r"held-out tasks \(train\) have changed"):
        go(gates__held_out__tasks="train")

    publish(monkeypatch, registry_image)
    substituted = go(gates__benchmark__enabled=True)
    assert not substituted.goal_met and "was replaced by host" in substituted.blockers[0].reason
    Path("recipe.toml").write_text(Path("recipe.toml").read_text().replace('"*"', '"base:1"'))
    met = go(gates__benchmark__enabled=True)
    assert (met.goal_met, met.label, met.stop.reason, met.blockers) == (True, "benchmark", "goal", ())
    assert met.trials[1].gate("benchmark").folder == "trials/001/benchmark-again"


def test_without_held_out_tasks_the_development_tasks_promote_with_the_same_allowance(inline_jobs):
    shutil.rmtree("held_out")
    standing = go(once=True, set__tasks__held_out="", gates__dev__attempts=4)
    gates = standing.trials[1].gates
    assert [(g.name, g.outcome, g.bound is None) for g in gates] == [
        ("dev", "passed", True),
        ("held_out", "blocked", True),
        ("dev", "passed", False),
    ]
    assert gates[2].bound < gates[2].verdict.ci95[0] and standing.label == "proxy"
    assert standing.blockers[0].name == "held-out tasks"

    lines = Path("out/memory.jsonl").read_text().splitlines(keepends=True)
    verdict = next(index for index, line in enumerate(lines) if '"outcome": "promoted"' in line)
    Path("out/memory.jsonl").write_text("".join(lines[:verdict]))  # As if killed just before it.
    again = go(once=True, set__tasks__held_out="", gates__dev__attempts=4)
    assert (again.trials[1].gates, again.uses) == (gates, standing.uses)


def test_training_on_a_held_out_task_is_refused_and_the_trial_stays_open(inline_jobs):
    shutil.rmtree("train")
    shutil.copytree("held_out/left0", "train/copy")
    with pytest.raises(InputError, match=r"^trial 1 \(sft, with no change\): .*is also training task"):
        go()
    assert CampaignMemory(Path("out")).trials[-1].outcome == "running"
    standing = go(set__sft__epochs=1, budget__minutes=1e-9)
    assert "Withdrawn" in standing.trials[1].lesson and standing.stop.reason == "budget"


def test_named_sets_gate_with_their_own_settings_and_a_teacher_goes_first(inline_jobs, guesser):
    shutil.copytree("train/left0", "spare/copy")
    sets = {
        "near": {"path": "dev", "attempts": 2},
        "far": {"path": "held_out", "limit": 20, "sampling": {"temperature": 0.5}},
        "spare": {"path": "spare"},
    }
    keys = {"set__eval__sets": sets, "gates__dev__tasks": "near", "gates__held_out__tasks": "far"}
    assert go(once=True, **keys).trials[1].outcome == "promoted"
    trial = Path("out/trials/001")
    assert (report(trial / "run/eval/sft").attempts, report(trial / "held_out").tasks) == (16, 20)
    assert read_manifest(trial / "held_out").settings["sampling.temperature"] == 0.5
    assert "left0" not in read_manifest(trial / "run").tasks and not (trial / "run/spare").exists()

    teacher = next(trial.glob("run/sft/step-*")).resolve()
    taught = {"stages": ["sft", "distill"], "set__teacher__model__name": str(teacher)}
    second = go(once=True, set__distill__attempts=4, **keys | taught).trials[2]
    assert (second.stage, second.outcome != "failed") == ("distill", True)
    sets["far"]["sampling"]["temperature"] = 0.6
    with pytest.raises(InputError, match="or their set's settings have"):
        go(**keys)


def test_a_trial_with_nothing_to_learn_from_fails_and_is_not_run_again(inline_jobs):
    shutil.rmtree("train")
    write_set("train", 1, test=passes_if("false"))
    standing = go(stages=["rl"])
    assert [(t.outcome, t.findings.failure) for t in standing.trials[1:]] == [("failed", "no_signal")]
    assert (standing.stop.reason, standing.best, standing.label) == ("exhausted", None, None)


def test_rollouts_without_a_verdict_stop_the_campaign_and_blame_no_trial(inline_jobs):
    write_set("dev", 1, test="exit 1")
    standing = go(set__rollout__retries=0)
    assert (
        standing.stop.reason == "infrastructure"
        and "2 of 8 rollouts had no verdict" in standing.stop.explanation
    )
    assert [trial.outcome for trial in standing.trials] == ["running"]


def test_a_failure_to_read_the_tasks_is_recorded_as_a_blocker(monkeypatch):
    def fail(*_):
        raise ShellcampError("the server is out")

    monkeypatch.setattr("shellcamp.campaign.gate_tasks.chosen_tasks", fail)
    standing = go()
    assert (standing.stop.reason, standing.blockers[0].reason) == ("infrastructure", "the server is out")


def test_two_loops_cannot_collide_and_other_files_are_left_alone():
    with locked(Path("out")), pytest.raises(InputError, match="another shellcamp is writing"):
        go()
    Path("out/mine").touch()
    with pytest.raises(InputError, match="holds other files"):
        go()


def test_a_killed_campaign_goes_on_with_its_trial_and_repeats_none(inline_jobs):
    command = [*SHELLCAMP, "loop", "c.toml", "--out", "out", "--set", "budget.trials=1", "--json"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(Path("out/trials/001/run/sft/metrics.jsonl").exists)
        finally:
            process.kill()
    wait_until(lambda: not running("shellcamp.campaign.worker"))
    before = Path("out/memory.jsonl").read_bytes()
    kept = {file: file.stat().st_mtime_ns for file in Path("out").rglob("rollouts/*.json")}
    standing = go(budget__trials=1)
    assert [trial.outcome for trial in standing.trials] == ["baseline", "promoted"]
    assert Path("out/memory.jsonl").read_bytes().startswith(before) and standing.uses["held_out"] == 1
    assert all(file.stat().st_mtime_ns == time for file, time in kept.items())


def test_the_terminal_bench_campaign_names_its_blockers_and_claims_nothing(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with socket.socket() as closed:  # Ours, and bound without listening: a registry that does not answer.
        closed.bind(("127.0.0.1", 0))
        image = f"ubuntu:22.04=127.0.0.1:{closed.getsockname()[1]}/ubuntu:22.04"
        done = cli("loop", "terminal-bench-2b", "--image", image, "--set", "set.sandbox.pull=true", "--json")
    standing = json.loads(done.stdout)
    assert done.returncode == 1 and {"GPU", "registry"} <= {each["name"] for each in standing["blockers"]}
    assert (standing["goal_met"], standing["label"], standing["trials"]) == (False, None, [])
    notes = Path("runs/terminal-bench-2b/memory.md").read_text()
    assert "nothing is claimed" in notes and "8 NVIDIA GPUs" in notes and "cannot be pulled" in notes


def test_a_campaign_goes_on_after_it_has_moved_with_its_model(inline_jobs, guesser):
    shutil.copytree(guesser, "before/model")
    first = loop(load_campaign("c.toml", {"set.model.name": "before/model"}), "before/out", once=True)
    Path("before").rename("after")
    second = loop(load_campaign("c.toml", {"set.model.name": "after/model"}), "after/out")
    assert second.trials[:2] == first.trials and second.trials[2].start == 1
    assert second.trials[2].gate("dev").score > second.trials[0].gate("dev").score
