"""The native sandbox as an environment for Harbor: `harbor run --env shellcamp.bridges.harbor_env:Native`.

Only Harbor imports this module. Harbor drives the trial, so the grader is guarded only as Harbor guards it.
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
    """Its options are `--ek images=NAME=REF,NAME=REF` and `--ek pull=false`."""

    def __init__(self, *arguments: Any, images: str = "", pull: bool | None = None, **options: Any) -> None:
        pairs = [each.partition("=")[::2] for each in images.split(",") if each]
        if not all(map(all, pairs)):
            raise InputError(f"--ek images={images}: write it as NAME=REF, with commas between several")
        given = {"backend": "native", "images": dict(pairs)} | ({} if pull is None else {"pull": pull})
        self._backend = Backend(SandboxSettings.model_validate(given))
        self._sandbox: NativeSandbox | None = None
        super().__init__(*arguments, **options)

    @staticmethod
    def type() -> str:
        return "shellcamp"

    @property
    def capabilities(self) -> Any:
        return EnvironmentCapabilities(disable_internet=True, dynamic_network_policy=True, gpus=True)

    @classmethod
    def resource_capabilities(cls) -> Any:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        settings = self.task_env_config.model_dump(mode="json", exclude_none=True, exclude={"healthcheck"})
        settings |= {
            "cpus": self._effective_cpus,
            "memory_mb": self._effective_memory_mb,
            "env": self._startup_env(),
        }
        table = EnvironmentTable.model_validate(
            settings | {"allowed_hosts": (), "network_mode": "no-network"}
        )
        self._container = read_container(table, Path(self.environment_dir), [], upload=False)
        if reasons := self._backend.refusals(self._container, ()):
            raise InputError("; ".join(reasons).replace("--sandbox", "--env"))

    @property
    def _live(self) -> NativeSandbox:
        if self._sandbox is None:
            raise RuntimeError("the sandbox is not running")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        changes: dict[str, Any] = {"network": Network(mode=self.network_policy.network_mode.value)}
        changes["later_networks"] = (Network(mode="public"),)  # Harbor may open it in any phase.
        changes |= {"image": ""} if force_build and self._container.dockerfile else {}
        spec = await asyncio.to_thread(self._backend.prepare, self._container.model_copy(update=changes))
        check_hidden(Path(self.environment_dir).resolve(), spec.image)
        self._sandbox = NativeSandbox(spec, guarded=False)
        await self._sandbox.start()
        for warning in self._sandbox.warnings:
            self.logger.warning(warning)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await sandbox.close()

    async def _apply_network_policy(self, network_policy: Any) -> None:
        await self._live.set_network(Network(mode=network_policy.network_mode.value))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        user = self._resolve_user(user)
        result = await self._live.exec(
            f"cd -- {shlex.quote(cwd)} || exit; {command}" if cwd else command,
            timeout=timeout_sec or None,
            env=self._merge_env(env),
            user=None if user is None else str(user),
        )
        if result.timed_out:
            raise RuntimeError(f"the command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=result.output, stderr=None, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source = Path(source_path)
        await self._live.write(target_path, source.read_bytes(), source.stat().st_mode & 0o777)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with archives.pack_folders([Path(source_dir)]) as archive:
            await self._live.put(archive, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        target = Path(target_path)
        with archives.scratch_file() as raw:
            await self._live.get(posixpath.normpath(source_path), raw)
            with archives.sanitize(raw, target.name)[0] as safe:
                archives.unpack(safe, target.parent)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)
