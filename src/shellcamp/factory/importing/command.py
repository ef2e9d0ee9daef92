"""`tasks import`: prove the rows of a raw set, and write those that pass as terminal tasks.

The rows are taken in an order that the seed fixes. Whether a row is kept depends only on those before it, so
a higher count only adds tasks, and neither concurrency nor resuming changes the result. Each row's outcome is
stored as soon as it is known.
"""

import asyncio
import hashlib
import math
import random
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.concurrency import gather
from shellcamp.core.errors import InputError, SandboxError, SetupError, VerifierError
from shellcamp.core.files import cache_folder, file_lock
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.row_files import Unreadable
from shellcamp.core.seeds import derive_seed
from shellcamp.core.tally import Tally
from shellcamp.core.task import Record, Task
from shellcamp.core.text import folded
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.batch import default_concurrency
from shellcamp.factory.curriculum.task_files import IMAGE
from shellcamp.factory.importing import answers, fixture
from shellcamp.factory.importing.pairs import prove_pair
from shellcamp.factory.importing.proof import ImportSandboxes, ProvedTask, Unfit
from shellcamp.factory.probes import ProbeRunner
from shellcamp.recipe import Recipe
from shellcamp.sandbox.images.substitutes import substitute_for
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.folder import ResumableFolder, locked
from shellcamp.tasks.discover import load_tasks
from shellcamp.tasks.held_out import HeldOutIndex
from shellcamp.tasks.paraphrases import IMPORTED
from shellcamp.tasks.raw_sets import Pair, RawRow, RawSet, read_raw_set

VERSION = 1
"""Raise this whenever a row would give another task, so that sets in the cache are imported again."""
MOST_PER_ANSWER = 0.02
"""The share of the tasks that may have the same answer. Any answer may occur once."""
_WORK = ".import"
_REPORT = "report.json"
_KEEP_OUT = "keep_out.json"


@dataclass(frozen=True)
class ImportSettings:
    """What to import, apart from the recipe's sandboxes."""

    count: int | None = None
    """How many tasks to make. By default every row is tried."""
    seed: int = 0
    image: str = IMAGE
    held_out: Sequence[Sequence[Task]] = ()
    """Sets whose tasks no imported task may resemble, beside those that the raw set's manifest names."""
    concurrency: int | None = None


class RowOutcome(Record):
    """What the proof of one row gave: a task, or the reason why there is none."""

    task: ProvedTask | None = None
    reason: str = ""
    detail: str = ""


class ImportSummary(Record):
    """The result of `tasks import`."""

    path: Path
    rows: int
    tried: int
    kept: int
    dropped: dict[str, Any]
    """For each reason, the `count` of the rows that were dropped for it, and the `first` few of them."""
    floor: float
    """The share of the tasks that the best constant answer passes."""
    credit: dict[str, str]
    tasks: list[str]
    """The names of the tasks' folders."""


def import_set(
    source: str | Path, out: Path, recipe: Recipe, settings: ImportSettings, progress: Progress = no_progress
) -> ImportSummary:
    """Import a raw set into the folder `out`, in the sandboxes of `recipe`. The same call resumes."""
    raw_set = read_raw_set(source)
    keep_out = [_digest(sorted(task.digest for task in tasks)) for tasks in settings.held_out]
    _refuse_to_undo(out, settings.count, keep_out)
    summary = _import(raw_set, out, recipe, settings, progress)
    write_document(out / _WORK / _KEEP_OUT, {"sets": keep_out})
    return summary


def _refuse_to_undo(out: Path, count: int | None, keep_out: Sequence[str]) -> None:
    """Refuse to resume in a way that would leave tasks unchecked, or bring back what was kept out.

    `keep_out` has a digest for each held-out set that the user names.
    """
    if not (out / _WORK / _KEEP_OUT).exists():
        return
    kept = read_document(out / _WORK / _REPORT)["kept"]
    if count and count < kept:
        raise InputError(f"{out} has {kept} tasks already; give a --count of at least that, or another --out")
    if not set(keep_out).issuperset(read_document(out / _WORK / _KEEP_OUT)["sets"]):
        raise InputError(
            f"{out} was imported with a --keep-out that is now missing or has changed; "
            "give the same sets again, or another --out"
        )


def imported_tasks(
    source: str, recipe: Recipe, count: int | None, progress: Progress = no_progress
) -> list[Task]:
    """Return up to `count` tasks of a raw set, for a run. They are kept in the cache for later runs."""
    raw_set = read_raw_set(source)
    settings = ImportSettings(count=count)
    key = _digest(_fixed_settings(raw_set, recipe, settings))
    out = cache_folder() / "imported" / f"{raw_set.name}-{key}"
    out.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(out.with_name(f".{out.name}.lock")):  # Runs that start together take turns.
        summary = _import(raw_set, out, recipe, settings, progress)
    if not summary.kept:
        reason = next(iter(summary.dropped))
        raise InputError(
            f"{source}: none of its rows gives a sound task (the commonest reason: {reason}); "
            "`shellcamp tasks import` lists them"
        )
    return [read_task(out / name) for name in sorted(summary.tasks)]


def _import(
    raw_set: RawSet, out: Path, recipe: Recipe, settings: ImportSettings, progress: Progress
) -> ImportSummary:
    folder = ResumableFolder(out, _WORK)
    fixed = _fixed_settings(raw_set, recipe, settings)
    stored = out / _WORK / "settings.json"
    with locked(out), closing(ProbeRunner(recipe)) as probes:
        # The settings bind only once there is an outcome, so that a wrong image can be corrected.
        if folder.has_begun() and any(out.glob(f"{_WORK}/outcomes/*.json")):
            folder.check_settings(read_document(stored), fixed)
        write_document(stored, fixed)
        summary = asyncio.run(_Importer(raw_set, out, settings, probes, progress).run())
        write_document(out / _WORK / _REPORT, summary.model_dump(mode="json"))
    return summary


def _fixed_settings(raw_set: RawSet, recipe: Recipe, settings: ImportSettings) -> dict[str, Any]:
    """Return all that decides the outcomes, by the names that a refusal to resume shows."""
    return {
        "the importer's version": VERSION,
        "the digest of the rows": _digest([_content(row) for row in raw_set.readable]),
        "--seed": settings.seed,
        "--base-image": settings.image,
        "--image": substitute_for(settings.image, recipe.sandbox.images) or "",
        "--sandbox": recipe.sandbox.backend,
    }


def _content(row: RawRow) -> tuple[str, ...]:
    """Return what a row says, without its place, which changes when its file is moved."""
    return (row.request, row.command) if isinstance(row, Pair) else (row.problem.model_dump_json(),)


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:12]


def _in_order(rows: Sequence[RawRow], seed: int) -> list[RawRow]:
    """Shuffle the rows so that the first ones are a broad sample.

    Over half of NL2Bash's commands are `find`. Here a program's share grows with the square root of its rows.
    """
    rng = random.Random(seed)
    by_program: dict[str, list[RawRow]] = defaultdict(list)
    for row in rows:
        program = re.split("[- ]", row.program or row.command)[0] if isinstance(row, Pair) else ""
        by_program[program].append(row)
    placed = []
    for members in by_program.values():
        rng.shuffle(members)
        scale = math.sqrt(len(members))
        placed += [((index + rng.random()) / scale, row) for index, row in enumerate(members)]
    return [row for _, row in sorted(placed, key=lambda pair: pair[0])]


class _Importer:
    """Proves rows side by side, and then keeps or drops each in its turn."""

    def __init__(
        self, raw_set: RawSet, out: Path, settings: ImportSettings, probes: ProbeRunner, progress: Progress
    ) -> None:
        self._raw_set = raw_set
        self._out = out
        self._settings = settings
        self._progress = progress
        held_out = [*settings.held_out, *map(load_tasks, raw_set.held_out)]
        self._held_out = [HeldOutIndex(tasks, ()) for tasks in held_out]
        self._drafts = out / _WORK / "drafts"
        workdir = fixture.WORKDIR if isinstance(raw_set.readable[0], Pair) else answers.HOME
        self._sandboxes = ImportSandboxes(probes, self._drafts, settings.image, workdir)
        self._starting: asyncio.Future[None] | None = None
        self._tally = Tally()
        self._rows = self._distinct_rows()
        self._waiting: dict[int, RowOutcome] = {}
        """The outcomes whose turn has not come yet, by the index of their row."""
        self._decided = 0
        self._kept: list[str] = []
        self._answers: Counter[str] = Counter()

    def _distinct_rows(self) -> list[RawRow]:
        """Return the rows to prove in their order, and count those that are unreadable or repeated."""
        distinct: dict[tuple[str, ...], RawRow] = {}
        for row in self._raw_set.rows:
            if isinstance(row, Unreadable):
                self._drop("cannot be read", row.place, row.problem)
            elif distinct.setdefault(_content(row), row) is not row:
                self._drop("repeats another row", row.place)
        return _in_order(list(distinct.values()), self._settings.seed)

    async def run(self) -> ImportSummary:
        pending = enumerate(self._rows)
        # A proof spends part of its time waiting for the clock.
        workers = self._settings.concurrency or 2 * default_concurrency()
        shutil.rmtree(self._drafts, ignore_errors=True)
        self._drafts.mkdir()
        try:
            await gather(self._work(pending) for _ in range(workers))
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)
        return ImportSummary(
            path=self._out,
            rows=len(self._raw_set.rows),
            tried=self._tally.read,
            kept=len(self._kept),
            dropped=self._tally.summary()["dropped"],
            floor=max(self._answers.values(), default=0) / max(1, len(self._kept)),
            credit=self._raw_set.credit,
            tasks=self._kept,
        )

    async def _work(self, pending: Iterator[tuple[int, RawRow]]) -> None:
        """Take rows from an iterator that all workers share, until there are enough tasks."""
        count = self._settings.count
        for index, row in pending:
            if len(self._kept) == count:
                return
            self._waiting[index] = await self._outcome(row)
            if len(self._kept) == count:
                return
            while self._decided in self._waiting and len(self._kept) != count:
                self._decide(self._rows[self._decided], self._waiting.pop(self._decided))
                self._decided += 1
            done, total = (len(self._kept), count) if count else (self._decided, len(self._rows))
            self._progress("import", done, total)

    def _name(self, row: RawRow) -> str:
        return f"{self._raw_set.name}-{_digest(_content(row))}"

    async def _outcome(self, row: RawRow) -> RowOutcome:
        """Return a row's stored outcome, or prove the row and store that."""
        file = self._out / _WORK / "outcomes" / f"{self._name(row)}.json"
        if file.exists():
            try:
                return RowOutcome.model_validate(read_document(file))
            except (Corrupt, ValidationError):  # A power cut may leave it empty, and the proof can be redone.
                file.unlink()
        # A set that is in the cache already needs no sandbox.
        self._starting = self._starting or asyncio.ensure_future(self._sandboxes.start())
        await self._starting
        try:
            outcome = RowOutcome(task=await self._prove(row))
        except Unfit as unfit:
            outcome = RowOutcome(reason=unfit.reason, detail=unfit.detail)
        except (SandboxError, SetupError, VerifierError, OSError) as error:
            await self._sandboxes.check_host()  # A fault of the host must not be stored as the row's.
            outcome = RowOutcome(reason="breaks its sandbox", detail=str(error)[:200])
        write_document(file, outcome.model_dump(), durable=False)
        return outcome

    async def _prove(self, row: RawRow) -> ProvedTask:
        metadata = {"source": self._raw_set.name, **self._raw_set.credit, IMPORTED: row.request}
        rng = random.Random(derive_seed(self._settings.seed, _content(row)))
        if isinstance(row, Pair):
            return await prove_pair(row, metadata, self._sandboxes, rng)
        return await answers.prove_answer(row, metadata, self._sandboxes, rng)

    def _decide(self, row: RawRow, outcome: RowOutcome) -> None:
        """Keep a proved task, unless its answer is too common or it resembles a held-out task."""
        if outcome.task is None:
            self._drop(outcome.reason, row.place, outcome.detail)
            return
        answer = folded(outcome.task.answer)
        target = self._out / self._name(row)
        task = (
            read_task(target) if target.exists() else self._sandboxes.draft(target.name, outcome.task.files)
        )
        if answer and self._answers[answer] + 1 > max(1, MOST_PER_ANSWER * (len(self._kept) + 1)):
            self._drop("has an answer that too many others have", row.place, answer[:40])
        elif any(index.original_of(task) for index in self._held_out):
            self._drop("resembles a held-out task", row.place)
        else:
            task.path.rename(target)
            self._tally.read += 1
            self._kept.append(target.name)
            if answer:
                self._answers[answer] += 1
            return
        # An earlier import, with fewer held-out sets, may have kept it. Its outcome stays stored.
        task.path.rename(self._drafts / f"dropped-{target.name}")

    def _drop(self, reason: str, place: str, detail: str = "") -> None:
        self._tally.read += 1
        self._tally.drop(reason, f"{place}: {detail}" if detail else place)
