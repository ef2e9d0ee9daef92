"""Write the Modelfile with which Ollama serves an exported model as it was trained.

Ollama has templates in Go's language, and guesses one from the model's own Jinja template. A wrong guess
gives no error, only worse replies. So the Go template is made here: a conversation of markers is rendered
as in training, and the texts between the markers become the template's constants.
"""

import json
from typing import TYPE_CHECKING

from shellcamp.core.records import Message
from shellcamp.recipe import SamplingSettings

if TYPE_CHECKING:
    from shellcamp.engine.chat import Chat

MODELFILE = "Modelfile"
GGUF_FILE = "model.gguf"
"""The name that the Modelfile expects for what llama.cpp's converter writes."""
_MARKER = "5d1c7b3e"
"""A text that no template writes by itself."""


def modelfile(chat: "Chat", system: str, sampling: SamplingSettings) -> str | None:
    """Return the Modelfile of a model that acts by code blocks, or None if its template is too irregular.

    `system` is the prompt for requests that bring none. If it is empty, the model is never given one.
    """
    template = _go_template(chat, system)
    if template is None:
        return None
    parameters = [
        ("num_ctx", chat.context),
        ("num_predict", sampling.max_tokens),
        ("temperature", sampling.temperature),
        ("top_p", sampling.top_p),
        # Ollama's defaults for these would draw from another distribution than training did.
        ("top_k", 0),
        ("min_p", 0),
        ("repeat_penalty", 1),
        *(("stop", f'"{chat.renderer.decode([token])}"') for token in chat.renderer.stop_ids),
    ]
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template}"""']
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters)]) + "\n"


def _go_template(chat: "Chat", system: str) -> str | None:
    """Make a template for conversations in which the user and the model take turns."""
    *opening, after_user, after_reply, last = _texts_around_messages(chat, bool(system), replies=1)
    # The template is right only if each further turn repeats the same texts.
    longer = _texts_around_messages(chat, bool(system), replies=2)
    is_regular = last == after_user and longer == [*opening, *[after_user, after_reply] * 2, after_user]
    if not is_regular or len(opening) != 1 + bool(system):
        return None
    tokenizer = chat.tokenizer
    if tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        opening[0] = opening[0].removeprefix(tokenizer.bos_token)  # Ollama adds it, as the tokenizer would.
    prompt = "{{ if .System }}{{ .System }}{{ else }}" + _constant(system) + "{{ end }}"
    return (
        prompt.join(map(_constant, opening))
        + '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + _constant(after_user)
        + '{{ else if eq .Role "assistant" }}{{ .Content }}'
        + _constant(after_reply)
        + "{{ end }}{{ end }}"
    )


def _texts_around_messages(chat: "Chat", has_system: bool, replies: int) -> list[str]:
    """Render a prompt with this many earlier replies, and return what stands before, between and after."""
    user, reply = Message(role="user", content=_MARKER), Message(role="assistant", content=_MARKER)
    messages = [Message(role="system", content=_MARKER)] if has_system else []
    messages += [*[user, reply] * replies, user]
    return chat.renderer.decode(chat.renderer.render(messages, ())).split(_MARKER)


def _constant(text: str) -> str:
    """Write a text as an action of a Go template. JSON's escapes are also Go's."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
