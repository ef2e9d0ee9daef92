"""`--sandbox harbor:TYPE`, beyond the conformance suite. No test meets a cloud."""

import signal
import subprocess
from pathlib import Path

import pytest

from shellcamp import InputError
from shellcamp.core.errors import SandboxError
from shellcamp.core.task import Container, Network
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.shell import Shell
from tests.support.evaluation import evaluate, grade
from tests.support.processes import SHELLCAMP, cli, running, wait_until
from tests.support.services import containers, sandbox_flags
from tests.support.tasks import passes_if, write_task

pytestmark = pytest.mark.heavy

# Types of a user's own, which take the way that a cloud's do.
TYPES = """
import os
from pathlib import Path
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.docker.docker import DockerEnvironment, DockerOptions

class Options(DockerOptions):
    key: str = ""

class Plain(DockerEnvironment):
    options_model = Options
    capabilities = EnvironmentCapabilities()
    _egress_control_kernel_support = classmethod(lambda cls: False)
    preflight = classmethod(lambda cls, kwargs: cls.parse_options(kwargs))

    async def stop(self, delete):
        await self._run_docker_compose_command(["down", "--timeout=0"])

class Static(Plain):
    capabilities = EnvironmentCapabilities(disable_internet=True)

class Down(Plain):
    async def start(self, force_build):
        Path("received").write_text(self.options.key)
        raise ConnectionError(f"no capacity for {self.options.key}")

    async def stop(self, delete):
        with open("deleted", "a") as file:
            print(delete, file=file)

class Flaky(Plain):
    seen = set()

    async def exec(self, command, **options):
        result = await super().exec(command, **options)
        if os.path.exists("outage"):
            raise ConnectionError("the provider is out")
        if (script := (options.get("env") or {}).get("_RUN")) and script not in self.seen:
            self.seen.add(script)
            raise ConnectionError("the answer was lost")
        return result
"""
ONLINE = {"environment": {"network_mode": "public"}}


@pytest.fixture(autouse=True)
def own_types(harbor_python, monkeypatch, own_folder):
    monkeypatch.setenv("SHELLCAMP_HARBOR_PYTHON", str(harbor_python))
    Path("own_types.py").write_text(TYPES)


def on(kind, image="registry.invalid/base:1"):
    return {"sandbox__backend": f"harbor:own_types:{kind}", "sandbox__images": {"*": image}}


@pytest.fixture
def tagged(docker):
    backend = Backend(SandboxSettings(backend="docker", images=docker["sandbox__images"]))
    image = backend.prepare(Container(image="base:1")).image
    subprocess.run(["docker", "tag", image.id, "localhost/base:1"], check=True)
    return "localhost/base:1"


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("harbor", "harbor:TYPE"),
        ("modal", "no such back end"),
        ("harbor:modl", "did you mean 'modal'"),
        ("Harbor:E2B", r"harbor\[e2b\]"),
        ("harbor:absent:Class", "absent"),
    ],
)
def test_a_type_that_cannot_be_had(backend, message, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", "none")  # Its SDK is not installed, so nothing is contacted.
    with pytest.raises(InputError, match=message):
        evaluate(write_task("t"), sandbox__backend=backend, sandbox__images={"*": "base:1"})


@pytest.mark.slow
def test_a_python_without_harbor(monkeypatch):
    monkeypatch.setenv("SHELLCAMP_HARBOR_PYTHON", "/bin/false")
    done = cli("eval", write_task("t"), "--agent", "oracle", "--sandbox", "harbor:docker")
    assert done.returncode == 2 and "SHELLCAMP_HARBOR_PYTHON=/bin/false" in done.stderr


@pytest.mark.parametrize(
    ("settings", "task", "message"),
    [
        (on("Plain"), {}, "no-network"),
        (on("Plain"), {"config": {"environment": {"network_mode": "public", "gpus": 1}}}, "GPU"),
        (on("Static"), {"config": ONLINE | {"verifier": {"network_mode": "no-network"}}}, "network"),
        (on("Plain", "host"), {"config": ONLINE}, "an image in a registry"),
        (on("Plain"), {"files": {"environment/docker-compose.yaml": "services: {}"}}, "--sandbox docker"),
        (on("Plain") | {"sandbox__options__kye": "x"}, {}, "Unknown option 'kye'"),
        (on("Plain") | {"sandbox__options__key": "${NOT_SET}"}, {}, "NOT_SET is not set"),
    ],
)
def test_what_a_type_cannot_do_is_refused_by_name(settings, task, message):
    with pytest.raises(InputError, match=message):
        evaluate(write_task("t", **task), **settings)


def test_a_failed_start_is_an_error_and_stores_no_credential(monkeypatch):
    monkeypatch.setenv("OURS", "hunter2-hunter2")
    rollout = grade(on=on("Down") | {"sandbox__options__key": "${OURS}"}, config=ONLINE)
    assert (rollout.reward, rollout.error_kind) == (None, "sandbox") and "no capacity" in rollout.error
    assert Path("received").read_text() == "hunter2-hunter2"
    assert Path("deleted").read_text() == "True\n" * 3
    files = [path.read_text() for path in Path("out").rglob("*") if path.is_file()]
    assert files and not any("hunter2" in text or "OURS" in text for text in files)


@pytest.mark.slow
def test_the_oracle_passes_on_the_docker_type(harbor_docker, monkeypatch):
    monkeypatch.setenv("PROVIDER_API_KEY", "hunter2-hunter2")
    secret = "! grep -qs hunter[2] /proc/*/environ"
    files = {"environment/big": "x" * 100_000}
    rollout = grade(on=harbor_docker, files=files, test=passes_if(f"[ -f done -a -s big ] && {secret}"))
    assert rollout.reward == 1 and not containers()


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["rm /usr/bin/bash", "rm -rf /dev/.relay"])
def test_damage_is_a_zero(harbor_docker, damage):
    rollout = grade(on=harbor_docker, solve=f"touch done; {damage}")
    assert rollout.reward == 0, rollout.error


@pytest.mark.slow
async def test_lost_answers_rerun_nothing_and_an_outage_is_a_fault(open_sandbox, tagged):

    sandbox = await open_sandbox(on("Flaky", tagged), network=Network(mode="public"))
    assert (await sandbox.exec("echo a >> log; cat log")).output == "a\n"
    shell = Shell(sandbox)
    assert (await shell.run("echo b >> log; cat log")).output == "a\nb\n"
    await sandbox.write("big", data := bytes(range(256)) * 4000)
    assert await sandbox.read("big") == data and await sandbox.read("log") == b"a\nb\n"
    Path("outage").touch()
    with pytest.raises(SandboxError, match="the provider is out"):
        await shell.run("true")


@pytest.mark.slow
def test_the_provider_builds_a_dockerfile(tagged):
    files = {"environment/Dockerfile": "FROM base:1\nWORKDIR /srv\nCOPY given .\n", "environment/given": ""}
    environment = {"network_mode": "public", "docker_image": "", "workdir": "", "env": {"A": "$b"}}
    test = passes_if("[ -f /srv/done -a -f given -a $A = '$b' ]")
    rollout = grade(on=on("Plain", tagged), files=files, config={"environment": environment}, test=test)
    assert rollout.reward == 1, rollout.error


@pytest.mark.slow
def test_ctrl_c_deletes_the_sandboxes(harbor_docker):
    write_task("t", solve="sleep 4321")
    with subprocess.Popen(
        [*SHELLCAMP, "eval", "t", "--agent", "oracle", *sandbox_flags(harbor_docker)]
    ) as owner:
        try:
            wait_until(lambda: running("^sleep 4321"))
        finally:
            owner.send_signal(signal.SIGINT)
    assert not containers()
