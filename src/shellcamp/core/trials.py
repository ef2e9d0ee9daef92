"""What a campaign remembers. Paths are relative to its folder."""

from typing import Literal

from pydantic import JsonValue

from shellcamp.core.records import Verdict
from shellcamp.core.task import Record

Stage = Literal["sft", "distill", "rl"]
GateName = Literal["smoke", "dev", "held_out", "benchmark"]


class Findings(Record):
    """All that a planner learns of a run. Nothing in it comes from held-out tasks."""

    score: float | None = None
    """On the development tasks. None if training gave no checkpoint."""
    gain: float | None = None
    """Over the checkpoint that the run started from."""
    gain_ci95: tuple[float, float] | None = None
    format_share: float = 0
    """Of the development rollouts, those that were stopped for format errors."""
    error_share: float = 0
    """Of RL's rollouts, those without a verdict."""
    flat_share: float | None = None
    """Of RL's groups, those whose rewards were all equal."""
    pass_rate: float | None = None
    """Of RL's rollouts."""
    failure: Literal["no_signal", "diverged", "out_of_memory"] | None = None


class Gate(Record):
    name: GateName
    outcome: Literal["passed", "failed", "blocked"]
    explanation: str
    folder: str = ""
    score: float | None = None
    ci95: tuple[float, float] | None = None
    label: str = "proxy"
    label_reasons: tuple[str, ...] = ()
    against: int | None = None
    """The trial that was the best so far."""
    verdict: Verdict | None = None
    bound: float | None = None
    """The gain's lower bound, allowing for the comparisons made on this set."""


class Trial(Record):
    """Trial 0 trains nothing: it is the base model's score."""

    number: int
    start: int = 0
    """The trial whose checkpoint it trains further."""
    stage: Stage | None = None
    changes: dict[str, JsonValue] = {}
    """To the campaign's recipe."""
    diagnosis: str = ""
    hypothesis: str
    planner: str = ""
    fingerprint: str = ""
    outcome: Literal["running", "baseline", "promoted", "rejected", "failed"] = "running"
    gates: tuple[Gate, ...] = ()
    findings: Findings | None = None
    lesson: str = ""
    checkpoint: str = ""
    began: str = ""
    seconds: float = 0

    @property
    def folder(self) -> str:
        return f"trials/{self.number:03d}"

    def gate(self, name: GateName) -> Gate | None:
        """The last of that name that ran."""
        return next((g for g in reversed(self.gates) if g.name == name and g.outcome != "blocked"), None)


class Blocker(Record):
    name: str
    reason: str
    action: str


class Stop(Record):
    reason: Literal["goal", "budget", "exhausted", "blocked", "infrastructure"]
    explanation: str


class Standing(Record):
    """Where a campaign is, and all that it has shown."""

    name: str
    goal: str
    goal_met: bool
    claim: str
    label: str | None
    """None while there is no score to label."""
    best: int | None
    """The last trial that was promoted."""
    checkpoint: str | None
    """That trial's. Unlike the other paths, it includes the campaign's folder."""
    uses: dict[str, int]
    """By gate: the comparisons that were made on its tasks."""
    minutes: float
    blockers: tuple[Blocker, ...]
    stop: Stop | None
    """None while there is more to try."""
    trials: tuple[Trial, ...]

    @property
    def fault(self) -> str | None:
        """A message that names the blockers, if they are what stopped the campaign."""
        if self.stop and self.stop.reason in ("blocked", "infrastructure"):
            return f"stopped by {', '.join(blocker.name for blocker in self.blockers)}"
        return None
