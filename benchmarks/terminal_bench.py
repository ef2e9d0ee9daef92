"""Verdicts and seconds for each trial on Terminal-Bench's tasks, beside Harbor's after its own conversion.

The method is in docs/benchmarks.md. It uses the Docker daemon that `docker` reaches, and gives the
names of Terminal-Bench's base images to the root file system there. Trials run one at a time.
"""

import argparse
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import fmean

import shellcamp
from shellcamp.sandbox.images.dockerfile import images_in
from shellcamp.sandbox.images.image import SYSTEM_PATH
from shellcamp.store.rollouts import RolloutStore

ROOT = Path(__file__).parent.parent
TASKS = """
    analyze-access-logs assign-seats cancel-async-tasks code-from-image countdown-game
    extract-moves-from-video hello-world llm-inference-batching-scheduler log-summary-date-ranges
    mahjong-winninghand recover-accuracy-log recover-obfuscated-files regex-log sparql-university
    sqlite-db-truncate
""".split()  # noqa: SIM905
"""Cheap ones, which need nothing but apt, pip and uv."""
BASE = """FROM shellcamp-bench-root:1
COPY curl /usr/local/bin/curl
COPY certificates.pem /etc/host-certificates.pem
ENV SSL_CERT_FILE=/etc/host-certificates.pem
WORKDIR /app
"""
# Harbor runs a script with all its downloads. Only uv's installer is answered in the image, by pip.
CURL = r"""#!/bin/bash
[[ $* =~ /uv/(([0-9.]+)/)?install\.sh ]] || exec /usr/bin/curl "$@"
version=${BASH_REMATCH[2]}
echo "pip install --quiet --no-deps --target ~/.local uv${version:+==$version}"
echo 'echo "export PATH=$HOME/.local/bin:\$PATH" > ~/.local/bin/env'
"""
HOST_NETWORK = "services: {main: {network_mode: host, build: {network: host}}}"
CONVERT = "import sys, harbor.mappers.terminal_bench as m; m.TerminalBenchMapper().map(*sys.argv[1:])"
Trials = dict[str, tuple[float | None, float]]
"""Each task's reward and seconds."""


def run(*argv: object) -> None:
    env = os.environ | {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    done = subprocess.run(list(map(str, argv)), env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{argv[0]} failed:\n{(done.stdout + done.stderr)[-3000:]}")


def make_base_images(root: Path, tasks: Path, folder: Path) -> None:
    if subprocess.run(["docker", "inspect", "shellcamp-bench-root:1"], capture_output=True).returncode:
        run("docker", "import", f"--change=ENV PATH={SYSTEM_PATH}", root, "shellcamp-bench-root:1")
    folder.mkdir()
    (folder / "Dockerfile").write_text(BASE)
    (folder / "curl").write_text(CURL)
    (folder / "curl").chmod(0o755)
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "certificates.pem")
    names = {name for file in tasks.rglob("Dockerfile") for name in images_in(file.read_text())}
    if others := [name for name in names if not re.search(r"/t-bench/[\w-]+:\w+$", name)]:
        sys.exit(f"choose tasks that build on Terminal-Bench's base images, and not on {others[0]}")
    run("docker", "build", *(f"--tag={name}" for name in names), folder)


def ours(tasks: Path, agent: str, root: Path, out: Path) -> Trials:
    """A trial is the sandbox's start, the agent and the verifier. Images and layers are ready by then."""
    settings = {"agent.name": agent, "rollout.concurrency": 1, "sandbox.backend": "native"}
    settings |= {"sandbox.images": {"*": str(root)}, "sandbox.offline_verifiers": True, "sandbox.pull": False}
    shellcamp.evaluate(tasks, shellcamp.load_recipe(None, settings), out)
    rollouts = RolloutStore(out / "rollouts")
    return {rollout.key.task: (rollout.reward, sum(rollout.timings.values())) for rollout in rollouts}


def harbor(tasks: Path, agent: str, command: list[object], out: Path) -> Trials:
    """A trial is timed by Harbor's own clock."""
    run(*command, "-p", tasks, "-a", agent, "-e", "docker", "--no-delete", "-y", "-n", 1, "-o", out)
    trials = {}
    for file in out.glob("*/*/result.json"):
        result = json.loads(file.read_text())
        began, ended = (datetime.fromisoformat(result[key]) for key in ("started_at", "finished_at"))
        reward = ((result["verifier_result"] or {}).get("rewards") or {}).get("reward")
        trials[result["task_name"]] = reward, (ended - began).total_seconds()
    return trials


def compare(own: Trials, peer: Trials, agent: str) -> list[dict[str, object]]:
    rows = []
    print(f"{agent:34} shellcamp        Harbor", file=sys.stderr)
    for task, (reward, seconds) in sorted(own.items()):
        peer_reward, peer_seconds = peer[task]
        print(f"{task:34} {reward} {seconds:6.1f} s     {peer_reward} {peer_seconds:6.1f} s", file=sys.stderr)
        rows.append(
            {"task": task, "agent": agent, "reward": reward, "seconds": seconds}
            | {"peer_reward": peer_reward, "peer_seconds": peer_seconds}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of Terminal-Bench, or its folder of tasks")
    parser.add_argument(
        "--root", type=Path, default=ROOT / "build/debian.tar", help="a tarball for both sides"
    )
    parser.add_argument("--harbor", type=Path, default=ROOT / ".venv-harbor/bin/harbor")
    parser.add_argument("--tasks", nargs="+", default=TASKS, metavar="NAME")
    parser.add_argument(
        "--agents",
        nargs="+",
        default=["nop", "oracle"],
        help="the last is timed, on images that are warm by then",
    )
    parser.add_argument("--host-network", action="store_true", help="for a daemon whose bridges lead nowhere")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    source = options.checkout / "tasks" if (options.checkout / "tasks").is_dir() else options.checkout
    root, rows = options.root.resolve(), []

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tasks, converted = folder / "tasks", folder / "converted"
        for name in options.tasks:
            shutil.copytree(source / name, tasks / name)
        make_base_images(root, tasks, folder / "base")
        run(options.harbor.with_name("python"), "-c", CONVERT, tasks, converted)
        command = [options.harbor, "run"]
        if options.host_network:
            (folder / "network.yaml").write_text(HOST_NETWORK)
            command += ["--extra-docker-compose", folder / "network.yaml"]
        for agent in options.agents:
            own = ours(tasks, agent, root, folder / f"ours-{agent}")
            rows += compare(own, harbor(converted, agent, command, folder / f"harbor-{agent}"), agent)

    timed = [row for row in rows if row["agent"] == options.agents[-1]]
    own_seconds, peer_seconds = (fmean(row[key] for row in timed) for key in ("seconds", "peer_seconds"))
    result = {"ours": own_seconds, "peer": peer_seconds, "ratio": peer_seconds / own_seconds}
    result |= {"same_verdicts": sum(row["reward"] == row["peer_reward"] for row in rows), "trials": rows}
    print(json.dumps(result, indent=None if options.json else 1))


if __name__ == "__main__":
    main()
