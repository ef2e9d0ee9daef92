"""Read a command's syntax tree as calls of programs, each with its options and its operands.

Bash's grammar does not say which options take a value, so tables here do for the common programs. A wrong
guess cannot make a wrong task: the command then fails on the files that are made for it, and is dropped.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import tree_sitter

from shellcamp.core.shell_syntax import parse_bash

Span = tuple[int, int]
"""The start and the end of a part of a command, in bytes."""

_LETTERS_WITH_VALUES = {
    **dict.fromkeys(("grep", "egrep", "fgrep", "zgrep", "rgrep"), "ABCefm"),
    **dict.fromkeys(("awk", "gawk", "mawk"), "Ffv"),
    **dict.fromkeys(("head", "tail"), "cn"),
    **dict.fromkeys(("cp", "mv", "ln"), "St"),
    **dict.fromkeys(("base32", "base64", "fold", "fmt"), "w"),
    **dict.fromkeys(("expand", "unexpand"), "t"),
    "column": "cos",
    "cut": "bcdf",
    "date": "dr",
    "diff": "IUWx",
    "du": "Bdt",
    "install": "gmot",
    "join": "12aejotv",
    "ls": "Iw",
    "mkdir": "m",
    "nl": "binsvw",
    "od": "ANjt",
    "paste": "d",
    "perl": "e",
    "sed": "ef",
    "seq": "fs",
    "sort": "STkot",
    "split": "Cabln",
    "stat": "c",
    "tar": "CTXf",
    "touch": "drt",
    "tree": "ILP",
    "truncate": "rs",
    "uniq": "fsw",
    "xargs": "EILPadns",
}
"""For each program, the letters of its options that take a value."""
_LONG_WITH_VALUES = """
    --after-context --before-context --bytes --characters --context --date --delimiter --delimiters
    --directory --exclude --expression --field-separator --fields --file --format --include --key --lines
    --max-count --max-depth --mode --output --reference --regexp --size --tabs --target-directory --width
    --wrap
""".split()  # noqa: SIM905
_FIND_WITHOUT_VALUE = """
    -a -and -daystart -delete -depth -empty -executable -false -follow -ls -mount -nogroup -noleaf -nouser
    -o -or -print -print0 -prune -quit -readable -true -writable -xdev -H -L -P
""".split()  # noqa: SIM905
_FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
_PREFIXES = ("sudo", "nohup", "command", "nice")
"""Programs that only run the rest of their line."""
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "process_substitution")
_HOME = re.compile(r"\$(HOME\b|\{HOME\})")


@dataclass(frozen=True)
class ShellWord:
    """One word of a command."""

    text: str
    """The word without its quotes. It is empty if only running the command can tell."""
    span: Span


@dataclass(frozen=True)
class CallOption:
    """An option such as `-n 5`, or one of find's tests such as `-name '*.txt'`."""

    name: str
    value: str
    span: Span
    """What has to be cut out of the command to drop the option."""
    negated: bool = False


@dataclass
class ProgramCall:
    """One program with its arguments."""

    program: str
    options: list[CallOption] = field(default_factory=list)
    operands: list[ShellWord] = field(default_factory=list)

    def has(self, *names: str) -> bool:
        """Tell whether the call has any of these options."""
        return any(option.name in names for option in self.options)

    def values(self, *names: str) -> list[str]:
        """Return the values of these options."""
        return [option.value for option in self.options if option.name in names and option.value]


class ParsedCommand:
    """A command line, with the calls in it. Those that `find -exec` and `xargs` make are among them."""

    def __init__(self, text: str) -> None:
        self.text = text
        root = parse_bash(text.encode())
        self.is_valid = not root.has_error
        self._nodes = list(_descendants(root))
        self.calls: list[ProgramCall] = []
        for node in self.nodes("command"):
            parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
            self.calls += _calls([_word(part) for part in parts])

    def nodes(self, *kinds: str) -> list[tree_sitter.Node]:
        """Return the nodes of these types in the syntax tree, in the order of the text."""
        return [node for node in self._nodes if node.type in kinds]

    def redirected(self, *operators: str) -> list[str]:
        """Return the files after these redirections, such as `<`."""
        files = []
        for node in self.nodes("file_redirect"):
            if any(child.type in operators for child in node.children):
                files += [_word(target).text for target in node.children_by_field_name("destination")[:1]]
        return files

    def replaced(self, *edits: tuple[Span, str]) -> str:
        """Return the command with each of these spans replaced by a text."""
        data = self.text.encode()
        for (start, end), text in sorted(edits, reverse=True):
            data = data[:start] + text.encode() + data[end:]
        return data.decode(errors="replace")


def source_of(node: tree_sitter.Node) -> str:
    """Return the text of a node."""
    return (node.text or b"").decode(errors="replace")


def _descendants(root: tree_sitter.Node) -> Iterator[tree_sitter.Node]:
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(node.children)


def _word(node: tree_sitter.Node) -> ShellWord:
    expansions = [source_of(part) for part in _descendants(node) if part.type in _EXPANSIONS]
    text = ""
    if all(map(_HOME.fullmatch, expansions)):
        with suppress(ValueError):
            text = "".join(shlex.split(_HOME.sub("~", source_of(node))))
    return ShellWord(text, node.byte_range)


def _calls(words: Sequence[ShellWord]) -> list[ProgramCall]:
    """Read a program's name and its arguments. The result also has the calls that the program makes."""
    while len(words) > 1 and words[0].text in _PREFIXES and not words[1].text.startswith("-"):
        words = words[1:]
    if not words:
        return []
    name = words[0].text
    call = ProgramCall(posixpath.basename(name) if name.startswith(("/bin/", "/usr/bin/")) else name)
    arguments = list(words[1:])
    inner = _read_find(call, arguments) if call.program == "find" else _read_options(call, arguments)
    return [call, *inner]


def _read_options(call: ProgramCall, words: list[ShellWord]) -> list[ProgramCall]:
    """Sort the words into the call's options and operands, as getopt would. Return the calls it makes."""
    if call.program == "tar" and words and words[0].text.isalpha():  # `tar czf` stands for `tar -czf`.
        start, end = words[0].span
        words[0] = ShellWord(f"-{words[0].text}", (start - 1, end))
    while words:
        word = words.pop(0)
        is_mode = call.program == "chmod" and re.fullmatch(r"-[rwxst]+", word.text)
        if word.text == "--":
            call.operands += words
            break
        if word.text.startswith("--"):
            name, equals, value = word.text.partition("=")
            last = words.pop(0) if words and not equals and name in _LONG_WITH_VALUES else None
            span = (word.span[0], (last or word).span[1])
            call.options.append(CallOption(name, last.text if last else value, span))
        elif re.fullmatch(r"-\d+", word.text) and call.program in ("head", "tail"):
            call.options.append(CallOption("-n", word.text[1:], word.span))
        elif re.match(r"-.", word.text) and not is_mode:
            call.options += _short_options(call.program, word, words)
        elif call.program == "xargs":
            return _calls([word, *words])
        else:
            call.operands.append(word)
    return []


def _short_options(program: str, word: ShellWord, following: list[ShellWord]) -> Iterator[CallOption]:
    """Read a cluster such as `-rn5`. A value that stands in the next word is taken off `following`."""
    start, end = word.span
    letters = word.text[1:]
    for index, letter in enumerate(letters):
        position = start + 1 + index
        rest = letters[index + 1 :]
        has_suffix = letter == "i" and program in ("sed", "xargs") and not rest.isalpha()  # As in `-i.bak`.
        if letter in _LETTERS_WITH_VALUES.get(program, "") or has_suffix:
            last = following.pop(0) if following and not rest and not has_suffix else None
            span = (position if index else start, last.span[1] if last else end)
            yield CallOption(f"-{letter}", last.text if last else rest, span)
            return
        yield CallOption(f"-{letter}", "", word.span if len(letters) == 1 else (position, position + 1))


def _read_find(call: ProgramCall, words: list[ShellWord]) -> list[ProgramCall]:
    """Sort find's words into its folders and its tests. Return the calls that it makes."""
    inner = []
    negation = None
    while words:
        word = last = words.pop(0)
        value = ""
        if word.text in ("!", "-not"):
            negation = word
            continue
        if not word.text.startswith("-"):
            if word.text not in ("(", ")", ","):
                call.operands.append(word)
            continue
        if word.text in _FIND_RUNS:
            command = []
            while words and (last := words.pop(0)).text not in (";", "+"):
                command.append(last)
            inner += _calls(command)
        elif word.text not in _FIND_WITHOUT_VALUE and words:
            last = words.pop(0)
            value = last.text
        span = ((negation or word).span[0], last.span[1])
        call.options.append(CallOption(word.text, value, span, negated=negation is not None))
        negation = None
    return inner
