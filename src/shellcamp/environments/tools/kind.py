"""The kind of task `tools`: a folder with Python tools, a database, and the calls that solve the task.

The format is that of Prime Intellect's corpus `general-agent`. `reader.py` lists its files.
"""

from collections.abc import Collection
from pathlib import Path

from shellcamp.core.protocols import Environment
from shellcamp.core.task import Task
from shellcamp.environments.digests import digest_of_files
from shellcamp.environments.kind import Opener, Sandboxes, TaskKind, ToolUse
from shellcamp.environments.tools.reader import gold_calls, is_tool_task, read_tool_task


class ToolsKind(TaskKind):
    """The `TaskKind` in which the agent calls the task's functions, and the database decides the reward."""

    abilities = frozenset({"database"})
    families_are_tiers = True

    def is_task_folder(self, folder: Path, names: Collection[str]) -> bool:
        return "task.toml" in names and is_tool_task(folder)

    def read(self, path: Path) -> list[Task]:
        return [read_tool_task(path)]

    def opener(self, sandboxes: Sandboxes) -> Opener:
        return _ToolsOpener(sandboxes)

    def solution(self, task: Task) -> list[ToolUse]:
        return gold_calls(task)

    def has_solution(self, task: Task) -> bool:
        return True  # The reader refuses a task without gold.json.

    def start_digest(self, task: Task) -> str:
        return digest_of_files(task.path / "db.json", task.path / "tools.py")

    def tests_digest(self, task: Task) -> str:
        return digest_of_files(task.path / "gold.json", task.path / "tools.py")


class _ToolsOpener(Opener):
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    def open(self, task: Task) -> Environment:
        # Imported here, because reading tasks and reports does not need it.
        from shellcamp.environments.tools.environment import ToolEnvironment

        return ToolEnvironment(task, self._sandboxes)
