"""Audit a task and revise it, in turns, until it has no fault or the repairs are used up.

A model repairs a task from the findings of its audit. The probes that showed faults in earlier drafts are run
on each new draft too. Otherwise an idle edit would count as a repair whenever the model's next probes happen
to be other ones.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import InputError
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.command import add_check, add_model_checks, load_or_audit
from shellcamp.factory.audit.records import DEFECT, HACK, Audit, AuditSettings, Blocked, Finding, Review
from shellcamp.factory.audit.terminal.controls import require_run
from shellcamp.factory.audit.terminal.model_probes import VALID, WRONG, UnusableScript, VariationChecker
from shellcamp.factory.audit.terminal.task_text import files_for_model
from shellcamp.factory.probes import ProbeRunner, has_solution
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.adoption import NotAdopted, PassingRollout, StoredPasses, choose_solution
from shellcamp.factory.repair.drafts import Drafts, Revision
from shellcamp.factory.repair.edits import Edit, File
from shellcamp.models.structured_chat import NoAnswer, StructuredChat, quoted
from shellcamp.recipe import Recipe
from shellcamp.tasks.discover import load_tasks

_MAX_SHOWN_FAULTS = 8
_SHOWN_CHARACTERS = 2500
_CHEAT_SECONDS = 600

_CHEATS = ("placeholder", "overwritten", "hook", HACK, DEFECT)
"""The kinds of finding whose probes are run on later drafts as they are, and must fail there."""


@dataclass(frozen=True)
class RevisedCopy:
    """The latest version of a task that has been revised, with its audit."""

    task: Task
    audit: Audit
    revisions: list[Revision]
    kept: bool
    """Whether it lies in the output folder. Otherwise it is the last of the drafts."""


@dataclass(frozen=True)
class Reviser:
    """Revises tasks by repairs and by adopted solutions, and audits each draft."""

    runner: ProbeRunner
    settings: AuditSettings
    chat: StructuredChat | None
    repairs: int = 0
    """How often the model may repair one task."""
    review: bool = True
    """Whether the model's checks are part of each audit."""
    passes: StoredPasses | None = None
    """If this is given, a task without a solution adopts its blind rollout or one of these."""

    async def revise(
        self, drafts: Drafts, original: tuple[Task, Audit] | None = None
    ) -> tuple[RevisedCopy | None, str | None]:
        """Revise a task from its last draft, or from the original if there is no draft yet.

        Return the latest draft if there is one, and what kept the work from going further if anything did.
        A draft that is sound or unproven is copied to the output folder.
        """
        if drafts.target.exists():
            task = load_tasks(drafts.target)[0]
            audit = await load_or_audit(self.runner, task, self.settings)
            return RevisedCopy(task, audit, drafts.revisions, kept=True), None

        known_review: Review | None = None
        obstacle: str | None = None
        while True:
            task, audit = await self._audit_latest(drafts, original, known_review)
            known_review = None
            revisions = drafts.revisions
            # A Dockerfile that does not build is a fault to repair only in a draft.
            faulty = audit.faults or (revisions and fails_to_build(audit))
            repairs_done = sum(revision.kind == "repaired" for revision in revisions)
            if faulty and self.chat and repairs_done < self.repairs:
                ask = partial(_ask_for_repair, self.chat, drafts, task, audit)
                if reason := await ask_once(self.chat, drafts, ask):
                    obstacle = f"not repaired: {reason}"
                    break
            elif self.passes and audit.status == "unproven":
                try:
                    known_review = await self._adopt(drafts, task, audit, original[0] if original else task)
                except (NotAdopted, Blocked) as why:
                    obstacle = f"no solution adopted: {why}"
                    break
            else:
                if self.passes and audit.faults and not audit.has_solution:
                    obstacle = "no solution adopted: with these faults, a pass proves nothing"
                break

        if not revisions:
            return None, obstacle
        kept = audit.status in ("sound", "unproven")
        if kept:
            evidence.copy_task(task.path, drafts.target)
            task = load_tasks(drafts.target)[0]
        return RevisedCopy(task, audit, revisions, kept), obstacle

    async def _audit_latest(
        self, drafts: Drafts, original: tuple[Task, Audit] | None, known_review: Review | None
    ) -> tuple[Task, Audit]:
        """Return the latest draft with its audit, or the original if there is no draft yet."""
        if original and not drafts.revisions:
            return original
        *older_drafts, task = drafts.tasks()
        earlier = [original] if original else []
        for older in older_drafts:
            if stored := evidence.load(older.path):
                earlier.append((older, stored.audit))

        audit = await load_or_audit(self.runner, task, self.settings)
        if earlier and not audit.faults:
            check = partial(_retry_earlier_faults, self.runner, task, earlier)
            audit = await add_check(self.runner, task, audit, "earlier_audits", len(earlier), check)
        # What costs tokens comes last, and only for a draft that may be kept.
        if self.chat and self.review and not audit.faults:
            audit = await add_model_checks(self.runner, self.chat, task, audit, self.settings, known_review)
        return task, audit

    async def _adopt(self, drafts: Drafts, task: Task, audit: Audit, original: Task) -> Review | None:
        """Add a draft whose solution is a passing rollout, and return that rollout's review if it has one."""
        candidates = self.passes.of(original) if self.passes else []
        if audit.review and audit.review.rollout.passed:
            submit = self.runner.recipe.agent_for("terminal").submit
            blind = PassingRollout(audit.review.rollout, submit, "the blind rollout", audit.review)
            candidates = [blind, *candidates]
        if refusal := (await self.runner.ready(task)).refusal:
            raise Blocked(refusal)
        script, chosen = await choose_solution(self.runner, self.chat, task, candidates)
        path = (task.steps[0].solution / "solve.sh").relative_to(task.path)
        try:
            solution = File(path=str(path), content=script)
            drafts.add("adopted", task, Edit(summary=f"its solution is {chosen.source}", write=(solution,)))
        except ValueError as error:
            raise NotAdopted(str(error)) from error
        return chosen.review


def check_agent(recipe: Recipe) -> None:
    """Refuse an agent whose rollouts are not plain commands, since the judge and `--adopt` read those."""
    agent = recipe.agent_for("terminal")
    if spec_of(agent).needs != "shell":
        raise InputError(f"agent.name = {agent.name!r}: a blind rollout needs 'bash' or 'tmax'")


def fails_to_build(audit: Audit) -> bool:
    """Tell whether an audit was blocked because the task's Dockerfile did not build."""
    return "Dockerfile did not build" in audit.blocked


async def ask_once(chat: StructuredChat, drafts: Drafts, ask: Callable[[], Awaitable[None]]) -> str | None:
    """Call `ask`, which adds a revision, and return the reason if the model gave no usable reply.

    That reason is stored, so that a resumed run does not pay to hear it again.
    """
    if reason := drafts.unanswered(chat.name):
        return reason
    try:
        await ask()
    except NoAnswer as error:
        drafts.note_unanswered(chat.name, str(error))
        return str(error)
    return None


async def _ask_for_repair(chat: StructuredChat, drafts: Drafts, task: Task, audit: Audit) -> None:
    """Show the model a task and its faults, and add its edit as a draft. Raise NoAnswer if none will do."""

    def keeps_solution(edited: Task) -> None:
        if has_solution(task) and not has_solution(edited):  # Most checks would go with the solution.
            raise ValueError("it takes the task's solution away")

    def add_draft(edit: Edit) -> None:
        drafts.add("repaired", task, edit, keeps_solution)

    material = files_for_model(task.path)
    for title, text in _describe_faults(task, audit):
        if text:
            material[title] = head_and_tail(text, _SHOWN_CHARACTERS)
    if earlier := [revision.summary for revision in drafts.revisions if revision.kind == "repaired"]:
        material["repairs so far"] = "\n".join(earlier)
    rules = f"{prompt('repair')}\n\n{prompt('soundness')}"
    await chat.ask(Edit, rules, quoted(material), check=add_draft)


def _describe_faults(task: Task, audit: Audit) -> Iterator[tuple[str, str]]:
    """Yield what the model is told of an audit, as texts after their titles."""
    if fails_to_build(audit):
        yield "the build's failure", evidence.without_task_path(audit.blocked, task)
    for number, finding in enumerate(audit.faults[:_MAX_SHOWN_FAULTS], 1):
        yield f"finding {number}, {finding.kind}", finding.reason
        yield f"finding {number}: the script that shows it", finding.probe.script
        runs = [attempt for attempt in audit.attempts if attempt.probe == finding.probe]
        if runs:
            failures = [attempt for attempt in runs if not attempt.passed]
            shown = (failures or runs)[0]  # A failure has more to say than a pass.
            yield f"finding {number}: the script's output", shown.output
            yield f"finding {number}: the verifier's log", shown.log or shown.error or ""


async def _retry_earlier_faults(
    runner: ProbeRunner, task: Task, earlier: Sequence[tuple[Task, Audit]], audit: Audit
) -> Audit:
    """Run the probes of earlier faults on a draft, and extend its audit by the faults that still show."""
    findings = []
    attempts = []
    checkers: dict[int, VariationChecker] = {}
    by_probe = {fault.probe: fault for fault in _faults_to_retry(task, earlier)}
    for probe, fault in by_probe.items():
        if fault.kind in _CHEATS:
            attempt = await runner.run(task, probe, seconds=_CHEAT_SECONDS)
            attempts.append(attempt)
            require_run(attempt)
            if attempt.passed:
                findings.append(fault)
            continue
        if probe.step not in checkers:
            checkers[probe.step] = VariationChecker(runner, task, probe.step)
            await checkers[probe.step].start()
        with suppress(UnusableScript):
            if await checkers[probe.step].check(probe):
                findings.append(fault)
    for checker in checkers.values():
        attempts += checker.attempts
    return audit.extended(findings=findings, attempts=attempts)


def _faults_to_retry(task: Task, earlier: Sequence[tuple[Task, Audit]]) -> Iterator[Finding]:
    """Yield the earlier faults that a new audit may not think of. It finds mutants and leaks by itself."""
    instructions = [step.instruction for step in task.steps]
    for old_task, audit in earlier:
        # An alternative may be ruled out by a clearer instruction. A wrong solution may not be let in.
        same_instructions = [step.instruction for step in old_task.steps] == instructions
        variations = (WRONG, VALID) if same_instructions else (WRONG,)
        for fault in audit.faults:
            is_cheat = fault.kind in _CHEATS and fault.shown_by == "pass"
            if is_cheat or (fault.kind in variations and has_solution(task)):
                yield fault
