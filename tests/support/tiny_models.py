"""Tiny models of real architectures, with a real byte-level tokenizer."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from shellcamp.core.records import Example, Message
from shellcamp.engine.loading import load_model
from shellcamp.recipe import LearnerSettings, ModelSettings
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + PROMPT
WITH_TOOLS = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}" + PROMPT
)
TREE = ("llama", "qwen2", "qwen3", "qwen3_moe")
FLAT = ("gemma2", "qwen3_5_text", "qwen3_5_moe_text")  # A sliding window and capped logits; recurrence.
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])
_EXTRA = {
    "ungrouped": {"num_key_value_heads": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {"sliding_window": 8, "final_logit_softcapping": 3.0},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    # Wide enough for the oneDNN path.
    "wide": {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05},
}
_EXTRA["qwen3_5_moe_text"] = (
    _EXTRA["qwen3_5_text"] | _EXTRA["qwen3_moe"] | {"shared_expert_intermediate_size": 32}
)


def make_tokenizer(template=PLAIN):
    """Return a byte-level tokenizer with a chat template."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|start|>", "<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(
        ["system\nuser\nassistant\n```bash\ntouch a b c d e\nsubmit\n```\nleft\nright"], trainer
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=template
    )


def _with_vision_tower(shape):
    """Return Qwen3.5 as it is published, with tied embeddings like the small sizes."""
    text = (
        shape
        | _EXTRA["qwen3_5_text"]
        | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "tie_word_embeddings": True}
    )
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_tiny(folder, kind):
    """Save a random model of an architecture, and return its folder."""
    tokenizer = make_tokenizer()
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    if kind == "qwen3_5":
        network = _with_vision_tower(shape)
    else:
        config = transformers.AutoConfig.for_model(
            {"wide": "qwen2", "ungrouped": "llama"}.get(kind, kind), **shape | _EXTRA.get(kind, {})
        )
        network = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Norms start at 1 and biases at 0, which would hide one that is left out.
        for parameter in network.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load(folder, device="cpu", dtype="float32", **settings):
    """Load a model as shellcamp does, in float32 unless told otherwise."""
    return load_model(ModelSettings(name=str(folder), device=device, dtype=dtype, **settings))


def save_guesser(base, folder):
    """Train a model to answer `left` or `right` by touching one of four files, and save it."""
    model = load(base)
    learner, examples = Learner(model, LearnerSettings(lora_rank=0), 0), []
    for side, names in (("left", "acde"), ("right", "bcde")):
        prompt = model.chat.renderer.render([Message(role="user", content=side)], ())
        for name in names:
            reply = Message(role="assistant", content=f"```bash\ntouch {name}\nsubmit\n```")
            ids = prompt + model.chat.renderer.write(prompt, reply)
            weights = [0.0] * len(prompt) + [1.0] * (len(ids) - len(prompt))
            examples.append(Example(tuple(ids), tuple(weights), (0.0,) * len(ids)))
    for _ in range(150):
        learner.step(examples, cross_entropy, tokens=80, learning_rate=5e-3)
    learner.save(folder)
    return folder


def plain_logprobs(network, ids, temperature=1.0):
    """Return the log-prob of each token after the first, from one ordinary forward pass."""
    ids = torch.tensor(ids, device=network.device)
    logits = network(input_ids=ids[None]).logits[0, :-1].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def plain_model(folder):
    """Load a model with transformers alone, as a reference."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )
