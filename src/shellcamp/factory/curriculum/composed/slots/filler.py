"""Fill the slots of an operation's texts, such as `{log}` and `{log.level}`.

A slot's name says what it holds, and a digit after it gives a second of the same type. A slot is made when a
text first names it. So is each of its *parts*, and making a part shapes the slot to suit it: `{text.word}`
plants a word in the file's lines. Once all texts are filled, `finish` adds the slots' files to the scene.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from shellcamp.factory.curriculum.composed.scene import Phrase, Scene
from shellcamp.factory.curriculum.composed.wordings import capitalised

SLOT = re.compile(r"\{(?P<name>(?P<type>[a-z]+)\d?)(?:\.(?P<part>[a-z_0-9]+))?\}")
"""Matches what may be a slot. Braces around an unknown name belong to the command, as in `awk '{print}'`."""
_SLOT_WITH_SPACE = re.compile(rf"(?P<space> ?){SLOT.pattern}")
_NAMES_THE_THING = re.compile(
    r"\b(file|folder|dir|directory|subfolder|subdirectory|named|called|the|my|our|its|as|script|archive|log"
    r"|tarball|config|table|list|link|symlink|program|repo|repository|user|group|process|variable|branch"
    r"|tag|path|name|of the)$",
    re.I,
)
"""Matches the end of a text after which "the file a.txt" would say too much, and "a.txt" is enough."""
_NAMED_AFTERWARDS = re.compile(
    r"'s\b|/| (file|folder|dir|directory|process(es)?|instances?|variable|branch|user|group)\b"
)
_JOINS_NEXT = re.compile(r"""(?:[\w/=*}]|(?<!\S)["'`])\Z""")
_JOINS_PREVIOUS = re.compile(r"""[\w/=*{]|\.\w|["`]|'(?!s\b)""")
"""These match the text before and after a slot that is part of a longer word, as in `{key}={n}`."""
_ARTICLE = re.compile(r"(the|this|my|column|field) ")


@dataclass(frozen=True)
class SlotContext:
    """What a slot has to know of the texts in which it stands."""

    request: str
    """The wording, with its slots unfilled."""
    is_only_path: bool = False
    """Whether the request names no other path, so that "a.txt in src" cannot be misread."""
    may_have_spaces: bool = False
    """Whether the slot is a whole word in every command, so that quotes can go around it."""
    is_one_of_many: bool = False
    """Whether other steps work in the same scene, so that the slot must not be the working or home folder."""
    is_saved: bool = False
    """Whether the output goes to a file, which must not land in a folder that the command reads."""
    changes_files: bool = False
    """Whether the task changes something, so that the request has to say where."""


class Slot:
    """The base of all that can fill a slot. A subclass sets `whole`, and has its parts as attributes."""

    is_path = False
    """Whether the slot is a file or a folder."""
    is_searched = False
    """Whether the solution reads all that lies in it. Such a slot is made first, so others keep out of it."""
    whole: Phrase

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        self.scene = scene
        self.context = context

    def finish(self) -> None:
        """Add the slot's files and commands to the scene."""


class FixedSlot(Slot):
    """A slot whose phrase is given."""

    def __init__(self, phrase: Phrase) -> None:
        self.whole = phrase


SlotTypes = Mapping[str, type[Slot]]


class SlotFiller:
    """The slots of one command and its request."""

    def __init__(
        self,
        scene: Scene,
        types: SlotTypes,
        picks: Mapping[str, str | tuple[str, ...]],
        context: Callable[[str], SlotContext],
    ) -> None:
        """`picks` are the operation's own slots, and `context` gives the context of a slot by its name."""
        self._scene = scene
        self._types = types
        self._picks = picks
        self._context = context
        self.slots: dict[str, Slot] = {}

    def make(self, texts: Iterable[str]) -> None:
        """Make all slots and parts that these texts name."""
        matches = [match for text in texts for match in SLOT.finditer(text)]
        for match in sorted(matches, key=lambda match: not self._types.get(match["type"], Slot).is_searched):
            self.phrase(match)

    def phrase(self, match: re.Match[str]) -> Phrase | None:
        """Return the phrase for a match of `SLOT`, or None if the name in the braces is no slot."""
        name = match["name"]
        if name not in self.slots:
            if name in self._picks:
                self.slots[name] = FixedSlot(self._pick(self._picks[name]))
            elif match["type"] in self._types:
                self.slots[name] = self._types[match["type"]](self._scene, self._context(name))
            else:
                return None
        value = getattr(self.slots[name], match["part"] or "whole")
        return value if isinstance(value, Phrase) else Phrase(str(value), str(value))

    def _pick(self, choices: str | tuple[str, ...]) -> Phrase:
        if isinstance(choices, str):
            low, high = map(int, choices.split(".."))
            return number_phrase(self._scene, self._scene.randint(low, high))
        said, arrow, shell = self._scene.choice(choices).partition(" => ")
        return Phrase(self.shell(shell if arrow else said), self.said(self._scene.wording(said)))

    def shell(self, text: str) -> str:
        """Fill the slots of a command. A slot that is empty takes the space before it along."""

        def fill(match: re.Match[str]) -> str:
            phrase = self.phrase(match)
            if phrase is None:
                return match[0]
            ends_word = text[match.end() : match.end() + 1] in ("", " ", "\n", ")")
            return match["space"] + phrase.shell if phrase.shell or not ends_word else ""

        return _SLOT_WITH_SPACE.sub(fill, text)

    def said(self, text: str) -> str:
        """Fill the slots of a wording."""

        def fill(match: re.Match[str]) -> str:
            phrase = self.phrase(match)
            if phrase is None:
                return match[0]
            if _JOINS_NEXT.search(text, 0, match.start()) or _JOINS_PREVIOUS.match(text, match.end()):
                return _plain(phrase)
            before = text[: match.start()].rstrip()
            if _NAMES_THE_THING.search(before) or _NAMED_AFTERWARDS.match(text, match.end()):
                return phrase.bare or phrase.said
            starts_sentence = before.endswith((".", "?")) or (not before and text.endswith("."))
            return (
                capitalised(phrase.said) if starts_sentence and _ARTICLE.match(phrase.said) else phrase.said
            )

        return SLOT.sub(fill, text)

    def finish(self) -> None:
        """Add the files of all slots to the scene."""
        for slot in dict.fromkeys(self.slots.values()):
            slot.finish()


def _plain(phrase: Phrase) -> str:
    """Return a phrase as it stands inside a longer word: without quotes, and a number in digits."""
    text = phrase.bare or phrase.said
    if phrase.shell.isdigit() and text in _NUMBER_WORDS.split():
        return phrase.shell
    is_quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "\"'`"
    return text[1:-1] if is_quoted and " " not in text else text


_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_ORDINAL_WORDS = "zeroth first second third fourth fifth sixth seventh eighth ninth tenth"


def number_phrase(scene: Scene, number: int) -> Phrase:
    """Make the phrase for a number, which a request sometimes spells out."""
    words = _NUMBER_WORDS.split()
    spelled = 1 < number < len(words) and scene.chance(0.15)
    return Phrase(str(number), words[number] if spelled else str(number))


def ordinal(scene: Scene, number: int) -> str:
    """Write a number as "third" or "3rd"."""
    words = _ORDINAL_WORDS.split()
    if number < len(words) and scene.chance(0.7):
        return words[number]
    suffix = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"
