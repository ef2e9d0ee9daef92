"""The rollouts of an evaluation or a stage: filtered, searched, and in their groups."""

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
from shellcamp.viewer.markup import Html, Node, badge, h, join, notice, quiet, table
from shellcamp.viewer.pages import PAGE_SIZE, Page, Request, number, reward_badge
from shellcamp.viewer.reading import name_of, read_row
from shellcamp.viewer.site import NotFound, Site
from shellcamp.viewer.transcripts import column

SEARCH_SECONDS = 5.0
_COLUMNS = 16
_REWARDS: dict[str, Callable[[Row], bool]] = {
    "passed": lambda row: row.reward is not None and row.reward >= 1,
    "partial": lambda row: row.reward is not None and 0 < row.reward < 1,
    "failed": lambda row: row.reward is not None and row.reward <= 0,
    "error": lambda row: row.reward is None,
    "tampered": lambda row: bool(row.tampering),
}


def _group_of(row: Row) -> int | None:
    return row.group if isinstance(row, StoredRow) else None


def _filtered(request: Request, rows: Sequence[Row]) -> Sequence[Row]:
    if reward := request["reward"].lower():
        if reward not in _REWARDS:
            raise InputError(f"reward = {reward!r}: {suggest(reward, _REWARDS)}")
        rows = list(filter(_REWARDS[reward], rows))
    if (low := request.number("min")) is not None:
        rows = [row for row in rows if row.reward is not None and row.reward >= low]
    if (high := request.number("max")) is not None:
        rows = [row for row in rows if row.reward is not None and row.reward <= high]
    if stop := request["stop"].lower():
        rows = [row for row in rows if row.stop.lower() == stop]
    if task := request["task"].strip().lower():
        rows = [row for row in rows if task in row.task.lower()]
    return rows


def _form(request: Request, rows: Sequence[Row]) -> Html:
    def choice(key: str, names: Sequence[str]) -> Html:
        options = [h("option", n, selected="" if n.lower() == request[key].lower() else None) for n in names]
        return h("label", key.capitalize(), h("select", h("option", "any", value=""), options, name=key))

    def entry(key: str, label: str, kind: str = "search") -> Html:
        step = "any" if kind == "number" else None
        return h(f"label.{kind}", label, h("input", name=key, value=request[key], type=kind, step=step))

    return h(
        "form",
        (h("input", type="hidden", name=key, value=request[key]) for key in ("at", "job") if request[key]),
        choice("reward", list(_REWARDS)),
        entry("min", "At least", "number"),
        entry("max", "At most", "number"),
        choice("stop", sorted({row.stop for row in rows})),
        entry("task", "Task"),
        entry("text", "Text"),
        h("button", "Filter"),
        action="/rollouts",
    )


def _finder(site: Site, folder: Path, text: str) -> Callable[[Row], Node]:
    """Gives the first match in a rollout, with the words around it."""
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    # JSON keeps these characters as they are, so a file without them need not be parsed.
    plain = max(re.findall(r"[ !#-\[\]-~]*", text), key=len).lower().encode()

    def find(row: Row) -> Node:
        with suppress(OSError, InputError, ValueError):
            if isinstance(row, StoredRow):
                fd = os.open(f"{folder}/rollouts/{row.file}", os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    if plain not in os.read(fd, row.size).lower():
                        return None
                finally:
                    os.close(fd)
            for each in read_row(site, folder, row).texts():
                if hit := pattern.search(each):
                    start, end = hit.span()
                    return h(
                        "code", each[max(0, start - 40) : start], h("mark", hit[0]), each[end : end + 60]
                    )
        return None

    return find


def _search(request: Request, rows: Sequence[Row]) -> tuple[list[tuple[Row, Node]], Html]:
    """It stops at a full page or when its time is up, and links to the rest."""
    find, deadline = _finder(request.site, request.folder, request["text"]), time.monotonic() + SEARCH_SECONDS
    start = place = min(max(0, int(request.number("from") or 0)), len(rows))
    found: list[tuple[Row, Node]] = []
    while place < len(rows) and len(found) < PAGE_SIZE and (place == start or time.monotonic() < deadline):
        if match := find(rows[place]):
            found.append((rows[place], match))
        place += 1
    told = quiet(len(found), " found in rollouts ", min(start + 1, place), " to ", place, " of ", len(rows))
    more = request.changed("Search on", **{"from": place}) if place < len(rows) else None
    return found, h("nav.pager", told, more)


def rollouts(request: Request) -> Page:
    everything = request.site.rows(request.folder, request["job"])
    rows = _filtered(request, everything)
    if request["text"]:
        shown, pager = _search(request, rows)
    else:
        page, pager = request.paged(rows)
        shown = [(row, quiet((row.error or "")[:160])) for row in page]
    grouped = any(_group_of(row) is not None for row, _ in shown)
    lines = [
        (
            request.link(row.task, "rollout", name=name_of(row, request.folder)),
            *([request.link(str(_group_of(row)), "group", group=_group_of(row))] if grouped else []),
            row.attempt,
            row.turns,
            reward_badge(row.reward),
            join(row.stop, " ", badge("tampered", "bad") if row.tampering else None),
            detail,
        )
        for row, detail in shown
    ]
    headers = ("Task", *["#Group"] * grouped, "#Attempt", "#Turns", "Reward", "Stop", "")
    count = None if request["text"] else h("p.count", quiet(len(rows), " of ", len(everything), " rollouts"))
    listing = table(headers, lines) or notice("No rollout matches.", tone="")
    return Page("Rollouts", (_form(request, everything), count, listing, pager), live=not request["text"])


def group_table(request: Request) -> Node:
    """Of RL, the newest first."""
    grouped = defaultdict(list)
    for row in request.site.stored(request.folder)[0]:
        if row.group is not None:
            grouped[row.group].append(row)
    numbers, pager = request.paged(sorted(grouped, reverse=True))
    lines = []
    for each in numbers:
        rows = sorted(grouped[each], key=lambda row: row.attempt)
        rewards = [row.reward for row in rows if row.reward is not None]
        lines.append(
            (
                request.link(str(each), "group", group=each),
                rows[0].task,
                h("span.rewards", (reward_badge(row.reward) for row in rows)),
                number(fmean(rewards)) if rewards else quiet("no verdict"),
                quiet("all equal" if len(rewards) > 1 and len(set(rewards)) == 1 else ""),
            )
        )
    return table(("Group", "Task", "Rewards", "#Mean", ""), lines), pager


def group(request: Request) -> Page:
    """An RL group, or the attempts at one task."""
    everything, wanted = request.site.rows(request.folder, request["job"]), request.number("group")
    if wanted is None:
        rows = [row for row in everything if row.task == request["task"]]
    else:
        rows = [row for row in everything if _group_of(row) == wanted]
    if not rows:
        raise NotFound("No such task or group has a rollout here.")
    shown, pager = request.paged(rows, size=_COLUMNS)

    def heading(row: Row) -> str:
        mixed = wanted is None and _group_of(row) is not None
        return f"Group {_group_of(row)}, attempt {row.attempt}" if mixed else f"Attempt {row.attempt}"

    body = (
        h("p.rewards", quiet("Rewards"), (reward_badge(row.reward) for row in shown)),
        h("div.columns", (column(request, request.folder, row, heading(row)) for row in shown)),
        pager,
    )
    return Page(rows[0].task, body, "attempts" if wanted is None else f"group {wanted:.0f}", live=False)
