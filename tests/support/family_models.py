"""Small tokenizers with each family's control tokens, under the real chat templates that TRL ships."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from shellcamp import Message
from shellcamp.environments.terminal.environment import BASH
from shellcamp.models.rendering.choice import CONTROL_TOKENS, Style, choose_renderer
from shellcamp.models.tokens import TokenResponder
from tests.support.messages import OPENING, calling, user
from tests.support.tokens import Scripted, recording

# Template: family, model type.
TEMPLATES = {
    "qwen3": ("qwen3", "qwen3"),
    "qwen3_v2": ("qwen3", "qwen3_moe"),
    "qwen3_5_think": ("qwen3.5", "qwen3_5_text"),
    "qwen3_5_nothink": ("qwen3.5", "qwen3_5_text"),
    "llama3_1": ("llama-3", "llama"),
    "llama3_2": ("llama-3", "llama"),
}
# Runs of newlines, and newlines after punctuation, make one word, as in the real tokenizers.
_WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"


def template_text(name):
    """Return the chat template that TRL ships under a name."""
    if not (trl := find_spec("trl")):
        pytest.skip("needs TRL's chat templates")
    return Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


@cache
def family_tokenizer(template, family=None):
    """Return a small tokenizer with a template, and with the control tokens of its family."""
    family, text = family or TEMPLATES[template][0], template_text(template)
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([text.replace("\\n", "\n"), "touch\n\nleft.\nright\n\n" * 50], trainer)
    llama = family == "llama-3"
    tokens = CONTROL_TOKENS[family].split() + ["<|python_tag|>"] * llama
    core.add_tokens([AddedToken(token, special=token.startswith("<|"), normalized=False) for token in tokens])
    ends = {"bos_token": tokens[0], "eos_token": "<|eot_id|>"} if llama else {"eos_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=text, **ends)


def renderer_for(template, **style):
    """Return the renderer that shellcamp chooses for a template."""
    return choose_renderer(family_tokenizer(template), TEMPLATES[template][1], [], Style(**style))[0]


def save_family_model(folder, template, shaped_like):
    """Save a random model with a family's tokenizer, in the shape of another model."""
    tokenizer = family_tokenizer(template)
    config = transformers.AutoConfig.from_pretrained(shaped_like)
    config.update({"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def script(template, thinking):
    """Return three replies that suit a family: two with tool calls, and a last word."""
    qwen = template.startswith("qwen")
    why = "Look first.\n\nThen act." if thinking and qwen else ""
    return [
        calling('ls "a b"\n  é', reasoning=why, content="Looking." * qwen),
        calling(*["touch left", "  touch right\n"][: 1 + qwen], reasoning=why),
        Message(role="assistant", content="Done.", reasoning=why),
    ]


async def roll_out(renderer, *replies):
    """Play replies, given as ids, and return the model, the messages and the prompts.

    A tool call is answered with a result, and any other reply with a user's message.
    """
    sampler, messages = Scripted(*replies), list(OPENING)
    model = recording(TokenResponder(renderer, sampler, 9999))
    for _ in replies:
        messages.append(reply := await model.reply(messages, [BASH]))
        results = [Message(role="tool", content="a\n[exit 0]", tool_call_id=c.id) for c in reply.tool_calls]
        messages += results or [user("Go on.")]
    return model, messages, sampler.prompts


def written(renderer, replies):
    """Return the ids that a renderer writes for each reply after the opening messages."""
    return [renderer.write(renderer.render(OPENING, [BASH]), reply) for reply in replies]
