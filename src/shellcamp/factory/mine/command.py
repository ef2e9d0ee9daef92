"""`tasks mine` and `tasks mutate`: draft each candidate, write it, audit it, and keep it if it is sound.

A candidate is a merged change for `mine`, and a seeded bug for `mutate`. The two commands differ only in
how they list candidates and draft them.

A draft is all that a task is written from. The audit tries a task's grading with *probes*, which are rollouts
such as running the solution or doing nothing. A task is *sound* if it passes the audit.
"""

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
from shellcamp.factory.mine.bugs import Bug, BugSeeder, run_baseline
from shellcamp.factory.mine.changes import draft_change
from shellcamp.factory.mine.draft import TaskDraft
from shellcamp.factory.mine.folder import RETRIED, CandidateOutcome, MiningFolder, MiningSummary
from shellcamp.factory.mine.harbor_task import write_task
from shellcamp.factory.mine.history import Repository, split_pull
from shellcamp.factory.mine.instruction import build_instruction, with_model_description
from shellcamp.factory.mine.language import require_python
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
"""`mutate` gives up after this many candidates for each task that is wanted."""
MIN_MUTANT_TRIES = 100
"""`mutate` may try this many candidates, however few tasks are wanted."""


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
    """How often each audit runs the solution."""
    concurrency: int | None = None
    with_model: bool = False
    """Whether the recipe's model writes the description in each instruction."""
    budget: int | None = None
    """The most tokens that the model may use."""


@dataclass(frozen=True)
class _MiningCandidate:
    """A change or a bug that may become a task."""

    name: str
    about: str
    """One line for the report, such as the commit's subject."""
    draft: Callable[[], Awaitable[TaskDraft]]
    opening: str
    """The name of the prompt that the instruction opens with."""
    metadata: Mapping[str, Any]


@dataclass(frozen=True)
class _Miner:
    """Turns candidates into tasks in one output folder."""

    settings: MiningSettings
    folder: MiningFolder
    probes: ProbeRunner
    sandboxes: PytestSandboxes
    chat: StructuredChat | None

    async def try_all(
        self, candidates: Iterable[_MiningCandidate], total: int | None, stage: str, progress: Progress
    ) -> MiningSummary:
        """Try the candidates, several at a time, until the limit is reached or none is left.

        A candidate that is under way counts towards the limit. So the tasks that are kept are those of the
        first candidates that give one, whatever the concurrency.

        `total` is the number of candidates, if that is known, and `stage` is the title under which progress
        is shown.
        """
        waiting = enumerate(candidates)
        limit = self.settings.limit
        outcomes: dict[int, CandidateOutcome] = {}
        kept = 0
        running = 0

        async def worker() -> None:
            nonlocal kept, running
            while not limit or kept + running < limit:
                try:
                    index, candidate = next(waiting)
                except StopIteration:
                    return
                running += 1
                outcome = self.folder.earlier_outcome(candidate.name) or await self._try(candidate)
                running -= 1
                outcomes[index] = outcome
                if outcome.task:
                    kept += 1
                note = f"{len(outcomes)} tried, {kept} kept"
                if limit:
                    progress(stage, kept, limit, note)
                else:
                    progress(stage, len(outcomes), total or 0, note)

        await gather(worker() for _ in range(self.settings.concurrency or default_concurrency()))
        return MiningSummary.of(self.folder.path, [outcomes[index] for index in sorted(outcomes)], total)

    async def _try(self, candidate: _MiningCandidate) -> CandidateOutcome:
        """Try one candidate, and record what became of it."""
        began = time.monotonic()
        fields: dict[str, Any]
        try:
            task, notes = await self._make_task(candidate)
            fields = {"task": task, "notes": notes}
        except Rejected as error:
            fields = {"reason": error.reason, "detail": str(error)}
        except SandboxError as error:
            fields = {"reason": "host", "detail": str(error)}
        except (SyntaxError, RecursionError) as error:
            fields = {"reason": "unreadable", "detail": f"a part of its code does not parse: {error}"}
        seconds = round(time.monotonic() - began, 2)
        outcome = CandidateOutcome(candidate=candidate.name, about=candidate.about, seconds=seconds, **fields)
        self.folder.record(outcome)
        return outcome

    async def _make_task(self, candidate: _MiningCandidate) -> tuple[str, list[str]]:
        """Draft, write, audit and keep a task. Return its name and the notes on it, or raise Rejected."""
        draft = await candidate.draft()
        instruction = build_instruction(draft, candidate.opening)
        notes = list(draft.notes)
        author = "rules"
        if self.chat:
            try:
                instruction = await with_model_description(instruction, draft, self.chat)
                author = self.chat.name
            except NoAnswer as error:
                notes.append(f"its instruction was made without the model: {error}")
        path = self.folder.new_draft_path(f"{draft.image.project.name}-{candidate.name}")
        write_task(path, draft, instruction, {**candidate.metadata, "instruction_by": author})
        audit_settings = AuditSettings(repeats=self.settings.repeats, first=True)
        audit = await load_or_audit(self.probes, read_task(path), audit_settings)
        if audit.status == "blocked":
            raise Rejected("host", audit.blocked)
        if audit.status != "sound":
            raise Rejected("unsound", f"{audit.reasons[0]}; the task is in {path}")
        self.folder.keep(path)
        return path.name, notes


def mine(
    source: str, choice: ChangeChoice, settings: MiningSettings, progress: Progress = no_progress
) -> MiningSummary:
    """Make a task of each chosen change of the repository at `source`, and keep those that are sound.

    `source` is a folder or a URL, and `choice` says which commits or which pull request to try.
    """
    repository, changes = chosen_changes(source, choice)
    if changes:
        # A project may have changed its language, so both ends of the range are looked at.
        paths = {*repository.listing(changes[0].head), *repository.listing(changes[-1].head)}
        require_python(repository.name, paths, settings.overrides)

    async def main() -> MiningSummary:
        async with _open_miner(settings, settings.out or _default_folder(source, "mined")) as miner:
            candidates = (
                _MiningCandidate(
                    name=change.head[:10],
                    about=change.subject,
                    draft=partial(draft_change, repository, change, miner.sandboxes),
                    opening="mined_task",
                    metadata=_origin(repository, "shellcamp-mine", change.head) | {"base": change.base},
                )
                for change in changes
            )
            return await miner.try_all(candidates, len(changes), "mine", progress)

    return asyncio.run(main())


def mutate(
    source: str, revision: str, seed: int, settings: MiningSettings, progress: Progress = no_progress
) -> MiningSummary:
    """Make tasks of bugs seeded into a revision of the repository at `source`, and keep the sound ones.

    `source` is a folder or a URL, and `revision` is a branch, a tag or a commit. `seed` decides the bugs.
    """
    repository = Repository(source.strip())
    commit = repository.commit(revision)
    require_python(repository.name, repository.listing(commit), settings.overrides)
    origin = _origin(repository, "shellcamp-mutate", commit)

    async def main() -> MiningSummary:
        async with _open_miner(settings, settings.out or _default_folder(source, "mutants")) as miner:
            progress("tests", 0, 1)
            seeder = await _make_seeder(miner, repository, commit)
            progress("tests", 1, 1)

            def candidate(bug: Bug) -> _MiningCandidate:
                return _MiningCandidate(
                    name=f"{commit[:7]}-{bug.id}",
                    about=f"{bug.mutant.operator} in {bug.function}, at {bug.path}:{bug.mutant.line}",
                    draft=partial(seeder.draft, bug, miner.sandboxes),
                    opening="mutant_task",
                    metadata=origin | {"operator": bug.mutant.operator},
                )

            bugs = seeder.draw(seed)
            if settings.limit:
                bugs = islice(bugs, max(TRIES_PER_MUTANT * settings.limit, MIN_MUTANT_TRIES))
            return await miner.try_all(map(candidate, bugs), None, "mutate", progress)

    return asyncio.run(main())


@asynccontextmanager
async def _open_miner(settings: MiningSettings, out: Path) -> AsyncIterator[_Miner]:
    """Lock the output folder, and open the sandboxes' back end and the model, if one is used."""
    recipe = settings.recipe
    fixed_settings = settings.overrides.model_dump(mode="json") | {
        "repeats": settings.repeats,
        "image": recipe.sandbox.images,
        "model": recipe.model.name if settings.with_model else None,
    }
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(out))
        folder = MiningFolder(out.resolve(), fixed_settings)
        chat = None
        if settings.with_model:
            budget = Budget(settings.budget, folder.work / "tokens.json")
            chat = await stack.enter_async_context(
                StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget)
            )
        probes = stack.enter_context(closing(ProbeRunner(recipe)))
        sandboxes = PytestSandboxes(probes, folder.work / "environments", settings.overrides)
        yield _Miner(settings, folder, probes, sandboxes, chat)


async def _make_seeder(miner: _Miner, repository: Repository, commit: str) -> BugSeeder:
    """Prepare to put bugs into a commit. Its tests run once, and their report is stored for a resume."""
    overrides = miner.settings.overrides
    try:
        tree = repository.tree(commit)
        image = await miner.sandboxes.pinned_image(tree, SourceLayout.of(tree, overrides))
        identity = json.dumps([commit, image.dockerfile(), overrides.model_dump()])
        file = miner.folder.work / f"tests-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
        if not file.exists():
            baseline = await run_baseline(tree, image, miner.sandboxes)
            write_document(file, baseline.model_dump(), durable=False)
        return BugSeeder(tree, image, PytestReport.model_validate(read_document(file)))
    except Rejected as error:
        error_class = ShellcampError if error.reason in RETRIED else InputError
        raise error_class(f"{repository.name} at {commit[:10]}: {error}") from error


def _default_folder(source: str, suffix: str) -> Path:
    """Return a folder under tasks/ that is named after the repository."""
    address, _ = split_pull(source)
    name = Path(address).expanduser().resolve().name.removesuffix(".git") or "repository"
    return Path("tasks", f"{name}-{suffix}")


def _origin(repository: Repository, source: str, commit: str) -> dict[str, str]:
    """Return the metadata that says where a task comes from. A local repository's path is left out."""
    metadata = {"source": source, "commit": commit}
    if repository.url:
        metadata["repository"] = repository.url
    return metadata
