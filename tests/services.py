"""Real parts for tests: a Debian image, a private Docker daemon, and a registry on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from support import FakeServer, wait_until

from shellcamp.core.task import Container
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend

ROOT = Path(__file__).parent.parent
PATH = f"{os.environ['PATH']}:/usr/sbin:{ROOT}/build/compose/bin:{ROOT}/build/llama.cpp/bin"


def lacking(reason):
    """In CI nothing may be skipped for want of a tool."""
    (pytest.fail if os.environ.get("SHELLCAMP_TEST_ALL") else pytest.skip)(reason)


def need(*names):
    found = [
        shutil.which(name, path=PATH) or lacking(f"{name} is not installed; run `make peers`")
        for name in names
    ]
    return found[0]


@contextmanager
def serving(argv, log):
    with open(log, "w") as file, subprocess.Popen(argv, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def in_memory(folder):
    """If the host allows it. On a disk, Docker spends most of its time in fsync."""
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True)
    try:
        yield
    finally:
        while not subprocess.run(["umount", "--lazy", folder], capture_output=True).returncode:
            pass  # The daemon mounts the folder on itself once more.


@pytest.fixture(scope="session")
def debian():
    need("buildah")
    if not (tarball := ROOT / "build/debian.tar").exists():
        lacking("build/debian.tar is missing; run `make peers`")
    return str(tarball)


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    """A root file system of a few of the host's programs."""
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
    """No test may meet the user's own daemon. The path is short, as a socket's must be."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
        patch.setenv("DOCKER_CONFIG", folder)
        patch.delenv("DOCKER_CONTEXT", raising=False)
        yield Path(folder)


@pytest.fixture(scope="session")
def dockerd(docker_folder, request):
    if os.getuid() != 0:
        lacking("only root can start a private Docker daemon")
    argv = [need("dockerd", "docker"), "--iptables=false", "--ip-forward=false", "--bridge=none"]
    argv += [f"--{option}={docker_folder}/{option}" for option in ("data-root", "exec-root", "pidfile")]
    if compose := shutil.which("docker-compose", path=f"{ROOT}/build/compose/bin"):
        (docker_folder / "cli-plugins").mkdir()
        (docker_folder / "cli-plugins/docker-compose").symlink_to(compose)
    argv.append(f"--host={os.environ['DOCKER_HOST']}")
    slow = any(item.get_closest_marker("slow") for item in request.session.items)
    store = nullcontext() if slow else in_memory(docker_folder / "data-root")
    with store, serving(argv, docker_folder / "log") as daemon:
        wait_until(
            lambda: daemon.poll() or not subprocess.run(["docker", "info"], capture_output=True).returncode
        )
        assert daemon.poll() is None, (docker_folder / "log").read_text()
        yield
        subprocess.run(["docker", "network", "prune", "--force"], capture_output=True)  # Bridges outlive it.


@pytest.fixture
def native(debian):
    return {"sandbox__backend": "native", "sandbox__images": {"*": debian}}


@pytest.fixture
def docker(debian, dockerd):
    return {"sandbox__backend": "docker", "sandbox__images": {"*": debian}}


@pytest.fixture
def harbor_docker(debian, dockerd, harbor_python, monkeypatch):
    monkeypatch.setenv("SHELLCAMP_HARBOR_PYTHON", str(harbor_python))
    return {"sandbox__backend": "harbor:docker", "sandbox__images": {"*": debian}}


@pytest.fixture(params=["native", "docker"])
def backend(request):
    """Settings for `evaluate`."""
    return request.getfixturevalue(request.param)


@pytest.fixture
async def open_sandbox():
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


@pytest.fixture
def outer_server(monkeypatch):
    """On an address of this host that is not its loopback, so that it stands for the outside."""
    addresses = subprocess.check_output(["hostname", "-I"], text=True).split()
    with FakeServer(next(each for each in addresses if "." in each)) as running:
        monkeypatch.setenv("SHELLCAMP_ALLOW_HOSTS", running.url)  # The address may be a private one.
        yield running


@pytest.fixture(scope="session")
def registry(tmp_path_factory, tiny_root):
    """Its address. It holds tiny:1, which sets a variable and a directory."""
    program, folder = need("docker-registry", "buildah"), tmp_path_factory.mktemp("registry")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    storage = f"storage: {{filesystem: {{rootdirectory: '{folder}/data'}}}}"
    (folder / "config.yml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{address}'}}\n")
    with serving([program, "serve", folder / "config.yml"], folder / "log"):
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
    monkeypatch.setenv("SHELLCAMP_PULL", "1")
    return f"{registry}/tiny:1"
