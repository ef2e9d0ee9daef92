#!/usr/bin/env python3
"""Run a shellcamp command on a local Ray cluster of two nodes, and kill one of them midway.

    python scripts/two_nodes.py OUT/rl/metrics.jsonl 3 shellcamp run families --out OUT

The cluster listens on loopback alone, wants a token, and asks nothing of any other host.
"""

import argparse
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from shellcamp.core.children import free_port

# As ray.cluster_utils starts nodes, but each in a process of its own, which lives while its stdin is open.
_NODE = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = json.loads(sys.argv[1])
node = Node(RayParams(**options), head="gcs_address" not in options, shutdown_at_exit=True, spawn_reaper=True)
print("started", flush=True)
sys.stdin.read()
"""
_OPTIONS = {
    "num_cpus": 1,
    "num_gpus": 0,
    "object_store_memory": 200 << 20,
    "include_log_monitor": False,
    "min_worker_port": 0,
    "max_worker_port": 0,
}
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",  # Else the head still reports that they are off.
    # With this Ray keeps to loopback, and does not find its address by routing to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
}


class LocalCluster:
    """Its first node is the head, at `host`. `prefix` is a command that each node is started through."""

    def __init__(self, prefix: Sequence[str] = (), host: str = "127.0.0.1") -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Sockets need short paths.
        self._port, self._prefix = free_port(), prefix
        self._host = host
        self.address = f"{host}:{self._port}"
        self.env = _QUIET | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        """What a driver needs."""
        self._nodes: list[subprocess.Popen[str]] = []
        # Without this file in its home, the head asks for cloud metadata even with usage stats off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")

    def cache(self, node: int) -> Path:
        return self.folder / f"cache-{node}"

    def add(
        self, resources: Mapping[str, float] | None = None, *, prefix: Sequence[str] = (), host: str = ""
    ) -> int:
        """Start a node, and return its number. It may have a `prefix` and an address of its own."""
        node = len(self._nodes)
        options: dict[str, object] = _OPTIONS | {"temp_dir": str(self.folder)}
        options["node_ip_address"] = host or self._host
        # A stated count of TPUs is not detected, which would ask for cloud metadata too.
        options["resources"] = {"TPU": 0, **(resources or {})}
        if node:
            options |= {"gcs_address": self.address, "node_manager_port": 0}
        else:
            options |= {"gcs_server_port": self._port, "include_dashboard": False, "no_monitor": True}
        own = {"HOME": str(self.folder), "SHELLCAMP_CACHE": str(self.cache(node))}
        process = subprocess.Popen(
            [*self._prefix, *prefix, sys.executable, "-c", _NODE, json.dumps(options)],
            env=os.environ | self.env | own,
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._nodes.append(process)
        if "started\n" not in iter(process.stdout.readline, ""):
            raise RuntimeError("a Ray node did not start")
        return node

    def kill(self, node: int) -> None:
        """Kill Ray's processes, which are those of the node's session. Sandboxes have their own."""
        process = self._nodes[node]
        if process.returncode is not None:
            return
        for _ in range(2):  # Some may have been starting.
            for pid in psutil.pids():
                with suppress(ProcessLookupError):
                    if os.getsid(pid) == process.pid:
                        os.kill(pid, signal.SIGKILL)
        process.stdin.close()
        process.stdout.close()
        process.wait()

    def close(self) -> None:
        for node in reversed(range(len(self._nodes))):
            self.kill(node)
            if (self.cache(node) / "images").exists():  # An ordinary user cannot just delete the layers.
                prune = [sys.executable, "-m", "shellcamp", "cache", "prune"]
                env = os.environ | {"SHELLCAMP_CACHE": str(self.cache(node))}
                subprocess.run(prune, env=env, capture_output=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def lines(file: Path) -> int:
    return file.read_bytes().count(b"\n") if file.exists() else 0


def run_and_kill(cluster: LocalCluster, node: int, file: Path, count: int, command: Sequence[str]) -> int:
    """The command's exit status. It is 1 if the command ended before there was cause to kill the node."""
    settings = ["--set", f"ray.address={cluster.address}", "--set", "ray.nodes=2"]
    with subprocess.Popen([*command, *settings], env=os.environ | cluster.env) as process:
        try:
            while process.poll() is None and lines(file) < count:
                time.sleep(0.05)
            if process.returncode is not None:
                print(f"The command ended before {file} had {count} lines.", file=sys.stderr)
                return process.returncode or 1
            cluster.kill(node)
            print(f"Killed a node, with {lines(file)} lines in {file}.", file=sys.stderr)
            return process.wait()
        finally:
            process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="the file to watch")
    parser.add_argument("lines", type=int, help="kill the node once the file has this many")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="it is also given --set ray.address=...")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command, such as: shellcamp run families")
    if lines(arguments.file) >= arguments.lines:
        parser.error(f"{arguments.file} has {arguments.lines} lines already; start from an empty run folder")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    cluster = LocalCluster()
    try:
        cluster.add()
        return run_and_kill(cluster, cluster.add(), arguments.file, arguments.lines, arguments.command)
    finally:
        cluster.close()


if __name__ == "__main__":
    sys.exit(main())
