"""Take the answer to a question, and grade it on the host. That runs no code, so it needs no sandbox."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.records import FINAL_ANSWER, Result, Tool
from shellcamp.core.scoring import Score
from shellcamp.core.task import Task
from shellcamp.environments.question.matching import is_close, is_right
from shellcamp.models.wire import encodable


class QuestionEnvironment:
    """The `Environment` of one question. Its only tool is `final_answer`, and the first answer stands."""

    tools: Sequence[Tool] = (FINAL_ANSWER,)
    warnings: Sequence[str] = ()

    def __init__(self, task: Task) -> None:
        if task.question is None:
            raise InputError(f"{task.path}: {task.name} has no answer to compare with")
        self.instruction = task.instruction
        self._question = task.question
        self._answer: str | None = None

    async def start(self) -> None:
        pass

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        """Record the answer. The result never tells whether it is right."""
        if tool != FINAL_ANSWER.name:
            return Result(output=f"There is no tool {tool!r}. The only one is final_answer.", exit_code=1)
        if set(arguments) != {"answer"} or arguments["answer"] is None:
            return Result(output="final_answer takes one argument, `answer`.", exit_code=1)
        if self._answer is not None:
            return Result(output="An answer was given before, and it stands.", exit_code=1)
        answer = arguments["answer"]
        items = answer if isinstance(answer, list | tuple) else [answer]
        self._answer = unicodedata.normalize("NFC", encodable(", ".join(map(str, items))))
        return Result(output='"Answer recorded."')

    async def solve(self) -> Result:
        return await self.call(FINAL_ANSWER.name, {"answer": self._question.answer})

    async def grade(self) -> Sequence[Score]:
        answer = self._answer or ""
        given = bool(answer.strip())
        explanation = f"answered {answer[:200]!r}" if given else "gave no answer"
        return [
            Score(name="reward", value=given and is_right(answer, self._question), explanation=explanation),
            Score(name="close_call", value=given and is_close(answer, self._question)),
            Score(name="answer_length", value=len(answer) if given else 0),
        ]

    async def close(self) -> None:
        pass
