"""Find the training tasks and conversations that copy a held-out task.

Instructions are compared by their pairs of neighbouring words. Shared files never make a copy on their
own, since the tasks of one benchmark often have the same Dockerfile and the same test script. Nor does
wording that a template gives to many tasks. `paraphrases.py` finds the same request in other words.

A held-out task is one that is kept for evaluation. A template is a pattern from which many distinct tasks
were made. The tiers of a task are ever harder versions of it, and count as near copies of each other.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shellcamp.core.errors import InputError
from shellcamp.core.task import Task
from shellcamp.core.text import folded
from shellcamp.environments.kind import kind_of
from shellcamp.tasks.checkouts import checkout_of
from shellcamp.tasks.comparison import (
    LEAST_OWN_PAIRS,
    TEMPLATE_THRESHOLD,
    NGrams,
    instructions,
    start_digest,
    tests_digest,
    word_pairs,
    wording,
)
from shellcamp.tasks.paraphrases import IMPORTED, ParaphraseIndex

logger = logging.getLogger(__name__)
SIMILAR = 0.8
"""The share of their word pairs that the instructions of near copies have in common."""
_BOILERPLATE = 0.25
"""In a benchmark, wording that more than this share of the tasks hold is a template's."""
_DISTINCT_CHARACTERS = 80
"""An instruction of this many characters is not part of another text by chance."""


@dataclass(frozen=True)
class HeldOutMatch:
    """The held-out task that another task copies, and how closely."""

    original: Task
    kind: Literal["exact", "near"]
    """An exact copy has the same wording and the same starting files."""


class _PairIndex:
    """Counts the word pairs that a text shares with each of many instructions at once."""

    def __init__(self, instructions: Sequence[NGrams]) -> None:
        self.sizes = np.array([len(pairs) for pairs in instructions], dtype=np.int64)
        """The number of word pairs of each instruction."""
        pairs = np.concatenate([np.empty(0, np.uint64), *instructions])
        order = np.argsort(pairs)
        self._pairs = pairs[order]
        self._holders = np.repeat(np.arange(len(instructions)), self.sizes)[order]
        """For each of the sorted pairs, the index of the instruction that holds it."""

    def shared(self, pairs: NGrams) -> NDArray[np.int64]:
        """Return, for each instruction, how many of `pairs` it holds."""
        starts, ends = np.searchsorted(self._pairs, pairs), np.searchsorted(self._pairs, pairs, "right")
        found = starts < ends
        holders = [self._holders[start:end] for start, end in zip(starts[found], ends[found], strict=True)]
        return np.bincount(np.concatenate([np.empty(0, np.int64), *holders]), minlength=len(self.sizes))

    def similar(self, pairs: NGrams, least_shared: int = 1) -> list[int]:
        """Return the indices of the instructions whose Dice coefficient with `pairs` reaches `SIMILAR`."""
        shared = self.shared(pairs)
        is_similar = (shared >= least_shared) & (2 * shared >= SIMILAR * (self.sizes + len(pairs)))
        return [int(index) for index in np.flatnonzero(is_similar)]


class HeldOutIndex:
    """One held-out set, indexed to recognise copies of its tasks.

    For a benchmark, similar wording alone makes a copy, so that no score rests on a request that the model
    was trained on. Other sets are often made from the same templates as the training tasks, so for them
    similar wording counts only if it is long and few tasks of either set have it, or if the files agree as
    well.

    For a task that was imported, a paraphrase is a near copy too, since the rows of outside data may be the
    very ones that a held-out set was written from.
    """

    def __init__(self, tasks: Sequence[Task], trained: Sequence[Task]) -> None:
        """`tasks` are held out. The `trained` tasks help to tell which wording is a template's."""
        self._tasks = [task for task in tasks if wording(task)]
        self._is_benchmark = checkout_of(tasks) is not None
        self._by_digest = {task.digest: task for task in tasks if task.digest}
        self._tiered_families = tiered_families(tasks)
        self._by_wording: dict[str, list[Task]] = {}
        for task in self._tasks:
            self._by_wording.setdefault(wording(task), []).append(task)
        pairs = [word_pairs(instructions(task)) for task in self._tasks]
        if self._is_benchmark:
            self._template = _common_pairs(pairs, max(TEMPLATE_THRESHOLD, _BOILERPLATE * len(pairs)))
            self._trained_wordings = set[str]()
            self._least_shared = 1
        else:
            trained_pairs = [word_pairs(instructions(task)) for task in trained]
            self._template = _common_pairs(pairs + trained_pairs, TEMPLATE_THRESHOLD)
            self._trained_wordings = {wording(task) for task in trained}
            self._least_shared = LEAST_OWN_PAIRS
        self._whole = _PairIndex(pairs)
        self._own = _PairIndex([self._without_template(of_task) for of_task in pairs])
        """The instructions without the wording of templates."""
        self._start_digests: dict[tuple[str, str], str] = {}

    def original_of(self, task: Task) -> HeldOutMatch | None:
        """Return the held-out task that a training task copies, if there is one."""
        if task.refusal:
            return None
        if kind_of(task).on_server:  # A server gives the instruction only once an episode starts.
            twin = self._by_digest.get(task.digest)
            return HeldOutMatch(twin, "exact") if twin else None
        for original in self._by_wording.get(wording(task), []):
            if self._same_start(task, original):
                return HeldOutMatch(original, "exact")
        if _is_tier(task) and task.family in self._tiered_families:
            return HeldOutMatch(self._tiered_families[task.family], "near")
        if self._is_benchmark and (asked := self.asked_in([instructions(task)])):
            return HeldOutMatch(asked, "near")
        pairs = word_pairs(instructions(task))
        for index in self._own.similar(self._without_template(pairs), self._least_shared):
            if not _from_one_template(task, self._tasks[index]):
                return HeldOutMatch(self._tasks[index], "near")
        for index in self._whole.similar(pairs):
            original = self._tasks[index]
            if self._same_start(task, original) and tests_digest(task) == tests_digest(original):
                return HeldOutMatch(original, "near")
        if IMPORTED in task.metadata and (paraphrased := self._paraphrases.original_of(task)):
            return HeldOutMatch(paraphrased, "near")
        return None

    @cached_property
    def _paraphrases(self) -> ParaphraseIndex:
        return ParaphraseIndex(self._tasks)

    def attempted(self, task_digest: str, prompts: Sequence[str]) -> Task | None:
        """Return the held-out task that a conversation attempts, by its task's digest or else its prompts."""
        return self._by_digest.get(task_digest) or self.asked_in(prompts)

    def asked_in(self, prompts: Sequence[str]) -> Task | None:
        """Return the held-out task that the messages before a conversation's first reply ask for."""
        for task in self._candidates(prompts):
            if wording(task) not in self._trained_wordings:
                return task
        return None

    def _candidates(self, prompts: Sequence[str]) -> Iterator[Task]:
        """Yield the tasks whose instructions the prompts equal, quote, resemble or mostly contain."""
        if not prompts:
            return
        yield from self._by_wording.get(folded(prompts[-1]), [])
        whole = folded(" ".join(prompts))
        for text, tasks in self._by_wording.items():
            if len(text) >= _DISTINCT_CHARACTERS and text in whole:
                yield tasks[0]
        if self._is_benchmark:  # An agent's prompt may wrap a short request in lines of its own.
            for line in prompts[-1].splitlines():
                yield from self._by_wording.get(folded(line), [])
        pairs = self._without_template(word_pairs(prompts[-1]))
        yield from (self._tasks[index] for index in self._own.similar(pairs, self._least_shared))
        sizes = self._own.sizes
        contained = (sizes >= 2 * LEAST_OWN_PAIRS) & (self._own.shared(pairs) >= SIMILAR * sizes)
        yield from (self._tasks[index] for index in np.flatnonzero(contained))

    def _without_template(self, pairs: NGrams) -> NGrams:
        if not len(self._template):
            return pairs
        # This is a binary search. The modulo keeps a pair beyond the template's last one within bounds.
        nearest = self._template[np.searchsorted(self._template, pairs) % len(self._template)]
        return np.compress(nearest != pairs, pairs)

    def _same_start(self, task: Task, original: Task) -> bool:
        return not original.refusal and self._start_digest(task) == self._start_digest(original)

    def _start_digest(self, task: Task) -> str:
        key = (str(task.path), task.digest)
        if key not in self._start_digests:
            self._start_digests[key] = start_digest(task)
        return self._start_digests[key]


def _common_pairs(instructions: Sequence[NGrams], most: float) -> NGrams:
    """Return, sorted, the word pairs that more than `most` of the instructions hold."""
    pairs, counts = np.unique(np.concatenate([np.empty(0, np.uint64), *instructions]), return_counts=True)
    return np.compress(counts > most, pairs)


def _from_one_template(task: Task, other: Task) -> bool:
    return "family" in task.metadata and task.metadata["family"] == other.metadata.get("family")


def without_copies(
    tasks: Sequence[Task], held_out: Sequence[HeldOutIndex], source: object, begun: Collection[str] = ()
) -> list[Task]:
    """Leave out the training tasks that copy a held-out one, and say how many those were.

    `source` names the tasks' origin in messages. `begun` has the digests of tasks that training has used
    already. A near copy among those stays with a warning, and an exact copy raises InputError.
    """
    kept = []
    copies = []
    for task in tasks:
        match = _first_match(task, held_out)
        if not match:
            kept.append(task)
        elif task.digest not in begun:
            copies.append((task, match))
        elif match.kind == "exact":
            raise _copy_refused(task, "training", match.original)
        else:
            logger.warning(
                "this run has trained on %s, a near copy of held-out %s", task.name, match.original.name
            )
            kept.append(task)
    if not copies:
        return kept
    task, match = copies[0]
    if kind_of(task).on_server or (not kept and match.kind == "exact"):
        raise _copy_refused(task, "training", match.original)
    if not kept:
        raise InputError(
            f"every task of {source} is a copy or a near copy of a held-out task, such as {task.name} of "
            f"{match.original.name}; use tasks.held_out_share or `shellcamp tasks split`, or give the tasks "
            "of one template the same metadata.family"
        )
    exact = sum(match.kind == "exact" for _, match in copies)
    logger.warning(
        "training leaves out %d of the %d tasks of %s as copies of held-out tasks (%d exact, %d near), "
        "such as %s of %s",
        len(copies),
        len(tasks),
        source,
        exact,
        len(copies) - exact,
        task.name,
        match.original.name,
    )
    return kept


def _first_match(task: Task, held_out: Sequence[HeldOutIndex]) -> HeldOutMatch | None:
    for index in held_out:
        if match := index.original_of(task):
            return match
    return None


def refuse_held_out(used: Sequence[Task], use: str, held_out: Sequence[Task]) -> None:
    """Refuse a task that has a held-out task's instruction and starting files, whatever it is named.

    `use` says in the message what the `used` tasks are for, such as "development".
    """
    index = HeldOutIndex(held_out, used)
    for task in used:
        match = index.original_of(task)
        if match and match.kind == "exact":
            raise _copy_refused(task, use, match.original)


def _copy_refused(task: Task, use: str, original: Task) -> InputError:
    if kind_of(task).on_server:
        return InputError(
            f"held-out task {original.name} is also a {use} task; give tasks.openenv.train, dev and "
            "held_out seeds or splits that do not overlap"
        )
    return InputError(f"held-out task {_place(original)} is also {use} task {_place(task)}; remove one")


def _place(task: Task) -> str:
    return str(task.path) if kind_of(task).has_folder else f"{task.name} of {task.path}"


def _is_tier(task: Task) -> bool:
    """Tell whether the task's family holds ever harder versions of one task, which are near copies.

    A family that is given as `metadata.family` is a template's, and its tasks are distinct.
    """
    return kind_of(task).families_are_tiers and "family" not in task.metadata


def tiered_families(tasks: Iterable[Task]) -> dict[str, Task]:
    """Return one task of each family whose members are tiers of one task."""
    return {task.family: task for task in tasks if _is_tier(task)}


def warn_of_relatives(used: Iterable[Task], use: str, held_out: Iterable[Task]) -> None:
    """Warn if some tiers of a task are among the `used` tasks, and others are held out.

    `use` says in the message what the `used` tasks are for, such as "development".
    """
    used_families, held_out_families = tiered_families(used), tiered_families(held_out)
    if shared := used_families.keys() & held_out_families.keys():
        family = min(shared)
        logger.warning(
            "%d families have both %s and held-out tiers, such as %s and %s, so the gate will flatter the "
            "model; use tasks.held_out_share or `shellcamp tasks split`",
            len(shared),
            use,
            used_families[family].name,
            held_out_families[family].name,
        )
