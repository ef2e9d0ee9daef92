"""The options of the RL loop, in whole runs of a tiny model."""

import asyncio
import json
import math
from collections import Counter
from functools import wraps
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, ShellcampError
from shellcamp.core import clock
from shellcamp.engine.sampler import LocalSampler
from shellcamp.engine.threads import compute
from shellcamp.recipe import SamplingSettings
from shellcamp.store.checkpoints import StageStore
from shellcamp.train.local_policy import SharedPolicy
from shellcamp.train.losses import dppo
from shellcamp.vllm.server import Refused
from tests.support.evaluation import stored
from tests.support.tasks import passes_if, write_task
from tests.support.tiny_models import load, plain_logprobs
from tests.support.training import metrics, run, write_recipe

pytestmark = pytest.mark.heavy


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
    # The groups of three steps have slots from the start, so the third step has the full lag.
    rl = {"steps": 15, "lag": 2, "loss": "prime", "order": "signal"}
    write_recipe(guesser, rl=rl, rollout={"concurrency": 48})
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
        held_out=4,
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
    write_recipe(guesser, held_out=1, rl={"steps": 9})
    sound = dppo.loss

    @wraps(sound)
    def breaks_after_two_steps(logprobs, *arguments, **options):
        return sound(
            logprobs * (math.nan if Path("out/rl/step-000002").exists() else 1), *arguments, **options
        )

    monkeypatch.setattr(dppo, "loss", breaks_after_two_steps)
    with pytest.raises(ShellcampError, match=r"step 5 .*not finite.*last good checkpoint is .*step-000002"):
        run()
    assert [step["skipped"] for step in metrics("out/rl")] == [0, 0, 1, 1, 1]
    assert metrics("out/rl")[-1]["grad_norm"] is None and StageStore(Path("out/rl")).resume()["step"] == 2


OWN_LOSS = """
NORMALISE_ADVANTAGES = True

def truncated(logprobs, sampled, advantages, *, clip):
    ratio = (logprobs - sampled).exp().detach()
    return -ratio.clamp(max=1 + clip) * advantages * logprobs, ratio.new_zeros(ratio.shape).bool()
"""


def test_an_own_loss_trains_and_an_edit_to_it_is_refused(guesser, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("loss_of_a_run.py").write_text(OWN_LOSS)
    rl = {"steps": 1, "groups": 1, "loss": "loss_of_a_run:truncated", "clip": 0.5}
    write_recipe(guesser, rl=rl, tasks={"limit": 2})
    run()
    (step,) = metrics("out/rl")
    assert step["grad_norm"] > 0 and step["masked_share"] == 0
    Path("loss_of_a_run.py").write_text(OWN_LOSS.replace("1 + clip", "2 + clip"))
    with pytest.raises(InputError, match=r"code of rl\.loss = 'loss_of_a_run:truncated' was edited"):
        run(**{"rl.steps": 2})


def test_an_error_of_any_class_keeps_it_and_names_the_last_good_checkpoint(guesser, monkeypatch):
    write_recipe(guesser, rl={"steps": 2, "groups": 1}, tasks={"limit": 2})
    sound = SharedPolicy.update

    async def update(policy, version):
        if version == 2:
            raise Refused("vLLM answered 400", 400)
        return await sound(policy, version)

    monkeypatch.setattr(SharedPolicy, "update", update)
    with pytest.raises(Refused, match=r"400 \(the last good checkpoint is .*step-000001\)") as raised:
        run()
    assert raised.value.status == 400


def test_a_step_of_flat_groups_can_be_taken(guesser):
    write_recipe(guesser, held_out=1, test=passes_if("false"), rl={"steps": 2, "flat_groups": "keep"})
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
    sound = dppo.loss

    @wraps(sound)
    def breaks_at_even_steps(logprobs, *arguments, **options):
        done = len(metrics("out/rl")) if Path("out/rl/metrics.jsonl").exists() else 0
        return sound(logprobs * (math.nan if done % 2 else 1), *arguments, **options)

    monkeypatch.setattr(dppo, "loss", breaks_at_even_steps)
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
