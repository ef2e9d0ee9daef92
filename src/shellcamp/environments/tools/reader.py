"""Read one task in the general-agent format. Its code is never run here."""

import json
import os
import re
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import MAX_TEXT_BYTES, check_nesting, digest_parts, read_text, read_toml
from shellcamp.core.task import PYTHON_IMAGE, Container, Limits, Task
from shellcamp.environments.kind import ToolUse

PARTS = ("task.toml", "instruction.md", "db.json", "tools.py", "gold.json")
"""What a task needs. Its digest covers these and its `data_files`."""
# Every run stores the metadata again, and reports group by it.
_LEFT_OUT = ("name", "description", "parent", "pass_rates")
_LIMITS = Limits(verifier_seconds=60, memory_mb=2048, storage_mb=256)
CONTAINER = Container(image=PYTHON_IMAGE, workdir="/work", limits=_LIMITS)
# A copy that someone left behind, such as `shop_t2_backup`, belongs to its family too.
_TIERED = re.compile(r"(.+)_t(\d{1,6})(?:[_. -].*)?", re.I)


def is_tool_task(folder: Path) -> bool:
    """One of its own files is enough, so that the message names those that are missing."""
    names = set(os.listdir(folder))
    return bool(names & {"tools.py", "db.json", "gold.json"}) and not names & {
        "environment",
        "tests",
        "steps",
    }


def read_tool_task(folder: Path) -> Task:
    """It is named after its folder: the name in task.toml is often that of the tier it was copied from."""
    folder = folder.resolve()
    for file in (folder / part for part in PARTS):
        if not file.is_file():
            raise InputError(f"{file}: missing; a tool task needs {', '.join(PARTS)}")
    if not (instruction := read_text(folder / "instruction.md").strip()):
        raise InputError(f"{folder / 'instruction.md'}: empty; write what the agent should do")
    extra = data_files(folder, read_text(folder / "tools.py"))
    for file in (folder / "db.json", *extra):
        if file.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{file}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    _read_gold(folder / "gold.json")
    metadata = _metadata(folder)
    return Task(
        name=folder.name,
        family=_family(folder, metadata),
        digest=digest_parts(folder, {*PARTS, *(file.name for file in extra)}),
        instruction=instruction,
        path=folder,
        kind="tools",
        limits=_LIMITS,
        image=PYTHON_IMAGE,
        workdir="/work",
        container=CONTAINER,
        metadata={key: value for key, value in metadata.items() if key not in _LEFT_OUT},
    )


def gold_calls(task: Task) -> list[ToolUse]:
    return _read_gold(task.path / "gold.json")


def data_files(folder: Path, source: str) -> list[Path]:
    """The files beside tools.py that it names in quotes. No scripts, since some write the gold calls."""
    return [
        folder / name
        for name in sorted(os.listdir(folder))
        if name != "gold.json" and not name.endswith(".py")
        if (f'"{name}"' in source or f"'{name}'" in source) and (folder / name).is_file()
        if not (folder / name).is_symlink()  # It could lead to any file of the host.
    ]


def _read_gold(file: Path) -> list[ToolUse]:
    shape = 'write a list of calls such as [["cancel_order", {"order_id": "A1"}]]'
    try:
        calls = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON ({error}); {shape}") from error
    check_nesting(calls, file)
    if not isinstance(calls, list):
        raise InputError(f"{file}: not a list; {shape}")
    for number, call in enumerate(calls, 1):
        if not isinstance(call, list) or list(map(type, call)) != [str, dict]:
            raise InputError(f"{file}: call {number} is {json.dumps(call)[:100]}; {shape}")
    return [(name, arguments) for name, arguments in calls]


def _metadata(folder: Path) -> dict[str, Any]:
    file = folder / "task.toml"
    table = read_toml(file).get("metadata", {})
    if not isinstance(table, dict):
        raise InputError(f"{file}: metadata = {table!r}; write a [metadata] table")
    named = _TIERED.fullmatch(folder.name)
    tier, methods = table.get("tier", int(named[2]) if named else 0), table.get("difficulty_methods", [])
    if type(tier) is not int or tier < 0:
        raise InputError(f"{file}: metadata.tier = {tier!r}; write a whole number, 0 or more, without quotes")
    if not isinstance(methods, list) or not all(isinstance(each, str) for each in methods):
        raise InputError(f"{file}: metadata.difficulty_methods = {methods!r}; write a list of names")
    plain: dict[str, Any] = json.loads(json.dumps(table, default=str))  # TOML has dates; JSON has none.
    return plain | {"tier": tier, "difficulty_methods": methods}


def _family(folder: Path, metadata: dict[str, Any]) -> str:
    """The name that its line of parents starts from, without the tier."""
    name, seen = folder.name, {folder.name}
    while not metadata.get("family"):
        parent = str(metadata.get("parent") or name)
        if named := _TIERED.fullmatch(parent):
            return named[1]
        if parent in seen:
            return name if parent == name else min(seen)
        if "/" in parent or not os.path.isfile(folder.parent / parent / "task.toml"):
            return parent
        seen.add(name := parent)
        metadata = _metadata(folder.parent / parent)
    return str(metadata["family"])
