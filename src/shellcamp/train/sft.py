"""Supervised training (`fit`), and the demonstrations that it can train on (`demonstrate`).

A demonstration is not written as text. A task's solution is replayed through the real agent in a real
sandbox, as if the model had sampled it. So its prompts and observations are exactly those of a rollout.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from shellcamp.agents.spec import solution_replies
from shellcamp.core.concurrency import gather
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.core.records import Key, Message, Rollout
from shellcamp.core.seeds import derive_seed
from shellcamp.core.tally import Tally
from shellcamp.core.task import Task
from shellcamp.engine.chat import Chat
from shellcamp.models.tokens import ReplayResponder
from shellcamp.recipe import AgentSettings
from shellcamp.recipe.training import SupervisedSettings
from shellcamp.rollout.runner import Runner
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import write_document
from shellcamp.tasks.selection import interleave, merge_by_weight
from shellcamp.train.examples import ExamplesOnDisk, to_examples
from shellcamp.train.health import FaultMonitor
from shellcamp.train.losses import cross_entropy
from shellcamp.train.order import WeightedSet
from shellcamp.train.protocols import Trainer
from shellcamp.train.schedule import learning_rate

_LOGGED_METRICS = ("loss", "grad_norm", "skipped", "trained_tokens", "packed_tokens")
_OVERRAN = "the solution overran model.context"
_WEIGHTS = "mix.json"
"""The file in the stage's folder that has the weights of the training sets, if there are several."""


async def demonstrate(
    sets: Sequence[WeightedSet], count: int, runner: Runner, chat: Chat, store: StageStore, tally: Tally
) -> list[Rollout]:
    """Replay the solutions of `count` tasks, and return the rollouts that pass and fit the context.

    Each of the training `sets` gets its share by weight, spread over its families, which are the variants of
    one problem. `chat` turns the replies into the model's token ids. The rollouts are kept in `store`, and
    `tally` counts the dropped ones by reason.
    """

    def solved(tasks: Sequence[Task]) -> Iterator[tuple[Task, Sequence[Message]]]:
        for task in interleave(tasks, derive_seed(runner.recipe.seed, "sft")):
            replies = solution_replies(task, runner.recipe.agent_for(task.kind), chat.renderer.native_tools)
            if replies:
                yield task, replies

    streams = [(solved(weighted.tasks), weighted.weight) for weighted in _sets_as_begun(sets, store)]
    chosen = list(islice(merge_by_weight(streams), count))
    if not chosen:
        raise InputError(
            "[sft] needs training tasks with solution/solve.sh, gold.json or a `solution` column; "
            "add solutions, or set sft.data"
        )
    has_begun = store.latest() is not None
    agent = without_summaries(runner.recipe.agent)
    runner = runner.with_agent(runner.recipe.model_copy(update={"agent": agent}))

    async def replay(task: Task, replies: Sequence[Message]) -> Rollout:
        key = Key(task=task.name)
        # Once training has begun, an error is not retried, since a success would change the data.
        stored = store.rollouts.get(key) if has_begun else None
        if stored:
            return stored
        return await runner.run(task, key, ReplayResponder(chat.renderer, replies), store.rollouts)

    rollouts = await gather(replay(task, replies) for task, replies in chosen)
    kept = []
    tally.read += count
    for _ in range(count - len(rollouts)):
        tally.drop("no further training task has a solution", "sft.demonstrations")
    for rollout in rollouts:
        if not rollout.passed:
            tally.drop("the solution failed or erred", rollout.key.task)
        elif any(len(example.ids) > chat.context for example in to_examples(rollout, 1)):
            tally.drop(_OVERRAN, rollout.key.task)
        else:
            kept.append(rollout)
    if not any(rollout.turns for rollout in kept):
        raise ShellcampError(f"no demonstration is fit to train on; {_why_none_is_fit(rollouts, tally)}")
    return kept


def _sets_as_begun(sets: Sequence[WeightedSet], store: StageStore) -> Sequence[WeightedSet]:
    """Return the sets to draw from, so that a stage that resumes chooses the same tasks.

    Release 0.1.0 drew from all sets as from one, whatever their weights. A stage that it began has results
    but no record of the weights, and goes on in that way.
    """
    if len(sets) < 2:
        return sets
    record = store.folder / _WEIGHTS
    if not record.exists() and (store.latest() or store.rollouts.rows()):
        return [WeightedSet([task for weighted in sets for task in weighted.tasks])]
    write_document(record, {"weights": [weighted.weight for weighted in sets]})
    return sets


def _why_none_is_fit(rollouts: Sequence[Rollout], tally: Tally) -> str:
    """Return the first error among the rollouts, or else advice on what to change."""
    for rollout in rollouts:
        if rollout.error:
            return rollout.error
    if tally.dropped(_OVERRAN):
        return "raise model.context"
    return "check the tasks with `eval --agent oracle`"


def _steps_per_epoch(examples: int, settings: SupervisedSettings) -> int:
    return math.ceil(examples / settings.batch)


def is_finished(settings: SupervisedSettings, store: StageStore) -> bool:
    """Tell from the checkpoint alone whether a stage has finished, so that it needs its data no more."""
    state = store.resume()
    if "examples" not in state:
        return False
    return bool(state["step"] >= _steps_per_epoch(state["examples"], settings) * settings.epochs)


def check_unchanged(examples: ExamplesOnDisk, store: StageStore) -> None:
    """Refuse to resume a stage on other examples than its latest checkpoint was trained on."""
    state = store.resume()
    if state.get("data", examples.digest) != examples.digest:
        raise InputError(
            f"{store.latest()}: the data has changed since this was trained ({state['examples']} examples "
            f"then, {len(examples)} now), which would mix results; restore it, or pick another --out"
        )


async def fit(
    stage: str,
    examples: ExamplesOnDisk,
    settings: SupervisedSettings,
    seed: int,
    trainer: Trainer,
    store: StageStore,
    progress: Progress,
) -> None:
    """Train on the examples with cross-entropy, from where the store's latest checkpoint left off.

    Each step's batch follows from the seed and the step's number alone, so a checkpoint needs no loader.

    `stage` is `sft` or `distill`. It titles the progress, and with `seed` it decides the order of the
    examples.
    """
    done = store.resume()["step"]
    if latest := store.latest():
        await trainer.load(latest)
    else:
        await trainer.reset_optimizer()
    faults = FaultMonitor()
    count = len(examples)
    per_epoch = _steps_per_epoch(count, settings)
    total = per_epoch * settings.epochs
    for step in range(done + 1, total + 1):
        started = time.monotonic()
        epoch, index = divmod(step - 1, per_epoch)
        order = random.Random(derive_seed(seed, stage, epoch)).sample(range(count), count)
        start = index * settings.batch
        batch = [examples[number] for number in order[start : start + settings.batch]]
        tokens = round(sum(sum(example.weights) for example in batch))
        rate = learning_rate(settings, step, total)
        metrics = await trainer.step(batch, cross_entropy, tokens=tokens, learning_rate=rate)
        logged = {name: metrics[name] for name in _LOGGED_METRICS}
        store.log({"step": step, **logged, "learning_rate": rate, "seconds": time.monotonic() - started})
        faults.check(step, logged)
        save_is_due = index + 1 == per_epoch or (index + 1) % settings.checkpoint_every == 0
        if step == total or (save_is_due and not faults.present):
            await store.save(trainer.save, {"step": step, "examples": count, "data": examples.digest})
        progress(stage, step, total, f"loss {metrics['loss']:.3f}")


def without_summaries(agent: AgentSettings) -> AgentSettings:
    """Turn `compact_after` off, so that the agent never asks the model to summarise its history.

    A replayed solution has no summary to give, and the agent would take its next command for one.
    """
    never = {"compact_after": None}
    return agent.overridden(never | {"kinds": dict.fromkeys(agent.kinds, never)})
