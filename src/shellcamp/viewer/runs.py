"""The pages of a run and of its training stages: scores, gates, learning curves and health.

A gate is here the statistical test of whether a stage beats the stage before it on held-out tasks. A step is
an optimizer step. A group is RL's set of attempts at one task, and it is flat if all its rewards are equal,
so that it teaches nothing. A score's label is `benchmark` if it counts as a result on one, and else `proxy`.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.evals.gate import compare_results
from shellcamp.evals.report import summarise
from shellcamp.evals.results import STAGES
from shellcamp.store.index import Row
from shellcamp.store.runs import MANIFEST, held_out_folders
from shellcamp.viewer.charts import Point, curve
from shellcamp.viewer.evaluations import stops_and_errors
from shellcamp.viewer.lists import group_table
from shellcamp.viewer.markup import Node, fold, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import (
    SCORE_HEADERS,
    Page,
    PageRequest,
    damage_notice,
    error_count,
    gain,
    guarded,
    guarded_row,
    label_line,
    result_cells,
    settings_fold,
)
from shellcamp.viewer.site import METRICS, Site

Metrics = Sequence[dict[str, float | None]]
"""The numbers that a stage logged, with a dictionary for each step. None stands for NaN and the like."""
_STAGE_TITLES = {"sft": "SFT", "distill": "Distillation", "rl": "RL"}
_HEALTH_METRICS = {
    "error_rate": "Rollouts with errors",
    "flat_share": "Groups without signal",
    "truncated_share": "Turns cut short",
    "masked_share": "Tokens masked",
    "logprob_gap": "Log-prob gap",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "lag": "Policy lag",
}


def run_page(request: PageRequest) -> Page:
    """Show a run: each stage's held-out scores and gates, and how its training went."""
    site, folder = request.site, request.folder
    held_out = evaluations_in(site, folder / "eval")
    dev = evaluations_in(site, folder / "dev")
    if folder.name == "run" and folder.parent.parent.name == "trials":
        # This run is a trial of a campaign (`shellcamp loop`). Its eval/ holds scores on the development
        # tasks, since the campaign keeps the real held-out tasks away from its trials.
        scores = _score_table(request, "Development tasks", held_out)
    else:
        scores = _held_out_sections(request)
    curves: list[Node] = []
    health = None
    stage_rows = []
    children = site.children(folder)
    for stage in (folder / name for name in STAGES if folder / name in children):
        metrics = _read_metrics(site, stage)
        curves += _learning_curves(stage, metrics)
        if stage.name == "rl":
            health = _health_section("Health of RL", metrics)
        link = request.link(stage.name, "", stage)
        stage_rows.append(guarded_row(link, _stage_cells, request, stage, metrics))
    body = (
        guarded(_model_line, request),
        _shared_label(site, held_out or dev),
        scores,
        _chart_section("Learning", [*curves, guarded(_development_curve, site, dev)]),
        health,
        section("Training", table(("Stage", "#Steps", "#Rollouts", "#Passed", "#Errors", ""), stage_rows)),
        _score_table(request, "Families never trained on", evaluations_in(site, folder / "unseen")),
        _score_table(request, "Checkpoints on development tasks", dev, gates=False),
        guarded(lambda: settings_fold(site.manifest(folder).settings)),
    )
    return Page(folder.name, body, "run")


def stage_page(request: PageRequest) -> Page:
    """Show one training stage: its curves, its groups, and how its rollouts ended."""
    site, folder = request.site, request.folder
    metrics = _read_metrics(site, folder)
    rows, damaged = site.stored(folder)
    facts: dict[str, Node] = {
        "Steps": _last_step(metrics),
        "Rollouts": len(rows),
        "Passed": _count_passed(rows),
        "Errors": error_count(_count_errors(rows)),
    }
    keys = sorted({key for step in metrics for key in step} - {"step"})
    all_curves = h("div.charts.small", (_metric_curve(metrics, key, key) for key in keys))
    body = (
        h("p.lead", quiet("These are training tasks. Only held-out tasks can show a gain.")),
        tiles(facts),
        h("nav.actions", request.link("All rollouts", "rollouts")) if rows else None,
        damage_notice(damaged),
        _chart_section("Learning", _learning_curves(folder, metrics)),
        _health_section("Health", metrics),
        h("section", fold("Every metric", all_curves)) if keys else None,
        section("Groups", group_table(request)),
        stops_and_errors(request, rows),
    )
    return Page(folder.name, body, "training stage")


def _model_line(request: PageRequest) -> Node:
    settings = request.site.manifest(request.folder).settings
    return h("p.lead", str(settings.get("model.name", "")), quiet(f", agent {settings.get('agent.name')}"))


# Evaluations.


def evaluations_in(site: Site, parent: Path) -> list[Path]:
    """List the evaluations in a folder: those of stages in the order in which they ran, then any others."""
    found = [child for child in site.children(parent) if site.has_file(child / MANIFEST)]
    return sorted(found, key=lambda path: STAGES.index(path.name) if path.name in STAGES else len(STAGES))


def _held_out_sections(request: PageRequest) -> Node:
    """Show the scores on each held-out set.

    The first set's label stands at the top of the page. Each further set shows its own below its table.
    """
    site = request.site
    names: Sequence[str] = ("held_out",)
    with suppress(InputError):  # The page says elsewhere that run.json is damaged.
        names = site.manifest(request.folder).sets
    sections: list[Node] = []
    for name, parent in held_out_folders(request.folder, names).items():
        folders = evaluations_in(site, parent)
        title = "Held-out tasks" if name == "held_out" else f"Held-out tasks: {name}"
        label = _shared_label(site, folders) if sections and folders else None
        sections.append((_score_table(request, title, folders), label))
    return sections


def _score_table(request: PageRequest, title: str, folders: Sequence[Path], *, gates: bool = True) -> Node:
    """Show a row for each evaluation. With `gates`, each stage is compared with the one before it."""
    site = request.site

    def gate(before: Path, after: Path) -> Node:
        verdict = compare_results(site.results(before), site.results(after))
        return request.link(gain(verdict), "compare", after, before=site.address(before))

    def cells(index: int) -> Sequence[Node]:
        folder = folders[index]
        results = site.results(folder)
        last: Node = None
        if results.unfinished:
            last = quiet(results.unfinished, " still to run")
        elif gates and index > 0 and folder.name in STAGES:
            last = guarded(gate, folders[index - 1], folder)
        return *result_cells(results), last

    rows = [
        guarded_row(request.link(folder.name, "", folder), cells, index)
        for index, folder in enumerate(folders)
    ]
    return section(title, table(("Stage", *SCORE_HEADERS, "Gain and gate" if gates else ""), rows))


def _shared_label(site: Site, folders: Sequence[Path]) -> Node:
    """Show one label for several evaluations, with the reasons of them all."""
    reasons: list[str] = []
    any_readable = False
    for folder in folders:
        with suppress(Exception):  # The evaluation's row says what is wrong, and has no score.
            reasons += site.results(folder).label_reasons
            any_readable = True
    if not any_readable:
        return notice("Nothing has been evaluated yet.", tone="")
    return label_line(list(dict.fromkeys(reasons)))


def _development_curve(site: Site, folders: Sequence[Path]) -> Node:
    """Draw the development scores of RL's checkpoints, from the finished evaluations named step-N."""
    points: list[Point] = []
    intervals = {}
    for folder in folders:
        step = folder.name.removeprefix("step-")
        if step.isdecimal() and not site.results(folder).unfinished:
            summary = summarise(site.results(folder).rows)
            points.append((int(step), summary.mean))
            if summary.ci95:
                intervals[float(step)] = summary.ci95
    return curve("Development score", points, share=True, intervals=intervals)


# Training.


def _read_metrics(site: Site, stage: Path) -> Metrics:
    """Read a stage's metrics in the order of its steps. A half-written or damaged line is left out."""
    file = stage / METRICS
    if not site.has_file(file):
        return []
    by_step = {}
    for line in file.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError):
            numbers = _numbers_in(json.loads(line))
            step = numbers["step"]
            if step is not None:
                by_step[step] = numbers
    return [by_step[step] for step in sorted(by_step)]


def _numbers_in(logged: dict[str, object]) -> dict[str, float | None]:
    """Keep the numbers of one step's metrics, and add the share of its groups that were flat."""
    numbers = {
        key: float(value) if value is not None and math.isfinite(value) else None
        for key, value in logged.items()
        if key != "format" and isinstance(value, int | float | None)
    }
    groups, flat_groups = numbers.get("groups"), numbers.get("flat_groups")
    if groups and flat_groups is not None:
        numbers["flat_share"] = flat_groups / groups
    return numbers


def _metric_curve(metrics: Metrics, key: str, title: str) -> Node:
    points: list[Point] = [(step["step"] or 0, step[key]) for step in metrics if key in step]
    return curve(title, points, share=key == "reward" or key.endswith("_share") or "pass_rate" in key)


def _learning_curves(stage: Path, metrics: Metrics) -> list[Node]:
    """Draw a supervised stage's loss, or RL's reward.

    RL's pass rate is added if it differs from the reward, and so is each metric named `pass_rate/NAME`.
    """
    name = _STAGE_TITLES.get(stage.name, stage.name)
    if not any("reward" in step for step in metrics):
        return [_metric_curve(metrics, "loss", f"{name} loss")]
    curves = [_metric_curve(metrics, "reward", f"{name} training reward")]
    if any(step.get("reward") != step.get("pass_rate") for step in metrics):
        curves.append(_metric_curve(metrics, "pass_rate", f"{name} pass rate"))
    for key in sorted({key for step in metrics for key in step if key.startswith("pass_rate/")}):
        curves.append(_metric_curve(metrics, key, f"{name} pass rate, {key.removeprefix('pass_rate/')}"))
    return curves


def _health_section(title: str, metrics: Metrics) -> Node:
    curves = [_metric_curve(metrics, key, name) for key, name in _HEALTH_METRICS.items()]
    return _chart_section(title, curves, "small")


def _chart_section(title: str, charts: Sequence[Node], style: str = "") -> Node:
    return section(title, h(f"div.charts.{style}", charts)) if any(charts) else None


def _stage_cells(request: PageRequest, folder: Path, metrics: Metrics) -> Sequence[Node]:
    """Make a stage's row on the run's page: its steps, and the counts of its rollouts."""
    rows, damaged = request.site.stored(folder)
    planned_steps = None
    with suppress(Exception):  # The page says elsewhere that run.json is damaged.
        planned_steps = request.site.manifest(request.folder).settings.get(f"{folder.name}.steps")
    return (
        join(_last_step(metrics), quiet("/", planned_steps) if planned_steps else None),
        request.link(len(rows), "rollouts", folder) if rows else quiet(0),
        _count_passed(rows),
        error_count(_count_errors(rows)),
        damage_notice(damaged),
    )


def _last_step(metrics: Metrics) -> int:
    return int(metrics[-1]["step"] or 0) if metrics else 0


def _count_passed(rows: Sequence[Row]) -> int:
    return sum(1 for row in rows if row.reward is not None and row.reward >= 1)


def _count_errors(rows: Sequence[Row]) -> int:
    return sum(1 for row in rows if row.reward is None)
