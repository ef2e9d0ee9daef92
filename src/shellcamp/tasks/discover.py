"""Find and read the tasks that a TASKS argument names.

`load_tasks` tells what the argument is: a URL, a benchmark, a checkout of one, a question file or a folder.
Below a folder, each kind of task is asked which folders and files are its own.
"""

import gc
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shellcamp.core.errors import InputError
from shellcamp.core.files import MAX_FOLDER_DEPTH, TOO_DEEP
from shellcamp.core.openenv import is_url
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Task
from shellcamp.environments.kind import all_kinds, kind_of
from shellcamp.environments.openenv.reader import remote_tasks
from shellcamp.environments.question.reader import read_questions
from shellcamp.environments.question.rows import NotQuestions
from shellcamp.recipe.tasks import OpenEnvSettings
from shellcamp.sandbox.images.shared_bases import with_shared_bases
from shellcamp.tasks import conversion
from shellcamp.tasks.benchmarks import find_benchmark, is_benchmark, terminal_bench_subset
from shellcamp.tasks.checkouts import load_benchmark
from shellcamp.tasks.terminal_bench import TASK_FILE, is_terminal_bench_task, read_terminal_bench_task

logger = logging.getLogger(__name__)
OPENENV = "openenv"
"""The source that stands for the servers of the recipe's `[tasks.openenv]`.

OpenEnv is a protocol for RL environments that run on a server.
"""


class _TaskSource(NamedTuple):
    """A task's folder or a file of tasks, with the function that reads it."""

    path: Path
    read: Callable[[Path], list[Task]]


def load_set(source: str | Path, openenv: OpenEnvSettings | None, use: str = "held_out") -> list[Task]:
    """Read tasks as `load_tasks` does. From a server, take those that the recipe names for `use`.

    `use` is "train", "dev" or "held_out".
    """
    if is_url(source) or (source == OPENENV and openenv and openenv.has_servers):
        return remote_tasks("" if source == OPENENV else str(source), openenv or OpenEnvSettings(), use)
    return load_tasks(source)


def load_local(source: str | Path, progress: Progress = no_progress) -> list[Task]:
    """Read tasks as `load_tasks` does, for work that needs their files. A server's URL is refused."""
    if is_url(source):
        raise InputError(
            "this needs the tasks' files, which an OpenEnv server does not give; "
            "name a folder, or use the URL with `eval`, `run` or `tasks list`"
        )
    return load_tasks(source, progress)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector of cycles. It would walk all tasks so far again and again, and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_garbage_collection()
def load_tasks(source: str | Path, progress: Progress = no_progress) -> list[Task]:
    """Read one task, all tasks below a folder, a question file, a benchmark or an OpenEnv server's tasks.

    A broken task among them raises no error. It comes with a `refusal`, which says why it cannot run.
    """
    if is_url(source):
        return load_set(source, None)
    root = Path(source).expanduser()
    if root.name in ("task.toml", TASK_FILE) and root.is_file():
        root = root.parent
    if tasks := _read_known_layout(root, progress):
        return tasks
    if is_benchmark(root):
        return load_benchmark(
            find_benchmark(root), lambda folder: _read_below(folder, progress, questions=False)
        )
    if root.is_file():
        return read_questions(root)
    if not root.is_dir():
        raise InputError(
            f"{root}: no such folder or file; give tasks, a question file, a name@version, or an http:// URL"
        )
    if not (tasks := _read_below(root, progress)):
        raise InputError(
            f"{root}: no task.toml here or below, nor questions in a file named metadata or questions; "
            "give a question file itself, or make tasks with `shellcamp tasks generate`"
        )
    return tasks


def _read_known_layout(source: Path, progress: Progress) -> list[Task]:
    """Read a checkout of a benchmark that is known by its layout, or return nothing if `source` is none.

    `FOLDER@SPLIT` names one of the benchmark's splits.
    """
    folder, split = source, ""
    if not source.exists() and "@" in source.name:
        name, _, split = source.name.rpartition("@")
        folder = source.parent / name
    if not folder.is_dir():
        return []
    converted = conversion.convert(folder, split)
    if converted is not None:
        cached = conversion.cached_folder(converted, lambda draft: conversion.write_tasks(converted, draft))
        return _read_below(cached, progress)
    if split or (folder / "terminal_bench").is_dir():
        return _read_terminal_bench(folder, split or "all", progress)
    return []


def _read_terminal_bench(checkout: Path, subset: str, progress: Progress) -> list[Task]:
    """Read a named subset of a checkout of Terminal-Bench, whose tasks each have a task.yaml.

    If the checkout has a folder `tasks`, only that is read, and the task templates beside it are skipped.
    """
    for root in (checkout / "tasks", checkout):
        if any(map(is_terminal_bench_task, root.glob("*/"))):
            names = terminal_bench_subset(subset)
            return [task for task in _read_below(root, progress) if not names or task.name in names]
    return []


def _read_below(root: Path, progress: Progress, *, questions: bool = True) -> list[Task]:
    """Read all tasks below `root`. Without `questions`, only tasks that are folders are read."""
    places = [place for place in _find_sources(root) if questions or place.path.is_dir()]
    found: list[tuple[str, Task]] = []  # Each task comes with a name that no other task has.
    not_questions: list[NotQuestions] = []
    for done, (place, read) in enumerate(places, 1):
        where = str(place.relative_to(root))
        try:
            tasks = read(place)
        except NotQuestions as error:  # A file such as metadata.jsonl may only describe a set of other tasks.
            tasks = []
            not_questions.append(error)
        except (InputError, OSError, RecursionError) as error:
            name = place.resolve().name if place.is_dir() else where
            refusal = f"{place}: {TOO_DEEP}" if isinstance(error, RecursionError) else str(error)
            tasks = [Task(name=name, family=name, digest="", instruction="", path=place, refusal=refusal)]
        found += [(where if kind_of(task).has_folder else f"{where}/{task.name}", task) for task in tasks]
        progress("read", done, len(places))
    if not_questions and not found:
        raise not_questions[0]
    for reason in not_questions:
        logger.warning("left out %s", reason)
    # Results are stored by name, so tasks that share one are told apart by their paths.
    uses = Counter(task.name for _, task in found)
    named = [task if uses[task.name] == 1 else task.model_copy(update={"name": name}) for name, task in found]
    return with_shared_bases(named)


def _find_sources(root: Path) -> Iterator[_TaskSource]:
    """Yield the task folders and the files of tasks below `root`."""
    seen = set()
    for parent, folders, files in os.walk(root, followlinks=True):
        real, folder = os.path.realpath(parent), Path(parent)
        if real in seen:
            folders.clear()
        elif parent.count(os.sep) - str(root).count(os.sep) > MAX_FOLDER_DEPTH:
            logger.warning("left out what lies more than %d folders below %s", MAX_FOLDER_DEPTH, root)
            folders.clear()
        elif read := _reader_of(folder, files):
            folders.clear()
            yield _TaskSource(folder, read)
        else:
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for kind in all_kinds().values():
                yield from (_TaskSource(file, kind.read) for file in kind.task_files(folder, files))
        seen.add(real)


def _reader_of(folder: Path, files: Collection[str]) -> Callable[[Path], list[Task]] | None:
    """Return the function that reads this folder, or None if it is not a task."""
    for kind in reversed(all_kinds().values()):
        if kind.is_task_folder(folder, files):
            return kind.read
    if is_terminal_bench_task(folder):
        return lambda path: [read_terminal_bench_task(path)]
    return None
