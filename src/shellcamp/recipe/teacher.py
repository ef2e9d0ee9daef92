"""The recipe's table `[teacher]`: the model that the trained one, the student, learns from.

Two things use a teacher. `[distill]` trains on its successes, and `[rl.distill]` on its log-probs of the
student's own tokens. `section.py` explains the fields' annotations.
"""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, model_validator

from shellcamp.recipe.agent import SamplingKeys, some_keys_of
from shellcamp.recipe.model import ModelSettings, VllmSettings
from shellcamp.recipe.section import MAY_CHANGE, OnlyWith, OverrideOf, Section

SOLUTION = "{solution}"
"""The placeholder for a task's solution in `teacher.hint`."""
_PLACEHOLDER = re.compile(r"(?<!\$)\{[A-Za-z_]+\}")
_ONLY_FOR_A_STUDENT = ("share_gpu", "transfer", "tolerance")
"""The keys of `[vllm]` that concern a learner beside the servers."""


def _check_hint(hint: str) -> str:
    for placeholder in _PLACEHOLDER.findall(hint):
        if placeholder != SOLUTION:
            raise ValueError(f"{placeholder} stands for nothing; the only placeholder is {SOLUTION}")
    return hint.strip()


class TeacherSettings(Section):
    """The teacher: another model, or the student itself with a hint."""

    model: Annotated[dict[str, Any], some_keys_of(ModelSettings), OverrideOf("model")] = {}
    """A table with the keys of `[model]`, of which the teacher inherits only `device`. Without
    it, the teacher is the student as it was when the stage began."""
    vllm: Annotated[
        Annotated[dict[str, Any], some_keys_of(VllmSettings)] | None, OverrideOf("vllm"), MAY_CHANGE
    ] = None
    """A table with the keys of `[vllm]`, which has servers of its own run the teacher. It inherits none."""
    sampling: Annotated[SamplingKeys, OnlyWith("`[distill]`", lambda recipe: recipe.distill)] = {}
    """A table that overrides `[sampling]` in the teacher's attempts."""
    hint: Annotated[str, AfterValidator(_check_hint)] = ""
    """A text that only the teacher sees, after the task's instruction. `{solution}` in it stands for the
    task's solution. See docs/rewards.md#hints."""

    @property
    def is_student(self) -> bool:
        """Whether the teacher is the student itself, and no model of its own."""
        return not self.model

    @model_validator(mode="after")
    def _is_one_teacher(self) -> Self:
        has_own_tables = bool(self.model) or self.vllm is not None
        if has_own_tables and not self.model.get("name"):
            raise ValueError("it names no model; set teacher.model.name")
        if not has_own_tables and not self.hint:
            raise ValueError("it would know no more than the student; set teacher.model.name or teacher.hint")
        if self.vllm is not None and self.model.get("base_url"):
            raise ValueError("it has two kinds of server; remove teacher.model.base_url or [teacher.vllm]")
        for key in _ONLY_FOR_A_STUDENT:
            if key in (self.vllm or {}):
                raise ValueError(f"a teacher's weights never change; remove teacher.vllm.{key}")
        return self
