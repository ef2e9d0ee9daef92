"""Build HTML in which every string is escaped, unless it was made here.

    h("p.note", "1 < 2, says ", h("a", task, href=url))

Tasks and models write much of what a page shows, so escaping is the default and cannot be forgotten.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TypeAlias


class Html(str):
    """A string that is markup already, and is not escaped again."""


Node: TypeAlias = "str | int | Iterable[Node] | None"
"""Anything that can be put on a page. An integer gets thousands separators, and None shows nothing."""
_MAX_PHONE_COLUMNS = 3
_VOID_ELEMENTS = ("input", "meta", "link", "br")
_TEXT_ONLY_ELEMENTS = ("title", "option", "text")
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff"
    "\U000e0000-\U000e007f]"
)
"""Matches control characters, those that reorder or hide text, and halves of surrogate pairs.

Joiners are not matched, since some scripts and emoji need them.
"""


def _escape(text: str, text_only: bool) -> str:
    """Escape text, and spell out its invisible characters. Unless `text_only`, those are highlighted."""
    template = "{}" if text_only else '<span class="control">{}</span>'
    escaped = escape(text.replace("\r\n", "\n"))
    return _INVISIBLE.sub(lambda match: template.format(ascii(match[0]).strip("'")), escaped)


def join(*nodes: Node, text_only: bool = False) -> Html:
    """Turn nodes into one piece of markup.

    Use `text_only` where HTML allows no elements, as in a <title>. Invisible characters are then spelt out
    without the <span> that highlights them.
    """
    parts: list[str] = []
    for node in nodes:
        if isinstance(node, Html):
            parts.append(node)
        elif isinstance(node, str):
            parts.append(_escape(node, text_only))
        elif isinstance(node, int):
            parts.append(f"{node:,}")
        elif node is not None:
            parts.append(join(*node, text_only=text_only))
    return Html("".join(parts))


def h(tag: str, *children: Node, **attributes: str | float | None) -> Html:
    """Make an HTML or SVG element. `tag` may end in classes, as in "p.note.bad".

    An underscore in an attribute's name becomes a hyphen, and an attribute that is None is left out.
    """
    name, *classes = tag.split(".")
    attributes["class"] = " ".join(word for word in classes if word) or None
    opening = name
    for key, value in attributes.items():
        if value is not None:
            opening += f' {key.replace("_", "-")}="{_escape(str(value), text_only=True)}"'
    if name in _VOID_ELEMENTS:
        return Html(f"<{opening}>")
    inner: str = join(*children, text_only=name in _TEXT_ONLY_ELEMENTS)
    if name == "pre":
        inner = "\n" + inner  # Browsers drop the first line break in a <pre>.
    return Html(f"<{opening}>{inner}</{name}>")


def table(headers: Sequence[str], rows: Iterable[Sequence[Node]]) -> Html:
    """Make a table, or nothing if it has no rows. A header that begins with # heads a column of numbers.

    On a phone, each row of a table with many columns wraps over a few lines. The headers cannot stand above
    such rows, so each cell carries its own.
    """
    styles = [".number" if header.startswith("#") else "" for header in headers]
    names = [header.removeprefix("#") for header in headers]
    wraps = len(headers) > _MAX_PHONE_COLUMNS
    head = [h(f"th{style}", name) for style, name in zip(styles, names, strict=True)]
    body = []
    for row in rows:
        cells = [
            h(f"td{style}", cell, data_header=name if wraps and name else None)
            for style, name, cell in zip(styles, names, row, strict=False)
        ]
        body.append(h("tr", cells))
    if not body:
        return Html()
    tag = "div.table.wraps" if wraps else "div.table"
    return h(tag, h("table", h("thead", h("tr", head)), h("tbody", body)))


def section(title: str, *children: Node) -> Html:
    """Make a section with a heading, or nothing if it would be empty. A link can lead to its `anchor`."""
    inner = join(*children)
    return h("section", h("h2", title), inner, id=anchor(title)) if inner else Html()


def anchor(title: str) -> str:
    """Return the id of the section with this title, such as "by-task"."""
    return "-".join(re.findall("[a-z0-9]+", title.lower()))


def fold(title: Node, *children: Node, shown: bool = False) -> Html:
    """Make a part that a click on its title opens and closes. With `shown`, it is open at first."""
    return h("details", h("summary", title), *children, open="" if shown else None)


def badge(text: Node, tone: str = "") -> Html:
    """Make a small label. Its `tone` is a class of style.css, such as "good", "bad" or "warn"."""
    return h(f"span.badge.{tone}", text)


def tiles(values: Mapping[str, Node]) -> Html:
    """Make a row of headline figures, each with its name."""
    return h("dl.tiles", (h("div", h("dt", name), h("dd", value)) for name, value in values.items()))


def notice(*children: Node, tone: str = "warn") -> Html:
    """Make a paragraph that stands out. Its `tone` is "warn", "bad", or "" for plain information."""
    return h(f"p.notice.{tone}", *children)


def quiet(*children: Node) -> Html:
    """Make text of less importance, which is shown in grey."""
    return h("span.quiet", *children)
