"""What a run's folder says: each stage's score, the gates between them, and the checkpoint."""

from itertools import pairwise
from pathlib import Path

from shellcamp.core.records import Record, Verdict
from shellcamp.evals.gate import compare
from shellcamp.evals.report import Report, report
from shellcamp.evals.results import STAGES, evaluated_stages
from shellcamp.store.checkpoints import StageStore


class Outcome(Record):
    path: Path
    stages: dict[str, Report]
    unseen: dict[str, Report]
    """The same stages on families that training never met."""
    gates: dict[str, Verdict]
    """Each stage against the one before it."""
    checkpoint: Path | None
    """The last stage's, whatever its gate said."""


def read_outcome(folder: Path) -> Outcome:
    stages, unseen = (
        {stage: report(parent / stage) for stage in evaluated_stages(parent)}
        for parent in (folder / "eval", folder / "unseen")
    )
    return Outcome(
        path=folder,
        stages=stages,
        unseen=unseen,
        gates={after: compare(stages[before].path, stages[after].path) for before, after in pairwise(stages)},
        checkpoint=next(filter(None, (StageStore(folder / stage).result() for stage in STAGES[::-1])), None),
    )
