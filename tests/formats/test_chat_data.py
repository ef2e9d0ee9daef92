"""Conversations are read from the files that people have to train on."""

import json
from datetime import date
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from shellcamp import InputError
from shellcamp.core import row_files
from shellcamp.core.row_files import Unreadable
from shellcamp.environments.terminal.environment import BASH
from shellcamp.formats.chat_data import read_conversations
from tests.support.chat_rows import CALL, DONE, MESSAGES, ROW, read, with_reply
from tests.support.messages import calling


def sharegpt(*turns):
    turns = [("human", "Go left."), *turns, ("gpt", DONE.content)]
    return {
        "system": "Be brief.",
        "conversations": [{"from": speaker, "value": text} for speaker, text in turns],
        "tools": json.dumps([BASH.model_dump()]),
    }


def parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {key: json.dumps(value) for key, value in ROW.items()},
        ROW | {"messages": [each | {"content": parts(each["content"])} for each in ROW["messages"]]},
        ROW | {"messages": [{"tool_calls": None, "weight": None} | each for each in ROW["messages"]]},
        {
            "Messages": [
                {k.title(): v.upper() if k == "role" else v for k, v in m.items()} for m in ROW["messages"]
            ],
            "TOOLS": ROW["tools"],
        },
        with_reply(content="<think>\nWhy.\n</think>\n\n", tool_calls=[CALL]),
        with_reply(content="Why.</think>", function_call=CALL),
        with_reply(content=[{"type": "thinking", "thinking": "Why."}], tool_calls=json.dumps([CALL])),
        with_reply(content=None, reasoning="Why.", tool_calls=[{"function": CALL}]),
        *(
            sharegpt(("function_call", f"<think>\nWhy.\n</think>\n\n{calls}"), ("observation", "a"))
            for body in (json.dumps(CALL), json.dumps([CALL]))
            for calls in (body, f"<tool_call>\n{body}\n</tool_call>")
        ),
        sharegpt(("gpt", "<think>Why.</think>"), ("tool_call", json.dumps(CALL)), ("tool_response", "a")),
        with_reply(role="function_call", content=CALL, reasoning_content="Why."),
        sharegpt(
            ("gpt", f"<think>Why.</think><tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
            ("tool", "<tool_response>\na\n</tool_response>"),
        ),
    ],
)
def test_the_usual_variations_read_alike(row):
    (found,) = read(json.dumps(row))
    assert (found.messages, found.tools, found.untrained) == (MESSAGES, (BASH,), set())


def test_sharegpt_calls_and_replies_that_are_only_context():
    (found,) = read(json.dumps(sharegpt(("function_call", json.dumps(CALL)), ("observation", "a"))))
    assert found.messages[2:4] == [calling("ls"), MESSAGES[3]]
    split = {"prompt": ROW["messages"][:4], "completion": ROW["messages"][4:]}
    for row in (split, with_reply(content="a", weight=0), with_reply(content="a", weight="0")):
        (found,) = read(json.dumps(row))
        assert found.untrained & {2, 4} == {2}


def test_sharegpt_calls_in_one_message_or_several_are_one_reply():
    tagged = f"<tool_call>{json.dumps(CALL)}</tool_call>"
    for turns in ([f"Look.{tagged}{tagged}"], [f"Look.{tagged}", json.dumps(CALL)]):
        (found,) = read(json.dumps(sharegpt(*(("function_call", text) for text in turns), ("tool", "a"))))
        reply = found.messages[2]
        assert reply.content == "Look." and [call.id for call in reply.tool_calls] == ["call_0", "call_1"]
    (prose,) = read(json.dumps(sharegpt(("function_call", "<think>Why.</think>I would rather not."))))
    assert "a tool call is 'I would rather not.'" in prose.problem


KEYS = {"keystrokes": "echo 'é' > a && cat <a\n", "duration": 0.1}
TERMINUS_PROMPT = "Give your analysis, plan and commands."
TERMINUS_JSON = [
    {"analysis": "No file.\nNone.", "plan": "Write.", "commands": [KEYS, KEYS], "task_complete": False},
    {"analysis": "", "plan": "Wait.", "commands": [], "task_complete": False},
    {"analysis": "Done.", "plan": "", "commands": [], "task_complete": True},
]


def terminus_trace(parser):
    """As Harbor stores one by default, after a first reply that could not be parsed."""

    def step(message, output, *calls):
        calls = [{"tool_call_id": "c", "function_name": name, "arguments": keys} for name, keys in calls]
        observation = {"results": [{"content": output}]}
        return {"source": "agent", "message": message, "tool_calls": calls, "observation": observation}

    steps = [
        {"source": "user", "message": TERMINUS_PROMPT},
        step("Plan: {oops", "Previous response had parsing errors:\nERROR"),
        step("Analysis: No file.\nNone.\nPlan: Write.", "$", ("bash_command", KEYS), ("bash_command", KEYS)),
        step("Plan: Wait.", "$"),
        step("Analysis: Done.", "Sure?", ("mark_task_complete", {})),
    ]
    return json.dumps({"agent": {"name": "terminus-2", "extra": {"parser": parser}}, "steps": steps})


def test_terminus_replies_are_rebuilt_as_the_model_wrote_them():
    (found,) = read(terminus_trace("json"))
    assert [message.role for message in found.messages] == ["user", *["assistant", "user"] * 4]
    assert found.messages[1].content == "Plan: {oops" and found.untrained == {1}
    assert [json.loads(message.content) for message in found.messages[3::2]] == TERMINUS_JSON
    assert not any(message.tool_calls for message in found.messages)
    (found,) = read(terminus_trace("xml"))
    assert (
        found.messages[3].content.count(f'<keystrokes duration="0.1">{KEYS["keystrokes"]}</keystrokes>') == 2
    )
    assert found.messages[7].content.endswith("<task_complete>true</task_complete>\n</response>")


def test_terminus_replies_in_chat_rows_are_known_by_their_prompt_and_calls():
    reply = 'Analysis: Done.\n<tool_call>{"name": "mark_task_complete", "arguments": {}}</tool_call>'
    rows = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        for prompt in (TERMINUS_PROMPT, "Use your tools.")
    ]
    terminus, other = read("\n".join(map(json.dumps, rows)))
    assert json.loads(terminus.messages[1].content) == TERMINUS_JSON[2]
    assert other.messages[1].tool_calls[0].name == "mark_task_complete"


LINE = json.dumps(ROW, ensure_ascii=False)


@pytest.mark.parametrize(
    "data",
    [
        f"\ufeff{LINE}\r\n\r\n  \r\n{LINE}".encode(),
        f"{LINE}\r{LINE}\r".encode(),
        f"{LINE}\r\n{LINE}\r\n".encode("utf-16"),
        f"{LINE}\n".encode() + LINE.encode("cp1252"),
        json.dumps([ROW, ROW]).encode(),
        json.dumps([ROW, ROW], indent=1).encode(),
        (json.dumps(ROW, indent=1) + "\n").encode() * 2,
        (LINE.replace('}, {"role"', '},\n  {"role"') + "\n").encode() * 2,
    ],
    ids=["BOM and CRLF", "CR", "UTF-16", "mixed", "array", "indented array", "indented rows", "wrapped rows"],
)
def test_however_the_file_was_saved(data):
    assert [each.messages for each in read(data)] == [MESSAGES, MESSAGES]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_list_of_messages_is_a_row_in_a_folder_too(indent):
    (named,) = read(json.dumps(ROW["messages"], indent=indent), "chat.json")
    assert named.messages == MESSAGES and list(read_conversations(Path())) == [named]


def test_a_parquet_value_that_json_lacks_costs_only_its_row():
    calls = [{"name": "book", "arguments": {"day": day}} for day in (date(2026, 1, 2), None)]
    rows = [with_reply(tool_calls=[call]) for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "data.parquet")
    bad, good = read_conversations(Path("data.parquet"))
    assert "date" in bad.problem and good.messages[-1] == DONE


@pytest.mark.parametrize("properties", [None, []])
def test_a_schema_without_properties_leaves_xml_arguments_as_text(properties):
    row = with_reply(
        content="<tool_call><function=bash><parameter=command>ls</parameter></function></tool_call>"
    )
    (found,) = read(json.dumps(row | {"tools": [{"name": "bash", "parameters": {"properties": properties}}]}))
    assert found.messages[2] == calling("ls")


def test_parquets_nulls_do_not_become_arguments():
    other = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
    second = with_reply(tool_calls=[{"function": {"name": "read", "arguments": {"path": "a"}}}])
    first = with_reply(reasoning_content="Why.", tool_calls=[{"function": CALL}])
    rows = [first, second | {"tools": [{"function": other}]}, {"messages": None}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), "data.parquet")
    one, two, bad = read_conversations(Path("data.parquet"))
    assert (one.messages, one.tools) == (MESSAGES, (BASH,))
    assert (two.messages[2].tool_calls[0].arguments, two.tools[0].parameters) == (
        {"path": "a"},
        other["parameters"],
    )
    assert bad.place == "data.parquet, row 3"
    with pytest.raises(InputError, match=r"cut\.parquet: damaged Parquet"):
        read(Path("data.parquet").read_bytes()[:200], "cut.parquet")


def test_a_bad_row_is_named_and_the_rest_still_load(monkeypatch):
    monkeypatch.setattr(row_files, "MAX_LINE", 5000)
    bad = {
        LINE[:-9].encode(): "not valid JSON",
        b'"\x81"': "not UTF-8",
        b"7": "the row is 7, not an object",
        b'{"text": "a"}': "no `messages` or `conversations` with anything in it (found: text)",
        b'{"messages": [{"role": "narrator", "content": "a"}]}': "message 1 has the role 'narrator'",
        b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "only text",
        json.dumps(with_reply(tool_calls=[{"arguments": {}}])).encode(): "a tool call has no `name`",
        json.dumps(with_reply(weight=0.5)).encode(): "has the weight 0.5; use 0 or 1",
        b"[" * 4000: "not valid JSON",
        b" " * 12000 + b"{}": "longer than the limit",
    }
    *problems, good = read(b"\n\n".join([*bad, LINE.encode()]))
    assert good.messages == MESSAGES
    assert [each.place for each in problems] == [f"data.jsonl:{2 * n + 1}" for n in range(len(bad))]
    assert all(text in each.problem for each, text in zip(problems, bad.values(), strict=True))


def test_a_harbor_jobs_trajectories_come_with_their_rewards():
    steps = [
        {"source": "user", "message": [{"type": "text", "text": "Go left."}]},
        {
            "source": "agent",
            "message": "",
            "reasoning_content": "Why.",
            "tool_calls": [
                {"tool_call_id": "call_0", "function_name": "bash", "arguments": {"command": "ls"}}
            ],
            "observation": {"results": [{"content": "a"}]},
        },
        {"source": "agent", "message": DONE.content},
    ]
    files = {"job/result.json": {"n_total_trials": 4}, "job/config.json": {"job_name": "job"}}
    for name, rewards in (("a", {"reward": 1}), ("b", {"reward": 0}), ("c", None), ("d", None)):
        files[f"job/{name}/result.json"] = {"task_name": name, "verifier_result": {"rewards": rewards}}
        agent = {"name": "x", "tool_definitions": ROW["tools"]}
        files[f"job/{name}/{'artifacts' if name == 'd' else 'agent'}/trajectory.json"] = {
            "agent": agent,
            "steps": steps,
        }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps(content, indent=2))
    Path("latest").symlink_to("job")
    *found, missing = read_conversations(Path())
    assert [(each.origin.reward, each.origin.flaw) for each in found] == [
        (1, ""),
        (0, ""),
        (None, "has no score"),
    ]
    assert (found[0].messages, found[0].tools) == (MESSAGES[1:], (BASH,))
    assert missing == Unreadable("job/d", "this trial has no agent/trajectory.json")


@pytest.mark.parametrize(("graded", "claimed"), [(0, 1), (1, None)])
def test_a_trials_reward_comes_before_what_its_trajectory_claims(graded, claimed):
    Path("agent").mkdir()
    Path("result.json").write_text(json.dumps({"task_name": "a", "verifier_result": {"reward": graded}}))
    read(json.dumps({"agent": {}, "steps": [], "extra": {"reward": claimed}}), "agent/trajectory.json")
    (found,) = read_conversations(Path())
    assert (found.origin.reward, found.origin.flaw) == (graded, "")
