"""Write and read trajectories in the Agent Trajectory Interchange Format (ATIF).

ATIF comes from Harbor, a framework for running agents on tasks. A trajectory is a sequence of steps. A step
here is one message, from the system, the user or the agent. An agent's step also holds the output that it led
to, as its observation.

A rollout's turns form a tree, and a trajectory has no branches. So the branch of the last action becomes the
trajectory, and the other branches are nested in it as the trajectories of sub-agents.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from shellcamp.core.records import Message, Rollout, ToolCall, Turn, latest_action_turn, path_to
from shellcamp.core.scoring import Score, counted_reward
from shellcamp.formats.chat_rows import as_list, as_object, lower_keys, read_tools, reply_of, text_of
from shellcamp.formats.conversations import Conversation, Origin, flaw_of
from shellcamp.formats.terminus_replies import restore_terminus_replies
from shellcamp.models.wire import read_arguments, tool_to_wire
from shellcamp.store.runs import Manifest

Json = dict[str, Any]


_SCORES = TypeAdapter(list[Score])


# Writing.


def agent_name(rollout: Rollout, manifest: Manifest) -> str:
    """Return the name of the agent that played a stored rollout."""
    task = manifest.tasks.get(rollout.key.task)
    of_kind = manifest.settings.get(f"agent.kinds.{task.kind if task else 'terminal'}.name")
    return str(of_kind or manifest.settings.get("agent.name", "unknown"))


def trajectory(
    rollout: Rollout, manifest: Manifest, identity: str, *, user_messages_are_output: bool
) -> Json:
    """Write a rollout as a trajectory whose id is `identity`.

    `manifest` is that of the rollout's folder, and names the agent and the model. Set
    `user_messages_are_output` for an agent that shows the model its commands' output in user messages. Those
    are then written as observations.
    """
    turns = rollout.turns
    agent = {"name": agent_name(rollout, manifest), "version": manifest.version}
    if model := manifest.settings.get("model.name"):
        agent["model_name"] = model
    output_roles = ("tool", "user") if user_messages_are_output else ("tool",)

    parents = {turn.parent for turn in turns}
    leaves = [index for index in reversed(range(len(turns))) if index not in parents]
    # The first leaf becomes the main trajectory, which must hold the last action. Asides, which only ask for
    # text such as a summary, go last.
    last_action = latest_action_turn(turns)
    leaves.sort(key=lambda index: (last_action not in path_to(turns, index), turns[index].aside))
    written: set[int] = set()
    branches = []
    for leaf in leaves:
        branch = _write_branch(turns, path_to(turns, leaf), written, agent, output_roles)
        branches.append(branch | {"trajectory_id": f"{identity}-turn-{leaf}"})
    if branches:
        main = branches.pop(0)
    else:  # A trajectory needs a step.
        main = _write_branch((), (), written, agent, output_roles)
        main["steps"] = [{"step_id": 1, "source": "agent", "message": "", "llm_call_count": 0}]
        main["notes"] = "No model replied in this rollout."

    task = manifest.tasks.get(rollout.key.task)
    outcome = rollout.key.model_dump() | rollout.model_dump(mode="json", exclude={"key", "turns"})
    main |= {
        "session_id": identity,
        "trajectory_id": identity,
        "extra": outcome | {"task_digest": task.digest if task else None},
        "final_metrics": {
            "total_completion_tokens": sum(turn.tokens for turn in turns),
            "total_steps": len(main["steps"]),
        },
    }
    if branches:
        main["subagent_trajectories"] = branches[::-1]
    return main


def _write_branch(
    turns: Sequence[Turn], path: Sequence[int], written: set[int], agent: Json, output_roles: Sequence[str]
) -> Json:
    """Write the turns whose indices are in `path` as a trajectory, and add those indices to `written`.

    A turn that is in `written` already is marked as a copy, so that it is not trained on twice. `agent` is
    ATIF's record of the agent. A message with one of the `output_roles` becomes an observation.
    """
    if path and turns[path[0]].tools:
        agent = agent | {"tool_definitions": [tool_to_wire(tool) for tool in turns[path[0]].tools]}
    steps: list[Json] = []
    ids: list[int] = []
    for index in path:
        turn = turns[index]
        copied = index in written
        for message in turn.messages:
            previous = steps[-1] if steps else {}
            # The output of a tool call is a tool's message, so a user's message after a call is no output.
            is_output = message.role in (("tool",) if "tool_calls" in previous else output_roles)
            if is_output and previous.get("source") == "agent":
                _add_observation(steps[-1], message)
            else:
                steps.append(_write_step(message, copied=copied or message.role == "assistant"))
        ids += turn.prompt_ids
        step = _write_step(turn.reply, copied=copied)
        if not copied:
            step |= _sampling_fields(turn, index, ids)
        steps.append(step)
        ids += turn.sampled_ids
        written.add(index)
    numbered = [{"step_id": number} | step for number, step in enumerate(steps, 1)]
    return {"schema_version": "ATIF-v1.7", "agent": agent, "steps": numbered}


def _write_step(message: Message, *, copied: bool) -> Json:
    """Write a message as a step, which has no number yet."""
    source = {"assistant": "agent", "system": "system"}.get(message.role, "user")
    step: Json = {"source": source, "message": message.content}
    if source == "agent" and message.reasoning:
        step["reasoning_content"] = message.reasoning
    if source == "agent" and message.tool_calls:
        step["tool_calls"] = [_write_call(call) for call in message.tool_calls]
    if copied:
        step["is_copied_context"] = True
    return step


def _write_call(call: ToolCall) -> Json:
    """Write a tool call. ATIF's arguments must be an object, so malformed ones go under `extra`."""
    fields = {"tool_call_id": call.id, "function_name": call.name}
    if isinstance(call.arguments, str):
        return fields | {"arguments": {}, "extra": {"malformed_arguments": call.arguments}}
    return fields | {"arguments": call.arguments}


def _add_observation(step: Json, message: Message) -> None:
    """Add a command's output to the agent's step that asked for it."""
    result = {"content": message.content}
    if message.tool_call_id in (call["tool_call_id"] for call in step.get("tool_calls", ())):
        result["source_call_id"] = str(message.tool_call_id)
    step.setdefault("observation", {"results": []})["results"].append(result)


def _sampling_fields(turn: Turn, index: int, prompt: Sequence[int]) -> Json:
    """Return the fields of a step that say how its reply was sampled: counts, ids and log-probs."""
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


# Reading.


def is_trajectory(value: object) -> bool:
    """Tell whether a JSON value looks like a trajectory."""
    keys = lower_keys(value)
    return "steps" in keys and ("schema_version" in keys or "agent" in keys)


def read_trajectory(value: object, origin: Origin) -> Iterator[Conversation]:
    """Yield the conversation of a trajectory, and then those of its sub-agents.

    What cannot be read raises ValueError, with what is wrong.

    `origin` says where the trajectory was found, and what is already known of its reward.
    """
    root = as_object(value, "the trajectory")
    if isinstance(root.get("extra"), dict):
        origin = _with_exported_outcome(origin, root["extra"])
    agent = as_object(root.get("agent", {}), "`agent`")
    conversation = Conversation(origin, tools=read_tools(agent.get("tool_definitions")))
    for number, step in enumerate(as_list(root.get("steps"), "`steps`"), 1):
        _read_step(conversation, as_object(step, f"step {number}"), f"step {number}")
    restore_terminus_replies(conversation, agent)
    yield conversation
    for nested in as_list(root.get("subagent_trajectories"), "`subagent_trajectories`"):
        yield from read_trajectory(nested, origin)


def _with_exported_outcome(origin: Origin, extra: Json) -> Origin:
    """Add to the origin what `shellcamp export` writes under `extra`: the reward, tampering and the task."""
    reward = extra.get("reward")
    if "reward" not in extra or not isinstance(reward, int | float | None):
        return origin
    if reward is not None and "verifier_reward" not in extra:  # Then `reward` is the verifier's own number.
        reward = counted_reward(reward, _read_scores(extra), tampering=())
    # In a Harbor trial the agent could write this file, so the reward in the trial's own result wins.
    if origin.reward is not None:
        reward = origin.reward
    flaw = origin.flaw or flaw_of(reward, extra.get("tampering"))
    return Origin(origin.place, str(extra.get("task_digest") or ""), reward, flaw)


def _read_scores(extra: Json) -> list[Score]:
    """Return the scores that `shellcamp export` wrote, if there are any."""
    try:
        return _SCORES.validate_python(extra.get("scores", []))
    except ValidationError:  # Another program may mean something else by this key.
        return []


def _read_step(conversation: Conversation, step: Json, what: str) -> None:
    """Add a step's message to the conversation, and then a message for each result that it observed."""
    messages = conversation.messages
    source = str(step.get("source")).strip().lower()
    text = text_of(step.get("message", ""))
    calls = [
        _read_call(as_object(call, "a tool call")) for call in as_list(step.get("tool_calls"), "`tool_calls`")
    ]
    if source == "agent":
        if step.get("is_copied_context") or step.get("llm_call_count") == 0:
            conversation.untrained.add(len(messages))
        if as_object(step.get("extra", {}), "`extra`").get("truncated") is True:
            conversation.cut_short.add(len(messages))
        messages.append(reply_of(text, text_of(step.get("reasoning_content", "")), calls, conversation.tools))
    elif source == "system" and not messages:  # Most templates take a system message only at the start.
        messages.append(Message(role="system", content=text))
    elif source in ("system", "user"):
        messages.append(Message(role="user", content=text))
    else:
        raise ValueError(f"{what} has the source {source!r:.60}; use system, user or agent")

    role: Any = "tool" if messages[-1].tool_calls else "user"
    observation = as_object(step.get("observation", {}), "`observation`")
    for entry in as_list(observation.get("results"), "`results`"):
        result = as_object(entry, "a result")
        call_id = text_of(result["source_call_id"]) if "source_call_id" in result else None
        if "content" in result or call_id:
            messages.append(
                Message(role=role, content=text_of(result.get("content", "")), tool_call_id=call_id)
            )


def _read_call(call: Json) -> ToolCall:
    """Read a tool call, with the malformed arguments that `_write_call` may have kept."""
    malformed = as_object(call.get("extra", {}), "`extra`").get("malformed_arguments")
    if malformed is None and not call.get("function_name"):
        raise ValueError("a tool call has no `function_name`")
    return ToolCall(
        id=text_of(call.get("tool_call_id", "")),
        name=text_of(call.get("function_name", "")),
        arguments=read_arguments(call.get("arguments", {})) if malformed is None else text_of(malformed),
    )
