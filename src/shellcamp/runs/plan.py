"""`run --dry-run`: what a run would start and need. Nothing is downloaded, built or loaded."""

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
from shellcamp.recipe.loading import for_evaluation
from shellcamp.recipe.published import departures
from shellcamp.rollout.runner import Runner
from shellcamp.runs import gpu_memory
from shellcamp.runs.checks import check_recipe
from shellcamp.runs.shapes import Shape, find_shape
from shellcamp.runs.task_sets import globs_of, limit_of, prepare_tasks, task_sources
from shellcamp.tasks.benchmarks import find_benchmark, is_benchmark
from shellcamp.tasks.discover import OPENENV, load_set
from shellcamp.tasks.selection import in_tiers, matching, require_matches
from shellcamp.tasks.sft_data import find_data

_SETS = ("train", "dev", "held_out", "unseen")


class Processes(Record):
    role: str
    count: int
    nodes: int
    gpus: int
    """In all. Those that it shares with the learner are not counted again."""


class RunPlan(Record):
    stages: list[str]
    tasks: dict[str, int]
    skipped_tasks: int
    processes: list[Processes]
    gpus: int
    parameters: int | None
    memory: dict[str, dict[str, int]] | None
    """Bytes on each GPU of the learner and of the sampler. None if the model's shape is unknown."""
    tokens: dict[str, int]
    """Upper bounds, without the groups that RL replaces."""
    not_honoured: list[str]
    warnings: list[str]
    settings: dict[str, Any]


def plan(recipe: Recipe, *, scheduled: bool = False) -> RunPlan:
    """With `scheduled`, the hosts will come from SLURM."""
    check_recipe(recipe)
    if recipe.sft:
        find_data(recipe.sft)
    stages = ["base", *(stage for stage in ("sft", "distill", "rl") if getattr(recipe, stage))]
    with closing(Runner(recipe)) as runner, tempfile.TemporaryDirectory() as folder:
        tasks, skipped = _count_tasks(recipe, runner, Path(folder))
    shape, processes = find_shape(recipe.model.name), list(_processes(recipe))
    context = _context(recipe, shape)
    needs = _memory(recipe, shape, context) if shape else None
    warnings = [*_too_large(recipe, needs), *(() if scheduled else _crowded(recipe))]
    settings = stored_settings(recipe)
    return RunPlan(
        stages=stages,
        tasks=tasks,
        skipped_tasks=skipped,
        processes=processes,
        gpus=sum(each.gpus for each in processes),
        parameters=shape.parameters if shape else None,
        memory=needs,
        tokens=_tokens(recipe, context, tasks),
        not_honoured=departures(recipe.follows, settings) if recipe.follows else [],
        warnings=warnings if recipe.model.device != "cpu" else [],
        settings=settings,
    )


def _count_tasks(recipe: Recipe, runner: Runner, folder: Path) -> tuple[dict[str, int], int]:
    """And how many training tasks cannot run. A benchmark is only counted, from its manifest.

    That knows no names, tiers or families, so its count is before any of them chooses.
    """
    tasks, named = recipe.tasks, recipe.eval.sets
    mixed = [mixed.path for mixed in tasks.mix.values()]
    others = [*(("train", path) for path in mixed), *((name, named[name].path) for name in named)]
    if not any(map(is_benchmark, (tasks.train, tasks.dev, tasks.held_out, *(path for _, path in others)))):
        sets = prepare_tasks(recipe, runner, folder, build=False)
        counts = {name: len(getattr(sets, name)) for name in _SETS}
        return counts | {name: len(sets.named[name]) for name in named}, sets.skipped
    counts, skipped, uses = dict.fromkeys([*_SETS, *named], 0), 0, dict[str, str]()
    for name, path in [*task_sources(recipe, folder).items(), *others]:
        if not path:
            continue
        use = "held_out" if name in named else name
        other = uses.setdefault(path.lower() if is_benchmark(path) else path, use)
        if other != use and not (is_url(path) or path == OPENENV):  # A server has a set for each.
            raise InputError(f"{path!r} gives both the {other} and the {name} tasks; choose others for one")
        trained = name == "train" and path in (tasks.train, *mixed)
        usable, refused = _count(path, name, runner, trained)
        held = round(usable * tasks.held_out_share) if path == tasks.train else 0
        for part, count in ((name, usable - held), ("held_out", held)):
            counts[part] += min(count, limit_of(recipe, part) or count)
        skipped += refused if name == "train" else 0
    return counts, skipped


def _count(source: str, name: str, runner: Runner, trained: bool) -> tuple[int, int]:
    if is_benchmark(source):
        return find_benchmark(Path(source).expanduser()).tasks, 0
    recipe = runner.recipe
    tasks = load_set(source, recipe.tasks.openenv, "held_out" if name in recipe.eval.sets else name)
    if named := recipe.eval.sets.get(name):
        require_matches(tasks, named.select, source, f"eval.sets.{name}.select")
        runner = runner.with_agent(for_evaluation(recipe, name))
    tasks = in_tiers(matching(tasks, globs_of(recipe, name), source), recipe.tasks.tiers, source)
    if trained:
        tasks = fit_to_train(tasks, recipe.tasks, source)
        refuse_canaries(tasks)
    tasks = runner.admit(tasks, build=False)
    refused = sum(bool(task.refusal) for task in tasks)
    return len(tasks) - refused, refused


def _context(recipe: Recipe, shape: Shape | None) -> int:
    model, longest = recipe.model, shape.max_position_embeddings if shape else None
    if model.context and longest and model.context > longest:
        raise InputError(
            f"model.context = {model.context}, but {model.name} takes at most {longest}; lower it"
        )
    return model.context or min(longest or 32768, 32768)


def _processes(recipe: Recipe) -> Iterator[Processes]:
    learner, vllm, on_gpu = recipe.learner, recipe.vllm, recipe.model.device != "cpu"
    ranks = learner.world_size
    yield Processes(role="learner ranks", count=ranks, nodes=learner.nodes, gpus=ranks * on_gpu)
    if not vllm:
        yield Processes(role="local sampler", count=1, nodes=1, gpus=0)
    elif vllm.urls:
        yield Processes(role="vLLM servers, running already", count=len(vllm.urls), nodes=0, gpus=0)
    else:
        servers = vllm.servers * vllm.nodes
        gpus = max(0, servers * vllm.tensor_parallel - ranks * vllm.share_gpu) * on_gpu
        role = "vLLM servers, on the learner's GPUs" if vllm.share_gpu else "vLLM servers"
        yield Processes(role=role, count=servers, nodes=vllm.nodes, gpus=gpus)
    role, nodes = ("sandboxes, on Ray", recipe.ray.nodes) if recipe.ray else ("sandboxes", 1)
    yield Processes(role=role, count=recipe.rollout.concurrency, nodes=nodes, gpus=0)


def _memory(recipe: Recipe, shape: Shape, context: int) -> dict[str, dict[str, int]]:
    parts = {
        "learner": gpu_memory.learner_bytes(recipe, shape, context),
        "sampler": gpu_memory.server_bytes(recipe, recipe.vllm, shape, context)
        if recipe.vllm
        else gpu_memory.local_sampler_bytes(recipe, shape),
    }
    return {role: sizes | {"total": sum(sizes.values())} for role, sizes in parts.items()}


def _tokens(recipe: Recipe, context: int, tasks: dict[str, int]) -> dict[str, int]:
    evaluated = ("held_out", "unseen", *recipe.eval.sets)
    rollouts = sum(tasks[name] * for_evaluation(recipe, name).eval.attempts for name in evaluated)
    episodes = {"episode": 1, "evaluation": rollouts}
    if rl := recipe.rl:
        episodes |= {"rl_step": rl.groups * rl.group_size, "rl": rl.groups * rl.group_size * rl.steps}
    return {name: count * context for name, count in episodes.items()}


def _too_large(recipe: Recipe, needs: dict[str, dict[str, int]] | None) -> Iterator[str]:
    if not needs:
        return
    learner, sampler, vllm = needs["learner"]["total"], needs["sampler"]["total"], recipe.vllm
    if (total := learner + (0 if vllm else sampler)) > gpu_memory.CARD:
        yield (
            f"the learner needs about {total / 1e9:.0f} GB, more than an 80 GB card; lower model.context, "
            "or use learner.activation_checkpointing, a LoRA or more ranks"
        )
    if vllm and not vllm.urls and sampler > vllm.gpu_memory * gpu_memory.CARD:
        yield (
            f"a vLLM server needs about {sampler / 1e9:.0f} GB on each GPU, more than its share of an "
            "80 GB card; raise vllm.tensor_parallel or vllm.gpu_memory"
        )


def _crowded(recipe: Recipe) -> Iterator[str]:
    for name, table in (("learner", recipe.learner), ("vllm", recipe.vllm)):
        if table and table.nodes > 1 and not table.hosts:
            yield (
                f"{name}.nodes = {table.nodes} would all run on this machine; "
                f"set {name}.hosts, or write a job with --slurm"
            )
