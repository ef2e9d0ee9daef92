"""Find the turns in whose reply the agent could read no action, and say what was wrong with each.

A rollout does not record this. Which turns they are follows from the agent's `AgentSpec`, as in training, and
the reason follows from the reply.
"""

from contextlib import suppress
from pathlib import Path

from shellcamp.agents.fences import code_blocks
from shellcamp.core.errors import InputError
from shellcamp.core.records import Rollout, Turn, path_to
from shellcamp.store.runs import MANIFEST
from shellcamp.viewer.site import Site

_INTERRUPTING_STOPS = ("timeout", "error")
"""After these stops, the agent may not have got to act on the last reply."""


def agent_of(site: Site, folder: Path, task: str) -> str | None:
    """Return the name of the agent that played a task in an evaluation or a stage, if that is recorded."""
    with suppress(InputError, OSError):  # The folder's page says that run.json is damaged.
        manifest = site.manifest(folder if site.has_file(folder / MANIFEST) else folder.parent)
        if entry := manifest.tasks.get(task):
            settings = manifest.settings
            name: str | None = settings.get(f"agent.kinds.{entry.kind}.name") or settings.get("agent.name")
            return name
    return None


def malformed_turns(rollout: Rollout, agent: str | None) -> dict[int, str]:
    """Return the reason for each malformed turn, by its index.

    Without the agent's name, only tool calls that did not parse are found.
    """
    unread = _unread_turns(rollout, agent) if agent else set()
    reasons = {}
    for index, turn in enumerate(rollout.turns):
        has_broken_call = any(isinstance(call.arguments, str) for call in turn.reply.tool_calls)
        if not turn.aside and (index in unread or has_broken_call):
            root = rollout.turns[path_to(rollout.turns, index)[0]]
            reasons[index] = _reason(turn, root)
    return reasons


def _unread_turns(rollout: Rollout, agent: str) -> set[int]:
    from shellcamp.agents.spec import spec_named  # It imports the environments, which would slow every start.

    try:
        unread = set(spec_named(agent).unread_turns(rollout))
    except InputError:  # Another release wrote the folder, and had an agent that this one lacks.
        return set()
    if rollout.stop in _INTERRUPTING_STOPS:
        unread.discard(len(rollout.turns) - 1)
    return unread


def _reason(turn: Turn, root: Turn) -> str:
    """Say why a reply holds no action. `root` began its conversation, and has the tools and the prompt."""
    reply = turn.reply
    if turn.truncated:
        return "the reply was cut off before its action was complete"
    if reply.tool_calls:
        return _reason_of_calls(turn, root)
    if not reply.content.strip():
        return "the reply is empty"
    if root.tools:
        return "the reply calls no tool"
    blocks = code_blocks(reply.content, "bash")
    if not blocks:
        return "the reply has no code block, and no other action that the agent reads"
    if not all(block.complete for block in blocks):
        return "a code block is never closed"
    if len(blocks) > 1:
        return f"the reply has {len(blocks)} code blocks, and may have only one"
    if not blocks[0].text.strip():
        return "the code block is empty"
    return f"the agent cannot run this block, which is labelled {blocks[0].language or 'with no language'}"


def _reason_of_calls(turn: Turn, root: Turn) -> str:
    required = {tool.name: tool.parameters.get("required", ()) for tool in root.tools}
    for call in turn.reply.tool_calls:
        if not call.name:
            return "the tool call cannot be parsed"
        if isinstance(call.arguments, str):
            return f"the arguments of {call.name} are not a JSON object"
        if call.name not in required:
            return f"no tool {call.name} was offered"
        if missing := [name for name in required[call.name] if name not in call.arguments]:
            return f"the call of {call.name} lacks the argument {missing[0]}"
    return "an argument of the call has the wrong type"
