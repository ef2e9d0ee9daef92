"""The `Model` that agents talk to. It records each turn and keeps the budgets.

An agent sends its whole conversation with every request. The recorder finds the deepest recorded turn that
the conversation continues. It passes a `Responder` the path of turns that leads to that one, and the messages
added since. So a responder can append to the ids that were sampled, and a turn stores only what is new.

An agent in this process sends replies back unchanged, and calls `reply`. An outside client may trim them,
drop their reasoning or renumber their calls. Such a copy of a reply is called an echo. The client's requests
go to `serve`, which recognises echoes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from shellcamp.core.errors import LimitReached, ModelError, ShellcampError
from shellcamp.core.protocols import Model
from shellcamp.core.records import Message, Tool, Turn, path_to
from shellcamp.core.seeds import derive_seed
from shellcamp.recipe import AgentSettings, SamplingSettings


@dataclass(frozen=True)
class ModelRequest:
    """What a `Responder` needs to give one reply. It reports back through `faults`, `usage` and `notes`."""

    messages: tuple[Message, ...]
    """The whole conversation."""
    tools: tuple[Tool, ...]
    path: tuple[Turn, ...]
    """The recorded turns that the messages continue, oldest first."""
    added: tuple[Message, ...]
    """The messages after those turns."""
    sampling: SamplingSettings
    seed: int
    rollout: int = 0
    """A number that is the same for all requests of one rollout."""
    faults: list[str] = field(default_factory=list)
    """The responder adds here a description of each failure after which it retried."""
    usage: Counter[str] = field(default_factory=Counter)
    """A responder adds here the `prompt_tokens` and `completion_tokens` that a chat server bills."""
    stop: tuple[str, ...] = ()
    """The stop sequences: the reply ends before the first of these texts."""
    recorded: tuple[Turn, ...] = ()
    """All turns of the rollout so far, for a history that the agent has rewritten."""
    notes: list[str] = field(default_factory=list)
    """A responder says here how it departed from the settings. The rollout stores that."""

    def with_max_tokens(self, max_tokens: int) -> "ModelRequest":
        """Return the request with another limit on the reply. Both share `faults`, `usage` and `notes`."""
        return replace(self, sampling=self.sampling.model_copy(update={"max_tokens": max_tokens}))


class Unrenderable(ValueError):
    """The model's template refuses a request's messages or tools."""


class Responder(Protocol):
    """A source of replies, shared by all rollouts."""

    @property
    def native_tools(self) -> bool:
        """Whether the model has tool calls of its own."""

    async def respond(self, request: ModelRequest) -> Turn:
        """Return a turn that holds the reply and its tokens. The recorder fills in its place in the tree.

        A responder that could not continue `request.path` sets the turn's `messages`, which makes the turn a
        new root.
        """


class RecordingModel:
    """The `Model` of one rollout.

    `responder` gives the replies, and may be None for an agent that asks for none. `limits` has the budgets
    `max_turns` and `max_tokens`. Each request's seed is derived from `seed`.
    """

    def __init__(
        self, responder: Responder | None, sampling: SamplingSettings, limits: AgentSettings, seed: int
    ) -> None:
        self._responder = responder
        self._limits = limits
        self._seed = seed
        self.sampling = sampling
        self.native_tools = responder is not None and responder.native_tools
        self.context: int | None = getattr(responder, "context", None)
        """The most tokens that a prompt and its reply may have together, if that is known."""
        self.turns: list[Turn] = []
        self.notes: dict[str, None] = {}
        """The responder's notes, once each and in order."""
        self._histories: list[tuple[tuple[Tool, ...], tuple[Message, ...]]] = []
        """For each turn, the tools that were offered and the whole conversation up to its reply."""
        self._calls = 0
        self._unanswered: ModelRequest | None = None
        self._failure: ShellcampError | None = None

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, aside: bool = False
    ) -> Message:
        messages, tools = tuple(messages), tuple(tools)
        parent = self._exact_parent(messages, tools)
        request = self._request(messages, tools, parent)
        turn = await self._ask(request)
        return self._record(request, parent, turn.model_copy(update={"aside": aside})).reply

    async def serve(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
    ) -> Turn:
        """Return the next turn for an outside client, whose history may hold echoes of the recorded replies.

        The reply ends before the first of the texts in `stop`. The client's `max_tokens` can lower the limit
        on the reply, but not raise it.
        """
        messages, tools = tuple(messages), tuple(tools)
        parent = self._echoed_parent(messages, tools)
        request = replace(self._request(messages, tools, parent), stop=tuple(stop))
        allowed = request.sampling.max_tokens
        request = request.with_max_tokens(min(allowed, max_tokens or allowed))
        if parent is not None:
            echo = messages[-len(request.added) - 1]
            request = replace(
                request, added=_with_recorded_ids(request.added, echo, self.turns[parent].reply)
            )
        turn = await self._ask(request)
        turn = turn.model_copy(update={"reply": _with_unique_ids(turn.reply, self.turns)})
        return self._record(request, parent, turn)

    def check_not_failed(self) -> None:
        """Raise the model's last failure, in case the agent has caught it and given up."""
        if self._failure:
            raise self._failure

    def check_not_stalled(self) -> None:
        """Raise an error if the model has yet to give its first reply. Call this when the time is up."""
        if self._unanswered and not self.turns:
            raise ModelError("the agent's time ran out with no answer from the model")

    def _exact_parent(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> int | None:
        """Find the deepest turn that the messages continue unchanged."""
        matches = [
            (len(history), index)
            for index, (offered, history) in enumerate(self._histories)
            if offered == tools and messages[: len(history)] == history
        ]
        return max(matches)[1] if matches else None

    def _echoed_parent(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> int | None:
        """Find the deepest turn that the messages continue, apart from what clients normalise.

        Among replies that read alike, one whose calls came back with their ids wins, and then the latest.
        """
        candidates = []
        for index, (offered, history) in enumerate(self._histories):
            if offered == tools and len(history) <= len(messages):
                has_same_ids = messages[len(history) - 1].tool_calls == history[-1].tool_calls
                candidates.append((len(history), has_same_ids, index))
        for _, _, index in sorted(candidates, reverse=True):
            _, history = self._histories[index]
            if _continues(messages, history, self.turns[index].stopped_at):
                return index
        return None

    def _request(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], parent: int | None
    ) -> ModelRequest:
        """Make the request for the turn that follows `parent`, and count it against the budgets."""
        if self._responder is None:
            raise ValueError("the agent asked for a reply, but there is no model; pass --model")
        sampling = self._spend_turn()
        known = 0 if parent is None else len(self._histories[parent][1])
        return ModelRequest(
            messages=messages,
            tools=tools,
            path=tuple(self.turns[index] for index in path_to(self.turns, parent)),
            added=messages[known:],
            sampling=sampling,
            seed=derive_seed(self._seed, self._calls),
            rollout=self._seed,
            recorded=tuple(self.turns),
        )

    def _spend_turn(self) -> SamplingSettings:
        """Count one more turn, and return the sampling settings with no more tokens than are left."""
        if self._calls >= self._limits.max_turns:
            raise LimitReached("max_turns")
        self._calls += 1
        if self._limits.max_tokens is None:
            return self.sampling
        left = self._limits.max_tokens - sum(turn.tokens for turn in self.turns)
        if left <= 0:
            raise LimitReached("max_tokens")
        return self.sampling.model_copy(update={"max_tokens": min(left, self.sampling.max_tokens)})

    async def _ask(self, request: ModelRequest) -> Turn:
        """Get the responder's turn. If none comes, note why for `check_not_failed` or `check_not_stalled`."""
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
            self._unanswered = None  # The request was refused, so nobody is waiting for the model.
            raise
        finally:
            self.notes |= dict.fromkeys(request.notes)
        self._unanswered = self._failure = None
        return turn

    def _record(self, request: ModelRequest, parent: int | None, turn: Turn) -> Turn:
        """Give a responder's turn its place in the tree, and keep it."""
        place: dict[str, object]
        if parent is None or turn.messages:
            place = {"parent": None, "messages": request.messages, "tools": request.tools}
        else:
            place = {"parent": parent, "messages": request.added}
        self.turns.append(turn.model_copy(update=place))
        self._histories.append((request.tools, (*request.messages, turn.reply)))
        return self.turns[-1]


def turn_of(model: Model, reply: Message) -> Turn | None:
    """Return the turn in which the model gave this very reply, if the model records its turns."""
    turns = model.turns if isinstance(model, RecordingModel) else []
    return next((turn for turn in reversed(turns) if turn.reply is reply), None)


def was_cut_off(model: Model, reply: Message) -> bool:
    """Tell whether a reply that the model gave ended at the limit on tokens."""
    turn = turn_of(model, reply)
    return turn is not None and turn.truncated


def same_calls(first: Message, second: Message) -> bool:
    """Tell whether two replies call the same tools with the same arguments, whatever the calls' ids."""
    return [(call.name, call.arguments) for call in first.tool_calls] == [
        (call.name, call.arguments) for call in second.tool_calls
    ]


def _continues(messages: Sequence[Message], history: Sequence[Message], stopped_at: str) -> bool:
    """Tell whether the messages begin with an echo of `history`, which is an earlier request and its reply.

    `stopped_at` is the stop sequence that ended that reply.
    """
    *asked, reply = history
    return _is_echo(messages[len(asked)], reply, stopped_at) and all(map(_is_echo, messages, asked))


def _is_echo(sent: Message, known: Message, stopped_at: str = "") -> bool:
    """Tell whether a client has merely normalised a known message, and has not rewritten it."""
    if sent.role != known.role:
        return False
    if known.role != "assistant":
        return (sent.content, sent.tool_call_id) == (known.content, known.tool_call_id)
    # A client may put the stop sequence back.
    texts = (known.content, known.content + stopped_at, known.content.rstrip() + stopped_at)
    return (
        sent.content.strip() in map(str.strip, texts)
        # A client may drop a reply's reasoning, at once or only when that reply is no longer the last.
        and sent.reasoning.strip() in ("", known.reasoning.strip())
        and same_calls(sent, known)
    )


def _with_recorded_ids(added: Sequence[Message], echo: Message, reply: Message) -> tuple[Message, ...]:
    """Return the `added` messages, with each tool result pointing at the call id in the recorded `reply`.

    `echo` is the client's copy of that reply, in which the calls may have other ids.
    """
    recorded_ids = {sent.id: call.id for sent, call in zip(echo.tool_calls, reply.tool_calls, strict=True)}
    messages = []
    for message in added:
        if message.tool_call_id in recorded_ids:
            message = message.model_copy(update={"tool_call_id": recorded_ids[message.tool_call_id]})
        messages.append(message)
    return tuple(messages)


def _with_unique_ids(reply: Message, earlier: Sequence[Turn]) -> Message:
    """Renumber the calls whose ids have come before in the rollout, since clients find a call by its id."""
    taken = {call.id for turn in earlier for call in turn.reply.tool_calls}
    calls = []
    for index, call in enumerate(reply.tool_calls):
        if call.id in taken:
            call = call.model_copy(update={"id": f"call_{len(earlier)}_{index}"})
        calls.append(call)
        taken.add(call.id)
    return reply.model_copy(update={"tool_calls": tuple(calls)})
