"""The conversations in an ATIF trajectory."""

from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shellcamp.core.records import Message, ToolCall
from shellcamp.core.scoring import Score, counted_reward
from shellcamp.formats.chat_rows import fields, items, read_tools, reply_of, text_of
from shellcamp.formats.conversations import Conversation, Origin, flaw_of
from shellcamp.formats.terminus_replies import restore_terminus_replies
from shellcamp.models.wire import read_arguments

_SCORES = TypeAdapter(list[Score])


def is_trajectory(value: object) -> bool:
    keys = {str(key).lower() for key in value} if isinstance(value, dict) else set()
    return "steps" in keys and bool(keys & {"schema_version", "agent"})


def read_trajectory(value: object, origin: Origin) -> Iterator[Conversation]:
    """Raises ValueError, with what is wrong."""
    root = fields(value, "the trajectory")
    extra = root["extra"] if isinstance(root.get("extra"), dict) else {}
    if "reward" in extra and isinstance(reward := extra["reward"], int | float | None):  # As `export` writes.
        if reward is not None and "verifier_reward" not in extra:  # Then it is the verifier's own number.
            reward = counted_reward(reward, _scores(extra), tampering=())
        # In a trial the agent wrote this file, so the verifier's reward comes first.
        reward = reward if origin.reward is None else origin.reward
        flaw = origin.flaw or flaw_of(reward, extra.get("tampering"))
        origin = Origin(origin.place, str(extra.get("task_digest") or ""), reward, flaw)
    agent = fields(root.get("agent", {}), "`agent`")
    conversation = Conversation(origin, tools=read_tools(agent.get("tool_definitions")))
    for number, step in enumerate(items(root.get("steps"), "`steps`"), 1):
        _add_step(conversation, fields(step, f"step {number}"), f"step {number}")
    restore_terminus_replies(conversation, agent)
    yield conversation
    for nested in items(root.get("subagent_trajectories"), "`subagent_trajectories`"):
        yield from read_trajectory(nested, origin)


def _scores(extra: dict[str, Any]) -> list[Score]:
    try:
        return _SCORES.validate_python(extra.get("scores", []))
    except ValidationError:  # Another program may mean something else by this key.
        return []


def _add_step(conversation: Conversation, step: dict[str, Any], what: str) -> None:
    messages, source = conversation.messages, str(step.get("source")).strip().lower()
    text = text_of(step.get("message", ""))
    calls = [_call(fields(each, "a tool call")) for each in items(step.get("tool_calls"), "`tool_calls`")]
    if source == "agent":
        if step.get("is_copied_context") or step.get("llm_call_count") == 0:
            conversation.untrained.add(len(messages))
        if fields(step.get("extra", {}), "`extra`").get("truncated") is True:
            conversation.cut_short.add(len(messages))
        messages.append(reply_of(text, text_of(step.get("reasoning_content", "")), calls, conversation.tools))
    elif source not in ("system", "user"):
        raise ValueError(f"{what} has the source {source!r:.60}; use system, user or agent")
    else:  # Most templates take a system message only at the start.
        messages.append(
            Message(role="system" if source == "system" and not messages else "user", content=text)
        )
    role: Any = "tool" if messages[-1].tool_calls else "user"
    for each in items(fields(step.get("observation", {}), "`observation`").get("results"), "`results`"):
        result = fields(each, "a result")
        call_id = text_of(result["source_call_id"]) if "source_call_id" in result else None
        if "content" in result or call_id:
            messages.append(
                Message(role=role, content=text_of(result.get("content", "")), tool_call_id=call_id)
            )


def _call(call: dict[str, Any]) -> ToolCall:
    malformed = fields(call.get("extra", {}), "`extra`").get("malformed_arguments")
    if malformed is None and not call.get("function_name"):
        raise ValueError("a tool call has no `function_name`")
    return ToolCall(
        id=text_of(call.get("tool_call_id", "")),
        name=text_of(call.get("function_name", "")),
        arguments=read_arguments(call.get("arguments", {})) if malformed is None else text_of(malformed),
    )
