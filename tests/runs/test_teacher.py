"""Runs with a teacher, with tiny models in real sandboxes."""

import json
import re
import shutil
import weakref
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, ShellcampError, load_recipe
from shellcamp.engine import loading
from shellcamp.export.card import model_card
from shellcamp.factory.curriculum.generate import generate_tasks
from shellcamp.recipe.keys import flatten
from shellcamp.runs.plan import plan
from shellcamp.runs.smoke import cut_down
from shellcamp.train.trainer import LocalTrainer
from tests.support.chat_server import call
from tests.support.evaluation import HOST, stored
from tests.support.fake_vllm import FakeVllm
from tests.support.family_models import save_family_model
from tests.support.tasks import passes_if, write_task
from tests.support.tokens import TOKENIZER, trained
from tests.support.training import metrics, run, write_recipe

pytestmark = pytest.mark.heavy
HINT = "Here is a secret solution: {solution}"
DISTILL = {"rl": None, "distill.attempts": 3, "distill.per_task": 1, "tasks.limit": 2}


@pytest.fixture
def examples(monkeypatch):
    """All examples that reach the learner."""
    seen, step = [], LocalTrainer.step

    async def watched(self, batch, *arguments, **options):
        seen.extend(batch)
        return await step(self, batch, *arguments, **options)

    monkeypatch.setattr(LocalTrainer, "step", watched)
    return seen


@pytest.fixture
def networks(monkeypatch):
    """Weak references to the networks that were loaded, in order."""
    loaded, load = [], loading._load_base

    def watched(*arguments, **options):
        network = load(*arguments, **options)
        loaded.append(weakref.ref(network))
        return network

    monkeypatch.setattr(loading, "_load_base", watched)
    return loaded


def block(command):
    return {"content": f"```bash\n{command}\n```"}


def dropped(out="out"):
    reasons = json.loads(Path(out, "distill/data.json").read_text())["dropped"]
    return {reason: entry["count"] for reason, entry in reasons.items()}


def on_one_task(server, **overrides):
    write_task("one/a", instruction="Make done.", solve="touch done # hush")
    teacher = {"model": {"name": "big", "base_url": server.url}, "hint": HINT}
    return DISTILL | {"tasks.train": "one", "teacher": teacher, "model.context": 1024} | overrides


def test_a_chat_teachers_sound_turns_are_trained_and_its_hint_is_nowhere(guesser, server, examples):
    write_recipe(guesser, agent={"max_turns": 6})
    quoting = {"content": "Here is a SECRET solution.\n```bash\ntouch done\nsubmit\n```"}
    success = [block("false"), {"content": "Hm."}, block("ls"), block("ls"), block("touch done\nsubmit")]
    server.script = [block("submit"), quoting, *success]
    outcome = run(**on_one_task(server, **{"distill.attempts": 9, "eval.agent.max_turns": 1}))
    (example,) = examples
    assert (
        TOKENIZER.decode(trained(example)) == "```bash\nls\n```<|end|>```bash\ntouch done\nsubmit\n```<|end|>"
    )
    whole = TOKENIZER.decode(example.ids)
    assert "false" in whole and "Hm." in whole and not re.search("secret|hush", whole)
    assert len(server.requests) == 7 and dropped() == {"failed": 1, "quotes the hint": 1}
    for request in server.requests:  # The student has no tool calls, so the teacher is offered none.
        assert request["messages"][0]["content"].endswith("secret solution: touch done # hush")
        assert not request.get("tools")
    assert not [path for path in Path("out/distill/rollouts").iterdir() if "hush" in path.read_text()]
    card = model_card(outcome.checkpoint)
    assert (
        "successes of the teacher big with a hint" in card and server.url not in card and "secret" not in card
    )


def test_a_teacher_keeps_to_its_budget_over_all_starts_and_takes_turns_among_agents(tiny, server, examples):
    write_recipe(save_family_model(Path("student"), "qwen3", tiny("qwen3")))
    server.script = [
        call("touch done\nsubmit"),
        call("touch done; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    ]
    agents = {"a": {"system": "First."}, "b": {"name": "tmax", "system": "Second."}}
    keys = on_one_task(server, **{"distill.agents": agents, "distill.per_task": 2, "sampling.max_tokens": 4})
    with pytest.raises(ShellcampError, match=r"raise distill\.budget"):
        run(**keys | {"distill.budget": 100})
    assert not server.requests
    run(**keys | {"distill.budget": 5000})
    assert [request["messages"][0]["content"] for request in server.requests] == ["First.", "Second."]
    assert len(examples) == 2 and 0 < json.loads(Path("out/distill/budget.json").read_text())["spent"] < 5000
    with pytest.raises(InputError, match=r"teacher\.hint was"):
        run(**keys | {"distill.budget": 5000, "teacher.hint": "Another."})


@pytest.mark.parametrize("who", ["local", "vllm", "itself"])
def test_a_model_that_samples_ids_teaches_and_is_freed(guesser, tiny, who, examples, networks, request):
    write_recipe(guesser if who == "itself" else tiny("qwen3"), test=passes_if("true"))
    teacher = {"hint": "a"} if who == "itself" else {"model": {"name": str(guesser)}}
    if who == "vllm":
        server = FakeVllm(guesser)
        request.addfinalizer(server.kill)
        teacher["vllm"] = {"urls": [server.url]}
    run(**DISTILL | {"teacher": teacher, "distill.context_only": [], "distill.attempts": 20})
    for example in examples:
        prompt = TOKENIZER.decode(example.ids[: -len(trained(example))])
        assert re.fullmatch(r"<\|start\|>user\n(left|right)<\|end\|>\n<\|start\|>assistant\n", prompt)
    assert len(examples) == 2 and [network() for network in networks[1:]] == [None] * (who == "local")
    assert all(bool(each.turns[0].prompt_ids) == (who != "itself") for each in stored("out/distill"))


def test_on_policy_distillation_learns_from_equal_rewards_resumes_exactly_and_ends(guesser, tiny, networks):
    shutil.copytree(tiny("qwen3"), "teacher")
    rl = {"steps": 3, "group_size": 4, "kl": 0.1, "order": "signal", "flat_groups": "keep"}
    write_recipe(
        guesser,
        test=passes_if("false"),
        tasks={"limit": 2},
        sft={"demonstrations": 0, "data": "chat.jsonl", "epochs": 1, "learning_rate": 1e-2},
        teacher={"model": {"name": "./teacher"}},
        rl=rl | {"distill": {"steps": 2}},
    )
    chat = [{"role": "user", "content": "up"}, {"role": "assistant", "content": "```bash\ntouch e\n```"}]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat}))
    run("whole")
    assert len(networks) == 2 and networks[1]() is None
    whole = metrics("whole/rl")
    assert [(step["flat_groups"], "teacher_kl" in step) for step in whole] == [
        (0, True),
        (0, True),
        (2, False),
    ]
    assert abs(whole[0]["kl"]) < 1e-4 < abs(whole[1]["kl"]) and whole[0]["grad_norm"] > 0.1

    run(**{"rl.steps": 1})
    Path("teacher").rename("moved")
    with pytest.raises(InputError, match="no such folder"):  # This must not make the run forget its teacher.
        run(**{"rl.steps": 2})
    run(**{"rl.steps": 2, "teacher.model.name": "./moved"})
    shutil.copy(guesser / "model.safetensors", "moved")
    with pytest.raises(InputError, match=r"teacher\.model\.weights was"):
        run(**{"teacher.model.name": "./moved"})
    shutil.rmtree("moved")
    run(**{"teacher.model.name": "./moved"})
    for ours, theirs in zip(metrics("out/rl"), whole, strict=True):
        for name in ("kl", "teacher_kl", "loss", "sampled_tokens"):
            assert ours.get(name) == pytest.approx(theirs.get(name), abs=1e-3)


def test_a_run_can_be_named_as_a_model_and_as_a_teacher_that_is_later_deleted(guesser):
    write_recipe(guesser, tasks={"limit": 2}, rl={"steps": 1, "group_size": 2, "flat_groups": "keep"})
    checkpoint = str(run("first").checkpoint)
    for name in ("first", "first/rl"):
        assert load_recipe(None, {"model.name": name}).model.name == checkpoint
    assert (
        load_recipe(None, {"model.name": "first", "model.base_url": "http://127.0.0.1:1"}).model.name
        == "first"
    )
    taught = {"teacher.model.name": "first", "rl.distill.steps": 1}
    run(**taught)
    assert "teacher_kl" in metrics("out/rl")[0]
    run("first", **{"rl.steps": 2})
    assert load_recipe("recipe.toml", taught).teacher.model["name"] != checkpoint
    assert load_recipe("recipe.toml", taught, resuming="out").teacher.model["name"] == checkpoint
    shutil.rmtree("first")
    run(**taught | {"rl.steps": 2})
    assert len(metrics("out/rl")) == 2


def test_a_teacher_that_cannot_score_is_refused_before_any_rollout(guesser, tiny):
    write_recipe(guesser, rl={"distill": {}})
    other = save_family_model(Path("other"), "qwen3", tiny("qwen3"))
    on_vllm = {"model": {"name": str(guesser)}, "vllm": {"urls": ["http://127.0.0.1:1"]}}
    for teacher, message in (
        (None, r"\[rl.distill\] needs a teacher"),
        ({"model": {"name": str(other)}}, "has another tokenizer"),
        ({"model": {"name": "./nowhere"}}, r"teacher\.model\.name = './nowhere': no such folder"),
        ({"model": {"name": str(guesser), "context": 64}}, r"raise teacher\.model\.context"),
        ({"model": {"name": "big", "base_url": "http://127.0.0.1:1/v1"}}, "a chat server does not give"),
        (on_vllm, "a teacher on vLLM scores at 1"),
    ):
        with pytest.raises(InputError, match=message):
            run(teacher=teacher)
    for solution in Path("train").glob("*/solution"):
        shutil.rmtree(solution)
    with pytest.raises(InputError, match="wants a solution, which no training task has"):
        run(teacher={"hint": HINT})
    assert not Path("out/eval").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"teacher.hint": "Try."}, r"teacher\.hint.*needs \[distill\] or \[rl.distill\]"),
        ({"rl": {"distill": {}, "group_size": 1, "order": "signal"}}, "needs rewards to compare"),
        ({"distill": {}, "teacher": {}}, "no more than the student"),
        ({"distill": {}, "teacher.hint": "{solutoin}"}, "stands for nothing"),
        ({"distill": {}, "teacher.vllm": {}}, r"set teacher\.model\.name"),
        (
            {"distill": {}, "teacher.model": {"name": "a", "retries": 1}},
            r"the teacher to have model\.base_url",
        ),
        ({"distill": {}, "teacher.model.nmae": "a"}, "did you mean 'teacher.model.name'"),
        ({"distill.agents.a.options.parser_name": "xml"}, "an agent that reads it"),
        ({"rl.distill": {}, "rl.length_penalty": 0.1}, "a step that uses the task's reward"),
        ({"rl.distill": {}, "rl.unsubmitted": "zero"}, "a step that uses the task's reward"),
        ({"rl.distill": {}, "rl.tampered": "keep"}, "a step that uses the task's reward"),
        ({"rl.group_size": 1}, "no rewards to compare"),
    ],
)
def test_a_setting_that_could_not_act_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_recipe(None, keys)


def test_the_2b_recipe_fits_eight_gpus_and_its_smoke_form_keeps_every_stage():
    recipe = load_recipe("terminal-2b")
    found = plan(recipe)
    assert (found.gpus, found.warnings, found.stages) == (8, [], ["base", "distill", "rl"])
    small = cut_down(recipe)
    assert [small.rl.distills_at(step) for step in (1, 2)] == [True, False]
    assert {small.agent_for("terminal", phase).max_turns for phase in small.distill_phases} == {4}


@pytest.mark.slow
def test_the_2b_recipes_smoke_run_ends_with_smollm2(harbor_python, monkeypatch):
    monkeypatch.setenv("SHELLCAMP_HARBOR_PYTHON", str(harbor_python))
    generate_tasks("dev", count=1, split="dev")
    small = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "context": 2048},
        "teacher": {"model": {"name": "HuggingFaceTB/SmolLM2-360M-Instruct", "context": 2048}, "vllm": False},
        "vllm": False,
        "learner": {"ranks": 1, "micro_batch_tokens": 2048},
        "sampling": {"max_tokens": 96},
        "agent": {"max_turns": 1},
        "tasks": {"train": "", "held_out": "", "dev": "dev", "generate": {"train": 1}},
    }
    outcome = shellcamp.run(cut_down(load_recipe("terminal-2b", HOST | flatten(small))), "out")
    assert list(outcome.stages) == ["base", "distill", "rl"]
    assert ["teacher_kl" in step for step in metrics("out/rl")] == [True, False]
