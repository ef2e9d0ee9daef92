"""The worker's operations on Harbor's environments: check, start, use and delete.

A `kind` is one of Harbor's environment types, or `module:Class`. A `name` is that of one running environment,
and a `plan` is what `harbor/provider.py` has put together to make one from.
"""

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

from .serve import SECRETS, RefusedInput, describe

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8
_GRACE_SECONDS = 30
_STOP_SECONDS = 300
_environments: dict[str, Any] = {}
_start_tasks: dict[str, asyncio.Task[None]] = {}
_stop_tasks: dict[str, asyncio.Task[None]] = {}


def _environment_class(kind: str) -> Any:
    if ":" in kind:
        return EnvironmentFactory.get_environment_class(import_path=kind)
    return EnvironmentFactory.get_environment_class(EnvironmentType(kind))


def _network_policy(network: dict[str, Any]) -> Any:
    return NetworkPolicy(network_mode=network["mode"], allowed_hosts=network["hosts"])


def _make_environment(name: str, folder: str, plan: dict[str, Any]) -> Any:
    paths = TrialPaths(trial_dir=Path(folder))
    paths.mkdir()
    first_policy, *later_policies = map(_network_policy, plan["networks"])
    return _environment_class(plan["kind"])(
        environment_dir=Path(plan["context"]),
        environment_name=plan["name"],
        session_id=name,
        trial_paths=paths,
        task_env_config=EnvironmentConfig(**plan["config"]),
        network_policy=first_policy,
        phase_network_policies=later_policies,
        **plan["options"],
    )


async def kinds() -> list[str]:
    """List the environment types that this version of Harbor has."""
    return sorted(kind.value for kind in EnvironmentType)


async def preflight(
    kind: str, options: dict[str, Any], secrets: list[str], variables: dict[str, str], cwd: str
) -> None:
    """Have a type check its options, its SDK and its credentials, and note the secrets to keep out of errors.

    The run's variables and directory are taken over first, as they may have changed since the worker began.
    """
    os.environ.update(variables)
    os.chdir(cwd)
    if ":" in kind and cwd not in sys.path:
        sys.path.append(cwd)
    secrets += [value for name, value in variables.items() if _SECRET_NAME.search(name)]
    SECRETS.update(secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH)
    try:
        _environment_class(kind).preflight(kwargs=options)
    except (Exception, SystemExit) as error:
        raise RefusedInput(str(error)) from error


async def check(folder: str, plan: dict[str, Any]) -> list[str]:
    """Refuse a plan that its type cannot enforce, and return the names of the resource limits that it does.

    Harbor's constructors do most of the refusing, so this makes an environment, but does not start it.
    """
    try:
        environment = await asyncio.to_thread(_make_environment, "shellcamp-check", folder, plan)
    except Exception as error:
        raise RefusedInput(str(error)) from error
    # Harbor would give every phase the widest of the networks.
    if len(plan["networks"]) > 1 and not environment.capabilities.dynamic_network_policy:
        raise RefusedInput("it cannot change network_mode between phases")
    capabilities = environment.resource_capabilities()
    flags = {"cpus": "cpu_limit", "memory_mb": "memory_limit"}
    return [limit for limit, flag in flags.items() if getattr(capabilities, flag, False)]


async def start(name: str, folder: str, plan: dict[str, Any]) -> None:
    """Start an environment. `stop` can delete it from now on, even if this start fails or hangs."""
    environment = _make_environment(name, folder, plan)
    _start_tasks[name] = asyncio.create_task(environment.start(force_build=False))
    _environments[name] = environment
    await _start_tasks[name]


async def run(name: str, script: str, cwd: str | None, user: str | None, seconds: int) -> tuple[int, str]:
    """Run a script, and return its exit code and its output.

    The script travels in a variable, so that an agent's `pgrep -f` does not match it.
    """
    result = await asyncio.wait_for(
        _environments[name].exec(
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
    """Copy a file from this machine into an environment."""
    await asyncio.wait_for(_environments[name].upload_file(Path(source), target), seconds)


async def download(name: str, source: str, target: str, seconds: int) -> None:
    """Copy a file from an environment to this machine."""
    await asyncio.wait_for(_environments[name].download_file(source, Path(target)), seconds)


async def set_network(name: str, network: dict[str, Any], seconds: int) -> None:
    """Change what an environment's network may reach."""
    await asyncio.wait_for(_environments[name].set_network_policy(_network_policy(network)), seconds)


async def stop(name: str) -> None:
    """Delete an environment. If that has begun already, wait for it to finish."""
    if name in _environments:
        _stop_tasks[name] = asyncio.create_task(_delete(_environments.pop(name), _start_tasks.pop(name)))
        _stop_tasks[name].add_done_callback(lambda _: _stop_tasks.pop(name))
    if name in _stop_tasks:
        await _stop_tasks[name]


async def stop_all() -> None:
    """Delete every environment, and go on if some of the deletions fail."""
    await asyncio.gather(*map(stop, [*_environments, *_stop_tasks]), return_exceptions=True)


async def _delete(environment: Any, start_task: asyncio.Task[None]) -> None:
    """Let an environment's start come to an end, and then delete the environment, with one retry."""
    # A start that is cut short may have made a sandbox that Harbor has no handle on yet.
    await asyncio.wait([start_task], timeout=_GRACE_SECONDS)
    start_task.cancel()
    await asyncio.wait([start_task], timeout=_GRACE_SECONDS)
    try:
        await asyncio.wait_for(environment.stop(delete=True), _STOP_SECONDS)
    except Exception as error:
        print(describe(error), file=sys.stderr)
        await asyncio.wait_for(environment.stop(delete=True), _STOP_SECONDS)
    finally:
        shutil.rmtree(environment.trial_paths.trial_dir, ignore_errors=True)
