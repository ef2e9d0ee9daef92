"""The commands that bring one sandbox's containers up and down.

A container that can reach the outside has no network of its own. It joins that of a network container, which
starts first and installs the firewall. So nothing of the task runs before the firewall stands, and nothing of
the task has the right to change it.
"""

import copy
import ipaddress
import json
import shlex
import socket
from pathlib import Path
from typing import Any

from shellcamp.core.errors import SandboxError
from shellcamp.core.files import cache_folder, file_lock
from shellcamp.core.task import MAIN
from shellcamp.sandbox import network
from shellcamp.sandbox.base import IDLE, SandboxSpec
from shellcamp.sandbox.docker import client, proxy
from shellcamp.sandbox.docker.compose import PROXY
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.native.launcher import firewall

SHARED_NETWORK = "shellcamp"
"""The way out. There is one for all rollouts, because a bridge for each soon exhausts a daemon."""
_LABEL = "shellcamp.sandbox"
# A socket that is bound to an interface can send to the host despite the rules. This drops the answers.
_REVERSE_PATH_FILTER = "net.ipv4.conf.all.rp_filter=2"
_NETWORK_KEYS = ("networks", "hostname", "domainname", "dns", "dns_search", "extra_hosts", "expose")


def shared_network_rules() -> list[network.Rule]:
    """Make the shared network if it is missing, and return the firewall's rules that Docker needs on it."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with file_lock(cache_folder() / "network.lock"):
        if client.ask("network", "inspect", SHARED_NETWORK).returncode:
            made = client.ask(
                "network", "create", "--opt=com.docker.network.bridge.enable_icc=false", SHARED_NETWORK
            )
            if made.returncode:
                raise SandboxError(f"cannot create a Docker network: {made.stderr.strip()}")
    found = client.ask("network", "inspect", "--format={{json .IPAM.Config}}", SHARED_NETWORK)
    if found.returncode:
        raise SandboxError(f"cannot inspect the Docker network: {found.stderr.strip()}")
    subnet = json.loads(found.stdout)[0]
    host = subnet.get("Gateway") or ipaddress.ip_network(subnet["Subnet"])[1]
    return [
        # Docker asks its name servers from inside the container, and does not say which they are.
        network.allow("0.0.0.0/0", network.DNS_PORT),
        # Routers with private addresses report packets that are too large.
        network.Rule("allow", protocol=socket.IPPROTO_ICMP),
        # The gateway is the host. Docker looks for a route to it as for UDP without a port, which must stay.
        network.Rule("deny", f"{host}/32", protocol=socket.IPPROTO_TCP),
        network.Rule("deny", f"{host}/32", ports=(1, 65534)),
    ]


def _cpus(spec: SandboxSpec) -> float:
    return float(min(spec.container.limits.cpus or 0, client.daemon_info()["NCPU"]))  # Docker refuses more.


def _script(commands: list[list[str]]) -> str:
    return f"{{ {' && '.join(map(shlex.join, commands))}; }}"


def _install_firewall(container: str, spec: SandboxSpec) -> list[str]:
    source, rules = Path(firewall.__file__).read_text(), network.firewall_rules(spec.allowed)
    return [client.program(), "exec", "--user=0", container, "python3", "-Sc", source, *rules]


def _run(name: str, image: Image) -> list[str]:
    """Return the start of a `docker run` command, up to the options that differ between containers."""
    words = [client.program(), "run", "--detach", f"--name={name}", f"--label={_LABEL}", "--pull=never"]
    mounts = [
        f'--mount=type=bind,readonly,"src={source}",dst={target}'
        for target, source in image.read_only.items()
    ]
    return [*words, "--no-healthcheck", *mounts]


def single(name: str, spec: SandboxSpec, workdir: str) -> tuple[str, str]:
    """Return the shell commands that start and remove a sandbox without a Compose project."""
    limits, image, containers, up = spec.container.limits, spec.image, [name], []
    attached = SHARED_NETWORK if spec.container.network.mode == "public" else "none"
    networking = ["--hostname=sandbox", f"--network={attached}"]
    if spec.network_image:
        containers.append(holder := network_container(name, MAIN))
        words = [*_run(holder, spec.network_image), *networking, *client.variables(spec.network_image.env)]
        words += ["--cap-add=NET_ADMIN", f"--sysctl={_REVERSE_PATH_FILTER}", "--entrypoint=sleep"]
        up += [[*words, spec.network_image.id, "infinity"], _install_firewall(holder, spec)]
        networking = [f"--network=container:{holder}", "--cap-drop=NET_RAW"]  # It would pass the firewall by.
    words = [*_run(name, image), *networking, f"--workdir={workdir}"]
    words += [f"--pids-limit={spec.processes}", f"--cpus={_cpus(spec)}"]
    if limits.memory_mb:
        words += [f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m"]
    if limits.gpus:
        words.append(f"--gpus={limits.gpus}")
    up.append([*words, *client.variables(image.env | spec.container.env), image.id, image.bash, "-c", IDLE])
    return _script(up), shlex.join([client.program(), "rm", "--force", "--volumes", *containers])


def project(name: str, spec: SandboxSpec, folder: Path) -> tuple[str, str]:
    """Return the shell commands that start and remove a Compose project, whose file is kept in `folder`."""
    (folder / "compose.json").write_text(json.dumps(_model(name, spec)))
    compose = [client.program(), "compose", f"--project-name={name}", f"--file={folder}/compose.json"]
    up = []
    if services := _behind_firewall(spec):
        up.append([*compose, "up", "--detach", *map(_network_service, services)])
        up += [_install_firewall(network_container(name, service), spec) for service in services]
    up.append([*compose, "up", "--detach", "--wait", "--no-recreate"])
    down = shlex.join([*compose, "down", "--volumes", "--timeout=0"])
    return _script(up), f"{down}; rm -r {shlex.quote(str(folder))}"


def networked(spec: SandboxSpec) -> list[str]:
    """The services that a change of phase connects or disconnects."""
    services = spec.project["services"] if spec.project else {MAIN: {}}
    return [name for name, service in services.items() if name != PROXY and "network_mode" not in service]


def _behind_firewall(spec: SandboxSpec) -> list[str]:
    """Return the services of a project that are on the shared network in some phase."""
    services = networked(spec) if "public" in spec.container.network_modes else []
    return [*services, PROXY] if PROXY in spec.services else services


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _from_image(name: str, service: str, image: Image) -> dict[str, Any]:
    return {"image": image.id, "container_name": container_name(name, service), "pull_policy": "never"}


def _binds(image: Image) -> list[dict[str, Any]]:
    return [
        {"type": "bind", "source": _literal(source), "target": target, "read_only": True}
        for target, source in image.read_only.items()
    ]


def _model(name: str, spec: SandboxSpec) -> dict[str, Any]:
    assert spec.project
    model, container = copy.deepcopy(spec.project), spec.container
    services, limits = model["services"], container.limits
    # The project's own networks lead nowhere, not even to the host.
    closed = {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
    private = list(dict.fromkeys(["default", *model.get("networks", ())]))
    model["networks"] = dict.fromkeys(private, closed)
    through = {}
    if PROXY in services:
        url, direct = f"http://{PROXY}:{proxy.PORT}", ",".join(["localhost", "127.0.0.1", *services])
        through = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
        through |= {key.upper(): value for key, value in through.items()}
        source = _literal(Path(proxy.__file__).read_text())
        networks = dict.fromkeys([*private, SHARED_NETWORK])
        services[PROXY] = {"entrypoint": ["python3", "-c", source], "networks": networks}
    for key, service in services.items():
        image = spec.services[key]
        service |= _from_image(name, key, image)
        service.setdefault("labels", {})[_LABEL] = ""
        service["environment"] = {k: v for k, v in service.get("environment", {}).items() if v is not None}
        service["volumes"] = service.get("volumes", []) + _binds(image)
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
    if _behind_firewall(spec):
        model["networks"][SHARED_NETWORK] = {"external": True}
        _add_network_services(name, spec, services)
    return model


def _add_network_services(name: str, spec: SandboxSpec, services: dict[str, Any]) -> None:
    """Move each service's networks, and the names by which the others find it, to a network container."""
    assert spec.network_image
    aliases = {key: [key] for key in _behind_firewall(spec)}
    if "public" in spec.container.network_modes:
        for service in services.values():
            service["cap_drop"] = list({*service.get("cap_drop", ()), "NET_RAW"})
            for link in service.pop("links", ()):  # Docker links only containers with their own network.
                target, _, alias = link.partition(":")
                if alias and target in aliases:
                    aliases[target].append(alias)
    for key, names in aliases.items():
        holder = {
            setting: services[key].pop(setting) for setting in _NETWORK_KEYS if setting in services[key]
        }
        for joined in holder["networks"].keys() - {SHARED_NETWORK}:
            options = holder["networks"][joined] or {}
            holder["networks"][joined] = options | {"aliases": [*options.get("aliases", ()), *names]}
        holder |= _from_image(name, _network_service(key), spec.network_image)
        services[_network_service(key)] = holder | {
            "entrypoint": ["sleep", "infinity"],
            "environment": {variable: _literal(value) for variable, value in spec.network_image.env.items()},
            "volumes": _binds(spec.network_image),
            "labels": {_LABEL: ""},
            "cap_add": ["NET_ADMIN"],
            "sysctls": [_REVERSE_PATH_FILTER],
        }
        services[key]["network_mode"] = f"service:{_network_service(key)}"


def _network_service(service: str) -> str:
    return f"shellcamp-network-{service}"


def container_name(name: str, service: str) -> str:
    return name if service == MAIN else f"{name}-{service}"


def network_container(name: str, service: str) -> str:
    """Return the name of the container that holds a service's network."""
    return container_name(name, _network_service(service))
