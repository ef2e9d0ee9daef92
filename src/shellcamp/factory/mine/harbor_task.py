"""Write a draft as a Harbor task."""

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
from shellcamp.factory.mine.pytest_sandbox import PYTHON, START_SECONDS, plan, program
from shellcamp.factory.mine.records import USER, WORKSPACE, Tree, TreeFile, file_of
from shellcamp.factory.mine.suite import with_only_tests

_AGENT_SECONDS, _SLOWER = 1800, 6


def _hidden(draft: TaskDraft, tests: list[str]) -> Tree:
    """The graded modules, and the other test files that differ or that the agent could change."""
    layout, graded = draft.environment.layout, set(map(file_of, tests))
    return {
        path: file
        for path, file in with_only_tests(draft.patch.after, tests).items()
        if path in graded
        or (layout.is_test(path) and (layout.is_submitted(path) or draft.workspace.get(path) != file))
    }


def _config(draft: TaskDraft, name: str, metadata: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    environment, overrides = draft.environment, draft.environment.overrides
    touched = [each.partition(".")[0] for each in draft.patch.touched()[:1]]
    about = {
        "family": ".".join([environment.project.name, *touched]),
        "project": environment.project.name,
        "fail_to_pass": len(draft.failing),
        "pass_to_pass": len(draft.passing),
    }
    return {
        "schema_version": "1.4",
        "artifacts": [
            {"source": posixpath.join(WORKSPACE, source), "exclude": ["__pycache__", "*.pyc", "conftest.py"]}
            for source in environment.layout.sources
        ],
        "task": {"name": f"shellcamp/{name}"},
        "metadata": about | dict(metadata),
        "agent": {"timeout_sec": _AGENT_SECONDS, "user": USER},
        "verifier": {"timeout_sec": seconds, "user": "root", "environment_mode": "separate"},
        "environment": {
            "workdir": WORKSPACE,
            "network_mode": "no-network",
            "build_timeout_sec": BUILD_SECONDS,
            "memory_mb": overrides.memory_mb,
            "env": environment.variables,
        }
        | ({"gpus": overrides.gpus} if overrides.gpus else {}),
    }


def write_task(folder: Path, draft: TaskDraft, instruction: Instruction, metadata: Mapping[str, Any]) -> None:
    environment, tests = draft.environment, [*draft.failing, *draft.passing]
    seconds = _SLOWER * environment.overrides.test_seconds
    metadata = {**metadata, "examples": instruction.shown}
    texts = {
        "task.toml": tomli_w.dumps(_config(draft, folder.name, metadata, 5 * (START_SECONDS + seconds))),
        "instruction.md": instruction.text,
        "environment/Dockerfile": environment.dockerfile(),
        "solution/solve.sh": draft.patch.script(),
        "tests/test.sh": f"#!/bin/bash\nexec {PYTHON} /tests/grade.py /tests/plan.json\n",
        "tests/plan.json": json.dumps(
            plan(environment, tests, seconds, "--tb=native", "--maxfail=1")
            | {"fail_to_pass": list(draft.failing)},
            indent=1,
        ),
    }
    files = {
        path: TreeFile(text.encode(errors="replace"), path.endswith(".sh")) for path, text in texts.items()
    }
    files["tests/grade.py"] = TreeFile(program("grade.py"))
    files |= {f"tests/files/{path}": file for path, file in _hidden(draft, tests).items()}
    files |= {
        f"environment/workspace/{p}": file for p, file in environment.installed(draft.workspace).items()
    }
    with atomic_folder(folder) as new:
        for path, file in files.items():
            (new / path).parent.mkdir(parents=True, exist_ok=True)
            (new / path).write_bytes(file.data)
            (new / path).chmod(0o755 if file.executable else 0o644)
