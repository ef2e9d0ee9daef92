"""A limit on tokens that many requests share, and that a resumed run goes on with.

A request first claims the most that it could cost, and gives back what it did not use. So requests that run
at once cannot overspend together.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.clock import stopped
from shellcamp.core.errors import ShellcampError
from shellcamp.core.records import Turn
from shellcamp.models.recorder import ModelRequest, Responder
from shellcamp.models.wire import CHARACTERS_PER_TOKEN, message_to_wire, tool_to_wire
from shellcamp.store.documents import Corrupt, read_document, write_document

_LEAST_REPLY_TOKENS = 512
"""No request is sent if the budget leaves less than this for a reply that may be longer."""
_TEMPLATE_TOKENS = 256
"""The tokens that are allowed for what a chat template adds to the messages."""


class BudgetSpent(ShellcampError):
    """What is left of a budget does not pay for the next request. This says nothing about the task."""


@dataclass
class Claim:
    """The tokens that are set aside for one request."""

    tokens: int
    """The most that the request may cost. Its holder sets it to what it did cost."""


class Budget:
    """A count of the tokens that were spent, with a `limit` on them unless that is None."""

    def __init__(self, limit: int | None = None, ledger: Path | None = None) -> None:
        """`ledger` is the file that keeps the count between runs."""
        self.limit = limit
        self._ledger = ledger
        self.spent = 0
        self._claimed = 0
        self._settled = asyncio.Event()
        if ledger and ledger.exists():
            spent = read_document(ledger).get("spent")
            if not isinstance(spent, int) or spent < 0:
                raise Corrupt(f"{ledger}: holds no count of tokens; restore it, or delete it to start at 0")
            self.spent = spent

    @asynccontextmanager
    async def claim(self, least: int, most: int) -> AsyncIterator[Claim]:
        """Set up to `most` tokens aside during a request, and then count what it cost.

        The caller sets the yielded claim's `tokens` to the real cost. This waits while other requests hold
        the tokens, and raises BudgetSpent if fewer than `least` are left.
        """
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
        """Write the ledger. Claims count as spent, since a server may bill what a killed run had sent."""
        if self._ledger:
            write_document(self._ledger, {"spent": self.spent + self._claimed}, durable=False)


class BudgetedResponder:
    """A `Responder` that pays for each request, prompt and reply, from a budget."""

    def __init__(self, responder: Responder, budget: Budget) -> None:
        self._responder = responder
        self._budget = budget
        self.context: int | None = getattr(responder, "context", None)
        self.refusal: BudgetSpent | None = None
        """The error of the first request that the budget could not pay for."""

    @property
    def native_tools(self) -> bool:
        return self._responder.native_tools

    async def respond(self, request: ModelRequest) -> Turn:
        try:
            return await self._respond(request)
        except BudgetSpent as refusal:
            self.refusal = self.refusal or refusal
            raise

    async def _respond(self, request: ModelRequest) -> Turn:
        wire = [*map(message_to_wire, request.messages), *map(tool_to_wire, request.tools)]
        prompt_bytes = len(json.dumps(wire, ensure_ascii=False).encode(errors="replace"))
        # No token is shorter than a byte, so the budget holds whatever the tokenizer.
        prompt_bound = prompt_bytes + _TEMPLATE_TOKENS
        wanted = request.sampling.max_tokens
        least = prompt_bound + min(wanted, _LEAST_REPLY_TOKENS)
        async with self._budget.claim(least, prompt_bound + wanted) as claim:
            allowed = claim.tokens - prompt_bound
            request = request.with_max_tokens(allowed)
            try:
                turn = await self._responder.respond(request)
            except (Exception, asyncio.CancelledError) as error:
                # A request that was dropped half-way may be billed in full, so it keeps its whole claim.
                if request.faults or isinstance(error, Exception):
                    claim.tokens = request.usage.total()
                raise
            prompt_tokens = turn.prompt_tokens or prompt_bytes // CHARACTERS_PER_TOKEN
            claim.tokens = max(request.usage.total(), prompt_tokens + turn.tokens)
        if turn.truncated and allowed < wanted:
            raise BudgetSpent(
                f"the last of {self._budget.limit} tokens cut a reply short; raise --budget to go on"
            )
        return turn


def check_budget(responder: Responder | None) -> None:
    """Raise `BudgetSpent` if the responder has a budget that has run out. A wrapper passes `refusal` on."""
    if refusal := getattr(responder, "refusal", None):
        raise BudgetSpent(str(refusal))
