"""Find the code blocks in a model's reply, and write replies that hold one.

A fence is the line of backticks that opens or closes a Markdown code block. A command that writes Markdown
has fences of its own, and models seldom lengthen the outer fence for that. So a fence closes a block only if
the code before it has no string or here-document open. A block that no fence closes is incomplete, and no
agent runs any part of it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from shellcamp.core.records import Message

SHELL = ("bash", "sh", "shell")
"""The labels of a block of shell commands."""
PYTHON = ("python", "py", "python3")
"""The labels of a block of Python."""
_MOST_INNER_FENCES = 200
"""Only this many fences are tried as a block's end, which bounds the time for one reply."""

_OPENING = re.compile(r"^(?P<indent>[ \t]*)(?P<fence>`{3,})[ \t]*(?P<language>[\w+#.-]*)[ \t]*\n", re.M)
"""An opening fence with its label, alone on its line."""
_LOOSE_OPENING = re.compile(
    r"(?:^(?P<indent>[ \t]*)(?:Code:[ \t]*)?|(?<!`)(?=`{3,}(?:python3?|py|json)\b))"
    r"(?:(?P<fence>`{3,})[ \t]*(?P<language>[\w+#.-]*)[ \t]*(?:\n|(?=[{\[]))|<code>)",
    re.M | re.I,
)
"""An opening fence that may share its line with other text, or a `<code>` tag."""
_SHELL_TOKEN = re.compile(
    r"""\\.|(?<![^\s;&|(])\#[^\n]*|\$'(?:\\.|[^'\\])*'|'[^']*'|\$?\(\([^\n]*?\)\)|<<<|\$\(|["'()\n]"""
    r"""|<<(?P<tabs>-?)[ \t]*(?P<word>(?:'[^'\n]*'|"[^"\n]*"|[^\s;&|()<>'"])+)""",
    re.S,
)
"""What matters in bash outside double quotes.

That is an escape, a comment, a single-quoted string, arithmetic, a here-string, a lone quote, a bracket, the
end of a line, or the start of a here-document, whose delimiter is `word`.
"""
_APOSTROPHE = re.compile(r"(?<=[a-zA-Z])'[a-zA-Z]")
"""A single quote between two letters, as in prose. It is not taken to open a string."""
_QUOTED_SHELL_TOKEN = re.compile(r'\\.|\$\(\([^\n]*?\)\)|\$\(|"', re.S)
"""What matters inside double quotes: an escape, arithmetic, a substitution, or the closing quote."""
_PYTHON_TOKEN = re.compile(
    r"(?P<long>'{3}|\"{3})(?:\\.|[^\\])*?(?P=long)"
    r"|(?P<unclosed>(?:'{3}|\"{3}).*)"
    r"|(?P<last_comment>#[^\n]*\Z)|#[^\n]*|(?P<short>['\"])(?:\\.|[^\\\n])*?(?P=short)"
    r"|(?P<unclosed_line>['\"][^\n]*\Z)",
    re.S,
)
"""A string or a comment of Python. Named groups tell those that run on to the end of the code."""


@dataclass(frozen=True)
class Block:
    """One fenced block of a reply."""

    language: str
    """The label after the opening fence, in lower case. It may be empty."""
    text: str
    complete: bool
    """Whether the block was closed. If not, `text` may be only the start of what the model meant."""


class _Open(Enum):
    """What a piece of code leaves open at its end."""

    NOTHING = auto()
    QUOTE = auto()
    """A quotation is open. That may be a mistake of the model's, which the language will report."""
    DOCUMENT = auto()
    """A here-document is open, which bash would end silently, or else an inner block."""


def code_blocks(reply: str, unlabelled: str, *, loose: bool = False) -> list[Block]:
    """Return the reply's outermost blocks. `unlabelled` is the language of those that name none.

    With `loose`, a fence may share its line with other text, and `<code>` tags are fences too.
    """
    reply = reply.replace("\r\n", "\n")
    blocks: list[Block] = []
    pattern = _LOOSE_OPENING if loose else _OPENING
    position: int | None = 0
    while position is not None:
        opening = pattern.search(reply, position)
        if not opening:
            break
        block, position = _read_block(opening, unlabelled, loose)
        blocks.append(block)
    return blocks


def only_block(reply: str, languages: Sequence[str], *, loose: bool = False) -> str | None:
    """Return the code of the reply's one block in these languages, or else of its one unlabelled block.

    Return None if there is no such block, or if it is incomplete. Also return None if there are several,
    since the model wrote the second without seeing the output of the first. `loose` is as for `code_blocks`.
    """
    blocks = code_blocks(reply, languages[0], loose=loose)
    found = [block for block in blocks if block.language in languages]
    found = found or [block for block in blocks if not block.language]
    return found[0].text if len(found) == 1 and found[0].complete else None


def fenced_replies(language: str, blocks: Sequence[str]) -> list[Message]:
    """Write a reply for each block, in a fence that is longer than any inside it."""
    longest_run = max(map(len, re.findall("`+", "\n".join(blocks))), default=0)
    fence = "```".ljust(longest_run + 1, "`")
    return [Message(role="assistant", content=f"{fence}{language}\n{text}\n{fence}") for text in blocks]


def _read_block(opening: re.Match[str], unlabelled: str, loose: bool) -> tuple[Block, int | None]:
    """Return the block, and where the next may begin: None if the rest of the reply belongs to this one."""
    reply = opening.string
    fence = opening["fence"] or ""
    language = (opening["language"] or "").lower()
    if not fence:
        closing = "</code>"
    elif loose:
        closing = rf"(?:^[ \t]*|(?<!`)){fence}`*[ \t]*(?:<end_code>[ \t]*)?$"
    else:
        closing = rf"^[ \t]*{fence}`*[ \t]*$"
    closings = list(re.compile(closing, re.M).finditer(reply, opening.end()))[:_MOST_INNER_FENCES]
    indent = opening["indent"] or ""

    def text_before(end: int) -> str:
        lines = reply[opening.end() : end].split("\n")
        if all(line.startswith(indent) for line in lines if line.strip()):  # The block is in a list.
            lines = [line.removeprefix(indent) for line in lines]
        return "\n".join(lines)

    for closed in closings:
        text = text_before(closed.start())
        if _left_open(text, language or unlabelled, fence) is _Open.NOTHING:
            return Block(language, text, complete=True), closed.end()
    if closings:
        text = text_before(closings[0].start())
        end = closings[0].end()
        if _left_open(text, language or unlabelled, fence) is _Open.QUOTE:
            # If the reply ends with this fence, the quote is a mistake and not the start of a longer text.
            return Block(language, text, complete=not reply[end:].strip()), end
    return Block(language, text_before(len(reply)), complete=False), None


def _left_open(code: str, language: str, fence: str) -> _Open:
    """Say what the code leaves open at its end. `fence` is the one that opened its block."""
    if language in SHELL:
        return _left_open_in_shell(code)
    if language in PYTHON:
        kinds = {token.lastgroup for token in _PYTHON_TOKEN.finditer(code)}
        # A fence at the end of a comment is part of the comment.
        if "unclosed" in kinds or "unclosed_line" in kinds or (fence and "last_comment" in kinds):
            return _Open.QUOTE
        return _Open.NOTHING
    if language == "json":
        without_escapes = re.sub(r"\\.", "", code)
        return _Open.QUOTE if without_escapes.count('"') % 2 else _Open.NOTHING
    # In prose, a fence with a label opens an inner block, and one without closes it.
    labels = re.findall(rf"^[ \t]*{fence}`*[ \t]*(\S*)", code, re.M)
    opened = sum(1 for label in labels if label)
    closed = len(labels) - opened
    return _Open.DOCUMENT if opened > closed else _Open.NOTHING


def _left_open_in_shell(code: str) -> _Open:
    """Follow a script's quotes, brackets and here-documents, and say what is open at its end."""
    nesting: list[str] = []  # These are the double quotes and brackets that are open, innermost last.
    awaited: list[re.Pattern[str]] = []  # These end the here-documents that begin on the next line.
    position = 0
    while True:
        quoted = bool(nesting) and nesting[-1] == '"'
        token = (_QUOTED_SHELL_TOKEN if quoted else _SHELL_TOKEN).search(code, position)
        if not token:
            break
        text = token[0]
        position = token.end()
        if text == "'" and not _APOSTROPHE.match(code, token.start()):
            return _Open.QUOTE
        if text == ('"' if quoted else ")"):
            if nesting:  # A pattern of `case` has a closing bracket alone.
                nesting.pop()
        elif text in ('"', "(", "$("):
            nesting.append(text)
        elif not quoted and token["word"]:
            delimiter = re.escape(re.sub(r"""['"\\]""", "", token["word"]))
            awaited.append(re.compile(rf"^\t*{delimiter}$" if token["tabs"] else rf"^{delimiter}$", re.M))
        elif text == "\n":
            while awaited:
                end = awaited.pop(0).search(code, position)
                if not end:
                    return _Open.DOCUMENT
                position = min(end.end() + 1, len(code))
    if awaited:
        return _Open.DOCUMENT
    return _Open.QUOTE if '"' in nesting else _Open.NOTHING
