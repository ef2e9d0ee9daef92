"""Run a terminal task's tests and read their verdict.

The verifier is the task's tests/test.sh, which writes a reward file. That convention comes from the benchmark
framework Harbor. The witness is our code that runs beside the tests, and records evidence of cheating.
"""

import asyncio
import errno
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from shellcamp.core.errors import SandboxError, VerifierError
from shellcamp.core.logs import shorten_log
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Step
from shellcamp.environments.terminal.downloads import blocking_downloads
from shellcamp.environments.terminal.reader import DEFAULT_VERIFIER_SECONDS
from shellcamp.environments.terminal.witness.evidence import NO_EVIDENCE, WitnessEvidence, reward_file_name
from shellcamp.environments.terminal.witness.install import (
    TestFiles,
    adapt_scripts,
    pack_witness,
    witness_variables,
)
from shellcamp.sandbox.archives import pack_folders
from shellcamp.sandbox.base import disk_full_error

_LOG_CHARACTERS = 16_000
_SIGNS_OF_A_SERVICE = (
    r"localhost|127\.0\.0\.1|0\.0\.0\.0|::1|socket|\.sock\b|\bports?\b|/dev/(?:tcp|udp)|pgrep|pidof|psutil|/proc"
    r"|\b(?:ps|ss|lsof|netstat|nc|screen)\b|kill|\bpid|daemon|server|service|systemctl|supervisor|tmux|cron|fifo"
    r"|psql|psycopg|postgres|mysql|mariadb|redis|mongo|\bssh|docker|qemu|DISPLAY"
)
"""Matches what suggests, in tests or in an instruction, that the tests talk to a running process."""
_ASKS_FOR_A_SERVICE = (
    r"running|background|process(?:es)?\b|listen|watch|monitor|start|launch|\bserv|alive|\bevery\b"
)
"""Matches further such words, which count only in an instruction."""


@dataclass(frozen=True)
class VerifierResult:
    """The verdict of one run of a verifier, with its output."""

    values: Mapping[str, float]
    """The numbers in the reward file, by name. The one number of reward.txt is named `reward`."""
    log: str
    failed_fetches: frozenset[str]
    """The tools that could not download, if nothing was earned and no test ran."""
    evidence: WitnessEvidence = NO_EVIDENCE


class NoVerdict(VerifierError):
    """The verifier ran, and gave no valid reward."""

    evidence = NO_EVIDENCE
    """What the witness saw of that run."""


def _may_need_services(step: Step, tests: TestFiles) -> bool:
    """Tell whether the tests may talk to a running process. In doubt, the answer is yes."""
    if step.setup or step.healthcheck or "test.sh" not in tests.paths:
        return True
    if re.search(f"{_SIGNS_OF_A_SERVICE}|{_ASKS_FOR_A_SERVICE}", step.instruction, re.I):
        return True
    return any(re.search(_SIGNS_OF_A_SERVICE, text) for text in tests.texts.values())


def _pack(step: Step, tests: TestFiles) -> tuple[IO[bytes], IO[bytes]]:
    """Return tar archives of the tests and of the witness."""
    archive = pack_folders(step.tests, scripts=True)
    adapt_scripts(archive, tests)
    return archive, pack_witness(tests)


async def run_verifier(
    sandbox: Sandbox, step: Step, env: Mapping[str, str], tests: TestFiles
) -> VerifierResult:
    """Run the test.sh of `step` under the witness, and read its reward. Raise NoVerdict if it gives none.

    The script gets the variables in `env`. Its exit code is ignored, as in Harbor. `tests` are the task's own
    files, without the downloads that were prepared for an offline verifier.
    """
    seconds = step.verifier.seconds or DEFAULT_VERIFIER_SECONDS
    try:
        # A back end with `notes` cannot hide the tests from the agent's processes, and may pause those unless
        # the tests need them. For other back ends the search is skipped.
        services = not sandbox.notes or await asyncio.to_thread(_may_need_services, step, tests)
        archive, witness = await asyncio.to_thread(_pack, step, tests)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise disk_full_error() from error
        raise SandboxError(f"cannot read the tests: {error}") from error
    env = {**env, **witness_variables({**sandbox.env, **env}, tests)}
    with archive, witness:
        await sandbox.set_network(step.verifier.network)
        result, files = await sandbox.verify(
            archive, witness, timeout=seconds, env=env, user=step.verifier.user, services=services
        )
    evidence = WitnessEvidence(files, result.exit_code)
    log = shorten_log(result.output.strip(), _LOG_CHARACTERS)
    try:
        if result.timed_out:
            raise ValueError(f"tests/test.sh ran past its {seconds:g} s")
        values = parse_rewards(files)
    except ValueError as error:
        failure = NoVerdict(f"{error}; its output:\n{shorten_log(log, 4000)}" if log else str(error))
        failure.evidence = evidence
        raise failure from error
    earned = any(values.values())
    failed_tools = frozenset[str]() if earned else blocking_downloads(result.output)
    return VerifierResult(values, log, failed_tools, evidence)


def parse_rewards(files: dict[str, bytes]) -> dict[str, float]:
    """Read the reward file among the verifier's files. Raise ValueError unless it holds finite numbers."""
    name = reward_file_name(files)
    if not name:
        raise ValueError("tests/test.sh wrote neither reward.txt nor reward.json in /logs/verifier")
    text = files[name].decode("utf-8-sig", errors="replace").strip()
    if not text:
        raise ValueError(f"{name} is empty")
    try:
        values = json.loads(text, parse_int=float) if name == "reward.json" else {"reward": float(text)}
    except (ValueError, RecursionError):
        values = None
    if not (isinstance(values, dict) and values and all(map(_is_finite_number, values.values()))):
        wanted = "a flat object of finite numbers" if name == "reward.json" else "one finite number"
        raise ValueError(f"{name} holds {text[:80]!r}, not {wanted}")
    return {key: float(value) for key, value in values.items()}


def _is_finite_number(value: object) -> bool:
    return isinstance(value, float | bool) and math.isfinite(value)
