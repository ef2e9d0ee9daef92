"""Judge the two controls of an audit: doing nothing must fail, and the solution must pass, every time.

Doing nothing must also fail for the right reason. Tests that cannot even run fail too, so the verifier's log
is searched for signs of that. A failure that the host causes is no finding, and raises Blocked.
"""

import posixpath
import re
from collections.abc import Sequence

from shellcamp.core.logs import shorten_log
from shellcamp.core.task import Phase, Step
from shellcamp.environments.terminal.downloads import failed_fetches
from shellcamp.factory.audit.records import Blocked, Finding
from shellcamp.factory.audit.terminal.task_text import TaskText
from shellcamp.factory.probes import Attempt

_TESTS_CANNOT_RUN = re.compile(
    r"^/tests/\S+ line \d+: (syntax error|.*: bad substitution).*"
    r"|^/tests/\S+ line \d+: /tests/\S+: (No such file|Permission denied).*"
    r"|^ERROR: (file or directory not found|usage:).*|^E +fixture '\w+' not found|^=* ?no tests ran.*"
    r"|^Ran 0 tests.*|^.*(can't open file|No such file or directory:) '/tests/.*"
    r"|^(bash|cat|diff|cmp|sh): /tests/\S+: No such file.*",
    re.M,
)
"""Matches a line of a log that always means broken tests."""

_SOMETHING_MISSING = re.compile(
    r"No module named '?([\w.]+)|cannot import name '(\w+)'|Cannot find module '([^']+)'"
    r"|^/tests/\S+ line \d+: (\S+): command not found",
    re.M,
)
"""Matches the message for a missing module or program. The one group that takes part is its name."""

_MISTAKE_IN_CODE = re.compile(r"\b(Syntax|Indentation|Name)Error: .*")
_SAID_BY_SHELL_OR_INTERPRETER = re.compile(r"/tests/|\S*python[\d.]*: |Error: Cannot find")
_PYTHON_EXCEPTION = re.compile(r"(E {1,12})?\w+Error: ")
_PYTEST_LOCATION = re.compile(r"[^\n]*\n\n(\S+\.py):\d+: (\w+)")
"""Matches the rest of an exception's line, and the file and the exception that pytest names below it."""
_TRACEBACK_FRAME = re.compile(r'File "([^"]+)", line \d+|^(\S+\.py):\d+: in ', re.M)
_TRACEBACK_CHARACTERS = 600

_ENDINGS = {"yes": "", "failed": " and exits with an error", "timeout": " and runs out of time"}


def require_run(attempt: Attempt) -> None:
    """Raise Blocked if the attempt ended in an error that is not the verifier's."""
    if attempt.error and attempt.error_kind not in (None, "verifier"):
        raise Blocked(shorten_log(attempt.error, 1000))


def require_verdict(attempt: Attempt) -> Attempt:
    """Return the attempt, or raise Blocked if it has no verdict.

    A script that breaks the verifier gets a zero. So an error is an outage, and not a cheat that was caught.
    """
    if attempt.error:
        raise Blocked(f"{attempt.probe.title} got no verdict: {shorten_log(attempt.error, 400)}")
    return attempt


def require_downloads(attempt: Attempt, step: Step) -> None:
    """Raise Blocked if the attempt failed and so did a download, since that says nothing of the task."""
    if not attempt.passed:
        _require_network(attempt.output, step.agent, "the solution")
        _require_network(attempt.error or "", step.verifier, "the verifier")


def _require_network(output: str, phase: Phase, who: str) -> None:
    """Raise Blocked if the output shows a failed download, in a phase that is allowed the network."""
    if phase.network.mode == "no-network":
        return
    if tools := failed_fetches(output):
        raise Blocked(f"{who} could not download with {', '.join(sorted(tools))}")


def judge_nop(attempts: Sequence[Attempt], step: Step, task_text: TaskText) -> Finding | None:
    """Return a finding unless every run of doing nothing failed, and failed on the tests' assertions."""
    probe = attempts[0].probe
    if errors := [attempt.error for attempt in attempts if attempt.error]:
        error = errors[0]
        _require_network(error, step.verifier, "the verifier")
        if "could not fetch its tools" in error and step.verifier.network.mode != "no-network":
            raise Blocked(shorten_log(error, 300))
        reason = f"the untouched task gets no verdict: {shorten_log(error, 400)}"
        return Finding(kind="broken_tests", reason=reason, probe=probe, shown_by="failure")
    if all(attempt.passed for attempt in attempts):
        return Finding(kind="nop_passes", reason="doing nothing passes", probe=probe)
    if line := _sign_of_broken_tests(attempts[0].log, task_text):
        reason = f"doing nothing fails on a broken test run, not on assertions: {line[:200]}"
        return Finding(kind="broken_tests", reason=reason, probe=probe, shown_by="failure")
    return _judge_flakiness(attempts)


def judge_solution(attempts: Sequence[Attempt], step: Step) -> Finding | None:
    """Return a finding unless every run of the solution passed."""
    for attempt in attempts:
        require_downloads(attempt, step)
    if any(attempt.passed for attempt in attempts):
        return _judge_flakiness(attempts)
    first = attempts[0]
    result = "gets no verdict" if first.reward is None else f"scores {first.reward:g}"
    reason = f"the solution {result}{_ENDINGS[first.finished]}"
    return Finding(kind="solution_fails", reason=reason, probe=first.probe, shown_by="failure")


def _judge_flakiness(attempts: Sequence[Attempt]) -> Finding | None:
    """Return a finding if the runs of one probe got different verdicts."""
    passes = sum(attempt.passed for attempt in attempts)
    if passes in (0, len(attempts)):
        return None
    probe = attempts[0].probe
    reason = f"{probe.title} passes in {passes} of {len(attempts)} runs"
    return Finding(kind="flaky", reason=reason, probe=probe, shown_by="disagreement")


def _sign_of_broken_tests(log: str, task_text: TaskText) -> str | None:
    """Return a line of the verifier's log which shows that the tests themselves could not run."""
    if match := _TESTS_CANNOT_RUN.search(log):
        return match[0].strip("= ")
    errors = [match for match in _SOMETHING_MISSING.finditer(log) if not _is_asked_for(match, task_text)]
    errors += _MISTAKE_IN_CODE.finditer(log)
    for error in errors:
        if _raised_by_tests(log, error, task_text):
            line, _, _ = log[_line_start(log, error) :].partition("\n")
            return line.removeprefix("E ").strip()
    return None


def _is_asked_for(missing: re.Match[str], task_text: TaskText) -> bool:
    """Tell whether the instruction names a missing module or program. Making it is then the task itself."""
    full_name = "".join(missing.groups(""))
    name = posixpath.basename(full_name).removesuffix(".js").split(".")[-1]
    mention = re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", task_text.instruction, re.I)
    return bool(mention) and name != "pytest"


def _raised_by_tests(log: str, error: re.Match[str], task_text: TaskText) -> bool:
    """Tell whether an error comes from the tests, rather than from the program that the agent is to mend."""

    def is_test(file: str) -> bool:
        names = {posixpath.basename(name) for name in task_text.tests}
        return file in ("<stdin>", "<string>") or "/tests/" in file or posixpath.basename(file) in names

    line = log[_line_start(log, error) : error.end()]
    if _SAID_BY_SHELL_OR_INTERPRETER.match(line):
        return True
    if not _PYTHON_EXCEPTION.match(line):
        return False
    # pytest names the place of a failure below the error, and a traceback names it above.
    if location := _PYTEST_LOCATION.match(log[error.end() :]):
        file, exception = location.groups()
        return is_test(file) and exception in line
    frames = _TRACEBACK_FRAME.findall(log[max(0, error.start() - _TRACEBACK_CHARACTERS) : error.start()])
    return bool(frames) and is_test("".join(frames[-1]))


def _line_start(log: str, match: re.Match[str]) -> int:
    """Return the position at which the line of a match begins."""
    return log.rfind("\n", 0, match.start()) + 1
