"""The three names that a task's tools.py imports."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel

Method = TypeVar("Method", bound=Callable[..., Any])


def tool(method: Method) -> Method:
    method.is_tool = True  # type: ignore[attr-defined]
    return method


class DB(BaseModel):
    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.model_validate(json.loads(Path(path).read_bytes()))

    def get_hash(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]


class Tools:
    def __init__(self, db: DB) -> None:
        self.db = db

    @property
    def tool_methods(self) -> dict[str, Callable[..., Any]]:
        # Asked of the class, so that no property runs.
        marked = (name for name in dir(type(self)) if hasattr(getattr(type(self), name, None), "is_tool"))
        return {name: getattr(self, name) for name in marked}

    def call_tool(self, tool_name: str, /, **arguments: Any) -> Any:
        if (method := self.tool_methods.get(tool_name)) is None:
            raise ValueError(f"there is no tool {tool_name!r}")
        return method(**arguments)
