"""Curves and intervals as inline SVG. Widths are in percent, so they fit any screen."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from shellcamp.viewer.markup import Html, h, quiet

Point = tuple[float, float | None]
_MOST_POINTS = 400


def short(value: float | None) -> str:
    return "none" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def interval_bar(value: float | None, bounds: tuple[float, float] | None, low: float = 0) -> Html:
    """On a scale from `low` to 1. What does not fit that scale gets no picture."""
    ends = bounds or (value or 0, value or 0)
    if value is None or not low <= ends[0] <= ends[1] <= 1:
        return Html()

    def x(at: float) -> str:
        return f"{100 * (at - low) / (1 - low):.1f}%"

    return h(
        "svg.bar",
        h("line.track", x1="0", x2="100%", y1=7, y2=7),
        h("line.zero", x1=x(0), x2=x(0), y1=0, y2=14) if low else None,
        h("line.span", x1=x(ends[0]), x2=x(ends[1]), y1=7, y2=7),
        h("circle", cx=x(value), cy=7, r=3.5),
        aria_hidden="true",
    )


def _thinned(points: Sequence[Point]) -> Iterator[Point]:
    """Each stretch keeps its lowest, its highest and a gap, so that no spike goes unseen."""
    size = math.ceil(len(points) / _MOST_POINTS)
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        known = sorted((point for point in stretch if point[1] is not None), key=lambda point: point[1] or 0)
        gaps = [point for point in stretch if point[1] is None]
        yield from sorted({*known[:1], *known[-1:], *gaps[:1]}, key=lambda point: point[0])


def _scale(values: Sequence[float], share: bool) -> tuple[float, float]:
    low, high = min(0, *values), max(0, *values)
    if (share and low == 0 and high <= 1) or high - low < 1e-30:
        return 0, 1
    unit = 10.0 ** math.floor(math.log10(high - low)) / 2
    return math.floor(low / unit) * unit, math.ceil(high / unit) * unit


def curve(
    title: str,
    points: Sequence[Point],
    *,
    share: bool = False,
    spans: Mapping[float, tuple[float, float]] | None = None,
    unit: str = "step",
) -> Html:
    """A value of None is a gap with a mark, never a zero. `spans` has intervals, by x."""
    if not points:
        return Html()
    spans, first, last = spans or {}, points[0][0], points[-1][0]
    values = [value for _, value in points if value is not None] + [e for s in spans.values() for e in s]
    low, high = _scale(values or [0], share)

    def x(at: float) -> float:
        return round(100 * (at - first) / (last - first), 2) if last > first else 50

    def y(value: float) -> float:
        return round(100 * (high - value) / (high - low), 2)

    shown, marks, lines = list(_thinned(points)), [], []
    for level in (low, (low + high) / 2, high):
        marks.append(h("line.grid", x1=0, x2="100%", y1=f"{y(level)}%", y2=f"{y(level)}%"))
        marks.append(h("text.y", short(level), x=-8, y=f"{y(level)}%"))
    kind = "text" if last > first else "text.middle"
    marks.append(h(kind, f"{unit} {first:.0f}", x=f"{x(first)}%", y="100%", dy=17))
    if last > first:
        marks.append(h("text.end", f"{last:.0f}", x="100%", y="100%", dy=17))
    for at, (bottom, top) in spans.items():
        marks.append(h("line.span", x1=f"{x(at)}%", x2=f"{x(at)}%", y1=f"{y(bottom)}%", y2=f"{y(top)}%"))
    for _, run in groupby(shown, lambda point: point[1] is None):
        stretch = list(run)
        lines.append(h("polyline", points=" ".join(f"{x(a)},{y(v)}" for a, v in stretch if v is not None)))
        for at, value in stretch:
            if value is None or len(shown) <= 40 or len(stretch) == 1:
                tip = h("title", f"{unit} {at:.0f}: {short(value)}")
                kind, height = ("circle.gap", 0) if value is None else ("circle", y(value))
                marks.append(h(kind, tip, cx=f"{x(at)}%", cy=f"{height}%", r=2.5))
    drawn = h("svg", lines, viewBox="0 0 100 100", preserveAspectRatio="none")
    return h(
        "figure",
        h("figcaption", quiet(title), h("b", short(points[-1][1]))),
        h("div.plot", h("svg", marks, drawn, role="img", aria_label=f"{title}, by {unit}")),
    )
