"""How a step went, and when training has gone wrong for too long."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from shellcamp.core.errors import Diverged, ShellcampError
from shellcamp.core.records import Message, Rollout, count_breaks
from shellcamp.core.task import Kind
from shellcamp.train.groups import Group

PATIENCE = 3
_ANEW = "start another run from the last good checkpoint, with"
# A metric, the level above which it is a fault, and what that points to.
_FAULTS = (
    ("skipped", 0, f"the gradient was not finite; {_ANEW} a lower learning rate or float32"),
    ("error_rate", 0.5, "most rollouts ended in errors; mend the cause and start the run again"),
    ("logprob_gap", 1, f"sampler and learner were far apart; {_ANEW} a lower lag or learning rate"),
    ("masked_share", 0.5, f"most tokens were masked; {_ANEW} a lower lag or learning rate"),
)


class Faults:
    def __init__(self) -> None:
        self._streaks = {name: 0 for name, _, _ in _FAULTS}

    @property
    def present(self) -> bool:
        """While this holds, a new checkpoint should not replace the last good one."""
        return any(self._streaks.values())

    def check(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, level, diagnosis in _FAULTS:
            self._streaks[name] = self._streaks[name] + 1 if metrics.get(name, 0) > level else 0
            if self._streaks[name] >= PATIENCE:
                raise (ShellcampError if name == "error_rate" else Diverged)(
                    f"stopped at step {step} with {name} = {metrics[name]:.3g}: "
                    f"in {PATIENCE} steps in a row {diagnosis}"
                )


def describe(rollouts: Sequence[Rollout], version: int) -> dict[str, float]:
    """`version` is the policy that learns from them."""
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    lags = [version - each for turn in turns for each in turn.token_versions] or [0]
    errors = sum(rollout.reward is None for rollout in rollouts)
    truncated = sum(turn.truncated for turn in turns)
    later = sum(len(rollout.turns[1:]) for rollout in rollouts)
    return {
        "rollouts": len(rollouts),
        "pass_rate": sum(rollout.passed for rollout in rollouts) / max(1, len(rollouts) - errors),
        "errors": errors,
        "error_rate": errors / len(rollouts),
        "retries": sum(len(rollout.earlier_errors) for rollout in rollouts),
        "tampered": sum(bool(rollout.tampering) for rollout in rollouts),
        "turns": len(turns),
        "truncated_turns": truncated,
        "truncated_share": truncated / max(1, len(turns)),
        "repeated_share": sum(map(_repeats, rollouts)) / max(1, len(turns)),
        "break_share": sum(count_breaks(rollout.turns) for rollout in rollouts) / max(1, later),
        "sampled_tokens": sum(turn.tokens for turn in turns),
        "lag": fmean(lags),
        "lag_max": max(lags),
    } | {
        f"{phase}_seconds": fmean(rollout.timings.get(phase, 0) for rollout in rollouts)
        for phase in ("start", "agent", "grade")
    }


def pass_rates_by_kind(groups: Sequence[Group], kinds: Sequence[Kind]) -> dict[str, float]:
    """Only if the run has several kinds. One that the step has no verdict on is left out."""
    rates = {}
    for kind in kinds if len(kinds) > 1 else ():
        rollouts = [rollout for group in groups if group.kind == kind for rollout in group.rollouts]
        if passed := [rollout.passed for rollout in rollouts if rollout.reward is not None]:
            rates[f"pass_rate/{kind}"] = fmean(passed)
    return rates


def _repeats(rollout: Rollout) -> int:
    return len(rollout.turns) - len({_command(turn.reply) for turn in rollout.turns})


def _command(reply: Message) -> str:
    """What a reply does, without the words around it."""
    if reply.tool_calls:
        return repr([(call.name, call.arguments) for call in reply.tool_calls])
    return "".join(reply.content.split("```")[1::2]) or reply.content
