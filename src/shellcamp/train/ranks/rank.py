"""The program of one rank. It calls its learner as the driver says, and ends when the driver is gone.

A rank is a process that holds one shard of the learner. The driver is the run's own process.

A request is a pickled pair of a method's name and its arguments. The first is `start`, which makes the
learner, and all others name a method of `Learner`. The answer is the method's result, or its exception.
"""

import asyncio
import os
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from shellcamp.core.addresses import is_loopback
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.nodes import interface_variables
from shellcamp.engine.devices import choose_device
from shellcamp.engine.loading import load_model
from shellcamp.engine.memory import use_expandable_segments
from shellcamp.engine.threads import compute
from shellcamp.recipe import Recipe
from shellcamp.train.learner import Learner
from shellcamp.train.ranks.channel import connect, own_address

DRIVER_VARIABLE = "SHELLCAMP_DRIVER"
"""The environment variable that tells a rank how to reach the driver, as `HOST PORT FIRST_RANK HEX_KEY`.

FIRST_RANK is the number of the first rank on this node, and the key authenticates the connection.
"""
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""How long ranks wait for one that loads or writes a large model. The driver sees a dead one at once."""
_TRACEBACK_FRAMES = 6


@dataclass(frozen=True)
class RankPlacement:
    """Where a rank stands among the others. Several nodes may share a machine, and then count together."""

    rank: int
    index_on_machine: int
    """The rank's index among those of its machine, which is also that of its GPU."""
    ranks_on_machine: int
    store_host: str
    """The IP address of the driver's rendezvous store. A name could resolve to another one on a node."""
    store_port: int
    """The port of the driver's rendezvous store."""


def main() -> None:
    """Connect to the driver, tell it this rank's number, and serve it."""
    host, port, first_rank, key = os.environ.pop(DRIVER_VARIABLE).split()
    try:
        driver = connect(host, int(port), bytes.fromhex(key))
    except OSError as error:
        reason = "a loopback address, which no other machine reaches" if is_loopback(host) else error
        raise SystemExit(
            f"cannot reach the driver at {host} ({reason}); set cluster.host to the IPv4 address "
            f"at which {os.uname().nodename} reaches the driver's machine"
        ) from None
    # The interface that leads to the driver leads to the other ranks too.
    os.environ.update(interface_variables(own_address(driver)))
    driver.send(int(first_rank) + int(os.environ["LOCAL_RANK"]))
    asyncio.run(_serve(driver))


async def _serve(driver: Connection) -> None:
    """Answer requests on the compute thread until the connection ends, and then end the process at once."""
    rank = _Rank(driver)
    work = None
    with suppress(EOFError, OSError):
        while True:  # Reading goes on during the work, so the driver's end is noticed even in a collective.
            request = await asyncio.to_thread(driver.recv_bytes)
            if work:
                await work
            work = asyncio.create_task(compute(rank.answer, request))
    os._exit(0)


class _Rank:
    """Holds this rank's learner, and answers the driver's requests with it."""

    def __init__(self, driver: Connection) -> None:
        self._driver = driver
        self._learner: Learner | None = None

    def answer(self, request: bytes) -> None:
        """Carry out a request, and send back its result. An unexpected error goes as its traceback's text."""
        result: Any = None
        try:
            method, arguments = pickle.loads(request)
            if method == "start":
                self._learner = _start(*arguments)
            else:
                result = getattr(self._learner, method)(*arguments)
        except (ShellcampError, OSError) as error:
            result = error
        except BaseException:
            result = RuntimeError(traceback.format_exc(-_TRACEBACK_FRAMES))
        try:
            self._driver.send(result)
        except Exception:  # The driver must not wait for an answer that cannot be sent.
            traceback.print_exc()
            os._exit(1)


def _start(recipe: Recipe, placement: RankPlacement, import_path: list[str]) -> Learner:
    """Load the model on the CPU, join the process group, and make a learner that keeps this rank's shard."""
    # The user's own loss is imported here, and must be found wherever the driver found it.
    sys.path += [folder for folder in import_path if folder not in sys.path]
    if choose_device(recipe.model) == "cpu":
        device = torch.device("cpu")
        backend = "gloo"
    else:
        gpus = torch.cuda.device_count()
        if gpus < placement.ranks_on_machine:
            raise InputError(
                f"learner.ranks = {recipe.learner.ranks} needs {placement.ranks_on_machine} GPUs on "
                f"{os.uname().nodename}, which has {gpus}; lower it, or set model.device = 'cpu'"
            )
        device = torch.device("cuda", placement.index_on_machine)
        backend = "cpu:gloo,cuda:nccl"
        use_expandable_segments()
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // placement.ranks_on_machine))
    model = load_model(recipe.model, "sharding")
    dist.init_process_group(
        backend,
        store=TCPStore(placement.store_host, placement.store_port, timeout=_COLLECTIVE_TIMEOUT),
        rank=placement.rank,
        world_size=recipe.learner.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    return Learner(model, recipe.learner, recipe.seed, device)


if __name__ == "__main__":
    main()
