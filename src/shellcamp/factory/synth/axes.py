"""Draw what each terminal task is to be about.

An axis is one way in which tasks differ, such as their domain or their language. axes.toml lists the values
of each. A brief is one seeded draw along every axis.
"""

import random
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.seeds import derive_seed
from shellcamp.core.task import Record


class Brief(Record):
    """What the model is told to write about: a value of each axis, and skills and a persona of its domain."""

    domain: str
    skills: tuple[str, ...]
    persona: str
    language: str
    complexity: str
    fixture: str
    verifier: str

    def as_prompt(self) -> str:
        """Return the brief as the model reads it, with one line for each field."""
        told = {axis: values[getattr(self, axis)]["text"] for axis, values in axes().items()}
        told |= {"skills": "; ".join(self.skills), "persona": self.persona}
        return "\n".join(f"{axis}: {told[axis]}" for axis in Brief.model_fields)


@cache
def axes() -> dict[str, dict[str, dict[str, Any]]]:
    """Return the content of axes.toml, by axis and then by value."""
    return tomllib.loads(files(__package__).joinpath("axes.toml").read_text(encoding="utf-8"))


def choose(options: Iterable[str]) -> dict[str, list[str]]:
    """Read options of the form `AXIS=VALUE,VALUE`, in any letter case. Return each axis's chosen values."""
    chosen: dict[str, set[str]] = {}
    for option in options:
        axis, _, text = (part.strip().lower() for part in option.partition("="))
        if axis not in axes():
            raise InputError(f"--axis {option!r}: write it as AXIS=VALUE; {suggest(axis, axes())}")
        for spelling in text.split(","):
            value = "_".join(spelling.replace("-", " ").split())
            if value not in axes()[axis]:
                raise InputError(f"--axis {option!r}: no such {axis}; {suggest(value, axes()[axis])}")
            chosen.setdefault(axis, set()).add(value)
    return {axis: sorted(values) for axis, values in sorted(chosen.items())}


def draw(seed: int, index: int, chosen: Mapping[str, Sequence[str]]) -> Brief:
    """Draw the brief of the task with this index. An axis in `chosen` takes only the values given there.

    Each axis has a generator of its own, so narrowing one leaves the draws of the others as they are.
    """

    def generator(axis: str) -> random.Random:
        return random.Random(derive_seed("synth", seed, index, axis))

    drawn = {}
    for axis, values in axes().items():
        names = chosen.get(axis) or list(values)
        weights = [values[name].get("weight", 1) for name in names]
        drawn[axis] = generator(axis).choices(names, weights)[0]
    domain = axes()["domain"][drawn["domain"]]
    skill_count = axes()["complexity"][drawn["complexity"]]["skills"]
    skills = generator("skills").sample(domain["skills"], skill_count)
    return Brief(**drawn, skills=tuple(skills), persona=generator("persona").choice(domain["personas"]))
