"""Where tensor work runs, and on how many cores."""

import asyncio
import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def _prepare_thread() -> None:
    torch.set_flush_denormal(True)  # Softmax leaves many, and some processors crawl through them.
    # By default glibc hands each large tensor back to the kernel, and the next one faults in anew.
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


# One thread for all tensor work: the event loop stays free for sandboxes, and PyTorch keeps one
# team of workers instead of one for each calling thread.
_COMPUTE = ThreadPoolExecutor(1, "shellcamp-compute", initializer=_prepare_thread)


_unfinished: set[Future[Any]] = set()


async def compute(work: Callable[..., T], *arguments: Any) -> T:
    future = _COMPUTE.submit(work, *arguments)
    _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return await asyncio.wrap_future(future)


def others_wait() -> bool:
    """For work on the compute thread that could go on for ever."""
    return len(_unfinished) > 1


@contextmanager
def sharing_cores() -> Iterator[Callable[[], None]]:
    """Yields a function that fits PyTorch's team to the cores that are idle at that moment.

    The team meets hundreds of times in a step. If a sandbox takes one member's core, the others
    spin until it is back, so a smaller team is faster while sandboxes are busy.
    """
    most, cores = torch.get_num_threads(), os.cpu_count() or 1

    def fit() -> None:
        with suppress(OSError), open("/proc/loadavg") as file:
            team = torch.get_num_threads()
            others = int(file.read().split()[3].partition("/")[0]) - team
            if (wanted := max(1, min(most, cores - others))) != team:
                torch.set_num_threads(wanted)

    try:
        yield fit
    finally:
        if torch.get_num_threads() != most:
            torch.set_num_threads(most)
