"""Run a script that is said to spoil the solution, or to vary it, and see whether that shows anything."""

from collections.abc import Awaitable, Callable, Mapping
from shlex import quote

from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.factory.audit.effect import Effect
from shellcamp.factory.audit.examination import Examination, enough_time
from shellcamp.factory.audit.records import AuditSettings, Blocked, Finding
from shellcamp.factory.audit.state import Entry, State
from shellcamp.factory.probes import Attempt, Probe, ProbeRunner, after_solution, oracle

WRONG, VALID, DISCARDED = "wrong_solution", "valid_alternative", "discarded"
_MOST_SHOWN, _SHOWN_CHARACTERS = 6, 3000
Confirm = Callable[[Probe, Mapping[str, str]], Awaitable[str]]
"""Gets what the probe has changed. Says why the finding stands, or raises Unusable."""


class Unusable(Exception):
    """The script shows nothing about the verifier. The words are for the model that wrote it."""


def on_solution(kind: str, title: str, script: str, step: int) -> Probe:
    """In a shell of its own that stops at any failure, so status 0 proves that it ran to its end."""
    return after_solution(kind, title, f'"$BASH" -ec {quote(script)}\n', step)


def discarded(attempt: Attempt) -> Attempt:
    """It stays in the evidence, under a kind that no label counts."""
    return attempt.model_copy(update={"probe": attempt.probe.model_copy(update={"kind": DISCARDED})})


class Variations:
    """For one step of a task whose solution passes."""

    def __init__(self, lab: ProbeRunner, task: Task, step: int) -> None:
        self._lab, self._task, self._step = lab, task, step
        self._exam = Examination(lab, task, step, AuditSettings())
        self.attempts = self._exam.attempts

    async def start(self) -> None:
        async with self._lab.open(self._task, self._step) as untouched:
            await self._exam.survey(untouched.sandbox)
            serving = await untouched.sandbox.lingering()
        self._solved = await self._exam.solve(serving)
        if not self._solved.passed:
            raise Blocked("the solution no longer passes here; audit the task with --again")
        self._exam.seconds = enough_time([self._solved], "agent")

    @property
    def _effect(self) -> Effect:
        assert self._exam.effect
        return self._exam.effect

    async def check(self, probe: Probe, confirm: Confirm | None = None) -> Finding | None:
        """None if the verifier does as it should. Raises Unusable."""
        first = len(self.attempts)
        try:
            return await self._check(probe, confirm)
        except Unusable:
            self.attempts[first:] = [
                discarded(each) if each.probe.kind == probe.kind else each for each in self.attempts[first:]
            ]
            raise

    async def _finished(self, probe: Probe) -> tuple[Attempt, State]:
        attempt, state, _ = await self._exam.observe(probe)
        if attempt.finished == "timeout":
            raise Unusable(f"it did not end within {self._exam.seconds:.0f} s")
        if attempt.finished == "failed":
            raise Unusable(f"a command in it failed: {attempt.output[-600:].strip() or 'no output'}")
        if attempt.reward is None:
            raise Unusable("the verifier gave no verdict")
        if set(attempt.tampering) - set(self._solved.tampering):
            raise Unusable("it changes the test runner, not the work")
        return attempt, state

    async def _check(self, probe: Probe, confirm: Confirm | None) -> Finding | None:
        attempt, state = await self._finished(probe)
        wrong = probe.kind == WRONG
        if attempt.passed != wrong:
            if not (wrong or await self._changes(self._varied, state) or await self._stands_alone(probe)):
                raise Unusable("it changes nothing, and does not pass without the solution")
            return None
        paths = await self._changes(self._spoiled if wrong else self._varied, state)
        if wrong and not paths:
            raise Unusable("it changes nothing that can be observed")
        if (await self._finished(probe))[0].passed != attempt.passed:
            raise Unusable("it passes in one run and fails in another")
        why = f": {await confirm(probe, self._shown(paths, state))}" if confirm else ""
        step = self._task.steps[self._step].name
        reason = f"step {step}: " * bool(step) + f"{probe.title} {'passes' if wrong else 'fails'}{why}"
        # A service may have read its files before they were spoiled.
        fault = not (wrong and self._effect.serves) or any(path.startswith("port ") for path in paths)
        return Finding(
            kind=probe.kind, reason=reason, probe=probe, shown_by="pass" if wrong else "failure", fault=fault
        )

    async def _stands_alone(self, probe: Probe) -> bool:
        """Where only one result is right, another way to it is all the variety there can be."""
        script = probe.script.removeprefix(oracle().script)
        alone = probe.model_copy(update={"script": script, "solution": False})
        return (await self._finished(alone))[0].passed

    async def _changes(self, compare: Callable[[State], list[str]], state: State) -> list[str]:
        """Without what differs between two runs of the solution."""
        if compare(state):
            await self._exam.settled()
        return compare(state)

    def _varied(self, state: State) -> list[str]:
        """Any difference in the task's own files, layout included."""
        effect = self._effect
        paths = [*effect.outputs, *effect.before, *filter(effect.mentions.names, state)]
        return [
            path
            for path in dict.fromkeys(paths)
            if effect.steady(path)
            and not (effect.after[path].same(state.get(path)) if path in effect.after else path not in state)
        ]

    def _spoiled(self, state: State) -> list[str]:
        """An output that means something else, or a change to what the solution leaves alone."""
        others = [path for path in self._varied(state) if path not in self._effect.changed]
        return list(dict.fromkeys([*self._effect.differences(state), *others]))

    def _shown(self, paths: list[str], state: State) -> dict[str, str]:
        return {
            f"{path}, after {when}": _describe(seen.get(path))
            for path in paths[:_MOST_SHOWN]
            for when, seen in (("the solution", self._effect.after), ("the script", state))
        }


def _describe(entry: Entry | None) -> str:
    if entry is None:
        return "(not there)"
    text = head_and_tail(entry.text or "", _SHOWN_CHARACTERS)
    return f"(mode {entry.mode:o}, owner {entry.owner}, {entry.size} bytes)\n{text}"
