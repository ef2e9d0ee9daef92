"""Does a tool task's result depend on the clock or on random numbers? Replays decide, never the source."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from shellcamp.core.errors import SetupError
from shellcamp.factory.audit import fields
from shellcamp.factory.audit.tool_replays import SEED, Replays, Run

# Each differs from now in its weekday and its hour too.
_FAR = timedelta(days=3653, hours=7, minutes=13)
_AHEAD = (timedelta(days=1, hours=12), timedelta(days=45, hours=17), timedelta(days=400, hours=3), _FAR)
_BACK = (timedelta(days=-30, hours=5), timedelta(days=-400, hours=9), -_FAR)
_SEEDS, _MOST_DATES = 4, 24
_MAY_VARY = re.compile(r"\b(today|now|utcnow|time\.time(_ns)?)\b *[(),]|\b(random|uuid|secrets|urandom)\b")
_TIMELIKE = re.compile(r"\d\d:\d\d|\d{4}-\d\d-\d\d|\b[12]\d{9}|\b20\d{10}")


async def check_chance(replays: Replays, first: Run, source: str) -> None:
    """`first` is the solution, today. The source only says where more replays may pay."""
    now = datetime.now(UTC).replace(microsecond=0)
    other = await replays.solve(now + _FAR, SEED + 1)
    steady = first.passed and other.passed and other.replay.hash == first.replay.hash
    if steady and not _MAY_VARY.search(source):
        return
    again = await replays.solve()
    seeded = [await replays.solve(seed=SEED + n) for n in range(1, (replays.settings.repeats or _SEEDS) + 1)]
    if again.passed != first.passed:
        replays.report("flaky", "the same replay gets different verdicts", first, unsteady=True)
        return
    if odd := next((run for run in seeded if run.passed != first.passed), None):
        good, bad = (first, odd) if first.passed else (odd, first)
        reason = f"verify varies too: the solution fails with some seeds ({bad.attempt.log})"
        replays.report("random", f"{reason}; {_where(good, bad)}", odd)
        return
    if not first.passed:
        await _find_its_day(replays, first, now)
        return
    moved = [(now + step, await replays.solve(now + step)) for step in (*_AHEAD, *_BACK)]
    await _check_verdicts(replays, first, now, moved)
    _check_hash(replays, first, again, seeded, [run for _, run in moved if run.passed])


async def _check_verdicts(
    replays: Replays, first: Run, now: datetime, moved: list[tuple[datetime, Run]]
) -> None:
    if failed := next(((when, run) for when, run in moved if not run.passed), None):
        when, run = failed
        cause = await _cause(replays, (now, first), (when, run))
        # The past does not come again, so a task that only failed then is fit for use.
        replays.report("clock", cause, run, fault=when > now)
    idle = await replays.run("nop", "doing nothing", [], now + _FAR)
    if idle.passed and all(each.kind != "nop_passes" for each in replays.findings):
        replays.report("clock", f"verify varies too: {idle.attempt.probe.title} passes", idle)


def _check_hash(replays: Replays, first: Run, again: Run, seeded: list[Run], moved: list[Run]) -> None:
    def changes(run: Run) -> dict[str, tuple[object, object]]:
        return fields.differences(first.replay.database, run.replay.database)

    # The clock runs on between two replays, and not every source of randomness takes the seed.
    unseeded = {path for path, (old, _) in changes(again).items() if not _TIMELIKE.search(str(old))}
    by_clock = {path: run for run in moved for path in changes(run) if path not in unseeded}
    by_seed = {path: run for run in (again, *seeded) for path in changes(run) if path not in by_clock}
    for kind, cause, found in (("clock", "the clock", by_clock), ("random", "random numbers", by_seed)):
        if found and all(each.kind != kind for each in replays.findings):
            path, more = next(iter(found)), f" and {len(found) - 1} more" * (len(found) > 1)
            reason = f"only the hash varies: {path}{more} changed with {cause}, and verify accepted each"
            replays.report(kind, reason, found[path], fault=False)


async def _find_its_day(replays: Replays, first: Run, now: datetime) -> None:
    """The solution fails today. If it once passed, that was most likely near a date in its database."""
    by_field = defaultdict(list)
    for day, paths in sorted(fields.dates(first.replay.untouched).items()):
        for path in paths:
            by_field[path].append(day)
    # Field by field, or the one promotion would be lost among hundreds of receipts.
    share = max(1, _MOST_DATES // max(1, len(by_field)))
    days = {day for held in by_field.values() for day in held[:: math.ceil(len(held) / share)]}
    # And the day after, since what begins on a day may begin in its afternoon.
    clocks = [_noon(day) + timedelta(days=n) for day in sorted(days)[-_MOST_DATES:] for n in (0, 1)]
    for when in sorted({*clocks, *(now + step for step in (*_BACK, *_AHEAD))}, key=lambda at: abs(at - now)):
        if (run := await replays.solve(when)).passed:
            replays.report("clock", await _cause(replays, (when, run), (now, first)), run)
            return


async def _cause(replays: Replays, passing: tuple[datetime, Run], failing: tuple[datetime, Run]) -> str:
    """Halves the days between the two, down to the one on which the verdict turns."""
    (good, passed), (bad, failed) = ((when.date(), run) for when, run in (passing, failing))
    while abs((bad - good).days) > 1:
        middle = good + timedelta(days=(bad - good).days // 2)
        if (run := await replays.solve(_noon(middle))).passed:
            good, passed = middle, run
        else:
            bad, failed = middle, run
    held = await _deciding_field(replays, passed.replay.untouched, good, bad)
    return (
        f"verify varies too: the solution passes on {good} and fails on {bad} ({failed.attempt.log})"
        f"{held and f', because of {held}'}; {_where(passed, failed)}"
    )


async def _deciding_field(replays: Replays, database: str, good: date, bad: date) -> str:
    """One that holds either day, and whose move by two days makes the solution pass on the bad one."""
    known = fields.dates(database)
    for day, column in [(at, name) for at in (good, bad) for name in known.get(at, ())][:_MOST_DATES]:
        moved = fields.redated(database, column, day, day + 2 * (bad - good))
        with suppress(SetupError):  # The schema may forbid it.
            found = await replays.environment.replay(
                replays.gold, clock=_noon(bad).timestamp(), seed=SEED, on=moved
            )
            if (found.verify or 0) >= 1:
                return f"{column} = {day}"
    return ""


def _where(passed: Run, failed: Run) -> str:
    found = fields.differences(passed.replay.database, failed.replay.database)
    if not found:
        return "the database is the same, so the cause is in verify"
    # A time stamp differs in any case, and explains nothing.
    path = next(
        (path for path, (old, _) in found.items() if not _TIMELIKE.search(str(old))), next(iter(found))
    )
    good, bad = (repr(value)[:60] for value in found[path])
    return f"the tools leave {path} = {good} where it passes, and {bad} where it fails"


def _noon(day: date) -> datetime:
    return datetime.combine(day, time(12), UTC)
