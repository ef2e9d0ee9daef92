"""Seconds until `shellcamp` has printed its help. The target is 0.3.

The peer is the least that a Typer program can take: Python, and the import of Typer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

TARGET = 0.3
COMMANDS = ("--help", "--version", "run --help", "eval --help", "tasks mine --help")


def seconds(arguments: list[str], runs: int) -> float:
    """Return the median time of Python with these arguments, after one run that compiles the modules."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], env=env, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - started)
    return round(statistics.median(times[1:]), 4)


def main() -> None:
    """Print the times, and exit with 1 if `shellcamp --help` misses the target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15, help="of each command; the median counts")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error(f"--runs {options.runs}: give 1 or more")
    times = {command: seconds(["-m", "shellcamp", *command.split()], options.runs) for command in COMMANDS}
    ours, peer = times["--help"], seconds(["-c", "import typer"], options.runs)
    figures = {"ours": ours, "peer": peer, "ratio": round(peer / ours, 2), "unit": "seconds", **times}
    lines = (f"{key}: {value}" for key, value in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))
    sys.exit(1 if ours >= TARGET else 0)


if __name__ == "__main__":
    main()
