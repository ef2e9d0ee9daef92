"""`tasks synth --kind terminal`: a model drafts a task for each brief, and repairs what the audit finds.

The model writes the instruction, the files, the solution and a check in Python. task.toml and tests/test.sh
are ours, so the model has no say in what the sandbox grants.

A brief is a drawn subject for one task (see `axes.py`). The audit tries a task's grading with *probes*, which
are rollouts such as running the solution or doing nothing.
"""

import asyncio
import tempfile
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import Field

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.core.task import Record, Task
from shellcamp.core.text import one_line
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.batch import map_concurrently
from shellcamp.factory.probes import ProbeRunner, nop
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.drafts import DRAFTS, Drafts
from shellcamp.factory.repair.edits import MAX_FILES, Edit, File
from shellcamp.factory.repair.reviser import Reviser, ask_once, check_agent, fails_to_build
from shellcamp.factory.synth.axes import Brief, draw
from shellcamp.factory.synth.shared import MAX_COUNT, NonBlankText, SynthResult, begin_or_resume
from shellcamp.models.answers import Answer
from shellcamp.models.budget import Budget, BudgetSpent
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import flatten
from shellcamp.store.folder import locked

IMAGE = "python:3.13-bookworm"
"""The default image to build on. It has a C compiler, make and git too."""
WORKDIR = "/app"
# Python runs in isolated mode, so that no file in the workspace can stand in for a module.
_TEST_SCRIPT = """#!/bin/bash
if python3 -I -B /tests/check.py; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
"""


class TerminalSynthSettings(Record):
    """What the user asks of `tasks synth --kind terminal`."""

    count: int = 10
    """How many tasks to ask for. Fewer are kept."""
    repairs: int = 3
    """The most repairs of one task."""
    budget: int | None = None
    """The most tokens that the model may use."""
    axes: dict[str, list[str]] = {}
    """The values that may be drawn, for each axis that the user narrowed."""
    base_image: str = IMAGE
    review: bool = True
    """Whether each audit also has the model write probes, and try the task without seeing its solution."""


class TerminalOutcome(Record):
    """What became of one terminal task that was asked for."""

    task: str
    result: SynthResult
    brief: Brief
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    repairs: int = 0
    path: Path | None = None
    """The folder of the kept task, or else of its last draft."""


class TerminalSynthesis(Record):
    """The result of `tasks synth --kind terminal`."""

    path: Path
    tasks: list[TerminalOutcome]
    counts: dict[str, int]
    """The number of tasks with each result."""
    tokens: int
    stopped: str | None
    """Why some tasks are not finished, if that is so."""


# This is the model's first draft of a task. The model is sent the class's name and all its docstrings.
class Draft(Answer):
    title: str
    instruction: NonBlankText
    """All that the solver is told."""
    files: Annotated[tuple[File, ...], Field(max_length=MAX_FILES - 3)] = ()
    """Below environment/, or below tests/ or solution/ for what the check or the solution reads."""
    solution: NonBlankText
    """Bash. It becomes solution/solve.sh."""
    check: NonBlankText
    """Python. It becomes tests/check.py."""

    def as_edit(self) -> Edit:
        """Return the edit that turns an empty task into this draft. Raise ValueError if two files clash."""
        texts = {
            "instruction.md": self.instruction,
            "solution/solve.sh": self.solution,
            "tests/check.py": self.check,
        }
        for file in self.files:
            if file.path in (*texts, "tests/test.sh"):
                raise ValueError(f"{file.path} must not be among the files")
        main_files = [File(path=path, content=text.strip() + "\n") for path, text in texts.items()]
        return Edit(summary=self.title, write=(*main_files, *self.files))


def synthesize_terminal(
    out: Path,
    recipe: Recipe,
    settings: TerminalSynthSettings,
    audit_settings: AuditSettings,
    *,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> TerminalSynthesis:
    """Have the recipe's model write terminal tasks into `out`. The same call again resumes.

    `settings` says what to ask for, and `audit_settings` how each draft is audited. `concurrency` is the most
    tasks that are worked on at a time.
    """
    if not 1 <= settings.count <= MAX_COUNT:
        raise InputError(f"--count {settings.count}: give from 1 to {MAX_COUNT} tasks")
    if settings.review:
        check_agent(recipe)
    budget_errors: list[str] = []

    async def make_one(chat: StructuredChat, reviser: Reviser, index: int) -> TerminalOutcome:
        drafts = Drafts(out, f"synth-{recipe.seed}-{index:05d}")
        brief = draw(recipe.seed, index, settings.axes)
        try:
            # Once the budget has refused a request, what is left goes to the tasks that have begun.
            return await _make_task(
                chat, reviser, drafts, brief, settings.base_image, may_begin=not budget_errors
            )
        except BudgetSpent as error:
            budget_errors.append(str(error))
            return TerminalOutcome(task=drafts.target.name, result="unfinished", brief=brief)

    async def make_all(probes: ProbeRunner, budget: Budget) -> list[TerminalOutcome]:
        async with StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget) as chat:
            await _check_image(probes, settings.base_image)
            reviser = Reviser(probes, audit_settings, chat, settings.repairs, settings.review)
            work = partial(make_one, chat, reviser)
            return await map_concurrently(range(settings.count), work, concurrency, progress, "synth")

    with locked(out), closing(ProbeRunner(recipe)) as probes:
        fixed = recipe.model_dump(include={"seed": True, "model": {"name"}}) | audit_settings.stored(probes)
        fixed |= settings.model_dump(include={"axes", "base_image", "review"})
        free = settings.model_dump(include={"count", "repairs", "budget"})
        # No option sets the version of the audit's checks, so a newer one must not strand paid drafts.
        begin_or_resume(out, flatten(fixed), free, is_fixed=lambda key: key != "checks")
        budget = Budget(settings.budget, out / DRAFTS / "tokens.json")
        outcomes = asyncio.run(make_all(probes, budget))
    return TerminalSynthesis(
        path=out,
        tasks=outcomes,
        counts=Counter[str](outcome.result for outcome in outcomes),
        tokens=budget.spent,
        stopped=budget_errors[0] if budget_errors else None,
    )


async def _make_task(
    chat: StructuredChat, reviser: Reviser, drafts: Drafts, brief: Brief, image: str, *, may_begin: bool
) -> TerminalOutcome:
    """Get a first draft of one task unless there is one, and then have it audited and repaired."""
    name = drafts.target.name
    has_begun = bool(drafts.revisions) or drafts.target.exists()
    if not has_begun:
        if not may_begin and not drafts.unanswered(chat.name):
            return TerminalOutcome(task=name, result="unfinished", brief=brief)
        if reason := await ask_once(chat, drafts, partial(_write_first_draft, chat, drafts, brief, image)):
            return TerminalOutcome(task=name, result="unanswered", brief=brief, reasons=(reason,))
    revised, obstacle = await reviser.revise(drafts)
    assert revised
    result: SynthResult
    if revised.kept:
        result = "kept"
    elif revised.audit.status == "blocked" and not fails_to_build(revised.audit):
        result = "blocked"
    else:
        result = "rejected"
    reasons = list(revised.audit.reasons)
    if obstacle:
        reasons.append(obstacle)
    return TerminalOutcome(
        task=name,
        result=result,
        brief=brief,
        reasons=tuple(reasons),
        notes=revised.audit.notes,
        repairs=sum(revision.kind == "repaired" for revision in revised.revisions),
        path=revised.task.path,
    )


async def _write_first_draft(chat: StructuredChat, drafts: Drafts, brief: Brief, image: str) -> None:
    """Ask the model for a task and store it as the first revision, or raise NoAnswer."""
    name = drafts.target.name
    rules = f"{prompt('synth', image=image, workdir=WORKDIR)}\n\n{prompt('soundness')}"
    with tempfile.TemporaryDirectory() as folder:
        empty = _write_empty_task(Path(folder), name, image, brief.model_dump() | {"model": chat.name})
        # Storing the draft is also its check, so the model hears why a draft could not be stored.
        await chat.ask(
            Draft,
            rules,
            brief.as_prompt(),
            check=lambda draft: drafts.add("written", empty, draft.as_edit()),
            seed=name,
        )


async def _check_image(probes: ProbeRunner, image: str) -> None:
    """Refuse an unusable base image before any token is spent. Later, the drafts would get the blame."""
    with tempfile.TemporaryDirectory() as folder:
        task = await probes.ready(_write_empty_task(Path(folder), "trial", image, {}))
        attempt = await probes.run(task, nop())
        if not attempt.passed:
            why = (attempt.error or attempt.log).removeprefix(f"{task.path}: ")
            raise InputError(f"--base-image {image}: must run here, and have python3 ({one_line(why, 600)})")


def _write_empty_task(folder: Path, name: str, image: str, metadata: dict[str, Any]) -> Task:
    """Write a task that asks for nothing, and whose check passes on any image that has python3."""
    config = {
        "schema_version": "1.4",
        "task": {"name": f"shellcamp/{name}"},
        "metadata": {"source": "shellcamp-synth", **metadata},
        "agent": {"timeout_sec": 900},
        "verifier": {"timeout_sec": 120},
        "environment": {"docker_image": image, "workdir": WORKDIR, "network_mode": "no-network"},
    }
    files = {
        "task.toml": tomli_w.dumps(config),
        "instruction.md": "Do nothing.\n",
        "tests/test.sh": _TEST_SCRIPT,
        "tests/check.py": "",
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    (folder / "tests/test.sh").chmod(0o755)
    return read_task(folder)
