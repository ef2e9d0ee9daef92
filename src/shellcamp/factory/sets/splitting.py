"""Remove a set's duplicates, and deal its families out to parts such as train and test.

This is `tasks split`. A family is never parted, so that no test task has a close relative in training.
"""

import logging
from collections import Counter
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record
from shellcamp.factory.sets.copies import CopyFolder, folder_names
from shellcamp.factory.sets.duplicates import Removal, find_duplicates
from shellcamp.recipe.tasks import EVERY_TASK, Selection
from shellcamp.tasks.selection import load_chosen
from shellcamp.tasks.split import BY_TASK, assign_families, families

logger = logging.getLogger(__name__)


class SplitSettings(Record):
    """The options of `tasks split` that decide its result."""

    shares: dict[str, float]
    """The weight of each part, by the part's name."""
    seed: int = 0
    """The seed with which the families are dealt out."""
    by: str = "family"
    """The key whose value makes tasks a family."""
    similarity: float = 0.8
    """The share of their wording from which two tasks may count as duplicates."""


class SplitPart(Record):
    """One part of a split."""

    tasks: list[str]
    families: int
    share: float
    """The share of the kept tasks that it has."""
    wanted: float
    """The share that it was meant to have."""


class Split(Record):
    """The result of `tasks split`."""

    tasks: int
    """How many tasks there were before any was removed."""
    parts: dict[str, SplitPart]
    removed: list[Removal]
    path: Path | None
    """The folder with a subfolder of copies for each part, if one was asked for."""


def split(
    source: str | Path,
    settings: SplitSettings,
    out: Path | None,
    *,
    choice: Selection = EVERY_TASK,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> Split:
    """Split the tasks of `source`, and copy each part to a subfolder of `out` if that is given."""
    if not 0 < settings.similarity <= 1:
        raise InputError(
            f"--similarity {settings.similarity:g}: give a share above 0 and up to 1, such as 0.8"
        )
    # The settings are fixed, since a task that moved from training to a test set would void its results.
    copies = CopyFolder(out, "split.json", {f"--{key}": value for key, value in settings}) if out else None
    if copies:
        copies.check(source)
    loaded = load_chosen(source, choice, progress)
    removed = [Removal(task=task.name, kind="broken", reason=task.refusal) for task in loaded if task.refusal]
    tasks = {task.name: task for task in loaded if not task.refusal}
    if not tasks:
        raise InputError(f"{removed[0].reason} (none of the {len(loaded)} tasks can run)")

    family_of = families(list(tasks.values()), settings.by)
    removed += find_duplicates(list(tasks.values()), settings.similarity, progress)
    removed_names = {removal.task for removal in removed}
    kept = {name: family_of[name] for name in sorted(tasks) if name not in removed_names}
    parts = _deal_parts(kept, settings, len(removed_names))
    result = Split(tasks=len(loaded), parts=parts, removed=removed, path=out)
    if copies:
        folders = folder_names(tasks.values())
        places = {}
        for part_name, part in parts.items():
            for name in part.tasks:
                places[f"{part_name}/{folders[name]}"] = tasks[name]
        copies.write(source, places, result.model_dump(exclude={"path"}), concurrency, progress)
    return result


def _deal_parts(family_of: dict[str, str], settings: SplitSettings, removed: int) -> dict[str, SplitPart]:
    """Deal whole families out to the parts, and warn of a part that is far from its wanted share."""
    family_sizes = Counter(family_of.values())
    shares = settings.shares
    if len(family_sizes) < len(shares):
        after = f" once {removed} are removed" if removed else ""
        other = "" if settings.by == BY_TASK else f", or --by {BY_TASK} to let a family be parted"
        raise InputError(
            f"{len(shares)} parts need as many families, and the tasks have {len(family_sizes)}{after}; "
            f"give more tasks or fewer --shares{other}"
        )
    part_of = assign_families(family_sizes, shares, settings.seed)
    parts = {}
    for part, weight in shares.items():
        names = [name for name, family in family_of.items() if part_of[family] == part]
        share = len(names) / len(family_of)
        wanted = weight / sum(shares.values())
        if not wanted / 2 <= share <= wanted * 2:
            amounts = f"{share:.0%} of the tasks, not {wanted:.0%}"
            logger.warning("%s has %s, since the families are few or uneven", part, amounts)
        family_count = len({family_of[name] for name in names})
        parts[part] = SplitPart(tasks=names, families=family_count, share=share, wanted=wanted)
    return parts
