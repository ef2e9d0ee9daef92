"""Why a score is only a proxy for a benchmark's."""

from collections.abc import Iterator, Sequence

from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.recipe import AgentSettings, Recipe, RolloutSettings, SandboxSettings
from shellcamp.sandbox.images.substitutes import substitute_for
from shellcamp.store.runs import task_entry
from shellcamp.tasks.checkouts import Checkout


def label_reasons(tasks: Sequence[Task], recipe: Recipe, checkout: Checkout | None) -> tuple[str, ...]:
    """Return the reasons that lie in the tasks and the settings. `checkout` is the tasks' benchmark."""
    reasons = ["the tasks are not a whole named benchmark"]
    if checkout:
        reasons = [*checkout.differences(tasks), *_departures(tasks, recipe.agent, recipe.rollout)]
    if recipe.tasks.tiers and len(tasks) < len(checkout.digests if checkout else ()):
        reasons.append(f"tasks.tiers = {list(recipe.tasks.tiers)} chose among the tasks")
    if any(task.metadata.get("source") == "shellcamp-curriculum" for task in tasks):
        reasons.append("the built-in curriculum is far easier than Terminal-Bench")
    if any(kind_of(task).on_server for task in tasks):
        reasons.append("an OpenEnv server graded them, by rules that cannot be checked from here")
    return (*reasons, *_substitutions(tasks, recipe.sandbox))


def _departures(tasks: Sequence[Task], agent: AgentSettings, rollout: RolloutSettings) -> Iterator[str]:
    cut: dict[str, list[Task]] = {}
    for task in tasks:
        timeout = agent.for_kind(task.kind).timeout
        if timeout and timeout < (task.limits.agent_seconds or float("inf")):
            cut.setdefault(f"had their time cut by agent.timeout = {timeout}", []).append(task)
    affected = {"cannot run here": [task for task in tasks if task.refusal], **cut}
    for what, some in affected.items():
        if some:
            yield f"{len(some)} of {len(tasks)} tasks {what}, such as {some[0].name}"
    if rollout.environment:
        yield f"rollout.environment = {rollout.environment!r} replaced the tasks' sandboxes and tests"


def _substitutions(tasks: Sequence[Task], sandbox: SandboxSettings) -> Iterator[str]:
    replaced: dict[str, list[str]] = {}
    for image in sorted({image for task in tasks if not task.refusal for image in task_entry(task).images}):
        if (substitute := substitute_for(image, sandbox.images)) and substitute != image:
            replaced.setdefault(substitute, []).append(image)
    for substitute, images in replaced.items():
        if len(images) > 3:  # A benchmark may have an image for each task.
            yield f"{len(images)} images, such as {images[0]}, were replaced by {substitute}"
        else:
            yield from (f"image {image} was replaced by {substitute}" for image in images)
