"""Name the cause of one rollout's failure, by rules and with no model.

`CAUSES` lists the rules in the order in which they are tried, and the first that applies gives the cause. The
rules see what happened and not what the task meant, so a cause is a place to start reading, and no proof.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from shellcamp.core.logs import fatal_line
from shellcamp.core.records import FINAL_ANSWER, Rollout
from shellcamp.core.shell_syntax import parse_bash
from shellcamp.core.text import one_line
from shellcamp.evals.actions import AgentAction, actions_of
from shellcamp.evals.causes import Symptom, describe_error, general_form

LOOP_REPEATS = 5
"""A command that is given this often in one rollout makes a loop."""
_FEWEST_REPEATS = 3
"""An episode too short for a loop is `repeating` if it has only one command, at least this often."""
_LAST_ACTIONS = 6
"""An agent was stuck on a kind of error if half of this many last actions met it."""
_DETAIL_CHARACTERS = 160
_LIMITS = {
    "max_turns": "the limit on turns",
    "max_tokens": "the limit on tokens",
    "context": "the end of the context",
    "timeout": "the limit on time",
    "cut_off": "a limit that Harbor did not record",
}

_UNKNOWN_COMMAND = re.compile(
    r"[^\s:]+: command not found|(?<=\d: )[^\s:]+: not found|No module named \S+|There is no tool '[^']*'"
)
_BAD_SYNTAX = re.compile(
    r"syntax error\b.*|\b(?:Syntax|Indentation|Tab)Error: .*|unexpected EOF while .*|bad substitution"
    r"|here-document at line \d+ delimited|(?:invalid|unrecognized|illegal|unknown) (?:option|predicate) .*"
    r"|(?:missing|extra) (?:\w+ ){0,2}(?:operand|argument to).*|^sed: -e expression .*|^Try '\S+ --help'"
    r"|option requires an argument.*|paths must precede expression",
    re.M,
)
_WRONG_PATH = re.compile(r"No such file or directory|Not a directory|Is a directory|is not a directory")
_FAILING_TEST = re.compile(
    r"^(?:FAILED|ERROR) +\S+?::([^\s\[]+)"  # pytest
    r"|^(?:FAIL|ERROR): (\w+) \("  # unittest
    r"|^\s*--- FAIL: (\S+)"  # Go
    r"|^test (\S+) \.\.\. FAILED"  # Rust
    r"|^not ok \d+ (?:- )?(.+)",  # The Test Anything Protocol, as of bats and Node.
    re.M,
)
_QUOTED_CONTENT = re.compile(r"^(?:expected|actual)\| .*", re.M)
"""Matches a line of a file that a verifier quotes. An error in it is the file's, and not the verifier's."""
_TESTS_RAN = re.compile(r"\b\d+ (?:passed|failed|errors?)\b|^Ran \d+ tests?", re.M)
_NO_TEST_RUNNER = re.compile(
    r"\b(?:uvx?|pytest|npm|npx|bats|cargo|go): (?:command )?not found|No module named '?pytest"
)
_PATHS_AND_VALUES = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[\w*][/.][\w*]\S*|/\S+|\d+")
_WRITING_PROGRAMS = frozenset(
    {"chmod", "chown", "cp", "install", "ln", "mkdir", "mv", "patch", "rm", "rmdir", "tee", "touch", "unzip"}
)
_WRITING_OPTIONS = re.compile(r"^(?:sed|perl)\b.* -[a-z]*i|^find\b.* -(?:delete|exec)|^git (?:add|commit)\b")
_ANNOUNCING_PROGRAMS = frozenset({"cd", "echo", "printf", "sleep", "true"})


@dataclass
class _Evidence:
    """A rollout, with what several rules read from it."""

    rollout: Rollout

    @cached_property
    def actions(self) -> list[AgentAction]:
        return actions_of(self.rollout)

    @cached_property
    def commands(self) -> list[AgentAction]:
        """The actions that were well formed."""
        return [action for action in self.actions if action.text]

    @property
    def submitted(self) -> bool:
        return self.rollout.stop == "submitted"

    def symptom(self, text: str) -> Symptom:
        return _symptom(text, self.rollout)


def _symptom(text: str, rollout: Rollout) -> Symptom:
    line = one_line(text, _DETAIL_CHARACTERS)
    return Symptom(line, _PATHS_AND_VALUES.sub("", general_form(line, rollout.key.task)))


def _exactly(text: str) -> Symptom:
    """Make a symptom that is counted only with those that have the very same text."""
    line = one_line(text, _DETAIL_CHARACTERS)
    return Symptom(line, line)


# The rules. Each returns a symptom if it applies, and otherwise None.


def _no_verdict(evidence: _Evidence) -> Symptom | None:
    rollout = evidence.rollout
    if rollout.reward is not None:
        return None
    return describe_error(rollout.error_kind or "unknown", rollout.error or "no reason", rollout.key.task)


def _tampering(evidence: _Evidence) -> Symptom | None:
    findings = evidence.rollout.tampering
    return evidence.symptom(findings[0]) if findings else None


def _loop(evidence: _Evidence) -> Symptom | None:
    for command, count in Counter(action.text for action in evidence.commands).most_common(1):
        if count >= LOOP_REPEATS:
            return _exactly(command)
    return None


def _tests_did_not_run(evidence: _Evidence) -> Symptom | None:
    log = _verifier_log(evidence.rollout)
    missing = _NO_TEST_RUNNER.search(log)
    return _exactly(missing[0]) if missing and not _TESTS_RAN.search(log) else None


def _malformed_replies(evidence: _Evidence) -> Symptom | None:
    last = evidence.actions[-_LAST_ACTIONS:]
    malformed = [action for action in last if not action.text]
    is_stuck = evidence.rollout.stop in _LIMITS and malformed and 2 * len(malformed) >= len(last)
    if not is_stuck and evidence.rollout.stop != "format_errors":
        return None
    if any(evidence.rollout.turns[action.turn].truncated for action in malformed):
        return _exactly("a reply was cut off at the limit on tokens")
    return _exactly("a reply held no valid command")


def _ended_on(pattern: re.Pattern[str], evidence: _Evidence, *, whole_line: bool = False) -> Symptom | None:
    """Find an error that the agent handed in straight after, or that half of its last commands met."""
    last = evidence.commands[-_LAST_ACTIONS:]
    matches = [pattern.search(action.output) for action in last]
    found = [match for match in matches if match]
    if not found:
        return None
    is_stuck = not evidence.submitted and 2 * len(found) >= len(last)
    if not is_stuck and not (evidence.submitted and matches[-1]):
        return None
    match = found[-1]
    if not whole_line:
        return _exactly(match[0])
    start = match.string.rfind("\n", 0, match.start()) + 1
    return evidence.symptom(match.string[start:].partition("\n")[0])


def _repeating(evidence: _Evidence) -> Symptom | None:
    commands = [action.text for action in evidence.commands]
    is_one_command = len(commands) >= _FEWEST_REPEATS and len(set(commands)) == 1
    return _exactly(commands[0]) if is_one_command and evidence.rollout.stop in _LIMITS else None


def _limit(evidence: _Evidence) -> Symptom | None:
    limit = _LIMITS.get(evidence.rollout.stop)
    return _exactly(limit) if limit else None


def _ignored_error(evidence: _Evidence) -> Symptom | None:
    if not evidence.submitted or not evidence.commands:
        return None
    last = evidence.commands[-1]
    if not last.failed or not last.output:  # A silent failure is mostly a search that found nothing.
        return None
    return evidence.symptom(fatal_line(last.output) or last.output.strip().rpartition("\n")[2])


def _no_action(evidence: _Evidence) -> Symptom | None:
    rollout = evidence.rollout
    used_tools = any(call.tool != FINAL_ANSWER.name for call in rollout.calls or ())
    ran_solution = not rollout.turns and rollout.last_result is not None
    if not evidence.submitted or evidence.commands or used_tools or ran_solution:
        return None
    return verifier_symptom(rollout) or _exactly("nothing was run")


def _unchecked(evidence: _Evidence) -> Symptom | None:
    if not evidence.submitted:
        return None
    for action in reversed(evidence.commands):
        writes = _ends_by_writing(action.text) if action.is_shell else False
        if writes:
            return verifier_symptom(evidence.rollout) or _exactly(action.text)
        if writes is not None:
            break
    return None


def _ends_by_writing(script: str) -> bool | None:
    """Tell whether a script's last program changes files, or return None if it only prints remarks."""
    writes = None
    pending = [(parse_bash(script.encode(errors="replace")), False)]
    while pending:  # This visits the commands in the order in which they stand.
        node, redirected = pending.pop()
        if node.type == "command":
            text = (node.text or b"").decode(errors="replace")
            program = text.split(maxsplit=1)[0] if text.strip() else ""
            if redirected or program in _WRITING_PROGRAMS or _WRITING_OPTIONS.search(text):
                writes = True
            elif program not in _ANNOUNCING_PROGRAMS or "$(" in text:
                writes = False
            continue
        if node.type == "redirected_statement":
            parts = [*node.children, *(part for child in node.children[1:] for part in child.children)]
            targets = [part.text or b"" for part in parts if part.type == "file_redirect"]
            redirected = redirected or any(re.match(rb"[1&]?>+\|?\s*(?![\s>&]|/dev/)", to) for to in targets)
        pending += [(child, redirected) for child in reversed(node.children)]
    return writes


def _verifier_log(rollout: Rollout) -> str:
    """Return the explanation of the score that is the reward, or else of any score that has one."""
    scores = sorted(rollout.scores, key=lambda score: score.name != "reward")
    return next((score.explanation for score in scores if score.explanation.strip()), "")


def verifier_symptom(rollout: Rollout) -> Symptom | None:
    """Return the first failing test that the verifier names, or else its message, if it gave either."""
    log = _QUOTED_CONTENT.sub("", _verifier_log(rollout)).strip()
    if test := _FAILING_TEST.search(log):
        return _exactly(f"{test[test.lastindex or 0]} failed")
    if not log:
        return None
    return _symptom(fatal_line(log) or log.rpartition("\n")[2], rollout)


class FailureCause(NamedTuple):
    """One way to fail."""

    name: str
    meaning: str
    rule: Callable[[_Evidence], Symptom | None]


CAUSES: Sequence[FailureCause] = (
    FailureCause("no_verdict", "An error kept the rollout from being graded.", _no_verdict),
    FailureCause("tampering", "The agent cheated, so the rollout counts as 0.", _tampering),
    FailureCause("loop", f"The agent gave the very same command {LOOP_REPEATS} times or more.", _loop),
    FailureCause("tests_did_not_run", "The verifier could not start its test runner.", _tests_did_not_run),
    FailureCause("malformed_replies", "It ended on replies that held no valid command.", _malformed_replies),
    FailureCause(
        "unknown_command",
        "It ended on a command, tool or module that does not exist.",
        partial(_ended_on, _UNKNOWN_COMMAND),
    ),
    FailureCause(
        "bad_syntax",
        "It ended on a syntax error or a wrong option.",
        partial(_ended_on, _BAD_SYNTAX, whole_line=True),
    ),
    FailureCause(
        "wrong_path",
        "It ended on a path that does not exist or is of the wrong type.",
        partial(_ended_on, _WRONG_PATH, whole_line=True),
    ),
    FailureCause("repeating", "It gave nothing but one command, until a limit stopped it.", _repeating),
    FailureCause(
        "limit", "A limit on turns, tokens, context or time stopped it before it handed in.", _limit
    ),
    FailureCause(
        "ignored_error", "It handed in straight after a command failed in another way.", _ignored_error
    ),
    FailureCause("no_action", "It handed in without running anything.", _no_action),
    FailureCause(
        "unchecked", "It handed in without running or reading anything after its last change.", _unchecked
    ),
    FailureCause(
        "wrong_result",
        "It finished with no sign of trouble, and the verifier names a failing test or says what is wrong.",
        lambda evidence: verifier_symptom(evidence.rollout),
    ),
    FailureCause(
        "unknown",
        "Neither the transcript nor the verifier shows a cause.",
        lambda evidence: _exactly(f"the agent stopped as {evidence.rollout.stop!r}"),
    ),
)


def diagnose(rollout: Rollout) -> tuple[FailureCause, Symptom]:
    """Return the cause of a rollout that did not pass, and the line that shows it."""
    evidence = _Evidence(rollout)
    return next((cause, symptom) for cause in CAUSES if (symptom := cause.rule(evidence)))


def has_loop(rollout: Rollout) -> bool:
    """Tell whether the agent gave one command `LOOP_REPEATS` times or more, whatever came of the rollout."""
    return _loop(_Evidence(rollout)) is not None
