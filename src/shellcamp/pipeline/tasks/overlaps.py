"""`tasks overlap`: which training tasks share text or a canary with a benchmark."""

from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.records import Record, Task
from shellcamp.core.settings import Recipe
from shellcamp.factory.batch import in_threads
from shellcamp.factory.sets.canaries import canary_guids, canary_of
from shellcamp.factory.sets.contents import wording
from shellcamp.factory.sets.copies import Copies, folder_names
from shellcamp.factory.sets.overlap import GramIndex, Passage
from shellcamp.pipeline.choice import load_chosen
from shellcamp.tasks.discover import load_local


class Overlap(Record):
    task: str
    canary: Path | None
    """The first file that has one."""
    same_as: str | None
    """The benchmark's task that has the same instruction."""
    passage: Passage | None


class Overlaps(Record):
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
    choice: Recipe | None = None,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> Overlaps:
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
    result = Overlaps(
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
        places = {names[task.name]: task for task in clean if task.kind != "question" or task.question}
        # Without the passages, which are the benchmark's text.
        hits = [hit.task for hit in result.overlapping]
        details = {"benchmark": str(benchmark), "words": words, "overlapping": hits}
        copies.write(source, places, details, concurrency, progress)
    return result
