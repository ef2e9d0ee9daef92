"""Write the curriculum as Harbor tasks, tool-database tasks and questions."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import atomic_folder
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Record
from shellcamp.environments.terminal.kind import TURN_MARK
from shellcamp.factory.curriculum import look_first, one_command, questions, several_steps, tool_use
from shellcamp.factory.curriculum.case import Draw, TerminalCase, WorkspaceFile
from shellcamp.factory.curriculum.verifier import WORKDIR, verifier_script
from shellcamp.recipe.loading import read_recipe

IMAGE = "buildpack-deps:bookworm-scm"  # A small public image that has git and pgrep.
FAMILIES = {
    family.__name__.replace("_", "-"): (tier, family)
    for tier, module in enumerate((one_command, look_first, several_steps), 1)
    for family in module.FAMILIES
}
"""The terminal families, each with its tier."""
AnyCase = TerminalCase | tool_use.ToolCase | questions.QuestionCase
_Families = Mapping[str, tuple[int, Callable[[Draw], AnyCase]]]
KINDS: dict[str, _Families] = {
    "terminal": FAMILIES,
    "tools": tool_use.FAMILIES,
    "question": questions.FAMILIES,
}
EVERY_FAMILY = {name: family for families in KINDS.values() for name, family in families.items()}
SPLITS = ("train", "dev", "test")
MAX_PER_FAMILY = 10_000


def split_of(instruction: str) -> str:
    """The instruction alone decides, so no two splits share one, whatever the seeds."""
    return {0: "dev", 1: "test"}.get(derive_seed("split", instruction) % 6, "train")


def choose_families(names: Iterable[str]) -> list[str]:
    chosen = [name.strip().lower().replace("_", "-") for name in names]
    for name in chosen:
        if name not in EVERY_FAMILY:
            raise InputError(f"unknown family {name!r}; {suggest(name, EVERY_FAMILY)}")
    return list(dict.fromkeys(chosen))


def wanted_families(names: Iterable[str], kinds: Iterable[str]) -> list[str]:
    """Those named, and all of each kind of which none is named. With neither, all terminal ones."""
    chosen = choose_families(names)
    for kind in (kind.strip().lower() for kind in kinds):
        if kind not in KINDS:
            raise InputError(f"unknown kind {kind!r}; {suggest(kind, KINDS)}")
        if KINDS[kind].keys().isdisjoint(chosen):
            chosen += KINDS[kind]
    return chosen or list(FAMILIES)


def draw_cases(family: str, split: str, seed: int) -> Iterator[AnyCase]:
    for index in itertools.count():
        case = EVERY_FAMILY[family][1](Draw(derive_seed(family, seed, index)))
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
    """Write `count` tasks of each family wanted. Tasks already there are never replaced."""
    if split not in SPLITS:
        raise InputError(f"unknown split {split!r}; {suggest(split, SPLITS)}")
    if not 1 <= count <= MAX_PER_FAMILY:
        raise InputError(f"count = {count}: give from 1 to {MAX_PER_FAMILY} tasks for each family")
    if Path(out).is_file():
        raise InputError(f"{out}: is a file; give a folder for the tasks")
    folders = []
    for family in wanted_families(families, kinds):
        for index, case in enumerate(itertools.islice(draw_cases(family, split, seed), count)):
            folder = Path(out, family, f"{family}-{split}-{seed}-{index:04d}")
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    _write(case, draft, folder.name, family, split)
            folders.append(folder)
    return folders


class GeneratedSet(Record):
    """The result of `tasks generate`."""

    path: Path
    tasks: int
    families: list[str]
    image: str = IMAGE

    @property
    def needs_image(self) -> bool:
        """Whether the set has terminal tasks, which are the only ones that run on `image`."""
        return any(family in FAMILIES for family in self.families)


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
        names = [name for name in names if EVERY_FAMILY[name][0] in wanted_tiers]
    if not names:
        raise InputError(f"--tier {tiers}: holds none of the families chosen; the tiers are 1 to 3")
    written = generate_tasks(out, count=count, split=split.lower(), seed=seed, families=names)
    return GeneratedSet(path=out, tasks=len(written), families=names)


def _write(case: AnyCase, folder: Path, name: str, family: str, split: str) -> None:
    about = {"source": "shellcamp-curriculum", "family": family, "tier": EVERY_FAMILY[family][0]}
    files = (
        _harbor_layout(case, name, about | {"turns": len(case.turns), "split": split})
        if isinstance(case, TerminalCase)
        else case.layout(name, about | {"split": split})
    )
    for path, entry in files.items():
        file = entry if isinstance(entry, WorkspaceFile) else WorkspaceFile(entry)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(file.content.encode() if isinstance(file.content, str) else file.content)
        (folder / path).chmod(file.mode or 0o644)


def _harbor_layout(
    case: TerminalCase, name: str, metadata: Mapping[str, Any]
) -> Mapping[str, str | WorkspaceFile]:
    config = {
        "schema_version": "1.4",
        "task": {"name": f"shellcamp/{name}"},
        "metadata": metadata,
        "agent": {"timeout_sec": 600},
        "verifier": {"timeout_sec": 60},
        "environment": {"docker_image": IMAGE, "workdir": WORKDIR, "network_mode": "no-network"}
        | ({"env": dict(case.env)} if case.env else {}),
    }
    solution = "#!/bin/bash\n" + "".join(f"{TURN_MARK}\n{turn}\n" for turn in case.turns)
    files: dict[str, str | WorkspaceFile] = {
        "task.toml": tomli_w.dumps(config),
        "instruction.md": f"{case.instruction}\n",
        "solution/solve.sh": WorkspaceFile(solution, 0o755),
        "tests/test.sh": WorkspaceFile(verifier_script(case), 0o755),
    }
    return files | {f"environment/{path}": entry for path, entry in case.files.items()}
