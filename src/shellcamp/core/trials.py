"""The records of a campaign, which trains again and again in search of a better checkpoint.

A planner, which is a set of rules or a model, proposes each `Trial`. The trial changes the recipe, trains,
and must then pass a series of hurdles, which are called `Gate`s. A trial that proves better than the best so
far is promoted, which makes it the new best. File paths in these records are relative to the campaign's
folder.
"""

from typing import Literal

from pydantic import JsonValue

from shellcamp.core.records import Verdict
from shellcamp.core.task import Record

Stage = Literal["sft", "distill", "rl"]
"""The kinds of training that a trial can run."""
GateName = Literal["smoke", "dev", "held_out", "benchmark"]
"""The gates, in the order in which a trial meets them.

"smoke" is a run of two training steps. The others are evaluations: on the development tasks, whose results
the planner sees, on the held-out tasks, whose results it does not, and on the goal's benchmark.
"""


class Findings(Record):
    """All that a planner learns of a run. Nothing in it comes from held-out tasks."""

    score: float | None = None
    """The mean reward on the development tasks with errors as zeros, or None without a checkpoint."""
    gain: float | None = None
    """How much the score rose over that of the checkpoint that the run started from."""
    gain_ci95: tuple[float, float] | None = None
    format_share: float = 0
    """The share of the development rollouts that were stopped for format errors."""
    causes: dict[str, float] = {}
    """The share of the development rollouts that failed for each cause, as `report --failures` names them."""
    error_share: float = 0
    """The share of RL's rollouts that ended in an error, and so have no reward."""
    flat_share: float | None = None
    """The share of RL's groups whose rewards were all equal, and so taught nothing."""
    pass_rate: float | None = None
    """The share of RL's rollouts that passed."""
    failure: Literal["no_signal", "diverged", "out_of_memory"] | None = None
    """Why training gave no checkpoint, if it gave none."""


class Gate(Record):
    """The outcome of one check of a trial, such as its evaluation on the held-out tasks."""

    name: GateName
    outcome: Literal["passed", "failed", "blocked"]
    """Whether the trial passed. A gate is "blocked" if it could not be run here."""
    explanation: str
    folder: str = ""
    """The folder of the evaluation."""
    score: float | None = None
    ci95: tuple[float, float] | None = None
    label: str = "proxy"
    """"benchmark" if the score is that of the goal's whole benchmark, and otherwise "proxy"."""
    label_reasons: tuple[str, ...] = ()
    against: int | None = None
    """The number of the trial that this one was compared with, which was the best so far."""
    verdict: Verdict | None = None
    bound: float | None = None
    """The lower confidence bound of the gain, corrected for the number of trials compared on these tasks."""


class Trial(Record):
    """One training run of a campaign, with why it was tried and what came of it.

    Trial 0 trains nothing: it holds the base model's score.
    """

    number: int
    start: int = 0
    """The number of the trial whose checkpoint this one trains further."""
    stage: Stage | None = None
    changes: dict[str, JsonValue] = {}
    """The settings that differ from the campaign's recipe, by their dotted keys."""
    diagnosis: str = ""
    """The problem in the earlier trials that the planner meant to mend."""
    hypothesis: str
    """Why the planner expects the changes to help."""
    planner: str = ""
    """What proposed the trial, such as "rules"."""
    fingerprint: str = ""
    """A hash of `start` and of the settings that affect training, so that no trial is run twice."""
    outcome: Literal["running", "baseline", "promoted", "rejected", "failed"] = "running"
    gates: tuple[Gate, ...] = ()
    findings: Findings | None = None
    lesson: str = ""
    """What the trial has shown, in words for the user."""
    checkpoint: str = ""
    """The folder of the trained weights. It is empty if there are none."""
    began: str = ""
    """When the trial started, in ISO 8601."""
    seconds: float = 0

    @property
    def folder(self) -> str:
        """The folder that holds the trial's run and its evaluations."""
        return f"trials/{self.number:03d}"

    def gate(self, name: GateName) -> Gate | None:
        """Return the last gate of that name that was not blocked, or None if none ran."""
        for gate in reversed(self.gates):
            if gate.name == name and gate.outcome != "blocked":
                return gate
        return None


class Blocker(Record):
    """Something that the campaign needs and does not have, such as a GPU."""

    name: str
    reason: str
    action: str
    """What the user can do about it."""


class Stop(Record):
    """Why a campaign has stopped."""

    reason: Literal["goal", "budget", "exhausted", "blocked", "infrastructure"]
    explanation: str


class Standing(Record):
    """Where a campaign is, and all that it has shown."""

    name: str
    goal: str
    goal_met: bool
    claim: str
    """What may be said of the best checkpoint, in words for the user."""
    label: str | None
    """Whether the score behind the claim is a "benchmark" or only a "proxy". It is None without a score."""
    best: int | None
    """The number of the last trial that was promoted."""
    checkpoint: str | None
    """That trial's checkpoint. Unlike the other paths, it includes the campaign's folder."""
    uses: dict[str, int]
    """How many comparisons were made on each gate's tasks."""
    minutes: float
    blockers: tuple[Blocker, ...]
    stop: Stop | None
    """Why the campaign has stopped, or None while there is more to try."""
    trials: tuple[Trial, ...]

    @property
    def fault(self) -> str | None:
        """A message that names the blockers, if they are what stopped the campaign."""
        if self.stop and self.stop.reason in ("blocked", "infrastructure"):
            return f"stopped by {', '.join(blocker.name for blocker in self.blockers)}"
        return None
