"""The pages that compare two evaluations, as a whole or by their attempts at one task.

The gate is here the statistical test, paired by task, of whether the later evaluation is better. Either side
may be a job of Harbor, another framework for evaluating agents.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from shellcamp.core.errors import InputError
from shellcamp.core.records import Verdict
from shellcamp.evals.gate import compare_results, pair_tasks
from shellcamp.evals.report import task_means
from shellcamp.evals.results import Results
from shellcamp.evals.statistics import paired_interval
from shellcamp.store.index import Row
from shellcamp.viewer.charts import interval_bar
from shellcamp.viewer.markup import Node, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import (
    Page,
    PageRequest,
    change,
    error_count,
    gain,
    interval,
    label_line,
    number,
    number_or_no_verdict,
    status_badge,
)
from shellcamp.viewer.site import NotFound, Site
from shellcamp.viewer.transcripts import column

_TASK_FILTERS = ("changed", "worse", "better", "all")
_GAIN_HEADERS = ("#Tasks", "#Before", "#After", "", "Change")
_MAX_NESTING = 4
"""How many levels of campaigns and runs are searched for evaluations."""
_ATTEMPTS_PER_PAGE = 4


def comparison_page(request: PageRequest) -> Page:
    """Compare the request's folder with the one that `before` names, as a whole or on one `task`.

    Without `before`, the page offers the evaluations that could be compared.
    """
    if not request["before"]:
        return _choice_page(request)
    site = request.site
    before = site.results(site.folder(request["before"]))
    after = site.results(request.folder, request["job"])
    if request["task"]:
        return _task_page(request, before, after)
    verdict = compare_results(before, after)
    facts: dict[str, Node] = {
        "Before": join(number(verdict.before), _side_link(request, before)),
        "After": join(number(verdict.after), _side_link(request, after)),
        "Change": join(number(verdict.delta, "+"), interval(verdict.ci95, "+")),
        "Gate": join(status_badge(verdict.verdict), h("small", verdict.explanation)),
        "Paired tasks": join(verdict.tasks, h("small", verdict.unpaired, " unpaired")),
        "Errors": join(error_count(verdict.errors_before), quiet(" and "), error_count(verdict.errors_after)),
    }
    body = (
        label_line(verdict.label_reasons),
        tiles(facts),
        _kind_section(verdict),
        _family_section(request.within("By family"), before, after, verdict),
        _task_section(request.within("By task"), before, after, verdict),
    )
    return Page(f"{before.folder.name} against {after.folder.name}", body, "comparison")


def _side_link(request: PageRequest, side: Results) -> Node:
    return h("small", request.link(request.site.name(side.folder), "", side.folder))


def _kind_section(verdict: Verdict) -> Node:
    """Show the gain on each kind of task, such as terminal tasks, if there are several kinds."""
    rows = []
    for name, part in verdict.kinds.items():
        bar = interval_bar(part.delta, part.ci95, low=-1)
        rows.append((name, part.tasks, number(part.before), number(part.after), bar, gain(part)))
    return section("By kind", table(("Kind", *_GAIN_HEADERS), rows))


def _family_section(request: PageRequest, before: Results, after: Results, verdict: Verdict) -> Node:
    """Show the change in each family, over its tasks that were scored on both sides.

    Only families that are few and large have gates of their own. Among many, some would pass by chance.
    """
    old_means, new_means = task_means(before.rows), task_means(after.rows)
    old_scores, new_scores = defaultdict(list), defaultdict(list)
    for name, old_name in sorted(pair_tasks(before, after).items()):
        if name in new_means and old_name in old_means:
            old_scores[after.tasks[name].family].append(old_means[old_name])
            new_scores[after.tasks[name].family].append(new_means[name])
    if not 1 < len(new_scores) < verdict.tasks:  # The table would repeat the total, or the table of tasks.
        return None
    changes = {family: fmean(new_scores[family]) - fmean(old_scores[family]) for family in new_scores}
    families, tabs = request.ordered(sorted(changes), changes, "family_order", families=None)
    shown, pager = request.paged(families, "families")
    rows = []
    for family in shown:
        old, new = old_scores[family], new_scores[family]
        bounds = paired_interval(old, new)
        gate = verdict.families.get(family)
        rows.append(
            (
                request.within("By task").link_with(family, family=family, page=None),
                len(new),
                number(fmean(old)),
                number(fmean(new)),
                interval_bar(changes[family], bounds, low=-1),
                gain(gate) if gate else change(changes[family], bounds),
            )
        )
    return section("By family", tabs, table(("Family", *_GAIN_HEADERS), rows), pager)


def _task_section(request: PageRequest, before: Results, after: Results, verdict: Verdict) -> Node:
    """List the paired tasks, the largest change first. Tasks that lack a score on one side go last."""
    old_means, new_means = task_means(before.rows), task_means(after.rows)
    old_names = pair_tasks(before, after)
    filter_note = None
    if family := request["family"]:
        old_names = {name: old for name, old in old_names.items() if after.tasks[name].family == family}
        if not old_names:
            raise NotFound(f"No task of the family {family} is in both evaluations.")
        filter_note = (
            f" Only family {family} is listed. ",
            request.link_with("Show all", family=None, page=None),
        )
    changes = {
        name: new_means[name] - old_means[old_name]
        for name, old_name in old_names.items()
        if name in new_means and old_name in old_means
    }
    chosen = request["show"] if request["show"] in _TASK_FILTERS else "changed"
    wanted = {
        "changed": [name for name in old_names if changes.get(name) != 0],
        "worse": [name for name in changes if changes[name] < 0],
        "better": [name for name in changes if changes[name] > 0],
        "all": list(old_names),
    }[chosen]
    wanted.sort(key=lambda name: (name not in changes, -abs(changes.get(name, 0)), name))
    names, pager = request.paged(wanted)
    rows = [
        (
            request.link(name, "compare", before=request["before"], task=name),
            number_or_no_verdict(old_means.get(old_names[name])),
            number_or_no_verdict(new_means.get(name)),
            h("b", number(changes[name], "+")) if name in changes else None,
        )
        for name in names
    ]
    return section(
        "By task",
        h("p", quiet("Better on ", verdict.better, ", worse on ", verdict.worse, "."), filter_note),
        request.tabs("show", _TASK_FILTERS, chosen, page=None),
        table(("Task", "#Before", "#After", "#Change"), rows),
        pager,
    )


def _task_page(request: PageRequest, before: Results, after: Results) -> Page:
    """Show both evaluations' attempts at one task, in pairs side by side."""
    name = request["task"]
    old_name = pair_tasks(before, after).get(name)
    if old_name is None:
        raise NotFound(f"Task {name} is not in both evaluations.")
    old_rows = [row for row in before.rows if row.task == old_name]
    new_rows = [row for row in after.rows if row.task == name]
    indices, pager = request.paged(range(max(len(old_rows), len(new_rows))), size=_ATTEMPTS_PER_PAGE)

    def side(title: str, folder: Path, rows: Sequence[Row], index: int) -> Node:
        heading = f"{title}: {request.site.name(folder)}"
        if index >= len(rows):
            return h("article.column", h("header", heading), quiet("No further attempt."))
        return column(request, folder, rows[index], f"{heading}, attempt {rows[index].attempt}")

    pairs = []
    for index in indices:
        old = side("Before", before.folder, old_rows, index)
        new = side("After", after.folder, new_rows, index)
        pairs.append(h("div.columns", old, new))
    back = h("nav.actions", request.link("All tasks", "compare", before=request["before"]))
    return Page(name, (back, pairs, pager), "two checkpoints", live=False)


def _choice_page(request: PageRequest) -> Page:
    """List the evaluations that share a task with the request's, those in the same parent folder first."""
    site = request.site
    own_tasks = _task_names(site, request.folder, request["job"])
    others = [
        path
        for path in _evaluations_below(site, site.root)
        if path != request.folder and own_tasks & _task_names(site, path)
    ]
    others.sort(key=lambda path: path.parent != request.folder.parent)
    shown, pager = request.paged(others)
    rows = [(request.link(site.name(path), "compare", before=site.address(path)),) for path in shown]
    none = notice("No other evaluation here has these tasks. View a folder that holds both.", tone="")
    return Page(f"Compare {request.folder.name}", (table(("With, as the earlier one",), rows) or none, pager))


def _evaluations_below(site: Site, folder: Path, depth: int = _MAX_NESTING) -> Iterator[Path]:
    """Yield the evaluations and Harbor jobs below a folder, including those inside runs and campaigns."""
    if depth == 0:
        return
    for path, kind in site.discover(folder):
        if kind in ("eval", "harbor"):
            yield path
        elif kind in ("run", "campaign"):
            yield from _evaluations_below(site, path, depth - 1)


def _task_names(site: Site, folder: Path, job: str = "") -> set[str]:
    """Return the names of an evaluation's tasks, without the `organisation/` that Harbor may leave out.

    The set is empty for a folder that cannot be compared, because it is damaged or is a job of several
    agents.
    """
    try:
        if site.kind(folder) == "harbor":
            results = site.results(folder, job)
            tasks = {} if results.jobs else results.tasks
        else:
            tasks = site.manifest(folder).tasks
    except (InputError, OSError):
        return set()
    return {name.rpartition("/")[2] for name in tasks}
