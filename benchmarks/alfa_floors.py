"""Score agents without skill on InterCode-ALFA, or find the requests that its strict rule cannot decide.

python benchmarks/alfa_floors.py --image '*=base.tar' --undecidable    # prints alfa_undecidable.toml
python benchmarks/alfa_floors.py --image '*=base.tar'                  # oracle, nop and `cat`
"""

import argparse
import asyncio
import json
import re
from pathlib import Path

import tomli_w

import shellcamp
from shellcamp.core.protocols import Environment, Model
from shellcamp.evals.report import Report
from shellcamp.store.rollouts import RolloutStore


class SlowOracle:
    """Gives the gold command and waits, so that an output which shows the time cannot match by luck."""

    def __init__(self, settings: object) -> None:
        pass

    async def run(self, environment: Environment, model: Model) -> str:
        result = await environment.solve()
        await asyncio.sleep(1.5)
        return "solution_failed" if result.exit_code else "submitted"


class Cat:
    """Prints the first file that the request names."""

    def __init__(self, settings: object) -> None:
        pass

    async def run(self, environment: Environment, model: Model) -> str:
        if path := re.search(r"/[\w./-]*\w|[\w-]+\.[a-z]+\b", environment.instruction):
            await environment.call("bash", {"command": f"cat {path[0]}"}, timeout=10)
        return "submitted"


def evaluate(split: str, agent: str, options: argparse.Namespace, attempts: int = 1) -> Report:
    """Evaluate an agent into a folder of its own, and return the report."""
    settings = {
        "agent.name": agent,
        "sandbox.images": dict(image.split("=", 1) for image in options.image),
        "rollout.retries": 0,
        "rollout.concurrency": 6,
        "eval.attempts": attempts,
    }
    folder = options.out / f"{split}-{agent.rpartition(':')[2].lower()}"
    return shellcamp.evaluate(f"{options.tasks}@{split}", shellcamp.load_recipe(None, settings), folder)


def undecidable(options: argparse.Namespace) -> dict[str, list[str]]:
    """Group the requests on which the gold command itself does not always pass by the reason for that."""
    report = evaluate("all", "alfa_floors:SlowOracle", options, attempts=2)
    reasons = {}
    for rollout in RolloutStore(report.path / "rollouts"):
        if rollout.stop == "solution_failed":
            reasons[rollout.key.task] = "its gold command fails"
        elif rollout.reward is None or not (rollout.passed or rollout.last_result.output.strip()):
            reasons.setdefault(rollout.key.task, "its gold command has no effect")
        elif not rollout.passed:
            reasons.setdefault(rollout.key.task, "its gold command has another effect each time")
    for task in shellcamp.load_tasks(f"{options.tasks}@all"):
        if re.search(r"-[cm](time|min) -|-a(time|min) ", task.steps[0].references.commands[0]):
            reasons.setdefault(task.name, "its effect depends on the age of the image")
    names = sorted(reasons)
    return {why: [name for name in names if reasons[name] == why] for why in sorted(set(reasons.values()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", default="intercode-alfa", help="the benchmark's name, or a checkout")
    parser.add_argument("--image", action="append", default=[], metavar="NAME=REF")
    parser.add_argument("--out", type=Path, default=Path("runs/alfa-floors"))
    parser.add_argument("--undecidable", action="store_true", help="run with an empty list in the package")
    options = parser.parse_args()
    if options.undecidable:
        print(tomli_w.dumps(undecidable(options)))
        return
    reports = {agent: evaluate("strict", agent, options) for agent in ("oracle", "nop", "alfa_floors:Cat")}
    print(json.dumps({agent: f"{report.passed}/{report.tasks}" for agent, report in reports.items()}))


if __name__ == "__main__":
    main()
