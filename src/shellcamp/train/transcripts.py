"""Turn stored conversations into SFT examples, with the ids that a rollout of this model would have had.

The usual way applies the chat template once to the whole conversation. Here the conversation is built up turn
by turn, through the same calls of the renderer as in a rollout, so SFT prompts equal rollout prompts.
"""

from collections.abc import Iterator

from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Example, Message
from shellcamp.core.tally import Tally
from shellcamp.formats.conversations import Conversation, reply_flaw

_TRUNCATED = "truncated after the last reply that fits model.context"


def transcribe(conversation: Conversation, renderer: Renderer, context: int, tally: Tally) -> list[Example]:
    """Return a conversation's examples, and note in the tally whatever is dropped or changed.

    `renderer` turns messages into the model's token ids, and `context` is the most tokens in an example.

    There are several if the template rewrites the history on the way, as by stripping earlier reasoning.
    """
    place = conversation.origin.place
    called_tools = _called_tools(conversation)
    has_results = any(message.role == "tool" for message in conversation.messages)
    if not renderer.native_tools and (conversation.tools or called_tools or has_results):
        tally.drop("uses tools, which the model's template lacks", place)
        return []
    changes: set[str] = set()
    try:
        rendered = _render(conversation, renderer, context, changes)
        examples = [example for example in rendered if any(example.weights)]
    except Exception as error:  # Templates raise whatever they like at what they do not support.
        tally.drop("the model's template rejects it", f"{place}: {error}")
        return []
    if not examples:
        tally.drop(
            "no reply fits model.context" if _TRUNCATED in changes else "has no reply to train on", place
        )
        return []
    if called_tools - {tool.name for tool in conversation.tools}:
        changes.add("calls a tool that it gives no schema for")
    for change in sorted(changes):
        tally.change(change, place)
    return examples


def _called_tools(conversation: Conversation) -> set[str]:
    """Return the names of the tools that get a well-formed call."""
    names = set()
    for message in conversation.messages:
        names |= {call.name for call in message.tool_calls if isinstance(call.arguments, dict)}
    return names


def _render(
    conversation: Conversation, renderer: Renderer, context: int, changes: set[str]
) -> Iterator[Example]:
    """Yield an example for each run of replies that extend one another, and add what is lost to `changes`.

    An example may have no trained token.
    """
    messages = conversation.messages
    ids: list[int] = []
    weights: list[float] = []
    reply_ids: list[int] = []
    after_reply = 0  # This is the index of the first message after the previous reply.
    for index, reply in enumerate(messages):
        if reply.role != "assistant" or index == 0:
            continue
        added = renderer.extend(reply_ids, messages[after_reply:index]) if reply_ids else None
        if added is None:  # The history must be rendered anew, which starts another example.
            yield _example(ids, weights)
            ids, weights = [], []
            added = renderer.render(messages[:index], conversation.tools)
        prompt = ids + added
        reply_ids = renderer.write(prompt, reply)
        after_reply = index + 1
        if len(prompt) + len(reply_ids) > context:
            changes.add(_TRUNCATED)
            break
        weight = 0.0
        if index not in conversation.untrained:
            if flaw := reply_flaw(reply, cut_short=index in conversation.cut_short):
                changes.add(f"a reply is not trained, since it {flaw}")
            else:
                changes.update(_parts_left_out(reply, renderer.parse(prompt, reply_ids, conversation.tools)))
                weight = 1.0
        ids = prompt + reply_ids
        weights += [0.0] * len(added) + [weight] * len(reply_ids)
    yield _example(ids, weights)


def _example(ids: list[int], weights: list[float]) -> Example:
    """Make an example that ends at its last trained token, since what follows could teach nothing."""
    end = len(weights)
    while end and not weights[end - 1]:
        end -= 1
    return Example(tuple(ids[:end]), tuple(weights[:end]), (0.0,) * end)


def _parts_left_out(given: Message, kept: Message) -> Iterator[str]:
    """Describe what a reply loses when it is written in the model's format and parsed back as `kept`."""
    if given.reasoning and not kept.reasoning:
        yield "reasoning is left out, since the model does not think (see model.thinking)"
    if given.content and not kept.content:
        yield "text beside a tool call is left out, since the model's format has no place for it"
