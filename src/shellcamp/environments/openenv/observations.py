"""An observation, as text for the model."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.openenv import Remote
from shellcamp.models.wire import encodable

_FIELD = re.compile(r"\{([A-Za-z_]\w*(?:\.\w+)*)\}")
_PICTURE = re.compile(r"(?:^|_)(?:screenshots?|base64|b64|pixels)(?:_|$)", re.I)
_ENCODED = re.compile(r"(?:data:[\w/.+-]+;base64,)?[A-Za-z0-9+/_=-]{1000,}")
_MOST_NUMBERS = 1000
_MISSING = object()


def table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def instruction_of(remote: Remote, observation: Mapping[str, Any], template: str = "") -> str:
    """The instruction. This is also where a misspelt field, or a server with another task, is found."""
    if missing := absent(remote.instruction + "".join(f"{{{name}}}" for name in remote.expect), observation):
        raise InputError(missing)
    for name, wanted in remote.expect.items():
        if wanted not in (found := _text(_field(observation, name))):
            raise InputError(
                f"{remote.url}: after a reset, {name} is {found[:200]!r}, without the expected {wanted!r}; "
                "the server plays another task, so give this family a url of its own"
            )
    if _FIELD.search(remote.instruction):
        return observation_text(remote.instruction, observation)
    text = observation_text(template or remote.observation, observation) or observation_text("", observation)
    # OpenEnv's plain Observation, with which MCP environments start, has no other place for a task.
    text = text or _labelled(table(observation.get("metadata")))
    return "\n\n".join(filter(None, (remote.instruction, text))) or "Begin."


def absent(template: str, observation: Mapping[str, Any]) -> str:
    """A message, if the template names a field that is not there."""
    for name in _FIELD.findall(template):
        if _field(observation, name) is _MISSING:
            hint = suggest(name, observation) if observation else "it has none"
            return f"tasks.openenv: the server's observation has no field {name!r}; {hint}"
    return ""


def observation_text(template: str, observation: Mapping[str, Any]) -> str:
    """Without a template: every field that says something, but for the metadata."""
    if template:
        return _FIELD.sub(lambda name: _text(_field(observation, name[1])), template).strip("\n")
    return _labelled({name: value for name, value in observation.items() if name != "metadata"})


def tool_output(observation: Mapping[str, Any]) -> tuple[str, bool]:
    """What an MCP tool gave, and whether it failed."""
    if error := observation.get("error"):
        return _text(error.get("message", error) if isinstance(error, dict) else error), True
    if "result" not in observation:
        return observation_text("", observation), False
    if not (isinstance(result := observation["result"], dict) and isinstance(result.get("content"), list)):
        return _text(result), False
    blocks = [block for block in result["content"] if isinstance(block, dict)]
    texts = [_text(block["text"]) if "text" in block else f"[{block.get('type')}]" for block in blocks]
    return "\n".join(texts) or _text(result.get("data")), bool(
        result.get("is_error") or result.get("isError")
    )


def _labelled(fields: Mapping[str, Any]) -> str:
    texts: dict[str, str] = {}
    for name, value in _without_blobs(fields).items():
        text = _text(value)
        # A page may come twice under two names. Short values are equal by chance.
        if text not in ("", "[]", "{}") and (len(text) < 80 or text not in texts.values()):
            texts[name] = text
    return "\n".join(f"{encodable(name)}: {text}" for name, text in texts.items())


def _field(value: Any, name: str) -> Any:
    for part in name.split("."):
        value = value.get(part, _MISSING) if isinstance(value, dict) else _MISSING
    return value


def _text(value: Any) -> str:
    if value is None or value is _MISSING:
        return ""
    if isinstance(value, str):
        return encodable(value)
    return "" if _is_blob(value) else encodable(json.dumps(_without_blobs(value), ensure_ascii=False))


def _without_blobs(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {name: each for name, each in value.items() if not (_PICTURE.search(name) or _is_blob(each))}
        return {name: _without_blobs(each) for name, each in kept.items()}
    return (
        [_without_blobs(each) for each in value if not _is_blob(each)] if isinstance(value, list) else value
    )


def _is_blob(value: Any) -> bool:
    """Encoded bytes, or a large array of numbers."""
    if isinstance(value, str):
        return bool(_ENCODED.fullmatch(value)) and len(set(value[:1000])) > 16
    size = 1
    while isinstance(value, list) and value:
        size, value = size * len(value), value[0]
    return size > _MOST_NUMBERS and isinstance(value, int | float)
