"""An instruction from which a task can be solved, and which does not hold the solution."""

import ast
import re
import textwrap
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from shellcamp.core.text import head_and_tail
from shellcamp.factory.mine import examples, interface
from shellcamp.factory.mine.draft import TaskDraft
from shellcamp.factory.mine.examples import fenced
from shellcamp.factory.mine.message import scrubbed
from shellcamp.factory.mine.records import WORKSPACE, Rejected, file_of, function_of, text_of
from shellcamp.factory.mine.suite import excerpt
from shellcamp.factory.mine.syntax import names_in, words_of
from shellcamp.factory.prompts import prompt
from shellcamp.models.answers import Answer
from shellcamp.models.structured_chat import StructuredChat, quoted

MAX_CHARACTERS = 12_000


@dataclass(frozen=True)
class Instruction:
    opening: str
    description: str
    facts: tuple[str, ...]
    """The interface and the examples. They are worked out, so a model does not get to change them."""
    shown: int
    """How many fail-to-pass tests are examples."""

    @property
    def text(self) -> str:
        text = "\n\n".join(filter(None, [self.opening, self.description, *self.facts]))
        return text.replace("\r\n", "\n").encode(errors="replace").decode() + "\n"


def instruct(draft: TaskDraft, opening: str) -> Instruction:
    """`opening` names a prompt."""
    environment, patch = draft.environment, draft.patch
    tests = [excerpt(patch.after, name) for name in dict.fromkeys(map(function_of, draft.failing))]
    used = set().union(*(names_in(ast.parse(code)) for code in tests))
    chosen, facts = examples.choose(draft), []
    if stubs := list(interface.stubs(patch, used)):
        facts += ["## Interface", fenced("\n\n".join(stubs), "python")]
    facts += ["## What must work", *examples.shown(draft, chosen)]
    told = "\n".join(facts)
    new, modules = interface.new_names(patch, environment.layout), dict.fromkeys(map(file_of, draft.failing))
    # A module's imports run whichever of its tests are graded.
    lines = [line for path in modules for line in interface.imports(text_of(patch.after, path), new, told)]
    if lines:
        facts += ["These imports must work too:", fenced("\n".join(dict.fromkeys(lines)), "python")]
    if names := sorted((new & used) - words_of("\n".join(facts))):
        facts.append(f"The tests also use these new names: {', '.join(f'`{name}`' for name in names)}.")
    if texts := interface.compared_strings(patch, tests, told):
        facts += [
            "The tests compare with these texts, or with parts of them:",
            fenced("\n".join(map(repr, texts))),
        ]
    sources = ", ".join(f"`{source}`" for source in environment.layout.sources)
    made = Instruction(
        opening=prompt(opening, project=environment.project.name, workspace=WORKSPACE, sources=sources),
        description=textwrap.indent(draft.message, "> ", lambda _: True),
        facts=tuple(facts),
        shown=len(chosen),
    )
    if len(made.text) > MAX_CHARACTERS:
        raise Rejected("undescribable", f"its instruction would take {len(made.text)} characters")
    return made


class Description(Answer):
    description: Annotated[str, Field(min_length=40, max_length=3000)]
    """In Markdown, without headings."""


async def rewritten(instruction: Instruction, draft: TaskDraft, writer: StructuredChat) -> Instruction:
    """A model's description in place of the change's message. Raises NoAnswer."""
    code = list(draft.patch.added_code().values())
    tests = "\n\n".join(excerpt(draft.patch.after, n) for n in dict.fromkeys(map(function_of, draft.failing)))
    parts = {"instruction": instruction.text, "fix": draft.patch.diff(), "hidden tests": tests}

    def check(answer: Description) -> None:
        said = answer.description
        if scrubbed(said, code) != scrubbed(said, ()) or re.search(r"^(@@ -|diff --git)", said, re.M):
            raise ValueError("it quotes code of the fix; describe the behaviour instead")

    question = quoted({title: head_and_tail(text, 16_000) for title, text in parts.items()})
    answer = await writer.ask(Description, prompt("describe_change"), question, check=check)
    return replace(instruction, description=answer.description.strip())
