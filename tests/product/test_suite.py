"""The tests keep their own layout, and the quick tier stays light."""

import ast
import importlib.util
import subprocess
import sys

import pytest

from tests.conftest import LONGEST
from tests.support.files import ROOT, write_files

TESTS = ROOT / "tests"


def imported_names(file):
    """Yield the dotted name of everything that a file imports, also inside its functions."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_test_module():
    files = list(TESTS.rglob("*.py"))
    test_modules = {file.stem for file in files if file.match("test_*.py")}
    assert "test_suite" in test_modules
    imports = [(file, name) for file in files for name in imported_names(file)]
    assert not [(file, name) for file, name in imports if test_modules.intersection(name.split("."))]


def test_each_folder_mirrors_a_package_and_holds_no_helpers():
    for file in TESTS.glob("*/**/*.py"):
        folder = file.parent.relative_to(TESTS)
        if folder.parts[0] not in ("product", "support"):
            assert (ROOT / "src/shellcamp" / folder).is_dir(), f"{file}: shellcamp has no such package"
            assert file.match("test_*.py"), f"{file}: helpers belong in tests/support"


def test_the_modules_that_are_named_as_the_longest_exist():
    assert not [name for name in LONGEST if not importlib.util.find_spec(name)]


MIXED = """
import contextlib, importlib, pytest
from shellcamp.sandbox.backend import native_obstacle

def test_light(): pass

@pytest.mark.heavy
def test_marked(): import torch

def test_imports(): importlib.import_module("torch")

def test_starts_a_sandbox(): native_obstacle()

def test_hides_it():
    with contextlib.suppress(BaseException):
        import torch
"""


@pytest.mark.heavy
def test_the_quick_tier_leaves_out_what_is_marked_and_fails_what_is_not():
    files = {
        "pytest.ini": f"[pytest]\nmarkers = heavy\npythonpath = '{ROOT}'\n",
        "test_mixed.py": MIXED,
        "test_marked.py": "import pytest, torch\npytestmark = pytest.mark.heavy\n",
        "test_unmarked.py": "import torch\n",
    }
    write_files(".", files)
    options = ["-p", "tests.support.quick_tier", "--quick", "--continue-on-collection-errors", "-rA"]
    output = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True).stdout
    assert "3 failed, 1 passed, 1 deselected, 1 error" in output, output
    assert "PASSED test_mixed.py::test_light" in output and "ERROR test_unmarked.py" in output
    assert "may not import torch" in output and "may not start python" in output
