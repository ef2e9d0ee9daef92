"""Write the parameters of a chat request, and find what to send instead when a model refuses one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shellcamp.models.chat_messages import SIGNATURE_KEYS
from shellcamp.models.recorder import ModelRequest
from shellcamp.models.wire import REASONING_KEYS
from shellcamp.recipe import ModelSettings

WHOLE_DISTRIBUTION = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
"""The parameters that keep llama.cpp and vLLM from narrowing the sampling, as they do by default.

The local sampler never narrows it in these ways.
"""
_LIMITS = ("max_tokens", "max_completion_tokens")
"""The two names of the limit on a reply's tokens."""
_MESSAGE_KEYS = (*REASONING_KEYS, *SIGNATURE_KEYS)
_EMPTY_CONTENT = "the empty content beside a call"
"""The name of the adjustment that sends null for empty content.

Some templates fail on null there, and some hosted services refuse an empty string.
"""
_OPTIONAL = ("top_p", "temperature", "seed", "stop", "chat_template_kwargs", "reasoning_effort")
"""The parameters that may be left out, in the order in which they are given up."""
_OTHER_NAMES = {
    "chat_template_kwargs": "enable_thinking",
    "reasoning_effort": r"reasoning(?!_)|thinking",
    "seed": "random_seed",
    "stop": "stop_?sequences",
    "top_p": "topP|top-p",
}
"""Patterns for what servers' messages also call each parameter."""
_REFUSAL = re.compile(
    r"support|unknown|unrecogni[sz]ed|unexpected|invalid|permit|allow|forbid|deprecat|cannot|can't|must"
    r"|should|only|mandatory",
    re.I,
)
_HIGHEST_LIMIT = re.compile(
    r"(?:at most (?=\d+ (?:completion|output))"
    r"|max_\w*tokens.{0,60}?(?:\d+ > |less than or equal to `?|<= ?|at most |\[1, ))(\d+)"
)
"""The highest limit on tokens that a refusal says the model takes."""
_TOOLS_REFUSED = re.compile(
    r"enable-auto-tool-choice|tools param requires|no endpoints found that support tool"
    r"|(not support|unsupported( parameter)?|unknown (name|field|parameter)):? "
    r"\W?(tools|tool use|function call)"
    r"|(tools|tool (use|call\w*)|function call\w*)\W? (is |are )?(not (supported|enabled)|unsupported)",
    re.I,
)


@dataclass(frozen=True)
class Adjustment:
    """One change that a model needs to a request: a parameter left out, renamed or lowered."""

    name: str
    new_name: str = ""
    """The name to send the parameter under, if it is renamed."""
    highest: int = 0
    """The most that the parameter may be, if it is lowered."""

    def apply(self, body: dict[str, Any]) -> None:
        """Change the body of a request in place."""
        if self.name in _MESSAGE_KEYS:
            body["messages"] = [_without(message, self.name) for message in body["messages"]]
        elif self.name == _EMPTY_CONTENT:
            body["messages"] = [
                message | {"content": None} if _has_empty_content(message) else message
                for message in body["messages"]
            ]
        elif self.name in body:
            value = body.pop(self.name)
            if self.new_name:
                body[self.new_name] = value
            elif self.highest:
                body[self.name] = min(value, self.highest)

    def __str__(self) -> str:
        """Describe the change, for the rollout's notes."""
        if self.new_name:
            return f"the server refused {self.name}, which was sent as {self.new_name}"
        if self.highest:
            return f"the server refused {self.name} above {self.highest}, so it was lowered to that"
        if self.name == _EMPTY_CONTENT:
            return f"the server refused {self.name}, which was sent as null"
        return f"the server refused {self.name}, which was left out"


def parameters(request: ModelRequest, settings: ModelSettings, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return all of a request's body but its messages and tools.

    `defaults` are further parameters from the caller. The user's `model.extra_body` overrides them.
    """
    body = {"model": settings.name, "seed": request.seed, **request.sampling.model_dump(), **defaults}
    if request.stop:
        body["stop"] = list(request.stop)
    if settings.thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
    if settings.thinking is False:  # Ollama and the hosted services read only this one.
        body["reasoning_effort"] = "none"
    for name, value in settings.extra_body.items():
        if isinstance(value, dict) and isinstance(body.get(name), dict):
            body[name] = body[name] | value
        else:
            body[name] = value
    return body


def adjustment_for(words: str, body: dict[str, Any], settings: ModelSettings) -> Adjustment | None:
    """Find the change to the request's `body` that a server's refusal calls for, or return None.

    `words` is the text of the refusal. A parameter from the user's `model.extra_body` is never left out.
    """
    limit = "max_tokens" if "max_tokens" in body else "max_completion_tokens"
    highest = _HIGHEST_LIMIT.search(words)
    if highest and limit in body and 0 < int(highest[1]) < body[limit]:
        return Adjustment(limit, highest=int(highest[1]))
    if re.search(r"empty|blank", words, re.I) and any(map(_has_empty_content, body["messages"])):
        return Adjustment(_EMPTY_CONTENT)
    if not _REFUSAL.search(words):
        return None
    for key in _MESSAGE_KEYS:
        if _mentions(words, key) and any(message != _without(message, key) for message in body["messages"]):
            return Adjustment(key)
    if limit == "max_tokens" and _mentions(words, limit):
        return Adjustment(limit, new_name="max_completion_tokens")
    named = [
        name
        for name in (*_OPTIONAL, *WHOLE_DISTRIBUTION)
        if name in body and name not in settings.extra_body and _mentions(words, name)
    ]
    if named[:2] == ["top_p", "temperature"] and body["top_p"] != 1 and body["temperature"] == 1:
        # The model takes only one of the two. A temperature of 1 has no effect, so that one is left out.
        return Adjustment("temperature")
    return Adjustment(named[0]) if named else None


def refuses_tools(words: str) -> bool:
    """Tell whether a refusal says that the model, or the server as it was started, has no tool calls."""
    return bool(_TOOLS_REFUSED.search(words))


def without_limit(words: str, body: dict[str, Any]) -> dict[str, Any] | None:
    """Return the body without its limit on tokens, or None unless the error in `words` blames that limit.

    vLLM refuses a prompt that fits unless the longest reply fits too. With no limit, the reply gets the room
    that is left, as a local model's does.
    """
    counts_reply = re.search(r"\d+ (in the (completion|output)|output tokens)|max_\w*tokens", words)
    rest = {name: value for name, value in body.items() if name not in _LIMITS}
    return rest if counts_reply and rest != body else None


def _mentions(words: str, name: str) -> bool:
    """Tell whether a server's message names a parameter, by any of its names."""
    return bool(re.search(rf"\b({name}|{_OTHER_NAMES.get(name, name)})\b", words, re.I))


def _has_empty_content(message: dict[str, Any]) -> bool:
    """Tell whether a message has tool calls and an empty string for content."""
    return message["content"] == "" and "tool_calls" in message


def _without(message: dict[str, Any], key: str) -> dict[str, Any]:
    """Return a copy of a message without a key, which is also taken out of its calls."""
    rest = {name: value for name, value in message.items() if name != key}
    if "tool_calls" in rest:
        rest["tool_calls"] = [_without(call, key) for call in rest["tool_calls"]]
    return rest
