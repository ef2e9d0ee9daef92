"""A task's solution as the turns of a demonstration."""

import re
import shlex

from shellcamp.core.files import read_text
from shellcamp.core.records import Task
from shellcamp.environments.session.live import PYTHON
from shellcamp.environments.tools.reader import Call, gold_calls

TURN_MARK = "# turn"


def solution_turns(task: Task) -> list[str]:
    """The parts of solve.sh after each `# turn` line, or else the whole script. Empty if it has none."""
    file = task.path / "solution" / "solve.sh"
    if not file.is_file() or len(task.steps) > 1:
        return []
    script = read_text(file)
    _, *turns = re.split(rf"^{TURN_MARK}[ \t]*$", script, flags=re.M)
    if turns:
        return [turn.strip() for turn in turns if turn.strip()]
    body = re.sub(r"\A#!.*", "", script).strip()
    # In the live shell these would end the shell itself.
    return [f"bash -c {shlex.quote(body)}" if re.search(r"\b(exit|exec|set -\w*e)", body) else body]


def solution_calls(task: Task) -> list[Call]:
    if task.question:
        return [(PYTHON.name, {"code": cell}) for cell in task.question.solution]
    return [] if task.remote else gold_calls(task)
