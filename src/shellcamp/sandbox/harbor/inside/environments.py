"""Harbor's environments, by name: check, start, use and delete."""

import asyncio
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from harbor.environments.factory import EnvironmentFactory
from harbor.models.environment_type import EnvironmentType
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from .serve import SECRETS, Refusal, describe

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.I)
_GRACE_SECONDS, _STOP_SECONDS = 30, 300
_live: dict[str, tuple[Any, asyncio.Task[None]]] = {}
_stopping: dict[str, asyncio.Task[None]] = {}


def _class(kind: str) -> Any:
    if ":" in kind:
        return EnvironmentFactory.get_environment_class(import_path=kind)
    return EnvironmentFactory.get_environment_class(EnvironmentType(kind))


def _policy(network: dict[str, Any]) -> Any:
    return NetworkPolicy(network_mode=network["mode"], allowed_hosts=network["hosts"])


def _make(name: str, folder: str, plan: dict[str, Any]) -> Any:
    paths = TrialPaths(trial_dir=Path(folder))
    paths.mkdir()
    first, *later = map(_policy, plan["networks"])
    return _class(plan["kind"])(
        environment_dir=Path(plan["context"]),
        environment_name=plan["name"],
        session_id=name,
        trial_paths=paths,
        task_env_config=EnvironmentConfig(**plan["config"]),
        network_policy=first,
        phase_network_policies=later,
        **plan["options"],
    )


async def kinds() -> list[str]:
    return sorted(each.value for each in EnvironmentType)


async def preflight(
    kind: str, options: dict[str, Any], secrets: list[str], variables: dict[str, str], cwd: str
) -> None:
    """The run's variables and folder may have changed since this process began."""
    os.environ.update(variables)
    os.chdir(cwd)
    if ":" in kind and cwd not in sys.path:
        sys.path.append(cwd)
    secrets += [value for name, value in variables.items() if _SECRET_NAME.search(name)]
    SECRETS.update(each for each in secrets if len(each) >= 8)
    try:
        _class(kind).preflight(kwargs=options)
    except (Exception, SystemExit) as error:
        raise Refusal(str(error)) from error


async def check(folder: str, plan: dict[str, Any]) -> list[str]:
    """The resources that it limits. Harbor's constructors refuse what their type cannot enforce."""
    try:
        environment = await asyncio.to_thread(_make, "shellcamp-check", folder, plan)
    except Exception as error:
        raise Refusal(str(error)) from error
    # Harbor would give every phase the widest of the networks.
    if plan["networks"][1:] and not environment.capabilities.dynamic_network_policy:
        raise Refusal("it cannot change network_mode between phases")
    able = environment.resource_capabilities()
    flags = {"cpus": "cpu_limit", "memory_mb": "memory_limit"}
    return [name for name, flag in flags.items() if getattr(able, flag, False)]


async def start(name: str, folder: str, plan: dict[str, Any]) -> None:
    environment = _make(name, folder, plan)
    _live[name] = environment, asyncio.create_task(environment.start(force_build=False))
    await _live[name][1]


async def run(name: str, script: str, cwd: str | None, user: str | None, seconds: int) -> tuple[int, str]:
    """The script goes in a variable, out of sight of `pgrep -f`."""
    result = await asyncio.wait_for(
        _live[name][0].exec(
            'eval "$_RUN"',
            cwd=cwd,
            env={"_RUN": script},
            timeout_sec=seconds,
            user=int(user) if user and user.isdecimal() else user,
        ),
        seconds + _GRACE_SECONDS,
    )
    return result.return_code, f"{result.stdout or ''}\n{result.stderr or ''}"


async def upload(name: str, source: str, target: str, seconds: int) -> None:
    await asyncio.wait_for(_live[name][0].upload_file(Path(source), target), seconds)


async def download(name: str, source: str, target: str, seconds: int) -> None:
    await asyncio.wait_for(_live[name][0].download_file(source, Path(target)), seconds)


async def set_network(name: str, network: dict[str, Any], seconds: int) -> None:
    await asyncio.wait_for(_live[name][0].set_network_policy(_policy(network)), seconds)


async def _delete(environment: Any, starting: asyncio.Task[None]) -> None:
    # Cut short, a start may have made a sandbox that Harbor has no handle on yet.
    await asyncio.wait([starting], timeout=_GRACE_SECONDS)
    starting.cancel()
    await asyncio.wait([starting], timeout=_GRACE_SECONDS)
    try:
        await asyncio.wait_for(environment.stop(delete=True), _STOP_SECONDS)
    except Exception as error:
        print(describe(error), file=sys.stderr)
        await asyncio.wait_for(environment.stop(delete=True), _STOP_SECONDS)
    finally:
        shutil.rmtree(environment.trial_paths.trial_dir, ignore_errors=True)


async def stop(name: str) -> None:
    if name in _live:
        _stopping[name] = asyncio.create_task(_delete(*_live.pop(name)))
        _stopping[name].add_done_callback(lambda _: _stopping.pop(name))
    if name in _stopping:
        await _stopping[name]


async def stop_all() -> None:
    await asyncio.gather(*map(stop, [*_live, *_stopping]), return_exceptions=True)
