"""The precision and the memory that a model gets by default, and what each keeps exact."""

import asyncio
import shutil
from pathlib import Path

import pytest
import torch

from shellcamp import InputError, load_recipe
from shellcamp.core.records import Example
from shellcamp.engine import devices, linear, loading, memory
from shellcamp.engine.joined import MergedLinear
from shellcamp.engine.linear import adapter_of, product
from shellcamp.engine.loading import load_model, write_merged
from shellcamp.engine.sampler import LocalPolicy, LocalSampler
from shellcamp.evals.model import settle_dtype
from shellcamp.recipe import LearnerSettings, ModelSettings, SamplingSettings
from shellcamp.runs import memory as run_memory
from shellcamp.store.runs import read_manifest
from shellcamp.train import losses
from shellcamp.train.learner import Learner
from tests.support.learners import batch
from tests.support.tiny_models import load, make_tokenizer, plain_logprobs, plain_model
from tests.support.training import run, write_recipe

pytestmark = pytest.mark.heavy


def save_in_bfloat16(model, folder):
    plain_model(model).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def published(tiny, tmp_path):
    """A model whose files are in bfloat16, as those of most real ones are."""
    return save_in_bfloat16(tiny("wide"), tmp_path / "published")


def train_and_save(model, folder, learning_rate):
    learner = Learner(model, LearnerSettings(lora_rank=4), 0)
    learner.step(batch(), losses.cross_entropy, tokens=10, learning_rate=learning_rate)
    folder.mkdir()
    learner.save(folder)
    return learner


async def draw(sampler, prompt=(5, 6)):
    settings = SamplingSettings(max_tokens=12)
    drawn = await asyncio.gather(*(sampler.sample(prompt, settings, stop=(), seed=n) for n in range(6)))
    blank = (0,) * len(prompt)
    return [Example((*prompt, *each.ids), (*blank, *[1] * 12), (*blank, *each.logprobs)) for each in drawn]


async def test_a_compact_model_computes_what_a_wide_one_does(published, tmp_path, monkeypatch):
    wide = train_and_save(load(published), tmp_path / "adapter", 3e-3)
    monkeypatch.setattr(loading, "_LARGE_FROM", 0)
    model = load(published)
    compact, sampler = Learner(model, LearnerSettings(lora_rank=4), 0), LocalSampler(model.network, 512)
    assert model.network.base_model.layers[0].mlp.down_proj.weight.dtype == torch.bfloat16

    compact.load_weights(tmp_path / "adapter")
    await sampler.refresh(1)
    examples = await draw(sampler)
    for learner in (wide, compact):
        assert learner.backward(examples, losses.cross_entropy, tokens=72)["logprob_gap_max"] < 1e-3
    for name, parameter in wide.parameters.items():
        torch.testing.assert_close(compact.parameters[name].grad, parameter.grad, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_the_weights_come_back_unchanged_after_sampling(tiny, monkeypatch, dtype):
    monkeypatch.setattr(loading, "_LARGE_FROM", 0)
    model = load(tiny("wide"), dtype=dtype)
    before = {name: tensor.clone() for name, tensor in model.network.state_dict().items()}
    expected = plain_logprobs(model.network, [5, 6, 7])
    sampler = LocalSampler(model.network, 512)
    await draw(sampler)
    torch.testing.assert_close(model.network.state_dict(), before, rtol=0, atol=0)
    await draw(sampler, (8, 9))
    torch.testing.assert_close(plain_logprobs(model.network, [5, 6, 7]), expected)


@pytest.mark.parametrize("use", ["sampling", "one_episode"])
@pytest.mark.parametrize("large_from", [0, 1 << 40])
async def test_a_checkpoint_samples_as_it_was_trained_to(published, tmp_path, monkeypatch, large_from, use):
    monkeypatch.setattr(loading, "_LARGE_FROM", large_from)
    learner = train_and_save(load(published), tmp_path / "adapter", 3e-3)
    policy = await LocalPolicy.load(
        ModelSettings(name=str(tmp_path / "adapter"), device="cpu", dtype="float32"), use
    )
    examples = await draw(policy.sampler)
    assert learner.backward(examples, losses.cross_entropy, tokens=72)["logprob_gap_max"] < 1e-3


def test_the_product_of_one_row_is_that_of_many():
    generator = torch.Generator().manual_seed(0)
    inputs, weight = (torch.randn(rows, 256, generator=generator).bfloat16() for rows in (2, 256))
    bias = weight[0]
    alone, together = product(inputs[:1], weight, bias), product(inputs, weight, bias)
    torch.testing.assert_close(alone, together[:1], atol=0.1, rtol=0.02)
    assert torch.backends.mkldnn.enabled


def test_merging_in_bfloat16_keeps_an_update_that_is_below_its_resolution(published, tmp_path):
    train_and_save(load(published), tmp_path / "adapter", 1e-5)

    def update(dtype):
        settings = ModelSettings(name=str(tmp_path / "adapter"), dtype=dtype)
        write_merged(settings, tmp_path / dtype)
        pairs = zip(
            plain_model(tmp_path / dtype).parameters(), plain_model(published).parameters(), strict=True
        )
        return torch.cat([(merged - base).detach().flatten() for merged, base in pairs])

    exact, rounded = update("float32"), update("bfloat16")
    assert (rounded @ exact) / (exact @ exact) == pytest.approx(1, abs=0.05)
    again = load_model(ModelSettings(name=str(tmp_path / "adapter"), device="cpu", dtype="bfloat16"))
    written = plain_model(tmp_path / "bfloat16").bfloat16()
    torch.testing.assert_close(again.network.state_dict(), written.state_dict(), rtol=0, atol=0)


def test_the_merged_layers_of_a_gpus_sampler_keep_a_small_update(published, tmp_path):
    model = load(published, dtype="bfloat16")
    train_and_save(model, tmp_path / "adapter", 1e-5)
    mlp = model.network.base_model.layers[0].mlp
    down, up, scale = adapter_of(mlp.down_proj)
    exact = (scale * up @ down).detach().flatten()
    with torch.no_grad():
        merged = MergedLinear(mlp, "down_proj")(torch.eye(256).bfloat16()).T
    rounded = (merged.float() - mlp.down_proj.weight.float()).flatten()
    assert (rounded @ exact) / (exact @ exact) == pytest.approx(1, abs=0.2)


def test_learners_on_other_machines_are_taken_to_have_gpus(published, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    here = {"model.name": str(published), "rl": {}}
    assert settle_dtype(load_recipe(None, here), None) == "float32"
    assert settle_dtype(load_recipe(None, here | {"learner.hosts": ["gpu-1"]}), None) == "bfloat16"


def test_trained_weights_in_float32_are_not_rounded_by_default(tiny, published, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: True)
    train_and_save(load(tiny()), tmp_path / "adapter", 1e-3)
    for folder, dtype in ((published, "bfloat16"), (tiny(), "float32"), (tmp_path / "adapter", "float32")):
        assert devices.choose_dtype(ModelSettings(name=str(folder), device="cpu")) == dtype
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file: str(tiny() / file))
    assert devices.choose_dtype(ModelSettings(name="someone/on-the-hub", device="cpu")) == "float32"


def test_the_cache_and_the_micro_batch_follow_the_free_memory(tiny, monkeypatch):
    network = load(tiny("wide")).network
    monkeypatch.setattr(memory, "free_memory", lambda: 1 << 40)
    assert (memory.default_cache_tokens(network), memory.default_micro_batch_tokens(network, 0)) == (
        32768,
        1024,
    )
    assert memory.default_micro_batch_tokens(network, reserved=1 << 40) == 128
    monkeypatch.setattr(memory, "free_memory", lambda: 1 << 25)
    assert (memory.default_cache_tokens(network), memory.default_micro_batch_tokens(network, 0)) == (
        5461,
        128,
    )


@pytest.mark.parametrize(("at_first", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_a_run_resumes_in_the_precision_that_it_began_in(guesser, tmp_path, monkeypatch, at_first, dtype):
    write_recipe(save_in_bfloat16(guesser, tmp_path / "model"))
    for task in Path("held_out").glob("*[1-9]*"):
        shutil.rmtree(task)
    for has_bfloat16, steps in ((at_first, 1), (not at_first, 2)):
        monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda answer=has_bfloat16: answer)
        run(**{"rl.steps": steps, "rl.groups": 1})
    for folder in ("out", "out/eval/base", "out/eval/rl"):
        assert read_manifest(Path(folder)).settings["model.dtype"] == dtype


def test_the_size_of_a_frozen_weight_is_known_before_it_is_loaded(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_LARGE_FROM", 1)
    published = save_in_bfloat16(tiny("wide"), tmp_path / "model")
    Learner(load(published), LearnerSettings(lora_rank=2), 0).save(tmp_path / "adapter")
    other = save_in_bfloat16(tiny("gemma2"), tmp_path / "gemma")
    sizes = []
    for folder in (published, tmp_path / "adapter", other):
        for use in ("training", "sampling"):
            settings = ModelSettings(name=str(folder), dtype="float32", device="cpu")
            sizes.append(loading.bytes_per_frozen_weight(settings, use))
            mlp = load_model(settings, use).network.base_model.layers[0].mlp
            assert mlp.down_proj.weight.itemsize == sizes[-1]
    assert sizes == [2, 2, 4, 2, 4, 4]


def test_bfloat16_products_are_as_exact_without_its_instructions(monkeypatch):
    monkeypatch.setattr(linear, "cpu_has_bfloat16", lambda: False)
    inputs, weight, bias = (torch.randn(shape).bfloat16() for shape in ((5, 256), (300, 256), (300,)))
    exact = inputs.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(product(inputs, weight, bias), exact.bfloat16())


def test_a_run_that_cannot_fit_is_refused_before_it_starts(tiny, monkeypatch):
    write_recipe(tiny())
    monkeypatch.setattr(run_memory, "free_memory", lambda: 10**9)
    with pytest.raises(InputError, match=r"1.0 GB are free; lower model.cache_tokens"):
        run(**{"model.cache_tokens": 10**7})
    assert not Path("out").exists()
    long_context = load_recipe("recipe.toml", {"model.context": 10**7})
    assert run_memory.refuse_what_cannot_fit(long_context) is None  # Episodes may be much shorter.
