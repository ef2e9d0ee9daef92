"""Audit a task, revise it, and again, until it has no fault or the repairs are used up."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import InputError
from shellcamp.core.task import Task
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.adoption import Candidate, NotAdopted, StoredPasses, choose
from shellcamp.factory.audit.command import audited, audited_by_model, extended
from shellcamp.factory.audit.controls import Blocked
from shellcamp.factory.audit.records import Audit, AuditSettings, Review
from shellcamp.factory.lab import Lab
from shellcamp.factory.repair.drafts import Drafts, Revision
from shellcamp.factory.repair.edits import Edit, File
from shellcamp.factory.repair.repair import add_earlier, fails_to_build, repair
from shellcamp.models.writer import NoAnswer, Writer
from shellcamp.recipe import Recipe
from shellcamp.tasks.discover import load_tasks


@dataclass(frozen=True)
class Copy:
    task: Task
    audit: Audit
    revisions: list[Revision]
    kept: bool
    """It lies in the output folder. Otherwise it is the last of the drafts."""


def check_agent(recipe: Recipe) -> None:
    """Refuse an agent whose rollouts are not plain commands, since the judge and `--adopt` read those."""
    agent = recipe.agent_for("terminal")
    if spec_of(agent).needs != "shell":
        raise InputError(f"agent.name = {agent.name!r}: a blind rollout needs 'bash' or 'tmax'")


async def asked_once(writer: Writer, drafts: Drafts, ask: Callable[[], Awaitable[None]]) -> str | None:
    """Why there is no new revision, if there is none. A resumed run does not pay to hear it again."""
    if reason := drafts.unanswered(writer.name):
        return reason
    try:
        await ask()
    except NoAnswer as error:
        drafts.note_unanswered(writer.name, str(error))
        return str(error)
    return None


@dataclass(frozen=True)
class Workshop:
    lab: Lab
    settings: AuditSettings
    writer: Writer | None
    repairs: int = 0
    review: bool = True
    """The model's checks are part of each audit."""
    passes: StoredPasses | None = None
    """If given, a task without a solution adopts one of these, or its blind rollout."""

    async def revise(
        self, drafts: Drafts, original: tuple[Task, Audit] | None = None
    ) -> tuple[Copy | None, str | None]:
        """Goes on from the last draft, or else the original. Also says what kept it from going further."""
        if drafts.target.exists():
            task = load_tasks(drafts.target)[0]
            return Copy(task, await audited(self.lab, task, self.settings), drafts.revisions, True), None
        known: Review | None = None
        obstacle: str | None = None
        while True:
            task, audit = await self._latest(drafts, original, known)
            revisions, known = drafts.revisions, None
            faulty = audit.faults or (revisions and fails_to_build(audit))
            if faulty and self.writer and sum(each.kind == "repaired" for each in revisions) < self.repairs:
                ask = partial(repair, self.writer, drafts, task, audit)
                if reason := await asked_once(self.writer, drafts, ask):
                    obstacle = f"not repaired: {reason}"
                    break
            elif self.passes and audit.status == "unproven":
                try:
                    known = await self._adopt(drafts, task, audit, original[0] if original else task)
                except (NotAdopted, Blocked) as why:
                    obstacle = f"no solution adopted: {why}"
                    break
            else:
                if self.passes and audit.faults and not audit.has_solution:
                    obstacle = "no solution adopted: with these faults, a pass proves nothing"
                break
        if not revisions:
            return None, obstacle
        if kept := audit.status in ("sound", "unproven"):
            evidence.copy_task(task.path, drafts.target)
            task = load_tasks(drafts.target)[0]
        return Copy(task, audit, revisions, kept), obstacle

    async def _latest(
        self, drafts: Drafts, original: tuple[Task, Audit] | None, known: Review | None
    ) -> tuple[Task, Audit]:
        if original and not drafts.revisions:
            return original
        *older, task = drafts.tasks()
        earlier = [original] if original else []
        earlier += [(old, stored.audit) for old in older if (stored := evidence.load(old.path))]
        audit = await audited(self.lab, task, self.settings)
        # What costs tokens comes last, and only for a draft that may be kept.
        if earlier and not audit.faults:
            again = partial(add_earlier, self.lab, task, earlier)
            audit = await extended(self.lab, task, audit, "earlier_audits", len(earlier), again)
        if self.writer and self.review and not audit.faults:
            audit = await audited_by_model(self.lab, self.writer, task, audit, self.settings, known)
        return task, audit

    async def _adopt(self, drafts: Drafts, task: Task, audit: Audit, original: Task) -> Review | None:
        candidates = self.passes.of(original) if self.passes else []
        if (review := audit.review) and review.rollout.passed:
            candidates.insert(
                0,
                Candidate(
                    review.rollout, self.lab.recipe.agent_for("terminal").submit, "the blind rollout", review
                ),
            )
        if refusal := (await self.lab.ready(task)).refusal:
            raise Blocked(refusal)
        script, chosen = await choose(self.lab, self.writer, task, candidates)
        path = (task.steps[0].solution / "solve.sh").relative_to(task.path)
        try:
            edit = Edit(
                summary=f"its solution is {chosen.source}", write=(File(path=str(path), content=script),)
            )
            drafts.add("adopted", task, edit)
        except ValueError as error:
            raise NotAdopted(str(error)) from error
        return chosen.review
