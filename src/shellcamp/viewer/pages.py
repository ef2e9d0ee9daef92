"""What every view shares: its address, paging, and how scores and faults are shown."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.records import Verdict
from shellcamp.evals.report import Summary, label_for, summarise
from shellcamp.evals.results import Results
from shellcamp.viewer.charts import interval_bar
from shellcamp.viewer.markup import Html, Node, badge, fold, h, join, notice, quiet, table
from shellcamp.viewer.site import Site

T = TypeVar("T")
PAGE_SIZE = 50
SCORE_HEADERS = ("#Mean", "", "95% interval", "#Passed", "#Errors")
GOOD = ("pass", "passed", "promoted", "sound")
BAD = ("fail", "failed", "needs_repair")


@dataclass(frozen=True)
class Page:
    title: str
    body: Node
    kind: str = ""
    live: bool = True
    """Its content may change while it is open."""


@dataclass(frozen=True)
class Request:
    site: Site
    view: str
    query: Mapping[str, str]

    @classmethod
    def of(cls, site: Site, target: str) -> "Request":
        path, _, query = target.partition("?")
        try:
            return cls(site, path.removeprefix("/"), dict(parse_qsl(query, errors="surrogatepass")))
        except ValueError as error:
            raise InputError("The address is not valid UTF-8.") from error

    @cached_property
    def folder(self) -> Path:
        return self.site.folder(self["at"])

    def __getitem__(self, key: str) -> str:
        return self.query.get(key, "")

    def number(self, key: str) -> float | None:
        try:
            if math.isfinite(value := float(self[key])):
                return value
        except ValueError:
            if not self[key].strip():
                return None
        raise InputError(f"{key} = {self[key]!r}: give a number.")

    def url(self, view: str, at: Path | None = None, /, **query: str | int | None) -> str:
        """Without `at` it stays with this folder and agent."""
        place = {"at": self.site.address(at or self.folder), "job": None if at else self["job"]}
        given = {key: str(value) for key, value in (place | query).items() if value not in (None, "")}
        return f"/{view}?{urlencode(sorted(given.items()), safe='/', errors='surrogatepass')}".rstrip("?")

    def link(self, text: Node, view: str = "", at: Path | None = None, /, **query: str | int | None) -> Html:
        return h("a", text, href=self.url(view, at, **query))

    def changed(self, text: Node, /, **changes: str | int | None) -> Html:
        """A link to this view with other parameters."""
        query: dict[str, Any] = {key: value for key, value in self.query.items() if key != "at"} | changes
        return self.link(text, self.view, **query)

    def paged(self, items: Sequence[T], key: str = "page", size: int = PAGE_SIZE) -> tuple[Sequence[T], Html]:
        """One page of the items, and the links to the others."""
        if (last := math.ceil(len(items) / size)) <= 1:
            return items, Html()
        page = min(max(1, int(self.number(key) or 1)), last)
        shown, start = items[(page - 1) * size : page * size], (page - 1) * size
        targets = {"First": 1, "Previous": page - 1, "Next": page + 1, "Last": last}
        links = [
            self.changed(name, **{key: to if to > 1 else None})
            for name, to in targets.items()
            if to != page and 1 <= to <= last
        ]
        return shown, h("nav.pager", quiet(start + 1, " to ", start + len(shown), " of ", len(items)), links)

    def tabs(self, key: str, names: Sequence[str], chosen: str, **reset: None) -> Html:
        def tab(name: str) -> Html:
            return self.changed(name, **reset, **{key: None if name == names[0] else name})

        return h("nav.tabs", (h("b", name) if name == chosen else tab(name) for name in names))


def explain(error: Exception) -> str:
    known = isinstance(error, ShellcampError | OSError)
    return str(error) if known else f"This cannot be shown, as its files are damaged ({error!r:.200})"


def guarded(part: Callable[..., Node], *arguments: object) -> Html:
    """A file may hold anything, and spoils only the part of a page that needs it."""
    try:
        return join(part(*arguments))
    except Exception as error:
        return notice(explain(error), tone="bad")


def guarded_row(name: Node, cells: Callable[..., Sequence[Node]], *arguments: object) -> Sequence[Node]:
    try:
        return name, *cells(*arguments)
    except Exception as error:
        return (join(name, notice(explain(error), tone="bad")),)


def number(value: float | None, sign: str = "") -> str:
    return "none" if value is None else f"{value:{sign}.3f}"


def interval(bounds: tuple[float, float] | None, sign: str = "") -> Html:
    return h("span.interval", f"{number(bounds[0], sign)} to {number(bounds[1], sign)}" if bounds else None)


def errors(count: int) -> Node:
    return badge(count, "warn") if count else quiet(0)


def score_cells(summary: Summary) -> tuple[Node, ...]:
    return (
        h("b", number(summary.mean)) if summary.mean is not None else quiet("no verdict"),
        interval_bar(summary.mean, summary.ci95),
        interval(summary.ci95),
        join(summary.passed, quiet("/", summary.attempts)),
        errors(summary.errors),
    )


def result_cells(results: Results) -> tuple[Node, ...]:
    """A named benchmark's headline counts errors as zero, with the other mean beside it."""
    summary = summarise(results.rows)
    if not (results.benchmark and summary.errors):
        return score_cells(summary)
    strict = {"mean": summary.mean_errors_as_zero, "ci95": summary.ci95_errors_as_zero}
    mean, bar, bounds, *counts = score_cells(summary.model_copy(update=strict))
    return mean, bar, join(bounds, h("small", f"errors as zero; {number(summary.mean)} without")), *counts


def reward_badge(reward: float | None) -> Html:
    if reward is None:
        return badge("error", "warn")
    text = f"{reward:.4g}"
    if text == "1" and reward < 1:  # It did not pass.
        text = str(reward)
    return badge(text, "good" if reward >= 1 else "bad" if reward <= 0 else "")


def status_badge(status: str) -> Html:
    tone = "good" if status in GOOD else "bad" if status in BAD else "warn" * (status == "blocked")
    return badge(status.replace("_", " "), tone)


def gain(verdict: Verdict, *, gate: bool = True) -> Html:
    change = h("b", number(verdict.delta, "+")), " ", interval(verdict.ci95, "+")
    return h("span.gain", change, (" ", status_badge(verdict.verdict)) if gate else None)


def label_badge(label: str) -> Html:
    return badge(label, "label")


def label_line(reasons: Sequence[str]) -> Html:
    return h("p.label-line", label_badge(label_for(reasons)), " ", quiet("; ".join(reasons)))


def damage(files: Sequence[Path]) -> Node:
    if not files:
        return None
    return notice("Files that cannot be read, and count as not run: ", len(files), f", as {files[0].name}")


def settings_fold(settings: Mapping[str, object]) -> Html:
    shown = {key: without_credentials(str(value)) for key, value in settings.items() if value is not None}
    rows = [(h("code", key), h("code", value)) for key, value in shown.items()]
    return h("section", fold("Settings", table(("Key", "Value"), rows)))
