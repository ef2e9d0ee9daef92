"""Where a recipe departs from the published runs that it follows: TMax's, or prime-rl's on general-agent."""

from collections.abc import Mapping
from typing import Any

from shellcamp.recipe import Recipe
from shellcamp.store.runs import flatten

_NEVER = (
    "sequence parallelism 4: each rank holds whole episodes",
    "DeepSpeed ZeRO-3: FSDP2 shards the weights, gradients and optimizer",
    "no time limit on a training episode: it has rl.min_agent_seconds, a day by default",
    "prompts of at most 2,048 tokens: no task is left out for its length",
    "results over 4 steps old are dropped: lag is bounded when a group starts",
    "a sandbox that fails scores 0 (in v1.0): a fault of the host is an error, and is left out of its group",
    "the prompts, the tool's description and the error messages: the words are ours",
    "the model's whole context in evaluation: it has model.context and agent.max_tokens, as in training",
    "TMax's own copies of the models and the tasks: Qwen's models, and the tasks in Harbor's format",
)
_SETTINGS = {
    "model.context": 67584,
    "model.dtype": "bfloat16",
    "model.keep_thinking": True,
    "sampling.temperature": 1,
    "sampling.max_tokens": 16384,
    "agent.max_turns": 64,
    "agent.max_tokens": 65536,
    "agent.max_format_errors": 1,
    "agent.max_output": 10_000,
    "agent.command_timeout": 120,
    "rollout.concurrency": 512,
    "learner.lora_rank": 0,
    "learner.max_grad_norm": 1,
    "rl.steps": 500,
    "rl.groups": 8,
    "rl.group_size": 32,
    "rl.learning_rate": 1e-6,
    "rl.schedule": "constant",
    "rl.warmup": 0,
    "rl.loss": "dppo",
    "rl.divergence": 0.1,
    "rl.lag": 4,
    "rl.order": "even",
    "rl.flat_groups": "replace",
    "rl.unsubmitted": "zero",
    "rl.min_verifier_seconds": 600,
    "rl.length_penalty": 0,
    "rl.echo": 0,
    "eval.attempts": 5,
    "eval.agent.max_format_errors": 64,
    "eval.sampling.temperature": 0.7,
    "eval.sampling.top_p": 0.95,
}

_PRIME_NEVER = (
    "weight decay 0.01: there is none",
    "the RLM harness on IPython: the code agent, with our prompt, and agent.max_turns",
    "rollouts that span over max_off_policy_steps are dropped: a step waits for its rollouts, with rl.lag",
    "an exception in scoring is a 0: a fault of the host is an error, and is left out of its group",
)
_PRIME_SETTINGS = {
    "agent.name": "code",
    "sampling.temperature": 1,
    "learner.lora_rank": 0,
    "learner.max_grad_norm": 1,
    "rl.learning_rate": 1e-6,
    "rl.schedule": "constant",
    "rl.warmup": 0,
    "rl.loss": "prime",
    "rl.divergence": 0.2,
    "rl.lag": 1,
    "rl.flat_groups": "keep",
    "rl.length_penalty": 0,
    "rl.echo": 0,
    "tasks.held_out_share": 0,
}
_PRIME_KEYS = ("model.context", "rl.steps", "rl.groups", "rl.group_size", "tasks.tiers")
_PRIME_RUNS = {
    "Qwen/Qwen3-0.6B": (8192, 5, 4, 4, ()),
    "Qwen/Qwen3-4B-Instruct-2507": (32768, 200, 64, 8, ()),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": (32768, 400, 32, 16, (1, 2, 3, 4)),
}


def not_honoured(recipe: Recipe) -> list[str]:
    """Each as `what was published: what happens here`."""
    if recipe.rl and "general-agent" in recipe.tasks.train and (run := _PRIME_RUNS.get(recipe.model.name)):
        parallel = ["context parallelism 2: each rank holds whole episodes"] * (run[0] > 8192)
        own = dict(zip(_PRIME_KEYS, run, strict=True))
        return [*parallel, *_PRIME_NEVER, *_changed(recipe, _PRIME_SETTINGS | own)]
    if recipe.agent.name != "tmax" or not recipe.rl:
        return []
    changed = _changed(recipe, _SETTINGS)
    if recipe.rl.tampered == "zero":
        changed.append("the verifier alone decides: with rl.tampered = zero, tampering with it scores 0")
    return [*_NEVER, *changed]


def _changed(recipe: Recipe, published: Mapping[str, Any]) -> list[str]:
    ours = flatten(recipe.model_dump())
    return [
        f"{key} = {value}: this recipe has {ours[key]}"
        for key, value in published.items()
        if ours.get(key) not in (value, None)
    ]
