"""Write the curriculum as Harbor tasks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tomli_w

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.files import atomic_folder
from shellcamp.core.seeds import derive_seed
from shellcamp.factory.curriculum import look_first, one_command, several_steps
from shellcamp.factory.curriculum.case import Case, Draw, File
from shellcamp.factory.curriculum.verifier import WORKDIR, verifier_script
from shellcamp.tasks.solution import TURN_MARK

IMAGE = "buildpack-deps:bookworm-scm"  # A small public image that has git and pgrep.
FAMILIES = {
    family.__name__.replace("_", "-"): (tier, family)
    for tier, module in enumerate((one_command, look_first, several_steps), 1)
    for family in module.FAMILIES
}
SPLITS = ("train", "dev", "test")
MAX_PER_FAMILY = 10_000


def split_of(instruction: str) -> str:
    """The instruction alone decides, so no two splits share one, whatever the seeds."""
    return {0: "dev", 1: "test"}.get(derive_seed("split", instruction) % 6, "train")


def choose_families(names: Iterable[str]) -> list[str]:
    chosen = [name.strip().lower().replace("_", "-") for name in names]
    for name in chosen:
        if name not in FAMILIES:
            raise InputError(f"unknown family {name!r}; {suggest(name, FAMILIES)}")
    return list(dict.fromkeys(chosen))


def draw_cases(family: str, split: str, seed: int) -> Iterator[Case]:
    for index in itertools.count():
        case = FAMILIES[family][1](Draw(derive_seed(family, seed, index)))
        if split_of(case.instruction) == split:
            yield case


def generate_tasks(
    out: str | Path, *, count: int = 4, split: str = "train", seed: int = 0, families: Sequence[str] = ()
) -> list[Path]:
    """Write `count` tasks of each family (all, if none is named). Tasks already there are never replaced."""
    if split not in SPLITS:
        raise InputError(f"unknown split {split!r}; {suggest(split, SPLITS)}")
    if not 1 <= count <= MAX_PER_FAMILY:
        raise InputError(f"count = {count}: give from 1 to {MAX_PER_FAMILY} tasks for each family")
    if Path(out).is_file():
        raise InputError(f"{out}: is a file; give a folder for the tasks")
    folders = []
    for family in choose_families(families) or FAMILIES:
        for index, case in enumerate(itertools.islice(draw_cases(family, split, seed), count)):
            folder = Path(out, family, f"{family}-{split}-{seed}-{index:04d}")
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    _write(case, draft, folder.name, family, split)
            folders.append(folder)
    return folders


def _write(case: Case, folder: Path, name: str, family: str, split: str) -> None:
    config = {
        "schema_version": "1.4",
        "task": {"name": f"shellcamp/{name}"},
        "metadata": {
            "source": "shellcamp-curriculum",
            "family": family,
            "tier": FAMILIES[family][0],
            "turns": len(case.turns),
            "split": split,
        },
        "agent": {"timeout_sec": 600},
        "verifier": {"timeout_sec": 60},
        "environment": {"docker_image": IMAGE, "workdir": WORKDIR, "network_mode": "no-network"}
        | ({"env": dict(case.env)} if case.env else {}),
    }
    solution = "#!/bin/bash\n" + "".join(f"{TURN_MARK}\n{turn}\n" for turn in case.turns)
    files: dict[str, str | File] = {
        "task.toml": tomli_w.dumps(config),
        "instruction.md": f"{case.instruction}\n",
        "solution/solve.sh": File(solution, 0o755),
        "tests/test.sh": File(verifier_script(case), 0o755),
    }
    for path, entry in (files | {f"environment/{path}": entry for path, entry in case.files.items()}).items():
        file = entry if isinstance(entry, File) else File(entry)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(file.content.encode() if isinstance(file.content, str) else file.content)
        (folder / path).chmod(file.mode or 0o644)
