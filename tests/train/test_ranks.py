"""FSDP2 under torchrun. Starting ranks is slow, so each test takes one start through several checks."""

import asyncio
import math
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.records import Example
from shellcamp.engine.adapters import served_name
from shellcamp.recipe import LearnerSettings, Recipe
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy, load_loss
from shellcamp.train.packing import pack, split_batch
from shellcamp.train.ranks import channel
from shellcamp.train.trainer import open_trainer
from shellcamp.vllm.nccl import Communicator
from tests.support.learners import DPPO, batch
from tests.support.tiny_models import CUDA, load

pytestmark = pytest.mark.heavy

GPUS = pytest.param("cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"))
on_each_device = pytest.mark.parametrize("device", ["cpu", GPUS])
STEP = {"tokens": 50, "learning_rate": 1e-3, "temperature": 0.8}


def processes(word):
    """Those of this test, which alone work in its folder."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (folder / "cwd").readlink() == Path.cwd() and word in (folder / "cmdline").read_text():
                found.append(int(folder.name))
    return found


def ranks():
    return sorted(
        set(processes("shellcamp.train.ranks.rank")) - set(processes("shellcamp.train.ranks.torchrun"))
    )


def listening_sockets(pids):
    """Return the address and the inode of each socket on which one of these processes listens."""
    links, inodes = [], set()
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):  # It has ended since it was listed.
            links += Path(f"/proc/{pid}/fd").iterdir()
    for link in links:
        with suppress(OSError):
            inodes.add(str(link.readlink()))
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return {
        (row[1].split(":")[0], row[9]) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in inodes
    }


def moments(learner):
    """After one step, the first moment is a tenth of the gradient."""
    return {name: each for name, each in learner.optimizer._state().items() if name.startswith("exp_avg.")}


def assert_alike(first, second, tolerance=1e-4):
    ours, theirs = moments(first), moments(second)
    largest = max(float(each.abs().max()) for each in theirs.values())
    assert largest > 1e-4
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * largest)
    assert first.optimizer._state()["steps"].tolist() == second.optimizer._state()["steps"].tolist()
    # Adam turns the rounding of a gradient near 0 into a whole step, so single weights may differ.
    gaps = [(each - second.parameters[name]).flatten() for name, each in first.parameters.items()]
    assert torch.cat(gaps).abs().mean() < tolerance / 100


def give_up(tensors):
    next(tensors)
    raise ShellcampError("the server is gone")


def write_tensors(path, tensors):
    save_file({name: each.cpu().clone() for name, each in tensors}, path)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param(
            "qwen3_moe",
            {"lora_rank": 0, "ranks": 2, "activation_checkpointing": True},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "qwen3_5",
            {"lora_rank": 0, "ranks": 2, "sequence_parallel": 2, "offload_optimizer": True},
            marks=pytest.mark.slow,
        ),
        ("qwen3_5", {"lora_rank": 3, "nodes": 2, "hosts": ("first", "second")}),
    ],
)
async def test_two_ranks_train_as_one_process_does(tiny, tmp_path, monkeypatch, kind, settings, device):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # The ranks import this module.
    if device == "cuda":  # Both "hosts" are this machine, and must not take the same GPU.
        settings = {key: value for key, value in settings.items() if key != "hosts"}
        if torch.cuda.device_count() == 1:  # Naming a host puts even one rank under torchrun, FSDP2 and NCCL.
            settings |= {"ranks": 1, "nodes": 1, "hosts": ("only",), "sequence_parallel": 1}
    recipe = Recipe(
        model={"name": str(tiny(kind)), "device": device},
        learner=settings | {"micro_batch_tokens": 60, "max_grad_norm": 0.5},
        cluster={"launcher": ("env", "NODE={host}")},
    )
    plain = LearnerSettings(lora_rank=recipe.learner.lora_rank, max_grad_norm=0.5)
    alone, resumed = (Learner(load(tiny(kind), device), plain, 0) for _ in range(2))
    echoed = Example((5, 6, 7, 9), (0, 1, 0, 0), (0, -6, 0, 0), echo=(0, 0, 0.3, 0.1))
    of_earlier_tests = listening_sockets([os.getpid()])
    async with open_trainer(recipe, tmp_path / "logs") as trainer:
        # An odd number of micro-batches, and then so few that one rank has nothing.
        for number, examples in enumerate(([*batch(), echoed], batch()[:1])):
            metrics, expected = await trainer.step(examples, DPPO, **STEP), alone.step(examples, DPPO, **STEP)
            assert metrics.pop("packed_tokens") >= expected.pop("packed_tokens")
            assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
            await trainer.save(tmp_path / f"two-{number}")
            resumed.load(tmp_path / f"two-{number}")
            assert_alike(resumed, alone)
        listening = listening_sockets([*processes("shellcamp.train"), os.getpid()]) - of_earlier_tests
        assert {address for address, _ in listening} == {"0100007F"}

        for learner in (alone, resumed):  # From two ranks to one, and back.
            learner.step(batch()[3:], DPPO, **STEP)
        assert_alike(resumed, alone)
        resumed.save(tmp_path / "one")
        await trainer.reset_optimizer()
        await trainer.load(tmp_path / "one")
        bad = Example((5, 6), (0, math.inf), (0, 0))
        assert (await trainer.step([bad], cross_entropy, **STEP))["skipped"] == 1
        assert await trainer.logprobs([5, 6, 7, 8]) == pytest.approx(alone.logprobs([5, 6, 7, 8]), abs=1e-4)
        await trainer.set_resident(False)
        await trainer.set_resident(True)
        await trainer.step(batch()[:7], DPPO, **STEP)
        alone.step(batch()[:7], DPPO, **STEP)

        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(ranks()[-1], resource.RLIMIT_FSIZE, (1000, hard))
        with pytest.raises(OSError, match="File too large"):
            await trainer.save(tmp_path / "full")
        resource.prlimit(ranks()[-1], resource.RLIMIT_FSIZE, (soft, hard))
        await trainer.save(tmp_path / "last")
        resumed.load(tmp_path / "last")
        assert_alike(resumed, alone)

        with pytest.raises(ShellcampError, match="the server is gone"):
            await trainer.send_weights(give_up)
        await trainer.send_weights(partial(write_tensors, tmp_path / "sent"))
        sent, (file,) = load_file(tmp_path / "sent"), (tmp_path / "last").glob("*.safetensors")
        renamed = {served_name(name, kind == "qwen3_5"): tensor for name, tensor in sent.items()}
        torch.testing.assert_close(sent | renamed, load_file(file), rtol=0, atol=0)
        described = [(name, "float32", tuple(each.shape)) for name, each in sent.items()]
        assert sorted(await trainer.describe_weights()) == sorted(described)

        victim = ranks()[-1]
        os.kill(victim, signal.SIGSTOP)  # So that the other is left waiting inside the step.
        asyncio.get_running_loop().call_later(0.5, os.kill, victim, signal.SIGKILL)
        with pytest.raises(ShellcampError, match=r"(?s)rank \d died.*learner-\d\.log.*SIGKILL"):
            await trainer.step(batch(), DPPO, **STEP)
    assert not processes("shellcamp.train")


DRIVER = """
import asyncio, sys
from pathlib import Path
from shellcamp.core.records import Example
from shellcamp.recipe import Recipe
from shellcamp.train.losses import cross_entropy
from shellcamp.train.trainer import open_trainer

async def main(name, device):
    model = {"name": name, "device": device, "dtype": "bfloat16"}
    recipe = Recipe(model=model, learner={"ranks": 2, "lora_rank": 0})
    async with open_trainer(recipe, Path("logs")) as trainer:
        examples = [Example((5, 6, token), (0, 1, 1), (0, 0, 0)) for token in range(7, 12)]
        await trainer.step(examples, cross_entropy, tokens=10, learning_rate=1e-6)
        await trainer.save(Path("saved"))
        print("saved", flush=True)
        while True:
            await trainer.step(examples, cross_entropy, tokens=10, learning_rate=1e-6)

asyncio.run(main(*sys.argv[1:]))
"""


@on_each_device
def test_bfloat16_ranks_keep_small_steps_and_end_with_a_killed_driver(tiny, device):
    Path("driver.py").write_text(DRIVER)
    with subprocess.Popen([sys.executable, "driver.py", tiny(), device], stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"saved\n"
            assert len(ranks()) == 2
        finally:
            driver.kill()
    deadline = time.monotonic() + 60
    while processes("shellcamp.train"):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    learner = Learner(load(tiny(), dtype="bfloat16"), LearnerSettings(lora_rank=0), 0)
    before = learner.optimizer.masters["lm_head.weight"].detach().clone()
    learner.load(Path("saved"))
    moved = (learner.optimizer.masters["lm_head.weight"] - before).abs()
    assert moved.median().item() == pytest.approx(1e-6, rel=0.05)


@pytest.mark.parametrize(
    ("cluster", "error", "message"),
    [
        ({"launcher": ("sh", "-c", "echo no route to {host}; exit 255")}, ShellcampError, "no route to far"),
        ({"launcher": ("no-such-launcher",)}, InputError, "cluster.launcher"),
    ],
)
async def test_a_node_that_cannot_be_started_is_named(tmp_path, cluster, error, message):
    with pytest.raises(error, match=message):
        async with open_trainer(Recipe(learner={"hosts": ("far",)}, cluster=cluster), tmp_path):
            pass


@pytest.mark.parametrize("device", [CUDA])
def test_a_bare_communicator_of_one_broadcasts(monkeypatch, device):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    communicator, tensor = Communicator(torch.device(device, 0)), torch.arange(9.0, device=device).bfloat16()
    communicator.join(1)
    communicator.broadcast(tensor)
    communicator.abort()
    assert tensor.tolist() == list(range(9)) and any(communicator.unique_id)


def test_hosts_must_match_the_nodes():
    with pytest.raises(ValidationError, match="one for each node"):
        LearnerSettings(nodes=3, hosts=("a", "b"))


def test_a_connection_without_the_key_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        accepted = []
        thread = threading.Thread(target=lambda: accepted.append(channel.accept(listener, b"right")))
        thread.start()
        with pytest.raises(AuthenticationError):
            channel.connect(*listener.getsockname(), b"wrong")
        thread.join()
    assert accepted == [None]


@pytest.mark.parametrize("packing", ["alone", "end_to_end", "tree"])
def test_ranks_get_like_numbers_of_tokens(packing):
    examples = [Example((n,) * n, (0, *[1] * (n - 1)), (0,) * n) for n in range(20, 200, 3)]
    shares = split_batch(examples, 1000, packing, 4)
    loads = [sum(len(pack(each, packing).ids) for each in share) for share in shares]
    assert max(loads) < 1.1 * sum(loads) / 4


async def test_an_own_loss_reaches_the_ranks_from_any_folder_of_the_drivers_path(tiny, tmp_path, monkeypatch):
    Path("elsewhere").mkdir()
    source = "doubled = lambda logprobs, sampled, weights: (-2 * weights * logprobs, weights > 9e9)"
    Path("elsewhere/loss_for_ranks.py").write_text(source)  # A lambda does not pickle.
    monkeypatch.syspath_prepend(Path("elsewhere").resolve())
    recipe = Recipe(
        model={"name": str(tiny()), "device": "cpu"},
        learner={"hosts": ("only",)},
        cluster={"launcher": ("env",)},
        rl={"loss": "loss_for_ranks:doubled"},
    )
    expected = Learner(load(tiny()), LearnerSettings(), 0).step(batch(), cross_entropy, **STEP)["loss"]
    async with open_trainer(recipe, tmp_path / "logs") as trainer:
        metrics = await trainer.step(batch(), load_loss(recipe.rl), **STEP)
    assert metrics["loss"] == pytest.approx(2 * expected, rel=1e-4) and expected
