"""Supervised training, and its demonstrations: solutions replayed through the agent, in real sandboxes."""

import random
import time
from collections.abc import Sequence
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
from shellcamp.tasks.selection import interleave
from shellcamp.train.examples import ExampleFile, to_examples
from shellcamp.train.health import Faults
from shellcamp.train.losses import cross_entropy
from shellcamp.train.protocols import Trainer
from shellcamp.train.schedule import learning_rate

_METRICS = ("loss", "grad_norm", "skipped", "trained_tokens", "packed_tokens")
_OVERRAN = "the solution overran model.context"


async def demonstrate(
    tasks: Sequence[Task], count: int, runner: Runner, chat: Chat, store: StageStore, tally: Tally
) -> list[Rollout]:
    """Of `count` solutions, spread over the families, those that pass and fit the context."""
    solved = (
        (task, solution_replies(task, runner.recipe.agent_for(task.kind), chat.renderer.native_tools))
        for task in interleave(tasks, derive_seed(runner.recipe.seed, "sft"))
    )
    chosen = list(islice(((task, replies) for task, replies in solved if replies), count))
    if not chosen:
        raise InputError(
            "[sft] needs training tasks with solution/solve.sh, gold.json or a `solution` column; "
            "add solutions, or set sft.data"
        )
    trained = store.latest() is not None
    agent = without_summaries(runner.recipe.agent)
    runner = runner.with_agent(runner.recipe.model_copy(update={"agent": agent}))

    async def replay(task: Task, replies: Sequence[Message]) -> Rollout:
        key = Key(task=task.name)
        # Once training has begun, a second try at an error would change the set under it.
        if trained and (stored := store.rollouts.get(key)):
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
        fix = (
            "raise model.context" if tally.dropped(_OVERRAN) else "check the tasks with `eval --agent oracle`"
        )
        why = next((each.error for each in rollouts if each.error), fix)
        raise ShellcampError(f"no demonstration is fit to train on; {why}")
    return kept


def _steps_per_epoch(examples: int, settings: SupervisedSettings) -> int:
    return -(-examples // settings.batch)


def is_finished(settings: SupervisedSettings, store: StageStore) -> bool:
    """Told from the checkpoint alone, so that a finished stage needs its data no more."""
    state = store.resume()
    return "examples" in state and bool(
        state["step"] >= _steps_per_epoch(state["examples"], settings) * settings.epochs
    )


def check_unchanged(examples: ExampleFile, store: StageStore) -> None:
    state = store.resume()
    if state.get("data", examples.digest) != examples.digest:
        raise InputError(
            f"{store.latest()}: the data has changed since this was trained ({state['examples']} examples "
            f"then, {len(examples)} now), which would mix results; restore it, or pick another --out"
        )


async def fit(
    stage: str,
    examples: ExampleFile,
    settings: SupervisedSettings,
    seed: int,
    trainer: Trainer,
    store: StageStore,
    progress: Progress,
) -> None:
    """Takes up where the store's latest checkpoint left off. Each step follows from its number alone."""
    done, latest, faults = store.resume()["step"], store.latest(), Faults()
    await (trainer.load(latest) if latest else trainer.reset_optimizer())
    count, per_epoch = len(examples), _steps_per_epoch(len(examples), settings)
    total = per_epoch * settings.epochs
    for step in range(done + 1, total + 1):
        started = time.monotonic()
        epoch, index = divmod(step - 1, per_epoch)
        order = random.Random(derive_seed(seed, stage, epoch)).sample(range(count), count)
        batch = [examples[place] for place in order[index * settings.batch :][: settings.batch]]
        tokens = round(sum(sum(example.weights) for example in batch))
        rate = learning_rate(settings, step, total)
        metrics = await trainer.step(batch, cross_entropy, tokens=tokens, learning_rate=rate)
        kept = {name: metrics[name] for name in _METRICS}
        store.log({"step": step, **kept, "learning_rate": rate, "seconds": time.monotonic() - started})
        faults.check(step, kept)
        due = index + 1 == per_epoch or (index + 1) % settings.checkpoint_every == 0
        if step == total or (due and not faults.present):
            await store.save(trainer.save, {"step": step, "examples": count, "data": examples.digest})
        progress(stage, step, total, f"loss {metrics['loss']:.3f}")


def without_summaries(agent: AgentSettings) -> AgentSettings:
    """Turn summaries off. A solution has none to give, so its next step would be taken for one."""
    never = {"compact_after": None}
    return agent.overridden(never | {"kinds": dict.fromkeys(agent.kinds, never)})
