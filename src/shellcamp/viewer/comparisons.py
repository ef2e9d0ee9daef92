"""Two checkpoints: the gate between them, and both on the same task."""

from collections.abc import Iterator
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.records import Verdict
from shellcamp.evals.gate import compare_results, pair_tasks
from shellcamp.evals.report import task_means
from shellcamp.evals.results import Results
from shellcamp.viewer.charts import interval_bar
from shellcamp.viewer.markup import Node, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import Page, Request, errors, gain, interval, label_line, number, status_badge
from shellcamp.viewer.site import NotFound, Site
from shellcamp.viewer.transcripts import column

_SHOWN = ("changed", "worse", "better", "all")


def _evaluations(site: Site, folder: Path, depth: int = 4) -> Iterator[Path]:
    for path, kind in site.found(folder) if depth else ():
        if kind in ("eval", "harbor"):
            yield path
        elif kind in ("run", "campaign"):
            yield from _evaluations(site, path, depth - 1)


def _task_names(site: Site, folder: Path, job: str = "") -> set[str]:
    """Without their organisation, which Harbor may leave out. Several agents together cannot be compared."""
    try:
        harbor = site.results(folder, job) if site.kind(folder) == "harbor" else None
        if harbor and harbor.jobs:
            return set()
        tasks = harbor.tasks if harbor else site.manifest(folder).tasks
    except (InputError, OSError):
        return set()
    return {name.rpartition("/")[2] for name in tasks}


def _choice(request: Request) -> Page:
    site, own = request.site, _task_names(request.site, request.folder, request["job"])
    others = [p for p in _evaluations(site, site.root) if p != request.folder and own & _task_names(site, p)]
    others.sort(key=lambda path: path.parent != request.folder.parent)
    shown, pager = request.paged(others)
    rows = [(request.link(site.name(path), "compare", before=site.address(path)),) for path in shown]
    none = notice("No other evaluation here has these tasks. View a folder that holds both.", tone="")
    return Page(f"Compare {request.folder.name}", (table(("With, as the earlier one",), rows) or none, pager))


def compare(request: Request) -> Page:
    if not request["before"]:
        return _choice(request)
    site = request.site
    before, after = site.results(site.folder(request["before"])), site.results(request.folder, request["job"])
    if request["task"]:
        return _on_task(request, before, after)
    verdict = compare_results(before, after)
    facts: dict[str, Node] = {
        "Before": join(number(verdict.before), _name(request, before)),
        "After": join(number(verdict.after), _name(request, after)),
        "Change": join(number(verdict.delta, "+"), interval(verdict.ci95, "+")),
        "Gate": join(status_badge(verdict.verdict), h("small", verdict.explanation)),
        "Paired tasks": join(verdict.tasks, h("small", verdict.unpaired, " unpaired")),
        "Errors": join(errors(verdict.errors_before), quiet(" and "), errors(verdict.errors_after)),
    }
    body = (
        label_line(verdict.label_reasons),
        tiles(facts),
        _parts("Kind", verdict.kinds),
        _parts("Family", verdict.families),
        _tasks(request, before, after, verdict),
    )
    return Page(f"{before.folder.name} against {after.folder.name}", body, "comparison")


def _name(request: Request, side: Results) -> Node:
    return h("small", request.link(request.site.name(side.folder), "", side.folder))


def _parts(what: str, parts: dict[str, Verdict]) -> Node:
    rows = [
        (name, v.tasks, number(v.before), number(v.after), interval_bar(v.delta, v.ci95, -1), gain(v))
        for name, v in parts.items()
    ]
    return section(f"By {what.lower()}", table((what, "#Tasks", "#Before", "#After", "", "Change"), rows))


def _tasks(request: Request, before: Results, after: Results, verdict: Verdict) -> Node:
    old, new, pairs = task_means(before.rows), task_means(after.rows), pair_tasks(before, after)
    change = {name: new[name] - old[twin] for name, twin in pairs.items() if name in new and twin in old}
    chosen = request["show"] if request["show"] in _SHOWN else _SHOWN[0]
    wanted = {
        "changed": [name for name in pairs if change.get(name) != 0],
        "worse": [name for name in change if change[name] < 0],
        "better": [name for name in change if change[name] > 0],
        "all": list(pairs),
    }[chosen]
    names, pager = request.paged(sorted(wanted, key=lambda n: (n not in change, -abs(change.get(n, 0)), n)))
    rows = [
        (
            request.link(name, "compare", before=request["before"], task=name),
            *(quiet("no verdict") if m is None else number(m) for m in (old.get(pairs[name]), new.get(name))),
            h("b", number(change[name], "+")) if name in change else None,
        )
        for name in names
    ]
    return section(
        "By task",
        h("p", quiet("Better on ", verdict.better, ", worse on ", verdict.worse, ".")),
        request.tabs("show", _SHOWN, chosen, page=None),
        table(("Task", "#Before", "#After", "#Change"), rows),
        pager,
    )


def _on_task(request: Request, before: Results, after: Results) -> Page:
    if (twin := pair_tasks(before, after).get(name := request["task"])) is None:
        raise NotFound(f"Task {name} is not in both evaluations.")
    sides = [
        (side, [row for row in side.rows if row.task == task])
        for side, task in ((before, twin), (after, name))
    ]
    places, pager = request.paged(range(max(len(rows) for _, rows in sides)), size=4)

    def cell(side: int, place: int) -> Node:
        results, rows = sides[side]
        where = f"{('Before', 'After')[side]}: {request.site.name(results.folder)}"
        if place >= len(rows):
            return h("article.column", h("header", where), quiet("No further attempt."))
        return column(request, results.folder, rows[place], f"{where}, attempt {rows[place].attempt}")

    pairs = (h("div.columns", cell(0, place), cell(1, place)) for place in places)
    back = h("nav.actions", request.link("All tasks", "compare", before=request["before"]))
    return Page(name, (back, pairs, pager), "two checkpoints", live=False)
