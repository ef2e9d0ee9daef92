"""Replay the gold calls of each tool task below a folder, and print how many of them `verify` accepts.

Each task's code is loaded once, in this process. There are no schemas, checks of arguments or stored results.
"""

import json
import sys
import types
from pathlib import Path


def replay(folder: Path) -> bool:
    """Make one task's gold calls, and tell whether its `verify` accepts the result."""
    task = sys.modules["tools"] = types.ModuleType("tools")
    task.__file__ = str(folder / "tools.py")
    exec(Path(task.__file__).read_bytes(), vars(task))
    tools = task.TaskTools(task.TaskDB.load(folder / "db.json"))
    for name, arguments in json.loads((folder / "gold.json").read_bytes()):
        tools.call_tool(name, **arguments)
    return task.verify(tools.db) == 1


if __name__ == "__main__":
    accepted = 0
    for gold in sorted(Path(sys.argv[1]).rglob("gold.json")):
        try:
            accepted += replay(gold.parent)
        except Exception as error:
            print(gold.parent.name, repr(error))
    print(accepted)
