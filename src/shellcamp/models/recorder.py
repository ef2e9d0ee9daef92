"""The Model that agents talk to. It records each turn and keeps the budgets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from shellcamp.core.errors import LimitReached, ModelError
from shellcamp.core.records import Message, Tool, Turn, path_to
from shellcamp.core.seeds import derive_seed
from shellcamp.core.settings import AgentSettings, SamplingSettings
from shellcamp.models import echoes


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    path: tuple[Turn, ...]
    """The recorded turns that the messages continue, oldest first."""
    added: tuple[Message, ...]
    """The messages after those turns."""
    sampling: SamplingSettings
    seed: int
    rollout: int = 0
    """The same for all requests of one rollout."""
    faults: list[str] = field(default_factory=list)
    """A responder notes here each failure that it tries again after."""
    usage: dict[str, int] = field(default_factory=dict)
    """And here a chat server's `prompt_tokens` and `completion_tokens`, if it counts them."""
    stop: tuple[str, ...] = ()
    """Texts before which the reply ends."""


class Unrenderable(ValueError):
    """The model's template refuses a request's messages or tools."""


class Responder(Protocol):
    """A source of replies, shared by all rollouts."""

    @property
    def native_tools(self) -> bool: ...

    async def respond(self, request: Request) -> Turn:
        """The turn's reply and tokens. A turn with `messages` set starts a new root."""


class RecordingModel:
    def __init__(
        self, responder: Responder | None, sampling: SamplingSettings, limits: AgentSettings, seed: int
    ) -> None:
        self._responder, self.sampling, self._limits, self._seed = responder, sampling, limits, seed
        self.native_tools = responder is not None and responder.native_tools
        self.context: int | None = getattr(responder, "context", None)
        self.turns: list[Turn] = []
        self._histories: list[tuple[tuple[Tool, ...], tuple[Message, ...]]] = []
        self._calls = 0
        self._unanswered: Request | None = None

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, aside: bool = False
    ) -> Message:
        request, parent = self._request(tuple(messages), tuple(tools), self._parent)
        return self._record(
            request, parent, (await self._ask(request)).model_copy(update={"aside": aside})
        ).reply

    async def serve(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> tuple[Turn, int]:
        """A turn and the length of its prompt, for a client that normalises the replies it sends back."""
        request, parent = self._request(tuple(messages), tuple(tools), self._echoed_parent)
        most = min(request.sampling.max_tokens, max_tokens or request.sampling.max_tokens)
        request = replace(
            request, stop=tuple(stop), sampling=request.sampling.model_copy(update={"max_tokens": most})
        )
        if parent is not None:
            echo = request.messages[-len(request.added) - 1]
            request = replace(request, added=echoes.answering(request.added, echo, self.turns[parent].reply))
        turn = await self._ask(request)
        turn = turn.model_copy(update={"reply": echoes.with_own_ids(turn.reply, self.turns)})
        return self._record(request, parent, turn), request.usage.get("prompt_tokens", 0)

    def _request(
        self,
        messages: tuple[Message, ...],
        tools: tuple[Tool, ...],
        find: Callable[[tuple[Message, ...], tuple[Tool, ...]], int | None],
    ) -> tuple[Request, int | None]:
        if self._responder is None:
            raise ValueError("the agent asked for a reply, but there is no model; pass --model")
        sampling, parent = self._spend(), find(messages, tools)
        added = messages if parent is None else messages[len(self._histories[parent][1]) :]
        seed = derive_seed(self._seed, self._calls)
        path = tuple(self.turns[index] for index in path_to(self.turns, parent))
        return Request(messages, tools, path, added, sampling, seed, self._seed), parent

    def _record(self, request: Request, parent: int | None, turn: Turn) -> Turn:
        place: dict[str, object]
        if parent is None or turn.messages:
            place = {"parent": None, "messages": request.messages, "tools": request.tools}
        else:
            place = {"parent": parent, "messages": request.added}
        self.turns.append(turn.model_copy(update=place))
        self._histories.append((request.tools, (*request.messages, turn.reply)))
        return self.turns[-1]

    async def _ask(self, request: Request) -> Turn:
        assert self._responder
        self._unanswered = request
        try:
            turn = await self._responder.respond(request)
        except LimitReached as limit:
            if limit.stop == "context" and not self.turns:
                raise ModelError(
                    "the first prompt does not fit; raise model.context or lower sampling.max_tokens"
                ) from limit
            raise
        except Unrenderable:
            self._unanswered = None  # The model is not what anyone waits for.
            raise
        self._unanswered = None
        return turn

    def check_not_stalled(self) -> None:
        """For when time is up: time lost to a failing model is not the agent's."""
        if self._unanswered and (self._unanswered.faults or not self.turns):
            why = f" ({self._unanswered.faults[-1]})" if self._unanswered.faults else ""
            raise ModelError(f"the agent's time ran out with no answer from the model{why}")

    def _spend(self) -> SamplingSettings:
        if self._calls >= self._limits.max_turns:
            raise LimitReached("max_turns")
        self._calls += 1
        if self._limits.max_tokens is None:
            return self.sampling
        left = self._limits.max_tokens - sum(turn.tokens for turn in self.turns)
        if left <= 0:
            raise LimitReached("max_tokens")
        return self.sampling.model_copy(update={"max_tokens": min(left, self.sampling.max_tokens)})

    def _parent(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> int | None:
        """The deepest turn that the messages continue unchanged."""
        matches = [
            (len(history), index)
            for index, (offered, history) in enumerate(self._histories)
            if offered == tools and messages[: len(history)] == history
        ]
        return max(matches)[1] if matches else None

    def _echoed_parent(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> int | None:
        """Likewise, up to what clients change. Of replies that read alike, the closest or latest."""
        for index in sorted(
            (index for index, (_, history) in enumerate(self._histories) if len(history) <= len(messages)),
            key=lambda index: (*echoes.closeness(messages, self._histories[index][1]), index),
            reverse=True,
        ):
            offered, history = self._histories[index]
            if offered == tools and echoes.continues(messages, history, self.turns[index].stopped_at):
                return index
        return None
