"""An agent's time limit. It stands still while the run, not the agent, is what takes the time."""

import asyncio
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
