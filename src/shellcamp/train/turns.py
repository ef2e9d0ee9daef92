"""Find the flawed turns of a rollout. Distillation does not train on them, and RL can penalise them.

A turn has at most one flaw, which is the first of these that applies.

- It is `empty` if its reply has neither text nor calls.
- It is `malformed` if the agent found no action in its reply.
- It is `repeated` if it does what an earlier turn did, with no new action in between, and gets the same
  output. So running the tests again after an edit is no repeat, and neither is watching a log that grows.
- It is `failed` if one of its calls failed or timed out.

A turn that submits has no flaw, since grading judges it. Neither has an aside, which is a turn that asks the
model for text, such as a summary, and not for an action. With `agent.submit_on_failure = false`, a turn may
fail and so not submit. It does not count as `failed` if the model then submits with no further command.
"""

from collections.abc import Collection
from typing import Literal

from shellcamp.agents.bash import split_submit
from shellcamp.agents.shell import actions_in
from shellcamp.agents.spec import spec_of
from shellcamp.core.records import FINAL_ANSWER, Message, Rollout
from shellcamp.recipe import AgentSettings, RlSettings
from shellcamp.recipe.training import TurnFlaw

Flaw = Literal["empty"] | TurnFlaw


def flawed_turns(rollout: Rollout, agent: AgentSettings) -> dict[int, Flaw]:
    """Return the flaw of each turn that has one, by the turn's index. `agent` played the rollout."""
    unread = spec_of(agent).unread_turns(rollout)
    repeated = _repeated_turns(rollout, unread)
    failed = {call.turn for call in rollout.calls or () if call.failed}
    failed -= _failed_on_purpose(rollout, agent)
    flaws: dict[int, Flaw] = {}
    for index, turn in enumerate(rollout.turns):
        reply = turn.reply
        if turn.aside or index in rollout.submissions:
            continue
        if not (reply.content.strip() or reply.tool_calls):
            flaws[index] = "empty"
        elif index in unread or any(isinstance(call.arguments, str) for call in reply.tool_calls):
            flaws[index] = "malformed"
        elif index in repeated:
            flaws[index] = "repeated"
        elif index in failed:
            flaws[index] = "failed"
    return flaws


def turn_penalties(rollout: Rollout, agent: AgentSettings, settings: RlSettings) -> dict[int, float]:
    """Return what each penalised turn loses of its advantage, by the turn's index."""
    costs: dict[Flaw, float] = {
        "empty": settings.empty_penalty,
        "malformed": settings.malformed_penalty,
        "repeated": settings.repeat_penalty,
    }
    return {index: costs[flaw] for index, flaw in flawed_turns(rollout, agent).items() if costs.get(flaw)}


def action_of(reply: Message) -> str:
    """Return what a reply does: its tool calls, or else its fenced code, or else its whole text."""
    if reply.tool_calls:
        return repr([(call.name, call.arguments) for call in reply.tool_calls])
    fenced_blocks = reply.content.split("```")[1::2]
    return "".join(fenced_blocks) or reply.content


def _failed_on_purpose(rollout: Rollout, agent: AgentSettings) -> set[int]:
    """Return the turns whose submit was held back by a failure, and after which the model only submitted."""
    if agent.submit_on_failure:
        return set()
    with_commands = {call.turn for call in rollout.calls or () if call.tool != FINAL_ANSWER.name}
    found = set()
    for index in set(rollout.submissions) - with_commands:
        parent = rollout.turns[index].parent
        if parent is not None and _asks_to_submit(rollout.turns[parent].reply, agent.submit):
            found.add(parent)
    return found


def _asks_to_submit(reply: Message, submit: str) -> bool:
    command = actions_in(reply, native=bool(reply.tool_calls))[-1].command or ""
    return split_submit(command, submit, with_answer=True).submits


def _repeated_turns(rollout: Rollout, unread: Collection[int]) -> set[int]:
    """Return the turns that did again what could tell the agent nothing new. `unread` turns did nothing."""
    # A turn's output is known only if another turn continues it.
    outputs = {turn.parent: turn.messages[0].content for turn in rollout.turns if turn.messages}
    repeated = set()
    known: set[str] = set()
    since_new: dict[str, int] = {}  # This has the latest turn of each action since the last new one.
    for index, turn in enumerate(rollout.turns):
        if turn.aside or index in unread:
            continue
        action = action_of(turn.reply)
        if action not in known:
            known.add(action)
            since_new.clear()
        elif action in since_new:
            before, now = outputs.get(since_new[action]), outputs.get(index)
            if before == now or None in (before, now):
                repeated.add(index)
        since_new[action] = index
        if index in rollout.submissions:  # The next instruction of the task starts afresh.
            known.clear()
    return repeated
