"""Make a pair concrete, and make its request name all that the command depends on.

tldr writes a placeholder as `{{path/to/file}}`, and its requests do not mention the value. NL2Bash uses
variables that nothing sets, such as `$DIR`. Both get a made-up value that suits their name. The sentences
that name a value are model-written.
"""

import posixpath
import random
import re
from collections.abc import Iterable

from shellcamp.factory.importing.agreement import QUOTE_MARKS
from shellcamp.factory.importing.proof import Unfit
from shellcamp.factory.importing.samples import FOLDERS, GROUPS, STEMS, USERS, WORDS
from shellcamp.factory.importing.syntax import ParsedCommand, source_of

UNFILLED = "has a placeholder or a variable that cannot be filled"
_PLACEHOLDER = re.compile(r"\{\{(.+?)\}\}(?!\})")
_OPTION_FORMS = re.compile(r"\[(-?[^|\]]+)\|(-?[^\]]+)\]")
"""Matches the short and the long form of an option, as in `[-a|--all]`."""
_PIPED_INPUT = re.compile(r"^\{\{command\}\}(?= \|)")
_SET_BY_THE_SHELL = ("HOME", "PWD", "PATH", "HOSTNAME", "OLDPWD", "IFS", "REPLY", "UID", "SHELL", "?", "_")
_VALUES = {
    r"dir|folder|dest|^path$|^src$|^source$": FOLDERS,
    r"user|owner": USERS,
    r"group": GROUPS,
    r"delimiter|separator": [",", ":", "@", "_"],
    r"character|^char": list("aeilnorst"),
    r"^(n|num)$|count|number|width|length|lines|size|depth|days|column|bytes": list(map(str, range(2, 10))),
    r"pattern|regex|string|text|word|search|message|prefix|suffix|^(foo|bar|name|find|replace)$": WORDS,
}
"""The values for a placeholder whose name matches a pattern. The first pattern that matches counts."""
_NAMING = ("Use {values}.", "Do it with {values}.", "Take {values}.", "This is for {values}.")
_PROGRAM_NAMING = (
    "{request} Use {program}.",
    "With {program}: {request}",
    "{request} ({program} can do it.)",
)


class _Values:
    """Makes up the values of one pair. A name gets the same value each time, and no two get the same."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self.by_name: dict[str, str] = {}

    def of(self, name: str) -> str:
        """Return the value for a name such as `path/to/file.tar`. Raise Unfit if none suits the name."""
        if name not in self.by_name:
            choices = self._choices(name)
            if not choices:
                raise Unfit(UNFILLED, name)
            unused = [choice for choice in choices if choice not in self.by_name.values()]
            self.by_name[name] = self._rng.choice(unused or choices)
        return self.by_name[name]

    def _choices(self, name: str) -> list[str]:
        stem, _, extension = posixpath.basename(name).lower().partition(".")
        if "{" in name:  # A brace expansion, as in `file{1..10}`, stands for many names.
            return []
        if "link" in stem:
            return [f"{word}-link" for word in STEMS]
        is_path = "path/to/" in name and not re.search(r"dir|folder|dest", stem)
        if is_path or ("file" in stem and not re.search(r"size|count|number|dir", stem)):
            ending = "gz" if "compressed" in stem else self._rng.choice(["txt", "log", "csv", "md"])
            # Of `.tar[.gz|.xz]`, the first ending is taken.
            ending = re.sub(r"\[([^|\]]*).*", r"\1", extension) or ending
            return [f"{word}.{ending}" for word in STEMS]
        for pattern, values in _VALUES.items():
            if re.search(pattern, stem):
                return values
        return []


def fill_placeholders(request: str, command: str, program: str, rng: random.Random) -> tuple[str, str]:
    """Fill the placeholders of one of tldr's examples, and name their values and the program in the request.

    The program is named because a request such as "Encode a file" makes sense only on that program's page.
    """
    values = _Values(rng)
    labelled: dict[str, str] = {}  # For each value, the words for what it is.

    def fill(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if forms := _OPTION_FORMS.fullmatch(name):
            return forms[1] if rng.random() < 0.8 else forms[2]
        if "|" in name and "path/to/" not in name:  # The request does not say which of these it means.
            raise Unfit(UNFILLED, name)
        names = name.removesuffix(" ...").split() if name.endswith(" ...") else [name]
        if name.isdecimal() and name not in request and 1 < int(name) < 100:
            value, label = str(rng.randint(2, 12)), "number"
        elif re.fullmatch(r"\.?\*?\.ext", name):
            value, label = name.replace("ext", rng.choice(["log", "csv", "md", "py"])), "pattern"
        elif re.fullmatch(r"[^A-Za-z]+[kKMG]?|\*\.\w+|[\w' ]+ [A-Z][\w' ]+", name) and "..." not in name:
            value, label = name, "value"
        else:
            value = " ".join(map(values.of, names))
            stem = posixpath.basename(names[0]).partition(".")[0]
            label = re.sub(r"[\d_ ]+", " ", stem).strip()
            if label == "file or directory":
                label = "directory"
            elif len(label) == 1 and "path/to/" in name:  # A letter, as in `path/to/a`, describes nothing.
                label = "file"
        labelled[value] = label
        return value

    command = _PLACEHOLDER.sub(fill, _PIPED_INPUT.sub("cat {{path/to/input_file}}", command))
    request = _name_values(request, labelled, rng)
    # The page `git-log` is about `git log`, and the page `ssh-keygen` about a program of that name.
    name = program if program in command else program.split("-")[0]
    if not re.search(rf"\b{re.escape(name)}\b", request):
        request = rng.choice(_PROGRAM_NAMING).format(request=_as_sentence(request), program=f"`{name}`")
    return request, command


def _name_values(request: str, labelled: dict[str, str], rng: random.Random) -> str:
    """Put each value where the request speaks of "a file" or the like, or else into a further sentence."""
    phrases = []
    for value, label in labelled.items():
        if re.search(rf"(?<![\w.]){re.escape(value)}(?!\w)", request):
            continue
        parts = value.split() if label != "value" else [value]
        shown = " and ".join(part if re.fullmatch(r"[\w.-]{2,}", part) else f"`{part}`" for part in parts)
        phrase = f"the {label}{'s' if len(parts) > 1 else ''} {shown}".replace("ys ", "ies ", 1)
        mention = (
            rf"\b(an?|the) (specific |specified |given )?{re.escape(label)}(?=$|[,.]| (to|in|with|and) )"
        )
        is_only_one = list(labelled.values()).count(label) == 1
        if is_only_one and (found := re.search(mention, request)):
            request = request[: found.start()] + phrase + request[found.end() :]
        else:
            phrases.append(phrase)
    return _with_phrases(request, phrases, rng)


def fill_variables(request: str, command: ParsedCommand, rng: random.Random) -> tuple[str, str]:
    """Replace each variable that the command uses and does not set by a value, there and in the request."""
    values = _Values(rng)
    searched = [operand.span for call in command.calls if call.program == "find" for operand in call.operands]
    edits = []
    for node in command.nodes("simple_expansion", "expansion"):
        variable = re.fullmatch(r"\$\{?(\w+|\W)\}?", source_of(node).strip())
        name = variable[1] if variable else re.sub(r"^\W+|\W.*", "", source_of(node))
        is_set = re.search(rf"\b{re.escape(name)}=|\b(for|read\b[^;|]*) {re.escape(name)}\b", command.text)
        if is_set or name in _SET_BY_THE_SHELL:
            continue
        mention = re.compile(rf"\$(\{{{re.escape(name)}\}}|{re.escape(name)}\b)")
        if not variable or not (name in values.by_name or mention.search(request)):
            raise Unfit(UNFILLED, source_of(node))
        if any(start <= node.start_byte < end for start, end in searched):
            values.by_name.setdefault(name, rng.choice(FOLDERS))
        value = values.of(name)
        request = mention.sub(value, request)
        edits.append(((node.end_byte - len(variable[0].encode()), node.end_byte), value))
    return request, command.replaced(*edits)


def name_paths(request: str, inputs: Iterable[str], outputs: Iterable[str], rng: random.Random) -> str:
    """Add to a request the paths that its command reads or makes, and that an agent could not know."""
    phrases = []
    for paths, role in ((inputs, "the path {}"), (outputs, "{} as the target")):
        for path in dict.fromkeys(paths):
            spelled = path.removeprefix("./").removeprefix("~").removesuffix("*").strip("/")
            # The request may describe a glob in words. A path from the root has to be spelled as one.
            spelled = re.sub(r"[^/]*[*?\[].*", "", spelled).rstrip("/")
            spelled = f"/{spelled}" if path.startswith("/") else spelled
            if spelled != "." and not _is_named(spelled, request):
                phrases.append(role.format(path))
    return _with_phrases(request, phrases, rng)


def _is_named(path: str, request: str) -> bool:
    """Tell whether a request names a path. "Display a file" does not name one that is called `file`."""
    if re.fullmatch(r"files?|dir|directory|folder|path|name|text|input|output|source|target|\w", path):
        return bool(re.search(rf"[{QUOTE_MARKS}/]{path}\b", request))
    return path in request


def _with_phrases(request: str, phrases: list[str], rng: random.Random) -> str:
    if not phrases:
        return request
    listed = phrases[0] if len(phrases) == 1 else f"{', '.join(phrases[:-1])} and {phrases[-1]}"
    return f"{_as_sentence(request)} {rng.choice(_NAMING).format(values=listed)}"


def _as_sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."
