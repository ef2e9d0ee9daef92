"""`tasks mine` and `tasks mutate`: draft each candidate, write it, audit it, and keep it if it is sound."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from shellcamp.core.concurrency import gather
from shellcamp.core.errors import InputError, SandboxError, ShellcampError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.audit.command import load_or_audit
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.batch import default_concurrency
from shellcamp.factory.mine.bugs import Bug, BugSeeder, survey
from shellcamp.factory.mine.changes import draft_change
from shellcamp.factory.mine.draft import TaskDraft
from shellcamp.factory.mine.folder import RETRIED, CandidateOutcome, MiningFolder, MiningSummary
from shellcamp.factory.mine.harbor_task import write_task
from shellcamp.factory.mine.history import Repository, split_pull
from shellcamp.factory.mine.instruction import instruct, rewritten
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.options import ChangeChoice, chosen_changes
from shellcamp.factory.mine.pytest_sandbox import PytestSandboxes
from shellcamp.factory.mine.records import ProjectOverrides, PytestReport, Rejected
from shellcamp.factory.probes import ProbeRunner
from shellcamp.models.budget import Budget
from shellcamp.models.structured_chat import NoAnswer, StructuredChat
from shellcamp.recipe import Recipe
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.folder import locked

TRIES_PER_MUTANT = 10


@dataclass(frozen=True)
class MiningSettings:
    """The settings that `tasks mine` and `tasks mutate` share."""

    out: Path | None
    """The tasks' folder. By default it lies under tasks/, and is named after the repository."""
    recipe: Recipe
    overrides: ProjectOverrides = field(default_factory=ProjectOverrides)
    limit: int | None = None
    """Stop at this many tasks."""
    repeats: int = 2
    concurrency: int | None = None
    with_model: bool = False
    budget: int | None = None


@dataclass(frozen=True)
class _MiningCandidate:
    name: str
    about: str
    draft: Callable[[], Awaitable[TaskDraft]]
    opening: str
    metadata: Mapping[str, Any]


@dataclass(frozen=True)
class _Miner:
    job: MiningSettings
    folder: MiningFolder
    lab: ProbeRunner
    benches: PytestSandboxes
    writer: StructuredChat | None

    async def all(
        self, candidates: Iterable[_MiningCandidate], total: int | None, stage: str, progress: Progress
    ) -> MiningSummary:
        """A limit keeps the first candidates that give a task, whatever the concurrency."""
        waiting, limit = enumerate(candidates), self.job.limit
        outcomes: dict[int, CandidateOutcome] = {}
        kept = running = 0

        async def work() -> None:
            nonlocal kept, running
            while (not limit or kept + running < limit) and (entry := next(waiting, None)):
                running += 1
                outcomes[entry[0]] = outcome = self.folder.known(entry[1].name) or await self._one(entry[1])
                kept, running = kept + bool(outcome.task), running - 1
                done, whole = (kept, limit) if limit else (len(outcomes), total or 0)
                progress(stage, done, whole, f"{len(outcomes)} tried, {kept} kept")

        await gather(work() for _ in range(self.job.concurrency or default_concurrency()))
        return MiningSummary.of(self.folder.path, [outcomes[index] for index in sorted(outcomes)], total)

    async def _one(self, candidate: _MiningCandidate) -> CandidateOutcome:
        began = time.monotonic()
        try:
            found = await self._make(candidate)
        except (Rejected, SandboxError) as error:
            found = {"reason": getattr(error, "reason", "host"), "detail": str(error)}
        except (SyntaxError, RecursionError) as error:
            found = {"reason": "unreadable", "detail": f"a part of its code does not parse: {error}"}
        seconds = round(time.monotonic() - began, 2)
        outcome = CandidateOutcome(candidate=candidate.name, about=candidate.about, seconds=seconds, **found)
        self.folder.record(outcome)
        return outcome

    async def _make(self, candidate: _MiningCandidate) -> dict[str, Any]:
        draft = await candidate.draft()
        instruction, notes, author = instruct(draft, candidate.opening), list(draft.notes), "rules"
        if self.writer:
            try:
                instruction, author = await rewritten(instruction, draft, self.writer), self.writer.name
            except NoAnswer as error:
                notes.append(f"its instruction was made without the model: {error}")
        place = self.folder.draft(f"{draft.environment.project.name}-{candidate.name}")
        write_task(place, draft, instruction, {**candidate.metadata, "instruction_by": author})
        audit = await load_or_audit(
            self.lab, read_task(place), AuditSettings(repeats=self.job.repeats, first=True)
        )
        if audit.status == "blocked":
            raise Rejected("host", audit.blocked)
        if audit.status != "sound":
            raise Rejected("unsound", f"{audit.reasons[0]}; the task is in {place}")
        self.folder.keep(place)
        return {"task": place.name, "notes": notes}


def _default_folder(source: str, suffix: str) -> Path:
    address, _ = split_pull(source)
    name = Path(address).expanduser().resolve().name.removesuffix(".git") or "repository"
    return Path("tasks", f"{name}-{suffix}")


@asynccontextmanager
async def _start(job: MiningSettings, out: Path) -> AsyncIterator[_Miner]:
    recipe = job.recipe
    settings = job.overrides.model_dump(mode="json") | {
        "repeats": job.repeats,
        "image": recipe.sandbox.images,
        "model": recipe.model.name if job.with_model else None,
    }
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(out))
        folder, writer = MiningFolder(out.resolve(), settings), None
        if job.with_model:
            writer = await stack.enter_async_context(
                StructuredChat(
                    recipe.model,
                    recipe.sampling,
                    recipe.seed,
                    Budget(job.budget, folder.work / "tokens.json"),
                )
            )
        lab = stack.enter_context(closing(ProbeRunner(recipe)))
        yield _Miner(
            job, folder, lab, PytestSandboxes(lab, folder.work / "environments", job.overrides), writer
        )


def _origin(repository: Repository, source: str, commit: str) -> dict[str, str]:
    return {"source": source, "commit": commit} | ({"repository": repository.url} if repository.url else {})


def mine(
    source: str, choice: ChangeChoice, job: MiningSettings, progress: Progress = no_progress
) -> MiningSummary:
    """Make a task of each chosen change of the repository at `source`, and keep those that are sound."""
    repository, changes = chosen_changes(source, choice)

    async def main() -> MiningSummary:
        async with _start(job, job.out or _default_folder(source, "mined")) as run:
            candidates = (
                _MiningCandidate(
                    name=change.head[:10],
                    about=change.subject,
                    draft=partial(draft_change, repository, change, run.benches),
                    opening="mined_task",
                    metadata=_origin(repository, "shellcamp-mine", change.head) | {"base": change.base},
                )
                for change in changes
            )
            return await run.all(candidates, len(changes), "mine", progress)

    return asyncio.run(main())


async def _bugs(run: _Miner, repository: Repository, commit: str) -> BugSeeder:
    try:
        tree = repository.tree(commit)
        environment = await run.benches.environment(tree, SourceLayout.of(tree, run.job.overrides))
        identity = json.dumps([commit, environment.dockerfile(), run.job.overrides.model_dump()])
        file = run.folder.work / f"tests-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
        if not file.exists():
            write_document(file, (await survey(tree, environment, run.benches)).model_dump(), durable=False)
        return BugSeeder(tree, environment, PytestReport.model_validate(read_document(file)))
    except Rejected as error:
        kind = ShellcampError if error.reason in RETRIED else InputError
        raise kind(f"{repository.name} at {commit[:10]}: {error}") from error


def mutate(
    source: str, revision: str, seed: int, job: MiningSettings, progress: Progress = no_progress
) -> MiningSummary:
    """Make tasks of bugs seeded into a revision of the repository at `source`, and keep the sound ones."""
    repository = Repository(source.strip())
    commit = repository.commit(revision)

    async def main() -> MiningSummary:
        async with _start(job, job.out or _default_folder(source, "mutants")) as run:
            progress("tests", 0, 1)
            bugs = await _bugs(run, repository, commit)
            progress("tests", 1, 1)

            def candidate(bug: Bug) -> _MiningCandidate:
                return _MiningCandidate(
                    name=f"{commit[:7]}-{bug.id}",
                    about=f"{bug.mutant.operator} in {bug.function}, at {bug.path}:{bug.mutant.line}",
                    draft=partial(bugs.draft, bug, run.benches),
                    opening="mutant_task",
                    metadata=_origin(repository, "shellcamp-mutate", commit)
                    | {"operator": bug.mutant.operator},
                )

            drawn = islice(bugs.draw(seed), job.limit and TRIES_PER_MUTANT * max(job.limit, 10))
            return await run.all(map(candidate, drawn), None, "mutate", progress)

    return asyncio.run(main())
