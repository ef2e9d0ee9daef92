"""The parts of the RL loop, and its options in whole runs of a tiny model."""

import asyncio
import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import paid, passes_if, stored, write_task
from test_training import metrics, run, write_recipe
from tiny_models import load, plain_logprobs

import shellcamp
from shellcamp import InputError, Message, Rollout, ShellcampError, Task, ToolCall, Turn
from shellcamp.core import clock
from shellcamp.core.records import Key
from shellcamp.engine.sampler import LocalSampler
from shellcamp.engine.threads import compute
from shellcamp.recipe import RlSettings, SamplingSettings
from shellcamp.store.checkpoints import StageStore
from shellcamp.train import losses
from shellcamp.train.examples import to_examples
from shellcamp.train.health import describe
from shellcamp.train.order import TaskOrder, WeightedSet
from shellcamp.train.schedule import learning_rate


def tasks_of(family, count):
    return [
        Task(name=f"{family}{n}", family=family, digest="", instruction="", path=Path()) for n in range(count)
    ]


def rollout_of(reward, *turns, stop="submitted"):
    return Rollout(key=Key(task="t"), stop=stop, reward=reward, turns=turns)


def turn_of(content="", **fields):
    return Turn(reply=Message(role="assistant", content=content), **fields)


@pytest.mark.parametrize("seed", range(5))
def test_sets_are_mixed_by_weight_whatever_their_size(seed):
    order = TaskOrder([WeightedSet(tasks_of("big", 90), 1), WeightedSet(tasks_of("small", 3), 3)], seed)
    for task_at in (order.evenly, order.by_signal([("small0", 0), ("small1", 1), ("small2", 0)], 8)):
        assert Counter(task_at(place).family for place in range(360)) == {"big": 90, "small": 270}
    assert set(Counter(order.evenly(place).name for place in range(360)).values()) == {1, 90}


def test_tasks_are_drawn_by_their_chance_of_a_mixed_group():
    tasks = [*tasks_of("easy", 50), *tasks_of("hard", 50), *tasks_of("apt", 50)]
    rates = [
        (f"{name}{n}", rate) for name, rate in (("easy", 1), ("hard", 0), ("apt", 0.4)) for n in range(20)
    ]
    task_at = TaskOrder([WeightedSet(tasks)], 0).by_signal([*rates, ("hard0", 0.5)], 8)
    drawn = Counter(task_at(place).name for place in range(4000))
    assert sum(count for name, count in drawn.items() if name.startswith("apt")) > 0.8 * 4000
    assert drawn["hard0"] > 4 * drawn["hard1"] and any(name.startswith("easy") for name in drawn)


def test_the_length_penalty_grows_with_the_pass_rate():
    def pay(*rewards):
        group = [rollout_of(reward, turn_of(tokens=n)) for reward, n in zip(rewards, (10, 20), strict=True)]
        return paid([*group, rollout_of(None, turn_of(tokens=999))], length_penalty=0.2)

    assert pay(0, 0) == [0, 0]
    assert pay(0, 1) == pytest.approx([-0.05, 0.9])
    assert pay(1, 1) == pytest.approx([0.9, 0.8])


def test_a_pass_without_a_submission_can_train_as_zero():
    group = [rollout_of(1, stop="max_turns"), rollout_of(1), rollout_of(None, stop="error")]
    assert paid(group) == [1, 1]
    assert paid(group, unsubmitted="zero") == [0, 1]


def test_primes_loss_masks_by_direction_and_keeps_its_pull():
    new = torch.tensor([0.8, 0.8, 0.2, 0.6]).log().requires_grad_()
    values, masked = losses.prime(
        new, torch.full((4,), 0.5).log(), torch.tensor([1.0, -1, -1, 1]), divergence=0.2
    )
    pull = [1e-3 * math.log(ratio) ** 2 for ratio in (1.6, 1.6, 0.4, 1.2)]
    assert masked.tolist() == [True, False, True, False]
    assert values.tolist() == pytest.approx([pull[0], 1.6 + pull[1], pull[2], -1.2 + pull[3]], rel=1e-4)


def test_echo_falls_on_each_observation_once_and_never_on_the_prompt():
    root = turn_of(prompt_ids=(1, 2), sampled_ids=(3,))
    child = turn_of(parent=0, prompt_ids=(4, 5), sampled_ids=(6,))
    leaves = [turn_of(parent=1, prompt_ids=(n,), sampled_ids=(9,)) for n in (7, 8)]
    first, second = to_examples(rollout_of(1, root, child, *leaves), 2, echo=0.1)
    assert first.echo == (0, 0, 0, 0.1, 0.1, 0, 0.1, 0) and first.weights == (0, 0, 2, 0, 0, 2, 0, 2)
    assert second.echo == (0, 0, 0, 0, 0, 0, 0.1, 0)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, shares):
    settings = RlSettings(learning_rate=1, warmup=2, schedule=schedule)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *shares], 1e-3
    )


def test_health_counts_lag_by_token_and_repeats_by_command():
    call = ToolCall(id="1", name="bash", arguments={"command": "ls"})
    calls = [Turn(reply=Message(role="assistant", content=words, tool_calls=(call,))) for words in "ab"]
    fenced = [turn_of(f"{words}\n```bash\n{command}\n```") for words, command in ("ax", "bx", "by")]
    drawn = turn_of(sampled_ids=(1, 2, 3, 4), versions=(3, 5), switches=((1, 4), (2, 5)), truncated=True)
    health = describe([rollout_of(1, *calls), rollout_of(0, *fenced), rollout_of(None, drawn)], 5)
    assert drawn.token_versions == [3, 4, 5, 5] and (health["lag"], health["lag_max"]) == (0.75, 2)
    assert (health["repeated_share"], health["truncated_share"]) == (2 / 6, 1 / 6)
    assert (health["error_rate"], health["pass_rate"]) == (1 / 3, 1 / 2)


async def test_weights_change_in_flight_and_the_pause_costs_the_agent_no_time(tiny):
    network = load(tiny()).network
    sampler, settings = LocalSampler(network, 2048), SamplingSettings(max_tokens=1500)

    async def agent(settings):
        async with clock.limit(600) as deadline:
            started = deadline.when()
            return await sampler.sample([5, 6], settings, stop=(), seed=0), deadline.when() - started

    running = asyncio.create_task(agent(settings))
    while sampler.computed_tokens < 5:
        await asyncio.sleep(0.001)
    async with sampler.paused():
        late = asyncio.create_task(agent(SamplingSettings(max_tokens=3)))
        await compute(network.lm_head.weight.mul_, 2)
        await asyncio.sleep(0.2)
        await sampler.refresh(1)
    (sample, gained), (fresh, gained_late) = await running, await late
    assert gained >= 0.2 and gained_late > 0.1 and fresh.versions == (1, 1)
    ((switch, version),) = sample.switches
    assert sample.versions == (0, 1) and version == 1
    new = plain_logprobs(network, [5, 6, *sample.ids])[1:].tolist()
    network.lm_head.weight.mul_(0.5)
    old = plain_logprobs(network, [5, 6, *sample.ids])[1:].tolist()
    assert sample.logprobs == pytest.approx(old[:switch] + new[switch:], abs=1e-3)


def test_a_tiny_model_learns_with_lag_and_slow_tasks_are_trained_on_too(guesser):
    write_recipe(guesser, rl={"steps": 15, "lag": 2, "loss": "prime", "order": "signal"})
    write_task("train/slow", instruction="left", test="sleep 0.3; " + passes_if("[ -f a ]"))
    assert run().gates["rl"].verdict == "pass"
    steps, rollouts = metrics("out/rl"), stored("out/rl")
    assert steps[0]["lag_max"] == 0 and max(step["lag_max"] for step in steps) == 2
    assert max(step["logprob_gap_max"] for step in steps) > 1e-2
    assert any(rollout.key.task == "slow" for rollout in rollouts)
    if len(steps) == 15:  # Nothing was rolled out in vain.
        assert sum(step["rollouts"] for step in steps) == len(rollouts)


def test_a_mix_with_echo_and_a_development_split_keeps_the_best_checkpoint(guesser):
    # Training unlearns the answer that the development tasks want, so the best comes early.
    write_recipe(
        guesser,
        rl={"steps": 9, "eval_every": 2, "echo": 0.1, "flat_groups": "keep"},
        tasks={
            "train": "",
            "mix": {"one": {"path": "train"}, "two": {"path": "more", "weight": 3}},
            "dev": "dev",
        },
        eval={"attempts": 2},
    )
    write_task("more/left0", instruction="left", test=passes_if("[ -f a ]"))
    for index in range(12):
        write_task(
            f"dev/{index}", instruction="left", test=passes_if("[ ! -f a ]"), files={"environment/d": ""}
        )
    outcome = run()
    scores = {path.name: shellcamp.report(path).mean for path in sorted(Path("out/dev").iterdir())}
    assert [int(name[5:]) for name in scores] == [2, 4, 6, 8, 9]
    assert scores[outcome.checkpoint.name] == max(scores.values()) > scores["step-000009"]
    assert sorted(Path("out/rl").glob("step-*")) == [outcome.checkpoint, Path("out/rl/step-000009")]
    again = shellcamp.load_recipe("recipe.toml", {"model.name": str(outcome.checkpoint)})
    assert shellcamp.evaluate("held_out", again, "again").rollouts == outcome.stages["rl"].rollouts
    assert Counter(each.key.task.split("/")[0] for each in stored("out/rl"))["two"] in (13 * 8, 14 * 8)
    with pytest.raises(InputError, match="is also development task"):
        run("other", **{"tasks.dev": "held_out"})


def test_a_lasting_fault_stops_the_run_and_leaves_the_last_good_checkpoint(guesser, monkeypatch):
    write_recipe(guesser, rl={"steps": 9})
    dppo = losses.dppo

    def breaks_after_two_steps(logprobs, *arguments, **options):
        return dppo(
            logprobs * (math.nan if Path("out/rl/step-000002").exists() else 1), *arguments, **options
        )

    monkeypatch.setattr(losses, "dppo", breaks_after_two_steps)
    with pytest.raises(ShellcampError, match=r"step 5 .*not finite.*last good checkpoint is .*step-000002"):
        run()
    assert [step["skipped"] for step in metrics("out/rl")] == [0, 0, 1, 1, 1]
    assert metrics("out/rl")[-1]["grad_norm"] is None and StageStore(Path("out/rl")).resume()["step"] == 2


def test_a_step_of_flat_groups_can_be_taken(guesser):
    write_recipe(guesser, test=passes_if("false"), rl={"steps": 2, "flat_groups": "keep"})
    run()
    steps = metrics("out/rl")
    assert [(step["groups"], step["grad_norm"]) for step in steps] == [(2, 0), (2, 0)]
    assert all(step["trained_tokens"] == step["sampled_tokens"] for step in steps)


def test_training_can_allow_more_time_than_a_task_does(guesser):
    write_recipe(guesser, rl={"steps": 1, "groups": 1, "min_agent_seconds": 60, "min_verifier_seconds": 60})
    limits = {"agent": {"timeout_sec": 0.001}, "verifier": {"timeout_sec": 0.001}}
    write_task("hurried", instruction="left", test=passes_if("[ -f a ]"), config=limits)
    run(**{"tasks.train": "hurried", "tasks.limit": 2})
    assert {(rollout.stop, rollout.error) for rollout in stored("out/rl")} <= {
        ("submitted", None),
        ("max_turns", None),
    }
    assert any(rollout.passed for rollout in stored("out/rl")) and len(stored("out/eval/rl")) == 2


def test_what_was_due_at_a_faulty_step_is_made_up_and_an_outage_ranks_nothing(guesser, monkeypatch):
    write_recipe(
        guesser, rl={"steps": 4, "eval_every": 2}, tasks={"dev": "dev", "limit": 2}, rollout={"retries": 0}
    )
    write_task("dev/sound", instruction="left", test=passes_if("true"))
    write_task("dev/down", instruction="left", test="true")
    dppo = losses.dppo

    def breaks_at_even_steps(logprobs, *arguments, **options):
        done = len(metrics("out/rl")) if Path("out/rl/metrics.jsonl").exists() else 0
        return dppo(logprobs * (math.nan if done % 2 else 1), *arguments, **options)

    monkeypatch.setattr(losses, "dppo", breaks_at_even_steps)
    run()
    kept = sorted(Path("out/rl").glob("step-*"))
    assert [path.name for path in kept] == sorted(path.name for path in Path("out/dev").iterdir())
    assert [path.name for path in kept] == ["step-000003", "step-000004"]
    assert [StageStore(Path("out/rl")).score(path) for path in kept] == [None, None]


def test_an_adapter_trained_on_an_adapter_keeps_both(guesser):
    write_recipe(guesser, rl={"steps": 2, "learning_rate": 1e-2}, tasks={"limit": 2})
    second = run("second", **{"model.name": str(run().checkpoint), "rl.steps": 1, "rl.flat_groups": "keep"})
    network = load(second.checkpoint).network
    for turn in (turn for rollout in stored("second/eval/rl") for turn in rollout.turns):
        found = plain_logprobs(network, turn.prompt_ids + turn.sampled_ids, 0.9)[len(turn.prompt_ids) - 1 :]
        assert turn.logprobs == pytest.approx(found.tolist(), abs=1e-4)


def test_rl_can_follow_a_finished_sft_on_data(guesser):
    write_recipe(guesser, sft={"data": "chat.jsonl", "epochs": 1}, rl={"steps": 1}, tasks={"limit": 2})
    chat = [{"role": "user", "content": "up"}, {"role": "assistant", "content": "```bash\ntouch e\n```"}]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat}))
    run(**{"rl": None, "tasks.train": ""})
    assert list(run().stages) == ["base", "sft", "rl"]
