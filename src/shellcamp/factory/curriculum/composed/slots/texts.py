"""The slots that hold one file of plain lines: texts, lists, numbers and small programs."""

import posixpath
from collections.abc import Callable, Iterable
from functools import cached_property

from shellcamp.factory.curriculum.case import lines
from shellcamp.factory.curriculum.composed.scene import Phrase, Scene, in_shell
from shellcamp.factory.curriculum.composed.slots.filler import Slot, SlotContext, number_phrase, ordinal
from shellcamp.factory.curriculum.composed.slots.paths import PathSlot, path_type


def sentence(scene: Scene) -> str:
    """Draw a short line of prose."""
    return f"{scene.word('subjects')} {scene.word('verbs')} {scene.word('objects')}"


def log_line(scene: Scene, level: str = "") -> str:
    """Draw a line of a log, without its time."""
    return f"{level or scene.choice(('INFO', 'INFO', 'DEBUG', 'NOTICE'))} {scene.word('events')}"


def line_for(scene: Scene, name: str) -> str:
    """Draw a line that suits a file of this name."""
    extension = name.rpartition(".")[2]
    if extension in ("log", "out", "err"):
        return f"{scene.randint(10, 23)}:{scene.randint(10, 59)} {log_line(scene)}"
    if extension in ("py", "js", "c", "h", "cpp", "java", "go", "rb", "php", "sh", "conf", "cfg", "ini"):
        return f"{scene.word('things')} = {scene.randint(2, 999)}"
    if extension == "csv":
        return f"{scene.word('people')},{scene.word('cities')},{scene.randint(2, 999)}"
    return sentence(scene)


def with_frequencies(scene: Scene, values: Iterable[str]) -> list[str]:
    """Repeat each value a different number of times, so that a ranking has no ties, and shuffle them."""
    values = list(values)
    counts = scene.sample(range(1, len(values) + 2), len(values))
    repeated = [value for value, count in zip(values, counts, strict=True) for _ in range(count)]
    scene.shuffle(repeated)
    return repeated


class FileSlot(PathSlot):
    """A text file of any kind. Its parts plant what an operation looks for."""

    nouns: tuple[str, ...] = ("file",)
    extensions: tuple[str, ...] = (
        *(".txt",) * 9,
        *(".log", ".log", ".md", ".csv", ".py", ".conf", ".dat", ".c", ".js", ".cfg", ".html", ".out", ""),
    )

    def __init__(self, scene: Scene, context: SlotContext, written: str = "") -> None:
        super().__init__(scene, context, written)
        self.lines = self._draw_lines()

    def _draw_lines(self) -> list[str]:
        return [line_for(self.scene, self._name) for _ in range(self.scene.randint(2, 4))]

    def finish(self) -> None:
        scene = self.scene
        scene.write(self.written, lines(self.lines))
        # A neighbour of the same type tells a command that names the file from one that takes them all.
        if not self.context.is_one_of_many:
            extension = posixpath.splitext(self._name)[1]
            scene.write(posixpath.join(self._head, scene.stem() + extension), f"{sentence(scene)}\n")

    def _some_lines(self, most: int = 0) -> list[int]:
        """Draw the indices of at least two lines, and never of all."""
        count = self.scene.randint(2, max(2, most or len(self.lines) * 2 // 3))
        return self.scene.sample(range(len(self.lines)), min(count, len(self.lines) - 1))

    def _plant(self, text: str, indices: Iterable[int]) -> None:
        """Put a text between the words of these lines."""
        for index in indices:
            words = self.lines[index].split(" ")
            words.insert(self.scene.randint(1, max(1, len(words) - 1)), text)
            self.lines[index] = " ".join(words)

    def _scatter(self, draw: Callable[[], str]) -> None:
        for index in self._some_lines():
            self._plant(draw(), [index])

    def _change(self, change: Callable[[str], str]) -> None:
        for index in self._some_lines():
            self.lines[index] = change(self.lines[index])

    def _insert(self, draw: Callable[[], str]) -> None:
        for _ in range(self.scene.randint(2, 9)):
            self.lines.insert(self.scene.randint(1, len(self.lines) - 1), draw())

    def _term(self) -> str:
        return self.scene.fresh(self.scene.choice(("terms", "terms", "terms", "fruits", "people")))


class TextSlot(FileSlot):
    """A longer text, for commands that select or change lines."""

    def _draw_lines(self) -> list[str]:
        return [line_for(self.scene, self._name) for _ in range(self.scene.randint(11, 20))]

    @cached_property
    def word(self) -> Phrase:
        """A word that several lines hold, one of them twice."""
        word = self._term()
        indices = self._some_lines()
        self._plant(word, [*indices, indices[0]])
        return self.scene.literal(word)

    @cached_property
    def other(self) -> Phrase:
        """A second word that several lines hold."""
        word = self._term()
        self._plant(word, self._some_lines())
        return self.scene.literal(word)

    @cached_property
    def phrase(self) -> Phrase:
        """A few words that several lines hold."""
        text = self.scene.word("phrases")
        self._plant(text, self._some_lines())
        self._plant(text.split()[0], self._some_lines(2))
        return self.scene.literal(text)

    @cached_property
    def once(self) -> Phrase:
        """A word that one line in the first half holds."""
        word = self._term()
        self._plant(word, [self.scene.randint(3, 5)])
        return self.scene.literal(word)

    @cached_property
    def later(self) -> Phrase:
        """A word that one line holds, which comes after that of `once`."""
        word = self._term()
        self._plant(word, [self.scene.randint(7, len(self.lines) - 2)])
        return self.scene.literal(word)

    @cached_property
    def start(self) -> Phrase:
        """A word with which several lines begin, and that others hold further in."""
        word = self._term()
        self._plant(word, self._some_lines(4))
        self._change(lambda line: f"{word} {line}")
        return self.scene.literal(word)

    @cached_property
    def end(self) -> Phrase:
        """A word with which several lines end, and that others hold further in."""
        word = self._term()
        self._plant(word, self._some_lines(4))
        self._change(lambda line: f"{line} {word}")
        return self.scene.literal(word)

    @cached_property
    def count(self) -> Phrase:
        """A number of lines that is less than the file has. The file grows to suit a large one."""
        count = self.scene.choice((*range(2, 11), 3, 5, 5, 10, 12, 15, 20, 25))
        self.lines += [line_for(self.scene, self._name) for _ in range(count + 2 - len(self.lines))]
        return number_phrase(self.scene, count)

    @cached_property
    def line(self) -> int:
        """The number of a line in the first half."""
        return self.scene.randint(2, 7)

    @cached_property
    def nth(self) -> Phrase:
        """The same line, as in "the third line"."""
        return Phrase(str(self.line), ordinal(self.scene, self.line))

    @cached_property
    def upto(self) -> int:
        """The number of a later line."""
        return self.scene.randint(self.line + 2, len(self.lines) - 1)

    @cached_property
    def long(self) -> None:
        """Make the file's length vary widely."""
        self.lines += self.scene.choices(self.lines, k=self.scene.randint(0, 50))

    @cached_property
    def cases(self) -> None:
        """Plant `word` in other letter cases too."""
        word = self.word.shell
        self._scatter(lambda: self.scene.choice((word.swapcase(), word.capitalize())))

    @cached_property
    def partial(self) -> None:
        """Plant `word` inside longer words too."""
        self._scatter(lambda: self.scene.choice(("{}s", "un{}", "{}2")).format(self.word.shell))

    @cached_property
    def blanks(self) -> None:
        """Add empty lines, two of them in a row."""
        self._insert(lambda: "")
        self.lines[2:2] = ["", ""]

    @cached_property
    def comments(self) -> None:
        """Add lines that start with #."""
        self._insert(lambda: f"# {sentence(self.scene)}")

    @cached_property
    def indents(self) -> None:
        """Indent some lines with spaces."""
        self._change(lambda line: " " * self.scene.choice((2, 4)) + line)

    @cached_property
    def trailing(self) -> None:
        """End some lines in spaces."""
        self._change(lambda line: line + " " * self.scene.randint(1, 3))

    @cached_property
    def gaps(self) -> None:
        """Put several spaces between the words of some lines."""
        self._change(lambda line: line.replace(" ", " " * self.scene.randint(2, 4)))

    @cached_property
    def tabs(self) -> None:
        """Put tabs between the words of some lines."""
        self._change(lambda line: line.replace(" ", "\t"))

    @cached_property
    def crlf(self) -> None:
        """End the lines as Windows does."""
        self.lines = [f"{line}\r" for line in self.lines]

    @cached_property
    def capitals(self) -> None:
        """Write some lines in capitals."""
        self._change(self.scene.choice((str.upper, str.title)))

    @cached_property
    def digits(self) -> None:
        """Plant numbers."""
        self._scatter(lambda: str(self.scene.randint(2, 9999)))

    @cached_property
    def emails(self) -> None:
        """Plant mail addresses."""
        self._scatter(lambda: f"{self.scene.word('people')}@{self.scene.word('things')}.example")

    @cached_property
    def addresses(self) -> None:
        """Plant IP addresses."""
        self._scatter(self.scene.address)

    @cached_property
    def urls(self) -> None:
        """Plant web addresses."""
        self._scatter(lambda: f"https://{self.scene.word('things')}.example/{self.scene.word('folders')}")

    @cached_property
    def dates(self) -> None:
        """Plant dates."""
        self._scatter(self.scene.date)

    @cached_property
    def edited(self) -> Phrase:
        """A second file, in which one line differs and one is new."""
        changed = [*self.lines, sentence(self.scene)]
        changed[self.line] = f"{self._term()} {sentence(self.scene)}"
        self.scene.write(self.sibling.shell, lines(changed))
        return self.sibling


class ProseSlot(TextSlot):
    """A longer text that has only words."""

    extensions = (".txt", ".txt", ".txt", ".txt", ".md", "")


class ListSlot(FileSlot):
    """A file with a different word on each line, in no order."""

    extensions = (".txt", ".txt", ".txt", ".txt", ".lst", ".list", "")
    stems = "lists"

    def _draw_lines(self) -> list[str]:
        self._pool = self.scene.choice(("people", "things", "cities", "fruits"))
        return self.scene.words(self._pool, self.scene.randint(9, 26))

    @cached_property
    def word(self) -> Phrase:
        """A letter that some lines hold."""
        return Phrase(letter := self.scene.choice("aeinorl"), f"the letter {letter}", f"'{letter}'")

    @cached_property
    def item(self) -> Phrase:
        """One of the lines."""
        return self.scene.literal(self.scene.choice(self.lines[1:]))

    @cached_property
    def in_order(self) -> None:
        """Sort the lines."""
        self.lines.sort()

    @cached_property
    def overlapping(self) -> Phrase:
        """A second list, sorted, that has some of the same lines."""
        shared = [self.lines[index] for index in self._some_lines()]
        self.scene.write(self.sibling.shell, lines(sorted({*shared, *self.scene.words(self._pool, 7)})))
        return self.sibling


class RepeatsSlot(ListSlot):
    """A list in which each word comes a different number of times."""

    def _draw_lines(self) -> list[str]:
        return with_frequencies(self.scene, super()._draw_lines()[: self.scene.randint(4, 11)])


class NumbersSlot(FileSlot):
    """A file with a different whole number on each line, of one to four digits."""

    extensions = (".txt", ".txt", ".txt", ".dat", "")
    stems = "measures"

    def _draw_lines(self) -> list[str]:
        scene = self.scene
        numbers = [scene.randint(2, 10 ** scene.randint(1, 4)) for _ in range(scene.randint(9, 24))]
        return [str(number) for number in dict.fromkeys(numbers)]

    @cached_property
    def limit(self) -> int:
        """A round number that lies among the file's."""
        return self.scene.choice((10, 20, 25, 50, 75, 100, 150, 200, 250, 500, 1000))


class ScriptSlot(FileSlot):
    """A bash script that prints a line and its arguments. It is not executable."""

    nouns = ("script", "file")
    extensions: tuple[str, ...] = (".sh",)
    stems = "scripts"

    def _draw_lines(self) -> list[str]:
        return ["#!/bin/bash", f'echo "{self.scene.word("events")} {self.scene.randint(10, 999)}" "$@"']

    @cached_property
    def call(self) -> str:
        """The path by which the script is run."""
        return self.written if "/" in self.written else f"./{self.written}"

    @cached_property
    def executable(self) -> None:
        """Let the script be run."""
        self.scene.commands.append(f"chmod +x {in_shell(self.written)}")


class PythonSlot(ScriptSlot):
    """A Python script that prints a line and its arguments."""

    extensions = (".py",)

    def _draw_lines(self) -> list[str]:
        message = f"{self.scene.word('events')} {self.scene.randint(10, 999)}"
        return ["import sys", f'print("{message}", *sys.argv[1:])']


class MediaSlot(FileSlot):
    """A file that is only moved about, so that it may have any extension."""

    extensions = (
        *(".txt",) * 8,
        *(".pdf", ".jpg", ".png", ".docx", ".mp3", ".json", ".yaml", ".xml", ".sql", ".bin", ".php", ".java"),
        *(".log", ".csv", ".md", ".py", ".sh", ".conf", ".html", ".bak", ".tmp", ""),
    )


class CompressedSlot(TextSlot):
    """A text that is compressed with gzip."""

    extensions = (".txt.gz", ".log.gz", ".csv.gz", ".sql.gz")

    @cached_property
    def inner(self) -> Phrase:
        """The path without `.gz`."""
        return self._beside(self._name.removesuffix(".gz"))

    def finish(self) -> None:
        plain = self.written.removesuffix(".gz")
        self.scene.write(plain, lines(self.lines))
        self.scene.commands.append(f"gzip {in_shell(plain)}")


TEXT_SLOTS: dict[str, type[Slot]] = {
    "file": FileSlot,
    "item": MediaSlot,
    "text": TextSlot,
    "prose": ProseSlot,
    "list": ListSlot,
    "repeats": RepeatsSlot,
    "numbers": NumbersSlot,
    "script": ScriptSlot,
    "py": PythonSlot,
    "gz": CompressedSlot,
    "new": path_type(*MediaSlot.extensions[:8], ".md", ".log", ".py", ".cfg", ".html", ".csv", ""),
    "out": path_type(".txt", ".txt", ".txt", ".txt", ".out", ".log", "", stems="outputs"),
    "link": path_type("", stems="links"),
    "newscript": path_type(".sh", stems="scripts"),
    "newtgz": path_type(".tar.gz", ".tar.gz", ".tar.gz", ".tgz", stems="archives"),
    "newtar": path_type(".tar", stems="archives"),
    "newzip": path_type(".zip", stems="archives"),
    "newbin": path_type(".bin", ".img", ".dat"),
    "bare": path_type(""),
}
"""The slots that hold a file, or a path at which one is to be made, by the name that texts call them."""
