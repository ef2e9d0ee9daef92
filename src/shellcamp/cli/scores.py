"""Print scores for people: an evaluation's report, its failures, comparisons, and the stages of a run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from shellcamp.cli.printing import format_counts, print_table, say

if TYPE_CHECKING:
    from shellcamp.core.records import Verdict
    from shellcamp.evals.comparison import RunRow, RunTable, SideBySide
    from shellcamp.evals.failures import FailureGroup
    from shellcamp.evals.paper_rule import PaperScore
    from shellcamp.evals.regrade import RegradeReport
    from shellcamp.evals.report import Report, Summary
    from shellcamp.runs.outcome import Outcome, SetOutcome

_MOST_CAUSES = 8
_MOST_DETAILS = 3
_MOST_DIFFERENCES = 20
_MOST_GROUPS = 16
_FEW_SETTINGS = 4
_FEW_GROUPS = 8
_ALWAYS_BROKEN_DOWN = ("kind", "level", "tier", "turns", "stop")
_SCORE_HEADERS = ("mean", "95% interval", "passed", "errors")


def print_report(report: Report, *, full: bool = False, cost: float | None = None) -> None:
    """Print an evaluation's report. With `full`, the table breaks the score down by every key."""
    if report.jobs:
        _print_jobs(report, cost)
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
    _print_tokens(report, cost)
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


def _print_tokens(report: Report, cost: float | None) -> None:
    tokens = report.tokens
    if not tokens.rollouts:
        return
    text = f"Tokens: {tokens.prompts:,} in prompts and {tokens.replies:,} in replies"
    if tokens.rollouts < report.attempts:
        text += f", from the {tokens.rollouts} of {report.attempts} rollouts that counted them"
    say(text if cost is None else f"{text}; cost {_money(cost)}")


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


def _print_jobs(report: Report, cost: float | None) -> None:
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
    _print_tokens(report, cost)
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


def print_failures(groups: Sequence[FailureGroup], loops: int | None) -> None:
    """Print each cause of failure with its commonest details, and a rollout to read for each."""
    from shellcamp.evals.diagnosis import LOOP_REPEATS

    failed = sum(group.count for group in groups)
    say(f"Failures by cause: {failed} in all" if groups else "No rollout failed.")
    for group in groups:
        say("")
        say(f"{group.cause}: {group.count} ({group.count / failed:.0%}). {group.meaning}")
        for detail in group.details[:_MOST_DETAILS]:
            example = detail.example
            say(f"  {detail.count} x {example.detail}")
            if example.verifier not in ("", example.detail):
                say(f"      verifier: {example.verifier}")
            say(f"      as in {example.path}")
        if others := sum(detail.count for detail in group.details[_MOST_DETAILS:]):
            say(f"  {others} more are in --json")
    if loops:
        say("")
        say(f"Rollouts that gave one command {LOOP_REPEATS} times or more, whatever their outcome: {loops}")


def print_runs(table: RunTable) -> None:
    """Print a row for each of several folders. A column that would be empty is left out."""
    from shellcamp.recipe.keys import find_setting

    is_crowded = any(len(run.settings) > _FEW_SETTINGS for run in table.runs)

    def settings_of(run: RunRow) -> str:
        return " ".join(
            f"{key}={_setting(value)}"
            for key, value in run.settings.items()
            if not is_crowded or value != find_setting(key).default
        )

    headers = ("folder", *_SCORE_HEADERS, "gain and gate", "tokens", "cost", "label", "settings that differ")
    rows = [
        (
            run.name,
            *_score_cells(run),
            _gain(run.gate),
            f"{run.tokens.prompts + run.tokens.replies:,}" if run.tokens.rollouts else "",
            "" if run.cost is None else _money(run.cost),
            f"{run.label}, {run.unfinished} unfinished" if run.unfinished else run.label,
            settings_of(run),
        )
        for run in table.runs
    ]
    filled = [index for index in range(len(headers)) if any(row[index] != "" for row in rows)]
    print_table([headers[index] for index in filled], [[row[index] for index in filled] for row in rows])
    if is_crowded:
        say("Settings at their defaults are only in --json.")
    for reason in table.left_out:
        say(f"Left out: {reason}")


def print_comparison(comparison: SideBySide) -> None:
    """Print how some folders compare with the first, and which causes of failure grew or shrank."""
    runs = comparison.runs
    print_runs(comparison)
    say("")
    if len(runs) > 2:
        say(f"Each gain is over {runs[0].name}. That of {runs[-1].name} in full:")
    print_verdict(comparison)
    if comparison.causes:
        rows = []
        for cause in comparison.causes:
            shares = zip(cause.counts, cause.shares, strict=True)
            cells = [f"{count} ({share:.0%})" for count, share in shares]
            rows.append((cause.cause, *cells, f"{100 * cause.change:+.1f} points" if cause.change else ""))
        say("")
        print_table(("cause of failure", *(run.name for run in runs), "first to last"), rows)


def print_regraded(report: RegradeReport) -> None:
    """Print the report on a replay, and where it differed from the original."""
    print_report(report)
    say("")
    say(f"Replayed {report.replayed} rollouts of {report.original}; {report.changed} got another reward.")
    for difference in report.differences[:_MOST_DIFFERENCES]:
        rewards = f"{_number(difference.before)} -> {_number(difference.after)}"
        say(f"  {difference.task}, attempt {difference.attempt}: {rewards}; {difference.where}")
    if len(report.differences) > _MOST_DIFFERENCES:
        say(f"  {len(report.differences) - _MOST_DIFFERENCES} more differences are in --json")
    if report.not_replayed:
        say(f"Not replayed, since an error had ended them before they were graded: {report.not_replayed}")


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


def _setting(value: object) -> str:
    """Write a setting's value for a table. A long one keeps its two ends, since paths differ at the end."""
    text = value if isinstance(value, str) and value and " " not in value else json.dumps(value)
    return text if len(text) <= 48 else f"{text[:15]}...{text[-30:]}"


def _money(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else f"{cost:.4f}"


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"


def _interval(bounds: tuple[float, float] | None, sign: str = "") -> str:
    return "-" if bounds is None else f"[{_number(bounds[0], sign)}, {_number(bounds[1], sign)}]"
