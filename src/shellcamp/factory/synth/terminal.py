"""`tasks synth`."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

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
from shellcamp.factory.repair.edits import MAX_FILES, Edit, File, Text
from shellcamp.factory.repair.reviser import Reviser, ask_once, check_agent, fails_to_build
from shellcamp.factory.synth.axes import Brief, draw
from shellcamp.models.answers import Answer
from shellcamp.models.budget import Budget, BudgetSpent
from shellcamp.models.structured_chat import StructuredChat
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import flatten
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.folder import ResumableFolder, locked

IMAGE = "python:3.13-bookworm"  # It has a C compiler, make and git too.
MAX_COUNT = 100_000
Result = Literal["kept", "rejected", "unanswered", "blocked", "unfinished"]


class TerminalSynthSettings(Record):
    count: int = 10
    """Drafts to ask for. Fewer are kept."""
    repairs: int = 3
    budget: int | None = None
    axes: dict[str, list[str]] = {}
    base_image: str = IMAGE
    review: bool = True


class TerminalOutcome(Record):
    task: str
    result: Result
    brief: Brief
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    repairs: int = 0
    path: Path | None = None


class TerminalSynthesis(Record):
    path: Path
    tasks: list[TerminalOutcome]
    counts: dict[str, int]
    tokens: int
    stopped: str | None
    """Why some tasks are not finished."""


def synthesize_terminal(
    out: Path,
    recipe: Recipe,
    order: TerminalSynthSettings,
    settings: AuditSettings,
    *,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> TerminalSynthesis:
    if not 1 <= order.count <= MAX_COUNT:
        raise InputError(f"--count {order.count}: give from 1 to {MAX_COUNT} tasks")
    if order.review:
        check_agent(recipe)
    stops: list[str] = []

    async def one(reviser: Reviser, index: int) -> TerminalOutcome:
        drafts, brief = Drafts(out, f"synth-{recipe.seed}-{index:05d}"), draw(recipe.seed, index, order.axes)
        try:
            return await _make(reviser, drafts, brief, order.base_image, begin=not stops)
        except BudgetSpent as error:
            stops.append(str(error))
            return TerminalOutcome(task=drafts.target.name, result="unfinished", brief=brief)

    async def run(lab: ProbeRunner, budget: Budget) -> list[TerminalOutcome]:
        async with StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget) as writer:
            await check_image(lab, order.base_image)
            reviser = Reviser(lab, settings, writer, order.repairs, order.review)
            return await map_concurrently(
                range(order.count), partial(one, reviser), concurrency, progress, "synth"
            )

    with locked(out), closing(ProbeRunner(recipe)) as lab:
        fixed = recipe.model_dump(include={"seed": True, "model": {"name"}}) | settings.stored(lab)
        fixed |= order.model_dump(include={"axes", "base_image", "review"})
        begin(out, flatten(fixed), order.model_dump(include={"count", "repairs", "budget"}))
        budget = Budget(order.budget, out / DRAFTS / "tokens.json")
        made = asyncio.run(run(lab, budget))
    counts: Counter[str] = Counter(each.result for each in made)
    return TerminalSynthesis(
        path=out, tasks=made, counts=counts, tokens=budget.spent, stopped=next(iter(stops), None)
    )


async def _make(
    reviser: Reviser, drafts: Drafts, brief: Brief, image: str, *, begin: bool
) -> TerminalOutcome:
    assert reviser.writer
    made = partial(TerminalOutcome, task=drafts.target.name, brief=brief)
    if not (drafts.revisions or drafts.target.exists()):
        if not (begin or drafts.unanswered(reviser.writer.name)):
            return made(result="unfinished")
        ask = partial(write_draft, reviser.writer, drafts, brief, image)
        if reason := await ask_once(reviser.writer, drafts, ask):
            return made(result="unanswered", reasons=(reason,))
    copy, obstacle = await reviser.revise(drafts)
    assert copy
    blocked = copy.audit.status == "blocked" and not fails_to_build(copy.audit)
    return made(
        result="kept" if copy.kept else "blocked" if blocked else "rejected",
        reasons=(*copy.audit.reasons, *filter(None, [obstacle])),
        notes=copy.audit.notes,
        repairs=sum(each.kind == "repaired" for each in copy.revisions),
        path=copy.task.path,
    )


def begin(
    out: Path, fixed: dict[str, Any], free: dict[str, Any], is_fixed: Callable[[str], bool] = lambda key: True
) -> None:
    """Start or resume. What is `free` may change, and is recorded at each start.

    `is_fixed` can exempt those of the `fixed` settings that nothing reads.
    """
    folder = ResumableFolder(out, f"{DRAFTS}/synth.json")
    file, starts = out / folder.record, []
    if folder.has_begun():
        stored = read_document(file)
        old, starts = stored.get("settings", {}), stored.get("starts", [])
        if any(file.parent.glob("synth-*/1")):  # Until there is a draft, everything may change.
            # Another kind of task changes most other settings too, so it is the one to name.
            folder.check_settings(old, fixed, lambda key: key == "kind")
            folder.check_settings(old, fixed, is_fixed)
    start = {"at": datetime.now(UTC).isoformat(timespec="seconds")}
    starts.append(start | free)
    write_document(file, {"settings": fixed, "starts": starts})


WORKDIR = "/app"
# In isolated mode, nothing in the workspace can stand in for a module.
_TEST = """#!/bin/bash
if python3 -I -B /tests/check.py; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
"""
Filled = Annotated[Text, Field(pattern=r"\S")]


class Draft(Answer):
    title: str
    instruction: Filled
    """All that the solver is told."""
    files: Annotated[tuple[File, ...], Field(max_length=MAX_FILES - 3)] = ()
    """Below environment/, or below tests/ or solution/ for what the check or the solution reads."""
    solution: Filled
    """Bash. It becomes solution/solve.sh."""
    check: Filled
    """Python. It becomes tests/check.py."""

    def edit(self) -> Edit:
        own = {"instruction.md": self.instruction, "solution/solve.sh": self.solution}
        own["tests/check.py"] = self.check
        if taken := [each.path for each in self.files if each.path in (*own, "tests/test.sh")]:
            raise ValueError(f"{taken[0]} must not be among the files")
        files = [File(path=path, content=text.strip() + "\n") for path, text in own.items()]
        return Edit(summary=self.title, write=(*files, *self.files))


def _skeleton(folder: Path, name: str, image: str, metadata: dict[str, Any]) -> Task:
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
        "tests/test.sh": _TEST,
        "tests/check.py": "",
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    (folder / "tests/test.sh").chmod(0o755)
    return read_task(folder)


async def check_image(lab: ProbeRunner, image: str) -> None:
    """Before any token is spent. Later, a draft would get the blame for an image that cannot be had."""
    with tempfile.TemporaryDirectory() as folder:
        task = await lab.ready(_skeleton(Path(folder), "trial", image, {}))
        attempt = await lab.run(task, nop())
        if not attempt.passed:
            why = (attempt.error or attempt.log).removeprefix(f"{task.path}: ")
            raise InputError(f"--base-image {image}: must run here, and have python3 ({one_line(why, 600)})")


async def write_draft(writer: StructuredChat, drafts: Drafts, brief: Brief, image: str) -> None:
    """Adds the first revision, or raises NoAnswer."""
    name = drafts.target.name
    rules = f"{prompt('synth', image=image, workdir=WORKDIR)}\n\n{prompt('soundness')}"
    with tempfile.TemporaryDirectory() as folder:
        empty = _skeleton(Path(folder), name, image, brief.model_dump() | {"model": writer.name})
        await writer.ask(
            Draft,
            rules,
            brief.lines(),
            check=lambda draft: drafts.add("written", empty, draft.edit()),
            seed=name,
        )
