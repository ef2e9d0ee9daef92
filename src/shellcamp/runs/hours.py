"""Estimate how many hours a run takes on H100s, from its settings and its model's shape alone.

Nothing here is measured. The estimate rests on a few assumptions, which it lists, so that a reader who knows
better can scale it. The learner is taken to be bound by arithmetic, and sampling by the GPU's memory, from
which each new token reads the weights and the cache of every episode under way.
"""

import math
from dataclasses import dataclass

from shellcamp.core.task import Record
from shellcamp.recipe import Recipe, RlSettings
from shellcamp.recipe.loading import for_teacher
from shellcamp.runs.memory import bytes_per_number
from shellcamp.runs.shapes import Shape, find_shape

_PEAK_FLOPS = 989e12
"""The operations per second of an H100 SXM, on dense matrices in bfloat16."""
_PEAK_FLOAT32_FLOPS = 67e12
_SHARE_OF_PEAK = 0.36
_BANDWIDTH = 3.35e12
"""The bytes per second of its memory."""
_SHARE_OF_BANDWIDTH = 0.5
_LEAST_TOKEN_SECONDS = 0.01
_TURN_SECONDS = 5
_SHARE_WITH_SIGNAL = 0.5
_HOUR = 3600


class HoursEstimate(Record):
    """How long a run is expected to take."""

    total: float
    parts: dict[str, float]
    """The hours of each stage that trains, and under `evaluations` those of all evaluations."""
    assumptions: list[str]


@dataclass(frozen=True)
class _Episode:
    """The episode that the estimate takes as typical."""

    tokens: int
    sampled_tokens: int
    turns: int
    turn_seconds: float
    """How long a turn's command takes."""


def estimate_hours(
    recipe: Recipe, shape: Shape, context: int, tasks: dict[str, int], *, evaluated: int, conversations: int
) -> HoursEstimate:
    """Estimate a run's hours.

    `tasks` has the size of each set, `evaluated` is the number of rollouts in a stage's evaluation, and
    `conversations` is the number that `sft.data` gives.
    """
    episode = _typical_episode(recipe, context)
    rolling = _rollout_seconds(recipe, shape, episode)
    learning = _learning_seconds(recipe, shape, episode)
    slots = recipe.rollout.concurrency
    assumptions = _assumptions(recipe, episode, rolling)
    seconds = {}
    if sft := recipe.sft:
        examples = min(sft.demonstrations + conversations, sft.max_examples or math.inf)
        seconds["sft"] = sft.epochs * examples * learning
    if distill := recipe.distill:
        teacher = for_teacher(recipe)
        teacher_shape = find_shape(teacher.model.name)
        attempting = _rollout_seconds(teacher, teacher_shape or shape, episode)
        attempted = min(distill.tasks, tasks["train"])
        attempts = math.ceil(attempted * distill.attempts / slots) * attempting
        kept = attempted * min(distill.per_task, distill.attempts)
        seconds["distill"] = attempts + distill.epochs * kept * learning
        assumptions.append("distillation uses all its attempts, and keeps distill.per_task on every task")
        if not teacher_shape:
            assumptions.append("the teacher, whose shape is unknown, is as large as the model")
    evaluations = (1 + len(seconds) + bool(recipe.rl)) * math.ceil(evaluated / slots)
    if rl := recipe.rl:
        step, assumption = _rl_step(rl, slots, rolling, learning)
        seconds["rl"] = rl.steps * step
        assumptions.append(assumption)
        if rl.eval_every:
            evaluations += rl.steps // rl.eval_every * math.ceil(tasks["dev"] * recipe.eval.attempts / slots)
    seconds["evaluations"] = evaluations * rolling
    assumptions.append(
        "images, start-up, reading prompts, scoring by a teacher and moving weights take no time"
    )
    parts = {name: value / _HOUR for name, value in seconds.items()}
    return HoursEstimate(total=sum(parts.values()), parts=parts, assumptions=assumptions)


def _typical_episode(recipe: Recipe, context: int) -> _Episode:
    agent = recipe.agent
    tokens = math.ceil(context / 2)
    turns = math.ceil(agent.max_turns / 2)
    sampled = min(tokens // 2, turns * recipe.sampling.max_tokens, agent.max_tokens or tokens)
    return _Episode(tokens, sampled, turns, min(_TURN_SECONDS, agent.command_timeout))


def _peak_flops(recipe: Recipe) -> float:
    return _PEAK_FLOAT32_FLOPS if recipe.model.dtype == "float32" else _PEAK_FLOPS


def _learning_seconds(recipe: Recipe, shape: Shape, episode: _Episode) -> float:
    """Return the time in which all ranks together learn from one episode."""
    # A weight costs 2 operations forward and 4 backward, of which a frozen one needs only 2.
    per_weight = 4 if recipe.learner.lora_rank else 6
    # A token attends to half the episode on average, in two products, forward and twice backward.
    attention = 6 * shape.attention_layers * shape.query_width * episode.tokens
    operations = episode.tokens * (per_weight * shape.active_parameters + attention)
    return operations / (_SHARE_OF_PEAK * _peak_flops(recipe) * recipe.learner.world_size)


def _rollout_seconds(recipe: Recipe, shape: Shape, episode: _Episode) -> float:
    """Return how long one episode takes while `rollout.concurrency` of them are under way."""
    servers = gpus_per_server = 1
    if vllm := recipe.vllm:
        servers = len(vllm.urls) or vllm.servers * vllm.nodes
        gpus_per_server = vllm.tensor_parallel
    episodes_per_server = math.ceil(recipe.rollout.concurrency / servers)
    cached = episodes_per_server * shape.cached * episode.tokens / 2
    read = bytes_per_number(recipe) * (shape.parameters + cached)
    token_seconds = max(_LEAST_TOKEN_SECONDS, read / (_SHARE_OF_BANDWIDTH * _BANDWIDTH * gpus_per_server))
    return episode.sampled_tokens * token_seconds + episode.turns * episode.turn_seconds


def _rl_step(rl: RlSettings, slots: int, rolling: float, learning: float) -> tuple[float, str]:
    """Return the seconds of one step of RL, and what was assumed about it."""
    replaces = rl.flat_groups == "replace" and not rl.distills_at(rl.steps)
    groups = min(rl.groups / _SHARE_WITH_SIGNAL, rl.max_groups) if replaces else rl.groups
    episodes = round(groups * rl.group_size)
    # The lag bounds how many steps' episodes can be under way, however many slots there are.
    sampling = rolling * max(episodes / slots, 1 / (1 + rl.lag))
    training = rl.groups * rl.group_size * learning
    signal = f"{_SHARE_WITH_SIGNAL:.0%} of the groups have signal, so " if replaces else ""
    assumption = (
        f"{signal}a step of RL rolls out {episodes:,} episodes in {_duration(sampling)}, "
        f"and {'meanwhile' if rl.lag else 'then'} learns for {_duration(training)}"
    )
    return max(sampling, training) if rl.lag else sampling + training, assumption


def _assumptions(recipe: Recipe, episode: _Episode, rolling: float) -> list[str]:
    """List what is assumed for every stage."""
    may_use_cpu = recipe.model.device == "auto" and not recipe.vllm
    return [
        *(["the run finds a GPU; on a CPU it takes many times as long"] if may_use_cpu else []),
        f"each GPU is an H100, and the learner reaches {_SHARE_OF_PEAK:.0%} of its peak of "
        f"{_peak_flops(recipe) / 1e12:.0f} TFLOPS",
        f"an episode fills half of the context, {episode.tokens:,} tokens, of which the model writes "
        f"{episode.sampled_tokens:,}",
        f"it takes half of agent.max_turns, {episode.turns} turns, and each turn's command "
        f"{episode.turn_seconds:g} s",
        f"sampling reads weights and cache at {_SHARE_OF_BANDWIDTH:.0%} of {_BANDWIDTH / 1e12} TB/s, "
        f"and takes at least {_LEAST_TOKEN_SECONDS * 1000:.0f} ms for a token",
        f"so an episode takes {_duration(rolling)}, and {recipe.rollout.concurrency} run at once",
    ]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds / 60:.1f} minutes"
