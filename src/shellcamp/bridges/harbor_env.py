"""The native sandbox as an environment for Harbor: `harbor run --env shellcamp.bridges.harbor_env:Native`.

Harbor is a framework for evaluating agents in containers, and calls one attempt at a task a trial. The native
sandbox is shellcamp's own, which needs no Docker.

Only Harbor imports this module. Harbor runs both the agent and the tests, so shellcamp's own protection of
the tests against tampering does not apply.
"""

import asyncio
import posixpath
import shlex
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities

from shellcamp.core.errors import InputError
from shellcamp.core.task import Network
from shellcamp.environments.terminal.reader import read_container
from shellcamp.environments.terminal.schema import EnvironmentTable
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox import archives
from shellcamp.sandbox.backend import Backend, check_hidden
from shellcamp.sandbox.native.sandbox import NativeSandbox


class Native(BaseEnvironment):  # type: ignore[misc]
    """An implementation of Harbor's `BaseEnvironment` that runs a trial in shellcamp's native sandbox.

    Its options are `--ek images=NAME=REF,NAME=REF` and `--ek pull=false`.

    `--ek` is how Harbor's command line passes a keyword argument to an environment. Each `NAME=REF` runs the
    tasks that ask for the image NAME on REF instead.
    """

    def __init__(self, *arguments: Any, images: str = "", pull: bool | None = None, **options: Any) -> None:
        settings: dict[str, Any] = {"backend": "native", "images": _parse_images(images)}
        if pull is not None:
            settings["pull"] = pull
        self._backend = Backend(SandboxSettings.model_validate(settings))
        self._sandbox: NativeSandbox | None = None
        super().__init__(*arguments, **options)

    @staticmethod
    def type() -> str:
        """Return the name by which Harbor reports this environment."""
        return "shellcamp"

    @property
    def capabilities(self) -> Any:
        """The features that a task may ask of this environment."""
        return EnvironmentCapabilities(disable_internet=True, dynamic_network_policy=True, gpus=True)

    @classmethod
    def resource_capabilities(cls) -> Any:
        """Return the kinds of resource limit that this environment accepts."""
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        """Read the task's container, and refuse it if the native sandbox cannot run it."""
        settings = self.task_env_config.model_dump(mode="json", exclude_none=True, exclude={"healthcheck"})
        settings |= {
            "cpus": self._effective_cpus,
            "memory_mb": self._effective_memory_mb,
            "env": self._startup_env(),
            # Harbor's own policy decides the network, in `start`.
            "allowed_hosts": (),
            "network_mode": "no-network",
        }
        table = EnvironmentTable.model_validate(settings)
        self._container = read_container(table, Path(self.environment_dir), [], upload=False)
        if reasons := self._backend.refusals(self._container, ()):
            raise InputError("; ".join(reasons).replace("--sandbox", "--env"))

    @property
    def _running_sandbox(self) -> NativeSandbox:
        if self._sandbox is None:
            raise RuntimeError("the sandbox is not running")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        """Start the sandbox. With `force_build`, a Dockerfile is used even if the task names an image."""
        changes: dict[str, Any] = {
            "network": Network(mode=self.network_policy.network_mode.value),
            # Harbor may open the network later, for the agent or for the verifier.
            "later_networks": (Network(mode="public"),),
        }
        if force_build and self._container.dockerfile:
            changes["image"] = ""
        spec = await asyncio.to_thread(self._backend.prepare, self._container.model_copy(update=changes))
        check_hidden(Path(self.environment_dir).resolve(), spec.image)
        self._sandbox = NativeSandbox(spec, guarded=False)
        await self._sandbox.start()
        for warning in self._sandbox.warnings:
            self.logger.warning(warning)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """Close the sandbox. Nothing of it is kept, whatever `delete` says."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await sandbox.close()

    async def _apply_network_policy(self, network_policy: Any) -> None:
        await self._running_sandbox.set_network(Network(mode=network_policy.network_mode.value))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        """Run a command, and return Harbor's `ExecResult`. All of the output is given as stdout.

        `env` adds environment variables. A command that outlasts `timeout_sec` raises RuntimeError.
        """
        user = self._resolve_user(user)
        result = await self._running_sandbox.exec(
            f"cd -- {shlex.quote(cwd)} || exit; {command}" if cwd else command,
            timeout=timeout_sec or None,
            env=self._merge_env(env),
            user=None if user is None else str(user),
        )
        if result.timed_out:
            raise RuntimeError(f"the command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=result.output, stderr=None, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Copy a file of the host into the sandbox, with its permissions."""
        source = Path(source_path)
        await self._running_sandbox.write(target_path, source.read_bytes(), source.stat().st_mode & 0o777)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Copy the contents of a folder of the host into the sandbox."""
        with archives.pack_folders([Path(source_dir)]) as archive:
            await self._running_sandbox.put(archive, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        """Copy a file or a folder to the host. Its archive is sanitized, since the agent may have made it."""
        target = Path(target_path)
        with archives.scratch_file() as raw:
            await self._running_sandbox.get(posixpath.normpath(source_path), raw)
            with archives.sanitize(raw, target.name)[0] as safe:
                archives.unpack(safe, target.parent)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Copy a folder of the sandbox to the host."""
        await self.download_file(source_dir, target_dir)


def _parse_images(option: str) -> dict[str, str]:
    """Read `NAME=REF,NAME=REF` into a table of substitutes by the name of the image."""
    images = {}
    for pair in option.split(","):
        if not pair:
            continue
        name, _, reference = pair.partition("=")
        if not (name and reference):
            raise InputError(f"--ek images={option}: write it as NAME=REF, with commas between several")
        images[name] = reference
    return images
