"""Failed rollouts are grouped by cause, whichever agent or framework made them."""

import json
from pathlib import Path

import pytest

from shellcamp.core.records import Key, Message, Result, Rollout, ToolCall, Turn
from shellcamp.core.scoring import Score
from shellcamp.evals.actions import SUBMIT_MARKER, actions_of
from shellcamp.evals.failures import failures_of, group_failures
from shellcamp.evals.report import report
from shellcamp.evals.results import read_results

OK = ("ls", "a.txt", 0)
SUBMIT = ("submit", "", 0)


def played(*steps, stop="submitted", log="", task="a", native=False, **fields) -> Rollout:
    """Make a failed rollout of the bash agent. A step is a command, its output and its exit code."""
    turns = []
    shown = Message(role="user", content="Do it.")
    last = None
    for command, output, code in steps:
        if command is None:
            reply = Message(role="assistant", content="I am thinking.")
        elif native:
            call = ToolCall(id="1", name="bash", arguments={"command": command})
            reply = Message(role="assistant", tool_calls=(call,))
        else:
            reply = Message(role="assistant", content=f"```bash\n{command}\n```")
        turns.append(Turn(parent=len(turns) - 1 if turns else None, messages=(shown,), reply=reply))
        shown = Message(role="tool" if native else "user", content=f"{output}\n[exit {code}]")
        if command not in (None, "submit"):
            last = Result(output=output, exit_code=code)
    scores = (Score(name="reward", value=0, explanation=log),)
    fields = {"reward": 0.0} | fields
    return Rollout(key=Key(task=task), turns=turns, last_result=last, stop=stop, scores=scores, **fields)


NOT_FOUND = ("sortt a", "bash: line 1: sortt: command not found", 127)
NO_FILE = ("cat b.txt", "cat: b.txt: No such file or directory", 1)
MALFORMED = (None, "Format error.", 0)
CASES = [
    ("no_verdict", "it died", [OK], {"reward": None, "error": "it died", "error_kind": "sandbox"}),
    ("tampering", "wrote the reward", [OK] * 5, {"tampering": ("wrote the reward",)}),
    ("loop", "ls", [OK, NO_FILE] * 4 + [OK], {"stop": "max_turns"}),
    ("limit", "the limit on turns", [OK] * 4 + [NO_FILE], {"stop": "max_turns"}),
    ("repeating", "ls", [OK] * 3, {"stop": "max_turns"}),
    ("tests_did_not_run", "uvx: command not found", [OK, SUBMIT], {"log": "line 9: uvx: command not found"}),
    ("malformed_replies", "no valid command", [OK, MALFORMED], {"stop": "format_errors"}),
    ("malformed_replies", "no valid command", [OK] + [MALFORMED] * 5, {"stop": "max_turns"}),
    ("unknown_command", "sortt: command not found", [NOT_FOUND, SUBMIT], {}),
    ("unknown_command", "sortt", [("sortt a\nsubmit", *NOT_FOUND[1:])], {}),
    ("bad_syntax", "unexpected token", [("if (", "bash: syntax error near unexpected token", 2), SUBMIT], {}),
    ("bad_syntax", "invalid option", [("ls -j", "ls: invalid option -- 'j'", 2), SUBMIT], {}),
    ("wrong_path", "cat: b.txt: No such", [OK, NO_FILE, NO_FILE, OK], {"stop": "context"}),
    ("ignored_error", "KeyError: 3", [("python3 a.py", "Traceback\nKeyError: 3", 1), SUBMIT], {}),
    ("no_action", "nothing was run", [SUBMIT], {}),
    ("unchecked", "b is wrong", [("sort a > b\nsubmit", "", 0)], {"log": "b is wrong"}),
    ("unchecked", "cat", [("cat <<E > b\nls\nE", "", 0), ("echo done", "done", 0), SUBMIT], {}),
    ("unchecked", "sed", [("cat a; sed -i s/a/b/ a && echo ok", "ok", 0), SUBMIT], {}),
    ("wrong_result", "b is wrong", [("sort a > b; cat b 2>/dev/null", "", 0), SUBMIT], {"log": "b is wrong"}),
    (
        "wrong_result",
        "test_b failed",
        [NOT_FOUND, OK, SUBMIT],
        {"log": "FAILED t.py::test_b[1] - no\n1 failed"},
    ),
    ("wrong_result", "TestB failed", [("grep x a", "", 1), SUBMIT], {"log": "--- FAIL: TestB (0s)\nFAIL"}),
    ("unknown", "submitted", [OK, SUBMIT], {}),
]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(("cause", "detail", "steps", "fields"), CASES)
def test_each_cause_is_named_with_its_detail(cause, detail, steps, fields, native):
    (group,) = group_failures([played(*steps, native=native, **fields)])
    assert (group.cause, group.count) == (cause, 1)
    assert detail in group.rollouts[0].detail


def test_groups_leave_out_passes_and_merge_messages_that_differ_in_a_path():
    logs = ["a.txt has the wrong content", "logs/b.csv has the wrong content", "c.txt is not a file"]
    rollouts = [played(OK, SUBMIT, log=log, task=f"task-{n}") for n, log in enumerate(logs)]
    wrong, path = group_failures([played(NO_FILE, SUBMIT), *rollouts, played(*[OK] * 5, reward=1.0)])
    assert (wrong.cause, wrong.count, path.cause, path.count) == ("wrong_result", 3, "wrong_path", 1)
    assert [(detail.count, detail.example.task) for detail in wrong.details] == [(2, "task-0"), (1, "task-2")]


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ('{"commands": [{"keystrokes": "cd /\\n"}, {"keystrokes": "ls\\n"}]}', "cd /\nls"),
        ('<commands><keystrokes duration="1">ls\n</keystrokes></commands>', "ls"),
        ("```python\nprint(1)\n```", "print(1)"),
    ],
)
def test_the_actions_of_other_agents_are_read(reply, text):
    turn = Turn(reply=Message(role="assistant", content=reply))
    (action,) = actions_of(Rollout(key=Key(task="a"), turns=(turn,), stop="max_turns", reward=0))
    assert action.text == text


def write_trial(job: Path, task: str, trajectory: object) -> None:
    trial = job / f"{task}__abcdefg"
    for name in ("agent", "verifier"):
        (trial / name).mkdir(parents=True)
    result = {"task_name": task, "verifier_result": {"rewards": {"reward": 0}}}
    result["agent_result"] = {"n_input_tokens": 7, "n_output_tokens": 2}
    (trial / "result.json").write_text(json.dumps(result))
    (trial / "agent/trajectory.json").write_text(json.dumps(trajectory))
    (trial / "verifier/test-stdout.txt").write_text("FAILED t.py::test_sum - assert 1\n1 failed")


def chat(*steps: tuple[str, str]) -> list[dict]:
    messages: list[dict] = [{"role": "user", "content": "Do it."}]
    for command, output in steps:
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        messages.append({"role": "assistant", "tool_calls": [{"id": "1", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": output})
    return messages


def test_harbor_trials_are_diagnosed_from_chat_messages_or_atif(tmp_path, caplog):
    submit = (f"echo {SUBMIT_MARKER}", SUBMIT_MARKER)
    write_trial(tmp_path, "looped", chat(*[("ls", "a")] * 5))
    write_trial(tmp_path, "stopped", chat(("ls", "a")))
    write_trial(tmp_path, "ignored", chat(("make", "Error: no\n\n(exit_code=2)"), submit))
    write_trial(tmp_path, "damaged", 3)
    call = {"tool_call_id": "1", "function_name": "Bash", "arguments": {"command": "cat b"}}
    seen = {"results": [{"source_call_id": "1", "content": NO_FILE[1]}]}
    steps = [
        {"source": "agent", "tool_calls": [call], "observation": seen},
        {"source": "agent", "message": "Ok"},
    ]
    write_trial(tmp_path, "atif", {"agent": {"name": "other"}, "steps": steps})
    groups = failures_of(tmp_path, read_results(tmp_path).rows)
    assert {group.rollouts[0].task: group.cause for group in groups} == {
        "looped": "loop",
        "stopped": "limit",
        "ignored": "ignored_error",
        "damaged": "wrong_result",
        "atif": "wrong_path",
    }
    assert {group.rollouts[0].verifier for group in groups} == {"test_sum failed"}
    assert dict(report(tmp_path).tokens) == {"prompts": 35, "replies": 10, "rollouts": 5}
    assert "damaged__abcdefg/agent/trajectory.json cannot be read" in caplog.text
