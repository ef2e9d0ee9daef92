"""TRL's real trainers: GRPO on our tasks, and SFT and DPO on our exports."""

import asyncio
import inspect
import json
from itertools import product
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from transformers.utils import get_json_schema
from trl.chat_template_utils import qwen2_5_chat_template

from shellcamp import InputError, Tool, TrlTasks, load_recipe, load_tasks
from shellcamp.bridges.trl.tool_methods import as_method
from shellcamp.export import files
from shellcamp.export.export import export
from tests.support.evaluation import HOST
from tests.support.processes import running
from tests.support.rollouts import ADD, BASH, calling, store, turn
from tests.support.served import serving
from tests.support.shop import GOLD, write_tool_task
from tests.support.tasks import passes_if, write_task
from tests.support.tiny_models import make_tokenizer

pytestmark = pytest.mark.heavy

QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
QUIET |= {"output_dir": "trl", "logging_steps": 1}


def tool_model(*words):
    """A tiny model with a template that TRL knows. Each of `words` is one token."""
    tokenizer = make_tokenizer(qwen2_5_chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|end|>"})
    tokenizer.add_tokens(["<|im_start|>", *words])
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    network = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape))
    network.save_pretrained("model")
    return str(Path("model").resolve()), tokenizer


def call_text(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def recipe():
    return load_recipe(None, HOST | {"rollout.retries": 0})


def test_grpo_takes_steps_on_every_kind_of_task():
    """The model is biased to draw one of two replies: the calls that solve each task, or an idle one."""
    Path("q.csv").write_text("question,answer\nWhat is 6 times 7?,42\n")
    found = [*load_tasks(write_task("t")), *load_tasks(write_tool_task()), *load_tasks("q.csv")]
    calls = [call_text("bash", command="touch done; sleep 86411 &"), call_text("final_answer", answer="42")]
    calls.append(call_text(GOLD[0][0], **GOLD[0][1]))
    replies = ["\n".join(calls), call_text("bash", command="true")]
    model, tokenizer = tool_model(*replies)
    ids = tokenizer.convert_tokens_to_ids(replies)
    bias = [[[each], 30.0] for each in ids] + [[[each, tokenizer.eos_token_id], 90.0] for each in ids]
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "max_tool_calling_iterations": 1}
    sizes["max_completion_length"] = 512
    config = trl.GRPOConfig(max_steps=2, generation_kwargs={"sequence_bias": bias}, **sizes, **QUIET)
    seen = []
    with TrlTasks(found, recipe()) as tasks:

        def reward(task, prompts, completions, **more):
            rewards = tasks.reward(completions=completions, **more)
            seen.extend(zip(task, prompts, completions, rewards, strict=True))
            assert not running("sleep 8641[1]")
            return rewards

        parts = {"train_dataset": tasks.dataset, "environment_factory": tasks.environment_factory}
        trainer = trl.GRPOTrainer(model, reward, config, processing_class=tokenizer, **parts)
        trainer.train()
    instructions = {task.name: task.instruction for task in found}
    for name, prompt, completion, paid in seen:
        assert instructions[name] in prompt[-1]["content"]
        assert paid == (len(completion[0]["tool_calls"]) == 3)
    assert {(name, paid) for name, _, _, paid in seen} == set(product(instructions, (0, 1)))
    assert [step["grad_norm"] > 0 for step in trainer.state.log_history[:2]] == [True, True]


def started(tasks, name):
    """As TRL does it: an environment, and its tools by name."""
    (row,) = (row for row in tasks.dataset if row["task"] == name)
    environment = tasks.environment_factory[row.pop("environment")]()
    environment.reset(**row)
    members = inspect.getmembers(environment, inspect.ismethod)
    return environment, {each.__name__: each for key, each in members if key != "reset" and key[0] != "_"}


async def test_no_verdict_steps_order_and_closing(caplog):
    write_task("set/silent", test="true")
    write_task("set/refused", config={"environment": {"env": {"A": "${NOT_ALLOWED}"}}})
    parts = {"instruction.md": None, "tests/test.sh": None}
    for step in ("a", "b"):
        parts |= {
            f"steps/{step}/instruction.md": f"Make {step}.",
            f"steps/{step}/tests/test.sh": passes_if(f"[ -f {step} ]"),
        }
    write_task("set/steps", solve=None, files=parts, config={"steps": [{"name": "a"}, {"name": "b"}]})
    with TrlTasks("set", recipe()) as tasks:
        assert list(tasks.dataset["task"]) == ["silent", "steps"] and "NOT_ALLOWED" in caplog.text
        (silent, _), (steps, tools) = started(tasks, "silent"), started(tasks, "steps")
        assert list(tools) == ["bash"]
        commands = ("sleep 0.1; touch a\nsubmit", "ls")
        first, second = await asyncio.gather(*(tools["bash"](command=each) for each in commands))
        assert first.endswith("Make b.") and second == "a"
        assert tasks.reward(environments=[silent, steps], completions=[[], []]) == [None, 0.5]
        await started(tasks, "silent")[1]["bash"](command="sleep 86412 &")
        assert running("sleep 8641[2]")
    assert not running("sleep 8641[2]")
    with pytest.raises(InputError, match="no task can run"):
        TrlTasks("set/refused", recipe())


async def test_submit_hands_in_the_answer_of_a_terminal_task():
    write_task("t", test=passes_if('[ "$SHELLCAMP_ANSWER" = 42 ]'), config={"shellcamp": {"answer": True}})
    with TrlTasks("t", recipe()) as tasks:
        episodes = []
        for command in ("echo 42\nsubmit", "submit $((6 * 7))", "echo 42\nsubmit 41"):
            episode, tools = started(tasks, "t")
            await tools["bash"](command=command)
            episodes.append(episode)
        assert tasks.reward(environments=episodes, completions=[[]] * 3) == [1, 1, 0]


async def test_tampering_scores_zero_and_a_last_reply_is_an_answer():
    Path("q.csv").write_text("question,answer\nWhat is 6 times 7?,42\n")
    test = "python3 -m pytest --version\n" + passes_if("[ -f done ]")
    found = [*load_tasks(write_task("t", test=test)), *load_tasks("q.csv")]
    with TrlTasks(found, recipe()) as tasks:
        (honest, shell), (cheat, other), (asked, tools) = (started(tasks, found[n].name) for n in (0, 0, 1))
        await asyncio.gather(
            shell["bash"](command="touch done"), other["bash"](command="touch done pytest.py")
        )
        assert list(tools) == ["python", "final_answer"]
        said = [[{"role": "assistant", "content": "42"}]] * 3
        assert tasks.reward(environments=[honest, cheat, asked], completions=said) == [1, 0, 1]


@pytest.mark.slow
async def test_an_openenv_server_gives_its_training_seeds(openenv_url):
    with TrlTasks(
        f"{openenv_url}/guess", load_recipe(None, {"tasks.openenv": {"train": "3-4", "held_out": 7}})
    ) as tasks:
        assert list(tasks.dataset["task"]) == ["Guess/3", "Guess/4"]
        (won, tools), (idle, _) = started(tasks, "Guess/3"), started(tasks, "Guess/4")
        assert (await tools["step"](text="3")).endswith("The task is over.")
        assert tasks.reward(environments=[won, idle], completions=[[], []]) == [1, 0]


@pytest.mark.slow
async def test_breaking_an_episode_off_is_a_zero_and_too_few_seats_a_message(openenv_url):
    table = {"tasks.openenv": {"train": 3, "wait": 2}}
    with TrlTasks(f"{openenv_url}/small", load_recipe(None, table)) as tasks:
        rude, tools = started(tasks, "Guess/3")
        with pytest.raises(InputError, match="a seat for each completion"):
            started(tasks, "Guess/3")
        await tools["step"](text="rude")
        assert tasks.reward(environments=[rude], completions=[[]]) == [0]


@pytest.mark.slow
def test_served_tasks_of_one_family_keep_their_own_tools():
    write_task("set/t", config={"metadata": {"family": "f"}})
    Path("set/questions.jsonl").write_text('{"task_id": "q", "family": "f", "question": "?", "answer": "a"}')
    with serving("set") as served, TrlTasks(served.url) as tasks:
        assert [list(started(tasks, name)[1]) for name in "tq"] == [["bash"], ["python", "final_answer"]]


async def test_any_schema_becomes_a_method():
    properties = {
        "from": {"type": "string", "enum": ["a", "b"], "description": "Returns: x\ny: (choices: no)"},
        "a-b": {"type": "array", "items": {"type": "integer"}},
        "self": {"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}], "default": None},
        "tags": {"type": ["array", "null"], "items": {"type": "string"}},
    }
    tool = Tool(name="reset", description="", parameters={"properties": properties, "required": ["from"]})

    async def call(_, name, arguments):
        return name, arguments

    method = type("E", (), {"tool": as_method(tool, call)})().tool
    schema = get_json_schema(method)["function"]
    first, second, third, tags = schema["parameters"]["properties"].values()
    assert (schema["name"], schema["parameters"]["required"]) == ("reset", ["from_"])
    assert (first["enum"], second["items"]) == (["a", "b"], {"type": "integer"}) and "$ref" in third[
        "description"
    ]
    assert tags["items"] == {"type": "string"}
    assert await method(from_="a", arg_a_b=[1], self=2) == ("reset", {"from": "a", "a-b": [1], "self": 2})


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("sft", "rows.parquet"),
        ("dpo", "rows.jsonl"),
        pytest.param("sft", "rows.jsonl", marks=pytest.mark.slow),
        pytest.param("dpo", "rows.parquet", marks=pytest.mark.slow),
    ],
)
def test_trainers_load_exports_as_they_are(format, name, monkeypatch):
    """The tasks with tools come after the chunk from which `datasets` takes its types."""
    monkeypatch.setattr(files, "_HEAD_BYTES", 1000)
    for index in range(80):
        store([(1, [turn("yes " * 30)]), (0, "no")], task=f"plain-{index}")
    store([(1, calling(BASH, {"command": "ls"})), (0, calling(BASH, {"command": "1"}))], task="x")
    store([(1, calling(ADD, {"n": 1, "m": None})), (0, calling(ADD, {"n": "1"}))], task="y")
    export("out", format, name)
    options = {"path": "json", "chunksize": 8000} if name == "rows.jsonl" else {"path": "parquet"}
    data = datasets.load_dataset(data_files=name, split="train", cache_dir="cache", **options)
    model, tokenizer = tool_model()
    kind, config = (trl.SFTTrainer, trl.SFTConfig) if format == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    config = config(max_steps=1, per_device_train_batch_size=1, **QUIET)
    trainer = kind(model, args=config, train_dataset=data, processing_class=tokenizer)
    assert trainer.train().training_loss > 0 and len(trainer.train_dataset) == 82
    rows = {row["task"]: row for row in trainer.train_dataset}
    for task, tool, arguments in (("x", BASH, {"command": "ls"}), ("y", ADD, {"n": 1, "m": None})):
        row = rows[task]
        text = tokenizer.decode(
            row["input_ids"] if format == "sft" else row["prompt_ids"] + row["chosen_ids"]
        )
        assert call_text(tool.name, **arguments) in text
        assert f"<tools>\n{json.dumps({'type': 'function', 'function': tool.model_dump()})}\n</tools>" in text
