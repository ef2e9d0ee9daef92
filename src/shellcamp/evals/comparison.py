"""Set several evaluations or runs side by side: their scores, costs, causes of failure and other settings.

`compare_folders` is `shellcamp compare`, which gates each folder against the first. `run_table` is `shellcamp
report` on a folder of runs. Those may have run different tasks, so it gates nothing.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.records import Verdict
from shellcamp.core.task import Record
from shellcamp.evals.failures import failures_of
from shellcamp.evals.gate import compare_results, pair_tasks
from shellcamp.evals.report import Summary, label_for, summarise
from shellcamp.evals.results import Results, read_results
from shellcamp.evals.tokens import Prices, TokenCount, cost_of, count_tokens, require_priced_models
from shellcamp.formats.harbor_jobs import MAX_DEPTH, find_jobs
from shellcamp.recipe.keys import find_setting
from shellcamp.store.folder import WEIGHTS, changed_settings
from shellcamp.store.runs import MANIFEST, read_manifest


class RunRow(Summary):
    """The figures of one folder among several."""

    name: str
    """The folder's path, without the part that all the folders share."""
    path: Path
    """The folder of the evaluation, which for a run is that of its last evaluated stage."""
    label: str
    unfinished: int
    tokens: TokenCount
    cost: float | None
    settings: dict[str, Any]
    """Its values of the settings that differ among the folders."""
    gate: Verdict | None
    """Its comparison with the first folder, if one was made."""


class RunTable(Record):
    """A row for each of several folders."""

    runs: tuple[RunRow, ...]
    left_out: tuple[str, ...] = ()
    """For each folder that has no row, the reason."""


class CauseChange(Record):
    """How often the rollouts of each folder failed for one cause, on the tasks that all the folders ran."""

    cause: str
    counts: tuple[int, ...]
    shares: tuple[float, ...]
    """Each count as a share of that folder's rollouts of those tasks."""
    change: float
    """The last share minus the first."""


class SideBySide(RunTable, Verdict):
    """The verdict on the last folder against the first, with a row for every folder."""

    causes: tuple[CauseChange, ...]
    """The causes of failure, those that changed most first."""


def compare_folders(folders: Sequence[Path], prices: Prices) -> SideBySide:
    """Gate each of two or more folders against the first."""
    results = [_read(folder) for folder in folders]
    gates = [compare_results(results[0], other) for other in results[1:]]
    rows = _rows(_short_names(folders), results, [None, *gates], prices)
    return SideBySide(**dict(gates[-1]), runs=rows, causes=_cause_changes(results))


def find_runs(folder: Path) -> list[Path]:
    """Return the folders that `eval` or `run` wrote below a folder, unless it is one of those itself."""
    runs = []
    seen = set()
    pending = [(folder, 0)] if folder.is_dir() and not (folder / MANIFEST).exists() else []
    links: list[tuple[Path, int]] = []  # These go last, so that `latest` does not take a run's place.
    while pending or links:
        path, depth = (pending or links).pop()
        if path.resolve() in seen or not os.access(path, os.R_OK | os.X_OK):
            continue
        seen.add(path.resolve())
        if (path / MANIFEST).is_file():
            runs.append(path)
        elif depth < MAX_DEPTH and not any((path / name).exists() for name in ("task.toml", "result.json")):
            for child in path.iterdir():
                if child.is_dir() and not child.name.startswith("."):
                    (links if child.is_symlink() else pending).append((child, depth + 1))
    return sorted(runs)


def run_table(folder: Path, runs: Sequence[Path], prices: Prices) -> tuple[RunTable, list[Results]]:
    """Make a table of some runs in `folder` and of Harbor's jobs there, and return it with their results."""
    named: dict[str, Results] = {}
    left_out = []
    for path in sorted([*runs, *(job.folder for job in find_jobs(folder))]):
        try:
            results = _read(path)
        except InputError as error:
            left_out.append(str(error))
            continue
        for agent, part in (results.jobs or {"": results}).items():
            named[f"{path.relative_to(folder)} {agent}".strip()] = part
    if not named:
        raise InputError(f"{folder}: none of its runs has a score; {left_out[0]}")
    read = list(named.values())
    rows = _rows(list(named), read, [None] * len(read), prices)
    return RunTable(runs=rows, left_out=tuple(left_out)), read


def _read(folder: Path) -> Results:
    """Read a folder's results. Those of a run get the run's own settings, which include its training."""
    results = read_results(folder)
    run = folder.expanduser()
    if run != results.folder and (run / MANIFEST).is_file():
        return replace(results, settings=read_manifest(run).settings | {"stage": results.folder.name})
    return results


def _short_names(folders: Sequence[Path]) -> list[str]:
    paths = [os.path.abspath(folder) for folder in folders]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def _rows(
    names: Sequence[str], results: Sequence[Results], gates: Sequence[Verdict | None], prices: Prices
) -> tuple[RunRow, ...]:
    require_priced_models(prices, results)
    return tuple(
        RunRow(
            **dict(summarise(part.rows)),
            name=name,
            path=part.folder,
            label=label_for(part.label_reasons),
            unfinished=part.unfinished,
            tokens=count_tokens(part.rows),
            cost=cost_of(part, prices),
            settings=settings,
            gate=gate,
        )
        for name, part, settings, gate in zip(
            names, results, _differing_settings(results), gates, strict=True
        )
    )


def _differing_settings(results: Sequence[Results]) -> list[dict[str, Any]]:
    """Return each folder's values of the settings that differ, with `tasks` if their tasks do.

    Where a table such as `[rl]` is missing from some folders, only its keys that were changed are shown.
    """
    own = [part.settings for part in results if not part.harbor]
    keys = {change.key for other in own[1:] for change in changed_settings(own[0], other)}
    for key in ("agent.name", "model.name"):  # Harbor's jobs have only these.
        if len({part.settings.get(key) for part in results}) > 1:
            keys.add(key)
    if "model.name" in keys:
        keys.discard(WEIGHTS)
    shown = []
    for key in sorted(keys):
        setting = find_setting(key)
        values = [part.settings[key] for part in results if key in part.settings]
        if not setting.is_table and any(value != setting.default for value in values):
            shown.append(key)
    rows = [{key: part.settings[key] for key in shown if key in part.settings} for part in results]
    sets = [_describe_tasks(part) for part in results]
    if len(set(sets)) > 1:
        return [{"tasks": tasks} | row for tasks, row in zip(sets, rows, strict=True)]
    return rows


def _describe_tasks(results: Results) -> str:
    """Return the number of tasks with a short hash of them, such as `89:1f0c2a`."""
    contents = json.dumps(sorted((name, entry.digest) for name, entry in results.tasks.items()))
    return f"{len(results.tasks)}:{hashlib.sha256(contents.encode()).hexdigest()[:6]}"


def _cause_changes(results: Sequence[Results]) -> tuple[CauseChange, ...]:
    pairings = [pair_tasks(results[0], part) for part in results]
    shared = set.intersection(*(set(pairs.values()) for pairs in pairings))
    counts: list[Counter[str]] = []
    totals = []
    for part, pairs in zip(results, pairings, strict=True):
        rows = [row for row in part.rows if pairs.get(row.task) in shared]
        counts.append(Counter({group.cause: group.count for group in failures_of(part.folder, rows)}))
        totals.append(max(1, len(rows)))
    changes = []
    for cause in sorted(set().union(*counts)):
        its_counts = tuple(count[cause] for count in counts)
        shares = tuple(count / total for count, total in zip(its_counts, totals, strict=True))
        changes.append(
            CauseChange(cause=cause, counts=its_counts, shares=shares, change=shares[-1] - shares[0])
        )
    return tuple(sorted(changes, key=lambda change: -abs(change.change)))
