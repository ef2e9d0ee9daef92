"""Ask a model for a better example. Nothing here runs what it wrote."""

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

EXAMPLE_CHARACTERS, LOG_CHARACTERS = 40_000, 8000
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.I)
_RULES = """You improve one example of a software project: a script, or a training recipe in TOML.
You are shown the file and the log of its last run. If it failed, remove the cause. If it passed, mend what
the log shows to be wrong or outdated, or make it clearer. Make the smallest change that does so, and keep
what the example is meant to show: never hide an error, or delete the part that fails.
A script lists the packages that it needs in its `# /// script` block. No other file can be changed.
If nothing is worth changing, give only the summary."""


class Replacement(Answer):
    old: Annotated[str, Field(min_length=1)]
    """Text that the file holds exactly once."""
    new: str


class Proposal(Answer):
    summary: Annotated[str, Field(max_length=2000)]
    """What changes and why, in one sentence."""
    replace: tuple[Replacement, ...] = ()
    content: str | None = None
    """The whole new file, in the place of `replace`. Not for a file that is shown with a cut."""


async def propose(writer: StructuredChat, example: ExampleFile, run: ExampleRun, log: str) -> Proposal:
    shown = {
        f"the example, {example.name}": head_and_tail(example.text, EXAMPLE_CHARACTERS),
        "its outcome": f"{run.outcome} after {run.seconds} s. {_without_secrets(run.reason)}".strip(),
        "its log": head_and_tail(_without_secrets(log), LOG_CHARACTERS),
    }
    return await writer.ask(Proposal, _RULES, quoted(shown), check=lambda each: patched(example.text, each))


def _without_secrets(text: str) -> str:
    """Hide the secrets among the host's variables, which an example may print, and passwords in URLs."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 8]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return without_credentials(text)


def patched(text: str, proposal: Proposal) -> str:
    """Raises ValueError, with words for the model."""
    old = text
    if proposal.content:
        if proposal.replace or len(text) > EXAMPLE_CHARACTERS:
            raise ValueError("give `replace` alone, without `content`")
        text = proposal.content
    for change in proposal.replace:
        if (count := text.count(change.old)) != 1:
            raise ValueError(f"the file holds {change.old[:80]!r} {count} times, not once")
        text = text.replace(change.old, change.new)
    # A bare CR, an escape code or a change of direction could hide a line from whoever reads the diff.
    text = text.replace("\r\n", "\n")
    if hidden := [each for each in set(text) - set(old) - {"\n", "\t"} if not each.isprintable()]:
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
    """For `patch -p1` in the folder, so it keeps the BOM and the line ends of the `original`."""
    encoding = "utf_8_sig" if encoding_of(original) == "utf_8_sig" else "utf_8"
    ending = b"\r\n" if b"\r\n" in original else b"\n"
    before, after = (
        io.BytesIO(text.encode(encoding).replace(b"\n", ending)).readlines() for text in (old, new)
    )
    if decode(original, "replace") == old:  # It may mix both line ends, or be in another encoding.
        before = io.BytesIO(original).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, _label(f"a/{name}"), _label(f"b/{name}"))
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _label(path: str) -> bytes:
    """Quoted as git does it."""
    raw = os.fsencode(path)
    spelt = b"".join(bytes([c]) if 32 <= c < 127 and c not in b'"\\' else b"\\%03o" % c for c in raw)
    return raw if spelt == raw and b" " not in raw else b'"' + spelt + b'"'
