"""Runs that are killed at random moments, or whose disk fills."""

import os
import random
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shellcamp
from shellcamp.store.checkpoints import StageStore
from shellcamp.train.order import TaskOrder, WeightedSet
from shellcamp.train.schedule import learning_rate
from tests.support.evaluation import stored
from tests.support.processes import fork_server
from tests.support.training import metrics, run, write_recipe

pytestmark = pytest.mark.heavy

STEPS = 24
RL = {
    "steps": STEPS,
    "schedule": "cosine",
    "warmup": 3,
    "group_size": 4,
    "max_groups": 40,
    "learning_rate": 1e-4,
}


def run_in(folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    run()


def kill_ten_times(seed):
    """Every other kill waits for a checkpoint to be half written. Returns how many of them left one."""
    context, rng, torn = fork_server(), random.Random(seed), 0
    for kill in range(10):
        began, log = time.time(), Path("out/rl/metrics.jsonl")
        process = context.Process(target=run_in, args=(Path.cwd(), dict(os.environ)))
        process.start()
        try:
            # A resumed run rewrites its metrics just before its first step.
            while process.is_alive() and not (log.exists() and log.stat().st_mtime > began):
                time.sleep(0.002)
            if kill % 2:
                time.sleep(rng.uniform(0, 0.25))
            else:
                files = rng.randint(1, 5)
                while process.is_alive() and not is_writing(files, began):
                    time.sleep(0.0005)
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -9
        torn += any(Path("out/rl").glob(".step-*"))
    return torn


def is_writing(files, began):
    try:
        return sum(path.stat().st_mtime > began for path in Path("out/rl").glob(".step-*.partial/*")) >= files
    except FileNotFoundError:
        return False


def check_steps(out, recipe):
    steps = metrics(f"{out}/rl")
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert [step["learning_rate"] for step in steps] == [
        learning_rate(recipe.rl, step["step"], STEPS) for step in steps
    ]
    (checkpoint,) = Path(out, "rl").glob("*step-*")
    dcp_to_torch_save(checkpoint / "optimizer", "optimizer.pt")
    assert set(torch.load("optimizer.pt")["adam"]["steps"].tolist()) == {STEPS}
    return steps, load_file(checkpoint / "adapter_model.safetensors")


def test_after_ten_kills_a_run_ends_as_if_there_had_been_none(guesser):
    write_recipe(guesser, held_out=1, rl=RL | {"order": "signal"})
    recipe = shellcamp.load_recipe("recipe.toml")
    run("whole")
    assert kill_ten_times(0) >= 2
    run()
    (steps, weights), (expected_steps, expected) = check_steps("out", recipe), check_steps("whole", recipe)
    assert [(r.key, r.reward) for r in stored("out/rl")] == [(r.key, r.reward) for r in stored("whole/rl")]
    assert [step["first_group"] for step in steps] == [step["first_group"] for step in expected_steps]
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)


def test_with_lag_no_group_is_lost_or_trained_twice(guesser):
    write_recipe(guesser, held_out=1, rl=RL | {"lag": 2}, rollout={"concurrency": 32})
    assert kill_ten_times(1) >= 2
    run()
    steps, _ = check_steps("out", shellcamp.load_recipe("recipe.toml"))
    summaries = StageStore(Path("out/rl")).resume()["taken"]
    assert [len(summary["positions"]) for summary in summaries] == [step["groups"] for step in steps]
    taken = Counter(position for summary in summaries for position in summary["positions"])
    rolled_out = {rollout.key.group: rollout.key.task for rollout in stored("out/rl")}
    assert taken == Counter(rolled_out.keys()) and max(step["lag_max"] for step in steps) == 2
    order = TaskOrder([WeightedSet(shellcamp.load_tasks("train"))], 0)
    assert rolled_out == {place: order.evenly(place).name for place in taken}
    assert sorted(taken) == list(range(len(taken)))


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_leaves_the_last_checkpoint_whole(guesser, small_disk):
    write_recipe(guesser, rl={"steps": 2})
    out, filler = small_disk / "out", small_disk / "filler"
    checkpoint = run(out).checkpoint
    whole = {path: path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
    size = sum(map(len, whole.values()))
    # The disk fills among the rollouts, then in the weights, then in the optimizer's state.
    for room in (30_000, size * 0.2, size * 0.2, size * 0.8):
        filler.unlink(missing_ok=True)
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - int(room)))
        with pytest.raises((OSError, shellcamp.ShellcampError), match=r"(?i)no space left|disk is full"):
            run(out, **{"rl.steps": 3})
        assert StageStore(out / "rl").latest() == checkpoint
        assert {path: path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()} == whole
    filler.unlink()
    assert run(out, **{"rl.steps": 3}).checkpoint.name == "step-000003"
    assert [step["step"] for step in metrics(out / "rl")] == [1, 2, 3]
