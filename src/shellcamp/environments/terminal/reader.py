"""Read a task's folder in Harbor's format, and resolve its task.toml into containers and steps.

Harbor is a framework for agent benchmarks. A step is one instruction with its tests, and most tasks have one.
A step's two phases, the agent's and the verifier's, each have a time limit, a user and a network.
"""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import digest_parts, read_text, read_toml
from shellcamp.core.task import MAIN, PYTHON_IMAGE, Container, Limits, Network, Phase, Step, Task
from shellcamp.core.validation import explain
from shellcamp.environments.terminal.schema import EnvironmentTable, StepTable, TaskFile
from shellcamp.sandbox.images.dockerfile import images_in

_CANARY = re.compile(r"\A(?:\s*(?:<!--[^\n]*canary[^\n]*-->|#[^\n]*canary[^\n]*)[ \t]*(?:\n|\Z))+", re.I)
"""Matches the comments at the top of an instruction that hold a benchmark's canary string.

A canary is a unique string by which a benchmark's text can be found in training data.
"""
DEFAULT_VERIFIER_SECONDS = 600
"""How long a verifier may take if its task does not say."""
PARTS = (
    "task.toml",
    "instruction.md",
    "README.md",
    "environment",
    "tests",
    "solution",
    "steps",
    "trajectory.json",
)
"""The entries of a task's folder that its digest covers."""
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_ONLY_STEP = StepTable.model_construct(name="")
"""The one step of a task that lists no steps."""


def read_task(folder: Path) -> Task:
    """Read one task, or raise InputError if it is broken. One that no back end can run gets a `refusal`."""
    file = folder / "task.toml"
    folder = folder.resolve()
    config = _parse(file)
    name = config.task.name or folder.name
    task = Task(
        name=name,
        family=str(config.metadata.get("family", name)),
        digest=digest_parts(folder, PARTS),
        instruction="",
        path=folder,
        # Metadata is stored as JSON, so this round trip turns TOML's dates into text.
        metadata=json.loads(json.dumps(config.metadata, default=str)),
    )
    if unsupported := "; ".join(_unsupported_features(config, folder)):
        return task.model_copy(update={"refusal": f"{file}: {unsupported}"})
    steps = tuple(_read_step(config, table, folder) for table in config.steps or [_ONLY_STEP])
    networks = [step.agent.network for step in steps]
    networks += [step.verifier.network for step in steps if not step.separate]
    container = read_container(config.environment, folder / "environment", networks)
    _check_services(file, container, steps)
    seconds = [step.agent.seconds for step in steps if step.agent.seconds]
    all_are_limited = len(seconds) == len(steps)
    limits = {
        "agent_seconds": max(seconds) if all_are_limited else None,
        "verifier_seconds": steps[-1].verifier.seconds,
        "max_turns": config.shellcamp.max_turns,
    }
    details = {
        "instruction": steps[0].instruction,
        "limits": container.limits.model_copy(update=limits),
        "image": container.image,
        "workdir": container.workdir or "/",
        "env": container.env,
        "solution_env": config.solution.env,
        "container": container,
        "steps": steps,
        "final_step_decides": config.multi_step_reward_strategy == "final",
    }
    return task.model_copy(update=details)


def _parse(file: Path) -> TaskFile:
    try:
        return TaskFile.model_validate(read_toml(file))
    except ValidationError as error:
        raise InputError(f"{file}: {explain(error)}") from error


def _unsupported_features(config: TaskFile, folder: Path) -> Iterator[str]:
    """Yield a reason for each thing that the task asks for and that nothing here provides."""
    verifiers = [config.verifier, *(step.verifier for step in config.steps)]
    separate = [verifier.environment for verifier in verifiers if verifier.environment]
    for table in [config.environment, *separate]:
        if table.os != "linux":
            yield f"environment.os = {table.os!r} runs on no back end here; Harbor runs it on a Windows host"
        # That image shows the host's programs, which only the user may choose to give a task.
        if table.docker_image == PYTHON_IMAGE:
            yield f"docker_image = {PYTHON_IMAGE!r} is reserved; use another name, and map it with --image"
        if table.tpu is not None:
            yield "environment.tpu runs on no back end here; Harbor runs it on GKE"
    if (folder / "trajectory.json").exists():
        yield "trajectory.json, a preloaded history, is read by no agent here; Harbor's agents read it"


def _build_files(context: Path) -> tuple[Path | None, Path | None]:
    """Return a folder's Dockerfile and its Compose file, each None if it has none."""
    return _first_file(context, ["Dockerfile"]), _first_file(context, _COMPOSE_FILES)


def _first_file(folder: Path, names: Sequence[str]) -> Path | None:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    return None


def read_container(
    table: EnvironmentTable, context: Path, networks: list[Network], *, upload: bool = True
) -> Container:
    """Describe the container of an `[environment]` table, whose build files are in `context`.

    `networks` are those that the agent and the verifier will switch it to. With `upload`, a `context` that
    has no build files is copied into the sandbox.
    """
    dockerfile, compose = _build_files(context)
    if not (table.docker_image or dockerfile or compose):
        raise InputError(f"{context / 'Dockerfile'}: missing; add it, or set environment.docker_image")
    memory, storage = table.sizes()
    later_networks = dict.fromkeys(network for network in networks if network != table.baseline)
    return Container(
        image=table.docker_image,
        dockerfile=dockerfile,
        bases=tuple(images_in(read_text(dockerfile))) if dockerfile else (),
        compose=compose,
        # With a build file the folder is a build context, whose result the image already holds.
        files=context if upload and context.is_dir() and not (dockerfile or compose) else None,
        build_seconds=table.build_timeout_sec,
        limits=Limits(
            network=table.baseline.mode == "public",
            cpus=table.cpus or None,
            memory_mb=memory,
            storage_mb=storage,
            gpus=table.gpus,
            gpu_types=table.gpu_types,
        ),
        network=table.baseline,
        later_networks=tuple(later_networks),
        workdir=posixpath.normpath(posixpath.join("/", table.workdir)) if table.workdir else None,
        env=table.env,
        healthcheck=table.healthcheck,
    )


def _read_step(config: TaskFile, table: StepTable, root: Path) -> Step:
    """Resolve one step.

    Where its `table` and its folder say nothing, the task's `config` and its folder `root` apply.
    """
    folder = root / "steps" / table.name if table.name else root
    agent, verifier = config.agent, config.verifier
    extension = config.shellcamp
    separate, image_has_tests = _separate_verifier(config, table, root, folder)
    test_folders = [] if image_has_tests else list(dict.fromkeys([root / "tests", folder / "tests"]))
    has_test_script = any((tests / "test.sh").is_file() for tests in test_folders)
    if not (image_has_tests or extension.references or has_test_script):
        raise InputError(f"{folder / 'tests/test.sh'}: missing; every task needs this file")
    baseline = config.environment.baseline
    verifier_baseline = separate.network if separate else baseline
    return Step(
        name=table.name,
        instruction=_read_instruction(folder / "instruction.md") + _skills_and_servers(config.environment),
        agent=Phase(
            seconds=table.agent.timeout_sec or agent.timeout_sec,
            user=table.agent.user or agent.user,
            network=table.agent.network or agent.network or baseline,
        ),
        verifier=Phase(
            seconds=table.verifier.timeout_sec or verifier.timeout_sec or DEFAULT_VERIFIER_SECONDS,
            user=table.verifier.user or verifier.user,
            network=table.verifier.network or verifier.network or verifier_baseline,
            env=verifier.env | table.verifier.env,
        ),
        tests=tuple(tests for tests in test_folders if tests.is_dir()),
        solution=folder / "solution" if (folder / "solution").is_dir() else root / "solution",
        files=folder / "workdir" if table.name and (folder / "workdir").is_dir() else None,
        healthcheck=table.healthcheck,
        collect=tuple(entry.hook() for entry in (*verifier.collect, *table.verifier.collect)),
        artifacts=(*config.artifacts, *table.artifacts),
        separate=separate,
        min_reward=table.min_reward if isinstance(table.min_reward, dict) else {"reward": table.min_reward},
        setup=extension.setup,
        shell_setup=extension.shell_setup,
        answer=extension.answer,
        references=extension.references,
    )


def _separate_verifier(
    config: TaskFile, table: StepTable, root: Path, folder: Path
) -> tuple[Container | None, bool]:
    """Return the container of a step's separate verifier, if it has one, and whether that holds the tests.

    The verifier has an image of its own, with the tests in it, if its table names one or a folder `tests` has
    build files. The step's choice wins over the task's. Otherwise it uses the agent's image.

    `table` and `folder` are the step's own. `config` and `root` are those of the whole task.
    """
    if (table.verifier.mode or config.verifier.mode) != "separate":
        return None, False
    settings = table.verifier.environment or config.verifier.environment or config.environment
    image = config.environment.docker_image
    context = root / "environment"
    image_has_tests = False
    for own_table, base in ((config.verifier.environment, root), (table.verifier.environment, folder)):
        own_image = own_table.docker_image if own_table else ""
        # The only step of a task has the task's own folder, whose build files must not count twice.
        already_counted = base == root and image_has_tests
        if own_image or (any(_build_files(base / "tests")) and not already_counted):
            image = own_image
            context = base / "tests"
            image_has_tests = True
    network = table.verifier.network or config.verifier.network
    # The health check in `[environment]` is meant for the agent's sandbox.
    healthcheck = None if settings is config.environment else settings.healthcheck
    settings = settings.model_copy(update={"docker_image": image, "healthcheck": healthcheck})
    container = read_container(settings, context, [network] if network else [], upload=not image_has_tests)
    return container, image_has_tests


def _read_instruction(file: Path) -> str:
    if not file.is_file():
        raise InputError(f"{file}: missing; every task needs this file")
    instruction = _CANARY.sub("", read_text(file)).strip()
    if not instruction:
        raise InputError(f"{file}: empty; write what the agent should do")
    return instruction


def _skills_and_servers(table: EnvironmentTable) -> str:
    """Write where the task's skills and MCP servers are, so that an agent with only a shell can use them."""
    lines = []
    if table.skills_dir:
        lines.append(f"Skills for this task are in {table.skills_dir}.")
    for server in table.mcp_servers:
        place = server.url or shlex.join([server.command, *server.args])
        lines.append(f"The MCP server {server.name} ({server.transport}) is at: {place}")
    return "".join(f"\n\n{line}" for line in lines)


def _check_services(file: Path, container: Container, steps: tuple[Step, ...]) -> None:
    """Raise InputError if a hook or an artifact names a service, and the task has no Compose file."""
    services: set[str] = set()
    for step in steps:
        services |= {hook.service for hook in step.collect}
        services |= {artifact.service for artifact in step.artifacts}
    others = sorted(services - {MAIN})
    if others and not container.compose:
        raise InputError(f"{file}: service = {others[0]!r}, but the task has no docker-compose.yaml")
