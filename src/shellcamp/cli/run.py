"""`shellcamp run`, and the plan that it prints for `--dry-run` and `--slurm`."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import GradingOptions, Json, file_or_shipped
from shellcamp.cli.printing import note, print_result, print_table, say
from shellcamp.cli.progress import show_progress
from shellcamp.cli.scores import print_outcome

if TYPE_CHECKING:
    from shellcamp.runs.plan import RunPlan

_TOKEN_SCOPES = {
    "episode": "an episode",
    "evaluation": "an evaluation",
    "rl_step": "an RL step",
    "rl": "all of RL",
}


@dataclass(kw_only=True)
class RunOptions(GradingOptions):
    """The options that build a run's recipe. It is named by a required argument, and not by `--recipe`."""

    recipe: Annotated[str, Argument(metavar="RECIPE", help=file_or_shipped("recipe"))] = field()


def run(
    *,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder. Default: runs/RECIPE.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the recipe and print the plan.")] = False,
    smoke: Annotated[bool, Option("--smoke", help="Two steps of every stage.")] = False,
    slurm: Annotated[Path | None, Option(metavar="FILE", help="Only write a script for sbatch.")] = None,
    options: RunOptions,
    as_json: Json = False,
) -> None:
    """Train and gate a model. It resumes."""
    from shellcamp.runs.command import run_or_plan
    from shellcamp.runs.outcome import Outcome

    overrides = options.overrides()
    with show_progress() as progress:
        result = run_or_plan(
            options.recipe, overrides, out, smoke=smoke, dry_run=dry_run, slurm=slurm, progress=progress
        )
    if isinstance(result, Outcome):
        print_result(result, print_outcome, as_json)
        return
    print_result(result, _print_plan, as_json)
    for warning in (*result.warnings, *result.missing):
        note(f"warning: {warning}")
    if slurm and not dry_run:
        note(f"To start or resume the run: sbatch {shlex.quote(str(slurm))}")


def _print_plan(plan: "RunPlan") -> None:
    say(f"Stages: {', '.join(plan.stages)}")
    tasks = ", ".join(f"{name} {count}" for name, count in plan.tasks.items())
    say(f"Tasks: {tasks}, skipped {plan.skipped_tasks}")
    if data := plan.sft_data:
        say(f"SFT data: {data['usable']:,} usable conversations, of {data['read']:,} read")
        for reason, dropped in data["dropped"].items():
            say(f"- dropped {dropped['count']:,}: {reason} ({dropped['first'][0]})")
    tokens = ", ".join(f"{count:,} in {_TOKEN_SCOPES[scope]}" for scope, count in plan.tokens.items())
    say(f"Tokens, at most: {tokens}")
    say("")
    _print_hardware(plan)
    say("")
    _print_hours(plan)
    if plan.not_honoured:
        say("")
        say("Published settings that are not honoured:")
        for setting in plan.not_honoured:
            say(f"- {setting}")
    say("")
    say("Settings that differ from the defaults (--json has all):")
    print_table(("key", "value"), [(key, json.dumps(value)) for key, value in plan.changed_settings.items()])


def format_hours(hours: float) -> str:
    """Write an estimate of hours with two significant digits, as in "0.35" or "1,200"."""
    return f"{float(f'{hours:.2g}'):,.6f}".rstrip("0").rstrip(".")


def _print_hours(plan: "RunPlan") -> None:
    if not plan.hours:
        say("Hours: unknown, since they are estimated only on GPUs and from the model's shape")
        return
    parts = ", ".join(f"{name} {format_hours(hours)}" for name, hours in plan.hours.parts.items())
    say(f"Hours on H100s: about {format_hours(plan.hours.total)} ({parts}), assuming that")
    for assumption in plan.hours.assumptions:
        say(f"- {assumption}")


def _print_hardware(plan: "RunPlan") -> None:
    rows = [(group.role, group.count, group.nodes or "", group.gpus) for group in plan.processes]
    print_table(("processes", "count", "nodes", "GPUs"), rows)
    samples_locally = "vllm" in plan.settings and plan.settings["vllm"] is None
    if plan.gpus and plan.settings["model.device"] == "auto" and samples_locally:
        say(f"GPUs: {plan.gpus}, or the CPU if there is none")
    else:
        say(f"GPUs: {plan.gpus}")
    if plan.memory is None:
        say("Memory: unknown, since no config.json on this machine gives the model's shape")
        return
    for role, sizes in plan.memory.items():
        parts = [f"{key.replace('_', ' ')} {size / 1e9:.1f}" for key, size in sizes.items() if key != "total"]
        say(f"Memory of the {role}, on each device: about {sizes['total'] / 1e9:.1f} GB ({', '.join(parts)})")
