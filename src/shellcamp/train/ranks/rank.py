"""The program of one rank: it calls its learner as the driver says, and ends when the driver is gone."""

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

from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.engine.loading import choose_device, load_model
from shellcamp.engine.threads import compute
from shellcamp.recipe import Recipe
from shellcamp.train.learner import Learner
from shellcamp.train.ranks.channel import connect

_PATIENCE = timedelta(hours=1)  # For a rank that loads or writes a large model. A dead one is seen at once.


@dataclass(frozen=True)
class Place:
    rank: int
    on_machine: int
    machine_ranks: int
    store_port: int


def _start(recipe: Recipe, place: Place, import_path: list[str]) -> Learner:
    # The user's own loss is imported here, and must be found wherever the driver found it.
    sys.path += [folder for folder in import_path if folder not in sys.path]
    device, backend = torch.device("cpu"), "gloo"
    if choose_device(recipe.model) != "cpu":
        if (gpus := torch.cuda.device_count()) < place.machine_ranks:
            raise InputError(
                f"learner.ranks = {recipe.learner.ranks} needs {place.machine_ranks} GPUs on "
                f"{os.uname().nodename}, which has {gpus}; lower it, or set model.device = 'cpu'"
            )
        device, backend = torch.device("cuda", place.on_machine), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // place.machine_ranks))
    model = load_model(recipe.model.model_copy(update={"device": "cpu"}))
    store = TCPStore(recipe.cluster.host, place.store_port, timeout=_PATIENCE)
    size = recipe.learner.world_size
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=size, timeout=_PATIENCE)
    return Learner(model, recipe.learner, recipe.seed, device)


class _Rank:
    def __init__(self, driver: Connection) -> None:
        self._driver = driver
        self._learner: Learner | None = None

    def answer(self, request: bytes) -> None:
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
            result = RuntimeError(traceback.format_exc(-6))
        try:
            self._driver.send(result)
        except Exception:  # The driver must not wait for an answer that cannot be sent.
            traceback.print_exc()
            os._exit(1)


async def _serve(driver: Connection) -> None:
    rank, work = _Rank(driver), None
    with suppress(EOFError, OSError):
        while True:  # Reading goes on during the work, so the driver's end is noticed even in a collective.
            request = await asyncio.to_thread(driver.recv_bytes)
            if work:
                await work
            work = asyncio.create_task(compute(rank.answer, request))
    os._exit(0)


def main() -> None:
    host, port, first, key = os.environ.pop("SHELLCAMP_DRIVER").split()
    try:
        driver = connect(host, int(port), bytes.fromhex(key))
    except OSError as error:
        raise SystemExit(
            f"cannot reach cluster.host = {host!r} ({error}); give the driver's address"
        ) from None
    driver.send(int(first) + int(os.environ["LOCAL_RANK"]))
    asyncio.run(_serve(driver))


if __name__ == "__main__":
    main()
