"""Why a score is only a proxy for a benchmark's."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.openenv import is_url
from shellcamp.core.records import Task
from shellcamp.core.settings import Recipe
from shellcamp.sandbox.images.library import substitute_for
from shellcamp.store.runs import MANIFEST, TaskEntry, read_manifest, task_entry
from shellcamp.tasks.checkouts import Checkout
from shellcamp.tasks.discover import load_tasks


def label_reasons(
    tasks: Sequence[Task], recipe: Recipe, checkout: Checkout | None, trained: Collection[TaskEntry] = ()
) -> tuple[str, ...]:
    """`checkout` is the benchmark that the tasks are from. `trained` is what the model was trained on."""
    reasons = ["the tasks are not a whole named benchmark"]
    if checkout:
        reasons = [*checkout.differences(tasks), *_departures(tasks, recipe, trained)]
    if recipe.tasks.tiers and len(tasks) < len(checkout.digests if checkout else ()):
        reasons.append(f"tasks.tiers = {list(recipe.tasks.tiers)} chose among the tasks")
    if any(task.metadata.get("source") == "shellcamp-curriculum" for task in tasks):
        reasons.append("the built-in curriculum is far easier than Terminal-Bench")
    if any(task.remote for task in tasks):
        reasons.append("an OpenEnv server graded them, by rules that cannot be checked from here")
    return (*reasons, *_substitutions(tasks, recipe))


def _departures(tasks: Sequence[Task], recipe: Recipe, trained: Collection[TaskEntry]) -> Iterator[str]:
    cut: dict[str, list[Task]] = {}
    for task in tasks:
        timeout = recipe.agent.for_kind(task.kind).timeout
        if timeout and timeout < (task.limits.agent_seconds or float("inf")):
            cut.setdefault(f"had their time cut by agent.timeout = {timeout}", []).append(task)
    seen = {mark for entry in trained for mark in (entry.digest, entry.instruction_digest)} - {""}
    affected = {
        "cannot run here": [task for task in tasks if task.refusal],
        **cut,
        "are in the model's training data": [
            task for task in tasks if seen and seen & {task.digest, task_entry(task).instruction_digest}
        ],
    }
    for what, some in affected.items():
        if some:
            yield f"{len(some)} of {len(tasks)} tasks {what}, such as {some[0].name}"
    if recipe.rollout.environment:
        yield f"rollout.environment = {recipe.rollout.environment!r} replaced the tasks' sandboxes and tests"


def _substitutions(tasks: Sequence[Task], recipe: Recipe) -> Iterator[str]:
    replaced: dict[str, list[str]] = {}
    for image in sorted({image for task in tasks if not task.refusal for image in task_entry(task).images}):
        if (substitute := substitute_for(image, recipe.sandbox.images)) and substitute != image:
            replaced.setdefault(substitute, []).append(image)
    for substitute, images in replaced.items():
        if len(images) > 3:  # A benchmark may have an image for each task.
            yield f"{len(images)} images, such as {images[0]}, were replaced by {substitute}"
        else:
            yield from (f"image {image} was replaced by {substitute}" for image in images)


def _entries(key: str, nothing: str, sources: Sequence[str]) -> list[TaskEntry]:
    try:
        local = [source for source in sources if source and not is_url(source)]  # A server shows no content.
        return [task_entry(task) for source in local for task in load_tasks(source)]
    except InputError as error:
        raise InputError(
            f"{key} is checked for overlap with the benchmark; set it to {nothing} to skip that: {error}"
        ) from error


def training_tasks(model: str, recipe: Recipe) -> list[TaskEntry]:
    """As far as they are known: from the runs that led to a checkpoint, or a served model's recipe."""
    if recipe.model.base_url:
        mixed = [each.path for each in recipe.tasks.mix.values()]
        return [*_entries("tasks.train", "''", [recipe.tasks.train]), *_entries("tasks.mix", "{}", mixed)]
    entries: list[TaskEntry] = []
    runs = set()
    # A checkpoint is RUN/STAGE/step-N, and its run may have started from another run's.
    while (checkpoint := Path(model)).is_absolute() and checkpoint.name.startswith("step-"):
        if (run := checkpoint.parent.parent) in runs or not (run / MANIFEST).exists():
            break
        runs.add(run)
        manifest = read_manifest(run)
        entries += manifest.tasks.values()
        model = manifest.settings.get("model.name", "")
    return entries
