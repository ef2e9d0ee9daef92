"""Rubrics: the preset on rollouts of real agents, the order of payment, bad settings, and training."""

import asyncio
import json
import random
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, Message, Rollout, Score, Turn
from shellcamp.core.records import Call, Key
from shellcamp.runs.plan import plan
from shellcamp.store.documents import read_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.train.groups import Group
from shellcamp.train.health import pass_rates_by_kind
from shellcamp.train.rewards import TrainingReward
from tests.support.chat_server import call
from tests.support.evaluation import HOST, stored, unused_out
from tests.support.tasks import BLANK_TASK, write_question, write_task
from tests.support.training import metrics, run, write_recipe

ATROPOS = {"reward.preset": "Atropos"}
PERFECT = {
    "correctness": 1,
    "format": 1,
    "final_answer": 1,
    "execution": 1,
    "efficiency": 1,
    "long_answer": 0,
}
FAKED = "Error: x\\nException: y\\nTraceback (most recent call last)\\nfinal_answer(1)"


def made(steps, reward=0, stop="submitted", **more):
    """A letter for each reply: `o` ran well, `x` failed, `-` held nothing to run, `s` only submits."""
    turns = [Turn(reply=Message(role="assistant", content=step), tokens=10) for step in steps]
    calls = [Call(turn=n, tool="bash", failed=step == "x") for n, step in enumerate(steps) if step in "ox"]
    submissions = [len(steps) - 1] if stop == "submitted" else []
    fields = {"turns": turns, "calls": calls, "submissions": submissions, "stop": stop, "reward": reward}
    return Rollout(key=Key(task="t"), **fields | more)


def pay(group, settings):
    reward = TrainingReward(shellcamp.load_recipe(None, settings), Path("judgements"))
    return [payment for _, payment in asyncio.run(reward(BLANK_TASK, group))]


def totals(group, settings=ATROPOS):
    return [payment.total for payment in pay(group, settings)]


def values(payment):
    return {name: part.value for name, part in payment.parts.items()}


def doubled(rollout):
    return 2 * rollout.reward


def turns(rollout, task):
    return len(rollout.turns) if task.name else None


def broken(rollout, task):
    return float("nan")


@pytest.fixture
def play(server):
    def play(tasks, agent, *script, **more):
        server.script = [each if isinstance(each, dict) else {"content": each} for each in script]
        model = {"model.name": "m", "model.base_url": server.url, "agent.name": agent}
        recipe = shellcamp.load_recipe(None, HOST | ATROPOS | model | more)
        out = unused_out()
        report = shellcamp.evaluate(tasks, recipe, out)
        (payment,) = shellcamp.training_rewards(tasks, recipe, out)
        return report, payment

    return play


@pytest.mark.heavy
@pytest.mark.parametrize(("agent", "submit"), [("bash", "submit"), ("tmax", "echo submit")])
def test_a_shell_agent_is_paid_by_exit_codes_and_not_by_text(play, agent, submit):
    script = [call(f"printf '{FAKED}'"), call("false"), "Thought: hm\nCode:", call(f"touch done\n{submit}")]
    _, payment = play(
        write_task("t"), agent, *script, **{"agent.submit": submit, "agent.max_format_errors": 2}
    )
    assert values(payment) == pytest.approx(PERFECT | {"format": 3 / 4, "execution": 2 / 3})
    assert payment.total == pytest.approx(0.5 + 0.2 * 3 / 4 + 0.1 + 0.1 * 2 / 3 + 0.1)


@pytest.mark.heavy
def test_the_code_agent_can_earn_everything_and_an_error_counts_once(play):
    def cells(*codes):
        return [f"Thought: go on.\n```python\n{code}\n```" for code in codes]

    tasks = write_question("42")
    _, payment = play(tasks, "code", *cells(f"print('{FAKED}')", "final_answer(42)"))
    assert (values(payment), payment.total) == (PERFECT, 1)
    _, payment = play(tasks, "code", *cells("1 / 0", "# final_answer(42)\n1"), **{"agent.max_turns": 2})
    assert values(payment) == PERFECT | {
        "correctness": 0,
        "final_answer": 0,
        "execution": 0.5,
        "efficiency": 0.5,
    }


@pytest.mark.heavy
def test_sub_calls_and_summaries_are_no_malformed_replies(play):
    script = ["```python\nprint(llm('Say 42.'))\n```", "42", "I asked.", "```python\nfinal_answer(42)\n```"]
    _, payment = play(
        write_question("42"), "code", *script, **{"agent.functions": ["llm"], "agent.compact_after": 20}
    )
    assert [turn.aside for turn in stored("out")[0].turns] == [False, True, True, False]
    assert values(payment) == PERFECT | {"format": 0.5}  # Without a thought.


def test_a_thought_is_paid_only_before_the_code_and_where_it_is_asked_for():
    def form(text, **agent):
        turns = [Turn(reply=Message(role="assistant", content=text))]
        return values(pay([made("o", turns=turns)], ATROPOS | {"agent": agent})[0])["format"]

    code = "```python\nx\n```"
    thought = [f"Thought: so.\n{code}", f"Hm.\n**Thought:**\nso\nCode:\n{code}"]
    none = [code, f"Thought:\nCode:\n{code}", f"{code}\nThought: so.", "```python\n# Thought: so\n```"]
    assert [form(text, name="code") for text in (*thought, *none)] == [1, 1, 0.5, 0.5, 0.5, 0.5]
    assert form(code, name="code", system="Write code.") == form(code, name="bash") == 1
    assert form(code, kinds={"terminal": {"name": "code", "system": "Begin with Thought:"}}) == 0.5


def test_a_reply_that_is_empty_or_cut_off_hands_nothing_in():
    for text, cut in (("", False), ("I will now", True)):
        turns = [Turn(reply=Message(role="assistant", content=text), truncated=cut)]
        assert totals([made("s", turns=turns)]) == [0]


@pytest.mark.heavy
def test_a_close_call_is_paid_but_does_not_pass_and_long_answers_cost(play):
    report, payment = play(write_question("possible"), "tools", "impossible")
    assert (report.passed, report.mean, payment.parts["correctness"].value) == (0, 0, 0.5)
    assert payment.total > 0.5
    for length, cost in ((2000, 0), (3500, 0.15), (9000, 0.3)):
        report, payment = play(write_question("a" * length), "tools", "a" * length)
        assert (report.mean, payment.total) == (1, pytest.approx(1 - cost))
    assert values(play(write_question("a"), "tools", " ")[1]) == dict.fromkeys(PERFECT, 0)


@pytest.mark.heavy
def test_a_tool_task_earns_everything_for_its_gold_calls(play):
    shellcamp.generate_tasks("made", count=1, kinds=["tools"])
    task = shellcamp.load_tasks("made")[0]
    gold = json.loads((task.path / "gold.json").read_text())
    calls = [{"tool_calls": [{"function": {"name": name, "arguments": json.dumps(a)}}]} for name, a in gold]
    assert values(play(task.path, "tools", *calls, "Done.")[1]) == PERFECT


def test_efficiency_follows_the_published_curve_in_replies():
    group = [made("o" * count, reward=1) for count in (1, 12, 13, 14, 16)]
    paid = pay(group, ATROPOS | {"agent.max_turns": 99, "agent.kinds.terminal.max_turns": 16})
    assert [payment.parts["efficiency"].value for payment in paid] == [1, 1, 0.75, 0.5, 0.5]


def test_giving_up_at_once_earns_less_than_any_well_formed_try():
    rng = random.Random(0)
    tries = ["".join(rng.choices("ox", k=rng.randint(1, 63))) + rng.choice("oxs") for _ in range(200)]
    assert totals([made("s"), made("o"), made("-s")]) == [0.3, 0.3, 0.2]
    assert 0.3 < min(totals([made(steps) for steps in tries])) <= max(totals(map(made, tries))) <= 0.5
    assert totals([made("o" * 64, stop="max_turns"), made("o", reward=1)]) == [0.35, 1]


def test_a_timeout_is_paid_and_only_an_error_is_left_out():
    group = [made("ox", stop="timeout"), made("o", reward=None, stop="error"), made("", stop="timeout")]
    assert totals(group) == [0.35, 0]


def test_the_total_has_a_floor_and_equal_sums_give_no_signal():
    long = made("-s", scores=[Score(name="answer_length", value=9000)])
    assert (totals([long]), totals([long], ATROPOS | {"reward.floor": -1})) == ([0], [-0.1])
    parts = {"task": 0.3, "format": 0.1, "final_answer": 0.2}
    assert totals([made("-", 1, "max_turns"), made("s")], {"reward.parts": parts}) == [0.3, 0.3]


def test_the_order_of_the_old_keys_and_the_rubric():
    own = {"weight": -0.25, "function": f"{__name__}:turns"}
    settings = {"reward.parts": {"Turns": own}, "rl.reward": f"{__name__}:doubled", "rl.length_penalty": 0.3}
    group = [made("os", 1), made("s"), made("os", 1, tampering=["conftest.py"])]
    assert totals(group, settings) == pytest.approx([2 - 0.5 - 0.1, -0.25 - 0.05, -0.5 - 0.1])
    group = [made("os", 1, tampering=["conftest.py"]), made("oo", 1, "max_turns"), made("os", 1)]
    assert totals(group, ATROPOS | {"rl.unsubmitted": "zero"}) == [0, 0, 1]
    assert [rollout.verifier_reward for rollout in group] == [1, 1, 1]


JUDGE = {"model": "j", "base_url": "http://127.0.0.1:9/v1"}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"preset": "atropo"}, "reward.preset = 'atropo'"),
        ({"parts": {"formt": 1}}, "reward.parts.formt .* did you mean 'format'"),
        ({"parts": {"format": "much"}}, "reward.parts.format.weight = 'much'"),
        ({"parts": {"format": float("inf")}}, "finite"),
        ({"parts": {"format": 1, "Format": 2}}, "letter case"),
        ({"parts": {"task": 0}}, "every weight is 0"),
        ({"parts": {"mine:part": 1}}, "give it a name"),
        ({"parts": {"a": {"weight": 1, "function": "nowhere:part"}}}, "a.function .* cannot be loaded"),
        ({"parts": {"a": {"weight": 1, "function": f"{__name__}:doubled"}}}, r"\(rollout, task\)"),
        ({"parts": {"a": {"weight": 1, "functon": "x:y"}}}, "did you mean 'reward.parts.a.function'"),
        ({"judge": {"model": "j"}}, "reward.judge.base_url is required"),
        ({"judge": {"modle": "j"}}, "did you mean 'reward.judge.model'"),
        ("atropos", "reward = 'atropos': must be a table"),
        ({"judge": JUDGE | {"base_url": "localhost"}}, "reward.judge: base URL 'localhost'"),
        ({"judge": JUDGE | {"alpha": -1}}, "reward.judge.alpha = -1"),
        ({"judge": JUDGE | {"behaviours": {"tidy": " "}}}, "reward.judge.behaviours.tidy"),
        ({"judge": JUDGE | {"behaviours": {}}}, "name a behaviour"),
    ],
)
def test_a_bad_table_is_refused_before_anything_runs(reward, message):
    for start in (plan, lambda recipe: shellcamp.run(recipe, "out")):
        with pytest.raises(InputError, match=message):
            start(shellcamp.load_recipe("quickstart", {"reward": reward}))
    assert not any(Path().iterdir())


def test_a_part_that_fails_is_named():
    with pytest.raises(
        InputError, match=rf"reward\.parts\.a = '{__name__}:broken' failed on t: .*not finite"
    ):
        pay([made("s")], {"reward.parts.a": {"weight": 1, "function": f"{__name__}:broken"}})


def test_pass_rates_are_logged_by_kind_only_in_a_mix():
    groups = [
        Group([made("s", 1), made("s"), made("s", None)], (), "tools"),
        Group([made("s")], (), "question"),
    ]
    rates = pass_rates_by_kind(groups, ["question", "terminal", "tools"])
    assert rates == {"pass_rate/question": 0, "pass_rate/tools": 0.5}
    assert pass_rates_by_kind(groups[:1], ["tools"]) == {}


@pytest.mark.heavy
def test_training_pays_logs_stores_and_resumes(guesser, server):
    server.script = [{"content": "I would rather not."}]
    judge = {"model": "j", "base_url": server.url.replace("//", "//me:secret@"), "alpha": 1}
    reward = {"preset": "atropos", "judge": judge}
    write_recipe(guesser, rl={"steps": 1, "groups": 1}, tasks={"limit": 2}, reward=reward)
    outcome = run()
    (step,), store = metrics("out/rl"), RolloutStore(Path("out/rl/rollouts"))
    payments = [shellcamp.Payment(**read_document(store.payment(rollout.key))) for rollout in store]
    assert step["reward"] == pytest.approx(sum(each.total for each in payments) / len(payments))
    assert step["reward"] > step["part/correctness"] == step["pass_rate"] and step["part/format"] > 0
    assert step["judge/failures"] == step["rollouts"] and step["judge/tokens"] > 0
    assert {rollout.reward for rollout in (*store, *outcome.stages["rl"].rollouts)} <= {0, 1}
    assert "secret" not in Path("out/run.json").read_text()
    with pytest.raises(InputError, match=r"reward\.judge\.alpha was 1"):
        run(**{"reward.judge.alpha": 0})
    # As if the run had been killed before its first checkpoint.
    asked = len(server.requests)
    outcome.checkpoint.rename("checkpoint")
    Path("out/eval/rl").rename("evaluation")
    run(**{"reward.judge.base_url": server.url})
    assert len(server.requests) == asked and metrics("out/rl")[0]["reward"] == step["reward"]
