"""Check that a request and its command speak of the same things, which running the command cannot show.

Scraped pairs often disagree. The request names a file that the command never touches, or the command prints a
text or cuts at a column that the request does not mention. No agent could pass such a task by doing as asked.
"""

import re
from collections.abc import Iterator

from shellcamp.factory.importing.proof import Unfit
from shellcamp.factory.importing.samples import AWKS, GREPS, scripts_of
from shellcamp.factory.importing.syntax import ParsedCommand, ProgramCall

QUOTE_MARKS = "\"'`\u2018\u2019\u201c\u201d"
_QUOTED = re.compile(rf"(?<!\w)[{QUOTE_MARKS}]([^\s{QUOTE_MARKS}]+)[{QUOTE_MARKS}](?!\w)")
_PATH = re.compile(r"(?<![\w/])[~.]?/[\w./-]+|\b[\w-]{2,}\.[a-z]{2,4}\b")
_WORD = re.compile(r"(?<![\\%\w])[A-Za-z]{2,}")
_NOT_LITERAL = re.compile(r"\[[^\]]*\]|\$\w+|\\\d")
"""Matches a class of characters, a variable or a back reference."""
_NUMBER = re.compile(r"(?<![\w.])\d{1,18}")
_NUMBER_WORDS = """
    two|second|twice three|third four|fourth five|fifth six|sixth seven|seventh|week eight|eighth nine|ninth
    ten|tenth
""".split()  # noqa: SIM905
"""The words for the numbers from 2 to 10."""
_TESTS_OF_NAMES = ("-name", "-iname", "-path", "-ipath", "-wholename", "-regex", "-iregex", "-user", "-group")
_NOT_COUNTS = ("-e", "-printf", "-perm")
"""Options whose digits are part of a script, a format or a mode, which a request may put into words."""
_CUES = {
    ("grep", "-w"): "word|exact|whole",
    ("grep", "-i"): "case|sensitiv|capital",
    ("find", "-iname"): "case|sensitiv|capital",
    ("find", "-ls"): "list|detail|information",
    ("find", "-print0"): r"null|nul\b|zero",
}
"""Options that scraped commands often have unasked, each with the words by which a request asks for it."""
_FORMATS = {"find": ("-printf", "-fprintf"), "stat": ("-c", "--format", "--printf")}
_FIELD = re.compile(r"%[-\d.]*[A-Za-z]")


def check_agreement(request: str, command: ParsedCommand) -> None:
    """Raise Unfit if the request or the command has a name, a text or a number that the other lacks."""
    asked, done = request.casefold(), command.text.casefold()
    for name in [*_QUOTED.findall(request), *_PATH.findall(request)]:
        is_used = all(word in done for word in re.findall(r"[^\W\d_]{2,}", name.casefold()))
        if not is_used and name not in ("stdin", "stdout", "stderr"):
            raise Unfit("names something that its command does not use", name)
    for call in command.calls:
        for text in _literal_texts(call):
            for word in _WORD.findall(_NOT_LITERAL.sub(" ", text)):
                if word.casefold() not in asked:
                    raise Unfit("leaves out a value that its command uses", word)
        for number in _numbers(call):
            if not _is_mentioned(number, asked):
                raise Unfit("leaves out a value that its command uses", str(number))
        for option in call.options:
            # The zero bytes of `find -print0 | xargs -0` never show.
            is_hidden = option.name == "-print0" and call is not command.calls[-1]
            if not is_hidden and not re.search(_CUES.get((call.program, option.name), ""), asked):
                raise Unfit("does not ask for an option that its command has", option.name)
        for layout in _layouts(call):
            if len(_FIELD.findall(layout)) > 1 and layout not in request:
                raise Unfit("leaves out a value that its command uses", layout)


def _literal_texts(call: ProgramCall) -> Iterator[str]:
    """Yield the texts that a call prints, searches for or puts into a file."""
    if call.program in ("echo", "printf", "basename", "dirname"):
        yield from (operand.text for operand in call.operands)
    elif call.program == "find":
        yield from call.values(*_TESTS_OF_NAMES, "-printf")
    elif call.program in GREPS and not call.has("-f", "--file"):
        yield from scripts_of(call)
    elif call.program in ("sed", *AWKS):
        for script in scripts_of(call):
            for found in re.finditer(r'\bs([/|#,@:])(.*?\1.*?)\1|/([^/]+)/|"([^"]*)"', script):
                yield found[2] or found[3] or found[4]
            yield from re.findall(r"(?:^|[\d$/])[aic][\\ ](.+)", script) if call.program == "sed" else ()
    yield from call.values("--include", "--exclude", "--exclude-dir")


def _numbers(call: ProgramCall) -> list[int]:
    """Return the numbers in a call's options. 0 and 1 are left out, since they mostly go without saying."""
    values = " ".join(option.value for option in call.options if option.name not in _NOT_COUNTS)
    return [int(digits) for digits in _NUMBER.findall(values) if int(digits) > 1]


def _is_mentioned(number: int, request: str) -> bool:
    if number in map(int, re.findall(r"\d{1,18}", request)):
        return True
    return number <= 10 and bool(re.search(rf"\b({_NUMBER_WORDS[number - 2]})\b", request))


def _layouts(call: ProgramCall) -> list[str]:
    """Return the format strings by which a call lays out its output."""
    return call.values(*_FORMATS.get(call.program, ()))
