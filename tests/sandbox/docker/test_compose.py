"""What only the Docker back end does: sidecars and allowlists."""

import subprocess

import pytest

from shellcamp import InputError
from shellcamp.core.task import Container, Network
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox.docker import compose, launch
from tests.support.evaluation import grade
from tests.support.tasks import passes_if

pytestmark = pytest.mark.heavy

SIDECAR = """
services:
  main:
    volumes: ["./shown:/shown"]
  web:
    build: ./web
    ports: ["8000:8000"]
    deploy: {resources: {limits: {memory: 512M}}}
    environment: ["GIVEN=${GIVEN}", "KEPT=${KEPT:-default}", "KEPT_TOO", "PRICE=$$5"]
    command: sh -c 'cd /srv; echo "$$GIVEN $$KEPT$$KEPT_TOO $$PRICE" > page; sleep 2; python3 -m http.server'
    healthcheck: {test: curl -s localhost:8000, interval: 0.5s, retries: 60}
"""


def leftovers():
    listings = (["ps", "-aq"], ["volume", "ls", "-q"], ["network", "ls", "-q", "--filter=name=shellcamp-"])
    return [word for each in listings for word in subprocess.check_output(["docker", *each]).split()]


@pytest.mark.parametrize("mode", [pytest.param("public", marks=pytest.mark.slow), "no-network"])
def test_a_sidecar(docker, monkeypatch, outer_server, mode):
    for name in ("GIVEN", "KEPT", "KEPT_TOO"):
        monkeypatch.setenv(name, name.lower())
    projects, complete = [], launch._complete_project
    monkeypatch.setattr(launch, "_complete_project", lambda *a: projects.append(complete(*a)) or projects[-1])
    files = {
        "environment/docker-compose.yaml": SIDECAR,
        "environment/web/Dockerfile": "FROM base:1",
        "environment/shown": "x",
    }
    solve = f"(curl -s web:8000/page; curl -sm 3 {outer_server.url}; cat /shown) > got; echo y > /shown"
    expected = f"given default $5 {'hello' * (mode == 'public')}x hooked"
    verifier = {
        "environment_mode": "separate",
        "collect": [{"command": "echo ' hooked' > /dump", "service": "web"}],
    }
    config = {
        "environment": {"network_mode": mode},
        "artifacts": ["/app/got", {"source": "/dump", "service": "web"}],
    }
    test = passes_if(f"[ \"$(cat /app/got /dump | xargs)\" = '{expected}' ] && [ $(cat /shown) = x ]")
    on = docker | {"sandbox__allow_env": ["GIVEN"]}
    assert (
        grade(on=on, solve=solve, test=test, files=files, config=config | {"verifier": verifier}).reward == 1
    )
    assert projects[0]["services"]["web"]["pids_limit"] == 2048
    assert not leftovers()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("services: {main: {privileged: true}}", "main.privileged"),
        ("services: {main: {cap_add: [SYS_ADMIN], pid: host}}", "main.cap_add, main.pid"),
        ("services: {main: {network_mode: host}}", "main.network_mode"),
        ("services: {main: {volumes: ['../tests:/seen']}}", "main's volume"),
        ("services: {main: {env_file: ../task.toml}}", "main.env_file"),
        ("services: {main: {build: ..}}", "main.build"),
        ("services: {main: {volumes: ['data:/v']}}\nvolumes: {data: {external: true}}", "volumes.data"),
        ("include: [other.yaml]\nservices: {}", "include"),
        ("services: [", "not a Compose file"),
        ("services: {main: {command: {a: b}}}", "Compose refuses it"),
    ],
)
def test_what_would_reach_the_host_is_refused_by_name(docker, text, named):
    with pytest.raises(InputError, match=named):
        grade(on=docker, files={"environment/docker-compose.yaml": text})


def test_an_allowlist_for_one_phase(docker, outer_server):
    address, url = outer_server.server_address[0], outer_server.url
    until_up = f"for _ in $(seq 50); do curl -sf {url} && break; sleep 0.1; done"
    refused = f"curl -sm 2 --noproxy '*' {url}; curl -sf http://other.invalid"
    solve = f"({until_up}; curl -sp {url}; {refused}) > got"
    config = {
        "agent": {"network_mode": "allowlist", "allowed_hosts": [address]},
        "verifier": {"network_mode": "allowlist", "allowed_hosts": ["*.invalid"]},
    }
    test = passes_if(f"[ $(cat got) = hellohello ] && [ $(curl -sw '%{{http_code}}' {url}) = 403 ]")
    assert grade(on=docker, solve=solve, test=test, config=config).reward == 1
    assert not leftovers()


async def test_containers_share_one_bridge(docker, open_sandbox):
    for _ in range(3):
        await open_sandbox(docker, network=Network(mode="public"))
    bridges = subprocess.check_output(
        ["docker", "network", "ls", "--filter=driver=bridge", "--format={{.Name}}"]
    )
    assert bridges.split() == [b"shellcamp"]


def test_compose_sees_a_tasks_variables_but_for_those_that_steer_docker(tmp_path):
    steering = ["LD_PRELOAD", "DOCKER_HOST", "GODEBUG", "PATH", "HOME"]
    ordinary = ["GOAL", "GOOGLE_PROJECT", "HOMEPAGE", "PATH_TO_DATA"]
    container = Container(env=dict.fromkeys(steering + ordinary, "the task's"))
    seen = compose._variables(tmp_path, container, SandboxSettings())
    assert [name for name, value in seen.items() if value == "the task's"] == ordinary
