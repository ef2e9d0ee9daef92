"""When groups start and which step takes them, in the real RL loop on a virtual clock."""

import asyncio
import gc
import importlib
import math
import os
import random
from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pytest

from benchmarks.virtual_rl import (
    OWN_ENVIRONMENT,
    MemoryStore,
    ScriptedLearner,
    ScriptedRunner,
    now,
    numbered_tasks,
    run_virtually,
    train,
)
from shellcamp import ShellcampError, load_recipe
from shellcamp.core.records import Key
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import read_document, write_document
from tests.support.files import ROOT
from tests.support.training import metrics

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


class ScriptedRun:
    """A run whose group at a position has the outcome `outcome(position)`, and takes `seconds(key)`.

    An outcome is "signal", "flat" or "error". Tasks with a name in `refused` cannot run.
    """

    def __init__(self, outcome, seconds, *, slots=64, folder="rl", refused=(), tables=None, **rl):
        self.outcome, self.seconds = outcome, seconds
        rl = {"group_size": 2, "checkpoint_every": rl["steps"]} | rl
        rollout = {"concurrency": slots, "environment": OWN_ENVIRONMENT}
        self.recipe = load_recipe(None, {"rl": rl, "rollout": rollout} | (tables or {}))
        self.tasks = [
            task.model_copy(update={"refusal": "no image"}) if task.name in refused else task
            for task in numbered_tasks(range(9))
        ]
        self.store = StageStore(Path(folder))
        self.store.rollouts = MemoryStore()
        self.starts = {}
        """The time at which each position's first rollout began."""
        self.batches = []
        """Each step that the learner saw: its number, its time, and each example's position and version."""
        self.playing = 0

    async def play(self, key):
        self.starts.setdefault(key.group, now())
        self.playing += 1
        try:
            await asyncio.sleep(self.seconds(key))
        finally:
            self.playing -= 1
        return {"signal": float(key.attempt % 2), "flat": 0.0, "error": None}[self.outcome(key.group)]

    def run(self, *, killed_after=None):
        learner = ScriptedLearner(step_seconds=1)
        learner.on_batch = lambda examples: self.batches.append(
            (learner.version + 1, now(), sorted(example.ids for example in examples))
        )
        runner = ScriptedRunner(self.recipe, learner, self.play)
        with suppress(TimeoutError):
            run_virtually(asyncio.wait_for(train(runner, learner, self.tasks, self.store), killed_after))
        assert not self.playing
        return self

    @property
    def taken(self):
        """The positions of each step, as the last checkpoint has them."""
        return [step["positions"] for step in self.store.resume()["taken"]]

    def check_invariants(self):
        settings = self.recipe.rl
        taken = Counter(chain.from_iterable(self.taken))
        assert len(self.taken) == settings.steps and set(taken.values()) == {1}
        # Whatever has a verdict was taken by one step, however long it took.
        assert {row.group for row in self.store.rollouts.rows() if row.reward is not None} <= set(taken)
        for step, _, examples in self.batches:
            assert all(0 <= step - 1 - version <= settings.lag for _, version in examples)
        for step in metrics(self.store.folder):
            tried = step["groups"] - step["skipped_groups"]
            assert tried - step["flat_groups"] >= settings.groups or tried >= settings.max_groups


def random_run(seed, *, timing=0, **options):
    """A run with random settings and rewards, whose episodes' times have a long tail."""
    rng = random.Random(seed)
    signal = rng.uniform(0.3, 0.9)

    def outcome(position):
        draw = random.Random(f"{seed} {position}").random()
        return "signal" if draw < signal else "flat" if draw < 0.97 else "error"

    def seconds(key):
        return random.Random(f"{seed} {timing} {key.group} {key.attempt}").lognormvariate(1, 1.2)

    settings = {
        "steps": 10,
        "groups": rng.randint(1, 4),
        "max_groups": rng.choice([24, 60]),
        "lag": rng.randint(1, 4),
        "order": rng.choice(["even", "signal"]),
        "slots": rng.choice([1, 5, 16, 200]),
        "refused": rng.choice([(), ("3", "4")]),
        "checkpoint_every": rng.choice([1, 4, 10]),
    }
    return ScriptedRun(outcome, seconds, **settings | options)


@pytest.mark.parametrize("seed", range(25))
def test_each_group_is_taken_once_and_within_the_lag(seed):
    run = random_run(seed).run()
    run.check_invariants()
    positions = sorted(chain.from_iterable(run.taken))
    assert positions == list(range(len(positions)))


def in_rounds(outcome, settings):
    """Return each step's positions, if it waited for one round of groups before it sized the next."""
    steps, share, first = [], 1.0, 0
    for _ in range(settings.steps):
        tried = useful = 0
        while useful < settings.groups and tried < settings.max_groups:
            size = math.ceil((settings.groups - useful) / max(share, 0.125))
            tried = min(tried + size, settings.max_groups)
            useful = sum(outcome(first + index) == "signal" for index in range(tried))
        steps.append(list(range(first, first + tried)))
        share, first = (share + useful / tried) / 2, first + tried
    return steps


@pytest.mark.parametrize("seed", range(12))
def test_without_lag_the_timing_changes_nothing_and_nothing_more_is_sampled(seed):
    options = {"lag": 0, "groups": 5, "max_groups": 14, "steps": 6, "refused": ()}
    first = random_run(seed, **options).run()
    second = random_run(seed, timing=1, folder="second", **options | {"slots": 40}).run()
    first.check_invariants()
    assert first.taken == second.taken == in_rounds(first.outcome, first.recipe.rl)
    assert first.store.rollouts.kept == second.store.rollouts.kept
    assert sorted(first.starts) == list(chain.from_iterable(first.taken))


@pytest.mark.parametrize("lag", [0, 2])
def test_a_flat_group_is_replaced_while_a_slow_one_goes_on(lag):
    def outcome(position):
        return "flat" if position in (1, 2) else "signal"

    run = ScriptedRun(outcome, lambda key: 100 if key.group == 0 else 10, steps=1, groups=2, lag=lag).run()
    assert run.starts == {0: 0, 1: 0, 2: 10, 3: 20}
    assert [time for _, time, _ in run.batches] == [100]


def test_a_slow_group_holds_up_only_the_last_step_that_may_take_it():
    run = ScriptedRun(lambda _: "signal", lambda key: 500 if key.group == 0 else 10, steps=5, groups=2, lag=2)
    run.run().check_invariants()
    assert [time for _, time, _ in run.batches][:3] == [10, 11, 500]
    assert run.taken[:3] == [[1, 2], [3, 4], [0, 5]]


def test_the_wait_for_an_image_holds_up_no_step_and_counts_as_no_lag(monkeypatch):
    async def ready(runner, task):
        if task.name == late:
            await asyncio.sleep(max(0, 100 - now()))
        return task

    run = ScriptedRun(lambda _: "signal", lambda _: 10, steps=4, groups=1, lag=1)
    late = run.run().store.rollouts.rows()[0].task
    monkeypatch.setattr(ScriptedRunner, "ready", ready)
    run = ScriptedRun(lambda _: "signal", lambda _: 10, folder="late", steps=4, groups=1, lag=1).run()
    run.check_invariants()
    assert run.taken == [[1], [2], [3], [0]] and run.batches[2][1] < 100


def test_quick_flat_groups_do_not_use_up_a_step_before_a_slow_one_with_signal_ends():
    def outcome(position):
        return "signal" if position % 4 == 0 else "flat"

    run = ScriptedRun(outcome, lambda key: 1 if key.group % 4 else 50, steps=3, groups=1, max_groups=4, lag=2)
    run.run().check_invariants()


def test_with_no_groups_to_spare_each_step_takes_as_many_as_it_asks_for():
    run = random_run(0, groups=6, max_groups=6, lag=1, refused=(), slots=200).run()
    assert [len(positions) for positions in run.taken] == [6] * 10


@pytest.mark.parametrize("lag", [0, 2])
def test_a_run_whose_tasks_cannot_run_gives_up(lag):
    refused = [str(number) for number in range(9)]
    run = ScriptedRun(None, None, refused=refused, steps=5, groups=2, max_groups=3, lag=lag)
    with pytest.raises(ShellcampError, match=r"step 1: none of 30 tasks could run: no image"):
        run.run()


def test_an_exception_in_any_group_ends_the_run_and_its_other_rollouts():
    def outcome(position):
        raise ShellcampError(f"group {position} broke")

    run = ScriptedRun(outcome, lambda key: 1 if key.group == 3 else 50, steps=5, groups=2, lag=2)
    with pytest.raises(ShellcampError, match="group 3 broke"):
        run.run()
    assert len(run.starts) == 6 and not run.playing and not run.store.rollouts.kept


def test_a_group_that_outlasts_the_teacher_is_judged_by_its_rewards():
    def outcome(position):
        return "flat" if position < 6 else "signal"

    tables = {"teacher": {"hint": "Try."}}
    run = ScriptedRun(outcome, lambda _: 10, tables=tables, steps=3, groups=2, lag=2, distill={"steps": 1})
    run.run().check_invariants()
    assert [step["flat_groups"] for step in metrics("rl")] == [0, 4, 0]


@pytest.mark.parametrize("seed", range(25))
def test_a_killed_run_repeats_its_steps_and_loses_no_group(seed):
    run, rng = random_run(seed, **({} if seed % 5 else {"lag": 0})), random.Random(seed)
    whole = random_run(seed, folder="whole", lag=run.recipe.rl.lag).run()
    for _ in range(4):
        run.run(killed_after=rng.uniform(0, 0.4) * whole.batches[-1][1])
    run.run().check_invariants()
    first_time = {}
    for step, _, examples in run.batches:
        assert first_time.setdefault(step, examples) == examples
    if not run.recipe.rl.lag:
        assert run.taken == whole.taken


@pytest.mark.parametrize("seed", range(8))
def test_a_run_goes_on_within_the_lag_if_lost_rollouts_come_out_differently(seed):
    run = random_run(seed, checkpoint_every=10)
    run.run(killed_after=0.7 * random_run(seed, folder="whole").run().batches[-1][1])
    (_, _, [(lost, _), *_]), outcome = run.batches[1], run.outcome
    kept = run.store.rollouts.kept
    del kept[next(key for key in kept if key.group == lost and key.attempt == 1)]
    run.outcome = lambda position: "flat" if position == lost else outcome(position)
    run.batches.clear()
    run.run().check_invariants()
    assert lost not in [position for _, _, examples in run.batches for position, _ in examples]


def test_garbage_is_collected_more_rarely_only_while_many_agents_run():
    before, during = gc.get_threshold(), []

    def seconds(key):
        during.append(gc.get_threshold()[0])
        return 1

    for slots in (2, 2048):
        ScriptedRun(lambda _: "signal", seconds, slots=slots, folder=str(slots), steps=1, groups=1).run()
    assert during[0] == before[0] < during[-1] and gc.get_threshold() == before


def test_an_outage_leaves_no_debt_of_groups():
    run = ScriptedRun(lambda _: "error", lambda _: 1, steps=4, groups=2, max_groups=20, lag=2)
    with pytest.raises(ShellcampError, match="rollouts failed"):
        run.run()
    run.outcome = lambda _: "signal"
    assert run.run().taken == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_a_checkpoint_whose_steps_took_lanes_resumes():
    run = ScriptedRun(lambda _: "signal", lambda _: 10, steps=7, groups=1, lag=1)
    # Steps 1 and 3 took the positions 0, 2, 4 and 6, and step 2 took 1. Step 4 had begun on position 3.
    taken = [{"groups": groups, "useful": 1, "pass_rates": []} for groups in (3, 1, 1)]
    write_document(Path("rl/step-000003/state.json"), {"step": 3, "taken": taken})
    learner = ScriptedLearner(0)
    learner.version = 2
    begun = Key(task="8", group=3, attempt=0)
    runner = ScriptedRunner(run.recipe, learner, run.play)
    run_virtually(runner.run(run.tasks[8], begun, None, run.store.rollouts))
    run.seconds = lambda key: 500 if key.group == 3 else 10
    run.run().check_invariants()
    assert run.taken[:4] == [[0, 2, 4], [1], [6], [3]] and run.taken[4][0] == 5
    assert run.batches[0] == (4, 500, [(3, 2), (3, 3)])
    assert len(read_document(Path("rl/batches.json"))["taken"]) == 7


def test_the_benchmark_finds_a_bias_against_slow_tasks_in_the_queue_alone(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("scheduling")
    ours, queue = (
        benchmark.figures([run_virtually(side(benchmark.World("trained", 0.6, 0), 512, 11))], 6)
        for side in (benchmark.ours, benchmark.queue)
    )
    assert ours["slow_trained"] == ours["others_trained"] == 1 > queue["slow_trained"]
    assert ours["most_lag"] == queue["most_lag"] == 4
    assert ours["first_minutes"] <= queue["first_minutes"]
