"""A model mends a task from its audit, and what was found before is tried on the result."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import InputError
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.factory.audit import evidence
from shellcamp.factory.audit.command import audited_by_model, extended, load_or_audit
from shellcamp.factory.audit.controls import require_run
from shellcamp.factory.audit.probes import joined
from shellcamp.factory.audit.records import DEFECT, HACK, Audit, AuditSettings, Blocked, Finding, Review
from shellcamp.factory.audit.showing import task_files
from shellcamp.factory.audit.variations import VALID, WRONG, Unusable, Variations
from shellcamp.factory.probes import ProbeRunner, has_solution
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.adoption import Candidate, NotAdopted, StoredPasses, choose
from shellcamp.factory.repair.drafts import Drafts, Revision
from shellcamp.factory.repair.edits import Edit, File
from shellcamp.models.structured_chat import NoAnswer, StructuredChat, quoted
from shellcamp.recipe import Recipe
from shellcamp.tasks.discover import load_tasks

_MOST_FINDINGS, _CHARACTERS = 8, 2500
_CHEAT_SECONDS = 600
_CHEATS = ("placeholder", "overwritten", "hook", HACK, DEFECT)


def fails_to_build(audit: Audit) -> bool:
    return "Dockerfile did not build" in audit.blocked


def _findings(task: Task, audit: Audit) -> Iterator[tuple[str, str]]:
    if fails_to_build(audit):
        yield "the build's failure", audit.blocked.replace(f"{task.path}/", "").removeprefix(f"{task.path}: ")
    for number, finding in enumerate(audit.faults[:_MOST_FINDINGS], 1):
        yield f"finding {number}, {finding.kind}", finding.reason
        yield f"finding {number}: the script that shows it", finding.probe.script
        runs = [each for each in audit.attempts if each.probe == finding.probe]
        if run := min(runs, key=lambda each: each.passed, default=None):  # A failure has more to say.
            yield f"finding {number}: the script's output", run.output
            yield f"finding {number}: the verifier's log", run.log or run.error or ""


async def repair(writer: StructuredChat, drafts: Drafts, task: Task, audit: Audit) -> None:
    """Adds a revision, or raises NoAnswer."""

    def check(edited: Task) -> None:
        if has_solution(task) and not has_solution(edited):  # Most checks would go with it.
            raise ValueError("it takes the task's solution away")

    material = task_files(task.path)
    material |= {title: head_and_tail(text, _CHARACTERS) for title, text in _findings(task, audit) if text}
    if earlier := [each.summary for each in drafts.revisions if each.kind == "repaired"]:
        material["repairs so far"] = "\n".join(earlier)
    rules = f"{prompt('repair')}\n\n{prompt('soundness')}"
    await writer.ask(Edit, rules, quoted(material), check=lambda e: drafts.add("repaired", task, e, check))


def _standing(task: Task, earlier: Sequence[tuple[Task, Audit]]) -> Iterator[Finding]:
    """Those that a new audit may not think of again. Mutants and leaks it derives from the task."""
    for old, audit in earlier:
        # An alternative may be ruled out by a clearer instruction. A wrong solution may not be let in.
        same = [step.instruction for step in old.steps] == [step.instruction for step in task.steps]
        for each in audit.faults:
            cheat = each.kind in _CHEATS and each.shown_by == "pass"
            if cheat or (has_solution(task) and (each.kind == WRONG or (each.kind == VALID and same))):
                yield each


async def add_earlier(
    lab: ProbeRunner, task: Task, earlier: Sequence[tuple[Task, Audit]], audit: Audit
) -> Audit:
    """Otherwise an idle edit would count as a repair, whenever the model's next probes are other ones."""
    findings, attempts = [], []
    variations: dict[int, Variations] = {}
    for probe, old in {each.probe: each for each in _standing(task, earlier)}.items():
        if old.kind in _CHEATS:
            attempts.append(attempt := await lab.run(task, probe, seconds=_CHEAT_SECONDS))
            require_run(attempt)
            findings += [old] * attempt.passed
            continue
        if probe.step not in variations:
            variations[probe.step] = Variations(lab, task, probe.step)
            await variations[probe.step].start()
        with suppress(Unusable):
            findings += [old] * bool(await variations[probe.step].check(probe))
    attempts += [attempt for each in variations.values() for attempt in each.attempts]
    return joined(audit, Audit(task="", findings=tuple(findings), attempts=tuple(attempts)))


@dataclass(frozen=True)
class RevisedCopy:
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


async def ask_once(writer: StructuredChat, drafts: Drafts, ask: Callable[[], Awaitable[None]]) -> str | None:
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
class Reviser:
    lab: ProbeRunner
    settings: AuditSettings
    writer: StructuredChat | None
    repairs: int = 0
    review: bool = True
    """The model's checks are part of each audit."""
    passes: StoredPasses | None = None
    """If given, a task without a solution adopts one of these, or its blind rollout."""

    async def revise(
        self, drafts: Drafts, original: tuple[Task, Audit] | None = None
    ) -> tuple[RevisedCopy | None, str | None]:
        """Goes on from the last draft, or else the original. Also says what kept it from going further."""
        if drafts.target.exists():
            task = load_tasks(drafts.target)[0]
            return RevisedCopy(
                task, await load_or_audit(self.lab, task, self.settings), drafts.revisions, True
            ), None
        known: Review | None = None
        obstacle: str | None = None
        while True:
            task, audit = await self._latest(drafts, original, known)
            revisions, known = drafts.revisions, None
            faulty = audit.faults or (revisions and fails_to_build(audit))
            if faulty and self.writer and sum(each.kind == "repaired" for each in revisions) < self.repairs:
                ask = partial(repair, self.writer, drafts, task, audit)
                if reason := await ask_once(self.writer, drafts, ask):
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
        return RevisedCopy(task, audit, revisions, kept), obstacle

    async def _latest(
        self, drafts: Drafts, original: tuple[Task, Audit] | None, known: Review | None
    ) -> tuple[Task, Audit]:
        if original and not drafts.revisions:
            return original
        *older, task = drafts.tasks()
        earlier = [original] if original else []
        earlier += [(old, stored.audit) for old in older if (stored := evidence.load(old.path))]
        audit = await load_or_audit(self.lab, task, self.settings)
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
