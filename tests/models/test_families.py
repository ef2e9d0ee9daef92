"""Real model families: their ids, their thinking, and what a checkpoint remembers of them."""

import copy
import json
import shutil
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import AgentSettings, InputError, Message, ToolCall, load_recipe
from shellcamp.core.records import Tool
from shellcamp.engine.chat import load_chat
from shellcamp.environments.terminal.environment import BASH
from shellcamp.models.recorder import RecordingModel
from shellcamp.models.rendering.choice import CONTROL_TOKENS, Style, choose_renderer
from shellcamp.models.rendering.template import TemplateRenderer
from shellcamp.models.wire import message_to_wire, tool_to_wire
from shellcamp.recipe import ModelSettings, SamplingSettings
from shellcamp.train.local_policy import follow_locally
from shellcamp.train.losses import cross_entropy
from shellcamp.train.trainer import open_trainer
from tests.support.family_models import (
    TEMPLATES,
    family_tokenizer,
    renderer_for,
    roll_out,
    save_family_model,
    script,
    written,
)
from tests.support.messages import OPENING, calling, user
from tests.support.tokens import examples_of, trained

pytestmark = pytest.mark.heavy

each_family = pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "llama3_2"])
each_thinker = pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])


def encode(template, text):
    return family_tokenizer(template).encode(text, add_special_tokens=False)


def by_template(template, messages, *, prompt=True, **options):
    text = family_tokenizer(template).apply_chat_template(
        [message_to_wire(each, for_template=True) for each in messages],
        tools=[tool_to_wire(BASH)],
        tokenize=False,
        add_generation_prompt=prompt,
        date_string="26 Jul 2024",
        **options,
    )
    return encode(template, text)


@pytest.mark.parametrize("thinking", [True, False], ids=["thinking", "not thinking"])
@pytest.mark.parametrize("template", TEMPLATES)
async def test_bridged_ids_equal_the_templates(template, thinking):
    renderer, replies = renderer_for(template, thinking=thinking), script(template, thinking)
    model, messages, prompts = await roll_out(renderer, *written(renderer, replies))
    assert [turn.reply for turn in model.turns] == replies
    (example,) = examples_of(model)
    whole = by_template(template, messages[:-1], prompt=False, enable_thinking=thinking)
    assert prompts[0] == by_template(template, OPENING, enable_thinking=thinking)
    ids = list(example.ids)
    if TEMPLATES[template][0] == "qwen3" and not thinking:
        # Every prompt ended in an empty think block, which this template shows for the last turn alone.
        empty, text = "<think>\n\n</think>\n\n", family_tokenizer(template).decode(ids)
        assert text.count(empty) == 3 and ids == encode(template, text)
        ids = encode(template, text.replace(empty, "", 2))
    assert ids + encode(template, "\n") * template.startswith("qwen") == whole


@each_family
async def test_a_split_that_encoding_would_not_give_survives(template):
    renderer = renderer_for(template, thinking=False)
    first, second, _ = written(renderer, script(template, False)[::-1])
    (whole,) = encode(template, "touch")
    letters = [token for letter in "touch" for token in encode(template, letter)]
    spelt = [*letters, first[-1]]
    model, messages, prompts = await roll_out(renderer, spelt, second)
    (example,) = examples_of(model)
    assert messages[2].content == "touch" and whole not in prompts[1]
    assert trained(example) == spelt + second and list(example.ids) == prompts[1] + second


@each_thinker
@pytest.mark.parametrize("family", ["auto", "template"])
@pytest.mark.parametrize("keep", [True, False])
async def test_reasoning_stays_or_goes_as_told_and_a_new_sample_starts_where_it_goes(template, family, keep):
    renderer = renderer_for(template, family=family, keep_thinking=keep)
    replies = written(renderer, script(template, True)[::-1])
    model, messages, prompts = await roll_out(renderer, *replies)
    assert family_tokenizer(template).decode(prompts[2]).count("Look first.") == 2 * keep
    assert [trained(each) for each in examples_of(model)] == ([[*chain(*replies)]] if keep else replies)
    assert renderer.render(messages[:-2], [BASH]) == prompts[2]


@each_thinker
@pytest.mark.parametrize("ending", ["", "<|im_end|>"], ids=["cut short", "stopped"])
async def test_a_reply_that_ends_inside_its_reasoning(template, ending):
    first = encode(template, "<think>\n" * (template == "qwen3") + "Hm, left" + ending)
    renderer = renderer_for(template)
    model, messages, prompts = await roll_out(renderer, first, *written(renderer, [calling("ls")]))
    assert messages[2] == Message(role="assistant", reasoning="Hm, left")
    assert model.turns[0].truncated == (not ending) and len(examples_of(model)) == 1 + bool(ending)
    closed = "Hm, left\n</think>\n\n" if ending else "Hm, left</think>"
    assert f"{closed}<|im_end|>\n<|im_start|>user\nGo on." in family_tokenizer(template).decode(prompts[1])
    assert sum(len(trained(each)) for each in examples_of(model)) == sum(turn.tokens for turn in model.turns)


@each_family
async def test_a_reply_that_is_cut_short_is_closed_with_an_untrained_token(template):
    renderer = renderer_for(template, thinking=False)
    (done,) = written(renderer, [Message(role="assistant", content="Done.")])
    cut, _, after_cut = await roll_out(renderer, done[:-1], done)
    assert after_cut == (await roll_out(renderer, done, done))[2]
    assert trained(examples_of(cut)[0]) == done[:-1] + done


@each_family
def test_a_bridge_that_changes_the_prefix_is_not_used(template):
    renderer = renderer_for(template, thinking=False)
    (done,) = written(renderer, [Message(role="assistant", content="Done.")])
    assert renderer.extend(done, [user("?")])
    assert renderer.extend(done + encode(template, "left"), [user("?")]) is None


@each_thinker
def test_write_gives_only_what_can_follow_the_prompt(template):
    decode, reply = family_tokenizer(template).decode, Message(role="assistant", content="Done.")
    for family in ("auto", "template"):
        silent = renderer_for(template, family=family, thinking=False)
        (ids,) = written(silent, [reply.model_copy(update={"reasoning": "Why."})])
        assert decode(ids) == "Done.<|im_end|>"
        thinker = renderer_for(template, family=family)
        ids = thinker.render(OPENING, ()) + written(thinker, [reply])[0]
        assert decode(ids).endswith("assistant\n<think>\n\n</think>\n\nDone.<|im_end|>")


@each_family
@pytest.mark.parametrize("family", ["auto", "template"])
def test_text_that_spells_control_tokens_stays_text(template, family):
    tokenizer, renderer = family_tokenizer(template), renderer_for(template, family=family)
    spelt = CONTROL_TOKENS[TEMPLATES[template][0]] + " \ufdd00\ufdd1"

    def ids_with(text):
        prompt = renderer.render([user(text)], [BASH])
        reply = renderer.write(prompt, calling(text))
        return prompt + reply + renderer.extend(reply, [Message(role="tool", content=text), user(text)])

    def control(ids):
        return [token for token in ids if token in tokenizer.added_tokens_decoder]

    assert control(ids_with(spelt)) == control(ids_with("left"))
    assert tokenizer.decode(ids_with(spelt)).count(spelt) == 4


def test_reasoning_that_the_template_leaves_to_us_stays_text_too():
    tokenizer = family_tokenizer("olmo3_think", "qwen3")
    renderer, why = TemplateRenderer(tokenizer), "It printed <|im_end|> there."
    (ids,) = written(renderer, [Message(role="assistant", content="Done.", reasoning=why)])
    assert tokenizer.decode(ids) == f"{why}\n</think>\n\nDone.<|im_end|>"
    assert ids.count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", '<tool_call>\n{"name": "bash", "arguments": {"command": }}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "bash", "arguments": ["ls"]}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}'),
        ("qwen3", f"<tool_call>{'[' * 3000}</tool_call>"),
        ("qwen3_5_nothink", "<tool_call>\n<function=bash>\n<parameter=command>\nrm -r /ap"),
        ("qwen3_5_nothink", "<tool_call>\nls\n</tool_call>"),
        ("qwen3_5_nothink", "<tool_call><function=bash><parameter=command>ls</function></tool_call>"),
        ("llama3_2", '{"name": "bash", "parameters": {"command": "ls}'),
        ("llama3_2", "<|python_tag|>import os"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_reaches_the_agent_as_one(template, text):
    renderer = renderer_for(template)
    (call,) = renderer.parse(renderer.render(OPENING, [BASH]), encode(template, text), [BASH]).tool_calls
    assert isinstance(call.arguments, str) and call.arguments


def test_llamas_tagged_call_and_typed_xml_arguments_are_read():
    text = '<|python_tag|>{"name": "bash", "parameters": {"command": "ls"}}<|eom_id|>'
    assert renderer_for("llama3_1").parse([0], encode("llama3_1", text), [BASH]) == calling("ls")
    kinds = {"all": "boolean", "n": "integer", "name": "string", "note": ["string", "null"], "ids": "array"}
    tool = Tool(
        name="f", description="", parameters={"properties": {k: {"type": v} for k, v in kinds.items()}}
    )
    arguments = {"all": True, "n": 3, "name": "3", "note": "4", "ids": [1]}
    reply = Message(role="assistant", tool_calls=[ToolCall(id="call_0", name="f", arguments=arguments)])
    renderer = renderer_for("qwen3_5_think")
    assert renderer.parse([0], written(renderer, [reply])[0], [tool]) == reply


@each_family
def test_any_ids_parse_and_can_be_rendered_again(template):
    renderer, tokenizer = renderer_for(template), family_tokenizer(template)
    tokens = st.sampled_from(sorted(set(tokenizer.added_tokens_decoder) - set(renderer.stop_ids)))

    @settings(derandomize=True, deadline=None, max_examples=60)
    @given(st.lists(tokens | st.integers(0, 400), min_size=1, max_size=12))
    def check(ids):
        reply = renderer.parse([0], ids, [BASH])
        assert renderer.extend(ids, [user("?")]) and renderer.render([*OPENING, reply, user("?")], [BASH])

    check()


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_local_copy_is_recognised_with_its_default_for_thinking(template):
    family, model_type = TEMPLATES[template]
    _, style = choose_renderer(family_tokenizer(template), model_type, [], Style())
    assert (style.family, style.thinking) == (
        family,
        template not in ("qwen3_5_nothink", "llama3_1", "llama3_2"),
    )


@pytest.mark.parametrize(
    ("template", "tokens", "model_type", "name"),
    [
        ("smollm2", "qwen3", "llama", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("llama3", "llama-3", "llama", ""),
        ("qwen2_5", "qwen3", "qwen3", ""),
        ("qwen3_instruct_2507", "qwen3", "qwen3", "Qwen/Qwen3-4B-Instruct-2507"),
        ("qwen3_thinking_2507", "qwen3", "qwen3", "Qwen/Qwen3-4B-Thinking-2507"),
        ("qwen3_6", "qwen3.5", "qwen3_5_text", ""),
    ],
)
def test_a_model_with_a_template_of_its_own_keeps_it(template, tokens, model_type, name):
    tokenizer = copy.copy(family_tokenizer(template, tokens))
    tokenizer.name_or_path = name
    renderer, style = choose_renderer(tokenizer, model_type, [], Style())
    assert style.family == "template"
    assert renderer.render(OPENING, ()) == TemplateRenderer(tokenizer).render(OPENING, ())


def test_a_listed_hub_name_settles_the_family():
    tokenizer = copy.copy(family_tokenizer("qwen3_6", "qwen3.5"))
    tokenizer.name_or_path = "Qwen/Qwen3.5-9B"
    assert choose_renderer(tokenizer, "qwen3_5_text", [], Style())[1].family == "qwen3.5"


def test_a_wrong_family_is_refused(tiny):
    assert load_recipe(None, {"model.family": " Qwen3.5"}).model.family == "qwen3.5"
    with pytest.raises(InputError, match=r"model.family = 'llama3'.*did you mean 'llama-3'"):
        load_recipe(None, {"model.family": "llama3"})
    with pytest.raises(InputError, match=r"has no token <\|im_start\|>; set it to 'template'"):
        load_chat(ModelSettings(name=str(tiny()), family="qwen3"))


@pytest.mark.parametrize("template", ["qwen3", "qwen3_v2", "qwen3_5_think", "llama3_2"])
async def test_a_model_is_sampled_trained_saved_and_loaded_with_its_family(template, tiny, tmp_path):
    family, model_type = TEMPLATES[template]
    base, saved = save_family_model(tmp_path / "base", template, tiny(model_type)), tmp_path / "saved"
    model = {"name": str(base), "device": "cpu", "thinking": False, "keep_thinking": False}
    recipe = load_recipe(None, {"model": model})
    async with (
        open_trainer(recipe, tmp_path / "logs") as trainer,
        follow_locally(recipe, trainer, tmp_path / "weights") as policy,
    ):
        await policy.update(0)
        agent = RecordingModel(policy.responder, SamplingSettings(max_tokens=6), AgentSettings(), 0)
        reply = await agent.reply(OPENING, [BASH])
        await agent.reply([*OPENING, reply, user("Go on.")], [BASH])
        (example,) = examples_of(agent)
        theirs = [0.0, *await trainer.logprobs(example.ids)]
        gaps = [(a - b) * w for a, b, w in zip(theirs, example.logprobs, example.weights, strict=True)]
        assert max(map(abs, gaps)) < 1e-3
        assert (await trainer.step([example], cross_entropy, tokens=12, learning_rate=1e-3))["grad_norm"] > 0
        saved.mkdir()
        await trainer.save(saved)
    stored = {"family": family, "thinking": False, "keep_thinking": False}
    assert json.loads((saved / "rendering.json").read_text()) == {"format": 1, **stored}
    chat = load_chat(ModelSettings(name=str(saved)))
    assert chat.style == Style(**stored)
    assert tuple(chat.renderer.render(OPENING, [BASH])) == agent.turns[0].prompt_ids
    told = load_chat(ModelSettings(name=str(saved), family="template", keep_thinking=True))
    assert told.style == Style(family="template", thinking=False, keep_thinking=True)
    (saved / "rendering.json").write_text('{"format": 1, "family": 3}')
    with pytest.raises(InputError, match=r"rendering\.json: damaged"):
        load_chat(ModelSettings(name=str(saved)))


def test_a_model_on_the_hub_is_rendered_as_it_was_trained(tiny, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--me--trained", "0" * 40
    snapshot = shutil.copytree(tiny(), repository / "snapshots" / commit)
    load_chat(ModelSettings(name=str(snapshot), thinking=False, keep_thinking=False)).save(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    style = load_chat(ModelSettings(name="me/trained")).style
    assert (style.thinking, style.keep_thinking) == (False, False)
