"""The `Model` that agents talk to. It records each turn and keeps the budgets.

An agent sends its whole conversation with every request. The recorder finds the deepest recorded turn that
the conversation continues. It passes a `Responder` the path of turns that leads to that one, and the messages
added since. So a responder can append to the ids that were sampled, and a turn stores only what is new.

An agent in this process sends replies back unchanged, and calls `reply`. An outside client may trim them,
drop their reasoning or renumber their calls. Such a copy of a reply is called an echo. The client's requests
go to `serve`, which recognises echoes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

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
    cache: dict[str, Any] = field(default_factory=dict)
    """All requests of a rollout share this. A responder keeps here what it need not work out in each turn."""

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


class _Prompt(NamedTuple):
    """What the model was asked in one turn: the tools, and the first `length` messages of a list.

    The turns of one conversation share the list, so that memory does not grow with the square of the turns.
    """

    tools: tuple[Tool, ...]
    conversation: list[Message]
    length: int

    @property
    def messages(self) -> list[Message]:
        """The turn's own copy of its messages."""
        return self.conversation[: self.length]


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
        self._prompts: list[_Prompt] = []
        """The prompt of each turn."""
        self._turns_by_length: dict[int, list[int]] = defaultdict(list)
        """The indices of the turns, by the number of messages in their prompts."""
        self._latest_path: tuple[Turn, ...] = ()
        """The latest turn with its ancestors, oldest first."""
        self._tokens = 0
        self._cache: dict[str, Any] = {}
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

    def _possible_parents(self, length: int, tools: tuple[Tool, ...]) -> Iterator[list[int]]:
        """Yield the turns that a conversation of `length` messages could continue, the deepest first.

        Each list has the indices of equally deep turns, the latest first.
        """
        for shorter in reversed(range(length)):
            indices = self._turns_by_length.get(shorter, ())
            yield [index for index in reversed(indices) if self._prompts[index].tools == tools]

    def _exact_parent(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> int | None:
        """Find the deepest turn that the messages continue unchanged."""
        for indices in self._possible_parents(len(messages), tools):
            for index in indices:
                prompt, reply = self._prompts[index], self.turns[index].reply
                if messages[prompt.length] == reply and list(messages[: prompt.length]) == prompt.messages:
                    return index
        return None

    def _echoed_parent(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> int | None:
        """Find the deepest turn that the messages continue, apart from what clients normalise.

        Among replies that read alike, one whose calls came back with their ids wins, and then the latest.
        """

        def has_other_ids(index: int) -> bool:
            return messages[self._prompts[index].length].tool_calls != self.turns[index].reply.tool_calls

        for indices in self._possible_parents(len(messages), tools):
            for index in sorted(indices, key=has_other_ids):
                if _continues(messages, self._prompts[index], self.turns[index]):
                    return index
        return None

    def _request(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], parent: int | None
    ) -> ModelRequest:
        """Make the request for the turn that follows `parent`, and count it against the budgets."""
        if self._responder is None:
            raise ValueError("the agent asked for a reply, but there is no model; pass --model")
        sampling = self._spend_turn()
        known = 0 if parent is None else self._prompts[parent].length + 1
        path = self._latest_path
        if parent != len(self.turns) - 1:
            path = tuple(self.turns[index] for index in path_to(self.turns, parent))
        return ModelRequest(
            messages=messages,
            tools=tools,
            path=path,
            added=messages[known:],
            sampling=sampling,
            seed=derive_seed(self._seed, self._calls),
            rollout=self._seed,
            recorded=tuple(self.turns),
            cache=self._cache,
        )

    def _spend_turn(self) -> SamplingSettings:
        """Count one more turn, and return the sampling settings with no more tokens than are left."""
        if self._calls >= self._limits.max_turns:
            raise LimitReached("max_turns")
        self._calls += 1
        if self._limits.max_tokens is None:
            return self.sampling
        left = self._limits.max_tokens - self._tokens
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
        if parent is None or turn.messages:
            turn = turn.model_copy(
                update={"parent": None, "messages": request.messages, "tools": request.tools}
            )
            self._latest_path = (turn,)
        else:
            turn = turn.model_copy(update={"parent": parent, "messages": request.added})
            self._latest_path = (*request.path, turn)
        conversation = [] if parent is None else self._prompts[parent].conversation
        if conversation != list(request.messages[: len(conversation)]):  # The conversation has forked.
            conversation = []
        conversation += request.messages[len(conversation) :]
        self._prompts.append(_Prompt(request.tools, conversation, len(request.messages)))
        self._turns_by_length[len(request.messages)].append(len(self.turns))
        self._tokens += turn.tokens
        self.turns.append(turn)
        return turn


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


def _continues(messages: Sequence[Message], prompt: _Prompt, turn: Turn) -> bool:
    """Tell whether the messages begin with an echo of an earlier turn's prompt and reply."""
    if not _is_echo(messages[prompt.length], turn.reply, turn.stopped_at):
        return False
    return all(map(_is_echo, messages, prompt.messages))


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
