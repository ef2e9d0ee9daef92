"""Results for people. Text from tasks and models is printed as text: no markup, no escape codes."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.table import Table

from shellcamp.core.records import Verdict
from shellcamp.evals.report import Report, Summary
from shellcamp.pipeline.outcome import Outcome

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def plain(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda hit: ascii(hit[0])[1:-1], str(text))


def say(text: object) -> None:
    stdout.print(plain(text))


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value)))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    # Off a terminal there is no width to fit, and a folded cell would be harder to search.
    (stdout if stdout.is_terminal else Console(markup=False, emoji=False, width=1000)).print(
        table, soft_wrap=False
    )


def _number(value: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}.3f}"


def _interval(bounds: tuple[float, float] | None, sign: str = "") -> str:
    return "-" if bounds is None else f"[{_number(bounds[0], sign)}, {_number(bounds[1], sign)}]"


_SCORE_HEADERS = ("mean", "95% interval", "passed", "errors")


def _score(summary: Summary) -> tuple[object, ...]:
    return (
        _number(summary.mean),
        _interval(summary.ci95),
        f"{summary.passed}/{summary.attempts}",
        summary.errors,
    )


def _print_label(result: Report | Verdict) -> None:
    say(f"Label: {result.label} ({'; '.join(result.label_reasons)})")


def print_report(report: Report, *, families: bool = False) -> None:
    rows = [("all", report.tasks, *_score(report))]
    for facet, groups in report.breakdown.items():
        if len(groups) > 1 and (families or facet != "family"):
            rows += [(f"{facet} {value}", each.tasks, *_score(each)) for value, each in groups.items()]
    print_table(("", "tasks", *_SCORE_HEADERS), rows)
    say("Stops: " + ", ".join(f"{stop} {count}" for stop, count in report.stops.items()))
    if report.errors:
        say(f"Errors are left out of the mean. Counted as zero, it is {_number(report.mean_errors_as_zero)}.")
        errors = Counter(row.error for row in report.rollouts if row.error)
        example = {row.error: row.task for row in report.rollouts}
        for error, count in errors.most_common(5):
            say(f"  {count} x, as in {example[error]}: {error[:300]}")
    _print_label(report)
    say(f"Results: {report.path}")


def print_verdict(verdict: Verdict) -> None:
    change = f"{_number(verdict.delta, '+')} {_interval(verdict.ci95, '+')}"
    say(f"{_number(verdict.before)} -> {_number(verdict.after)}: {change} on {verdict.tasks} paired tasks")
    errors = f"{verdict.errors_before} before and {verdict.errors_after} after"
    say(f"Better on {verdict.better}, worse on {verdict.worse}, unpaired {verdict.unpaired}; errors {errors}")
    say(f"Verdict: {verdict.verdict} ({verdict.explanation})")
    _print_label(verdict)


def print_outcome(outcome: Outcome) -> None:
    rows = []
    for stage, report in outcome.stages.items():
        gate = outcome.gates.get(stage)
        change = f"{_number(gate.delta, '+')} {_interval(gate.ci95, '+')} {gate.verdict}" if gate else ""
        rows.append((stage, *_score(report), change))
    print_table(("stage", *_SCORE_HEADERS, "gain and gate"), rows)
    if outcome.unseen:
        means = ", ".join(f"{stage} {_number(report.mean)}" for stage, report in outcome.unseen.items())
        say(f"On families never trained on: {means}")
    _print_label(list(outcome.stages.values())[-1])
    if outcome.checkpoint:
        say(f"Checkpoint: {outcome.checkpoint}")


def print_plan(plan: dict[str, Any]) -> None:
    print_table(("key", "value"), [(key, json.dumps(value)) for key, value in plan["settings"].items()])
    say(f"Stages: {', '.join(plan['stages'])}")
    counts = ", ".join(f"{name} {count}" for name, count in plan["tasks"].items())
    say(f"Tasks: {counts}, skipped {plan['skipped_tasks']}")
