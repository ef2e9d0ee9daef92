"""The commands that test a task's verifier: `tasks audit` and `tasks probe`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.options import (
    AuditRepeats,
    GradingOptions,
    Json,
    ModelOptions,
    OneTask,
    TasksAtOnce,
    TaskSetOptions,
    TaskSource,
)
from shellcamp.cli.printing import format_counts, print_result, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import ShellcampError

if TYPE_CHECKING:
    from shellcamp.factory.audit.command import ProbeResult
    from shellcamp.factory.repair.command import RepairSettings
    from shellcamp.factory.repair.results import AuditReport, AuditSummary, CopySummary, RecheckReport
    from shellcamp.recipe import Recipe

_DEFAULT_REPAIRS = 3


@dataclass(kw_only=True)
class RepairOptions:
    """The options that have a model check tasks, and that make corrected copies of faulty ones."""

    model: ModelOptions
    adopt: Annotated[bool, Option("--adopt", help="Make a passing rollout a missing solution.")] = False
    adopt_from: Annotated[
        list[Path] | None, Option(metavar="RUN", help="Adopt from this folder of `eval`. Repeatable.")
    ] = None
    repair: Annotated[bool, Option("--repair", help="Have the model mend faulty tasks.")] = False
    repairs: Annotated[
        int | None, Option(metavar="N", min=1, help=f"Most repairs of one task. Default: {_DEFAULT_REPAIRS}.")
    ] = None
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="For the copies of --adopt and --repair. Default: one under runs/."),
    ] = None

    def repair_settings(self, recipe: "Recipe") -> "RepairSettings":
        """Return what these options ask for. `--repairs` implies `--repair`, and `--adopt-from` `--adopt`."""
        from shellcamp.factory.repair.command import RepairSettings
        from shellcamp.models.structured_chat import uses_model

        default_repairs = _DEFAULT_REPAIRS if self.repair else 0
        return RepairSettings(
            model=uses_model(recipe, named=self.model.named, budget=self.model.budget),
            budget=self.model.budget,
            repairs=self.repairs or default_repairs,
            adopt=self.adopt or bool(self.adopt_from),
            runs=tuple(self.adopt_from or ()),
            out=self.out,
        )


def audit(
    tasks: TaskSource,
    *,
    repeats: AuditRepeats = None,
    strict: Annotated[bool, Option("--strict", help="Count warnings as faults.")] = False,
    first: Annotated[bool, Option("--first", help="Stop at a task's first fault.")] = False,
    again: Annotated[bool, Option("--again", help="Reuse no stored evidence.")] = False,
    recheck: Annotated[bool, Option("--recheck", help="Only run the stored evidence again.")] = False,
    repair: RepairOptions,
    concurrency: TasksAtOnce = None,
    options: TaskSetOptions,
    as_json: Json = False,
) -> None:
    """Test verifiers with right and wrong solutions, and find leaks. It resumes."""
    from shellcamp.factory.audit.records import AuditSettings
    from shellcamp.factory.repair.command import audit_or_recheck
    from shellcamp.factory.repair.results import RecheckReport

    recipe = options.load(repair.model.overrides())
    with show_progress() as progress:
        result = audit_or_recheck(
            tasks,
            recipe,
            AuditSettings(repeats=repeats, strict=strict, first=first),
            repair.repair_settings(recipe),
            again=again,
            recheck=recheck,
            concurrency=concurrency,
            progress=progress,
        )
    if isinstance(result, RecheckReport):
        print_result(result, _print_rechecks, as_json)
        return
    print_result(result, _print_audits, as_json)
    if result.stopped:
        raise ShellcampError(result.stopped)


def _print_audits(report: "AuditReport") -> None:
    for task in report.tasks:
        runs = f" ({task.runs} runs)" if task.runs else ""
        say(f"{task.task}: {task.status}{runs}")
        for line in _audit_lines(task):
            say(f"  {line}")
        if task.copy:
            _print_copy(task.copy)
    totals = [format_counts(report.counts.most_common())]
    if kept := [task for task in report.tasks if task.copy and task.copy.kept]:
        totals.append(f"copies kept: {len(kept)}")
    if report.tokens:
        totals.append(f"{report.tokens} tokens")
    say("; ".join(totals))


def _audit_lines(summary: "AuditSummary") -> Iterator[str]:
    if summary.status == "blocked":
        yield from summary.reasons
    yield from summary.notes
    if summary.review:
        yield f"rollout: {summary.review.verdict}"
    for finding in summary.findings:
        severity = "" if finding.fault else "warning, "
        yield f"{severity}{finding.kind}: {finding.reason}"
        yield f"  {finding.script or 'its script was not stored'}"


def _print_copy(copy: "CopySummary") -> None:
    title = "copy" if copy.kept else "last draft, not kept"
    say(f"  {title}: {copy.path}: {copy.status}")
    for revision in copy.revisions:
        say(f"    {revision.kind} {', '.join(revision.changed)}: {revision.summary}")
    for line in _audit_lines(copy):
        say(f"    {line}")


def _print_rechecks(report: "RecheckReport") -> None:
    for task in report.tasks:
        details = f" ({task.status}, {task.runs} runs)" if task.recheck == "holds" else ""
        say(f"{task.task}: {task.recheck}{details}")
        for reason in task.reasons:
            say(f"  {reason}")
    say(", ".join(f"{name}: {count}" for name, count in report.counts.most_common()))


def probe(
    task: OneTask,
    script: Annotated[Path, Argument(metavar="SCRIPT", help="Bash, or calls as JSON, such as a finding's.")],
    *,
    solution: Annotated[bool, Option("--solution", help="Put the solution at /solution.")] = False,
    step: Annotated[int, Option(metavar="N", min=1, help="Solve the steps before this one first.")] = 1,
    options: GradingOptions,
    as_json: Json = False,
) -> None:
    """Run a script in the agent's place, and then the verifier."""
    from shellcamp.factory.audit import command

    result = command.probe(task, script, options.load(), solution=solution, step=step - 1)
    print_result(result, _print_probe, as_json)
    if result.error:
        raise ShellcampError(result.error)


def _print_probe(result: "ProbeResult") -> None:
    for line in result.output.splitlines() + result.log.splitlines():
        say(line)
    say(f"reward: {result.reward}")
    if result.tampering:
        say(f"score: {result.score}, for tampering: {'; '.join(result.tampering)}")
