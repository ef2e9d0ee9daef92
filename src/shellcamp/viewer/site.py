"""The folders below the root, and what has been read from them. Nothing outside the root is opened."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from shellcamp.core.errors import InputError
from shellcamp.evals.results import STAGES, Results, own_results, read_results
from shellcamp.formats.harbor_jobs import read_object
from shellcamp.store.campaigns import MEMORY
from shellcamp.store.index import RolloutIndex, Row, StoredRow
from shellcamp.store.runs import MANIFEST, Manifest, read_manifest

T = TypeVar("T")
Kind = Literal["campaign", "run", "eval", "stage", "harbor", "audits", "audit", "folder"]
AUDIT, METRICS = "audit.json", "metrics.jsonl"
MAX_DEPTH = 6
_SKIPPED = ("node_modules", "site-packages", "__pycache__")
_MOST_KEPT = 256


class NotFound(InputError):
    """An address names nothing below the root."""


class Site:
    def __init__(self, root: Path, *, live: bool = True) -> None:
        """Unless it is live, each thing is read once, so that all pages agree."""
        if not (root := root.expanduser()).is_dir():
            what = "is not a folder" if root.exists() else "no such folder"
            raise InputError(f"{root}: {what}; give a folder with runs, campaigns, Harbor jobs or audits")
        self.root, self.live = root.resolve(), live
        self._kept: dict[tuple[str, Path], tuple[object, float, Any]] = {}
        self._lock = threading.RLock()

    def holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def has(self, file: Path) -> bool:
        return os.path.isfile(file) and self.holds(file)

    def file(self, path: Path) -> Path:
        if not self.has(path):
            raise NotFound(f"There is no file {path.name} here. It may have been moved or deleted.")
        return path

    def folder(self, address: str) -> Path:
        if not (os.path.isdir(path := self.root / address) and self.holds(path)):
            raise NotFound(f"There is no folder {address} here. It may have been moved or deleted.")
        return path.resolve()

    def address(self, path: Path) -> str:
        return "" if path == self.root else os.path.relpath(path, self.root)

    def name(self, path: Path) -> str:
        return self.address(path) or self.root.name

    def children(self, folder: Path) -> list[Path]:
        """The folders in it, but for links and hidden ones."""
        try:
            entries = list(os.scandir(folder)) if self.holds(folder) else []
        except OSError:
            return []
        names = (entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
        return [folder / n for n in sorted(names) if n == ".audit" or not (n[0] == "." or n in _SKIPPED)]

    def kind(self, folder: Path) -> Kind:
        # `examples` may have a memory of the same name, with its logs beside it.
        if self.has(folder / MEMORY) and not os.path.isdir(folder / f"{MEMORY}.files"):
            return "campaign"
        if self.has(folder / MANIFEST):
            try:
                return self.manifest(folder).kind
            except (InputError, OSError):  # Its page says what is wrong.
                return "eval" if os.path.isdir(folder / "rollouts") else "run"
        begun = folder.name in STAGES and self.has(folder.parent / MANIFEST)
        if begun or self.has(folder / METRICS) or os.path.isdir(folder / "rollouts"):
            return "stage"
        if self.has(folder / AUDIT):
            return "audit"
        if folder.name == ".audit" or folder.parent.name == ".audit":
            return "audits"
        trials = [child for child in self.children(folder) if "__" in child.name][:5]
        marks = (self._marks(folder) & {"n_total_trials", "trial_name", "task_name"}) or any(
            self._marks(trial) & {"trial_name", "task_name"} for trial in trials
        )
        return "harbor" if marks else "folder"

    def _marks(self, folder: Path) -> set[str]:
        files = filter(self.has, (folder / "result.json", folder / "config.json"))
        return {key for file in files for key in read_object(file)}

    def found(self, folder: Path) -> list[tuple[Path, Kind]]:
        """What there is to see below a plain folder."""

        def below(parent: Path, depth: int) -> Iterator[tuple[Path, Kind]]:
            for child in self.children(parent):
                if os.path.exists(child / "task.toml"):
                    continue
                if (kind := self.kind(child)) != "folder":
                    yield child, kind
                elif depth > 1:
                    yield from below(child, depth - 1)

        return self._keep("found", folder, lambda: list(below(folder, MAX_DEPTH)))

    def manifest(self, folder: Path) -> Manifest:
        stat = self.file(folder / MANIFEST).stat()
        stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns
        return self._keep("manifest", folder, lambda: read_manifest(folder), stamp)

    def stored(self, folder: Path) -> tuple[list[StoredRow], list[Path]]:
        """The rollouts of an evaluation or a stage, and the files that cannot be read."""
        if not self.holds(folder):
            return [], []
        index = self._keep("index", folder, lambda: RolloutIndex(folder / "rollouts", follow_links=False), 0)
        return self._keep("stored", folder, index.read)

    def results(self, folder: Path, job: str = "") -> Results:
        """Of an evaluation or a Harbor job. `job` picks one of the latter's agents."""

        def read() -> Results:
            if os.path.lexists(folder / MANIFEST):
                if (manifest := self.manifest(folder)).kind == "run":
                    raise NotFound(f"{self.name(folder)} is a run. Choose one of its stages.")
                return own_results(folder, manifest, self.stored(folder)[0])
            if self.kind(folder) != "harbor":
                raise NotFound(f"{self.name(folder)} is neither an evaluation nor a Harbor job.")
            return self._confined(read_results(folder))

        results = self._keep("results", folder, read)
        if job and job not in results.jobs:
            raise NotFound(f"{self.name(folder)} has no agent {job}.")
        return results.jobs[job] if job else results

    def _confined(self, results: Results) -> Results:
        jobs = (job.folder for job in (results, *results.jobs.values()))
        for folder in (*jobs, *(row.trial for row in results.rows if row.trial)):
            if not (self.holds(folder / "result.json") and self.holds(folder / "config.json")):
                raise InputError(f"{folder}: links out of {self.root}; view a folder that holds both")
        return results

    def rows(self, folder: Path, job: str = "") -> Sequence[Row]:
        """An evaluation's by task, and a stage's by group."""
        if self.kind(folder) != "stage":
            return self.results(folder, job).rows
        return self._keep("rows", folder, lambda: sorted(self.stored(folder)[0], key=_place))

    def _keep(self, what: str, path: Path, read: Callable[[], T], stamp: object = None) -> T:
        """While the stamp is the same. Without one, for thrice the time that it took to read."""
        with self._lock:
            known, until, value = self._kept.pop((what, path), (None, 0, None))
            if value is None or (
                self.live and (time.monotonic() > until if stamp is None else stamp != known)
            ):
                started = time.monotonic()
                value = read()
                took = time.monotonic() - started
                until = time.monotonic() + 3 * took * (took > 0.05)
            self._kept[what, path] = stamp, until, value
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            kept: T = value
            return kept


def _place(row: StoredRow) -> tuple[int, str, int]:
    return row.group or 0, row.task, row.attempt
