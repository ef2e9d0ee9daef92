"""A task's first draft. The model writes its content, and its settings and test.sh are ours."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import Field

from shellcamp.core.errors import InputError
from shellcamp.core.task import Task
from shellcamp.environments.terminal.reader import read_task
from shellcamp.factory.audit.showing import one_line
from shellcamp.factory.lab import Lab, nop
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.drafts import Drafts
from shellcamp.factory.repair.edits import MAX_FILES, Edit, File, Text
from shellcamp.factory.synth.axes import Brief
from shellcamp.models.answers import Answer
from shellcamp.models.writer import Writer

IMAGE = "python:3.13-bookworm"  # It has a C compiler, make and git too.
WORKDIR = "/app"
# In isolated mode, nothing in the workspace can stand in for a module.
_TEST = """#!/bin/bash
if python3 -I -B /tests/check.py; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
"""
Filled = Annotated[Text, Field(pattern=r"\S")]


class Draft(Answer):
    title: str
    instruction: Filled
    """All that the solver is told."""
    files: Annotated[tuple[File, ...], Field(max_length=MAX_FILES - 3)] = ()
    """Below environment/, or below tests/ or solution/ for what the check or the solution reads."""
    solution: Filled
    """Bash. It becomes solution/solve.sh."""
    check: Filled
    """Python. It becomes tests/check.py."""

    def edit(self) -> Edit:
        own = {"instruction.md": self.instruction, "solution/solve.sh": self.solution}
        own["tests/check.py"] = self.check
        if taken := [each.path for each in self.files if each.path in (*own, "tests/test.sh")]:
            raise ValueError(f"{taken[0]} must not be among the files")
        files = [File(path=path, content=text.strip() + "\n") for path, text in own.items()]
        return Edit(summary=self.title, write=(*files, *self.files))


def _skeleton(folder: Path, name: str, image: str, metadata: dict[str, Any]) -> Task:
    config = {
        "schema_version": "1.4",
        "task": {"name": f"shellcamp/{name}"},
        "metadata": {"source": "shellcamp-synth", **metadata},
        "agent": {"timeout_sec": 900},
        "verifier": {"timeout_sec": 120},
        "environment": {"docker_image": image, "workdir": WORKDIR, "network_mode": "no-network"},
    }
    files = {
        "task.toml": tomli_w.dumps(config),
        "instruction.md": "Do nothing.\n",
        "tests/test.sh": _TEST,
        "tests/check.py": "",
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    (folder / "tests/test.sh").chmod(0o755)
    return read_task(folder)


async def check_image(lab: Lab, image: str) -> None:
    """Before any token is spent. Later, a draft would get the blame for an image that cannot be had."""
    with tempfile.TemporaryDirectory() as folder:
        task = await lab.ready(_skeleton(Path(folder), "trial", image, {}))
        attempt = await lab.run(task, nop())
        if not attempt.passed:
            why = (attempt.error or attempt.log).removeprefix(f"{task.path}: ")
            raise InputError(f"--base-image {image}: must run here, and have python3 ({one_line(why, 600)})")


async def write_draft(writer: Writer, drafts: Drafts, brief: Brief, image: str) -> None:
    """Adds the first revision, or raises NoAnswer."""
    name = drafts.target.name
    rules = f"{prompt('synth', image=image, workdir=WORKDIR)}\n\n{prompt('soundness')}"
    with tempfile.TemporaryDirectory() as folder:
        empty = _skeleton(Path(folder), name, image, brief.model_dump() | {"model": writer.name})
        await writer.ask(
            Draft,
            rules,
            brief.lines(),
            check=lambda draft: drafts.add("written", empty, draft.edit()),
            seed=name,
        )
