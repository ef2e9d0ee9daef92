"""Outside agents: a program in the task's sandbox, whose requests the rollout's model answers.

The program calls what it takes for an OpenAI server. The environment hands each request out as a result's
`request`, and `models/endpoint.py` answers it. So the program's turns are recorded like those of any agent.

The program is the user's `agent.command` or a preset, which is a script in `programs/` that runs
mini-swe-agent or smolagents. It runs on a kit, which is a Python with its packages that is mounted into the
sandbox.
"""

import asyncio
import base64
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shellcamp.agents.spec import AgentSpec
from shellcamp.agents.tools import uses_tools
from shellcamp.core import clock
from shellcamp.core.errors import InputError, LimitReached, ProgramError
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Result
from shellcamp.environments.program.agent_program import PROGRAM
from shellcamp.models.endpoint import MODEL_NAME, answer
from shellcamp.models.recorder import RecordingModel
from shellcamp.recipe import AgentSettings
from shellcamp.sandbox.images.kit import Kit

logger = logging.getLogger(__name__)
MAX_FILES_BYTES = 8 << 20
_PRESETS = {
    "mini-swe-agent": (
        "mini-swe-agent==2.4.*",
        "minisweagent.agents.default, minisweagent.models.litellm_model",
    ),
    "smolagents": ("smolagents[openai]==1.26.*", "smolagents"),
}
"""Each preset's requirement, and the modules that take its start-up time. Its script is in programs/."""
_WARM_UP = "import os; os.environ['LITELLM_LOCAL_MODEL_COST_MAP'] = 'True'; import {}, openai.resources.chat"
_HINT = "check that it sends its requests to $OPENAI_BASE_URL"
_START_SECONDS = 600
_GAVE_UP = 65
"""The exit code with which a preset tells of too many format errors."""


def kit_for(settings: AgentSettings) -> Kit:
    """Describe the Python that the program gets in the sandbox: an interpreter of the host, or packages."""
    if settings.python and settings.packages:
        raise InputError("agent.python and agent.packages are both set; keep one of them")
    if settings.name not in _PRESETS:
        return Kit(settings.python, settings.packages)
    requirement, modules = _PRESETS[settings.name]
    if settings.python:
        return Kit(settings.python, warm_up=_WARM_UP.format(modules))
    return Kit(packages=settings.packages or (requirement,))


def _walk(path: Path, name: str) -> Iterator[tuple[str, Path]]:
    """Yield a file, or the files below a folder, each with its relative path in the sandbox."""
    if not path.is_dir():
        yield name, path
        return
    for child in sorted(path.iterdir()):
        # A link may lead out of the folder, and a hidden file may hold keys.
        if not (child.is_symlink() or child.name.startswith(".") or child.name == "__pycache__"):
            yield from _walk(child, f"{name}/{child.name}")


def _read_files(names: Sequence[str]) -> dict[str, tuple[int, str]]:
    """Read the entries of `agent.files`. Return each file's mode and its content in base64, by its path."""
    files = {}
    room = MAX_FILES_BYTES
    for given in names:
        top = Path(os.path.abspath(os.path.expanduser(given)))
        try:
            for name, path in _walk(top, top.name):
                if not path.is_file():
                    raise InputError(f"agent.files: {path} is no file or folder; check the path")
                if name in files:
                    raise InputError(f"agent.files: {name} comes twice; rename one")
                room -= path.stat().st_size
                if room < 0:
                    most = f"{MAX_FILES_BYTES >> 20} MiB"
                    raise InputError(f"agent.files: {given} takes them over {most}; use agent.packages")
                mode = 0o755 if os.access(path, os.X_OK) else 0o644
                files[name] = mode, base64.b64encode(path.read_bytes()).decode()
        except OSError as error:
            raise InputError(f"agent.files: {error.filename} cannot be read ({error.strerror})") from error
    return files


def with_digest(name: str) -> str:
    """Return an entry of `agent.files` with a hash of its content.

    A run stores it in this form, so that an edited agent does not resume old results.
    """
    return f"{name}@{hashlib.sha256(repr(_read_files([name])).encode()).hexdigest()[:12]}"


class CommandAgent:
    """An `Agent` that starts a program in the sandbox, and answers its requests until it ends."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._is_preset = settings.name in _PRESETS
        self._command = settings.command
        files = list(settings.files)
        if self._is_preset:
            script = f"run_{settings.name.replace('-', '_')}.py"
            files.append(str(Path(__file__).with_name("programs") / script))
            self._command = f'exec python -I "$SHELLCAMP_FILES/{script}"'
        elif not settings.command.strip():
            raise InputError(
                "the agent 'command' needs a program; pass --set agent.command='PROGRAM ARGUMENTS'"
            )
        self._kit = kit_for(settings)
        self._files = _read_files(files)
        self._warned = False

    def _variables(self, model: Model) -> dict[str, str]:
        """Return the program's environment variables. The environment adds the endpoint's URL."""
        env = {"OPENAI_API_KEY": "none", "OPENAI_MODEL": MODEL_NAME, "OPENAI_MODEL_NAME": MODEL_NAME}
        if not self._is_preset:
            return env | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}  # Importing litellm would go online.
        options = self._settings.model_dump(include={"command_timeout", "max_format_errors", "max_output"})
        options |= {"tools": uses_tools(self._settings, model.native_tools), "gave_up": _GAVE_UP}
        return env | {"SHELLCAMP_OPTIONS": json.dumps(options)}

    async def _start(self, environment: Environment, model: RecordingModel) -> Result:
        """Start the program, and wait for its first request or its end."""
        order = {
            "command": self._command,
            "kit": self._kit,
            "files": self._files,
            "env": self._variables(model),
        }
        if not self._is_preset or model.turns:
            return await environment.call(PROGRAM, order)
        # Until its first request, a preset only imports modules. That time is not counted, or on a busy host
        # the agent would time out and score 0.
        with clock.stopped(), suppress(TimeoutError):
            return await asyncio.wait_for(environment.call(PROGRAM, order), _START_SECONDS)
        raise ProgramError(f"it made no request in {_START_SECONDS} s; lower the concurrency")

    async def run(self, environment: Environment, model: Model) -> str:
        assert isinstance(model, RecordingModel)
        deadline = clock.current()
        refused = ""
        try:
            result = await self._start(environment, model)
            # Requests are answered one at a time, so that those sent at once cannot overdraw a budget.
            while result.request and isinstance(result.request.arguments, dict):
                method, arguments = result.request.name, result.request.arguments
                response = await answer(model, method, arguments["path"], arguments["body"])
                if response.status != 200 and method == "POST":
                    refused = f"; a request was refused: {json.loads(response.body)['error']['message']}"
                result = await environment.call(PROGRAM, response._asdict())
        except (LimitReached, asyncio.CancelledError) as error:
            is_out_of_budget = isinstance(error, LimitReached) or (deadline and deadline.expired())
            if model.turns or not is_out_of_budget:
                raise
            model.check_not_stalled()
            reason = refused or f"; {_HINT}"
            raise ProgramError(f"its budget ran out before any reply{reason}") from error
        # A crash is an error only before the model's first reply. Later the model may have caused it, so the
        # rollout is graded.
        if not model.turns:
            self._check_unanswered(result, refused)
        if result.exit_code == _GAVE_UP and self._is_preset:
            return "format_errors"
        return "crashed" if result.exit_code else "submitted"

    def _check_unanswered(self, result: Result, refused: str) -> None:
        """Raise an error if the program failed before any reply. If it ended well, warn once.

        `refused` describes the last request that the endpoint refused, and is empty if there was none.
        """
        if result.exit_code or refused:
            said = " ".join(result.output.split())[-200:] or "no output"
            raise ProgramError(f"it ended with {result.exit_code} before any reply{refused} ({said})")
        if not self._warned:
            self._warned = True
            logger.warning("agent.command ended without asking the model, and is graded; %s", _HINT)


COMMAND = AgentSpec(
    CommandAgent,
    frozenset({"command", "files", "packages", "python"}),
    needs="sandbox",
    hands_in_answers=False,
    runs_single_commands=False,
    kit=kit_for,
)
MINI_SWE_AGENT = SMOLAGENTS = replace(
    COMMAND,
    keys=frozenset(
        {"files", "packages", "python", "format", "command_timeout", "max_format_errors", "max_output"}
    ),
)
