"""The memory as people read it: memory.md and results.tsv. Both are rewritten from the journal."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from shellcamp.core.files import write_atomic
from shellcamp.core.trials import Standing, Trial

_COLUMNS = (
    *("trial", "began", "minutes", "start", "stage", "changes", "diagnosis", "outcome", "dev", "dev_gain"),
    *("held_out", "held_out_gain", "held_out_bound", "benchmark", "label", "checkpoint"),
    *("hypothesis", "lesson"),
)


def write(folder: Path, standing: Standing) -> None:
    rows = [_COLUMNS, *map(_row, standing.trials)]
    write_atomic(folder / "results.tsv", "".join("\t".join(map(cell, row)) + "\n" for row in rows))
    write_atomic(folder / "memory.md", "\n\n".join(_paragraphs(standing)) + "\n")


def changes_of(trial: Trial) -> str:
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in trial.changes.items())


def _one_line(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def cell(value: object) -> str:
    """A spreadsheet reads it as text or as a number, even one that also splits at commas and semicolons."""
    if isinstance(value, float):
        return f"{value:.4f}".rstrip("0").rstrip(".")
    text = _one_line("" if value is None else str(value))
    if re.match(r"""["']*[-=+@\uff0d\uff1d\uff0b\uff20]""", text):
        text = f"'{text}"
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;]', text) else text


def _row(trial: Trial) -> tuple[object, ...]:
    found, held, whole = trial.findings, trial.gate("held_out"), trial.gate("benchmark")
    strongest = whole or held or trial.gate("dev")
    return (
        *(trial.number, trial.began, round(trial.seconds / 60, 1)),
        *(trial.start if trial.stage else None, trial.stage, changes_of(trial), trial.diagnosis),
        trial.outcome,
        *(found and found.score, found and found.gain),
        *(held and held.score, held and held.verdict and held.verdict.delta, held and held.bound),
        *(whole and whole.score, strongest.label if strongest and strongest.score is not None else None),
        *(trial.checkpoint, trial.hypothesis, trial.lesson),
    )


def as_text(text: str) -> str:
    """No Markdown viewer makes a link, an image or HTML of it."""
    return re.sub(r"([\\`*<>&|~$]|(?<=\])[(\[:]|:(?=//))", r"\\\1", _one_line(text))


def _paragraphs(standing: Standing) -> Iterator[str]:
    yield f"# Campaign {as_text(standing.name)}"
    yield f"The goal is {as_text(standing.goal)}. {as_text(standing.claim)}"
    if standing.best:
        yield f"Checkpoint: {as_text(standing.trials[standing.best].checkpoint)}"
    uses = standing.uses
    yield (
        f"Spent: {standing.minutes:g} minutes. Uses of the held-out tasks: {uses['held_out']}. "
        f"Uses of the benchmark: {uses['benchmark']}."
    )
    if standing.stop:
        yield f"Stopped ({standing.stop.reason}): {as_text(standing.stop.explanation)}"
    if standing.blockers:
        yield "## Blockers"
        yield "\n".join(
            f"- **{each.name}**: {as_text(each.reason)}. Next: {as_text(each.action)}."
            for each in standing.blockers
        )
    for trial in standing.trials:
        yield f"## Trial {trial.number}: {trial.outcome}"
        ran = f"{trial.stage} from trial {trial.start}, with {changes_of(trial) or 'no change'}"
        facts = {
            "Ran": trial.stage and f"{ran}. Planned by {trial.planner}, for {trial.diagnosis}.",
            "Hypothesis": trial.hypothesis,
            "Gates": ", ".join(f"{gate.name} {gate.outcome}" for gate in trial.gates if trial.stage),
            "Lesson": trial.lesson,
        }
        yield "\n".join(f"- {name}: {as_text(text)}" for name, text in facts.items() if text)
