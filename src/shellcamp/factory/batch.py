"""Work through many items at once, with progress."""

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
    """Verifiers have time limits, so a core is given little more than one."""
    return len(os.sched_getaffinity(0)) + 1


async def map_concurrently(
    items: Sequence[T],
    work: Callable[[T], Awaitable[R]],
    concurrency: int | None,
    progress: Progress,
    stage: str,
) -> list[R]:
    """The results, in the items' order."""
    slots, done = asyncio.Semaphore(concurrency or default_concurrency()), 0

    async def one(item: T) -> R:
        nonlocal done
        async with slots:
            result = await work(item)
        done += 1
        progress(stage, done, len(items))
        return result

    progress(stage, 0, len(items))
    return await gather(map(one, items))


def in_threads(
    items: Sequence[T], work: Callable[[T], R], concurrency: int | None, progress: Progress, stage: str
) -> list[R]:
    """As `each`, for work on files."""
    pool, results = ThreadPoolExecutor(concurrency or default_concurrency()), []
    try:
        for result in pool.map(work, items):
            results.append(result)
            progress(stage, len(results), len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results
