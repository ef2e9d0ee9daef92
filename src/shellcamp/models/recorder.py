"""The Model that agents talk to. It records each turn and keeps the budgets."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from shellcamp.core.errors import LimitReached, ModelError, ShellcampError
from shellcamp.core.protocols import Model
from shellcamp.core.records import Message, Tool, Turn, path_to
from shellcamp.core.seeds import derive_seed
from shellcamp.models import echoes
from shellcamp.recipe import AgentSettings, SamplingSettings


@dataclass(frozen=True)
class ModelRequest:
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
    usage: Counter[str] = field(default_factory=Counter)
    """A responder adds here the `prompt_tokens` and `completion_tokens` that a chat server bills."""
    stop: tuple[str, ...] = ()
    """Texts before which the reply ends."""
    recorded: tuple[Turn, ...] = ()
    """All turns of the rollout so far, for a history that the agent has rewritten."""
    notes: list[str] = field(default_factory=list)
    """A responder says here how it departed from the settings. The rollout stores that."""


class Unrenderable(ValueError):
    """The model's template refuses a request's messages or tools."""


class Responder(Protocol):
    """A source of replies, shared by all rollouts."""

    @property
    def native_tools(self) -> bool: ...

    async def respond(self, request: ModelRequest) -> Turn:
        """The turn's reply and tokens. A turn with `messages` set starts a new root."""


def was_cut_off(model: Model, reply: Message) -> bool:
    """Tell whether a reply that the model gave ended at the limit on tokens."""
    turns = model.turns if isinstance(model, RecordingModel) else []
    return any(turn.truncated for turn in turns if turn.reply is reply)


class RecordingModel:
    def __init__(
        self, responder: Responder | None, sampling: SamplingSettings, limits: AgentSettings, seed: int
    ) -> None:
        self._responder, self.sampling, self._limits, self._seed = responder, sampling, limits, seed
        self.native_tools = responder is not None and responder.native_tools
        self.context: int | None = getattr(responder, "context", None)
        self.turns: list[Turn] = []
        self.notes: dict[str, None] = {}
        """The responder's notes, once each and in order."""
        self._histories: list[tuple[tuple[Tool, ...], tuple[Message, ...]]] = []
        self._calls = 0
        self._unanswered: ModelRequest | None = None
        self._failure: ShellcampError | None = None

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
    ) -> Turn:
        """Return the next turn, for a client that normalises the replies it sends back."""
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
        return self._record(request, parent, turn)

    def _request(
        self,
        messages: tuple[Message, ...],
        tools: tuple[Tool, ...],
        find: Callable[[tuple[Message, ...], tuple[Tool, ...]], int | None],
    ) -> tuple[ModelRequest, int | None]:
        if self._responder is None:
            raise ValueError("the agent asked for a reply, but there is no model; pass --model")
        sampling, parent = self._spend(), find(messages, tools)
        added = messages if parent is None else messages[len(self._histories[parent][1]) :]
        seed = derive_seed(self._seed, self._calls)
        path = tuple(self.turns[index] for index in path_to(self.turns, parent))
        recorded = tuple(self.turns)
        return ModelRequest(
            messages, tools, path, added, sampling, seed, self._seed, recorded=recorded
        ), parent

    def _record(self, request: ModelRequest, parent: int | None, turn: Turn) -> Turn:
        place: dict[str, object]
        if parent is None or turn.messages:
            place = {"parent": None, "messages": request.messages, "tools": request.tools}
        else:
            place = {"parent": parent, "messages": request.added}
        self.turns.append(turn.model_copy(update=place))
        self._histories.append((request.tools, (*request.messages, turn.reply)))
        return self.turns[-1]

    async def _ask(self, request: ModelRequest) -> Turn:
        assert self._responder
        self._unanswered = request
        try:
            turn = await self._responder.respond(request)
        except LimitReached as limit:
            if limit.stop == "context" and not self.turns:
                raise ModelError(
                    "the first prompt does not fit; raise model.context or the server's context, "
                    "or lower sampling.max_tokens"
                ) from limit
            raise
        except ShellcampError as error:
            self._failure = error
            raise
        except Unrenderable:
            self._unanswered = None  # The model is not what anyone waits for.
            raise
        finally:
            self.notes |= dict.fromkeys(request.notes)
        self._unanswered = self._failure = None
        return turn

    def check_not_failed(self) -> None:
        """Raise the model's last failure, in case the agent has caught it and given up."""
        if self._failure:
            raise self._failure

    def check_not_stalled(self) -> None:
        """Raise an error if the agent's time is up and the model has yet to give its first reply."""
        if self._unanswered and not self.turns:
            raise ModelError("the agent's time ran out with no answer from the model")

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
