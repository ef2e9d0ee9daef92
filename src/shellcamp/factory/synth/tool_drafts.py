"""One draft of a tool task: what the model is asked, its answer, and the folder that the answer becomes.

The model is sent the schema of `ToolDraft`, which holds the names and the docstrings of the classes and
their fields. To change those is to change the prompt.

Tool tasks come in families, whose tiers are ever harder tasks on one subject. The solver is the model whose
pass rate measures a draft, and a band is the range in which that rate must lie.
"""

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
from shellcamp.factory.synth.methods import METHODS, Band, format_band
from shellcamp.factory.synth.shared import NonBlankText
from shellcamp.models.answers import Answer
from shellcamp.models.structured_chat import quoted

_SCRIPT_SECONDS = 30


# This is one call of the solution.
class GoldCall(Answer):
    tool: str
    arguments: dict[str, Any] = {}


# This is the model's draft of one tier.
class ToolDraft(Answer):
    domain: Annotated[str, Field(pattern=r"[A-Za-z]", max_length=100)]
    """Two or three English words for the kind of place, such as "ferry office"."""
    description: Annotated[str, Field(max_length=1000)]
    """One sentence on what this task asks."""
    instruction: NonBlankText
    """The request. It is all that the solver is told."""
    module: NonBlankText
    """Python. It becomes tools.py."""
    db: dict[str, Any] = {}
    """The database at the start."""
    db_script: Text = ""
    """In place of `db`, for a large one: Python that seeds `random`, and prints the database as JSON."""
    gold: Annotated[tuple[GoldCall, ...], Field(min_length=1, max_length=500)]

    @model_validator(mode="after")
    def _one_database(self) -> Self:
        if bool(self.db) == bool(self.db_script.strip()):
            raise ValueError("give either `db` or `db_script`")
        return self

    @property
    def slug(self) -> str:
        """The domain as the start of a folder's name."""
        return "_".join(re.findall(r"[a-z]+", self.domain.lower()))[:40]

    def check_differs(self, parent: "ToolDraft | None") -> None:
        """Raise ValueError if the solver could not tell this draft from the tier before."""
        visible = {"instruction", "module", "db", "db_script"}
        if parent and self.model_dump(include=visible) == parent.model_dump(include=visible):
            raise ValueError("it is the same task as the tier before")

    def files(self) -> dict[str, str]:
        """Return the task's files by name. With a `db_script`, db.json is still to be generated."""
        gold = json.dumps([[call.tool, call.arguments] for call in self.gold])
        files = {"instruction.md": self.instruction, "tools.py": self.module, "gold.json": gold}
        if self.db_script.strip():
            files["gen_db.py"] = self.db_script
        else:
            files["db.json"] = json.dumps(self.db)
        return files


def first_question(sector: str, band: Band) -> str:
    """Ask for tier 0 of a new family. `sector` is its field of work, such as "fishing"."""
    return prompt("tool_seed", sector=sector, band=format_band(band))


def next_question(parent: ToolDraft, rate: float, tier: int, methods: Sequence[str], band: Band) -> str:
    """Ask for a tier that is harder than `parent`, which the solver passed at this `rate`.

    `tier` is the new tier's number, and `methods` are the keys of `METHODS` by which it is to get harder.
    """
    ways = "\n".join(f"- {name}: {METHODS[name]}" for name in methods)
    text = prompt(
        "tool_tier", before=tier - 1, tier=tier, rate=f"{rate:.0%}", band=format_band(band), methods=ways
    )
    return f"{text}\n\n{quoted(parent.files())}"


def retry_question(question: str, last: ToolDraft, reason: str) -> str:
    """Ask a question again, with the last draft and the reason why it was not kept."""
    return f"{question}\n\n{prompt('tool_retry')}\n\n{quoted(last.files() | {'the reason': reason})}"


def write_folder(folder: Path, files: Mapping[str, str], metadata: Mapping[str, Any]) -> None:
    """Write a tool task's files and its task.toml, either all or none."""
    config = tomli_w.dumps({"metadata": {"name": folder.name, **metadata}})
    with atomic_folder(folder) as draft:
        for name, text in {**files, "task.toml": config}.items():
            (draft / name).write_text(text.strip() + "\n", encoding="utf-8", errors="replace")


async def run_db_script(probes: ProbeRunner, folder: Path, script: str) -> str:
    """Run a model's script in a sandbox, and return the JSON that it prints.

    If the script fails, this raises ValueError with a message for the model.
    """
    task = Task(
        name=folder.name, family="", digest="", instruction="", path=folder, kind="tools", container=CONTAINER
    )
    if refusal := (await probes.ready(task)).refusal:
        raise InputError(refusal)
    sandbox = await probes.environments.sandbox(task, task.container)
    try:
        await sandbox.start()
        await sandbox.write("gen_db.py", script.encode(errors="replace"))
        command = f"python3 gen_db.py > printed && head -c {MAX_TEXT_BYTES} printed > db.json"
        result = await sandbox.exec(command, timeout=_SCRIPT_SECONDS)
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
