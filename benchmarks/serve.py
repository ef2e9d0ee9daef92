"""`shellcamp serve` under load, beside `openenv` servers that isolate nothing. See docs/speed.md."""

import argparse
import asyncio
import json
import os
import re
import resource
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from websockets.asyncio.client import ClientConnection, connect

HERE = Path(__file__).resolve().parent
PEER = "live-shell"
"""The ratio is against this kind of serve_peer.py. It keeps a bash for each connection, as shellcamp does."""
# Each with the output that it must give. {n} differs by connection, so that a mix-up fails.
COMMANDS = [
    ("ls", ""),
    ("mkdir -p src && echo made", "made"),
    ("seq 200 > src/numbers.txt", ""),
    ("echo 'name = {n}' > src/config.ini", ""),
    ("cat src/config.ini", "name = {n}"),
    ("grep -c 7 src/numbers.txt", "38"),
    ("sed -i 's/name/id/' src/config.ini", ""),
    ("sort -rn src/numbers.txt | head -n 1", "200"),
    ("find src -name '*.ini'", "src/config.ini"),
    ("cat src/config.ini", "id = {n}"),
]
TASK = {
    "task.toml": '[environment]\ndocker_image = "base:1"\nworkdir = "/app"\nnetwork_mode = "no-network"\n',
    "instruction.md": "Run the commands.\n",
    "tests/test.sh": "echo 1 > /logs/verifier/reward.txt\n",
}


async def ask(connection: ClientConnection, kind: str, **data: str) -> dict[str, Any]:
    await connection.send(json.dumps({"type": kind, "data": data}))
    async with asyncio.timeout(60):  # As OpenEnv's client waits.
        reply = json.loads(await connection.recv())
    if reply["type"] != "observation" or not reply["data"]["observation"]["success"]:
        raise ValueError(reply)
    return reply["data"]["observation"]


def available_mb() -> float:
    return int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) / 1024


async def load(port: int, count: int) -> dict[str, Any]:
    """All connect and reset at once. Then all run the commands, and none leaves before the last is done."""
    connections, resets, steps = [], [], []

    async def begin() -> None:
        options = {"proxy": None, "compression": None, "ping_interval": None, "open_timeout": 60}
        started, connection = time.perf_counter(), await connect(f"ws://127.0.0.1:{port}/ws", **options)
        await ask(connection, "reset")
        resets.append(time.perf_counter() - started)
        connections.append(connection)

    async def work(number: int, connection: ClientConnection) -> None:
        for command, wanted in COMMANDS:
            started = time.perf_counter()
            seen = await ask(connection, "step", action_type="exec", command=command.format(n=number))
            if seen["output"].strip() != wanted.format(n=number):
                raise ValueError(f"{command}: {seen['output']!r}")
            steps.append(time.perf_counter() - started)

    free, began = available_mb(), time.perf_counter()
    outcomes = await asyncio.gather(*(begin() for _ in range(count)), return_exceptions=True)
    ready = time.perf_counter()
    outcomes += await asyncio.gather(*map(work, range(count), connections), return_exceptions=True)
    ended, memory = time.perf_counter(), free - available_mb()
    await asyncio.gather(*(connection.close() for connection in connections))
    failures = [each for each in outcomes if each is not None]
    if len(steps) < 2:
        raise SystemExit(f"no step worked: {failures[0]!r}")
    for failure in failures[:3]:
        print(f"failed: {failure!r}", file=sys.stderr)
    cuts = statistics.quantiles(steps, n=100, method="inclusive")
    return {
        "steps_per_second": len(steps) / (ended - ready),
        "with_resets": len(steps) / (ended - began),
        "p50": cuts[49],
        "p99": cuts[98],
        "slowest_reset": max(resets),
        "memory_mb": memory,
        "failures": len(failures),
    }


@contextmanager
def server(command: list[str], env: dict[str, str]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, f"--port={port}"], env=os.environ | env, stdout=sys.stderr) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, verify=False)
                    break
                time.sleep(0.2)
            else:
                raise SystemExit(f"this did not start: {' '.join(command)}")
            yield port
        finally:
            process.terminate()


def settle() -> None:
    """Until the machine is idle: the kernel clears namespaces away late, and workers start late."""
    for _ in range(40):
        before = int(Path("/proc/stat").read_text().split()[4])
        time.sleep(0.25)
        idle = (int(Path("/proc/stat").read_text().split()[4]) - before) / os.sysconf("SC_CLK_TCK")
        if idle > 0.25 * ((os.cpu_count() or 1) - 0.4):
            return


def measure(ports: dict[str, int], count: int, rounds: int) -> dict[str, dict[str, Any]]:
    """Load each server once in each round, so that a drift in the machine's speed reaches all of them."""
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in ports}
    for size in (min(count, 8), *[count] * rounds):
        for name, port in ports.items():
            settle()
            result = asyncio.run(load(port, size))
            results[name].append(result)
            print(f"{name}, {size} connections: {result['steps_per_second']:.0f} steps/s", file=sys.stderr)
    return {name: summarize(results[name]) for name in ports}


def summarize(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Take the medians of all rounds but the first, which only warms a server up. Failures are added up."""
    medians = {key: round(statistics.median(each[key] for each in results[1:]), 3) for key in results[0]}
    rates = [round(each["steps_per_second"]) for each in results[1:]]
    return medians | {"failures": sum(each["failures"] for each in results), "rounds": rates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--connections", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-python", type=Path, default=HERE.parent / ".venv-peers/bin/python")
    parser.add_argument("--peer-workers", type=int, default=1, help="uvicorn's processes")
    parser.add_argument("--bash-each", action="store_true", help="also time a peer with a bash per command")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(count := options.connections, options.rounds, options.peer_workers) < 1:
        parser.error("--connections, --rounds and --peer-workers are at least 1")
    if not options.peer_python.exists():
        parser.error(f"there is no {options.peer_python}; run `make peers`, or give --peer-python")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(files, 65536), files))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        for name, text in TASK.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        command = [sys.executable, "-m", "shellcamp", "serve", folder, "--image=base:1=host"]
        command += ["--sandbox=native", f"--max-connections={count}"]
        ports = {"shellcamp": servers.enter_context(server(command, {"SHELLCAMP_SERVE_TOKEN": ""}))}
        command = [str(options.peer_python), "-B", "-m", "uvicorn", "serve_peer:app", f"--app-dir={HERE}"]
        command += ["--host=127.0.0.1", "--log-level=error", f"--workers={options.peer_workers}"]
        for kind in [PEER, "bash-each"] if options.bash_each else [PEER]:
            env = {"PEER_KIND": kind, "PEER_SESSIONS": str(2 * count), "GRADIO_ANALYTICS_ENABLED": "False"}
            ports[kind] = servers.enter_context(server(command, env))
        sides = measure(ports, count, options.rounds)
    ours, peer = sides["shellcamp"], sides[PEER]
    figures = {
        "ours": ours["steps_per_second"],
        "peer": peer["steps_per_second"],
        "ratio": ours["steps_per_second"] / peer["steps_per_second"],
        "unit": "steps per second",
        "ratio_with_resets": ours["with_resets"] / peer["with_resets"],
        "connections": count,
        **{key: ours[key] for key in ("failures", "p50", "p99")},
        **sides,
    }
    print(
        json.dumps(figures) if options.json else "\n".join(f"{key}: {each}" for key, each in figures.items())
    )
    sys.exit(any(side["failures"] for side in sides.values()))


if __name__ == "__main__":
    main()
