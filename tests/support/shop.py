"""A tool task about a shop's stock, one of whose tools evaluates Python."""

import json

import tomli_w

from tests.support.files import write_files

TOOLS = '''
from __future__ import annotations
import datetime, os, random, time, uuid
from pathlib import Path
from typing import Literal, Optional
from general_agent.tools import DB, Tools, tool
from pydantic import BaseModel

class Item(BaseModel):
    name: str
    count: int = 1

class TaskDB(DB):
    items: list[Item] = []
    day: Optional[datetime.date] = None

class TaskTools(Tools):
    db: TaskDB

    @tool
    def add(self, name: str, count: int = 1) -> Item:
        """Put something in stock.

        Args:
            name: What it is,
                in full.
            count (int): How many.

        Returns:
            The new row.
        """
        self.db.items.append(Item(name=name, count=count))
        print("added\\0", flush=True)
        if count < 0:
            raise ValueError("too few")
        return self.db.items[-1]

    @tool
    def calculate(self, expression, rows: list[Item] | None = None, mode: Literal["a", "b"] = "a"):
        return eval(expression)

    def secret(self):
        return "hidden"
'''
VERIFY = "def verify(db):\n    return float(any(item.name == 'nut' for item in db.items))\n"
GOLD = [["add", {"name": "nut", "count": 31337}]]


def write_tool_task(folder="shop_t1", verify=VERIFY, gold=GOLD, metadata=None, files=None):
    """Write the task, which is to stock a nut, and return its folder."""
    contents = {
        "task.toml": tomli_w.dumps({"metadata": metadata or {}}),
        "instruction.md": "Stock a nut.\n",
        "db.json": '{"items": [{"name": "bolt"}]}\n',
        "tools.py": TOOLS + verify,
        "gold.json": json.dumps(gold),
    } | (files or {})
    return write_files(folder, contents)
