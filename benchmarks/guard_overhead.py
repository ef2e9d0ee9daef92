"""The share of a trial's time that goes to the guard against cheating.

Each task's solution is graded with the guard and without it, in turns, one trial at a time. The guard is the
witness, the examination of its evidence, and the checks of the files that the rollout wrote.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import median
from unittest import mock

import shellcamp
from shellcamp.environments.terminal import verifier
from shellcamp.environments.terminal.tampering import TamperingScanner
from shellcamp.environments.terminal.witness.findings import EvidenceChecker
from shellcamp.factory.probes import ProbeRunner, oracle
from shellcamp.sandbox import archives


@contextmanager
def without_guard() -> Iterator[None]:
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(verifier, "adapt_scripts"))
        patches.enter_context(mock.patch.object(verifier, "pack_witness", lambda _: archives.pack_files({})))
        patches.enter_context(mock.patch.object(verifier, "witness_variables", return_value={}))
        for owner, method in (
            (EvidenceChecker, "findings"),
            (TamperingScanner, "scan"),
            (TamperingScanner, "record_baseline"),
        ):
            patches.enter_context(mock.patch.object(owner, method, return_value=[]))
        yield


async def trial_seconds(runner: ProbeRunner, task: shellcamp.Task, *, guarded: bool) -> float:
    with nullcontext() if guarded else without_guard():
        began = time.perf_counter()
        attempt = await runner.run(task, oracle())
        seconds = time.perf_counter() - began
    if not attempt.score:
        raise SystemExit(f"{task.name}: the solution earns nothing: {attempt.error or attempt.tampering}")
    return seconds


async def measure(runner: ProbeRunner, task: shellcamp.Task, rounds: int) -> dict[str, object]:
    task = await runner.ready(task)
    await trial_seconds(runner, task, guarded=True)  # The first trial also starts the launcher.
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for number in range(rounds):
        for guarded in (True, False) if number % 2 else (False, True):
            seconds[guarded].append(await trial_seconds(runner, task, guarded=guarded))
    guarded_seconds, bare_seconds = median(seconds[True]), median(seconds[False])
    return {
        "task": task.name,
        "seconds_with_guard": round(guarded_seconds, 4),
        "seconds_without": round(bare_seconds, 4),
        "added_share": round(guarded_seconds / bare_seconds - 1, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", help="tasks, or folders of them")
    parser.add_argument("--image", default="host", help="what stands in for each task's base image")
    parser.add_argument("--offline-verifiers", action="store_true")
    parser.add_argument("--rounds", type=int, default=5, help="trials of each task on each side")
    options = parser.parse_args()
    settings = {
        "sandbox.images": {"*": options.image},
        "sandbox.offline_verifiers": options.offline_verifiers,
    }
    runner = ProbeRunner(shellcamp.load_recipe(None, settings))

    async def measure_all() -> list[dict[str, object]]:
        tasks = [task for place in options.tasks for task in shellcamp.load_tasks(place)]
        return [await measure(runner, task, options.rounds) for task in tasks]

    try:
        print(json.dumps({"tasks": asyncio.run(measure_all())}, indent=2))
    finally:
        runner.close()


if __name__ == "__main__":
    main()
