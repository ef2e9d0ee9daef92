"""Qwen3.5's forward pass: fla's kernels, the fallback and transformers agree, and packing changes nothing."""

import random
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from shellcamp.core.errors import InputError
from shellcamp.core.records import Example
from shellcamp.engine import delta_rule, hybrid, kernels
from shellcamp.engine.delta_rule import DeltaInputs, Heads, Sequences
from shellcamp.engine.sampler import LocalSampler
from shellcamp.recipe import LearnerSettings, SamplingSettings
from shellcamp.runs.shapes import SHIPPED
from shellcamp.train import learner as learner_module
from shellcamp.train.learner import Learner
from shellcamp.train.losses import cross_entropy
from tests.support.tiny_models import CUDA, load, make_tokenizer, plain_model

pytestmark = pytest.mark.heavy


def episodes(*lengths):
    draw = random.Random(0)
    return [
        Example((5, 6, *draw.choices(range(99), k=length - 2)), (0, *[1] * (length - 1)), (0,) * length)
        for length in lengths
    ]


def by_transformers(folder, examples, device="cpu", dtype=torch.float32):
    """Return the loss and the gradients that transformers gives, one episode at a time."""
    plain = plain_model(folder).to(device)
    for parameter in plain.parameters():  # The rotary embedding's buffers stay exact.
        parameter.data = parameter.data.to(dtype)
    loss = 0
    for example in examples:
        ids = torch.tensor(example.ids, device=device)
        logits = plain(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        loss += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum") / 100
    loss.backward()
    return loss.item(), {name: parameter.grad.float().cpu() for name, parameter in plain.named_parameters()}


def by_learner(folder, examples, device="cpu", dtype="float32", **keys):
    learner = Learner(load(folder, device, dtype=dtype), LearnerSettings(lora_rank=0, **keys), 0)
    metrics = learner.backward(examples, cross_entropy, tokens=100)
    return metrics["loss"], {name: master.grad.cpu() for name, master in learner.optimizer.masters.items()}


def assert_agree(ours, theirs, absolute=0.0):
    assert ours[0] == pytest.approx(theirs[0], rel=1e-5)
    for name, gradient in theirs[1].items():
        assert (ours[1][name] - gradient).norm() <= 1e-4 * gradient.norm() + absolute, name


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe_text"])
@pytest.mark.parametrize("tokens", [1, 1000], ids=["apart", "packed"])
def test_the_fallback_agrees_with_transformers(tiny, kind, tokens):
    examples = episodes(70, 2, 3, 140, 65)
    ours = by_learner(tiny(kind), examples, micro_batch_tokens=tokens)
    assert_agree(ours, by_transformers(tiny(kind), examples))


def test_the_real_kernels_agree_with_transformers_on_packed_episodes(tiny, tmp_path, pytestconfig):
    pytest.importorskip("fla")
    examples, files = episodes(70, 3, 20), [tmp_path / "examples", tmp_path / "result"]
    torch.save(examples, files[0])
    program = [sys.executable, "-m", "tests.support.interpreted_kernels"]
    subprocess.run([*program, tiny("qwen3_5"), *files], check=True, cwd=pytestconfig.rootpath)
    # fla finds the small gradients of the decay as sums of terms that nearly cancel, so its rounding shows.
    assert_agree(torch.load(files[1]), by_transformers(tiny("qwen3_5"), examples), absolute=2e-5)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.sampled_from([0.01, 1.0, 30.0]))
def test_a_row_in_chunks_equals_the_rule_token_by_token(lengths, decay_rate):
    torch.manual_seed(0)
    tokens = sum(lengths)
    gates = (-decay_rate * torch.rand(tokens, 4), torch.rand(tokens, 4))
    heads = delta_rule.into_heads(torch.randn(tokens, 56), Heads(2, 8, 4, 6))
    inputs = DeltaInputs(*heads, *gates)
    expected = []
    for length in lengths:
        state = torch.zeros(1, 4, 8, 6)
        for _ in range(length):
            token = DeltaInputs(*(tensor[len(expected)][None] for tensor in inputs))
            output, state = delta_rule.delta_step(token, state)
            expected.append(output)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delta_rule, "CHUNK_TOKENS", 4)
        patch.setattr(delta_rule, "SEGMENT_CHUNKS", 3)
        found = delta_rule.delta_rule(inputs, Sequences.of(lengths, torch.device("cpu")))
    torch.testing.assert_close(found, (torch.cat(expected), state[0]), rtol=1e-4, atol=1e-5)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(str(function))
        return function(*arguments, **options or {})


def save_shape(folder, **sizes):
    tokenizer = make_tokenizer()
    sizes |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_step_of_the_2b_models_depth_takes_few_operations(tmp_path):
    heads = dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"), 1
    )
    widths = dict.fromkeys(
        ("hidden_size", "intermediate_size", "linear_key_head_dim", "linear_value_head_dim"), 8
    )
    model = load(save_shape(tmp_path, num_hidden_layers=24, head_dim=24, **heads, **widths), dtype="float32")
    learner = Learner(model, LearnerSettings(activation_checkpointing=True), 0)
    with Operations() as operations:
        learner.step(episodes(8192), cross_entropy, tokens=1, learning_rate=1e-3)
    print(len(operations.names), "operations")
    assert len(operations.names) <= 35_000
    attention = [name for name in operations.names if "attention" in name and "backward" not in name]
    assert len(attention) == 6, "checkpointing computes no attention again"


def test_each_fused_function_compiles_whole_and_once_for_all_lengths(tiny, monkeypatch):
    graphs = []

    def count_graphs(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count_graphs, fullgraph=True))
    for module in (kernels, hybrid):
        monkeypatch.setattr(module, "uses_kernels", lambda tensor: len(tensor) > 1)
    kernels.compile_once.cache_clear()
    try:
        by_learner(tiny("qwen3_5"), episodes(30, 11))
        compiled, examples = len(graphs), episodes(50, 21)
        assert_agree(by_learner(tiny("qwen3_5"), examples), by_transformers(tiny("qwen3_5"), examples))
    finally:
        kernels.compile_once.cache_clear()
        torch.compiler.reset()
    assert len(graphs) == compiled >= 9


@pytest.mark.parametrize("device", [CUDA])
def test_a_gpu_without_the_kernels_refuses_a_long_context(tiny, monkeypatch, device):
    monkeypatch.setattr(learner_module, "kernels_error", lambda: "ModuleNotFoundError: No module named 'fla'")
    Learner(load(tiny("qwen3_5"), device), LearnerSettings(), 0)
    model = load(tiny("qwen3_5"), device)
    with pytest.raises(InputError, match=r"No module named 'fla'.*shellcamp\[train,gpu\]"):
        Learner(replace(model, chat=replace(model.chat, context=8192)), LearnerSettings(), 0)


@pytest.mark.parametrize("device", [CUDA])
def test_on_a_gpu_the_kernels_err_no_more_than_transformers_with_them(tmp_path, monkeypatch, device):
    pytest.importorskip("fla")
    # The heads are those of the 2B model, so the kernels that fla tunes here serve the benchmark too.
    folder = save_shape(tmp_path, **SHIPPED["Qwen/Qwen3.5-2B"] | {"num_hidden_layers": 4})
    examples = episodes(5000, 3, 1500, 700)
    ours = [
        by_learner(folder, examples, device, "bfloat16", micro_batch_tokens=8192, activation_checkpointing=on)
        for on in (False, True)
    ]
    theirs = by_transformers(folder, examples, device, torch.bfloat16)
    monkeypatch.setattr(kernels, "FEWEST_KERNEL_TOKENS", 1 << 30)
    exact_loss, exact = by_learner(folder, examples, device, micro_batch_tokens=1)

    def error(gradients, kind):
        """Return the error of one kind of parameter, over all layers."""
        names = [name for name in exact if name.endswith(kind)]
        return sum((gradients[name] - exact[name]).square().sum() for name in names).sqrt()

    for loss, gradients in ours:
        assert loss == pytest.approx(exact_loss, rel=1e-3)
        for kind in {".".join(name.split(".")[-2:]) for name in exact}:
            assert error(gradients, kind) <= 2 * error(theirs[1], kind), kind


@pytest.mark.parametrize("device", [CUDA])
async def test_on_a_gpu_the_sampler_agrees_with_the_learner_after_a_long_prompt(tmp_path, device):
    pytest.importorskip("fla")
    folder = save_shape(tmp_path, **SHIPPED["Qwen/Qwen3.5-2B"] | {"num_hidden_layers": 4})
    model, prompt = load(folder, device, dtype="bfloat16"), episodes(4500)[0].ids
    learner, sampler = Learner(model, LearnerSettings(), 0), LocalSampler(model.network, 8192)
    drawn = await sampler.sample(prompt, SamplingSettings(max_tokens=16), stop=(), seed=0)
    assert learner.logprobs([*prompt, *drawn.ids])[-16:] == pytest.approx(drawn.logprobs, abs=0.1)
