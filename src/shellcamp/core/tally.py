"""What was dropped from a stage's data or changed in it, counted by reason."""

import logging
from collections import Counter, defaultdict
from typing import Any

logger = logging.getLogger(__name__)
_PLACES = 20


class Tally:
    def __init__(self) -> None:
        self.read = 0
        self._counts: dict[str, Counter[str]] = {"dropped": Counter(), "changed": Counter()}
        self._places: dict[str, list[str]] = defaultdict(list)

    def drop(self, reason: str, place: str) -> None:
        self._add("dropped", reason, place)

    def change(self, reason: str, place: str) -> None:
        self._add("changed", reason, place)

    def dropped(self, reason: str) -> int:
        return self._counts["dropped"][reason]

    def _add(self, fate: str, reason: str, place: str) -> None:
        self._counts[fate][reason] += 1
        if len(self._places[reason]) < _PLACES:
            self._places[reason].append(place)

    def summary(self) -> dict[str, Any]:
        return {"read": self.read} | {
            fate: {reason: {"count": n, "first": self._places[reason]} for reason, n in counts.most_common()}
            for fate, counts in self._counts.items()
        }

    def lines(self) -> list[str]:
        return [
            f"{fate} {n} of {self.read}: {reason} ({'; '.join(self._places[reason][:3])}{'; ...' * (n > 3)})"
            for fate, counts in self._counts.items()
            for reason, n in counts.most_common()
        ]

    def warn(self, stage: str) -> None:
        for line in self.lines():
            logger.warning("%s %s", stage, line)
