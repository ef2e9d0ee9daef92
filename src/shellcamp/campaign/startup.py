"""The checks at each start of a campaign, before any trial runs.

A campaign runs training trials towards a goal, and may be stopped and started again many times. Its memory is
a journal in its folder, which holds its settings and trials. `loop.py` calls these functions in order:

1. `check_size` asks whether the model is small enough for the goal.
2. `open_memory` asks whether the settings still fit the results in the folder.
3. `host_blockers` asks whether this host can train at all.
4. `assign_gate_tasks` finds the tasks of each gate.

A gate is a hurdle that a trained checkpoint must clear: the development tasks, the held-out tasks, and then
the goal's benchmark. The first two are called proxies, since they stand in for the benchmark. A blocker is a
record of something that the campaign lacks, such as a GPU, with advice for the user. The argument `space`
holds the campaign's own settings (`space.campaign`) and the recipe that its trials start from (`space.base`).
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shellcamp.campaign import gate_tasks
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import Campaign
from shellcamp.campaign.trial_runner import TITLES, TrialRunner
from shellcamp.core.addresses import public_url
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.task import Container, Task
from shellcamp.core.trials import Blocker, GateName
from shellcamp.evals.identity import model_identity, stored_settings
from shellcamp.evals.model import settle_dtype
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import find_setting, flatten
from shellcamp.recipe.section import Flag
from shellcamp.runs import preflight
from shellcamp.runs.shapes import find_shape
from shellcamp.runs.unused_keys import refuse_unused_keys
from shellcamp.sandbox.backend import Backend
from shellcamp.store.campaigns import MEMORY, CampaignMemory
from shellcamp.store.folder import ResumableFolder
from shellcamp.tasks.benchmarks import find_benchmark
from shellcamp.tasks.held_out import refuse_held_out

logger = logging.getLogger(__name__)
_RECIPE_PREFIX = "recipe."
"""The memory stores the recipe's keys with this prefix, beside the campaign's own."""


def check_size(space: SearchSpace) -> None:
    """Raise InputError if the model has more parameters than `goal.model_size` allows.

    A model whose size cannot be found yet, such as one that has not been downloaded, is let through.
    `TrialRunner.try_for_goal` checks the size again before it runs the benchmark.
    """
    name = space.base.model.name
    most = space.campaign.goal.model_size
    shape = find_shape(name)
    if shape and shape.parameters > most:
        raise InputError(
            f"{name} has {shape.parameters:,} parameters, and goal.model_size is {most:,}; change one"
        )


def has_begun(out: Path) -> bool:
    """Tell whether a campaign has been started in the folder `out`."""
    return ResumableFolder(out, MEMORY).has_begun()


def with_precision(space: SearchSpace, out: Path) -> SearchSpace:
    """Give all trials the precision that the campaign in `out` began in, or will begin in."""
    memory = CampaignMemory(out) if has_begun(out) else None
    stored = memory.settings if memory and memory.best else {}  # Until then, nothing has been scored.
    try:
        dtype = settle_dtype(space.base, stored.get(f"{_RECIPE_PREFIX}model.dtype"))
    except ShellcampError:  # Torch is missing, which `host_blockers` reports.
        return space
    if dtype == space.base.model.dtype:
        return space
    overrides = {**space.campaign.set, "model.dtype": dtype}
    return SearchSpace(space.campaign.model_copy(update={"set": overrides}))


def open_memory(space: SearchSpace, out: Path) -> CampaignMemory:
    """Open the memory in the campaign's folder `out`, check the present settings, and record them in it."""
    memory = check_memory(space, out)
    settings = _settings_to_store(space)
    if settings != memory.settings:
        memory.record("settings", settings=settings, goal=str(space.campaign.goal))
    return memory


def check_memory(space: SearchSpace, out: Path) -> CampaignMemory:
    """Read the memory in the campaign's folder `out`, and check that the present settings fit it.

    Once the base model has been scored, a change to the goal or to how checkpoints are evaluated raises
    InputError, since old and new scores could not be compared. A recipe key that no trial would read is
    refused too, unless the folder was begun with that key.
    """
    folder = ResumableFolder(out, MEMORY)
    is_resumed = folder.has_begun()
    memory = CampaignMemory(out)
    settings = _settings_to_store(space)

    def was_begun_with(key: str) -> bool:
        """Tell whether the memory holds a recipe key with its present value and its present `[vary]` list."""
        places = (_RECIPE_PREFIX + key, f"vary.{key}")
        return is_resumed and all(memory.settings.get(place) == settings.get(place) for place in places)

    def decides_scores(key: str) -> bool:
        """Tell whether a change to this recipe key would make new scores incomparable with stored ones."""
        setting = find_setting(key)
        # EVALUATED marks a key that can affect a score. `is_fixed` means that it may not change on resuming.
        # Sandbox keys are exempt, so that a campaign can move to a host that can run its benchmark.
        is_guarded = setting.has(Flag.EVALUATED) and setting.is_fixed() and not key.startswith("sandbox.")
        return is_guarded and space.may_read(key)

    refuse_unused_keys(space.unused_keys(), was_begun_with)
    if memory.best:  # There is a best trial as soon as the base model has been scored.
        old_own, old_recipe = _split(memory.settings)
        own, recipe = _split(settings)
        folder.check_settings(old_own, own, lambda key: find_setting(key, Campaign).is_fixed(), Campaign)
        folder.check_settings(old_recipe, recipe, decides_scores)
    return memory


def _split(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split stored settings into the campaign's own and its recipe's, whose keys lose their prefix."""
    own = {key: value for key, value in settings.items() if not key.startswith(_RECIPE_PREFIX)}
    return own, {key.removeprefix(_RECIPE_PREFIX): value for key, value in settings.items() if key not in own}


def _settings_to_store(space: SearchSpace) -> dict[str, Any]:
    """Return the campaign's and the recipe's settings by dotted key, without credentials.

    An example is `{"goal.threshold": 0.4, "recipe.rl.steps": 20, ...}`. The campaign's `[set]` is not stored
    by itself, since its values have been applied to the recipe.
    """
    own = flatten(space.campaign.model_dump(mode="json", exclude={"set"}))
    own["planner.base_url"] = public_url(space.campaign.planner.base_url)
    recipe = stored_settings(space.base) | model_identity(space.base.model.name)
    return own | {_RECIPE_PREFIX + key: value for key, value in recipe.items()}


def host_blockers(space: SearchSpace) -> Iterator[Blocker]:
    """Yield a blocker for each thing that training needs and this host lacks.

    The checks are those of a run, and then a pull of the images that the campaign lists. They fetch no task
    and no weights.
    """
    recipe = space.base
    shortfalls = [
        *preflight.basic_shortfalls(recipe),
        *preflight.machine_shortfalls(recipe, other_hosts=True),
    ]
    for shortfall in shortfalls:
        lacks_named_gpu = shortfall.name == preflight.GPU and recipe.model.device.startswith("cuda")
        if shortfall.stops_run or lacks_named_gpu:
            yield Blocker(name=shortfall.name, reason=shortfall.reason, action=shortfall.action)
        else:
            logger.warning("%s", shortfall)
    # On Ray the sandboxes run on other machines, so this host needs no images.
    builds_here = not recipe.ray and not any(shortfall.name == "sandbox" for shortfall in shortfalls)
    if builds_here and (problem := _registry_problem(recipe, space.campaign.images)):
        action = "start the campaign where a container registry answers, with sandbox.pull on"
        yield Blocker(name="registry", reason=problem, action=action)


def _registry_problem(recipe: Recipe, images: tuple[str, ...]) -> str | None:
    """Pull the images in turn. Return the error of the first that fails, or None if all are there."""
    for image in images:
        try:
            Backend(recipe.sandbox).prepare(Container(image=image))
        except InputError as error:
            # The advice to use a substitute image is cut off: a score on one cannot meet the goal.
            return str(error).partition("; pass --image")[0]
    return None


def assign_gate_tasks(runner: TrialRunner) -> None:
    """Fill in `runner.gate_tasks`, and record a blocker in the runner for each gate that cannot be used.

    The campaign can go on without held-out tasks or without its benchmark, but not without development tasks.
    InputError is raised if a task belongs to two gates.
    """
    space = runner.space
    folder = runner.memory.folder / "tasks"
    dev = _assign_tasks(runner, "dev", gate_tasks.dev_source(space, folder))
    held_out: list[Task] = []
    if source := gate_tasks.held_out_source(space, folder):
        held_out = _assign_tasks(runner, "held_out", source)
    elif "held_out" in runner.memory.digests:
        raise InputError("the campaign had held-out tasks, and now has none; set gates.held_out.tasks")
    else:
        runner.block("held_out", "the campaign names none")
    refuse_held_out(dev, "development", held_out)
    if not space.campaign.gates.benchmark.enabled:
        action = "set gates.benchmark.enabled = true, on a host that can fetch its tasks and images"
        runner.block("benchmark", "the campaign leaves it out", action)
        return
    source = gate_tasks.benchmark_source(space)
    # An unknown name raises InputError here, outside the `try`, and so stops the campaign. A known benchmark
    # whose tasks cannot be loaded only blocks its own gate, and the trials go on.
    find_benchmark(Path(source.path).expanduser())
    try:
        benchmark = source.load(space)
    except ShellcampError as error:
        runner.block("benchmark", error)
        return
    refuse_held_out(dev + held_out, "proxy", benchmark)
    runner.gate_tasks["benchmark"] = source


def _assign_tasks(runner: TrialRunner, gate: GateName, source: gate_tasks.GateTasks) -> list[Task]:
    """Load a gate's tasks from `source`, enter the source in `runner.gate_tasks`, and return the tasks.

    The memory keeps a digest of the tasks. If they have changed after a trial was scored on them, InputError
    is raised.
    """
    memory = runner.memory
    tasks = source.load(runner.space)
    digest = gate_tasks.digest(tasks, source)
    if memory.digests.get(gate) != digest:
        if any(trial.gate(gate) for trial in memory.trials):
            raise InputError(
                f"{memory.folder}: the {TITLES[gate]} ({source.path}) have changed since they were scored, "
                "or their set's settings have; put them as they were, or pick another --out"
            )
        memory.record("tasks", gate=gate, digest=digest)
    runner.gate_tasks[gate] = source
    return tasks
