"""Time every command on a small and a tenfold input, each beside a plain floor. See docs/speed.md.

A floor is a Python program that does the same work in the plainest way, such as reading and parsing the same
files. A case's gap is its wall time on the tenfold input divided by its floor's. `wide/cases.py` lists the
cases, `wide/inputs.py` makes their inputs from a seed, and `wide/floors.py` has the floors.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Template

from wide.cases import CASES, Case
from wide.clients import Client
from wide.scripted_model import scripted_model

HERE = Path(__file__).resolve().parent
TENFOLD = 10
SHELLCAMP = [sys.executable, "-m", "shellcamp"]


class CaseFailed(Exception):
    """A command failed, or did not do all its work, so its time says nothing."""


@dataclass(frozen=True)
class Cost:
    """What one program took, from its start to its end."""

    wall: float
    cpu: float
    """The seconds of the program and of the children that it waited for. Sandboxes are not among those."""
    memory_mb: float
    """The peak resident memory of the largest of those processes."""


@dataclass(frozen=True)
class Timing:
    """The costs of one case through one interface. Each list has the small input's, then the tenfold's."""

    case: str
    interface: str
    unit: str
    sizes: list[int]
    ours: list[Cost]
    floor: list[Cost]

    @property
    def gap(self) -> float:
        """How many times as long as its floor the command took on the tenfold input."""
        return self.ours[-1].wall / self.floor[-1].wall

    @property
    def growth(self) -> float:
        """By what factor the wall time, the CPU time or the memory grew, whichever grew most."""
        small, large = self.ours[0], self.ours[-1]
        return max(large.wall / small.wall, large.cpu / small.cpu, large.memory_mb / small.memory_mb)


def measure(argv: list[str], folder: Path, size: int, client: Client | None = None) -> tuple[Cost, str]:
    """Run a program in `folder`, and return its cost and its output. A `client` talks to it meanwhile."""
    search_path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "", "SHELLCAMP_SERVE_TOKEN": ""}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        stdin, stdout = (subprocess.PIPE, subprocess.PIPE) if client else (subprocess.DEVNULL, log)
        with subprocess.Popen(argv, cwd=folder, env=env, stdin=stdin, stdout=stdout, stderr=log) as process:
            try:
                if client:
                    client(process, size)
                _, status, usage = os.wait4(process.pid, 0)
            except Exception as error:
                log.seek(0)
                raise CaseFailed(f"{error!r}: {log.read()[-1500:]}") from error
            finally:
                process.terminate()
        cost = Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
        log.seek(0)
        output = log.read()
    if status:
        raise CaseFailed(f"exit status {os.waitstatus_to_exitcode(status)}: {output[-1500:]}")
    return cost, output


def read_into_cache(folder: Path) -> None:
    """Read every file, so that neither a command nor its floor waits for the disk."""
    for parent, _, names in os.walk(folder):
        for name in names:
            Path(parent, name).read_bytes()


@dataclass(frozen=True)
class Bench:
    """What all cases of one run share."""

    inputs: Path
    seed: int
    scale: float
    image: str
    model_url: str

    def make_inputs(self, kind: str, sizes: list[int]) -> list[Path]:
        """Return a folder of each size. Another process makes them, as a child inherits our peak memory."""
        folders = [self.inputs / f"{kind}-{size}-{self.seed}" for size in sizes]
        missing = [f"{size}={path}" for size, path in zip(sizes, folders, strict=True) if not path.exists()]
        if missing:
            measure([sys.executable, "-m", "wide.inputs", kind, str(self.seed), *missing], self.inputs, 0)
            os.sync()  # Otherwise the writing would go on while a command is timed.
        return folders

    def unpack_image(self) -> None:
        """Put the image into the cache, so that the first command to need it is not timed with that."""
        (tasks,) = self.make_inputs("shell_tasks", [1])
        measure([*SHELLCAMP, "tasks", "build", str(tasks), f"--image=*={self.image}"], self.inputs, 0)

    def time(self, case: Case, interfaces: list[str]) -> Iterator[Timing]:
        """Run a case through each of these interfaces, and then its floor, on both sizes of input."""
        small = max(1, round(case.size * self.scale))
        sizes = [small, small * TENFOLD] if case.size else [0]
        costs: dict[str, list[Cost]] = {name: [] for name in [*interfaces, "floor"]}
        for size, source in zip(sizes, self.make_inputs(case.input, sizes), strict=True):
            read_into_cache(source)
            with tempfile.TemporaryDirectory(dir=self.inputs) as scratch:
                for interface in interfaces:
                    folder = Path(scratch, interface)
                    folder.mkdir()
                    (folder / "original").symlink_to(source)
                    if case.changes_input:
                        shutil.copytree(source, folder / "input", symlinks=True)
                    else:
                        (folder / "input").symlink_to(source)
                    costs[interface].append(self._time_ours(case, interface, folder, size))
                # The floor runs where the last command did, so that it can see how much work that was.
                floor = [sys.executable, "-m", "wide.floors", case.floor, str(size), self.model_url]
                costs["floor"].append(measure(floor, folder, size)[0])
        for interface in interfaces:
            yield Timing(case.name, interface, case.unit, sizes, costs[interface], costs["floor"])

    def _time_ours(self, case: Case, interface: str, folder: Path, size: int) -> Cost:
        def filled(text: str) -> str:
            return Template(text).substitute(size=size, url=self.model_url, image=self.image)

        if interface == "api":
            code = f"import shellcamp\n{filled(case.api)}"
            return measure([sys.executable, "-c", code], folder, size)[0]
        if interface == "serve":
            argv = [*SHELLCAMP, "serve", "input", "--image=base:1=host", "--port=0", "--json"]
            return measure(argv, folder, size, case.serve)[0]
        argv = [*SHELLCAMP, *map(filled, shlex.split(case.cli))]
        if case.own_cache:
            argv = ["env", f"SHELLCAMP_CACHE={folder / 'input'}", *argv]
        cost, output = measure(argv, folder, size, case.client)
        if filled(case.shows) not in output:
            raise CaseFailed(f"the output lacks {filled(case.shows)!r}: {output[-1500:]}")
        return cost


def table_row(timing: Timing) -> str:
    """Write a timing as a row of a Markdown table."""

    def both(costs: list[Cost], show: Callable[[Cost], str]) -> str:
        return " / ".join(map(show, costs))

    cells = [
        timing.case,
        timing.interface,
        f"{timing.sizes[-1]:,} {timing.unit}" if timing.unit else "",
        both(timing.ours, lambda cost: f"{cost.wall:.2f}"),
        both(timing.ours, lambda cost: f"{cost.cpu:.2f}"),
        both(timing.ours, lambda cost: f"{cost.memory_mb:.0f}"),
        both(timing.floor, lambda cost: f"{cost.wall:.2f}"),
        f"{timing.gap:.1f}",
        f"{timing.growth:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def summary(timings: list[Timing], failed: list[str]) -> dict[str, object]:
    """Return the figures for `--json`. `ours` and `peer` are geometric means of the tenfold wall times."""
    ours = statistics.geometric_mean(timing.ours[-1].wall for timing in timings)
    peer = statistics.geometric_mean(timing.floor[-1].wall for timing in timings)
    cases = [asdict(timing) | {"gap": timing.gap, "growth": timing.growth} for timing in timings]
    return {
        "ours": ours,
        "peer": peer,
        "ratio": peer / ours,
        "unit": "seconds",
        "failed": failed,
        "cases": cases,
    }


def parse_options() -> tuple[argparse.Namespace, dict[Case, list[str]]]:
    """Return the options, and the chosen interfaces of each chosen case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", metavar="TEXT", help="only cases whose name holds one of these")
    parser.add_argument("--list", action="store_true", help="only print the names, such as `report: api`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input")
    parser.add_argument("--image", default="", help="one with pip and pytest, for `tasks mine` and `mutate`")
    parser.add_argument("--keep", type=Path, help="a folder in which the inputs stay, and are found again")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not 0 < options.scale <= 1000:
        parser.error(f"--scale {options.scale:g}: give a number above 0 and up to 1000")
    if options.image and os.path.exists(options.image):  # The commands run in other folders.
        options.image = os.path.abspath(options.image)
    names = {
        f"{case.name}: {interface}": (case, interface) for case in CASES for interface in case.interfaces
    }
    for text in options.filters:
        if not any(text in name for name in names):
            parser.error(f"no case's name holds {text!r}; --list shows the names")
    chosen: dict[Case, list[str]] = {}
    for name, (case, interface) in names.items():
        if options.filters and not any(text in name for text in options.filters):
            continue
        if options.list:
            print(name)
        elif "$image" in case.cli and not options.image:
            print(f"{name} is left out, since it needs --image", file=sys.stderr)
        else:
            chosen.setdefault(case, []).append(interface)
    return options, chosen


def main() -> None:
    """Print a row for each timing. Exit with 1 if a case failed, or if a cost grew more than tenfold."""
    options, chosen = parse_options()
    if not chosen:
        sys.exit(0 if options.list else 2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running command is stopped too.
    table = sys.stderr if options.json else sys.stdout
    print(
        "| Case | Through | Tenfold input | Wall s | CPU s | Peak MiB | Floor s | Gap | Growth |", file=table
    )
    print("|---" * 9 + "|", file=table)
    timings, failed = [], []
    with tempfile.TemporaryDirectory() as temporary, scripted_model() as url:
        inputs = (options.keep or Path(temporary)).resolve()
        inputs.mkdir(parents=True, exist_ok=True)
        bench = Bench(inputs, options.seed, options.scale, options.image, url)
        if options.image:
            bench.unpack_image()
        for case, interfaces in chosen.items():
            try:
                for timing in bench.time(case, interfaces):
                    timings.append(timing)
                    print(table_row(timing), file=table, flush=True)
            except CaseFailed as error:
                failed.append(case.name)
                print(f"{case.name} failed: {error}", file=sys.stderr)
    if options.json and timings:
        print(json.dumps(summary(timings, failed)))
    sys.exit(1 if failed or any(timing.growth > TENFOLD for timing in timings) else 0)


if __name__ == "__main__":
    main()
