"""The kind of task `terminal`: a folder with a task.toml, an instruction, an image, tests and a solution.

This is the task format of Harbor, a framework for agent benchmarks.
"""

import re
import shlex
from collections.abc import Collection, Hashable
from pathlib import Path

from shellcamp.core.files import read_text
from shellcamp.core.task import Task
from shellcamp.environments.digests import digest_of_folders
from shellcamp.environments.kind import Opener, Sandboxes, TaskKind, ToolUse
from shellcamp.environments.terminal.reader import read_task

TURN_MARK = "# turn"
"""A line of solve.sh that starts another turn of a demonstration.

A demonstration is the solution written as a conversation, from which SFT learns. Before the mark, the
line may redirect the script's output, as in `exec >&2 # turn`. A demonstration leaves that out.
"""
_MAY_END_SHELL = re.compile(r"\b(exit|exec|set -\w*e)")


class TerminalKind(TaskKind):
    """The `TaskKind` in which the agent gets a shell in the task's sandbox, and its tests grade the work."""

    usual_agent = "bash"
    abilities = frozenset({"shell", "sandbox"})
    harbor_format = True

    def is_task_folder(self, folder: Path, names: Collection[str]) -> bool:
        return "task.toml" in names

    def read(self, path: Path) -> list[Task]:
        return [read_task(path)]

    def opener(self, sandboxes: Sandboxes) -> Opener:
        # Imported here, because reading tasks and reports does not need it.
        from shellcamp.environments.terminal.opener import TerminalOpener

        return TerminalOpener(sandboxes)

    def tool_group(self, task: Task) -> Hashable:
        return task.wants_answer

    def solution(self, task: Task) -> list[ToolUse]:
        return [("bash", {"command": turn}) for turn in solution_turns(task)]

    def has_solution(self, task: Task) -> bool:
        return bool(task.steps) and all((step.solution / "solve.sh").is_file() for step in task.steps)

    def is_needed_to_run(self, name: str) -> bool:
        return name in ("environment", "solution", "steps", "tests")

    def start_digest(self, task: Task) -> str:
        container = task.container
        # Beside a Dockerfile, the image's name is only a tag, and often the task's own name.
        image = "" if container.dockerfile else container.image
        folders = [task.path / "environment", *(step.files for step in task.steps if step.files)]
        return digest_of_folders([image, task.workdir, sorted(task.env.items())], folders)

    def tests_digest(self, task: Task) -> str:
        folders = [task.path / "tests"]
        folders += [task.path / "steps" / step.name / "tests" for step in task.steps if step.name]
        verifiers = []
        for step in task.steps:
            image = step.separate.image if step.separate else None
            verifiers.append((sorted(step.verifier.env.items()), image))
        return digest_of_folders(verifiers, folders)


def solution_turns(task: Task) -> list[str]:
    """Split solve.sh into the commands of a demonstration, one after each `# turn` line.

    A script without such lines is one command. A task with no solve.sh, or with several steps, has none.
    """
    file = task.path / "solution" / "solve.sh"
    if not file.is_file() or len(task.steps) > 1:
        return []
    script = read_text(file)
    _, *turns = re.split(rf"^(?:exec [\d<>& ]+)?{TURN_MARK}[ \t]*$", script, flags=re.M)
    if turns:
        return [turn.strip() for turn in turns if turn.strip()]
    body = re.sub(r"\A#!.*", "", script).strip()
    if _MAY_END_SHELL.search(body):  # Such a script gets a shell of its own, so that the agent's lives on.
        return [f"bash -c {shlex.quote(body)}"]
    return [body]
