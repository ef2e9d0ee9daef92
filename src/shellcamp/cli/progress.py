"""Show progress on stderr: as bars on a terminal, and as a line now and then in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING

from shellcamp.cli import printing

if TYPE_CHECKING:
    from shellcamp.core.protocols import Progress

_LOG_SECONDS = 15


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a function that shows the progress which is reported to it.

    Stdout is kept for the result, so whatever Ray or a user's code prints meanwhile goes to stderr too.
    """
    display = _progress_bars() if sys.stderr.isatty() else nullcontext(_ProgressLog())
    with display as progress, redirect_stdout(sys.stderr):
        yield progress


@contextmanager
def _progress_bars() -> Iterator[Progress]:
    """Draw one bar for each stage."""
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.fields[note]}"),
    )
    stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
    with bars.Progress(*columns, console=stderr, refresh_per_second=2, redirect_stdout=False) as display:
        rows: dict[str, bars.TaskID] = {}

        def update(stage: str, done: int, total: int, note: str = "") -> None:
            if stage not in rows:
                rows[stage] = display.add_task(stage, note="")
            display.update(rows[stage], completed=done, total=total, note=note)

        yield update


class _ProgressLog:
    """Prints a line when a stage ends, and otherwise at most one every `_LOG_SECONDS`."""

    def __init__(self) -> None:
        self._started = self._last = time.monotonic()

    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None:
        now = time.monotonic()
        if done == total or now - self._last >= _LOG_SECONDS:
            self._last = now
            printing.note(f"[{now - self._started:4.0f} s] {stage} {done}/{total} {note}".rstrip())
