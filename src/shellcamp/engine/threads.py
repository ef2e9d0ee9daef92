"""The one thread on which all tensor work runs, and the number of cores that it uses.

With a single compute thread the event loop stays free for sandboxes, and PyTorch keeps one pool of worker
threads in place of a pool for each calling thread.
"""

import asyncio
import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# These are parameters of glibc's `mallopt`, as malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MIB = 1 << 20

# PyTorch then asks for huge pages for large tensors, which saves most page faults. It reads the variable when
# it makes its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# oneDNN, and PyTorch above it, each keep kernels for the last 1,024 shapes. Most micro-batches have a new
# shape, so those kernels would pile up between the activations, and keep gigabytes of freed memory resident.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def _prepare_thread() -> None:
    # Softmax leaves many denormal numbers, and some processors are very slow with them.
    torch.set_flush_denormal(True)
    # By default glibc returns each large tensor's memory to the kernel, so the next tensor causes new page
    # faults. Another C library may have no `mallopt`.
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
        mallopt(_M_TOP_PAD, 64 * _MIB)
        mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)


_COMPUTE = ThreadPoolExecutor(1, "shellcamp-compute", initializer=_prepare_thread)
_unfinished: set[Future[Any]] = set()


async def compute(work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` on the compute thread, after all the work that was submitted before it."""
    future = _COMPUTE.submit(work, *arguments)
    _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    return await asyncio.wrap_future(future)


def other_work_is_waiting() -> bool:
    """Tell work on the compute thread whether more is queued, so that an endless loop can give way."""
    return len(_unfinished) > 1


@contextmanager
def sharing_cores() -> Iterator[Callable[[], None]]:
    """Yield a function that fits the number of PyTorch's threads to the cores that are idle at that moment.

    The threads synchronise hundreds of times in a step. If a sandbox takes one thread's core, the others
    spin until that thread is back, so fewer threads are faster while sandboxes are busy.
    """
    most_threads = torch.get_num_threads()
    cores = os.cpu_count() or 1

    def fit_threads() -> None:
        with suppress(OSError), open("/proc/loadavg") as file:
            threads = torch.get_num_threads()
            # The fourth field counts the machine's threads, as RUNNABLE/ALL.
            runnable = int(file.read().split()[3].partition("/")[0])
            busy_cores = runnable - threads
            wanted = max(1, min(most_threads, cores - busy_cores))
            if wanted != threads:
                torch.set_num_threads(wanted)

    try:
        yield fit_threads
    finally:
        if torch.get_num_threads() != most_threads:
            torch.set_num_threads(most_threads)
