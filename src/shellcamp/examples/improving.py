"""Have a model patch examples, try each patch in a sandbox, and leave it as a diff for the user to review."""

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
from shellcamp.examples.records import ExamplePatch, ExampleRun, PatchOutcome, last_line
from shellcamp.models.budget import Budget
from shellcamp.models.structured_chat import NoAnswer, StructuredChat
from shellcamp.recipe import Recipe

_NO_SANDBOX_MESSAGE = "run `shellcamp doctor`"
"""What shellcamp says, near the end of its output, when it cannot start a sandbox."""
_SEARCHED_CHARACTERS = 2000


def improve_examples(
    examples: Sequence[ExampleFile],
    folder: Path,
    memory: ExampleMemory,
    sandbox: PatchSandbox,
    recipe: Recipe,
    tokens: int | None,
    keep: Callable[[ExamplePatch], None],
) -> None:
    """Ask the recipe's model for a patch of each example, and call `keep` as soon as one has been tried.

    `folder` holds the examples, and `memory` holds their last runs and logs, which the model is shown.
    `sandbox` runs the patched versions. `tokens` is the most that the model may spend, or None for no limit.
    """

    async def improve_all() -> None:
        budget = Budget(tokens, memory.files / "tokens.json")
        async with StructuredChat(recipe.model, recipe.sampling, recipe.seed, budget) as chat:
            for example in examples:
                keep(await _improve(example, folder, memory, sandbox, chat))

    asyncio.run(improve_all())


async def _improve(
    example: ExampleFile, folder: Path, memory: ExampleMemory, sandbox: PatchSandbox, chat: StructuredChat
) -> ExamplePatch:
    """Get and try a patch for one example. The diff and the new log go beside the log of its last run."""
    run = memory.run_of(example)
    assert run
    log = memory.files / Path(run.log).name
    patch = ExamplePatch(example=example.name, digest=example.digest, model=chat.name, outcome="unchanged")
    original = example.path.read_bytes()
    log_text = log.read_text("utf-8", "replace") if log.is_file() else "(lost)"
    try:
        proposal = await patches.propose(chat, example, run, log_text)
    except NoAnswer as error:
        return patch.model_copy(update={"outcome": "no_answer", "reason": str(error)})
    patch = patch.model_copy(update={"summary": proposal.summary})
    text = patches.apply_proposal(example.text, proposal)
    if text == example.text:
        return patch
    # The diff is written first, so that it is not lost if the sandbox fails to start.
    diff_file = log.with_suffix(".diff")
    diff = patches.diff(str(example.path.relative_to(folder)), original, example.text, text)
    write_atomic(diff_file, diff.decode())
    result = await sandbox.run(example, text)
    patched_log = log.with_suffix(".patched.log")
    write_atomic(patched_log, head_and_tail(result.output, 2 * KEPT_BYTES))
    outcome, reason = await _judge(result, example, run, sandbox)
    return patch.model_copy(
        update={"outcome": outcome, "reason": reason, "diff": diff_file.name, "log": patched_log.name}
    )


async def _judge(
    result: Result, example: ExampleFile, run: ExampleRun, sandbox: PatchSandbox
) -> tuple[PatchOutcome, str]:
    """Return the outcome of a patched example's run, and the reason for it.

    The sandbox lacks much that the host has, which is no fault of the patch. So a failure is inconclusive
    if the original passed on the host and fails in the sandbox too.
    """
    if not result.exit_code and not result.timed_out:
        return "passed", ""
    if _NO_SANDBOX_MESSAGE in result.output[-_SEARCHED_CHARACTERS:]:
        return "inconclusive", "it got as far as starting a sandbox, which cannot be done inside one"
    outcome: PatchOutcome
    if result.timed_out:
        outcome = "timed_out"
        reason = "it did not end in time"
    else:
        outcome = "failed"
        reason = f"exit {result.exit_code}: {last_line(result.output)}"
    if run.ok and (await sandbox.run(example, example.text)).exit_code:
        return "inconclusive", f"the original fails in the sandbox too; {reason}"
    return outcome, reason.removesuffix(": ")
