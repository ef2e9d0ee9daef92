"""A rollout as a trajectory in Harbor's Agent Trajectory Interchange Format."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shellcamp.core.records import Message, Rollout, ToolCall, Turn, path_to
from shellcamp.core.scoring import Score, counted_reward
from shellcamp.formats.chat_rows import fields, items, read_tools, reply_of, text_of
from shellcamp.formats.conversations import Conversation, Origin, flaw_of
from shellcamp.formats.terminus_replies import restore_terminus_replies
from shellcamp.models.wire import read_arguments, tool_to_wire
from shellcamp.store.runs import Manifest

Json = dict[str, Any]


def agent_name(rollout: Rollout, manifest: Manifest) -> str:
    """Return the name of the agent that played a stored rollout."""
    task, settings = manifest.tasks.get(rollout.key.task), manifest.settings
    of_kind = settings.get(f"agent.kinds.{task.kind if task else 'terminal'}.name")
    return str(of_kind or settings.get("agent.name", "unknown"))


def trajectory(
    rollout: Rollout, manifest: Manifest, identity: str, *, user_messages_are_output: bool
) -> Json:
    """Convert a rollout. ATIF is a line and turns form a tree, so the other lines nest in the last turn's.

    With `user_messages_are_output`, what the agent sent as the user after a reply is an observation.
    """
    turns = rollout.turns
    parents = {turn.parent for turn in turns}
    leaves = [index for index in reversed(range(len(turns))) if index not in parents]
    told: set[int] = set()
    task = manifest.tasks.get(rollout.key.task)
    agent = {"name": agent_name(rollout, manifest), "version": manifest.version}
    if model := manifest.settings.get("model.name"):
        agent["model_name"] = model
    output_roles = ("tool", "user") if user_messages_are_output else ("tool",)
    leaves.sort(key=lambda index: turns[index].aside)  # A sub-call may be the last turn.
    main, *branches = [
        _line(turns, path_to(turns, leaf), told, agent, output_roles)
        | {"trajectory_id": f"{identity}-turn-{leaf}"}
        for leaf in leaves
    ] or [_line((), (), told, agent, output_roles)]
    if not turns:  # A trajectory needs a step.
        main["steps"] = [{"step_id": 1, "source": "agent", "message": "", "llm_call_count": 0}]
        main["notes"] = "No model replied in this rollout."
    outcome = rollout.key.model_dump() | rollout.model_dump(mode="json", exclude={"key", "turns"})
    return main | {
        "session_id": identity,
        "trajectory_id": identity,
        "extra": outcome | {"task_digest": task.digest if task else None},
        "final_metrics": {
            "total_completion_tokens": sum(turn.tokens for turn in turns),
            "total_steps": len(main["steps"]),
        },
        **({"subagent_trajectories": branches[::-1]} if branches else {}),
    }


def _line(
    turns: Sequence[Turn], path: Sequence[int], told: set[int], agent: Json, output_roles: Sequence[str]
) -> Json:
    """Turns in `told` are already in another line. Marked as copies, they are not trained on twice."""
    if path and (tools := turns[path[0]].tools):
        agent = agent | {"tool_definitions": [tool_to_wire(tool) for tool in tools]}
    steps: list[Json] = []
    ids: list[int] = []
    for index in path:
        turn, copied = turns[index], index in told
        for message in turn.messages:
            if message.role in output_roles and steps and steps[-1]["source"] == "agent":
                _observe(steps[-1], message)
            else:
                steps.append(_step(message, copied=copied or message.role == "assistant"))
        ids += turn.prompt_ids
        steps.append(_step(turn.reply, copied=copied) | ({} if copied else _sampling(turn, index, ids)))
        ids += turn.sampled_ids
        told.add(index)
    numbered = [{"step_id": number} | step for number, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.7", "agent": agent, "steps": numbered}


def _step(message: Message, *, copied: bool) -> Json:
    source = {"assistant": "agent", "system": "system"}.get(message.role, "user")
    step: Json = {"source": source, "message": message.content}
    if source == "agent" and message.reasoning:
        step["reasoning_content"] = message.reasoning
    if source == "agent" and message.tool_calls:
        step["tool_calls"] = [_call(call) for call in message.tool_calls]
    return step | ({"is_copied_context": True} if copied else {})


def _call(call: ToolCall) -> Json:
    fields = {"tool_call_id": call.id, "function_name": call.name}
    if isinstance(call.arguments, str):
        return fields | {"arguments": {}, "extra": {"malformed_arguments": call.arguments}}
    return fields | {"arguments": call.arguments}


def _observe(step: Json, message: Message) -> None:
    result = {"content": message.content}
    if message.tool_call_id in (call["tool_call_id"] for call in step.get("tool_calls", ())):
        result["source_call_id"] = str(message.tool_call_id)
    step.setdefault("observation", {"results": []})["results"].append(result)


def _sampling(turn: Turn, index: int, prompt: Sequence[int]) -> Json:
    metrics: Json = {"completion_tokens": turn.tokens}
    if turn.prompt_tokens or turn.sampled_ids:
        metrics["prompt_tokens"] = turn.prompt_tokens or len(prompt)
    if turn.sampled_ids:
        metrics["prompt_token_ids"] = list(prompt)
        metrics["completion_token_ids"] = list(turn.sampled_ids)
    if turn.logprobs:
        metrics["logprobs"] = list(turn.logprobs)
    extra = {"turn": index, "truncated": turn.truncated, "policy_versions": turn.versions}
    return {"llm_call_count": 1, "metrics": metrics, "extra": extra}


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
    calls = [
        _read_call(fields(each, "a tool call")) for each in items(step.get("tool_calls"), "`tool_calls`")
    ]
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


def _read_call(call: dict[str, Any]) -> ToolCall:
    malformed = fields(call.get("extra", {}), "`extra`").get("malformed_arguments")
    if malformed is None and not call.get("function_name"):
        raise ValueError("a tool call has no `function_name`")
    return ToolCall(
        id=text_of(call.get("tool_call_id", "")),
        name=text_of(call.get("function_name", "")),
        arguments=read_arguments(call.get("arguments", {})) if malformed is None else text_of(malformed),
    )
