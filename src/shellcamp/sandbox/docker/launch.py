"""The commands that bring one sandbox's containers up and down."""

import copy
import json
import shlex
from pathlib import Path
from typing import Any

from shellcamp.core.errors import SandboxError
from shellcamp.core.files import cache_folder, file_lock
from shellcamp.core.task import MAIN
from shellcamp.sandbox.base import IDLE, Spec
from shellcamp.sandbox.docker import client, proxy
from shellcamp.sandbox.docker.compose import PROXY

SHARED_NETWORK = "shellcamp"
"""The way out. There is one for all rollouts, because a bridge for each soon exhausts a daemon."""
_LABEL = "shellcamp.sandbox"


def make_shared_network() -> None:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with file_lock(cache_folder() / "network.lock"):
        if client.ask("network", "inspect", SHARED_NETWORK).returncode:
            made = client.ask(
                "network", "create", "--opt=com.docker.network.bridge.enable_icc=false", SHARED_NETWORK
            )
            if made.returncode:
                raise SandboxError(f"cannot create a Docker network: {made.stderr.strip()}")


def _cpus(spec: Spec) -> float:
    return float(min(spec.container.limits.cpus or 0, client.facts()["NCPU"]))  # Docker refuses more.


def single(name: str, spec: Spec, workdir: str) -> tuple[str, str]:
    limits, image = spec.container.limits, spec.image
    network = SHARED_NETWORK if spec.container.network.mode == "public" else "none"
    words = [
        f"--name={name}",
        f"--label={_LABEL}",
        "--hostname=sandbox",
        f"--workdir={workdir}",
        "--pull=never",
    ]
    words += [
        f"--network={network}",
        f"--pids-limit={spec.processes}",
        f"--cpus={_cpus(spec)}",
        "--no-healthcheck",
    ]
    words += [f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m"] * bool(limits.memory_mb)
    words += [f"--gpus={limits.gpus}"] * bool(limits.gpus)
    words += [
        f'--mount=type=bind,readonly,"src={source}",dst={target}'
        for target, source in image.read_only.items()
    ]
    words += client.variables(image.env | spec.container.env)
    docker = client.program()
    up = [docker, "run", "--detach", *words, image.id, image.bash, "-c", IDLE]
    return shlex.join(up), shlex.join([docker, "rm", "--force", "--volumes", name])


def project(name: str, spec: Spec, folder: Path) -> tuple[str, str]:
    (folder / "compose.json").write_text(json.dumps(_model(name, spec)))
    compose = [client.program(), "compose", f"--project-name={name}", f"--file={folder}/compose.json"]
    down = shlex.join([*compose, "down", "--volumes", "--timeout=0"])
    return shlex.join([*compose, "up", "--detach", "--wait"]), f"{down}; rm -r {shlex.quote(str(folder))}"


def networked(spec: Spec) -> list[str]:
    """The services that a change of phase connects or disconnects."""
    services = spec.project["services"] if spec.project else {MAIN: {}}
    return [name for name, service in services.items() if name != PROXY and "network_mode" not in service]


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _model(name: str, spec: Spec) -> dict[str, Any]:
    assert spec.project
    model, container = copy.deepcopy(spec.project), spec.container
    services, limits = model["services"], container.limits
    # The project's own networks lead nowhere, not even to the host.
    closed = {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
    private = list(dict.fromkeys(["default", *model.get("networks", ())]))
    model["networks"] = dict.fromkeys(private, closed) | {SHARED_NETWORK: {"external": True}}
    through = {}
    if PROXY in services:
        url, direct = f"http://{PROXY}:{proxy.PORT}", ",".join(["localhost", "127.0.0.1", *services])
        through = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
        through |= {key.upper(): value for key, value in through.items()}
        source = _literal(Path(proxy.__file__).read_text())
        services[PROXY] = {"entrypoint": ["python3", "-c", source], "networks": [*private, SHARED_NETWORK]}
    for key, service in services.items():
        image = spec.services[key]
        service |= {"image": image.id, "container_name": container_name(name, key), "pull_policy": "never"}
        service.setdefault("labels", {})[_LABEL] = ""
        service["environment"] = {k: v for k, v in service.get("environment", {}).items() if v is not None}
        service["volumes"] = service.get("volumes", []) + [
            {"type": "bind", "source": _literal(source), "target": target, "read_only": True}
            for target, source in image.read_only.items()
        ]
        if "deploy" not in service:
            service["pids_limit"] = spec.processes
        if key in networked(spec):
            service["environment"] |= through
            service.setdefault("networks", {"default": None})
            service["networks"] |= {SHARED_NETWORK: None} if container.network.mode == "public" else {}
    main = services[MAIN]
    main["command"] = main.get("command") or [spec.image.bash, "-c", IDLE]
    main["environment"] |= {key: _literal(value) for key, value in container.env.items()}
    main |= {"working_dir": _literal(container.workdir)} if container.workdir else {}
    main.pop("deploy", None)
    main |= {"pids_limit": spec.processes, "cpus": _cpus(spec)}
    main |= dict.fromkeys(("mem_limit", "memswap_limit") if limits.memory_mb else (), f"{limits.memory_mb}m")
    if limits.gpus:
        main["deploy"] = {
            "resources": {"reservations": {"devices": [{"capabilities": ["gpu"], "count": limits.gpus}]}}
        }
    return model


def container_name(name: str, service: str) -> str:
    return name if service == MAIN else f"{name}-{service}"
