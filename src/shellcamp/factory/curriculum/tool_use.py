"""Tool-database tasks: a small table, and tools that are named after what it holds."""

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


@dataclass(frozen=True)
class ToolCase:
    instruction: str
    table: "_RowTable"
    calls: Sequence[ToolUse]

    def layout(self, name: str, metadata: Mapping[str, Any]) -> dict[str, str]:
        table = self.table
        return {
            "task.toml": tomli_w.dumps({"metadata": {"name": name, **metadata, "turns": len(self.calls)}}),
            "instruction.md": f"{self.instruction}\n",
            "db.json": json.dumps({"rows": table.rows}, indent=1) + "\n",
            "gold.json": json.dumps(self.calls) + "\n",
            "tools.py": _MODULE.substitute(noun=table.noun, expected=repr(list(table.expected.values()))),
        }


class _RowTable:
    """Each method gives a call, and notes what it must do to the rows."""

    def __init__(self, draw: Draw) -> None:
        self.noun = draw.choice(_NOUNS)
        numbers = draw.sample(range(10, 100), 10)
        self.rows = [
            {"id": number, "name": draw.word(), "owner": draw.word(), "size": size, "open": True}
            for number, size in zip(numbers[:4], numbers[4:8], strict=True)
        ]
        self.expected = {row["id"]: dict(row) for row in self.rows}
        self.one, self.other = draw.sample(self.rows, 2)
        self.new_size = numbers[8]

    def find(self, row: Row) -> ToolUse:
        return f"find_{self.noun}", {"name": row["name"]}

    def close(self, row: Row) -> ToolUse:
        self.expected[row["id"]]["open"] = False
        return f"close_{self.noun}", {"id": row["id"]}

    def delete(self, row: Row) -> ToolUse:
        del self.expected[row["id"]]
        return f"delete_{self.noun}", {"id": row["id"]}

    def set(self, row: Row, key: str, value: object) -> ToolUse:
        self.expected[row["id"]][key] = value
        return f"set_{key}", {"id": row["id"], key: value}


def _close(draw: Draw, table: _RowTable, it: str) -> tuple[str, ToolUse]:
    text = draw.phrase(
        f"Close {it}.", f"Mark {it} as closed.", f"We have finished {it}. Close it, but keep it."
    )
    return text, table.close(table.one)


def _delete(draw: Draw, table: _RowTable, it: str) -> tuple[str, ToolUse]:
    text = draw.phrase(
        f"Delete {it}.", f"Remove {it} for good.", f"We entered {it} by mistake. Get rid of it."
    )
    return text, table.delete(table.one)


def _hand_over(draw: Draw, table: _RowTable, it: str) -> tuple[str, ToolUse]:
    team = draw.word()
    text = draw.phrase(
        f"Give {it} to {team}.", f"Make {team} the owner of {it}.", f"From now on {team} owns {it}."
    )
    return text, table.set(table.one, "owner", team)


def _resize(draw: Draw, table: _RowTable, it: str) -> tuple[str, ToolUse]:
    size = table.new_size
    text = draw.phrase(
        f"Set the size of {it} to {size}.", f"Resize {it} to {size}.", f"{size} is the right size for {it}."
    )
    return text, table.set(table.one, "size", size)


Change = Callable[[Draw, _RowTable, str], tuple[str, ToolUse]]
Family = Callable[[Draw], ToolCase]


def _by_id(change: Change) -> Family:
    def family(draw: Draw) -> ToolCase:
        table = _RowTable(draw)
        text, call = change(draw, table, f"{table.noun} {table.one['id']}")
        return ToolCase(text, table, [call])

    return family


def _by_name(change: Change) -> Family:
    def family(draw: Draw) -> ToolCase:
        table = _RowTable(draw)
        text, call = change(draw, table, f"the {table.noun} named {table.one['name']}")
        return ToolCase(text, table, [table.find(table.one), call])

    return family


def _copy(key: str) -> Family:
    def family(draw: Draw) -> ToolCase:
        table = _RowTable(draw)
        it, other = f"{table.noun} {table.one['id']}", f"the {table.noun} named {table.other['name']}"
        text = draw.phrase(
            f"Give {it} the same {key} as {other}.",
            f"Copy the {key} of {other} to {it}.",
            f"The {key} of {it} should match that of {other}.",
        )
        return ToolCase(text, table, [table.find(table.other), table.set(table.one, key, table.other[key])])

    return family


_CHANGES = {"close": _close, "delete": _delete, "hand-over": _hand_over, "resize": _resize}
FAMILIES: dict[str, tuple[int, Family]] = (
    {f"{name}-by-id": (1, _by_id(change)) for name, change in _CHANGES.items()}
    | {f"{name}-by-name": (2, _by_name(change)) for name, change in _CHANGES.items()}
    | {f"same-{key}": (3, _copy(key)) for key in ("owner", "size")}
)
"""In tier 1 the request has the id. In tier 2 it must be looked up, and in tier 3 a value must be."""
