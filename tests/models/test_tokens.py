"""From messages to ids and back, and on to training examples."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import LimitReached, Message, ToolCall
from shellcamp.core.records import Example
from shellcamp.environments.terminal.environment import BASH
from shellcamp.models.rendering.template import TemplateRenderer
from shellcamp.models.replies import parse_reply
from shellcamp.models.tokens import ReplayResponder, TokenResponder
from tests.support.messages import user
from tests.support.tiny_models import PLAIN, WITH_TOOLS, make_tokenizer
from tests.support.tokens import END, TOKENIZER, Scripted, encode, examples_of, recording, trained

pytestmark = pytest.mark.heavy


async def converse(model, *texts, tools=()):
    messages = []
    for text in texts:
        messages.append(user(text))
        messages.append(await model.reply(messages, tools))
    return messages


async def test_trained_ids_are_the_sampled_ids_where_encoding_would_differ():
    spelt = [token for letter in "touch" for token in encode(letter)]
    assert spelt != encode("touch")
    sampler = Scripted([*spelt, END], [*encode("submit"), END])
    model = recording(TokenResponder(TemplateRenderer(TOKENIZER), sampler, 999))
    messages = await converse(model, "left", "right")
    (example,) = examples_of(model)
    assert messages[1].content == "touch"
    assert trained(example) == [*spelt, END, *encode("submit"), END]
    assert list(example.ids) == [*sampler.prompts[1], *encode("submit"), END]
    assert [value != 0 for value in example.logprobs] == [weight != 0 for weight in example.weights]


@pytest.mark.parametrize("ending", [[END], []], ids=["whole", "cut short"])
async def test_extended_ids_equal_the_whole_template(ending):
    renderer, sampler = TemplateRenderer(TOKENIZER), Scripted(encode("touch a") + ending, [END])
    model = recording(TokenResponder(renderer, sampler, 999))
    messages = await converse(model, "left", "right")
    assert sampler.prompts[1] == renderer.render(messages[:3], ())
    assert trained(examples_of(model)[0]) == [*encode("touch a"), *ending, END]
    assert model.turns[0].truncated == (not ending)


async def test_a_rewritten_history_branches_and_no_token_is_trained_twice():
    replies = [[*encode(name), END] for name in "abcd"]
    model = recording(TokenResponder(TemplateRenderer(TOKENIZER), Scripted(*replies), 999))
    messages = await converse(model, "left", "right")
    await model.reply([*messages[:2], user("other")])
    await model.reply([user("a summary")])
    assert [turn.parent for turn in model.turns] == [None, 0, 0, None]
    assert [trained(each) for each in examples_of(model)] == [replies[0] + replies[1], replies[2], replies[3]]


@pytest.mark.parametrize("template", [PLAIN, WITH_TOOLS], ids=["plain", "tools"])
async def test_sft_prompts_equal_rollout_prompts(template):
    renderer = TemplateRenderer(make_tokenizer(template))
    assert renderer.native_tools == (template is WITH_TOOLS)
    calls = (ToolCall(id="call_0", name="bash", arguments={"command": 'ls "a"'}),) * renderer.native_tools
    reply, tools = (
        Message(role="assistant", content="Look.", tool_calls=calls),
        [BASH] * renderer.native_tools,
    )
    shown = recording(ReplayResponder(renderer, [reply, reply]))
    assert (await converse(shown, "left", "right", tools=tools))[1] == reply
    sampled = recording(TokenResponder(renderer, Scripted(*(turn.sampled_ids for turn in shown.turns)), 9999))
    await converse(sampled, "left", "right", tools=tools)
    (demonstration,), (rollout,) = examples_of(shown), examples_of(sampled)
    assert (demonstration.ids, demonstration.weights) == (rollout.ids, rollout.weights)
    assert (BASH.description in TOKENIZER.decode(list(demonstration.ids))) == renderer.native_tools


async def test_a_full_context_stops_the_agent():
    model = recording(TokenResponder(TemplateRenderer(TOKENIZER), Scripted(encode("x" * 50)), 20))
    with pytest.raises(LimitReached, match="context"):
        await converse(model, "left", "right")
    assert len(examples_of(model)[0].ids) == 20


PIECES = [
    "<|end|>",
    "<|start|>",
    "\ufdd0",
    "0\ufdd1",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "{",
    '"',
]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(TEXT)
def test_text_never_becomes_a_control_token(text):
    ids = TemplateRenderer(TOKENIZER).render([user(text)], ())
    assert ids.count(END) == 1
    assert TOKENIZER.decode(ids) == f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n"


@settings(derandomize=True, deadline=None)
@given(TEXT)
def test_any_reply_parses(text):
    assert parse_reply(text, [BASH]).role == "assistant"


def test_an_example_checks_its_lengths():
    with pytest.raises(ValueError, match="one weight"):
        Example((1, 2), (0.0, 1.0, 1.0), (0.0, 0.0))
