"""A block that holds a fence of its own is read whole, or not at all."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp.agents.code import code_in
from shellcamp.agents.fences import SHELL, only_block
from shellcamp.agents.tools import _action_in, fenced_calls

MARKDOWN = st.lists(
    st.sampled_from(["```", "```bash", "```python", "  ```", "````", "make", "# it", "<code>x</code>", ""]),
    max_size=8,
).map("\n".join)
SHELL_WRITERS = [
    "cat > f <<'END'\n{}\nIt's \"odd.\nEND",
    'cat <<-"E N" >f # it\'s a file\n{}\n\tE N\necho done',
    "cat <<A <<\\B\na\nA\n{}\nB",
    "echo '{}' > f",
    'printf %s "a \\" {}" $((1 << 2)) <<< x',
    "git commit -m \"$(cat <<'E'\n{}\nDon't.\nE\n)\"",
]
PYTHON_WRITERS = ['text = """\n{}\n"""\nprint(text)', "f('a\"', r'''{}''')  # it's all"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    MARKDOWN, st.sampled_from(SHELL_WRITERS), st.sampled_from(["bash", ""]), st.sampled_from(["", "\nOK."])
)
def test_a_command_that_writes_markdown_is_read_whole(markdown, writer, label, after):
    command = writer.format(markdown) + "\n"
    assert only_block(f"Let's go.\n```{label}\n{command}```{after}", SHELL) == command


@settings(max_examples=100, derandomize=True, deadline=None)
@given(MARKDOWN, st.sampled_from(PYTHON_WRITERS), st.sampled_from(["```python\n{}\n```", "<code>{}</code>"]))
def test_python_that_writes_markdown_is_read_whole(markdown, writer, wrapper):
    code = writer.format(markdown)
    assert code_in("Thought: write it.\n" + wrapper.format(code)) == code


def test_no_part_of_a_command_that_was_cut_off_is_run():
    reply = "```bash\nrm f; cat > f <<'END'\n```bash\nmake\n```\nThen:\n```bash\nmake test\n```\nEND\n```"
    assert [only_block(reply[:length], SHELL) for length in range(len(reply))] == [None] * len(reply)


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("```bash\necho it's\n```", "echo it's\n"),  # The shell reports this slip.
        ("```bash\nrm f; echo 'a\n```\nmake", None),
        ("```bash\ncat <<E\na\nE\n```\n```bash\nls\n```", None),
        ("It said:\n```\ncan't open\n```\nSo:\n```bash\nls\n```", "ls\n"),
        ("```markdown\n```bash\nrm a\n```\n```bash\nrm b\n```\n```\n```sh\nls\n```", "ls\n"),
        ("1. Run:\n   ```bash\n   cat <<E\n     a\n   E\n   ```", "cat <<E\n  a\nE\n"),
        (" ```bash\ncat <<E\n  a\nE\n```", "cat <<E\n  a\nE\n"),
        (
            "```bash\ncase $# in 0) echo ${#a} '<<E';; esac\n```\nDone.",
            "case $# in 0) echo ${#a} '<<E';; esac\n",
        ),
    ],
)
def test_the_command_in_a_reply(reply, command):
    assert only_block(reply, SHELL) == command


@pytest.mark.parametrize("wrapper", ["{}", "```json\n{}\n```", "So: <tool_call>{}</tool_call>"])
@pytest.mark.parametrize("line_break", ["\\n", "\n"])
def test_a_call_whose_arguments_hold_a_fence_is_read_whole(wrapper, line_break):
    arguments = {"text": 'Call:\n```json\n{"name": "drop"}\n```\nDone.'}
    written = json.dumps({"name": "write", "arguments": arguments}).replace("\\n", line_break)
    assert [(c.name, c.arguments) for c in fenced_calls(wrapper.format(written))] == [("write", arguments)]


def test_an_action_in_text_is_read_whole():
    action = 'print("""\n```\nx\n```\n""")'
    assert _action_in(f"```\n{action}\n```", "code") == action
    assert _action_in(f"```\n{action[:-5]}x", "code") is None
