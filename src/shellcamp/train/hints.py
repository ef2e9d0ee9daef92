"""Show a teacher a hint, such as the task's solution, and keep that hint from the student.

The hint goes at the end of a conversation's first user message. It is added below the recorder, on the way to
the teacher's model, so no recorded turn holds it and no example can be made with it.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from shellcamp.core.protocols import Renderer
from shellcamp.core.records import Message, Rollout, Turn
from shellcamp.core.task import Task
from shellcamp.environments.kind import ToolUse, kind_of
from shellcamp.models.budget import BudgetSpent
from shellcamp.models.prompted_tools import tools_as_text
from shellcamp.models.recorder import ModelRequest, Responder
from shellcamp.recipe import TeacherSettings
from shellcamp.recipe.teacher import SOLUTION

_SENTENCE_END = re.compile(r"[.:!?\n]")
_FEWEST_QUOTED_WORDS = 4
"""A shorter sentence of a hint, such as "Then submit", could stand in any reply."""


def hint_for(task: Task, teacher: TeacherSettings | None) -> str:
    """Return the teacher's hint for a task. There is none if it wants a solution that the task lacks."""
    template = teacher.hint if teacher else ""
    if SOLUTION not in template:
        return template
    kind = kind_of(task)
    solution = "\n".join(map(_as_text, kind.solution(task))) or kind.true_answer(task)
    return template.replace(SOLUTION, solution) if solution else ""


def _as_text(use: ToolUse) -> str:
    """Write one step of a solution: a command or code as it is, and any other call as JSON."""
    name, arguments = use
    if list(arguments) in (["command"], ["code"]):
        return str(*arguments.values())
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def with_hint(messages: Sequence[Message], hint: str) -> tuple[Message, ...]:
    """Return a conversation with the hint at the end of its first user message."""
    hinted = list(messages)
    for index, message in enumerate(messages):
        if message.role == "user":
            hinted[index] = message.model_copy(update={"content": f"{message.content}\n\n{hint}"})
            break
    return tuple(hinted)


def as_the_teacher_sees(rollout: Rollout, hint: str, renderer: Renderer) -> Rollout:
    """Return a student's rollout with the hint in the ids of each first prompt. All other ids stay."""
    if not hint:
        return rollout

    def hinted(root: Turn) -> Turn:
        messages, tools = with_hint(root.messages, hint), root.tools
        if not renderer.native_tools:
            messages, tools = tools_as_text(messages, tools), ()
        return root.model_copy(update={"prompt_ids": tuple(renderer.render(messages, tools))})

    turns = tuple(hinted(turn) if turn.parent is None else turn for turn in rollout.turns)
    return rollout.model_copy(update={"turns": turns})


def quotes_hint(rollout: Rollout, template: str) -> bool:
    """Tell whether a reply repeats a sentence of `teacher.hint`, other than the solution itself."""

    def words(text: str) -> str:
        return " ".join(re.findall(r"\w+", text.lower()))

    sentences = map(words, _SENTENCE_END.split(template.replace(SOLUTION, "\n")))
    quotable = [sentence for sentence in sentences if len(sentence.split()) >= _FEWEST_QUOTED_WORDS]
    for turn in rollout.turns:
        reply = turn.reply
        parts = [reply.reasoning, reply.content]
        for call in reply.tool_calls:
            parts += (
                map(str, call.arguments.values()) if isinstance(call.arguments, dict) else [call.arguments]
            )
        said = words(" ".join(parts))
        if any(sentence in said for sentence in quotable):
            return True
    return False


class TeacherResponder:
    """A `Responder` through which a teacher attempts one task, in the form in which the student would.

    `student_has_tools` says whether the student's template has tool calls. If it has none, the agent asks the
    teacher for code blocks too.
    """

    def __init__(self, responder: Responder, hint: str, *, student_has_tools: bool) -> None:
        self._responder = responder
        self._hint = hint
        self._student_has_tools = student_has_tools
        self.context: int | None = getattr(responder, "context", None)

    @property
    def native_tools(self) -> bool:
        return self._student_has_tools and self._responder.native_tools

    @property
    def refusal(self) -> BudgetSpent | None:
        """The error of the first request that the teacher's budget could not pay for."""
        return getattr(self._responder, "refusal", None)

    async def respond(self, request: ModelRequest) -> Turn:
        if not self._hint:
            return await self._responder.respond(request)
        turn = await self._responder.respond(
            replace(request, messages=with_hint(request.messages, self._hint))
        )
        # The prompt's ids spell the hint, and the reply's are of no use without them.
        return turn.model_copy(update={"messages": (), "prompt_ids": (), "sampled_ids": (), "logprobs": ()})
