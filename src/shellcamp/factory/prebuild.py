"""`tasks build`: ready a set's images, and say what they cost."""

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


class BuildReport(Record):
    tasks: int
    cached: int
    built: int
    failed: int
    left: int
    failures: dict[str, str]
    bytes: int
    estimate_bytes: int | None
    """For those that are left."""
    free_bytes: int


def prebuild(
    source: str,
    settings: SandboxSettings,
    *,
    choice: Selection = EVERY_TASK,
    dry_run: bool = False,
    rebuild: bool = False,
    progress: Progress = no_progress,
) -> BuildReport:
    cache = open_cache()
    with closing(Environments(settings)) as environments:
        tasks = environments.admit(load_chosen(source, choice), build=False, progress=progress)
        failures = {task.name: task.refusal for task in tasks if task.refusal}
        usable = [task for task in tasks if not task.refusal]
        ready = {} if rebuild else _cached(usable, settings)
        if rebuild and not dry_run:
            for container in (container for task in usable for container in task.containers):
                environments.backend.forget(container)
        left = [task for task in tasks if task.name not in ready and not task.refusal]
        cached, others = len(ready), [entry.image for entry in cache.entries()]
        work = defaultdict(list)  # The questions of one file share their image.
        for task in () if dry_run else left:
            work[environments.prepare(task)].append(task.name)
        for done, future in enumerate(as_completed(work), 1):
            try:
                ready |= dict.fromkeys(work[future], _merged(future.result()))
            except InputError as error:
                failures |= dict.fromkeys(work[future], str(error))
            need = _estimate(list(ready.values()), others, len(work) - done)
            note = f"about {need / 1e9:.1f} GB to go, {cache.free_bytes() / 1e9:.0f} GB free" if need else ""
            progress("build", done, len(work), note)
    if len(failures) == len(tasks):
        raise InputError(
            next(iter(failures.values())) + f" (none of {len(tasks)} tasks builds)" * (len(tasks) > 1)
        )
    waiting = len(left) if dry_run else 0
    return BuildReport(
        tasks=len(tasks),
        cached=cached,
        built=len(ready) - cached,
        failed=len(failures),
        left=waiting,
        failures=dict(sorted(failures.items())),
        bytes=total_bytes(list(ready.values())),
        estimate_bytes=_estimate(list(ready.values()), others, waiting),
        free_bytes=cache.free_bytes(),
    )


def _merged(specs: Sequence[SandboxSpec]) -> Image:
    return Image(
        sizes={layer: size for spec in specs for image in spec.images for layer, size in image.sizes.items()}
    )


def _cached(tasks: Sequence[Task], settings: SandboxSettings) -> dict[str, Image]:
    found = {}
    with closing(Environments(settings, look_only=True)) as environments:
        for task, future in [(task, environments.prepare(task)) for task in tasks]:
            with suppress(NotCached, InputError):
                found[task.name] = _merged(future.result())
    return found


def _estimate(ready: Sequence[Image], others: Sequence[Image], count: int) -> int | None:
    """Each is taken to add what one of the latest added: its layers that no other image has."""
    if not count or not ready:
        return None if count else 0
    sample = ready[-200:]
    known = [each.sizes for each in sample]
    bases = [each for each in others[-200:] if each.sizes not in known]
    return round(count * fmean(own_bytes([*sample, *bases])[: len(sample)]))
