"""Run a Harbor task's tests and read their verdict."""

import asyncio
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from shellcamp.core.errors import SandboxError, VerifierError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Step
from shellcamp.environments.downloads import blocking_downloads
from shellcamp.sandbox.archives import pack_folders

_LOG_CHARACTERS = 16_000


@dataclass(frozen=True)
class Outcome:
    values: Mapping[str, float]
    log: str
    failed_fetches: frozenset[str]
    """The tools that could not download, if nothing was earned and no test ran."""


async def run_verifier(sandbox: Sandbox, step: Step, env: Mapping[str, str]) -> Outcome:
    """The exit code of test.sh is ignored, as in Harbor. Raises VerifierError for no verdict."""
    seconds = step.verifier.seconds or 600
    try:
        tests = await asyncio.to_thread(pack_folders, step.tests, scripts=True)
    except OSError as error:
        raise SandboxError(f"cannot read the tests: {error}") from error
    with tests:
        await sandbox.set_network(step.verifier.network)
        result, files = await sandbox.verify(tests, timeout=seconds, env=env, user=step.verifier.user)
    log = shorten_log(result.output.strip(), _LOG_CHARACTERS)
    try:
        if result.timed_out:
            raise ValueError(f"tests/test.sh ran past its {seconds:g} s")
        values = parse_rewards(files)
    except ValueError as error:
        raise VerifierError(
            f"{error}; its output:\n{shorten_log(log, 4000)}" if log else str(error)
        ) from error
    earned = any(values.values())
    return Outcome(values, log, frozenset() if earned else blocking_downloads(result.output))


def parse_rewards(files: dict[str, bytes]) -> dict[str, float]:
    """reward.json wins over reward.txt. Only finite numbers are verdicts."""
    name = next((name for name in ("reward.json", "reward.txt") if name in files), None)
    if name is None:
        raise ValueError("tests/test.sh wrote neither reward.txt nor reward.json in /logs/verifier")
    text = files[name].decode("utf-8-sig", errors="replace").strip()
    if not text:
        raise ValueError(f"{name} is empty")
    try:
        values = json.loads(text, parse_int=float) if name == "reward.json" else {"reward": float(text)}
    except (ValueError, RecursionError):
        values = None
    if not (isinstance(values, dict) and values and all(map(_finite, values.values()))):
        wanted = "a flat object of finite numbers" if name == "reward.json" else "one finite number"
        raise ValueError(f"{name} holds {text[:80]!r}, not {wanted}")
    return {key: float(value) for key, value in values.items()}


def _finite(value: object) -> bool:
    return isinstance(value, float | bool) and math.isfinite(value)
