"""Run coroutines side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run the awaitables at once, and return their results in order.

    Unlike with `asyncio.gather`, a failure cancels the rest, and is raised only once they have cleaned up.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in work]
    try:
        return await asyncio.gather(*tasks)
    except (Exception, asyncio.CancelledError):
        for task in tasks:
            if not task.cancelling():  # A second cancellation would cut its clean-up short.
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
