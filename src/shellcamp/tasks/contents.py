"""What a task holds, in a form that a new name or another editor does not change."""

from contextlib import suppress

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.core.task import Task
from shellcamp.core.text import folded
from shellcamp.environments.kind import kind_of


def instructions(task: Task) -> str:
    """Of all its steps. A task that cannot run has none, but its file may still be readable."""
    if task.instruction and not task.steps:
        return task.instruction
    with suppress(InputError):
        return "\n".join(step.instruction for step in task.steps) or read_text(task.path / "instruction.md")
    return ""


def wording(task: Task) -> str:
    return folded(instructions(task))


def start_of(task: Task) -> str:
    """Digest all that the agent finds, apart from the instruction."""
    return kind_of(task).start_digest(task)


def tests_of(task: Task) -> str:
    """Digest what grades the task."""
    return kind_of(task).tests_digest(task)
