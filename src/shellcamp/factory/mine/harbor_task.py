"""Write a draft as a task folder in the format of Harbor, a framework for terminal tasks.

The task has a separate verifier, which gets only the project's source from the agent's sandbox. There,
inside/grade.py lays the hidden tests over the workspace and runs them.
"""

import json
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from shellcamp.core.files import atomic_folder
from shellcamp.factory.mine.draft import TaskDraft
from shellcamp.factory.mine.image import BUILD_SECONDS
from shellcamp.factory.mine.instruction import Instruction
from shellcamp.factory.mine.pytest_sandbox import PYTHON, START_SECONDS, inside_program, make_plan
from shellcamp.factory.mine.records import USER, WORKSPACE, Tree, TreeFile, file_of, with_texts
from shellcamp.factory.mine.suite import with_only_tests

_AGENT_SECONDS = 1800
_TEST_TIME_FACTOR = 6  # In the verifier, a test may take this many times as long as while it was mined.
_VERIFIER_TIME_FACTOR = 5  # The verifier gets this many times the limits for pytest's start and one test.


def write_task(folder: Path, draft: TaskDraft, instruction: Instruction, metadata: Mapping[str, Any]) -> None:
    """Write a task's folder, either whole or not at all.

    `metadata` is added to the table of that name in task.toml.
    """
    image = draft.image
    tests = [*draft.failing, *draft.passing]
    test_seconds = _TEST_TIME_FACTOR * image.overrides.test_seconds
    verifier_seconds = _VERIFIER_TIME_FACTOR * (START_SECONDS + test_seconds)
    config = _config(draft, folder.name, {**metadata, "examples": instruction.examples}, verifier_seconds)
    plan = make_plan(image, tests, test_seconds, "--tb=native", "--maxfail=1")
    plan["fail_to_pass"] = list(draft.failing)
    texts = {
        "task.toml": tomli_w.dumps(config),
        "instruction.md": instruction.text,
        "environment/Dockerfile": image.dockerfile(),
        "solution/solve.sh": draft.patch.script(),
        "tests/test.sh": f"#!/bin/bash\nexec {PYTHON} /tests/grade.py /tests/plan.json\n",
        "tests/plan.json": json.dumps(plan, indent=1),
    }
    files = {
        path: TreeFile(text.encode(errors="replace"), executable=path.endswith(".sh"))
        for path, text in texts.items()
    }
    files["tests/grade.py"] = TreeFile(inside_program("grade.py"))
    for path, file in _hidden_files(draft, tests).items():
        files[f"tests/files/{path}"] = file
    for path, file in image.with_egg_info(with_texts(draft.workspace, instruction.files)).items():
        files[f"environment/workspace/{path}"] = file
    with atomic_folder(folder) as new_folder:
        for path, file in files.items():
            target = new_folder / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.data)
            target.chmod(file.mode)


def _hidden_files(draft: TaskDraft, tests: list[str]) -> Tree:
    """Return the files that the verifier lays over the workspace.

    These are the graded modules, and the other test files that the agent could change or that differ
    from the workspace's.
    """
    layout = draft.image.layout
    graded_modules = set(map(file_of, tests))
    hidden = {}
    for path, file in with_only_tests(draft.patch.after, tests).items():
        may_differ = layout.is_submitted(path) or draft.workspace.get(path) != file
        if path in graded_modules or (may_differ and layout.is_test(path)):
            hidden[path] = file
    return hidden


def _config(
    draft: TaskDraft, name: str, metadata: Mapping[str, Any], verifier_seconds: float
) -> dict[str, Any]:
    """Return the content of task.toml."""
    image = draft.image
    environment: dict[str, Any] = {
        "workdir": WORKSPACE,
        "network_mode": "no-network",
        "build_timeout_sec": BUILD_SECONDS,
        "memory_mb": image.overrides.memory_mb,
        "env": image.variables,
    }
    if image.overrides.gpus:
        environment["gpus"] = image.overrides.gpus
    return {
        "schema_version": "1.4",
        "artifacts": [
            {"source": posixpath.join(WORKSPACE, source), "exclude": ["__pycache__", "*.pyc", "conftest.py"]}
            for source in image.layout.sources
        ],
        "task": {"name": f"shellcamp/{name}"},
        "metadata": {
            "family": _family(draft),
            "project": image.project.name,
            "fail_to_pass": len(draft.failing),
            "pass_to_pass": len(draft.passing),
            **metadata,
        },
        "agent": {"timeout_sec": _AGENT_SECONDS, "user": USER},
        "verifier": {"timeout_sec": verifier_seconds, "user": "root", "environment_mode": "separate"},
        "environment": environment,
    }


def _family(draft: TaskDraft) -> str:
    """Name a task's family after its project, and the top-level function or class that changes most."""
    touched = draft.patch.touched_definitions()
    if not touched:
        return draft.image.project.name
    top_level_name = touched[0].partition(".")[0]
    return f"{draft.image.project.name}.{top_level_name}"
