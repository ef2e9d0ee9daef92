"""What a planner is shown. It is built from development results, and has no field for any other."""

from collections.abc import Sequence
from dataclasses import dataclass

from shellcamp.campaign.space import Changes
from shellcamp.core.trials import Findings, Stage, Trial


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
