"""What a planner is shown. It is built from development results, and has no field for any other."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from shellcamp.campaign.search_space import Changes
from shellcamp.core.trials import Findings, Stage, Trial
from shellcamp.evals.gate import compare
from shellcamp.evals.report import Report, report


@dataclass(frozen=True)
class Past:
    number: int
    start: int
    stage: Stage | None
    changes: Changes
    hypothesis: str
    fingerprint: str
    findings: Findings


@dataclass(frozen=True)
class Proposal:
    start: int
    stage: Stage
    changes: Changes
    diagnosis: str
    hypothesis: str
    planner: str = "rules"


def history(trials: Sequence[Trial]) -> list[Past]:
    """Not even which were promoted, since that would tell of the held-out tasks. Trial 0 is first."""
    return [
        Past(t.number, t.start, t.stage, t.changes, t.hypothesis, t.fingerprint, t.findings)
        for t in trials
        if t.findings
    ]


def leader(past: Sequence[Past]) -> Past:
    """The best on the development tasks, promoted or not, so that gains too small to prove can add up."""
    scored = [each for each in past if each.findings.score is not None]
    return max(scored, key=lambda each: (each.findings.score, each.number))


def of_evaluation(result: Report) -> Findings:
    slips = result.stops.get("format_errors", 0)
    return Findings(score=result.mean, format_share=slips / max(1, result.attempts))


def of_run(run: Path, stage: str) -> Findings:
    before, after = run / "eval" / "base", run / "eval" / stage
    verdict = compare(before, after)
    found = {"gain": verdict.delta, "gain_ci95": verdict.ci95} | _of_rl(run / "rl" / "metrics.jsonl")
    return of_evaluation(report(after)).model_copy(update=found)


def _of_rl(file: Path) -> dict[str, float]:
    if not (steps := [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []):
        return {}

    def total(key: str) -> float:
        return float(sum(step[key] for step in steps))

    return {
        "error_share": total("errors") / total("rollouts"),
        "flat_share": total("flat_groups") / total("groups"),
        "pass_rate": fmean(step["pass_rate"] for step in steps),
    }


def helped(findings: Findings) -> bool:
    return bool(findings.gain_ci95 and findings.gain_ci95[0] > 0)


def describe(findings: Findings) -> str:
    """For people and for a planning model alike."""
    if findings.failure:
        return {
            "no_signal": "The attempts gave nothing to learn from.",
            "diverged": "Training diverged.",
            "out_of_memory": "Training ran out of memory.",
        }[findings.failure]
    if findings.score is None:
        return "It gave no score."
    text = f"It scores {findings.score:.3f} on the development tasks"
    if findings.gain is not None and findings.gain_ci95:
        low, high = findings.gain_ci95
        effect = "helped" if low > 0 else "did harm" if high < 0 else "was not shown to help"
        text += f", {findings.gain:+.3f} [{low:+.3f}, {high:+.3f}] from its start: it {effect}"
    text += f". {findings.format_share:.0%} of those rollouts ended in format errors."
    if findings.flat_share is not None:
        text += f" In RL, {findings.flat_share:.0%} of the groups were flat"
        text += f" and {findings.pass_rate or 0:.0%} of the rollouts passed."
    return text
