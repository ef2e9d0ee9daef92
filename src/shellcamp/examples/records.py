"""What `examples` remembers and reports."""

import re
from typing import Literal

from shellcamp.core.task import Record


class ExampleRun(Record):
    example: str
    digest: str
    ok: bool
    outcome: Literal["passed", "failed", "timed_out"]
    exit_code: int | None = None
    """None if it never started."""
    reason: str = ""
    seconds: float
    at: str
    log: str
    """In the memory it starts at the folder of logs, so that both can move. So do a patch's files."""
    workload: dict[str, str] = {}


class ExamplePatch(Record):
    example: str
    digest: str
    model: str
    outcome: Literal["passed", "failed", "timed_out", "inconclusive", "unchanged", "no_answer"]
    summary: str = ""
    reason: str = ""
    diff: str | None = None
    log: str | None = None


class Skip(Record):
    example: str
    reason: str


class Round(Record):
    ran: tuple[ExampleRun, ...]
    failures: tuple[ExampleRun, ...]
    """Of this round or an earlier one, unless the example has changed since."""
    patches: tuple[ExamplePatch, ...]
    skipped: tuple[Skip, ...]
    due: tuple[str, ...]
    examples: int
    memory: str
    summary: str
    stopped: str = ""
    """Why the model could not be asked to the end."""


def last_words(output: str) -> str:
    lines = re.sub(r"\x1b\[[0-9;]*m", "", output[-4000:]).strip().splitlines()
    return lines[-1].strip()[:300] if lines else ""
