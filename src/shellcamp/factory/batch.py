"""Work through many items at once, and report the progress."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shellcamp.core.concurrency import gather
from shellcamp.core.protocols import Progress

T = TypeVar("T")
R = TypeVar("R")


def default_concurrency() -> int:
    """Return the number of cores plus one. With many more at once, verifiers would hit their time limits."""
    return len(os.sched_getaffinity(0)) + 1


async def map_concurrently(
    items: Sequence[T],
    work: Callable[[T], Awaitable[R]],
    concurrency: int | None,
    progress: Progress,
    stage: str,
) -> list[R]:
    """Await `work` for every item, `concurrency` at a time, and return the results in the items' order."""
    slots = asyncio.Semaphore(concurrency or default_concurrency())
    done = 0

    async def work_in_slot(item: T) -> R:
        nonlocal done
        async with slots:
            result = await work(item)
        done += 1
        progress(stage, done, len(items))
        return result

    progress(stage, 0, len(items))
    return await gather(map(work_in_slot, items))


def in_threads(
    items: Sequence[T], work: Callable[[T], R], concurrency: int | None, progress: Progress, stage: str
) -> list[R]:
    """Call the blocking `work` for every item in threads, and return the results in the items' order."""
    pool = ThreadPoolExecutor(concurrency or default_concurrency())
    results = []
    try:
        for result in pool.map(work, items):
            results.append(result)
            progress(stage, len(results), len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results
