"""Count what was dropped from a stage's data or changed in it, by reason."""

import logging
from collections import Counter, defaultdict
from typing import Any

logger = logging.getLogger(__name__)
_KEPT_PLACES = 20
_SHOWN_PLACES = 3


class Tally:
    """The counts of the items that were dropped or changed, with the first few places for each reason."""

    def __init__(self) -> None:
        self.read = 0
        """How many items were read in all. The caller counts them."""
        self._counts: dict[str, Counter[str]] = {"dropped": Counter(), "changed": Counter()}
        self._places: dict[str, list[str]] = defaultdict(list)

    def drop(self, reason: str, place: str) -> None:
        """Note that the item at `place`, such as a file and a line, was left out."""
        self._add("dropped", reason, place)

    def change(self, reason: str, place: str) -> None:
        """Note that the item at `place` was kept in a changed form."""
        self._add("changed", reason, place)

    def dropped(self, reason: str) -> int:
        """Return how many items were left out for this reason."""
        return self._counts["dropped"][reason]

    def _add(self, outcome: str, reason: str, place: str) -> None:
        self._counts[outcome][reason] += 1
        if len(self._places[reason]) < _KEPT_PLACES:
            self._places[reason].append(place)

    def summary(self) -> dict[str, Any]:
        """Return the counts and places as JSON data, with the commonest reasons first.

        The form is `{"read": N, "dropped": {REASON: {"count": N, "first": [PLACE, ...]}}, "changed": {...}}`.
        """
        summary: dict[str, Any] = {"read": self.read}
        for outcome, counts in self._counts.items():
            summary[outcome] = {
                reason: {"count": count, "first": self._places[reason]}
                for reason, count in counts.most_common()
            }
        return summary

    def lines(self) -> list[str]:
        """Describe each reason in a line for the user."""
        lines = []
        for outcome, counts in self._counts.items():
            for reason, count in counts.most_common():
                places = "; ".join(self._places[reason][:_SHOWN_PLACES])
                if count > _SHOWN_PLACES:
                    places += "; ..."
                lines.append(f"{outcome} {count} of {self.read}: {reason} ({places})")
        return lines

    def warn(self, stage: str) -> None:
        """Log each of `lines` as a warning that begins with the stage's name."""
        for line in self.lines():
            logger.warning("%s %s", stage, line)
