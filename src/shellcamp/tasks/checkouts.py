"""A benchmark's tasks in the cache, with the digests that they had when they were fetched."""

import hashlib
import logging
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import atomic_folder, cache_folder, file_lock
from shellcamp.core.task import Record, Task
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.tasks import conversion
from shellcamp.tasks.benchmarks import BenchmarkManifest
from shellcamp.tasks.git import check_out
from shellcamp.tasks.terminal_bench import is_terminal_bench_task

logger = logging.getLogger(__name__)
_RECORD, _FILES = "digests.json", "files"
Reader = Callable[[Path], list[Task]]


class Checkout(Record):
    name: str
    files: Path
    digests: dict[str, str]
    """By each task's folder within `files`."""
    missing: tuple[str, ...] = ()
    """The files whose content the repository lacked."""
    proxy: str = ""
    """The manifest's reason why a score on these tasks is only a proxy."""

    def differences(self, tasks: Sequence[Task]) -> list[str]:
        """How the tasks fall short of the whole, unaltered benchmark."""
        return [*self.edits(tasks), self.proxy] if self.proxy else self.edits(tasks)

    def edits(self, tasks: Sequence[Task]) -> list[str]:
        """How the tasks differ from those that were fetched."""
        now, then = _digests(tasks, self.files), self.digests
        places = {
            "were left out": then.keys() - now.keys(),
            "were added": now.keys() - then.keys(),
            "were edited": {place for place in now.keys() & then.keys() if now[place] != then[place]},
        }
        return [
            f"{len(some)} tasks of {self.name} {what}, such as {Path(min(some)).name}"
            for what, some in places.items()
            if some
        ]


def load_benchmark(benchmark: BenchmarkManifest, read: Reader) -> list[Task]:
    """Fetch it, unless the cache has it. `read` gives the tasks below a folder."""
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
        if (checkout.files / name).is_relative_to(_source(task)):
            refusal = f"{checkout.files / name}: missing from this copy of {checkout.name}; fetch a whole one"
            return task.model_copy(update={"refusal": refusal})
    return task


def _source(task: Task) -> Path:
    return (task.origin or task.path).resolve()


def checkout_of(tasks: Sequence[Task]) -> Checkout | None:
    """The benchmark in whose files any of the tasks lie."""
    root = (cache_folder() / "benchmarks").resolve()
    for task in tasks:
        if root in (path := _source(task)).parents:
            return _read_checkout(root / path.relative_to(root).parts[0])
    return None


def _fetch_once(benchmark: BenchmarkManifest, folder: Path, read: Reader) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Only a wait needs explaining.
    notice = threading.Timer(3, logger.warning, ("fetching %s into %s", benchmark.name, folder))
    notice.start()
    try:
        with file_lock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    _fetch(benchmark, draft, read)
    finally:
        notice.cancel()


def _fetch(benchmark: BenchmarkManifest, folder: Path, read: Reader) -> None:
    files = folder.resolve() / _FILES
    missing = check_out(benchmark, files)
    _refuse_outward_links(benchmark, files)
    if (converted := conversion.convert(files / benchmark.path, benchmark.split)) is not None:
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


def _refuse_outward_links(benchmark: BenchmarkManifest, files: Path) -> None:
    """Links to a task or to one of its parts are followed, and must not bring in the host's files."""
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
    return {os.path.relpath(_source(task), files): task.digest for task in tasks}


def _read_checkout(folder: Path) -> Checkout:
    try:
        return Checkout.model_validate(read_document(folder / _RECORD) | {"files": folder.resolve() / _FILES})
    except (Corrupt, ValidationError, FileNotFoundError) as error:
        raise InputError(f"{folder / _RECORD}: missing or damaged; delete {folder} to fetch again") from error
