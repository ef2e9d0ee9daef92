"""The slots that hold one file: texts, lists, logs, tables, configs and small programs.

A part that returns None is a *feature*. It only changes the file, and an operation asks for it in `given`.
"""

import json
import posixpath
from collections.abc import Callable, Iterable
from functools import cached_property

from shellcamp.factory.curriculum.case import lines
from shellcamp.factory.curriculum.composed.scene import Phrase, Scene, in_shell
from shellcamp.factory.curriculum.composed.slots import Slot, SlotContext, number_phrase, ordinal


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


class LogSlot(TextSlot):
    """A log whose lines are a date, a time, a level, a service and a message."""

    nouns = ("file", "log", "log file")
    extensions = (".log", ".log", ".log", ".log", ".txt")
    stems = "services"
    usual_parent = "/var/log/"

    def _draw_lines(self) -> list[str]:
        scene = self.scene
        self._levels = with_frequencies(scene, ("INFO", "ERROR", scene.choice(("WARN", "WARNING")), "DEBUG"))
        days = sorted(scene.date() for _ in range(3))
        services = scene.words("services", scene.randint(3, 7))
        times = [
            f"{scene.choice(days)} {scene.randint(10, 23)}:{scene.randint(10, 59)}" for _ in self._levels
        ]
        return [
            f"{time} {level} {scene.choice(services)} {scene.word('events')}"
            for time, level in zip(sorted(times), self._levels, strict=True)
        ]

    def _plant(self, text: str, indices: Iterable[int]) -> None:
        for index in indices:
            self.lines[index] += f" {text}"

    @cached_property
    def level(self) -> Phrase:
        """One of the levels."""
        return self.scene.literal(self.scene.choice(("ERROR", self.scene.choice(self._levels))))

    @cached_property
    def day(self) -> str:
        """One of the dates."""
        return self.scene.choice(self.lines).split()[0]

    @cached_property
    def service(self) -> Phrase:
        """One of the services."""
        return self.scene.literal(self.scene.choice(self.lines).split()[3])


class AccessSlot(FileSlot):
    """A web server's log in the common log format."""

    nouns = ("file", "log", "access log")
    extensions = (".log",)
    stems = "access_logs"
    usual_parent = "/var/log/nginx/"

    def _draw_lines(self) -> list[str]:
        scene = self.scene
        addresses = with_frequencies(scene, (scene.address() for _ in range(scene.randint(3, 6))))
        pages = scene.words("folders", scene.randint(3, 8))
        return [
            f"{address} - - [{scene.randint(10, 28)}/Mar/2024:10:{scene.randint(10, 59)}:00 +0000] "
            f'"{scene.choice(("GET", "GET", "POST", "PUT"))} /{scene.choice(pages)} HTTP/1.1" '
            f"{scene.choice((200, 200, 200, 404, 404, 500, 301, 403))} {scene.randint(600, 999)}"
            for address in addresses
        ]

    @cached_property
    def word(self) -> Phrase:
        """One of the methods."""
        return self.scene.literal(self.scene.choice(self.lines).split()[5].strip('"'))

    @cached_property
    def address(self) -> str:
        """One of the clients."""
        return self.scene.choice(self.lines).split()[0]

    @cached_property
    def status(self) -> str:
        """One of the status codes."""
        return self.scene.choice(self.lines).split()[8]


_SEPARATORS = {
    ",": ("comma", "-d,", "-F,", "-t,"),
    " ": ("space", "-d' '", "", ""),
    ":": ("colon", "-d:", "-F:", "-t:"),
    ";": ("semicolon", "-d';'", "-F';'", "-t';'"),
    "|": ("pipe", "-d'|'", "-F'|'", "-t'|'"),
    "\t": ("tab", "", "", ""),
}
"""For each separator of a table, its name and the options that give it to cut, awk and sort."""


class TableSlot(FileSlot):
    """A table without a header. Its columns are a unique key, a group, a number and perhaps a date."""

    stems = "tables"
    has_header = False

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        self._separator = "," if self.has_header else scene.choice(",,,,,,  \t:;|")
        self.extensions = {",": (".csv",), "\t": (".tsv",)}.get(self._separator, (".txt", ".dat"))
        kind, self.cut, self.awk, self.sort = _SEPARATORS[self._separator]
        super().__init__(scene, context)
        if self._separator not in ",\t":  # The extension does not tell the separator, so the request must.
            bare = self.whole.bare
            self.whole = self.whole._replace(bare=scene.wording(f"{bare} ({kind}[-| ][separated|delimited])"))
            apart = scene.wording(f"the {kind}-[separated|delimited] file {bare}")
            self.whole = self.whole._replace(said=scene.choice((apart, self.whole.bare)))

    def _draw_lines(self) -> list[str]:
        scene = self.scene
        self.key_name, keys = scene.word("key_columns").split(":")
        self.group_name, groups = scene.word("group_columns").split(":")
        self.number_name = scene.word("number_columns")
        values = with_frequencies(scene, scene.words(groups, scene.randint(3, 5)))
        self._columns = {
            self.key_name: scene.words(keys, len(values)),
            self.group_name: values,
            self.number_name: [str(n) for n in scene.sample(range(2, scene.choice((99, 400))), len(values))],
        }
        if scene.chance(0.35):
            self._columns["date"] = [scene.date() for _ in values]
        self._order = list(self._columns)
        self._order[1:] = scene.sample(self._order[1:], len(self._order) - 1)
        if scene.chance(0.25):
            scene.shuffle(self._order)
        rows = list(zip(*(self._columns[name] for name in self._order), strict=True))
        return [self._separator.join(row) for row in ([self._order, *rows] if self.has_header else rows)]

    def _column(self, name: str) -> Phrase:
        number = self._order.index(name) + 1
        noun = self.scene.choice(("column", "column", "field"))
        said = self.scene.choice((f"{noun} {number}", f"the {ordinal(self.scene, number)} {noun}"))
        return Phrase(str(number), said)

    @cached_property
    def key(self) -> Phrase:
        """The column in which each row has another name."""
        return self._column(self.key_name)

    @cached_property
    def group(self) -> Phrase:
        """The column whose values repeat."""
        return self._column(self.group_name)

    @cached_property
    def number(self) -> Phrase:
        """The column of numbers."""
        return self._column(self.number_name)

    @cached_property
    def any(self) -> Phrase:
        """One of the columns."""
        return self._column(self.scene.choice(self._order))

    @cached_property
    def item(self) -> Phrase:
        """One of the keys."""
        return self.scene.literal(self.scene.choice(self._columns[self.key_name]))

    @cached_property
    def word(self) -> Phrase:
        """One of the groups."""
        return self.scene.literal(self.scene.choice(self._columns[self.group_name]))

    @cached_property
    def limit(self) -> int:
        """A round number that lies among the table's."""
        return max(5, int(self.scene.choice(self._columns[self.number_name])) // 5 * 5)

    @cached_property
    def layout(self) -> str:
        """The names of the columns, in order."""
        return ", ".join(self._order)


class CsvSlot(TableSlot):
    """A table of comma-separated values whose first line names the columns."""

    has_header = True


class ConfigSlot(FileSlot):
    """A file of `key=value` lines."""

    nouns: tuple[str, ...] = ("file", "config", "config file")
    extensions: tuple[str, ...] = (".conf", ".conf", ".cfg", ".ini", ".env", ".properties")
    stems = "configs"

    def _draw_lines(self) -> list[str]:
        scene = self.scene
        keys = scene.words("settings", scene.randint(5, 7))
        if self._name.endswith(".env"):
            keys = [key.upper() for key in keys]
        self.key, self.other, self.newkey = keys[:3]
        """Two of the keys, and one that the file lacks."""
        self._settings = {key: self._value_for(key) for key in keys if key != self.newkey}
        self._settings = dict(scene.sample(list(self._settings.items()), len(self._settings)))
        self.value = self._settings[self.key]
        return [f"{key}={value}" for key, value in self._settings.items()]

    def _value_for(self, key: str) -> str:
        if key.lower().endswith(("name", "user", "host", "theme", "queue", "bucket", "region", "owner")):
            return self.scene.fresh(self.scene.choice(("projects", "things")))
        return str(self.scene.randint(2, self.scene.choice((60, 600, 9000))))

    @cached_property
    def newvalue(self) -> str:
        """Another value for `key`."""
        return self._value_for(self.key)


class JsonSlot(ConfigSlot):
    """A JSON object with settings, a nested object `section`, and an array `items` of records."""

    nouns = ("file", "JSON file")
    extensions = (".json",)

    def _draw_lines(self) -> list[str]:
        super()._draw_lines()
        scene = self.scene
        self.section = scene.choice(("server", "database", "options", "meta", "build", "cache"))
        self.items = scene.choice(("users", "items", "members", "records", "results"))
        self.field = scene.word("number_columns")
        people = scene.words("people", scene.randint(3, 14))
        self.person = scene.choice(people)
        records = [{"name": name, self.field: scene.randint(2, 99)} for name in people]
        settings = {key: int(value) if value.isdigit() else value for key, value in self._settings.items()}
        nested = {self.other: settings.pop(self.other)}
        return [json.dumps({**settings, self.section: nested, self.items: records})]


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


FILE_SLOTS: dict[str, type[Slot]] = {
    "file": FileSlot,
    "item": MediaSlot,
    "text": TextSlot,
    "prose": ProseSlot,
    "list": ListSlot,
    "repeats": RepeatsSlot,
    "numbers": NumbersSlot,
    "log": LogSlot,
    "access": AccessSlot,
    "table": TableSlot,
    "csv": CsvSlot,
    "conf": ConfigSlot,
    "json": JsonSlot,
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
