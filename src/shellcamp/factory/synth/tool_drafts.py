"""One tier of a family of tool tasks: what the model is asked, and the folder that its answer becomes."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field, model_validator

from shellcamp.core.errors import InputError
from shellcamp.core.files import MAX_TEXT_BYTES, atomic_folder
from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.environments.tools.reader import CONTAINER
from shellcamp.factory.probes import ProbeRunner
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.edits import Text
from shellcamp.factory.synth.methods import METHODS
from shellcamp.factory.synth.terminal import Filled
from shellcamp.models.answers import Answer
from shellcamp.models.structured_chat import quoted

_SCRIPT_SECONDS = 30


class Call(Answer):
    tool: str
    arguments: dict[str, Any] = {}


class ToolDraft(Answer):
    domain: Annotated[str, Field(pattern=r"[A-Za-z]", max_length=100)]
    """Two or three English words for the kind of place, such as "ferry office"."""
    description: Annotated[str, Field(max_length=1000)]
    """One sentence on what this task asks."""
    instruction: Filled
    """The request. It is all that the solver is told."""
    module: Filled
    """Python. It becomes tools.py."""
    db: dict[str, Any] = {}
    """The database at the start."""
    db_script: Text = ""
    """In place of `db`, for a large one: Python that seeds `random`, and prints the database as JSON."""
    gold: Annotated[tuple[Call, ...], Field(min_length=1, max_length=500)]

    @model_validator(mode="after")
    def _one_database(self) -> Self:
        if bool(self.db) == bool(self.db_script.strip()):
            raise ValueError("give either `db` or `db_script`")
        return self

    @property
    def slug(self) -> str:
        return "_".join(re.findall(r"[a-z]+", self.domain.lower()))[:40]

    def check_differs(self, parent: "ToolDraft | None") -> None:
        seen = {"instruction", "module", "db", "db_script"}
        if parent and self.model_dump(include=seen) == parent.model_dump(include=seen):
            raise ValueError("it is the same task as the tier before")

    def files(self) -> dict[str, str]:
        data = {"gen_db.py": self.db_script} if self.db_script.strip() else {"db.json": json.dumps(self.db)}
        gold = json.dumps([[call.tool, call.arguments] for call in self.gold])
        return {"instruction.md": self.instruction, "tools.py": self.module, "gold.json": gold} | data


def percent(band: tuple[float, float]) -> str:
    return f"{band[0]:.0%} to {band[1]:.0%}"


def first_question(sector: str, band: tuple[float, float]) -> str:
    return prompt("tool_seed", sector=sector, band=percent(band))


def next_question(
    parent: ToolDraft, rate: float, tier: int, methods: Sequence[str], band: tuple[float, float]
) -> str:
    ways = "\n".join(f"- {name}: {METHODS[name]}" for name in methods)
    text = prompt(
        "tool_tier", before=tier - 1, tier=tier, rate=f"{rate:.0%}", band=percent(band), methods=ways
    )
    return f"{text}\n\n{quoted(parent.files())}"


def retry_question(question: str, last: ToolDraft, reason: str) -> str:
    return f"{question}\n\n{prompt('tool_retry')}\n\n{quoted(last.files() | {'the reason': reason})}"


def write_folder(folder: Path, files: Mapping[str, str], metadata: Mapping[str, Any]) -> None:
    config = tomli_w.dumps({"metadata": {"name": folder.name, **metadata}})
    with atomic_folder(folder) as draft:
        for name, text in {**files, "task.toml": config}.items():
            (draft / name).write_text(text.strip() + "\n", encoding="utf-8", errors="replace")


async def generated_db(lab: ProbeRunner, folder: Path, script: str) -> str:
    """What a model's script prints, in a sandbox. Raises ValueError, with words for the model."""
    names = {"name": folder.name, "family": "", "digest": "", "instruction": ""}
    task = Task.model_validate(names | {"path": folder, "kind": "tools", "container": CONTAINER})
    if refusal := (await lab.ready(task)).refusal:
        raise InputError(refusal)
    sandbox = await lab.environments.sandbox(task, task.container)
    try:
        await sandbox.start()
        await sandbox.write("gen_db.py", script.encode(errors="replace"))
        cut = f"python3 gen_db.py > printed && head -c {MAX_TEXT_BYTES} printed > db.json"
        result = await sandbox.exec(cut, timeout=_SCRIPT_SECONDS)
        if result.timed_out:
            raise ValueError(f"db_script takes more than {_SCRIPT_SECONDS} s")
        if result.exit_code:
            raise ValueError(f"db_script fails: {head_and_tail(result.output, 1000)}")
        text = (await sandbox.read("db.json")).decode(errors="replace")
    finally:
        await sandbox.close()
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"db_script prints no JSON of at most {MAX_TEXT_BYTES >> 20} MiB ({error})"
        ) from error
    return text
