"""Ask a model for a better version of an example, and make a diff of it. Nothing here runs what it wrote.

The model is sent the schema of `Proposal`, which holds the names and the docstrings of the classes and their
fields. To change those is to change the prompt.
"""

import difflib
import io
import os
import re
from typing import Annotated

from pydantic import Field

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError
from shellcamp.core.files import decode, encoding_of
from shellcamp.core.text import head_and_tail
from shellcamp.examples.finding import ExampleFile
from shellcamp.examples.header import read_header
from shellcamp.examples.records import ExampleRun
from shellcamp.models.answers import Answer
from shellcamp.models.structured_chat import StructuredChat, quoted

EXAMPLE_CHARACTERS = 40_000
"""The model is shown a longer example with its middle cut out."""
LOG_CHARACTERS = 8000
"""The model is shown a longer log with its middle cut out."""
_MIN_SECRET_CHARACTERS = 8
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.I)
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
"""A byte that is not printable ASCII, a quotation mark or a backslash."""
_RULES = """You improve one example of a software project: a script, or a training recipe in TOML.
You are shown the file and the log of its last run. If it failed, remove the cause. If it passed, mend what
the log shows to be wrong or outdated, or make it clearer. Make the smallest change that does so, and keep
what the example is meant to show: never hide an error, or delete the part that fails.
A script lists the packages that it needs in its `# /// script` block. No other file can be changed.
If nothing is worth changing, give only the summary."""


# This is one edit within a proposal.
class ExampleEdit(Answer):
    old: Annotated[str, Field(min_length=1)]
    """Text that the file holds exactly once."""
    new: str


# This is the model's answer.
class Proposal(Answer):
    summary: Annotated[str, Field(max_length=2000)]
    """What changes and why, in one sentence."""
    replace: tuple[ExampleEdit, ...] = ()
    content: str | None = None
    """The whole new file, in the place of `replace`. Not for a file that is shown with a cut."""


async def propose(chat: StructuredChat, example: ExampleFile, run: ExampleRun, log: str) -> Proposal:
    """Show a model an example and its last run. Return a proposal that applies, or raise NoAnswer."""
    shown = {
        f"the example, {example.name}": head_and_tail(example.text, EXAMPLE_CHARACTERS),
        "its outcome": f"{run.outcome} after {run.seconds} s. {_without_secrets(run.reason)}".strip(),
        "its log": head_and_tail(_without_secrets(log), LOG_CHARACTERS),
    }
    return await chat.ask(
        Proposal, _RULES, quoted(shown), check=lambda proposal: apply_proposal(example.text, proposal)
    )


def _without_secrets(text: str) -> str:
    """Hide passwords in URLs, and the values of environment variables whose names suggest a secret.

    An example may have printed them into its log, which is sent to the model.
    """
    secrets = [
        value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET_CHARACTERS
    ]
    # The longest goes first, since one secret may be a part of another.
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return without_credentials(text)


def apply_proposal(old: str, proposal: Proposal) -> str:
    """Return an example's new text, or raise ValueError with a message for the model."""
    text = old
    if proposal.content:
        if proposal.replace or len(text) > EXAMPLE_CHARACTERS:
            raise ValueError("give `replace` alone, without `content`")
        text = proposal.content
    for change in proposal.replace:
        count = text.count(change.old)
        if count != 1:
            raise ValueError(f"the file holds {change.old[:80]!r} {count} times, not once")
        text = text.replace(change.old, change.new)
    # A bare CR, an escape code or a right-to-left control could hide a line from whoever reads the diff.
    text = text.replace("\r\n", "\n")
    added = set(text) - set(old) - {"\n", "\t"}
    if hidden := [character for character in added if not character.isprintable()]:
        raise ValueError(f"it adds the unprintable character {min(hidden)!a}; spell it with an escape")
    if text != old:
        try:
            header = read_header(text)
        except InputError as error:
            raise ValueError(str(error)) from error
        if header.skip:
            raise ValueError("it skips the example, which improves nothing")
    return text


def diff(name: str, original: bytes, old: str, new: str) -> bytes:
    """Return a diff from the text `old` to `new`, which `patch -p1` can apply in the examples' folder.

    `name` is the file's path in that folder, and `original` is its bytes, of which `old` is the decoded text.
    The diff keeps the stored file's byte order mark and line ends.
    """
    encoding = "utf_8_sig" if encoding_of(original) == "utf_8_sig" else "utf_8"
    ending = b"\r\n" if b"\r\n" in original else b"\n"

    def stored_lines(text: str) -> list[bytes]:
        return io.BytesIO(text.encode(encoding).replace(b"\n", ending)).readlines()

    before = stored_lines(old)
    if decode(original, "replace") == old:  # The file may mix both line ends, or be in another encoding.
        before = io.BytesIO(original).readlines()
    labels = _quote_path(f"a/{name}"), _quote_path(f"b/{name}")
    lines = difflib.diff_bytes(difflib.unified_diff, before, stored_lines(new), *labels)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _quote_path(path: str) -> bytes:
    """Write a path as git does in a diff. One that is not plain gets quotes and octal escapes."""
    raw = os.fsencode(path)
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % ord(match[0]), raw)
    if escaped == raw and b" " not in raw:
        return raw
    return b'"' + escaped + b'"'
