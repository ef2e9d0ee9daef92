"""A dry run's plan, for people."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from shellcamp.cli.printing import print_table, say

if TYPE_CHECKING:
    from shellcamp.runs.plan import Plan

_BOUNDS = {"episode": "an episode", "evaluation": "an evaluation", "rl_step": "an RL step", "rl": "all of RL"}


def print_plan(plan: Plan) -> None:
    print_table(("key", "value"), [(key, json.dumps(value)) for key, value in plan.settings.items()])
    say("")
    say(f"Stages: {', '.join(plan.stages)}")
    counts = ", ".join(f"{name} {count}" for name, count in plan.tasks.items())
    say(f"Tasks: {counts}, skipped {plan.skipped_tasks}")
    say("Tokens, at most: " + ", ".join(f"{count:,} in {_BOUNDS[key]}" for key, count in plan.tokens.items()))
    say("")
    rows = [(each.role, each.count, each.nodes or "", each.gpus) for each in plan.processes]
    print_table(("processes", "count", "nodes", "GPUs"), rows)
    cpu = plan.gpus and plan.settings["model.device"] == "auto" and plan.settings.get("vllm", "") is None
    say(f"GPUs: {plan.gpus}" + (", or the CPU if there is none" if cpu else ""))
    if plan.memory is None:
        say("Memory: unknown, since no config.json on this machine gives the model's shape")
    for role, sizes in (plan.memory or {}).items():
        parts = [f"{key.replace('_', ' ')} {size / 1e9:.1f}" for key, size in sizes.items() if key != "total"]
        say(f"Memory of the {role}, on each device: about {sizes['total'] / 1e9:.1f} GB ({', '.join(parts)})")
    if plan.not_honoured:
        say("")
        say("Published settings that are not honoured:")
    for setting in plan.not_honoured:
        say(f"- {setting}")
