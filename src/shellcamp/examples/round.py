"""`examples`: one round over a folder."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from shellcamp.core.errors import InputError, ModelError, SandboxError
from shellcamp.examples.commands import RoundSettings, reason_to_skip
from shellcamp.examples.finding import ExampleFile, find_examples, holds_results, newest_first
from shellcamp.examples.improving import improve
from shellcamp.examples.memory import ExampleMemory, default_memory
from shellcamp.examples.patch_sandbox import PatchSandbox
from shellcamp.examples.records import ExamplePatch, ExampleRun, Round, Skip
from shellcamp.examples.running import header_or_none, run_example
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.structured_chat import uses_model
from shellcamp.recipe import Recipe
from shellcamp.runs.recipes import load_variant

Entry = TypeVar("Entry", ExampleRun, ExamplePatch)


def run_examples(
    folder: Path,
    file: Path | None,
    order: RoundSettings,
    *,
    improver: Recipe | None = None,
    tokens: int | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> Round:
    """`file` is the memory. `improver` names the model that proposes patches, and the sandbox for them."""
    folder = _checked(folder)
    memory = ExampleMemory(Path(os.path.realpath(file.expanduser() if file else default_memory(folder))))
    bench = improver and PatchSandbox(improver.sandbox, folder, order, memory.scratch)
    found = newest_first(find_examples(folder, memory.file), folder)
    skipped = {each.name: why for each in found if (why := reason_to_skip(header_or_none(each), order))}
    examples = [each for each in found if each.name not in skipped]
    ran: list[ExampleRun] = []
    patches: list[ExamplePatch] = []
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


def _due(examples: list[ExampleFile], memory: ExampleMemory, retry: bool) -> list[ExampleFile]:
    """Failures come first, and of those the longest untried, so that each gets its turn."""
    failed = {run.example: memory.runs.index(run) for run in memory.failures(examples) if retry}
    again = sorted((each for each in examples if each.name in failed), key=lambda each: failed[each.name])
    return again + [each for each in examples if not memory.run_of(each)]


def _unpatched(
    examples: list[ExampleFile], memory: ExampleMemory, ran: list[ExampleRun]
) -> list[ExampleFile]:
    """Those of this round, then earlier failures, then the rest."""
    runs = [(each, run) for each in examples if (run := memory.run_of(each)) and not each.problem]
    runs.sort(key=lambda pair: (pair[1] not in ran, pair[1].ok))
    return [each for each, _ in runs if not memory.patch_of(each)]


def _shown(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _located(entry: Entry, memory: ExampleMemory) -> Entry:
    names = entry.model_dump(include={"log", "diff"}, exclude_none=True)
    return entry.model_copy(update={key: _shown(memory.files / name) for key, name in names.items()})


def check_and_run(
    folder: Path,
    memory: Path | None,
    order: RoundSettings,
    *,
    overrides: Mapping[str, Any],
    improve: bool,
    model_overrides: Mapping[str, Any],
    budget: int | None,
    tell: Callable[[str], None],
) -> Round:
    """Run the examples that are due. With `improve`, also have a model propose patches for them.

    `overrides` holds the recipe keys that `order.flags` set, and `model_overrides` those that `--model`
    and `--base-url` set.
    """
    if order.timeout is not None and not 0 < order.timeout < math.inf:
        raise InputError(f"--timeout {order.timeout:g}: give a number of seconds above 0")
    if not improve and (any(model_overrides.values()) or budget):
        raise InputError(
            "--model, --base-url and --budget are for --improve; add that, or point the examples at a model "
            "with --workload model=NAME --workload base_url=URL"
        )
    _check_overrides(overrides)
    improver = _load_improver(overrides, model_overrides) if improve else None
    return run_examples(folder, memory, order, improver=improver, tokens=budget, tell=tell)


def with_absolute_path(image: str) -> str:
    """Make a local path in `--image NAME=REF` absolute, since each recipe starts in another folder."""
    name, _, reference = (part.strip() for part in image.partition("="))
    if reference != "host" and os.path.exists(reference):
        return f"{name}={os.path.abspath(reference)}"
    return image


def _check_overrides(overrides: Mapping[str, Any]) -> None:
    try:
        load_variant(None, overrides)
    except InputError as error:
        if " is required" in str(error):  # An example's recipe may have the rest of that table.
            load_variant(None, _sandbox_keys(overrides))
        else:
            raise


def _load_improver(overrides: Mapping[str, Any], model_overrides: Mapping[str, Any]) -> Recipe:
    """Return a recipe that names the model that proposes patches, and the sandbox that tries them."""
    improver = load_variant(None, {**_sandbox_keys(overrides), **model_overrides})
    if not uses_model(improver, named=bool(model_overrides)):
        raise InputError("--improve needs a model; give --model NAME and --base-url http://HOST:PORT/v1")
    return improver


def _sandbox_keys(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if key.startswith("sandbox.")}
