"""Curves and intervals as inline SVG. Positions are in percent, so that a chart fits any screen."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from shellcamp.viewer.markup import Html, h, quiet

Point = tuple[float, float | None]
"""A position on the x axis, such as a step, and the value there. None is a missing value."""
_MAX_STRETCHES = 400
"""A long curve is cut into this many stretches, and only a few points of each are drawn."""
_MAX_DOTS = 40
"""A curve with more points than this is drawn as a line without dots."""


def interval_bar(value: float | None, bounds: tuple[float, float] | None, low: float = 0) -> Html:
    """Draw a value and its interval on a scale from `low` to 1, or nothing if they do not fit that scale.

    `bounds` is the interval. `low` is 0 for a score, and -1 for a change in score.
    """
    if value is None:
        return Html()
    start, end = bounds or (value, value)
    if not low <= start <= end <= 1:
        return Html()

    def x(at: float) -> str:
        return f"{100 * (at - low) / (1 - low):.1f}%"

    return h(
        "svg.bar",
        h("line.track", x1="0", x2="100%", y1=7, y2=7),
        h("line.zero", x1=x(0), x2=x(0), y1=0, y2=14) if low else None,
        h("line.span", x1=x(start), x2=x(end), y1=7, y2=7),
        h("circle", cx=x(value), cy=7, r=3.5),
        aria_hidden="true",
    )


@dataclass(frozen=True)
class _Axes:
    """The ranges that a curve's axes cover: `first` to `last` across, and `low` to `high` upwards."""

    first: float
    last: float
    low: float
    high: float

    def x(self, at: float) -> float:
        """Return the distance from the left edge, in percent. A single point lies in the middle."""
        if self.last > self.first:
            return round(100 * (at - self.first) / (self.last - self.first), 2)
        return 50

    def y(self, value: float) -> float:
        """Return the distance from the top edge, in percent."""
        return round(100 * (self.high - value) / (self.high - self.low), 2)


def curve(
    title: str,
    points: Sequence[Point],
    *,
    share: bool = False,
    intervals: Mapping[float, tuple[float, float]] | None = None,
    unit: str = "step",
    address_of: Callable[[float], str | None] = lambda at: None,
) -> Html:
    """Draw a line chart. A missing value is shown as a gap with a dot at the top, and never as a zero.

    With `share`, the y axis runs from 0 to 1 if the values allow it. `intervals` holds error bars by their
    position on the x axis, and `unit` names that axis. `address_of` gives the page that a click on a position
    leads to, if there is one.
    """
    if not points:
        return Html()
    intervals = intervals or {}
    values = [value for _, value in points if value is not None]
    for bounds in intervals.values():
        values += bounds
    axes = _Axes(points[0][0], points[-1][0], *_value_range(values or [0], share))
    marks = list(_grid_and_labels(axes, unit))
    for at, (bottom, top) in intervals.items():
        x = f"{axes.x(at)}%"
        marks.append(h("line.span", x1=x, x2=x, y1=f"{axes.y(bottom)}%", y2=f"{axes.y(top)}%"))
    shown = list(_thinned(points))
    lines = []
    for is_gap, neighbours in groupby(shown, lambda point: point[1] is None):
        segment = list(neighbours)
        corners = [f"{axes.x(at)},{axes.y(value)}" for at, value in segment if value is not None]
        lines.append(h("polyline", points=" ".join(corners)))
        if is_gap or len(shown) <= _MAX_DOTS or len(segment) == 1:
            marks += (_dot(axes, point, unit) for point in segment)
    # A polyline takes no percentages, so the lines lie in an inner image that is stretched to fit.
    stretched = h("svg", lines, viewBox="0 0 100 100", preserveAspectRatio="none")
    # An image hides what is inside it from screen readers, so a curve with links is a group.
    links = list(_links(axes, shown, unit, address_of))
    hint = h("small", f" (click a {unit})") if links else None
    plot = h(
        "svg", marks, stretched, links, role="group" if links else "img", aria_label=f"{title}, by {unit}"
    )
    return h(
        "figure",
        h("figcaption", quiet(title, hint), h("b", _short_number(points[-1][1]))),
        h("div.plot", plot),
    )


def _value_range(values: Sequence[float], share: bool) -> tuple[float, float]:
    """Return round limits for the y axis, which include zero and all the values."""
    low, high = min(0, *values), max(0, *values)
    # If all values are about zero, the range has no size from which to take a logarithm.
    if (share and low == 0 and high <= 1) or high - low < 1e-30:
        return 0, 1
    step = 10.0 ** math.floor(math.log10(high - low)) / 2
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _grid_and_labels(axes: _Axes, unit: str) -> Iterator[Html]:
    for level in (axes.low, (axes.low + axes.high) / 2, axes.high):
        y = f"{axes.y(level)}%"
        yield h("line.grid", x1=0, x2="100%", y1=y, y2=y)
        yield h("text.y", _short_number(level), x=-8, y=y)
    has_width = axes.last > axes.first
    tag = "text" if has_width else "text.middle"
    yield h(tag, f"{unit} {axes.first:.0f}", x=f"{axes.x(axes.first)}%", y="100%", dy=17)
    if has_width:
        yield h("text.end", f"{axes.last:.0f}", x="100%", y="100%", dy=17)


def _thinned(points: Sequence[Point]) -> Iterator[Point]:
    """Keep the lowest point, the highest point and one gap of each stretch, so that no spike goes unseen."""
    size = math.ceil(len(points) / _MAX_STRETCHES)
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        known = sorted((point for point in stretch if point[1] is not None), key=lambda point: point[1] or 0)
        gaps = [point for point in stretch if point[1] is None]
        yield from sorted({*known[:1], *known[-1:], *gaps[:1]}, key=lambda point: point[0])


def _dot(axes: _Axes, point: Point, unit: str) -> Html:
    """Mark a point, with its value as a tooltip. A missing value is marked at the top edge."""
    at, value = point
    tooltip = _tooltip(point, unit)
    if value is None:
        return h("circle.gap", tooltip, cx=f"{axes.x(at)}%", cy="0%", r=2.5)
    return h("circle", tooltip, cx=f"{axes.x(at)}%", cy=f"{axes.y(value)}%", r=2.5)


def _links(
    axes: _Axes, points: Sequence[Point], unit: str, address_of: Callable[[float], str | None]
) -> Iterator[Html]:
    """Yield a link for each point that has a page. It is as high as the chart, and so easy to hit."""
    positions = [axes.x(at) for at, _ in points]
    edges = [0, *((left + right) / 2 for left, right in pairwise(positions)), 100]
    for point, (left, right) in zip(points, pairwise(edges), strict=True):
        if address := address_of(point[0]):
            size = {"x": f"{left:.2f}%", "width": f"{right - left:.2f}%", "height": "100%"}
            yield h("a", h("rect.strip", _tooltip(point, unit), **size), href=address)


def _tooltip(point: Point, unit: str) -> Html:
    at, value = point
    return h("title", f"{unit} {at:.0f}: {_short_number(value)}")


def _short_number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
