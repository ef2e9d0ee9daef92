"""The quick tier: `pytest --quick` runs every test that is marked neither `heavy` nor `slow`.

A test is heavy if it needs a sandbox, torch, a peer or another program, such as a second Python. A file that
says `pytestmark = pytest.mark.heavy` is not even imported. A test that needs one of those things and lacks
the mark fails, so the tier cannot grow heavy unnoticed.
"""

import os
import re
import sys

import pytest

HEAVY_PACKAGES = {"peft", "playwright", "ray", "torch", "transformers", "trl"}
# Every sandbox, every peer and the `shellcamp` command start with some other program than these.
LIGHT_PROGRAMS = {"bash", "git", "pgrep"}
HEAVY_FILE = re.compile(r"^pytestmark = .*\bpytest\.mark\.heavy\b", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that are not heavy or slow")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(QuickTier())


class QuickTier:
    """A plug-in that leaves out the heavy tests, and stops any other test that does something heavy."""

    def __init__(self):
        self.refusal = None

    def pytest_collectstart(self, collector):
        """Start watching when collection starts. Before that, pytest runs programs of its own."""
        if isinstance(collector, pytest.Session):
            sys.addaudithook(self.watch)

    def watch(self, event, arguments):
        """Refuse an import or a program, on the audit event that Python raises before it."""
        if event == "import" and (package := arguments[0].partition(".")[0]) in HEAVY_PACKAGES:
            self.refuse(f"import {package}", "If its file imports it at the top, mark the whole file.")
        if event == "subprocess.Popen" and (program := os.path.basename(arguments[0])) not in LIGHT_PROGRAMS:
            self.refuse(f"start {program}", "Sandboxes and peers start such programs too.")

    def refuse(self, action, advice):
        self.refusal = f"A quick test may not {action}. Mark it with pytest.mark.heavy. {advice}"
        pytest.fail(self.refusal)

    def pytest_ignore_collect(self, collection_path):
        if collection_path.match("test_*.py") and HEAVY_FILE.search(collection_path.read_text()):
            return True
        return None  # False would overrule pytest's own reasons to ignore a path.

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        quick, others = [], []
        for item in items:
            if item.get_closest_marker("heavy") or item.get_closest_marker("slow"):
                others.append(item)
            else:
                quick.append(item)
        config.hook.pytest_deselected(items=others)
        items[:] = quick

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self.fail_if_refused((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return self.fail_if_refused((yield))

    def fail_if_refused(self, report):
        """Fail a file or a test that was refused something, even if the product hid the refusal."""
        if self.refusal and not report.failed:
            report.outcome, report.longrepr = "failed", self.refusal
        self.refusal = None
        return report
