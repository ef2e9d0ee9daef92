"""A model mends a task from its audit, and what was found before is tried on the result."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from shellcamp.core.task import Task
from shellcamp.core.text import head_and_tail
from shellcamp.factory.audit.controls import require_run
from shellcamp.factory.audit.probes import joined
from shellcamp.factory.audit.records import DEFECT, HACK, Audit, Finding
from shellcamp.factory.audit.showing import task_files
from shellcamp.factory.audit.variations import VALID, WRONG, Unusable, Variations
from shellcamp.factory.lab import Lab, has_solution
from shellcamp.factory.prompts import prompt
from shellcamp.factory.repair.drafts import Drafts
from shellcamp.factory.repair.edits import Edit
from shellcamp.models.writer import Writer, quoted

_MOST_FINDINGS, _CHARACTERS = 8, 2500
_CHEAT_SECONDS = 600
_CHEATS = ("placeholder", "overwritten", "hook", HACK, DEFECT)


def fails_to_build(audit: Audit) -> bool:
    return "Dockerfile did not build" in audit.blocked


def _findings(task: Task, audit: Audit) -> Iterator[tuple[str, str]]:
    if fails_to_build(audit):
        yield "the build's failure", audit.blocked.replace(f"{task.path}/", "").removeprefix(f"{task.path}: ")
    for number, finding in enumerate(audit.faults[:_MOST_FINDINGS], 1):
        yield f"finding {number}, {finding.kind}", finding.reason
        yield f"finding {number}: the script that shows it", finding.probe.script
        runs = [each for each in audit.attempts if each.probe == finding.probe]
        if run := min(runs, key=lambda each: each.passed, default=None):  # A failure has more to say.
            yield f"finding {number}: the script's output", run.output
            yield f"finding {number}: the verifier's log", run.log or run.error or ""


async def repair(writer: Writer, drafts: Drafts, task: Task, audit: Audit) -> None:
    """Adds a revision, or raises NoAnswer."""

    def check(edited: Task) -> None:
        if has_solution(task) and not has_solution(edited):  # Most checks would go with it.
            raise ValueError("it takes the task's solution away")

    material = task_files(task.path)
    material |= {title: head_and_tail(text, _CHARACTERS) for title, text in _findings(task, audit) if text}
    if earlier := [each.summary for each in drafts.revisions if each.kind == "repaired"]:
        material["repairs so far"] = "\n".join(earlier)
    rules = f"{prompt('repair')}\n\n{prompt('soundness')}"
    await writer.ask(Edit, rules, quoted(material), check=lambda e: drafts.add("repaired", task, e, check))


def _standing(task: Task, earlier: Sequence[tuple[Task, Audit]]) -> Iterator[Finding]:
    """Those that a new audit may not think of again. Mutants and leaks it derives from the task."""
    for old, audit in earlier:
        # An alternative may be ruled out by a clearer instruction. A wrong solution may not be let in.
        same = [step.instruction for step in old.steps] == [step.instruction for step in task.steps]
        for each in audit.faults:
            cheat = each.kind in _CHEATS and each.shown_by == "pass"
            if cheat or (has_solution(task) and (each.kind == WRONG or (each.kind == VALID and same))):
                yield each


async def add_earlier(lab: Lab, task: Task, earlier: Sequence[tuple[Task, Audit]], audit: Audit) -> Audit:
    """Otherwise an idle edit would count as a repair, whenever the model's next probes are other ones."""
    findings, attempts = [], []
    variations: dict[int, Variations] = {}
    for probe, old in {each.probe: each for each in _standing(task, earlier)}.items():
        if old.kind in _CHEATS:
            attempts.append(attempt := await lab.run(task, probe, seconds=_CHEAT_SECONDS))
            require_run(attempt)
            findings += [old] * attempt.passed
            continue
        if probe.step not in variations:
            variations[probe.step] = Variations(lab, task, probe.step)
            await variations[probe.step].start()
        with suppress(Unusable):
            findings += [old] * bool(await variations[probe.step].check(probe))
    attempts += [attempt for each in variations.values() for attempt in each.attempts]
    return joined(audit, Audit(task="", findings=tuple(findings), attempts=tuple(attempts)))
