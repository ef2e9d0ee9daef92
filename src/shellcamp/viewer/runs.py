"""The pages of a run and of its training stages: scores, gates, learning curves and health.

A gate is here the statistical test of whether a stage beats the stage before it on held-out tasks. A step is
an optimizer step. A group is RL's set of attempts at one task, and it is flat if all its rewards are equal,
so that it teaches nothing. A score's label is `benchmark` if it counts as a result on one, and else `proxy`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.records import Verdict
from shellcamp.evals.gate import compare_results
from shellcamp.evals.report import summarise
from shellcamp.evals.results import STAGES
from shellcamp.store.index import Row
from shellcamp.store.runs import MANIFEST, held_out_folders
from shellcamp.viewer.charts import Point, curve
from shellcamp.viewer.evaluations import stops_and_errors
from shellcamp.viewer.failure_causes import causes_section
from shellcamp.viewer.lists import group_section
from shellcamp.viewer.markup import Node, fold, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import (
    SCORE_HEADERS,
    Page,
    PageRequest,
    damage_notice,
    error_count,
    floor_notice,
    fragment,
    gain,
    guarded,
    guarded_row,
    has_passed,
    label_badge,
    label_line,
    number,
    result_cells,
    settings_fold,
    unfinished_note,
)
from shellcamp.viewer.site import Site
from shellcamp.viewer.steps import Metrics, read_metrics, step_address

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
        sets = {"Development tasks": held_out}
    else:
        sets = _held_out_sets(request)
    curves: list[Node] = []
    health = None
    stage_rows = []
    children = site.children(folder)
    for stage in (folder / name for name in STAGES if folder / name in children):
        metrics = read_metrics(site, stage)
        curves += _learning_curves(request, stage, metrics)
        if stage.name == "rl":
            health = _health_section("Health of RL", metrics)
        link = request.link(stage.name, "", stage)
        stage_rows.append(guarded_row(link, _stage_cells, request, stage, metrics))
    body = (
        guarded(_model_line, request),
        _shared_label(site, held_out or dev),
        _total_gain(request, sets),
        _set_sections(request, sets),
        _causes_at_the_end(request, held_out),
        _chart_section("Learning", [*curves, guarded(_development_curve, site, dev)]),
        health,
        section("Training", table(("Stage", "#Steps", "#Rollouts", "#Passed", "#Errors", ""), stage_rows)),
        section("Families never trained on", _score_table(request, evaluations_in(site, folder / "unseen"))),
        section("Checkpoints on development tasks", _score_table(request, dev, gates=False)),
        guarded(lambda: settings_fold(site.manifest(folder).settings)),
    )
    return Page(folder.name, body, "run")


def stage_page(request: PageRequest) -> Page:
    """Show one training stage: its curves, its groups, and how its rollouts ended."""
    site, folder = request.site, request.folder
    metrics = read_metrics(site, folder)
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
        _chart_section("Learning", _learning_curves(request, folder, metrics)),
        _health_section("Health", metrics),
        h("section", fold("Every metric", all_curves)) if keys else None,
        guarded(group_section, request),
        guarded(causes_section, request, folder),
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


def _held_out_sets(request: PageRequest) -> dict[str, list[Path]]:
    """Return the evaluations of each held-out set, by the set's title. Outside benchmarks are such sets."""
    names: Sequence[str] = ("held_out",)
    with suppress(InputError):  # The page says elsewhere that run.json is damaged.
        names = request.site.manifest(request.folder).sets
    sets = {}
    for name, parent in held_out_folders(request.folder, names).items():
        title = "Held-out tasks" if name == "held_out" else f"Held-out tasks: {name}"
        sets[title] = evaluations_in(request.site, parent)
    return sets


def _total_gain(request: PageRequest, sets: Mapping[str, Sequence[Path]]) -> Node:
    """Show, for each set, the gain from its first evaluated stage to its last, beside the set's floor."""
    site = request.site

    def cells(first: Path, last: Path) -> Sequence[Node]:
        results = site.results(last)
        verdict = compare_results(site.results(first), results)
        floor = results.floor or site.results(first).floor
        errors = verdict.errors_before + verdict.errors_after
        notes = (unfinished_note(results), f"Errors left out: {errors:,}" if errors else None)
        return (
            number(floor.score) if floor else quiet("none"),
            join(number(verdict.before), " ", quiet(first.name)),
            join(h("b", number(verdict.after)), " ", quiet(last.name)),
            join(_gain_link(request, verdict, first, last), (h("small", note) for note in notes if note)),
            join(label_badge(verdict.label), " ", results.benchmark),
        )

    rows = []
    for title, folders in sets.items():
        stages = [folder for folder in folders if folder.name in STAGES]
        if len(stages) > 1:
            link = h("a", title, href=request.url("") + fragment(title))
            rows.append(guarded_row(link, cells, stages[0], stages[-1]))
    return section(
        "Total gain", table(("Set", "#Floor", "#Before", "#After", "Gain and gate", "Label"), rows)
    )


def _set_sections(request: PageRequest, sets: Mapping[str, Sequence[Path]]) -> Iterator[Node]:
    """Yield a section for each set, with the score of each stage and the set's floor.

    The first set's label stands at the top of the page. Each further set shows its own below its table.
    """
    for index, (title, folders) in enumerate(sets.items()):
        if not folders:
            continue
        floor = None
        with suppress(Exception):  # The evaluation's row says what is wrong.
            floor = floor_notice(request.site.results(folders[0]))
        label = _shared_label(request.site, folders) if index > 0 else None
        yield section(title, _score_table(request, folders), floor, label)


def _causes_at_the_end(request: PageRequest, folders: Sequence[Path]) -> Node:
    """Show the causes of failure in the last evaluated stage. Those of the others are on their own pages."""
    stages = [folder for folder in folders if folder.name in STAGES]
    return guarded(causes_section, request, stages[-1]) if stages else None


def _score_table(request: PageRequest, folders: Sequence[Path], *, gates: bool = True) -> Node:
    """Show a row for each evaluation. With `gates`, each stage is compared with the one before it."""
    site = request.site

    def gate(before: Path, after: Path) -> Node:
        return _gain_link(request, compare_results(site.results(before), site.results(after)), before, after)

    def cells(index: int) -> Sequence[Node]:
        folder = folders[index]
        results = site.results(folder)
        has_gate = gates and index > 0 and folder.name in STAGES
        note = h("small", unfinished_note(results)) if results.unfinished else None
        return *result_cells(results), join(
            guarded(gate, folders[index - 1], folder) if has_gate else None, note
        )

    rows = [
        guarded_row(request.link(folder.name, "", folder), cells, index)
        for index, folder in enumerate(folders)
    ]
    return table(("Stage", *SCORE_HEADERS, "Gain and gate" if gates else ""), rows)


def _gain_link(request: PageRequest, verdict: Verdict, before: Path, after: Path) -> Node:
    return request.link(gain(verdict), "compare", after, before=request.site.address(before))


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


def _metric_curve(
    metrics: Metrics, key: str, title: str, address_of: Callable[[float], str | None] = lambda step: None
) -> Node:
    points: list[Point] = [(step["step"] or 0, step[key]) for step in metrics if key in step]
    is_share = key == "reward" or key.endswith("_share") or "pass_rate" in key
    return curve(title, points, share=is_share, address_of=address_of)


def _learning_curves(request: PageRequest, stage: Path, metrics: Metrics) -> list[Node]:
    """Draw a supervised stage's loss, or RL's reward.

    RL's pass rate is added if it differs from the reward, and so is each metric named `pass_rate/NAME`. A
    click on a step of these curves leads to its groups.
    """
    name = _STAGE_TITLES.get(stage.name, stage.name)
    if not any("reward" in step for step in metrics):
        return [_metric_curve(metrics, "loss", f"{name} loss")]
    titles = {"reward": f"{name} training reward"}
    if any(step.get("reward") != step.get("pass_rate") for step in metrics):
        titles["pass_rate"] = f"{name} pass rate"
    for key in sorted({key for step in metrics for key in step if key.startswith("pass_rate/")}):
        titles[key] = f"{name} pass rate, {key.removeprefix('pass_rate/')}"
    steps_with_groups = {step["step"] for step in metrics if "first_group" in step}

    def address_of(step: float) -> str | None:
        return step_address(request, stage, int(step)) if step in steps_with_groups else None

    return [_metric_curve(metrics, key, title, address_of) for key, title in titles.items()]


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
    return sum(map(has_passed, rows))


def _count_errors(rows: Sequence[Row]) -> int:
    return sum(1 for row in rows if row.reward is None)
