"""Turn an OpenEnv observation into text for the model.

An observation is the JSON object with which an OpenEnv server answers a reset or an action. A template such
as `Goal: {info.goal}` picks fields by name. Without a template, each field gets a line `name: value`, and
blobs (pictures, base64 and large arrays of numbers) are left out.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.openenv import Remote
from shellcamp.models.wire import encodable

_TEMPLATE_FIELD = re.compile(r"\{([A-Za-z_]\w*(?:\.\w+)*)\}")
_PICTURE_NAME = re.compile(r"(?:^|_)(?:screenshots?|base64|b64|pixels)(?:_|$)", re.I)
_LONG_BASE64 = re.compile(r"(?:data:[\w/.+-]+;base64,)?[A-Za-z0-9+/_=-]{1000,}")
_MAX_PLAIN_ALPHABET = 16
"""A long word with no more different characters than this may be a number or a board, and is kept."""
_MAX_NUMBERS = 1000
"""An array with more numbers than this is left out."""
_MIN_REPEATED_CHARACTERS = 80
"""A text this long that comes twice, such as a page, is shown once. Shorter ones are equal by chance."""
_MISSING = object()


def as_dict(value: object) -> dict[str, Any]:
    """Return a value from a server if it is a dict, and an empty dict if it is not."""
    return value if isinstance(value, dict) else {}


def instruction_of(remote: Remote, observation: Mapping[str, Any], template: str = "") -> str:
    """Write the instruction from the observation after a reset.

    `template` is the one that this kind of server is known to need. Raise InputError if the settings name a
    field that is not there, or if the server plays another task than the expected one.
    """
    _check_first_observation(remote, observation)
    if _TEMPLATE_FIELD.search(remote.instruction):
        return observation_text(remote.instruction, observation)
    text = observation_text(template or remote.observation, observation) or observation_text("", observation)
    if not text:  # OpenEnv's plain Observation, with which MCP environments start, has only its metadata.
        text = _labelled_lines(as_dict(observation.get("metadata")))
    return "\n\n".join(part for part in (remote.instruction, text) if part) or "Begin."


def _check_first_observation(remote: Remote, observation: Mapping[str, Any]) -> None:
    expected_fields = "".join("{" + name + "}" for name in remote.expect)
    if message := missing_field_message(remote.instruction + expected_fields, observation):
        raise InputError(message)
    for name, wanted in remote.expect.items():
        found = _as_text(_field(observation, name))
        if wanted not in found:
            raise InputError(
                f"{remote.url}: after a reset, {name} is {found[:200]!r}, without the expected {wanted!r}; "
                "the server plays another task, so give this family a url of its own"
            )


def missing_field_message(template: str, observation: Mapping[str, Any]) -> str:
    """Say which field of the template the observation lacks. The text is empty if it has them all."""
    for name in _TEMPLATE_FIELD.findall(template):
        if _field(observation, name) is _MISSING:
            hint = suggest(name, observation) if observation else "it has none"
            return f"tasks.openenv: the server's observation has no field {name!r}; {hint}"
    return ""


def observation_text(template: str, observation: Mapping[str, Any]) -> str:
    """Fill in the template. If it is empty, list every field that says something, except the metadata."""
    if template:
        filled = _TEMPLATE_FIELD.sub(lambda match: _as_text(_field(observation, match[1])), template)
        return filled.strip("\n")
    return _labelled_lines({name: value for name, value in observation.items() if name != "metadata"})


def tool_output(observation: Mapping[str, Any]) -> tuple[str, bool]:
    """Return the text that an MCP tool gave, and whether the tool failed."""
    if error := observation.get("error"):
        message = error.get("message", error) if isinstance(error, dict) else error
        return _as_text(message), True
    if "result" not in observation:
        return observation_text("", observation), False
    result = observation["result"]
    if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
        return _as_text(result), False
    blocks = [block for block in result["content"] if isinstance(block, dict)]
    texts = [_as_text(block["text"]) if "text" in block else f"[{block.get('type')}]" for block in blocks]
    failed = bool(result.get("is_error") or result.get("isError"))
    return "\n".join(texts) or _as_text(result.get("data")), failed


def _labelled_lines(fields: Mapping[str, Any]) -> str:
    """Write a line `name: value` for each field that is not empty, a blob or a repetition."""
    texts: dict[str, str] = {}
    for name, value in _without_blobs(fields).items():
        text = _as_text(value)
        is_repeated = len(text) >= _MIN_REPEATED_CHARACTERS and text in texts.values()
        if text not in ("", "[]", "{}") and not is_repeated:
            texts[name] = text
    return "\n".join(f"{encodable(name)}: {text}" for name, text in texts.items())


def _field(value: Any, dotted_name: str) -> Any:
    """Look up a name such as `info.score`, or return `_MISSING`."""
    for part in dotted_name.split("."):
        value = value.get(part, _MISSING) if isinstance(value, dict) else _MISSING
    return value


def _as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON without its blobs."""
    if isinstance(value, str):
        return encodable(value)
    if value is None or value is _MISSING or _is_blob(value):
        return ""
    return encodable(json.dumps(_without_blobs(value), ensure_ascii=False))


def _without_blobs(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: _without_blobs(item)
            for name, item in value.items()
            if not (_PICTURE_NAME.search(name) or _is_blob(item))
        }
    if isinstance(value, list):
        return [_without_blobs(item) for item in value if not _is_blob(item)]
    return value


def _is_blob(value: Any) -> bool:
    """Tell whether a value is encoded bytes, or a large array of numbers with any number of dimensions."""
    if isinstance(value, str):
        return bool(_LONG_BASE64.fullmatch(value)) and len(set(value[:1000])) > _MAX_PLAIN_ALPHABET
    size = 1
    while isinstance(value, list) and value:
        size *= len(value)
        value = value[0]
    return size > _MAX_NUMBERS and isinstance(value, int | float)
