"""The results of an evaluation or a Harbor job, by family and by task."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from shellcamp.evals.causes import error_causes
from shellcamp.evals.facets import facets
from shellcamp.evals.report import summarise, task_means
from shellcamp.evals.results import Results
from shellcamp.evals.statistics import mean_interval
from shellcamp.store.index import Row
from shellcamp.viewer.markup import Node, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import (
    SCORE_HEADERS,
    Page,
    Request,
    damage,
    errors,
    interval,
    label_line,
    number,
    result_cells,
    score_cells,
    settings_fold,
)
from shellcamp.viewer.site import NotFound

_ORDERS = ("by name", "lowest first", "highest first")


def by_task(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.task].append(row)
    return grouped


def _groupings(results: Results) -> dict[str, dict[str, set[str]]]:
    families = defaultdict(set)
    for name, task in results.tasks.items():
        families[task.family].add(name)
    found = {key: groups for key, groups in facets(results.tasks).items() if len(groups) > 1}
    return ({"family": dict(sorted(families.items()))} if len(families) < len(results.tasks) else {}) | found


def evaluation(request: Request) -> Page:
    site, folder = request.site, request.folder
    results = site.results(folder, request["job"])
    title = f"{folder.name} {request['job']}".strip()
    if results.jobs:  # A mean over several agents would say nothing.
        rows = [(request.link(name, job=name), *result_cells(job)) for name, job in results.jobs.items()]
        body = label_line(results.label_reasons), section("Agents", table(("Agent", *SCORE_HEADERS), rows))
        return Page(title, body, "Harbor job")
    own = None if results.harbor else site.manifest(folder)
    links = request.link("All rollouts", "rollouts"), request.link("Compare with another", "compare")
    parts = (
        label_line(results.label_reasons),
        _headline(results),
        _floor(results),
        h("nav.actions", links),
        damage(site.stored(folder)[1]) if own else None,
        (notice(note, tone="") for note in results.notes),
        _tasks(request, results),
        endings(request, results.rows),
        settings_fold(own.settings) if own else None,
    )
    return Page(title, parts, "evaluation" if own else "Harbor job")


def _floor(results: Results) -> Node:
    if not (floor := results.floor):
        return None
    return notice(f"Floor: always answering {floor.answer[:60]!r} would score {floor.score:.3f}.", tone="")


def _headline(results: Results) -> Node:
    summary = summarise(results.rows)
    mean = {"Mean": join(number(summary.mean), interval(summary.ci95))}
    strict = join(number(summary.mean_errors_as_zero), interval(summary.ci95_errors_as_zero))
    if results.benchmark:
        mean = {f"{results.benchmark}, errors as zero": strict, "Without errors": mean["Mean"]}
    elif summary.errors:
        mean["With errors as zero"] = strict
    counts: dict[str, Node] = {
        "Passed": join(summary.passed, quiet("/", summary.attempts)),
        "Errors": errors(summary.errors),
        "Tasks": len(results.tasks),
    }
    return tiles(mean | counts | ({"Still to run": results.unfinished} if results.unfinished else {}))


def _tasks(request: Request, results: Results) -> Node:
    rows, groupings = by_task(results.rows), _groupings(results)
    key = request["by"] or next(iter(groupings), "")
    groups, names = groupings.get(key, {}), list(rows)
    if value := request["value"]:
        if value not in groups:
            raise NotFound(f"No task has {key} = {value}.")
        names = [name for name in names if name in groups[value]]
    order = request["order"] if request["order"] in _ORDERS else _ORDERS[0]
    if order != _ORDERS[0]:
        means, sign = task_means(results.rows), 1 if order == _ORDERS[1] else -1
        names.sort(key=lambda name: (name not in means, sign * means.get(name, 0)))
    shown, pager = request.paged(names)
    lines = [(request.link(name, "group", task=name), *_task_cells(rows[name])) for name in shown]
    return (
        section(
            "By group" if len(groupings) > 1 else f"By {key}",
            request.tabs("by", list(groupings), key, value=None, page=None, groups=None)
            if len(groupings) > 1
            else None,
            _groups(request, key, groups, rows),
        ),
        section(
            "By task",
            h("p", f"Only {key} {value}. ", request.changed("Show all", value=None, page=None))
            if value
            else None,
            request.tabs("order", _ORDERS, order, page=None) if len(names) > 1 else None,
            table(("Task", *SCORE_HEADERS), lines),
            pager,
        ),
    )


def _groups(
    request: Request, key: str, groups: Mapping[str, set[str]], rows: Mapping[str, list[Row]]
) -> Node:
    values, pager = request.paged([request["value"]] if request["value"] else list(groups), "groups")
    lines = []
    for value in values:
        summary = summarise([row for name in sorted(groups[value]) for row in rows.get(name, ())])
        lines.append((request.changed(value, value=value, page=None), summary.tasks, *score_cells(summary)))
    return table((key.lstrip("#").capitalize(), "#Tasks", *SCORE_HEADERS), lines), pager


def _task_cells(rows: Sequence[Row]) -> Sequence[Node]:
    """Within one task, the attempts are what varies."""
    rewards = [row.reward for row in rows if row.reward is not None]
    return score_cells(summarise(rows).model_copy(update={"ci95": mean_interval(rewards, len(rewards))}))


def endings(request: Request, rows: Sequence[Row]) -> Node:
    stops = Counter(row.stop for row in rows).most_common()
    failed = [row for row in rows if row.reward is None]
    causes = [(cause.kind, cause.cause, cause.count) for cause in error_causes(failed)[:10]]
    tampered = sum(1 for row in rows if row.tampering)
    return (
        section(
            "Stop reasons",
            table(
                ("Stop", "#Rollouts", "#Share"),
                ((request.link(s, "rollouts", stop=s), n, f"{n / len(rows):.1%}") for s, n in stops[:50]),
            ),
            notice(request.link(join(tampered, " tampered with the tests"), "rollouts", reward="tampered"))
            if tampered
            else None,
        ),
        section(
            "Errors",
            table(("Kind", "Cause", "#Rollouts"), causes),
            h("p", request.link("Every rollout without a verdict", "rollouts", reward="error"))
            if failed
            else None,
        ),
    )
