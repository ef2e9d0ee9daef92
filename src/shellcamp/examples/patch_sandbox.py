"""Run a model's patched version of an example, which is a script or a recipe, in a sandbox.

The sandbox gets a copy of the examples' folder without its hidden files. The host's installed packages are
mounted read-only, so the example finds shellcamp and all that it found on the host. Any further packages in
the script's header, its `# /// script` block, are installed inside the sandbox.
"""

import asyncio
import os
import posixpath
import shlex
import shutil
import sysconfig
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result
from shellcamp.core.task import PYTHON_IMAGE, Container, Limits, Network
from shellcamp.examples import commands, copies, packages
from shellcamp.examples.commands import RoundSettings
from shellcamp.examples.finding import ExampleFile
from shellcamp.examples.header import Header, read_header, read_header_or_empty
from shellcamp.recipe import SandboxSettings
from shellcamp.runs.recipes import load_variant
from shellcamp.sandbox import archives
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.images.python import PREFIX

MEMORY_MB = 8192
_WORKDIR = "/work"
_MOUNTS = "/opt/shellcamp-examples"
_INSTALL_TARGET = "/opt/added"
_PYTHON = f"{PREFIX}/bin/python3"
_PUBLIC = Network(mode="public")
_Execute = Callable[[list[str]], Awaitable[Result]]


class PatchSandbox:
    """Runs versions of a folder's examples, each in a fresh sandbox."""

    def __init__(
        self, sandbox_settings: SandboxSettings, folder: Path, settings: RoundSettings, scratch: Path
    ) -> None:
        """Prepare to run versions of the examples in `folder`, with the round's `settings`.

        `scratch` is a folder on the host, in which each copy is put together before it goes into the sandbox.
        """
        self._backend = Backend(sandbox_settings)
        if self._backend.name.startswith("harbor:"):
            raise InputError(
                f"--sandbox {sandbox_settings.backend}: cannot show this Python; use native or docker"
            )
        self._folder = folder
        self._settings = settings
        self._scratch = scratch
        self._host_env = {name: os.environ[name] for name in sandbox_settings.allow_env if name in os.environ}
        offline = Container(image=PYTHON_IMAGE, workdir=_WORKDIR, limits=Limits(memory_mb=MEMORY_MB))
        online = offline.model_copy(update={"later_networks": (_PUBLIC,)})
        self._why_offline = "; ".join(self._backend.refusals(online, ()))
        self._container = offline if self._why_offline else online

    async def run(self, example: ExampleFile, text: str) -> Result:
        """Run `text` in the place of the example's own text, and return its output and exit status.

        The mounts are chosen from the user's original, so that a model cannot gain access to a path of the
        host by naming it in `text`.
        """
        relative_path = example.path.relative_to(self._folder)
        inside = Path(_WORKDIR) / relative_path
        seconds = self._settings.seconds(read_header_or_empty(example.text))
        with copies.empty_folder(self._scratch) as scratch:
            copies.copy_folder(self._folder, scratch, scratch, with_hidden=False)
            file = scratch / relative_path
            copies.write_script(file, text)
            try:
                header = read_header(text)
                argv = self._command(replace(example, text=text), header, file, str(inside))
            except InputError as error:
                return Result(output=f"error: {str(error).replace(f'{file}: ', '')}\n", exit_code=2)
            spec = await asyncio.to_thread(self._backend.prepare, self._container)
            sandbox = self._backend.make(spec.with_mounts(self._mounts(example)))
            try:
                await sandbox.start()
                with archives.pack_folders([scratch]) as archive:
                    await sandbox.put(archive, _WORKDIR)
                return await self._install_and_run(sandbox, header, argv, str(inside.parent), seconds)
            finally:
                await sandbox.close()

    def _command(self, example: ExampleFile, header: Header, file: Path, inside: str) -> list[str]:
        """Return the command for an example, which is `file` on the host and `inside` in the sandbox."""
        if example.kind != "recipe":
            return commands.script_command(example, header, self._settings, _PYTHON, inside)
        # Loading a recipe imports nothing that it names, so none of the model's code runs on the host.
        recipe = load_variant(file, commands.recipe_overrides(self._settings))
        paths = commands.paths_from_cwd(recipe, example.path.parent)
        return commands.recipe_command(recipe, self._settings, paths, _PYTHON, inside, "/tmp/run")

    def _mounts(self, example: ExampleFile) -> dict[str, str]:
        """Return the host's paths that the sandbox may read, by their paths inside it.

        They are the installed packages, an installer, and the files and models that the original needs.
        """
        mounts = _site_mounts()
        mounts[f"{_MOUNTS}/own/shellcamp"] = str(packages.PACKAGE)
        if uv := shutil.which("uv"):
            mounts[f"{_MOUNTS}/uv"] = os.path.realpath(uv)
        elif wheels := list(Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl")):
            mounts[f"{_MOUNTS}/pip.whl"] = str(wheels[0])
        hf_home = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface")
        hub_cache = Path(os.environ.get("HF_HUB_CACHE") or hf_home / "hub")
        for name in self._named_inputs(example):
            model = f"models--{name.replace('/', '--')}"
            if os.path.isabs(name) and os.path.exists(name):
                mounts[name] = os.path.realpath(name)
            elif os.path.isdir(hub_cache / model):
                mounts[f"{_MOUNTS}/hub/{model}"] = str((hub_cache / model).resolve())
        return mounts

    def _named_inputs(self, example: ExampleFile) -> list[str]:
        """Return the values that may name a path or a model: from `--workload`, the header and the recipe."""
        names = list(self._settings.workload.values())
        for requirement in read_header_or_empty(example.text).requirements:
            url = urlsplit(requirement.url or "")
            if url.scheme == "file":
                names.append(unquote(url.path))
        if example.kind == "recipe":
            with suppress(InputError):  # The original may be broken, and then it names nothing.
                recipe = load_variant(example.path, commands.recipe_overrides(self._settings))
                paths = commands.paths_in(recipe) | commands.paths_from_cwd(recipe, example.path.parent)
                names += paths.values()
        return names

    async def _install_and_run(
        self, sandbox: Sandbox, header: Header, argv: list[str], cwd: str, seconds: float
    ) -> Result:
        """Install what the header lists and then run the example, both within one time limit."""
        env = {
            **self._host_env,
            **self._settings.env,
            "HF_HUB_CACHE": f"{_MOUNTS}/hub",
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": ":".join(
                [_INSTALL_TARGET, f"{_MOUNTS}/own", *_site_mounts(), f"{_MOUNTS}/pip.whl"]
            ),
            "PATH": f"{_INSTALL_TARGET}/bin:{sandbox.env['PATH']}",
        }
        launcher = f'#!/bin/sh\nexec {_PYTHON} -P -m shellcamp "$@"\n'
        await sandbox.write(posixpath.join(PREFIX, "bin/shellcamp"), launcher.encode(), 0o755)
        deadline = time.monotonic() + seconds

        async def execute(words: list[str]) -> Result:
            command = f"cd {shlex.quote(cwd)} && {shlex.join(words)}"
            return await sandbox.exec(command, timeout=max(deadline - time.monotonic(), 0.01), env=env)

        log = ""
        if not packages.fits_this_python(header):
            log += f"note: it asks for Python {header.python}, and the sandbox only has shellcamp's\n"
        if not packages.all_installed(header):
            result = await self._install(sandbox, header, execute)
            log += result.output
            if result.exit_code:
                return result.model_copy(
                    update={"output": f"{log}\nits dependencies could not be installed\n"}
                )
        if "base_url" in self._settings.workload:
            log += await self._go_online(sandbox)
        result = await execute(argv)
        return result.model_copy(update={"output": log + result.output})

    async def _install(self, sandbox: Sandbox, header: Header, execute: _Execute) -> Result:
        """Install a header's requirements. The network is turned on only if they cannot be had without it."""
        if shutil.which("uv"):
            install = [f"{_MOUNTS}/uv", "pip", "install", f"--python={_PYTHON}"]
        else:
            install = [_PYTHON, "-m", "pip", "install", "--no-input"]
        install.append(f"--target={_INSTALL_TARGET}")
        arguments = packages.pip_arguments(header)
        if "--no-index" in arguments:
            return await execute([*install, *arguments])
        result = await execute([*install, "--no-index", *arguments])
        if not result.exit_code or result.timed_out:
            return result
        note = await self._go_online(sandbox)
        result = await execute([*install, *arguments])
        await sandbox.set_network(Network())
        return result.model_copy(update={"output": note + result.output})

    async def _go_online(self, sandbox: Sandbox) -> str:
        """Turn the sandbox's network on. If that cannot be done here, return a note for the log."""
        if self._why_offline:
            return f"note: the sandbox has no network: {self._why_offline}\n"
        await sandbox.set_network(_PUBLIC)
        return ""


def _site_mounts() -> dict[str, str]:
    """Return this Python's folders of packages, by the paths that they have in the sandbox."""
    return {f"{_MOUNTS}/{number}": path for number, path in enumerate(packages.site_folders())}
