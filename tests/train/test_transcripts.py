"""Conversations become the ids that a rollout would have."""

import json

import pytest

from shellcamp import Rollout
from shellcamp.core.records import Key
from shellcamp.core.tally import Tally
from shellcamp.environments.terminal.environment import BASH
from shellcamp.formats.atif import trajectory
from shellcamp.formats.conversations import Conversation, Origin, from_rollout
from shellcamp.models.rendering.template import TemplateRenderer
from shellcamp.models.wire import message_to_wire, tool_to_wire
from shellcamp.store.runs import Manifest
from shellcamp.train.transcripts import transcribe
from tests.support.chat_rows import DONE, MESSAGES, read, with_reply
from tests.support.family_models import family_tokenizer, renderer_for, roll_out, script, written
from tests.support.messages import calling, user
from tests.support.tiny_models import make_tokenizer
from tests.support.tokens import examples_of, trained

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    "text",
    [
        'So.<tool_call>\n{"name": "bash", "argu',
        "<tool_call>\n<function=bash>\n<parameter=command>\nls\n</function>\n</tool_call>",
    ],
)
def test_an_unclosed_call_in_a_replys_text_is_not_trained(text):
    (found,), qwen = read(json.dumps(with_reply(content=text))), renderer_for("qwen3")
    (example,), told = outcome(qwen, found.messages)
    assert trained(example) == written(qwen, [DONE])[0] and "malformed" in told


@pytest.mark.parametrize("keep", [True, False], ids=["keeps thinking", "strips it"])
@pytest.mark.parametrize("thinking", [True, False], ids=["thinking", "not thinking"])
@pytest.mark.parametrize("family", ["auto", "template"])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "llama3_2"])
async def test_sft_ids_equal_a_rollouts_from_every_source(template, family, thinking, keep):
    renderer = renderer_for(template, family=family, thinking=thinking, keep_thinking=keep)
    first, second, last = written(renderer, script(template, thinking))
    model, messages, _ = await roll_out(renderer, first, last, second)
    rollout = Rollout(key=Key(task="t"), turns=model.turns, stop="submitted", reward=1)
    row = {"messages": [message_to_wire(each) for each in messages], "tools": [tool_to_wire(BASH)]}
    atif = trajectory(rollout, Manifest(kind="eval", settings={}), "id", user_messages_are_output=False)
    expected = sorted((each.ids, each.weights) for each in examples_of(model))
    assert BASH.description in family_tokenizer(template).decode(list(expected[0][0]))
    for source in (read(json.dumps(row)), read(json.dumps(atif)), from_rollout(rollout, Origin("t"))):
        tally = Tally()
        examples = [example for each in source for example in transcribe(each, renderer, 9999, tally)]
        assert sorted((each.ids, each.weights) for each in examples) == expected
        assert not tally.lines()


async def test_a_teacher_that_strips_its_thinking_gives_one_conversation():
    teacher = renderer_for("qwen3", keep_thinking=False)
    model, messages, _ = await roll_out(teacher, *written(teacher, script("qwen3", True)))
    (line,) = from_rollout(Rollout(key=Key(task="t"), turns=model.turns, stop="submitted"), Origin("t"))
    (example,) = transcribe(line, renderer_for("qwen3_5_think"), 9999, Tally())
    assert line.messages == messages[:-1]
    text = family_tokenizer("qwen3_5_think").decode(trained(example))
    assert (text.count("Look first."), text.count("<function=bash>")) == (3, 3)


def outcome(renderer, messages, *, context=9999, tools=(BASH,), **marks):
    tally = Tally()
    examples = transcribe(Conversation(Origin("here"), messages, tools, **marks), renderer, context, tally)
    return examples, " ".join(tally.lines())


def test_a_long_conversation_is_cut_between_turns_and_counted():
    renderer = renderer_for("qwen3")
    (whole,), _ = outcome(renderer, MESSAGES)
    (first,), told = outcome(renderer, MESSAGES, context=len(whole.ids) - 1)
    assert [first] == outcome(renderer, MESSAGES[:3])[0] and "truncated after the last reply" in told
    examples, told = outcome(renderer, MESSAGES, context=len(first.ids) - 1)
    assert not examples and "no reply fits model.context (here)" in told


def test_what_a_model_cannot_say_is_counted():
    plain, llama, qwen = TemplateRenderer(make_tokenizer()), renderer_for("llama3_2"), renderer_for("qwen3")
    assert outcome(plain, MESSAGES) == (
        [],
        "dropped 1 of 0: uses tools, which the model's template lacks (here)",
    )
    assert "template rejects it (here: Llama-3" in outcome(llama, [user("?"), calling("a", "b")])[1]
    assert "reasoning is left out" in outcome(llama, MESSAGES)[1]
    assert "text beside a tool call" in outcome(llama, [user("?"), calling("a", content="So.")])[1]
    assert "gives no schema" in outcome(qwen, MESSAGES, tools=())[1]
    (broken,) = read(json.dumps(with_reply(tool_calls=[{"name": "bash", "arguments": "{oops"}])))
    for messages, marks, why in (
        (broken.messages, {}, "malformed"),
        (MESSAGES, {"cut_short": {2}}, "cut short"),
    ):
        (example,), told = outcome(qwen, messages, **marks)
        assert trained(example) == written(qwen, [DONE])[0] and why in told
