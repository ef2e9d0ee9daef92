"""Read one tool task, in the format of Prime Intellect's corpus `general-agent`. Its code is never run here.

tools.py defines the tools, db.json is the database that they start with, and gold.json has the *gold calls*,
which solve the task. A *family* holds ever harder versions of one task, and a *tier* is one version's number.
"""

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
"""The files that every task needs. Its digest covers these and its `data_files`."""
_UNSTORED_METADATA = ("name", "description", "parent", "pass_rates")
"""These keys are dropped, because every run stores the metadata again, and reports group by it."""
_LIMITS = Limits(verifier_seconds=60, memory_mb=2048, storage_mb=256)
CONTAINER = Container(image=PYTHON_IMAGE, workdir="/work", limits=_LIMITS)
"""The sandbox in which the code of every tool task runs."""
_TIERED_NAME = re.compile(r"(.+)_t(\d{1,6})(?:[_. -].*)?", re.I)
"""Matches `shop_t2`, and a copy such as `shop_t2_backup`. The groups are the family and the tier."""


def is_tool_task(folder: Path) -> bool:
    """Tell whether a folder holds a tool task. One of its files is enough, so an error can name the rest."""
    names = set(os.listdir(folder))
    has_own_file = not names.isdisjoint({"tools.py", "db.json", "gold.json"})
    has_harbor_folder = not names.isdisjoint({"environment", "tests", "steps"})
    return has_own_file and not has_harbor_folder


def read_tool_task(folder: Path) -> Task:
    """Read one task, or raise InputError if it is broken.

    It is named after its folder, because the name in task.toml is often that of the tier it was copied from.
    """
    folder = folder.resolve()
    for part in PARTS:
        if not (folder / part).is_file():
            raise InputError(f"{folder / part}: missing; a tool task needs {', '.join(PARTS)}")
    instruction = read_text(folder / "instruction.md").strip()
    if not instruction:
        raise InputError(f"{folder / 'instruction.md'}: empty; write what the agent should do")
    extra = data_files(folder, read_text(folder / "tools.py"))
    for file in (folder / "db.json", *extra):
        if file.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{file}: larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    _read_gold(folder / "gold.json")
    metadata = _read_metadata(folder)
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
        metadata={key: value for key, value in metadata.items() if key not in _UNSTORED_METADATA},
    )


def gold_calls(task: Task) -> list[ToolUse]:
    """Return the calls that solve a task, from its gold.json."""
    return _read_gold(task.path / "gold.json")


def data_files(folder: Path, source: str) -> list[Path]:
    """Return the files beside tools.py that its `source` names in quotes.

    Scripts are left out, since some write the gold calls. So are links, which could lead to any file of the
    host.
    """
    files = []
    for name in sorted(os.listdir(folder)):
        if name == "gold.json" or name.endswith(".py"):
            continue
        is_named = f'"{name}"' in source or f"'{name}'" in source
        if is_named and (folder / name).is_file() and not (folder / name).is_symlink():
            files.append(folder / name)
    return files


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


def _read_metadata(folder: Path) -> dict[str, Any]:
    """Read the table `[metadata]`, with `tier` and `difficulty_methods` checked and filled in."""
    file = folder / "task.toml"
    table = read_toml(file).get("metadata", {})
    if not isinstance(table, dict):
        raise InputError(f"{file}: metadata = {table!r}; write a [metadata] table")
    named = _TIERED_NAME.fullmatch(folder.name)
    tier = table.get("tier", int(named[2]) if named else 0)
    methods = table.get("difficulty_methods", [])
    if type(tier) is not int or tier < 0:
        raise InputError(f"{file}: metadata.tier = {tier!r}; write a whole number, 0 or more, without quotes")
    if not isinstance(methods, list) or not all(isinstance(method, str) for method in methods):
        raise InputError(f"{file}: metadata.difficulty_methods = {methods!r}; write a list of names")
    # Metadata is stored as JSON, so this round trip turns TOML's dates into text.
    plain: dict[str, Any] = json.loads(json.dumps(table, default=str))
    return plain | {"tier": tier, "difficulty_methods": methods}


def _family(folder: Path, metadata: dict[str, Any]) -> str:
    """Return a task's family. If it names none, that is the name of its first ancestor, without the tier."""
    name = folder.name
    seen = {name}
    while not metadata.get("family"):
        parent = str(metadata.get("parent") or name)
        if named := _TIERED_NAME.fullmatch(parent):
            return named[1]
        if parent in seen:
            # The line of parents ends here, or it is a cycle, whose tasks must agree on one name.
            return name if parent == name else min(seen)
        if "/" in parent or not os.path.isfile(folder.parent / parent / "task.toml"):
            return parent
        name = parent
        seen.add(name)
        metadata = _read_metadata(folder.parent / parent)
    return str(metadata["family"])
