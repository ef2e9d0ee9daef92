"""The dry run: work out what a run would start, need and take. Nothing is downloaded, built or loaded.

`memory.py` and `hours.py` make the estimates, and `preflight.py` finds what this machine lacks.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.openenv import is_url
from shellcamp.core.task import Record
from shellcamp.evals.identity import stored_settings
from shellcamp.factory.sets.trainable import fit_to_train, refuse_canaries
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.loading import for_evaluation, for_teacher, teacher_servers
from shellcamp.recipe.published import departures
from shellcamp.rollout.runner import Runner
from shellcamp.runs.checks import check_recipe, check_teacher_exists, learning_rate_warnings
from shellcamp.runs.hours import HoursEstimate, estimate_hours
from shellcamp.runs.memory import CARD, learner_bytes, local_sampler_bytes, local_teacher_bytes, server_bytes
from shellcamp.runs.preflight import basic_shortfalls, gpus_by_machine, machine_shortfalls
from shellcamp.runs.shapes import Shape, context_of, find_shape
from shellcamp.runs.task_sets import (
    TaskSets,
    check_hint,
    check_sft_data,
    composed_sets,
    globs_of,
    limit_of,
    prepare_tasks,
    task_sources,
)
from shellcamp.tasks.benchmarks import find_benchmark, is_benchmark
from shellcamp.tasks.discover import OPENENV, load_set
from shellcamp.tasks.raw_sets import is_raw_set, read_raw_set
from shellcamp.tasks.selection import in_tiers, matching, require_matches
from shellcamp.tasks.sft_data import find_data

_SETS = ("train", "dev", "held_out", "unseen")


class Processes(Record):
    """The processes of one role in a run, such as the learner's ranks."""

    role: str
    count: int
    nodes: int
    gpus: int
    """The GPUs of all these processes together, apart from any that they share with the learner."""


class RunPlan(Record):
    """The result of `run --dry-run`."""

    stages: list[str]
    tasks: dict[str, int]
    """The number of tasks in each set."""
    skipped_tasks: int
    """How many training tasks cannot run."""
    sft_data: dict[str, Any] | None
    """How many conversations of `sft.data` were `read`, are `usable`, and were `dropped` for which reason."""
    processes: list[Processes]
    gpus: int
    parameters: int | None
    memory: dict[str, dict[str, int]] | None
    """The bytes on each GPU by role and use, as in `memory["learner"]["activations"]`.

    The roles are `learner`, `sampler` and perhaps `teacher`, and each has a `total`. It is None if the
    model's sizes are unknown.
    """
    tokens: dict[str, int]
    """Upper bounds on the tokens of an `episode`, an `evaluation`, an `rl_step` and all of `rl`.

    They leave out the further groups that RL rolls out in place of those whose rewards are all equal.
    """
    hours: HoursEstimate | None
    """How long the run would take on H100s. It is None on a CPU, and if the model's sizes are unknown."""
    not_honoured: list[str]
    """Where the recipe departs from the published training run that its key `follows` names."""
    warnings: list[str]
    """What is amiss in the recipe."""
    missing: list[str]
    """What this machine lacks for the run. It is not looked at if SLURM will choose the machines."""
    settings: dict[str, Any]
    changed_settings: dict[str, Any]
    """The settings that differ from their defaults."""


def plan(recipe: Recipe, *, scheduled: bool = False) -> RunPlan:
    """Check a recipe as `run` would, and plan its run. With `scheduled`, the hosts will come from SLURM."""
    check_recipe(recipe)
    check_teacher_exists(recipe)
    if recipe.sft:
        find_data(recipe.sft)
    stages = ["base", *(stage for stage in ("sft", "distill", "rl") if getattr(recipe, stage))]
    with closing(Runner(recipe)) as runner, tempfile.TemporaryDirectory() as folder:
        tasks, skipped, sets = _count_tasks(recipe, runner, Path(folder))
        check_hint(recipe, sets)
        sft_data = check_sft_data(recipe.sft, sets) if recipe.sft and recipe.sft.data else None
    shape = find_shape(recipe.model.name)
    processes = list(_processes(recipe))
    context = context_of(recipe, shape)
    memory = _memory(recipe, shape, context) if shape else None
    hours = None
    if shape and recipe.model.device != "cpu":
        conversations = sft_data["usable"] if sft_data else 0
        evaluated = _evaluated_rollouts(recipe, tasks)
        hours = estimate_hours(
            recipe, shape, context, tasks, evaluated=evaluated, conversations=conversations
        )
    settings = stored_settings(recipe)
    shortfalls = (
        [] if scheduled else [*basic_shortfalls(recipe), *machine_shortfalls(recipe, other_hosts=False)]
    )
    return RunPlan(
        stages=stages,
        tasks=tasks,
        skipped_tasks=skipped,
        sft_data=sft_data,
        processes=processes,
        gpus=sum(group.gpus for group in processes),
        parameters=shape.parameters if shape else None,
        memory=memory,
        tokens=_tokens(recipe, context, tasks),
        hours=hours,
        not_honoured=departures(recipe.follows, settings) if recipe.follows else [],
        warnings=list(_warnings(recipe, memory, scheduled=scheduled)),
        missing=[str(shortfall) for shortfall in shortfalls],
        settings=settings,
        changed_settings={key: value for key, value in settings.items() if not _is_default(key, value)},
    )


def _is_default(key: str, value: Any) -> bool:
    setting = find_setting(key)
    return value in (None, {}) if setting.is_table else bool(value == setting.default)


def _count_tasks(recipe: Recipe, runner: Runner, folder: Path) -> tuple[dict[str, int], int, TaskSets]:
    """Return the number of tasks in each set, the number of training tasks that cannot run, and the sets.

    The sets are empty if some of the tasks would have to be fetched, imported or composed.
    """
    tasks = recipe.tasks
    paths = [tasks.train, tasks.dev, tasks.held_out, *(path for _, path, _ in _further_sets(recipe))]
    has_raw_set = any(is_raw_set(mixed.path) for mixed in tasks.mix.values())
    if any(map(is_benchmark, paths)) or has_raw_set or composed_sets(recipe):
        return *_estimate_tasks(recipe, runner, folder), TaskSets((), (), (), (), skipped=0)
    sets = prepare_tasks(recipe, runner, folder, build=False)
    counts = {name: len(getattr(sets, name)) for name in _SETS}
    return counts | {name: len(sets.named[name]) for name in recipe.eval.sets}, sets.skipped, sets


def _further_sets(recipe: Recipe) -> list[tuple[str, str, int | None]]:
    """List the sources in `tasks.mix` and `eval.sets` as (the set that it counts for, source, own limit)."""
    training = [("train", mixed.path, mixed.limit) for mixed in recipe.tasks.mix.values()]
    return training + [(name, named.path, named.limit) for name, named in recipe.eval.sets.items()]


def _estimate_tasks(recipe: Recipe, runner: Runner, folder: Path) -> tuple[dict[str, int], int]:
    """Count a recipe's tasks without fetching a benchmark, importing a raw set or composing tasks.

    The counts are those of `_count_tasks`. A benchmark's manifest gives only the number of its tasks, so that
    count ignores any selection by name, tier or family.
    """
    tasks = recipe.tasks
    given_for_training = [tasks.train, *(mixed.path for mixed in tasks.mix.values())]
    counts = dict.fromkeys([*_SETS, *recipe.eval.sets], 0)
    skipped = 0
    uses: dict[str, str] = {}
    composed = {str(folder / name): count for name, (_, count) in composed_sets(recipe).items()}
    main_sets = [(name, path, None) for name, path in task_sources(recipe, folder, composes=False).items()]
    for name, path, own_limit in [*main_sets, *_further_sets(recipe)]:
        if not path:
            continue
        use = "held_out" if name in recipe.eval.sets else name
        other = uses.setdefault(path.lower() if is_benchmark(path) else path, use)
        if other != use and not (is_url(path) or path == OPENENV):  # A server has separate sets.
            raise InputError(f"{path!r} gives both the {other} and the {name} tasks; choose others for one")
        usable = refused = 0
        if path not in composed or Path(path).exists():  # Such a folder has only the families' tasks so far.
            check_fitness = name == "train" and path in given_for_training
            usable, refused = _count_source(path, name, runner, check_fitness)
        usable += composed.get(path, 0)
        held = round(usable * tasks.held_out_share) if path == tasks.train else 0
        for part, count in ((name, usable - held), ("held_out", held)):
            counts[part] += min(count, limit_of(recipe, part) or count, own_limit or count)
        if name == "train":
            skipped += refused
    return counts, skipped


def _count_source(source: str, name: str, runner: Runner, check_fitness: bool) -> tuple[int, int]:
    """Return how many tasks of one source of the set `name` can run, and how many cannot.

    With `check_fitness`, the source is checked as training data: tasks that the audit rules out are not
    counted, and a benchmark's do-not-train marker (its canary) is refused.
    """
    if is_benchmark(source):
        return find_benchmark(Path(source).expanduser()).tasks, 0
    recipe = runner.recipe
    if any(source == mixed.path for mixed in recipe.tasks.mix.values()) and is_raw_set(source):
        return len(read_raw_set(source).readable), 0
    tasks = load_set(source, recipe.tasks.openenv, "held_out" if name in recipe.eval.sets else name)
    if named := recipe.eval.sets.get(name):
        require_matches(tasks, named.select, source, f"eval.sets.{name}.select")
        runner = runner.with_agent(for_evaluation(recipe, name))
    tasks = in_tiers(matching(tasks, globs_of(recipe, name), source), recipe.tasks.tiers, source)
    if check_fitness:
        tasks = fit_to_train(tasks, recipe.tasks, source)
        refuse_canaries(tasks)
    tasks = runner.admit(tasks, build=False)
    refused = sum(bool(task.refusal) for task in tasks)
    return len(tasks) - refused, refused


def _processes(recipe: Recipe) -> Iterator[Processes]:
    learner, vllm = recipe.learner, recipe.vllm
    on_gpu = recipe.model.device != "cpu"
    ranks = learner.world_size
    yield Processes(role="learner ranks", count=ranks, nodes=learner.nodes, gpus=ranks if on_gpu else 0)
    if not vllm:
        yield Processes(role="local sampler", count=1, nodes=1, gpus=0)
    elif vllm.urls:
        yield Processes(role="vLLM servers, running already", count=len(vllm.urls), nodes=0, gpus=0)
    else:
        role = "vLLM servers"
        servers = vllm.servers * vllm.nodes
        gpus = servers * vllm.tensor_parallel
        if vllm.share_gpu:
            role = "vLLM servers, on the learner's GPUs"
            gpus = max(0, gpus - ranks)
        yield Processes(role=role, count=servers, nodes=vllm.nodes, gpus=gpus if on_gpu else 0)
    if own := teacher_servers(recipe):
        if own.urls:
            yield Processes(
                role="the teacher's vLLM servers, running already", count=len(own.urls), nodes=0, gpus=0
            )
        else:
            servers = own.servers * own.nodes
            gpus = servers * own.tensor_parallel if for_teacher(recipe).model.device != "cpu" else 0
            yield Processes(role="the teacher's vLLM servers", count=servers, nodes=own.nodes, gpus=gpus)
    role, nodes = ("sandboxes, on Ray", recipe.ray.nodes) if recipe.ray else ("sandboxes", 1)
    yield Processes(role=role, count=recipe.rollout.concurrency, nodes=nodes, gpus=0)


def _memory(recipe: Recipe, shape: Shape, context: int) -> dict[str, dict[str, int]]:
    if recipe.vllm:
        sampler = server_bytes(recipe, recipe.vllm, shape, context)
    else:
        sampler = local_sampler_bytes(recipe, shape)
    parts = {"learner": learner_bytes(recipe, shape, context), "sampler": sampler}
    if teacher := _teacher_memory(recipe):
        parts["teacher"] = teacher
    return {role: sizes | {"total": sum(sizes.values())} for role, sizes in parts.items()}


def _teacher_memory(recipe: Recipe) -> dict[str, int] | None:
    """Estimate what a teacher needs on each GPU, if it runs here as a model of its own with known sizes."""
    own = for_teacher(recipe)
    if not recipe.teacher or recipe.teacher.is_student or own.model.base_url:
        return None
    shape = find_shape(own.model.name)
    if not shape:
        return None
    if own.vllm:
        return server_bytes(own, own.vllm, shape, context_of(own, shape))
    return local_teacher_bytes(own, shape, attempts=recipe.distill is not None)


def _evaluated_rollouts(recipe: Recipe, tasks: dict[str, int]) -> int:
    """Count the rollouts with which each stage is evaluated."""
    evaluated = ("held_out", "unseen", *recipe.eval.sets)
    return sum(tasks[name] * for_evaluation(recipe, name).eval.attempts for name in evaluated)


def _tokens(recipe: Recipe, context: int, tasks: dict[str, int]) -> dict[str, int]:
    episodes = {"episode": 1, "evaluation": _evaluated_rollouts(recipe, tasks)}
    if rl := recipe.rl:
        episodes |= {"rl_step": rl.groups * rl.group_size, "rl": rl.groups * rl.group_size * rl.steps}
    return {name: count * context for name, count in episodes.items()}


def _warnings(recipe: Recipe, memory: dict[str, dict[str, int]] | None, *, scheduled: bool) -> Iterator[str]:
    """Yield the warnings about a recipe. With `scheduled`, SLURM's job lays out the hosts."""
    on_gpus = recipe.model.device != "cpu"
    if memory and on_gpus:
        yield from _memory_warnings(recipe, memory)
    yield from learning_rate_warnings(recipe)
    if on_gpus and not scheduled:
        yield from _host_warnings(recipe)


def _memory_warnings(recipe: Recipe, memory: dict[str, dict[str, int]]) -> Iterator[str]:
    """Yield a warning for each role that would not fit on its GPU."""
    vllm = recipe.vllm
    sampler = memory["sampler"]["total"]
    learner = memory["learner"]["total"]
    if not vllm:  # The local sampler shares the first rank's GPU.
        learner += sampler
    if "teacher" in memory and not teacher_servers(recipe):  # So does a teacher in this process.
        learner += memory["teacher"]["total"]
    if learner > CARD:
        yield (
            f"the learner needs about {learner / 1e9:.0f} GB, more than an 80 GB card; lower model.context, "
            "or use learner.activation_checkpointing, a LoRA or more ranks"
        )
    if vllm and not vllm.urls and sampler > vllm.gpu_memory * CARD:
        yield (
            f"a vLLM server needs about {sampler / 1e9:.0f} GB on each GPU, more than its share of an "
            "80 GB card; raise vllm.tensor_parallel or vllm.gpu_memory"
        )


def _host_warnings(recipe: Recipe) -> Iterator[str]:
    """Yield a warning for each role that has several nodes and no hosts, and for each crowded machine."""
    for name, table in (("learner", recipe.learner), ("vllm", recipe.vllm)):
        if table and table.nodes > 1 and not table.hosts:
            yield (
                f"{name}.nodes = {table.nodes} would all run on this machine; "
                f"set {name}.hosts, or write a job with --slurm"
            )
    most = recipe.cluster.gpus_per_node
    for machine, needed in gpus_by_machine(recipe).items():
        is_seen_to_fit = not machine.host and needed <= machine.gpu_count()
        if needed > most and not is_seen_to_fit:
            yield (
                f"{needed} GPUs would be used {machine.where}, more than cluster.gpus_per_node = {most}; "
                "use fewer learner.ranks and vllm.servers, or more hosts"
            )
