"""The folder that is viewed, called the root: what lies below it, and a cache of what has been read there.

Nothing outside the root is opened, not even through a symbolic link. Every page reads its files through a
`Site`, or asks the site first whether it may.

A manifest is the file that holds the settings and tasks of a run or an evaluation. Harbor is another
framework for evaluating agents. Its folder of results is a job, which holds a trial for each attempt.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from shellcamp.core.errors import InputError
from shellcamp.evals.results import STAGES, Results, own_results, read_results
from shellcamp.formats.harbor_jobs import read_object
from shellcamp.store.campaigns import MEMORY
from shellcamp.store.index import RolloutIndex, Row, StoredRow
from shellcamp.store.runs import MANIFEST, Manifest, read_manifest

T = TypeVar("T")
FolderKind = Literal["campaign", "run", "eval", "stage", "harbor", "audits", "audit", "folder"]
"""What a folder holds.

A `campaign` is written by `shellcamp loop`, and a `stage` is a run's folder for SFT, distillation or RL.
`audit` is the evidence of `tasks audit` for one task, `audits` holds several, and `folder` is any other.
"""
AUDIT = "audit.json"
METRICS = "metrics.jsonl"
MAX_DEPTH = 6
"""The number of levels below a plain folder that are searched for something to show."""
_SKIPPED_FOLDERS = ("node_modules", "site-packages", "__pycache__")
_HARBOR_TRIAL_KEYS = {"trial_name", "task_name"}
_HARBOR_JOB_KEYS = _HARBOR_TRIAL_KEYS | {"n_total_trials"}
_TRIALS_TO_PROBE = 5
"""The most subfolders that are looked into, to tell whether a folder is a job of Harbor."""
_MAX_CACHED = 256
_SLOW_READ_SECONDS = 0.05
_SLOW_READ_REUSE = 3
"""The result of a slow read is reused for this many times as long as the read took."""


class NotFound(InputError):
    """An address names nothing below the root."""


class _CachedRead(NamedTuple):
    value: Any
    version: object
    """What identifies the state of the file that was read. If it is None, `expires` counts instead."""
    expires: float


class Site:
    """The root folder of the viewer. It may be used from several threads."""

    def __init__(self, root: Path, *, live: bool = True) -> None:
        """Open the folder `root`.

        Without `live`, nothing in the cache is ever read again, so that all pages of a report show one state.
        """
        root = root.expanduser()
        if not root.is_dir():
            what = "is not a folder" if root.exists() else "no such folder"
            raise InputError(f"{root}: {what}; give a folder with runs, campaigns, Harbor jobs or audits")
        self.root = root.resolve()
        self.live = live
        self._cache: dict[tuple[str, Path], _CachedRead] = {}
        self._lock = threading.RLock()

    # Paths.

    def contains(self, path: Path) -> bool:
        """Tell whether a path lies below the root once its links are followed. It need not exist."""
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def has_file(self, path: Path) -> bool:
        """Tell whether a path is a file below the root."""
        return os.path.isfile(path) and self.contains(path)

    def file(self, path: Path) -> Path:
        """Return the path if it is a file below the root, and otherwise raise NotFound."""
        if not self.has_file(path):
            raise NotFound(f"There is no file {path.name} here. It may have been moved or deleted.")
        return path

    def folder(self, address: str) -> Path:
        """Return the folder at an `address`, or raise NotFound."""
        path = self.root / address
        if not (os.path.isdir(path) and self.contains(path)):
            raise NotFound(f"There is no folder {address} here. It may have been moved or deleted.")
        return path.resolve()

    def address(self, path: Path) -> str:
        """Return what stands for a folder in a URL: its path from the root, which for the root is empty."""
        return "" if path == self.root else os.path.relpath(path, self.root)

    def name(self, path: Path) -> str:
        """Return what a page calls a folder."""
        return self.address(path) or self.root.name

    # Finding what there is to show.

    def children(self, folder: Path) -> list[Path]:
        """List a folder's subfolders by name. Links are left out, and so are hidden ones except `.audit`."""
        try:
            entries = list(os.scandir(folder)) if self.contains(folder) else []
        except OSError:
            return []
        names = sorted(entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
        return [folder / name for name in names if _is_listed(name)]

    def kind(self, folder: Path) -> FolderKind:
        """Tell from its files what a folder holds."""
        # A campaign is known by its journal, MEMORY. `shellcamp examples` may write a file of the same name,
        # but has a folder of logs beside it.
        if self.has_file(folder / MEMORY) and not os.path.isdir(folder / f"{MEMORY}.files"):
            return "campaign"
        if self.has_file(folder / MANIFEST):
            try:
                return self.manifest(folder).kind
            except (InputError, OSError):  # The folder's page says what is wrong.
                return "eval" if os.path.isdir(folder / "rollouts") else "run"
        is_stage_of_run = folder.name in STAGES and self.has_file(folder.parent / MANIFEST)
        if is_stage_of_run or self.has_file(folder / METRICS) or os.path.isdir(folder / "rollouts"):
            return "stage"
        if self.has_file(folder / AUDIT):
            return "audit"
        if folder.name == ".audit" or folder.parent.name == ".audit":
            return "audits"
        return "harbor" if self._is_harbor_output(folder) else "folder"

    def _is_harbor_output(self, folder: Path) -> bool:
        """Tell whether a folder is a job or a trial of Harbor, whose trials are named TASK__ID."""
        if self._harbor_keys(folder) & _HARBOR_JOB_KEYS:
            return True
        trials = [child for child in self.children(folder) if "__" in child.name]
        return any(self._harbor_keys(trial) & _HARBOR_TRIAL_KEYS for trial in trials[:_TRIALS_TO_PROBE])

    def _harbor_keys(self, folder: Path) -> set[str]:
        """Return the keys of the two JSON files that Harbor writes into a job or a trial."""
        keys: set[str] = set()
        for file in (folder / "result.json", folder / "config.json"):
            if self.has_file(file):
                keys.update(read_object(file))
        return keys

    def discover(self, folder: Path) -> list[tuple[Path, FolderKind]]:
        """Find the runs, campaigns and all else that has a page below a folder. Tasks are not searched."""

        def below(parent: Path, depth: int) -> Iterator[tuple[Path, FolderKind]]:
            for child in self.children(parent):
                if os.path.exists(child / "task.toml"):
                    continue
                kind = self.kind(child)
                if kind != "folder":
                    yield child, kind
                elif depth > 1:
                    yield from below(child, depth - 1)

        return self.cached("discover", folder, lambda: list(below(folder, MAX_DEPTH)))

    # Reading.

    def manifest(self, folder: Path) -> Manifest:
        """Return the manifest of a run or an evaluation."""
        stat = self.file(folder / MANIFEST).stat()
        version = stat.st_ino, stat.st_size, stat.st_mtime_ns
        return self.cached("manifest", folder, lambda: read_manifest(folder), version)

    def stored(self, folder: Path) -> tuple[list[StoredRow], list[Path]]:
        """Return a row for each rollout of an evaluation or a stage, and the files that cannot be read."""
        if not self.contains(folder):
            return [], []
        # The index notices new rollouts by itself, so a constant version keeps it in the cache.
        index = self.cached(
            "index", folder, lambda: RolloutIndex(folder / "rollouts", follow_links=False), version=0
        )
        return self.cached("stored", folder, index.read)

    def results(self, folder: Path, job: str = "") -> Results:
        """Return the results of an evaluation or a Harbor job. `job` picks one of a Harbor job's agents."""
        results = self.cached("results", folder, lambda: self._read_results(folder))
        if not job:
            return results
        if job not in results.jobs:
            raise NotFound(f"{self.name(folder)} has no agent {job}.")
        return results.jobs[job]

    def _read_results(self, folder: Path) -> Results:
        if os.path.lexists(folder / MANIFEST):
            manifest = self.manifest(folder)
            if manifest.kind == "run":
                raise NotFound(f"{self.name(folder)} is a run. Choose one of its stages.")
            rows, _ = self.stored(folder)
            return own_results(folder, manifest, rows)
        if self.kind(folder) != "harbor":
            raise NotFound(f"{self.name(folder)} is neither an evaluation nor a Harbor job.")
        results = read_results(folder)
        self._refuse_links_out(results)
        return results

    def _refuse_links_out(self, results: Results) -> None:
        """Refuse Harbor's results if any file that they were read from lies outside the root."""
        jobs = [job.folder for job in (results, *results.jobs.values())]
        trials = [row.trial for row in results.rows if row.trial]
        for folder in jobs + trials:
            if not (self.contains(folder / "result.json") and self.contains(folder / "config.json")):
                raise InputError(f"{folder}: links out of {self.root}; view a folder that holds both")

    def rows(self, folder: Path, job: str = "") -> Sequence[Row]:
        """Return a row for each rollout. An evaluation's rows are ordered by task, and a stage's by group."""
        if self.kind(folder) != "stage":
            return self.results(folder, job).rows
        return self.cached("rows", folder, lambda: sorted(self.stored(folder)[0], key=_group_order))

    def cached(self, what: str, path: Path, read: Callable[[], T], version: object = None) -> T:
        """Return what `read` gives, and reuse it for as long as `version` stays the same.

        `what` and `path` are the key in the cache. Without a version, only the result of a slow read is
        reused, and only for a while, so that open pages which refresh themselves do not keep a processor
        busy. When the cache is full, the entry that was used longest ago is dropped.
        """
        with self._lock:
            entry = self._cache.pop((what, path), None)
            if entry is None or (self.live and _is_stale(entry, version)):
                started = time.monotonic()
                value = read()
                took = time.monotonic() - started
                lifetime = _SLOW_READ_REUSE * took if took > _SLOW_READ_SECONDS else 0
                entry = _CachedRead(value, version, time.monotonic() + lifetime)
            self._cache[what, path] = entry
            if len(self._cache) > _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
            result: T = entry.value
            return result


def _is_listed(name: str) -> bool:
    return name == ".audit" or not (name.startswith(".") or name in _SKIPPED_FOLDERS)


def _is_stale(entry: _CachedRead, version: object) -> bool:
    return time.monotonic() > entry.expires if version is None else version != entry.version


def _group_order(row: StoredRow) -> tuple[int, str, int]:
    return row.group or 0, row.task, row.attempt
