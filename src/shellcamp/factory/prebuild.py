"""Build the images of a set of tasks ahead of a run, and report their disk space. This is `tasks build`."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import as_completed
from contextlib import closing, suppress
from statistics import fmean

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.environments.maker import Environments
from shellcamp.recipe import SandboxSettings
from shellcamp.recipe.tasks import EVERY_TASK, Selection
from shellcamp.sandbox.backend import open_cache
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.images.cache import own_bytes, total_bytes
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.resolver import NotCached
from shellcamp.tasks.selection import load_chosen

_SAMPLED_IMAGES = 200


class BuildReport(Record):
    """The result of `tasks build`. Its counts are of tasks, not of images."""

    tasks: int
    cached: int
    built: int
    failed: int
    left: int
    """How many tasks a dry run has left unbuilt."""
    failures: dict[str, str]
    """Why each failed task cannot be built, by the task's name."""
    bytes: int
    """The size of the images that are ready."""
    estimate_bytes: int | None
    """The size that the unbuilt tasks are expected to add. It is None if no image is ready to go by."""
    free_bytes: int
    """The free space on the cache's disk."""


def prebuild(
    source: str,
    settings: SandboxSettings,
    *,
    choice: Selection = EVERY_TASK,
    dry_run: bool = False,
    rebuild: bool = False,
    progress: Progress = no_progress,
) -> BuildReport:
    """Build the images that the cache lacks, or with `rebuild` all of them. It is an error if all fail."""
    cache = open_cache()
    with closing(Environments(settings)) as environments:
        tasks = environments.admit(load_chosen(source, choice), build=False, progress=progress)
        failures = {task.name: task.refusal for task in tasks if task.refusal}
        usable = [task for task in tasks if not task.refusal]
        ready = {} if rebuild else _cached_images(usable, settings)
        if rebuild and not dry_run:
            for task in usable:
                for container in task.containers:
                    environments.backend.forget(container)
        unbuilt = [task for task in usable if task.name not in ready]
        cached = len(ready)
        in_cache = [entry.image for entry in cache.entries()]

        # One build may serve several tasks, since the questions of one file share their image.
        builds = defaultdict(list)
        if not dry_run:
            for task in unbuilt:
                builds[environments.prepare(task)].append(task.name)
        for done, build in enumerate(as_completed(builds), 1):
            try:
                ready |= dict.fromkeys(builds[build], _as_one_image(build.result()))
            except InputError as error:
                failures |= dict.fromkeys(builds[build], str(error))
            need = _estimate_bytes(list(ready.values()), in_cache, len(builds) - done)
            note = f"about {need / 1e9:.1f} GB to go, {cache.free_bytes() / 1e9:.0f} GB free" if need else ""
            progress("build", done, len(builds), note)

    if len(failures) == len(tasks):
        message = next(iter(failures.values()))
        if len(tasks) > 1:
            message += f" (none of {len(tasks)} tasks builds)"
        raise InputError(message)
    left = len(unbuilt) if dry_run else 0
    return BuildReport(
        tasks=len(tasks),
        cached=cached,
        built=len(ready) - cached,
        failed=len(failures),
        left=left,
        failures=dict(sorted(failures.items())),
        bytes=total_bytes(list(ready.values())),
        estimate_bytes=_estimate_bytes(list(ready.values()), in_cache, left),
        free_bytes=cache.free_bytes(),
    )


def _as_one_image(specs: Sequence[SandboxSpec]) -> Image:
    """Gather the layers of all of a task's images, so that their sizes can be counted together."""
    sizes: dict[str, int] = {}
    for spec in specs:
        for image in spec.images:
            sizes.update(image.sizes)
    return Image(sizes=sizes)


def _cached_images(tasks: Sequence[Task], settings: SandboxSettings) -> dict[str, Image]:
    """Return the layers of each task whose images are all in the cache, by the task's name."""
    images = {}
    with closing(Environments(settings, look_only=True)) as environments:
        lookups = [environments.prepare(task) for task in tasks]
        for task, lookup in zip(tasks, lookups, strict=True):
            with suppress(NotCached, InputError):
                images[task.name] = _as_one_image(lookup.result())
    return images


def _estimate_bytes(ready: Sequence[Image], in_cache: Sequence[Image], count: int) -> int | None:
    """Estimate the size of `count` more images, or return None if there is nothing to go by.

    Each is taken to add what the latest ready images added on average: the layers that no other image has.
    """
    if not count:
        return 0
    if not ready:
        return None
    sample = ready[-_SAMPLED_IMAGES:]
    sampled_sizes = [image.sizes for image in sample]
    others = [image for image in in_cache[-_SAMPLED_IMAGES:] if image.sizes not in sampled_sizes]
    return round(count * fmean(own_bytes([*sample, *others])[: len(sample)]))
