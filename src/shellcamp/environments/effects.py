"""Grade a command by its effect: what it printed, and how it changed the files.

A task with reference commands has no tests. Each reference runs in a fresh sandbox, and the agent passes if
it printed the same words, in the same order, and left the same files as one of them. Files are compared by
their type, mode, owner, link target and content. Their times do not count.
"""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from shellcamp.core.errors import VerifierError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result, Score
from shellcamp.core.task import References
from shellcamp.core.text import head_and_tail
from shellcamp.sandbox.shell import Shell

LAX_MATCH = "lax_match"
"""The score that keeps the evidence for InterCode-ALFA's own rule, which `evals/paper_rule.py` completes."""
_LAX_CHARACTERS = 1000
_REFERENCE_SECONDS = 10
_SCRATCH = "/logs/.effects"
_LIST_FILES = (
    r"find / -xdev \( -path /dev -o -path /proc -o -path /sys -o -path /logs \) -prune -o "
    r"-printf '%p\0%y %m %U:%G %l\0%s\0%C@\0'"
)
FreshSandbox = Callable[[], AbstractAsyncContextManager[Sandbox]]
Listing = Mapping[str, tuple[str, str, str]]
"""For each path: its type, mode, owner and link target as one text; its size; and when it last changed."""


@dataclass(frozen=True)
class Effect:
    """What the commands in one sandbox did."""

    command: str
    """The last command, whose output counts."""
    result: Result
    changes: Mapping[str, str]
    """The new state of each path that was made, changed or removed."""
    lax_state: str
    """The output of the task's own, coarser description of the files."""

    @property
    def is_decisive(self) -> bool:
        """Whether the command worked and did something, so that doing nothing cannot match it."""
        return self.result.exit_code == 0 and bool(self.changes or self.result.output.strip())

    def difference_from(self, reference: "Effect") -> str:
        """Say how this effect differs from the reference's. The text is empty if they are the same."""
        for path in sorted(self.changes.keys() | reference.changes.keys()):
            ours, theirs = self.changes.get(path, "unchanged"), reference.changes.get(path, "unchanged")
            if ours != theirs:
                return f"{path!r} is {ours}, and should be {theirs}"
        if self.result.output.split() != reference.result.output.split():
            ours, theirs = (head_and_tail(effect.result.output, 300) for effect in (self, reference))
            return f"the output is {ours!r}, and should be {theirs!r}"
        return ""


class EffectGrader:
    """Compares the effect of an agent's commands with those of a task's reference commands."""

    def __init__(self, references: References, fresh_sandbox: FreshSandbox) -> None:
        self._references, self._fresh_sandbox = references, fresh_sandbox

    async def grade(self, sandbox: Sandbox, before: Listing, command: str, result: Result) -> list[Score]:
        """Score the agent's sandbox, which was listed as `before` when the agent got it."""
        effect: Effect | None = None
        try:
            effect = await self._observe(sandbox, before, command, result)
        except VerifierError as error:  # Listing worked before the agent began.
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
                differences.append(effect.difference_from(reference) if effect else damage)
                if not differences[-1]:
                    explanation = f"the effect is that of `{reference_command}`"
                    return [Score(name="reward", value=1, explanation=explanation), *lax_scores]
        if differences:
            return [Score(name="reward", value=0, explanation=differences[0]), *lax_scores]
        reason = self._references.undecidable or "its reference commands fail here, or do nothing"
        explanation = f"the request cannot be decided by its effect: {reason}"
        return [Score(name="reward", value=None, explanation=explanation), *lax_scores]

    async def _run_reference(self, command: str) -> Effect:
        async with self._fresh_sandbox() as sandbox:
            before = await list_files(sandbox)
            result = await Shell(sandbox).run(command, _REFERENCE_SECONDS)
            return await self._observe(sandbox, before, command, result)

    async def _observe(self, sandbox: Sandbox, before: Listing, command: str, result: Result) -> Effect:
        after = await list_files(sandbox)
        changes = dict.fromkeys(before.keys() - after.keys(), "removed")
        touched = {path: entry for path, entry in after.items() if entry != before.get(path)}
        files = {path for path, (attributes, _, _) in touched.items() if attributes.startswith("f")}
        digests = await _content_digests(sandbox, files)
        # A file that kept its mode and its size may only have been touched, or written again as it was.
        doubtful = {path for path in files if path in before and before[path][:2] == after[path][:2]}
        old_digests: Mapping[str, str] = {}
        if doubtful:
            async with self._fresh_sandbox() as untouched:
                old_digests = await _content_digests(untouched, doubtful)
        for path, (attributes, _, _) in touched.items():
            if path in files:
                if path not in old_digests or old_digests[path] != digests.get(path):
                    changes[path] = f"`{attributes.strip()}` with the content {digests.get(path)}"
            elif path not in before or before[path][0] != attributes:
                changes[path] = f"`{attributes.strip()}`"
        lax_state = ""
        if self._references.lax_state:
            lax_state = (await sandbox.exec(self._references.lax_state, timeout=60)).output
        return Effect(command, result, changes, lax_state)


def _lax_match(effect: Effect | None, reference: Effect) -> Score:
    """The value is None where only the similarity of the two outputs can decide. They are then kept."""
    if effect is None or effect.lax_state != reference.lax_state:
        return Score(name=LAX_MATCH, value=0)
    outputs = [effect.result.output, reference.result.output]
    if effect.command.strip() == reference.command.strip() or outputs[0] == outputs[1]:
        return Score(name=LAX_MATCH, value=1)
    if not all(outputs):
        return Score(name=LAX_MATCH, value=0)
    kept = json.dumps([output[:_LAX_CHARACTERS] for output in outputs])
    return Score(name=LAX_MATCH, value=None, explanation=kept)


async def list_files(sandbox: Sandbox) -> Listing:
    """List the whole root file system. Raises VerifierError if the sandbox cannot do that."""
    fields = await _output_fields(sandbox, _LIST_FILES)
    if not fields or len(fields) % 4:
        raise VerifierError("the sandbox's files cannot be listed; its image needs GNU find")
    return dict(zip(fields[::4], zip(fields[1::4], fields[2::4], fields[3::4], strict=True), strict=True))


async def _content_digests(sandbox: Sandbox, paths: Collection[str]) -> dict[str, str]:
    if not paths:
        return {}
    lines = await _output_fields(sandbox, "xargs -0 sha256sum --zero", stdin=os.fsencode("\0".join(paths)))
    return {line[66:]: line[:16] for line in lines}  # Each line is 64 digits, two spaces and the path.


async def _output_fields(sandbox: Sandbox, command: str, stdin: bytes = b"") -> list[str]:
    """Run a command whose output is NUL-ended fields. It goes through a file, since long output is cut."""
    try:
        await sandbox.write(f"{_SCRATCH}/in", stdin)
        await sandbox.exec(f"{command} < {_SCRATCH}/in > {_SCRATCH}/out", timeout=300, user="root")
        output = await sandbox.read(f"{_SCRATCH}/out")
    except OSError as error:
        raise VerifierError(f"the sandbox's files cannot be examined: {error}") from error
    await sandbox.exec(f"rm -r {_SCRATCH}", timeout=60, user="root")
    return os.fsdecode(output).split("\0")[:-1]
