"""Run a Harbor task's tests and read their verdict."""

import json
import math

from shellcamp.core.errors import VerifierError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Score, Task
from shellcamp.core.text import head_and_tail

_LOG_CHARACTERS = 4000


async def run_verifier(sandbox: Sandbox, task: Task) -> list[Score]:
    """The exit code of test.sh is ignored, as in Harbor. Raises VerifierError for no verdict."""
    seconds = task.limits.verifier_seconds
    result, files = await sandbox.verify(
        "/tests/test.sh", tests=task.path / "tests", timeout=seconds, env=task.verifier_env
    )
    log = head_and_tail(result.output.strip(), _LOG_CHARACTERS)
    try:
        if result.timed_out:
            raise ValueError(f"tests/test.sh ran past its {seconds:g} s")
        values = parse_rewards(files)
    except ValueError as error:
        raise VerifierError(f"{error}; its output: {log}" if log else str(error)) from error
    return [Score(name=name, value=value, explanation=log) for name, value in values.items()]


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
    return values


def _finite(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)
