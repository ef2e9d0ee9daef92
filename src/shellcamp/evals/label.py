"""Find the reasons why a score cannot be quoted as a benchmark's own, and so is labelled `proxy`.

A score without any such reason is labelled `benchmark`. The reasons here are known before any rollout runs.
`contamination.py` adds those that lie in the model's training, and `results.py` those that lie in rollouts.
"""

from collections.abc import Iterator, Sequence

from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.recipe import AgentSettings, Recipe, RolloutSettings, SandboxSettings
from shellcamp.sandbox.images.substitutes import substitute_for
from shellcamp.tasks.checkouts import Checkout

_MOST_IMAGES_NAMED = 3


def label_reasons(tasks: Sequence[Task], recipe: Recipe, checkout: Checkout | None) -> tuple[str, ...]:
    """Return the reasons that lie in the tasks and the settings. `checkout` is the tasks' benchmark."""
    if checkout:
        reasons = [*checkout.differences(tasks), *_departures(tasks, recipe.agent, recipe.rollout)]
        if recipe.tasks.tiers and len(tasks) < len(checkout.digests):
            reasons.append(f"tasks.tiers = {list(recipe.tasks.tiers)} chose among the tasks")
    else:
        reasons = ["the tasks are not a whole named benchmark"]
    if any(task.metadata.get("source") == "shellcamp-curriculum" for task in tasks):
        reasons.append("the built-in curriculum is far easier than Terminal-Bench")
    if any(kind_of(task).on_server for task in tasks):
        reasons.append("an OpenEnv server graded them, by rules that cannot be checked from here")
    return (*reasons, *_substitutions(tasks, recipe.sandbox))


def _departures(tasks: Sequence[Task], agent: AgentSettings, rollout: RolloutSettings) -> Iterator[str]:
    """Yield the ways in which a benchmark's tasks do not run as the benchmark would run them."""
    affected = {"cannot run here": [task for task in tasks if task.refusal]}
    for task in tasks:
        timeout = agent.for_kind(task.kind).timeout
        if timeout and timeout < (task.limits.agent_seconds or float("inf")):
            affected.setdefault(f"had their time cut by agent.timeout = {timeout}", []).append(task)
    for what, members in affected.items():
        if members:
            yield f"{len(members)} of {len(tasks)} tasks {what}, such as {members[0].name}"
    if rollout.environment:
        yield f"rollout.environment = {rollout.environment!r} replaced the tasks' sandboxes and tests"


def _substitutions(tasks: Sequence[Task], sandbox: SandboxSettings) -> Iterator[str]:
    """Yield a reason for each image of the tasks that runs on a substitute."""
    named: set[str] = set()
    for task in tasks:
        if not task.refusal:
            named.update(task.images)
    replaced: dict[str, list[str]] = {}
    for image in sorted(named):
        substitute = substitute_for(image, sandbox.images)
        if substitute and substitute != image:
            replaced.setdefault(substitute, []).append(image)
    for substitute, images in replaced.items():
        if len(images) > _MOST_IMAGES_NAMED:  # A benchmark may have an image for each task.
            yield f"{len(images)} images, such as {images[0]}, were replaced by {substitute}"
        else:
            yield from (f"image {image} was replaced by {substitute}" for image in images)
