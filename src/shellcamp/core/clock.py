"""An agent's time limit. It stands still while the run, not the agent, is what takes the time."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

_deadline: ContextVar[asyncio.Timeout | None] = ContextVar("deadline", default=None)


@asynccontextmanager
async def limit(seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
    async with asyncio.timeout(seconds) as deadline:
        token = _deadline.set(deadline)
        try:
            yield deadline
        finally:
            _deadline.reset(token)


def current() -> asyncio.Timeout | None:
    return _deadline.get()


def seconds_left() -> float:
    """Return the time that the calling rollout has left, which is infinite while no clock runs."""
    when = deadline.when() if (deadline := current()) else None
    return math.inf if when is None else when - asyncio.get_running_loop().time()


def refund(seconds: float) -> None:
    """Give the calling rollout back time that turned out not to be the agent's."""
    if (deadline := current()) and (when := deadline.when()) is not None:
        with suppress(RuntimeError):  # The rollout has ended meanwhile.
            deadline.reschedule(when + seconds)


@contextmanager
def stopped(deadline: asyncio.Timeout | None = None) -> Iterator[None]:
    """Stops the clock of the rollout that calls it, or the one given."""
    deadline, now = deadline or current(), asyncio.get_running_loop().time
    if deadline is None or deadline.expired() or (when := deadline.when()) is None:
        yield
        return
    left = when - now()
    deadline.reschedule(None)
    try:
        yield
    finally:
        with suppress(RuntimeError):  # The rollout has ended meanwhile.
            deadline.reschedule(now() + left)
