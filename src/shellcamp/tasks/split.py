"""Deal whole families out to the parts of a split."""

from collections.abc import Mapping, Sequence
from typing import Any

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Task
from shellcamp.core.text import folded
from shellcamp.environments.kind import kind_of

BY_TASK = "task"


def families(tasks: Sequence[Task], key: str) -> dict[str, str]:
    """By each task's name. `key` is a dotted one of the metadata. A task without it is its own family."""
    values = {task.name: "" if key == BY_TASK else _value(task.metadata, key) for task in tasks}
    if key == "family":  # A tool task's is in its folder's name.
        values |= {task.name: folded(task.family) for task in tasks if kind_of(task).families_are_tiers}
    if key not in ("family", BY_TASK) and not any(values.values()):
        known = {BY_TASK, *(name for task in tasks for name in task.metadata)}
        raise InputError(f"--by {key}: no task has this key in its [metadata]; {suggest(key, known)}")
    return {name: value or f"task {name}" for name, value in values.items()}


def _value(metadata: Any, key: str) -> str:
    for part in key.split("."):
        table = metadata if isinstance(metadata, dict) else {}
        metadata = next((value for name, value in table.items() if name.lower() == part), "")
    return folded(str(metadata))


def hold_out(tasks: Sequence[Task], share: float, source: object) -> tuple[list[Task], list[Task]]:
    """The rest, and that share of the families. Only their names decide, so runs can be compared."""
    family = families(tasks, "family")
    names = sorted(set(family.values()), key=lambda name: (derive_seed("held out", name), name))
    if len(names) < 2:
        raise InputError(f"tasks.held_out_share = {share:g} needs two families, and {source} has one")
    held = set(names[: min(max(round(share * len(names)), 1), len(names) - 1)])
    return [t for t in tasks if family[t.name] not in held], [t for t in tasks if family[t.name] in held]


def assign_families(sizes: Mapping[str, int], shares: Mapping[str, float], seed: int) -> dict[str, str]:
    """The part of each family. With as many families as parts, none stays empty."""
    scale = sum(sizes.values()) / sum(shares.values())
    lacking = {part: share * scale for part, share in sorted(shares.items())}
    smallest, empty, places = min(lacking.values()), list(lacking), {}

    def turn(name: str) -> tuple[int, int, str]:
        # A family that would overfill a part goes first, while there is room for it elsewhere.
        return -sizes[name] if sizes[name] > smallest else 0, derive_seed(seed, name), name

    for done, name in enumerate(sorted(sizes, key=turn)):
        part = places[name] = max(
            empty if len(empty) >= len(sizes) - done else lacking, key=lacking.__getitem__
        )
        lacking[part] -= sizes[name]
        empty = [each for each in empty if each != part]
    return places
