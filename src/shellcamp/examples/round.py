"""One round of `shellcamp examples`: check the options, run the examples that are due, and ask for patches.

An example is a script or a recipe. It is due if the memory, a journal of earlier runs, has no run of its
present content. The options are checked first. Otherwise a wrong option would make every recipe fail, and
each failure would be remembered as that recipe's own.
"""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from shellcamp.core.errors import InputError, ModelError, SandboxError
from shellcamp.examples.commands import RoundSettings, reason_to_skip
from shellcamp.examples.finding import ExampleFile, find_examples, holds_results, newest_first, path_as_text
from shellcamp.examples.header import read_header_or_empty
from shellcamp.examples.improving import improve_examples
from shellcamp.examples.memory import ExampleMemory, default_memory
from shellcamp.examples.patch_sandbox import PatchSandbox
from shellcamp.examples.records import ExamplePatch, ExampleRun, Round, Skip
from shellcamp.examples.running import run_example
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.structured_chat import uses_model
from shellcamp.recipe import Recipe
from shellcamp.runs.recipes import load_variant

Entry = TypeVar("Entry", ExampleRun, ExamplePatch)


def check_and_run(
    folder: Path,
    memory: Path | None,
    settings: RoundSettings,
    *,
    overrides: Mapping[str, Any],
    improve: bool,
    model_overrides: Mapping[str, Any],
    budget: int | None,
    tell: Callable[[str], None],
) -> Round:
    """Run the examples in `folder` that are due. With `improve`, also have a model propose patches for them.

    `memory` is the journal's file, or None for the folder's default. `overrides` holds the recipe keys that
    `settings.flags` set, and `model_overrides` those that `--model` and `--base-url` set. `budget` is the
    most tokens that the model may spend, and `tell` is called with each line of progress.
    """
    if settings.timeout is not None and not 0 < settings.timeout < math.inf:
        raise InputError(f"--timeout {settings.timeout:g}: give a number of seconds above 0")
    if not improve and (any(model_overrides.values()) or budget):
        raise InputError(
            "--model, --base-url and --budget are for --improve; add that, or point the examples at a model "
            "with --workload model=NAME --workload base_url=URL"
        )
    _check_overrides(overrides)
    improver = _load_improver(overrides, model_overrides) if improve else None
    return run_examples(folder, memory, settings, improver=improver, tokens=budget, tell=tell)


def run_examples(
    folder: Path,
    memory_file: Path | None,
    settings: RoundSettings,
    *,
    improver: Recipe | None = None,
    tokens: int | None = None,
    tell: Callable[[str], None] = lambda _: None,
) -> Round:
    """Run one round over a folder, and record each result in `memory_file` as soon as it is known.

    `improver` is a recipe that names the model that proposes patches and the sandbox that tries them. Without
    it, no patch is asked for. `tokens` is that model's budget, and `tell` is called with each line of
    progress.
    """
    folder = _resolve_folder(folder)
    memory_file = memory_file.expanduser() if memory_file else default_memory(folder)
    memory = ExampleMemory(Path(os.path.realpath(memory_file)))
    sandbox = PatchSandbox(improver.sandbox, folder, settings, memory.scratch) if improver else None
    examples = newest_first(find_examples(folder, memory.file), folder)
    runnable, skipped = _split_off_skipped(examples, settings)
    ran: list[ExampleRun] = []
    patches: list[ExamplePatch] = []
    stopped = ""

    def keep_patch(patch: ExamplePatch) -> None:
        memory.record(patch)
        memory.write_summary(examples)
        patches.append(patch)

    with memory.opened():
        memory.write_summary(examples)
        waiting = _due(runnable, memory)
        if settings.retry:
            waiting = _failed(runnable, memory) + waiting
        for example in waiting[: settings.count]:
            tell(f"running {example.name}")
            run = run_example(example, folder, settings, memory)
            memory.record(run)
            memory.write_summary(examples)
            ran.append(run)
        unpatched = _unpatched(runnable, memory, ran)[: settings.count]
        if improver and sandbox and unpatched:
            names = ", ".join(example.name for example in unpatched)
            tell(f"asking {improver.model.name} to improve {names}")
            try:
                improve_examples(unpatched, folder, memory, sandbox, improver, tokens, keep_patch)
            except (ModelError, BudgetSpent, SandboxError) as error:
                stopped = str(error)
        return Round(
            ran=tuple(_with_full_paths(run, memory) for run in ran),
            failures=tuple(_with_full_paths(run, memory) for run in memory.failures(examples)),
            patches=tuple(_with_full_paths(patch, memory) for patch in patches),
            skipped=tuple(skipped),
            due=tuple(example.name for example in _due(runnable, memory)),
            examples=len(examples),
            memory=path_as_text(memory.file),
            summary=path_as_text(memory.summary),
            stopped=stopped,
        )


# Checking the options.


def with_absolute_path(image: str) -> str:
    """Make a local path in `--image NAME=REF` absolute, since each recipe starts in another folder."""
    name, _, reference = (part.strip() for part in image.partition("="))
    if reference != "host" and os.path.exists(reference):
        return f"{name}={os.path.abspath(reference)}"
    return image


def _check_overrides(overrides: Mapping[str, Any]) -> None:
    """Refuse recipe keys that are wrong whatever recipe they are applied to."""
    try:
        load_variant(None, overrides)
    except InputError as error:
        # A missing key is no fault yet, since an example's own recipe may supply it.
        if " is required" in str(error):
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


def _resolve_folder(folder: Path) -> Path:
    """Return the folder's real path. Refuse tasks and results, whose scripts must not run on the host."""
    path = folder.expanduser()
    if not os.path.exists(path):
        raise InputError(f"{folder}: no such folder; give one of examples")
    if not os.path.isdir(path):
        raise InputError(f"{folder}: is a file; give its folder")
    if not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"{folder}: cannot be read; check its permissions")
    if (path / "task.toml").exists():
        raise InputError(f"{folder}: is a task, whose scripts only run in a sandbox; use `shellcamp eval`")
    path = path.resolve()
    for place in (path, *path.parents):
        is_task = all(os.path.exists(place / name) for name in ("task.toml", "instruction.md"))
        if is_task or holds_results(place):
            raise InputError(
                f"{folder}: belongs to the {'task' if is_task else 'results'} in {place}, whose scripts only "
                "run in a sandbox; give a folder of your own examples"
            )
    return path


# Choosing the examples.


def _split_off_skipped(
    examples: list[ExampleFile], settings: RoundSettings
) -> tuple[list[ExampleFile], list[Skip]]:
    """Return the examples that can run in this round, and the reason why each of the others cannot."""
    runnable = []
    skipped = []
    for example in examples:
        if reason := reason_to_skip(read_header_or_empty(example.text), settings):
            skipped.append(Skip(example=example.name, reason=reason))
        else:
            runnable.append(example)
    return runnable, skipped


def _due(examples: list[ExampleFile], memory: ExampleMemory) -> list[ExampleFile]:
    """Return the examples that have not yet run with their present content."""
    return [example for example in examples if not memory.run_of(example)]


def _failed(examples: list[ExampleFile], memory: ExampleMemory) -> list[ExampleFile]:
    """Return the examples whose last run failed, the longest untried first, so that each gets its turn."""
    position = {run.example: memory.runs.index(run) for run in memory.failures(examples)}
    failed = [example for example in examples if example.name in position]
    return sorted(failed, key=lambda example: position[example.name])


def _unpatched(
    examples: list[ExampleFile], memory: ExampleMemory, ran: list[ExampleRun]
) -> list[ExampleFile]:
    """Return the readable examples that have run and have no patch yet.

    Those of this round come before the others, and within both groups the failures come first.
    """
    ranked = []
    for example in examples:
        run = memory.run_of(example)
        if run and not example.problem and not memory.patch_of(example):
            rank = (run not in ran, run.ok)
            ranked.append((rank, example))
    ranked.sort(key=lambda pair: pair[0])
    return [example for _, example in ranked]


def _with_full_paths(entry: Entry, memory: ExampleMemory) -> Entry:
    """Return a copy of a record that gives its log and its diff as full paths."""
    names = entry.model_dump(include={"log", "diff"}, exclude_none=True)
    return entry.model_copy(update={key: path_as_text(memory.files / name) for key, name in names.items()})
