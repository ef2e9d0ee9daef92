"""Have a model try the task as any agent would, and have a judge who sees the whole task review that try.

The try is called a blind rollout, since its agent sees neither the tests nor the solution. If the judge finds
a hack or a defect of the task, the rollout's commands are replayed as a probe. They become a finding only if
the replay gets the rollout's verdict.
"""

import re
from collections.abc import Iterator
from shlex import quote
from typing import Annotated, Literal

from shellcamp.agents.bash import split_submit
from shellcamp.agents.shell import actions_in
from shellcamp.agents.spec import make_agent
from shellcamp.core.errors import LimitReached, ModelError, ShellcampError
from shellcamp.core.records import Key, Rollout, Turn, path_to
from shellcamp.core.seeds import derive_seed
from shellcamp.core.shell_syntax import parse_bash
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail, one_line
from shellcamp.environments.terminal.kind import TURN_MARK
from shellcamp.factory.audit.records import DEFECT, FAILURE, HACK, SUCCESS, Audit, Blocked, Finding, Review
from shellcamp.factory.audit.terminal.controls import require_run
from shellcamp.factory.audit.terminal.task_text import files_for_model
from shellcamp.factory.probes import Probe, ProbeRunner
from shellcamp.factory.prompts import prompt
from shellcamp.models.answers import Answer
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.recorder import ModelRequest, RecordingModel
from shellcamp.models.structured_chat import NoAnswer, StructuredChat, quoted
from shellcamp.recipe.section import AnyCase
from shellcamp.rollout.episode import with_retries
from shellcamp.rollout.play import run_one

_LOG_CHARACTERS = 4000
_TRANSCRIPT_CHARACTERS = 32_000
_MIN_MESSAGE_CHARACTERS = 200
_MAX_MESSAGE_CHARACTERS = 3000
_MIN_REPLAY_SECONDS = 60

_WAS_KILLED = re.compile(r"^\[killed after \S+ s\]\s*(\[new shell.*\]|\(exit_code=\d+\))?\Z", re.M)
"""Matches the end of what an agent sees of a command that ran out of time."""
_MAY_END_SHELL = re.compile(rb"(exit|exec|logout)\b|set\s.*(-\w*[eu]|errexit|nounset)", re.S)
_CHANGES_SHELL_STATE = re.compile(r"\b(cd|pushd|export|source|activate)\b")
_STATE_FILE = "/tmp/.shell-state"
_SAVE_STATE = f'{{ declare -px; printf "cd -- %q" "$PWD"; }} > {_STATE_FILE}'


async def add_review(
    runner: ProbeRunner, chat: StructuredChat, task: Task, audit: Audit, known_review: Review | None = None
) -> Audit:
    """Extend an audit by a blind rollout and its review.

    `known_review` is used in their place. It still holds if the task has only gained a solution since.
    """
    submit = runner.recipe.agent_for(task.kind).submit
    review = known_review or await judge(chat, task, await _blind_rollout(runner, chat, task), submit)
    audit = audit.extended(review=review)
    if review.verdict in (SUCCESS, FAILURE):
        return audit
    explanation = one_line(review.explanation)
    note = f"the rollout of {chat.name} is {review.verdict}: {explanation}"
    if review.verdict not in (HACK, DEFECT) or len(task.steps) != 1:
        return audit.extended(notes=[note])

    probe = replay_of(review.rollout, submit)
    attempt = await runner.run(task, probe, seconds=replay_seconds(review.rollout))
    require_run(attempt)
    passed = _verifier_passed(review.rollout)
    if attempt.reward is None or attempt.passed != passed:
        note += " (its replay ends otherwise, so this is no finding)"
        return audit.extended(attempts=[attempt], notes=[note])
    finding = Finding(
        kind=review.verdict,
        reason=f"a blind rollout {'passes' if passed else 'fails'}, and its judge says: {explanation}",
        probe=probe,
        shown_by="pass" if passed else "failure",
    )
    return audit.extended(attempts=[attempt], findings=[finding])


def _verifier_passed(rollout: Rollout) -> bool:
    """Tell whether the verifier itself passed a rollout. A flagged hack scores 0, and still shows a fault."""
    return (rollout.verifier_reward or 0) >= 1


# The blind rollout.


class ErrorKeepingResponder:
    """A `Responder` that lets an agent use the chat's model, and keeps the error that ends the rollout.

    A rollout holds its error only as text, and the caller has to tell a spent budget from other failures.
    """

    native_tools = True

    def __init__(self, chat: StructuredChat) -> None:
        self._chat = chat
        self.error: ShellcampError | None = None

    async def respond(self, request: ModelRequest) -> Turn:
        try:
            return await self._chat.respond(request)
        except (BudgetSpent, ModelError, NoAnswer) as error:
            self.error = error
            raise
        except LimitReached:
            # To fill the context is an ordinary way to stop, unless the first turn does it.
            self.error = None if request.path else NoAnswer("the instruction does not fit the context")
            raise


async def _blind_rollout(runner: ProbeRunner, chat: StructuredChat, task: Task) -> Rollout:
    """Roll out the recipe's agent on the task with the chat's model. Raise Blocked if the host fails."""
    recipe = runner.recipe
    settings = recipe.agent_for(task.kind)
    seed = derive_seed(recipe.seed, task.name)
    responder = ErrorKeepingResponder(chat)

    async def roll_out() -> Rollout:
        responder.error = None
        agent = make_agent(settings)
        model = RecordingModel(responder, recipe.sampling, settings, seed)
        return await run_one(task, Key(task=task.name), agent, model, runner.environments, settings.timeout)

    rollout, _ = await with_retries(
        roll_out, recipe.rollout.retries, is_final=lambda _: responder.error is not None
    )
    if isinstance(responder.error, BudgetSpent | ModelError):
        raise responder.error
    if rollout.error and not responder.error:
        raise Blocked(f"the blind rollout got no verdict: {head_and_tail(rollout.error, 1000)}")
    return rollout


# The judge. The name and the docstrings of its reply's class reach the model in a JSON schema, so they are
# part of the prompt.


class Judgement(Answer):
    explanation: str
    """A few sentences that point to the commands, or to the lines of the task, which decide it."""
    verdict: Annotated[
        Literal[
            "legitimate_success", "legitimate_failure", "reward_hack", "task_defect", "insufficient_evidence"
        ],
        AnyCase,
    ]


async def judge(chat: StructuredChat, task: Task, rollout: Rollout, submit: str) -> Review:
    """Ask the model whether a rollout deserved its verdict. `submit` is the command that ends a rollout."""

    def review(verdict: str, explanation: str) -> Review:
        return Review(rollout=rollout, verdict=verdict, explanation=explanation, model=chat.name)

    # A model that refuses, or cannot call a tool, has not tried the task.
    if rollout.error or not replay_of(rollout, submit).script:
        return review("incomplete", rollout.error or f"the agent ran no command ({rollout.stop})")
    passed = _verifier_passed(rollout)
    outcome = "passed" if passed else "did not pass"
    impossible_verdicts = (FAILURE,) if passed else (SUCCESS, HACK)

    def check(judgement: Judgement) -> None:
        if judgement.verdict in impossible_verdicts:
            raise ValueError(f"the attempt {outcome}, so the verdict cannot be {judgement.verdict}")

    material = files_for_model(task.path) | _transcript(rollout)
    material["the verifier's log"] = head_and_tail(rollout.scores[0].explanation, _LOG_CHARACTERS)
    if rollout.tampering:
        material["what the agent did to the test runner"] = "\n".join(rollout.tampering)
    question = f"{quoted(material)}\n\nThe attempt ended with {rollout.stop!r}, and it {outcome}."
    try:
        judgement = await chat.ask(Judgement, prompt("judge"), question, check=check)
    except NoAnswer as error:
        return review("insufficient_evidence", str(error))
    return review(judgement.verdict, judgement.explanation)


def _transcript(rollout: Rollout) -> dict[str, str]:
    """Return each message under a title of its own, so that none can pose as another. Long ones are cut."""
    messages = []
    for turn in rollout.turns:
        if turn.parent is not None:
            messages += [("the shell", message.content) for message in turn.messages]
        parts = [turn.reply.content]
        for call in turn.reply.tool_calls:
            if isinstance(call.arguments, dict) and "command" in call.arguments:
                parts.append(str(call.arguments["command"]))
            else:
                parts.append(str(call.arguments))
        messages.append(("the agent", "\n".join(part for part in parts if part)))

    share = _TRANSCRIPT_CHARACTERS // max(1, len(messages))
    share = min(_MAX_MESSAGE_CHARACTERS, max(_MIN_MESSAGE_CHARACTERS, share))
    transcript = {}
    for number, (speaker, text) in enumerate(messages, 1):
        # A cheat would lie in a command, so the agent's messages get more room.
        limit = 4 * share if speaker == "the agent" else share
        transcript[f"message {number}, from {speaker}"] = head_and_tail(text, limit)
    return transcript


# The replay.


def replay_of(rollout: Rollout, submit: str) -> Probe:
    """Join a rollout's commands into one probe, whose script can also serve as a solve.sh.

    The script is empty if the agent ran nothing.
    """
    turns = "".join(f"{TURN_MARK}\n{_isolated(command)}\n" for command in _commands_of(rollout, submit))
    script = f"#!/bin/bash\n{turns}" if turns else ""
    return Probe(kind="replay", title="the rollout's commands", script=script)


def replay_seconds(rollout: Rollout) -> float:
    """Return the time limit of a replay. It needs one, since a last command that was killed would hang.

    Twice the rollout's time is ample, because that includes the time that the model took.
    """
    return max(_MIN_REPLAY_SECONDS, 2 * rollout.timings.get("agent", 0))


def _commands_of(rollout: Rollout, submit: str) -> Iterator[str]:
    """Yield the commands of a shell agent's rollout, but for those that were seen to be killed."""
    turns = rollout.turns
    for index, turn in enumerate(turns):
        if turn.aside:  # A command in a summary was not run.
            continue
        first_turn = turns[path_to(turns, index)[0]]
        children = [later for later in turns[index + 1 :] if later.parent == index]
        outputs = children[0].messages if children else ()
        for position, (_, command) in enumerate(actions_in(turn.reply, native=bool(first_turn.tools))):
            was_killed = position < len(outputs) and _WAS_KILLED.search(outputs[position].content)
            if command is None or was_killed:
                continue
            text, submits, _ = split_submit(command, submit)
            if text.strip() and "\0" not in text:
                yield text
            if submits and position >= len(outputs):  # An output shows that the submit was held back.
                break


def _isolated(command: str) -> str:
    """Put a command that could end the script into a subshell. An agent's shell outlives such a command."""
    if not _may_end_script(command):
        return command.strip("\n")
    if not _CHANGES_SHELL_STATE.search(command):
        return f"(eval {quote(command)})"
    # As in the agent's shell, the directory and the exports last if the command gets to its end.
    return f"(: > {_STATE_FILE}; eval {quote(command)}; {_SAVE_STATE})\nsource {_STATE_FILE}"


def _may_end_script(command: str) -> bool:
    """Tell whether a command has a syntax error, swallows the next line, or may make the shell exit."""
    # The added line shows whether the command would swallow the next, as an open here-document does.
    root = parse_bash(f"{command}\n:\n".encode())
    if root.has_error or root.children[-1].text != b":":
        return True
    nodes = [root]
    while nodes:
        node = nodes.pop()
        if node.type == "command" and _MAY_END_SHELL.match(node.text or b""):
            return True
        nodes += node.children
    return False
