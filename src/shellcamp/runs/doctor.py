"""The command `doctor`, which finds out what this host can do by trying it.

The checks cover the sandbox back ends, the programs that the built-in tasks (the curriculum) need, the
training libraries, what a run on GPUs needs, Ray, and Harbor, an outside framework that runs agents on
terminal tasks.
"""

import asyncio
import importlib.metadata
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from shellcamp.core.errors import ShellcampError
from shellcamp.core.files import cache_folder
from shellcamp.core.task import Container, Network, Record
from shellcamp.sandbox.backend import docker_obstacle, native_obstacle
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.docker import client
from shellcamp.sandbox.harbor.worker import find_python, harbor_version
from shellcamp.sandbox.images.host import host_image
from shellcamp.sandbox.images.image import SYSTEM_PATH
from shellcamp.sandbox.native import cgroups, gpus, slirp
from shellcamp.sandbox.native.host import Launcher, find_program
from shellcamp.sandbox.native.sandbox import NativeSandbox
from shellcamp.vllm import installs

_CURRICULUM_PROGRAMS = ("git", "pgrep", "tar", "gzip", "sed", "grep", "sha256sum")
_SYSCTLS = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}
"""The kernel's settings that can forbid user namespaces, each as (forbidding value, allowing value)."""
_QUICKSTART_MEMORY_GB = 6
_QUICKSTART_DISK_GB = 2


class Check(Record):
    """One ability of the host."""

    name: str
    ok: bool
    detail: str
    """What was found, or how to get what is missing."""
    required: bool = False
    """Whether the host is of no use without it."""


class HostReport(Record):
    """The result of `doctor`. It is `ok` if every required check is."""

    ok: bool
    checks: list[Check]


def doctor(vllm: str = "vllm") -> HostReport:
    """Try what this host can do, and say for each thing that is missing how to get it.

    `vllm` is vLLM's program, which may lie in another virtual environment.
    """
    native_problem, docker_problem = native_obstacle(), docker_obstacle()
    native_works, docker_works = not native_problem, not docker_problem
    only_docker_works = docker_works and not native_works  # One back end is enough.
    detail = native_problem + _remedy(native_problem) if native_problem else "works"
    checks = [Check(name="native sandbox", ok=native_works, detail=detail, required=not only_docker_works)]
    if native_works:
        checks += _native_abilities()
    detail = docker_problem or f"version {client.daemon_info()['ServerVersion']}"
    checks.append(Check(name="docker", ok=docker_works, detail=detail, required=only_docker_works))
    if docker_works:
        remedy = "install Docker Compose v2"
        checks.append(_check("compose", client.has_compose(), "runs sidecars and allowlists", remedy))
    checks += [_training(), _fla(), *_vllm_and_nccl(vllm), _ray(), _harbor(), _resources()]
    return HostReport(ok=all(check.ok for check in checks if check.required), checks=checks)


def _check(name: str, ok: object, works: str, remedy: str) -> Check:
    """Make a check whose detail is the text `works` if `ok` is true, and otherwise the text `remedy`."""
    return Check(name=name, ok=bool(ok), detail=works if ok else remedy)


def _native_abilities() -> Iterator[Check]:
    missing = ", ".join(name for name in _CURRICULUM_PROGRAMS if not shutil.which(name, path=SYSTEM_PATH))
    yield _check(
        "host image",
        not missing,
        "can run the curriculum",
        f"the curriculum needs {missing}; run `make system`",
    )
    ranges = "--add-subuids 100000-165535 --add-subgids 100000-165535"
    remedy = (
        f"only root exists inside; install uidmap, and have an administrator run `usermod {ranges} $USER`"
    )
    yield _check(
        "several users", Launcher.shared().several_users, "su, chown and apt-get work inside", remedy
    )
    problem = slirp.obstacle() or asyncio.run(_try_network())
    yield _check("network", not problem, "a namespace for each task, through slirp4netns", problem or "")
    remedy = "only recorded; run as root, or on cgroup v2 under `systemd-run --user --scope`"
    for name, controller in (("memory limit", "memory"), ("CPU limit", "cpu"), ("process limit", "pids")):
        parent = cgroups.parents().get(controller)
        by_rlimit = controller == "pids" and os.getuid() != 0
        yield _check(name, parent or by_rlimit, f"cgroup v{parent[1]}" if parent else "RLIMIT_NPROC", remedy)
    yield _check("pulls and builds", find_program("buildah"), "buildah", "install buildah and runc")
    yield _check(
        "GPUs for tasks", gpus.cards(), ", ".join(card.name for card in gpus.cards()), "nvidia-smi shows none"
    )


async def _try_network() -> str | None:
    """Start a sandbox with a public network, and return why that failed, if it did."""
    sandbox = NativeSandbox(SandboxSpec(host_image(), Container(network=Network(mode="public"))))
    try:
        await sandbox.start()
    except ShellcampError as error:
        return str(error).removesuffix("; run `shellcamp doctor`")
    finally:
        await sandbox.close()
    return None


def _remedy(problem: str) -> str:
    """Return the advice to append to the reason why native sandboxes do not work."""
    if "is not installed" in problem or sys.platform != "linux":
        return ""
    for name, (forbids, allows) in _SYSCTLS.items():
        path = Path("/proc/sys", name.replace(".", "/"))
        if path.exists() and path.read_text().strip() == forbids:
            return f"; an administrator can allow user namespaces with `sysctl -w {name}={allows}`"
    return "; it needs Linux 5.11+ with user namespaces, which containers usually forbid"


def _training() -> Check:
    try:
        versions = [
            f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft")
        ]
    except importlib.metadata.PackageNotFoundError as error:
        detail = f"{error.name} is missing; install shellcamp with its `train` extra"
        return Check(name="local models", ok=False, detail=detail)
    return Check(name="local models", ok=True, detail=", ".join(versions))


def _fla() -> Check:
    machine = installs.Machine()
    try:
        problem = machine.fla_problem()
    except installs.NoReport as error:
        problem = f"cannot be imported ({error})"
    remedy = f"only for Qwen3.5 on a GPU; flash-linear-attention {problem}; {installs.INSTALL_FLA}"
    return _check("fla", not problem, "flash-linear-attention's kernels are installed", remedy)


def _vllm_and_nccl(program: str) -> Iterator[Check]:
    """Look for vLLM, and if it is there, compare its NCCL with that of this Python."""
    machine = installs.Machine()
    try:
        server, learner = machine.vllm_install([program]), machine.learner_install()
    except installs.NoReport as error:
        yield Check(name="vLLM", ok=False, detail=str(error))
        return
    if server is None:
        remedy = f"only for [vllm]; {program!r} was not found; install vLLM, or name its program with --vllm"
        yield Check(name="vLLM", ok=False, detail=remedy)
        yield Check(name="NCCL", ok=False, detail="only for sending whole weights to vLLM, which is missing")
        return
    is_old = installs.is_older(server.vllm, installs.OLDEST_VLLM)
    found = f"version {server.vllm}" if server.vllm else f"{program} is there, but its version cannot be seen"
    yield _check("vLLM", not is_old, found, f"{found}; install {installs.OLDEST_VLLM} or later")
    obstacle = installs.compare_nccl(learner, server, machine)
    remedy = f"{obstacle.reason}, so whole weights go as files" if obstacle else ""
    yield _check("NCCL", not obstacle, f"version {learner.nccl}, for the learner and for vLLM", remedy)


def _ray() -> Check:
    try:
        return Check(name="ray", ok=True, detail=f"version {importlib.metadata.version('ray')}")
    except importlib.metadata.PackageNotFoundError:
        return Check(name="ray", ok=False, detail="only for clusters; install shellcamp with its `ray` extra")


def _harbor() -> Check:
    try:
        python = find_python()
    except ShellcampError as error:
        return Check(name="harbor", ok=False, detail=f"only for cloud sandboxes and terminus-2; {error}")
    return Check(name="harbor", ok=True, detail=f"version {harbor_version(python)}, in {python}")


def _resources() -> Check:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    cache = cache_folder()
    existing = next(path for path in (cache, *cache.parents) if path.exists())
    disk = shutil.disk_usage(existing).free / 1e9
    detail = f"{os.cpu_count()} cores, {memory:.0f} GB of memory, {disk:.0f} GB free for {cache}"
    ok = memory >= _QUICKSTART_MEMORY_GB and disk >= _QUICKSTART_DISK_GB
    if not ok:
        detail += f"; the quickstart wants {_QUICKSTART_MEMORY_GB} and {_QUICKSTART_DISK_GB} GB"
    return Check(name="resources", ok=ok, detail=detail)
