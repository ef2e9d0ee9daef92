"""Tool calls are read from a reply's text in each family's format."""

import pytest

from shellcamp import ToolCall
from shellcamp.environments.terminal.environment import BASH
from shellcamp.models.replies import parse_reply


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "bash", "arguments": {"command": "ls\\n1"}}\n</tool_call>',
        "<tool_call>\n<function=bash>\n<parameter=command>\nls\n1\n</parameter>\n</function>\n</tool_call>",
        '{"name": "bash", "parameters": {"command": "ls\\n1"}}',
    ],
)
def test_tool_call_formats(text):
    for reply in (
        parse_reply(f"<think>why</think>{text}", [BASH]),
        parse_reply(f"why\n</think>\n{text}", [BASH], thinking=True),
    ):
        assert (reply.reasoning, reply.content) == ("why", "")
        assert reply.tool_calls == (ToolCall(id="call_0", name="bash", arguments={"command": "ls\n1"}),)
