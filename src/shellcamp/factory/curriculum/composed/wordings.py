"""Read the ways to word a request, deal them out to the splits, and draw one text from a wording.

A wording is a line such as `<delete> [the file|] {file}`. One of the alternatives in square brackets is
drawn, `<delete>` stands for a shared list of synonyms, and `{file}` is a slot that `slots/` fills later.
"""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shellcamp.core.seeds import derive_seed

Form = Literal["order", "noun", "question", "sentence", "fragment"]
"""The grammar of a wording, which decides the frames that fit around it."""
IT = "{it}"
"""In a frame or in the wording of a part, this stands for the text that is wrapped."""

_ALWAYS_TRAINED = 2
_INNERMOST_ALTERNATIVES = re.compile(r"\[([^\[\]]*)\]")
_SYNONYM = re.compile(r"<([a-z-]+)>")


@dataclass(frozen=True)
class Wording:
    """One way to ask for an operation."""

    text: str
    form: Form
    split: str = "train"
    """The only split whose tasks may have this wording. Those of `train` also serve new compositions."""


def form_of(line: str) -> Form:
    """Tell a wording's form from how it starts and ends."""
    if line.startswith("- "):
        return "fragment"
    if line.endswith((".", "!")) or (line.endswith("?") and (line[0].isupper() or ". " in line)):
        return "sentence"
    if line.endswith("?"):
        return "question"
    return "noun" if line.startswith(("the ", IT)) else "order"


def read_wordings(text: str) -> tuple[Wording, ...]:
    """Read one wording from each line, and hold one out for `dev` and one for `test`.

    The first two lines are the plainest, and are always trained on. Among the rest a hash decides.
    """
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    ranked = sorted(lines[_ALWAYS_TRAINED:], key=lambda line: derive_seed("wording", line))
    splits = dict(zip(ranked, ("dev", "test"), strict=False))
    return tuple(Wording(line.removeprefix("- "), form_of(line), splits.get(line, "train")) for line in lines)


def expand(text: str, rng: random.Random, synonyms: Mapping[str, Sequence[str]]) -> str:
    """Choose among a text's synonyms and alternatives. Its slots stay as they are."""
    while _SYNONYM.search(text):
        text = _SYNONYM.sub(lambda match: rng.choice(synonyms[match[1]]), text)
    while _INNERMOST_ALTERNATIVES.search(text):
        text = _INNERMOST_ALTERNATIVES.sub(lambda match: rng.choice(match[1].split("|")), text)
    return tidy(text)


def tidy(text: str) -> str:
    """Remove the spaces and commas that an empty alternative or an unsaid slot has left behind."""
    text = re.sub(r" {2,}", " ", text)
    text = re.sub(r" (?=[,?:;](?:\s|$)|\.$|\. [A-Z])", "", text)
    return re.sub(r"(?<=[a-z]),(?=, |[.?](?:\s|$)|$)", "", text).strip()


def capitalised(text: str) -> str:
    """Give a text a capital first letter, and leave the rest alone."""
    return text[:1].upper() + text[1:]
