"""A limit on tokens that many requests share, and that a resumed run goes on with."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.clock import stopped
from shellcamp.core.errors import ShellcampError
from shellcamp.store.documents import Corrupt, read_document, write_document


class BudgetSpent(ShellcampError):
    """What is left does not pay for the next request. It says nothing of the task."""


@dataclass
class Claim:
    tokens: int
    """The most that the request may cost. Its holder sets it to what it did cost."""


class Budget:
    def __init__(self, limit: int | None = None, ledger: Path | None = None) -> None:
        """`ledger` is the file that keeps the count between runs."""
        self.limit, self._ledger = limit, ledger
        self.spent = self._claimed = 0
        self._settled = asyncio.Event()
        if ledger and ledger.exists():
            spent = read_document(ledger).get("spent")
            if not isinstance(spent, int) or spent < 0:
                raise Corrupt(f"{ledger}: holds no count of tokens; restore it, or delete it to start at 0")
            self.spent = spent

    @asynccontextmanager
    async def claim(self, least: int, most: int) -> AsyncIterator[Claim]:
        """Set tokens aside before a request, so that requests at once cannot overspend together."""
        if self.limit is not None:
            # Requests in flight mostly cost less than they claimed, and give the rest back.
            while self._claimed and self.spent + self._claimed + most > self.limit:
                with stopped():
                    await self._settled.wait()
            if self.spent + least > self.limit:
                raise BudgetSpent(
                    f"{self.spent} of {self.limit} tokens are spent, and the next request may take {least}; "
                    "raise --budget to go on"
                )
            most = min(most, self.limit - self.spent)
        claim = Claim(most)
        self._claimed += most
        try:
            self._store()
            yield claim
        finally:
            self._claimed -= most
            self.spent += claim.tokens
            self._settled.set()
            self._settled = asyncio.Event()
            self._store()

    def _store(self) -> None:
        # If the process is killed, the server may still bill what was in flight.
        if self._ledger:
            write_document(self._ledger, {"spent": self.spent + self._claimed}, durable=False)
