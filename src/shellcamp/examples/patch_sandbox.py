"""Run a model's version of an example in a sandbox. Its dependencies are installed there too."""

import asyncio
import os
import posixpath
import shlex
import shutil
import sysconfig
import time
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
from shellcamp.examples.header import Header, read_header
from shellcamp.examples.running import header_or_none
from shellcamp.recipe import Recipe, SandboxSettings
from shellcamp.runs.recipes import load_recipe
from shellcamp.sandbox import archives
from shellcamp.sandbox.backend import Backend
from shellcamp.sandbox.images.python import PREFIX

MEMORY_MB = 8192
_WORK, _SHOWN, _ADDED = "/work", "/opt/shellcamp-examples", "/opt/added"
_PYTHON = f"{PREFIX}/bin/python3"
_PUBLIC = Network(mode="public")


class PatchSandbox:
    def __init__(self, settings: SandboxSettings, folder: Path, order: RoundSettings, scratch: Path) -> None:
        self._backend, self._folder, self._order, self._scratch = Backend(settings), folder, order, scratch
        if self._backend.name.startswith("harbor:"):
            raise InputError(f"--sandbox {settings.backend}: cannot show this Python; use native or docker")
        self._allowed = {name: os.environ[name] for name in settings.allow_env if name in os.environ}
        container = Container(image=PYTHON_IMAGE, workdir=_WORK, limits=Limits(memory_mb=MEMORY_MB))
        online = container.model_copy(update={"later_networks": (_PUBLIC,)})
        self._offline = "; ".join(self._backend.refusals(online, ()))
        self._container = container if self._offline else online

    async def run(self, example: ExampleFile, text: str) -> Result:
        """`text` takes the example's place. Only the user's own version says what the sandbox is shown."""
        order, inside = self._order, Path(_WORK) / example.path.relative_to(self._folder)
        seconds = order.seconds(header_or_none(example))
        with copies.empty(self._scratch) as scratch:
            copies.copy(self._folder, scratch, scratch, private=False)
            copies.put(file := scratch / inside.relative_to(_WORK), text)
            try:
                header = read_header(text)
                argv = self._command(replace(example, text=text), header, file, str(inside))
            except InputError as error:
                return Result(output=f"error: {str(error).replace(f'{file}: ', '')}\n", exit_code=2)
            spec = await asyncio.to_thread(self._backend.prepare, self._container)
            sandbox = self._backend.make(spec.with_mounts(self._shown(example)))
            try:
                await sandbox.start()
                with archives.pack_folders([scratch]) as archive:
                    await sandbox.put(archive, _WORK)
                return await self._play(sandbox, header, argv, str(inside.parent), seconds)
            finally:
                await sandbox.close()

    def _command(self, example: ExampleFile, header: Header, file: Path, inside: str) -> list[str]:
        if example.kind != "recipe":
            return commands.script_command(example, header, self._order, _PYTHON, inside)
        recipe = load_recipe(file, commands.given_keys(self._order))  # As data: it imports nothing.
        found = commands.found_elsewhere(recipe, example.path.parent)
        return commands.recipe_command(recipe, self._order, found, _PYTHON, inside, "/tmp/run")

    def _shown(self, example: ExampleFile) -> dict[str, str]:
        """Read-only: the installed packages, an installer, the workload and what the original names."""
        shown = {f"{_SHOWN}/{number}": path for number, path in enumerate(packages.sites())}
        shown[f"{_SHOWN}/own/shellcamp"] = str(packages.PACKAGE)
        if uv := shutil.which("uv"):
            shown[f"{_SHOWN}/uv"] = os.path.realpath(uv)
        elif wheel := next(Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl"), None):
            shown[f"{_SHOWN}/pip.whl"] = str(wheel)
        urls = [urlsplit(each.url) for each in header_or_none(example).requirements if each.url]
        named = [*self._order.workload.values(), *(unquote(u.path) for u in urls if u.scheme == "file")]
        if recipe := self._recipe(example):
            named += (
                commands.paths_in(recipe) | commands.found_elsewhere(recipe, example.path.parent)
            ).values()
        home = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface")
        for name in named:
            model = f"models--{name.replace('/', '--')}"
            if os.path.isabs(name) and os.path.exists(name):
                shown[name] = os.path.realpath(name)
            elif os.path.isdir(cached := Path(os.environ.get("HF_HUB_CACHE") or home / "hub", model)):
                shown[f"{_SHOWN}/hub/{model}"] = str(cached.resolve())
        return shown

    def _recipe(self, example: ExampleFile) -> Recipe | None:
        try:
            keys = commands.given_keys(self._order)
            return load_recipe(example.path, keys) if example.kind == "recipe" else None
        except InputError:
            return None

    async def _play(
        self, sandbox: Sandbox, header: Header, argv: list[str], cwd: str, seconds: float
    ) -> Result:
        sites = [f"{_SHOWN}/{number}" for number in range(len(packages.sites()))]
        env = self._allowed | self._order.env | {"HF_HUB_CACHE": f"{_SHOWN}/hub", "HF_HUB_OFFLINE": "1"}
        env["PYTHONPATH"] = ":".join([_ADDED, f"{_SHOWN}/own", *sites, f"{_SHOWN}/pip.whl"])
        env["PATH"] = f"{_ADDED}/bin:{sandbox.env['PATH']}"
        start = f'#!/bin/sh\nexec {_PYTHON} -P -m shellcamp "$@"\n'
        await sandbox.write(posixpath.join(PREFIX, "bin/shellcamp"), start.encode(), 0o755)
        deadline, said = time.monotonic() + seconds, ""

        async def call(words: list[str]) -> Result:
            command = f"cd {shlex.quote(cwd)} && {shlex.join(words)}"
            return await sandbox.exec(command, timeout=max(deadline - time.monotonic(), 0.01), env=env)

        if not packages.fits_this_python(header):
            said = f"note: it asks for Python {header.python}, and the sandbox only has shellcamp's\n"
        if not all(packages.is_installed(each, header) for each in header.requirements):
            uv = [f"{_SHOWN}/uv", "pip", "install", f"--python={_PYTHON}"]
            install = uv if shutil.which("uv") else [_PYTHON, "-m", "pip", "install", "--no-input"]
            install, wanted = [*install, f"--target={_ADDED}"], packages.pip_arguments(header)
            result = await call([*install, *["--no-index"] * ("--no-index" not in wanted), *wanted])
            if result.exit_code and not result.timed_out and "--no-index" not in wanted:
                said += await self._connect(sandbox)
                result = await call([*install, *wanted])
                await sandbox.set_network(Network())
            said += result.output
            if result.exit_code:
                return result.model_copy(
                    update={"output": f"{said}\nits dependencies could not be installed\n"}
                )
        if "base_url" in self._order.workload:
            said += await self._connect(sandbox)
        result = await call(argv)
        return result.model_copy(update={"output": said + result.output})

    async def _connect(self, sandbox: Sandbox) -> str:
        if self._offline:
            return f"note: the sandbox has no network: {self._offline}\n"
        await sandbox.set_network(_PUBLIC)
        return ""
