"""Other tools, installed apart from shellcamp, that tests check against."""

import os
import subprocess

import pytest

from tests.support.files import PROGRAMS, ROOT
from tests.support.services import lacking

QUIET = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}


def _python_with(name):
    given = os.environ.get(f"SHELLCAMP_{name.upper()}_PYTHON")
    python = ROOT / (given or f".venv-{name}/bin/python")
    if not given and not python.exists():
        lacking(f"there is no .venv-{name}; run `make peers`")
    return python


@pytest.fixture(scope="session")
def harbor_python():
    """Return the path of a Python that has Harbor."""
    return _python_with("harbor")


@pytest.fixture(scope="session")
def peers_python():
    """Return the path of a Python that has what peer-requirements.txt lists, and not shellcamp."""
    return _python_with("peers")


def run_harbor(python, *arguments, **env):
    """Run Harbor's Python with the test's folder as its home, and return its stdout. It must succeed."""
    env = os.environ | {"HOME": os.getcwd(), "PYTHONPATH": os.getcwd(), "HARBOR_TELEMETRY": "0"} | env
    env["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or importing Harbor's agents goes online.
    done = subprocess.run(
        [python, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def openenv_url(peers_python):
    """Run the servers of programs/openenv_servers.py, and give the URL that they lie below."""
    argv = [peers_python, PROGRAMS / "openenv_servers.py"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, env=os.environ | QUIET) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()
