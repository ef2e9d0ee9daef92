"""Which tasks belong together, by their metadata."""

from collections import defaultdict
from collections.abc import Mapping

from shellcamp.environments.kind import kind_named
from shellcamp.store.runs import TaskEntry

CURRICULUM_KEYS = ("kind", "level", "tier", "turns", "family")
FEW_VALUES = 12
MAX_VALUE_LENGTH = 200


def facets(tasks: Mapping[str, TaskEntry]) -> dict[str, dict[str, set[str]]]:
    """Key -> value -> the names of its tasks. A task with a list is in the group of each item."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    mixed = len({task.kind for task in tasks.values()}) > 1
    for name, task in tasks.items():
        metadata = task.metadata | ({"kind": task.kind} if mixed else {})
        if kind_named(task.kind).on_server:  # Its family comes from the recipe or the server.
            metadata = {"family": task.family} | metadata
        for key, value in metadata.items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str | int | float) and (text := str(item).strip()):
                    found[key][text].add(name)
    keys = [key for key in CURRICULUM_KEYS if key in found]
    keys += sorted(key for key in found if key not in keys and _groups_usefully(found[key]))
    return {key: dict(sorted(found[key].items())) for key in keys}


def _groups_usefully(groups: Mapping[str, set[str]]) -> bool:
    """Ids and descriptions do not: most tasks would be alone in their group."""
    if max(map(len, groups)) > MAX_VALUE_LENGTH:
        return False
    sharing = {name for names in groups.values() if len(names) > 1 for name in names}
    return len(groups) <= FEW_VALUES or 2 * len(sharing) >= len(set().union(*groups.values()))
