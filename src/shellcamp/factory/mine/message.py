"""What a change says of itself, without its code, its links and its people."""

import difflib
import re
import textwrap
from collections.abc import Collection, Iterable

from shellcamp.factory.mine.records import Tree, differing, text_of

MAX_CHARACTERS = 1500
_CHANGELOG = re.compile(r"(^|/)(change(s|log)|news|history|releases?)([./][^/]*)*$", re.I)
_NOISE = re.compile(
    r"^(Merge (pull request|branch|remote|commit|tag|\S+ into)|[\w-]+-by:|Change-Id:).*"
    r"|^(-{5,}|={5,})$|( (by|in)\s+)?(:(issue|pr):|\{(issue|pr)\})`[^`]*`|\(?https?://\S+|\S+@\S+\.\w+"
    r"|(,? ?\b(this )?(clos|fix|resolv|refs?|see|issue|pr)\w*:? |\()?(?<!\w)#\d+[):]?|^Issue \d+:",
    re.I | re.M,
)
_FENCED = re.compile(r"^ *```.*?^ *```", re.M | re.S)


def scrubbed(text: str, code: Collection[str]) -> str:
    """`code` has the lines that the solution adds."""
    telling = [" ".join(line.split()) for line in code if len(line) >= 12]

    def tells(part: str) -> bool:
        return any(line in " ".join(part.split()) for line in telling)

    text = _FENCED.sub(lambda hit: "" if tells(hit[0]) else hit[0], text.replace("\r\n", "\n"))
    lines = [line.rstrip() for line in _NOISE.sub("", text).splitlines() if not tells(line)]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line for line in lines if line != "*")).strip()


def _news(before: Tree, after: Tree) -> Iterable[str]:
    for path in filter(_CHANGELOG.search, differing(before, after)):
        old, new = (text_of(tree, path).splitlines() for tree in (before, after))
        added = [line[1:] for line in difflib.unified_diff(old, new, n=0) if re.match(r"\+(?!\+\+)", line)]
        yield textwrap.dedent("\n".join(added))


def describe_change(messages: list[str], before: Tree, after: Tree, code: Collection[str]) -> str:
    """A merge that says nothing speaks through the commits that it brings."""
    own, *others = (scrubbed(text, code) for text in messages)
    news = [text for each in _news(before, after) if len(text := scrubbed(each, code)) <= MAX_CHARACTERS]
    paragraphs = [part for text in [*([own] if own else others), *news] for part in text.split("\n\n")]
    kept: list[str] = []
    for part in filter(None, dict.fromkeys(paragraphs)):
        kept += [part] * (sum(map(len, kept)) + len(part) <= 2 * MAX_CHARACTERS)
    return "\n\n".join(kept)
