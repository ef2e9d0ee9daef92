"""Oracle trials per second, beside Harbor on Docker. The method is in docs/speed.md.

It starts a private Docker daemon, as the tests do, and so needs root. Each timing runs alone.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from statistics import fmean, median

import shellcamp
from shellcamp.core.task import Container
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.native.host import find_program
from shellcamp.sandbox.shell import Shell
from shellcamp.store.rollouts import RolloutStore

ROOT = Path(__file__).resolve().parent.parent
IMAGE = "shellcamp-bench:1"
COMMANDS = [
    "pwd",
    "ls /",
    "mkdir d",
    "echo a > d/f",
    "cat d/f",
    "cp d/f g",
    "grep a g",
    "wc g",
    "ls -R",
    "rm -r d",
]
FILES = {
    "instruction.md": "Create the file done.\n",
    "environment/.keep": "",
    "solution/solve.sh": "#!/bin/bash\ntouch done\n",
    "tests/test.sh": "#!/bin/bash\n[ -f done ]; echo $((1 - $?)) > /logs/verifier/reward.txt\n",
}


def write_task(folder: Path, network: str) -> Path:
    settings = f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/app"\nnetwork_mode = "{network}"\n'
    for name, text in (FILES | {"task.toml": settings + "cpus = 1\nmemory_mb = 2048\n"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def passed_all(folder: Path, trials: int) -> None:
    if (passed := shellcamp.report(folder).passed) != trials:
        sys.exit(f"only {passed} of {trials} trials passed in {folder}")


def ours(task: Path, root: Path, concurrency: int, trials: int) -> float:
    """The whole command is timed."""
    out = Path(tempfile.mkdtemp(dir=task.parent))
    argv = [sys.executable, "-m", "shellcamp", "eval", task, "--agent=oracle", f"--image={IMAGE}={root}"]
    began = time.perf_counter()
    subprocess.run(
        [*argv, "--sandbox=native", f"-k{trials}", f"-n{concurrency}", "--out", out],
        capture_output=True,
        check=True,
    )
    seconds = time.perf_counter() - began
    passed_all(out, trials)
    return trials / seconds


def harbor(task: Path, program: Path, concurrency: int, trials: int) -> float:
    """By the job's own clock, which leaves out the command's start."""
    out = Path(tempfile.mkdtemp(dir=task.parent))
    argv = [program, "run", "-p", task, "-a", "oracle", "-e", "docker", "--no-delete", "-y", "-o", out]
    env = os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    subprocess.run(
        [*argv, "-k", str(trials), "-n", str(concurrency)], capture_output=True, check=True, env=env
    )
    passed_all(out, trials)
    job = json.loads(next(out.glob("*/result.json")).read_text())
    began, ended = (datetime.fromisoformat(job[key]) for key in ("started_at", "finished_at"))
    return trials / (ended - began).total_seconds()


async def our_episodes(root: Path, count: int) -> list[float]:
    backend = Backend(SandboxSettings(backend="native", images={IMAGE: str(root)}))
    spec, times = backend.prepare(Container(image=IMAGE, workdir="/app")), []
    for _ in range(count):
        began, sandbox = time.perf_counter(), backend.make(spec)
        await sandbox.start()
        shell = Shell(sandbox)
        for command in COMMANDS:
            assert (await shell.run(command)).exit_code == 0
        await sandbox.close()
        times.append(time.perf_counter() - began)
    return times


@contextmanager
def own_docker(program: str) -> Iterator[None]:
    """Run the tests' private daemon, whose files lie in memory, and point Docker's clients at it."""
    sys.path.insert(0, str(ROOT))
    from tests.support.docker_daemon import client_variables, private_daemon

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.pop("DOCKER_CONTEXT", None)
        os.environ.update(client_variables(folder))
        with private_daemon(program, Path(folder), own_session=True):
            yield


def docker(*arguments: object) -> str:
    return subprocess.check_output(["docker", *map(str, arguments)], text=True).strip()


def docker_episode() -> float:
    began = time.perf_counter()
    container = docker("run", "--detach", "--network=none", "--workdir=/app", IMAGE, "sleep", "infinity")
    try:
        for command in COMMANDS:
            docker("exec", container, "bash", "-c", command)
    finally:
        docker("rm", "--force", container)
    return time.perf_counter() - began


def overhead(tasks: Path, images: list[str], folder: Path) -> dict[str, float]:
    """Of real trials, one at a time: all but the time in which the solution or the tests ran."""
    from shellcamp.sandbox.native.sandbox import NativeSandbox

    real, working = NativeSandbox._finish, []
    finishing = {"exec", "verify"}

    async def timed(sandbox: NativeSandbox, process: object, timeout: float | None) -> object:
        began, caller = time.perf_counter(), sys._getframe(1).f_code.co_name
        try:
            return await real(sandbox, process, timeout)
        finally:
            working.append((time.perf_counter() - began) * (caller in finishing))

    NativeSandbox._finish = timed
    settings = {
        "agent.name": "oracle",
        "rollout.concurrency": 1,
        "eval.attempts": 5,
        "sandbox.backend": "native",
    }
    settings["sandbox.images"] = dict(each.split("=", 1) for each in images)
    shellcamp.evaluate(tasks, shellcamp.load_recipe(None, settings), folder)
    totals = [sum(each.timings.values()) for each in RolloutStore(folder / "rollouts")]
    spare = fmean(totals) - sum(working) / len(totals)
    return {"trial_seconds": fmean(totals), "overhead_seconds": spare, "share": spare / fmean(totals)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--root", type=Path, default=ROOT / "build/debian.tar", help="a tarball for both sides"
    )
    parser.add_argument("--harbor", type=Path, default=ROOT / ".venv-harbor/bin/harbor")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[4, 12, 24])
    parser.add_argument("--peer-concurrency", type=int, nargs="+", default=[16, 28])
    parser.add_argument("--real", type=Path, help="tasks with solutions, to measure the overhead on")
    parser.add_argument("--image", action="append", default=[], metavar="NAME=REF", help="for those tasks")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    root = options.root.resolve()
    if min(options.concurrency + options.peer_concurrency) < 1:
        parser.error("--concurrency and --peer-concurrency are at least 1")
    dockerd = find_program("dockerd")
    if not (dockerd and root.exists() and options.harbor.exists()):
        parser.error(f"this needs dockerd, {root} and {options.harbor}; run `make peers`")
    if os.getuid() != 0:
        parser.error("only root can start a private Docker daemon")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the daemon is stopped.

    def noted(name: str, rate: float) -> float:
        print(f"{name}: {rate:.2f} trials/s", file=sys.stderr)
        return rate

    with own_docker(dockerd), tempfile.TemporaryDirectory() as temporary:
        docker("import", "--change=ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", root, IMAGE)
        folder = Path(temporary)
        task, closed = write_task(folder / "open", "public"), write_task(folder / "closed", "no-network")
        ours(task, root, 1, 1)  # Both warm their images.
        harbor(task, options.harbor, 1, 1)
        peer = {
            n: noted(f"Harbor at {n}", harbor(task, options.harbor, n, max(8, 2 * n)))
            for n in options.peer_concurrency
        }
        own = {n: noted(f"shellcamp at {n}", ours(task, root, n, 1000)) for n in options.concurrency}
        best = max(own, key=own.get)
        result = {"ours": own[best], "peer": max(peer.values()), "ratio": own[best] / max(peer.values())}
        result |= {"ours_by_concurrency": own, "peer_by_concurrency": peer}
        result["ours_without_network"] = noted("shellcamp without network", ours(closed, root, best, 1000))
        episode = {
            "ours": median(asyncio.run(our_episodes(root, 30))),
            "peer": median(docker_episode() for _ in range(10)),
        }
        result["episode_seconds"] = episode | {"ratio": episode["peer"] / episode["ours"]}
        if options.real:
            result["real_trials"] = overhead(options.real, options.image, folder / "real")
    print(json.dumps(result, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
