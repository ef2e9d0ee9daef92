"""Make a set of composed tasks: decide what each is about, prove it, and write it to its folder.

A task's sort and its number within the sort decide all else, together with the split and the seed. So a
larger set only adds tasks. A draw that the proof finds unfit, as when a search
finds nothing, is drawn again. If an operation keeps failing, or the image lacks its program, another
operation takes that one place, and `left_out.json` in the set's folder says why.
"""

import asyncio
import json
import logging
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from shellcamp.core.concurrency import gather
from shellcamp.core.errors import InputError, ShellcampError, suggest
from shellcamp.core.files import read_json, write_atomic
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Container, Limits, Network
from shellcamp.environments.terminal.kind import TURN_MARK
from shellcamp.factory.curriculum.composed.catalogue import Operation, catalogue
from shellcamp.factory.curriculum.composed.compose import COMPOSITIONS, ComposedCase, draw_case
from shellcamp.factory.curriculum.composed.proof import LACKS, Proof, prove
from shellcamp.factory.curriculum.task_files import IMAGE, SOURCE, harbor_files, write_task
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend
from shellcamp.store.documents import read_document, write_document

logger = logging.getLogger(__name__)
LEFT_OUT = "left_out.json"
"""The file in a set's folder that names the operations which gave up a place, each with the reason."""
_WEIGHTS = ".sorts.json"

SORTS = {
    "story": 42,
    "print": 13,
    "question": 10,
    "change": 12,
    "search": 7,
    "pipeline": 4,
    "look": 2,
    "recover": 4,
    "check": 1,
    "steps": 4,
    "job": 1,
}
"""The sorts of task, each with its share of a set unless the user gives another."""

_TIERS = {"story": 2, "search": 2, "pipeline": 2, "look": 2, "check": 2, "recover": 3, "steps": 3, "job": 3}
"""The tier of each sort that is more than a plain request for one command. The others are tier 1."""
_DRAWS_PER_OPERATION = 6
_MOST_DRAWS = 120
_BATCH = 100
_CONTAINER = Container(image=IMAGE, limits=Limits(network=False), network=Network(mode="no-network"))


@dataclass(frozen=True)
class TaskPlace:
    """One place in a set, which is filled by the first of its draws that is proved."""

    sort: str
    number: int
    split: str
    seed: int
    draw: int = 0

    @property
    def name(self) -> str:
        """The name of the task, and of its folder."""
        return f"{self.sort}-{self.split}-{self.seed}-{self.number:05d}"

    def case(self) -> ComposedCase:
        """Draw the task. The operations of a sort take turns, so that a set has as many as it can."""
        size = len(_deck(self.sort))
        round_, index = divmod(self.number, size)
        operation = _shuffled_deck(self.sort, self.split, self.seed, round_)[index]
        if stand_in := self.draw // _DRAWS_PER_OPERATION:
            operation = _deck(self.sort)[derive_seed(self.name, "stand-in", stand_in) % size]
        return draw_case(self.sort, operation, self.split, derive_seed(self.name, self.draw))


@cache
def _deck(sort: str) -> list[Operation | None]:
    """List the operations of a sort, each as often as its weight says. None stands for a composition."""
    operations = catalogue().operations
    fitting = [one for one in operations if (one.confirm if sort == "check" else one.task_sort == sort)]
    deck: list[Operation | None] = [operation for operation in fitting for _ in range(operation.weight)]
    if sort in COMPOSITIONS:
        deck += [None] * max(1, len(deck))
    return deck


@cache
def _shuffled_deck(sort: str, split: str, seed: int, round_: int) -> list[Operation | None]:
    deck = _deck(sort)
    return random.Random(derive_seed(sort, split, seed, round_)).sample(deck, len(deck))


def share_out(count: int, weights: Mapping[str, float]) -> dict[str, int]:
    """Share `count` tasks among the sorts by their weights. A larger count takes none from any sort."""
    shares = {sort: 0 for sort, weight in weights.items() if weight}
    for _ in range(count):  # This is the method of Sainte-Laguë, by which parliaments share out seats.
        shares[max(shares, key=lambda sort: weights[sort] / (2 * shares[sort] + 1))] += 1
    return shares


def generate_composed(
    out: Path,
    *,
    count: int,
    split: str,
    seed: int,
    weights: Mapping[str, float],
    sandbox: SandboxSettings,
    progress: Progress = no_progress,
) -> list[Path]:
    """Write `count` proved tasks in all, and return their folders. No existing task is replaced.

    The proofs run in sandboxes with the settings `sandbox`, on the image that stands for the curriculum's.
    `weights` replace some of those in `SORTS`.
    """
    check_sorts(weights)
    shares = share_out(count, _weights_of_set(out, weights))
    places = [TaskPlace(sort, number, split, seed) for sort in shares for number in range(shares[sort])]
    if missing := [place for place in places if not _folder(out, place).exists()]:
        asyncio.run(_SetWriter(out, Backend(sandbox), progress).fill(missing))
    return [_folder(out, place) for place in places]


def check_sorts(weights: Mapping[str, float]) -> None:
    """Refuse weights that name an unknown sort, or that leave no sort to draw."""
    for sort in weights:
        if sort not in SORTS:
            raise InputError(f"unknown sort of composed task {sort!r}; {suggest(sort, SORTS)}")
    if not any((SORTS | dict(weights)).values()):
        raise InputError("every sort of composed task has the weight 0; raise one")


def _weights_of_set(out: Path, given: Mapping[str, float]) -> dict[str, float]:
    """Return the weights of all sorts. A set keeps those that it began with, or it would become a mix."""
    file = out / _WEIGHTS
    if not any(out.glob("composed-*")) or not file.exists():
        out.mkdir(parents=True, exist_ok=True)
        write_document(file, {"given": dict(given), "all": SORTS | dict(given)})
    stored = read_document(file)
    if stored["given"] != given:
        raise InputError(
            f"{out} has composed tasks with tasks.generate.sorts = {stored['given']}; "
            "give the same weights, or another folder"
        )
    return dict(stored["all"])


def left_out_of(out: Path) -> dict[str, str]:
    """Return the operations that gave up a place in the set in `out`, each with the reason."""
    return dict(read_json(out / LEFT_OUT)) if (out / LEFT_OUT).exists() else {}


def _folder(out: Path, place: TaskPlace) -> Path:
    return out / f"composed-{place.sort}" / place.name


class _SetWriter:
    """Fills places in rounds. Each round proves one more draw for every place that is still empty."""

    def __init__(self, out: Path, backend: Backend, progress: Progress) -> None:
        self._out = out
        self._backend = backend
        self._spec = backend.prepare(_CONTAINER)
        self._progress = progress
        self._left_out = left_out_of(out)
        self._done = self._total = 0

    async def fill(self, places: Sequence[TaskPlace]) -> None:
        """Write a task for each place."""
        self._total = len(places)
        workers = len(os.sched_getaffinity(0)) + 1
        while places:
            size = min(_BATCH, len(places) // workers + 1)
            batches = iter([places[start : start + size] for start in range(0, len(places), size)])
            unfilled = await gather(self._work(batches) for _ in range(workers))
            places = [place for of_worker in unfilled for place in of_worker]
        lacking = {reason.removeprefix(LACKS) for reason in self._left_out.values() if LACKS in reason}
        if lacking:
            logger.warning(
                "the image lacks %s, so some operations are left out; %s names them",
                ", ".join(sorted(lacking)),
                self._out / LEFT_OUT,
            )

    async def _work(self, batches: Iterator[Sequence[TaskPlace]]) -> list[TaskPlace]:
        """Prove batches until none is left, each in a new sandbox. Return the places to draw again."""
        unfilled = []
        for batch in batches:
            cases = [place.case() for place in batch]
            async with AsyncExitStack() as cleanup:
                sandbox = self._backend.make(self._spec)
                cleanup.push_async_callback(sandbox.close)
                await sandbox.start()
                proofs = await prove(sandbox, cases)
            for place, case, proof in zip(batch, cases, proofs, strict=True):
                if proof.fault:
                    unfilled.append(self._next_draw(place, case, proof.fault))
                else:
                    write_case(_folder(self._out, place), case, proof, place.split)
                    self._done += 1
            self._progress("compose", self._done, self._total)
        return unfilled

    def _next_draw(self, place: TaskPlace, case: ComposedCase, fault: str) -> TaskPlace:
        """Return the place with its next draw, and record an operation that has had its last."""
        draw = place.draw + 1
        if fault.startswith(LACKS):
            draw += -draw % _DRAWS_PER_OPERATION
        if draw >= _MOST_DRAWS:
            raise ShellcampError(
                f"no task of the sort {place.sort} can be proved on this image ({fault}); "
                "give the sort the weight 0, or use an image with GNU's programs"
            )
        is_given_up = draw % _DRAWS_PER_OPERATION == 0 and case.family not in COMPOSITIONS
        if is_given_up and case.family not in self._left_out:
            self._left_out[case.family] = fault.splitlines()[0]
            self._out.mkdir(parents=True, exist_ok=True)
            write_atomic(self._out / LEFT_OUT, json.dumps(self._left_out, indent=2, sort_keys=True) + "\n")
        return replace(place, draw=draw)


def write_case(folder: Path, case: ComposedCase, proof: Proof, split: str) -> None:
    """Write a proved task in Harbor's format."""
    scene = case.scene
    has_answer = bool(case.grading.prints and not case.result_file)
    metadata = {
        "source": SOURCE,
        "family": case.family,
        "sort": case.sort,
        "tier": _TIERS.get(case.sort, 1),
        "turns": len(case.turns),
        "split": split,
        "new": case.new,
    }
    if len(case.parts) > 1:
        metadata["composition"] = " ".join(case.parts)
    marks = [TURN_MARK] * len(case.turns)
    if has_answer and len(marks) > 1:  # The oracle's answer is all that it prints, so only the last turn may.
        marks[0], marks[-1] = f"exec 3>&1 >&2 {TURN_MARK}", f"exec >&3 {TURN_MARK}"
    solution = "".join(f"{mark}\n{turn}\n" for mark, turn in zip(marks, case.turns, strict=True))
    extension = {"setup": [scene.setup_script()], "answer": has_answer}
    files = harbor_files(
        folder.name, metadata, case.instruction, solution, proof.verifier, scene.workdir, scene.env, extension
    )
    write_task(folder, files)
