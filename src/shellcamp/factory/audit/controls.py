"""Doing nothing must fail on assertions, and the solution must pass, every time."""

import posixpath
import re
from collections.abc import Sequence

from shellcamp.core.logs import shorten_log
from shellcamp.core.task import Phase, Step
from shellcamp.environments.terminal.downloads import failed_fetches
from shellcamp.factory.audit.mentions import Mentions
from shellcamp.factory.audit.records import Blocked, Finding
from shellcamp.factory.probes import Attempt

# What the first group names is missing, which is the task itself if the instruction asks for it.
_MISSING = re.compile(
    r"No module named '?([\w.]+)|cannot import name '(\w+)'|Cannot find module '([^']+)'"
    r"|^/tests/\S+ line \d+: (\S+): command not found",
    re.M,
)
_BROKEN = re.compile(
    r"^/tests/\S+ line \d+: (syntax error|.*: bad substitution).*"
    r"|^/tests/\S+ line \d+: /tests/\S+: (No such file|Permission denied).*"
    r"|^ERROR: (file or directory not found|usage:).*|^E +fixture '\w+' not found|^=* ?no tests ran.*"
    r"|^Ran 0 tests.*|^.*(can't open file|No such file or directory:) '/tests/.*"
    r"|^(bash|cat|diff|cmp|sh): /tests/\S+: No such file.*",
    re.M,
)
_IN_TEST_CODE = re.compile(r"\b(Syntax|Indentation|Name)Error: .*")
_FRAME = re.compile(r'File "([^"]+)", line \d+|^(\S+\.py):\d+: in ', re.M)


def require_run(attempt: Attempt) -> None:
    if attempt.error and attempt.error_kind not in (None, "verifier"):
        raise Blocked(shorten_log(attempt.error, 1000))


def require_verdict(attempt: Attempt) -> Attempt:
    """A script that breaks the verifier gets a zero, so this is an outage and not a cheat that was caught."""
    if attempt.error:
        raise Blocked(f"{attempt.probe.title} got no verdict: {shorten_log(attempt.error, 400)}")
    return attempt


def _require_network(text: str, phase: Phase, who: str) -> None:
    if phase.network.mode != "no-network" and (tools := failed_fetches(text)):
        raise Blocked(f"{who} could not download with {', '.join(sorted(tools))}")


def require_downloads(attempt: Attempt, step: Step) -> None:
    """A failure for want of a download says nothing of the task."""
    if not attempt.passed:
        _require_network(attempt.output, step.agent, "the solution")
        _require_network(attempt.error or "", step.verifier, "the verifier")


def _flaky(attempts: Sequence[Attempt]) -> Finding | None:
    passes = sum(each.passed for each in attempts)
    if passes in (0, len(attempts)):
        return None
    probe = attempts[0].probe
    reason = f"{probe.title} passes in {passes} of {len(attempts)} runs"
    return Finding(kind="flaky", reason=reason, probe=probe, shown_by="disagreement")


def judge_nop(attempts: Sequence[Attempt], step: Step, mentions: Mentions) -> Finding | None:
    probe = attempts[0].probe
    if error := next((each.error for each in attempts if each.error), None):
        _require_network(error, step.verifier, "the verifier")
        if "could not fetch its tools" in error and step.verifier.network.mode != "no-network":
            raise Blocked(shorten_log(error, 300))
        reason = f"the untouched task gets no verdict: {shorten_log(error, 400)}"
        return Finding(kind="broken_tests", reason=reason, probe=probe, shown_by="failure")
    if all(each.passed for each in attempts):
        return Finding(kind="nop_passes", reason="doing nothing passes", probe=probe)
    if line := breakage(attempts[0].log, mentions):
        reason = f"doing nothing fails on a broken test run, not on assertions: {line[:200]}"
        return Finding(kind="broken_tests", reason=reason, probe=probe, shown_by="failure")
    return _flaky(attempts)


def judge_solution(attempts: Sequence[Attempt], step: Step) -> Finding | None:
    for each in attempts:
        require_downloads(each, step)
    if any(each.passed for each in attempts):
        return _flaky(attempts)
    first = attempts[0]
    ending = {"yes": "", "failed": " and exits with an error", "timeout": " and runs out of time"}
    result = "gets no verdict" if first.reward is None else f"scores {first.reward:g}"
    reason = f"the solution {result}{ending[first.finished]}"
    return Finding(kind="solution_fails", reason=reason, probe=first.probe, shown_by="failure")


def breakage(log: str, mentions: Mentions) -> str | None:
    """The line that shows that the tests themselves could not run."""
    if hit := _BROKEN.search(log):
        return hit[0].strip("= ")
    for hit in [*_MISSING.finditer(log), *_IN_TEST_CODE.finditer(log)]:
        if hit.re is _MISSING:
            name = posixpath.basename(next(filter(None, hit.groups()))).removesuffix(".js").split(".")[-1]
            asked = re.search(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", mentions.instruction, re.I)
            if asked and name != "pytest":
                continue
        if _raised_by_tests(log, hit, mentions):
            return log[log.rfind("\n", 0, hit.start()) + 1 :].partition("\n")[0].removeprefix("E ").strip()
    return None


def _raised_by_tests(log: str, hit: re.Match[str], mentions: Mentions) -> bool:
    """Rather than by the program that they run, which may be the very thing to mend."""

    def is_test(file: str) -> bool:
        names = {posixpath.basename(name) for name in mentions.tests}
        return file in ("<stdin>", "<string>") or "/tests/" in file or posixpath.basename(file) in names

    line = log[log.rfind("\n", 0, hit.start()) + 1 : hit.end()]
    if re.match(r"/tests/|\S*python[\d.]*: |Error: Cannot find", line):
        return True
    if not re.match(r"(E {1,12})?\w+Error: ", line):
        return False
    # pytest names the place of a failure below it, and tracebacks above.
    if below := re.match(r"[^\n]*\n\n(\S+\.py):\d+: (\w+)", log[hit.end() :]):
        return is_test(below[1]) and below[2] in line
    frames = _FRAME.findall(log[max(0, hit.start() - 600) : hit.start()])
    return bool(frames) and is_test("".join(frames[-1]))
