"""The pages that show many rollouts: a list that can be filtered and searched, and a group side by side.

A group is the set of attempts at one task that RL compares with each other. A `Row` is the short record of
one rollout, with its task, reward and stop reason, but without its turns.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from shellcamp.core.errors import InputError, suggest
from shellcamp.store.index import Row, StoredRow
from shellcamp.viewer.failure_causes import rollout_key, with_cause
from shellcamp.viewer.markup import Html, Node, badge, h, join, notice, quiet, section, table
from shellcamp.viewer.pages import (
    PAGE_SIZE,
    Page,
    PageRequest,
    guarded,
    has_passed,
    number_or_no_verdict,
    reward_badge,
)
from shellcamp.viewer.reading import name_of, read_row
from shellcamp.viewer.site import NotFound, Site
from shellcamp.viewer.steps import GROUPS_TITLE, groups_by_step, link_to_step_of, step_link
from shellcamp.viewer.transcripts import column

SEARCH_SECONDS = 5.0
"""The time after which a search stops, and offers a link to go on."""
_COLUMNS_PER_PAGE = 16
_UNESCAPED_IN_JSON = re.compile(r"[ !#-\[\]-~]*")
"""Matches a run of printable ASCII without a quote or a backslash. JSON stores such a run as it is."""
_CHARACTERS_BEFORE_MATCH = 40
_CHARACTERS_AFTER_MATCH = 60
_ERROR_CHARACTERS = 160
_KEPT_BY_FORM = ("at", "job", "cause")
_REWARD_FILTERS: dict[str, Callable[[Row], bool]] = {
    "passed": has_passed,
    "partial": lambda row: row.reward is not None and 0 < row.reward < 1,
    "failed": lambda row: row.reward is not None and row.reward <= 0,
    "error": lambda row: row.reward is None,
    "tampered": lambda row: bool(row.tampering),
}


def _group_of(row: Row) -> int | None:
    """Return the number of a rollout's group in RL, or None if it has none."""
    return row.group if isinstance(row, StoredRow) else None


def _failures_first(row: Row) -> tuple[bool, bool]:
    """Return a key that sorts failures first, then the rollouts without a verdict, and passes last."""
    return has_passed(row), row.reward is None


def _filtered(request: PageRequest, rows: Sequence[Row]) -> Sequence[Row]:
    """Keep the rows that pass the request's filters, apart from the search for text."""
    if reward := request["reward"].lower():
        if reward not in _REWARD_FILTERS:
            raise InputError(f"reward = {reward!r}: {suggest(reward, _REWARD_FILTERS)}")
        rows = list(filter(_REWARD_FILTERS[reward], rows))
    if cause := request["cause"]:
        keys = with_cause(request, cause)
        rows = [row for row in rows if rollout_key(row) in keys]
    if (low := request.number("min")) is not None:
        rows = [row for row in rows if row.reward is not None and row.reward >= low]
    if (high := request.number("max")) is not None:
        rows = [row for row in rows if row.reward is not None and row.reward <= high]
    if stop := request["stop"].lower():
        rows = [row for row in rows if row.stop.lower() == stop]
    if task := request["task"].strip().lower():
        rows = [row for row in rows if task in row.task.lower()]
    return rows


def _filter_form(request: PageRequest, rows: Sequence[Row]) -> Html:
    """Make the form of filters, filled in as the request has them."""

    def choice(key: str, names: Sequence[str]) -> Html:
        chosen = request[key].lower()
        options = [h("option", name, selected="" if name.lower() == chosen else None) for name in names]
        return h("label", key.capitalize(), h("select", h("option", "any", value=""), options, name=key))

    def entry(key: str, label: str, kind: str = "search") -> Html:
        step = "any" if kind == "number" else None
        return h(f"label.{kind}", label, h("input", name=key, value=request[key], type=kind, step=step))

    return h(
        "form",
        (h("input", type="hidden", name=key, value=request[key]) for key in _KEPT_BY_FORM if request[key]),
        choice("reward", list(_REWARD_FILTERS)),
        entry("min", "At least", "number"),
        entry("max", "At most", "number"),
        choice("stop", sorted({row.stop for row in rows})),
        entry("task", "Task"),
        entry("text", "Text"),
        h("button", "Filter"),
        action="/rollouts",
        autocomplete="off",  # Otherwise a browser puts the last choices back into the form after Back.
    )


def _finder(site: Site, folder: Path, text: str) -> Callable[[Row], Node]:
    """Make a function that shows the first match of `text` in a rollout, or returns None if there is none."""
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    # The needle is the longest part of the text that JSON stores unescaped. A file that lacks it cannot
    # match, and so need not be parsed.
    needle = max(_UNESCAPED_IN_JSON.findall(text), key=len).lower().encode()

    def find(row: Row) -> Node:
        with suppress(OSError, InputError, ValueError):
            if isinstance(row, StoredRow) and needle not in _raw_bytes(folder, row).lower():
                return None
            for searched in read_row(site, folder, row).texts():
                if match := pattern.search(searched):
                    start, end = match.span()
                    before = searched[max(0, start - _CHARACTERS_BEFORE_MATCH) : start]
                    after = searched[end : end + _CHARACTERS_AFTER_MATCH]
                    return h("code", before, h("mark", match[0]), after)
        return None

    return find


def _raw_bytes(folder: Path, row: StoredRow) -> bytes:
    """Read a rollout's file with the least overhead, since a search reads thousands. A link is refused."""
    descriptor = os.open(f"{folder}/rollouts/{row.file}", os.O_RDONLY | os.O_NOFOLLOW)
    try:
        return os.read(descriptor, row.size)
    finally:
        os.close(descriptor)


def _search(request: PageRequest, rows: Sequence[Row]) -> tuple[list[tuple[Row, Node]], Html]:
    """Search the rows until a page is full or the time is up. Return the matches, and a link to go on."""
    find = _finder(request.site, request.folder, request["text"])
    deadline = time.monotonic() + SEARCH_SECONDS
    start = index = min(max(0, int(request.number("from") or 0)), len(rows))
    found: list[tuple[Row, Node]] = []
    while index < len(rows) and len(found) < PAGE_SIZE:
        if match := find(rows[index]):
            found.append((rows[index], match))
        index += 1
        if time.monotonic() >= deadline:
            break
    count = quiet(len(found), " found in rollouts ", min(start + 1, index), " to ", index, " of ", len(rows))
    more = request.link_with("Search on", **{"from": index}) if index < len(rows) else None
    return found, h("nav.pager", count, more)


def rollouts_page(request: PageRequest) -> Page:
    """List the rollouts that pass the request's filters.

    The folder is an evaluation, a training stage, or a job of the evaluation framework Harbor.
    """
    all_rows = request.site.rows(request.folder, request["job"])
    rows = _filtered(request, all_rows)
    is_evaluation = request.site.kind(request.folder) != "stage"
    if is_evaluation:
        rows = sorted(rows, key=_failures_first)
    if request["text"]:
        shown, pager = _search(request, rows)
        count = None
    else:
        page, pager = request.paged(rows)
        shown = [(row, quiet((row.error or "")[:_ERROR_CHARACTERS])) for row in page]
        order = ", failures first" if is_evaluation else None
        count = h("p.count", quiet(len(rows), " of ", len(all_rows), " rollouts", order))
    listing = _rollout_table(request, shown) or notice("No rollout matches.", tone="")
    cause_note = None
    if cause := request["cause"].replace("_", " "):
        show_all = request.link_with("Show all", cause=None, page=None)
        cause_note = h("p", f"Only those whose cause of failure is: {cause}. ", show_all)
    body = _filter_form(request, all_rows), cause_note, count, listing, pager
    return Page("Rollouts", body, request.site.name(request.folder), live=not request["text"])


def _rollout_table(request: PageRequest, shown: Sequence[tuple[Row, Node]]) -> Html:
    """Make a table of rollouts. Each comes with a last cell, which is its match or its error."""
    has_groups = any(_group_of(row) is not None for row, _ in shown)
    headers = ["Task", "Reward", "Stop", "#Attempt", "#Turns", ""]
    if has_groups:
        headers.insert(3, "#Group")
    lines = []
    for row, detail in shown:
        link = request.link(row.task, "rollout", name=name_of(row, request.folder))
        stop = join(row.stop, " ", badge("tampered", "bad") if row.tampering else None)
        cells: list[Node] = [link, reward_badge(row.reward), stop]
        if has_groups:
            cells.append(request.link(str(_group_of(row)), "group", group=_group_of(row)))
        lines.append([*cells, row.attempt, row.turns, detail])
    return table(headers, lines)


def group_section(request: PageRequest) -> Node:
    """List the groups of an RL stage with their rewards, the newest first.

    The parameter `step` keeps the groups that one optimizer step took.
    """
    request = request.within(GROUPS_TITLE)
    by_step = groups_by_step(request.site, request.folder)
    steps = {group: step for step, groups in by_step.items() for group in groups}
    by_group = defaultdict(list)
    stored, _ = request.site.stored(request.folder)
    for row in stored:
        if row.group is not None:
            by_group[row.group].append(row)
    wanted = sorted(by_group, reverse=True)
    filter_note = None
    if (step := request.number("step")) is not None:
        if step not in by_step:
            raise NotFound(f"No step {request['step']} has taken groups here.")
        wanted = [group for group in wanted if steps.get(group) == step]
        show_all = request.link_with("Show all", step=None, page=None)
        filter_note = h("p", f"Only the groups of step {step:.0f}. ", show_all)
    groups, pager = request.paged(wanted)
    lines = []
    for group in groups:
        rows = sorted(by_group[group], key=lambda row: row.attempt)
        rewards = [row.reward for row in rows if row.reward is not None]
        lines.append(
            (
                request.link(str(group), "group", group=group),
                step_link(request, steps[group], steps[group]) if group in steps else quiet("none yet"),
                rows[0].task,
                h("span.rewards", (reward_badge(row.reward) for row in rows)),
                number_or_no_verdict(fmean(rewards) if rewards else None),
                quiet("all equal" if len(rewards) > 1 and len(set(rewards)) == 1 else ""),
            )
        )
    headers = ("Group", "Step", "Task", "Rewards", "#Mean", "")
    return section(GROUPS_TITLE, filter_note, table(headers, lines), pager)


def group_page(request: PageRequest) -> Page:
    """Show the rollouts of an RL group, or all attempts at one task, side by side."""
    all_rows = request.site.rows(request.folder, request["job"])
    wanted = request.number("group")
    if wanted is None:
        rows = [row for row in all_rows if row.task == request["task"]]
    else:
        rows = [row for row in all_rows if _group_of(row) == wanted]
    if not rows:
        raise NotFound("No such task or group has a rollout here.")
    shown, pager = request.paged(rows, size=_COLUMNS_PER_PAGE)

    def heading(row: Row) -> str:
        if wanted is None and _group_of(row) is not None:
            return f"Group {_group_of(row)}, attempt {row.attempt}"
        return f"Attempt {row.attempt}"

    body = (
        None if wanted is None else h("nav.actions", guarded(link_to_step_of, request, int(wanted))),
        h("p.rewards", quiet("Rewards"), (reward_badge(row.reward) for row in shown)),
        h("div.columns", (column(request, request.folder, row, heading(row)) for row in shown)),
        pager,
    )
    return Page(rows[0].task, body, "attempts" if wanted is None else f"group {wanted:.0f}", live=False)
