"""`shellcamp loop`, which runs a campaign's trials, and the table of trials that it prints."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from shellcamp.cli.options import BaseUrl, Json, SandboxOptions, TokenBudget, file_or_shipped, only_given
from shellcamp.cli.printing import note, print_result, print_table, say
from shellcamp.cli.progress import show_progress
from shellcamp.cli.run import format_hours

if TYPE_CHECKING:
    from shellcamp.campaign.dry_run import CampaignPlan
    from shellcamp.core.trials import Gate, Standing, Trial


def loop(
    source: Annotated[str, Argument(metavar="CAMPAIGN", help=file_or_shipped("campaign"))],
    *,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The campaign's folder. Default: runs/CAMPAIGN.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Stop after one trial, as for cron.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the campaign and print the plan.")] = False,
    sets: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a key; a recipe's is set.KEY. Repeatable."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The model at --base-url that plans the trials.")
    ] = None,
    base_url: BaseUrl = None,
    budget: TokenBudget = None,
    sandbox: SandboxOptions,
    as_json: Json = False,
) -> None:
    """Run trials towards a goal, and keep what helps. It resumes."""
    from shellcamp.campaign import loop as command
    from shellcamp.campaign.dry_run import plan_campaign
    from shellcamp.campaign.settings import load_campaign

    planner = only_given({"planner.model": model, "planner.base_url": base_url, "planner.tokens": budget})
    campaign = load_campaign(source, _campaign_overrides(sets, sandbox) | planner)
    folder = out or command.default_folder(source)
    if dry_run:
        planned = plan_campaign(campaign, folder)
        print_result(planned, _print_plan, as_json)
        for warning in (*planned.warnings, *planned.missing):
            note(f"warning: {warning}")
        return
    with show_progress() as progress:
        standing = command.loop(campaign, folder, once=once, progress=progress)
    print_result(standing, partial(_print_standing, folder), as_json)
    if standing.fault:
        note(f"error: {standing.fault}")
        raise Exit(1)


def _campaign_overrides(sets: list[str] | None, sandbox: SandboxOptions) -> dict[str, Any]:
    """Turn options into a campaign's keys. A campaign holds its recipe's keys in the table `set`."""
    from shellcamp.recipe.loading import parse_override

    overrides = {}
    for text in map(str.strip, sets or ()):
        # The prefix comes off for parsing, since a recipe's key decides whether its value is text.
        key, value = parse_override(text.removeprefix("set."))
        if text.startswith("set."):
            key = f"set.{key}"
        overrides[key] = value
    return overrides | {f"set.{key}": value for key, value in sandbox.overrides().items()}


def _print_plan(plan: "CampaignPlan") -> None:
    say(f"Goal: {plan.goal}")
    minutes = f", {format_hours(plan.minutes / 60)} hours" if plan.minutes else ""
    say(f"Budget: {plan.trials} trials{minutes}")
    say(f"Gates: {', '.join(f'{name} ({tasks})' for name, tasks in plan.gates.items())}")
    say("")
    rows = []
    for stage, run in plan.stages.items():
        hours = format_hours(run.hours.total) if run.hours else "unknown"
        rows.append((stage, run.tasks["train"], run.tasks["held_out"], run.gpus, hours))
    print_table(("a trial of", "training tasks", "dev tasks", "GPUs", "hours on H100s"), rows)
    if plan.hours:
        span = " to ".join(dict.fromkeys(map(format_hours, plan.hours)))
        say("")
        say(f"Hours on H100s: about {span} for all trials, without smoke runs and later gates, assuming that")
        assumptions = [line for run in plan.stages.values() if run.hours for line in run.hours.assumptions]
        for assumption in dict.fromkeys(assumptions):
            say(f"- {assumption}")
    if plan.vary:
        say("")
        print_table(("may vary", "values"), [(key, json.dumps(values)) for key, values in plan.vary.items()])


def _print_standing(folder: Path, standing: "Standing") -> None:
    if standing.trials:
        headers = ("trial", "from", "stage", "diagnosis", "dev", "held out", "outcome", "changes")
        print_table(headers, map(_trial_row, standing.trials))
    say(f"Goal: {standing.goal}")
    say(standing.claim)
    for blocker in standing.blockers:
        say(f"Blocker, {blocker.name}: {blocker.reason}. Next: {blocker.action}.")
    if standing.stop:
        say(f"Stopped: {standing.stop.explanation}")
    if standing.checkpoint:
        say(f"Checkpoint: {standing.checkpoint}")
    say(f"Memory: {folder / 'memory.md'}")


def _trial_row(trial: "Trial") -> tuple[object, ...]:
    from shellcamp.campaign.summaries import changes_of

    training = (trial.start, trial.stage, trial.diagnosis) if trial.stage else ("-", "-", "-")
    scores = _gate_score(trial.gate("dev")), _gate_score(trial.gate("held_out"))
    return trial.number, *training, *scores, trial.outcome, changes_of(trial)


def _gate_score(gate: "Gate | None") -> str:
    return f"{gate.score:.3f}" if gate and gate.score is not None else "-"
