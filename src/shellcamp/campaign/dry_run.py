"""`loop --dry-run`: check a campaign as its start would, and plan a trial of each stage.

Nothing is written to the campaign's folder, and no task, image or model is fetched. The exception is
the image of gates with composed tasks, which are proved in sandboxes.
"""

import tempfile
from pathlib import Path
from typing import Any

from shellcamp.campaign import gate_tasks, startup
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.campaign.settings import Campaign
from shellcamp.core.task import Record
from shellcamp.runs.checks import check_teacher_exists
from shellcamp.runs.plan import RunPlan, plan
from shellcamp.tasks.benchmarks import find_benchmark, is_benchmark

_TEACHER = "teacher.model.name"


class CampaignPlan(Record):
    """The result of `loop --dry-run`."""

    goal: str
    trials: int
    """The most trials that train, over all starts."""
    minutes: float | None
    """The most minutes, if the campaign has such a budget."""
    gates: dict[str, str]
    """The tasks of each gate that the campaign can use."""
    vary: dict[str, list[Any]]
    stages: dict[str, RunPlan]
    """For each stage, the plan of a trial that trains it and changes nothing."""
    hours: tuple[float, float] | None
    """The hours of all trials' runs, if each has the quickest stage and if each has the slowest.

    The smoke runs and the later gates come on top. It is None if a stage has no estimate.
    """
    warnings: list[str]
    missing: list[str]
    """What this machine lacks for a trial of some stage."""


def plan_campaign(campaign: Campaign, out: str | Path) -> CampaignPlan:
    """Check a campaign, also against its folder `out` if that has been begun, and plan its trials."""
    space = SearchSpace(campaign)
    out = Path(out)
    startup.check_size(space)
    startup.check_memory(startup.with_precision(space, out) if startup.has_begun(out) else space, out)
    for stage in space.stages:
        for teacher in space.options(stage).get(_TEACHER, ()):
            check_teacher_exists(space.recipe(stage, {_TEACHER: teacher}))
    with tempfile.TemporaryDirectory() as folder:
        sources = {"dev": gate_tasks.dev_source(space, Path(folder))}
        if held_out := gate_tasks.held_out_source(space, Path(folder)):
            sources["held_out"] = held_out
        if campaign.gates.benchmark.enabled:
            sources["benchmark"] = gate_tasks.benchmark_source(space)
        for name, source in sources.items():
            if name == "benchmark" or is_benchmark(source.path):
                find_benchmark(Path(source.path).expanduser())
            elif Path(source.path).expanduser().exists() or not space.base.tasks.openenv:
                source.load(space)
        plans: dict[str, RunPlan] = {
            stage: plan(space.recipe(stage, {}, **sources["dev"].overrides)) for stage in space.stages
        }
        gates = {name: _describe(source, folder) for name, source in sources.items()}
    warnings = [warning for planned in plans.values() for warning in planned.warnings]
    if "held_out" not in gates:
        warnings.append(
            "the campaign has no held-out tasks, so its development tasks promote; set gates.held_out"
        )
    return CampaignPlan(
        goal=str(campaign.goal),
        trials=campaign.budget.trials,
        minutes=campaign.budget.minutes,
        gates=gates,
        vary=campaign.vary,
        stages=plans,
        hours=_hours(campaign, list(plans.values())),
        warnings=list(dict.fromkeys(warnings)),
        missing=list(dict.fromkeys(line for planned in plans.values() for line in planned.missing)),
    )


def _describe(source: gate_tasks.GateTasks, generated_in: str) -> str:
    if source.path.startswith(generated_in):
        return "generated"
    return f"the held-out share of {source.path}" if source.share else source.path


def _hours(campaign: Campaign, plans: list[RunPlan]) -> tuple[float, float] | None:
    of_stages = [planned.hours.total for planned in plans if planned.hours]
    if len(of_stages) < len(plans):
        return None
    return campaign.budget.trials * min(of_stages), campaign.budget.trials * max(of_stages)
