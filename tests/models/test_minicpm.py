"""MiniCPM5's tool calls and thinking, under a template of ours that writes its format."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp import Message, Tool, ToolCall
from shellcamp.environments.terminal.environment import BASH
from shellcamp.models.rendering.choice import Style, choose_renderer
from shellcamp.models.replies import parse_reply
from tests.support.family_models import roll_out, written
from tests.support.messages import OPENING, calling
from tests.support.tiny_models import make_tokenizer
from tests.support.tokens import examples_of

pytestmark = pytest.mark.heavy

SPECIAL = ["<function", "</function>", "<param", "</param>", "<tool_response>", "</tool_response>", "<s>"]
THOUGHTS = {
    # The 1B model shows only the reasoning after the last user message, and the 2B always has a block.
    "1B": "m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')",
    "2B": "m.role == 'assistant'",
}
TEMPLATE = (
    "<s>{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{% if SHOWS_THOUGHT %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ '<tool_response>\n' ~ m.content ~ '\n</tool_response>' if m.role == 'tool' else m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}"
    '<function name="{{ c.function.name }}">'
    '{% for key, v in c.function.arguments.items() %}<param name="{{ key }}">'
    "{{ '<![CDATA[' ~ v ~ ']]>' if v is string and ('<' in v or '&' in v or '\n' in v) else v }}</param>"
    "{% endfor %}</function>{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if enable_thinking is defined %}"
    "{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
)


@cache
def renderer_for(size, thinking=None):
    tokenizer = make_tokenizer(TEMPLATE.replace("SHOWS_THOUGHT", THOUGHTS[size]))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return choose_renderer(tokenizer, "llama", [], Style(thinking=thinking))[0]


def round_trip(renderer, reply, tool=BASH):
    prompt = renderer.render(OPENING, [tool])
    return renderer.parse(prompt, renderer.write(prompt, reply), [tool])


@pytest.mark.parametrize("size", THOUGHTS)
@pytest.mark.parametrize("thinking", [None, True, False])
async def test_a_rollout_keeps_calls_and_reasoning_in_one_sequence(size, thinking):
    renderer = renderer_for(size, thinking)
    why = "" if thinking is False else "Look first."
    replies = [
        calling("ls && cat < a\n", " pwd", reasoning=why, content="Looking."),
        calling("true"),
        Message(role="assistant", content="Done.", reasoning=why),
    ]
    model, _, prompts = await roll_out(renderer, *written(renderer, replies))
    assert renderer.native_tools and [turn.reply for turn in model.turns] == replies
    assert len(examples_of(model)) == 1
    assert renderer.decode(prompts[-1]).count("Look first.") == bool(why)


PIECES = [*SPECIAL, "<tool_call>", "</tool_call>", "<![CDATA[", "]]> x", "&amp;", "\n", " ", "</think>", "a"]


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_any_command_is_read_back_as_it_was_written(command):
    assert round_trip(renderer_for("2B", True), calling(command)) == calling(command)


def test_values_get_the_types_of_their_schema():
    types = {"n": "integer", "on": "boolean", "names": "array", "more": "object", "text": "string"}
    schema = {"type": "object", "properties": {name: {"type": kind} for name, kind in types.items()}}
    arguments = {"n": 3, "on": False, "names": ["a", "b's"], "more": {"a": None}, "text": "3"}
    reply = Message(role="assistant", tool_calls=(ToolCall(id="call_0", name="f", arguments=arguments),))
    assert round_trip(renderer_for("1B"), reply, Tool(name="f", description="", parameters=schema)) == reply


@pytest.mark.parametrize(
    ("inside", "command"),
    [
        ('<param name="command">a &amp;&amp; b &lt;c &copy</param></function>', "a && b <c &copy"),
        ("\n<param name='command'>\n<![CDATA[&amp;]]>\n</param>\n</function>", "&amp;"),
        ('<param name="command">sort < a</param></function>', "sort < a"),
        ('<param name="command">rm -r /tmp/', None),
        ('<param name="command">ls</param>', None),
        ('<param name="command">ls</function>', None),
        ('<param name="command"><![CDATA[ls</param></function>', None),
    ],
)
def test_a_call_is_read_whole_or_is_malformed(inside, command):
    text = f'<function name="bash">{inside}'
    (call,) = parse_reply(text, [BASH]).tool_calls
    assert (call.name, call.arguments) == ("bash", text if command is None else {"command": command})


def test_quoted_xml_is_no_call_but_an_unknown_tool_is():
    element = '<function name="f"><param name="x">1</param></function>'
    quoted = f"The file holds:\n```xml\n{element}\n```"
    assert parse_reply(quoted, [BASH]) == Message(role="assistant", content=quoted)
    assert [call.name for call in parse_reply(element, [BASH]).tool_calls] == ["f"]
