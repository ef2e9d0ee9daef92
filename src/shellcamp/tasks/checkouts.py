"""Fetch a benchmark's tasks into the cache, and remember the digests that they had when they came.

By those digests, an evaluation can tell later whether it ran the whole benchmark, unaltered.

A benchmark's manifest is the small file that pins its repository, its commit and its number of tasks.
"""

import hashlib
import logging
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import cache_folder, write_once
from shellcamp.core.task import Record, Task
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.tasks import conversion
from shellcamp.tasks.benchmarks import BenchmarkManifest
from shellcamp.tasks.git import check_out
from shellcamp.tasks.terminal_bench import is_terminal_bench_task

logger = logging.getLogger(__name__)
_RECORD = "digests.json"
_FILES = "files"
_QUIET_SECONDS = 3
"""A fetch that takes longer than this is announced."""
Reader = Callable[[Path], list[Task]]
"""A function that reads all tasks below a folder."""


class Checkout(Record):
    """A benchmark in the cache, as it was when it was fetched."""

    name: str
    files: Path
    digests: dict[str, str]
    """Each task's digest, by the task's folder within `files`."""
    missing: tuple[str, ...] = ()
    """The files whose content the repository lacked."""
    proxy: str = ""
    """The manifest's reason, if any, why a score here only stands in for another benchmark's."""

    def differences(self, tasks: Sequence[Task]) -> list[str]:
        """Say how the tasks fall short of the whole, unaltered benchmark."""
        return [*self.edits(tasks), self.proxy] if self.proxy else self.edits(tasks)

    def edits(self, tasks: Sequence[Task]) -> list[str]:
        """Say how the tasks differ from those that were fetched."""
        now, then = _digests(tasks, self.files), self.digests
        places = {
            "were left out": then.keys() - now.keys(),
            "were added": now.keys() - then.keys(),
            "were edited": {place for place in now.keys() & then.keys() if now[place] != then[place]},
        }
        return [
            f"{len(folders)} tasks of {self.name} {what}, such as {Path(min(folders)).name}"
            for what, folders in places.items()
            if folders
        ]


def load_benchmark(benchmark: BenchmarkManifest, read: Reader) -> list[Task]:
    """Read a benchmark's tasks from the cache, and fetch them first if they are not there."""
    if benchmark.raw:
        raise InputError(
            f"{benchmark.name}: its rows are not tasks until they are proved; name it in a recipe's "
            f"tasks.mix, or make tasks of it with `shellcamp tasks import {benchmark.name} --out DIR`"
        )
    content = (*benchmark.content, conversion.VERSION) if benchmark.split else benchmark.content
    key = hashlib.sha256(repr(content).encode()).hexdigest()[:12]
    folder = cache_folder() / "benchmarks" / f"{benchmark.name}-{key}"
    if not folder.exists():
        _fetch_once(benchmark, folder, read)
    checkout = _read_checkout(folder)
    if not (tasks := read(checkout.files / benchmark.path)):
        raise InputError(f"{folder}: its tasks are gone; delete the folder to fetch {benchmark.name} again")
    if edits := checkout.edits(tasks):
        logger.warning("%s; delete %s to fetch it again", "; ".join(edits), folder)
    return [_refused_if_incomplete(task, checkout) for task in tasks]


def _refused_if_incomplete(task: Task, checkout: Checkout) -> Task:
    for name in checkout.missing:
        if (checkout.files / name).is_relative_to(_original_folder(task)):
            refusal = f"{checkout.files / name}: missing from this copy of {checkout.name}; fetch a whole one"
            return task.model_copy(update={"refusal": refusal})
    return task


def _original_folder(task: Task) -> Path:
    """Return the task's folder in the checkout. A converted task's own `path` lies elsewhere."""
    return (task.origin or task.path).resolve()


def checkout_of(tasks: Sequence[Task]) -> Checkout | None:
    """Return the cached benchmark in whose files any of the tasks lie, if there is one."""
    root = (cache_folder() / "benchmarks").resolve()
    for task in tasks:
        path = _original_folder(task)
        if root in path.parents:
            return _read_checkout(root / path.relative_to(root).parts[0])
    return None


def _fetch_once(benchmark: BenchmarkManifest, folder: Path, read: Reader) -> None:
    """Fetch the benchmark unless another process does, and say so if the wait is long."""
    notice = threading.Timer(_QUIET_SECONDS, logger.warning, ("fetching %s into %s", benchmark.name, folder))
    notice.start()
    try:
        write_once(folder, lambda draft: _fetch(benchmark, draft, read))
    finally:
        notice.cancel()


def _fetch(benchmark: BenchmarkManifest, folder: Path, read: Reader) -> None:
    files = folder.resolve() / _FILES
    bring = _copy_data_file if benchmark.is_data_file else check_out
    missing = bring(benchmark, files)
    _refuse_outward_links(benchmark, files)
    converted = conversion.convert(files / benchmark.path, benchmark.split)
    if converted is not None:
        shutil.rmtree(files)
        conversion.write_tasks(converted, files / benchmark.path)
    tasks = read(files / benchmark.path)
    if len(tasks) != benchmark.tasks:
        raise InputError(
            f"{benchmark.manifest}: tasks = {benchmark.tasks}, but path = {benchmark.path!r} holds "
            f"{len(tasks)} at this revision; correct the count, the path or the revision"
        )
    record = {"name": benchmark.name, "revision": benchmark.revision, "digests": _digests(tasks, files)}
    write_document(folder / _RECORD, record | {"missing": missing, "proxy": benchmark.proxy})


def _copy_data_file(benchmark: BenchmarkManifest, folder: Path) -> list[str]:
    """Copy a benchmark that is a single file. Like `check_out`, return the missing files: there are none."""
    file = Path(benchmark.url)
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != benchmark.revision:
        raise InputError(f"{file}: its SHA-256 is not the revision in {benchmark.manifest}; restore the file")
    folder.mkdir(parents=True)
    (folder / file.name).write_bytes(content)
    return []


def _refuse_outward_links(benchmark: BenchmarkManifest, files: Path) -> None:
    """Refuse a link to a task or to one of its parts that would bring in the host's files when followed."""
    places = [files / benchmark.path]
    while places:
        place = places.pop()
        if not Path(os.path.realpath(place)).is_relative_to(files):
            raise InputError(
                f"{benchmark.manifest}: {place.relative_to(files)} is a link that leaves the repository; "
                "use a revision without it"
            )
        # Deeper inside a task, links stay links.
        inside_task = (place.parent / "task.toml").exists() or is_terminal_bench_task(place.parent)
        if place.is_dir() and not place.is_symlink() and not inside_task:
            places += place.iterdir()


def _digests(tasks: Sequence[Task], files: Path) -> dict[str, str]:
    return {os.path.relpath(_original_folder(task), files): task.digest for task in tasks}


def _read_checkout(folder: Path) -> Checkout:
    try:
        return Checkout.model_validate(read_document(folder / _RECORD) | {"files": folder.resolve() / _FILES})
    except (Corrupt, ValidationError, FileNotFoundError) as error:
        raise InputError(f"{folder / _RECORD}: missing or damaged; delete {folder} to fetch again") from error
