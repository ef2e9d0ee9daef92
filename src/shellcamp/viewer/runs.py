"""A run and its training stages: scores, gates, curves and health."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.evals.gate import compare_results
from shellcamp.evals.report import summarise
from shellcamp.evals.results import STAGES
from shellcamp.store.runs import MANIFEST, held_out_folders
from shellcamp.viewer.charts import Point, curve
from shellcamp.viewer.evaluations import endings
from shellcamp.viewer.lists import group_table
from shellcamp.viewer.markup import Node, fold, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import (
    SCORE_HEADERS,
    Page,
    Request,
    damage,
    errors,
    gain,
    guarded,
    guarded_row,
    label_line,
    result_cells,
    settings_fold,
)
from shellcamp.viewer.site import METRICS, Site

Metrics = Sequence[dict[str, float | None]]
_TITLES = {"sft": "SFT", "distill": "Self-distillation", "rl": "RL"}
_HEALTH = {
    "error_rate": "Rollouts with errors",
    "flat_share": "Groups without signal",
    "truncated_share": "Turns cut short",
    "masked_share": "Tokens masked",
    "logprob_gap": "Log-prob gap",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "lag": "Policy lag",
}


def _metrics(site: Site, stage: Path) -> Metrics:
    """The numbers of each step. A line that is half written or damaged is left out."""
    steps = {}
    for line in (stage / METRICS).read_bytes().splitlines() if site.has(stage / METRICS) else ():
        with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError):
            step = {
                key: float(value) if value is not None and math.isfinite(value) else None
                for key, value in json.loads(line).items()
                if key != "format" and isinstance(value, int | float | None)
            }
            if (groups := step.get("groups")) and (flat := step.get("flat_groups")) is not None:
                step["flat_share"] = flat / groups
            if (number := step["step"]) is not None:
                steps[number] = step
    return [steps[number] for number in sorted(steps)]


def _curve(metrics: Metrics, key: str, title: str) -> Node:
    points: list[Point] = [(step["step"] or 0, step[key]) for step in metrics if key in step]
    return curve(title, points, share=key == "reward" or key.endswith("_share") or "pass_rate" in key)


def _learning(stage: Path, metrics: Metrics) -> list[Node]:
    name = _TITLES.get(stage.name, stage.name)
    if not any("reward" in step for step in metrics):
        return [_curve(metrics, "loss", f"{name} loss")]
    shaped = any(step.get("reward") != step.get("pass_rate") for step in metrics)
    kinds = sorted({key for step in metrics for key in step if key.startswith("pass_rate/")})
    return [
        _curve(metrics, "reward", f"{name} training reward"),
        _curve(metrics, "pass_rate", f"{name} pass rate") if shaped else None,
        *(_curve(metrics, key, f"{name} pass rate, {key.partition('/')[2]}") for key in kinds),
    ]


def _charts(title: str, charts: Sequence[Node], kind: str = "") -> Node:
    return section(title, h(f"div.charts.{kind}", charts)) if any(charts) else None


def _health(title: str, metrics: Metrics) -> Node:
    return _charts(title, [_curve(metrics, key, name) for key, name in _HEALTH.items()], "small")


def evaluations_in(site: Site, parent: Path) -> list[Path]:
    """Stages in the order in which they ran, then any others."""
    found = [child for child in site.children(parent) if site.has(child / MANIFEST)]
    return sorted(found, key=lambda path: STAGES.index(path.name) if path.name in STAGES else len(STAGES))


def _scores(request: Request, title: str, folders: Sequence[Path], *, gates: bool = True) -> Node:
    site = request.site

    def gate(before: Path, after: Path) -> Node:
        verdict = compare_results(site.results(before), site.results(after))
        return request.link(gain(verdict), "compare", after, before=site.address(before))

    def cells(place: int) -> Sequence[Node]:
        results = site.results(folder := folders[place])
        last: Node = None
        if results.unfinished:
            last = quiet(results.unfinished, " still to run")
        elif gates and place and folder.name in STAGES:
            last = guarded(gate, folders[place - 1], folder)
        return *result_cells(results), last

    rows = [guarded_row(request.link(f.name, "", f), cells, place) for place, f in enumerate(folders)]
    return section(title, table(("Stage", *SCORE_HEADERS, "Gain and gate" * gates), rows))


def _held_out(request: Request) -> Node:
    """Show the scores on each held-out set. The page's label is the first set's, and others show theirs."""
    site = request.site
    names: Sequence[str] = ("held_out",)
    with suppress(InputError):  # The page says elsewhere that run.json is damaged.
        names = site.manifest(request.folder).sets
    sections: list[Node] = []
    for name, parent in held_out_folders(request.folder, names).items():
        folders = evaluations_in(site, parent)
        title = "Held-out tasks" if name == "held_out" else f"Held-out tasks: {name}"
        label = _label(site, folders) if sections and folders else None
        sections.append((_scores(request, title, folders), label))
    return sections


def _development(site: Site, folders: Sequence[Path]) -> Node:
    points: list[Point] = []
    spans = {}
    for folder in folders:
        if (step := folder.name.removeprefix("step-")).isdecimal() and not site.results(folder).unfinished:
            summary = summarise(site.results(folder).rows)
            points.append((int(step), summary.mean))
            if summary.ci95:
                spans[float(step)] = summary.ci95
    return curve("Development score", points, share=True, spans=spans)


def _stage_cells(request: Request, folder: Path, metrics: Metrics) -> Sequence[Node]:
    rows, damaged = request.site.stored(folder)
    planned = None
    with suppress(Exception):  # The page says so where the manifest is damaged.
        planned = request.site.manifest(request.folder).settings.get(f"{folder.name}.steps")
    return (
        join(int(metrics[-1]["step"] or 0) if metrics else 0, planned and quiet("/", planned)),
        request.link(len(rows), "rollouts", folder) if rows else quiet(0),
        sum(1 for row in rows if row.reward is not None and row.reward >= 1),
        errors(sum(1 for row in rows if row.reward is None)),
        damage(damaged),
    )


def _model(request: Request) -> Node:
    site = request.site
    settings = site.manifest(request.folder).settings
    return h("p.lead", str(settings.get("model.name", "")), quiet(f", agent {settings.get('agent.name')}"))


def _label(site: Site, folders: Sequence[Path]) -> Node:
    """One label for the stages, with the reasons of them all."""
    reasons, read = dict[str, None](), False
    for folder in folders:
        with suppress(Exception):  # Its row says what is wrong, and has no score.
            reasons, read = reasons | dict.fromkeys(site.results(folder).label_reasons), True
    return label_line(list(reasons)) if read else notice("Nothing has been evaluated yet.", tone="")


def run(request: Request) -> Page:
    site, folder = request.site, request.folder
    held_out, dev = evaluations_in(site, folder / "eval"), evaluations_in(site, folder / "dev")
    # A campaign keeps its held-out tasks for its own gates.
    in_campaign = folder.name == "run" and folder.parent.parent.name == "trials"
    stages = {folder / n: _metrics(site, folder / n) for n in STAGES if folder / n in site.children(folder)}
    curves = [chart for stage, metrics in stages.items() for chart in _learning(stage, metrics)]
    rows = [guarded_row(request.link(s.name, "", s), _stage_cells, request, s, m) for s, m in stages.items()]
    body = (
        guarded(_model, request),
        _label(site, held_out or dev),
        _scores(request, "Development tasks", held_out) if in_campaign else _held_out(request),
        _charts("Learning", [*curves, guarded(_development, site, dev)]),
        (_health("Health of RL", metrics) for stage, metrics in stages.items() if stage.name == "rl"),
        section("Training", table(("Stage", "#Steps", "#Rollouts", "#Passed", "#Errors", ""), rows)),
        _scores(request, "Families never trained on", evaluations_in(site, folder / "unseen")),
        _scores(request, "Checkpoints on development tasks", dev, gates=False),
        guarded(lambda: settings_fold(site.manifest(folder).settings)),
    )
    return Page(folder.name, body, "run")


def stage(request: Request) -> Page:
    site, folder = request.site, request.folder
    metrics, (rows, damaged) = _metrics(site, folder), site.stored(folder)
    facts: dict[str, Node] = {
        "Steps": int(metrics[-1]["step"] or 0) if metrics else 0,
        "Rollouts": len(rows),
        "Passed": sum(1 for row in rows if row.reward is not None and row.reward >= 1),
        "Errors": errors(sum(1 for row in rows if row.reward is None)),
    }
    keys = sorted({key for step in metrics for key in step} - {"step"})
    every = h("div.charts.small", (_curve(metrics, key, key) for key in keys))
    body = (
        h("p.lead", quiet("These are training tasks. Only held-out tasks can show a gain.")),
        tiles(facts),
        h("nav.actions", request.link("All rollouts", "rollouts")) if rows else None,
        damage(damaged),
        _charts("Learning", _learning(folder, metrics)),
        _health("Health", metrics),
        h("section", fold("Every metric", every)) if keys else None,
        section("Groups", group_table(request)),
        endings(request, rows),
    )
    return Page(folder.name, body, "training stage")
