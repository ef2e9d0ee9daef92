"""Find the tasks that overlap a benchmark. This is `tasks overlap`.

A task overlaps if it carries a canary, has the instruction of one of the benchmark's tasks, or shares an
n-gram with one. An n-gram is a run of n words, and is compared by its hash.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.environments.kind import kind_of
from shellcamp.factory.batch import in_threads
from shellcamp.factory.sets.copies import CopyFolder, folder_names
from shellcamp.recipe.tasks import EVERY_TASK, Selection
from shellcamp.tasks.canaries import canary_guids, canary_of
from shellcamp.tasks.comparison import instructions, ngrams, wording, words
from shellcamp.tasks.discover import load_local
from shellcamp.tasks.selection import load_chosen


class Passage(Record):
    """The n-grams that a task's instruction shares with a benchmark, with one of them as an example."""

    grams: int
    """How many n-grams the task shares with the whole benchmark."""
    share: float
    """Their share of all the task's n-grams."""
    text: str
    """The first of them that the fewest of the benchmark's tasks hold, so that it is not a template's."""
    of: str
    """A task of the benchmark that holds `text`."""


class Overlap(Record):
    """The ways in which one task overlaps the benchmark."""

    task: str
    canary: Path | None
    """The task's first file that carries a canary."""
    same_as: str | None
    """The benchmark's task that has the same instruction."""
    passage: Passage | None


class OverlapReport(Record):
    """The result of `tasks overlap`."""

    tasks: int
    benchmark_tasks: int
    words: int
    """The length of an n-gram."""
    overlapping: list[Overlap]
    unread: list[Path]
    """The tasks of either side whose instruction could not be read, and so was not compared."""
    clean: int
    """How many tasks were compared and have no overlap."""
    path: Path | None
    """The folder with copies of the clean tasks, if one was asked for."""


class GramIndex:
    """The n-grams of a benchmark's instructions, sorted so that another task's can be looked up at once."""

    def __init__(self, tasks: Sequence[Task], size: int) -> None:
        self._size = size
        self._names = [task.name for task in tasks]
        per_task = [np.unique(ngrams(instructions(task), size)) for task in tasks]
        task_numbers = np.repeat(np.arange(len(tasks)), [len(hashes) for hashes in per_task])
        # Three arrays have an entry for each distinct n-gram: its hash, how many tasks hold it, and the
        # number of the first of those.
        self._hashes, first_positions, self._counts = np.unique(
            np.concatenate(per_task), return_index=True, return_counts=True
        )
        self._holders = task_numbers[first_positions]

    def shared_with(self, task: Task) -> Passage | None:
        """Return what a task's instruction shares with the benchmark, or None if it shares no n-gram."""
        if not len(self._hashes):
            return None
        text = instructions(task)
        hashes = ngrams(text, self._size)  # There is one for each word at which an n-gram starts.
        # A hash beyond the last entry wraps round to the first, which it cannot equal.
        entries = np.searchsorted(self._hashes, hashes) % len(self._hashes)
        shared_starts = np.flatnonzero(self._hashes[entries] == hashes)
        if not len(shared_starts):
            return None
        rarest_start = shared_starts[self._counts[entries[shared_starts]].argmin()]
        return Passage(
            grams=len(shared_starts),
            share=len(shared_starts) / len(hashes),
            text=" ".join(words(text)[rarest_start : rarest_start + self._size]),
            of=self._names[self._holders[entries[rarest_start]]],
        )


def overlap(
    source: str | Path,
    benchmark: str | Path,
    *,
    words: int = 13,
    out: Path | None = None,
    choice: Selection = EVERY_TASK,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> OverlapReport:
    """Compare the tasks of `source` with a benchmark, and copy those without any overlap to `out`."""
    copies = CopyFolder(out, "overlap.json") if out else None
    if copies:
        copies.check(source)
        copies.check(benchmark)
    benchmark_tasks = load_local(benchmark)
    tasks = load_chosen(source, choice, progress)
    unread = {task.path for task in (*tasks, *benchmark_tasks) if not wording(task)}
    if not any(wording(task) for task in benchmark_tasks):
        raise InputError(f"{benchmark_tasks[0].refusal} (no instruction of {benchmark} can be read)")
    index = GramIndex(benchmark_tasks, words)
    guids = canary_guids(benchmark_tasks)
    # The tasks are reversed so that the first of several with one wording is the one that is named.
    by_wording = {wording(task): task.name for task in reversed(benchmark_tasks) if wording(task)}

    def compare(task: Task) -> Overlap | None:
        canary = canary_of(task, guids)
        passage = index.shared_with(task)
        same = by_wording.get(wording(task))  # A whole instruction may be shorter than an n-gram.
        if not (canary or passage or same):
            return None
        return Overlap(task=task.name, canary=canary.file if canary else None, same_as=same, passage=passage)

    overlaps = in_threads(tasks, compare, concurrency, progress, "overlap")
    clean = [task for task, found in zip(tasks, overlaps, strict=True) if not found and wording(task)]
    report = OverlapReport(
        tasks=len(tasks),
        benchmark_tasks=len(benchmark_tasks),
        words=words,
        overlapping=[found for found in overlaps if found],
        unread=sorted(unread),
        clean=len(clean),
        path=out,
    )
    if copies:
        names = folder_names(tasks)
        places = {names[task.name]: task for task in clean if kind_of(task).has_folder or not task.refusal}
        # The record leaves out the passages, which are the benchmark's text.
        overlapping = [found.task for found in report.overlapping]
        details = {"benchmark": str(benchmark), "words": words, "overlapping": overlapping}
        copies.write(source, places, details, concurrency, progress)
    return report
