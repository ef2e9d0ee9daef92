"""Measure how an optimizer step went, and stop training that has gone wrong for too long."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

from shellcamp.core.errors import Diverged, ShellcampError
from shellcamp.core.records import Rollout, count_breaks
from shellcamp.core.task import Kind
from shellcamp.train.groups import Group
from shellcamp.train.turns import action_of

PATIENCE = 3
"""The number of steps in a row with the same fault at which training stops."""


@dataclass(frozen=True)
class _FaultRule:
    """A step is faulty if this metric is above the limit. The diagnosis says what that points to."""

    metric: str
    limit: float
    diagnosis: str
    error: type[ShellcampError] = Diverged


_START_ANEW = "start another run from the last good checkpoint, with"
_FAULT_RULES = (
    _FaultRule("skipped", 0, f"the gradient was not finite; {_START_ANEW} a lower learning rate or float32"),
    _FaultRule(
        "error_rate",
        0.5,
        "most rollouts ended in errors; mend the cause and start the run again",
        error=ShellcampError,
    ),
    _FaultRule(
        "logprob_gap", 1, f"sampler and learner were far apart; {_START_ANEW} a lower lag or learning rate"
    ),
    _FaultRule("masked_share", 0.5, f"most tokens were masked; {_START_ANEW} a lower lag or learning rate"),
)


class FaultMonitor:
    """Counts for how many steps in a row each kind of fault has lasted."""

    def __init__(self) -> None:
        self._streaks = {rule.metric: 0 for rule in _FAULT_RULES}

    @property
    def present(self) -> bool:
        """Whether the last step was faulty. A checkpoint of it should not replace the last good one."""
        return any(self._streaks.values())

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take note of a step's metrics, and raise an error if a fault has lasted for `PATIENCE` steps."""
        for rule in _FAULT_RULES:
            if metrics.get(rule.metric, 0) > rule.limit:
                self._streaks[rule.metric] += 1
            else:
                self._streaks[rule.metric] = 0
            if self._streaks[rule.metric] >= PATIENCE:
                raise rule.error(
                    f"stopped at step {step} with {rule.metric} = {metrics[rule.metric]:.3g}: "
                    f"in {PATIENCE} steps in a row {rule.diagnosis}"
                )


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Count all groups that a step tried, those without signal, and those whose task could not run.

    The turns that were penalised in any of them are counted too.
    """
    return {
        "groups": len(groups),
        "flat_groups": sum(not (group.has_signal or group.skipped) for group in groups),
        "skipped_groups": sum(group.skipped is not None for group in groups),
        "penalised_turns": sum(len(turns) for group in groups for turns in group.penalties.values()),
    }


def rollout_metrics(rollouts: Sequence[Rollout], version: int) -> dict[str, float]:
    """Sum up the rollouts of one optimizer step as metrics.

    `version` is the number of steps that the learner had taken before this one. A token's lag is how many
    steps older the weights were that sampled it. A break is a turn whose prompt extends no earlier turn.
    """
    turns = list(chain.from_iterable(rollout.turns for rollout in rollouts))
    token_versions = chain.from_iterable(turn.token_versions for turn in turns)
    lags = [version - token_version for token_version in token_versions] or [0]
    errors = sum(rollout.reward is None for rollout in rollouts)
    truncated = sum(turn.truncated for turn in turns)
    later_turns = sum(len(rollout.turns[1:]) for rollout in rollouts)
    metrics = {
        "rollouts": len(rollouts),
        "pass_rate": sum(rollout.passed for rollout in rollouts) / max(1, len(rollouts) - errors),
        "errors": errors,
        "error_rate": errors / len(rollouts),
        "retries": sum(len(rollout.earlier_errors) for rollout in rollouts),
        "tampered": sum(bool(rollout.tampering) for rollout in rollouts),
        "turns": len(turns),
        "truncated_turns": truncated,
        "truncated_share": truncated / max(1, len(turns)),
        "repeated_share": sum(map(_count_repeats, rollouts)) / max(1, len(turns)),
        "break_share": sum(count_breaks(rollout.turns) for rollout in rollouts) / max(1, later_turns),
        "sampled_tokens": sum(turn.tokens for turn in turns),
        "lag": fmean(lags),
        "lag_max": max(lags),
    }
    for phase in ("start", "agent", "grade"):
        metrics[f"{phase}_seconds"] = fmean(rollout.timings.get(phase, 0) for rollout in rollouts)
    return metrics


def pass_rates_by_kind(groups: Sequence[Group], kinds: Sequence[Kind]) -> dict[str, float]:
    """Return the pass rate of each kind of task that has a verdict, if the run has several kinds."""
    if len(kinds) < 2:
        return {}
    rates = {}
    for kind in kinds:
        rollouts = chain.from_iterable(group.rollouts for group in groups if group.kind == kind)
        passed = [rollout.passed for rollout in rollouts if rollout.reward is not None]
        if passed:
            rates[f"pass_rate/{kind}"] = fmean(passed)
    return rates


def _count_repeats(rollout: Rollout) -> int:
    """Count the turns that do what an earlier turn of the rollout did."""
    return len(rollout.turns) - len({action_of(turn.reply) for turn in rollout.turns})
