"""What a campaign's planner is shown of past trials, and the proposal that it answers with.

A trial trains an earlier checkpoint for one stage. Its findings are the figures that sum up its training and
its score on the development tasks. A planner sees nothing else: one that saw held-out results would in time
fit the held-out tasks, so `PastTrial` has no field for them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from shellcamp.campaign.search_space import Changes
from shellcamp.core.trials import Findings, Stage, Trial
from shellcamp.evals.failures import failures_of
from shellcamp.evals.gate import compare, least_gain
from shellcamp.evals.report import Report, report
from shellcamp.evals.statistics import paired_interval

_CAUSES_DESCRIBED = 3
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
    """The number of the trial whose checkpoint this one trained further. 0 is the base model."""
    stage: Stage | None
    """The stage that was trained. It is None for trial 0, which only scores the base model."""
    changes: Changes
    hypothesis: str
    fingerprint: str
    """A hash of the start, the stage and the settings, by which a repeated trial is recognised."""
    findings: Findings


@dataclass(frozen=True)
class TrialProposal:
    """The next trial as a planner proposes it. Its fields become those of a `Trial`."""

    start: int
    """The number of the trial whose checkpoint is to be trained further."""
    stage: Stage
    changes: Changes
    diagnosis: str
    """The name of what the rules found in the past trials, such as "plateau" or "too_hard"."""
    hypothesis: str
    planner: str = "rules"
    """Who made the proposal: "rules", or the name of the planning model."""


def history(trials: Sequence[Trial]) -> list[PastTrial]:
    """Return the trials that have findings, as a planner may see them. Trial 0 comes first.

    The result does not say which trials were promoted to the best so far, since promotion depends on the
    held-out tasks.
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
    """Return the trial with the best development score. In a tie, the latest wins.

    The leader need not have been promoted. The next trial builds on it anyway, so that gains which are each
    too small to prove can add up.
    """
    scored = [trial for trial in past if trial.findings.score is not None]
    return max(scored, key=lambda trial: (trial.findings.score, trial.number))


def findings_of_evaluation(result: Report) -> Findings:
    """Return what an evaluation on the development tasks shows."""
    format_errors = result.stops.get("format_errors", 0)
    score = None if result.mean is None else result.mean_errors_as_zero
    attempts = max(1, result.attempts)
    causes = {group.cause: group.count / attempts for group in failures_of(result.path, result.rollouts)}
    return Findings(score=score, format_share=format_errors / attempts, causes=causes)


def findings_of_run(run: Path, stage: str) -> Findings:
    """Return what a trial's run shows: its development score, its gain over its start, and RL's health."""
    before, after = run / "eval" / "base", run / "eval" / stage
    fields = _cautious_gain(before, after) | _rl_health(run / "rl" / "metrics.jsonl")
    return findings_of_evaluation(report(after)).model_copy(update=fields)


def _cautious_gain(before: Path, after: Path) -> dict[str, object]:
    """Return the gain and its interval, with the trial's errors as zeros if that makes them less."""
    if compare(before, after).ci95 is None:  # No task was scored on both sides.
        return {}
    gain = least_gain(before, after, lambda old, new: fmean(new) - fmean(old))
    low = least_gain(before, after, lambda old, new: paired_interval(old, new)[0])
    high = least_gain(before, after, lambda old, new: paired_interval(old, new)[1])
    return {"gain": gain, "gain_ci95": (low, high)}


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
    """Put findings into sentences, which people and a planning model both read.

    A group of RL's rollouts is called flat if all its rewards are equal, so that it teaches nothing.
    """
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
    if findings.causes:
        commonest = sorted(findings.causes.items(), key=lambda item: -item[1])[:_CAUSES_DESCRIBED]
        text += f" They failed most by {', '.join(f'{cause} ({share:.0%})' for cause, share in commonest)}."
    if findings.flat_share is not None:
        text += f" In RL, {findings.flat_share:.0%} of the groups were flat"
        text += f" and {findings.pass_rate or 0:.0%} of the rollouts passed."
    return text
