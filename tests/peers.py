"""Other tools, installed apart from shellcamp, that tests check against."""

import os
import subprocess
from pathlib import Path

import pytest
from services import lacking


def _python_with(name):
    given = os.environ.get(f"SHELLCAMP_{name.upper()}_PYTHON")
    python = Path(__file__).parent.parent / (given or f".venv-{name}/bin/python")
    if not given and not python.exists():
        lacking(f"there is no .venv-{name}; run `make peers`")
    return python


@pytest.fixture(scope="session")
def harbor_python():
    """A Python that has Harbor."""
    return _python_with("harbor")


@pytest.fixture(scope="session")
def peers_python():
    """A Python that has what peer-requirements.txt lists, and not shellcamp."""
    return _python_with("peers")


def run_harbor(python, *arguments, **env):
    """The stdout of that Python, which must succeed. Its home is the test's folder."""
    env = os.environ | {"HOME": os.getcwd(), "PYTHONPATH": os.getcwd(), "HARBOR_TELEMETRY": "0"} | env
    env["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or importing Harbor's agents goes online.
    done = subprocess.run(
        [python, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
