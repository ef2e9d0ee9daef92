"""Each vLLM server gets its host, its GPUs and its command line."""

import pytest

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe
from shellcamp.vllm.launch import ServerRequirements, launches


@pytest.fixture(autouse=True)
def every_gpu_is_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def placed(training=True, **sections):
    found = launches(Recipe.model_validate(sections), ServerRequirements("m", 8, training=training))
    return [(each.host, each.env["CUDA_VISIBLE_DEVICES"]) for each in found]


def test_servers_take_the_gpus_after_the_learners(monkeypatch):
    two = {"servers": 2, "tensor_parallel": 2}
    assert placed(vllm=two, learner={"ranks": 4}) == [("", "4,5"), ("", "6,7")]
    assert placed(False, vllm=two) == placed(vllm=two | {"share_gpu": True}) == [("", "0,1"), ("", "2,3")]
    assert placed(vllm={"servers": 2}, model={"device": "cuda:1"}) == [("", "0"), ("", "2")]
    hosts = {"nodes": 3, "hosts": ["localhost", "a", "b"]}
    assert placed(vllm=hosts, learner={"ranks": 2, "hosts": ["a"]}) == [("", "0"), ("a", "2"), ("b", "0")]
    assert placed(vllm={"hosts": ["GPU01"]}, learner={"hosts": ["gpu01"]}) == [("GPU01", "1")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-x, 5,3")
    assert placed(vllm={"servers": 2}) == [("", "5"), ("", "3")]
    with pytest.raises(InputError, match="leaves no GPU"):
        placed(vllm=two)


def test_a_broadcast_to_other_hosts_needs_an_address_that_they_reach():
    sections = {"vllm": {"hosts": ["a"]}, "learner": {"ranks": 2}}
    needs = ServerRequirements("m", 8, training=True, nccl=True)
    with pytest.raises(InputError, match=r"cluster\.host"):
        launches(Recipe.model_validate(sections), needs)
    (launch,) = launches(Recipe.model_validate(sections | {"cluster": {"host": "b"}}), needs)
    assert launch.address == "a" and "NCCL_SOCKET_IFNAME" not in launch.env


def test_the_command_matches_the_learner():
    recipe = Recipe.model_validate({"model": {"dtype": "bfloat16"}, "vllm": {}, "rl": {"lag": 2}})
    (launch,) = launches(recipe, ServerRequirements("m", 8, training=True, lora_rank=20))
    for words in ('{"head_dtype": "float32"}', "lora-rank 32", "loras 3", "mode processed_logprobs"):
        assert words in " ".join(launch.argv)
    (on_cpu,) = launches(
        Recipe.model_validate({"model": {"device": "cpu"}, "vllm": {}}), ServerRequirements("m", 8)
    )
    assert ["--no-enable-chunked-prefill" in each.argv for each in (launch, on_cpu)] == [False, True]


@pytest.mark.parametrize("trust", [False, True])
def test_a_server_runs_a_models_own_code_only_if_the_recipe_trusts_it(trust):
    recipe = Recipe.model_validate({"vllm": {}, "model": {"trust_remote_code": trust}})
    (launch,) = launches(recipe, ServerRequirements("m", 8))
    assert ("--trust-remote-code" in launch.argv) == trust
