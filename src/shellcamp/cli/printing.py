"""Results for people. Text from tasks and models is printed as text: no markup, no escape codes."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shellcamp.core.records import Verdict
    from shellcamp.evals.paper_rule import PaperScore
    from shellcamp.evals.report import Report, Summary
    from shellcamp.runs.outcome import Outcome, SetOutcome


def plain(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda hit: ascii(hit[0])[1:-1], str(text))


def say(text: object) -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    for line in text.splitlines():
        print(plain(line), file=sys.stderr, flush=True)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def print_json(value: Any) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(value)))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    # Off a terminal there is no width to fit, and a folded cell would be harder to search.
    width = None if sys.stdout.isatty() else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"


def _interval(bounds: tuple[float, float] | None, sign: str = "") -> str:
    return "-" if bounds is None else f"[{_number(bounds[0], sign)}, {_number(bounds[1], sign)}]"


_MAX_LINES = 8
_SCORE_HEADERS = ("mean", "95% interval", "passed", "errors")


def _score(summary: Summary) -> tuple[object, ...]:
    return (
        _number(summary.mean),
        _interval(summary.ci95),
        f"{summary.passed}/{summary.attempts}",
        summary.errors,
    )


def _print_label(result: Report | Verdict) -> None:
    say(f"Label: {result.label}" + (f" ({'; '.join(result.label_reasons)})" if result.label_reasons else ""))


def print_report(report: Report, *, full: bool = False) -> None:
    if report.jobs:
        _print_jobs(report)
        return
    if report.benchmark:
        say(
            f"{report.benchmark}: {_number(report.headline)} {_interval(report.ci95_errors_as_zero)} with "
            f"errors as zero, {report.passed} of {report.attempts} passed; "
            f"{_number(report.mean)} without errors"
        )
    print_table(
        ("", "tasks", *_SCORE_HEADERS), [("all", report.tasks, *_score(report)), *_groups(report, full)]
    )
    _print_floor(report)
    say("Stops: " + ", ".join(f"{stop} {count}" for stop, count in report.stops.items()))
    if report.breaks:
        say(f"History breaks: {report.breaks}, which is {report.break_share:.1%} of the turns after a first")
    rates = {"errors as failures": report.pass_at_k_errors_as_zero, "errors left out": report.pass_at_k}
    for how, by_k in rates.items() if report.errors else [("", report.pass_at_k)]:
        if len(by_k) > 1:
            say(", ".join(f"pass@{k} {_number(rate)}" for k, rate in by_k.items()) + (how and f" ({how})"))
    if report.errors:
        say(f"Errors are left out of the mean. Counted as zero, it is {_number(report.mean_errors_as_zero)}.")
        _print_errors(report)
    if flagged := [row for row in report.rollouts if row.tampering]:
        first = flagged[0]
        say(f"Tampered, and scored 0: {len(flagged)}; as in {first.task}: {first.tampering[0]}")
    if any(row.reward != row.verifier_reward for row in report.rollouts):
        own = report.verifier
        say(
            f"By the verifiers' own numbers, {own.passed} of {own.attempts} passed: {_number(own.mean)}, "
            f"or {_number(own.mean_errors_as_zero)} with errors as zero."
        )
    for note in report.notes:
        say(f"Note: {note}")
    _print_label(report)
    say(f"Results: {report.path}")


def _print_floor(report: Report) -> None:
    if report.floor is not None and report.floor_answer is not None:
        say(f"Floor: always answering {report.floor_answer[:60]!r} would score {_number(report.floor)}.")


def print_paper_score(score: PaperScore) -> None:
    """Print InterCode-ALFA's score by the rule of its paper."""
    say(f"By the paper's lax rule: {_number(score.mean)} {_interval(score.ci95)} on {score.tasks} requests")


def _groups(report: Report, full: bool) -> Iterator[tuple[object, ...]]:
    from shellcamp.evals.facets import CURRICULUM_KEYS

    for key, groups in report.breakdown.items():
        brief = key in ("kind", "level", "tier", "turns", "stop") or (
            key != "family" and len(groups) <= _MAX_LINES
        )
        if len(groups) > 1 and (full or brief):
            room = len(groups) if key in CURRICULUM_KEYS else 2 * _MAX_LINES
            largest = sorted(groups, key=lambda value: -groups[value].tasks)[:room]
            for value in sorted(largest):
                yield f"{key} {value[:60]}", groups[value].tasks, *_score(groups[value])
            if len(groups) > room:
                yield (f"{key}: {len(groups) - room} smaller groups are in --json",)


def _print_errors(report: Report) -> None:
    for kind, count in report.error_kinds.items():
        say(f"No verdict, {kind}: {count}")
        causes = [cause for cause in report.error_causes if cause.kind == kind]
        for cause in causes[:_MAX_LINES]:
            say(f"  {cause.count} x, as in {cause.tasks[0]}: {cause.cause}")
        if len(causes) > _MAX_LINES:
            say(f"  {len(causes) - _MAX_LINES} more causes are in --json")


def _print_jobs(report: Report) -> None:
    rows = [
        (
            name,
            f"{job.passed}/{job.attempts}",
            _number(job.mean_errors_as_zero),
            _interval(job.ci95_errors_as_zero),
            _number(job.mean),
            ", ".join(f"{count} {kind}" for kind, count in job.error_kinds.items()) or "none",
        )
        for name, job in report.jobs.items()
    ]
    print_table(("job", "passed", "errors as zero", "95% interval", "without errors", "no verdict"), rows)
    if report.unfinished:
        say(f"{report.unfinished} trials have not run yet")
    _print_label(report)
    say(f"Results: {report.path}; give one job's folder for its full report")


def _gain(gate: Verdict | None) -> str:
    return f"{_number(gate.delta, '+')} {_interval(gate.ci95, '+')} {gate.verdict}" if gate else ""


def print_verdict(verdict: Verdict) -> None:
    change = f"{_number(verdict.delta, '+')} {_interval(verdict.ci95, '+')}"
    say(f"{_number(verdict.before)} -> {_number(verdict.after)}: {change} on {verdict.tasks} paired tasks")
    errors = f"{verdict.errors_before} before and {verdict.errors_after} after"
    say(f"Better on {verdict.better}, worse on {verdict.worse}, unpaired {verdict.unpaired}; errors {errors}")
    for name, part in (verdict.kinds or verdict.families).items():
        say(f"  {name}: {_number(part.before)} -> {_number(part.after)}: {_gain(part)}, on {part.tasks}")
    say(f"Verdict: {verdict.verdict} ({verdict.explanation})")
    _print_label(verdict)


def print_outcome(outcome: Outcome) -> None:
    for name, scores in outcome.sets.items():
        if not scores.stages:
            continue
        if list(outcome.sets) != ["held_out"]:
            say(f"Held-out set: {name}")
        _print_stages(scores)
        last = list(scores.stages.values())[-1]
        _print_floor(last)
        _print_label(last)
    if outcome.unseen:
        means = ", ".join(f"{stage} {_number(report.mean)}" for stage, report in outcome.unseen.items())
        say(f"On families never trained on: {means}")
    for reason, count in outcome.left_out.items():
        say(f"Left out of training, as {reason}: {count}")
    if outcome.checkpoint:
        say(f"Checkpoint: {outcome.checkpoint}")


def _print_stages(scores: SetOutcome) -> None:
    rows = []
    for stage, report in scores.stages.items():
        gate = scores.gates.get(stage)
        rows.append((stage, *_score(report), _gain(gate)))
        if any(verdict.kinds or verdict.families for verdict in scores.gates.values()):
            key = "kind" if any(verdict.kinds for verdict in scores.gates.values()) else "family"
            gains = (gate.kinds or gate.families) if gate else {}
            for name, part in report.breakdown.get(key, {}).items():
                rows.append((f"  {name}", *_score(part), _gain(gains.get(name))))
    print_table(("stage", *_SCORE_HEADERS, "gain and gate"), rows)
