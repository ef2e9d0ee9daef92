"""Grade a command by its effect: what it printed, and how it changed the files.

A task with reference commands has no tests. Each reference runs in a fresh sandbox, and the agent passes if
it printed the same words, in the same order, and left the same files as one of them. Files are compared by
their type, mode, owner, link target and content. Their times do not count.
"""

import json
import os
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from shellcamp.core.errors import VerifierError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result
from shellcamp.core.scoring import Score
from shellcamp.core.task import References
from shellcamp.core.text import head_and_tail
from shellcamp.environments.terminal.setup import TemporarySandbox
from shellcamp.sandbox.shell import Shell

LAX_MATCH = "lax_match"
"""The name of the score that follows the laxer rule of InterCode-ALFA, a benchmark of shell commands.

Where that rule needs a model to compare two outputs, `evals/paper_rule.py` completes it.
"""
_LAX_CHARACTERS = 1000
_REFERENCE_SECONDS = 10
_SCRATCH = "/logs/.effects"
_NOT_COMPARED = ("/dev/", "/proc/", "/sys/", "/logs/")
_DESCRIBE = rf"""cd {_SCRATCH}
xargs -0 sh -c 'find "$@" -maxdepth 1 -printf "%p\0%y %m %U:%G %l\0"' sh <paths >kinds
xargs -0 sh -c 'find "$@" -maxdepth 0 -type f -exec sha256sum -z {{}} +' sh <paths >sums"""
"""Lists the type, mode, owner and link target of the paths and their entries, and the files' checksums."""


@dataclass(frozen=True)
class CommandEffect:
    """What the commands in one sandbox did."""

    command: str
    """The last command, whose output counts."""
    result: Result
    changes: Mapping[str, str]
    """The new state of each path that was made, changed or removed, such as `{"/tmp/a": "removed"}`."""
    lax_state: str
    """The output of the task's own, coarser description of the files."""

    @property
    def is_decisive(self) -> bool:
        """Whether the command worked and did something, so that doing nothing cannot match it."""
        return self.result.exit_code == 0 and bool(self.changes or self.result.output.strip())

    def difference_from(self, reference: "CommandEffect") -> str:
        """Say how this effect differs from the reference's. The text is empty if they are the same."""
        for path in sorted(self.changes.keys() | reference.changes.keys()):
            ours = self.changes.get(path, "unchanged")
            theirs = reference.changes.get(path, "unchanged")
            if ours != theirs:
                return f"{path!r} is {ours}, and should be {theirs}"
        if self.result.output.split() != reference.result.output.split():
            ours = head_and_tail(self.result.output, 300)
            theirs = head_and_tail(reference.result.output, 300)
            return f"the output is {ours!r}, and should be {theirs!r}"
        return ""


class EffectGrader:
    """Compares the effect of an agent's commands with those of a task's reference commands."""

    def __init__(self, references: References, fresh_sandbox: TemporarySandbox) -> None:
        """`fresh_sandbox` starts a sandbox in the state in which the agent got its own."""
        self._references = references
        self._fresh_sandbox = fresh_sandbox

    async def grade(self, sandbox: Sandbox, command: str, result: Result) -> list[Score]:
        """Score the agent's sandbox, given its last command and what that gave back."""
        async with self._fresh_sandbox() as untouched:
            self._untouched = untouched
            return await self._compare(sandbox, command, result)

    async def _compare(self, sandbox: Sandbox, command: str, result: Result) -> list[Score]:
        """Try the references in turn. The reward is None if none of them can decide anything."""
        effect: CommandEffect | None = None
        try:
            effect = await self._observe(sandbox, command, result)
        # This counts as the agent's damage. If the image is at fault, observing the reference below raises
        # the same error.
        except VerifierError as error:
            damage = f"the agent broke the sandbox: {error}"
        differences: list[str] = []
        lax_scores: list[Score] = []
        for reference_command in self._references.commands:
            reference = await self._run_reference(reference_command)
            if self._references.lax_state and not lax_scores:
                lax_scores = [_lax_match(effect, reference)]
            if self._references.undecidable:
                break
            if reference.is_decisive:
                difference = effect.difference_from(reference) if effect else damage
                if not difference:
                    explanation = f"the effect is that of `{reference_command}`"
                    return [Score(name="reward", value=1, explanation=explanation), *lax_scores]
                differences.append(difference)
        if differences:
            return [Score(name="reward", value=0, explanation=differences[0]), *lax_scores]
        reason = self._references.undecidable or "its reference commands fail here, or do nothing"
        explanation = f"the request cannot be decided by its effect: {reason}"
        return [Score(name="reward", value=None, explanation=explanation), *lax_scores]

    async def _run_reference(self, command: str) -> CommandEffect:
        async with self._fresh_sandbox() as sandbox:
            result = await Shell(sandbox).run(command, _REFERENCE_SECONDS)
            return await self._observe(sandbox, command, result)

    async def _observe(self, sandbox: Sandbox, command: str, result: Result) -> CommandEffect:
        return await observe_effect(sandbox, self._untouched, command, result, self._references.lax_state)


async def observe_effect(
    sandbox: Sandbox, untouched: Sandbox, command: str, result: Result, lax_command: str = ""
) -> CommandEffect:
    """Find the effect of what ran in a sandbox, by comparing its files with those of an untouched one.

    `lax_command` is the task's own command for describing the files, if it has one.
    """
    paths = ["/", *(path for path in await sandbox.touched() if _is_compared(path))]
    after = await _file_states(sandbox, paths)
    lax_state = (await sandbox.exec(lax_command, timeout=60)).output if lax_command else ""
    before = await _file_states(untouched, paths)
    changes = {path: state for path, state in after.items() if state != before.get(path)}
    removed = before.keys() - after.keys()
    # A removed folder stands for everything that was in it.
    changes |= {path: "removed" for path in removed if posixpath.dirname(path) not in removed}
    return CommandEffect(command, result, changes, lax_state)


def _lax_match(effect: CommandEffect | None, reference: CommandEffect) -> Score:
    """Apply InterCode-ALFA's rule as far as that needs no model.

    The value is None where only the similarity of the two outputs can decide. They are then kept in the
    score's explanation.
    """
    if effect is None or effect.lax_state != reference.lax_state:
        return Score(name=LAX_MATCH, value=0)
    outputs = [effect.result.output, reference.result.output]
    if effect.command.strip() == reference.command.strip() or outputs[0] == outputs[1]:
        return Score(name=LAX_MATCH, value=1)
    if not all(outputs):
        return Score(name=LAX_MATCH, value=0)
    kept = json.dumps([output[:_LAX_CHARACTERS] for output in outputs])
    return Score(name=LAX_MATCH, value=None, explanation=kept)


def _is_compared(path: str) -> bool:
    return not f"{path}/".startswith(_NOT_COMPARED)


async def _file_states(sandbox: Sandbox, paths: Collection[str]) -> dict[str, str]:
    """Describe each of the paths that exists, and the entries of those that are folders.

    The descriptions come through files, since a command's output is cut if it is long.
    """
    try:
        await sandbox.write(f"{_SCRATCH}/paths", os.fsencode("\0".join(paths)))
        await sandbox.exec(_DESCRIBE, timeout=300, user="root")
        kinds = os.fsdecode(await sandbox.read(f"{_SCRATCH}/kinds")).split("\0")[:-1]
        sums = os.fsdecode(await sandbox.read(f"{_SCRATCH}/sums")).split("\0")[:-1]
    except OSError as error:
        raise VerifierError(f"the sandbox's files cannot be examined: {error}") from error
    states = {path: f"`{kind.strip()}`" for path, kind in zip(kinds[::2], kinds[1::2], strict=False)}
    if "/" not in states:
        raise VerifierError("the sandbox's files cannot be listed, which needs GNU find and xargs")
    for line in sums:
        digest, _, path = line.partition("  ")
        states[path] = f"{states.get(path)} with the content {digest[:16]}"
    return {path: state for path, state in states.items() if _is_compared(path)}
