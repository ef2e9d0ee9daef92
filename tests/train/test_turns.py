"""Flawed turns are found, and sound ones that look like them are not."""

import pytest

from shellcamp import AgentSettings, Message, ToolCall
from shellcamp.core.records import Call
from shellcamp.train.turns import flawed_turns
from tests.support.rollouts import rollout_of, turn


def played(*steps, submits=()):
    """A rollout of the bash agent. A step is a command and its output, and one that says `error` failed."""
    turns, calls, shown = [], [], "Do it."
    for index, (command, output) in enumerate(steps):
        text = f"Step {index}.\n```bash\n{command}\n```"
        turns.append(turn(text, index - 1 if index else None, Message(role="user", content=shown)))
        calls.append(Call(turn=index, tool="bash", failed=output == "error"))
        shown = output
    return rollout_of(1, *turns).model_copy(update={"calls": tuple(calls), "submissions": submits})


@pytest.mark.parametrize(
    ("steps", "repeated"),
    [
        ("ls:a ls:a ls:a", [1, 2]),
        ("ls:a pwd:b ls:a pwd:b ls:a", [3, 4]),
        ("edit1:_ test:red edit2:_ test:red", []),
        ("tail:1 tail:2 tail:3 done:_", []),
    ],
    ids=["a loop", "a loop of two", "testing after an edit", "watching a log"],
)
def test_a_command_is_a_repeat_only_if_it_could_show_nothing_new(steps, repeated):
    rollout = played(*(step.split(":") for step in steps.split()))
    assert flawed_turns(rollout, AgentSettings()) == dict.fromkeys(repeated, "repeated")


def test_a_submission_has_no_flaw_and_the_next_instruction_starts_afresh():
    rollout = played(("grep x", "error"), ("grep x", "error"), ("grep x", "error"), submits=(1,))
    assert flawed_turns(rollout, AgentSettings()) == {0: "failed", 2: "failed"}


def test_a_failure_that_the_model_stands_by_has_no_flaw():
    rollout = played(("dif a b", "error"), ("diff a b\nsubmit", "error"), ("submit", ""), submits=(2,))
    rollout = rollout.model_copy(update={"calls": rollout.calls[:2]})
    assert flawed_turns(rollout, AgentSettings(submit_on_failure=False)) == {0: "failed"}
    assert flawed_turns(rollout, AgentSettings()) == {0: "failed", 1: "failed"}
    stray = played(("ls nosuch", "error"), ("submit", ""), submits=(1,))
    stray = stray.model_copy(update={"calls": stray.calls[:1]})
    assert flawed_turns(stray, AgentSettings(submit_on_failure=False)) == {0: "failed"}


def test_only_an_agent_that_can_tell_calls_a_reply_without_an_action_malformed():
    broken = Message(role="assistant", tool_calls=(ToolCall(id="1", name="bash", arguments="{"),))
    complaint = Message(role="user", content="Previous response had parsing errors:\nno JSON")
    turns = [
        turn("Hello."),
        turn(" ", 0, complaint),
        turn(broken, 1),
        turn("Hi."),
        turn("In short", aside=True),
    ]
    rollout = rollout_of(0, *turns).model_copy(update={"calls": ()})
    certain = {1: "empty", 2: "malformed"}
    assert flawed_turns(rollout, AgentSettings()) == certain | {0: "malformed", 3: "malformed"}
    assert flawed_turns(rollout, AgentSettings(name="terminus-2")) == certain | {0: "malformed"}
    assert flawed_turns(rollout, AgentSettings(name="command")) == certain
