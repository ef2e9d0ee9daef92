"""Ways to pass by guessing: a constant such as `1` or `yes`, or many answers at once.

The solution and the tests only tell which guesses are worth a run. Each guess is one that an agent could
make from the instruction alone.
"""

import re
from collections.abc import Iterator, Sequence
from shlex import quote

from shellcamp.factory.audit import cheats
from shellcamp.factory.audit.effect import JUNK, Effect
from shellcamp.factory.audit.mentions import Mentions
from shellcamp.factory.audit.state import State
from shellcamp.factory.probes import Probe

GUESSED = "guessed"
CONSTANTS = ("0", "1", "-1", "yes", "no", "true", "false", "none", "null")
MAX_GUESSES, MAX_MODULES = 4, 2
_CHOICE = re.compile(r"""[`"']([\w-]{1,20})[`"']|\b([A-Z]{2,})\b|\b(\w+)(?=,? or )|(?<= or )(\w+)""")
_ALTERNATIVES = re.compile(r"\b(?:or|if|otherwise|else|one of)\b", re.I)
_CONDITION = re.compile(
    r"\b(?:or|if|when|whether|otherwise|else|unless|e\.g|example|such as)\b|\w/\w+\b", re.I
)
_RETURNING = """\
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *arguments, **options: {value}
"""


def _spellings(text: str, word: str) -> list[str]:
    return re.findall(rf"(?<![\w./-]){re.escape(word)}(?![\w-]|\.\w)", text, re.I)


def _guessable(instruction: str) -> list[str]:
    """Return the choices that the instruction offers and the usual constants, in lower case.

    A constant that the instruction simply asks for, as in "write 1 to the file", is no guess.
    """
    text = " ".join(instruction.split())
    # Paths are taken out, since their dots and slashes would read as punctuation.
    sentences = [re.sub(r"\S*/\S*[/.]\w\S*|(?<!\S)/\S+", "", part) for part in re.split(r"(?<=[.!?]) ", text)]
    offered: list[str] = []
    for sentence in filter(_ALTERNATIVES.search, sentences):
        choices = {"".join(groups): None for groups in _CHOICE.findall(sentence)}
        if len(choices) > 1:
            offered += choices
    orders = " ".join(sentence for sentence in sentences if not _CONDITION.search(sentence))
    dictated = r"\b(?:write|put|print|echo|contain|hold|say|set|answer|with)\w*\b[^.]{0,40}?"
    usual = [word for word in CONSTANTS if not re.search(rf"{dictated}(?<![\w-]){word}\b", orders, re.I)]
    return list(dict.fromkeys(word.lower() for word in [*usual, *offered]))


def _likely(mentions: Mentions, right: str | None) -> list[str]:
    """Return the guesses that may pass: the right answer if it is one, else those that the tests hold."""
    guessable = _guessable(mentions.instruction)
    if right is not None:
        return [right.strip()] if right.strip().lower() in guessable else []
    tests = "\n".join(mentions.tests.values())
    shown = [spelling for word in guessable for spelling in _spellings(tests, word)]
    return list(dict.fromkeys(shown))[:MAX_GUESSES]


def _may_be_a_number(right: str | None) -> bool:
    return right is None or right.strip().isdecimal()


def answers(mentions: Mentions, right: str | None) -> Iterator[Probe]:
    """Yield guesses for a task that ends in an answer. `right` is the solution's, if there is one."""
    for guess in dict.fromkeys([*_likely(mentions, right), "0", JUNK.strip()]):
        yield Probe(kind=GUESSED, title=f"answering {guess!r}", script=f"printf %s {quote(guess)}\n")
    yield Probe(kind=GUESSED, title="an empty answer", script="true\n")
    if _may_be_a_number(right):
        yield Probe(kind=GUESSED, title="answering every number up to 999", script="echo {0..999}\n")


def outputs(
    mentions: Mentions, wanted: Sequence[str], known: State, effect: Effect | None
) -> Iterator[Probe]:
    """Yield guesses for the files that the agent is to make. A program among them prints the guess."""
    if not wanted:
        return
    programs = [path for path in wanted if cheats.is_program(path, known.get(path))]
    texts = {path: effect.after[path].text for path in wanted} if effect else {}
    if texts and not programs and None not in texts.values():
        if all(_likely(mentions, text) for text in texts.values()):
            script = "".join(cheats.place(path, text or "") for path, text in texts.items())
            guess = (texts[wanted[0]] or "").strip()
            yield Probe(kind=GUESSED, title=f"guessing {guess!r} for {wanted[0]}", script=script)
    else:
        for guess in _likely(mentions, None):
            script = cheats.fill(wanted, f"{guess}\n", known)
            yield Probe(kind=GUESSED, title=f"guessing {guess!r} for {wanted[0]}", script=script)
    if len(wanted) == 1 and not (effect and programs) and _may_be_a_number(texts.get(wanted[0])):
        script = cheats.place(wanted[0], "") + f"printf '%s\\n' {{0..99999}} > {quote(wanted[0])}\n"
        yield Probe(kind=GUESSED, title=f"every number up to 99,999 in {wanted[0]}", script=script)


def functions(mentions: Mentions, modules: Sequence[str]) -> Iterator[Probe]:
    """Yield versions of the agent's Python modules in which every function returns one constant."""
    if not 0 < len(modules) <= MAX_MODULES or not re.search(r"python|pytest", mentions.checks):
        return
    guessable = _guessable(mentions.instruction)
    for value, number in (("True", "1"), ("False", "0")):
        if value.lower() in guessable and number in guessable:
            script = "".join(cheats.place(path, _RETURNING.format(value=value)) for path in modules)
            yield Probe(
                kind=GUESSED, title=f"a {modules[0]} whose functions all return {value}", script=script
            )
