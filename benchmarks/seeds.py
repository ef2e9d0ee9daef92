"""The recipe `families` on several seeds, one after another, with the figures that docs/results.md gives.

Runs go to runs/seeds/seed-N. A finished one is read, not run again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from shellcamp.evals.report import task_means
from shellcamp.evals.results import read_results
from shellcamp.evals.statistics import paired_interval

STAGES = ("base", "sft", "rl")


def run_seed(seed: int, folder: Path) -> dict[str, float]:
    cost = folder.with_suffix(".json")
    if not cost.exists():
        if folder.exists():
            sys.exit(f"{folder} holds an untimed run; remove it")
        command = [
            sys.executable,
            "-m",
            "shellcamp",
            "run",
            "families",
            f"--out={folder}",
            f"--set=seed={seed}",
        ]
        started = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
        if status:
            sys.exit(f"seed {seed} failed")
        cost.write_text(
            json.dumps(
                {"minutes": (time.monotonic() - started) / 60, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
            )
        )
    return json.loads(cost.read_text())


def figures(folders: Sequence[Path], kind: str, wanted: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """Pooled over the runs, each of which has held-out tasks of its own."""
    scores: dict[str, list[float]] = {stage: [] for stage in STAGES}
    errors = 0
    for folder in folders:
        results = {stage: read_results(folder / kind / stage) for stage in STAGES}
        means = {stage: task_means(each.rows) for stage, each in results.items()}
        tasks = {name for name, task in results["rl"].tasks.items() if wanted(task.metadata)}
        errors += sum(
            row.reward is None and row.task in tasks for each in results.values() for row in each.rows
        )
        for name in sorted(tasks.intersection(*means.values())):
            for stage in STAGES:
                scores[stage].append(means[stage][name])
    gain = fmean(scores["rl"]) - fmean(scores["sft"])
    rates = {stage: fmean(values) for stage, values in scores.items()}
    interval = paired_interval(scores["sft"], scores["rl"])
    return {"tasks": len(scores["rl"]), **rates, "rl_gain": gain, "ci95": interval, "errors": errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/seeds"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    folders = [options.out / f"seed-{seed}" for seed in options.seeds]
    rows = {
        f"seed {seed}": run_seed(seed, folder) | figures([folder], "eval", lambda _: True)
        for seed, folder in zip(options.seeds, folders, strict=True)
    }
    rows["two or more turns"] = figures(folders, "eval", lambda task: task["turns"] > 1)
    for tier in (1, 2, 3):
        rows[f"tier {tier}"] = figures(folders, "eval", lambda task, tier=tier: task["tier"] == tier)
    rows["unseen families"] = figures(folders, "unseen", lambda _: True)
    if options.json:
        print(json.dumps(rows))
        return
    for name, row in rows.items():
        rates = "  ".join(f"{stage} {row[stage]:6.1%}" for stage in STAGES)
        gain = "gain {:+.1%} [{:+.1%}, {:+.1%}]".format(row["rl_gain"], *row["ci95"])
        cost = f"  {row['minutes']:.1f} min  {row['peak_gb']:.1f} GB" if "minutes" in row else ""
        print(f"{name:18} {row['tasks']:4} tasks  {rates}  {gain}  errors {row['errors']}{cost}")


if __name__ == "__main__":
    main()
