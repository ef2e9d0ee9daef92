"""One question as a folder of its own, so that it can be copied and moved like any other task."""

import json
import shutil
from pathlib import Path

from shellcamp.core.files import atomic_folder
from shellcamp.core.records import Task
from shellcamp.environments.question.reader import as_row
from shellcamp.factory.audit.evidence import evidence_folder

_ROWS = "metadata.jsonl"
_ATTACHED = ".attached"  # Hidden, or an attachment named questions.csv would be read as more questions.


def copy_question(task: Task, target: Path) -> None:
    """The copy has the same name and digest, and the evidence. Columns that were never read are left out."""
    assert task.question
    if target.exists():
        return
    file = task.question.file
    row = as_row(task, f"{_ATTACHED}/{file.name}" if file else "")
    with atomic_folder(target) as draft:
        (draft / _ROWS).write_text(json.dumps(row) + "\n")
        if file:
            (draft / _ATTACHED).mkdir()
            shutil.copyfile(file, draft / _ATTACHED / file.name)
        if evidence_folder(task).is_dir():
            place = evidence_folder(task.model_copy(update={"path": draft / _ROWS}))
            shutil.copytree(evidence_folder(task), place)
