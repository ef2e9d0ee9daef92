"""Read a run's outcome from its folder: each stage's score, the gates between them, and the checkpoint.

A stage is the base model, SFT, distillation or RL. A gate is the statistical comparison of a stage's held-out
scores with those of the stage before it (see `evals/gate.py`).
"""

from itertools import pairwise
from pathlib import Path

from shellcamp.core.records import Verdict
from shellcamp.core.task import Record
from shellcamp.evals.gate import compare
from shellcamp.evals.report import Report, report
from shellcamp.evals.results import STAGES, evaluated_stages
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.runs import held_out_folders, read_manifest


class SetOutcome(Record):
    """The scores on one held-out set."""

    stages: dict[str, Report]
    gates: dict[str, Verdict]
    """The verdict on each stage against the one before it."""


class Outcome(Record):
    """The result of `run`: a report and a gate for each stage, and the trained checkpoint."""

    path: Path
    stages: dict[str, Report]
    """The scores on the first held-out set."""
    unseen: dict[str, Report]
    """Each stage's scores on the task families that the recipe keeps out of training altogether."""
    gates: dict[str, Verdict]
    """The verdict on each stage against the one before it, on the first held-out set."""
    sets: dict[str, SetOutcome]
    """Every held-out set by name, the first included. That of `[tasks]` is called `held_out`."""
    left_out: dict[str, int]
    """How many tasks were kept from training, by the reason."""
    checkpoint: Path | None
    """The last stage's checkpoint, whatever its gate said."""


def read_outcome(folder: Path) -> Outcome:
    """Read the outcome of a run, as far as the run has come."""
    manifest = read_manifest(folder)
    sets = {name: _read_set(parent) for name, parent in held_out_folders(folder, manifest.sets).items()}
    first = sets[manifest.sets[0]]
    return Outcome(
        path=folder,
        stages=first.stages,
        unseen=_reports(folder / "unseen"),
        gates=first.gates,
        sets=sets,
        left_out=manifest.left_out,
        checkpoint=_last_checkpoint(folder),
    )


def _last_checkpoint(folder: Path) -> Path | None:
    for stage in reversed(STAGES):
        if checkpoint := StageStore(folder / stage).result():
            return checkpoint
    return None


def _reports(parent: Path) -> dict[str, Report]:
    return {stage: report(parent / stage) for stage in evaluated_stages(parent)}


def _read_set(parent: Path) -> SetOutcome:
    stages = _reports(parent)
    gates = {after: compare(stages[before].path, stages[after].path) for before, after in pairwise(stages)}
    return SetOutcome(stages=stages, gates=gates)
