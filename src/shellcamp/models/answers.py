"""Find the JSON object that was asked for in whatever a model wrote around it."""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from shellcamp.core.validation import explain
from shellcamp.models.wire import read_arguments

T = TypeVar("T", bound=BaseModel)
_LANDMARK = re.compile(r"""\{\s*["']|<(/?)(think|thinking|reasoning)>""", re.I)
_DECODER = json.JSONDecoder(strict=False)  # Models leave line breaks in strings.
_MOST_BROKEN = 100


class Answer(BaseModel):
    """A base for what a model is asked for. The model is shown the fields' docstrings."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


def read_answer(text: str, shape: type[T]) -> T:
    """Raises ValueError, with words for the model, unless `text` holds exactly one `shape`."""
    objects, broken = _objects(text)
    valid: list[T] = []
    invalid = ""
    for each in objects:
        if each.keys() & shape.model_fields.keys():
            try:
                valid.append(shape.model_validate(each))
            except ValidationError as error:
                invalid = explain(error, limit=5)
    # One of them may be a quotation, and nothing says which.
    if any(each != valid[0] for each in valid):
        raise ValueError("it holds several different answers")
    if valid:
        return valid[0]
    if broken:
        raise ValueError(f"its JSON is malformed ({broken[0]})")
    if invalid or objects:
        raise ValueError(invalid or f"its JSON object has none of the keys {', '.join(shape.model_fields)}")
    said = " ".join(text.split())[:120]
    raise ValueError(f"it holds no JSON object, only {said!r}" if said else "it is empty, or a refusal")


def _objects(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    """The outermost objects that are not part of the model's thinking, and why others did not parse."""
    objects: list[dict[str, Any]] = []
    broken: list[str] = []
    at = 0
    while (mark := _LANDMARK.search(text, at)) and len(broken) < _MOST_BROKEN:
        at = mark.end()
        if mark[1]:  # The server's template may have opened the block.
            objects, broken = [], []
        elif mark[2]:
            end = re.compile(f"</{mark[2]}>", re.I).search(text, at)
            at = end.end() if end else len(text)
        else:
            try:
                found, at = _DECODER.raw_decode(text, mark.start())
                if isinstance(cleaned := read_arguments(found), dict):
                    objects.append(cleaned)
            except json.JSONDecodeError as error:
                broken.append(f"{error.msg}: near {text[max(0, error.pos - 20) : error.pos + 20]!r}")
                at = max(at, error.pos)
            except (ValueError, RecursionError):
                broken.append("it is nested too deeply, or a number is too long")
    return objects, broken
