"""The oracle on a folder of tool tasks, against a plain replay in one process. See docs/speed.md."""

import argparse
import asyncio
import json
import shlex
import tempfile
import time
from pathlib import Path

import shellcamp
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import ShellcampError
from shellcamp.core.task import PYTHON_IMAGE, Container
from shellcamp.environments.tools import general_agent
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.store.rollouts import RolloutStore

PLAIN = Path(__file__).with_name("wide") / "plain_replay.py"


async def plain_replay(corpus: Path) -> tuple[float, int]:
    """Seconds, and the gold solutions that `verify` accepts. It is task code, so it too has a sandbox."""
    backend, container = Backend(SandboxSettings()), Container(image=PYTHON_IMAGE, workdir="/work")
    image = backend.prepare(container).image
    shown = {"/tasks": str(corpus), "/work/general_agent": general_agent.__path__[0]}
    sandbox = backend.make(
        SandboxSpec(image.model_copy(update={"read_only": image.read_only | shown}), container)
    )
    try:
        await sandbox.start()
        started = time.perf_counter()
        result = await sandbox.exec(f"python3 -B -c {shlex.quote(PLAIN.read_text())} /tasks")
        seconds = time.perf_counter() - started
    finally:
        await sandbox.close()
    if result.exit_code:
        raise SystemExit(f"the plain replay failed: {result.output[-2000:]}")
    return seconds, int(result.output.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of tasks in the general-agent format")
    parser.add_argument("-n", "--concurrency", type=int, help="by default that of `shellcamp eval`")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    settings = {} if options.concurrency is None else {"rollout.concurrency": options.concurrency}
    with tempfile.TemporaryDirectory() as out, show_progress() as progress:
        started = time.perf_counter()
        try:
            recipe = shellcamp.load_recipe(None, {"agent.name": "oracle", **settings})
            shellcamp.evaluate(options.corpus, recipe, out, progress=progress)
        except ShellcampError as error:
            parser.error(str(error))
        ours, rollouts = time.perf_counter() - started, list(RolloutStore(Path(out, "rollouts")))
    peer, accepted = asyncio.run(plain_replay(options.corpus.resolve()))
    figures = {
        "ours": ours,
        "peer": peer,
        "ratio": peer / ours,
        "unit": "seconds",
        "tasks": len(rollouts),
        "passed": sum(each.passed for each in rollouts),
        "errors": sum(each.error is not None for each in rollouts),
        "verified": sum(
            part.name == "verify" and part.value == 1 for each in rollouts for part in each.scores
        ),
        "peer_verified": accepted,
    }
    print(
        json.dumps(figures)
        if options.json
        else "\n".join(f"{key}: {value}" for key, value in figures.items())
    )


if __name__ == "__main__":
    main()
