"""Collect the data for self-distillation, which is rejection sampling followed by supervised training.

The model tries each task several times. Its verified successes become examples, with the ids that it sampled.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from shellcamp.core.concurrency import gather
from shellcamp.core.protocols import Progress
from shellcamp.core.records import Example, Key, Rollout
from shellcamp.core.tally import Tally
from shellcamp.core.task import Task
from shellcamp.formats.conversations import UNSCORED, flaw_of, reply_flaw
from shellcamp.models.recorder import Responder
from shellcamp.recipe import DistillSettings
from shellcamp.rollout.runner import Runner
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.examples import to_examples


async def run_attempts(
    tasks: Sequence[Task],
    attempts: int,
    runner: Runner,
    responder: Responder,
    store: RolloutStore,
    progress: Progress,
) -> None:
    """Roll out each task `attempts` times into `store`, apart from the rollouts that it holds already.

    `responder` is the model that answers the agent. Nothing is returned, since the rollouts may not all fit
    in memory.
    """
    done = 0
    total = len(tasks) * attempts

    async def run(task: Task, number: int) -> None:
        nonlocal done
        await runner.run(task, Key(task=task.name, attempt=number), responder, store)
        done += 1
        progress("distill rollouts", done, total)

    progress("distill rollouts", done, total)
    await gather(run(task, number) for task, number in product(tasks, range(attempts)))


def _flawed_turns(rollout: Rollout) -> list[int]:
    """Find the replies that were cut short, empty or malformed. The attempt succeeded in spite of them."""
    turns = enumerate(rollout.turns)
    return [index for index, turn in turns if reply_flaw(turn.reply, cut_short=turn.truncated)]


def successes(
    task: Task, settings: DistillSettings, store: RolloutStore, tally: Tally, *, every_reply: bool = False
) -> Iterator[Example]:
    """Yield the examples of a task's first `distill.per_task` distinct successes among those in `store`.

    Without that cap, the easiest tasks would make up most of the data. `tally` counts the other attempts, by
    the reason why they are dropped. A reply that is cut short, empty or malformed stays in its example but is
    not trained on, unless `every_reply` is set.
    """
    kept: list[list[tuple[int, ...]]] = []
    for number in range(settings.attempts):
        tally.read += 1
        place = f"{task.name}, attempt {number}"
        rollout = store.get(Key(task=task.name, attempt=number))
        if rollout is None or rollout.error:
            tally.drop(UNSCORED, f"{place}: {rollout.error if rollout else 'its file is gone'}")
            continue
        if flaw := flaw_of(rollout.reward, rollout.tampering):
            tally.drop(flaw, place)
            continue
        if (rollout.reward or 0) < settings.min_reward:
            tally.drop("failed", place)
            continue
        examples = to_examples(rollout, 1, skip=() if every_reply else _flawed_turns(rollout))
        ids = [example.ids for example in examples]
        if not examples:
            tally.drop("has no reply to train on", place)
        elif ids in kept:
            tally.drop("repeats another success", place)
        elif len(kept) == settings.per_task:
            tally.drop("is beyond distill.per_task", place)
        else:
            kept.append(ids)
            yield from examples
