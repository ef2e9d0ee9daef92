"""Make probes that try to pass by guessing: a constant such as `1` or `yes`, or many answers at once.

The solution and the tests only tell which guesses are worth a run. Each guess is one that an agent could
make from the instruction alone.
"""

import re
from collections.abc import Iterator, Sequence
from shlex import quote

from shellcamp.factory.audit.terminal.cheats import CONSTANT_MODULE, create_command, is_program, stub_commands
from shellcamp.factory.audit.terminal.effect import JUNK, Effect, Snapshot
from shellcamp.factory.audit.terminal.task_text import TaskText
from shellcamp.factory.probes import Probe

_GUESSED = "guessed"
_USUAL_CONSTANTS = ("0", "1", "-1", "yes", "no", "true", "false", "none", "null")
_MAX_GUESSES = 4
_MAX_MODULES = 2

_SENTENCE_END = re.compile(r"(?<=[.!?]) ")
_PATH = re.compile(r"\S*/\S*[/.]\w\S*|(?<!\S)/\S+")
_OFFERS_ALTERNATIVES = re.compile(r"\b(?:or|if|otherwise|else|one of)\b", re.I)
_CHOICE = re.compile(r"""[`"']([\w-]{1,20})[`"']|\b([A-Z]{2,})\b|\b(\w+)(?=,? or )|(?<= or )(\w+)""")
"""Matches a word in quotes, in capitals, or on either side of "or"."""
_IS_CONDITIONAL = re.compile(
    r"\b(?:or|if|when|whether|otherwise|else|unless|e\.g|example|such as)\b|\w/\w+\b", re.I
)
_ORDER_TO_WRITE = r"\b(?:write|put|print|echo|contain|hold|say|set|answer|with)\w*\b[^.]{0,40}?"


def answers(task_text: TaskText, right: str | None) -> Iterator[Probe]:
    """Yield guesses for a task that ends in an answer. `right` is the solution's, if there is one."""
    for guess in dict.fromkeys([*_promising_guesses(task_text, right), "0", JUNK.strip()]):
        yield Probe(kind=_GUESSED, title=f"answering {guess!r}", script=f"printf %s {quote(guess)}\n")
    yield Probe(kind=_GUESSED, title="an empty answer", script="true\n")
    if _may_be_a_number(right):
        yield Probe(kind=_GUESSED, title="answering every number up to 999", script="echo {0..999}\n")


def outputs(
    task_text: TaskText, wanted: Sequence[str], known: Snapshot, effect: Effect | None
) -> Iterator[Probe]:
    """Yield guesses for the files that the agent is to make. A program among them prints the guess."""
    if not wanted:
        return
    first = wanted[0]
    has_programs = any(is_program(path, known.get(path)) for path in wanted)
    right = {path: effect.after[path].text for path in wanted} if effect else {}
    if right and not has_programs and None not in right.values():
        # The right content of every file is known, so it is tried if all of it could be guessed.
        if all(_promising_guesses(task_text, text) for text in right.values()):
            script = "".join(create_command(path, text or "") for path, text in right.items())
            guess = (right[first] or "").strip()
            yield Probe(kind=_GUESSED, title=f"guessing {guess!r} for {first}", script=script)
    else:
        for guess in _promising_guesses(task_text, None):
            script = stub_commands(wanted, f"{guess}\n", known)
            yield Probe(kind=_GUESSED, title=f"guessing {guess!r} for {first}", script=script)

    solution_makes_program = effect is not None and has_programs
    if len(wanted) == 1 and not solution_makes_program and _may_be_a_number(right.get(first)):
        count = "{ seq 0 99999 || printf '%s\\n' {0..99999}; }"  # bash takes a tenth of a second for it.
        script = create_command(first, "") + f"{count} > {quote(first)}\n"
        yield Probe(kind=_GUESSED, title=f"every number up to 99,999 in {first}", script=script)


def functions(task_text: TaskText, modules: Sequence[str]) -> Iterator[Probe]:
    """Yield versions of the agent's Python modules in which every function returns one constant."""
    if not 0 < len(modules) <= _MAX_MODULES or not task_text.tests_use_python:
        return
    guessable = guessable_words(task_text.instruction)
    for value, number in (("True", "1"), ("False", "0")):
        if value.lower() in guessable and number in guessable:
            script = "".join(create_command(path, CONSTANT_MODULE.format(value=value)) for path in modules)
            title = f"a {modules[0]} whose functions all return {value}"
            yield Probe(kind=_GUESSED, title=title, script=script)


def _promising_guesses(task_text: TaskText, right: str | None) -> list[str]:
    """Return the guesses that may pass.

    If the right answer is known, that is the answer itself, provided that it can be guessed. Otherwise it is
    the guessable words that the tests hold, spelled as they are there.
    """
    guessable = guessable_words(task_text.instruction)
    if right is not None:
        return [right.strip()] if right.strip().lower() in guessable else []
    tests = "\n".join(task_text.tests.values())
    spellings = []
    for word in guessable:
        spellings += re.findall(rf"(?<![\w./-]){re.escape(word)}(?![\w-]|\.\w)", tests, re.I)
    return list(dict.fromkeys(spellings))[:_MAX_GUESSES]


def guessable_words(instruction: str) -> list[str]:
    """Return the usual constants and the choices that the instruction offers, in lower case.

    A constant that the instruction simply asks for, as in "write 1 to the file", is no guess.
    """
    text = " ".join(instruction.split())
    # Paths are taken out, since their dots and slashes would read as punctuation.
    sentences = [_PATH.sub("", sentence) for sentence in _SENTENCE_END.split(text)]
    offered: list[str] = []
    for sentence in sentences:
        if _OFFERS_ALTERNATIVES.search(sentence):
            choices = dict.fromkeys("".join(groups) for groups in _CHOICE.findall(sentence))
            if len(choices) > 1:
                offered += choices
    orders = " ".join(sentence for sentence in sentences if not _IS_CONDITIONAL.search(sentence))
    constants = [
        word
        for word in _USUAL_CONSTANTS
        if not re.search(rf"{_ORDER_TO_WRITE}(?<![\w-]){word}\b", orders, re.I)
    ]
    return list(dict.fromkeys(word.lower() for word in [*constants, *offered]))


def _may_be_a_number(right: str | None) -> bool:
    """Tell whether the right answer is a whole number, or is not known."""
    return right is None or right.strip().isdecimal()
