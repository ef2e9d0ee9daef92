"""The records that `shellcamp examples` remembers and reports.

An example is a script or a recipe, a round is one call of the command, and the memory is its journal of runs
and patches. A stored record names its log and its diff relative to the memory's folder of logs, so that the
memory can be moved. In a `Round`, they are full paths.
"""

import re
from typing import Literal

from shellcamp.core.task import Record

RunOutcome = Literal["passed", "failed", "timed_out"]
PatchOutcome = Literal["passed", "failed", "timed_out", "inconclusive", "unchanged", "no_answer"]
"""How a patched example did in the sandbox. With `unchanged` and `no_answer`, there was no patch to try."""
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_SEARCHED_CHARACTERS = 4000
_SHOWN_CHARACTERS = 300


class ExampleRun(Record):
    """One run of one example on the host."""

    example: str
    digest: str
    """The hash of the content that the example had."""
    ok: bool
    outcome: RunOutcome
    exit_code: int | None = None
    """The example's exit status, or None if it never started."""
    reason: str = ""
    """Why the run failed, in one line."""
    seconds: float
    at: str
    """When the run began, in UTC."""
    log: str
    workload: dict[str, str] = {}
    """What `--workload` gave, without the credentials in a URL."""


class ExamplePatch(Record):
    """A model's patch for one example, and how the patched example did."""

    example: str
    digest: str
    """The hash of the content that the patch applies to."""
    model: str
    outcome: PatchOutcome
    summary: str = ""
    """The model's own words on what it changed."""
    reason: str = ""
    diff: str | None = None
    log: str | None = None


class Skip(Record):
    """An example that cannot run in this round, with the reason."""

    example: str
    reason: str


class Round(Record):
    """The result of one `shellcamp examples` command."""

    ran: tuple[ExampleRun, ...]
    failures: tuple[ExampleRun, ...]
    """The failures of this round and of earlier ones, unless the example has changed or passed since."""
    patches: tuple[ExamplePatch, ...]
    skipped: tuple[Skip, ...]
    due: tuple[str, ...]
    """The examples that have not yet run with their present content."""
    examples: int
    """How many examples the folder has."""
    memory: str
    summary: str
    """The path of the summary in Markdown."""
    stopped: str = ""
    """Why the model could not be asked for all the patches, if that is so."""


def last_line(output: str) -> str:
    """Return the last line of a program's output, without colours. It mostly says why the program failed."""
    lines = _COLOUR_CODE.sub("", output[-_SEARCHED_CHARACTERS:]).strip().splitlines()
    return lines[-1].strip()[:_SHOWN_CHARACTERS] if lines else ""
