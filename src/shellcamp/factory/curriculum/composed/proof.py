"""Prove drawn tasks by running them, and write the verifier of each from what its solution did.

An operation states no expected result. Its solution runs in a sandbox, and judge.sh describes the files and
normalises the output. Those descriptions go into the task's tests/test.sh, together with judge.sh itself.
Many tasks share one sandbox, in which prove.sh sets each up, runs it and clears it away.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import tree_sitter

from shellcamp.core.errors import SandboxError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.shell_syntax import parse_bash
from shellcamp.factory.audit.terminal.guesses import guessable_words
from shellcamp.factory.audit.terminal.leaks import in_instruction
from shellcamp.factory.audit.terminal.task_text import TaskText
from shellcamp.factory.curriculum.composed.compose import ComposedCase

MOST_SHOWN = 240
"""The most characters that a turn before the last may print. An agent has to be shown them all."""
LACKS = "the image lacks "
"""How judge.sh starts the reason why a task cannot run on an image."""

_SCRATCH = "/var/tmp/.proof"
_SECONDS_PER_TASK = 5
_RUNS_ANOTHER = ("xargs", "-exec", "nohup", "env")


@dataclass(frozen=True)
class Proof:
    """What came of running one task."""

    fault: str
    """Why the task is unfit. It is empty if the solution passes, while doing nothing and guessing fail."""
    verifier: str
    """The task's tests/test.sh."""


async def prove(sandbox: Sandbox, cases: Sequence[ComposedCase]) -> list[Proof]:
    """Run the tasks in a sandbox that has been started, and return the proof of each."""
    attempts = [f"attempt {shlex.quote(_attempt(case))}" for case in cases]
    script = "\n".join([_library("judge.sh"), _library("prove.sh"), *attempts, ""])
    await sandbox.write(f"{_SCRATCH}/script", script.encode())
    command = f"$BASH {_SCRATCH}/script 3> {_SCRATCH}/proofs"
    result = await sandbox.exec(command, timeout=60 + _SECONDS_PER_TASK * len(cases))
    *fields, _ = (await sandbox.read(f"{_SCRATCH}/proofs")).decode(errors="replace").split("\0")
    if len(fields) != 3 * len(cases):
        family = cases[min(len(fields) // 3, len(cases) - 1)].family
        raise SandboxError(
            f"proving a task of {family} broke off, which needs bash 4.4 and GNU find: {result.output[-500:]}"
        )
    return [
        Proof(fault.strip() or _giveaway(case, answer), _verifier(case, wanted))
        for case, fault, answer, wanted in zip(cases, fields[::3], fields[1::3], fields[2::3], strict=True)
    ]


def _giveaway(case: ComposedCase, answer: str) -> str:
    """Say why the audit would find that a task can be passed without skill, or return "" if it would not."""
    words = answer.lower().split()
    if case.grading.prints in ("number", "first"):
        words = words[:1]
    if len(words) == 1 and words[0] in guessable_words(case.instruction):
        return f"the answer {words[0]!r} can be guessed"
    text = TaskText(case.instruction, {}, {"solve.sh": "\n".join(case.turns)}, case.scene.workdir)
    return "the request quotes the solution" if any(in_instruction(text, None, ())) else ""


@cache
def _library(name: str) -> str:
    """Return one of this package's scripts, without its comments and indentation."""
    lines = (line.strip() for line in Path(__file__).with_name(name).read_text().splitlines())
    return "\n".join(line for line in ["shopt -s extglob", *lines] if line and not line.startswith("#"))


def _array(name: str, items: Sequence[str]) -> str:
    return f"{name}=({shlex.join(items)})"


def _variables(case: ComposedCase) -> Iterator[str]:
    """Yield the assignments that tell judge.sh how to grade a task."""
    grading = case.grading
    yield _array("roots", sorted(case.scene.roots))
    for name, value in (("match", grading.prints), ("accept", grading.accept), ("check", grading.check)):
        if value:
            yield f"{name}={shlex.quote(value)}"
    # These paths are written as in a command, so the shell expands them.
    if case.result_file:
        yield f"result={case.result_file}"
    if grading.loose:
        yield f"loose=({' '.join(grading.loose)})"
    if grading.mode_mask != 0o7777:
        yield f"mask={grading.mode_mask}"
    if grading.is_live and not grading.accept:
        yield _array("references", [grading.expect or case.turns[-1], *grading.also])


def _attempt(case: ComposedCase) -> str:
    """Write the variables with which prove.sh tries a task."""
    scene = case.scene
    lines = [
        f"export {shlex.join(f'{name}={value}' for name, value in scene.env.items())}",
        f"workdir={scene.workdir} most_shown={MOST_SHOWN} stumbles={int(case.sort == 'recover')}",
        f"setup={shlex.quote(scene.setup_script())}",
        _array("turns", case.turns),
        _array("programs", _needed_programs(case)),
        "live=1" if case.grading.is_live else _array("references", case.grading.also),
        "changes_accounts=1" if scene.changes_accounts else "",
        *_variables(case),
    ]
    return "\n".join(lines)


def _verifier(case: ComposedCase, wanted: str) -> str:
    """Write a task's tests/test.sh. `wanted` has the assignments that prove.sh recorded."""
    lines = [
        "#!/bin/bash",
        _library("judge.sh"),
        *_variables(case),
        *sorted(wanted.splitlines()),
        # Without a verdict the rollout is an error, so a task is never failed for what its image lacks.
        f'needs {shlex.join(_needed_programs(case))} || {{ echo "$why"; exit 1; }}',
        "export -n SHELLCAMP_ANSWER",  # A reference command such as `env` must not see the answer.
        f'why="{case.scene.workdir} is gone"',
        f'cd {case.scene.workdir} && {{ describe; work_out; judge "$SHELLCAMP_ANSWER"; }} && why=',
        'echo "$why"',
        "[[ $why ]] && reward=0 || reward=1",
        "echo $reward > /logs/verifier/reward.txt",
    ]
    return "\n".join(lines) + "\n"


def _needed_programs(case: ComposedCase) -> list[str]:
    grading = case.grading
    commands = [*case.scene.commands, *case.turns, grading.check, grading.expect, *grading.also]
    return sorted({*programs_in("\n".join(commands)), *grading.needs})


def programs_in(script: str) -> set[str]:
    """Return the programs and builtins that a script runs, except those that it gives by a path."""

    def names(node: tree_sitter.Node) -> Iterator[str]:
        words = [child.text.decode() for child in node.named_children if child.text]
        if node.type == "command_name":
            yield from words
        elif node.type == "command":
            yield from (after for word, after in pairwise(words) if word in _RUNS_ANOTHER)
        for child in node.named_children:
            yield from names(child)

    return {name for name in names(parse_bash(script.encode())) if re.fullmatch(r"[a-z][\w+-]*", name)}
