"""Time RL steps on a virtual clock, beside a model of open-instruct's queue. See docs/speed.md.

Both sides have TMax's settings, meet the same tasks in the same order, and get the same time and reward for
each episode. Ours is the real loop. `driver_load.py` measures the processor time that it needs.
"""

import argparse
import asyncio
import gc
import json
import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from statistics import NormalDist, fmean
from tempfile import TemporaryDirectory

import numpy as np
from virtual_rl import (
    OWN_ENVIRONMENT,
    MemoryStore,
    ScriptedLearner,
    ScriptedRunner,
    now,
    numbered_tasks,
    run_virtually,
    train,
)

from shellcamp import load_recipe
from shellcamp.core.records import Example, Key
from shellcamp.store.checkpoints import StageStore

# Quantiles of the seconds that a whole trial took, in TMax's published evaluations of Qwen3.5-2B before and
# after its RL: 445 trials each, 5 on each task of Terminal-Bench 2.0. They are derived from the folder
# evaluation_assets/daytona of the repository hamishivi/tmax (Apache-2.0), at commit 1cce58a2.
LEVELS = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 1)
SECONDS = {
    "base": (52, 126, 160, 211, 258, 336, 407, 508, 594, 739, 940, 1316, 1547, 1846, 2013, 3604),
    "trained": (61, 163, 259, 420, 570, 666, 747, 872, 925, 1020, 1376, 1991, 3637, 5383, 6937, 10776),
}
TASKS_SHARE = {"base": 0.46, "trained": 0.49}
"""How much of the variance of a trial's rank, as a normal score, lies between tasks."""

GROUPS, GROUP_SIZE, LAG = 8, 32, 4
LEARN_SECONDS = 120
SETTINGS = ((128, 0.25), (128, 0.6), (512, 0.25), (512, 0.6))
"""The slots, and the share of groups with signal."""
SLOW = NormalDist().inv_cdf(0.8)
"""The score above which a task is among the slowest fifth."""
LINE = (
    "{slots} slots, {signal:.0%} with signal, {side:5}: first step {first_minutes:.1f} min, later "
    "{later_minutes:.1f}; trained on {slow_trained:.1%} of slow groups, {others_trained:.1%} of others; "
    "{groups:.1f} groups a step, at most {most_groups}; lag at most {most_lag}"
)


def episode_seconds(score: float, model: str) -> float:
    """Return the time of an episode whose rank among all has this normal score."""
    return float(np.interp(NormalDist().cdf(score), LEVELS, SECONDS[model]))


@dataclass(frozen=True)
class Drawn:
    """What becomes of the group at one position."""

    is_slow: bool
    has_signal: bool
    seconds: Sequence[float]


@dataclass
class World:
    """Draws each position's group. Whether it has signal is independent of its times."""

    model: str
    signal: float
    seed: int
    drawn: dict[int, Drawn] = field(default_factory=dict)
    """The groups that have been started."""

    def group(self, position: int) -> Drawn:
        if position not in self.drawn:
            rng, share = random.Random(f"{self.seed} {position}"), TASKS_SHARE[self.model]
            task = rng.gauss(0, 1)
            scores = [rng.gauss(math.sqrt(share) * task, math.sqrt(1 - share)) for _ in range(GROUP_SIZE)]
            seconds = [episode_seconds(score, self.model) for score in scores]
            self.drawn[position] = Drawn(task > SLOW, rng.random() < self.signal, seconds)
        return self.drawn[position]


@dataclass
class Course:
    """What one side did in one run. Each list has an entry for each step."""

    world: World
    ends: list[float] = field(default_factory=list)
    batches: list[set[int]] = field(default_factory=list)
    started: list[set[int]] = field(default_factory=list)
    """The groups that had been started when the step ended."""
    most_lag: int = 0

    def end_step(self) -> None:
        self.ends.append(now())
        self.started.append(set(self.world.drawn))


async def ours(world: World, slots: int, steps: int, lag: int = LAG) -> Course:
    """Run the real loop."""
    course, learner = Course(world), ScriptedLearner(LEARN_SECONDS)

    async def play(key: Key) -> float:
        group = world.group(key.group)
        await asyncio.sleep(group.seconds[key.attempt])
        return float(group.has_signal and key.attempt % 2)

    def on_batch(examples: Sequence[Example]) -> None:
        course.batches.append({example.ids[0] for example in examples})
        course.most_lag = max(course.most_lag, *(learner.version - example.ids[1] for example in examples))

    def progress(stage: str, step: int, *_: object) -> None:
        if step:
            course.end_step()

    learner.on_batch = on_batch
    rl = {"steps": steps, "groups": GROUPS, "group_size": GROUP_SIZE, "lag": lag, "max_groups": 512}
    rollout = {"concurrency": slots, "environment": OWN_ENVIRONMENT}
    recipe = load_recipe(None, {"rl": rl | {"checkpoint_every": steps}, "rollout": rollout})
    with TemporaryDirectory() as folder:
        store = StageStore(Path(folder))
        store.rollouts = MemoryStore()
        runner = ScriptedRunner(recipe, learner, play)
        await train(runner, learner, numbered_tasks(range(100)), store, progress=progress)
    return course


async def queue(world: World, slots: int, steps: int) -> Course:
    """Run a model of `DataPreparationActor` and `accumulate_inference_batches` in TMax's open-instruct.

    LAG x GROUPS groups are in flight, and each that is read from the queue of results is replaced. A step
    takes the first groups with signal, and drops those that are more than LAG steps old. Batches are prepared
    up to LAG steps ahead of the learner. In the queue's favour, a group's age counts from its first slot,
    where open-instruct counts the wait for a sandbox too.
    """
    course, free_slots, positions = Course(world), asyncio.Semaphore(slots), count()
    results: asyncio.Queue[tuple[int, int]] = asyncio.Queue()
    batches: asyncio.Queue[dict[int, int]] = asyncio.Queue(LAG)
    jobs = []

    async def play(position: int, attempt: int) -> int:
        async with free_slots:
            version = len(course.ends)
            await asyncio.sleep(world.group(position).seconds[attempt])
        return version

    async def roll_out(position: int) -> None:
        versions = await asyncio.gather(*(play(position, attempt) for attempt in range(GROUP_SIZE)))
        results.put_nowait((position, min(versions)))

    async def prepare() -> None:
        jobs.extend(asyncio.create_task(roll_out(next(positions))) for _ in range(LAG * GROUPS))
        for done in range(steps):
            batch: dict[int, int] = {}
            while len(batch) < GROUPS:
                position, version = await results.get()
                jobs.append(asyncio.create_task(roll_out(next(positions))))
                if done - version <= LAG and world.group(position).has_signal:
                    batch[position] = version
            await batches.put(batch)

    jobs.append(asyncio.create_task(prepare()))
    for done in range(steps):
        batch = await batches.get()
        course.batches.append(set(batch))
        course.most_lag = max(course.most_lag, done - min(batch.values()))
        await asyncio.sleep(LEARN_SECONDS)
        course.end_step()
    return course


def figures(courses: Sequence[Course], steps: int) -> dict[str, float]:
    """Sum up the first `steps` steps of one side's runs.

    A group that had started by then counts as trained if any step took it, so a run must go on for as long as
    the lag allows. That also keeps the end of a run, at which ours starts fewer groups, out of the times.
    """
    was_trained: dict[bool, list[bool]] = {True: [], False: []}
    for course in courses:
        trained = set().union(*course.batches)
        for position in course.started[steps - 1]:
            if (group := course.world.group(position)).has_signal:
                was_trained[group.is_slow].append(position in trained)
    sizes = [len(batch) for course in courses for batch in course.batches[:steps]]
    return {
        "first_minutes": fmean(course.ends[0] for course in courses) / 60,
        "later_minutes": fmean(course.ends[steps - 1] - course.ends[0] for course in courses)
        / (steps - 1)
        / 60,
        "slow_trained": fmean(was_trained[True]),
        "others_trained": fmean(was_trained[False]),
        "groups": fmean(sizes),
        "most_groups": max(sizes),
        "most_lag": max(course.most_lag for course in courses),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", choices=list(SECONDS), default="base", help="whose episode times to use")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--slots", type=int, choices=sorted(dict(SETTINGS)), help="run only these settings")
    parser.add_argument("--lag", type=int, default=LAG, help=f"our lag; the queue's stays {LAG}")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.steps < 2 or options.seeds < 1 or options.lag < 0:
        parser.error("it takes at least 2 steps and 1 seed, and a lag of 0 or more")
    steps = options.steps + max(LAG, options.lag) + 1
    gc.freeze()  # Otherwise each full collection walks through all of torch.
    rows = []
    for slots, signal in SETTINGS:
        if options.slots not in (None, slots):
            continue
        row = {"slots": slots, "signal": signal}
        for name, side in (("ours", partial(ours, lag=options.lag)), ("queue", queue)):
            worlds = [World(options.times, signal, seed) for seed in range(options.seeds)]
            courses = [run_virtually(side(world, slots, steps)) for world in worlds]
            row[name] = found = figures(courses, options.steps)
            line = LINE.format(slots=slots, signal=signal, side=name, **found)
            print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
        rows.append(row)
    if options.json:
        times = [
            (row["ours"][key], row["queue"][key])
            for row in rows
            for key in ("first_minutes", "later_minutes")
        ]
        own, peer = min(times, key=lambda pair: pair[1] / pair[0])
        unit = "minutes of a first or a later step, in the setting that is worst for us"
        print(json.dumps({"ours": own, "peer": peer, "ratio": peer / own, "unit": unit, "settings": rows}))


if __name__ == "__main__":
    main()
