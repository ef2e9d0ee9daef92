"""Images for the native back end. Sandboxes mount the layers of buildah's own store, so none is copied."""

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

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?/")
# A build's "host" network is a namespace of ours, so it reaches no more than a sandbox does. Its processes
# have one too, in which all are killed when the owner's end of stdin closes.
_OUTSIDE = (
    '{install_firewall} || exit; ln -s /proc/$$ "$TMPDIR/process"; read _; '
    'exec unshare --pid --fork --mount-proc sh -c "$0" sh "$@"'
)
_INSIDE = 'exec 3<&0; { read _ <&3; kill -9 -1; } & "$@" </dev/null 3<&-; exit'
_OVERLAY_HOSTS = {"ext2/ext3", "xfs", "btrfs", "tmpfs", "zfs", "f2fs"}


class Buildah:
    def __init__(self, settings: SandboxSettings) -> None:
        self._root, self._settings = cache_folder() / "buildah", settings

    @functools.cached_property
    def _driver(self) -> str:
        """vfs copies a whole image for each layer, but works anywhere."""
        self._root.mkdir(parents=True, exist_ok=True, mode=0o700)
        if made := next(self._root.glob("*-images"), None):
            return made.name.removesuffix("-images")
        kind = builder.run(["stat", "-fc%T", str(self._root)], quiet=True).strip()
        return "overlay" if kind in _OVERLAY_HOSTS and not re.search("[,:]", str(self._root)) else "vfs"

    @functools.cached_property
    def _command(self) -> list[str]:
        if not (program := find_program("buildah")):
            raise BuildError("buildah is not installed; install the packages buildah and runc")
        words = [
            program,
            f"--root={self._root}",
            f"--runroot={self._root}/run",
            f"--storage-driver={self._driver}",
        ]
        if not Launcher.shared().several_users:
            words.append(f"--storage-opt={self._driver}.ignore_chown_errors=true")
        return words

    @functools.cached_property
    def _version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self._run("--version"))[:2]))

    def _run(self, *arguments: str, seconds: float = 3600) -> str:
        return builder.run([*self._command, *arguments], seconds, env=_environment(), quiet=True).strip()

    def local(self, name: str) -> None:
        """The store is ours alone."""

    def pull(self, reference: str, tag: str, seconds: float) -> None:
        first = reference.partition("/")[0]
        if "/" not in reference or not (first == "localhost" or re.search("[.:]", first)):
            reference = f"docker.io/{reference}"
        plain = ["--tls-verify=false"] * bool(_LOOPBACK.match(reference))  # As Docker allows.
        found = self._run(
            "pull", "--quiet", "--policy=always", *plain, f"docker://{reference}", seconds=seconds
        )
        self._run("tag", found.split()[-1], tag)
        with suppress(BuildError):
            if "@" not in reference:
                self._run("rmi", reference)  # Only the name, which would keep it from being pruned.

    def load(self, tarball: Path, tag: str) -> None:
        container = self._run("from", f"--name={os.urandom(8).hex()}", "scratch")
        try:
            with tempfile.TemporaryDirectory() as folder:  # buildah would take its name for a pattern.
                os.symlink(tarball, link := f"{folder}/root.tar")
                self._run("add", "--quiet", container, link, "/")
            self._run("commit", "--quiet", "--format=docker", container, tag)
        finally:
            self._run("rm", container)

    def build(self, build: builder.ImageBuild, tag: str, mounts: Mapping[str, str]) -> None:
        if self._version < (1, 33):  # The Dockerfile is a copy that was made for this build.
            build.dockerfile.write_text(without_heredocs(read_text(build.dockerfile)), encoding="utf-8")
        argv = [*self._command, "build", "--layers", "--format=docker", "--pull-never", "--http-proxy=false"]
        # buildah's own limits may be more than this process can grant.
        for name, most in (("nofile", 1 << 20), ("nproc", 1 << 14)):
            most = min(resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))[1] % (1 << 63), most)
            argv.append(f"--ulimit={name}={most}:{most}")
        if runc := find_program("runc"):  # crun refuses a host with both versions of cgroups.
            argv.append(f"--runtime={runc}")
        argv += [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
        # A raw socket would pass the firewall by.
        argv += ["--network=host", "--cap-drop=NET_RAW", f"--dns={slirp.NAMESERVER}", *build.options(tag)]
        rootless = Launcher.shared().rootless
        wrapper = [*self._command, "unshare", "--"] * rootless + [
            "unshare",
            "--net",
            "sh",
            "-c",
            _OUTSIDE.format(install_firewall=self._firewall_command()),
            _INSIDE,
        ]
        with ExitStack() as stack:
            # What a killed build leaves in here goes with the folder.
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))

            def connect(process: "subprocess.Popen[bytes]") -> None:
                while not os.path.exists(link := f"{folder}/process") and process.poll() is None:
                    time.sleep(0.002)
                if process.poll() is None and not slirp.obstacle():
                    with open(f"{link}/ns/net", "rb") as net, open(f"{link}/ns/user", "rb") as user:
                        way_out = slirp.Slirp(net.fileno(), user.fileno() if rootless else None)
                    stack.callback(way_out.stop)
                    way_out.ready()

            builder.run(
                [*wrapper, *argv], build.seconds, env=_environment() | {"TMPDIR": folder}, started=connect
            )

    def _firewall_command(self) -> str:
        # For `ADD URL`, buildah itself asks the host's name servers.
        resolvers = [network.allow(f"{address}/32", network.DNS_PORT) for address in slirp.host_nameservers()]
        rules = network.firewall_rules([*network.allowed_by(self._settings), *resolvers])
        return shlex.join([sys.executable, "-ISB", firewall.__file__, *rules])

    def describe(self, tag: str) -> Image:
        facts = json.loads(self._run("inspect", "--type=image", tag))
        records = {
            kind: {
                each["id"]: each
                for each in json.loads((self._root / f"{self._driver}-{kind}/{kind}.json").read_text())
            }
            for kind in ("images", "layers")
        }
        sizes, layer = {}, records["images"][facts["FromImageID"]].get("layer")
        while layer:
            sizes[layer], layer = (
                records["layers"][layer].get("diff-size", 0),
                records["layers"][layer].get("parent"),
            )
        folders = [f"{self._root}/overlay/{layer}/diff" for layer in sizes]
        if self._driver == "vfs":
            folders = [f"{self._root}/vfs/dir/{layer}" for layer in sizes][:1]
        settings = builder.settings_of(facts["Docker"].get("config") or {})
        return Image(id=facts["FromImageID"], layers={"/": tuple(folders)}, sizes=sizes, **settings)

    def has(self, image: Image) -> bool:
        return all(map(os.path.isdir, image.layers["/"]))

    def remove(self, tag: str) -> None:
        self._run("rmi", "--force", tag)

    def tidy(self) -> None:
        if self._root.exists():
            self._run("rm", "--all")
            self._run("rmi", "--prune")


def _environment() -> dict[str, str]:
    env = dict(os.environ)
    if not os.path.exists(f"{env.get('DOCKER_CONFIG')}/config.json"):
        env.pop("DOCKER_CONFIG", None)  # buildah would insist on credentials there.
    return env
