"""Print scores for people: an evaluation's report, a gate's verdict, and the stages of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from shellcamp.cli.printing import format_counts, print_table, say

if TYPE_CHECKING:
    from shellcamp.core.records import Verdict
    from shellcamp.evals.paper_rule import PaperScore
    from shellcamp.evals.report import Report, Summary
    from shellcamp.runs.outcome import Outcome, SetOutcome

_MOST_CAUSES = 8
_MOST_GROUPS = 16
_FEW_GROUPS = 8
_ALWAYS_BROKEN_DOWN = ("kind", "level", "tier", "turns", "stop")
_SCORE_HEADERS = ("mean", "95% interval", "passed", "errors")


def print_report(report: Report, *, full: bool = False) -> None:
    """Print an evaluation's report. With `full`, the table breaks the score down by every key."""
    if report.jobs:
        _print_jobs(report)
        return
    if report.benchmark:
        say(
            f"{report.benchmark}: {_number(report.headline)} {_interval(report.ci95_errors_as_zero)} with "
            f"errors as zero, {report.passed} of {report.attempts} passed; "
            f"{_number(report.mean)} without errors"
        )
    rows = [("all", report.tasks, *_score_cells(report)), *_breakdown_rows(report, full)]
    print_table(("", "tasks", *_SCORE_HEADERS), rows)
    _print_floor(report)
    say("Stops: " + ", ".join(f"{stop} {count}" for stop, count in report.stops.items()))
    if report.breaks:
        say(f"History breaks: {report.breaks}, which is {report.break_share:.1%} of the turns after a first")
    if report.errors:
        _print_pass_at_k(report.pass_at_k_errors_as_zero, " (errors as failures)")
        _print_pass_at_k(report.pass_at_k, " (errors left out)")
        _print_errors(report)
    else:
        _print_pass_at_k(report.pass_at_k)
    _print_tampering(report)
    for note in report.notes:
        say(f"Note: {note}")
    _print_label(report)
    say(f"Results: {report.path}")


def _breakdown_rows(report: Report, full: bool) -> Iterator[tuple[object, ...]]:
    """Yield a row for each group of tasks, such as a tier. Of very many groups, only the largest get one."""
    from shellcamp.evals.facets import CURRICULUM_KEYS

    for key, groups in report.breakdown.items():
        is_short = key != "family" and len(groups) <= _FEW_GROUPS
        is_wanted = full or is_short or key in _ALWAYS_BROKEN_DOWN
        if len(groups) <= 1 or not is_wanted:
            continue
        room = len(groups) if key in CURRICULUM_KEYS else _MOST_GROUPS
        largest = sorted(groups, key=lambda value: groups[value].tasks, reverse=True)[:room]
        for value in sorted(largest):
            yield f"{key} {value[:60]}", groups[value].tasks, *_score_cells(groups[value])
        if len(groups) > room:
            yield (f"{key}: {len(groups) - room} smaller groups are in --json",)


def _print_pass_at_k(rates: Mapping[int, float], remark: str = "") -> None:
    if len(rates) > 1:
        say(", ".join(f"pass@{k} {_number(rate)}" for k, rate in rates.items()) + remark)


def _print_errors(report: Report) -> None:
    say(f"Errors are left out of the mean. Counted as zero, it is {_number(report.mean_errors_as_zero)}.")
    for kind, count in report.error_kinds.items():
        say(f"No verdict, {kind}: {count}")
        causes = [cause for cause in report.error_causes if cause.kind == kind]
        for cause in causes[:_MOST_CAUSES]:
            say(f"  {cause.count} x, as in {cause.tasks[0]}: {cause.cause}")
        if len(causes) > _MOST_CAUSES:
            say(f"  {len(causes) - _MOST_CAUSES} more causes are in --json")


def _print_tampering(report: Report) -> None:
    """Print how many rollouts tampered, and the verifiers' own numbers if those differ from the scores."""
    if tampered := [row for row in report.rollouts if row.tampering]:
        first = tampered[0]
        say(f"Tampered, and scored 0: {len(tampered)}; as in {first.task}: {first.tampering[0]}")
    if any(row.reward != row.verifier_reward for row in report.rollouts):
        own = report.verifier
        say(
            f"By the verifiers' own numbers, {own.passed} of {own.attempts} passed: {_number(own.mean)}, "
            f"or {_number(own.mean_errors_as_zero)} with errors as zero."
        )


def _print_jobs(report: Report) -> None:
    """Print a report that pools several of Harbor's jobs, with one row for each."""
    rows = [
        (
            name,
            f"{job.passed}/{job.attempts}",
            _number(job.mean_errors_as_zero),
            _interval(job.ci95_errors_as_zero),
            _number(job.mean),
            format_counts(job.error_kinds.items()) or "none",
        )
        for name, job in report.jobs.items()
    ]
    print_table(("job", "passed", "errors as zero", "95% interval", "without errors", "no verdict"), rows)
    if report.unfinished:
        say(f"{report.unfinished} trials have not run yet")
    _print_label(report)
    say(f"Results: {report.path}; give one job's folder for its full report")


def print_paper_score(score: PaperScore) -> None:
    """Print InterCode-ALFA's score by the rule of its paper."""
    say(f"By the paper's lax rule: {_number(score.mean)} {_interval(score.ci95)} on {score.tasks} requests")


def print_verdict(verdict: Verdict) -> None:
    """Print a gate's comparison of two evaluations, as a whole and by kind or family."""
    scores = f"{_number(verdict.before)} -> {_number(verdict.after)}"
    say(f"{scores}: {_change(verdict)} on {verdict.tasks} paired tasks")
    errors = f"{verdict.errors_before} before and {verdict.errors_after} after"
    say(f"Better on {verdict.better}, worse on {verdict.worse}, unpaired {verdict.unpaired}; errors {errors}")
    for name, part in (verdict.kinds or verdict.families).items():
        say(f"  {name}: {_number(part.before)} -> {_number(part.after)}: {_gain(part)}, on {part.tasks}")
    say(f"Verdict: {verdict.verdict} ({verdict.explanation})")
    _print_label(verdict)


def print_outcome(outcome: Outcome) -> None:
    """Print the score and the gate of each stage of a run, on each of its held-out sets."""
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
    """Print a row for each stage. If the gates are broken down by kind or family, so are the stages."""
    by_kind = any(gate.kinds for gate in scores.gates.values())
    by_family = any(gate.families for gate in scores.gates.values())
    rows = []
    for stage, report in scores.stages.items():
        gate = scores.gates.get(stage)
        rows.append((stage, *_score_cells(report), _gain(gate)))
        if by_kind or by_family:
            gains = (gate.kinds or gate.families) if gate else {}
            for name, part in report.breakdown.get("kind" if by_kind else "family", {}).items():
                rows.append((f"  {name}", *_score_cells(part), _gain(gains.get(name))))
    print_table(("stage", *_SCORE_HEADERS, "gain and gate"), rows)


def _print_floor(report: Report) -> None:
    if report.floor is not None and report.floor_answer is not None:
        say(f"Floor: always answering {report.floor_answer[:60]!r} would score {_number(report.floor)}.")


def _print_label(result: Report | Verdict) -> None:
    reasons = f" ({'; '.join(result.label_reasons)})" if result.label_reasons else ""
    say(f"Label: {result.label}{reasons}")


def _score_cells(summary: Summary) -> tuple[object, ...]:
    passed = f"{summary.passed}/{summary.attempts}"
    return _number(summary.mean), _interval(summary.ci95), passed, summary.errors


def _gain(gate: Verdict | None) -> str:
    return f"{_change(gate)} {gate.verdict}" if gate else ""


def _change(verdict: Verdict) -> str:
    return f"{_number(verdict.delta, '+')} {_interval(verdict.ci95, '+')}"


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"


def _interval(bounds: tuple[float, float] | None, sign: str = "") -> str:
    return "-" if bounds is None else f"[{_number(bounds[0], sign)}, {_number(bounds[1], sign)}]"
