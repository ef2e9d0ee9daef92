"""Wrong solutions that are made from the right one."""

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
from shellcamp.factory.audit.effect import JUNK, Effect
from shellcamp.factory.audit.mentions import has_word, is_code
from shellcamp.factory.audit.state import meaning
from shellcamp.factory.probes import Probe, after_solution

T = TypeVar("T")
MAX_STEPS, MAX_HUNKS, MAX_OUTPUTS, MAX_FIELDS = 24, 16, 6, 8
_SMALL = 64 << 10
_NO_WORK = re.compile(r"(set|cd|export|source|trap|exit|shopt|sleep|wait|:|\.|true)\b[^\n;&|>]*\Z")
_NEXT_DIGIT = str.maketrans("0123456789", "1234567893")


def some(items: Sequence[T], most: int) -> list[T]:
    kept = sorted(random.Random(0).sample(range(len(items)), min(most, len(items))))
    return [items[index] for index in kept]


def write(path: str, text: str) -> str:
    return f"printf %s {quote(text)} > {quote(path)}\n"


def commands(script: str) -> list[tuple[int, int]]:
    """The byte spans of a shell script's steps, with those of `a && b` apart."""
    if not re.match(r"(?!#!)|#!.*\b(ba|da|z)?sh\b", script):
        return []

    def spans(node: tree_sitter.Node) -> Iterator[tuple[int, int]]:
        for child in node.named_children:
            if child.type == "list":
                yield from spans(child)
            elif child.type not in ("comment", "variable_assignment", "function_definition", "ERROR"):
                yield child.start_byte, child.end_byte

    data = script.encode()
    found = spans(parse_bash(data))
    return [(start, end) for start, end in found if not _NO_WORK.match(data[start:end].decode())]


def without_steps(script: str) -> Iterator[Probe]:
    spans, data = commands(script), script.encode()
    for start, end in some(spans, MAX_STEPS) if len(spans) > 1 else ():
        step = data[start:end].decode().splitlines()[0][:80]
        rest = (data[:start] + b":" + data[end:]).decode()
        yield Probe(kind="left_out", title=f"the solution without `{step}`", script=rest, solution=True)


def without_hunks(effect: Effect) -> Iterator[Probe]:
    """Found by comparing files, so it does not matter how the solution edits them."""
    probes = []
    for path in filter(effect.steady, effect.outputs):
        old, new = (state[path].text if path in state else None for state in (effect.before, effect.after))
        if old is None or new is None:
            continue
        before, after = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (old, new))
        right = meaning(path, new)
        for group in difflib.SequenceMatcher(None, before, after).get_grouped_opcodes(1):
            (_, start, _, first, _), (_, _, end, _, last) = group[0], group[-1]
            undone = "".join(before[start:end])
            if meaning(path, "".join([*after[:first], undone, *after[last:]])) != right:
                file = quote(path)
                parts = f"head -n {first} {file}; printf %s {quote(undone)}; tail -n +{last + 1} {file}"
                script = f'text=$({parts}; echo .)\nprintf %s "${{text%.}}" > {file}\n'
                title = f"the solution without its change at {path}:{first + 1}"
                probes.append(after_solution("left_out", title, script))
    yield from some(probes, MAX_HUNKS)


def spoiled_outputs(effect: Effect) -> Iterator[Probe]:
    files = [path for path in effect.outputs if path in effect.after and effect.after[path].is_file]
    named = list(filter(effect.mentions.names, files))
    for path in [*named, *some([path for path in files if path not in named], 3)][:MAX_OUTPUTS]:
        entry, new = effect.after[path], path not in effect.before
        if new:
            yield after_solution("left_out", f"the solution without {path}", f"rm -f {quote(path)}\n")
        if not entry.size:
            continue
        versions = {"emptied": "", "replaced by junk": JUNK}
        text = entry.text if entry.size <= _SMALL and new and effect.steady(path) else None
        if text and not is_code(path, entry.data) and not path.endswith((".md", ".rst")):
            versions |= dict(_corruptions(text, effect))
        for how, spoiled in versions.items():
            if spoiled != entry.text:
                kind = "lenient" if how == _EXTRA else "wrong_output"
                yield after_solution(kind, f"the solution with {path} {how}", write(path, spoiled))


_EXTRA = "given a wrong line more"


def _scrambled(text: str) -> str:
    return codecs.encode(text, "rot13").translate(_NEXT_DIGIT)


def _corruptions(text: str, effect: Effect) -> Iterator[tuple[str, str]]:
    """Those that keep the file's shape, for verifiers that check no more than that."""
    lines = text.rstrip("\n").split("\n")

    def joined(lines: list[str]) -> str:
        return "".join(f"{line}\n" for line in lines)

    yield "given other digits", text.translate(_NEXT_DIGIT)
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(text), dict):
            for key in some([k for k in fields if has_word(effect.mentions.instruction, k)], MAX_FIELDS):
                yield f"given another {key}", json.dumps(fields | {key: _other(fields[key])})
            return
    middle = len(lines) // 2
    wrong = _scrambled(lines[middle])
    yield f"scrambled in line {middle + 1}", joined([*lines[:middle], wrong, *lines[middle + 1 :]])
    if wrong != lines[middle]:
        yield _EXTRA, joined([*lines, wrong])
    if len(lines) > 1:
        yield "cut by its last line", joined(lines[:-1])
    if len(lines) > 2 and effect.mentions.says("sort(ed)?|(?<!any )order(ed)?|(a|de)scending"):
        yield "out of order", joined([*lines[:-2], lines[-1], lines[-2]])


def _other(value: object) -> object:
    match value:
        case bool():
            return not value
        case int() | float():
            return abs(value) * 2 + 1
        case str():
            return _scrambled(value)
        case list():
            return [_other(each) for each in value]
        case dict():
            return {key: _other(each) for key, each in value.items()}
    return 0


def unnamed_files(effect: Effect) -> tuple[Probe, Probe] | None:
    """The other new files removed, and emptied. If only removing them fails, the verifier wants them."""
    new = [path for path in effect.changed if path not in effect.before and path not in effect.outputs]
    paths = [path for path in new if effect.after[path].is_file and effect.after[path].size]
    if not paths:
        return None
    words, title = (
        " ".join(map(quote, paths[:200])),
        paths[0] + f" and {len(paths) - 1} more" * bool(paths[1:]),
    )
    return (
        after_solution("left_out", f"the solution without {title}", f"rm -f {words}\n"),
        after_solution("wrong_output", f"the solution with {title} emptied", f"tee {words} < /dev/null\n"),
    )
