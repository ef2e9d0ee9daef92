"""Choose among tasks by globs of their names, and by a limit on their number."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.records import Task


def matching(tasks: Sequence[Task], globs: Sequence[str], source: object, key: str) -> list[Task]:
    """Keep the tasks that a glob matches, or all if there is no glob. Each glob must match a task."""
    for glob in globs:
        if not any(_matches(task, glob) for task in tasks):
            names = [task.name for task in tasks]
            raise InputError(f"{key} {glob!r} matches no task of {source}; {suggest(glob, names)}")
    return [task for task in tasks if not globs or any(_matches(task, glob) for glob in globs)]


def _matches(task: Task, glob: str) -> bool:
    """A name such as `org/task` is matched whole, or by its last part."""
    names = (task.name, task.name.rpartition("/")[2])
    return any(name == glob or fnmatchcase(name, glob) for name in names)
