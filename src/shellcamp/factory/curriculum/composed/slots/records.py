"""The slots that hold a file with a structure: logs, tables, configs and JSON."""

import json
from collections.abc import Iterable
from functools import cached_property

from shellcamp.factory.curriculum.composed.scene import Phrase, Scene
from shellcamp.factory.curriculum.composed.slots.filler import Slot, SlotContext, ordinal
from shellcamp.factory.curriculum.composed.slots.texts import FileSlot, TextSlot, with_frequencies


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


RECORD_SLOTS: dict[str, type[Slot]] = {
    "log": LogSlot,
    "access": AccessSlot,
    "table": TableSlot,
    "csv": CsvSlot,
    "conf": ConfigSlot,
    "json": JsonSlot,
}
"""The slots that hold a file with a structure, by the name that texts call them."""
