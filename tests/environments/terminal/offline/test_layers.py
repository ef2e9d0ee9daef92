"""Verifiers without a network, against a package index and an apt repository that are served here."""

import functools
import json
import subprocess
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from shellcamp import InputError
from tests.support.evaluation import evaluate, grade, stored
from tests.support.files import ROOT, write_wheel
from tests.support.processes import cli, served_by_thread
from tests.support.services import lacking, outer_address
from tests.support.tasks import REWARD, passes_if, write_task

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

INSTALLER = "curl -LsSf https://astral.sh/uv/1.2.3/install.sh | sh"


class Counting(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.requests += 1


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """A server with uv, pip and two versions of `checker` in /simple, and the package `greeter` in /apt."""
    root, uv = tmp_path_factory.mktemp("packages"), ROOT / ".venv-uv/bin/uv"
    if not uv.exists():
        lacking("there is no .venv-uv; run `make install`")
    programs = {f"uv-1.2.3.data/scripts/{name}": uv.with_name(name).read_bytes() for name in ("uv", "uvx")}
    write_wheel(root / "simple/uv", "uv", "1.2.3", programs)
    for version in ("1.0", "2.0"):
        files = {
            "checker.py": f"def main(): print('checker {version}')",
            f"checker-{version}.dist-info/entry_points.txt": "[console_scripts]\nchecker = checker:main\n",
        }
        write_wheel(root / "simple/checker", "checker", version, files)
    (site,) = uv.parent.parent.glob("lib/*/site-packages")
    sources = [path for path in (site / "pip").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    files = {str(path.relative_to(site)): path.read_bytes() for path in sources}
    files["pip-1.dist-info/entry_points.txt"] = "[console_scripts]\npip = pip._internal.cli.main:main\n"
    write_wheel(root / "simple/pip", "pip", "1", files)
    control = "Package: greeter\nVersion: 1:2\nArchitecture: all\nMaintainer: nobody\nDescription: none\n"
    for path, text in {"DEBIAN/control": control, "usr/share/greeting": "hello"}.items():
        (root / "greeter" / path).parent.mkdir(parents=True, mode=0o755)
        (root / "greeter" / path).write_text(text)
    (root / "apt").mkdir()
    subprocess.run(["dpkg-deb", "--build", root / "greeter", root / "apt/greeter.deb"], check=True)
    deb = root / "apt/greeter.deb"
    digest = subprocess.check_output(["sha256sum", deb], text=True).split()[0]
    listed = f"{control}Filename: ./greeter.deb\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"
    (root / "apt/Packages").write_text(listed)
    address = outer_address()
    with served_by_thread(
        ThreadingHTTPServer((address, 0), functools.partial(Counting, directory=root))
    ) as server:
        server.requests, server.url = 0, f"http://{address}:{server.server_port}"
        yield server


@pytest.fixture
def offline(backend, packages, monkeypatch):
    monkeypatch.setenv("PATH", f"{ROOT}/.venv-uv/bin", prepend=":")
    return backend | {"sandbox__offline_verifiers": True, "sandbox__pip_index": f"{packages.url}/simple"}


def write_online_task(packages, test, solve):
    dockerfile = f"FROM base:1\nRUN echo 'deb [trusted=yes] {packages.url}/apt ./' > /etc/apt/sources.list\n"
    config = {"environment": {"docker_image": "", "network_mode": "public", "env": {"LC_ALL": "xx_XX"}}}
    return write_task(
        "t", test=test, solve=solve, config=config, files={"environment/Dockerfile": dockerfile}
    )


@pytest.mark.slow_on_docker
def test_an_unedited_script_installs_from_the_layer_and_sees_the_agent_s_work(offline, packages):
    test = f"""set -e
        echo 0 > {REWARD}
        apt-get update && apt-get install -y curl greeter=1:2 && grep hello /usr/share/greeting
        {INSTALLER}
        source $HOME/.local/bin/env
        uvx -p 3.11 -w checker==1.0 checker | grep 'checker 1.0'
        pip install --break-system-packages checker==1.0 && python3 -c 'import checker, by_the_agent'
        if curl {packages.url}; then exit; fi
        echo 1 > {REWARD}"""
    solve = """[ -e /tests/.offline -o -e /usr/share/greeting -o -e ~/.local/bin/uv ] ||
        touch /usr/lib/python3/dist-packages/by_the_agent.py"""
    write_online_task(packages, test, solve)
    assert evaluate("t", **offline).passed == 1, stored("out")
    assert not [warning for warning in stored("out")[0].warnings if "verifier" in warning]
    before = packages.requests
    assert evaluate("t", "nop", "idle", **offline).mean == 0
    assert "by_the_agent" in stored("idle")[0].scores[0].explanation
    assert packages.requests == before


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_other_versions_than_the_script_s_make_the_score_a_proxy(offline, packages):
    test = f"""apt-get install -y greeter=0.9
        {INSTALLER}
        {passes_if("~/.local/bin/uvx --python=3.99 checker && [ -f /usr/share/greeting ]")}"""
    write_online_task(packages, test, "true")
    report = evaluate("t", **offline)
    assert report.passed == 1, stored("out")
    reasons = "; ".join(report.label_reasons)
    assert "greeter=0.9, and got other versions" in reasons
    assert "asks for Python 3.99, and ran on the image's Python 3.11" in reasons


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_a_package_that_the_index_lacks_refuses_the_task(offline):
    with pytest.raises(InputError, match=r"could not prepare `checker==3\.0`.*No matching distribution"):
        grade(on=offline, test="pip install checker==3.0")


def test_a_run_s_index_and_proxy_reach_builds_and_sandboxes_but_are_not_kept(tiny_root, packages):
    index, proxy = packages.url.replace("//", "//user:secret@") + "/simple", packages.url
    files = {"environment/Dockerfile": 'FROM base:1\nRUN echo "$PIP_INDEX_URL $https_proxy" > /seen'}
    expected = f'"{index} {proxy}"'
    test = passes_if(f'[[ $(cat /seen) = {expected} && "$UV_INDEX_URL $http_proxy" = {expected} ]]')
    write_task(
        "t", test=test, files=files, config={"environment": {"docker_image": "", "network_mode": "public"}}
    )
    on = {"sandbox__images": {"*": str(tiny_root)}, "sandbox__backend": "native"}
    assert evaluate("t", **on, sandbox__pip_index=index, sandbox__proxy=proxy).passed == 1
    assert "secret" not in json.dumps([file.read_text() for file in Path("out").glob("*.json")])
    assert evaluate("t", "oracle", "plain", **on).passed == 0
    refused = cli("eval", "t", "--agent=nop", "--offline-verifiers", "--set=sandbox.proxy=http://localhost:1")
    assert refused.returncode == 2 and "own loopback" in refused.stderr
