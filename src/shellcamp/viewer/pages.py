"""What all pages share: the request with its links and paging, and the display of scores and faults.

A gate is here the statistical test of whether one evaluation beats another. A score's label is `benchmark` if
it counts as a result on a benchmark, and `proxy` otherwise. The cells are those of an HTML table.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.records import Verdict
from shellcamp.evals.report import Summary, label_for, summarise
from shellcamp.evals.results import Results
from shellcamp.store.index import Row
from shellcamp.viewer.charts import interval_bar
from shellcamp.viewer.markup import Html, Node, anchor, badge, fold, h, join, notice, quiet, table
from shellcamp.viewer.site import Site

T = TypeVar("T")
PAGE_SIZE = 50
SCORE_HEADERS = ("#Mean", "", "95% interval", "#Passed", "#Errors")
"""The headers of the cells that `score_cells` and `result_cells` make.

A leading # tells `markup.table` that the column holds numbers.
"""
_ORDERS = ("by name", "lowest first", "highest first")
_FLOOR_ANSWER_CHARACTERS = 60
_STATUS_TONES = {
    "pass": "good",
    "passed": "good",
    "promoted": "good",
    "sound": "good",
    "fail": "bad",
    "failed": "bad",
    "needs_repair": "bad",
    "blocked": "warn",
}


@dataclass(frozen=True)
class Page:
    """What a view returns. `routes.py` puts the header and the document around it."""

    title: str
    body: Node
    kind: str = ""
    """What the page shows, such as "run". It stands beside the title."""
    live: bool = True
    """Whether the content may change while the page is open, so that the page should refresh itself."""


@dataclass(frozen=True)
class PageRequest:
    """The address of a page, `/VIEW?at=FOLDER&...`, from which the page's own links are made too.

    `request["key"]` is the value of a parameter, or "" if it was not given.
    """

    site: Site
    view: str
    query: Mapping[str, str]
    section: str = ""
    """The title of the section that is being made, if the page's tabs and pagers are to lead back to it."""

    @classmethod
    def parse(cls, site: Site, target: str) -> "PageRequest":
        """Read a URL's path and query. Its fragment is ignored."""
        path, _, query = target.partition("#")[0].partition("?")
        try:
            return cls(site, path.removeprefix("/"), dict(parse_qsl(query, errors="surrogatepass")))
        except ValueError as error:
            raise InputError("The address is not valid UTF-8.") from error

    @cached_property
    def folder(self) -> Path:
        """The folder that the page is about. NotFound is raised if there is none."""
        return self.site.folder(self["at"])

    def within(self, section: str) -> "PageRequest":
        """Return this request for making the section with this title.

        Its tabs, pagers and other links to the same view open that section, and not the top of the page.
        """
        return replace(self, section=section)

    def __getitem__(self, key: str) -> str:
        return self.query.get(key, "")

    def number(self, key: str) -> float | None:
        """Return a parameter as a finite number, or None if it is blank."""
        if not self[key].strip():
            return None
        with suppress(ValueError):
            value = float(self[key])
            if math.isfinite(value):
                return value
        raise InputError(f"{key} = {self[key]!r}: give a number.")

    def url(self, view: str, at: Path | None = None, /, **query: str | int | None) -> str:
        """Return the address of a view of the folder `at`, with the parameters in `query`.

        Without `at`, the address keeps this page's folder and its parameter `job`, which picks one agent from
        results that hold several.
        """
        place = {"at": self.site.address(at or self.folder), "job": None if at else self["job"]}
        given = {key: str(value) for key, value in (place | query).items() if value not in (None, "")}
        return f"/{view}?{urlencode(sorted(given.items()), safe='/', errors='surrogatepass')}".rstrip("?")

    def link(self, text: Node, view: str = "", at: Path | None = None, /, **query: str | int | None) -> Html:
        """Make a link that shows `text`, to the address that `url` makes of the other arguments."""
        return h("a", text, href=self.url(view, at, **query))

    def link_with(self, text: Node, /, **changes: str | int | None) -> Html:
        """Make a link to this same view with some parameters changed. None removes a parameter."""
        query: dict[str, Any] = {key: value for key, value in self.query.items() if key != "at"} | changes
        return h("a", text, href=self.url(self.view, **query) + fragment(self.section))

    def paged(self, items: Sequence[T], key: str = "page", size: int = PAGE_SIZE) -> tuple[Sequence[T], Html]:
        """Return the items on the page that the parameter `key` numbers, and links to the other pages."""
        last = math.ceil(len(items) / size)
        if last <= 1:
            return items, Html()
        page = min(max(1, int(self.number(key) or 1)), last)
        start = (page - 1) * size
        shown = items[start : start + size]
        targets = {"First": 1, "Previous": page - 1, "Next": page + 1, "Last": last}
        links = [
            self.link_with(name, **{key: target if target > 1 else None})
            for name, target in targets.items()
            if target != page and 1 <= target <= last
        ]
        return shown, h("nav.pager", quiet(start + 1, " to ", start + len(shown), " of ", len(items)), links)

    def tabs(self, key: str, names: Sequence[str], chosen: str, **reset: None) -> Html:
        """Make a tab for each of the `names`, which sets the URL's parameter `key` to that name.

        `chosen` is the present tab, and the first name is the default. Each keyword in `reset`, as in
        `page=None`, is a parameter that the tabs' links drop. A single name gets no tab.
        """

        def tab(name: str) -> Html:
            if name == chosen:
                return h("b", name)
            return self.link_with(name, **reset, **{key: None if name == names[0] else name})

        return h("nav.tabs", map(tab, names)) if len(names) > 1 else Html()

    def ordered(
        self, names: list[str], scores: Mapping[str, float], key: str, **reset: None
    ) -> tuple[list[str], Html]:
        """Sort the names as the parameter `key` asks, and return them with the tabs that choose an order.

        By default they stay as they are. Sorted by score, those without one go last. `reset` is as in `tabs`.
        """
        order = self[key] if self[key] in _ORDERS else "by name"
        if order != "by name":
            sign = 1 if order == "lowest first" else -1
            names = sorted(names, key=lambda name: (name not in scores, sign * scores.get(name, 0)))
        return names, self.tabs(key, _ORDERS, order, **reset) if len(names) > 1 else Html()


def fragment(section: str) -> str:
    """Return the end of an address that opens the section with this title. No title gives no fragment."""
    return f"#{anchor(section)}" if section else ""


# Faults. Any file may be damaged. Its error then replaces only the part of the page that needs that file.


def error_notice(error: Exception) -> Html:
    """Show an error. One of an unexpected class is put down to damaged files."""
    if isinstance(error, ShellcampError | OSError):
        return notice(str(error), tone="bad")
    return notice(f"This cannot be shown, as its files are damaged ({error!r:.200})", tone="bad")


def guarded(part: Callable[..., Node], *arguments: object) -> Html:
    """Make a part of a page by calling `part`. If that raises an error, show the error in its place."""
    try:
        return join(part(*arguments))
    except Exception as error:
        return error_notice(error)


def guarded_row(name: Node, cells: Callable[..., Sequence[Node]], *arguments: object) -> Sequence[Node]:
    """Make a table's row from its name and a call of `cells`. An error is shown beside the name."""
    try:
        return name, *cells(*arguments)
    except Exception as error:
        return (join(name, error_notice(error)),)


def damage_notice(files: Sequence[Path]) -> Node:
    """Warn of the rollout files that cannot be read, if there are any."""
    if not files:
        return None
    return notice("Files that cannot be read, and count as not run: ", len(files), f", as {files[0].name}")


# Scores.


def has_passed(row: Row) -> bool:
    """Tell whether a rollout earned the full reward of 1."""
    return row.reward is not None and row.reward >= 1


def number(value: float | None, sign: str = "") -> str:
    """Format a score. With `sign="+"`, a positive one gets its sign too."""
    return "none" if value is None else f"{value:{sign}.3f}"


def number_or_no_verdict(value: float | None) -> Node:
    """Format a score, or say that there is none."""
    return quiet("no verdict") if value is None else number(value)


def interval(bounds: tuple[float, float] | None, sign: str = "") -> Html:
    """Show an interval as "LOW to HIGH"."""
    return h("span.interval", f"{number(bounds[0], sign)} to {number(bounds[1], sign)}" if bounds else None)


def error_count(count: int) -> Node:
    """Show a number of rollouts without a verdict, which stands out unless it is zero."""
    return badge(count, "warn") if count else quiet(0)


def score_cells(summary: Summary) -> tuple[Node, ...]:
    """Make the cells that go under `SCORE_HEADERS`."""
    return (
        h("b", number(summary.mean)) if summary.mean is not None else quiet("no verdict"),
        interval_bar(summary.mean, summary.ci95),
        interval(summary.ci95),
        join(summary.passed, quiet("/", summary.attempts)),
        error_count(summary.errors),
    )


def result_cells(results: Results) -> tuple[Node, ...]:
    """Make an evaluation's `score_cells`.

    On a benchmark, the mean counts errors as zero, and the mean without errors is shown beside it.
    """
    summary = summarise(results.rows)
    if not (results.benchmark and summary.errors):
        return score_cells(summary)
    strict = {"mean": summary.mean_errors_as_zero, "ci95": summary.ci95_errors_as_zero}
    mean, bar, bounds, *counts = score_cells(summary.model_copy(update=strict))
    return mean, bar, join(bounds, h("small", f"errors as zero; {number(summary.mean)} without")), *counts


def unfinished_note(results: Results) -> Node:
    """Say how many rollouts have yet to run, in the words of `report`, if there are any."""
    if not results.unfinished:
        return None
    return quiet(results.unfinished, " trials" if results.harbor else " rollouts", " have not run yet")


def floor_notice(results: Results) -> Node:
    """Show the floor, if there is one: the score of an agent that always gives the best constant answer."""
    floor = results.floor
    if not floor:
        return None
    answer = floor.answer[:_FLOOR_ANSWER_CHARACTERS]
    return notice(f"Floor: always answering {answer!r} would score {floor.score:.3f}.", tone="")


def reward_badge(reward: float | None) -> Html:
    """Show a rollout's reward, coloured by whether it passed. None is shown as an error."""
    if reward is None:
        return badge("error", "warn")
    text = f"{reward:.4g}"
    if reward >= 1:
        return badge(text, "good")
    if reward <= 0:
        return badge(text, "bad")
    return badge(str(reward) if text == "1" else text)  # Rounding must not make a near miss read as a pass.


def status_badge(status: str) -> Html:
    """Show the outcome of a gate, a trial or an audit in its colour."""
    return badge(status.replace("_", " "), _STATUS_TONES.get(status, ""))


def change(delta: float | None, bounds: tuple[float, float] | None, *more: Node) -> Html:
    """Show a change in score with its interval, followed by `more`."""
    return h("span.gain", h("b", number(delta, "+")), " ", interval(bounds, "+"), more)


def gain(verdict: Verdict) -> Html:
    """Show a comparison's change in score with its interval and its verdict, such as "pass"."""
    return change(verdict.delta, verdict.ci95, " ", status_badge(verdict.verdict))


def label_badge(label: str) -> Html:
    """Show a score's label, which is `benchmark` or `proxy`."""
    return badge(label, "label")


def label_line(reasons: Sequence[str]) -> Html:
    """Show a score's label, followed by the reasons why it is only a proxy."""
    return h("p.label-line", label_badge(label_for(reasons)), " ", quiet("; ".join(reasons)))


def settings_fold(settings: Mapping[str, object]) -> Html:
    """Show a folder's stored settings in a closed fold, without the credentials in any address."""
    shown = {key: without_credentials(str(value)) for key, value in settings.items() if value is not None}
    rows = [(h("code", key), h("code", value)) for key, value in shown.items()]
    return h("section", fold("Settings", table(("Key", "Value"), rows)))
