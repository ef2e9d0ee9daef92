"""Find the leading instructions that several tasks' Dockerfiles have in common, so that they are built once.

Such instructions are a *shared base*. A builder keeps their layers by itself, but only once some build has
finished them. Until then every build that starts runs them again, and has to fit them into the time limit of
its own task. So `resolver.py` builds a shared base first, as an image with a limit of its own, and then
builds the task's whole Dockerfile, which finds those layers kept. A wrong guess here can therefore cost time,
but never changes an image.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import digest_parts, read_text
from shellcamp.core.task import Task
from shellcamp.sandbox.images.dockerfile import LeadingPart, leading_parts

_MOST_SECONDS = 3600
"""The longest that a shared base may take, unless one of its tasks allows more for itself."""

_Identity = tuple[str, str]


def with_shared_bases(tasks: Sequence[Task]) -> list[Task]:
    """Return the tasks, with `container.shared_bases` filled in on those that share a base with another.

    A base may take as long as all its tasks together would have had, up to an hour.
    """
    parts_of_task = [_leading_parts_of(task) for task in tasks]
    uses_of_text = Counter(part.text for parts in parts_of_task for part in parts)
    identities_of_task = []
    limits: dict[_Identity, list[float]] = defaultdict(list)
    for task, parts in zip(tasks, parts_of_task, strict=True):
        # Files are read only for the instructions that another Dockerfile has too.
        identities = _identities(task, [part for part in parts if uses_of_text[part.text] > 1])
        identities_of_task.append(identities)
        for identity in identities:
            limits[identity].append(task.container.build_seconds)
    seconds = {identity: max(*own, min(sum(own), _MOST_SECONDS)) for identity, own in limits.items()}

    marked = []
    for task, parts, identities in zip(tasks, parts_of_task, identities_of_task, strict=True):
        sharers = [len(limits[identity]) for identity in identities] + [1]
        # A base ends where some of the tasks that share it go their own ways.
        bases = {
            index + 1: seconds[identity]
            for index, identity in enumerate(identities)
            if sharers[index] > sharers[index + 1] and not parts[index].is_last
        }
        if bases:
            container = task.container.model_copy(update={"shared_bases": bases})
            task = task.model_copy(update={"container": container})
        marked.append(task)
    return marked


def identity_of(part: LeadingPart, context: Path) -> _Identity:
    """Return what a leading part is made from: its text, and a digest of the files that it copies."""
    root = os.path.realpath(context) + "/"
    # A builder reads nothing outside the context, and so neither a link nor `..` may lead us there.
    inside = [source for source in part.sources if f"{os.path.realpath(root + source)}/".startswith(root)]
    return part.text, digest_parts(context, inside)


def _leading_parts_of(task: Task) -> Sequence[LeadingPart]:
    """Return the leading parts of a task's Dockerfile, or none if they could not hold a shared base."""
    if task.container.dockerfile and not task.refusal:
        with suppress(InputError):  # The task's own build will report it.
            parts = leading_parts(read_text(task.container.dockerfile))
            if not all(part.is_last for part in parts):
                return parts
    return ()


def _identities(task: Task, parts: Sequence[LeadingPart]) -> list[_Identity]:
    dockerfile = task.container.dockerfile
    if not dockerfile:
        return []
    try:
        return [identity_of(part, dockerfile.parent) for part in parts]
    except (InputError, OSError, ValueError):  # ValueError is for a NUL in a path.
        return []
