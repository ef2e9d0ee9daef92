"""Find the JSON object that was asked for in whatever a model wrote around it."""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from shellcamp.core.validation import explain
from shellcamp.models.wire import read_arguments

T = TypeVar("T", bound=BaseModel)
_OBJECT_OR_TAG = re.compile(r"""\{\s*["']|<(?P<closing>/?)(?P<tag>think|thinking|reasoning)>""", re.I)
"""The start of a JSON object, or a tag around the model's reasoning."""
_DECODER = json.JSONDecoder(strict=False)  # Models leave line breaks in strings.
_MOST_BROKEN = 100
"""The search is given up after this many objects that do not parse."""


class Answer(BaseModel):
    """A base for what a model is asked for. The model is shown the fields' docstrings."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


def read_answer(text: str, shape: type[T]) -> T:
    """Return the JSON object in a reply that fits the pydantic model `shape`.

    Raise ValueError, with a message that is meant for the model, if no object fits or if two different ones
    do. The same object may appear several times.
    """
    objects, broken = _find_objects(text)
    valid: list[T] = []
    invalid = ""
    for candidate in objects:
        if candidate.keys() & shape.model_fields.keys():
            try:
                valid.append(shape.model_validate(candidate))
            except ValidationError as error:
                invalid = explain(error, limit=5)
    # One of two answers may be a quotation, and nothing says which.
    if any(answer != valid[0] for answer in valid):
        raise ValueError("it holds several different answers")
    if valid:
        return valid[0]
    if broken:
        raise ValueError(f"its JSON is malformed ({broken[0]})")
    if invalid:
        raise ValueError(invalid)
    if objects:
        raise ValueError(f"its JSON object has none of the keys {', '.join(shape.model_fields)}")
    said = " ".join(text.split())[:120]
    raise ValueError(f"it holds no JSON object, only {said!r}" if said else "it is empty, or a refusal")


def _find_objects(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the outermost JSON objects outside the model's reasoning, and why others did not parse."""
    objects: list[dict[str, Any]] = []
    broken: list[str] = []
    position = 0
    while len(broken) < _MOST_BROKEN:
        found = _OBJECT_OR_TAG.search(text, position)
        if not found:
            break
        position = found.end()
        if found["closing"]:  # The server's template opened the block, so all up to here was reasoning.
            objects, broken = [], []
        elif found["tag"]:
            end = re.compile(f"</{found['tag']}>", re.I).search(text, position)
            position = end.end() if end else len(text)
        else:
            try:
                value, position = _DECODER.raw_decode(text, found.start())
                cleaned = read_arguments(value)
                if isinstance(cleaned, dict):
                    objects.append(cleaned)
            except json.JSONDecodeError as error:
                broken.append(f"{error.msg}: near {text[max(0, error.pos - 20) : error.pos + 20]!r}")
                position = max(position, error.pos)
            except (ValueError, RecursionError):
                broken.append("it is nested too deeply, or a number is too long")
    return objects, broken
