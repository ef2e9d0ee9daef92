"""Run a function on several gloo ranks. They are forked from one process, so torch is imported only once."""

import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.processes import fork_server


def on_ranks(count, folder, function, *arguments):
    """Return what `function` gives on each rank. The ranks meet through a file in `folder`."""
    with ProcessPoolExecutor(count, fork_server()) as pool:
        futures = [pool.submit(_as_rank, rank, count, folder, function, arguments) for rank in range(count)]
        return [future.result() for future in futures]


def _as_rank(rank, count, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "rendezvous"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120))
    return function(*arguments)
