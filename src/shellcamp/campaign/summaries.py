"""Write memory.md and results.tsv, which show people a campaign's trials and their results.

Both are rewritten from the campaign's journal. A gate is a hurdle that a trial must clear, such as the
held-out tasks, and a blocker is something that the campaign lacks, such as a GPU.

A planning model may have written some of the text, so all text is escaped: none of it may act as a formula, a
link or markup.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from shellcamp.core.files import write_atomic
from shellcamp.core.trials import Standing, Trial

_COLUMNS = (
    "trial",
    "began",
    "minutes",
    "start",
    "stage",
    "changes",
    "diagnosis",
    "outcome",
    "dev",
    "dev_gain",
    "held_out",
    "held_out_gain",
    "held_out_bound",
    "benchmark",
    "label",
    "checkpoint",
    "hypothesis",
    "lesson",
)
_FORMULA_START = re.compile(r"""["']*[-=+@\uff0d\uff1d\uff0b\uff20]""")
"""Matches the start of a cell that a spreadsheet may take for a formula. The signs may be full-width."""
_NEEDS_QUOTES = re.compile(r'[",;]')
_MARKDOWN_SYNTAX = re.compile(r"([\\`*<>&|~$]|(?<=\])[(\[:]|:(?=//))")
"""Matches a character that starts markup, one that makes a link of `[text]`, and the colon of a URL."""


def write(folder: Path, standing: Standing) -> None:
    """Write both summaries into a campaign's folder."""
    lines = ["\t".join(_COLUMNS)]
    for trial in standing.trials:
        row = _row(trial)
        lines.append("\t".join(cell(row.get(column)) for column in _COLUMNS))
    write_atomic(folder / "results.tsv", "\n".join(lines) + "\n")
    write_atomic(folder / "memory.md", "\n\n".join(_paragraphs(standing)) + "\n")


def changes_of(trial: Trial) -> str:
    """List a trial's changes to the recipe on one line."""
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in trial.changes.items())


def _row(trial: Trial) -> dict[str, object]:
    """Return a trial's values by column. A column that does not apply is left out."""
    row: dict[str, object] = {
        "trial": trial.number,
        "began": trial.began,
        "minutes": round(trial.seconds / 60, 1),
        "changes": changes_of(trial),
        "diagnosis": trial.diagnosis,
        "outcome": trial.outcome,
        "checkpoint": trial.checkpoint,
        "hypothesis": trial.hypothesis,
        "lesson": trial.lesson,
    }
    if trial.stage:
        row |= {"start": trial.start, "stage": trial.stage}
    if trial.findings:
        row |= {"dev": trial.findings.score, "dev_gain": trial.findings.gain}
    held_out, benchmark = trial.gate("held_out"), trial.gate("benchmark")
    if held_out:
        row |= {"held_out": held_out.score, "held_out_bound": held_out.bound}
        if held_out.verdict:
            row["held_out_gain"] = held_out.verdict.delta
    if benchmark:
        row["benchmark"] = benchmark.score
    furthest = benchmark or held_out or trial.gate("dev")
    if furthest and furthest.score is not None:
        row["label"] = furthest.label
    return row


def cell(value: object) -> str:
    """Format a value as a cell of results.tsv, so that a spreadsheet never runs it as a formula.

    Text with a comma or a semicolon is quoted, since a spreadsheet may split at those as well as at tabs.
    """
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}".rstrip("0").rstrip(".")
    text = _one_line(str(value))
    if _FORMULA_START.match(text):
        text = f"'{text}"
    if _NEEDS_QUOTES.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text


def _one_line(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable.split())


def _escape(text: str) -> str:
    """Put a text on one line, and escape it so that no Markdown viewer makes a link, image or HTML of it."""
    return _MARKDOWN_SYNTAX.sub(r"\\\1", _one_line(text))


def _paragraphs(standing: Standing) -> Iterator[str]:
    """Yield the paragraphs of memory.md: where the campaign stands, and then each trial."""
    yield f"# Campaign {_escape(standing.name)}"
    yield f"The goal is {_escape(standing.goal)}. {_escape(standing.claim)}"
    if standing.best:
        yield f"Checkpoint: {_escape(standing.trials[standing.best].checkpoint)}"
    uses = standing.uses
    yield (
        f"Spent: {standing.minutes:g} minutes. Uses of the held-out tasks: {uses['held_out']}. "
        f"Uses of the benchmark: {uses['benchmark']}."
    )
    if standing.stop:
        yield f"Stopped ({standing.stop.reason}): {_escape(standing.stop.explanation)}"
    if standing.blockers:
        yield "## Blockers"
        yield "\n".join(
            f"- **{blocker.name}**: {_escape(blocker.reason)}. Next: {_escape(blocker.action)}."
            for blocker in standing.blockers
        )
    for trial in standing.trials:
        yield f"## Trial {trial.number}: {trial.outcome}"
        ran = f"{trial.stage} from trial {trial.start}, with {changes_of(trial) or 'no change'}"
        facts = {
            "Ran": f"{ran}. Planned by {trial.planner}, for {trial.diagnosis}." if trial.stage else "",
            "Hypothesis": trial.hypothesis,
            "Gates": ", ".join(f"{gate.name} {gate.outcome}" for gate in trial.gates if trial.stage),
            "Lesson": trial.lesson,
        }
        yield "\n".join(f"- {name}: {_escape(text)}" for name, text in facts.items() if text)
