"""What a program on another machine is given. Like ssh, the launcher here passes on no environment."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from shellcamp.core.nodes import interface_variables, start_on_node
from tests.support.processes import descendants, unique_sleep, wait_until

LAUNCHER = ("bash", "-c", f'exec env -i PATH={os.defpath} "$@"', "{host}")


@pytest.fixture(autouse=True)
def own_node_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHELLCAMP_NODE_CACHE", str(tmp_path / "disk"))
    for name in ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)


def start(script, host="far", **env):
    return start_on_node(["sh", "-c", script], Path(f"{host}.log"), env=env, host=host, launcher=LAUNCHER)


def environment_on(host, **env):
    child = start("env -0 > seen", host, **env)
    wait_until(lambda: child.status is not None)
    child.close()
    return dict(entry.split("=", 1) for entry in Path("seen").read_text().split("\0") if entry)


def test_a_node_gets_the_users_network_and_hub_variables_and_no_others(monkeypatch):
    sent = {"NCCL_IB_HCA": "=mlx5_0:1", "GLOO_SOCKET_IFNAME": "ib0", "HF_TOKEN": "it's $(a)\nsecret"}
    kept = {"OPENAI_API_KEY": "key", "NCCL_HOSTID": "one", "HF_NO NAME; exit": "x"}
    for name, value in (sent | kept | {"NCCL_DEBUG": "INFO"}).items():
        monkeypatch.setenv(name, value)
    seen = environment_on("far", NCCL_DEBUG="WARN")
    assert sent.items() <= seen.items() and seen.keys().isdisjoint(kept)
    assert seen["NCCL_DEBUG"] == "WARN"


def test_a_token_is_on_no_command_line(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    sleep, command_lines = unique_sleep(), set()

    def has_seen_the_sleep():
        command_lines.update(" ".join(arguments) for arguments in descendants().values())
        return sleep in command_lines

    child = start(f"printenv HF_TOKEN; {sleep}")
    try:
        wait_until(has_seen_the_sleep)
    finally:
        child.close()
    assert child.tail() == "hf_made_up"
    assert not any("hf_made_up" in line for line in command_lines)


def test_a_node_compiles_into_a_private_folder_of_its_own_disk(tmp_path, monkeypatch):
    assert "TRITON_CACHE_DIR" not in environment_on("")
    monkeypatch.setenv("VLLM_CACHE_ROOT", "/chosen")
    seen = environment_on("far")
    cache = tmp_path / f"disk/shellcamp-compiled-{os.getuid()}"
    assert (seen["TRITON_CACHE_DIR"], seen["VLLM_CACHE_ROOT"]) == (f"{cache}/triton", "/chosen")
    assert cache.stat().st_mode & 0o777 == 0o700

    cache.rmdir()
    cache.symlink_to(tmp_path)
    assert "TRITON_CACHE_DIR" not in environment_on("far")
    assert "is not a folder of this user's" in Path("far.log").read_text()


def test_gloo_and_nccl_take_the_interface_of_an_address_unless_the_user_names_one(monkeypatch):
    addresses = {"docker0": "172.17.0.1", "eth1": "10.0.0.7"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert interface_variables("10.0.0.7") == {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "=eth1"}
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib")
    assert interface_variables("10.0.0.7") == {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "ib"}
    assert set(interface_variables("127.0.0.1").values()) == {"lo"}
    assert interface_variables("10.0.0.8") == {}
