"""Describe a change in its authors' words, from its commit messages and from what it adds to the changelog.

The solution's code, links, references to issues and people's addresses are taken out.
"""

import difflib
import re
import textwrap
from collections.abc import Collection, Iterator

from shellcamp.factory.mine.records import Tree, differing_paths, text_of

MAX_CHANGELOG_CHARACTERS = 1500
"""A longer addition to a changelog is left out."""
MAX_DESCRIPTION_CHARACTERS = 3000
_MIN_REVEALING_CHARACTERS = 12  # A shorter line of code, such as `else:`, gives nothing away.
_CHANGELOG_PATH = re.compile(r"(^|/)(change(s|log)|news|history|releases?)([./][^/]*)*$", re.I)
_NOISE_PATTERNS = (
    # A line that git or a review tool wrote.
    r"^(Merge (pull request|branch|remote|commit|tag|\S+ into)|[\w-]+-by:|Change-Id:).*",
    # A ruler or an underline.
    r"^(-{5,}|={5,})$",
    # Sphinx's reference to an issue or a pull request, as in :pr:`3`.
    r"( (by|in)\s+)?(:(issue|pr):|\{(issue|pr)\})`[^`]*`",
    # A link.
    r"\(?https?://\S+",
    # An e-mail address.
    r"\S+@\S+\.\w+",
    # A number from the mined repository's tracker, after a word such as "fixes" or in brackets.
    r"(,? ?\b(this )?(clos|fix|resolv|refs?|see|issue|pr)\w*:? |\()?(?<!\w)#\d+[):]?",
    r"^Issue \d+:",
)
_NOISE = re.compile("|".join(_NOISE_PATTERNS), re.I | re.M)
_FENCED_BLOCK = re.compile(r"^ *```.*?^ *```", re.M | re.S)


def describe_change(messages: list[str], before: Tree, after: Tree, code: Collection[str]) -> str:
    """Join the distinct paragraphs of a change's message and its changelog entries, as far as they fit.

    The first of the `messages` is the head's. The others are used only if nothing is left of that one,
    as with a merge's standard message. `code` has the lines that the solution adds.
    """
    own, *others = (scrub(message, code) for message in messages)
    texts = [own] if own else others
    additions = (scrub(addition, code) for addition in _changelog_additions(before, after))
    if entries := [text for text in additions if 0 < len(text) <= MAX_CHANGELOG_CHARACTERS]:
        # A subject often says how the code was changed, where a changelog says what its users will notice.
        texts = [*(text.partition("\n\n")[2] for text in texts), *entries]
    kept: list[str] = []
    room = MAX_DESCRIPTION_CHARACTERS
    for text in texts:
        for paragraph in text.split("\n\n"):
            if paragraph and paragraph not in kept and len(paragraph) <= room:
                kept.append(paragraph)
                room -= len(paragraph)
    return "\n\n".join(kept)


def scrub(text: str, code: Collection[str]) -> str:
    """Remove the noise from a text, and each line or fenced block that quotes one of the lines of `code`."""
    revealing = [" ".join(line.split()) for line in code if len(line) >= _MIN_REVEALING_CHARACTERS]

    def quotes_code(part: str) -> bool:
        collapsed = " ".join(part.split())
        return any(line in collapsed for line in revealing)

    text = text.replace("\r\n", "\n")
    text = _FENCED_BLOCK.sub(lambda block: "" if quotes_code(block[0]) else block[0], text)
    lines = [line.rstrip() for line in _NOISE.sub("", text).splitlines() if not quotes_code(line)]
    with_words = [line for line in lines if line.strip() not in ("*", ".")]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(with_words)).strip()


def _changelog_additions(before: Tree, after: Tree) -> Iterator[str]:
    """Yield, for each changelog that differs, the lines that were added to it."""
    for path in differing_paths(before, after):
        if _CHANGELOG_PATH.search(path):
            old = text_of(before, path).splitlines()
            new = text_of(after, path).splitlines()
            diff = difflib.unified_diff(old, new, n=0)
            added = [line[1:] for line in diff if line.startswith("+") and not line.startswith("+++")]
            yield textwrap.dedent("\n".join(added))
