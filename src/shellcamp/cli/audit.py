"""`shellcamp tasks audit` and `tasks probe`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shellcamp.cli.model_options import BaseUrl, ModelName, Tokens, model_overrides, uses_model
from shellcamp.cli.options import (
    AllowEnv,
    AtOnce,
    Backend,
    Images,
    Json,
    Limit,
    NoPull,
    OfflineVerifiers,
    OneTask,
    RecipeName,
    Sets,
    TaskGlobs,
    TaskSource,
    overrides,
    with_choice,
)
from shellcamp.cli.printing import print_json, say
from shellcamp.cli.progress import show_progress
from shellcamp.core.errors import InputError, ShellcampError

if TYPE_CHECKING:
    from shellcamp.core.records import Task
    from shellcamp.factory.audit.recheck import Recheck
    from shellcamp.factory.audit.records import Audit
    from shellcamp.factory.repair.command import Mended, Outcome

app = typer.Typer()


@app.command()
def audit(
    tasks: TaskSource,
    globs: TaskGlobs = None,
    limit: Limit = None,
    repeats: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs of the solution in each audit. Default: 5 to 20."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Count warnings as faults.")] = False,
    first: Annotated[bool, typer.Option("--first", help="Stop at a task's first fault.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Reuse no stored evidence.")] = False,
    recheck: Annotated[bool, typer.Option("--recheck", help="Only run the stored evidence again.")] = False,
    model: ModelName = None,
    base_url: BaseUrl = None,
    budget: Tokens = None,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Make a passing rollout a missing solution.")
    ] = False,
    adopt_from: Annotated[
        list[Path] | None, typer.Option(metavar="RUN", help="Adopt from this folder of `eval`. Repeatable.")
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Have the model mend faulty tasks.")] = False,
    repairs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Most repairs of one task. Default: 3.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the copies of --adopt and --repair. Default: one under runs/."),
    ] = None,
    concurrency: AtOnce = None,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Test verifiers with right and wrong solutions, and find leaks. It resumes."""
    from shellcamp.factory.audit import command as audits
    from shellcamp.factory.audit.records import AuditSettings
    from shellcamp.factory.repair.command import Mending, audit_and_mend
    from shellcamp.runs.recipes import load_recipe

    flags = overrides(sets, image, sandbox, no_pull, allow_env, offline_verifiers) | model_overrides(
        model, base_url
    )
    given = load_recipe(recipe, with_choice(flags, globs, limit))
    settings = AuditSettings(repeats=repeats, strict=strict, first=first)
    mending = Mending(
        model=uses_model(given, model, base_url, budget),
        budget=budget,
        repairs=repairs or 3 * repair,
        adopt=adopt or bool(adopt_from),
        runs=tuple(adopt_from or ()),
        out=out,
    )
    if out and not (mending.repairs or mending.adopt):
        raise InputError(
            f"--out {out}: is for the copies of --adopt and --repair; evidence lies beside its task"
        )
    if recheck:
        if again or mending != Mending() or settings != AuditSettings():
            raise InputError("--recheck only runs what is stored; drop the options that make a new audit")
        with show_progress() as progress:
            rechecks = audits.recheck_all(tasks, given, concurrency=concurrency, progress=progress)
        _print_rechecks(rechecks, json)
        return
    with show_progress() as progress:
        found = audit_and_mend(
            tasks, given, settings, mending, again=again, concurrency=concurrency, progress=progress
        )
    _print_audits(found, json)
    if found.stopped:
        raise ShellcampError(found.stopped)


def _if_stored(path: Path) -> Path | None:
    return path if path.exists() else None


def _entry(task: Task, audit: Audit) -> dict[str, Any]:
    from shellcamp.factory.audit.evidence import evidence_folder, finding_file

    folder = evidence_folder(task)
    findings = [
        each.model_dump(include={"kind", "reason", "fault"})
        | {"script": _if_stored(folder / finding_file(index, each.kind, task.kind))}
        for index, each in enumerate(audit.findings)
    ]
    unfinished = [f"not all checks could run: {audit.blocked}"] * bool(audit.faults and audit.blocked)
    return {
        "task": task.name,
        "status": audit.status,
        "reasons": audit.reasons,
        "findings": findings,
        "runs": len(audit.attempts),
        "notes": [*audit.notes, *unfinished],
        "evidence": _if_stored(folder),
        "review": audit.review and audit.review.model_dump(exclude={"rollout"}),
    }


def _outcome(outcome: Outcome) -> dict[str, Any]:
    entry = _entry(outcome.task, outcome.audit)
    entry.update(notes=[*entry["notes"], *filter(None, [outcome.obstacle])], copy=None)
    if copy := outcome.copy:
        own = {"path": copy.task.path, "kept": copy.kept, "revisions": copy.revisions}
        entry["copy"] = _entry(copy.task, copy.audit) | own
    return entry


def _lines(entry: dict[str, Any]) -> Iterator[str]:
    yield from entry["reasons"] if entry["status"] == "blocked" else ()
    yield from entry["notes"]
    if review := entry["review"]:
        yield f"rollout: {review['verdict']}"
    for each in entry["findings"]:
        yield f"{'' if each['fault'] else 'warning, '}{each['kind']}: {each['reason']}"
        yield f"  {each['script'] or 'its script was not stored'}"
    if copy := entry.get("copy"):
        yield f"{'copy' if copy['kept'] else 'last draft, not kept'}: {copy['path']}: {copy['status']}"
        yield from (f"  {each.kind} {', '.join(each.changed)}: {each.summary}" for each in copy["revisions"])
        yield from (f"  {line}" for line in _lines(copy))


def _print_audits(found: Mended, json: bool) -> None:
    entries = list(map(_outcome, found.outcomes))
    counts = Counter(entry["status"] for entry in entries)
    if json:
        print_json({"tasks": entries, "counts": counts, "tokens": found.tokens, "stopped": found.stopped})
        return
    for entry in entries:
        say(f"{entry['task']}: {entry['status']}" + f" ({entry['runs']} runs)" * bool(entry["runs"]))
        for line in _lines(entry):
            say(f"  {line}")
    kept = sum(bool(each.copy and each.copy.kept) for each in found.outcomes)
    totals = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    say(totals + f"; copies kept: {kept}" * bool(kept) + f"; {found.tokens} tokens" * bool(found.tokens))


def _print_rechecks(found: Sequence[Recheck], json: bool) -> None:
    counts = Counter(each.recheck for each in found)
    if json:
        print_json({"tasks": found, "counts": counts})
        return
    for each in found:
        say(
            f"{each.task}: {each.recheck}" + f" ({each.status}, {each.runs} runs)" * (each.recheck == "holds")
        )
        for line in each.reasons:
            say(f"  {line}")
    say(", ".join(f"{name}: {count}" for name, count in counts.most_common()))


@app.command()
def probe(
    task: OneTask,
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", help="Bash, or calls as JSON, such as a finding's.")
    ],
    solution: Annotated[bool, typer.Option("--solution", help="Put the solution at /solution.")] = False,
    step: Annotated[int, typer.Option(metavar="N", min=1, help="Solve the steps before this one first.")] = 1,
    sandbox: Backend = None,
    image: Images = None,
    no_pull: NoPull = False,
    allow_env: AllowEnv = None,
    offline_verifiers: OfflineVerifiers = False,
    recipe: RecipeName = None,
    sets: Sets = None,
    json: Json = False,
) -> None:
    """Run a script in the agent's place, and then the verifier."""
    from shellcamp.factory.audit import command as audits
    from shellcamp.runs.recipes import load_recipe

    given = load_recipe(recipe, overrides(sets, image, sandbox, no_pull, allow_env, offline_verifiers))
    attempt = audits.probe(task, script, given, solution=solution, step=step - 1)
    if json:
        print_json(attempt.model_dump(exclude={"probe"}) | {"score": attempt.score})
    else:
        for line in [*attempt.output.splitlines(), *attempt.log.splitlines(), f"reward: {attempt.reward}"]:
            say(line)
        if attempt.tampering:
            say(f"score: {attempt.score}, for tampering: {'; '.join(attempt.tampering)}")
    if attempt.error:
        raise ShellcampError(attempt.error)
