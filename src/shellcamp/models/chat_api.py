"""Get replies from an OpenAI-compatible chat server.

The client learns what the server needs as it goes: the parameters that the model refuses, and whether it has
tool calls. What it changes is noted in each rollout that it affects.

`chat_connection.py` sends and retries, `chat_failures.py` reads errors, `chat_parameters.py` writes and
adjusts the parameters, and `chat_messages.py` reads replies and writes the history.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shellcamp.core import clock
from shellcamp.core.errors import LimitReached
from shellcamp.core.records import Message, Tool, ToolCall, Turn
from shellcamp.models.chat_connection import ChatConnection
from shellcamp.models.chat_failures import Cause, ChatFailure
from shellcamp.models.chat_messages import history_to_wire, read_reply, shows_opened_thinking
from shellcamp.models.chat_parameters import (
    Adjustment,
    adjustment_for,
    parameters,
    refuses_tools,
    without_limit,
)
from shellcamp.models.prompted_tools import tools_as_text
from shellcamp.models.recorder import ModelRequest
from shellcamp.models.replies import before_stop, has_call_tag, parse_reply
from shellcamp.models.wire import CHARACTERS_PER_TOKEN, tool_to_wire
from shellcamp.recipe import ModelSettings

_CUT_OFF = re.compile(r"length|max_tokens|repetition|context", re.I)
"""The finish reasons of a reply that the model did not end by itself."""
_ENGINE_KEYS = {"timings", "stop_reason", "matched_stop"}
"""The keys that show a completion to come from llama.cpp, vLLM or SGLang.

Those servers render the prompt with the model's own chat template.
"""
_WORD = re.compile(r"[^\s!-&(-/:-@\[-`{-~]+")
"""A run without white space or punctuation. A text has at least as many tokens as it has of these."""
_SMALLEST_WINDOW = 200
"""No server has a shorter context, so a prompt of fewer tokens has not been cut."""
_STALLED_WINDOW = 1024
"""From this many tokens on, a count that no longer rises is taken for the server's context."""
_MARGIN_SHARE, _MARGIN_TOKENS = 0.97, 64
"""A server's count may fall to this share of the expected one, less these tokens, without a cut."""
_ROUTER_MARGIN_TOKENS = 1024
"""The wider margin for a router, which is a server that passes each request on to one of several providers.

Each provider may use another chat template, so the counts of tokens vary from turn to turn.
"""
_CUT_PROMPT = (
    "the server silently cut a prompt that overran its context, which counts as a full context; "
    "give the server a longer context (Ollama reads $OLLAMA_CONTEXT_LENGTH)"
)


class ChatResponder:
    """A `Responder` that asks a chat server. It gives text and counts, but no token ids."""

    def __init__(
        self,
        settings: ModelSettings,
        *,
        native_tools: bool | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """Unless `native_tools` is given, the model has tool calls until the server shows otherwise.

        `defaults` are further parameters, which are left out if the server refuses them.
        """
        self._settings = settings
        self._defaults = defaults or {}
        self.context = settings.context
        self._connection = ChatConnection(settings)
        self.native_tools = native_tools is not False
        self._tools_known = native_tools is not None
        self._checking_tools = asyncio.Lock()
        self._why_no_tools = ""
        self._adjustments: list[Adjustment] = []
        self._opens_thinking: bool | None = None
        """Whether replies begin inside a think block that the template opened, if that is known yet."""

    async def close(self) -> None:
        """Close the connections to the server."""
        await self._connection.close()

    async def respond(self, request: ModelRequest) -> Turn:
        if self._why_no_tools:
            request.notes.append(f"the model wrote fenced blocks, not tool calls, as {self._why_no_tools}")
        if request.tools and not self.native_tools:
            return await self._respond_without_tools(request)
        turn, answer = await self._generate(request)
        if self.context and turn.prompt_tokens:
            room = self.context - turn.prompt_tokens
            if room <= 0:
                raise LimitReached("context")
            if turn.tokens > room:  # A local model's reply would have ended where the context does.
                turn, answer = await self._generate(request.with_max_tokens(room))
        if request.tools and not self._tools_known and not isinstance(answer, ChatFailure):
            await self._check_tools(request, turn, answer)
        if self._settings.thinking is False and turn.reply.reasoning:
            request.notes.append(
                "the model reasoned although model.thinking = false, which the server ignored"
            )
        return turn

    async def _respond_without_tools(self, request: ModelRequest) -> Turn:
        """Write the tools and their calls as text, as is done for a local model without them."""
        plain = replace(request, messages=tools_as_text(request.messages, request.tools), tools=())
        return _with_calls_in_text(await self.respond(plain), request.tools)

    async def _generate(self, request: ModelRequest) -> tuple[Turn, dict[str, Any] | ChatFailure]:
        """Return the turn, and the server's answer that it was read from."""
        answer = await self._complete(request)
        if isinstance(answer, ChatFailure):
            # The server could not parse the reply, which the agent then treats as a format error.
            malformed = ToolCall(id="call_0", name="", arguments=answer.generated)
            reply = Message(role="assistant", tool_calls=(malformed,))
            return Turn(reply=reply, tokens=_estimate_tokens(answer.generated or answer.words)), answer
        try:
            turn = self._read(answer, request)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._connection.error(f"a reply that is not a chat completion ({error!r})") from error
        if _prompt_was_cut(request, turn.prompt_tokens, routed="provider" in answer):
            request.notes.append(_CUT_PROMPT)
            raise LimitReached("context")
        if has_call_tag(turn.reply.content):  # The server has no parser for this model's calls.
            turn = _with_calls_in_text(turn, request.tools)
        return turn, answer

    async def _complete(self, request: ModelRequest) -> dict[str, Any] | ChatFailure:
        """Send the request, and send it again with other parameters for as long as the server refuses one.

        Return the completion, or a `ChatFailure` if the server could not parse what the model wrote. Any
        other failure is raised.
        """
        body = parameters(request, self._settings, self._defaults)
        body["messages"] = history_to_wire(request, keep_thinking=self._settings.keep_thinking is not False)
        if request.tools:
            body["tools"] = [tool_to_wire(tool) for tool in request.tools]
        adjustments = list(self._adjustments)
        for known in adjustments:
            known.apply(body)
        while True:
            answer = await self._connection.send(body, request.faults)
            if not isinstance(answer, ChatFailure) or answer.cause is Cause.MALFORMED_REPLY:
                break
            if answer.cause is Cause.CONTEXT_FULL:
                unlimited = without_limit(answer.words, body)
                if not unlimited:
                    raise LimitReached("context")
                body = unlimited
            elif request.tools and refuses_tools(answer.words):
                if not self._tools_known:
                    self._go_without_tools(f"the server refused tools ({answer.description})")
                raise self._connection.error(answer.description)
            elif adjustment := adjustment_for(answer.words, body, self._settings):
                adjustment.apply(body)
                adjustments.append(adjustment)
            else:
                raise self._connection.error(answer.description)
        # Adjustments are remembered only once they have led to a reply. An error message may mention a
        # parameter that was not its cause.
        self._adjustments = list(dict.fromkeys([*self._adjustments, *adjustments]))
        request.notes.extend(str(change) for change in adjustments if change.name not in self._defaults)
        return answer

    def _read(self, completion: dict[str, Any], request: ModelRequest) -> Turn:
        """Make a turn of a chat completion."""
        choice = completion["choices"][0]
        message = choice.get("message") or {}
        cut_off = bool(_CUT_OFF.search(choice.get("finish_reason") or ""))
        if shows_opened_thinking(message):
            self._opens_thinking = True
        elif self._opens_thinking is None and not cut_off:
            self._opens_thinking = False
        opens_thinking = self._opens_thinking
        if opens_thinking is None:
            opens_thinking = self._settings.thinking is True
        reply, fields = read_reply(message, opened=cut_off and opens_thinking)

        content, stopped_at = before_stop(reply.content, request.stop)
        if stopped_at:  # The server took no notice of the stop sequence.
            fields.pop("content", None)
        elif choice.get("stop_reason") in request.stop:  # vLLM names the one that it met.
            stopped_at = choice["stop_reason"]

        prompt_tokens, tokens = _count_tokens(completion, request)
        written = reply.content + reply.reasoning + "".join(str(call.arguments) for call in reply.tool_calls)
        return Turn(
            reply=reply.model_copy(update={"content": content}),
            server_fields=fields,
            stopped_at=stopped_at,
            prompt_tokens=prompt_tokens,
            tokens=tokens or _estimate_tokens(written),
            truncated=cut_off and not stopped_at,
        )

    async def _check_tools(self, request: ModelRequest, turn: Turn, completion: dict[str, Any]) -> None:
        """Find out whether a model that made no call was ever shown the tools.

        A chat template without tool calls drops the tools silently. So the request is sent again without
        them. If the server counts as many prompt tokens as before, the model never saw them.
        """
        if turn.reply.tool_calls:
            self._tools_known = self.native_tools
            return
        own_template = _ENGINE_KEYS & {*completion, *completion["choices"][0]}
        if not turn.prompt_tokens or not (own_template or "```" in turn.reply.content):
            return
        with clock.stopped():
            async with self._checking_tools:
                if self._tools_known or not self.native_tools:
                    return
                bare = await self._complete(replace(request, tools=()).with_max_tokens(1))
                if isinstance(bare, ChatFailure):
                    return
                tokens_without_tools, _ = _count_tokens(bare, request)
                if tokens_without_tools == turn.prompt_tokens:
                    self._go_without_tools("its template on the server leaves out tools")
                else:
                    self._tools_known = True

    def _go_without_tools(self, reason: str) -> None:
        """Stop offering tools. The runner sees the change, and restarts the rollouts that offered them."""
        self.native_tools = False
        self._why_no_tools = self._why_no_tools or reason


def _with_calls_in_text(turn: Turn, tools: Sequence[Tool]) -> Turn:
    """Read the calls in a reply's text as they would be read from a local model."""
    parsed = parse_reply(turn.reply.content, tools)
    if turn.reply.tool_calls or not parsed.tool_calls:
        return turn
    reply = parsed.model_copy(update={"reasoning": turn.reply.reasoning})
    fields = {key: value for key, value in turn.server_fields.items() if key != "content"}
    return turn.model_copy(update={"reply": reply, "server_fields": fields})


def _estimate_tokens(text: str) -> int:
    """Guess the length of a reply that the server did not count."""
    return len(text) // CHARACTERS_PER_TOKEN + 1


def _count_tokens(completion: dict[str, Any], request: ModelRequest) -> tuple[int, int]:
    """Return the tokens of the prompt and the reply, 0 where unknown, and add them to the request's usage."""
    usage = completion.get("usage")
    known = {}
    if isinstance(usage, dict):
        known = {name: count for name, count in usage.items() if isinstance(count, int) and count > 0}
    prompt, reply = known.get("prompt_tokens", 0), known.get("completion_tokens", 0)
    if prompt:  # Gemini counts hidden reasoning in the total only.
        reply = max(reply, known.get("total_tokens", 0) - prompt)
    request.usage.update(prompt_tokens=prompt, completion_tokens=reply)
    return prompt, reply


def _prompt_was_cut(request: ModelRequest, prompt_tokens: int, *, routed: bool) -> bool:
    """Tell whether the server counted fewer tokens than the whole prompt must have.

    `routed` says that the server is a router, which passes requests on to providers.
    """
    if prompt_tokens < _SMALLEST_WINDOW or (request.path and prompt_tokens == request.path[0].prompt_tokens):
        # The count is tiny or the same as in the first turn, so it shows nothing.
        return False
    least = _least_prompt_tokens(request)
    if routed:
        return prompt_tokens < least - _ROUTER_MARGIN_TOKENS
    if prompt_tokens < _MARGIN_SHARE * least - _MARGIN_TOKENS:
        return True
    # A count that was rising and now stands still has met the server's window.
    previous = request.path[-1].prompt_tokens if request.path else 0
    return _STALLED_WINDOW <= prompt_tokens <= previous < least


class _PromptBound(NamedTuple):
    """A lower bound on a conversation's tokens, and how many of them are reasoning that may be dropped."""

    least: int = 0
    reasoning: int = 0

    def after_messages(self, messages: Sequence[Message]) -> "_PromptBound":
        """Add a token for each word. At a user's message, a chat template drops the earlier reasoning."""
        words = sum(
            len(_WORD.findall(message.content)) for message in messages if message.role != "assistant"
        )
        if any(message.role == "user" for message in messages):
            return _PromptBound(self.least - self.reasoning + words)
        return _PromptBound(self.least + words, self.reasoning)

    def after_turn(self, turn: Turn) -> "_PromptBound":
        """Add a turn's messages, and then what the server counted for it."""
        least, reasoning = self.after_messages(turn.messages)
        if turn.reply.reasoning or turn.server_fields.keys() - {"content"}:
            reasoning += turn.tokens
        return _PromptBound(max(least, turn.prompt_tokens), reasoning)


def _least_prompt_tokens(request: ModelRequest) -> int:
    """Return a lower bound on a prompt's tokens: those of the prompt before, and one for each added word."""
    counted: tuple[Turn, ...]
    bound: _PromptBound
    counted, bound = request.cache.get("prompt_bound", ((), _PromptBound()))
    if request.path[: len(counted)] != counted:
        counted, bound = (), _PromptBound()
    for turn in request.path[len(counted) :]:
        bound = bound.after_turn(turn)
    request.cache["prompt_bound"] = request.path, bound
    return bound.after_messages(request.added).least
