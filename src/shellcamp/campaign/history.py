"""What a planner is shown of past trials, and what it answers with.

All of it comes from training and from the development tasks. A planner that saw held-out results would in
time fit the held-out tasks, so `PastTrial` has no field for them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from shellcamp.campaign.search_space import Changes
from shellcamp.core.trials import Findings, Stage, Trial
from shellcamp.evals.gate import compare
from shellcamp.evals.report import Report, report

_FAILURES = {
    "no_signal": "The attempts gave nothing to learn from.",
    "diverged": "Training diverged.",
    "out_of_memory": "Training ran out of memory.",
}


@dataclass(frozen=True)
class PastTrial:
    """The fields of a `Trial` that a planner may see."""

    number: int
    start: int
    stage: Stage | None
    changes: Changes
    hypothesis: str
    fingerprint: str
    findings: Findings


@dataclass(frozen=True)
class TrialProposal:
    """The next trial as a planner proposes it. Its fields become those of a `Trial`."""

    start: int
    stage: Stage
    changes: Changes
    diagnosis: str
    hypothesis: str
    planner: str = "rules"


def history(trials: Sequence[Trial]) -> list[PastTrial]:
    """Return the trials that have findings, as a planner may see them. Trial 0 comes first.

    Even which of them were promoted is left out, since that would tell of the held-out tasks.
    """
    return [
        PastTrial(
            number=trial.number,
            start=trial.start,
            stage=trial.stage,
            changes=trial.changes,
            hypothesis=trial.hypothesis,
            fingerprint=trial.fingerprint,
            findings=trial.findings,
        )
        for trial in trials
        if trial.findings
    ]


def leader(past: Sequence[PastTrial]) -> PastTrial:
    """Return the trial with the best development score, or the latest of several.

    It need not have been promoted, so that gains which are too small to prove can add up.
    """
    scored = [trial for trial in past if trial.findings.score is not None]
    return max(scored, key=lambda trial: (trial.findings.score, trial.number))


def findings_of_evaluation(result: Report) -> Findings:
    """Return what an evaluation on the development tasks shows."""
    format_errors = result.stops.get("format_errors", 0)
    return Findings(score=result.mean, format_share=format_errors / max(1, result.attempts))


def findings_of_run(run: Path, stage: str) -> Findings:
    """Return what a trial's run shows: its development score, its gain over its start, and RL's health."""
    before, after = run / "eval" / "base", run / "eval" / stage
    verdict = compare(before, after)
    fields = {"gain": verdict.delta, "gain_ci95": verdict.ci95} | _rl_health(run / "rl" / "metrics.jsonl")
    return findings_of_evaluation(report(after)).model_copy(update=fields)


def _rl_health(metrics: Path) -> dict[str, float]:
    """Return the fields of `Findings` that sum up RL's steps, or nothing if the run had none."""
    lines = metrics.read_text().splitlines() if metrics.exists() else []
    if not lines:
        return {}
    steps = [json.loads(line) for line in lines]

    def total(key: str) -> float:
        return float(sum(step[key] for step in steps))

    return {
        "error_share": total("errors") / total("rollouts"),
        "flat_share": total("flat_groups") / total("groups"),
        "pass_rate": fmean(step["pass_rate"] for step in steps),
    }


def helped(findings: Findings) -> bool:
    """Tell whether the whole interval of a trial's gain lies above zero."""
    return findings.gain_ci95 is not None and findings.gain_ci95[0] > 0


def describe(findings: Findings) -> str:
    """Put findings into sentences, which people and a planning model both read."""
    if findings.failure:
        return _FAILURES[findings.failure]
    if findings.score is None:
        return "It gave no score."
    text = f"It scores {findings.score:.3f} on the development tasks"
    if findings.gain is not None and findings.gain_ci95:
        low, high = findings.gain_ci95
        if low > 0:
            effect = "helped"
        elif high < 0:
            effect = "did harm"
        else:
            effect = "was not shown to help"
        text += f", {findings.gain:+.3f} [{low:+.3f}, {high:+.3f}] from its start: it {effect}"
    text += f". {findings.format_share:.0%} of those rollouts ended in format errors."
    if findings.flat_share is not None:
        text += f" In RL, {findings.flat_share:.0%} of the groups were flat"
        text += f" and {findings.pass_rate or 0:.0%} of the rollouts passed."
    return text
