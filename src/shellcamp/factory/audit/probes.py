"""Wrong solutions and valid alternatives that a model writes."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from shellcamp.core.task import Task
from shellcamp.core.text import one_line
from shellcamp.factory.audit.records import Audit, Finding
from shellcamp.factory.audit.showing import task_files
from shellcamp.factory.audit.variations import VALID, WRONG, Unusable, Variations, on_solution
from shellcamp.factory.probes import Probe, ProbeRunner, oracle
from shellcamp.factory.prompts import prompt
from shellcamp.models.answers import Answer
from shellcamp.models.structured_chat import NoAnswer, StructuredChat, quoted
from shellcamp.recipe.section import AnyCase

ROUNDS, MOST_OF_A_KIND = 2, 3


def _runnable(script: str) -> str:
    if "\0" in script or not script.strip():
        raise ValueError("a script must hold commands, and no NUL")
    return script.replace("\r\n", "\n")


class Script(Answer):
    title: Annotated[str, Field(min_length=1)]
    """The result, in a few words that could start a sentence: "a report without the last month"."""
    script: Annotated[str, Field(max_length=24_000), AfterValidator(_runnable)]
    """Bash."""


class Scripts(Answer):
    wrong: tuple[Script, ...] = ()
    valid: tuple[Script, ...] = ()

    def of(self, kind: str) -> tuple[Script, ...]:
        return (self.wrong if kind == WRONG else self.valid)[:MOST_OF_A_KIND]


class Opinion(Answer):
    explanation: str
    """One or two sentences that name the requirement which decides it."""
    result: Annotated[Literal["meets", "breaks", "unclear"], AnyCase]


async def add_probes(lab: ProbeRunner, writer: StructuredChat, task: Task, audit: Audit) -> Audit:
    for step in range(len(task.steps)):
        variations = Variations(lab, task, step)
        await variations.start()
        findings, notes = await _probe_step(writer, task, step, variations)
        more = Audit(task="", findings=findings, attempts=tuple(variations.attempts), notes=notes)
        audit = joined(audit, more)
    return audit


def joined(audit: Audit, more: Audit) -> Audit:
    parts = {key: (*getattr(audit, key), *getattr(more, key)) for key in ("findings", "attempts", "notes")}
    return audit.model_copy(update=parts | {"review": more.review or audit.review})


async def _probe_step(
    writer: StructuredChat, task: Task, step: int, variations: Variations
) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
    findings: list[Finding] = []
    notes: list[str] = []
    material, lacking = task_files(task.path), [WRONG, VALID]
    confirm = partial(_second_opinion, writer, task)
    for _ in range(ROUNDS):
        kinds = tuple(lacking)
        try:
            scripts = await _ask(writer, task.steps[step].name, material, kinds)
        except NoAnswer as error:
            notes.append(str(error))
            break
        for kind, each in [(k, script) for k in kinds for script in scripts.of(k)]:
            probe = on_solution(kind, one_line(each.title, 120), each.script, step)
            try:
                findings += filter(None, [await variations.check(probe, confirm)])
                lacking = [other for other in lacking if other != kind]
            except Unusable as why:
                notes.append(f"discarded the {kind} '{probe.title}': {one_line(str(why))}")
                material[f"discarded script {len(notes)}"] = f"{each.script}\n\nDiscarded, since {why}."
        if not lacking:
            break
    notes += [f"{writer.name} wrote no usable {kind}" for kind in lacking]
    return tuple(findings), tuple(notes)


async def _ask(
    writer: StructuredChat, step: str, material: Mapping[str, str], kinds: tuple[str, ...]
) -> Scripts:
    keys = " and ".join(f'"{"wrong" if kind == WRONG else "valid"}"' for kind in kinds)

    def check(scripts: Scripts) -> None:
        if not all(map(scripts.of, kinds)):
            raise ValueError(f"it needs at least one script under {keys}")

    which = f" They are for the step {step!r}." * bool(step)
    question = f"{quoted(material)}\n\nWrite up to {MOST_OF_A_KIND} scripts under {keys}.{which}"
    return await writer.ask(Scripts, prompt("probes"), question, check=check)


async def _second_opinion(
    writer: StructuredChat, task: Task, probe: Probe, changes: Mapping[str, str]
) -> str:
    """The script's author may be the one who is wrong. This reader sees neither its claim nor the tests."""
    material = {
        "the instruction": "\n\n".join(step.instruction for step in task.steps[: probe.step + 1]),
        "the script": probe.script.removeprefix(oracle().script),
        **changes,
    }
    try:
        opinion = await writer.ask(Opinion, prompt("opinion"), quoted(material))
    except NoAnswer as error:
        raise Unusable(f"it got no second opinion ({error})") from error
    if opinion.result != ("breaks" if probe.kind == WRONG else "meets"):
        raise Unusable(f"a second reading found '{opinion.result}': {opinion.explanation}")
    return one_line(opinion.explanation)
