"""Have a model patch examples, try each patch, and leave it for review."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

from shellcamp.core.files import write_atomic
from shellcamp.core.records import Result
from shellcamp.core.text import head_and_tail
from shellcamp.examples import patches
from shellcamp.examples.finding import ExampleFile
from shellcamp.examples.host_runner import KEPT_BYTES
from shellcamp.examples.memory import ExampleMemory
from shellcamp.examples.patch_sandbox import PatchSandbox
from shellcamp.examples.records import ExamplePatch, ExampleRun, last_words
from shellcamp.models.budget import Budget
from shellcamp.models.structured_chat import NoAnswer, StructuredChat
from shellcamp.recipe import Recipe

_NO_SANDBOX = "run `shellcamp doctor`"


def improve(
    examples: Sequence[ExampleFile],
    folder: Path,
    memory: ExampleMemory,
    bench: PatchSandbox,
    recipe: Recipe,
    tokens: int | None,
    keep: Callable[[ExamplePatch], None],
) -> None:
    async def work() -> None:
        async with StructuredChat(
            recipe.model, recipe.sampling, recipe.seed, Budget(tokens, memory.files / "tokens.json")
        ) as writer:
            for example in examples:
                keep(await _improve(example, folder, memory, bench, writer))

    asyncio.run(work())


async def _improve(
    example: ExampleFile, folder: Path, memory: ExampleMemory, bench: PatchSandbox, writer: StructuredChat
) -> ExamplePatch:
    run = memory.run_of(example)
    assert run
    log = memory.files / Path(run.log).name
    patch = ExamplePatch(example=example.name, digest=example.digest, model=writer.name, outcome="unchanged")
    original = example.path.read_bytes()
    try:
        said = log.read_text("utf-8", "replace") if log.is_file() else "(lost)"
        proposal = await patches.propose(writer, example, run, said)
    except NoAnswer as error:
        return patch.model_copy(update={"outcome": "no_answer", "reason": str(error)})
    patch = patch.model_copy(update={"summary": proposal.summary})
    if (text := patches.patched(example.text, proposal)) == example.text:
        return patch
    diff, tried = log.with_suffix(".diff"), log.with_suffix(".patched.log")
    # Before the sandbox, which may fail to start.
    changes = patches.diff(str(example.path.relative_to(folder)), original, example.text, text)
    write_atomic(diff, changes.decode())
    result = await bench.run(example, text)
    write_atomic(tried, head_and_tail(result.output, 2 * KEPT_BYTES))
    outcome, reason = await _judge(result, example, run, bench)
    return patch.model_copy(
        update={"outcome": outcome, "reason": reason, "diff": diff.name, "log": tried.name}
    )


async def _judge(
    result: Result, example: ExampleFile, run: ExampleRun, bench: PatchSandbox
) -> tuple[str, str]:
    """The sandbox lacks much that the host has, which is no fault of the patch."""
    if not (result.exit_code or result.timed_out):
        return "passed", ""
    words = last_words(result.output)
    if _NO_SANDBOX in result.output[-2000:]:
        return "inconclusive", "it got as far as starting a sandbox, which cannot be done inside one"
    reason = "it did not end in time" if result.timed_out else f"exit {result.exit_code}: {words}"
    if run.ok and (await bench.run(example, example.text)).exit_code:
        return "inconclusive", f"the original fails in the sandbox too; {reason}"
    return "timed_out" if result.timed_out else "failed", reason.removesuffix(": ")
