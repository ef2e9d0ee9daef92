"""Many native sandboxes at once, and many in a row: what they cost, and what they leave behind.

Run it on an otherwise idle machine, since it counts the whole machine's memory and processes.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from trials import IMAGE, write_task

from shellcamp import load_recipe, load_tasks
from shellcamp.core.concurrency import gather
from shellcamp.core.files import cache_folder
from shellcamp.core.records import Key
from shellcamp.recipe import SandboxSettings
from shellcamp.rollout.runner import Runner
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.native import cgroups
from shellcamp.sandbox.shell import Shell
from shellcamp.store.rollouts import RolloutStore


def megabytes(file: str, *keys: str) -> float:
    rows = dict(line.split(":", 1) for line in Path(file).read_text().splitlines())
    return sum(int(rows[key].split()[0]) for key in keys) * 1024 / 1e6


def memory() -> dict[str, float]:
    processes = 0.0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, KeyError):
            processes += megabytes(f"{folder}/smaps_rollup", "Pss")
    return {
        "processes": processes,
        "kernel": megabytes("/proc/meminfo", "Slab", "KernelStack", "PageTables", "Percpu"),
    }


def census() -> dict[str, int]:
    states = subprocess.check_output(["ps", "--no-headers", "-N", "--ppid=2", "-ostate"], text=True).split()
    parents = {parent for parent, _ in cgroups.parents().values()}
    return {
        "processes": sum(state != "Z" for state in states),
        "mounts": len(Path("/proc/self/mounts").read_text().splitlines()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "files": len(os.listdir(cache_folder() / "sandboxes")) + len(os.listdir(tempfile.gettempdir())),
        "cgroups": sum(len(list(Path(parent).glob("shellcamp-*"))) for parent in parents),
    }


def growth(before: dict[str, int]) -> dict[str, int]:
    return {key: count - before[key] for key, count in census().items()}


async def at_once(task: Path, image: str, count: int) -> dict[str, float]:
    """Megabytes for each sandbox with a live shell: its processes' share, and what the kernel adds."""
    backend = Backend(SandboxSettings(backend="native", images={IMAGE: image}))
    spec = backend.prepare(load_tasks(task)[0].container)
    sandboxes, slots = [backend.make(spec) for _ in range(count)], asyncio.Semaphore(16)
    shells = [Shell(sandbox) for sandbox in sandboxes]

    async def start(index: int) -> None:
        async with slots:
            await sandboxes[index].start()
            await shells[index].run(f"me={index}")

    before = memory()
    try:
        await gather(map(start, range(count)))
        used = {key: (size - before[key]) / count for key, size in memory().items()}
        for index, shell in enumerate(shells):
            assert (await shell.run("echo $me")).output == f"{index}\n"
    finally:
        await gather(sandbox.close() for sandbox in sandboxes)
    return used | {"total": sum(used.values())}


async def in_a_row(folder: Path, image: str, count: int) -> dict[str, object]:
    runner = Runner(load_recipe(None, {"agent.name": "oracle", "sandbox.images": {IMAGE: image}}))
    tasks, store = runner.admit(load_tasks(folder / "tasks")), RolloutStore(folder / "out/rollouts")

    async def passes(attempts: range) -> int:
        runs = (
            runner.run(task := tasks[n % 2], Key(task=task.name, attempt=n), None, store) for n in attempts
        )
        return sum(rollout.passed for rollout in await gather(runs))

    await passes(range(-200, 0))
    before, passed, sizes = census(), 0, []
    for start in range(0, count, step := max(1, count // 10)):
        passed += await passes(range(start, min(count, start + step)))
        sizes.append(round(megabytes("/proc/self/status", "VmRSS"), 1))
    return {"passed": passed, "left": growth(before), "runner_mb": sizes}


def killed(folder: Path, image: str, count: int) -> dict[str, int]:
    task = write_task(folder / "slow", "public")
    (task / "solution/solve.sh").write_text("setsid sleep 1000 & sleep 1000")
    argv = [sys.executable, "-m", "shellcamp", "eval", task, "--agent=oracle", f"--image={IMAGE}={image}"]
    before = census()
    with subprocess.Popen([*argv, f"-k{count}", f"-n{count}", "--out", folder / "killed"]) as runner:
        while growth(before)["files"] < count and runner.poll() is None:
            time.sleep(0.2)
        time.sleep(1)
        runner.kill()
    time.sleep(5)
    return growth(before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="host")
    parser.add_argument("--live", type=int, default=512)
    parser.add_argument("--rollouts", type=int, default=10_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tasks = {mode: write_task(folder / "tasks" / mode, mode) for mode in ("no-network", "public")}
        each = {}
        for mode, task in tasks.items():
            each[mode] = asyncio.run(at_once(task, options.image, options.live))
            time.sleep(10)  # The kernel frees network namespaces in the background.
        result = {"live": options.live, "mb_each": each, "rollouts": options.rollouts}
        result |= asyncio.run(in_a_row(folder, options.image, options.rollouts))
        result["left_after_kill"] = killed(folder, options.image, 64)
    print(json.dumps(result, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
