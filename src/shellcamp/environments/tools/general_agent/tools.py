"""The three names that a task's tools.py imports: `tool`, `DB` and `Tools`."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel

Method = TypeVar("Method", bound=Callable[..., Any])


def tool(method: Method) -> Method:
    """Mark a method of a `Tools` class as one that the agent may call."""
    method.is_tool = True  # type: ignore[attr-defined]
    return method


class DB(BaseModel):
    """The base class of a task's database, `TaskDB`."""

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the database from a JSON file."""
        return cls.model_validate(json.loads(Path(path).read_bytes()))

    def get_hash(self) -> str:
        """Return a short digest of the contents, by which two databases are compared."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]


class Tools:
    """The base class of a task's `TaskTools`, whose tools act on `self.db`."""

    def __init__(self, db: DB) -> None:
        self.db = db

    @property
    def tool_methods(self) -> dict[str, Callable[..., Any]]:
        """The methods that are marked with `tool`, by name."""
        # The marks are looked up on the class, so that no property of the task runs.
        marked = (name for name in dir(type(self)) if hasattr(getattr(type(self), name, None), "is_tool"))
        return {name: getattr(self, name) for name in marked}

    def call_tool(self, tool_name: str, /, **arguments: Any) -> Any:
        """Call a tool by its name, without checking the arguments."""
        method = self.tool_methods.get(tool_name)
        if method is None:
            raise ValueError(f"there is no tool {tool_name!r}")
        return method(**arguments)
