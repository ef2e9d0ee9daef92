"""The page of an evaluation or a Harbor job: its score as a whole, by family and by task.

Harbor is another framework for evaluating agents, and a job is the folder of results that it writes. A family
is a set of related tasks. The cells here are those of an HTML table.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from shellcamp.evals.causes import error_causes
from shellcamp.evals.facets import facets
from shellcamp.evals.report import summarise, task_means
from shellcamp.evals.results import Results
from shellcamp.evals.statistics import mean_interval
from shellcamp.store.index import Row
from shellcamp.viewer.failure_causes import causes_section
from shellcamp.viewer.markup import Node, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import (
    SCORE_HEADERS,
    Page,
    PageRequest,
    damage_notice,
    error_count,
    floor_notice,
    guarded,
    interval,
    label_line,
    number,
    result_cells,
    score_cells,
    settings_fold,
)
from shellcamp.viewer.site import NotFound

_MAX_STOP_REASONS = 50
_MAX_ERROR_CAUSES = 10


def evaluation_page(request: PageRequest) -> Page:
    """Show an evaluation or a Harbor job. A job with several agents gets a list of them instead."""
    site, folder = request.site, request.folder
    results = site.results(folder, request["job"])
    title = f"{folder.name} {request['job']}".strip()
    if results.jobs:  # A mean over several agents would say nothing.
        rows = [(request.link(name, job=name), *result_cells(job)) for name, job in results.jobs.items()]
        body = label_line(results.label_reasons), section("Agents", table(("Agent", *SCORE_HEADERS), rows))
        return Page(title, body, "Harbor job")
    manifest = None if results.harbor else site.manifest(folder)
    links = request.link("All rollouts", "rollouts"), request.link("Compare with another", "compare")
    parts = (
        label_line(results.label_reasons),
        _headline(results),
        floor_notice(results),
        h("nav.actions", links),
        damage_notice(site.stored(folder)[1]) if manifest else None,
        (notice(note, tone="") for note in results.notes),
        guarded(causes_section, request, folder),
        _breakdown(request, results),
        stops_and_errors(request, results.rows),
        settings_fold(manifest.settings) if manifest else None,
    )
    return Page(title, parts, "evaluation" if manifest else "Harbor job")


def _headline(results: Results) -> Node:
    """Show the mean and the counts. A named benchmark leads with the mean that counts errors as zero."""
    summary = summarise(results.rows)
    mean = join(number(summary.mean), interval(summary.ci95))
    errors_as_zero = join(number(summary.mean_errors_as_zero), interval(summary.ci95_errors_as_zero))
    figures: dict[str, Node]
    if results.benchmark:
        figures = {f"{results.benchmark}, errors as zero": errors_as_zero, "Without errors": mean}
    elif summary.errors:
        figures = {"Mean": mean, "With errors as zero": errors_as_zero}
    else:
        figures = {"Mean": mean}
    figures["Passed"] = join(summary.passed, quiet("/", summary.attempts))
    figures["Errors"] = error_count(summary.errors)
    figures["Tasks"] = summary.tasks
    if results.unfinished:
        figures["Tasks"] = join(summary.tasks, quiet("/", len(results.tasks)))
        figures["Not run yet"] = results.unfinished
    return tiles(figures)


def _breakdown(request: PageRequest, results: Results) -> Node:
    """Show the scores by group and by task.

    The parameter `by` chooses the grouping, `value` keeps the tasks of one group, `order` sorts the tasks,
    and `group_order` sorts the groups.
    """
    rows_by_task = defaultdict(list)
    for row in results.rows:
        rows_by_task[row.task].append(row)
    groupings = _groupings(results)
    key = request["by"] or next(iter(groupings), "")
    groups = groupings.get(key, {})
    title = "By group" if len(groupings) > 1 else f"By {key}"
    in_groups = request.within(title)
    names = list(rows_by_task)
    filter_note = None
    if value := request["value"]:
        if value not in groups:
            raise NotFound(f"No task has {key} = {value}.")
        names = [name for name in names if name in groups[value]]
        filter_note = h("p", f"Only {key} {value}. ", in_groups.link_with("Show all", value=None, page=None))
    by_task = _task_table(request.within("By task"), results, names, rows_by_task)
    by_group = _group_table(in_groups, key, groups, rows_by_task)
    tabs = in_groups.tabs("by", list(groupings), key, value=None, page=None, groups=None)
    return section(title, tabs, by_group), section("By task", filter_note, by_task)


def _groupings(results: Results) -> dict[str, dict[str, set[str]]]:
    """Return the useful ways to group the tasks: by family, and by keys of their metadata.

    An example is `{"difficulty": {"easy": {"task-a", "task-b"}, "hard": {"task-c"}}}`.
    """
    families = defaultdict(set)
    for name, task in results.tasks.items():
        families[task.family].add(name)
    groupings = {}
    if len(families) < len(results.tasks):
        groupings["family"] = dict(sorted(families.items()))
    for key, groups in facets(results.tasks).items():
        if len(groups) > 1:
            groupings[key] = groups
    return groupings


def _group_table(
    request: PageRequest, key: str, groups: Mapping[str, set[str]], rows_by_task: Mapping[str, list[Row]]
) -> Node:
    """List the groups of tasks that have a rollout, in the order that the request asks for."""
    summaries = {}
    for value in [request["value"]] if request["value"] else groups:
        if rows := [row for name in sorted(groups[value]) for row in rows_by_task.get(name, ())]:
            summaries[value] = summarise(rows)
    means = {value: summary.mean for value, summary in summaries.items() if summary.mean is not None}
    values, tabs = request.ordered(list(summaries), means, "group_order", groups=None)
    shown, pager = request.paged(values, "groups")
    lines = [
        (
            request.link_with(value, value=value, page=None),
            summaries[value].tasks,
            *score_cells(summaries[value]),
        )
        for value in shown
    ]
    # A leading # is stripped from the key, since `table` takes it to mean a column of numbers.
    return tabs, table((key.lstrip("#").capitalize(), "#Tasks", *SCORE_HEADERS), lines), pager


def _task_table(
    request: PageRequest, results: Results, names: list[str], rows_by_task: Mapping[str, list[Row]]
) -> Node:
    """List the named tasks in the order that the request asks for."""
    names, tabs = request.ordered(names, task_means(results.rows), "order", page=None)
    shown, pager = request.paged(names)
    lines = [(request.link(name, "group", task=name), *_task_cells(rows_by_task[name])) for name in shown]
    return tabs, table(("Task", *SCORE_HEADERS), lines), pager


def _task_cells(rows: Sequence[Row]) -> Sequence[Node]:
    """Make one task's score cells. Their interval is over attempts, and not over tasks as elsewhere."""
    rewards = [row.reward for row in rows if row.reward is not None]
    return score_cells(summarise(rows).model_copy(update={"ci95": mean_interval(rewards, len(rewards))}))


def stops_and_errors(request: PageRequest, rows: Sequence[Row]) -> Node:
    """Show why rollouts stopped, and the causes for which some got no verdict."""
    stops = [
        (request.link(stop, "rollouts", stop=stop), count, f"{count / len(rows):.1%}")
        for stop, count in Counter(row.stop for row in rows).most_common(_MAX_STOP_REASONS)
    ]
    stop_parts = [table(("Stop", "#Rollouts", "#Share"), stops)]
    if tampered := sum(1 for row in rows if row.tampering):
        link = request.link(join(tampered, " tampered with the tests"), "rollouts", reward="tampered")
        stop_parts.append(notice(link))
    unscored = [row for row in rows if row.reward is None]
    causes = [(cause.kind, cause.cause, cause.count) for cause in error_causes(unscored)[:_MAX_ERROR_CAUSES]]
    error_parts = [table(("Kind", "Cause", "#Rollouts"), causes)]
    if unscored:
        link = request.link("Every rollout without a verdict", "rollouts", reward="error")
        error_parts.append(h("p", link))
    return section("Stop reasons", stop_parts), section("Errors", error_parts)
