"""Real parts for tests: a Debian image, the sandboxes' back ends, and a registry on loopback."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from shellcamp.core.children import free_port
from shellcamp.core.task import Container
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend
from tests.support.chat_server import FakeServer
from tests.support.docker_daemon import client_variables, private_daemon
from tests.support.files import ROOT
from tests.support.processes import background_process, wait_until

PATH = f"{os.environ['PATH']}:/usr/sbin:{ROOT}/build/compose/bin:{ROOT}/build/llama.cpp/bin"
PATH += f":{ROOT}/build/ollama/bin"


def lacking(reason):
    """Skip the test for want of a tool. In CI, where nothing may be skipped, fail it."""
    (pytest.fail if os.environ.get("SHELLCAMP_TEST_ALL") else pytest.skip)(reason)


def need(*names):
    """Require programs, and return the path of the first."""
    found = [
        shutil.which(name, path=PATH) or lacking(f"{name} is not installed; run `make peers`")
        for name in names
    ]
    return found[0]


@pytest.fixture(scope="session")
def debian():
    """Return the path of a Debian root file system, as a tarball."""
    need("buildah")
    if not (tarball := ROOT / "build/debian.tar").exists():
        lacking("build/debian.tar is missing; run `make peers`")
    return str(tarball)


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    """Return the folder of a root file system with a few of the host's programs."""
    root = tmp_path_factory.mktemp("my root, v:1")
    for name in ("bash", "cat", "sleep", "mkdir", "chmod", "rm", "ls", "touch"):
        program = shutil.which(name, path="/usr/bin:/bin")
        libraries = [
            word for word in subprocess.check_output(["ldd", program], text=True).split() if word[0] == "/"
        ]
        for source, target in [(program, f"bin/{name}"), *((path, path[1:]) for path in libraries)]:
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, root / target)
    (root / "bin/sh").symlink_to("bash")
    root.chmod(0o755)
    return root


@pytest.fixture(autouse=True, scope="session")
def docker_folder():
    """Point Docker at a private folder, so that no test meets the user's own daemon."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in client_variables(folder).items():
            patch.setenv(name, value)
        patch.delenv("DOCKER_CONTEXT", raising=False)
        yield Path(folder)


@pytest.fixture(scope="session")
def dockerd(docker_folder, request):
    """Run a private Docker daemon."""
    if os.getuid() != 0:
        lacking("only root can start a private Docker daemon")
    slow = any(item.get_closest_marker("slow") for item in request.session.items)
    with private_daemon(need("dockerd", "docker"), docker_folder, on_disk=slow):
        yield


@pytest.fixture
def native(debian):
    """Return the settings that run every task on Debian, in the native sandbox."""
    return {"sandbox__backend": "native", "sandbox__images": {"*": debian}}


@pytest.fixture
def docker(debian, dockerd):
    """Return the settings that run every task on Debian, in Docker."""
    return {"sandbox__backend": "docker", "sandbox__images": {"*": debian}}


@pytest.fixture
def harbor_docker(debian, dockerd, harbor_python, monkeypatch):
    """Return the settings that run every task on Debian, in Harbor's Docker environment."""
    monkeypatch.setenv("SHELLCAMP_HARBOR_PYTHON", str(harbor_python))
    return {"sandbox__backend": "harbor:docker", "sandbox__images": {"*": debian}}


@pytest.fixture(params=["native", "docker"])
def backend(request):
    """Run the test once with the settings of each back end."""
    return request.getfixturevalue(request.param)


@pytest.fixture
async def open_sandbox():
    """Give a function that starts a sandbox from a back end's settings. All are closed after the test."""
    opened = []

    async def start(settings, **container):
        backend = Backend(
            SandboxSettings(**{key.removeprefix("sandbox__"): value for key, value in settings.items()})
        )
        opened.append(
            sandbox := backend.make(backend.prepare(Container(image="base:1", workdir="/app", **container)))
        )
        await sandbox.start()
        return sandbox

    yield start
    for sandbox in opened:
        await sandbox.close()


def outer_address():
    """Return an IPv4 address of this host that is not its loopback."""
    addresses = subprocess.check_output(["hostname", "-I"], text=True).split()
    return next(address for address in addresses if "." in address)


@pytest.fixture
def outer_server(monkeypatch):
    """Run a server that stands for the outside, on an address of this host that is not its loopback."""
    with FakeServer(outer_address()) as running:
        monkeypatch.setenv("SHELLCAMP_ALLOW_HOSTS", running.url)  # The address may be a private one.
        yield running


@pytest.fixture(scope="session")
def registry(tmp_path_factory, tiny_root):
    """Run a registry, and give its address. It holds tiny:1, which sets a variable and a directory."""
    program, folder = need("docker-registry", "buildah"), tmp_path_factory.mktemp("registry")
    address = f"127.0.0.1:{free_port()}"
    storage = f"storage: {{filesystem: {{rootdirectory: '{folder}/data'}}}}"
    (folder / "config.yml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{address}'}}\n")
    with background_process([program, "serve", folder / "config.yml"], folder / "log"):
        wait_until(lambda: "listening on" in (folder / "log").read_text())
        buildah = ["buildah", f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs"]
        env = {name: value for name, value in os.environ.items() if name != "DOCKER_CONFIG"}
        for step in (
            ["from", "--name=new", "scratch"],
            ["add", "new", str(tiny_root), "/"],
            ["config", "--env=FROM_IMAGE=yes", "--workingdir=/work", "new"],
            ["commit", "--rm", "--tls-verify=false", "new", f"docker://{address}/tiny:1"],
        ):
            subprocess.run([*buildah, *step], check=True, capture_output=True, env=env)
        yield address


@pytest.fixture
def registry_image(registry, monkeypatch):
    """Return the name of the registry's image, and allow pulls."""
    monkeypatch.setenv("SHELLCAMP_PULL", "1")
    return f"{registry}/tiny:1"


def containers():
    """Return the ids of the containers that shellcamp has made."""
    return subprocess.check_output(
        ["docker", "ps", "-aq", "--filter=label=shellcamp.sandbox"], text=True
    ).split()


def sandbox_flags(settings):
    """Return the command-line options for a back end's settings, whose one image stands for base:1."""
    (image,) = settings["sandbox__images"].values()
    return "--sandbox", settings["sandbox__backend"], "--image", f"base:1={image}"
