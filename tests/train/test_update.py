"""Each token gets the advantage, and each parameter the gradient, that a plain reference gives."""

import random
from pathlib import Path
from statistics import fmean

import pytest
import torch

from shellcamp import AgentSettings, Message, Rollout, Turn, load_recipe
from shellcamp.core.records import Call, Key, path_to
from shellcamp.recipe import LearnerSettings, RlSettings
from shellcamp.rewards.payment import Payment
from shellcamp.train import predictions
from shellcamp.train.groups import Group
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy
from shellcamp.train.teacher import ScoringTeacher
from shellcamp.train.trainer import LocalTrainer, open_trainer
from shellcamp.train.turns import turn_penalties
from shellcamp.train.update import learn
from tests.support.fake_vllm import FakeVllm
from tests.support.learners import batch
from tests.support.tiny_models import load, plain_logprobs, plain_model

pytestmark = pytest.mark.heavy
ASKED = Message(role="user", content="left")
HINT = "touch a"


def ids_before(rollout, index):
    *earlier, own = (rollout.turns[each] for each in path_to(rollout.turns, index))
    return [token for turn in earlier for token in turn.prompt_ids + turn.sampled_ids] + list(own.prompt_ids)


def reply_logprobs(network, prompt, turn, temperature):
    return plain_logprobs(network, [*prompt, *turn.sampled_ids], temperature)[len(prompt) - 1 :]


def made_up(renderer, network, temperature, attempt, reward):
    """A rollout with a fork and a second root, whose log-probs are the network's."""
    rng, turns = random.Random(attempt), []
    for parent in (None, 0, 0, None, 1):
        prompt = renderer.render([ASKED], ()) if parent is None else rng.choices(range(2, 99), k=3)
        reply = Message(role="assistant", content=f"reply {len(turns)}")
        sampled = rng.choices(range(2, 5), k=rng.randrange(1, 5))
        turns.append(
            Turn(parent=parent, messages=(ASKED,), reply=reply, prompt_ids=prompt, sampled_ids=sampled)
        )
    rollout = Rollout(key=Key(task="t", attempt=attempt), turns=turns, stop="submitted", reward=reward)
    for index, turn in enumerate(turns):
        logprobs = reply_logprobs(network, ids_before(rollout, index), turn, temperature)
        turns[index] = turn.model_copy(update={"logprobs": tuple(logprobs.tolist())})
    return rollout.model_copy(update={"turns": tuple(turns)})


def group_of(rollouts, **fields):
    paid = [(each, Payment(key=each.key, earned=each.reward, total=each.reward)) for each in rollouts]
    return Group(rollouts, paid, "terminal", **fields)


@pytest.mark.parametrize(
    ("who", "reward_weight", "kl", "temperature"),
    [
        ("local", 0, 0, 1),
        ("local", 0.5, 0.2, 0.7),
        ("hinted", 0, 0, 0.7),
        ("itself", 0, 0, 1),
        ("vllm", 1, 0, 1),
    ],
)
async def test_the_distillation_gradient_equals_a_plain_reference(
    tiny, monkeypatch, request, who, reward_weight, kl, temperature
):
    table = {} if who == "itself" else {"model": {"name": str(tiny("qwen3"))}}
    hint = HINT if who in ("hinted", "itself") else ""
    if who == "vllm":
        server = FakeVllm(tiny("qwen3"))
        request.addfinalizer(server.kill)
        table["vllm"] = {"urls": [server.url]}
    rl = {"kl": kl, "distill": {"weight": 0.8, "reward_weight": reward_weight}}
    model = {"name": str(tiny()), "device": "cpu", "dtype": "float32"}
    recipe = load_recipe(None, {"model": model, "teacher": table | {"hint": hint}, "rl": rl})
    student = load(tiny(), dtype="float32")
    renderer = student.chat.renderer
    learner = Learner(student, LearnerSettings(lora_rank=0, micro_batch_tokens=40), 0)
    trainer = LocalTrainer(learner)
    await trainer.keep_reference()
    learner.step(batch(), cross_entropy, tokens=10, learning_rate=3e-3)
    learner.export(Path("now"))
    now, start = plain_model("now"), plain_model(tiny())
    plain_teacher = start if who == "itself" else plain_model(tiny("qwen3"))
    rollouts = [
        made_up(renderer, now, temperature, attempt, reward) for attempt, reward in enumerate((1, 0, 0))
    ]

    loss, divergences = 0, []
    first_prompt = len(renderer.render([ASKED], ()))
    hinted = renderer.render([Message(role="user", content=f"left\n\n{hint}" if hint else "left")], ())
    for rollout in rollouts:
        for index, turn in enumerate(rollout.turns):
            prompt = ids_before(rollout, index)
            own = reply_logprobs(now, prompt, turn, temperature)
            teachers = reply_logprobs(plain_teacher, hinted + prompt[first_prompt:], turn, temperature)
            starts = reply_logprobs(start, prompt, turn, temperature)
            advantage = (
                reward_weight * (rollout.reward - 1 / 3) + 0.8 * (teachers - own) + kl * (starts - own)
            )
            loss -= (advantage.detach() * own).sum()
            divergences += (own - teachers).tolist()
    (loss / len(divergences)).backward()

    gradients = {}

    def look(learning_rate):
        gradients.update({name: parameter.grad.clone() for name, parameter in learner.parameters.items()})
        return {}

    monkeypatch.setattr(learner, "update", look)
    teacher = ScoringTeacher(recipe, student.chat, trainer, Path("logs"))
    groups = [group_of(rollouts, has_teacher=True, hint=hint)]
    metrics = await learn(groups, recipe.rl, 1, temperature, trainer, teacher)
    await teacher.close()
    assert metrics["teacher_kl"] == pytest.approx(fmean(divergences), abs=1e-4)
    for name, parameter in now.named_parameters():
        assert parameter.grad.abs().max() > 1e-3
        torch.testing.assert_close(gradients[name], parameter.grad, atol=1e-4, rtol=1e-3)


async def test_a_local_teacher_computes_a_shared_prompt_once_and_stops_at_its_context(tiny, monkeypatch):
    student = load(tiny(), context=16)
    rollouts = [made_up(student.chat.renderer, student.network, 1, attempt, 0) for attempt in range(4)]
    rollouts = [rollout.model_copy(update={"turns": rollout.turns[:1]}) for rollout in rollouts]
    teacher = {"model": {"name": str(tiny("qwen3")), "context": 32}}
    recipe = load_recipe(None, {"model.name": str(tiny()), "teacher": teacher, "rl.distill": {}})
    computed, real = [], predictions.hidden_states

    def counted(network, ids, *arguments):
        computed.append(len(ids))
        return real(network, ids, *arguments)

    monkeypatch.setattr(predictions, "hidden_states", counted)
    scoring = ScoringTeacher(recipe, student.chat, None, Path("logs"))
    ratios = await scoring.log_ratios(rollouts, ["", "", "", "x" * 40], 1)
    prompt = len(rollouts[0].turns[0].prompt_ids)
    assert len(computed) == 1 and computed[0] <= prompt + 3 * 3 < 3 * prompt
    assert [all(turn) for (turn,) in ratios] == [True, True, True, False] and not any(ratios[3][0])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_the_reference_of_a_lora_is_the_adapter_that_rl_began_with(tiny, ranks):
    recipe = load_recipe(None, {"model.name": str(tiny()), "model.device": "cpu", "learner.ranks": ranks})
    examples = batch()

    async def present(trainer):
        found = [[0.0, *await trainer.logprobs(example.ids, 0.7)] for example in examples[::5]]
        return [
            pytest.approx(
                [value for value, weight in zip(row, example.weights, strict=True) if weight], abs=1e-4
            )
            for row, example in zip(found, examples[::5], strict=True)
        ]

    async with open_trainer(recipe, Path("logs")) as trainer:
        await trainer.step(examples, cross_entropy, tokens=10, learning_rate=3e-3)
        await trainer.keep_reference()
        at_start = await present(trainer)
        await trainer.step(examples, cross_entropy, tokens=10, learning_rate=3e-3)
        later = [await trainer.logprobs(example.ids) for example in examples[:2]]
        assert (await trainer.score_reference(examples, 0.7))[::5] == at_start
        assert (
            await trainer.score_reference(examples[:1], 0.7) == at_start[:1] != (await present(trainer))[:1]
        )
        assert [await trainer.logprobs(example.ids) for example in examples[:2]] == later
        if ranks == 1:
            assert all(".lora_" in name for name in trainer.learner._reference)


class Recording:
    """A trainer that only keeps its count of tokens, and the weights by the example's first id."""

    async def step(self, examples, loss, *, tokens, **_):
        self.weights = {example.ids[0]: example.weights for example in examples}
        self.tokens = tokens
        return {}


def commands(attempt, reward, *replies):
    """A rollout whose turns each have one id of prompt and two of reply."""
    turns = [
        Turn(
            parent=index - 1 if index else None,
            messages=(ASKED,),
            reply=Message(role="assistant", content=reply),
            prompt_ids=(attempt,),
            sampled_ids=(7, 8),
        )
        for index, reply in enumerate(replies)
    ]
    calls = [
        Call(turn=index, tool="bash", failed=False) for index, text in enumerate(replies) if "```" in text
    ]
    return Rollout(
        key=Key(task="t", attempt=attempt), turns=turns, calls=calls, stop="max_turns", reward=reward
    )


@pytest.mark.parametrize("loss", ["dppo", "grpo"])
@pytest.mark.parametrize(
    ("key", "flawed"), [("repeat_penalty", 1), ("malformed_penalty", 2), ("empty_penalty", 3)]
)
async def test_a_turns_penalty_changes_only_that_turns_advantage(loss, key, flawed):
    ls, pwd = "```bash\nls\n```", "```bash\npwd\n```"
    bad = (ls, ls, "No block.", "", pwd)
    mixed = [commands(0, 1, *bad), commands(1, 0, ls), commands(2, 0, ls, pwd)]
    flat = [commands(3, 0, *bad), commands(4, 0, ls, pwd)]

    async def weights(**penalties):
        settings, trainer = RlSettings(loss=loss, **penalties), Recording()
        groups = [
            group_of(
                group, penalties={each.key: turn_penalties(each, AgentSettings(), settings) for each in group}
            )
            for group in (mixed, flat)
        ]
        await learn(groups, settings, 1, 1, trainer)
        return trainer.weights

    before, after = await weights(), await weights(**{key: 0.25})
    penalty = [0.25 * (place // 3 == flawed and place % 3 > 0) for place in range(15)]
    assert set(before) == {0, 1, 2} and before[0][1] > 0
    assert after.pop(0) == pytest.approx(
        [old - cost for old, cost in zip(before.pop(0), penalty, strict=True)]
    )
    assert after.pop(3) == pytest.approx([-cost for cost in penalty])
    assert after == before


@pytest.mark.parametrize(("loss", "tokens"), [("dppo", 12), ("grpo", 12), ("prime", 6)])
async def test_only_primes_loss_leaves_tokens_without_advantage_out_of_its_count(loss, tokens):
    mixed = group_of([commands(0, 1, "a", "b"), commands(1, 0.5, "a"), commands(2, 0, "a")])
    flat = group_of([commands(3, 1, "a"), commands(4, 1, "a")])
    settings, trainer = RlSettings(loss=loss, flat_groups="keep"), Recording()
    await learn([mixed, flat], settings, 1, 1, trainer)
    assert trainer.tokens == tokens
    await learn([flat], settings, 1, 1, trainer)
    assert trainer.tokens == 4
