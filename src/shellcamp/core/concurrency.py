"""Run coroutines side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like asyncio.gather, but a failure waits for the rest to clean up before it is raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except (Exception, asyncio.CancelledError):
        for task in tasks:
            if not task.cancelling():  # A second cancellation would cut its clean-up short.
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
