"""The kind of task `question`: a row of a file of questions and answers."""

import json
import shutil
from collections.abc import Collection, Hashable
from pathlib import Path

from shellcamp.core.protocols import Environment
from shellcamp.core.task import Task
from shellcamp.core.text import folded
from shellcamp.environments.digests import digest_of_files
from shellcamp.environments.kind import Opener, Sandboxes, TaskKind, ToolUse
from shellcamp.environments.question.environment import QuestionEnvironment
from shellcamp.environments.question.files import question_files
from shellcamp.environments.question.reader import as_row, read_questions

_COPIED_ROWS = "metadata.jsonl"
_COPIED_ATTACHMENTS = ".attached"
"""The folder is hidden, because an attached questions.csv would otherwise be read as more questions."""


class QuestionKind(TaskKind):
    """The `TaskKind` in which the agent may use Python, and hands in an answer.

    A question that was refused has no `task.question`.
    """

    usual_agent = "code"
    abilities = frozenset({"python"})
    has_folder = False

    def task_files(self, folder: Path, names: Collection[str]) -> list[Path]:
        return question_files(folder, names)

    def read(self, path: Path) -> list[Task]:
        return read_questions(path)

    def opener(self, sandboxes: Sandboxes) -> Opener:
        return _QuestionOpener()

    def tool_group(self, task: Task) -> Hashable:
        return None

    def solution(self, task: Task) -> list[ToolUse]:
        cells = task.question.solution if task.question else ()
        return [("python", {"code": cell}) for cell in cells]

    def true_answer(self, task: Task) -> str | None:
        return task.question.answer if task.question else None

    def attachments(self, task: Task) -> list[Path]:
        return [task.question.file] if task.question and task.question.file else []

    def write_copy(self, task: Task, folder: Path) -> Path:
        """Write a file with this one question, under its name and digest. Unread columns are left out."""
        attached = ""
        for file in self.attachments(task):
            attached = f"{_COPIED_ATTACHMENTS}/{file.name}"
            (folder / _COPIED_ATTACHMENTS).mkdir()
            shutil.copyfile(file, folder / attached)
        (folder / _COPIED_ROWS).write_text(json.dumps(as_row(task, attached)) + "\n")
        return folder / _COPIED_ROWS

    def start_digest(self, task: Task) -> str:
        return digest_of_files(*self.attachments(task))

    def tests_digest(self, task: Task) -> str:
        if not task.question:
            return task.digest
        answer = task.question.answer
        return folded(task.question.choices.get(answer, answer))


class _QuestionOpener(Opener):
    def open(self, task: Task) -> Environment:
        return QuestionEnvironment(task)
