"""Make up names, and texts on which a command has something to do. The word lists are model-written."""

import random
import re
from collections.abc import Iterator

from shellcamp.factory.importing.syntax import ParsedCommand, ProgramCall

STEMS = """
    agenda alerts answers billing budget changes clients contacts draft events expenses guests ideas
    inventory invoice journal ledger letter manual members memo metrics minutes notes orders outline payroll
    planning prices queue readings recipes results roster routes sales schedule scores sensors sessions
    stock summary survey tickets totals traffic visits weather
""".split()  # noqa: SIM905
FOLDERS = """
    assets backups build cache configs docs downloads drafts exports inbox incoming library media outbox
    photos projects public releases reports scripts shared site staging uploads vendor workspace
""".split()  # noqa: SIM905
WORDS = """
    amber anchor basil canyon cedar comet copper delta ember falcon garnet harbor indigo juniper lagoon
    lantern maple meadow nickel orchid pebble quartz raven saffron timber tundra velvet walnut willow zephyr
""".split()  # noqa: SIM905
USERS = """
    amara boris chen dana elif farid greta hugo ines jonas kofi lena mateo nadia omar priya
""".split()  # noqa: SIM905
GROUPS = """
    analysts designers devs editors finance interns ops research support testers
""".split()  # noqa: SIM905
EXTENSIONS = ["txt", "txt", "log", "csv", "md", "conf", "dat", "py", "sh", "html", "json"]
GREPS = ("grep", "egrep", "fgrep", "zgrep", "rgrep")
AWKS = ("awk", "gawk", "mawk")

_CITIES = """
    Accra Bergen Cusco Dublin Hanoi Izmir Kyoto Lima Oslo Porto Quito Riga Tunis
""".split()  # noqa: SIM905
_MAX_LINES = 250
_REGEX_PART = re.compile(r"\[\^?\]?(?:\[:\w+:\]|[^\]])*\]|\\?\{(\d*),?\d*\\?\}|\\.|\.[*+]|.", re.S)
"""Matches one part of a regular expression: a class, a count, an escape, a wildcard or a character."""
_CLASS_MEMBERS = {"digit": "7", "upper": "K", "space": " ", "blank": " ", "punct": "!"}
_ESCAPES = {"d": "7", "w": "k", "s": " ", "t": "\t", "S": "k", **dict.fromkeys("b<>()+?n", "")}


def file_name(rng: random.Random) -> str:
    """Make up the name of a file."""
    return f"{rng.choice(STEMS)}.{rng.choice(EXTENSIONS)}"


def glob_match(pattern: str, filler: str) -> str:
    """Return a text that the glob matches, in which `filler` stands for the first `*`."""
    text = re.sub(r"\[[^/]+?\]+", lambda found: _class_member(found[0]), pattern)
    return text.replace("?", "k").replace("*", filler, 1).replace("*", "").replace("\\", "")


def regex_matches(pattern: str) -> list[str]:
    """Return a text that matches each alternative of a simple regular expression."""
    texts = []
    for alternative in re.split(r"\\?\|", pattern):
        pieces: list[str] = []
        for part in _REGEX_PART.finditer(alternative):
            text = part[0]
            if part[1] is not None:  # The piece before is repeated.
                pieces += pieces[-1:] * min(int(part[1] or 1) - 1, 100)
            elif len(text) > 1 and text[0] == "[":
                pieces.append(_class_member(text))
            elif len(text) > 1 and text[0] == "\\":
                pieces.append(_ESCAPES.get(text[1], text[1]))
            elif text in (".*", ".+"):
                pieces.append("k")
            elif text not in "^$*+?()":
                pieces.append(text)
        texts.append("".join(pieces))
    return [text for text in texts if text]


def _class_member(brackets: str) -> str:
    """Return a character of a class such as `[0-9]`."""
    if brackets[1] in "^!":
        return "7" if re.search(r"a-z|alpha", brackets) else "q"
    if named := re.search(r"\[:(\w+):\]", brackets):
        return _CLASS_MEMBERS.get(named[1], "k")
    return brackets[1]


def scripts_of(call: ProgramCall) -> list[str]:
    """Return the patterns of a call of grep, or the programs of one of sed, awk or perl."""
    first = [operand.text for operand in call.operands[:1]]
    return call.values("-e", "--regexp", "--expression") or first


def _needles(command: ParsedCommand) -> Iterator[str]:
    """Yield texts that the command searches for, replaces or deletes."""
    for call in command.calls:
        if call.program in GREPS:
            is_fixed = call.program == "fgrep" or call.has("-F", "--fixed-strings")
            for pattern in scripts_of(call):
                yield from [pattern] if is_fixed else regex_matches(pattern)
        elif call.program in ("sed", "perl", *AWKS):
            for script in scripts_of(call):
                for found in re.finditer(r"\bs([/|#,@:])(.+?)\1|/((?:\\.|[^/])+)/|[=~] *\"(.+?)\"", script):
                    yield from regex_matches(found[2] or found[3] or found[4])
        elif call.program == "tr" and call.operands and re.fullmatch(r"[^\\\[-]+", call.operands[0].text):
            yield call.operands[0].text * 2


def _delimiter(command: ParsedCommand) -> str:
    """Return the character by which the command splits lines, or "" if it names none."""
    for call in command.calls:
        options = {"cut": "-d", "sort": "-t", "join": "-t", "column": "-s", **dict.fromkeys(AWKS, "-F")}
        if call.program in options:
            for value in call.values(options[call.program], "--delimiter", "--field-separator"):
                return value if len(value) == 1 else "".join(regex_matches(value)[:1])
            if call.program == "cut" and call.has("-f", "--fields"):
                return "\t"
    return ""


class SampleTexts:
    """Writes the texts of the files that one command reads.

    A text is a table. It has the command's delimiter, more lines and columns than the command counts,
    repeated and blank lines, and what the command searches for in several spellings. The files share lines.
    """

    def __init__(self, command: ParsedCommand, rng: random.Random) -> None:
        self._rng = rng
        self.needles = [needle for needle in dict.fromkeys(_needles(command)) if needle.strip()]
        """The texts that the command searches for."""
        numbers = [int(digits) for digits in re.findall(r"(?<!\d)\d{1,3}(?!\d)", command.text)]
        self._length = min(_MAX_LINES, 2 * max(numbers, default=0) + rng.randint(12, 40))
        self._columns = max([3, *(number for number in numbers if number < 12)]) + rng.randint(1, 2)
        self._delimiter = _delimiter(command)
        self._is_sorted = any(call.program in ("comm", "join", "look") for call in command.calls)
        self._kinds = rng.sample(["user", "number", "city", "word"], 4)
        """What each column holds. Further columns repeat these."""
        if any(call.program == "sort" and call.has("-n", "-g", "--numeric-sort") for call in command.calls):
            keys = re.search(r"(?:-k|--key)[ =]*(\d)", command.text)
            self._kinds.remove("number")
            self._kinds.insert((int(keys[1]) - 1) % 4 if keys else 0, "number")
        self._rows = [self._row() for _ in range(self._length)]

    def _row(self) -> list[str]:
        rng = self._rng
        cells = []
        for column in range(self._columns):
            kind = self._kinds[column % 4]
            if kind == "number":
                cells.append(str(rng.randint(1, 10 ** rng.randint(1, 3))))
            else:
                cell = rng.choice({"user": USERS, "city": _CITIES, "word": WORDS}[kind])
                cells.append(cell.swapcase() if rng.random() < 0.15 else cell)
        return cells

    def text(self, name: str, *, is_long: bool = True, has_needles: bool = True) -> str:
        """Write the text of a file with this name."""
        rng = self._rng
        delimiter = self._delimiter or ("," if name.endswith(".csv") else " ")
        count = self._length - rng.randint(1, 4) if is_long else rng.randint(1, 8)
        rows = rng.sample(self._rows, count)
        if has_needles:
            for needle in self.needles:
                first, *middle, last = rng.choice(self._rows)
                rows += [[needle, *middle, last], [first, *middle, needle], [needle]][: rng.randint(2, 3)]
                rows += [[first, needle, *middle, needle], [first, needle.swapcase(), last]]
                rows += [[first, f"un{needle}ed", last]] * rng.randint(1, 3)
            rng.shuffle(rows)
        lines = [delimiter.join(row) for row in rows]
        if self._is_sorted:
            lines.sort()
        elif is_long:
            repeated = rng.randrange(len(lines))
            lines[repeated:repeated] = [lines[repeated]] * rng.randint(1, 2)
            for extra in (rng.choice(lines), rng.choice(lines).swapcase(), "", ""):
                lines.insert(rng.randint(1, len(lines) - 1), extra)
        return "".join(f"{line}\n" for line in lines)
