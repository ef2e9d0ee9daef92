"""Choose how a model's conversations are rendered, which means turned into token ids.

A family is a line of models with one chat format, such as Qwen3, for which the `renderers` package has code.
A family's renderer is used only where it is known, or has been seen, to give the same ids as the model's own
chat template. Every other model gets the renderer that applies that template.
"""

from collections.abc import Sequence
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Message, Tool, ToolCall
from shellcamp.core.task import Record
from shellcamp.models.rendering.retention import ReasoningRetention
from shellcamp.models.rendering.template import TemplateRenderer
from shellcamp.models.wire import message_to_wire, tool_to_wire
from shellcamp.recipe.model import Family

_QWEN = "<|im_start|> <|im_end|> <|endoftext|> <think> </think> <tool_call> </tool_call> <tool_response>"
_LLAMA = "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|>"
CONTROL_TOKENS = {
    "qwen3": f"{_QWEN} </tool_response>",
    "qwen3.5": f"{_QWEN} </tool_response> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
    "llama-3": f"{_LLAMA} <|eom_id|>",
}
"""The tokens that a tokenizer must have to belong to each family, with spaces between them."""
_BY_MODEL_TYPE = {"qwen3": "qwen3", "qwen3_5": "qwen3.5", "llama": "llama-3"}


class Style(Record):
    """How a model's conversations are rendered.

    A checkpoint stores this, to be rendered as it was trained.
    """

    family: Family = "auto"
    thinking: bool | None = None
    """Whether the model reasons before it replies. None leaves that to its template."""
    keep_thinking: bool = True
    """Whether the reasoning of earlier turns stays in the context."""


def choose_renderer(
    tokenizer: Any, model_type: str, stop_ids: Sequence[int], style: Style
) -> tuple[Renderer, Style]:
    """Return the renderer for a model, and a copy of `style` with the choices that were made filled in.

    `model_type` comes from the model's config, such as "qwen3". `stop_ids` are further tokens that end a
    reply.
    """
    family = _detect_family(tokenizer, model_type) if style.family == "auto" else style.family
    thinking = style.thinking
    renderer: Renderer
    if family == "template":
        renderer = TemplateRenderer(tokenizer, stop_ids=stop_ids, thinking=thinking)
    elif missing := _missing_tokens(tokenizer, family):
        raise InputError(
            f"model.family = {family!r}, but {tokenizer.name_or_path} has no token {missing[0]}; "
            "set it to 'template'"
        )
    else:
        from shellcamp.models.rendering.family import FamilyRenderer  # It is slow to import.

        if thinking is None:
            thinking = _thinks_by_default(tokenizer)
        renderer = FamilyRenderer(tokenizer, family, stop_ids=stop_ids, thinking=thinking)
    settled = style.model_copy(update={"family": family, "thinking": thinking})
    return ReasoningRetention(renderer, keep=style.keep_thinking), settled


def _missing_tokens(tokenizer: Any, family: str) -> list[str]:
    """Return those of the family's control tokens that the tokenizer lacks."""
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    return [token for token in CONTROL_TOKENS[family].split() if token not in added]


def _detect_family(tokenizer: Any, model_type: str) -> str:
    """Return the family whose renderer suits the model, or "template" if none does."""
    family = _BY_MODEL_TYPE.get(model_type.removesuffix("_text").removesuffix("_moe"))
    if not family or not tokenizer.chat_template or _missing_tokens(tokenizer, family):
        return "template"
    from renderers.base import MODEL_RENDERER_MAP  # type: ignore[import-untyped, unused-ignore]

    # The package lists Qwen3's 2507 releases too, though their templates treat thinking differently.
    listed = MODEL_RENDERER_MAP.get(tokenizer.name_or_path) == family and "2507" not in tokenizer.name_or_path
    return family if listed or _agrees_with_template(tokenizer, family) else "template"


def _agrees_with_template(tokenizer: Any, family: str) -> bool:
    """Tell whether the family's renderer and the chat template render two test conversations alike.

    A fine-tune may share a family's architecture and tokens, and yet have a template of its own.
    """
    from shellcamp.models.rendering.family import FamilyRenderer

    tool = Tool(name="probe", description="Probe.", parameters={"type": "object", "properties": {}})
    call = ToolCall(id="call_0", name=tool.name, arguments={"text": "a b", "flag": True})
    messages = [
        Message(role="system", content="Be brief."),
        Message(role="user", content="?"),
        Message(role="assistant", reasoning="Why not.", tool_calls=(call,)),
        Message(role="tool", content="Done.", tool_call_id=call.id),
    ]
    renderer = FamilyRenderer(tokenizer, family, thinking=True)
    try:
        for shown, tools in ((messages, [tool]), (messages[1:2], [])):
            text = _apply_template(tokenizer, shown, tools, enable_thinking=True)
            if renderer.render(shown, tools) != tokenizer.encode(text, add_special_tokens=False):
                return False
    except Exception:  # Templates raise whatever they like at what they do not support.
        return False
    return True


def _thinks_by_default(tokenizer: Any) -> bool:
    """Tell whether the model reasons unless it is told not to.

    Qwen3.5's small models do not, and only their template says so.
    """
    if not tokenizer.chat_template:
        return True
    asked = [Message(role="user", content="?")]
    return _apply_template(tokenizer, asked) != _apply_template(tokenizer, asked, enable_thinking=False)


def _apply_template(
    tokenizer: Any, messages: Sequence[Message], tools: Sequence[Tool] = (), **options: bool
) -> str:
    """Return the text of the prompt that the model's own chat template writes."""
    text: str = tokenizer.apply_chat_template(
        [message_to_wire(message, for_template=True) for message in messages],
        tools=[tool_to_wire(tool) for tool in tools] or None,
        tokenize=False,
        add_generation_prompt=True,
        date_string="26 Jul 2024",  # Llama 3.2 would take today's date; its family has this one.
        **options,
    )
    return text
