"""HTML in which every string is text, unless it was made here."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TypeAlias


class Html(str):
    """Already markup."""


Node: TypeAlias = "str | int | Iterable[Node] | None"
_VOID = ("input", "meta", "link", "br")
# Controls, what reorders or hides text, and halves of characters. Joiners stay: scripts and emoji need them.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff"
    "\U000e0000-\U000e007f]"
)


def _text(text: str, shown: str = '<span class="control">{}</span>') -> str:
    return _UNSEEN.sub(lambda hit: shown.format(ascii(hit[0])[1:-1]), escape(text.replace("\r\n", "\n")))


def join(*nodes: Node, shown: str = '<span class="control">{}</span>') -> Html:
    parts: list[str] = []
    for node in nodes:
        if isinstance(node, Html):
            parts.append(node)
        elif isinstance(node, str):
            parts.append(_text(node, shown))
        elif isinstance(node, int):
            parts.append(f"{node:,}")
        elif node is not None:
            parts.append(join(*node, shown=shown))
    return Html("".join(parts))


def h(tag: str, *children: Node, **attributes: str | float | None) -> Html:
    """`tag` may end in classes, as in "p.note.bad". An attribute that is None is left out."""
    name, *classes = tag.split(".")
    given = attributes | {"class": " ".join(filter(None, classes)) or None}
    opening = name + "".join(
        f' {key.replace("_", "-")}="{_text(str(value), "{}")}"'
        for key, value in given.items()
        if value is not None
    )
    if name in _VOID:
        return Html(f"<{opening}>")
    inner = join(*children, shown="{}") if name in ("title", "option", "text") else join(*children)
    # Browsers drop the first line break in a <pre>.
    return Html(f"<{opening}>{chr(10) * (name == 'pre')}{inner}</{name}>")


def table(headers: Sequence[str], rows: Iterable[Sequence[Node]]) -> Html:
    """A header that begins with # heads a column of numbers."""
    kinds = [".number" * header.startswith("#") for header in headers]
    head = [h(f"th{kind}", header.removeprefix("#")) for kind, header in zip(kinds, headers, strict=True)]
    body = [h("tr", (h(f"td{kind}", cell) for kind, cell in zip(kinds, row, strict=False))) for row in rows]
    return h("div.table", h("table", h("thead", h("tr", head)), h("tbody", body))) if body else Html()


def section(title: str, *children: Node) -> Html:
    """Nothing, if it would be empty."""
    inner = join(*children)
    return h("section", h("h2", title), inner) if inner else inner


def fold(title: Node, *children: Node, shown: bool = False) -> Html:
    return h("details", h("summary", title), *children, open="" if shown else None)


def badge(text: Node, tone: str = "") -> Html:
    return h(f"span.badge.{tone}", text)


def tiles(values: Mapping[str, Node]) -> Html:
    return h("dl.tiles", (h("div", h("dt", name), h("dd", value)) for name, value in values.items()))


def notice(*children: Node, tone: str = "warn") -> Html:
    return h(f"p.notice.{tone}", *children)


def quiet(*children: Node) -> Html:
    return h("span.quiet", *children)
