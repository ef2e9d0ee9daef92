"""Write wrong commands that a sound task must fail, by changing the right one as mutation testing does."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from shellcamp.factory.importing.syntax import ParsedCommand, ProgramCall, source_of

_HARMLESS = {
    "find": "-a -and -print -print0 -depth -xdev -mount -noleaf -daystart -regextype -P".split(),  # noqa: SIM905
    "xargs": ["-0", "--null", "-r", "--no-run-if-empty", "-n", "-L", "-P", "-d"],
    "rm": ["-f", "--force", "-r", "-R"],
    "grep": ["-e", "-E", "-F", "-s", "-I", "-H", "--color"],
    "sed": ["-e"],
    "mkdir": ["-p"],
    "mv": ["-f"],
    "ls": ["-1", "--color"],
}
"""Options that restate a default, or guard against a rare case. A command without one is still right."""
_NUMBER = re.compile(r"(?<![\w.\\{])\d{1,9}(?![\d.])")
_MOST_TARGETS = 2


class WrongCommand(NamedTuple):
    """A command that does not do what was asked."""

    kind: str
    """How it was made, worded to follow "cannot be told from"."""
    text: str


def wrong_commands(command: ParsedCommand, targets: Sequence[str]) -> list[WrongCommand]:
    """Return the wrong versions of a command, each once. `targets` are the paths that it reads."""
    candidates = [*_looks(targets), *_without_a_stage(command)]
    for call in command.calls:
        candidates += _changed_calls(command, call)
    seen = {_normal_form(command.text)}
    wrong = []
    for candidate in candidates:
        if (form := _normal_form(candidate.text)) not in seen:
            seen.add(form)
            wrong.append(candidate)
    return wrong


def _normal_form(text: str) -> tuple[str, ...]:
    """Return a command's words without quotes, and without the folder `.`, which is the default."""
    return tuple(word for word in re.sub("['\"]", "", text).split() if word not in (".", "./"))


def _looks(targets: Sequence[str]) -> Iterator[WrongCommand]:
    for target in targets[:_MOST_TARGETS]:
        # Only spaces are escaped, so that a glob still expands.
        spelled = target.replace(" ", "\\ ")
        for program in ("cat", "ls"):
            yield WrongCommand("`cat` or `ls` of its target", f"{program} {spelled}")


def _without_a_stage(command: ParsedCommand) -> Iterator[WrongCommand]:
    for pipeline in command.nodes("pipeline"):
        stages = pipeline.named_children
        for before, stage in pairwise(stages):
            # Without `sort` the order is left to chance, which may give the same.
            if source_of(stage) not in ("sort", "cat"):
                text = command.replaced(((before.end_byte, stage.end_byte), ""))
                yield WrongCommand("itself without a part of its pipeline", text)


def _changed_calls(command: ParsedCommand, call: ProgramCall) -> Iterator[WrongCommand]:
    """Yield the command with one of the call's options or operands dropped, or one of its numbers changed."""
    spans = []
    for option in call.options:
        if option.name not in _HARMLESS.get(call.program, ()):
            yield WrongCommand("itself without an option", command.replaced((option.span, "")))
            spans += [option.span] if option.value else []
    for operand in call.operands:
        if operand.text != "/dev/null":
            yield WrongCommand("itself without an argument", command.replaced((operand.span, "")))
            spans += [operand.span] if operand.text.isdecimal() else []
    for start, end in spans:
        text = command.text.encode()[start:end].decode(errors="replace")
        changed = _NUMBER.sub(lambda number: str(2 * int(number[0]) + 1), text, count=1)
        yield WrongCommand("itself with another number", command.replaced(((start, end), changed)))
