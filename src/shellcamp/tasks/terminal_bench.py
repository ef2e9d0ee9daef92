"""Read a task in Terminal-Bench's first format, which has a `task.yaml`.

Terminal-Bench is a benchmark of terminal tasks, and its *harness* is the program that ran this format. Its
later versions use the format of the framework Harbor, which is also ours. So the task is converted to a
Harbor task in shellcamp's cache, and again whenever its files change. Everything else then works on that
folder. The task's own scripts are copied unedited. A `tests/test.sh` is added, which runs `run-tests.sh` and
reads the verdict from its output by the rule of the task's `parser_name`.
"""

import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BaseModel, Field, PositiveFloat, RootModel, StringConstraints

from shellcamp.core.errors import InputError
from shellcamp.core.files import digest_parts, read_text
from shellcamp.core.task import Task
from shellcamp.environments.terminal.reader import read_task
from shellcamp.recipe.section import AnyCase
from shellcamp.tasks import terminal_bench_compose
from shellcamp.tasks.conversion import cached_folder
from shellcamp.tasks.terminal_bench_compose import copy_part, read_yaml, write_environment

TASK_FILE = "task.yaml"
_TEST_SCRIPT = Path(__file__).with_name("terminal_bench_test.sh")
_BUILD_SECONDS = 3600
"""The time allowed for building an image, on which the format itself sets no limit."""
_LFS_POINTER = b"version https://git-lfs."
_MAX_POINTER_BYTES = 1024
_KEY_NAME = re.compile(
    r"([CMS]-)+\S+|\^.|F\d{1,2}|Enter|Escape|Tab|BTab|Space|BSpace|Up|Down|Left|Right|Home|End|[NP]Page|[DI]C"
)
"""Matches tmux's name for a single key, such as `C-c`, `F1` or `Escape`."""


class TaskYaml(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    """The keys of `task.yaml`, with the defaults of Terminal-Bench's harness, which ignores other keys."""

    instruction: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    difficulty: Annotated[str, AnyCase] = "unknown"
    category: str = "software_engineering"
    tags: list[str] = []
    parser_name: Annotated[Literal["pytest", "swebench", "sweperf", "mlebench", "swelancer"], AnyCase] = (
        "pytest"
    )
    max_agent_timeout_sec: PositiveFloat = 360
    max_test_timeout_sec: PositiveFloat = 60
    run_tests_in_same_shell: bool = False


class Keystrokes(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    """One entry of `solution.yaml`: what to type into a terminal, and how long to wait after it."""

    command: str
    min_timeout_sec: Annotated[float, Field(ge=0)] = 0
    max_timeout_sec: PositiveFloat = 180
    block: bool = False
    append_enter: bool = True


def is_terminal_bench_task(folder: Path) -> bool:
    """Tell whether a folder is a task of this format.

    Other tools also keep a `task.yaml`, so a second file of the format must lie beside it.
    """
    others = ("run-tests.sh", "docker-compose.yaml", "solution.sh", "solution.yaml")
    return (folder / TASK_FILE).is_file() and any((folder / name).exists() for name in others)


def read_terminal_bench_task(folder: Path) -> Task:
    """Convert a task, and read the result.

    A broken `task.yaml` raises InputError. Any other fault becomes the task's `refusal`. A refused task keeps
    its instruction and metadata, so that it is still counted in its subsets.
    """
    folder = folder.resolve()
    config = read_yaml(folder / TASK_FILE, TaskYaml)
    metadata = _metadata(config)
    digest = digest_parts(folder, ["."])
    try:
        return read_task(_converted(folder, config, digest)).model_copy(update={"origin": folder})
    except InputError as error:
        return Task(
            name=folder.name,
            family=folder.name,
            digest=digest,
            instruction=config.instruction,
            path=folder,
            metadata=metadata,
            refusal=str(error),
        )


def _metadata(config: TaskYaml) -> dict[str, Any]:
    metadata = config.model_dump(include={"difficulty", "category", "tags"})
    if config.run_tests_in_same_shell:
        metadata["run_tests_in_same_shell"] = True
    return metadata


def _converted(folder: Path, config: TaskYaml, digest: str) -> Path:
    """Return the task's folder in the cache, and write it if this content has not been converted yet."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    runnable = [str(path.relative_to(folder)) for path in files if os.access(path, os.X_OK)]
    # The converter's own source is part of the cache's key, so that a new version converts anew.
    converter = [
        Path(file).read_bytes() for file in (__file__, terminal_bench_compose.__file__, _TEST_SCRIPT)
    ]

    def write(draft: Path) -> None:
        _check_supported(folder, files)
        _write_task(folder, config, draft / folder.name)

    return cached_folder((folder.name, digest, runnable, converter), write) / folder.name


def _check_supported(folder: Path, files: list[Path]) -> None:
    if not (folder / "run-tests.sh").is_file():
        raise InputError(f"{folder / 'run-tests.sh'}: missing; every task needs this file")
    if (folder / "tests/test.sh").exists():
        raise InputError(f"{folder / 'tests/test.sh'}: the verifier needs this name; rename the file")
    for file in files:
        if file.stat().st_size < _MAX_POINTER_BYTES and file.read_bytes().startswith(_LFS_POINTER):
            raise InputError(f"{file}: only a pointer to a large file; fetch it with `git lfs pull`")


def _write_task(folder: Path, config: TaskYaml, draft: Path) -> None:
    draft.mkdir()
    environment = write_environment(folder, draft / "environment")
    settings = {
        "schema_version": "1.3",
        "metadata": _metadata(config),
        "agent": {"timeout_sec": config.max_agent_timeout_sec},
        "verifier": {
            "timeout_sec": config.max_test_timeout_sec,
            "user": "root",
            "env": {"TEST_DIR": "/tests"},
        },
        "environment": {"build_timeout_sec": _BUILD_SECONDS, **environment},
    }
    (draft / "task.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
    (draft / "instruction.md").write_text(config.instruction + "\n", encoding="utf-8")
    if (folder / "tests").is_dir():
        copy_part((folder / "tests").resolve(), draft / "tests")
    _write_script(draft / "tests/test.sh", read_text(_TEST_SCRIPT).replace("@PARSER@", config.parser_name))
    (draft / "tests/run-tests.sh").unlink(missing_ok=True)
    shutil.copy(folder / "run-tests.sh", draft / "tests")
    if solution := _solution(folder):
        _write_script(draft / "solution/solve.sh", solution)


def _write_script(file: Path, text: str) -> None:
    file.parent.mkdir(exist_ok=True)
    # The mode "x" never writes through a link that the task brought.
    with file.open("x", encoding="utf-8") as script:
        script.write(text)
    file.chmod(0o755)


def _solution(folder: Path) -> str:
    """Return the task's solution as a bash script, or "" if it has none."""
    # The harness runs `solution.sh` with bash, whatever its first line says.
    if (folder / "solution.sh").is_file():
        script = read_text(folder / "solution.sh")
        return script if script.startswith("#!/bin/bash\n") else f"#!/bin/bash\n{script}"
    if (folder / "solution.yaml").is_file():
        entries = read_yaml(folder / "solution.yaml", RootModel[list[Keystrokes]]).root
        return "\n".join(["#!/bin/bash", *_script_lines(entries), ""])
    return ""


def _script_lines(entries: list[Keystrokes]) -> list[str]:
    """Turn keystrokes into lines of bash.

    Whole command lines become a plain script. Single keys need a terminal, so then all is sent through tmux.
    """
    if all(entry.append_enter and not _KEY_NAME.fullmatch(entry.command) for entry in entries):
        lines = []
        for entry in entries:
            lines.append(entry.command)
            if entry.command.rstrip().endswith("&") and not entry.block:
                lines.append(f"sleep {entry.min_timeout_sec:g}")
        return lines
    lines = ['tmux new-session -d -x 160 -y 40 -s solution "$BASH" || exit']
    for entry in entries:
        keys = [entry.command]
        wait = f"sleep {entry.min_timeout_sec:g}"
        if entry.append_enter and entry.block:
            keys.append("; tmux wait-for -S typed")
            wait = f"timeout {entry.max_timeout_sec:g} tmux wait-for typed"
        if entry.append_enter:
            keys.append("Enter")
        lines += [f"tmux send-keys -t solution -- {shlex.join(keys)}", wait]
    return [*lines, "sleep 1"]  # The last keys may still be at work.
