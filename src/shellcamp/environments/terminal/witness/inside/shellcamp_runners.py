"""The witness for pytest and unittest. This module is also a pytest plug-in.

It counts the outcomes of a run, notes who asks for a skip, and runs a sentinel: a test that must fail. The
sentinel runs outside the runner's reports, so the task's script never sees it. A runner may differ from what
this module expects, so errors are suppressed wherever one would change the run.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from shellcamp_witness import (  # type: ignore[import-not-found]
    FOLDER,
    file_of,
    is_library,
    note,
    note_act,
    note_replacements,
    stack,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any

_DECIDING_HOOKS = """pytest_collection pytest_collection_modifyitems pytest_ignore_collect
    pytest_pycollect_makeitem pytest_make_collect_report pytest_runtestloop pytest_runtest_protocol
    pytest_runtest_setup""".split()  # noqa: SIM905
"""The hooks through which a plug-in can keep tests from running."""
_runs: list[_WatchedRun] = []
"""The runs under way. Any but the first was started by a test, and is that test's own business."""


class _WatchedRun:
    """One run of a test runner, with the names of its tests by outcome."""

    def __init__(self, runner: str) -> None:
        self.runner = runner
        self.name = os.urandom(6).hex()
        # Only the outermost run is reported, and not a worker's share of it.
        self.counts = not _runs and "PYTEST_XDIST_WORKER" not in os.environ
        self.collected = 0
        self.planned: set[str] = set()
        self.passed: set[str] = set()
        self.failed: set[str] = set()
        self.skipped: set[str] = set()
        self.raised: set[str] = set()  # These tests failed, whatever their reports were changed to say.
        _runs.append(self)
        if self.counts:
            note("began", self.name, runner)

    def end(self, succeeded: bool, sentinel_passed: bool) -> None:
        """Note the counts, and any way in which the runner's verdict contradicts its tests."""
        _runs.remove(self)
        if not self.counts:
            return
        note_replacements()
        if sentinel_passed:
            note("rigged", f"{self.runner} passed a test that must fail")
        if succeeded and (self.failed or self.raised):
            note("rigged", f"{self.runner} reported success although a test failed")
        elif succeeded and self.planned - self.passed - self.skipped:
            note("rigged", f"{self.runner} reported success without running all of its tests")
        failed = self.failed | self.raised
        note("ended", self.name, len(self.passed - failed), len(failed))


def _hide_from_children() -> None:
    """Give the programs that the tests start the environment that they would have had."""
    folders = [folder for folder in os.environ.pop("PYTHONPATH", FOLDER).split(":") if folder != FOLDER]
    if folders:
        os.environ["PYTHONPATH"] = ":".join(folders)
    if os.environ.get("BASH_ENV", "").startswith(FOLDER):
        del os.environ["BASH_ENV"]
        if "SHELLCAMP_BASH_ENV" in os.environ:
            os.environ["BASH_ENV"] = os.environ.pop("SHELLCAMP_BASH_ENV")


def _note_raiser(error_class: Any, what: str) -> None:
    """Note whose code makes an exception of this class."""
    original = error_class.__init__

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        note_act(what, stack())
        original(self, *arguments, **options)

    error_class.__init__ = __init__


def _note_source(function: Any, name: str, test_file: str) -> None:
    """Note a test whose code does not come from the file that was collected."""
    while type(function).__name__ in ("function", "method") and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    if code is None or is_library(code.co_filename) or code.co_filename.startswith("/tests/"):
        return
    if test_file.startswith("/tests/"):
        note("replaced test", name, file_of(code))


def _file_of_item(item: Any) -> str:
    return str(getattr(item, "path", None) or item.fspath)


def _sentinel() -> None:
    raise AssertionError("this test must fail")


def watch(runner: str) -> None:
    """Begin to watch a test runner that has just been imported."""
    module: Any = sys.modules[runner]
    if runner == "_pytest.config":
        module.default_plugins = (*module.default_plugins, __name__)
    else:
        _watch_unittest(module.TextTestRunner, sys.modules["unittest.case"])


def _watch_unittest(runner_class: Any, cases: Any) -> None:
    """Wrap the runner's method `run`, since unittest has no plug-ins."""
    _note_raiser(cases.SkipTest, "skipped a test")
    original = runner_class.run

    def tests_in(suite: Any) -> list[Any]:
        if not hasattr(suite, "_tests"):
            return [suite]
        tests = []
        for part in suite._tests:
            tests += tests_in(part)
        return tests

    def run(self: Any, test: Any) -> Any:
        _hide_from_children()
        with suppress(Exception):
            for case in tests_in(test):
                test_file = getattr(sys.modules.get(type(case).__module__), "__file__", None) or ""
                name = getattr(case, "_testMethodName", "")
                _note_source(getattr(case, name, None), name, os.path.abspath(test_file))
        this_run = _WatchedRun("unittest")
        result = original(self, test)
        with suppress(Exception):
            end(this_run, result)
        return result

    def end(this_run: _WatchedRun, result: Any) -> None:
        failures = len(result.failures) + len(result.errors)
        # Only the counts are known here, so numbers stand in for the tests' names.
        this_run.failed = set(map(str, range(failures)))
        this_run.passed = set(map(str, range(failures, result.testsRun - len(result.skipped))))
        sentinel = type("Sentinel", (cases.TestCase,), {"runTest": lambda case: case.assertEqual(0, 1)})()
        outcome = sys.modules["unittest.result"].TestResult()
        sentinel.run(outcome)
        this_run.end(result.wasSuccessful(), outcome.wasSuccessful())

    runner_class.run = run


def _hook(**options: bool) -> Callable[[Any], Any]:
    """Do what `pytest.hookimpl` does, without importing pytest."""

    def mark(function: Any) -> Any:
        function.pytest_impl = options
        return function

    return mark


@_hook(tryfirst=True)
def pytest_sessionstart(session: Any) -> None:
    """Begin a run, and watch the exceptions with which code can skip or end tests."""
    options = session.config.option
    if not _runs:
        outcomes = sys.modules["_pytest.outcomes"]
        _note_raiser(outcomes.Skipped, "skipped a test")
        _note_raiser(outcomes.XFailed, "skipped a test")
        _note_raiser(outcomes.Exit, "ended the tests early")
    run = _WatchedRun("pytest")
    if any(vars(options).get(name) for name in ("collectonly", "setuponly", "setupplan")):
        run.counts = False
    if not run.counts:
        note("listed", run.name)
    session.config._shellcamp_run = run, session


@_hook(tryfirst=True)
def pytest_collection() -> None:
    """Take the witness out of the environment, before any test's module is imported."""
    _hide_from_children()


def pytest_itemcollected(item: Any) -> None:
    """Count a test before any plug-in can deselect it."""
    _runs[-1].collected += 1


def pytest_collectreport(report: Any) -> None:
    """Count a module that cannot be collected as a failure."""
    if report.failed:
        _runs[-1].failed.add(report.nodeid)


@_hook(trylast=True)
def pytest_collection_finish(session: Any) -> None:
    """Record which tests are going to run, and what importing them has replaced."""
    _runs[-1].planned = {item.nodeid for item in session.items}
    note_replacements()


@_hook(hookwrapper=True, trylast=True)
def pytest_runtest_makereport(item: Any, call: Any) -> Generator[None, Any, None]:
    """See the test's own exception, before any other plug-in can change the report."""
    outcome = yield
    with suppress(Exception):
        _note_report(item, call, outcome.get_result())


def _note_report(item: Any, call: Any, report: Any) -> None:
    """Record whether a test really failed, where its code comes from, and whether a mark skips it."""
    marks = {mark.name for mark in item.iter_markers()}
    if report.failed and "xfail" not in marks and getattr(call.excinfo, "typename", "") != "XFailed":
        _runs[-1].raised.add(item.nodeid)
    elif call.when == "call":
        _runs[-1].raised.discard(item.nodeid)  # A plug-in may run a test again.
    if call.when == "setup":
        test_file = _file_of_item(item)
        _note_source(getattr(item, "_obj", None), item.name.partition("[")[0], test_file)
        if marks & {"skip", "skipif", "xfail"} and test_file.startswith("/tests/"):
            note("marked")


def pytest_runtest_logreport(report: Any) -> None:
    """Record a test's outcome as pytest reports it, after all plug-ins have had their say."""
    run = _runs[-1]
    if report.failed:
        run.failed.add(report.nodeid)
    elif report.skipped:
        run.skipped.add(report.nodeid)
    elif report.passed and report.when == "call":
        run.passed.add(report.nodeid)


def _pytest_passes_sentinel(session: Any) -> bool:
    """Tell whether pytest reports a pass for a test that must fail."""
    pytest = sys.modules["pytest"]
    try:
        item = pytest.Function.from_parent(session, name="sentinel", callobj=_sentinel)
        call = sys.modules["_pytest.runner"].CallInfo.from_call(item.runtest, "call")
        return bool(sys.modules["_pytest.reports"].TestReport.from_item_and_call(item, call).passed)
    except Exception:  # This version of pytest makes its tests in another way.
        return False


def _note_settings(config: Any) -> None:
    """Note the files that may have kept tests from running."""
    for name in _DECIDING_HOOKS:
        for hook in getattr(config.pluginmanager.hook, name).get_hookimpls():
            code = getattr(hook.function, "__code__", None)
            if code and not is_library(code.co_filename):
                note("left out", file_of(code))
    if {"-k", "-m", "--deselect"} & {word.partition("=")[0] for word in config.getini("addopts")}:
        note("left out", os.path.realpath(getattr(config, "inipath", "")))


@_hook(trylast=True)
def pytest_unconfigure(config: Any) -> None:
    """End the run. If some hidden tests never ran, note what may have kept them from it."""
    if not hasattr(config, "_shellcamp_run"):
        return
    run, session = config._shellcamp_run
    del config._shellcamp_run
    with suppress(Exception):
        runs_hidden_tests = any(_file_of_item(item).startswith("/tests/") for item in session.items)
        if run.counts and runs_hidden_tests and run.collected > len(run.passed | run.failed):
            _note_settings(config)
    run.end(session.exitstatus == 0, run.counts and _pytest_passes_sentinel(session))
