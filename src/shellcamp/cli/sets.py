"""The commands that sort and mark a set of tasks: `tasks calibrate`, `split`, `overlap` and `label`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import (
    EvaluationOptions,
    Json,
    Seed,
    TaskChoice,
    TasksAtOnce,
    TaskSetOptions,
    TaskSource,
)
from shellcamp.cli.printing import format_counts, print_result, print_table, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError

if TYPE_CHECKING:
    from shellcamp.factory.repo2env.command import LabelReport
    from shellcamp.factory.repo2env.labels import Label
    from shellcamp.factory.sets.calibration import Calibration
    from shellcamp.factory.sets.overlap import Overlap, OverlapReport
    from shellcamp.factory.sets.splitting import Split

_CALIBRATION_ATTEMPTS = 8
_MOST_LINES = 40
_MOST_ROWS = 200


@dataclass(kw_only=True)
class SetOptions(TaskChoice):
    """The options of the commands that only read and write tasks' files, and so need no sandbox."""

    concurrency: TasksAtOnce = None


def calibrate(
    tasks: TaskSource,
    *,
    evaluation: EvaluationOptions,
    band: Annotated[
        str, Option(metavar="LOW-HIGH", help="The pass rates to select, ends included.")
    ] = "0.1-0.9",
    out: Annotated[Path | None, Option(metavar="DIR", help="Copy the selected tasks to this folder.")] = None,
    results: Annotated[
        Path | None,
        Option(metavar="DIR", help="The evaluation's folder, as `eval --out`. Default: one under runs/."),
    ] = None,
    options: TaskSetOptions,
    as_json: Json = False,
) -> None:
    """Measure each task's pass rate for a model, and select a band. It resumes."""
    from shellcamp.factory.sets import calibration

    rates = calibration.parse_band(band)
    if not rates:
        raise InputError(f"--band {band!r}: give two rates from 0 to 1, the lower first, as in 0.2-0.8")
    recipe = evaluation.load(
        options.recipe, {"eval.attempts": _CALIBRATION_ATTEMPTS} | options.overrides(), results
    )
    with show_progress() as progress:
        result = calibration.calibrate(tasks, recipe, rates, out=out, results=results, progress=progress)
    print_result(result, _print_calibration, as_json)


def _print_calibration(result: "Calibration") -> None:
    rows = [
        (
            task.task,
            f"{task.passed}/{task.scored}",
            "-" if task.rate is None else f"{task.rate:.2f}",
            "-" if task.ci95 is None else f"[{task.ci95[0]:.2f}, {task.ci95[1]:.2f}]",
            task.errors,
            task.place,
        )
        for task in result.tasks
    ]
    _print_first_rows(("task", "passed", "rate", "95% interval", "errors", "band"), rows)
    if errors := [f"{task.task}: {task.error[:300]}" for task in result.tasks if task.error]:
        say("Errors are left out of the rates, and the same command tries them again:")
        _print_first_lines(errors)
    if tampered := sum(task.tampered for task in result.tasks):
        say(f"{tampered} rollouts tampered with the test runner, and count as failures")
    counts = Counter(task.place for task in result.tasks)
    others = f"{counts['below']} below, {counts['above']} above, {counts['unmeasured']} unmeasured"
    low, high = result.band
    say(f"{counts['inside']} of {len(rows)} tasks are in the band from {low:g} to {high:g}; {others}")
    say(f"Results: {result.results}")
    if counts["inside"]:
        say(f"Selected tasks: {result.path}" if result.path else "To copy them, add --out DIR")


def split(
    tasks: TaskSource,
    *,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Gets a folder for each part. Default: only report.")
    ] = None,
    shares: Annotated[
        str, Option(metavar="PART=WEIGHT,...", help="The parts and their weights.")
    ] = "train=8,dev=1,test=1",
    seed: Seed = 0,
    by: Annotated[
        str, Option(metavar="KEY", help="The metadata that names a family, or `task` for none.")
    ] = "family",
    similarity: Annotated[
        float, Option(metavar="X", help="The share of wording that makes a near-duplicate.")
    ] = 0.8,
    options: SetOptions,
    as_json: Json = False,
) -> None:
    """Remove near-duplicates, and split the rest by family. It resumes."""
    from shellcamp.factory.sets import splitting

    key = by.strip().lower().removeprefix("metadata.")
    settings = splitting.SplitSettings(shares=parse_shares(shares), seed=seed, by=key, similarity=similarity)
    with show_progress() as progress:
        result = splitting.split(
            tasks, settings, out, choice=options.load(), concurrency=options.concurrency, progress=progress
        )
    print_result(result, _print_split, as_json)


def parse_shares(text: str) -> dict[str, float]:
    """Read `--shares`, such as `train=90,test=10`, into the weight of each part."""
    items = re.sub(r"\s*=\s*", "=", text.lower()).replace(",", " ").split()
    if not items:
        items = [""]  # An empty value is refused like any other wrong item.
    shares: dict[str, float] = {}
    for item in items:
        found = re.fullmatch(r"(?P<part>[a-z0-9][\w-]{0,63})=(?P<weight>\d+\.?\d*|\.\d+)%?", item)
        if not found or not 0 < float(found["weight"]) < math.inf or found["part"] in shares:
            raise InputError(
                f"--shares {text!r}: cannot use {item!r}; name each part once, with a weight above 0, "
                "as in train=90,test=10"
            )
        shares[found["part"]] = float(found["weight"])
    return shares


def _print_split(result: "Split") -> None:
    say(f"Removed: {len(result.removed)} of {result.tasks} tasks")
    _print_first_lines([f"{removal.task}: {removal.reason}" for removal in result.removed])
    rows = [
        (name, len(part.tasks), part.families, f"{part.share:.1%}", f"{part.wanted:.1%}")
        for name, part in result.parts.items()
    ]
    print_table(("part", "tasks", "families", "share", "wanted"), rows)
    say(f"The parts are in {result.path}" if result.path else "To write the parts, add --out DIR")


def overlap(
    tasks: TaskSource,
    benchmark: Annotated[
        str, Argument(metavar="BENCHMARK", help="A benchmark as name@version, or a folder of tasks.")
    ],
    *,
    words: Annotated[
        int, Option(metavar="N", min=1, max=1000, help="The length of a run of words that counts.")
    ] = 13,
    out: Annotated[Path | None, Option(metavar="DIR", help="Copy the clean tasks to this folder.")] = None,
    options: SetOptions,
    as_json: Json = False,
) -> None:
    """Find tasks with a canary, or a passage from a benchmark."""
    from shellcamp.factory.sets import overlap as command

    with show_progress() as progress:
        result = command.overlap(
            tasks,
            benchmark,
            words=words,
            out=out,
            choice=options.load(),
            concurrency=options.concurrency,
            progress=progress,
        )
    print_result(result, _print_overlaps, as_json)


def _print_overlaps(result: "OverlapReport") -> None:
    say(f"{len(result.overlapping)} of {result.tasks} tasks overlap the benchmark or carry a canary")
    worst_first = sorted(result.overlapping, key=_severity, reverse=True)
    _print_first_lines([_describe_overlap(hit, result.words) for hit in worst_first])
    if result.unread:
        say(f"Not compared, as their instruction cannot be read: {len(result.unread)}")
        _print_first_lines([str(path) for path in result.unread])
    if result.path:
        say(f"The {result.clean} clean tasks are in {result.path}")


def _severity(hit: "Overlap") -> tuple[bool, bool, float]:
    """Rank a canary above an equal instruction, and that above any share of common passages."""
    return bool(hit.canary), bool(hit.same_as), hit.passage.share if hit.passage else 0


def _describe_overlap(hit: "Overlap", words: int) -> str:
    found = []
    if hit.canary:
        found.append(f"a canary in {hit.canary}")
    if hit.same_as:
        found.append(f"the instruction of {hit.same_as}")
    elif passage := hit.passage:
        found.append(f"{passage.share:.0%} of its {words}-grams, as in {passage.of}: {passage.text}")
    return f"{hit.task}: {'; '.join(found)}"


def label(
    tasks: TaskSource,
    *,
    replace: Annotated[bool, Option("--replace", help="Overwrite other tools' labels too.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be written.")] = False,
    options: SetOptions,
    as_json: Json = False,
) -> None:
    """Write stored audits into task.toml, as Repo2RLEnv's labels."""
    from shellcamp.factory.repo2env.command import label as write_labels

    selection, concurrency = options.load(), options.concurrency
    with show_progress() as progress:
        result = write_labels(
            tasks,
            choice=selection,
            replace=replace,
            dry_run=dry_run,
            concurrency=concurrency,
            progress=progress,
        )
    print_result(result, _print_labels, as_json)


def _print_labels(result: "LabelReport") -> None:
    rows = [
        (task.task, task.audit or "", _describe_label(task.label), task.action, task.note)
        for task in result.tasks
    ]
    _print_first_rows(("task", "audit", "label", "action", "note"), rows)
    counts = format_counts(Counter(task.action for task in result.tasks).items())
    say(f"Without --dry-run: {counts}" if result.dry_run else counts)


def _describe_label(label: "Label | None") -> str:
    if not label:
        return ""
    remarks = {"backed": "", "claim": " (a claim)", "void": " (void)"}
    return label.status + remarks[label.standing]


def _print_first_lines(lines: Sequence[str]) -> None:
    for line in lines[:_MOST_LINES]:
        say(f"  {line}")
    if len(lines) > _MOST_LINES:
        say(f"  {len(lines) - _MOST_LINES} more are in --json")


def _print_first_rows(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print_table(headers, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        say(f"{len(rows) - _MOST_ROWS} more are in --json")
