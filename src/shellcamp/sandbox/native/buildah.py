"""Pull and build the native back end's images with buildah, an image builder that needs no daemon.

The images lie in a buildah store in our cache. Sandboxes mount its layers in place, so none is copied.

A build runs a task's code, so it must reach no more of the network than a sandbox does. buildah is therefore
started in a new network namespace with our firewall, and that is the "host" network of the build.
"""

import functools
import json
import os
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from shellcamp.core.errors import BuildError
from shellcamp.core.files import cache_folder, read_text
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox import network
from shellcamp.sandbox.images import builder
from shellcamp.sandbox.images.dockerfile import without_heredocs
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.native import slirp
from shellcamp.sandbox.native.host import Launcher, find_program
from shellcamp.sandbox.native.launcher import firewall

_LOOPBACK_REGISTRY = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?/")
# This script runs in the build's network namespace. It installs the firewall, links its own /proc folder
# where `_connect_network` looks for it, and waits for a line on stdin, which says that the network is up.
# Then it runs the script in $0 as process 1 of a new pid namespace.
_IN_NETWORK_NAMESPACE = (
    '{install_firewall} || exit; ln -s /proc/$$ "$TMPDIR/process"; read _; '
    'exec unshare --pid --fork --mount-proc sh -c "$0" sh "$@"'
)
# This script runs its arguments, and kills all processes of the namespace when our end of stdin closes.
_IN_PID_NAMESPACE = 'exec 3<&0; { read _ <&3; kill -9 -1; } & "$@" </dev/null 3<&-; exit'
_OVERLAY_FILE_SYSTEMS = {"ext2/ext3", "xfs", "btrfs", "tmpfs", "zfs", "f2fs"}
"""The file systems that can hold an overlay's changes, as `stat` names them."""
_FIRST_VERSION_WITH_HEREDOCS = (1, 33)
_BUILD_ULIMITS = (("nofile", resource.RLIMIT_NOFILE, 1 << 20), ("nproc", resource.RLIMIT_NPROC, 1 << 14))


class Buildah:
    """The `Builder` of the native back end."""

    def __init__(self, settings: SandboxSettings) -> None:
        self._root = cache_folder() / "buildah"
        self._settings = settings

    @functools.cached_property
    def _driver(self) -> str:
        """Choose the storage driver. `vfs` copies a whole image for each layer, but works anywhere."""
        self._root.mkdir(parents=True, exist_ok=True, mode=0o700)
        existing = list(self._root.glob("*-images"))
        if existing:  # A store keeps the driver that it was made with.
            return existing[0].name.removesuffix("-images")
        file_system = builder.run(["stat", "-fc%T", str(self._root)], quiet=True).strip()
        breaks_mount_options = re.search("[,:]", str(self._root))
        return "overlay" if file_system in _OVERLAY_FILE_SYSTEMS and not breaks_mount_options else "vfs"

    @functools.cached_property
    def _command(self) -> list[str]:
        """Return the start of every buildah command, which names our store."""
        program = find_program("buildah")
        if not program:
            raise BuildError("buildah is not installed; install the packages buildah and runc")
        argv = [
            program,
            f"--root={self._root}",
            f"--runroot={self._root}/run",
            f"--storage-driver={self._driver}",
        ]
        if not Launcher.shared().several_users:
            argv.append(f"--storage-opt={self._driver}.ignore_chown_errors=true")
        return argv

    @functools.cached_property
    def _version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self._run("--version"))[:2]))

    def _run(self, *arguments: str, seconds: float = 3600) -> str:
        return builder.run([*self._command, *arguments], seconds, env=_environment(), quiet=True).strip()

    def local(self, name: str) -> None:
        """Find nothing, since users put no images into our store."""

    def pull(self, reference: str, tag: str, seconds: float) -> None:
        """Pull an image, and leave it only our `tag`, since a second name would keep it from being pruned."""
        if not _names_registry(reference):
            reference = f"docker.io/{reference}"
        options = ["--quiet", "--policy=always"]
        if _LOOPBACK_REGISTRY.match(reference):
            options.append("--tls-verify=false")  # Docker allows plain HTTP there too.
        image_id = self._run("pull", *options, f"docker://{reference}", seconds=seconds).split()[-1]
        self._run("tag", image_id, tag)
        if "@" not in reference:
            with suppress(BuildError):
                self._run("rmi", reference)  # The image keeps our tag.

    def load(self, tarball: Path, tag: str) -> None:
        container = self._run("from", f"--name={os.urandom(8).hex()}", "scratch")
        try:
            with tempfile.TemporaryDirectory() as folder:
                link = f"{folder}/root.tar"  # buildah would take the tarball's own name for a pattern.
                os.symlink(tarball, link)
                self._run("add", "--quiet", container, link, "/")
            self._run("commit", "--quiet", "--format=docker", container, tag)
        finally:
            self._run("rm", container)

    def build(self, build: builder.ImageBuild, tag: str, mounts: Mapping[str, str]) -> None:
        if self._version < _FIRST_VERSION_WITH_HEREDOCS:  # The Dockerfile is a copy made for this build.
            build.dockerfile.write_text(without_heredocs(read_text(build.dockerfile)), encoding="utf-8")
        build_command = self._build_command(build, tag, mounts)
        rootless = Launcher.shared().rootless
        # An ordinary user may make namespaces only inside a user namespace, which `buildah unshare` gives.
        argv = [*self._command, "unshare", "--"] if rootless else []
        script = _IN_NETWORK_NAMESPACE.format(install_firewall=self._firewall_command())
        argv += ["unshare", "--net", "sh", "-c", script, _IN_PID_NAMESPACE, *build_command]
        with ExitStack() as cleanup:
            # What a killed build leaves in this folder goes with the folder.
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            builder.run(
                argv,
                build.seconds,
                env=_environment() | {"TMPDIR": folder},
                on_start=lambda process: _connect_network(process, folder, rootless, cleanup),
            )

    def _build_command(self, build: builder.ImageBuild, tag: str, mounts: Mapping[str, str]) -> list[str]:
        argv = [*self._command, "build", "--layers", "--format=docker", "--pull-never", "--http-proxy=false"]
        for (
            name,
            kind,
            wanted,
        ) in _BUILD_ULIMITS:  # buildah's defaults may be more than this process can grant.
            _, hard_limit = resource.getrlimit(kind)
            limit = wanted if hard_limit == resource.RLIM_INFINITY else min(hard_limit, wanted)
            argv.append(f"--ulimit={name}={limit}:{limit}")
        if runc := find_program(
            "runc"
        ):  # The other runtime, crun, refuses a host with both versions of cgroups.
            argv.append(f"--runtime={runc}")
        argv += [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
        # A raw socket, for which a program needs NET_RAW, would bypass the firewall.
        argv += ["--network=host", "--cap-drop=NET_RAW", f"--dns={slirp.NAMESERVER}"]
        return argv + build.options(tag)

    def _firewall_command(self) -> str:
        """Return the shell command that installs a build's firewall."""
        # For `ADD URL`, buildah itself asks the host's name servers.
        resolvers = [network.allow(f"{address}/32", network.DNS_PORT) for address in slirp.host_nameservers()]
        rules = network.firewall_rules([*network.allowed_by(self._settings), *resolvers])
        return shlex.join([sys.executable, "-ISB", firewall.__file__, *rules])

    def describe(self, tag: str) -> Image:
        inspected = json.loads(self._run("inspect", "--type=image", tag))
        image_id = inspected["FromImageID"]
        images = self._read_index("images")
        layers = self._read_index("layers")
        sizes = {}  # The layers come topmost first.
        layer_id = images[image_id].get("layer")
        while layer_id:
            sizes[layer_id] = layers[layer_id].get("diff-size", 0)
            layer_id = layers[layer_id].get("parent")
        if self._driver == "vfs":  # The topmost layer holds the whole image.
            folders = [f"{self._root}/vfs/dir/{layer}" for layer in sizes][:1]
        else:
            folders = [f"{self._root}/overlay/{layer}/diff" for layer in sizes]
        settings = builder.settings_of(inspected["Docker"].get("config") or {})
        return Image(id=image_id, layers={"/": tuple(folders)}, sizes=sizes, **settings)

    def _read_index(self, kind: str) -> dict[str, Any]:
        """Read the store's own list of its `images` or its `layers`, and return the records by id."""
        records = json.loads((self._root / f"{self._driver}-{kind}/{kind}.json").read_text())
        return {record["id"]: record for record in records}

    def has(self, image: Image) -> bool:
        return all(os.path.isdir(layer) for layer in image.layers["/"])

    def remove(self, tag: str) -> None:
        self._run("rmi", "--force", tag)

    def tidy(self) -> None:
        if self._root.exists():
            self._run("rm", "--all")
            self._run("rmi", "--prune")

    def store_folder(self) -> Path:
        return self._root


def _names_registry(reference: str) -> bool:
    """Tell, by Docker's rule, whether the first part of an image's name is a registry's host."""
    first_part, slash, _ = reference.partition("/")
    return bool(slash) and (first_part == "localhost" or "." in first_part or ":" in first_part)


def _connect_network(
    process: "subprocess.Popen[bytes]", folder: str, rootless: bool, cleanup: ExitStack
) -> None:
    """Wait until a build's firewall stands, and then give the build a network if this host can.

    `process` is the build, which links its /proc folder into `folder` when it is ready. `rootless` says that
    it runs in a user namespace of its own. `cleanup` ends the network.
    """
    proc_folder = f"{folder}/process"
    while not os.path.exists(proc_folder) and process.poll() is None:
        time.sleep(0.002)
    if process.poll() is not None or slirp.obstacle():
        return
    with open(f"{proc_folder}/ns/net", "rb") as net, open(f"{proc_folder}/ns/user", "rb") as user:
        connection = slirp.Slirp(net.fileno(), user.fileno() if rootless else None)
    cleanup.callback(connection.stop)
    connection.wait_until_ready()


def _environment() -> dict[str, str]:
    """Return the variables for buildah: ours, without a DOCKER_CONFIG that holds no credentials."""
    env = dict(os.environ)
    if not os.path.exists(f"{env.get('DOCKER_CONFIG')}/config.json"):
        env.pop("DOCKER_CONFIG", None)  # buildah would insist on finding credentials there.
    return env
