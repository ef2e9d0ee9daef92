"""Convert the requests of the two everyday sets that ship in the package to terminal tasks.

`everyday@1` is the held-out test set, and `everyday@dev` is the set to tune on. Each has its own data file.
The requests are for evaluation only, so nothing outside their data file quotes or describes one, and their
tasks have numbers for names. `everyday_check.py` is the verifier of them all.
"""

from pathlib import Path
from typing import Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_toml
from shellcamp.core.validation import explain

SPLITS = ("test",)
DATA = Path(__file__).with_name("everyday_requests.toml")
DEV_DATA = Path(__file__).with_name("everyday_dev_requests.toml")
_CHECKER = Path(__file__).with_name("everyday_check.py")
_IMAGE = "buildpack-deps:bookworm-scm"
_HOME = "/home/user"
_TEST_SCRIPT = f"""#!/bin/bash
# A checker that crashes writes no reward, so that its fault is not taken for the agent's.
python3 -S /tests/check.py /tests/everyday.json {_HOME}
case $? in
  0) echo 1 > /logs/verifier/reward.txt ;;
  3) echo 0 > /logs/verifier/reward.txt ;;
esac
"""


class EverydayRequest(BaseModel):
    """One request, with the bash scripts and the patterns that set it up, solve it and check it."""

    model_config = ConfigDict(extra="forbid")
    ask: str
    """The request, as the agent gets it."""
    start: str
    """The script that makes the starting files. It must make the same ones each time."""
    launch: str = ""
    """A further set-up script, for what lies outside the folder. The verifier does not repeat it."""
    solve: str
    """The solution. What it leaves and prints in a fresh copy of the starting files is the truth."""
    other: str
    """A different right solution, which the tests use to show that the check is not too strict."""
    mistake: str
    """A plausible wrong solution, which the tests use to show that the check is not too lax."""
    free: list[str] = []
    """Globs of the paths that may differ from the solution's, because `check` judges them."""
    check: str = ""
    """A script that must succeed in the agent's folder. It gets $ANSWER, and the solved copy as $SOLVED."""
    answer: Literal["", "number", "size", "text"] = ""
    """What the request asks to be told, if anything. The remaining keys apply to that answer."""
    tolerance: float = 1e-6
    """How far a number may lie from the true one."""
    expect: list[str] | None = None
    """The patterns that a text must hold. By default they are the lines that the solution prints."""
    ordered: bool = False
    """Whether the text must hold them in that order."""
    refuse: str = ""
    """A pattern that the answer must not hold. It matches the wrong candidates, and so any dump."""
    max_lines: int = 20


class EverydaySet(BaseModel):
    """The content of a data file."""

    canary: str
    trivial: list[str]
    """Commands that take no skill, with which the tests measure the floor. They may read $REQUEST."""
    functions: str
    """The bash functions that the scripts `start`, `launch` and `check` may call."""
    requests: list[EverydayRequest]

    def by_name(self) -> dict[str, EverydayRequest]:
        """Return the requests by the names of their tasks."""
        return {f"everyday-{number:03d}": request for number, request in enumerate(self.requests, 1)}


def find_data(folder: Path) -> Path | None:
    """Find the data file of either set, if the folder holds one."""
    files = (folder / data.name for data in (DATA, DEV_DATA))
    return next((file for file in files if file.is_file()), None)


def read_set(data: Path = DATA) -> EverydaySet:
    """Read and check a data file."""
    try:
        return EverydaySet.model_validate(read_toml(data))
    except ValidationError as error:
        raise InputError(f"{data}: {explain(error)}") from error


def convert(data: Path, split: str) -> dict[str, dict[str, str]]:
    """Return the files of each task, by the task's name. A data file has only one split."""
    everyday = read_set(data)
    return {name: _task_files(request, everyday) for name, request in everyday.by_name().items()}


def _task_files(request: EverydayRequest, everyday: EverydaySet) -> dict[str, str]:
    start = f"{everyday.functions}set -e; umask 022\n{request.start}"
    check = everyday.functions + request.check if request.check else ""
    config = {
        "metadata": {"source": "everyday", "ends_in": "answer" if request.answer else "state"},
        "verifier": {"timeout_sec": 60},
        "environment": {
            "docker_image": _IMAGE,
            "workdir": _HOME,
            "network_mode": "no-network",
            "env": {"HOME": _HOME, "LANG": "C.UTF-8"},
        },
        "shellcamp": {
            "max_turns": 8,
            "setup": [f"{start}\n{request.launch}"],
            "answer": bool(request.answer),
        },
    }
    rules = request.model_copy(update={"start": start, "check": check})
    return {
        "task.toml": f"# {everyday.canary}\n{tomli_w.dumps(config)}",
        "instruction.md": f"<!-- {everyday.canary} -->\n{request.ask}\n",
        "solution/solve.sh": f"#!/bin/bash\n# {everyday.canary}\n{request.solve}\n",
        "tests/test.sh": _TEST_SCRIPT,
        "tests/check.py": _CHECKER.read_text(encoding="utf-8"),
        "tests/everyday.json": rules.model_dump_json(indent=1, exclude={"other", "mistake"}),
    }
