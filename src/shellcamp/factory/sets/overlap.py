"""The runs of words that a task's instruction has in common with a benchmark's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.environments.kind import kind_of
from shellcamp.factory.batch import in_threads
from shellcamp.factory.sets.copies import Copies, folder_names
from shellcamp.recipe.tasks import EVERY_TASK, Selection
from shellcamp.tasks.canaries import canary_guids, canary_of
from shellcamp.tasks.comparison import instructions, ngrams, wording, words
from shellcamp.tasks.discover import load_local
from shellcamp.tasks.selection import load_chosen


class Passage(Record):
    grams: int
    """How many the task shares with the whole benchmark."""
    share: float
    """Of the task's own."""
    text: str
    """The first of those that fewest of the benchmark's tasks hold, so not a template's."""
    of: str
    """A task that holds it."""


class GramIndex:
    def __init__(self, tasks: Sequence[Task], size: int) -> None:
        sets = [np.unique(ngrams(instructions(task), size)) for task in tasks]
        self._grams, firsts, self._counts = np.unique(
            np.concatenate(sets), return_index=True, return_counts=True
        )
        self._holders = np.repeat(np.arange(len(sets)), [len(each) for each in sets])[firsts]
        self._names, self._size = [task.name for task in tasks], size

    def shared_with(self, task: Task) -> Passage | None:
        if not len(self._grams):
            return None
        own = ngrams(text := instructions(task), self._size)
        places = np.searchsorted(self._grams, own) % len(self._grams)
        if not len(shared := np.flatnonzero(self._grams[places] == own)):
            return None
        first = shared[self._counts[places[shared]].argmin()]
        return Passage(
            grams=len(shared),
            share=len(shared) / len(own),
            text=" ".join(words(text)[first : first + self._size]),
            of=self._names[self._holders[places[first]]],
        )


class Overlap(Record):
    task: str
    canary: Path | None
    """The first file that has one."""
    same_as: str | None
    """The benchmark's task that has the same instruction."""
    passage: Passage | None


class OverlapReport(Record):
    tasks: int
    benchmark_tasks: int
    words: int
    overlapping: list[Overlap]
    unread: list[Path]
    """Tasks of either side whose instruction could not be read, and so was not compared."""
    clean: int
    path: Path | None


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
    """`out` gets copies of the tasks that are clean."""
    copies = Copies(out, "overlap.json") if out else None
    if copies:
        copies.check(source)
        copies.check(benchmark)
    unseen, tasks = load_local(benchmark), load_chosen(source, choice, progress)
    unread = {task.path for task in (*tasks, *unseen) if not wording(task)}
    if not any(map(wording, unseen)):
        raise InputError(f"{unseen[0].refusal} (no instruction of {benchmark} can be read)")
    index, guids = GramIndex(unseen, words), canary_guids(unseen)
    by_wording = {wording(task): task.name for task in reversed(unseen) if wording(task)}

    def check(task: Task) -> Overlap | None:
        canary, passage = canary_of(task, guids), index.shared_with(task)
        same = by_wording.get(wording(task))  # It may be shorter than a gram.
        if not (canary or passage or same):
            return None
        return Overlap(task=task.name, canary=canary.file if canary else None, same_as=same, passage=passage)

    found = in_threads(tasks, check, concurrency, progress, "overlap")
    clean = [task for task, hit in zip(tasks, found, strict=True) if not hit and wording(task)]
    result = OverlapReport(
        tasks=len(tasks),
        benchmark_tasks=len(unseen),
        words=words,
        overlapping=[hit for hit in found if hit],
        unread=sorted(unread),
        clean=len(clean),
        path=out,
    )
    if copies:
        names = folder_names(tasks)
        places = {names[task.name]: task for task in clean if kind_of(task).has_folder or not task.refusal}
        # Without the passages, which are the benchmark's text.
        hits = [hit.task for hit in result.overlapping]
        details = {"benchmark": str(benchmark), "words": words, "overlapping": hits}
        copies.write(source, places, details, concurrency, progress)
    return result
