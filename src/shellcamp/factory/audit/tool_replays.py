"""Replay a tool-database task under other clocks and seeds, to see whether its result depends on them.

Only replays decide. The task's source merely tells where more replays may pay. Where the verdict changes with
the date, the day of the change is found by bisection, and then the field of the database that causes it.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from shellcamp.core.errors import SetupError
from shellcamp.environments.kind import ToolUse
from shellcamp.environments.tools.environment import ToolEnvironment, ToolReplay
from shellcamp.factory.audit.records import AuditSettings, Finding, ShownBy, StopAudit, first_and_more
from shellcamp.factory.probes import Attempt, Calls, Probe, replay_probe

_USUAL_SEED = 1
_OTHER_SEEDS = 4
_MAX_DATES = 24
_SHOWN_CHARACTERS = 60

# These shifts of the clock are no whole weeks or days, so that the weekday and the hour vary too.
_TEN_YEARS = timedelta(days=3653, hours=7, minutes=13)
_SHIFTS = (
    timedelta(days=1, hours=12),
    timedelta(days=45, hours=17),
    timedelta(days=400, hours=3),
    _TEN_YEARS,
    timedelta(days=-30, hours=5),
    timedelta(days=-400, hours=9),
    -_TEN_YEARS,
)

_USES_CLOCK_OR_RANDOM = re.compile(
    r"\b(today|now|utcnow|time\.time(_ns)?)\b *[(),]|\b(random|uuid|secrets|urandom)\b"
)
_TIME_STAMP = re.compile(r"\d\d:\d\d|\d{4}-\d\d-\d\d|\b[12]\d{9}|\b20\d{10}")
"""Matches a time of day, a date, seconds since 1970, or a date and time that are written as digits alone."""
_ISO_DATE = re.compile(r"(?:19[7-9]|20\d)\d-\d\d-\d\d")


@dataclass(frozen=True)
class ReplayRun:
    """One replay, both as the attempt that is stored and with the databases that it began with and left."""

    attempt: Attempt
    replay: ToolReplay

    @property
    def passed(self) -> bool:
        """Whether the replay got the full reward."""
        return self.attempt.passed


@dataclass
class ToolAudit:
    """The audit of one tool-database task while it runs: its replays so far, and what they have shown."""

    environment: ToolEnvironment
    gold: list[ToolUse]
    """The calls that solve the task."""
    settings: AuditSettings
    attempts: list[Attempt] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    async def run(
        self,
        kind: str,
        title: str,
        calls: list[ToolUse],
        clock: datetime | None = None,
        seed: int = _USUAL_SEED,
    ) -> ReplayRun:
        """Replay calls on the untouched database, and record the attempt. By default the clock is real."""
        if clock:
            title += f" on {clock:%Y-%m-%d}"
        if seed != _USUAL_SEED:
            title += f" with seed {seed}"
        probe = Probe(kind=kind, title=title, script=Calls(calls=calls, clock=clock, seed=seed).script)
        attempt, replay = await replay_probe(self.environment, probe, self.gold)
        self.attempts.append(attempt)
        return ReplayRun(attempt, replay)

    async def solve(self, clock: datetime | None = None, seed: int = _USUAL_SEED) -> ReplayRun:
        """Replay the gold calls."""
        return await self.run("oracle", "the solution", self.gold, clock, seed)

    def report(
        self, kind: str, reason: str, run: ReplayRun, *, fault: bool = True, shown_by: ShownBy | None = None
    ) -> None:
        """Record a finding that `run` reproduces. By default it is the run's verdict that shows it."""
        if shown_by is None:
            shown_by = "pass" if run.passed else "failure"
        fault = fault or self.settings.strict
        self.findings.append(
            Finding(kind=kind, reason=reason, probe=run.attempt.probe, shown_by=shown_by, fault=fault)
        )

    def found(self, kind: str) -> bool:
        """Tell whether a finding of this kind has been recorded."""
        return any(finding.kind == kind for finding in self.findings)

    def stop_at_first_fault(self) -> None:
        """Raise StopAudit if there is a fault, and the settings ask for no more than the first."""
        if self.settings.first and any(finding.fault for finding in self.findings):
            raise StopAudit


async def check_determinism(audit: ToolAudit, today: ReplayRun, source: str) -> None:
    """Report a verdict or a database that changes with the clock, with the seed, or by itself.

    `today` is the first replay of the gold calls, and `source` is the text of tools.py.
    """
    now = datetime.now(UTC).replace(microsecond=0)
    distant = await audit.solve(now + _TEN_YEARS, _USUAL_SEED + 1)
    steady = today.passed and distant.passed and distant.replay.hash == today.replay.hash
    if steady and not _USES_CLOCK_OR_RANDOM.search(source):
        return

    again = await audit.solve()
    seed_count = audit.settings.repeats or _OTHER_SEEDS
    reseeded = [await audit.solve(seed=_USUAL_SEED + offset) for offset in range(1, seed_count + 1)]
    if again.passed != today.passed:
        audit.report("flaky", "the same replay gets different verdicts", today, shown_by="disagreement")
        return
    for run in reseeded:
        if run.passed != today.passed:
            passed, failed = (today, run) if today.passed else (run, today)
            reason = f"verify varies too: the solution fails with some seeds ({failed.attempt.log})"
            audit.report("random", f"{reason}; {_describe_difference(passed, failed)}", run)
            return
    if not today.passed:
        await _find_passing_day(audit, today, now)
        return

    shifted = {now + shift: await audit.solve(now + shift) for shift in _SHIFTS}
    await _check_shifted_verdicts(audit, today, now, shifted)
    _check_hash(audit, today, again, reseeded, [run for run in shifted.values() if run.passed])


async def _check_shifted_verdicts(
    audit: ToolAudit, today: ReplayRun, now: datetime, shifted: dict[datetime, ReplayRun]
) -> None:
    """Report a solution that fails on another day, and an untouched database that passes in ten years."""
    for clock, run in shifted.items():
        if not run.passed:
            cause = await _explain_clock_failure(audit, now.date(), today, clock.date(), run)
            # The past does not come again, so a task that only failed then is fit for use.
            audit.report("clock", cause, run, fault=clock > now)
            break
    idle = await audit.run("nop", "doing nothing", [], now + _TEN_YEARS)
    if idle.passed and not audit.found("nop_passes"):
        audit.report("clock", f"verify varies too: {idle.attempt.probe.title} passes", idle)


def _check_hash(
    audit: ToolAudit, today: ReplayRun, again: ReplayRun, reseeded: list[ReplayRun], shifted: list[ReplayRun]
) -> None:
    """Warn of fields that differ between passing replays, and blame the clock or random numbers for them."""

    def changes(run: ReplayRun) -> dict[str, tuple[Any, Any]]:
        return _field_differences(today.replay.database, run.replay.database)

    # Two like replays may differ, since the clock runs on and not all randomness takes the seed.
    unseeded = {path for path, (old, _) in changes(again).items() if not _TIME_STAMP.search(str(old))}
    by_clock: dict[str, ReplayRun] = {}
    for run in shifted:
        by_clock |= {path: run for path in changes(run) if path not in unseeded}
    by_seed: dict[str, ReplayRun] = {}
    for run in (again, *reseeded):
        by_seed |= {path: run for path in changes(run) if path not in by_clock}

    for kind, cause, runs in (("clock", "the clock", by_clock), ("random", "random numbers", by_seed)):
        if runs and not audit.found(kind):
            paths = list(runs)
            fields = first_and_more(paths)
            reason = f"only the hash varies: {fields} changed with {cause}, and verify accepted each"
            audit.report(kind, reason, runs[paths[0]], fault=False)


async def _find_passing_day(audit: ToolAudit, today: ReplayRun, now: datetime) -> None:
    """Look for a day on which a solution that fails today passes, and report the nearest one.

    Such a day most likely lies near a date in the task's database.
    """
    clocks = {now + shift for shift in _SHIFTS}
    for day in _sample_dates(today.replay.untouched):
        # The next day is tried too, since what begins on a day may begin in its afternoon.
        clocks |= {_noon(day), _noon(day) + timedelta(days=1)}
    for clock in sorted(clocks, key=lambda clock: abs(clock - now)):
        run = await audit.solve(clock)
        if run.passed:
            cause = await _explain_clock_failure(audit, clock.date(), run, now.date(), today)
            audit.report("clock", cause, run)
            return


def _sample_dates(database: str) -> list[date]:
    """Pick dates from each column of a database alike, or one promotion would be lost among the receipts."""
    by_column = defaultdict(list)
    for day, columns in sorted(_columns_by_date(database).items()):
        for column in columns:
            by_column[column].append(day)
    per_column = max(1, _MAX_DATES // max(1, len(by_column)))
    sample: set[date] = set()
    for days in by_column.values():
        stride = math.ceil(len(days) / per_column)
        sample.update(days[::stride])
    return sorted(sample)[-_MAX_DATES:]


async def _explain_clock_failure(
    audit: ToolAudit, good_day: date, passed: ReplayRun, bad_day: date, failed: ReplayRun
) -> str:
    """Bisect between a day that passes and one that fails, and describe where the verdict turns."""
    while abs((bad_day - good_day).days) > 1:
        middle = good_day + timedelta(days=(bad_day - good_day).days // 2)
        run = await audit.solve(_noon(middle))
        if run.passed:
            good_day, passed = middle, run
        else:
            bad_day, failed = middle, run
    reason = (
        f"verify varies too: the solution passes on {good_day} and fails on {bad_day} ({failed.attempt.log})"
    )
    if deciding := await _deciding_field(audit, passed.replay.untouched, good_day, bad_day):
        reason += f", because of {deciding}"
    return f"{reason}; {_describe_difference(passed, failed)}"


async def _deciding_field(audit: ToolAudit, database: str, good_day: date, bad_day: date) -> str:
    """Name the date in the database that makes the solution fail on `bad_day`, or return an empty string.

    That is a field which holds either day, and whose move by two days makes the solution pass.
    """
    columns = _columns_by_date(database)
    suspects = []
    for day in (good_day, bad_day):
        suspects += [(day, column) for column in columns.get(day, ())]
    for day, column in suspects[:_MAX_DATES]:
        moved = _with_date_changed(database, column, day, day + 2 * (bad_day - good_day))
        with suppress(SetupError):  # The database's schema may forbid the new date.
            replay = await audit.environment.replay(
                audit.gold, clock=_noon(bad_day).timestamp(), seed=_USUAL_SEED, on=moved
            )
            if (replay.verify or 0) >= 1:
                return f"{column} = {day}"
    return ""


def _describe_difference(passed: ReplayRun, failed: ReplayRun) -> str:
    """Name a field in which the database of a passing replay differs from that of a failing one."""
    differences = _field_differences(passed.replay.database, failed.replay.database)
    if not differences:
        return "the database is the same, so the cause is in verify"
    # A time stamp differs in any case and explains nothing, so any other field is preferred.
    others = [path for path, (old, _) in differences.items() if not _TIME_STAMP.search(str(old))]
    path = (others or list(differences))[0]
    good, bad = (repr(value)[:_SHOWN_CHARACTERS] for value in differences[path])
    return f"the tools leave {path} = {good} where it passes, and {bad} where it fails"


def _noon(day: date) -> datetime:
    return datetime.combine(day, time(12), UTC)


# A database is JSON text. A field is named by its path, such as `orders[3].due`. Its column is that path
# without the numbers of rows: `orders[].due`.


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of every field that is neither an object nor a list."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _fields(member, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for index, row in enumerate(value):
            yield from _fields(row, f"{path}[{index}]")
    else:
        yield path, value


def _field_differences(first: str, second: str) -> dict[str, tuple[Any, Any]]:
    """Return both values of each field in which two databases differ. A missing field counts as None."""
    if first == second:
        return {}
    old, new = dict(_fields(json.loads(first))), dict(_fields(json.loads(second)))
    return {path: (old.get(path), new.get(path)) for path in old | new if old.get(path) != new.get(path)}


def _columns_by_date(database: str) -> dict[date, list[str]]:
    """Return each date in a database, with the columns that hold it."""
    columns: defaultdict[date, list[str]] = defaultdict(list)
    for path, value in _fields(json.loads(database)):
        match = _ISO_DATE.match(value) if isinstance(value, str) else None
        if match:
            with suppress(ValueError):  # The value may only look like a date.
                day = date.fromisoformat(match[0])
                columns[day].append(re.sub(r"\[\d+\]", "[]", path))
    return {day: list(dict.fromkeys(names)) for day, names in columns.items()}


def _with_date_changed(database: str, column: str, old: date, new: date) -> str:
    """Return the database with one date replaced by another, throughout one column."""

    def changed(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: changed(member, f"{path}.{key}" if path else key) for key, member in value.items()}
        if isinstance(value, list):
            return [changed(row, f"{path}[]") for row in value]
        if path == column and isinstance(value, str):
            return value.replace(str(old), str(new))
        return value

    return json.dumps(changed(json.loads(database), ""))
