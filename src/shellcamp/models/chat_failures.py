"""Tell what a chat server means by a failure, and so whose fault it is.

Servers agree on neither the HTTP status nor the wording. One reports a full context with status 400 and
another with 500, and a gateway may pass either on inside a response with status 200. So the text of the error
decides first, and then the status.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

import httpx

from shellcamp.models.wire import encodable


class Cause(Enum):
    """What went wrong, sorted by what the client does about it."""

    MALFORMED_REPLY = auto()
    """The server could not parse what the model wrote. That is the model's format error."""
    CONTEXT_FULL = auto()
    CACHE_FULL = auto()
    """llama.cpp's cache is full. All running requests share it, so this one may not be to blame."""
    RATE_LIMIT = auto()
    OUTAGE = auto()
    """The same request may succeed later."""
    REFUSED = auto()
    """The same request would fail again."""


@dataclass(frozen=True)
class ChatFailure:
    """What a server answered in place of a chat completion, or that it did not answer."""

    cause: Cause
    description: str
    """One line for the user."""
    words: str = ""
    """The server's messages and error codes."""
    retry_after: float | None = None
    """The seconds that the server asks the client to wait."""
    generated: str = ""
    """What the model wrote, if the server quotes it."""


def _any_of(*patterns: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of these, in any letter case."""
    return re.compile("|".join(patterns), re.I)


_MALFORMED_REPLY = _any_of(
    r"(error parsing|(failed|unable) to (parse|unmarshal|decode))[\w ]{0,30}(tool|function)[ _]call",
    r"failed to parse input at pos|model produced output that does not match",  # llama.cpp
    r"XML syntax error|invalid character .{3,6} (looking for|after|in string)",  # Ollama's call parsers
    r"tool_use_failed|output_parse_failed|failed to call a function|tool call validation failed",  # Groq
    r"malformed[ _](function|tool)[ _]call|unexpected_tool_call",  # Gemini
    r"model (produced|generated) (an )?invalid (content|sequence|(tool|function)[ _]call)",  # OpenAI, Bedrock
    r"unexpected tokens? (remaining in message header|\S+ while expecting start token)",  # vLLM with gpt-oss
)
_PROMPT = r"(context|prompt|input|\bmessages|conversation|sequence length|model[ _]len)"
_TOO_LONG = (
    r"(exceed|overflow|too[ _](long|large|big)|(longer|larger|greater) than|is full|(does not|doesn't) fit)"
)
_CONTEXT_FULL = _any_of(
    rf"{_PROMPT}.{{0,100}}{_TOO_LONG}",
    rf"{_TOO_LONG}.{{0,60}}(context|(model|input|prompt|sequence)(\'s)? (token|length)|max_model_len)",
    r"max(imum)? (context|prompt|input|model|sequence) (length|size|window)|context (length|window) (of|is)",
    r"too many (input |prompt )?tokens|reduce the length of the (messages|prompt|input)",
    r"`inputs`.{0,40}must (be <=|have less than)|request_too_large|string_above_max_length",
)
_NOT_THE_PROMPT = _any_of(
    r"deadline|time(d )?out|cancel|memory|\balloc|credit|quota",
    r"input should be",  # This is how pydantic refuses the value of any parameter.
)
"""Words which show that something other than the prompt was too long or too large."""
_RATE_LIMIT = _any_of(r"rate[ _-]?limit|too many requests|throttl|tokens per (min|day)|resource_exhausted")
_NO_CREDIT = _any_of(r"insufficient_quota")
_FAILED_FINISH = _any_of(r"error|abort|cancel|fail|timeout|insufficient|overload|malformed|unexpected_tool")
"""The finish reasons of a reply that the server broke off."""
_WAIT_IN_WORDS = re.compile(
    r'(?:retryDelay": ?"|(?:try again|retry) (?:in|after) )((?:[\d.]+ ?(?:ms|[hms]))+)'
)
"""A wait that a message asks for, such as "try again in 1m30s"."""
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_TRANSIENT_STATUSES = (408, 409, 425, 499)
"""The statuses below 500 after which the same request may succeed."""
_MAX_ERROR_DEPTH = 8
_WORDED_KEYS = ("code", "type", "error_type", "status", "param", "loc", "message", "msg", "raw")
_NESTING_KEYS = ("error", "detail", "metadata")


def read_response(response: httpx.Response) -> dict[str, Any] | ChatFailure:
    """Return the chat completion that a response holds, or else its failure."""
    try:
        body = response.json()
    except (ValueError, RecursionError):
        body = response.text
    if not response.is_success:
        return _failure(response, response.status_code, body)
    if isinstance(body, list) and body:  # Gemini wraps its errors in a list.
        body = body[0]
    match body:
        case {"error": error} if error:
            return _failure(response, _status_in(error), error)
        case {"object": "error"}:
            return _failure(response, _status_in(body), body)
        case {"choices": [dict() as choice, *_]}:
            return _failed_choice(response, choice) or body
    return ChatFailure(
        Cause.OUTAGE, f"a reply that is not a chat completion ({response.text.strip()[:100]!r})"
    )


def _failed_choice(response: httpx.Response, choice: dict[str, Any]) -> ChatFailure | None:
    """Return the failure that a completion's choice reports, or None if the choice is a reply."""
    if error := choice.get("error"):
        return _failure(response, _status_in(error), [choice.get("native_finish_reason"), error])
    finish = f"{choice.get('finish_reason') or ''} {choice.get('native_finish_reason') or ''}".strip()
    if _FAILED_FINISH.search(finish):
        return _failure(response, 500, f"the reply ended with finish_reason {finish}")
    if "content_filter" in finish:
        return _failure(response, 400, f"the reply ended with finish_reason {finish}")
    message = choice.get("message")
    is_empty = not isinstance(message, dict) or not any(message[key] for key in message.keys() - {"role"})
    if is_empty:
        if _CONTEXT_FULL.search(finish):
            return _failure(response, 400, finish)
        if not finish:
            return ChatFailure(Cause.OUTAGE, "a reply that is empty, and was never finished")
    return None


def _status_in(error: object) -> int:
    """Return the HTTP status that an error in the body of a successful response names, or else 500."""
    match error:
        case {"code": int(code)} if 400 <= code < 600:
            return code
    return 500


def _failure(response: httpx.Response, status: int, error: object) -> ChatFailure:
    """Make the failure for an error that a response holds, in whatever shape the server gave it."""
    words = encodable(" ".join(_words_in(error)))
    retry_after = _retry_after(response)
    cause = _cause(status, words[:600])
    if cause is Cause.OUTAGE and retry_after is not None:
        cause = Cause.RATE_LIMIT
    description = f"HTTP {response.status_code} {' '.join((words or response.text).split())[:400]}".strip()
    generated = ""
    match error:
        case {"error": {"failed_generation": str(text)}} | {"failed_generation": str(text)}:
            generated = encodable(text)
    return ChatFailure(cause, description, words, retry_after, generated)


def _cause(status: int, words: str) -> Cause:
    """Sort a failure by its words, and then by its status. The order of the tests matters."""
    if status in (401, 402) or _NO_CREDIT.search(words):
        return Cause.REFUSED
    # This comes early, because the words may go on to quote anything that the model wrote.
    if _MALFORMED_REPLY.search(words) and "'<' looking for beginning" not in words:  # That is an HTML page.
        return Cause.MALFORMED_REPLY
    if "Context size has been exceeded" in words:
        return Cause.CACHE_FULL
    if _RATE_LIMIT.search(words) or (status == 429 and "context" not in words.lower()):
        return Cause.RATE_LIMIT
    if status == 413 or (_CONTEXT_FULL.search(words) and not _NOT_THE_PROMPT.search(words)):
        return Cause.CONTEXT_FULL
    if status == 429:
        return Cause.RATE_LIMIT
    if status >= 500 or status in _TRANSIENT_STATUSES:
        return Cause.OUTAGE
    return Cause.REFUSED


def _words_in(error: object, depth: int = 0) -> list[str]:
    """Return the messages and codes in an error, without the copy of the request that some servers add."""
    if isinstance(error, dict):
        error = [error.get(key) for key in (*_WORDED_KEYS, *_NESTING_KEYS)]
    if isinstance(error, list) and depth < _MAX_ERROR_DEPTH:
        return [word for part in error for word in _words_in(part, depth + 1)]
    if not isinstance(error, str):
        return []
    with suppress(ValueError, RecursionError):  # A gateway quotes its provider's whole answer.
        quoted = json.loads(error)
        if isinstance(quoted, dict | list):
            return _words_in(quoted, depth + 1)
    return [error]


def _retry_after(response: httpx.Response) -> float | None:
    """Read the wait from milliseconds, seconds or a date in the headers, or else from the message."""
    headers = response.headers
    for name, unit in (("retry-after-ms", 0.001), ("x-ms-retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d*)?", headers.get(name, "")):
            return float(headers[name]) * unit
    if until := _date(headers.get("retry-after", "")):
        # The server's own clock says how far off the date is, since ours may differ from it.
        now = _date(headers.get("date", "")) or datetime.now(UTC)
        return max(0.0, (until - now).total_seconds())
    if said := _WAIT_IN_WORDS.search(response.text):
        parts = re.findall(r"(\d+(?:\.\d+)?) ?(ms|[hms])", said[1])
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    return None


def _date(text: str) -> datetime | None:
    """Parse the date in an HTTP header, or return None if it is none."""
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
