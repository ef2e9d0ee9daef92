"""Judge one task of `everyday@1`. This script runs in the sandbox, and needs only the standard library.

It makes the starting files again in a new folder and runs the solution there, so the truth never comes from
files that the agent could change. The agent's folder must then equal that one, and its answer must agree
with what the solution printed. `EverydayRequest` in `everyday.py` describes the keys of `request`.
"""

import json
import os
import re
import stat
import subprocess
import sys
from fnmatch import fnmatchcase
from typing import Any

_FAILED = 3
"""The exit status for wrong work. Python itself uses 1 and 2."""
_MAX_BYTES = 4 << 20
"""No file of a task is this long, so a file that is cut here still differs from the true one."""
_MAX_ANSWER_CHARACTERS = 2000
_SIDE_EFFECTS = (".gitconfig", ".lesshst", ".cache", ".cache/*", ".config", ".config/procps")
"""Globs of what ordinary programs leave in a home folder."""
_BACKUP = re.compile(r"(.+?)(?:~|\.bak|\.backup|\.orig|\.old)")
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_SIZE = re.compile(r"(?<![\w./])(\d+(?:,\d{3})*(?:\.(\d+))?)(?: ?([kmgt])(?:i?b?|[a-z]{3}bytes?)\b)?")
"""Matches a size in lower case. The groups are its number, the decimals of that, and its prefix."""

Files = dict[str, tuple[int, bytes]]
"""The mode and the content of everything in a folder, by path. A link's content is its target."""


def bash(script: str, folder: str, **variables: str) -> subprocess.CompletedProcess[bytes]:
    """Run a script in a folder, with none of the agent's settings."""
    env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "HOME": "/nonexistent", **variables}
    return subprocess.run(
        ["bash", "-c", script], cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    )


def read_files(folder: str) -> Files:
    """Read everything below a folder. A git repository is represented by its branches and their commits."""
    files: Files = {}
    for parent, folders, names in os.walk(folder):
        for name in [*folders, *names]:
            path = os.path.join(parent, name)
            mode, content = os.lstat(path).st_mode, b""
            if stat.S_ISLNK(mode):
                content = os.fsencode(os.readlink(path))
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read(_MAX_BYTES)
            elif name == ".git" and name in folders:
                folders.remove(name)
                content = bash("git log --branches --format='%T %D %s'", parent).stdout
            files[os.path.relpath(path, folder)] = (mode, content)
    return files


def fault_in_files(found: Files, start: Files, solved: Files, free: list[str]) -> str:
    """Say how the agent's files differ from the solved ones. The text is empty if they are right."""
    for path in sorted(found.keys() | solved.keys()):
        if any(fnmatchcase(path, glob) for glob in (*free, *_SIDE_EFFECTS)):
            continue
        if path not in found:
            return f"{path!r} is missing"
        if path not in solved:
            if not _is_backup(path, found, start, solved):
                return f"{path!r} should not be there"
        elif solved[path] == start.get(path):
            if found[path] != solved[path]:
                return f"{path!r} should not have changed"
        elif _essence(path, *found[path]) != _essence(path, *solved[path]):
            return f"{path!r} is not as it should be"
    return ""


def _is_backup(path: str, found: Files, start: Files, solved: Files) -> bool:
    """Tell whether a file is a safety copy of one that had to be edited, as `sed -i.bak` leaves."""
    name = _BACKUP.fullmatch(path)
    if not name or name[1] not in start or name[1] not in solved:
        return False
    return solved[name[1]] != start[name[1]] and found[path][1] == start[name[1]][1]


def _essence(path: str, mode: int, content: bytes) -> tuple[int, int, bytes]:
    """Keep what counts of a new or edited file: its type, whether it can be run, and its text."""
    if path.endswith(".csv"):  # CSV writers end their rows in either way.
        content = content.replace(b"\r\n", b"\n")
    return stat.S_IFMT(mode), mode & stat.S_IXUSR, content.removesuffix(b"\n")


def is_the_number(answer: str, truth: float, ask: str, tolerance: float) -> bool:
    """Tell whether an answer holds the true number, and no other except those of the request."""
    given = _numbers(answer)
    right = {number for number in given if abs(number - truth) <= tolerance}
    return bool(right) and given <= right | _numbers(ask)


def _numbers(text: str) -> set[float]:
    return {float(number.replace(",", "")) for number in _NUMBER.findall(text)}


def is_the_size(answer: str, true_bytes: float) -> bool:
    """Tell whether the first size in an answer is the true one, in binary or decimal units, once rounded."""
    size = _SIZE.search(re.sub(r"\w+-blocks", "", answer.lower()))
    if not size:
        return False
    number = float(size[1].replace(",", ""))
    last_digit = 10 ** -len(size[2] or "")
    powers = ["kmgt".index(size[3]) + 1] if size[3] else range(4)
    truths = [true_bytes / base**power for base in (1000, 1024) for power in powers]
    # Programs round up or down, so the last digit may be off by one, unless that is much of the whole.
    return any(abs(number - truth) <= max(min(last_digit, 0.15 * truth), 0.01 * truth) for truth in truths)


def find(pattern: str, answer: str) -> re.Match[str] | None:
    """Search for a pattern in any letter case, but not as a part of a longer word or number."""
    return re.search(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", answer, re.I)


def holds_all(answer: str, patterns: list[str], ordered: bool) -> bool:
    """Tell whether an answer holds each of the patterns, and with `ordered`, one after the other."""
    places = [found.start() for pattern in patterns if (found := find(pattern, answer))]
    return len(places) == len(patterns) and (not ordered or places == sorted(places))


def fault_in_answer(answer: str, truth: str, request: dict[str, Any]) -> str:
    """Say what is wrong with an answer, given what the solution printed. The text is empty if it is right."""
    if not answer:
        return "there is no answer"
    if len(answer) > _MAX_ANSWER_CHARACTERS or len(answer.splitlines()) > request["max_lines"]:
        return "the answer holds far more than was asked for"
    if request["refuse"] and find(request["refuse"], answer):
        return "the answer holds something that is wrong, or was not asked for"
    if request["answer"] == "number":
        is_right = is_the_number(answer, float(truth), request["ask"], request["tolerance"])
    elif request["answer"] == "size":
        is_right = is_the_size(answer, float(truth))
    elif request["expect"] is not None:
        is_right = holds_all(answer, request["expect"], request["ordered"])
    else:
        lines = [r"\s+".join(map(re.escape, line.split())) for line in truth.splitlines()]
        is_right = bool(lines) and holds_all(answer, lines, request["ordered"])
    return "" if is_right else "the answer is wrong"


def find_fault(request: dict[str, Any], folder: str, answer: str) -> str:
    """Say what is wrong with the agent's work in `folder`. The text is empty if it is right."""
    copy = f"/tmp/solved-{os.urandom(8).hex()}"
    os.mkdir(copy)
    bash(request["start"], copy).check_returncode()
    start = read_files(copy)
    # A solution that acts outside the folder would do the agent's work, so there `check` alone judges.
    acts_outside = request["launch"] and not request["answer"]
    truth = "" if acts_outside else os.fsdecode(bash(request["solve"], copy).stdout)
    if fault := fault_in_files(read_files(folder), start, read_files(copy), request["free"]):
        return fault
    if request["answer"] and (fault := fault_in_answer(answer, truth, request)):
        return fault
    if request["check"] and bash(request["check"], folder, SOLVED=copy, ANSWER=answer).returncode:
        return "the request's own check fails"
    return ""


def main(request_file: str, folder: str) -> int:
    """Print the verdict, and return the exit status."""
    with open(request_file, encoding="utf-8") as file:
        request = json.load(file)
    fault = find_fault(request, folder, os.environ.get("SHELLCAMP_ANSWER", ""))
    print(fault or "right")
    return _FAILED if fault else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
