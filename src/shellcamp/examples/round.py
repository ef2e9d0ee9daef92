"""`examples`: one round over a folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from shellcamp.core.errors import InputError, ModelError, SandboxError
from shellcamp.examples.commands import Order, reason_to_skip
from shellcamp.examples.finding import Example, find_examples, holds_results
from shellcamp.examples.improving import improve
from shellcamp.examples.memory import Memory, default_memory
from shellcamp.examples.recency import newest_first
from shellcamp.examples.records import Patch, Round, Run, Skip
from shellcamp.examples.running import header_or_none, run_example
from shellcamp.examples.trying import Bench
from shellcamp.models.budget import BudgetSpent
from shellcamp.recipe import Recipe

Entry = TypeVar("Entry", Run, Patch)


def run_examples(
    folder: Path,
    file: Path | None,
    order: Order,
    *,
    improver: Recipe | None = None,
    tokens: int | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> Round:
    """`file` is the memory. `improver` names the model that proposes patches, and the sandbox for them."""
    folder = _checked(folder)
    memory = Memory(Path(os.path.realpath(file.expanduser() if file else default_memory(folder))))
    bench = improver and Bench(improver.sandbox, folder, order, memory.scratch)
    found = newest_first(find_examples(folder, memory.file), folder)
    skipped = {each.name: why for each in found if (why := reason_to_skip(header_or_none(each), order))}
    examples = [each for each in found if each.name not in skipped]
    ran: list[Run] = []
    patches: list[Patch] = []
    stopped = ""

    def keep(entry: Entry, entries: list[Entry]) -> None:
        memory.record(entry)
        memory.write_summary(found)
        entries.append(entry)

    with memory.held():
        memory.write_summary(found)
        for example in _due(examples, memory, order.retry)[: order.count]:
            tell(f"running {example.name}")
            keep(run_example(example, folder, order, memory), ran)
        if improver and bench and (chosen := _unpatched(examples, memory, ran)[: order.count]):
            tell(f"asking {improver.model.name} to improve {', '.join(each.name for each in chosen)}")
            try:
                improve(chosen, folder, memory, bench, improver, tokens, lambda patch: keep(patch, patches))
            except (ModelError, BudgetSpent, SandboxError) as error:
                stopped = str(error)
        return Round(
            ran=tuple(_located(each, memory) for each in ran),
            failures=tuple(_located(each, memory) for each in memory.failures(found)),
            patches=tuple(_located(each, memory) for each in patches),
            skipped=tuple(Skip(example=name, reason=reason) for name, reason in skipped.items()),
            due=tuple(each.name for each in _due(examples, memory, False)),
            examples=len(found),
            memory=_shown(memory.file),
            summary=_shown(memory.summary),
            stopped=stopped,
        )


def _checked(folder: Path) -> Path:
    if not os.path.isdir(path := folder.expanduser()):
        problem = (
            "is a file; give its folder" if os.path.exists(path) else "no such folder; give one of examples"
        )
        raise InputError(f"{folder}: {problem}")
    if not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"{folder}: cannot be read; check its permissions")
    if (path / "task.toml").exists():
        raise InputError(f"{folder}: is a task, whose scripts only run in a sandbox; use `shellcamp eval`")
    path = path.resolve()
    for place in (path, *path.parents):
        task = all(os.path.exists(place / name) for name in ("task.toml", "instruction.md"))
        if task or holds_results(place):
            raise InputError(
                f"{folder}: belongs to the {'task' if task else 'results'} in {place}, whose scripts only "
                "run in a sandbox; give a folder of your own examples"
            )
    return path


def _due(examples: list[Example], memory: Memory, retry: bool) -> list[Example]:
    """Failures come first, and of those the longest untried, so that each gets its turn."""
    failed = {run.example: memory.runs.index(run) for run in memory.failures(examples) if retry}
    again = sorted((each for each in examples if each.name in failed), key=lambda each: failed[each.name])
    return again + [each for each in examples if not memory.run_of(each)]


def _unpatched(examples: list[Example], memory: Memory, ran: list[Run]) -> list[Example]:
    """Those of this round, then earlier failures, then the rest."""
    runs = [(each, run) for each in examples if (run := memory.run_of(each)) and not each.problem]
    runs.sort(key=lambda pair: (pair[1] not in ran, pair[1].ok))
    return [each for each, _ in runs if not memory.patch_of(each)]


def _shown(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _located(entry: Entry, memory: Memory) -> Entry:
    names = entry.model_dump(include={"log", "diff"}, exclude_none=True)
    return entry.model_copy(update={key: _shown(memory.files / name) for key, name in names.items()})
