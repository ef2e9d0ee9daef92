"""The downloads of a verifier's script are found without running it."""

from pathlib import Path

import pytest

from shellcamp import InputError
from shellcamp.environments.terminal.offline.scripts import WheelRequest, find_downloads

INSTALLER = "curl -LsSf https://astral.sh/uv/1.2.3/install.sh | sh"


def downloads_of(script, **files):
    for name, text in {"test.sh": script, **files}.items():
        Path(name).write_text(text)
    return find_downloads([Path()], "/app", {"TEST_DIR": "/tests"})


def test_the_downloads_of_a_script_are_found():
    found = downloads_of(
        f"""
        apt-get update && DEBIAN_FRONTEND=noninteractive sudo apt-get -qq install -y curl jq=1.6
        {INSTALLER}
        echo pip install nothing  # pip install nothing
        VERSION=8.4.1 MORE=(a "b[x,y]>=1,<2")
        uvx \\
          -p 3.13 -w pytest==$VERSION --with=c,d \\
          pytest -p no:cacheprovider /tests/test_outputs.py
        uv venv --python 3.10 .venv; uv pip install "${{MORE[@]}}" e>=2 f
        bash $TEST_DIR/more.sh
        """,
        **{
            "more.sh": "cd /srv; python3 -m pip install -r $TEST_DIR/r.txt -e .",
            "unused.sh": "pip install g",
        },
    )
    assert (found.uv, found.apt) == ("1.2.3", [("curl", "jq=1.6")])
    assert [request for request in found.wheels if request.arguments] == [
        WheelRequest(True, "3.13", ("pytest", "pytest==8.4.1", "c", "d")),
        WheelRequest(True, "3.10", ("a", "b[x,y]>=1,<2", "e", "f")),
        WheelRequest(False, "python3", ("setuptools", "wheel", "-r", "/tests/r.txt")),
        WheelRequest(False, "python3", ("/srv/.",), optional=True),
    ]
    assert not downloads_of("pip install --index-url http://localhost:8080/simple own; curl localhost")
    assert downloads_of("pytest", **{"test_it.py": "run(['bash', '/tests/unused.sh'])"}).wheels


@pytest.mark.parametrize(
    "line",
    [
        "pip install git+https://code.example/a.git",
        "uv pip install torch --index-url https://wheels.example/cpu",
        "apt-get install $(cat list)",
    ],
)
def test_what_cannot_be_prepared_is_refused_by_name(line):
    with pytest.raises(InputError, match=r"test\.sh: .*(example|cat).*without --offline-verifiers"):
        downloads_of(line)
