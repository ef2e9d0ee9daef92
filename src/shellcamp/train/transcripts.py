"""Conversations to examples, with the ids that a rollout of this model would have had."""

from collections.abc import Iterator

from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Example, Message
from shellcamp.core.tally import Tally
from shellcamp.formats.conversations import Conversation, reply_flaw

_TRUNCATED = "truncated after the last reply that fits model.context"


def transcribe(conversation: Conversation, renderer: Renderer, context: int, tally: Tally) -> list[Example]:
    """Several, where reasoning is stripped on the way. What is lost goes to the tally."""
    place, messages = conversation.origin.place, conversation.messages
    calls = [call for message in messages for call in message.tool_calls if isinstance(call.arguments, dict)]
    if not renderer.native_tools and (conversation.tools or calls or any(m.role == "tool" for m in messages)):
        tally.drop("uses tools, which the model's template lacks", place)
        return []
    changes: set[str] = set()
    try:
        examples = [each for each in _samples(conversation, renderer, context, changes) if any(each.weights)]
    except Exception as error:  # Templates raise whatever they like at what they do not support.
        tally.drop("the model's template rejects it", f"{place}: {error}")
        return []
    if not examples:
        fits = _TRUNCATED not in changes
        tally.drop("has no reply to train on" if fits else "no reply fits model.context", place)
        return []
    if {call.name for call in calls} - {tool.name for tool in conversation.tools}:
        changes.add("calls a tool that it gives no schema for")
    for change in sorted(changes):
        tally.change(change, place)
    return examples


def _samples(
    conversation: Conversation, renderer: Renderer, context: int, changes: set[str]
) -> Iterator[Example]:
    messages, tools = conversation.messages, conversation.tools
    ids: list[int] = []
    weights: list[float] = []
    written: list[int] = []
    after = 0
    for index, reply in enumerate(messages):
        if reply.role != "assistant" or index == 0:
            continue
        added = renderer.extend(written, messages[after:index]) if written else None
        if added is None:
            yield _example(ids, weights)
            ids, weights, added = [], [], renderer.render(messages[:index], tools)
        prompt = ids + added
        written, after = renderer.write(prompt, reply), index + 1
        if len(prompt) + len(written) > context:
            changes.add(_TRUNCATED)
            break
        trained = index not in conversation.untrained
        if trained and (flaw := reply_flaw(reply, cut_short=index in conversation.cut_short)):
            changes.add(f"a reply is not trained, since it {flaw}")
            trained = False
        if trained:
            changes.update(_losses(reply, renderer.parse(prompt, written, tools)))
        ids = prompt + written
        weights += [0.0] * len(added) + [float(trained)] * len(written)
    yield _example(ids, weights)


def _example(ids: list[int], weights: list[float]) -> Example:
    """Without what follows the last trained token, which could teach nothing."""
    end = len(weights) - weights[::-1].index(1) if any(weights) else 0
    return Example(tuple(ids[:end]), tuple(weights[:end]), (0.0,) * end)


def _losses(given: Message, kept: Message) -> Iterator[str]:
    if given.reasoning and not kept.reasoning:
        yield "reasoning is left out, since the model does not think (see model.thinking)"
    if given.content and not kept.content:
        yield "text beside a tool call is left out, since the model's format has no place for it"
