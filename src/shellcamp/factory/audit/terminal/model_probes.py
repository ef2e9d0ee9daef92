"""Have a model write wrong solutions and valid alternatives, and try them on the verifier.

Each script runs after the task's solution, and either spoils its result or varies it. The model may be wrong
about its own script. So an unexpected verdict becomes a finding only if the script ran to its end, the
verdict repeats, a wrong solution has really changed something, and a second reader agrees with the author.
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from shlex import quote
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail, one_line
from shellcamp.factory.audit.records import Audit, AuditSettings, Blocked, Finding
from shellcamp.factory.audit.terminal.effect import Effect, FileState, Snapshot
from shellcamp.factory.audit.terminal.step_audit import ObservedAttempt, StepAudit, time_limit
from shellcamp.factory.audit.terminal.task_text import files_for_model
from shellcamp.factory.probes import Probe, ProbeRunner, after_solution, oracle
from shellcamp.factory.prompts import prompt
from shellcamp.models.answers import Answer
from shellcamp.models.structured_chat import NoAnswer, StructuredChat, quoted
from shellcamp.recipe.section import AnyCase

WRONG = "wrong_solution"
"""The kind of a model's probe that the verifier must fail."""

VALID = "valid_alternative"
"""The kind of a model's probe that the verifier must pass."""

DISCARDED = "discarded"
"""The kind under which a useless probe stays in the evidence. No label counts it."""

_ROUNDS = 2
_MAX_OF_A_KIND = 3
_TITLE_CHARACTERS = 120
_MAX_SHOWN_PATHS = 6
_SHOWN_FILE_CHARACTERS = 3000
_SHOWN_OUTPUT_CHARACTERS = 600

SecondOpinion = Callable[[Probe, Mapping[str, str]], Awaitable[str]]
"""A function that gets a probe and its changes. It says why the finding stands, or raises UnusableScript."""


class UnusableScript(Exception):
    """A script shows nothing about the verifier. The message is worded for the model that wrote it."""


def _check_runnable(script: str) -> str:
    """Refuse a script that is empty or holds a NUL, and give any other Unix line ends."""
    if "\0" in script or not script.strip():
        raise ValueError("a script must hold commands, and no NUL")
    return script.replace("\r\n", "\n")


# `Scripts` is the model's reply with the probes, and `Opinion` is the second reader's reply. The names and
# docstrings of these three classes reach the model in a JSON schema, so they are part of the prompt.


class Script(Answer):
    title: Annotated[str, Field(min_length=1)]
    """The result, in a few words that could start a sentence: "a report without the last month"."""
    script: Annotated[str, Field(max_length=24_000), AfterValidator(_check_runnable)]
    """Bash."""


class Scripts(Answer):
    wrong: tuple[Script, ...] = ()
    valid: tuple[Script, ...] = ()

    def of(self, kind: str) -> tuple[Script, ...]:
        """Return the first few scripts of the kind `WRONG` or `VALID`."""
        scripts = self.wrong if kind == WRONG else self.valid
        return scripts[:_MAX_OF_A_KIND]


class Opinion(Answer):
    explanation: str
    """One or two sentences that name the requirement which decides it."""
    result: Annotated[Literal["meets", "breaks", "unclear"], AnyCase]


async def add_probes(runner: ProbeRunner, chat: StructuredChat, task: Task, audit: Audit) -> Audit:
    """Extend an audit by the probes that a model writes for each step of the task."""
    for step in range(len(task.steps)):
        checker = VariationChecker(runner, task, step)
        await checker.start()
        findings, notes = await _probe_step(chat, task, step, checker)
        audit = audit.extended(findings=findings, attempts=checker.attempts, notes=notes)
    return audit


async def _probe_step(
    chat: StructuredChat, task: Task, step: int, checker: "VariationChecker"
) -> tuple[list[Finding], list[str]]:
    """Ask for scripts and try them, and return the findings and the notes.

    If no script of some kind was usable, the model is shown why, and asked again for that kind.
    """
    findings: list[Finding] = []
    notes: list[str] = []
    material = files_for_model(task.path)
    lacking = [WRONG, VALID]
    second_opinion = partial(_ask_second_opinion, chat, task)
    for _ in range(_ROUNDS):
        kinds = tuple(lacking)
        try:
            scripts = await _ask_for_scripts(chat, task.steps[step].name, material, kinds)
        except NoAnswer as error:
            notes.append(str(error))
            break
        for kind in kinds:
            for written in scripts.of(kind):
                probe = _as_probe(kind, written, step)
                try:
                    finding = await checker.check(probe, second_opinion)
                except UnusableScript as why:
                    notes.append(f"discarded the {kind} '{probe.title}': {one_line(str(why))}")
                    feedback = f"{written.script}\n\nDiscarded, since {why}."
                    material[f"discarded script {len(notes)}"] = feedback
                    continue
                if finding:
                    findings.append(finding)
                if kind in lacking:
                    lacking.remove(kind)
        if not lacking:
            break
    notes += [f"{chat.name} wrote no usable {kind}" for kind in lacking]
    return findings, notes


def _as_probe(kind: str, written: Script, step: int) -> Probe:
    """Make the probe that runs a model's script after the solution.

    The script gets a shell of its own that stops at any failure, so status 0 proves that it ran to its end.
    """
    title = one_line(written.title, _TITLE_CHARACTERS)
    return after_solution(kind, title, f'"$BASH" -ec {quote(written.script)}\n', step)


async def _ask_for_scripts(
    chat: StructuredChat, step_name: str, material: Mapping[str, str], kinds: tuple[str, ...]
) -> Scripts:
    """Ask the model for scripts, and insist on at least one of each of these kinds."""
    keys = " and ".join('"wrong"' if kind == WRONG else '"valid"' for kind in kinds)

    def check(scripts: Scripts) -> None:
        if not all(scripts.of(kind) for kind in kinds):
            raise ValueError(f"it needs at least one script under {keys}")

    question = f"{quoted(material)}\n\nWrite up to {_MAX_OF_A_KIND} scripts under {keys}."
    if step_name:
        question += f" They are for the step {step_name!r}."
    return await chat.ask(Scripts, prompt("probes"), question, check=check)


async def _ask_second_opinion(
    chat: StructuredChat, task: Task, probe: Probe, changes: Mapping[str, str]
) -> str:
    """Ask whether a script's result meets the instruction, and return why it is as its author claims.

    This reader sees neither the claim nor the tests. If it disagrees, UnusableScript is raised.
    """
    material = {
        "the instruction": "\n\n".join(step.instruction for step in task.steps[: probe.step + 1]),
        "the script": probe.script.removeprefix(oracle().script),
        **changes,
    }
    try:
        opinion = await chat.ask(Opinion, prompt("opinion"), quoted(material))
    except NoAnswer as error:
        raise UnusableScript(f"it got no second opinion ({error})") from error
    claimed = "breaks" if probe.kind == WRONG else "meets"
    if opinion.result != claimed:
        raise UnusableScript(f"a second reading found '{opinion.result}': {opinion.explanation}")
    return one_line(opinion.explanation)


class VariationChecker:
    """Tries wrong solutions and valid alternatives on one step of a task whose solution passes."""

    def __init__(self, runner: ProbeRunner, task: Task, step: int) -> None:
        self._runner = runner
        self._task = task
        self._step = step
        self._audit = StepAudit(runner, task, step, AuditSettings())
        self.attempts = self._audit.attempts

    async def start(self) -> None:
        """Run the solution, to which the probes are compared. Raise Blocked if it does not pass."""
        async with self._runner.open(self._task, self._step) as untouched:
            await self._audit.survey(untouched.sandbox)
            serves_at_start = await untouched.sandbox.lingering()
        self._solved = await self._audit.solve(serves_at_start)
        if not self._solved.passed:
            raise Blocked("the solution no longer passes here; audit the task with --again")
        self._audit.seconds = time_limit([self._solved], "agent")

    async def check(self, probe: Probe, second_opinion: SecondOpinion | None = None) -> Finding | None:
        """Return the finding that a probe shows, or None if the verifier does as it should.

        If the probe shows nothing either way, mark its attempts as discarded and raise UnusableScript.
        """
        first_new = len(self.attempts)
        try:
            return await self._judge(probe, second_opinion)
        except UnusableScript:
            for index in range(first_new, len(self.attempts)):
                attempt = self.attempts[index]
                if attempt.probe.kind == probe.kind:  # A second run of the solution keeps its kind.
                    discarded = attempt.probe.model_copy(update={"kind": DISCARDED})
                    self.attempts[index] = attempt.model_copy(update={"probe": discarded})
            raise

    async def _judge(self, probe: Probe, second_opinion: SecondOpinion | None) -> Finding | None:
        """Run a probe, and confirm an unexpected verdict before it becomes a finding."""
        run = await self._run_to_end(probe)
        passed, snapshot = run.attempt.passed, run.snapshot
        is_wrong = probe.kind == WRONG
        if is_wrong and not passed:
            return None
        if not is_wrong and passed:
            if await self._steady_changes(self._varied_paths, snapshot) or await self._passes_alone(probe):
                return None
            raise UnusableScript("it changes nothing, and does not pass without the solution")

        paths = await self._steady_changes(self._spoiled_paths if is_wrong else self._varied_paths, snapshot)
        if is_wrong and not paths:
            raise UnusableScript("it changes nothing that can be observed")
        if (await self._run_to_end(probe)).attempt.passed != passed:
            raise UnusableScript("it passes in one run and fails in another")

        reason = f"{probe.title} {'passes' if passed else 'fails'}"
        if step_name := self._task.steps[self._step].name:
            reason = f"step {step_name}: {reason}"
        if second_opinion:
            reason += f": {await second_opinion(probe, self._describe_changes(paths, snapshot))}"
        fault = True
        if is_wrong and self._effect.serves:
            # A service may have read its files before they were spoiled, so only a changed port is sure.
            fault = any(path.startswith("port ") for path in paths)
        return Finding(
            kind=probe.kind, reason=reason, probe=probe, shown_by="pass" if passed else "failure", fault=fault
        )

    async def _run_to_end(self, probe: Probe) -> ObservedAttempt:
        """Run a probe. Raise UnusableScript unless it finishes, gets a verdict, and does not tamper."""
        run = await self._audit.observe(probe)
        attempt = run.attempt
        if attempt.finished == "timeout":
            raise UnusableScript(f"it did not end within {self._audit.seconds:.0f} s")
        if attempt.finished == "failed":
            output = attempt.output[-_SHOWN_OUTPUT_CHARACTERS:].strip() or "no output"
            raise UnusableScript(f"a command in it failed: {output}")
        if attempt.reward is None:
            raise UnusableScript("the verifier gave no verdict")
        if set(attempt.tampering) - set(self._solved.tampering):
            raise UnusableScript("it changes the test runner, not the work")
        return run

    async def _passes_alone(self, probe: Probe) -> bool:
        """Tell whether the probe's script passes without the solution before it.

        Where only one result is right, another way to reach it is all the variety that there can be.
        """
        script = probe.script.removeprefix(oracle().script)
        alone = probe.model_copy(update={"script": script, "solution": False})
        return (await self._run_to_end(alone)).attempt.passed

    @property
    def _effect(self) -> Effect:
        assert self._audit.effect
        return self._audit.effect

    async def _steady_changes(
        self, compare: Callable[[Snapshot], list[str]], snapshot: Snapshot
    ) -> list[str]:
        """Return the paths that `compare` finds once a second run of the solution has shown what varies."""
        if compare(snapshot):
            await self._audit.settled_effect()
        return compare(snapshot)

    def _varied_paths(self, snapshot: Snapshot) -> list[str]:
        """List the task's own files that differ at all from the solution's, if only in layout."""
        effect = self._effect
        named = [path for path in snapshot if effect.task_text.names(path)]
        varied = []
        for path in dict.fromkeys([*effect.outputs, *effect.before, *named]):
            solved = effect.after.get(path)
            same = solved.same_as(snapshot.get(path)) if solved else path not in snapshot
            if not same and effect.is_steady(path):
                varied.append(path)
        return varied

    def _spoiled_paths(self, snapshot: Snapshot) -> list[str]:
        """List the outputs that mean something else, and the changed files that the solution leaves alone."""
        others = [path for path in self._varied_paths(snapshot) if path not in self._effect.changed]
        return list(dict.fromkeys([*self._effect.differences(snapshot), *others]))

    def _describe_changes(self, paths: list[str], snapshot: Snapshot) -> dict[str, str]:
        """Show the second reader each path as the solution leaves it, and as the probe does."""
        descriptions = {}
        for path in paths[:_MAX_SHOWN_PATHS]:
            descriptions[f"{path}, after the solution"] = _describe_file(self._effect.after.get(path))
            descriptions[f"{path}, after the script"] = _describe_file(snapshot.get(path))
        return descriptions


def _describe_file(state: FileState | None) -> str:
    if state is None:
        return "(not there)"
    text = head_and_tail(state.text or "", _SHOWN_FILE_CHARACTERS)
    return f"(mode {state.mode:o}, owner {state.owner}, {state.size} bytes)\n{text}"
