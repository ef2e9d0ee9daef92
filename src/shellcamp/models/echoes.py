"""Tell a reply that a client has merely normalised from one that it has rewritten."""

from collections.abc import Sequence

from shellcamp.core.records import Message, Turn


def continues(messages: Sequence[Message], history: Sequence[Message], stopped_at: str) -> bool:
    """`history` is an earlier request and its reply, which ended at the stop sequence `stopped_at`."""
    *asked, reply = history
    return _is_echo(messages[len(asked)], reply, stopped_at) and all(map(_is_echo, messages, asked))


def _is_echo(sent: Message, known: Message, stopped_at: str = "") -> bool:
    if sent.role != known.role:
        return False
    if known.role != "assistant":
        return (sent.content, sent.tool_call_id) == (known.content, known.tool_call_id)
    texts = (known.content, known.content + stopped_at, known.content.rstrip() + stopped_at)
    return (
        sent.content.strip() in map(str.strip, texts)
        # A client may also drop the reasoning of a reply only once that is no longer the last.
        and sent.reasoning.strip() in ("", known.reasoning.strip())
        and [(c.name, c.arguments) for c in sent.tool_calls]
        == [(c.name, c.arguments) for c in known.tool_calls]
    )


def closeness(messages: Sequence[Message], history: Sequence[Message]) -> tuple[int, bool]:
    """The depth of a history, and whether its reply has the calls' ids that came back."""
    return len(history), messages[len(history) - 1].tool_calls == history[-1].tool_calls


def answering(added: Sequence[Message], echo: Message, reply: Message) -> tuple[Message, ...]:
    """Tool results under the ids of the recorded calls, where the client has made up its own."""
    ours = {sent.id: call.id for sent, call in zip(echo.tool_calls, reply.tool_calls, strict=True)}
    return tuple(
        each.model_copy(update={"tool_call_id": ours[each.tool_call_id]})
        if each.tool_call_id in ours
        else each
        for each in added
    )


def with_own_ids(reply: Message, earlier: Sequence[Turn]) -> Message:
    """Clients find a call by its id, so none may come twice in a rollout."""
    taken, calls = {call.id for turn in earlier for call in turn.reply.tool_calls}, []
    for index, call in enumerate(reply.tool_calls):
        calls.append(
            call.model_copy(update={"id": f"call_{len(earlier)}_{index}"}) if call.id in taken else call
        )
        taken.add(calls[-1].id)
    return reply.model_copy(update={"tool_calls": tuple(calls)})
