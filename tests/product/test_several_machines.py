"""One RL run on five made-up machines: the driver, two for the learner's ranks, and two for rollouts."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file

from scripts.two_nodes import LocalCluster, lines
from tests.support.evaluation import stored
from tests.support.machines import Machines
from tests.support.processes import SHELLCAMP, background_process, wait_until
from tests.support.training import metrics, write_recipe

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

STEPS = 4
# These are the SLURM script's, under which Ray gives up a silent node after about 20 s.
HEALTH_CHECKS = {"period_ms": "2000", "timeout_ms": "5000", "failure_threshold": "3"}


def test_rl_runs_across_machines_and_outlives_a_rollout_node(guesser, tmp_path, monkeypatch):
    monkeypatch.setenv("SHELLCAMP_NODE_CACHE", str(tmp_path / "disk"))
    for name, value in HEALTH_CHECKS.items():
        monkeypatch.setenv(f"RAY_health_check_{name}", value)
    machines = Machines(tmp_path / "machines", ["driver", "gpu-1", "gpu-2", "cpu-1", "cpu-2"])
    driver = machines.addresses["driver"]
    with machines, closing(LocalCluster(host=driver)) as ray:
        for name in machines.addresses:
            assert machines.shell(name, "getent hosts $(hostname)").split() == ["127.0.1.1", name]
        ray.add(prefix=machines.prefix("driver"))
        for name in ("cpu-1", "cpu-2"):
            ray.add({"sandbox": 1}, prefix=machines.prefix(name), host=machines.addresses[name])
        like_ssh = [*machines.launcher, "env", "-i", f"PATH={os.defpath}", f"HOME={tmp_path}"]
        write_recipe(
            guesser,
            rl={"steps": STEPS},
            learner={"nodes": 2, "hosts": ["gpu-1", "gpu-2"]},
            cluster={"host": driver, "launcher": like_ssh},
            ray={"address": ray.address, "nodes": 2, "resource": "sandbox"},
        )
        for folder in sorted(Path("held_out").iterdir())[2:]:
            shutil.rmtree(folder)

        command = [*machines.prefix("driver"), *SHELLCAMP, "run", "recipe.toml", "--out", "out"]
        log, journal = Path("driver.log"), Path("out/rl/metrics.jsonl")
        with background_process(command, log, env=os.environ | ray.env) as run:
            wait_until(lambda: lines(journal) or run.poll() is not None, seconds=600)
            assert run.poll() is None, log.read_text()
            between_ranks = machines.shell("gpu-1", "ss -Htn state established")
            machines.unplug("cpu-2")
            ray.kill(2)
            assert lines(journal) < STEPS - 1
            assert run.wait() == 0, log.read_text()
        for node in (1, 2):
            assert any(ray.cache(node).glob("received/*/environment/train*"))

    assert f"{machines.addresses['gpu-2']}:" in between_ranks
    assert "node cpu-2" in log.read_text() and "node cpu-1" not in log.read_text()
    steps, rollouts = metrics("out/rl"), stored("out/rl")
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert all(step["grad_norm"] > 0 for step in steps)
    assert len(rollouts) >= sum(step["rollouts"] for step in steps) >= 16 * STEPS
    for rollout in rollouts:  # The lost node turned none into an error or a zero.
        wanted = "touch a" if rollout.key.task.startswith("left") else "touch b"
        assert rollout.reward == (f"{wanted}\n" in rollout.turns[0].reply.content), rollout
    adapter = load_file(max(Path("out/rl").rglob("adapter_model.safetensors")))
    assert all(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)
