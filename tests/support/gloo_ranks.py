"""Run a function on several gloo ranks. They are forked from one process, so torch is imported only once."""

import ctypes
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

_M_MMAP_THRESHOLD = -3
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "shellcamp.train.learner",
        "transformers.models.qwen3.modeling_qwen3",
        "transformers.models.qwen3_5.modeling_qwen3_5",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
    ]
)


def on_ranks(count, folder, function, *arguments):
    """Return what `function` gives on each rank. The ranks meet through a file in `folder`."""
    with ProcessPoolExecutor(count, _CONTEXT) as pool:
        futures = [pool.submit(_as_rank, rank, count, folder, function, arguments) for rank in range(count)]
        return [future.result() for future in futures]


def _as_rank(rank, count, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Otherwise glibc keeps freed tensors, and resident memory would not show what a rank holds.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "rendezvous"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=120))
    return function(*arguments)
