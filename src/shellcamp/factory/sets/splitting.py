"""`tasks split`: remove duplicates, and deal the families out to folders."""

import logging
from collections import Counter
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record
from shellcamp.factory.sets.copies import Copies, folder_names
from shellcamp.factory.sets.duplicates import Removal, duplicates
from shellcamp.recipe.tasks import EVERY_TASK, Selection
from shellcamp.tasks.selection import load_chosen
from shellcamp.tasks.split import BY_TASK, assign_families, families

logger = logging.getLogger(__name__)


class SplitSettings(Record):
    shares: dict[str, float]
    seed: int = 0
    by: str = "family"
    similarity: float = 0.8


class Part(Record):
    tasks: list[str]
    families: int
    share: float
    wanted: float


class Split(Record):
    tasks: int
    parts: dict[str, Part]
    removed: list[Removal]
    path: Path | None


def split(
    source: str | Path,
    settings: SplitSettings,
    out: Path | None,
    *,
    choice: Selection = EVERY_TASK,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> Split:
    """Without `out`, nothing is written."""
    if not 0 < settings.similarity <= 1:
        raise InputError(
            f"--similarity {settings.similarity:g}: give a share above 0 and up to 1, such as 0.8"
        )
    # A task that moved from training to a test set would void the results on it.
    copies = Copies(out, "split.json", {f"--{key}": value for key, value in settings}) if out else None
    if copies:
        copies.check(source)
    found = load_chosen(source, choice, progress)
    removed = [Removal(task=t.name, kind="broken", reason=t.refusal) for t in found if t.refusal]
    if not (tasks := {task.name: task for task in found if not task.refusal}):
        raise InputError(f"{removed[0].reason} (none of the {len(found)} tasks can run)")
    family = families(list(tasks.values()), settings.by)
    removed += duplicates(list(tasks.values()), settings.similarity, progress)
    gone = {each.task for each in removed}
    parts = _parts({name: family[name] for name in sorted(tasks) if name not in gone}, settings, len(gone))
    result = Split(tasks=len(found), parts=parts, removed=removed, path=out)
    if copies:
        names = folder_names(tasks.values())
        places = {f"{part}/{names[name]}": tasks[name] for part in parts for name in parts[part].tasks}
        copies.write(source, places, result.model_dump(exclude={"path"}), concurrency, progress)
    return result


def _parts(family: dict[str, str], settings: SplitSettings, removed: int) -> dict[str, Part]:
    sizes, shares = Counter(family.values()), settings.shares
    if len(sizes) < len(shares):
        after = f" once {removed} are removed" if removed else ""
        other = "" if settings.by == BY_TASK else f", or --by {BY_TASK} to let a family be parted"
        raise InputError(
            f"{len(shares)} parts need as many families, and the tasks have {len(sizes)}{after}; "
            f"give more tasks or fewer --shares{other}"
        )
    places, parts = assign_families(sizes, shares, settings.seed), {}
    for part, weight in shares.items():
        names = [name for name in family if places[family[name]] == part]
        share, wanted = len(names) / len(family), weight / sum(shares.values())
        if not wanted / 2 <= share <= wanted * 2:
            amounts = f"{share:.0%} of the tasks, not {wanted:.0%}"
            logger.warning("%s has %s, since the families are few or uneven", part, amounts)
        parts[part] = Part(tasks=names, families=len({family[n] for n in names}), share=share, wanted=wanted)
    return parts
