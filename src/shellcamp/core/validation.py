"""Turn pydantic's validation errors into one-line messages that name the key, the value and the fix."""

import reprlib
from dataclasses import dataclass

from pydantic import ValidationError

_MAX_CHARS = 200
"""Keys and values come from outside, so a message shows only this much of each."""
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxlevel = 2
_SHORT_REPR.maxstring = _SHORT_REPR.maxother = _MAX_CHARS


@dataclass(frozen=True)
class InvalidValue:
    """One thing that is wrong with some input."""

    key: str
    """The dotted path to the value, such as `rl.steps`. It is empty for the input as a whole."""
    value: object
    reason: str
    error_type: str
    """Pydantic's name for the error, such as `int_parsing`."""

    @property
    def is_unknown(self) -> bool:
        """Whether the key is one that the input may not have."""
        return self.error_type == "extra_forbidden"

    @property
    def is_missing(self) -> bool:
        """Whether the key is required and was not given."""
        return self.error_type.startswith("missing")

    def message(self, reason: str = "") -> str:
        """Say what is wrong, in one line. A `reason` replaces pydantic's own explanation of a wrong value."""
        if self.is_unknown:
            return f"unknown key {self.key!r}"
        if self.is_missing:
            return f"{self.key} is required"
        reason = reason or self.reason
        if not self.key:
            return reason
        if self.error_type == "value_error" and isinstance(self.value, dict):
            return f"{self.key}: {reason}"  # A check of a whole table names the keys that it is about.
        return f"{self.key} = {_SHORT_REPR.repr(self.value):.{_MAX_CHARS}}: {reason}"


def invalid_values(error: ValidationError) -> list[InvalidValue]:
    """List what is wrong, with unknown keys first, since a misspelt key also leaves the right one missing."""
    found = [
        InvalidValue(
            key=".".join(map(str, details["loc"])).removesuffix(".[key]")[:_MAX_CHARS],
            value=details["input"],
            reason=details["msg"].removeprefix("Value error, "),
            error_type=details["type"],
        )
        for details in error.errors()
    ]
    return sorted(found, key=lambda invalid: not invalid.is_unknown)


def explain(error: ValidationError, limit: int = 1) -> str:
    """Describe the first `limit` things that are wrong, in one line."""
    return "; ".join(invalid.message() for invalid in invalid_values(error)[:limit])
