"""Each vLLM server gets its host, its GPUs and its command line."""

import socket
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe
from shellcamp.vllm.launch import ServerRequirements, launches
from shellcamp.vllm.server import servers_for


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


@pytest.fixture
def broadcast_servers(monkeypatch):
    """Give a function that plans a broadcast's servers, on a machine `head` that has 10.0.0.5 on eth1."""
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "head")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth1": [SimpleNamespace(address="10.0.0.5")]})
    needs = ServerRequirements("m", 8, training=True, nccl=True)
    return lambda **sections: servers_for(Recipe.model_validate(sections), needs, Path("logs"))


@pytest.mark.parametrize("learner", [{"ranks": 2}, {"hosts": ["localhost"]}])
@pytest.mark.parametrize("vllm", [{"hosts": ["a"]}, {"urls": ["http://localhost:1", "http://a:8000/v1"]}])
def test_a_broadcast_to_other_hosts_needs_an_address_that_they_reach(broadcast_servers, vllm, learner):
    with pytest.raises(InputError, match=r"cluster\.host = '127.0.0.1' .* server on a cannot reach"):
        broadcast_servers(vllm=vllm, learner=learner)
    assert broadcast_servers(vllm=vllm)  # Without ranks, nothing keeps NCCL on loopback.
    *_, server = broadcast_servers(vllm=vllm, learner=learner, cluster={"host": "10.0.0.5"})
    if launch := server.launch:
        assert launch.address == "a" and "NCCL_SOCKET_IFNAME" not in launch.env


def test_a_server_on_this_machine_may_go_by_any_of_its_names(broadcast_servers):
    hosts = ("localhost", "127.0.1.1", "[::1]", "0.0.0.0", "10.0.0.5", "HEAD", "head.example")
    urls = [f"http://{host}:8000" for host in hosts]
    assert len(broadcast_servers(vllm={"urls": urls}, learner={"ranks": 2})) == len(hosts)
    with pytest.raises(InputError, match="names localhost, but the learner on a calls"):
        broadcast_servers(vllm={"urls": urls}, learner={"hosts": ["a"]}, cluster={"host": "10.0.0.5"})


@pytest.mark.parametrize(("host", "interface"), [("127.0.0.1", "lo"), ("10.0.0.5", "=eth1")])
def test_a_server_on_this_machine_joins_the_ranks_network(broadcast_servers, host, interface):
    (server,) = broadcast_servers(vllm={}, learner={"ranks": 2}, cluster={"host": host})
    assert server.launch.env["NCCL_SOCKET_IFNAME"] == interface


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
