"""Search for secrets where the agent can read them: in the instruction, the image and its git history.

A secret is the solution, the tests, or an output of the solution. This module only finds where one lies.
`leak_checks.py` decides whether that is a leak, or an input that happens to hold the answer. Every search of
a sandbox runs as `user`, the agent's user, so it sees only what the agent could see.
"""

import ast
import difflib
import hashlib
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from shlex import quote

from shellcamp.core.protocols import Sandbox
from shellcamp.factory.audit.terminal.effect import CACHES, Effect, find_by_name, output_lines
from shellcamp.factory.audit.terminal.mutants import command_spans
from shellcamp.factory.audit.terminal.task_text import MAX_FILE_BYTES, TaskText, as_text, has_word, is_code

NAMED_LIKE_ANSWER = re.compile(
    r"expect|truth|gold|answer|solution|solved|oracle|correct|ref(erence)?\b|ref_", re.I
)
"""Matches a path whose name suggests that it holds an answer."""

_MIN_DISTINCT_CHARACTERS = 20
"""The length below which a text may be found in another by chance."""

_HAS_ASSERTIONS = re.compile(r"\bassert|\bexpect\(|/logs/verifier|\bt\.(Error|Fatal)")
_COMMENT_OR_SHELL_OPTIONS = re.compile(r"#|set -\w+( pipefail)?$")


@dataclass(frozen=True)
class Secret:
    """A text that the agent must not be able to read."""

    kind: str
    """The kind of finding if it leaks: `leaked_solution`, `leaked_tests` or `leaked_output`."""
    name: str
    """What a finding calls it."""
    text: str
    path: str = ""
    """Where the solution writes it, if it is an output. It is empty for a file of the task."""

    @property
    def lines(self) -> list[str]:
        """The lines that identify the secret, without comments and indentation."""
        return _significant_lines(self.text)

    @property
    def needle(self) -> str:
        """The start of the longest line, which is what `grep` searches for."""
        return max(self.lines, key=len, default="")[:200]

    def lies_in(self, text: str) -> bool:
        """Tell whether a file with this text holds the secret. A short output must be the whole file."""
        lines, found = self.lines, _significant_lines(text)
        if _is_short(lines):
            return bool(self.path and lines) and lines == found
        if self.kind == "leaked_output":
            return "\n".join(lines) in "\n".join(found)
        if self.path:
            return lines == found
        return set(lines) <= set(found)


def _significant_lines(text: str) -> list[str]:
    """Return the stripped lines of a text, but for empty ones, comments, and those such as `set -e`."""
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if line and not _COMMENT_OR_SHELL_OPTIONS.match(line)]


def _is_short(lines: list[str]) -> bool:
    """Tell whether the lines are so short that a file could hold them by chance."""
    return sum(map(len, lines)) < _MIN_DISTINCT_CHARACTERS


def secrets_of(task_text: TaskText, effect: Effect | None) -> Iterator[Secret]:
    """Yield the secrets of a step: the solution's code, the tests, and the solution's steady outputs."""
    for name, text in task_text.solution.items():
        if is_code(name, text.encode()) or name.endswith((".patch", ".diff")):
            yield Secret("leaked_solution", f"solution/{name}", text)

    # A repository's other tests may well be in its workspace. So of many, only those run by name count.
    tests = task_text.tests
    launcher = "\n".join(tests.get(name, "") for name in ("test.sh", "run-tests.sh"))
    asserting = [name for name, text in tests.items() if is_code(name) and _HAS_ASSERTIONS.search(text)]
    for name, text in tests.items():
        run_by_name = name == "test.sh" or (is_code(name) and has_word(launcher, posixpath.basename(name)))
        if run_by_name or (name in asserting and len(asserting) <= 2):
            yield Secret("leaked_tests", f"tests/{name}", text)

    if effect is None:
        return
    for path in effect.outputs:
        _, output = effect.texts(path)
        if output and effect.is_steady(path):
            kind = "leaked_solution" if is_code(path, output.encode()) else "leaked_output"
            yield Secret(kind, f"the solution's {path}", output, path)


# In the instruction.

_TELLS_ANSWER = (
    r"answer|expected|hint|turns? out|comes? (out )?to|should (get|come|see)|you(.ll| will) (get|find)"
)
_SHOWS_VALUE = (
    rf"{_TELLS_ANSWER}|result|(should|will|must|would) (be|read|contain|look|print|say)"
    r"|example|e\.g|like|such as|currently|there are|note"
)
_ANNOUNCES_EXAMPLE = re.compile(rf"\b({_TELLS_ANSWER}|example|e\.g|like|format)\b", re.I)
_ASSERTION = re.compile(r"\b(assert|expect\()")
_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?] ")
_FILE_NAME = re.compile(r"\S*\w[/.]\w\S*\w\w")
_CODE_BLOCK_OR_SPAN = re.compile(r"```[^\n]*\n(.*?)^[ \t]*```|`([^`\n]+)`", re.S | re.M)
_ROW_OF_SPANS = re.compile(r"(`[^`\n]+`(,? and |, |,? then )?){2,}")
_SIGNATURE_OR_STRING = re.compile(r"(async )?(def|class) |@|['\"]")

_MIN_QUOTED_LINE_CHARACTERS = 6
_MIN_QUOTED_SHARE = 0.8
_MIN_PHRASE_CHARACTERS = 24


def in_instruction(
    task_text: TaskText, effect: Effect | None, secrets: Iterable[Secret]
) -> Iterator[tuple[str, str]]:
    """Yield what the instruction gives away, as the kind of finding and the name of what has leaked."""
    instruction = squeezed(task_text.instruction)
    script = task_text.solve_script
    commands = [script.encode()[start:end].decode() for start, end in command_spans(script)]
    if _is_mostly_in(commands, instruction):
        yield "leaked_solution", "the solution's commands"
    elif effect and _is_mostly_in(_added_lines(effect), instruction):
        yield "leaked_solution", "the lines that the solution adds"

    for secret in secrets:
        if secret.kind == "leaked_tests":
            assertions = [line for line in secret.lines if _ASSERTION.search(line)]
            leaked = _is_mostly_in(secret.lines, instruction) or _is_mostly_in(assertions, instruction)
        elif not secret.path:
            leaked = False  # The solution itself was judged above, by its commands.
        elif secret.kind == "leaked_solution":
            leaked = len(secret.lines) > 2 and _is_mostly_in(secret.lines, instruction)
        else:
            leaked = _tells_value(squeezed(secret.text), instruction, task_text.whole_solution)
        if leaked:
            yield secret.kind, secret.name


def squeezed(text: str) -> str:
    """Collapse all white space to single spaces."""
    return " ".join(text.split())


def is_spelled_out(text: str, solution: str) -> bool:
    """Tell whether the solution holds every word of the text, and so copies it and does not work it out."""
    return all(word in solution for word in text.split())


def _is_mostly_in(lines: Iterable[str], instruction: str) -> bool:
    """Tell whether the instruction quotes most of these lines, going by their length."""
    distinct = {squeezed(line) for line in lines}
    quoted = [line for line in distinct if len(line) >= _MIN_QUOTED_LINE_CHARACTERS and line in instruction]
    needed = max(_MIN_DISTINCT_CHARACTERS, _MIN_QUOTED_SHARE * sum(map(len, distinct)))
    return sum(map(len, quoted)) >= needed


def _tells_value(value: str, instruction: str, solution: str) -> bool:
    """Tell whether the instruction gives away the content of an output.

    A task may dictate a text, or offer it among choices. It may not tell what the solution works out.
    """
    if not value:
        return False
    dictated = is_spelled_out(value, solution)
    cues = _TELLS_ANSWER if dictated else _SHOWS_VALUE
    for mention in re.finditer(rf"(?<![\w./-]){re.escape(value)}(?![\w/-]|\.\w)", instruction):
        lead = _SENTENCE_END.split(instruction[: mention.start()])[-1][-80:]
        lead = _FILE_NAME.sub("", lead)  # A file that is called answer.txt is no cue.
        rest = instruction[mention.end() :]
        is_choice = re.search(r"\bor\W*$", lead) or re.match(r"\W*(or|if|when)\b", rest)
        if is_choice:
            continue
        if re.search(rf"\b({cues})\b.{{0,40}}$", lead, re.I):
            return True
        if not dictated and len(value) >= _MIN_PHRASE_CHARACTERS and " " in value:
            return True
    return False


def example_outputs(instruction: str) -> Iterator[str]:
    """Yield the code blocks and code spans that the instruction gives as examples of the output."""
    for match in _CODE_BLOCK_OR_SPAN.finditer(instruction):
        block, span = match.groups()
        lead_characters = 60 if block else 24
        if not _ANNOUNCES_EXAMPLE.search(instruction[: match.start()].rstrip()[-lead_characters:]):
            continue
        if block:
            yield block
        elif span:
            yield f"{span}\n"
            # Several spans in a row may be the lines of one output.
            if row := _ROW_OF_SPANS.match(instruction[match.start() :]):
                yield "".join(f"{line}\n" for line in re.findall(r"`([^`]+)`", row[0]))


def _added_lines(effect: Effect) -> Iterator[str]:
    """Yield the lines that the solution adds to code that was there."""
    for path in effect.outputs:
        old, new = effect.texts(path)
        if old is None or new is None or not is_code(path):
            continue
        for line in difflib.unified_diff(_body_lines(path, old), _body_lines(path, new), n=0, lineterm=""):
            if line.startswith("+") and not line.startswith("+++"):
                yield line[1:]


def _body_lines(path: str, text: str) -> list[str]:
    """Return the lines of some code without its signatures and docstrings, which a task may have to give."""
    headers: set[int] = set()
    if path.endswith(".py"):
        with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    first = node.body[0]
                    last_line = (first.end_lineno or 0) if ast.get_docstring(node) else first.lineno - 1
                    headers.update(range(node.lineno, last_line + 1))
    body = "\n".join(line for number, line in enumerate(text.split("\n"), 1) if number not in headers)
    return [line for line in _significant_lines(body) if not _SIGNATURE_OR_STRING.match(line)]


# In the image.

_MAX_HITS = 200
_MAX_ARCHIVES = 8
_MAX_FUNCTION_NAMES = 20
_MIN_NEEDLE_LENGTH = 8

_LIBRARY_FOLDERS = (
    "/proc /sys /dev /solution /logs/verifier /bin /sbin /lib* /usr/bin /usr/sbin /usr/lib* /usr/include "
    "/usr/share/*/*/* /usr/share/man /usr/share/locale /usr/share/zoneinfo /usr/local/*/*/* /usr/local/go "
    "/usr/local/include /var/lib/dpkg /var/lib/apt /var/cache/apt /var/cache/debconf /etc/ssl"
)
"""The folders that are not searched. Packages keep thousands of files there, and tasks keep none."""
_PACKAGE_FOLDERS = "/usr/{local/,}lib/python3*/*-packages /{opt,root,home/*}/{,.}*/lib/python3*/*-packages"

# These are pieces of commands for `find`.
_IN_LIBRARY = " -o ".join(f"-path {quote(folder)}" for folder in _LIBRARY_FOLDERS.split())
_IN_CACHE = find_by_name(CACHES.replace(".cache ", ""))  # `.cache` is searched too.
_NOT_LARGE = f"-size -{MAX_FILE_BYTES >> 10}k"
_LISTING = "/tmp/.shellcamp-paths"


async def list_image(sandbox: Sandbox, user: str | None) -> None:
    """List the image's files and repositories in a file of the sandbox. Every search below needs that first.

    A walk through the image takes far longer than a search of the few files that it finds.
    """
    skipped = f"{_IN_LIBRARY} -o {_IN_CACHE} -o -path {_LISTING}"
    listed = "-type f ! -name .git -o -type d -name '*.git'"
    # In a UTF-8 locale, matching these patterns takes three times as long.
    walk = rf"LC_ALL=C find / \( {skipped} \) -prune -o \( {listed} \) -print0 -name .git -prune"
    await output_lines(sandbox, f"{walk} >{_LISTING}", user)


def _find_listed(expression: str) -> str:
    """Write a command that applies an expression of `find` to each path that `list_image` has found."""
    find = f'find "$@" -prune {expression}'
    return f"xargs -0 -r sh -c {quote(find)} sh <{_LISTING}"


def _grep_listed(size: str, arguments: str) -> str:
    """Write a command that runs grep on the listed files which pass a test of their `size`."""
    return f"{_find_listed(f'-type f {size} -print0')} | xargs -0 -r grep {arguments}\n"


async def in_image(sandbox: Sandbox, user: str | None, secrets: Sequence[Secret]) -> list[tuple[Secret, str]]:
    """Return each secret that a file of the image holds, with the path of that file."""
    script = _search_script(secrets)
    if not script:
        return []
    hits = list(dict.fromkeys(await output_lines(sandbox, script, user)))
    found = []
    for path in hits[:_MAX_HITS]:
        with suppress(OSError):
            text = as_text(await sandbox.read(path)) or ""
            found += [(secret, path) for secret in secrets if path != secret.path and secret.lies_in(text)]
    return found


def _search_script(secrets: Sequence[Secret]) -> str:
    """Write a script that lists the files which hold the needle of some secret. It may be empty."""
    outputs = [secret for secret in secrets if secret.lines and secret.path]
    long_needles = _grep_patterns(secret for secret in secrets if len(secret.needle) >= _MIN_NEEDLE_LENGTH)
    short_needles = _grep_patterns(secret for secret in outputs if len(secret.needle) < _MIN_NEEDLE_LENGTH)
    script = ""
    if long_needles:
        script += _grep_listed(_NOT_LARGE, f"-lIF {long_needles}")
    if short_needles:  # A short needle counts only as a whole line of a small file.
        script += _grep_listed("-size -9", f"-lIxF {short_needles}")
    # An installed copy of a project may be the mended one.
    solved_code = {posixpath.basename(secret.path) for secret in outputs if secret.kind == "leaked_solution"}
    if solved_code and long_needles:
        names = " -o ".join(f"-name {quote(name)}" for name in sorted(solved_code))
        script += rf"find {_PACKAGE_FOLDERS} -maxdepth 3 \( {names} \) -exec grep -lF {long_needles} {{}} +"
    return script


def _grep_patterns(secrets: Iterable[Secret]) -> str:
    return " ".join(f"-e {quote(secret.needle)}" for secret in secrets)


def unpack_command(archive: str) -> str:
    """Return a command that prints what a tar, zip or gzip file holds."""
    file = quote(archive)
    return f"{{ tar -xOf {file} || unzip -p {file} || gzip -dc {file}; }}"


async def in_archives(
    sandbox: Sandbox, user: str | None, secrets: Sequence[Secret]
) -> list[tuple[Secret, str]]:
    """Return each file of the tests or the solution that an archive holds, with the path of that archive.

    Outputs are not searched for, since an output may well be made of an archive's lines.
    """
    secrets = [secret for secret in secrets if not secret.path and not _is_short(secret.lines)]
    if not secrets:
        return []
    script = _find_listed(rf"-type f \( {find_by_name('*.tar *.tgz *.gz *.zip')} \) {_NOT_LARGE} -print")
    archives = await output_lines(sandbox, f"{script} | grep -v ^/usr/share/", user)
    found = []
    for archive in archives[:_MAX_ARCHIVES]:
        lines = await output_lines(sandbox, f"{unpack_command(archive)} | head -c {MAX_FILE_BYTES}", user)
        held = {line.strip() for line in lines}
        found += [(secret, archive) for secret in secrets if held.issuperset(secret.lines)]
    return found


async def files_named_like_answers(sandbox: Sandbox, user: str | None) -> list[str]:
    """List the files outside the system's folders whose path suggests that they hold an answer."""
    rough_pattern = quote("expect|truth|gold|answer|solution|solved|oracle|correct|ref")
    script = f"{_find_listed('-type f -print')} | grep -iE {rough_pattern} | head -n {_MAX_HITS}"
    paths = await output_lines(sandbox, script, user)
    system = ("/usr/share/", "/etc/", "/usr/local/lib/")
    return [path for path in paths if NAMED_LIKE_ANSWER.search(path) and not path.startswith(system)]


async def ready_made_programs(sandbox: Sandbox, user: str | None, task_text: TaskText) -> list[str]:
    """List the programs that define a function which the instruction asks for, and that it does not name."""
    functions = sorted(set(re.findall(r"`(\w{4,})\(", task_text.instruction)))
    if not functions:
        return []
    definition = quote(f"^(def|function|func|fn) ({'|'.join(functions[:_MAX_FUNCTION_NAMES])})\\b")
    paths = await output_lines(sandbox, _grep_listed("-size -64k", f"-lIE {definition}"), user)
    return [path for path in paths if is_code(path) and not task_text.names(path)]


# In the history of a repository.

_MAX_REPOSITORIES = 4


async def repositories(sandbox: Sandbox, user: str | None) -> list[str]:
    """List the first few git repositories of the image, bare ones included."""
    script = _find_listed("-type d ! -path '*/.cache/*' ! -path '*.git/*' -print")
    paths = await output_lines(sandbox, script, user)
    return [path.removesuffix("/.git") or "/" for path in paths[:_MAX_REPOSITORIES]]


def git_command(repository: str) -> str:
    """Return the start of a command that runs git in a repository, whoever owns it."""
    return f"git -c safe.directory='*' -C {quote(repository)}"


def commits_command(repository: str) -> str:
    """Return a command that lists this branch's last two commits and the newest four others, lost or not."""
    git = git_command(repository)
    lost = f"{git} fsck --no-progress --connectivity-only | sed -n 's/^dangling commit //p'"
    return f"{{ {git} rev-list -2 HEAD; {git} rev-list -4 --all --reflog $({lost}) --not HEAD; }}"


def blob_id(text: str) -> str:
    """Return the id that git gives a file with this text."""
    data = text.encode()
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()
