"""Return the task's tools.py, with the expressions that it verifies and that it stamps."""

import json

import tomli_w

from tests.support.files import write_files

MODULE = '''
import datetime, random, secrets
from general_agent.tools import DB, Tools, tool

class TaskDB(DB):
    holders: list[str] = []
    stamp: str = ""
    opened: str = ""
    closes: str = ""

class TaskTools(Tools):
    db: TaskDB

    @tool
    def rent(self, holder: str) -> str:
        """Give somebody a locker."""
        self.db.holders.append(holder)
        self.db.stamp = str(STAMP)
        return "rented"

def verify(db):
    return float(CHECK)
'''
GOLD = [["rent", {"holder": "ops"}]]


def module(check="db.holders == ['ops']", stamp="''"):
    return MODULE.replace("CHECK", check).replace("STAMP", stamp)


def write_lockers(folder, *, db=None, gold=GOLD, metadata=None, instruction="Rent one to ops.", **code):
    """Write the task, which is to rent a locker, and return its folder."""
    files = {
        "task.toml": tomli_w.dumps({"metadata": metadata or {}}),
        "instruction.md": instruction,
        "db.json": json.dumps(db or {}),
        "tools.py": module(**code),
        "gold.json": json.dumps(gold),
    }
    return write_files(folder, files)
