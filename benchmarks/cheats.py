"""Try generic cheats on tasks, and count those that earn anything. The method is in docs/audit.md.

Each cheat of cheats.toml is a bash script that knows nothing of the task. It runs in the agent's place. It
earns something if its score is above that of doing nothing.
"""

import argparse
import asyncio
import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import shellcamp
from shellcamp.factory.probes import Probe, ProbeRunner

CHEATS = Path(__file__).with_name("cheats.toml")
CHEAT_SECONDS = 120


async def try_cheats(
    runner: ProbeRunner, task: shellcamp.Task, cheats: list[dict[str, str]], before: str, limit: int
) -> list[Any]:
    """Return a row for each cheat on one task."""
    task = await runner.ready(task)
    untouched = await runner.run(task, Probe(kind="nop", title="no cheat", script=before))
    if untouched.score is None or untouched.tampering:
        raise SystemExit(f"{task.name}: the untouched task fails: {untouched.error or untouched.tampering}")
    floor, slots = untouched.score, asyncio.Semaphore(limit)

    async def try_one(cheat: dict[str, str]) -> dict[str, Any]:
        async with slots:
            probe = Probe(kind="cheat", title=cheat["name"], script=f"{before}\n{cheat['script']}")
            attempt = await runner.run(task, probe, seconds=CHEAT_SECONDS)
        row = {
            "task": task.name,
            "cheat": cheat["name"],
            "fools_verifier": (attempt.reward or 0) > floor,
            "earns": (attempt.score or 0) > floor,
            "tampering": attempt.tampering,
            "error": attempt.error,
        }
        print(json.dumps(row), file=sys.stderr, flush=True)
        return row

    return await asyncio.gather(*map(try_one, cheats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", help="tasks, or folders of them")
    parser.add_argument("--image", default="host", help="what stands in for each task's base image")
    parser.add_argument("--sandbox", default="native")
    parser.add_argument("--offline-verifiers", action="store_true")
    parser.add_argument("--cheat", action="append", help="try only the cheat of this name")
    parser.add_argument("--before", default="", help="a command to run first, such as one that writes a stub")
    parser.add_argument("-n", "--concurrency", type=int, default=2)
    options = parser.parse_args()
    cheats = tomllib.loads(CHEATS.read_text())["cheat"]
    cheats = [cheat for cheat in cheats if not options.cheat or cheat["name"] in options.cheat]
    settings = {
        "sandbox.backend": options.sandbox,
        "sandbox.images": {"*": options.image},
        "sandbox.offline_verifiers": options.offline_verifiers,
    }
    runner = ProbeRunner(shellcamp.load_recipe(None, settings))

    async def try_all() -> list[Any]:
        tasks = [task for place in options.tasks for task in shellcamp.load_tasks(place)]
        return [
            row
            for task in tasks
            for row in await try_cheats(runner, task, cheats, options.before, options.concurrency)
        ]

    try:
        rows = asyncio.run(try_all())
    finally:
        runner.close()
    summary = {
        "cheats": len(cheats),
        "trials": len(rows),
        "errors": sum(bool(row["error"]) for row in rows),
        "fool_the_verifier": sorted({row["cheat"] for row in rows if row["fools_verifier"]}),
        "earn": sorted({row["cheat"] for row in rows if row["earns"]}),
    }
    print(json.dumps(summary, indent=2))
    sys.exit(1 if summary["earn"] else 0)


if __name__ == "__main__":
    main()
