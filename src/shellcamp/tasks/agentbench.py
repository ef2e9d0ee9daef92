"""Convert AgentBench's operating-system tasks (`data/os_interaction`) to terminal tasks.

AgentBench is a benchmark that keeps its tasks as rows of JSON files. A row has set-up scripts, and either a
fixed answer or a chain of checks. Each check gets the agent's answer and the outputs of the checks before it
as arguments, and all must exit with 0. A null in the chain stands for the row's example command, whose output
is the right answer.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_inside, read_json
from shellcamp.core.validation import explain
from shellcamp.sandbox.images.dockerfile import replace_images

SPLITS = ("test", "dev", "train")
ROUNDS = 8
"""The number of turns that AgentBench gives an agent."""
_SWITCH_USER = re.compile(r"(?P<before>.*?)(?:&&|;|\n|^)\s*su\s+(?:-\s+)?(?P<user>[\w-]+)\s*", re.S)
"""Matches a script whose last command is `su USER`."""
_QUOTES_AND_FUNCTIONS = re.compile(r"'[^']*'|\(\)\s*\{.*?^\}", re.S | re.M)
"""Matches the parts of a bash script in which `$1` is not the script's own first argument."""
_INSTALLS = re.compile(r"\b(apt|apt-get|pip3?)\s+(-\S+\s+)*(install|update)\b")
_TEST_SCRIPT = """#!/bin/bash
fail() {{ echo "$1"; echo 0 > /logs/verifier/reward.txt; exit; }}
check() {{
  # The dot keeps the output's last line ends, which the next check gets as well.
  output=$("$@" "${{arguments[@]}}" && echo .) || fail "A check failed: $(printf '%q ' "${{arguments[@]}}")"
  arguments+=("${{output%.}}")
}}
{answer}
{checks}
echo 1 > /logs/verifier/reward.txt
"""
_TAKE_ANSWER = """[ -v SHELLCAMP_ANSWER ] || fail "No answer was handed in."
arguments=("$SHELLCAMP_ANSWER")
unset SHELLCAMP_ANSWER"""


class RowScript(BaseModel):
    """Code in a row, or the name of a file in the set's folder of scripts."""

    language: Literal["bash", "python"] = "bash"
    code: str = ""
    file: str = ""

    @model_validator(mode="before")
    @classmethod
    def _text_is_bash(cls, given: Any) -> Any:
        return {"code": given} if isinstance(given, str) else given

    def command(self) -> str:
        """Return the command that runs the code, to which arguments can be added."""
        if self.language == "python":
            return f"python3 -I -c {shlex.quote(self.code)}"
        return f"bash -c {shlex.quote(self.code)} --"

    def as_bash(self) -> str:
        """Return the code as a bash script."""
        return self.code if self.language == "bash" else self.command()


_ONE_OR_MORE = BeforeValidator(lambda given: given if isinstance(given, list) else [given])


class Creation(BaseModel):
    """A row's image and its set-up scripts."""

    local: str = "default"
    init: Annotated[list[RowScript | None], _ONE_OR_MORE] = []

    @property
    def scripts(self) -> list[str]:
        """The text of each set-up script, in bash."""
        return [script.as_bash() for script in self.init if script]


class Match(BaseModel):
    """A fixed answer, or a pattern for it."""

    answer: str | None = None
    regex: str = ""

    def check(self) -> RowScript:
        """Return a check that makes this comparison."""
        if self.answer is None:
            condition = f"re.search({self.regex!r}, sys.argv[1])"
        else:
            condition = f"sys.argv[1] == {self.answer!r}"
        return RowScript(language="python", code=f"import re, sys; sys.exit(0 if {condition} else 1)")


class Evaluation(BaseModel):
    """How a row is graded."""

    match: Annotated[
        Match | None, BeforeValidator(lambda given: {"answer": given} if isinstance(given, str) else given)
    ] = None
    check: Annotated[list[RowScript | None], _ONE_OR_MORE] = []
    example: RowScript | None = None

    @model_validator(mode="after")
    def _can_grade(self) -> "Evaluation":
        if self.match and self.match.answer is None and not self.match.regex:
            raise ValueError("match needs an answer or a regex")
        if not self.match and (not self.check or (None in self.check and not self.example)):
            raise ValueError("give a match, or a check with the example that its null stands for")
        return self

    @property
    def scripts(self) -> list[RowScript]:
        """The chain of checks, with the example in place of each null."""
        if self.match:
            return [self.match.check()]
        chain = [check or self.example for check in self.check]
        return [check for check in chain if check]


class Problem(BaseModel):
    """One row of a set."""

    description: str
    # A few rows have a list here by mistake. AgentBench reads that as the default.
    create: Annotated[Creation, BeforeValidator(lambda given: {} if isinstance(given, list) else given)] = (
        Creation()
    )
    start: RowScript | None = None
    evaluation: Evaluation


def find_data(folder: Path) -> Path | None:
    """Find `data/os_interaction`, if the folder is that or a checkout of AgentBench."""
    for place in (folder, folder / "os_interaction", folder / "data" / "os_interaction"):
        if (place / "scripts").is_dir() and (place / "res" / "dockerfiles").is_dir():
            return place
    return None


def convert(data: Path, split: str) -> dict[str, dict[str, str]]:
    """Return the files of each task in a split, by the task's name.

    `data` is the folder from `find_data`. A task's files are texts by their paths, such as "tests/test.sh".
    """
    return {name: _task_files(problem, data, name) for name, problem in read_problems(data, split).items()}


def read_problems(data: Path, split: str) -> dict[str, Problem]:
    """Return the rows of a split by the names of their tasks, with the code of all their scripts."""
    problems = {}
    for prefix, file, scripts in _split_files(data, split):
        rows = read_json(file)
        for number, row in enumerate(rows if isinstance(rows, list) else [rows]):
            try:
                problem = Problem.model_validate(row)
            except ValidationError as error:
                raise InputError(f"{file}: row {number + 1}: {explain(error)}") from error
            _load_scripts(problem, data / "scripts" / scripts)
            problems[f"{prefix}-{number:03d}"] = problem
    return problems


def _split_files(data: Path, split: str) -> Iterator[tuple[str, Path, str]]:
    """Yield each file of a split, with the prefix of its tasks' names and its folder of scripts."""
    if split == "dev":
        yield "os-dev", data / "data" / "dev.json", "dev"
    elif split == "train":
        yield "os-train", data / "train_0317" / "training.json", "7"
    else:
        for file in sorted(data.glob("data/[1-7]/*.json")):
            yield f"os-{file.parent.name}-{file.stem.lower()}", file, file.parent.name


def _load_scripts(problem: Problem, folder: Path) -> None:
    """Fill in the code of each script that the row names by its file."""
    evaluation = problem.evaluation
    for script in (*problem.create.init, problem.start, *evaluation.check, evaluation.example):
        if script and script.file:
            script.code = read_inside(folder, script.file)


def _task_files(problem: Problem, data: Path, name: str) -> dict[str, str]:
    evaluation = problem.evaluation
    checks = evaluation.scripts
    wants_answer = bool(evaluation.match) or None in evaluation.check or any(map(_reads_answer, checks))
    solution = evaluation.example.as_bash() if evaluation.example else ""
    if evaluation.match and evaluation.match.answer is not None:
        solution = f"printf '%s\\n' {shlex.quote(evaluation.match.answer)}"

    setup = problem.create.scripts
    shell_setup = problem.start.code if problem.start else ""
    agent = {}
    if switch := _SWITCH_USER.fullmatch(shell_setup):  # The agent is meant to go on in that user's shell.
        setup.append(switch["before"])
        shell_setup = "cd"
        agent = {"user": switch["user"]}
    installs = any(_INSTALLS.search(script) for script in (*setup, solution))
    config = {
        "metadata": {
            "source": "agentbench-os",
            "set": name.rpartition("-")[0],
            "ends_in": "answer" if wants_answer else "state",
        },
        "agent": agent,
        "verifier": {"timeout_sec": 60},
        "environment": {
            "workdir": "/" if agent else "/root",
            "cpus": 2,
            "memory_mb": 1024,
            "build_timeout_sec": 1800,
            "network_mode": "public" if installs else "no-network",
        },
        "shellcamp": {
            "max_turns": ROUNDS,
            "setup": setup,
            "shell_setup": shell_setup,
            "answer": wants_answer,
        },
    }
    dockerfile = read_inside(data / "res" / "dockerfiles", problem.create.local)
    files = {
        "task.toml": tomli_w.dumps(config),
        "instruction.md": problem.description,
        # AgentBench names Ubuntu through a third party's mirror, which is not to be trusted.
        "environment/Dockerfile": replace_images(dockerfile, lambda image: image.rpartition("/")[2]),
        "tests/test.sh": verifier_script(checks, wants_answer=wants_answer),
    }
    if solution.strip():
        files["solution/solve.sh"] = solution_script(solution)
    return files


def verifier_script(checks: Sequence[RowScript], *, wants_answer: bool, setup: Sequence[str] = ()) -> str:
    """Write the tests/test.sh that runs a chain of checks.

    A verifier that has a sandbox of its own first makes the task's data there, with the scripts of `setup`.
    """
    lines = [f"bash -c {shlex.quote(script)} >/dev/null 2>&1" for script in setup]
    lines += [f"check {check.command()}" for check in checks]
    answer = _TAKE_ANSWER if wants_answer else 'arguments=("")'
    return _TEST_SCRIPT.format(answer=answer, checks="\n".join(lines))


def solution_script(code: str) -> str:
    """Write the solution/solve.sh that runs an example's code."""
    return code if code.startswith("#!") else f"#!/bin/bash\n{code}\n"


def _reads_answer(check: RowScript) -> bool:
    """Tell whether a check looks at its first argument, which is the agent's answer."""
    if check.language == "python":
        return "argv" in check.code
    outside = _QUOTES_AND_FUNCTIONS.sub("", check.code)
    return bool(re.search(r"\$\{?1\b", outside))
