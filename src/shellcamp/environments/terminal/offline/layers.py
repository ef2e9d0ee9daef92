"""Prepare what a verifier downloads, as a layer that is laid over its /tests.

The layer holds a Python package index, an apt repository, uv, and any Python that uv would fetch. Variables
point pip and uv at that index, and small scripts on the PATH stand in for apt and for uv's installer. So the
verifier's script runs unedited, and still installs into the sandbox as the agent left it. Like the tests, the
layer is never there while the agent works.

The packages are fetched in a sandbox of the task's own image, because they must suit its Python and its
system, and because building one runs its code. Only uv itself is fetched by the host, from the package index.

A step is one instruction of a task. Each has its own verifier, and so its own layer. Throughout, `draft` is a
temporary folder that becomes a folder of the cache once it is complete.
"""

import asyncio
import platform
import re
import shlex
import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from ssl import get_default_verify_paths

from packaging.utils import canonicalize_name

from shellcamp.core.errors import BuildError, InputError, SandboxError
from shellcamp.core.files import digest_parts
from shellcamp.core.logs import fatal_line
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result
from shellcamp.core.task import Container, Limits, Network, Record, Step
from shellcamp.environments.terminal import setup
from shellcamp.environments.terminal.offline.scripts import Downloads, WheelRequest, find_downloads
from shellcamp.environments.terminal.verifier import VerifierResult
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox import archives
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.base import SandboxSpec
from shellcamp.sandbox.images import host, kit
from shellcamp.sandbox.images.resolver import NotCached
from shellcamp.sandbox.network import index_variables, proxy_variables

_NAME = ".offline"
_LAYER = f"/tests/{_NAME}"
_INSIDE = Path(__file__).with_name("inside")
_PROGRAMS = {"apt": "apt-get.sh", "apt-get": "apt-get.sh", "curl": "curl.sh", "wget": "curl.sh"}
"""The script of `inside` that stands in for each program."""
_FORMAT = 1
"""The version of a layer's layout. Raise it when the layers in a cache must be prepared again."""
_MISSED_DOWNLOAD = re.compile(
    r"No solution found when resolving|No matching distribution|Unable to locate package"
    r"|Could not resolve host|Temporary failure in name resolution|Network is unreachable"
)
_HOST_CERTIFICATES = "/tmp/host-certificates.pem"
_LIST_DEBS = f"""
cd {_LAYER}/debs && rm -rf lock partial && number=0 && for file in *.deb; do
    [ -f "$file" ] && mv "$file" $((++number)).deb || continue
    printf '%s\\n' "$(dpkg-deb --field $number.deb)" "Filename: ./$number.deb" \\
        "Size: $(wc -c <$number.deb)" "SHA256: $(sha256sum <$number.deb | cut -d' ' -f1)" ''
done >Packages
"""
"""Turns the downloaded packages into an apt repository, by numbering them and writing their index."""
_APT_FETCH_FAILED = re.compile(r"^(Err:|[WE]: Failed to fetch)", re.M)
_URL_IN_REQUIREMENTS = re.compile(rb"^[^#\n]*://", re.M)
_MAX_REASON_CHARACTERS = 500


class OfflineLayer(Record):
    """What one step's verifier gets in place of a network."""

    folders: tuple[Path, ...] = ()
    """The folders of the host that are laid over /tests."""
    env: dict[str, str] = {}
    departures: tuple[str, ...] = ()
    """The ways in which the layer differs from what the script asks for.

    Any of them makes reports label the score `proxy`, which means that it only stands in for the benchmark's
    real score.
    """

    def applied_to(self, step: Step) -> Step:
        """Return the step with this layer over its tests, and with its verifier's network off."""
        verifier = step.verifier.model_copy(update={"network": Network()})
        return step.model_copy(update={"tests": (*step.tests, *self.folders), "verifier": verifier})

    def warnings(self, result: VerifierResult) -> list[str]:
        """Return the reasons why a verdict may not be the one that the verifier would give with a network."""
        if not any(result.values.values()) and _MISSED_DOWNLOAD.search(result.log):
            return [*self.departures, "a verifier failed after a download that had not been prepared"]
        return list(self.departures)


class _LayerInfo(Record):
    """What is stored beside a layer's files."""

    uv: str
    """The version of uv that prepared the layer. It is empty for the newest."""
    departures: tuple[str, ...]


class OfflineLayerCache:
    """Makes the layers of a run, and keeps them in the cache. Its methods block, in any thread."""

    def __init__(self, backend: Backend, settings: SandboxSettings, *, look_only: bool) -> None:
        self._backend = backend
        self._settings = settings
        self._look_only = look_only
        self._closed = threading.Event()

    def close(self) -> None:
        """Give up the preparations that are under way."""
        self._closed.set()

    def prepare(self, step: Step, spec: SandboxSpec, verifier_env: Mapping[str, str]) -> OfflineLayer:
        """Return a step's layer, which is fetched unless it is cached.

        `spec` describes the sandbox in which the verifier will run, and `verifier_env` has the verifier's
        variables.
        """
        container, image = spec.container, spec.image
        env = image.env | container.env | dict(verifier_env)
        tests = step.tests
        if not tests and container.dockerfile:  # A separate verifier's image is built from its tests.
            tests = (container.dockerfile.parent,)
        downloads = find_downloads(tests, container.workdir or image.workdir, env)
        if not downloads:
            return OfflineLayer()

        def fill(draft: Path) -> None:
            if self._look_only:
                raise NotCached
            asyncio.run(self._download(_Downloader(downloads, self._settings, draft), container, tests))

        # The tests' contents are part of the cache key only if a requirements file among them is installed.
        reads_tests = any("/tests/" in " ".join(request.arguments) for request in downloads.wheels)
        digests = [digest_parts(folder, ["."]) for folder in tests] if reads_tests else []
        identity = [_FORMAT, image.id, image.layers, container.workdir, downloads, digests]
        if any(request.uses_uv and request.python for request in downloads.wheels):
            identity += [self._settings.pull, self._settings.python_mirror]  # These may provide that Python.
        folder = host.cached_folder(identity, fill, image.attachments)
        info = _LayerInfo.model_validate_json((folder / "facts.json").read_bytes())
        folders = [folder / "files", _stand_ins_folder()]
        if downloads.uv is not None:
            folders.append(_uv_folder(info.uv, self._settings))
        return OfflineLayer(
            folders=tuple(folders), env=_variables(folder, env["PATH"]), departures=info.departures
        )

    async def _download(self, downloader: "_Downloader", container: Container, tests: Sequence[Path]) -> None:
        """Run the downloader in a sandbox that has a network, and give up if this cache is closed."""
        online = {"network": Network(mode="public"), "later_networks": (), "limits": Limits(network=True)}
        sandbox = self._backend.make(self._backend.prepare(container.model_copy(update=online)))
        running = asyncio.create_task(downloader.run(sandbox, container, tests))
        try:
            while not self._closed.is_set():
                await asyncio.wait([running], timeout=0.1)
                if running.done():
                    return running.result()
            raise SandboxError("the run ended before the verifier's downloads were prepared")
        finally:
            running.cancel()
            await asyncio.wait([running])
            await sandbox.close()


def _variables(folder: Path, path: str) -> dict[str, str]:
    """Return the variables that point pip, uv and the `path` at the layer which is cached in `folder`."""
    index = f"file://{_LAYER}/simple"
    env = {"PATH": f"{_LAYER}/bin:{path}", "PIP_INDEX_URL": index, "UV_INDEX_URL": index}
    env |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "UV_PYTHON_DOWNLOADS": "never"}
    if any((folder / "files" / _NAME).glob("python/*/bin")):
        env["UV_PYTHON_INSTALL_DIR"] = f"{_LAYER}/python"
    return env


def _stand_ins_folder() -> Path:
    """Return the part of every layer that holds the scripts of `inside`."""

    def fill(draft: Path) -> None:
        (draft / _NAME / "bin").mkdir(parents=True)
        places = {f"bin/{program}": script for program, script in _PROGRAMS.items()}
        places |= {"uv.sh": "uv.sh", "install-uv.sh": "install-uv.sh"}
        for place, script in places.items():
            shutil.copyfile(_INSIDE / script, draft / _NAME / place).chmod(0o755)

    return host.cached_folder(("stand-ins", digest_parts(_INSIDE, ["."])), fill)


def _uv_folder(version: str, settings: SandboxSettings) -> Path:
    """Return the part of a layer that holds uv. It is linked statically, so it runs in any image."""
    machine = platform.machine().replace("arm64", "aarch64")

    def fill(draft: Path) -> None:
        env = index_variables(settings) | proxy_variables(settings)
        kit.install_static(f"uv=={version}" if version else "uv", machine, draft / "package", env)
        (draft / _NAME / "uv").mkdir(parents=True)
        for name in ("uv", "uvx"):
            with suppress(FileNotFoundError):  # The first versions had no uvx.
                (draft / "package/bin" / name).rename(draft / _NAME / "uv" / name).chmod(0o755)
        shutil.rmtree(draft / "package")

    return host.cached_folder(("uv", version, machine), fill)


class _Downloader:
    """Fetches one verifier's downloads in a sandbox, and leaves them in the folder `draft`."""

    def __init__(self, downloads: Downloads, settings: SandboxSettings, draft: Path) -> None:
        self._downloads = downloads
        self._settings = settings
        self._draft = draft
        self._departures: list[str] = []
        self._pythons: dict[str, str] = {}
        """The interpreter for each version of Python that was asked for."""
        self._replaced: dict[str, str] = {}
        """The entries of `_pythons` whose interpreter has another version."""
        self._env = {"DEBIAN_FRONTEND": "noninteractive", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        self._uv_version = downloads.uv or ""

    async def run(self, sandbox: Sandbox, container: Container, tests: Sequence[Path]) -> None:
        self._sandbox = sandbox
        self._seconds = container.build_seconds
        await setup.start_container(sandbox, container)
        for folder in (*tests, _stand_ins_folder()):
            await setup.upload(sandbox, folder, "/tests", scripts=True)
        await self._exec_or_fail(f"mkdir -p {_LAYER}/{{debs/partial,simple,unpinned,wheels}}", "its folders")
        if self._downloads.uv is not None or any(request.uses_uv for request in self._downloads.wheels):
            await self._install_uv()
        await self._fetch_debs()
        for request in self._downloads.wheels:
            await self._fetch_wheels(request)
        await self._store_layer()

    async def _exec(self, command: str) -> Result:
        return await self._sandbox.exec(command, timeout=self._seconds, env=self._env, user="root")

    async def _exec_or_fail(self, command: str, what: str) -> None:
        """Run a command, and raise BuildError if it fails. `what` names the thing that it prepares."""
        result = await self._exec(command)
        if result.exit_code:
            raise self._failure(what, result)

    def _failure(self, what: str, result: Result) -> BuildError:
        output = result.output
        if fatal := fatal_line(output):  # The error may go on for several lines after this one.
            ending = output[max(output.rfind(fatal), 0) :]
        else:
            ending = output[-_MAX_REASON_CHARACTERS:]
        reason = " ".join(ending.split())[:_MAX_REASON_CHARACTERS]
        if result.timed_out:
            reason = f"not done after {self._seconds:g} s"
        return BuildError(f"--offline-verifiers could not prepare {what} for the verifier: {reason}")

    async def _install_uv(self) -> None:
        """Put the version of uv that the script asks for into the sandbox, or else the newest."""
        try:
            folder = _uv_folder(self._uv_version, self._settings)
        except InputError:
            if not self._uv_version:
                raise
            folder = _uv_folder("", self._settings)
            self._departures.append(f"a verifier asks for uv {self._uv_version}, and ran a newer one")
            self._uv_version = ""
        await setup.upload(self._sandbox, folder, "/tests")
        if certificates := get_default_verify_paths().cafile:  # A private index may need them.
            await self._sandbox.write(_HOST_CERTIFICATES, Path(certificates).read_bytes())
            self._env["SSL_CERT_FILE"] = self._sandbox.env.get("SSL_CERT_FILE", _HOST_CERTIFICATES)

    async def _fetch_debs(self) -> None:
        """Download apt's packages. They are also installed, since building a wheel may need them."""
        if (await self._exec("[ -s /var/lib/dpkg/status ]")).exit_code:
            return  # The image has no apt, which the script would find with a network too.
        update = None
        for words in self._downloads.apt:
            offline_try = await self._exec(f"{_LAYER}/bin/apt-get install --simulate {shlex.join(words)}")
            if not offline_try.exit_code:
                continue  # The image has all these packages.
            update = update or await self._exec("apt-get update")
            result = await self._install_debs(words)
            if result.exit_code and _APT_FETCH_FAILED.search(update.output):
                raise self._failure("apt's lists", update)
            pinned = [word for word in words if "=" in word]
            if result.exit_code and pinned:  # apt may no longer have those versions.
                result = await self._install_debs([word.partition("=")[0] for word in words])
                self._departures.append(f"a verifier asks apt for {' '.join(pinned)}, and got other versions")
                for word in pinned:
                    await self._sandbox.write(f"{_LAYER}/unpinned/{word.partition('=')[0]}", b"")
            if result.exit_code:
                raise self._failure(f"`apt-get install {' '.join(words)}`", result)
        await self._exec_or_fail(_LIST_DEBS, "the list of apt's packages")

    async def _install_debs(self, words: Sequence[str]) -> Result:
        keep = f"-o Dir::Cache::archives={_LAYER}/debs -o APT::Keep-Downloaded-Packages=true"
        return await self._exec(f"apt-get install --yes {keep} {shlex.join(words)}")

    async def _fetch_wheels(self, request: WheelRequest) -> None:
        """Download or build the wheels for one request, with the Python that will install them."""
        pip = f"{shlex.quote(request.python)} -m pip"
        if request.uses_uv:
            python = shlex.quote(await self._python_for(request.python))
            pip = f"{_LAYER}/uv/uv tool run --no-config --python {python} pip"
        if not request.arguments:
            return
        what = f"`{' '.join(request.arguments)}`"
        for option, path in pairwise(request.arguments):
            if option in ("-r", "-c"):
                with suppress(OSError):
                    if _URL_IN_REQUIREMENTS.search(await self._sandbox.read(path)):
                        raise InputError(
                            f"--offline-verifiers cannot prepare {what}, since {path} holds a URL"
                        )
        result = await self._exec(f"{pip} wheel --wheel-dir={_LAYER}/wheels {shlex.join(request.arguments)}")
        if result.exit_code and not request.optional:
            raise self._failure(what, result)

    async def _python_for(self, version: str) -> str:
        """Return the interpreter that uv will use: the image's, a downloaded one, or else a replacement."""
        if version not in self._pythons:
            python = await self._find_python(version) or await self._download_python(version)
            self._pythons[version] = python or await self._replace_python(version)
        return self._pythons[version]

    async def _find_python(self, version: str) -> str:
        """Return the path of an installed Python of this version, or an empty string."""
        request = shlex.quote(version) if version else ""
        return await self._printed_by(f"{_LAYER}/uv/uv python find --system {request}")

    async def _printed_by(self, command: str) -> str:
        """Return the line that a command prints, apart from warnings such as bash's about the locale."""
        result = await self._exec(f'echo "printed: $({command} 2>/dev/null)"')
        line = re.search(r"^printed: (.*)", result.output, re.M)
        return line[1] if line else ""

    async def _download_python(self, version: str) -> str:
        """Have uv download a Python into the layer. Return its path, or an empty string if that fails."""
        if not (self._settings.pull or self._settings.python_mirror):
            return ""
        folder = f"{_LAYER}/python"
        request = shlex.quote(version) if version else ""
        if (await self._exec(f"{_LAYER}/uv/uv python install --install-dir={folder} {request}")).exit_code:
            return ""
        self._env["UV_PYTHON_INSTALL_DIR"] = folder
        return await self._find_python(version)

    async def _replace_python(self, version: str) -> str:
        """Choose any Python of the image in place of a version that cannot be had."""
        # Only the uv of the layer can be told of a replacement.
        python = await self._find_python("any") if version and self._downloads.uv is not None else ""
        if not python:
            raise BuildError(
                f"--offline-verifiers found no Python {version or 'at all'} in the image, and could not "
                "download one for the verifier; allow pulling, or set sandbox.python_mirror"
            )
        found = await self._printed_by(f"{shlex.quote(python)} --version")
        self._departures.append(f"a verifier asks for Python {version}, and ran on the image's {found}")
        self._replaced[version] = python
        return python

    async def _store_layer(self) -> None:
        """Copy the layer out of the sandbox, without the parts that all layers share."""
        await self._exec_or_fail(f"cd {_LAYER} && rm -rf bin uv *.sh python/.cache", "its folders")
        try:
            with archives.scratch_file() as raw:
                await self._sandbox.get(_LAYER, raw)
                safe, _ = archives.sanitize(raw, _NAME)
                with safe:
                    archives.unpack(safe, self._draft / "files")
        except OSError as error:
            limit = f"{archives.MAX_BYTES >> 30} GiB"
            raise BuildError(
                f"the verifier's downloads, at most {limit}, were not stored: {error}"
            ) from error
        layer = self._draft / "files" / _NAME
        _write_index(layer)
        (layer / "pythons").unlink(missing_ok=True)
        (layer / "pythons").write_text("".join(f"{path} {name}\n" for name, path in self._replaced.items()))
        info = _LayerInfo(uv=self._uv_version, departures=tuple(self._departures))
        (self._draft / "facts.json").write_text(info.model_dump_json())


def _write_index(layer: Path) -> None:
    """List the wheels as a package index does, with a page of links for each project."""
    for wheel in sorted(layer.glob("wheels/*.whl")):
        page = layer / "simple" / canonicalize_name(wheel.name.partition("-")[0]) / "index.html"
        page.parent.mkdir(exist_ok=True)
        with page.open("a") as file:
            file.write(f'<a href="../../wheels/{wheel.name}">{wheel.name}</a>\n')
