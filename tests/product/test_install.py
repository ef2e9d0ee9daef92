"""The package as users get it, outside the checkout. `make test-install` adds the `train` extra."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from tests.support.files import ROOT
from tests.support.repositories import commit
from tests.support.services import lacking
from tests.support.tasks import write_task

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

ENV = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def run(*argv, status=0):
    done = subprocess.run(list(map(str, argv)), env=ENV, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done


def files(package):
    paths = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with `wheel`, a virtual environment, and `git`, which holds the package alone."""
    uv = shutil.which("uv", path=f"{ROOT}/.venv-uv/bin:{ENV['PATH']}") or lacking("no uv; run `make peers`")
    folder = tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT / "src", (clone := folder / "clone") / "src")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    commit(clone, "All", {})
    run(uv, "build", f"--python={sys.executable}", f"--out-dir={folder}", clone)  # By way of an sdist.
    run(uv, "venv", f"--python={sys.executable}", folder / "wheel")
    install = (uv, "pip", "install", f"--python={folder}/wheel")
    run(*install, f"--constraints={ROOT}/constraints.txt", *folder.glob("*.whl"))
    run(*install, "--no-deps", f"--target={folder}/git", f"shellcamp @ git+{clone.as_uri()}")
    shutil.rmtree(clone)
    return folder


@pytest.fixture
def program(installed):
    return installed / "wheel/bin/shellcamp"


def test_every_file_ships_by_both_ways(installed):
    source = files(ROOT / "src/shellcamp")
    assert Path("py.typed") in source and Path("recipe/shipped/quickstart.toml") in source
    for package in (*installed.glob("wheel/lib/*/site-packages/shellcamp"), installed / "git/shellcamp"):
        found = files(package)
        assert found.keys() == source.keys() and found == source
    assert (installed / "git/bin/shellcamp").exists()


def test_without_torch_a_run_can_be_planned_and_says_what_it_lacks(installed, program):
    assert (
        "No module named 'torch'"
        in run(installed / "wheel/bin/python", "-c", "import torch", status=1).stderr
    )
    assert "Stages: base, sft, rl" in run(program, "run", "families", "--smoke", "--dry-run").stdout
    (message,) = run(program, "run", "quickstart", status=1).stderr.splitlines()
    assert "`train` extra" in message and not Path("runs").exists()


def test_without_torch_eval_and_view_work(program):
    write_task("set/terminal")
    run(program, "tasks", "generate", "set", "--kind=tools", "--tier=1", "--count=1")
    done = run(program, "eval", "set", "--agent=oracle", "--image=*=host", "--out=runs/mine", "--json")
    result = json.loads(done.stdout)
    assert result["passed"] == result["tasks"] > 1
    with subprocess.Popen([program, "view", "--port=0", "--json"], env=ENV, stdout=subprocess.PIPE) as viewer:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"mine" in direct.open(json.loads(viewer.stdout.readline())["url"], timeout=60).read()
        finally:
            viewer.terminate()


def test_every_import_is_declared_for_users():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name not in ("dev", "bench")]
    required = (each for group in (project["dependencies"], *extras) for each in group)
    declared = {canonicalize_name(re.match(r"[\w.-]+", each)[0]) for each in required}
    known = {*sys.stdlib_module_names, "shellcamp", "pydantic_core", "backports"}
    known |= {
        name
        for name, homes in packages_distributions().items()
        if declared & {*map(canonicalize_name, homes)}
    }
    for path in (ROOT / "src").rglob("*.py"):
        if {"inside", "programs"} & {*path.relative_to(ROOT).parts} or path.name == "harbor_env.py":
            continue  # Another Python runs these.
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
        modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        assert not {module.partition(".")[0] for module in modules} - known, path
