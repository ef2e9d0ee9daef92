"""The results of `tasks calibrate`, `split`, `overlap` and `label`, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shellcamp.cli.printing import print_table, say

if TYPE_CHECKING:
    from shellcamp.factory.repo2env.command import Labelled
    from shellcamp.factory.repo2env.labels import Label
    from shellcamp.factory.sets.calibration import Calibration
    from shellcamp.factory.sets.overlap import Overlap, Overlaps
    from shellcamp.factory.sets.splitting import Split

_MOST_LINES, _MOST_ROWS = 40, 200


def _some(lines: Sequence[str]) -> None:
    for line in lines[:_MOST_LINES]:
        say(f"  {line}")
    if len(lines) > _MOST_LINES:
        say(f"  {len(lines) - _MOST_LINES} more are in --json")


def _table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print_table(headers, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        say(f"{len(rows) - _MOST_ROWS} more are in --json")


def print_calibration(result: Calibration) -> None:
    rows = [
        (
            each.task,
            f"{each.passed}/{each.scored}",
            "-" if each.rate is None else f"{each.rate:.2f}",
            "[{:.2f}, {:.2f}]".format(*each.ci95) if each.ci95 else "-",
            each.errors,
            each.place,
        )
        for each in result.tasks
    ]
    _table(("task", "passed", "rate", "95% interval", "errors", "band"), rows)
    if errors := [f"{each.task}: {each.error[:300]}" for each in result.tasks if each.error]:
        say("Errors are left out of the rates, and the same command tries them again:")
        _some(errors)
    if tampered := sum(each.tampered for each in result.tasks):
        say(f"{tampered} rollouts tampered with the test runner, and count as failures")
    counts = Counter(each.place for each in result.tasks)
    others = ", ".join(f"{counts[place]} {place}" for place in ("below", "above", "unmeasured"))
    low, high = result.band
    say(f"{counts['inside']} of {len(rows)} tasks are in the band from {low:g} to {high:g}; {others}")
    say(f"Results: {result.results}")
    say(f"Selected tasks: {result.path}" if result.path else "To copy them, add --out DIR")


def print_split(result: Split) -> None:
    say(f"Removed: {len(result.removed)} of {result.tasks} tasks")
    _some([f"{each.task}: {each.reason}" for each in result.removed])
    rows = [
        (name, len(part.tasks), part.families, f"{part.share:.1%}", f"{part.wanted:.1%}")
        for name, part in result.parts.items()
    ]
    print_table(("part", "tasks", "families", "share", "wanted"), rows)
    say(f"The parts are in {result.path}" if result.path else "To write the parts, add --out DIR")


def _overlap(hit: Overlap, words: int) -> str:
    found = [f"a canary in {hit.canary}"] if hit.canary else []
    if hit.same_as:
        found.append(f"the instruction of {hit.same_as}")
    elif passage := hit.passage:
        found.append(f"{passage.share:.0%} of its {words}-grams, as in {passage.of}: {passage.text}")
    return f"{hit.task}: {'; '.join(found)}"


def print_overlaps(result: Overlaps) -> None:
    hits = result.overlapping
    say(f"{len(hits)} of {result.tasks} tasks overlap the benchmark or carry a canary")
    worst = sorted(hits, key=lambda h: (not h.canary, not h.same_as, -h.passage.share if h.passage else 0))
    _some([_overlap(hit, result.words) for hit in worst])
    if result.unread:
        say(f"Not compared, as their instruction cannot be read: {len(result.unread)}")
        _some([str(path) for path in result.unread])
    if result.path:
        say(f"The {result.clean} clean tasks are in {result.path}")


def _describe(label: Label | None) -> str:
    if not label:
        return ""
    return label.status + {"backed": "", "claim": " (a claim)", "void": " (void)"}[label.standing]


def print_labels(found: Sequence[Labelled], dry_run: bool) -> None:
    rows = [(each.task, each.audit or "", _describe(each.label), each.action, each.note) for each in found]
    _table(("task", "audit", "label", "action", "note"), rows)
    counts = ", ".join(f"{count} {action}" for action, count in Counter(e.action for e in found).items())
    say(f"Without --dry-run: {counts}" if dry_run else counts)
