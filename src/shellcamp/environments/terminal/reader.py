"""Read one Harbor task directory."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.errors import InputError
from shellcamp.core.files import digest_parts, read_text, read_toml
from shellcamp.core.task import MAIN, PYTHON_IMAGE, Container, Limits, Network, Phase, Step, Task
from shellcamp.core.validation import explain
from shellcamp.environments.terminal.schema import EnvironmentTable, StepTable, TaskFile
from shellcamp.sandbox.images.dockerfile import images_in

_CANARY = re.compile(r"\A(?:\s*(?:<!--[^\n]*canary[^\n]*-->|#[^\n]*canary[^\n]*)[ \t]*(?:\n|\Z))+", re.I)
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
"""What a task's digest covers."""
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_ONLY_STEP = StepTable.model_construct(name="")


def read_task(folder: Path) -> Task:
    """Raises InputError for a broken task. One that is sound but that no back end runs gets a `refusal`."""
    file, folder = folder / "task.toml", folder.resolve()
    config = _parse(file)
    name = config.task.name or folder.name
    task = Task(
        name=name,
        family=str(config.metadata.get("family", name)),
        digest=digest_parts(folder, PARTS),
        instruction="",
        path=folder,
        metadata=json.loads(json.dumps(config.metadata, default=str)),  # TOML has dates; JSON has none.
    )
    if unsupported := "; ".join(_unsupported(config, folder)):
        return task.model_copy(update={"refusal": f"{file}: {unsupported}"})
    steps = tuple(_step(config, table, folder) for table in config.steps or [_ONLY_STEP])
    networks = [step.agent.network for step in steps]
    networks += [step.verifier.network for step in steps if not step.separate]
    container = read_container(config.environment, folder / "environment", networks)
    _check_services(file, container, steps)
    seconds = [step.agent.seconds or float("inf") for step in steps]
    limits = {
        "agent_seconds": None if max(seconds) == float("inf") else max(seconds),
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


def _unsupported(config: TaskFile, folder: Path) -> Iterator[str]:
    verifiers = [config.verifier, *(step.verifier for step in config.steps)]
    for table in filter(None, [config.environment, *(verifier.environment for verifier in verifiers)]):
        if table.os != "linux":
            yield f"environment.os = {table.os!r} runs on no back end here; Harbor runs it on a Windows host"
        if table.docker_image == PYTHON_IMAGE:  # A task's own word must not reach the host's programs.
            yield f"docker_image = {PYTHON_IMAGE!r} is reserved; use another name, and map it with --image"
        if table.tpu is not None:
            yield "environment.tpu runs on no back end here; Harbor runs it on GKE"
    if (folder / "trajectory.json").exists():
        yield "trajectory.json, a preloaded history, is read by no agent here; Harbor's agents read it"


def _build_files(context: Path) -> tuple[Path | None, Path | None]:
    compose = next((context / name for name in _COMPOSE_FILES if (context / name).is_file()), None)
    return context / "Dockerfile" if (context / "Dockerfile").is_file() else None, compose


def read_container(
    table: EnvironmentTable, context: Path, networks: list[Network], *, upload: bool = True
) -> Container:
    dockerfile, compose = _build_files(context)
    if not (table.docker_image or dockerfile or compose):
        raise InputError(f"{context / 'Dockerfile'}: missing; add it, or set environment.docker_image")
    memory, storage = table.sizes()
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
        later_networks=tuple(dict.fromkeys(each for each in networks if each != table.baseline)),
        workdir=posixpath.normpath(posixpath.join("/", table.workdir)) if table.workdir else None,
        env=table.env,
        healthcheck=table.healthcheck,
    )


def _step(config: TaskFile, table: StepTable, root: Path) -> Step:
    folder = root / "steps" / table.name if table.name else root
    agent, verifier = config.agent, config.verifier
    separate, bundled = _separate_verifier(config, table, root, folder)
    tests = () if bundled else tuple(dict.fromkeys(each / "tests" for each in (root, folder)))
    own = config.shellcamp
    if not (bundled or own.references or any((each / "test.sh").is_file() for each in tests)):
        raise InputError(f"{folder / 'tests/test.sh'}: missing; every task needs this file")
    baseline = config.environment.baseline
    return Step(
        name=table.name,
        instruction=_instruction(folder / "instruction.md") + _aids(config.environment),
        agent=Phase(
            seconds=table.agent.timeout_sec or agent.timeout_sec,
            user=table.agent.user or agent.user,
            network=table.agent.network or agent.network or baseline,
        ),
        verifier=Phase(
            seconds=table.verifier.timeout_sec or verifier.timeout_sec or 600,
            user=table.verifier.user or verifier.user,
            network=table.verifier.network
            or verifier.network
            or (separate.network if separate else baseline),
            env=verifier.env | table.verifier.env,
        ),
        tests=tuple(filter(Path.is_dir, tests)),
        solution=folder / "solution" if (folder / "solution").is_dir() else root / "solution",
        files=folder / "workdir" if table.name and (folder / "workdir").is_dir() else None,
        healthcheck=table.healthcheck,
        collect=tuple(each.hook() for each in (*verifier.collect, *table.verifier.collect)),
        artifacts=(*config.artifacts, *table.artifacts),
        separate=separate,
        min_reward=table.min_reward if isinstance(table.min_reward, dict) else {"reward": table.min_reward},
        setup=own.setup,
        shell_setup=own.shell_setup,
        answer=own.answer,
        references=own.references,
    )


def _separate_verifier(
    config: TaskFile, table: StepTable, root: Path, folder: Path
) -> tuple[Container | None, bool]:
    """Also says whether its image already holds the tests."""
    if (table.verifier.mode or config.verifier.mode) != "separate":
        return None, False
    settings = table.verifier.environment or config.verifier.environment or config.environment
    image, context, bundled = config.environment.docker_image, root / "environment", False
    for own, place in ((config.verifier.environment, root), (table.verifier.environment, folder)):
        if (own and own.docker_image) or (
            any(_build_files(place / "tests")) and (place != root or not bundled)
        ):
            image, context, bundled = own.docker_image if own else "", place / "tests", True
    networks = list(filter(None, [table.verifier.network or config.verifier.network]))
    check = None if settings is config.environment else settings.healthcheck  # That one is the agent's.
    settings = settings.model_copy(update={"docker_image": image, "healthcheck": check})
    return read_container(settings, context, networks, upload=not bundled), bundled


def _instruction(file: Path) -> str:
    if not file.is_file():
        raise InputError(f"{file}: missing; every task needs this file")
    instruction = _CANARY.sub("", read_text(file)).strip()
    if not instruction:
        raise InputError(f"{file}: empty; write what the agent should do")
    return instruction


def _aids(table: EnvironmentTable) -> str:
    """An agent with only a shell can use these once it knows where they are."""
    lines = [f"Skills for this task are in {table.skills_dir}."] * bool(table.skills_dir)
    for server in table.mcp_servers:
        place = server.url or shlex.join([server.command, *server.args])
        lines.append(f"The MCP server {server.name} ({server.transport}) is at: {place}")
    return "".join(f"\n\n{line}" for line in lines)


def _check_services(file: Path, container: Container, steps: tuple[Step, ...]) -> None:
    named = {each.service for step in steps for each in step.collect}
    named |= {each.service for step in steps for each in step.artifacts}
    if not container.compose and (others := sorted(named - {MAIN})):
        raise InputError(f"{file}: service = {others[0]!r}, but the task has no docker-compose.yaml")
