"""A campaign's default planner: diagnose the last trial, and propose a remedy that has not been tried.

A remedy is a stage to train, with values for some of the recipe keys that the campaign's `[vary]` lists. It
starts from the leader, which is the trial with the best score on the development tasks. The remedies for the
diagnosis come first, and then all other trials that change at most one more setting. A remedy moves back in
that order each time that it fails to help. docs/campaigns.md lists the diagnoses.

A group is RL's set of attempts at one task. It is flat if all its rewards are equal, so that it teaches
nothing. Otherwise it is mixed, and its task is said to give signal.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from pydantic import JsonValue

from shellcamp.campaign.history import PastTrial, TrialProposal, helped, leader
from shellcamp.campaign.search_space import STAGES, Changes, SearchSpace
from shellcamp.core.trials import Stage

_MAX_FORMAT_ERROR_SHARE = 0.2
_MAX_HABIT_SHARE = 0.2
_HABITS = {
    "bad_commands": (("unknown_command", "bad_syntax", "wrong_path"), "end on a wrong command or path"),
    "loops": (("loop", "repeating"), "repeat one command and fail"),
    "limits": (("limit",), "are stopped by a limit"),
}
"""The diagnoses that come from the causes of failure, each with its causes and the words for its evidence."""
_MAX_FLAT_GROUP_SHARE = 0.5
_LIMIT_KEYS = ("agent.max_turns", "agent.max_tokens", "agent.timeout", "model.context")
_EASY_PASS_RATE = 0.5
"""Above this pass rate, flat groups mean that the tasks are too easy. Otherwise they are too hard."""
_TRAINING_TABLES = (*STAGES, "tasks", "reward", "teacher")
"""The tables whose keys belong to the training of one stage, and not to the agent or the model."""
_STAGE_HYPOTHESES = {
    "sft": "SFT on demonstrations will teach what the model does not find by itself",
    "distill": "training on the model's own successes will make them more reliable",
    "rl": "RL will make the successes that the model finds more frequent",
}
_TEACHER_HYPOTHESIS = "training on the teacher's successes will teach what the model does not find by itself"


class _Remedy(NamedTuple):
    stage: Stage
    changes: Changes
    expectation: str
    """What the trial should achieve. In its hypothesis, these words follow the evidence and ", so"."""


def diagnose(past: Sequence[PastTrial]) -> tuple[str, str]:
    """Return the name of a diagnosis, and a sentence of evidence for it without its full stop."""
    last, lead = past[-1], leader(past)
    findings = last.findings
    if findings.failure == "diverged":
        return "diverged", f"Trial {last.number} diverged"
    if findings.failure == "out_of_memory":
        return "out_of_memory", f"Trial {last.number} ran out of memory"
    format_share = lead.findings.format_share
    if format_share > _MAX_FORMAT_ERROR_SHARE:
        return "format_errors", f"{format_share:.0%} of trial {lead.number}'s rollouts end in format errors"
    had_no_signal = findings.failure == "no_signal"
    if had_no_signal or (findings.flat_share or 0) > _MAX_FLAT_GROUP_SHARE:
        pass_rate = findings.pass_rate
        if pass_rate is None:
            pass_rate = lead.findings.score or 0
        symptom = "nothing to learn from" if had_no_signal else f"{findings.flat_share:.0%} flat groups"
        name = "too_easy" if pass_rate > _EASY_PASS_RATE else "too_hard"
        return name, f"Trial {last.number} had {symptom}, at a pass rate of {pass_rate:.0%}"
    if not helped(findings) and (last.stage or findings.score) and (found := _by_causes(lead)):
        return found
    if not last.stage:
        name = "untrained" if findings.score else "too_hard"
        return name, f"The base model keeps the format, and scores {findings.score:.3f}"
    if helped(findings):
        return "progress", f"Trial {last.number} gained {findings.gain or 0:+.3f}"
    return "plateau", f"Trial {last.number} showed no gain, at {findings.gain or 0:+.3f}"


def _by_causes(trial: PastTrial) -> tuple[str, str] | None:
    """Diagnose a trial by why its rollouts failed, if one habit explains many of them."""
    shares = {
        name: sum(trial.findings.causes.get(cause, 0) for cause in causes)
        for name, (causes, _) in _HABITS.items()
    }
    name = max(shares, key=shares.__getitem__)
    if shares[name] <= _MAX_HABIT_SHARE:
        return None
    return name, f"{shares[name]:.0%} of trial {trial.number}'s rollouts {_HABITS[name][1]}"


def plan(space: SearchSpace, past: Sequence[PastTrial]) -> TrialProposal | None:
    """Propose a trial that starts from the leader. Return None if all remedies were tried from there."""
    diagnosis, evidence = diagnose(past)
    start = leader(past).number
    remedies = [
        remedy._replace(changes=space.effective_changes(remedy.stage, remedy.changes))
        for remedy in _Remedies(space, past).in_order(diagnosis)
        if remedy.stage in space.stages
    ]
    times_in_vain = Counter(_key(trial.stage, trial.changes) for trial in past if not helped(trial.findings))
    remedies.sort(key=lambda remedy: times_in_vain[_key(remedy.stage, remedy.changes)])
    tried = {trial.fingerprint for trial in past}
    for stage, changes, expectation in remedies:
        if not space.why_forbidden(stage, changes) and space.fingerprint(start, stage, changes) not in tried:
            return TrialProposal(start, stage, changes, diagnosis, f"{evidence}, so {expectation}.")
    return None


def _key(stage: Stage | None, changes: Changes) -> str:
    """Return a value by which a remedy is recognised, whichever checkpoint it was tried on."""
    return json.dumps([stage, changes], sort_keys=True)


class _Remedies:
    """Lists the trials that the rules can think of. `plan` drops those that are forbidden or were tried."""

    def __init__(self, space: SearchSpace, past: Sequence[PastTrial]) -> None:
        self._space = space
        self._past = past
        self._last = past[-1]

    def in_order(self, diagnosis: str) -> Iterator[_Remedy]:
        """Yield the remedies for the diagnosis, and then all others, the stage that gained most first."""
        if self._space.base.teacher and all(trial.stage != "distill" for trial in self._past):
            yield self._usual("distill")  # A teacher gives more than RL finds, so it goes first.
        if diagnosis == "diverged":
            yield from self._lower_values("learning_rate", "lag")
        elif diagnosis == "out_of_memory":
            yield from self._lower_values("micro_batch_tokens", "context", "cache_tokens", "lora_rank")
        elif diagnosis == "format_errors":
            yield _Remedy("sft", self._inherited("sft"), "SFT on demonstrations will teach the format")
            yield from self._variations("sft")
        elif diagnosis in ("too_easy", "too_hard"):
            yield from self._for_flat_groups(harder=diagnosis == "too_easy")
        elif diagnosis == "bad_commands":
            yield _Remedy("sft", self._inherited("sft"), "SFT on demonstrations will teach working commands")
        elif diagnosis == "loops":
            yield _Remedy("rl", self._inherited("rl"), "RL will favour the attempts that move on")
        elif diagnosis == "limits":
            yield from self._higher_limits()
        elif diagnosis == "plateau":
            yield self._usual("distill")
        else:
            yield self._usual("rl")
        stages = sorted(self._space.stages, key=self._recent_gain, reverse=True)
        yield from map(self._usual, stages)
        for stage in stages:
            yield from self._variations(stage)

    def _recent_gain(self, stage: Stage) -> float:
        """Return the mean gain of a stage's last two trials. An untried stage gets 1, and so goes first."""
        gains = [trial.findings.gain or 0 for trial in self._past if trial.stage == stage]
        return fmean(gains[-2:]) if gains else 1

    def _inherited(self, stage: Stage) -> Changes:
        """Return the changes that a new trial of this stage starts with, if `[vary]` still allows them.

        They are those of the last trial that helped at this stage, overridden by the leader's changes outside
        `_TRAINING_TABLES`, such as those to the agent and the model.
        """
        helpful = [trial for trial in self._past if trial.stage == stage and helped(trial.findings)]
        changes = dict(helpful[-1].changes) if helpful else {}
        for key, value in leader(self._past).changes.items():
            if key.partition(".")[0] not in _TRAINING_TABLES:
                changes[key] = value
        allowed = self._space.campaign.vary
        return {key: value for key, value in changes.items() if value in allowed.get(key, ())}

    def _usual(self, stage: Stage) -> _Remedy:
        """Return the trial of this stage that has the inherited changes and no others."""
        is_taught = stage == "distill" and self._space.base.teacher
        hypothesis = _TEACHER_HYPOTHESIS if is_taught else _STAGE_HYPOTHESES[stage]
        return _Remedy(stage, self._inherited(stage), hypothesis)

    def _variations(self, stage: Stage) -> Iterator[_Remedy]:
        """Yield each trial that differs from the usual one of this stage in a single value."""
        inherited = self._inherited(stage)
        for key, values in self._space.options(stage).items():
            for value in values:
                if value != self._space.value(key, inherited):
                    yield _changed(stage, inherited, key, value, "find a gain that the usual settings miss")

    def _lower_values(self, *suffixes: str) -> Iterator[_Remedy]:
        """Yield the last trial again, each time with one lower value for a key that ends in a suffix.

        Of a key's lower values, the one nearest to its present value comes first.
        """
        stage = self._last.stage or "rl"
        changes = self._last.changes
        for key, values in self._space.options(stage).items():
            current = self._space.value(key, changes)
            if current is None:  # The default is then the most that the model or the host allows.
                current = math.inf
            if key.endswith(suffixes) and isinstance(current, int | float):
                lower = [value for value in values if isinstance(value, int | float) and value < current]
                for value in sorted(lower, reverse=True):
                    yield _changed(stage, changes, key, value, "run to its end")

    def _higher_limits(self) -> Iterator[_Remedy]:
        """Yield RL with one of the agent's limits raised, the nearest value of each first."""
        changes = self._inherited("rl")
        for key, values in self._space.options("rl").items():
            current = self._space.value(key, changes)
            if key.endswith(_LIMIT_KEYS) and isinstance(current, int | float):
                higher = [value for value in values if isinstance(value, int | float) and value > current]
                for value in sorted(higher):
                    yield _changed("rl", changes, key, value, "let more rollouts finish")

    def _for_flat_groups(self, *, harder: bool) -> Iterator[_Remedy]:
        """Yield RL on harder or easier tasks, then RL that favours tasks with signal, and if need be SFT.

        In `[vary]`, a key of `[tasks]` lists its values from the easiest to the hardest.
        """
        changes = self._last.changes if self._last.stage == "rl" else self._inherited("rl")
        options = self._space.options("rl")
        effect = f"give more mixed groups, on {'harder' if harder else 'easier'} tasks"
        for key, values in options.items():
            # The number of generated tasks has no bearing on how hard they are.
            if key.startswith("tasks.") and key not in ("tasks.generate.train", "tasks.generate.composed"):
                ordered = values if harder else values[::-1]
                current = self._space.value(key, changes)
                # If `[vary]` does not list the present value, it is taken to lie in the middle of the list.
                first = ordered.index(current) + 1 if current in ordered else len(ordered) // 2
                for value in ordered[first:]:
                    yield _changed("rl", changes, key, value, effect)
        if "signal" in options.get("rl.order", ()):
            yield _changed("rl", changes, "rl.order", "signal", "favour the tasks that give mixed groups")
        if not harder:
            yield self._usual("sft")


def _changed(stage: Stage, changes: Changes, key: str, value: JsonValue, effect: str) -> _Remedy:
    """Make a remedy that adds `key = value` to `changes`. `effect` says what that "will" do."""
    return _Remedy(stage, changes | {key: value}, f"{stage} with {key} = {json.dumps(value)} will {effect}")
