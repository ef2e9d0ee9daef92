"""Wrong solutions that do the work, and destroy what the instruction says to keep.

The instruction is read by its wording alone: "keep the rest", "do not modify a.txt", "b/ must stay".
"""

import ast
import json
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from shellcamp.factory.audit.effect import Effect
from shellcamp.factory.audit.mentions import Mentions, below, has_word, is_code
from shellcamp.factory.audit.mutants import some, write
from shellcamp.factory.audit.state import State, meaning
from shellcamp.factory.probes import Probe, after_solution

DESTROYED = "destroyed"
MAX_FILES, MAX_LINES = 3, 3
_MAX_BYTES, _MAX_PATHS = 64 << 10, 200

_ALTER = r"(?:modif|chang|touch|alter|edit|overwrit|disturb|affect|break|corrupt|damag)\w*"
_HARM = rf"(?:{_ALTER}|(?:delet|remov|renam|mov|los|drop|destroy)\w*)"
_BEFORE_OBJECT = re.compile(
    rf"\b(?:keep(?:s|ing)?|leav(?:e|ing)|preserv(?:e|ing)|retain(?:ing)?|{_ALTER}(?= nothing| no )"
    rf"|(?:not|\w+n.t|never|without|avoid) {_HARM}(?:(?:,| or|, or) {_HARM})*)\b",
    re.I,
)
_AFTER_SUBJECT = re.compile(
    r"\b(?:stays?|remains?|survives?|unchanged|untouched|unmodified|intact|preserved|kept|left (?:alone|as)"
    rf"|not be {_HARM}|not change|(?<=else )(?:may|should|must) (?:be )?{_ALTER})\b",
    re.I,
)
_ONLY_THAT = re.compile(rf"\b(?:only (?:{_ALTER}|update)|(?:{_ALTER}|update) only)\b", re.I)
_OF_CONTENT = re.compile(rf"\b(?:(?:un)?{_ALTER}|intact|contents?|as (?:it |they )?(?:is|are))\b", re.I)
_OTHERS = {"rest", "other", "others", "else", "existing", "remaining", "everything"}
_FILES = {"file", "files", "folder", "folders", "directory", "directories"}
_INPUTS = {"original", "originals", "input", "inputs", "source"}
_FILLERS = {
    *("the", "a", "all", "any", "every", "anything", "nothing", "no", "of", "in", "under", "inside", "and"),
    *("or", "its", "contents", "content", "must", "should", "has", "have", "to", "be", "is", "are", "data"),
}
_STRUCTURE = re.compile(r"\s*(?:[#;]|//|\[.*\]\s*$|[\]})]*[,;]?\s*$|.*[:{\[(]\s*$|</?[\w-]+>\s*$)")
"""Matches a line that holds no value: a comment, a heading or a bracket."""


@dataclass(frozen=True)
class _Demand:
    """One place where the instruction says to keep something."""

    sentence: str
    words: tuple[str, ...]
    """What it says to keep, as far as the words are paths or general ones such as "the other files"."""
    following: str = ""
    """The word at which those end."""

    def has(self, words: set[str]) -> bool:
        return any(word.lower() in words for word in self.words)


def destructions(mentions: Mentions, before: State, effect: Effect | None) -> Iterator[Probe]:
    """Yield probes that a verifier must fail if it checks what the instruction says to keep."""
    demands = list(_demands(mentions.instruction, before))
    if not demands:
        return
    if effect is None:
        yield from _overwritten_by_instruction(mentions, before, demands)
        return
    keeps_rest = any(demand.has(_OTHERS) and not _means_files(demand) for demand in demands)
    edited = _edited_files(effect)
    for path in edited:
        old, new = effect.before[path].text or "", effect.after[path].text or ""
        for how, text in _remnants(path, old, new, one_by_one=keeps_rest):
            if text.strip() and meaning(path, text) != meaning(path, new):
                yield after_solution(DESTROYED, f"the solution with {path} {how}", write(path, text))
    for demand in demands:
        for paths in _kept_files(demand, effect, has_edits=bool(edited)):
            yield _destroying(paths, before, content=bool(_OF_CONTENT.search(demand.sentence)))


def _demands(instruction: str, before: State) -> Iterator[_Demand]:
    names = {posixpath.basename(path) for path in before}
    known = _OTHERS | _FILES | _INPUTS | _FILLERS | {"it", "them"}

    def demand(sentence: str, text: list[str]) -> _Demand:
        words = [word.lstrip("`'\"(*").rstrip("`'\")*,.:!") for word in text]
        taken = tuple(takewhile(lambda w: w.lower() in known or _base_name(w) in names, words))
        return _Demand(sentence, taken, words[len(taken)] if len(taken) < len(words) else "")

    prose = re.sub(r"```.*?```", "", instruction, flags=re.S)
    for part in re.split(r"(?<=[.!?;])\s+|\n\s*(?:\n|[-*] |\d+\. )", prose):
        sentence = " ".join(part.split())
        for marker in _BEFORE_OBJECT.finditer(sentence):
            yield demand(sentence, sentence[marker.end() :].split())
        for marker in _AFTER_SUBJECT.finditer(sentence):
            subject = re.split(r", (?:and|but) |\b(?:but|while|so that) ", sentence[: marker.start()])[-1]
            found = demand(sentence, subject.split()[::-1])
            others = tuple(word for word in subject.lower().split()[-6:] if word in _OTHERS)
            yield _Demand(sentence, found.words + others)
        if _ONLY_THAT.search(sentence):
            yield _Demand(sentence, ("rest",))


def _base_name(word: str) -> str:
    return posixpath.basename(word.rstrip("/"))


def _means_files(demand: _Demand) -> bool:
    """Tell "the other files" from "the rest of the file"."""
    return demand.has({"files", "folders", "directories"}) or "other file" in " ".join(demand.words).lower()


def _edited_files(effect: Effect) -> list[str]:
    edited = [
        path
        for path in effect.outputs
        if all(path in state and state[path].text for state in (effect.before, effect.after))
        and effect.after[path].size <= _MAX_BYTES
    ]
    if len(edited) > 1:
        edited = list(filter(effect.mentions.names, edited))
    return edited[:MAX_FILES]


def _remnants(path: str, old: str, new: str, *, one_by_one: bool) -> Iterator[tuple[str, str]]:
    """Yield versions of an edited file that hold the edit, and lack some or all of what it left alone."""
    if is_code(path, new.encode()):
        if one_by_one and path.endswith(".py"):
            with suppress(SyntaxError, ValueError, RecursionError):
                yield "cut to the definitions that change", _changed_definitions(old, new)
        return
    old_words = set(old.split())
    yield "cut to its new words", " ".join(word for word in new.split() if word not in old_words) + "\n"
    with suppress(ValueError, RecursionError):
        was, now = json.loads(old), json.loads(new)
        if isinstance(was, dict) and isinstance(now, dict):
            same = [key for key in now if key in was and was[key] == now[key]]
            yield "cut to the fields that change", _without_keys(now, same)
            for key in some(same, MAX_LINES if one_by_one else 0):
                yield f"lacking its field {key}", _without_keys(now, [key])
            return
    lines, old_lines = new.splitlines(keepends=True), set(old.splitlines(keepends=True))
    kept = [index for index, line in enumerate(lines) if line in old_lines and not _STRUCTURE.match(line)]
    yield "cut to the lines that change", _without_lines(lines, kept)
    for index in some(kept, MAX_LINES if one_by_one else 0):
        yield f"lacking line {index + 1}", _without_lines(lines, [index])


def _without_keys(fields: dict[str, object], keys: list[str]) -> str:
    return json.dumps({key: value for key, value in fields.items() if key not in keys}, indent=2) + "\n"


def _without_lines(lines: list[str], indices: Iterable[int]) -> str:
    dropped = set(indices)
    return "".join(line for index, line in enumerate(lines) if index not in dropped)


def _changed_definitions(old: str, new: str) -> str:
    same = {
        ast.dump(node) for node in ast.parse(old).body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    return "".join(f"{ast.unparse(node)}\n" for node in ast.parse(new).body if ast.dump(node) not in same)


def _kept_files(demand: _Demand, effect: Effect, *, has_edits: bool) -> Iterator[list[str]]:
    """Yield groups of files that the demand covers, and that the solution leaves as they are."""
    mentions = effect.mentions
    left = [
        path for path, entry in effect.before.items() if entry.is_file and entry.same(effect.after.get(path))
    ]
    groups = []
    for word in demand.words:
        if word.lower() not in _FILLERS | _OTHERS | _FILES | _INPUTS:
            places = [path for path in effect.before if _is_called(path, word, mentions.workdir)]
            groups.append([path for path in left if path in places or below(path, places)])
    if not any(groups):
        named = list(filter(mentions.names, left))
        if demand.has(_OTHERS) and (_means_files(demand) or not (has_edits or demand.following)):
            # Where nothing is removed, "keep the rest" is more likely about the data of an output.
            if _means_files(demand) or any(path not in effect.after for path in effect.before):
                groups = [[path for path in left if below(path, [mentions.workdir, *mentions.named])]]
        elif demand.has(_INPUTS) and (demand.has(_FILES) or not demand.following or _protects(demand)):
            groups = [named]
        elif demand.has({"it", "them"}) and _protects(demand) and not has_edits:
            groups = [[path for path in named if has_word(demand.sentence, posixpath.basename(path))]]
    yield from [group[:_MAX_PATHS] for group in groups if group][:MAX_FILES]


def _protects(demand: _Demand) -> bool:
    """Tell "leave it unchanged" and "do not modify it" from "keep it sorted" and "keep the input order"."""
    if demand.following:
        return demand.following.lower() in ("unchanged", "untouched", "unmodified", "intact", "alone", "as")
    return True


def _is_called(path: str, word: str, workdir: str) -> bool:
    name = posixpath.normpath(word)
    return path == posixpath.join(workdir, name) or ("." in name and path.endswith(f"/{name}"))


def _destroying(paths: list[str], before: State, *, content: bool) -> Probe:
    """Where the instruction speaks of content, a check that the files exist is not enough."""
    where = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    if content and any(before[path].size for path in paths):
        script = f"tee {shlex.join(paths)} < /dev/null\n"
        return after_solution(DESTROYED, f"the solution with {where} emptied", script)
    return after_solution(DESTROYED, f"the solution with {where} deleted", f"rm -f {shlex.join(paths)}\n")


def _overwritten_by_instruction(mentions: Mentions, before: State, demands: list[_Demand]) -> Iterator[Probe]:
    """Without a solution the edit is not known, but the instruction holds the values that it asks for."""
    if any(demand.has(_OTHERS) for demand in demands):
        named = [path for path in mentions.tested if path in before and mentions.names(path)]
        for path in [path for path in named if before[path].is_file and not is_code(path)][:MAX_FILES]:
            title = f"replacing {path} with the instruction's text"
            yield Probe(kind=DESTROYED, title=title, script=write(path, mentions.instruction))
