"""SFT on demonstrations: solutions replayed through the agent, in real sandboxes."""

import logging
import random
import time
from collections.abc import Sequence
from itertools import islice

from shellcamp.agents.bash import BashAgent
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.protocols import Progress
from shellcamp.core.records import Key, Rollout, Task
from shellcamp.core.seeds import derive_seed
from shellcamp.core.settings import SftSettings
from shellcamp.engine.chat import Chat
from shellcamp.models.tokens import Replay
from shellcamp.rollout.runner import Runner, gather
from shellcamp.store.checkpoints import StageStore
from shellcamp.tasks.solution import solution_turns
from shellcamp.train.examples import to_examples
from shellcamp.train.losses import cross_entropy
from shellcamp.train.order import interleave
from shellcamp.train.protocols import Trainer

logger = logging.getLogger(__name__)


async def demonstrate(
    tasks: Sequence[Task], count: int, runner: Runner, chat: Chat, store: StageStore
) -> list[Rollout]:
    """Of `count` solutions, spread over the families, those that pass and fit the context."""
    # A user's own agent gets the bash agent's replies, so it must read the same format.
    writer = BashAgent(runner.recipe.agent)
    solved = (
        (task, solution_turns(task)) for task in interleave(tasks, derive_seed(runner.recipe.seed, "sft"))
    )
    chosen = list(islice(((task, turns) for task, turns in solved if turns), count))
    if not chosen:
        raise InputError("[sft] needs training tasks with solution/solve.sh; add solutions, or remove [sft]")
    trained = store.latest() is not None

    async def replay(task: Task, turns: Sequence[str]) -> Rollout:
        key = Key(task=task.name)
        # Once training has begun, a second try at an error would change the set under it.
        if trained and (stored := store.rollouts.get(key)):
            return stored
        replies = writer.demonstrate(turns, chat.renderer.native_tools)
        return await runner.run(task, key, Replay(chat.renderer, replies), store.rollouts)

    rollouts = await gather(replay(task, turns) for task, turns in chosen)
    passed = [rollout for rollout in rollouts if rollout.passed]
    kept = [each for each in passed if all(len(e.ids) <= chat.context for e in to_examples(each, 1))]
    if len(kept) < count:
        logger.warning(
            "SFT has %d of %d demonstrations: %d had no solution, %d failed or erred, %d overran the context",
            *(len(kept), count, count - len(rollouts), len(rollouts) - len(passed), len(passed) - len(kept)),
        )
    if not any(rollout.turns for rollout in kept):
        why = next(
            (each.error for each in rollouts if each.error), "check the tasks with `eval --agent oracle`"
        )
        raise ShellcampError(f"no demonstration is fit to train on; {why}")
    return kept


async def train_sft(
    demonstrations: Sequence[Rollout],
    settings: SftSettings,
    seed: int,
    trainer: Trainer,
    store: StageStore,
    progress: Progress,
) -> None:
    """Takes up where the store's latest checkpoint left off, and saves one after each epoch."""
    done = store.resume()["step"]
    if latest := store.latest():
        await trainer.load(latest)
    examples = [example for rollout in demonstrations for example in to_examples(rollout, 1)]
    per_epoch = -(-len(examples) // settings.batch)
    total = per_epoch * settings.epochs
    for step in range(done, total):
        started = time.monotonic()
        epoch, index = divmod(step, per_epoch)
        order = random.Random(derive_seed(seed, "sft", epoch)).sample(examples, len(examples))
        batch = order[index * settings.batch :][: settings.batch]
        tokens = round(sum(sum(example.weights) for example in batch))
        metrics = await trainer.step(
            batch, cross_entropy, tokens=tokens, learning_rate=settings.learning_rate
        )
        kept = {name: metrics[name] for name in ("loss", "grad_norm", "trained_tokens", "packed_tokens")}
        store.log({"step": step + 1, **kept, "seconds": time.monotonic() - started})
        if index == per_epoch - 1:
            await store.save(trainer.save, {"step": step + 1})
        progress("sft", step + 1, total, f"loss {metrics['loss']:.3f}")
