"""The default planner: diagnose the last run, and take a remedy that memory does not speak against."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from pydantic import JsonValue

from shellcamp.campaign.history import Past, Proposal, helped, leader
from shellcamp.campaign.search_space import STAGES, Changes, SearchSpace
from shellcamp.core.trials import Stage

MOST_FORMAT_ERRORS = 0.2
MOST_FLAT_GROUPS = 0.5
_Remedy = tuple[Stage, Changes, str]
_WORK = {
    "sft": "SFT on demonstrations will teach what the model does not find by itself",
    "distill": "training on the model's own successes will make them more reliable",
    "rl": "RL will make the successes that the model finds more frequent",
}


def diagnose(past: Sequence[Past]) -> tuple[str, str]:
    """A name, and the evidence for it."""
    last, lead = past[-1], leader(past)
    found = last.findings
    if found.failure in ("diverged", "out_of_memory"):
        return found.failure, f"Trial {last.number} {found.failure.replace('out_of_', 'ran out of ')}"
    if (share := lead.findings.format_share) > MOST_FORMAT_ERRORS:
        return "format_errors", f"{share:.0%} of trial {lead.number}'s rollouts end in format errors"
    if found.failure or (found.flat_share or 0) > MOST_FLAT_GROUPS:
        rate = (lead.findings.score if found.pass_rate is None else found.pass_rate) or 0
        flat = "nothing to learn from" if found.failure else f"{found.flat_share:.0%} flat groups"
        name = "too_easy" if rate > 0.5 else "too_hard"
        return name, f"Trial {last.number} had {flat}, at a pass rate of {rate:.0%}"
    if not last.stage:
        name = "untrained" if found.score else "too_hard"
        return name, f"The base model keeps the format, and scores {found.score:.3f}"
    name, verb = ("progress", "gained") if helped(found) else ("plateau", "showed no gain, at")
    return name, f"Trial {last.number} {verb} {found.gain or 0:+.3f}"


def plan(space: SearchSpace, past: Sequence[Past]) -> Proposal | None:
    """None if all that it can think of has been tried from the leading checkpoint."""
    (diagnosis, evidence), start = diagnose(past), leader(past).number
    remedies = [
        (stage, space.tidy(stage, changes), why)
        for stage, changes, why in _Remedies(space, past).all(diagnosis)
        if stage in space.stages
    ]
    in_vain = Counter(_name(each.stage, each.changes) for each in past if not helped(each.findings))
    tried = {each.fingerprint for each in past}
    for stage, changes, why in sorted(remedies, key=lambda remedy: in_vain[_name(*remedy[:2])]):
        if not space.objection(stage, changes) and space.fingerprint(start, stage, changes) not in tried:
            return Proposal(start, stage, changes, diagnosis, f"{evidence}, so {why}.")
    return None


def _name(stage: Stage | None, changes: Changes) -> str:
    return json.dumps([stage, changes], sort_keys=True)


class _Remedies:
    def __init__(self, space: SearchSpace, past: Sequence[Past]) -> None:
        self._space, self._past, self._last = space, past, past[-1]

    def all(self, diagnosis: str) -> Iterator[_Remedy]:
        """Those for the diagnosis, then the rest, from the stage that has gained most."""
        if diagnosis == "diverged":
            yield from self._smaller("learning_rate", "lag")
        elif diagnosis == "out_of_memory":
            yield from self._smaller("micro_batch_tokens", "context", "cache_tokens", "lora_rank")
        elif diagnosis == "format_errors":
            yield "sft", self._kept("sft"), "SFT on demonstrations will teach the format"
            yield from self._variations("sft")
        elif diagnosis in ("too_easy", "too_hard"):
            yield from self._for_flat_groups(harder=diagnosis == "too_easy")
        else:
            yield self._plain("distill" if diagnosis == "plateau" else "rl")
        stages = sorted(self._space.stages, key=self._promise, reverse=True)
        yield from map(self._plain, stages)
        for stage in stages:
            yield from self._variations(stage)

    def _promise(self, stage: Stage) -> float:
        """A stage that was never tried goes first."""
        return fmean([each.findings.gain or 0 for each in self._past if each.stage == stage][-2:] or [1])

    def _kept(self, stage: Stage) -> Changes:
        """The leader's agent and model settings, and the last training settings that helped at this stage."""
        own = (*STAGES, "tasks", "reward")
        kept = {k: v for k, v in leader(self._past).changes.items() if k.partition(".")[0] not in own}
        good = [each.changes for each in self._past if each.stage == stage and helped(each.findings)]
        kept = (good[-1] if good else {}) | kept
        return {key: value for key, value in kept.items() if value in self._space.campaign.vary.get(key, ())}

    def _plain(self, stage: Stage) -> _Remedy:
        return stage, self._kept(stage), _WORK[stage]

    def _with(self, stage: Stage, changes: Changes, key: str, value: JsonValue, effect: str) -> _Remedy:
        return stage, changes | {key: value}, f"{stage} with {key} = {json.dumps(value)} will {effect}"

    def _variations(self, stage: Stage) -> Iterator[_Remedy]:
        kept = self._kept(stage)
        for key, values in self._space.options(stage).items():
            for value in values:
                if value != self._space.value(key, kept):
                    yield self._with(stage, kept, key, value, "find a gain that the usual settings miss")

    def _smaller(self, *names: str) -> Iterator[_Remedy]:
        stage, changes = self._last.stage or "rl", self._last.changes
        for key, values in self._space.options(stage).items():
            now = self._space.value(key, changes)
            if key.endswith(names) and isinstance(now, int | float):
                lower = (value for value in values if isinstance(value, int | float) and value < now)
                for value in sorted(lower, reverse=True):
                    yield self._with(stage, changes, key, value, "run to its end")

    def _for_flat_groups(self, *, harder: bool) -> Iterator[_Remedy]:
        """A `tasks` key lists its values from the easiest to the hardest."""
        changes = self._last.changes if self._last.stage == "rl" else self._kept("rl")
        effect = f"give more mixed groups, on {'harder' if harder else 'easier'} tasks"
        for key, values in self._space.options("rl").items():
            if key.startswith("tasks.") and key != "tasks.generate.train":
                ordered = values if harder else values[::-1]
                now = self._space.value(key, changes)
                # The recipe's own value, unless it is listed, counts as the middle.
                for value in ordered[ordered.index(now) + 1 if now in ordered else len(ordered) // 2 :]:
                    yield self._with("rl", changes, key, value, effect)
        if "signal" in self._space.options("rl").get("rl.order", ()):
            yield self._with("rl", changes, "rl.order", "signal", "favour the tasks that give mixed groups")
        if not harder:
            yield self._plain("sft")
