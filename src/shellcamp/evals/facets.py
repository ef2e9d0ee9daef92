"""Group an evaluation's tasks by their metadata, so that a report can break its score down.

A facet is one key of the metadata, such as `tier`, with the tasks that have each of its values.
"""

from collections import defaultdict
from collections.abc import Mapping

from shellcamp.environments.kind import kind_named
from shellcamp.store.runs import TaskEntry

CURRICULUM_KEYS = ("kind", "level", "tier", "turns", "family")
"""The keys that the built-in tasks have. A report always breaks its score down by these, and first."""
FEW_VALUES = 12
"""A key with at most this many values makes a breakdown that is short enough to read."""
MAX_VALUE_LENGTH = 200
"""A key gets no breakdown if one of its values has more characters than this."""


def facets(tasks: Mapping[str, TaskEntry]) -> dict[str, dict[str, set[str]]]:
    """Return the tasks' names by metadata key and then by value, as in `{"tier": {"0": {"a", "b"}}}`.

    Keys that do not group the tasks usefully are left out. A task whose value is a list is in the group of
    each item.
    """
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    has_several_kinds = len({task.kind for task in tasks.values()}) > 1
    for name, task in tasks.items():
        metadata = task.metadata
        if has_several_kinds:
            metadata = metadata | {"kind": task.kind}
        if kind_named(task.kind).on_server:  # Its family comes from the recipe or the server.
            metadata = {"family": task.family} | metadata
        for key, value in metadata.items():
            items = value if isinstance(value, list) else [value]
            for item in items:
                if isinstance(item, str | int | float) and (text := str(item).strip()):
                    found[key][text].add(name)
    keys = [key for key in CURRICULUM_KEYS if key in found]
    keys += sorted(key for key in found if key not in keys and _groups_usefully(found[key]))
    return {key: dict(sorted(found[key].items())) for key in keys}


def _groups_usefully(groups: Mapping[str, set[str]]) -> bool:
    """Tell whether a key has few values, or at least half its tasks share their value with another task.

    `groups` has the tasks' names by value. The test rules out keys such as ids, which differ for every task.
    """
    if max(map(len, groups)) > MAX_VALUE_LENGTH:
        return False
    everyone = set[str]().union(*groups.values())
    sharing = set[str]().union(*(names for names in groups.values() if len(names) > 1))
    return len(groups) <= FEW_VALUES or 2 * len(sharing) >= len(everyone)
