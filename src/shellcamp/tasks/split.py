"""Split a set of tasks by whole families, so that no part holds a close relative of another part's task.

A family is a group of variants of one problem, such as the tasks of one template.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Task
from shellcamp.core.text import folded
from shellcamp.environments.kind import kind_of

BY_TASK = "task"
"""The key by which every task is a family of its own."""


def families(tasks: Sequence[Task], key: str) -> dict[str, str]:
    """Return each task's family by the task's name.

    The family is the value of the dotted `key` in the task's metadata. A task without it is its own family.
    """
    values = {task.name: "" if key == BY_TASK else _value(task.metadata, key) for task in tasks}
    # Where a family holds the tiers (ever harder versions) of one task, its name comes from the folders.
    if key == "family":
        values |= {task.name: folded(task.family) for task in tasks if kind_of(task).families_are_tiers}
    if key not in ("family", BY_TASK) and not any(values.values()):
        known = {BY_TASK, *(name for task in tasks for name in task.metadata)}
        raise InputError(f"--by {key}: no task has this key in its [metadata]; {suggest(key, known)}")
    return {name: value or f"task {name}" for name, value in values.items()}


def _value(metadata: Any, key: str) -> str:
    """Look a dotted key up in the metadata, whose names may be in any letter case. A missing key gives ""."""
    for part in key.split("."):
        table = metadata if isinstance(metadata, dict) else {}
        matches = [value for name, value in table.items() if name.lower() == part]
        metadata = matches[0] if matches else ""
    return folded(str(metadata))


def hold_out(tasks: Sequence[Task], share: float, source: object) -> tuple[list[Task], list[Task]]:
    """Hold a share of the families out, and return the remaining tasks and the held-out ones.

    Only the families' names decide, and no seed, so that runs can be compared. Neither side is empty.
    """
    family = families(tasks, "family")
    names = sorted(set(family.values()), key=lambda name: (derive_seed("held out", name), name))
    if len(names) < 2:
        raise InputError(f"tasks.held_out_share = {share:g} needs two families, and {source} has one")
    count = min(max(round(share * len(names)), 1), len(names) - 1)
    held = set(names[:count])
    remaining = [task for task in tasks if family[task.name] not in held]
    held_out = [task for task in tasks if family[task.name] in held]
    return remaining, held_out


def assign_families(sizes: Mapping[str, int], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """Assign each family to a part of a split, given the families' sizes and the parts' shares.

    Each family in turn goes to the part that lacks the most tasks. If there are at least as many families as
    parts, no part stays empty.

    `sizes` has each family's number of tasks, and `shares` is like `{"train": 0.8, "test": 0.2}`. The result
    has each family's part, by the family's name. `seed` orders the families.
    """
    scale = sum(sizes.values()) / sum(shares.values())
    lacking = {part: share * scale for part, share in sorted(shares.items())}
    smallest = min(lacking.values())

    def order(family: str) -> tuple[int, int, str]:
        # A family that would overfill a part goes first, while there is room for it elsewhere.
        priority = sizes[family] if sizes[family] > smallest else 0
        return -priority, derive_seed(seed, family), family

    empty = list(lacking)
    part_of: dict[str, str] = {}
    for family in sorted(sizes, key=order):
        families_left = len(sizes) - len(part_of)
        candidates = empty if len(empty) >= families_left else list(lacking)
        part = max(candidates, key=lambda name: lacking[name])
        part_of[family] = part
        lacking[part] -= sizes[family]
        if part in empty:
            empty.remove(part)
    return part_of
