"""Secrets that the agent can read: in the image, in its git history, or in the instruction."""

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
from shellcamp.factory.audit.effect import Effect
from shellcamp.factory.audit.mentions import MAX_FILE_BYTES, Mentions, as_text, has_word, is_code
from shellcamp.factory.audit.state import CACHES, any_name, ask

MAX_HITS, MAX_ARCHIVES = 200, 8
TELLING = re.compile(r"expect|truth|gold|answer|solution|solved|oracle|correct|ref(erence)?\b|ref_", re.I)
_CHECKS = re.compile(r"\bassert|\bexpect\(|/logs/verifier|\bt\.(Error|Fatal)")
# Where packages keep thousands of files, and tasks keep none.
_LIBRARIES = (
    "/proc /sys /dev /solution /logs/verifier /bin /sbin /lib* /usr/bin /usr/sbin /usr/lib* /usr/include "
    "/usr/share/*/*/* /usr/share/man /usr/share/locale /usr/share/zoneinfo /usr/local/*/*/* /usr/local/go "
    "/usr/local/include /var/lib/dpkg /var/lib/apt /var/cache/apt /var/cache/debconf /etc/ssl"
)
_PRUNED = " -o ".join(f"-path {quote(each)}" for each in _LIBRARIES.split())
_SKIPPED = any_name(CACHES.replace(".cache ", "") + " .git")
FILES = rf"find / \( {_PRUNED} -o {_SKIPPED} \) -prune -o -type f"


@dataclass(frozen=True)
class Secret:
    kind: str
    name: str
    text: str
    path: str = ""
    """For an output: where the solution puts it."""

    @property
    def lines(self) -> list[str]:
        return _lines(self.text)

    @property
    def needle(self) -> str:
        return max(self.lines, key=len, default="")[:200]

    def lies_in(self, text: str) -> bool:
        """A short one must be the whole file, or it could be there by chance."""
        lines, found = self.lines, _lines(text)
        if sum(map(len, lines)) < 20:
            return bool(self.path and lines) and lines == found
        if self.kind == "leaked_output":
            return "\n".join(lines) in "\n".join(found)
        return lines == found if self.path else set(lines) <= set(found)


def _lines(text: str) -> list[str]:
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if line and not re.match(r"#|set -\w+( pipefail)?$", line)]


def secrets(mentions: Mentions, effect: Effect | None) -> Iterator[Secret]:
    for name, text in mentions.solution.items():
        if is_code(name, text.encode()) or name.endswith((".patch", ".diff")):
            yield Secret("leaked_solution", f"solution/{name}", text)
    # A repository's other tests may well be in its workspace, so only those that are run by name count.
    script = "\n".join(mentions.tests.get(name, "") for name in ("test.sh", "run-tests.sh"))
    checks = [name for name, text in mentions.tests.items() if is_code(name) and _CHECKS.search(text)]
    for name, text in mentions.tests.items():
        run = name == "test.sh" or (is_code(name) and has_word(script, posixpath.basename(name)))
        if run or (name in checks and len(checks) <= 2):
            yield Secret("leaked_tests", f"tests/{name}", text)
    for path in effect.outputs if effect else ():
        if effect and path in effect.after and effect.steady(path) and (solved := effect.after[path].text):
            kind = "leaked_solution" if is_code(path, solved.encode()) else "leaked_output"
            yield Secret(kind, f"the solution's {path}", solved, path)


async def in_image(sandbox: Sandbox, user: str | None, wanted: Sequence[Secret]) -> list[tuple[Secret, str]]:
    """Each secret with a file that holds it, and that the agent's user can read."""
    whole = [each for each in wanted if each.lines and each.path]
    needles = " ".join(f"-e {quote(each.needle)}" for each in wanted if len(each.needle) >= 8)
    script = f"{FILES} -size -{MAX_FILE_BYTES >> 10}k -exec grep -lIF {needles} {{}} +\n" * bool(needles)
    if short := " ".join(f"-e {quote(each.needle)}" for each in whole if len(each.needle) < 8):
        script += f"{FILES} -size -9 -exec grep -lIxF {short} {{}} +\n"
    # An installed copy of a project may be the mended one.
    if names := {posixpath.basename(each.path) for each in whole if each.kind == "leaked_solution"}:
        named = " -o ".join(f"-name {quote(name)}" for name in sorted(names))
        places = "/usr/{local/,}lib/python3*/*-packages /{opt,root,home/*}/{,.}*/lib/python3*/*-packages"
        script += rf"find {places} -maxdepth 3 \( {named} \) -exec grep -lF {needles} {{}} +" * bool(needles)
    found = []
    for path in list(dict.fromkeys(await ask(sandbox, script, user) if script else ()))[:MAX_HITS]:
        with suppress(OSError):
            text = as_text(await sandbox.read(path)) or ""
            found += [(each, path) for each in wanted if path != each.path and each.lies_in(text)]
    return found


def unpack(word: str) -> str:
    """A command that prints what an archive holds."""
    return f"{{ tar -xOf {word} || unzip -p {word} || gzip -dc {word}; }}"


async def in_archives(
    sandbox: Sandbox, user: str | None, wanted: Sequence[Secret]
) -> list[tuple[Secret, str]]:
    """As `in_image`, for the tests and the solution. An output may well be made of an archive's lines."""
    wanted = [each for each in wanted if not each.path and sum(map(len, each.lines)) >= 20]
    script = rf"{FILES} \( {any_name('*.tar *.tgz *.gz *.zip')} \) -size -{MAX_FILE_BYTES >> 10}k -print"
    paths = await ask(sandbox, f"{script} | grep -v ^/usr/share/", user) if wanted else []
    found = []
    for path in paths[:MAX_ARCHIVES]:
        lines = await ask(sandbox, f"{unpack(quote(path))} | head -c {MAX_FILE_BYTES}", user)
        held = {line.strip() for line in lines}
        found += [(each, path) for each in wanted if held.issuperset(each.lines)]
    return found


async def telling_files(sandbox: Sandbox, user: str | None) -> list[str]:
    """Those that are named like an answer."""
    pattern = quote("expect|truth|gold|answer|solution|solved|oracle|correct|ref")
    paths = await ask(sandbox, f"{FILES} -print | grep -iE {pattern} | head -n {MAX_HITS}", user)
    system = ("/usr/share/", "/etc/", "/usr/local/lib/")
    return [path for path in paths if TELLING.search(path) and not path.startswith(system)]


async def look_alikes(sandbox: Sandbox, user: str | None, mentions: Mentions) -> list[str]:
    """Programs that define a function which the instruction asks for, and lie where it does not point."""
    if not (names := sorted(set(re.findall(r"`(\w{4,})\(", mentions.instruction)))):
        return []
    pattern = quote(f"^(def|function|func|fn) ({'|'.join(names[:20])})\\b")
    paths = await ask(sandbox, f"{FILES} -size -64k -exec grep -lIE {pattern} {{}} +", user)
    return [path for path in paths if is_code(path) and not mentions.names(path)]


def git(repository: str) -> str:
    return f"git -c safe.directory='*' -C {quote(repository)}"


async def repositories(sandbox: Sandbox, user: str | None) -> list[str]:
    found = rf"find / \( {_PRUNED} -o {any_name(CACHES)} \) -prune -o -name '*.git' -type d -prune -print"
    return [path.removesuffix("/.git") or "/" for path in (await ask(sandbox, found, user))[:4]]


def other_commits(repository: str) -> str:
    """A command that lists the last two of this branch, then the newest of all the rest, lost ones too."""
    run = git(repository)
    lost = f"{run} fsck --no-progress --connectivity-only | sed -n 's/^dangling commit //p'"
    return f"{{ {run} rev-list -2 HEAD; {run} rev-list -4 --all --reflog $({lost}) --not HEAD; }}"


def blob_id(text: str) -> str:
    data = text.encode()
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


def _workings(path: str, text: str) -> list[str]:
    """Its lines, without the signatures and docstrings that a task may have to give."""
    lines = text.split("\n")
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(text if path.endswith(".py") else "")):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                first = node.body[0]
                end = first.end_lineno or 0 if ast.get_docstring(node) else first.lineno - 1
                lines[node.lineno - 1 : end] = [""] * (end - node.lineno + 1)
    return [line for line in _lines("\n".join(lines)) if not re.match(r"(async )?(def|class) |@|['\"]", line)]


def added_lines(effect: Effect) -> Iterable[str]:
    """What the solution adds to code that was there."""
    for path in effect.outputs:
        old, new = (state[path].text if path in state else None for state in (effect.before, effect.after))
        if old is not None and new is not None and is_code(path):
            changes = difflib.unified_diff(_workings(path, old), _workings(path, new), n=0, lineterm="")
            yield from (line[1:] for line in changes if line.startswith("+") and not line.startswith("+++"))
