"""Make a whole request of a wording: terse or chatty, as an order, a question, several sentences or a list.

A *frame* is a text that goes around a wording, such as "could you {it}?". The frames are in
`data/frames.toml`. All splits share them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from shellcamp.factory.curriculum.composed.catalogue import SINGLE_VALUES, catalogue
from shellcamp.factory.curriculum.composed.scene import Scene
from shellcamp.factory.curriculum.composed.wordings import IT, Wording, capitalised

_LISTS = ("rows", "paths", "ranking")
_STARTS_WITH_PLACE = re.compile(r"(in|on|from|for|among|of|with|using|inside|under|according) ")
"""Matches an order such as "in a.txt, delete the last line", before which "could you" cannot stand."""


def _sentence(text: str) -> str:
    return capitalised(text) + ("" if text.endswith((".", "?", "!")) else ".")


@dataclass(frozen=True)
class Framer:
    """Draws frames with the randomness of one task's scene."""

    scene: Scene

    def frame(self, use: str, text: str) -> str:
        """Put a text into one of the frames for this use."""
        frames = catalogue().frames[use]
        if re.search(r"\b(me|I)\b", text):  # "I want to tell me" would make no sense.
            frames = [frame for frame in frames if not re.search(r"\b(I|me)\b.*\{it\}", frame)] or frames
        frame = self.scene.wording(self.scene.choice(frames))
        return frame.replace("{it.bare}", text.removeprefix("the ")).replace(IT, text)

    def wrapped(self, use: str, wording: Wording) -> Wording:
        """Add a further demand to a wording."""
        text = _sentence(wording.text) if use.endswith("sentence") else wording.text
        text = self.frame(use, text)
        return Wording(text, "sentence" if text.endswith(".") else "order")

    def framed(self, wording: Wording, prints: str) -> str:
        """Make a whole request of a wording, in one of the styles in which people write."""
        scene = self.scene
        text, form = wording.text, wording.form
        is_value = prints in SINGLE_VALUES
        if form == "noun":
            use = "value" if is_value else "list" if prints in _LISTS else "noun"
            text = self.frame(use, text)
            if scene.chance(0.2) and re.match(r"(show|print|display|list|get|find|tell|give)\b", text):
                form = "order"
        if form in ("order", "question") and not _STARTS_WITH_PLACE.match(text) and scene.chance(0.35):
            text = self.frame(form, text)
        extras = [("opening", 0.06), ("closing", 0.04), (f"{prints}_answer", 0.2)]
        uses = [use for use, share in extras if use in catalogue().frames and scene.chance(share)]
        if uses or form == "sentence" or (form != "fragment" and scene.chance(0.4)):
            text = _sentence(text)
        elif scene.chance(0.35):
            text = capitalised(text)
        elif scene.chance(0.3):
            text = text.removesuffix("?")
        for use in uses:
            text = self.frame(use, text)
        if scene.chance(0.06):  # Capitals inside a word stay, since they may be part of the task.
            text = re.sub(r"\b[A-Z](?=[a-z]|'[a-z]| [a-z])", lambda match: match[0].lower(), text, count=1)
        return text

    def joined(self, clauses: Sequence[str], *, may_be_list: bool) -> Wording:
        """Join orders into one request: as one sentence, as several, or as a list."""
        scene = self.scene
        roll = scene.random()
        if roll < (0.65 if len(clauses) <= 4 else 0.15):
            last = scene.choice((" and ", ", then ", " and then ", ", and "))
            return Wording(", ".join(clauses[:-1]) + last + clauses[-1], "order")
        if roll < 0.6 or not may_be_list or len(clauses) == 2:
            middle = [self.frame("next", clause) for clause in clauses[1:-1]]
            sentences = [clauses[0], *middle, self.frame("last" if middle else "next", clauses[-1])]
            return Wording(" ".join(map(_sentence, sentences)), "sentence")
        bullet = scene.choice(("{}. ", "{}. ", "{}) ", "- "))
        items = [bullet.format(number) + _sentence(clause) for number, clause in enumerate(clauses, 1)]
        return Wording(self.frame("steps", "\n" + "\n".join(items)).replace(" \n", "\n").strip(), "sentence")
