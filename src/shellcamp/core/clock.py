"""An agent's time limit, which can be paused for delays that are not the agent's fault.

The limit is an `asyncio.Timeout` in a context variable. So code that an agent calls, such as a model's client
that waits out a rate limit, finds the clock of its rollout without being passed it.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

_deadline: ContextVar[asyncio.Timeout | None] = ContextVar("deadline", default=None)


@asynccontextmanager
async def limit(seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
    """Give the block `seconds` of the agent's time. Then it is cancelled, and TimeoutError is raised."""
    async with asyncio.timeout(seconds) as deadline:
        token = _deadline.set(deadline)
        try:
            yield deadline
        finally:
            _deadline.reset(token)


def current() -> asyncio.Timeout | None:
    """Return the deadline of the calling rollout, or None outside of `limit`."""
    return _deadline.get()


def seconds_left() -> float:
    """Return the time that the calling rollout has left, which is infinite while no clock runs."""
    deadline = current()
    when = deadline.when() if deadline else None
    return math.inf if when is None else when - asyncio.get_running_loop().time()


def refund(seconds: float) -> None:
    """Move the calling rollout's deadline later by `seconds`, such as those that a failed request took."""
    deadline = current()
    when = deadline.when() if deadline else None
    if deadline and when is not None:
        with suppress(RuntimeError):  # The rollout has ended meanwhile.
            deadline.reschedule(when + seconds)


@contextmanager
def stopped(deadline: asyncio.Timeout | None = None) -> Iterator[None]:
    """Stop a clock during the block: that of `deadline`, or by default that of the calling rollout."""
    deadline = deadline or current()
    now = asyncio.get_running_loop().time
    when = deadline.when() if deadline else None
    if deadline is None or when is None or deadline.expired():
        yield
        return
    left = when - now()
    deadline.reschedule(None)
    try:
        yield
    finally:
        with suppress(RuntimeError):  # The rollout has ended meanwhile.
            deadline.reschedule(now() + left)
