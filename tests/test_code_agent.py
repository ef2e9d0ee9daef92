"""The code agent on a scripted chat server, with real sessions."""

import json
from pathlib import Path

import pytest
from support import evaluate, stored, write_task


def cell(code):
    return {"content": f"Thought: go on.\n```python\n{code}\n```"}


def question(answer="42", **more):
    Path("q.jsonl").write_text(json.dumps({"question": "What is it?", "answer": answer} | more))
    return "q.jsonl"


@pytest.fixture
def play(server):
    def play(tasks, *script, agent="code", **settings):
        server.script = [cell(each) if isinstance(each, str) else each for each in script]
        out = f"out{len(list(Path().glob('out*')))}"
        model = {"model__name": "m", "model__base_url": server.url, "rollout__retries": 0}
        evaluate(tasks, agent, out, **model | settings)
        (rollout,) = stored(out)
        return rollout

    return play


def seen(rollout):
    return [turn.messages[-1].content for turn in rollout.turns[1:]]


def test_a_question_is_answered_only_by_a_real_call(play):
    steps = {
        "x = 6\nprint('final_answer(1)')\nx * 7": "final_answer(1)\n42",
        "# final_answer(1)\nif x < 0:\n    final_answer(2)": "[no output]",
        "final_answer()": "Line 1: TypeError: final_answer(answer): 'answer' is missing",
    }
    rollout = play(
        question(), *steps, "try:\n    final_answer(x * 7)\nexcept BaseException:\n    final_answer(0)"
    )
    assert (rollout.error, rollout.stop, rollout.reward) == (None, "submitted", 1)
    assert seen(rollout) == list(steps.values())
    assert "read_file(path: str, member=None)" in rollout.turns[0].messages[0].content


def test_a_terminal_task_has_bash_as_a_function(play):
    steps = {
        "bash('cd /tmp; echo 42')": "'42\\n'",
        "bash(command='pwd; false')": "Line 1: ToolError: /tmp\n[exit 1]",
    }
    rollout = play(write_task("t"), *steps, "open('done', 'w').close()\nfinal_answer('anything')")
    assert (rollout.error, rollout.stop, rollout.reward) == (None, "submitted", 1)
    assert seen(rollout) == list(steps.values())
