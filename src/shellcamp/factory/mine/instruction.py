"""Write an instruction from which a task can be solved, and which does not hold the solution.

An instruction has a fixed opening, a description of the change, and facts that are worked out from the code.
"""

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from shellcamp.core.text import head_and_tail
from shellcamp.factory.mine import interface
from shellcamp.factory.mine.draft import TaskDraft
from shellcamp.factory.mine.examples import choose_examples, format_examples
from shellcamp.factory.mine.markdown import fenced
from shellcamp.factory.mine.message import scrub
from shellcamp.factory.mine.records import WORKSPACE, Rejected, file_of, functions_of, text_of
from shellcamp.factory.mine.scenario import helper_files
from shellcamp.factory.mine.suite import excerpt
from shellcamp.factory.mine.syntax import names_in, words_of
from shellcamp.factory.prompts import prompt
from shellcamp.models.answers import Answer
from shellcamp.models.structured_chat import StructuredChat, quoted

MAX_CHARACTERS = 12_000
"""A candidate whose instruction would be longer is rejected."""
_QUOTED_CHARACTERS = 16_000
_DIFF_HEADER = re.compile(r"^(@@ -|diff --git)", re.M)


@dataclass(frozen=True)
class Instruction:
    """The parts of a task's instruction."""

    opening: str
    description: str
    facts: tuple[str, ...]
    """The paragraphs on the interface and the examples. A model does not get to change them."""
    examples: int
    """How many fail-to-pass tests are shown as examples."""
    files: Mapping[str, str]
    """The files that the examples refer to and that the workspace lacks, by their path in it."""

    @property
    def text(self) -> str:
        """The content of instruction.md, with plain line ends and only characters that UTF-8 can hold."""
        parts = [self.opening, self.description, *self.facts]
        text = "\n\n".join(part for part in parts if part)
        return text.replace("\r\n", "\n").encode(errors="replace").decode() + "\n"


def build_instruction(draft: TaskDraft, opening: str) -> Instruction:
    """Write a draft's instruction without a model.

    `opening` is the name of the stored prompt that it begins with, such as `mined_task`.
    """
    examples = choose_examples(draft)
    sources = ", ".join(f"`{source}`" for source in draft.image.layout.sources)
    instruction = Instruction(
        opening=prompt(opening, project=draft.image.project.name, workspace=WORKSPACE, sources=sources),
        description=textwrap.indent(draft.message, "> ", predicate=lambda line: True),
        facts=tuple(_facts(draft, examples)),
        examples=len(examples),
        files=helper_files(draft.patch.after, draft.workspace, functions_of(examples)),
    )
    if len(instruction.text) > MAX_CHARACTERS:
        raise Rejected("undescribable", f"its instruction would take {len(instruction.text)} characters")
    return instruction


def _facts(draft: TaskDraft, examples: Sequence[str]) -> list[str]:
    """Return paragraphs with the interface, the examples, and whatever else the hidden tests rely on."""
    patch = draft.patch
    tests = _failing_test_code(draft)
    used: set[str] = set()
    for code in tests:
        used |= names_in(ast.parse(code))
    facts = []
    if stubs := list(interface.stubs(patch, used)):
        facts += ["## Interface", fenced("\n\n".join(stubs), "python")]
    facts += ["## What must work", *format_examples(draft, examples)]
    told = "\n".join(facts)

    new_names = interface.new_names(patch, draft.image.layout)
    imports: list[str] = []
    # All of a module's imports run, whichever of its tests are graded.
    for path in dict.fromkeys(map(file_of, draft.failing)):
        imports += interface.imports(text_of(patch.after, path), new_names, told)
    if imports:
        facts += ["These imports must work too:", fenced("\n".join(dict.fromkeys(imports)), "python")]
    if untold := sorted((new_names & used) - words_of("\n".join(facts))):
        facts.append(f"The tests also use these new names: {', '.join(f'`{name}`' for name in untold)}.")
    if strings := interface.compared_strings(patch, tests, told):
        facts.append("The tests compare with these texts, or with parts of them:")
        facts.append(fenced("\n".join(map(repr, strings))))
    return facts


def _failing_test_code(draft: TaskDraft) -> list[str]:
    """Return the code of each function that has a fail-to-pass test, with its helpers."""
    return [excerpt(draft.patch.after, function) for function in functions_of(draft.failing)]


# This is what the model answers with. The class has no docstring, since the model would be sent it.
class Description(Answer):
    description: Annotated[str, Field(min_length=40, max_length=3000)]
    """In Markdown, without headings."""


async def with_model_description(
    instruction: Instruction, draft: TaskDraft, chat: StructuredChat
) -> Instruction:
    """Have a model, which sees the fix, write the description. Raise NoAnswer if it gives no usable one."""
    code = list(draft.patch.added_code().values())
    parts = {
        "instruction": instruction.text,
        "fix": draft.patch.diff(),
        "hidden tests": "\n\n".join(_failing_test_code(draft)),
    }

    def check(answer: Description) -> None:
        quotes_code = scrub(answer.description, code) != scrub(answer.description, ())
        if quotes_code or _DIFF_HEADER.search(answer.description):
            raise ValueError("it quotes code of the fix; describe the behaviour instead")

    question = quoted({title: head_and_tail(text, _QUOTED_CHARACTERS) for title, text in parts.items()})
    answer = await chat.ask(Description, prompt("describe_change"), question, check=check)
    return replace(instruction, description=answer.description.strip())
