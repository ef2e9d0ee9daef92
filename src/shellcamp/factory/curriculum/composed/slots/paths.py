"""The slots that hold a path: where it lies, what it is called, and how a request names it."""

import posixpath
from functools import cached_property

from shellcamp.factory.curriculum.composed.scene import Phrase, Scene, in_shell
from shellcamp.factory.curriculum.composed.slots.filler import Slot, SlotContext


class PathSlot(Slot):
    """The base of the slots that are a path. Unless a subclass makes it, nothing is there."""

    is_path = True
    nouns: tuple[str, ...] = ()
    """What a request may call the thing, as in "the file a.txt"."""
    extensions: tuple[str, ...] = ("",)
    stems = "stems"
    """The list of the vocabulary from which names come."""
    usual_parent = ""

    def __init__(self, scene: Scene, context: SlotContext, written: str = "") -> None:
        super().__init__(scene, context)
        self.written = written or self._draw_path()
        """The path as the solution writes it."""
        self._head, self._name = posixpath.split(self.written)
        self._is_said_apart = False
        self.whole = self._phrase()

    def _draw_name(self) -> str:
        stem = self.scene.stem(self.stems)
        if self.context.may_have_spaces and self.scene.chance(0.03):
            stem = f"{self.scene.word('qualifiers')} {stem}"
        return stem + self.scene.choice(self.extensions)

    def _draw_path(self) -> str:
        return self.scene.parent(self.usual_parent) + self._draw_name()

    def _phrase(self) -> Phrase:
        scene = self.scene
        bare = scene.named(self.written)
        if self.context.is_only_path and self._head not in (".", "/") and scene.chance(0.16):
            self._is_said_apart = True
            places = {"": "[the current|this] <folder>", "~": "[my|the] home <folder>"}
            folder = scene.named(self._head)
            place = scene.wording(places.get(self._head, f"[{folder}|{folder}|the {folder} <folder>]"))
            bare = f"{scene.named(self._name)} in {place}"
        said = bare
        if self.nouns and scene.chance(0.25):
            noun = scene.choice(self.nouns)
            comes_last = not self._is_said_apart and scene.chance(0.3)
            said = f"the {bare} {noun}" if comes_last else f"the {noun} {bare}"
        return Phrase(in_shell(self.written), said, bare)

    def _part_of_name(self, text: str) -> Phrase:
        return Phrase(in_shell(text), self.scene.named(text))

    def _beside(self, name: str) -> Phrase:
        """Make the phrase for another path in the same folder."""
        path = posixpath.join(self._head, name)
        self.scene.watch(path)
        return Phrase(in_shell(path), self.scene.named(name if self._is_said_apart else path))

    @cached_property
    def path(self) -> Phrase:
        """The whole path, with no word around it."""
        return self._part_of_name(self.written)

    @cached_property
    def raw(self) -> str:
        """The whole path without quotes, to which a wording can add a suffix."""
        return self.written

    @cached_property
    def name(self) -> Phrase:
        """The last part of the path."""
        return self._part_of_name(self._name)

    @cached_property
    def stem(self) -> Phrase:
        """The path without its extensions."""
        return self._beside(self._name.partition(".")[0])

    @cached_property
    def sibling(self) -> Phrase:
        """A free path in the same folder, with the same extension."""
        _, dot, extension = self._name.partition(".")
        return self._beside(self.scene.stem(self.stems) + dot + extension)

    @cached_property
    def absolute(self) -> Phrase:
        """The path from the root."""
        return self._part_of_name(self.scene.absolute(self.written))

    def finish(self) -> None:
        self.scene.watch(self.written)


def path_type(*extensions: str, stems: str = "stems") -> type[PathSlot]:
    """Make the type of slot for a path that does not exist yet, and has one of these extensions."""
    return type("NewPath", (PathSlot,), {"extensions": extensions, "stems": stems})
