"""Write the shell commands that bring one sandbox's containers up and down.

A container that can reach the outside has no network of its own. It joins that of a network container, which
starts first and installs the firewall. So nothing of the task runs before the firewall stands, and nothing of
the task has the right to change it.

Throughout this module, `name` is the sandbox's name, which is also that of its main container, and `spec`
holds all that is needed to start it. A *phase* is the agent's or the verifier's part of a task, and each may
ask for another network. The *proxy* is the HTTP proxy that enforces a task's allowlist.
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
from shellcamp.sandbox.docker.compose import PROXY, escape, escape_values
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.native.launcher import firewall

SHARED_NETWORK = "shellcamp"
"""The network that leads outside. All rollouts share it, because a bridge for each soon exhausts a daemon."""
LABEL = "shellcamp.sandbox"
"""The label that marks every container of ours."""
# A socket that is bound to an interface can send to the host despite the rules. With this setting the kernel
# drops packets from any address that the rules forbid, so such a socket gets no answers.
_REVERSE_PATH_FILTER = "net.ipv4.conf.all.rp_filter=2"
_NETWORK_KEYS = ("networks", "hostname", "domainname", "dns", "dns_search", "extra_hosts", "expose")
"""The keys of a service that move to its network container."""


def shared_network_rules() -> list[network.Rule]:
    """Make the shared network if it is missing, and return the firewall's rules that Docker needs on it."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with file_lock(cache_folder() / "network.lock"):
        if client.run_blocking("network", "inspect", SHARED_NETWORK).returncode:
            # The option keeps the network's containers from reaching each other.
            created = client.run_blocking(
                "network", "create", "--opt=com.docker.network.bridge.enable_icc=false", SHARED_NETWORK
            )
            if created.returncode:
                raise SandboxError(f"cannot create a Docker network: {created.stderr.strip()}")
    inspected = client.run_blocking("network", "inspect", "--format={{json .IPAM.Config}}", SHARED_NETWORK)
    if inspected.returncode:
        raise SandboxError(f"cannot inspect the Docker network: {inspected.stderr.strip()}")
    subnet = json.loads(inspected.stdout)[0]
    gateway = subnet.get("Gateway") or ipaddress.ip_network(subnet["Subnet"])[1]
    return [
        # DNS is open to every address. Docker asks its name servers from inside the container, and does not
        # say which they are.
        network.allow("0.0.0.0/0", network.DNS_PORT),
        # ICMP stays open, since routers with private addresses use it to report packets that are too large.
        network.Rule("allow", protocol=socket.IPPROTO_ICMP),
        # The gateway is the host, so the sandbox must not reach it. But Docker looks up a route to it, which
        # the rules see as UDP without a port, and that look-up must succeed. So these rules deny all TCP and
        # every port, and not the whole address. Linux has no routing rule for the ports 0 and 65535.
        network.Rule("deny", f"{gateway}/32", protocol=socket.IPPROTO_TCP),
        network.Rule("deny", f"{gateway}/32", ports=(1, 65534)),
    ]


def container_name(name: str, service: str) -> str:
    """Return the name of the container that runs a service."""
    return name if service == MAIN else f"{name}-{service}"


def network_container(name: str, service: str) -> str:
    """Return the name of the container that holds a service's network."""
    return container_name(name, _network_service(service))


def _network_service(service: str) -> str:
    return f"shellcamp-network-{service}"


def networked_services(spec: SandboxSpec) -> list[str]:
    """List the services that a change of phase connects to the shared network or disconnects from it."""
    services = spec.project["services"] if spec.project else {MAIN: {}}
    return [key for key, service in services.items() if key != PROXY and "network_mode" not in service]


def _cpus(spec: SandboxSpec) -> float:
    """Return the limit on CPUs, or 0 for none. Docker refuses a limit above the number that its host has."""
    return float(min(spec.container.limits.cpus or 0, client.daemon_info()["NCPU"]))


def _in_sequence(commands: list[list[str]]) -> str:
    """Join commands into one shell command, which stops at the first that fails."""
    return "{ " + " && ".join(map(shlex.join, commands)) + "; }"


def _install_firewall(container: str, spec: SandboxSpec) -> list[str]:
    source = Path(firewall.__file__).read_text()
    rules = network.firewall_rules(spec.allowed)
    return [client.program(), "exec", "--user=0", container, "python3", "-Sc", source, *rules]


# A sandbox with one container.


def container_commands(name: str, spec: SandboxSpec, workdir: str) -> tuple[str, str]:
    """Return the shell commands that start and remove a sandbox without a Compose project."""
    limits = spec.container.limits
    image = spec.image
    containers = [name]
    start_commands = []
    first_network = SHARED_NETWORK if spec.container.network.mode == "public" else "none"
    networking = ["--hostname=sandbox", f"--network={first_network}"]
    if spec.network_image:
        holder = network_container(name, MAIN)
        containers.append(holder)
        argv = [*_docker_run(holder, spec.network_image), *networking]
        argv += client.env_options(spec.network_image.env)
        argv += ["--cap-add=NET_ADMIN", f"--sysctl={_REVERSE_PATH_FILTER}", "--entrypoint=sleep"]
        start_commands.append([*argv, spec.network_image.id, "infinity"])
        start_commands.append(_install_firewall(holder, spec))
        # A raw socket, for which a program needs NET_RAW, would bypass the firewall.
        networking = [f"--network=container:{holder}", "--cap-drop=NET_RAW"]
    argv = [*_docker_run(name, image), *networking, f"--workdir={workdir}"]
    argv += [f"--pids-limit={spec.processes}", f"--cpus={_cpus(spec)}"]
    if limits.memory_mb:
        argv += [f"--memory={limits.memory_mb}m", f"--memory-swap={limits.memory_mb}m"]
    if limits.gpus:
        argv.append(f"--gpus={limits.gpus}")
    argv += client.env_options(image.env | spec.container.env)
    start_commands.append([*argv, image.id, image.bash, "-c", IDLE])
    return _in_sequence(start_commands), shlex.join(
        [client.program(), "rm", "--force", "--volumes", *containers]
    )


def _docker_run(container: str, image: Image) -> list[str]:
    """Return the start of a `docker run` command, up to the options that differ between containers."""
    argv = [client.program(), "run", "--detach", f"--name={container}", f"--label={LABEL}", "--pull=never"]
    mounts = [
        f'--mount=type=bind,readonly,"src={source}",dst={target}'
        for target, source in image.read_only.items()
    ]
    return [*argv, "--no-healthcheck", *mounts]


# A sandbox that is a Compose project.


def project_commands(name: str, spec: SandboxSpec, folder: Path) -> tuple[str, str]:
    """Return the shell commands that start and remove a Compose project, whose file is kept in `folder`."""
    (folder / "compose.json").write_text(json.dumps(_complete_project(name, spec)))
    compose = [client.program(), "compose", f"--project-name={name}", f"--file={folder}/compose.json"]
    start_commands = []
    if services := _behind_firewall(spec):
        start_commands.append([*compose, "up", "--detach", *map(_network_service, services)])
        start_commands += [_install_firewall(network_container(name, service), spec) for service in services]
    start_commands.append([*compose, "up", "--detach", "--wait", "--no-recreate"])
    down = shlex.join([*compose, "down", "--volumes", "--timeout=0"])
    return _in_sequence(start_commands), f"{down}; rm -r {shlex.quote(str(folder))}"


def _behind_firewall(spec: SandboxSpec) -> list[str]:
    """List the services of a project that are on the shared network in some phase."""
    services = networked_services(spec) if "public" in spec.container.network_modes else []
    if PROXY in spec.services:
        services.append(PROXY)
    return services


def _image_keys(name: str, service: str, image: Image) -> dict[str, Any]:
    """Return the keys that make a service run on an image which is already there."""
    return {"image": image.id, "container_name": container_name(name, service), "pull_policy": "never"}


def _bind_mounts(image: Image) -> list[dict[str, Any]]:
    return [
        {"type": "bind", "source": escape(source), "target": target, "read_only": True}
        for target, source in image.read_only.items()
    ]


def _complete_project(name: str, spec: SandboxSpec) -> dict[str, Any]:
    """Return the Compose file of one sandbox: the task's project with its images, limits and networks."""
    assert spec.project
    project = copy.deepcopy(spec.project)
    services = project["services"]
    # The project's own networks lead nowhere, not even to the host.
    closed = {"internal": True, "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"}}
    project["networks"] = dict.fromkeys(["default", *project.get("networks", ())], closed)
    proxy_variables = {}
    if PROXY in services:  # The proxy is on each of the closed networks, and is their only way out.
        direct_hosts = ["localhost", "127.0.0.1", *services]
        proxy_variables = network.variables_for_proxy(f"http://{PROXY}:{proxy.PORT}", direct_hosts)
        services[PROXY] = {
            "entrypoint": ["python3", "-c", escape(Path(proxy.__file__).read_text())],
            "networks": dict.fromkeys([*project["networks"], SHARED_NETWORK]),
        }
    for key, service in services.items():
        image = spec.services[key]
        service |= _image_keys(name, key, image)
        service.setdefault("labels", {})[LABEL] = ""
        # Compose would give a variable without a value the one that it has on the host.
        variables = service.get("environment", {})
        service["environment"] = {
            variable: value for variable, value in variables.items() if value is not None
        }
        service["volumes"] = service.get("volumes", []) + _bind_mounts(image)
        service["pids_limit"] = spec.processes
        deploy_limits = service.get("deploy", {}).get("resources", {}).get("limits")
        if deploy_limits is not None:  # Compose refuses a service whose two ways to say a limit differ.
            deploy_limits["pids"] = spec.processes
        if key in networked_services(spec):
            service["environment"] |= proxy_variables
            service.setdefault("networks", {"default": None})
            if spec.container.network.mode == "public":
                service["networks"] |= {SHARED_NETWORK: None}
    _complete_main(services[MAIN], spec)
    if _behind_firewall(spec):
        project["networks"][SHARED_NETWORK] = {"external": True}
        _add_network_services(name, spec, services)
    return project


def _complete_main(main: dict[str, Any], spec: SandboxSpec) -> None:
    """Give the main service the task's variables, directory and limits, which win over the Compose file's."""
    container = spec.container
    limits = container.limits
    main["command"] = main.get("command") or [spec.image.bash, "-c", IDLE]
    main["environment"] |= escape_values(container.env)
    if container.workdir:
        main["working_dir"] = escape(container.workdir)
    main.pop("deploy", None)
    main["pids_limit"] = spec.processes
    main["cpus"] = _cpus(spec)
    if limits.memory_mb:
        main["mem_limit"] = main["memswap_limit"] = f"{limits.memory_mb}m"
    if limits.gpus:
        main["deploy"] = {
            "resources": {"reservations": {"devices": [{"capabilities": ["gpu"], "count": limits.gpus}]}}
        }


def _add_network_services(name: str, spec: SandboxSpec, services: dict[str, Any]) -> None:
    """Move each service's networks, and the names by which the others find it, to a network container."""
    assert spec.network_image
    aliases = {key: [key] for key in _behind_firewall(spec)}
    if "public" in spec.container.network_modes:
        for service in services.values():
            service["cap_drop"] = list({*service.get("cap_drop", ()), "NET_RAW"})
            # Docker links only containers with a network of their own, so a link becomes an alias.
            for link in service.pop("links", ()):
                target, _, alias = link.partition(":")
                if alias and target in aliases:
                    aliases[target].append(alias)
    for key, names in aliases.items():
        service = services[key]
        holder = {setting: service.pop(setting) for setting in _NETWORK_KEYS if setting in service}
        for joined in holder["networks"].keys() - {SHARED_NETWORK}:
            options = holder["networks"][joined] or {}
            holder["networks"][joined] = options | {"aliases": [*options.get("aliases", ()), *names]}
        holder |= _image_keys(name, _network_service(key), spec.network_image)
        services[_network_service(key)] = holder | {
            "entrypoint": ["sleep", "infinity"],
            "environment": escape_values(spec.network_image.env),
            "volumes": _bind_mounts(spec.network_image),
            "labels": {LABEL: ""},
            "cap_add": ["NET_ADMIN"],
            "sysctls": [_REVERSE_PATH_FILTER],
        }
        service["network_mode"] = f"service:{_network_service(key)}"
