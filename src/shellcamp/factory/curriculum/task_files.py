"""Write a task of the curriculum to its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from shellcamp.core.files import atomic_folder
from shellcamp.factory.curriculum.case import WorkspaceFile

IMAGE = "buildpack-deps:bookworm-scm"
"""The image of the terminal tasks. It is small and public, and has git and pgrep."""
SOURCE = "shellcamp-curriculum"
"""The `metadata.source` of every task of the curriculum."""

TaskFiles = Mapping[str, str | WorkspaceFile]
"""The files of a task, by their paths in its folder."""


def harbor_files(
    name: str,
    metadata: Mapping[str, Any],
    instruction: str,
    solution: str,
    verifier: str,
    workdir: str,
    env: Mapping[str, str],
    extension: Mapping[str, Any] | None = None,
) -> TaskFiles:
    """Return the files of a terminal task in Harbor's format. `extension` is its table `[shellcamp]`."""
    environment: dict[str, Any] = {"docker_image": IMAGE, "workdir": workdir, "network_mode": "no-network"}
    if env:
        environment["env"] = dict(env)
    config = {
        "schema_version": "1.4",
        "task": {"name": f"shellcamp/{name}"},
        "metadata": metadata,
        "agent": {"timeout_sec": 600},
        "verifier": {"timeout_sec": 60},
        "environment": environment,
    }
    if extension:
        config["shellcamp"] = extension
    return {
        "task.toml": tomli_w.dumps(config, multiline_strings=bool(extension)),
        "instruction.md": f"{instruction}\n",
        "solution/solve.sh": WorkspaceFile(f"#!/bin/bash\n{solution}", 0o755),
        "tests/test.sh": WorkspaceFile(verifier, 0o755),
    }


def write_task(folder: Path, files: TaskFiles) -> None:
    """Create a task's folder with these files, whole or not at all."""
    with atomic_folder(folder) as draft:
        for path, entry in files.items():
            file = entry if isinstance(entry, WorkspaceFile) else WorkspaceFile(entry)
            target = draft / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.content.encode() if isinstance(file.content, str) else file.content)
            target.chmod(file.mode or 0o644)
