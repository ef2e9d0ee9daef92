"""Make wrong solutions that do the work, and destroy what the instruction says to keep.

The instruction is read by its wording alone: "keep the rest", "do not modify a.txt", "b/ must stay". Each
such place is a `_KeepClause`. If there is any, the files that the solution edits are cut down to the edit,
and the files that a clause covers are deleted or emptied.
"""

import ast
import json
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from shellcamp.factory.audit.records import first_and_more
from shellcamp.factory.audit.terminal.cheats import write_command
from shellcamp.factory.audit.terminal.effect import Effect, Snapshot, meaning
from shellcamp.factory.audit.terminal.mutants import MAX_PATHS_PER_COMMAND, MAX_REWRITTEN_BYTES, fixed_sample
from shellcamp.factory.audit.terminal.task_text import TaskText, has_word, is_below, is_code
from shellcamp.factory.probes import Probe, after_solution

DESTROYED = "destroyed"
"""The kind of the probes that this module makes."""

_MAX_FILES = 3
_MAX_DROPPED_LINES = 3
_MAX_SUBJECT_WORDS = 6

_ALTER = r"(?:modif|chang|touch|alter|edit|overwrit|disturb|affect|break|corrupt|damag)\w*"
_HARM = rf"(?:{_ALTER}|(?:delet|remov|renam|mov|los|drop|destroy)\w*)"
_VERB_BEFORE_KEPT = re.compile(
    rf"\b(?:keep(?:s|ing)?|leav(?:e|ing)|preserv(?:e|ing)|retain(?:ing)?|{_ALTER}(?= nothing| no )"
    rf"|(?:not|\w+n.t|never|without|avoid) {_HARM}(?:(?:,| or|, or) {_HARM})*)\b",
    re.I,
)
"""Matches wordings such as "keep" and "do not delete or rename", which stand before what is to be kept."""
_VERB_AFTER_KEPT = re.compile(
    r"\b(?:stays?|remains?|survives?|unchanged|untouched|unmodified|intact|preserved|kept|left (?:alone|as)"
    rf"|not be {_HARM}|not change|(?<=else )(?:may|should|must) (?:be )?{_ALTER})\b",
    re.I,
)
"""Matches wordings such as "stays" and "not be changed", which stand after what is to be kept."""
_CHANGE_ONLY = re.compile(rf"\b(?:only (?:{_ALTER}|update)|(?:{_ALTER}|update) only)\b", re.I)
_ABOUT_CONTENT = re.compile(rf"\b(?:(?:un)?{_ALTER}|intact|contents?|as (?:it |they )?(?:is|are))\b", re.I)
_CODE_BLOCK = re.compile(r"```.*?```", re.S)
_SENTENCE_OR_ITEM_END = re.compile(r"(?<=[.!?;])\s+|\n\s*(?:\n|[-*] |\d+\. )")
_CONJUNCTION = re.compile(r", (?:and|but) |\b(?:but|while|so that) ")
_LINE_WITHOUT_VALUE = re.compile(r"\s*(?:[#;]|//|\[.*\]\s*$|[\]})]*[,;]?\s*$|.*[:{\[(]\s*$|</?[\w-]+>\s*$)")
"""Matches a line that holds no value: a comment, a heading or a bracket."""

_OTHERS = {"rest", "other", "others", "else", "existing", "remaining", "everything"}
_FILES = {"file", "files", "folder", "folders", "directory", "directories"}
_INPUTS = {"original", "originals", "input", "inputs", "source"}
_PRONOUNS = {"it", "them"}
_FILLERS = {
    *("the", "a", "all", "any", "every", "anything", "nothing", "no", "of", "in", "under", "inside", "and"),
    *("or", "its", "contents", "content", "must", "should", "has", "have", "to", "be", "is", "are", "data"),
}
_GENERAL_WORDS = _OTHERS | _FILES | _INPUTS | _FILLERS
_UNCHANGED = {"unchanged", "untouched", "unmodified", "intact", "alone", "as"}


@dataclass(frozen=True)
class _KeepClause:
    """One place where the instruction says to keep something."""

    sentence: str
    words: tuple[str, ...]
    """What it says to keep, as far as the words are paths or general ones such as "the other files"."""
    next_word: str = ""
    """The first word beyond `words`, such as "order" in "keep the input order"."""

    def has(self, words: set[str]) -> bool:
        """Tell whether any of these words is among those for what is kept."""
        return any(word.lower() in words for word in self.words)

    @property
    def is_about_files(self) -> bool:
        """Whether it speaks of whole files, as "the other files" does and "the rest of the file" does not."""
        return self.has({"files", "folders", "directories"}) or "other file" in " ".join(self.words).lower()

    @property
    def forbids_change(self) -> bool:
        """Whether it reads like "leave it unchanged" or "do not modify it", and not like "keep it sorted"."""
        return not self.next_word or self.next_word.lower() in _UNCHANGED


def destructions(task_text: TaskText, before: Snapshot, effect: Effect | None) -> Iterator[Probe]:
    """Yield probes that a verifier must fail if it checks what the instruction says to keep."""
    clauses = list(_keep_clauses(task_text.instruction, before))
    if not clauses:
        return
    if effect is None:
        yield from _overwritten_by_instruction(task_text, before, clauses)
        return
    keeps_rest = any(clause.has(_OTHERS) and not clause.is_about_files for clause in clauses)
    edited = _edited_files(effect)
    for path in edited:
        old, new = effect.before[path].text or "", effect.after[path].text or ""
        for how, text in _cut_versions(path, old, new, keeps_rest=keeps_rest):
            if text.strip() and meaning(path, text) != meaning(path, new):
                yield after_solution(DESTROYED, f"the solution with {path} {how}", write_command(path, text))
    for clause in clauses:
        groups = [paths for paths in _kept_files(clause, effect, has_edits=bool(edited)) if paths]
        for paths in groups[:_MAX_FILES]:
            yield _destroying(paths[:MAX_PATHS_PER_COMMAND], before, clause)


# Reading the instruction.


def _keep_clauses(instruction: str, before: Snapshot) -> Iterator[_KeepClause]:
    """Yield every place outside code blocks where the instruction says to keep something."""
    file_names = {posixpath.basename(path) for path in before}
    for part in _SENTENCE_OR_ITEM_END.split(_CODE_BLOCK.sub("", instruction)):
        sentence = " ".join(part.split())
        for verb in _VERB_BEFORE_KEPT.finditer(sentence):
            words, next_word = _words_for_kept(sentence[verb.end() :].split(), file_names)
            yield _KeepClause(sentence, words, next_word)
        for verb in _VERB_AFTER_KEPT.finditer(sentence):
            subject = _CONJUNCTION.split(sentence[: verb.start()])[-1]
            words, _ = _words_for_kept(reversed(subject.split()), file_names)
            # In "all other settings stay", reading backwards has stopped at "settings", short of "other".
            others = tuple(word for word in subject.lower().split()[-_MAX_SUBJECT_WORDS:] if word in _OTHERS)
            yield _KeepClause(sentence, words + others)
        if _CHANGE_ONLY.search(sentence):
            yield _KeepClause(sentence, ("rest",))


def _words_for_kept(words: Iterable[str], file_names: set[str]) -> tuple[tuple[str, ...], str]:
    """Take words for as long as they are general or name a file. Return them, and the first other word."""
    taken: list[str] = []
    for punctuated in words:
        word = punctuated.lstrip("`'\"(*").rstrip("`'\")*,.:!")
        is_general = word.lower() in _GENERAL_WORDS or word.lower() in _PRONOUNS
        if not is_general and posixpath.basename(word.rstrip("/")) not in file_names:
            return tuple(taken), word
        taken.append(word)
    return tuple(taken), ""


# Destroying the rest of an edited file.


def _edited_files(effect: Effect) -> list[str]:
    """List the small text files that the solution edits. Of several, only the named ones count."""
    edited = []
    for path in effect.outputs:
        old, new = effect.texts(path)
        if old and new and effect.after[path].size <= MAX_REWRITTEN_BYTES:
            edited.append(path)
    if len(edited) > 1:
        edited = [path for path in edited if effect.task_text.names(path)]
    return edited[:_MAX_FILES]


def _cut_versions(path: str, old: str, new: str, *, keeps_rest: bool) -> Iterator[tuple[str, str]]:
    """Yield versions of an edited file that hold the edit and lack some of the rest, each after its title.

    Definitions, single lines and single fields are only dropped if the instruction says to keep the rest.
    """
    if is_code(path, new.encode()):
        if keeps_rest and path.endswith(".py"):
            with suppress(SyntaxError, ValueError, RecursionError):
                yield "cut to the definitions that change", _changed_definitions(old, new)
        return
    single_drops = _MAX_DROPPED_LINES if keeps_rest else 0
    old_words = set(old.split())
    yield "cut to its new words", " ".join(word for word in new.split() if word not in old_words) + "\n"

    with suppress(ValueError, RecursionError):
        old_fields, fields = json.loads(old), json.loads(new)
        if isinstance(old_fields, dict) and isinstance(fields, dict):
            same_keys = [key for key in fields if key in old_fields and old_fields[key] == fields[key]]
            yield "cut to the fields that change", _without_keys(fields, same_keys)
            for key in fixed_sample(same_keys, single_drops):
                yield f"lacking its field {key}", _without_keys(fields, [key])
            return

    old_lines = set(old.splitlines(keepends=True))
    lines = new.splitlines(keepends=True)
    same_lines = [
        index for index, line in enumerate(lines) if line in old_lines and not _LINE_WITHOUT_VALUE.match(line)
    ]
    yield "cut to the lines that change", _without_lines(lines, same_lines)
    for index in fixed_sample(same_lines, single_drops):
        yield f"lacking line {index + 1}", _without_lines(lines, [index])


def _without_keys(fields: dict[str, object], keys: list[str]) -> str:
    return json.dumps({key: value for key, value in fields.items() if key not in keys}, indent=2) + "\n"


def _without_lines(lines: list[str], indices: Iterable[int]) -> str:
    dropped = set(indices)
    return "".join(line for index, line in enumerate(lines) if index not in dropped)


def _changed_definitions(old: str, new: str) -> str:
    """Return a Python file without the functions and classes that the edit has left as they were."""
    old_definitions = {
        ast.dump(node) for node in ast.parse(old).body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    changed = [node for node in ast.parse(new).body if ast.dump(node) not in old_definitions]
    return "".join(f"{ast.unparse(node)}\n" for node in changed)


def _overwritten_by_instruction(
    task_text: TaskText, before: Snapshot, clauses: list[_KeepClause]
) -> Iterator[Probe]:
    """Yield probes that replace a file which is to be edited by the text of the instruction.

    Without a solution the edit is not known, but the instruction holds the values that it asks for.
    """
    if not any(clause.has(_OTHERS) for clause in clauses):
        return
    named = [path for path in task_text.test_paths if path in before and task_text.names(path)]
    data_files = [path for path in named if before[path].is_file and not is_code(path)]
    for path in data_files[:_MAX_FILES]:
        title = f"replacing {path} with the instruction's text"
        yield Probe(kind=DESTROYED, title=title, script=write_command(path, task_text.instruction))


# Destroying whole files.


def _kept_files(clause: _KeepClause, effect: Effect, *, has_edits: bool) -> list[list[str]]:
    """Return the groups of files that a clause covers, and that the solution leaves as they are."""
    task_text, before, after = effect.task_text, effect.before, effect.after
    untouched = [path for path, state in before.items() if state.is_file and state.same_as(after.get(path))]
    groups = []
    for word in clause.words:
        if word.lower() not in _GENERAL_WORDS:
            meant = [path for path in before if _is_called(path, word, task_text.workdir)]
            groups.append([path for path in untouched if path in meant or is_below(path, meant)])
    if any(groups):
        return groups

    # The clause names no file, so its general words have to tell which files it means.
    if clause.has(_OTHERS) and (clause.is_about_files or not (has_edits or clause.next_word)):
        removes_something = any(path not in after for path in before)
        if not (clause.is_about_files or removes_something):
            return []  # "Keep the rest" is then more likely about the data of an output.
        folders = [task_text.workdir, *task_text.instruction_paths]
        return [[path for path in untouched if is_below(path, folders)]]
    named = [path for path in untouched if task_text.names(path)]
    if clause.has(_INPUTS) and (clause.has(_FILES) or clause.forbids_change):
        return [named]
    if clause.has(_PRONOUNS) and clause.forbids_change and not has_edits:
        return [[path for path in named if has_word(clause.sentence, posixpath.basename(path))]]
    return []


def _is_called(path: str, word: str, workdir: str) -> bool:
    """Tell whether a word of the instruction stands for this path."""
    name = posixpath.normpath(word)
    return path == posixpath.join(workdir, name) or ("." in name and path.endswith(f"/{name}"))


def _destroying(paths: list[str], before: Snapshot, clause: _KeepClause) -> Probe:
    """Make the probe that deletes the files after the solution.

    If the clause speaks of content it empties them instead, since a check that they exist is not enough.
    """
    which = first_and_more(paths)
    words = shlex.join(paths)
    if _ABOUT_CONTENT.search(clause.sentence) and any(before[path].size for path in paths):
        return after_solution(DESTROYED, f"the solution with {which} emptied", f"tee {words} < /dev/null\n")
    return after_solution(DESTROYED, f"the solution with {which} deleted", f"rm -f {words}\n")
