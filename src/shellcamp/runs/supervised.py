"""The two supervised stages of a run: SFT and distillation.

Each collects examples and trains on them, and ends with the trained weights in the trainer. A stage that was
interrupted goes on from its latest checkpoint. A `Tally` counts the data that is dropped, by reason.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import replace

from shellcamp.core.errors import NoSignal, ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.core.seeds import derive_seed
from shellcamp.core.tally import Tally
from shellcamp.engine.chat import Chat
from shellcamp.evals.contamination import Prompt, recording_prompts
from shellcamp.formats.conversations import UNSCORED
from shellcamp.recipe import Recipe, SftSettings
from shellcamp.rollout.runner import Runner
from shellcamp.runs.task_sets import TaskSets, check_sft_data
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import read_document, write_document
from shellcamp.tasks.selection import interleave
from shellcamp.tasks.sft_data import HELD_OUT_ATTEMPT, conversations, nothing_to_train_on
from shellcamp.train.distill import UNPAID, DistillAttempts
from shellcamp.train.examples import ExamplesOnDisk, to_examples
from shellcamp.train.protocols import Policy, Trainer
from shellcamp.train.sft import check_unchanged, demonstrate, fit, is_finished
from shellcamp.train.teacher import open_for_attempts, release_memory
from shellcamp.train.transcripts import transcribe

_DATA = "data.json"
"""The file in a stage's folder that counts its examples, and what was dropped for which reason."""


async def sft_stage(
    recipe: Recipe,
    tasks: TaskSets,
    runner: Runner,
    chat: Chat,
    trainer: Trainer,
    policy: Policy,
    store: StageStore,
    progress: Progress,
) -> None:
    """Train on replays of the training tasks' solutions, and on the conversations of `sft.data`.

    `runner` runs the replays, and `chat` turns messages into the model's token ids. `policy` samples nothing
    here, and is only paused while `trainer` works. `store` is the stage's folder.
    """
    settings = recipe.sft
    assert settings

    async def collect(examples: ExamplesOnDisk, tally: Tally) -> None:
        count = min(settings.demonstrations, settings.max_examples or settings.demonstrations)
        if count:
            for rollout in await demonstrate(tasks.mix, count, runner, chat, store, tally):
                for example in to_examples(rollout, 1):
                    examples.add(example)
        if settings.data:
            with recording_prompts(store.folder) as record:
                await _add_data(
                    settings, _as_when_begun(tasks, store), chat, examples, tally, record, progress
                )

    await _collect_and_fit("sft", recipe, collect, trainer, policy, store, progress)


def _as_when_begun(tasks: TaskSets, store: StageStore) -> TaskSets:
    """Return the task sets against which `sft.data` is to be filtered, so that a resume gets the same data.

    If training has begun and dropped no conversation for attempting a held-out task, none is dropped now
    either. Any overlap with a benchmark then shows in the label of its evaluation.
    """
    if store.latest() and HELD_OUT_ATTEMPT not in read_document(store.folder / _DATA)["dropped"]:
        return replace(tasks, protected=())
    return tasks


async def _add_data(
    settings: SftSettings,
    tasks: TaskSets,
    chat: Chat,
    examples: ExamplesOnDisk,
    tally: Tally,
    record: Callable[[Prompt], object],
    progress: Progress,
) -> None:
    """Add the examples of `sft.data` after those of the solutions, up to `sft.max_examples` in all.

    `record` is called with each conversation's prompt, for later checks of overlap with benchmarks.
    """
    # Reading is quick beside rendering, so bad data is refused before anything is rendered.
    total = check_sft_data(settings, tasks)["usable"]
    solutions = len(examples)
    most = settings.max_examples or math.inf
    if solutions >= most:
        return
    for done, conversation in enumerate(conversations(settings, tally, tasks.protected, tasks.train), 1):
        record(Prompt.of_conversation(conversation))
        for example in transcribe(conversation, chat.renderer, chat.context, tally):
            examples.add(example)
            if len(examples) == most:
                return
        progress("sft data", done, max(done, total))
        await asyncio.sleep(0)  # A large set takes minutes, and must not hold up Ctrl-C.
    if len(examples) == solutions:
        raise nothing_to_train_on(tally)


async def distill_stage(
    recipe: Recipe,
    tasks: TaskSets,
    runner: Runner,
    chat: Chat,
    trainer: Trainer,
    policy: Policy,
    store: StageStore,
    progress: Progress,
) -> None:
    """Let the teacher, or else the policy, try some training tasks, and train on the successes.

    `policy` must already have the weights of `trainer`. `runner` runs the attempts, and `store` is the
    stage's folder. `chat` turns a teacher's messages into the model's token ids.
    """
    settings = recipe.distill
    assert settings

    async def attempt(attempts: DistillAttempts) -> None:
        async with open_for_attempts(recipe, policy.responder, store.folder) as responder:
            await attempts.run(runner, responder, progress)

    async def collect(examples: ExamplesOnDisk, tally: Tally) -> None:
        chosen = interleave(tasks.train, derive_seed(recipe.seed, "distill"))[: settings.tasks]
        attempts = DistillAttempts(recipe, chosen, chat, store)
        # Once training has begun, errors are not retried, since a success would change the data.
        if not store.latest() and not attempts.are_complete():
            await attempt(attempts)
            await release_memory()
        every_reply = not recipe.teacher and _began_with_every_reply(attempts, store)
        for task in chosen:
            for example in attempts.examples(task, tally, every_reply=every_reply):
                examples.add(example)
            await asyncio.sleep(0)
        if tally.dropped(UNSCORED) > (tally.read - tally.dropped(UNPAID)) / 2:
            raise ShellcampError(
                "most of [distill]'s rollouts ended in errors; mend the cause and start the run again: "
                + tally.lines()[0]
            )
        if not len(examples):
            limit = "distill.budget" if tally.dropped(UNPAID) else "distill.attempts"
            other = "choose a stronger teacher" if recipe.teacher else "teach more in [sft] first"
            raise NoSignal(
                f"[distill] found no success to train on; raise {limit}, use easier tasks, "
                f"or {other}: {'. '.join(tally.lines())}"
            )

    await _collect_and_fit("distill", recipe, collect, trainer, policy, store, progress)


def _began_with_every_reply(attempts: DistillAttempts, store: StageStore) -> bool:
    """Tell whether the stage has begun to train on flawed replies too, as release 0.1.0 did.

    A flawed reply is one that is cut short or empty, or that `distill.context_only` names. A stage that began
    with them must keep them, or its data would change when it resumes.
    """
    if not store.latest():
        return False
    with closing(ExamplesOnDisk(store.folder)) as examples:
        for task in attempts.tasks:
            for example in attempts.examples(task, Tally(), every_reply=True):
                examples.add(example)
        return bool(store.resume().get("data") == examples.digest)


async def _collect_and_fit(
    stage: str,
    recipe: Recipe,
    collect: Callable[[ExamplesOnDisk, Tally], Awaitable[None]],
    trainer: Trainer,
    policy: Policy,
    store: StageStore,
    progress: Progress,
) -> None:
    """Train on the examples that `collect` adds. If the stage is finished, only load its result.

    `stage` is `sft` or `distill`, which is also the name of its table in the recipe.
    """
    settings = getattr(recipe, stage)
    latest = store.latest()
    if latest and is_finished(settings, store):
        async with policy.learning():
            await trainer.load(latest)
        return
    with closing(ExamplesOnDisk(store.folder)) as examples:
        tally = Tally()
        await collect(examples, tally)
        check_unchanged(examples, store)
        sizes = {
            "examples": len(examples),
            "tokens": examples.tokens,
            "trained_tokens": examples.trained_tokens,
        }
        write_document(store.folder / _DATA, sizes | tally.summary())
        tally.warn(stage)
        async with policy.learning():
            await fit(stage, examples, settings, recipe.seed, trainer, store, progress)
