"""A task, and a rollout on it, as a model gets to read them."""

import os
from collections.abc import Iterator
from pathlib import Path

from shellcamp.core.files import decode
from shellcamp.core.records import Rollout
from shellcamp.core.text import head_and_tail
from shellcamp.factory.audit.mentions import MAX_FILE_BYTES, as_text

TASK_CHARACTERS, FILE_CHARACTERS, ROLLOUT_CHARACTERS = 48_000, 12_000, 32_000
_MOST_LISTED, _MESSAGE_CHARACTERS = 200, 3000
_PARTS = ("instruction.md", "task.toml", "steps", "tests", "solution", "environment")
_FIRST = ("instruction.md", "task.toml", "test.sh", "solve.sh", "Dockerfile")


def _files(task: Path) -> Iterator[Path]:
    for part in _PARTS:
        if (task / part).is_file():
            yield task / part
        for parent, folders, names in os.walk(task / part):
            folders[:] = sorted(name for name in folders if name != ".git")
            # A link may point to a file of the host.
            files = (Path(parent, name) for name in sorted(names))
            yield from (file for file in files if file.is_file() and not file.is_symlink())


def task_files(task: Path) -> dict[str, str]:
    """Text by relative path. What does not fit is only listed."""
    shown: dict[str, str] = {}
    listed, room = [], TASK_CHARACTERS
    for file in sorted(_files(task), key=lambda file: file.name not in _FIRST):
        name, size = str(file.relative_to(task)), file.stat().st_size
        text = as_text(file.read_bytes()) if size <= MAX_FILE_BYTES and room > 0 else None
        if text is None:
            listed.append(f"{name} ({size} bytes)")
        else:
            shown[name] = head_and_tail(decode(text.encode()), FILE_CHARACTERS)
            room -= len(shown[name]) + len(name) + 50
    if len(listed) > _MOST_LISTED:
        listed[_MOST_LISTED:] = [f"and {len(listed) - _MOST_LISTED} more"]
    return shown | ({"files that are not shown": "\n".join(listed)} if listed else {})


def transcript(rollout: Rollout) -> dict[str, str]:
    """A part for each message, so that none can pose as another. Long ones share the room."""
    parts = []
    for turn in rollout.turns:
        if turn.parent is not None:
            parts += [("the shell", each.content) for each in turn.messages]
        calls = (each.arguments for each in turn.reply.tool_calls)
        commands = [str(each.get("command", each) if isinstance(each, dict) else each) for each in calls]
        parts.append(("the agent", "\n".join(filter(None, [turn.reply.content, *commands]))))
    most = min(_MESSAGE_CHARACTERS, max(200, ROLLOUT_CHARACTERS // max(1, len(parts))))
    # A cheat would lie in a command, so those get more.
    return {
        f"message {number}, from {who}": head_and_tail(text, most * (4 if who == "the agent" else 1))
        for number, (who, text) in enumerate(parts, 1)
    }
