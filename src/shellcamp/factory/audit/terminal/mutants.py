"""Make wrong solutions from the right one, as mutation testing does.

A mutant lacks one shell command, one hunk of an edit or one output file, or it has an output spoiled. Where
there would be too many, a sample is drawn with a fixed seed, so that every audit tries the same ones.
"""

import codecs
import difflib
import json
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from shlex import quote
from typing import TypeVar

import tree_sitter

from shellcamp.core.shell_syntax import parse_bash
from shellcamp.factory.audit.records import first_and_more
from shellcamp.factory.audit.terminal.cheats import write_command
from shellcamp.factory.audit.terminal.effect import JUNK, Effect, meaning
from shellcamp.factory.audit.terminal.task_text import TaskText, has_word, is_code
from shellcamp.factory.probes import Probe, after_solution

T = TypeVar("T")

MAX_REWRITTEN_BYTES = 64 << 10
"""The size of the largest output of which a probe's script holds an altered copy."""

MAX_PATHS_PER_COMMAND = 200
"""How many files one probe deletes or empties at most."""

_MAX_COMMANDS = 24
_MAX_HUNKS = 16
_MAX_OUTPUTS = 6
_MAX_UNNAMED_OUTPUTS = 3
_MAX_FIELDS = 8

_IS_SHELL_SCRIPT = re.compile(r"(?!#!)|#!.*\b(ba|da|z)?sh\b")
"""Matches the start of a script that names a shell as its interpreter, or names none."""
_DOES_NO_WORK = re.compile(r"(set|cd|export|source|trap|exit|shopt|sleep|wait|:|\.|true)\b[^\n;&|>]*\Z")
_LINE_WITH_ENDING = re.compile(r"[^\n]*\n|[^\n]+")
_ABOUT_ORDER = "sort(ed)?|(?<!any )order(ed)?|(a|de)scending"
_OTHER_DIGITS = str.maketrans("0123456789", "1234567893")

_EXTRA_LINE = "given a wrong line more"
"""The title of the one corruption that earns only a warning if it passes."""


def fixed_sample(items: Sequence[T], count: int) -> list[T]:
    """Draw up to `count` items with a fixed seed, and keep their order."""
    indices = random.Random(0).sample(range(len(items)), min(count, len(items)))
    return [items[index] for index in sorted(indices)]


def command_spans(script: str) -> list[tuple[int, int]]:
    """Return the byte spans of the top-level commands that do a script's work. `a && b` counts as two."""
    if not _IS_SHELL_SCRIPT.match(script):
        return []

    def spans(node: tree_sitter.Node) -> Iterator[tuple[int, int]]:
        for child in node.named_children:
            if child.type == "list":
                yield from spans(child)
            elif child.type not in ("comment", "variable_assignment", "function_definition", "ERROR"):
                yield child.start_byte, child.end_byte

    data = script.encode()
    every_span = spans(parse_bash(data))
    return [(start, end) for start, end in every_span if not _DOES_NO_WORK.match(data[start:end].decode())]


def without_commands(script: str) -> Iterator[Probe]:
    """Yield versions of solve.sh in which one command is replaced by `:`."""
    spans = command_spans(script)
    if len(spans) <= 1:  # Leaving out the only command is the same as doing nothing.
        return
    data = script.encode()
    for start, end in fixed_sample(spans, _MAX_COMMANDS):
        command = data[start:end].decode().splitlines()[0][:80]
        rest = (data[:start] + b":" + data[end:]).decode()
        yield Probe(kind="left_out", title=f"the solution without `{command}`", script=rest, solution=True)


def without_hunks(effect: Effect) -> list[Probe]:
    """Return probes that run the solution, and then undo one hunk of its edits.

    Hunks are found by comparing files, so it does not matter how the solution edits them.
    """
    probes: list[Probe] = []
    for path in effect.outputs:
        old, new = effect.texts(path)
        if old is not None and new is not None and effect.is_steady(path):
            probes += _undone_hunks(path, old, new)
    return fixed_sample(probes, _MAX_HUNKS)


def _undone_hunks(path: str, old: str, new: str) -> Iterator[Probe]:
    """Yield a probe for each hunk of one file whose undoing changes the file's meaning."""
    old_lines, new_lines = _LINE_WITH_ENDING.findall(old), _LINE_WITH_ENDING.findall(new)
    right = meaning(path, new)
    file = quote(path)
    for hunk in difflib.SequenceMatcher(None, old_lines, new_lines).get_grouped_opcodes(1):
        _, old_start, _, new_start, _ = hunk[0]
        _, _, old_end, _, new_end = hunk[-1]
        original = "".join(old_lines[old_start:old_end])
        if meaning(path, "".join([*new_lines[:new_start], original, *new_lines[new_end:]])) == right:
            continue
        parts = f"head -n {new_start} {file}; printf %s {quote(original)}; tail -n +{new_end + 1} {file}"
        # The dot keeps the shell from dropping the line ends at the end of the text.
        script = f'text=$({parts}; echo .)\nprintf %s "${{text%.}}" > {file}\n'
        yield after_solution("left_out", f"the solution without its change at {path}:{new_start + 1}", script)


def spoiled_outputs(effect: Effect) -> Iterator[Probe]:
    """Yield probes that run the solution, and then remove, empty or corrupt one of its output files."""
    files = [path for path in effect.outputs if path in effect.after and effect.after[path].is_file]
    named = [path for path in files if effect.task_text.names(path)]
    unnamed = fixed_sample([path for path in files if path not in named], _MAX_UNNAMED_OUTPUTS)
    for path in (named + unnamed)[:_MAX_OUTPUTS]:
        state = effect.after[path]
        is_new = path not in effect.before
        if is_new:
            yield after_solution("left_out", f"the solution without {path}", f"rm -f {quote(path)}\n")
        if not state.size:
            continue
        versions = {"emptied": "", "replaced by junk": JUNK}
        is_data = not is_code(path, state.data) and not path.endswith((".md", ".rst"))
        if is_new and is_data and state.size <= MAX_REWRITTEN_BYTES and effect.is_steady(path) and state.text:
            versions |= dict(_corruptions(state.text, effect.task_text))
        for how, spoiled in versions.items():
            if spoiled != state.text:
                kind = "lenient" if how == _EXTRA_LINE else "wrong_output"
                yield after_solution(kind, f"the solution with {path} {how}", write_command(path, spoiled))


def _corruptions(text: str, task_text: TaskText) -> Iterator[tuple[str, str]]:
    """Yield wrong versions of an output, each after its title.

    They keep the file's shape, to catch verifiers that check no more than that.
    """
    yield "given other digits", text.translate(_OTHER_DIGITS)
    with suppress(ValueError, RecursionError):
        fields = json.loads(text)
        if isinstance(fields, dict):
            requested = [key for key in fields if has_word(task_text.instruction, key)]
            for key in fixed_sample(requested, _MAX_FIELDS):
                yield f"given another {key}", json.dumps(fields | {key: _other_value(fields[key])})
            return

    def as_file(lines: list[str]) -> str:
        return "".join(f"{line}\n" for line in lines)

    lines = text.rstrip("\n").split("\n")
    middle = len(lines) // 2
    wrong_line = _scrambled(lines[middle])
    yield f"scrambled in line {middle + 1}", as_file([*lines[:middle], wrong_line, *lines[middle + 1 :]])
    if wrong_line != lines[middle]:
        yield _EXTRA_LINE, as_file([*lines, wrong_line])
    if len(lines) > 1:
        yield "cut by its last line", as_file(lines[:-1])
    if len(lines) > 2 and task_text.says(_ABOUT_ORDER):
        yield "out of order", as_file([*lines[:-2], lines[-1], lines[-2]])


def _scrambled(text: str) -> str:
    """Change every ASCII letter and digit of a text, and keep its punctuation."""
    return codecs.encode(text, "rot13").translate(_OTHER_DIGITS)


def _other_value(value: object) -> object:
    """Return a wrong JSON value that has the same shape."""
    match value:
        case bool():
            return not value
        case int() | float():
            return abs(value) * 2 + 1
        case str():
            return _scrambled(value)
        case list():
            return [_other_value(item) for item in value]
        case dict():
            return {key: _other_value(member) for key, member in value.items()}
    return 0


def unnamed_files(effect: Effect) -> tuple[Probe, Probe] | None:
    """Return one probe that removes the new files which are no known outputs, and one that empties them.

    If removing them fails, the verifier wants those files, and so emptying them must fail too.
    """
    new = [path for path in effect.changed if path not in effect.before and path not in effect.outputs]
    paths = [path for path in new if effect.after[path].is_file and effect.after[path].size]
    if not paths:
        return None
    words = " ".join(map(quote, paths[:MAX_PATHS_PER_COMMAND]))
    which = first_and_more(paths)
    return (
        after_solution("left_out", f"the solution without {which}", f"rm -f {words}\n"),
        after_solution("wrong_output", f"the solution with {which} emptied", f"tee {words} < /dev/null\n"),
    )
