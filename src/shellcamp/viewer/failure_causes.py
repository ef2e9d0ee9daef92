"""Show why the rollouts of an evaluation, a training stage or a Harbor job failed.

The causes are those of `report --failures`. Finding one means reading the whole rollout, so a page looks at
only a sample of very many failures.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.records import Rollout
from shellcamp.store.index import Row, StoredRow
from shellcamp.viewer.markup import Node, h, join, quiet, section, table
from shellcamp.viewer.pages import PageRequest, has_passed
from shellcamp.viewer.reading import name_of, read_row
from shellcamp.viewer.site import Site

if TYPE_CHECKING:
    from shellcamp.evals.failures import FailedRollout, FailureGroup

MAX_DIAGNOSED = 500
"""Of more failures than this, a page's table of causes counts an evenly spread sample."""
_EXAMPLES_PER_CAUSE = 3
_TRIAL_FILES = ("agent/trajectory.json", "verifier/test-stdout.txt")


def causes_section(request: PageRequest, folder: Path) -> Node:
    """Show each cause with its count, its commonest details, and links to the rollouts in `folder`."""
    job = request["job"] if folder == request.folder else ""
    failed = [row for row in request.site.rows(folder, job) if not has_passed(row)]
    if not failed:
        return None
    sample = failed[:: math.ceil(len(failed) / MAX_DIAGNOSED)]
    rows_by_key = {rollout_key(row): row for row in sample}

    def example(count: int, rollout: "FailedRollout") -> Node:
        name = name_of(rows_by_key[rollout.task, rollout.attempt, rollout.group], folder)
        link = request.link(h("code", rollout.detail), "rollout", folder, job=job, name=name)
        return h("div", quiet(count, " \N{MULTIPLICATION SIGN} "), link)

    lines = []
    for group in _diagnosed(request.site, folder, sample, f"sample of {job}"):
        link = request.link(group.cause.replace("_", " "), "rollouts", folder, job=job, cause=group.cause)
        examples = [example(detail.count, detail.example) for detail in group.details[:_EXAMPLES_PER_CAUSE]]
        lines.append(
            (link, group.count, f"{group.count / len(sample):.0%}", (quiet(group.meaning), examples))
        )
    counted = join("a sample of ", len(sample), " of the ") if len(sample) < len(failed) else "the "
    place = None
    if folder != request.folder:
        place = join(" in ", request.link(str(folder.relative_to(request.folder)), "", folder))
    noun = " rollout" if len(failed) == 1 else " rollouts"
    scope = h("p", quiet("Among ", counted, len(failed), noun, " that did not pass", place, "."))
    return section("Causes of failure", scope, table(("Cause", "#Rollouts", "#Share", ""), lines))


def with_cause(request: PageRequest, cause: str) -> set[tuple[str, int, int | None]]:
    """Return the `rollout_key` of each rollout in the request's folder that failed for a cause."""
    from shellcamp.evals.diagnosis import CAUSES  # It imports a parser of bash, which would slow every start.

    names = [known.name for known in CAUSES]
    if cause not in names:
        raise InputError(f"cause = {cause!r}: {suggest(cause, names)}")
    failed = [row for row in request.site.rows(request.folder, request["job"]) if not has_passed(row)]
    for group in _diagnosed(request.site, request.folder, failed, f"all of {request['job']}"):
        if group.cause == cause:
            return {(rollout.task, rollout.attempt, rollout.group) for rollout in group.rollouts}
    return set()


def rollout_key(row: Row) -> tuple[str, int, int | None]:
    """Return what tells a rollout from the others in its folder: its task, its attempt and its group."""
    return row.task, row.attempt, row.group if isinstance(row, StoredRow) else None


def _diagnosed(site: Site, folder: Path, rows: Sequence[Row], which: str) -> Sequence["FailureGroup"]:
    """Group these rows by cause. The result is cached under the name `which` until the rows change."""
    from shellcamp.evals.failures import group_failures

    version = [(row, row.written_ns if isinstance(row, StoredRow) else 0) for row in rows]
    return site.cached(
        f"failures: {which}", folder, lambda: group_failures(_rollouts(site, folder, rows)), version
    )


def _rollouts(site: Site, folder: Path, rows: Sequence[Row]) -> Iterator[Rollout]:
    """Yield the rows' rollouts, except those whose files are damaged or lie outside the viewed folder."""
    from shellcamp.evals.trials import trial_rollout

    for row in rows:
        with suppress(InputError, OSError):
            if not row.trial:
                yield read_row(site, folder, row).rollout
                continue
            parts = (row.trial, *row.trial.glob("steps/*"))
            if all(site.contains(part / name) for part in parts for name in _TRIAL_FILES):
                yield trial_rollout(row, row.trial)
