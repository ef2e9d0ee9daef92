"""The SFT and self-distillation stages, with tiny models in real sandboxes."""

import asyncio
import json
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import shellcamp
from shellcamp import InputError, ShellcampError
from shellcamp.core.protocols import no_progress
from shellcamp.core.records import Call
from shellcamp.core.seeds import derive_seed
from shellcamp.engine.chat import load_chat
from shellcamp.export.export import export
from shellcamp.rollout.runner import Runner
from shellcamp.runs.supervised import distill_stage, sft_stage
from shellcamp.runs.task_sets import TaskSets, check_sft_data
from shellcamp.store.checkpoints import StageStore
from shellcamp.tasks.discover import load_tasks
from shellcamp.tasks.held_out import HeldOutIndex
from shellcamp.tasks.selection import interleave
from shellcamp.train.examples import to_examples
from shellcamp.train.local_policy import follow_locally
from shellcamp.train.order import WeightedSet
from shellcamp.train.trainer import open_trainer
from tests.support.chat_server import call
from tests.support.evaluation import HOST, evaluate, stored
from tests.support.family_models import family_tokenizer, save_family_model
from tests.support.files import write_jsonl
from tests.support.tasks import passes_if, write_task
from tests.support.tokens import trained
from tests.support.training import metrics

pytestmark = pytest.mark.heavy


class Interrupted(Exception):
    pass


class Watched:
    """A real trainer, whose batches are kept. It can be stopped, or made to diverge."""

    def __init__(self, trainer, stop_after, skip_after):
        self.trainer, self.stop_after, self.skip_after, self.batches = trainer, stop_after, skip_after, []

    def __getattr__(self, name):
        return getattr(self.trainer, name)

    async def step(self, examples, loss, **options):
        if len(self.batches) == self.stop_after:
            raise Interrupted
        self.batches.append(examples)
        if self.skip_after is not None and len(self.batches) > self.skip_after:
            options["temperature"] = float("nan")
        return await self.trainer.step(examples, loss, **options)


def task_sets():
    train, held_out = (load_tasks(name) if Path(name).exists() else [] for name in ("train", "held_out"))
    return TaskSets([WeightedSet(train, 1)], [], held_out, [], 0, protected=[HeldOutIndex(held_out, train)])


def run(model, out="out", *, stop_after=None, skip_after=None, sets=None, **sections):
    """The batches of the one stage in `sections`, and log-probs that tell its weights."""
    name, stage = ("sft", sft_stage) if "sft" in sections else ("distill", distill_stage)
    usual = {"model.name": str(model), "model.device": "cpu", "agent.system": "", "agent.max_turns": 1}
    recipe = shellcamp.load_recipe(None, HOST | usual | {"sampling.max_tokens": 16} | sections)

    async def work(runner):
        async with (
            open_trainer(recipe, Path("logs")) as real,
            follow_locally(recipe, real, Path("weights")) as policy,
        ):
            await policy.update(0)
            trainer, store = Watched(real, stop_after, skip_after), StageStore(Path(out, name))
            await stage(
                recipe,
                sets or task_sets(),
                runner,
                load_chat(recipe.model),
                trainer,
                policy,
                store,
                no_progress,
            )
            return trainer.batches, await real.logprobs(range(5, 20))

    with closing(Runner(recipe)) as runner:
        return asyncio.run(work(runner))


def write_rows(*questions, name="data.jsonl"):
    rows = ([{"role": "user", "content": q}, {"role": "assistant", "content": q[::-1]}] for q in questions)
    write_jsonl(name, *({"messages": row} for row in rows))


def curve(stage):
    return [(line["step"], line["learning_rate"], line["loss"]) for line in metrics(stage)]


def counts(stage, fate="dropped"):
    return {
        why: each["count"] for why, each in json.loads(Path(stage, "data.json").read_text())[fate].items()
    }


SFT = {"data": "data.jsonl", "batch": 2, "checkpoint_every": 2, "schedule": "linear", "warmup": 2}


def test_sft_resumes_exactly_within_an_epoch_and_only_on_the_same_data(tiny):
    write_rows(*(f"left {n}" for n in range(9)))
    batches, weights = run(tiny(), "whole", sft=SFT)
    with pytest.raises(Interrupted):
        run(tiny(), sft=SFT, stop_after=3)
    Path("data.jsonl").rename("moved.jsonl")
    write_rows(*(f"right {n}" for n in range(9)))
    with pytest.raises(InputError, match="step-000002: the data has changed"):
        run(tiny(), sft=SFT)
    rest, resumed = run(tiny(), sft=SFT | {"data": "moved.jsonl"})
    assert rest == batches[2:] and resumed == pytest.approx(weights, abs=1e-5)
    for ours, theirs in zip(curve("out/sft"), curve("whole/sft"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
    rates = [rate / 5e-4 for _, rate, _ in curve("out/sft")]
    assert rates == pytest.approx([0.5, 1, *(n / 8 for n in range(8, 0, -1))])
    Path("data.jsonl").unlink()
    assert run(tiny(), sft=SFT) == ([], pytest.approx(resumed, abs=1e-6))


def test_steps_that_stay_skipped_stop_the_stage_at_a_good_checkpoint(tiny):
    write_rows(*(f"left {n}" for n in range(12)))
    with pytest.raises(ShellcampError, match=r"stopped at step 5 .* the gradient was not finite"):
        run(tiny(), sft=SFT, skip_after=2)
    assert StageStore(Path("out/sft")).latest().name == "step-000002"


def test_losses_are_warned_of_and_stored_and_nothing_to_train_on_is_refused(tiny, caplog):
    write_rows("left", "x" * 200)
    Path("data.jsonl").write_text(Path("data.jsonl").read_text() + '{"messages\n')
    batches, _ = run(tiny(), sft=SFT, **{"model.context": 64})
    assert [len(batch) for batch in batches] == [1, 1]
    assert counts("out/sft") == {"no reply fits model.context": 1, "cannot be read": 1}
    assert "sft dropped 1 of 3: cannot be read (data.jsonl:3: not valid JSON" in caplog.text
    with pytest.raises(InputError, match=r"nothing to train on.*2 of 3: no reply fits model.context"):
        run(tiny(), "other", sft=SFT, **{"model.context": 4})


def check(**sft):
    return check_sft_data(shellcamp.load_recipe(None, {"sft": sft}).sft, task_sets())


def test_data_can_be_checked_without_a_model(tiny):
    Path("set").mkdir()
    Path("set/dataset_info.json").write_text('{"features": {}}')
    with pytest.raises(InputError, match="set holds no rows"):
        check(data="set")
    write_rows("a", "b", "c", name="set/train.JSONL")
    assert check(data="set") == {"usable": 3, "read": 3, "dropped": {}, "changed": {}}
    assert [len(batch) for batch in run(tiny(), sft={"data": "set", "max_examples": 2})[0]] == [2, 2]
    with pytest.raises(InputError, match=r"sft.data = 'nowhere': no such file"):
        check(data=["set", "nowhere"])
    with pytest.raises(InputError, match=r"nothing to train on; set sft\.data"):
        check(demonstrations=0)


def test_solutions_come_in_an_order_that_the_seed_alone_gives(tiny):
    for name in "abcde":
        write_task(f"train/{name}", instruction=name, solve=f"touch {name} done" if name != "e" else "true")
    batches, _ = run(tiny(), sft={"demonstrations": 6, "batch": 3})
    rollouts = {each.key.task: each for each in stored("out/sft") if each.passed}
    order = [task.name for task in interleave(load_tasks("train"), derive_seed(0, "sft"))]
    examples = [example for name in order if name in rollouts for example in to_examples(rollouts[name], 1)]
    shuffled = [random.Random(derive_seed(0, "sft", epoch)).sample(examples, 4) for epoch in (0, 1)]
    assert batches == [part for epoch in shuffled for part in (epoch[:3], epoch[3:])]
    assert counts("out/sft") == {
        "the solution failed or erred": 1,
        "no further training task has a solution": 1,
    }


def test_solutions_that_all_overrun_the_context_say_so(tiny):
    write_task("train/a", instruction="a", solve="touch done")
    with pytest.raises(ShellcampError, match=r"fit to train on; raise model\.context"):
        run(tiny(), sft={"demonstrations": 1}, **{"model.context": 4})


@pytest.fixture
def teacher(server):
    """A chat server's rollouts: one that passes, and one that fails."""
    write_task("solved/a", instruction="Create done, " + "and take your time over it. " * 4)
    write_task("solved/b", instruction="Create other.", test=passes_if("[ -f other ]"))
    server.script = [call("touch done\nsubmit") | {"reasoning_content": "A file will do."}]
    evaluate("solved", "bash", "teacher", model__name="big", model__base_url=server.url)


def test_a_teachers_rollouts_are_rendered_for_the_student(teacher, tiny):
    student = save_family_model(Path("student"), "qwen3", tiny("qwen3"))
    ((example,),), _ = run(student, sft={"data": "teacher", "epochs": 1})
    decode = family_tokenizer("qwen3").decode
    assert decode(trained(example)).startswith(
        '<think>\nA file will do.\n</think>\n\n<tool_call>\n{"name": "bash"'
    )
    assert "<tools>" in decode(list(example.ids)) and counts("out/sft") == {"scored below sft.min_reward": 1}
    assert check(data="teacher", min_reward=0)["usable"] == 2
    assert export(Path("teacher"), "atif", Path("atif")).trajectories == 2
    assert run(student, "again", sft={"data": "atif", "epochs": 1})[0] == [[example]]
    with pytest.raises(InputError, match="uses tools, which the model's template lacks"):
        run(tiny(), "plain", sft={"data": "teacher"})


def test_attempts_at_held_out_tasks_are_left_out(teacher):
    def held_out_attempts():
        return check(data="teacher")["dropped"].get("is an attempt at a held-out task", {}).get("first")

    shutil.copytree("solved/b", "held_out/renamed")
    (place,) = held_out_attempts()
    assert place.startswith("teacher/rollouts/b.") and place.endswith("at 'renamed'")
    Path("held_out/renamed/tests/new").touch()
    assert held_out_attempts() == [place]
    shutil.copytree("solved/b", "train/b")  # The same words on other files are another task.
    assert held_out_attempts() is None
    shutil.copytree("solved/a", "held_out/long")
    write_rows(f"Your task:\n{Path('solved/a/instruction.md').read_text().upper()}\nBe quick.")
    with pytest.raises(InputError, match=r"held-out task \(data\.jsonl:1 at 'long'"):
        check(data="data.jsonl")


def test_distillation_trains_on_its_own_clean_successes(guesser):
    write_task("train/any", instruction="left", test=passes_if("true"))
    write_task("train/never", instruction="right", test=passes_if("false"))
    settings = {"attempts": 10, "per_task": 2, "batch": 1, "checkpoint_every": 1}
    with pytest.raises(Interrupted):
        run(guesser, distill=settings, stop_after=0)
    store = StageStore(Path("out/distill")).rollouts
    first, *others = [each for each in store if each.passed]
    store.put(first.model_copy(update={"tampering": ("replaced pytest",)}))
    with pytest.raises(Interrupted):
        run(guesser, distill=settings, stop_after=1)
    files = {path: path.stat().st_mtime_ns for path in Path("out/distill/rollouts").iterdir()}
    ((example,),), _ = run(guesser, distill=settings)
    assert len(files) == 20 and all(path.stat().st_mtime_ns == time for path, time in files.items())
    assert tuple(trained(example)) in list(dict.fromkeys(each.turns[0].sampled_ids for each in others))[:2]
    dropped = counts("out/distill")
    assert (dropped.pop("failed"), dropped.pop("tampered with the tests"), sum(dropped.values())) == (
        10,
        1,
        7,
    )
    assert set(dropped) == {"repeats another success", "is beyond distill.per_task"}
    assert [step for step, _, _ in curve("out/distill")] == [1, 2]
    shutil.rmtree("train/any")
    with pytest.raises(ShellcampError, match=r"no success to train on.*2 of 2: failed"):
        run(guesser, "other", distill={"attempts": 2})


@pytest.mark.parametrize("begun", [False, True], ids=["new", "begun by 0.1.0"])
def test_distillation_leaves_out_cut_replies_unless_it_has_begun_with_them(guesser, begun, monkeypatch):
    write_task("train/any", instruction="left", test=passes_if("true"))
    settings = {"attempts": 1, "epochs": 2, "batch": 1, "checkpoint_every": 1}
    with pytest.raises(Interrupted):
        run(guesser, distill=settings, stop_after=0)
    (rollout,) = store = StageStore(Path("out/distill")).rollouts
    good = rollout.turns[0]
    cut = good.model_copy(update={"truncated": True})
    turns = (cut, good.model_copy(update={"parent": 0}))
    calls = (Call(turn=1, tool="bash", failed=False),)
    store.put(rollout.model_copy(update={"turns": turns, "calls": calls, "submissions": ()}))
    if begun:
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr("shellcamp.train.distill.DistillAttempts._context_only", lambda *_: set())
            run(guesser, distill=settings, stop_after=1)
    (*_, (example,)), _ = run(guesser, distill=settings)
    assert tuple(trained(example)) == good.sampled_ids * (2 if begun else 1)


def test_distillation_stops_when_most_rollouts_err_and_then_tries_them_again(guesser):
    for name, test in (("a", passes_if("true")), ("b", "true"), ("c", "true")):
        write_task(f"train/{name}", instruction="left", test=test)
    with pytest.raises(ShellcampError, match=r"ended in errors.*2 of 3: has no score"):
        run(guesser, distill={"attempts": 1}, **{"rollout.retries": 0})
    write_task("train/b", instruction="left", test=passes_if("true"))
    (batch,), _ = run(guesser, distill={"attempts": 1}, **{"rollout.retries": 0})
    assert len(batch) == 2


def mixed_sets(*weights):
    """Return a set of six tasks and one of three. Without weights, they are given as a single set."""
    for name in ("a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1", "b2"):
        write_task(f"{name[0]}/{name}", instruction=name)
    first, second = load_tasks("a"), load_tasks("b")
    mix = map(WeightedSet, (first, second), weights) if weights else [WeightedSet(first + second)]
    return TaskSets(list(mix), [], [], [], 0)


@pytest.mark.parametrize(("count", "shown"), [(4, "abbb"), (6, "aaabbb")])
def test_the_weights_share_out_the_demonstrations_until_a_set_runs_out(tiny, count, shown):
    run(tiny(), sets=mixed_sets(1, 3), sft={"demonstrations": count})
    assert "".join(rollout.key.task[0] for rollout in stored("out/sft")) == shown


@pytest.mark.parametrize("begun_with", [(), (1, 3)], ids=["without weights", "with them"])
def test_a_stage_resumes_with_the_demonstrations_that_it_began_with(tiny, begun_with):
    sft = {"demonstrations": 4, "batch": 2, "checkpoint_every": 1}
    batches, _ = run(tiny(), "whole", sets=mixed_sets(*begun_with), sft=sft)
    with pytest.raises(Interrupted):
        run(tiny(), sets=mixed_sets(*begun_with), stop_after=1, sft=sft)
    assert run(tiny(), sets=mixed_sets(1, 3), sft=sft)[0] == batches[1:]
