"""Write the curriculum as Harbor tasks, tool-database tasks and questions.

A family gives an endless sequence of cases for each seed. A hash of each case's instruction assigns it to
a split, and the first cases of the wanted split are written out.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Record
from shellcamp.environments.terminal.kind import TURN_MARK
from shellcamp.factory.curriculum import look_first, one_command, questions, several_steps, tool_use
from shellcamp.factory.curriculum.case import Draw, TerminalCase, families_of_tier
from shellcamp.factory.curriculum.composed.sets import generate_composed
from shellcamp.factory.curriculum.task_files import IMAGE, SOURCE, TaskFiles, harbor_files, write_task
from shellcamp.factory.curriculum.verifier import WORKDIR, verifier_script
from shellcamp.recipe import Recipe
from shellcamp.recipe.loading import read_recipe

FAMILIES = {
    **families_of_tier(1, one_command.FAMILIES),
    **families_of_tier(2, look_first.FAMILIES),
    **families_of_tier(3, several_steps.FAMILIES),
}
"""The terminal families by their names, each with its tier."""
AnyCase = TerminalCase | tool_use.ToolCase | questions.QuestionCase
_Families = Mapping[str, tuple[int, Callable[[Draw], AnyCase]]]
KINDS: dict[str, _Families] = {
    "terminal": FAMILIES,
    "tools": tool_use.FAMILIES,
    "question": questions.FAMILIES,
}
"""The families of each kind of task."""
EVERY_FAMILY = {name: family for families in KINDS.values() for name, family in families.items()}
SPLITS = ("train", "dev", "test")
MAX_PER_FAMILY = 10_000
_SPLIT_BY_HASH = ("dev", "test", "train", "train", "train", "train")


def split_of(instruction: str) -> str:
    """Return the split of a case. The instruction alone decides, so splits share none, whatever the seeds."""
    return _SPLIT_BY_HASH[derive_seed("split", instruction) % len(_SPLIT_BY_HASH)]


def tier_of(family: str) -> int:
    """Return the tier of a family, from 1 for the easiest to 3."""
    tier, _ = EVERY_FAMILY[family]
    return tier


def choose_families(names: Iterable[str]) -> list[str]:
    """Return the families that a user named, in their usual spelling and once each. Refuse unknown ones."""
    chosen = [name.strip().lower().replace("_", "-") for name in names]
    for name in chosen:
        if name not in EVERY_FAMILY:
            raise InputError(f"unknown family {name!r}; {suggest(name, EVERY_FAMILY)}")
    return list(dict.fromkeys(chosen))


def wanted_families(names: Iterable[str], kinds: Iterable[str]) -> list[str]:
    """Return the named families, and all families of each given kind of which none is named.

    With neither names nor kinds, the result is every terminal family.
    """
    chosen = choose_families(names)
    for text in kinds:
        kind = text.strip().lower()
        if kind not in KINDS:
            raise InputError(f"unknown kind {kind!r}; {suggest(kind, KINDS)}")
        if KINDS[kind].keys().isdisjoint(chosen):
            chosen.extend(KINDS[kind])
    return chosen or list(FAMILIES)


def draw_cases(family: str, split: str, seed: int) -> Iterator[AnyCase]:
    """Yield, without end, those of a family's cases that belong to the split."""
    _, draw_case = EVERY_FAMILY[family]
    for index in itertools.count():
        case = draw_case(Draw(derive_seed(family, seed, index)))
        if split_of(case.instruction) == split:
            yield case


def generate_tasks(
    out: str | Path,
    *,
    count: int = 4,
    split: str = "train",
    seed: int = 0,
    families: Sequence[str] = (),
    kinds: Sequence[str] = (),
) -> list[Path]:
    """Write `count` tasks of each wanted family, and return their folders. No existing task is replaced."""
    _check_target(out, split)
    if not 1 <= count <= MAX_PER_FAMILY:
        raise InputError(f"count = {count}: give from 1 to {MAX_PER_FAMILY} tasks for each family")
    folders = []
    for family in wanted_families(families, kinds):
        for index, case in enumerate(itertools.islice(draw_cases(family, split, seed), count)):
            folder = Path(out, family, f"{family}-{split}-{seed}-{index:04d}")
            if not folder.exists():
                write_task(folder, _task_files(case, folder.name, family, split))
            folders.append(folder)
    return folders


def _check_target(out: str | Path, split: str) -> None:
    if split not in SPLITS:
        raise InputError(f"unknown split {split!r}; {suggest(split, SPLITS)}")
    if Path(out).is_file():
        raise InputError(f"{out}: is a file; give a folder for the tasks")


def add_composed(
    out: Path, recipe: Recipe, *, count: int, split: str, progress: Progress = no_progress
) -> list[Path]:
    """Write `count` composed tasks with the recipe's seed, sorts and sandboxes, and return their folders."""
    _check_target(out, split)
    weights = recipe.tasks.generate.sorts if recipe.tasks.generate else {}
    return generate_composed(
        out,
        count=count,
        split=split,
        seed=recipe.seed,
        weights=weights,
        sandbox=recipe.sandbox,
        progress=progress,
    )


class GeneratedSet(Record):
    """The result of `tasks generate`."""

    path: Path
    tasks: int
    families: list[str]
    image: str = IMAGE
    composed: bool = False
    """Whether the tasks are composed ones. `families` is then empty."""

    @property
    def needs_image(self) -> bool:
        """Whether the set has terminal tasks, which are the only ones that run on `image`."""
        return self.composed or any(family in FAMILIES for family in self.families)


def generate_set(
    out: Path,
    *,
    count: int,
    split: str,
    seed: int,
    families: Sequence[str],
    kinds: Sequence[str],
    tiers: str | None,
) -> GeneratedSet:
    """Write tasks as `generate_tasks` does, but only of the families in `tiers`, which is like "1,2-3"."""
    wanted_tiers = () if tiers is None else read_recipe(None, {"tasks.tiers": tiers}).tasks.tiers
    names = wanted_families(families, kinds)
    if wanted_tiers:
        names = [name for name in names if tier_of(name) in wanted_tiers]
    if not names:
        raise InputError(f"--tier {tiers}: holds none of the families chosen; the tiers are 1 to 3")
    written = generate_tasks(out, count=count, split=split.lower(), seed=seed, families=names)
    return GeneratedSet(path=out, tasks=len(written), families=names)


def generate_composed_set(
    out: Path, recipe: Recipe, count: int, split: str, progress: Progress
) -> GeneratedSet:
    """Write tasks as `add_composed` does, for `tasks generate --composed`."""
    written = add_composed(out, recipe, count=count, split=split.lower(), progress=progress)
    return GeneratedSet(path=out, tasks=len(written), families=[], composed=True)


def _task_files(case: AnyCase, name: str, family: str, split: str) -> TaskFiles:
    """Return the files of a case, in the format of its kind."""
    metadata = {"source": SOURCE, "family": family, "tier": tier_of(family)}
    if not isinstance(case, TerminalCase):
        return case.task_files(name, metadata | {"split": split})
    metadata |= {"turns": len(case.turns), "split": split}
    solution = "".join(f"{TURN_MARK}\n{turn}\n" for turn in case.turns)
    files = harbor_files(name, metadata, case.instruction, solution, verifier_script(case), WORKDIR, case.env)
    return {**files, **{f"environment/{path}": entry for path, entry in case.files.items()}}
