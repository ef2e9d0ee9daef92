"""Convert InterCode-ALFA's requests to terminal tasks that are graded by their effect.

InterCode-ALFA is a benchmark of requests in words, each to be met by one shell command. A request gets one
turn. Its two gold commands, which are known to be right, become the task's references, which
`environments/terminal/effects.py` compares the agent's command with.
"""

import re
from pathlib import Path

import tomli_w
from pydantic import BaseModel, TypeAdapter, ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_inside, read_json, read_toml
from shellcamp.core.validation import explain
from shellcamp.sandbox.images.dockerfile import images_in

SPLITS = ("strict", "all")
UNDECIDABLE = Path(__file__).with_name("alfa_undecidable.toml")
"""The file that lists, by the reason, the requests that the split `strict` leaves out.

For these requests, a command's output and its changes to the files cannot tell right from wrong.
"""
_COPIED = re.compile(r"^COPY\s+(\S+)\s", re.M)
# The benchmark's own rule sees git's status, and the content of new files that have a dot in their path.
_LAX_STATE = (
    "cd / && git status --short | tee >(sed -n 's/^?? \\(.*[.].*\\)/\\1/p' | xargs -r md5sum 2>&1) | sort"
)


class AlfaRequest(BaseModel):
    """One row of a set: a request in words, and one or two commands that fulfil it."""

    query: str
    gold: str
    gold2: str = ""
    difficulty: int | None = None


def find_data(folder: Path) -> Path | None:
    """Find `src/icalfa/assets`, if the folder is that or a checkout of InterCode-ALFA."""
    for place in (folder, folder / "assets", folder / "src" / "icalfa" / "assets"):
        if any(place.glob("datasets/nl2bash_fs_*.json")):
            return place
    return None


def convert(data: Path, split: str) -> dict[str, dict[str, str]]:
    """Return the files of each task in a split, by the task's name.

    `data` is the folder from `find_data`. A task's files are texts by their paths, such as "task.toml".
    """
    undecidable = {name: reason for reason, names in read_toml(UNDECIDABLE).items() for name in names}
    tasks = {}
    for file in sorted(data.glob("datasets/nl2bash_fs_*.json")):
        file_system = file.stem.removeprefix("nl2bash_fs_")
        environment = _environment(data / "docker", file_system)
        for number, request in enumerate(_read_requests(file)):
            name = f"alfa-{file_system}-{number:03d}"
            grading = {}
            if split == "all":
                grading = {"undecidable": undecidable.get(name, ""), "lax_state": _LAX_STATE}
            elif name in undecidable:
                continue
            tasks[name] = environment | _task_files(request, file_system, grading)
    return tasks


def _read_requests(file: Path) -> list[AlfaRequest]:
    try:
        return TypeAdapter(list[AlfaRequest]).validate_python(read_json(file))
    except ValidationError as error:
        raise InputError(f"{file}: {explain(error)}") from error


def _environment(folder: Path, file_system: str) -> dict[str, str]:
    """Return the Dockerfile of one of the benchmark's file systems, and the files that it copies."""
    dockerfile = read_inside(folder, f"nl2bash{file_system}.Dockerfile")
    if any(image.startswith("alpine") for image in images_in(dockerfile)):
        # Sandboxes need bash and grading needs GNU find, so these files go on the other sets' Ubuntu.
        dockerfile = read_inside(folder, "nl2bash4.Dockerfile").replace("fs_4.sh", f"fs_{file_system}.sh")
    copied = {Path(name).name: read_inside(folder, name) for name in _COPIED.findall(dockerfile)}
    return {f"environment/{name}": text for name, text in (copied | {"Dockerfile": dockerfile}).items()}


def _task_files(request: AlfaRequest, file_system: str, grading: dict[str, str]) -> dict[str, str]:
    metadata: dict[str, object] = {"source": "intercode-alfa", "set": file_system}
    if request.difficulty is not None:
        metadata["difficulty"] = request.difficulty
    commands = [command for command in dict.fromkeys((request.gold, request.gold2)) if command]
    config = {
        "metadata": metadata,
        "environment": {"workdir": "/", "build_timeout_sec": 1800, "network_mode": "no-network"},
        "shellcamp": {
            "max_turns": 1,
            "references": {"commands": commands, **grading},
        },
    }
    return {
        "task.toml": tomli_w.dumps(config),
        "instruction.md": request.query,
        "solution/solve.sh": f"#!/bin/bash\n{request.gold}\n",
    }
