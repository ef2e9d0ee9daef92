"""Run the tests that a plan lists, as an ordinary user, and record what becomes of each.

With only a plan, this is the verifier: exactly the planned tests must pass. With a second path, it
writes its report there instead.
"""

from __future__ import annotations

import gc
import importlib.util
import json
import linecache
import os
import random
import select
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator  # noqa: UP035

gc.disable()  # Until the first test, since it slows pytest's start.
import pytest  # noqa: E402

MOST_TRACED = 20_000


class Recorder:
    """A pytest plug-in that sends a line of JSON for each event."""

    def __init__(self, plan: dict[str, Any], pipe: int, skipped: set[str]) -> None:
        self.pipe, self.wanted, self.skipped = os.fdopen(pipe, "w"), set(plan["tests"]), skipped
        self.watched = {os.path.abspath(name): name for name in plan.get("watch", ())}
        self.result: dict[str, Any] = {}
        self.lines: set[tuple[str, int]] = set()
        self.events = 0

    def send(self, **event: Any) -> None:
        self.pipe.write(json.dumps(event) + "\n")
        self.pipe.flush()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        def names(item: Any) -> set[str]:
            return {item.nodeid, item.nodeid.partition("[")[0], item.nodeid.partition("::")[0]}

        items[:] = [item for item in items if names(item) & self.wanted and not names(item) & self.skipped]

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self.send(broken=report.nodeid.partition("::")[0], seen=report.longrepr[2])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.send(started=nodeid)
        if not gc.get_freeze_count():
            gc.freeze()
            gc.enable()
        self.result, self.lines, self.events = {"outcome": "skipped", "seconds": 0.0}, set(), 0
        random.seed(0)  # Or a test of chance would be flaky.

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: Any) -> Iterator[None]:
        if not self.watched:
            yield
            return
        with suppress(Exception):
            self.result["values"] = {name: repr(value) for name, value in item.callspec.params.items()}
        threading.settrace(self.trace)
        sys.settrace(self.trace)
        yield
        sys.settrace(None)

    def trace(self, frame: Any, event: str, _: object) -> Any:
        self.events += 1
        if self.events > MOST_TRACED:  # By now a loop has shown its lines.
            sys.settrace(None)
        elif frame.f_code.co_filename in self.watched:
            if event == "line":
                self.lines.add((self.watched[frame.f_code.co_filename], frame.f_lineno))
            return self.trace
        return None

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.result["seconds"] += report.duration
        if self.result["outcome"] != "failed" and (report.when == "call" or not report.passed):
            self.result["outcome"] = report.outcome
        if report.skipped and isinstance(report.longrepr, tuple):
            self.result["seen"] = report.longrepr[2]

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        error = call.excinfo.value
        if report.when == "collect":
            error = error.__cause__ or error
        seen = "".join(traceback.format_exception_only(type(error), error)).strip()[:4000]
        if report.when == "collect":
            self.send(broken=node.nodeid.partition("::")[0], seen=seen)
        elif "at" not in self.result:
            frames = traceback.walk_tb(error.__traceback__)
            places = [number for frame, number in frames if frame.f_code.co_filename == str(node.fspath)]
            line = linecache.getline(str(node.fspath), places[0]).strip() if places else ""
            self.result.update(seen=seen, at=line)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        lines: dict[str, list[int]] = {}
        for name, number in list(self.lines):
            lines.setdefault(name, []).append(number)
        self.send(ended=nodeid, result={**self.result, "lines": lines})


def run_pytest(plan: dict[str, Any], pipe: int, skipped: set[str]) -> None:
    os.setsid()
    os.setgroups([])
    os.setgid(plan["user"])
    os.setuid(plan["user"])
    os.environ.update(plan["env"])
    sys.path[:1] = [*plan["env"]["PYTHONPATH"].split(":"), os.getcwd()]
    # The settings file is named, so that none in the submitted source is found instead.
    words = ["-q", "--no-header", "-c", plan["settings"] or os.devnull, "--rootdir=.", *plan["options"]]
    words += ["--confcutdir=.", "-p", "no:cacheprovider", "-p", "no:randomly"]
    for module, option in (("xdist", "-n0"), ("pytest_cov", "--no-cov")):
        words += [option] * bool(importlib.util.find_spec(module))
    files = sorted({name.partition("::")[0] for name in plan["tests"]})
    recorder = Recorder(plan, pipe, skipped)
    status = pytest.main([*words, *(os.path.join(".", name) for name in files)], plugins=[recorder])
    sys.stdout.flush()
    sys.stderr.flush()
    recorder.send(status=int(status))


def events(plan: dict[str, Any], skipped: set[str]) -> Iterator[dict[str, Any]]:
    """Until pytest ends or falls silent. A signal could not stop a loop in C, so it is watched from here."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            run_pytest(plan, writing, skipped)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    pending, deadline = b"", time.monotonic() + plan["start_seconds"]
    try:
        while select.select([reading], [], [], max(0, deadline - time.monotonic()))[0]:
            data = os.read(reading, 1 << 16)
            *lines, pending = (pending + data).split(b"\n")
            for event in map(json.loads, lines):
                yield event
                if "status" in event:
                    return
                deadline = time.monotonic() + plan["seconds" if "started" in event else "start_seconds"]
            if not data:
                return
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reading)


def survey(plan: dict[str, Any]) -> dict[str, Any]:
    """After a test that hangs or ends the process, a new one may go on with the others."""
    report: dict[str, Any] = {"results": {}, "broken": {}, "status": None}
    skipped: set[str] = set()
    for _ in range(plan.get("restarts", 0) + 1):
        running = ""
        for event in events(plan, skipped):
            running = event.get("started", "")
            if "ended" in event:
                report["results"][event["ended"]] = event["result"]
            elif "broken" in event:
                report["broken"][event["broken"]] = event["seen"]
            report["status"] = event.get("status")
        if not running:
            break
        seen = f"it ends the process, or takes more than {plan['seconds']:g} s"
        report["results"][running] = {"outcome": "hung", "seconds": plan["seconds"], "seen": seen}
        skipped.update(report["results"], [running.partition("[")[0]])
    return report


def grade(plan: dict[str, Any], hidden: Path) -> None:
    logs = Path("/logs/verifier")
    logs.chmod(0o755)  # The submitted code must not write the reward.
    for file in sorted(hidden.rglob("*")):
        target = file.relative_to(hidden)
        if target.is_symlink() or target.is_file():
            target.unlink()
        if file.is_dir():
            target.mkdir(exist_ok=True)
        else:
            shutil.copy(file, target)
    report = survey(plan)
    outcomes = {name: result["outcome"] for name, result in report["results"].items()}
    passed = report["status"] == 0 and outcomes == dict.fromkeys(plan["tests"], "passed")
    print(f"\n{list(outcomes.values()).count('passed')} passed of the {len(plan['tests'])} that must")
    (logs / "report.json").write_text(json.dumps(report))
    (logs / "reward.txt").write_text(f"{passed:d}\n")


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_bytes())
    os.chdir(given["workspace"])
    if sys.argv[2:]:
        Path(sys.argv[2]).write_text(json.dumps(survey(given)))
    else:
        grade(given, Path(sys.argv[1]).with_name("files"))
    sys.stdout.flush()
    os._exit(0)  # Taking pytest's modules apart takes time too.
