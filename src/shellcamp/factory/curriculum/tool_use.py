"""The families of tool-database tasks: a small table, and tools that are named after what it holds."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

import tomli_w

from shellcamp.environments.kind import ToolUse
from shellcamp.factory.curriculum.case import Draw

_NOUNS = ("ticket", "order", "project", "account", "parcel", "report", "booking", "batch", "case", "job")
_MODULE = Template('''\
from general_agent.tools import DB, Tools, tool
from pydantic import BaseModel


class Row(BaseModel):
    id: int
    name: str
    owner: str
    size: int
    open: bool


class TaskDB(DB):
    rows: list[Row]


class TaskTools(Tools):
    db: TaskDB

    def _row(self, id: int) -> Row:
        for row in self.db.rows:
            if row.id == id:
                return row
        raise ValueError(f"no $noun has the id {id!r}")

    @tool
    def find_$noun(self, name: str) -> dict:
        """Get the id, owner and size of the $noun with this name."""
        for row in self.db.rows:
            if row.name == name:
                return {"id": row.id, "owner": row.owner, "size": row.size}
        raise ValueError(f"no $noun is named {name!r}")

    @tool
    def close_$noun(self, id: int) -> str:
        """Mark it as closed, and keep it."""
        self._row(id).open = False
        return "closed"

    @tool
    def delete_$noun(self, id: int) -> str:
        """Remove it for good."""
        self.db.rows.remove(self._row(id))
        return "deleted"

    @tool
    def set_owner(self, id: int, owner: str) -> str:
        """Give the $noun to another owner."""
        self._row(id).owner = owner
        return "done"

    @tool
    def set_size(self, id: int, size: int) -> str:
        """Change the $noun's size."""
        self._row(id).size = size
        return "done"


def verify(db: TaskDB) -> float:
    return float([row.model_dump() for row in db.rows] == $expected)
''')
Row = dict[str, Any]


class _RowTable:
    """The drawn database of one task, with the rows as they start and as they must end.

    Each method returns one call of the solution, and applies that call's effect to `expected`.
    """

    def __init__(self, draw: Draw) -> None:
        self.noun = draw.choice(_NOUNS)
        # All numbers are distinct, so that a size is never taken for an id.
        numbers = draw.sample(range(10, 100), 10)
        ids, sizes = numbers[:4], numbers[4:8]
        self.rows = [
            {"id": row_id, "name": draw.word(), "owner": draw.word(), "size": size, "open": True}
            for row_id, size in zip(ids, sizes, strict=True)
        ]
        self.expected = {row["id"]: dict(row) for row in self.rows}
        # The request changes `target`. In tier 3, the new value is that of `other`.
        self.target, self.other = draw.sample(self.rows, 2)
        self.new_size = numbers[8]

    def find(self, row: Row) -> ToolUse:
        """Look a row up by its name."""
        return f"find_{self.noun}", {"name": row["name"]}

    def close(self, row: Row) -> ToolUse:
        """Mark a row as closed."""
        self.expected[row["id"]]["open"] = False
        return f"close_{self.noun}", {"id": row["id"]}

    def delete(self, row: Row) -> ToolUse:
        """Remove a row."""
        del self.expected[row["id"]]
        return f"delete_{self.noun}", {"id": row["id"]}

    def set(self, row: Row, key: str, value: object) -> ToolUse:
        """Change the owner or the size of a row."""
        self.expected[row["id"]][key] = value
        return f"set_{key}", {"id": row["id"], key: value}


@dataclass(frozen=True)
class ToolCase:
    """One drawn tool task: a request, its database, and the calls that solve it."""

    instruction: str
    table: _RowTable
    calls: Sequence[ToolUse]

    def task_files(self, name: str, metadata: Mapping[str, Any]) -> dict[str, str]:
        """Return the files of the task's folder, by their names."""
        table = self.table
        return {
            "task.toml": tomli_w.dumps({"metadata": {"name": name, **metadata, "turns": len(self.calls)}}),
            "instruction.md": f"{self.instruction}\n",
            "db.json": json.dumps({"rows": table.rows}, indent=1) + "\n",
            "gold.json": json.dumps(self.calls) + "\n",
            "tools.py": _MODULE.substitute(noun=table.noun, expected=repr(list(table.expected.values()))),
        }


_Action = Callable[[Draw, _RowTable, str], tuple[str, ToolUse]]
"""A function that takes the words for the target row, and returns a request with the call that meets it."""
_Family = Callable[[Draw], ToolCase]


def _close(draw: Draw, table: _RowTable, row: str) -> tuple[str, ToolUse]:
    request = draw.phrase(
        f"Close {row}.", f"Mark {row} as closed.", f"We have finished {row}. Close it, but keep it."
    )
    return request, table.close(table.target)


def _delete(draw: Draw, table: _RowTable, row: str) -> tuple[str, ToolUse]:
    request = draw.phrase(
        f"Delete {row}.", f"Remove {row} for good.", f"We entered {row} by mistake. Get rid of it."
    )
    return request, table.delete(table.target)


def _hand_over(draw: Draw, table: _RowTable, row: str) -> tuple[str, ToolUse]:
    team = draw.word()
    request = draw.phrase(
        f"Give {row} to {team}.", f"Make {team} the owner of {row}.", f"From now on {team} owns {row}."
    )
    return request, table.set(table.target, "owner", team)


def _resize(draw: Draw, table: _RowTable, row: str) -> tuple[str, ToolUse]:
    size = table.new_size
    request = draw.phrase(
        f"Set the size of {row} to {size}.",
        f"Resize {row} to {size}.",
        f"{size} is the right size for {row}.",
    )
    return request, table.set(table.target, "size", size)


def _by_id(action: _Action) -> _Family:
    """Make a family whose request gives the row's id, so that one call solves it."""

    def family(draw: Draw) -> ToolCase:
        table = _RowTable(draw)
        request, call = action(draw, table, f"{table.noun} {table.target['id']}")
        return ToolCase(request, table, [call])

    return family


def _by_name(action: _Action) -> _Family:
    """Make a family whose request gives only the row's name, so that the id must be looked up."""

    def family(draw: Draw) -> ToolCase:
        table = _RowTable(draw)
        request, call = action(draw, table, f"the {table.noun} named {table.target['name']}")
        return ToolCase(request, table, [table.find(table.target), call])

    return family


def _same_as_other(key: str) -> _Family:
    """Make a family whose request copies a value from another row, which must be looked up."""

    def family(draw: Draw) -> ToolCase:
        table = _RowTable(draw)
        row = f"{table.noun} {table.target['id']}"
        other = f"the {table.noun} named {table.other['name']}"
        request = draw.phrase(
            f"Give {row} the same {key} as {other}.",
            f"Copy the {key} of {other} to {row}.",
            f"The {key} of {row} should match that of {other}.",
        )
        calls = [table.find(table.other), table.set(table.target, key, table.other[key])]
        return ToolCase(request, table, calls)

    return family


_ACTIONS = {"close": _close, "delete": _delete, "hand-over": _hand_over, "resize": _resize}
FAMILIES: dict[str, tuple[int, _Family]] = (
    {f"{name}-by-id": (1, _by_id(action)) for name, action in _ACTIONS.items()}
    | {f"{name}-by-name": (2, _by_name(action)) for name, action in _ACTIONS.items()}
    | {f"same-{key}": (3, _same_as_other(key)) for key in ("owner", "size")}
)
"""Each family by its name, with its tier."""
