"""A campaign's memory: the events in its journal, and what follows from them."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.trials import Blocker, GateName, Standing, Stop, Trial
from shellcamp.store import journal
from shellcamp.store.documents import Corrupt, read_document

MEMORY = "memory.jsonl"
STATUS = "status.json"
"""The seconds spent and the work in hand. It is rewritten every few seconds, so it is not in the journal."""


class CampaignMemory:
    """Anyone may read. To record, hold the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings: dict[str, Any] = {}
        self.goal = ""
        self.digests: dict[str, str] = {}
        """By gate: its tasks, as they were first seen."""
        self.uses: dict[str, list[int]] = defaultdict(list)
        """By gate: the trials that were compared on it, in order."""
        self.blockers: tuple[Blocker, ...] = ()
        self.stop: Stop | None = None
        self.halted_after: int | None = None
        """The last trial after which a fault of the host stopped the campaign."""
        self._trials: dict[int, Trial] = {}
        try:
            for entry in journal.read(folder / MEMORY):
                self._apply(entry["event"], entry)
        except (ValidationError, KeyError, TypeError) as error:
            raise Corrupt(f"{folder / MEMORY}: damaged; restore it, or use another folder") from error

    def record(self, event: str, **content: Any) -> None:
        journal.append(self.folder / MEMORY, event, content)
        self._apply(event, content)

    def _apply(self, event: str, entry: Mapping[str, Any]) -> None:
        if event == "settings":
            self.settings, self.goal = entry["settings"], entry["goal"]
        elif event == "tasks":
            self.digests[entry["gate"]] = entry["digest"]
        elif event == "trial":
            trial = Trial.model_validate(entry["trial"])
            self._trials[trial.number], self.stop = trial, None
        elif event == "use":
            self.uses[entry["gate"]].append(entry["trial"])
        elif event == "blockers":
            self.blockers = tuple(map(Blocker.model_validate, entry["blockers"]))
        elif event == "stop":
            self.stop = Stop.model_validate(entry["stop"])
            if self.stop.reason == "infrastructure":  # A stop within a trial is not one after it.
                ended = (trial.number for trial in self.trials if trial.outcome != "running")
                self.halted_after = max(ended, default=None)
        elif event == "resume":
            self.stop = None

    @property
    def trials(self) -> list[Trial]:
        """Each at the index of its number."""
        return list(self._trials.values())

    @property
    def best(self) -> Trial | None:
        """The last one that was promoted, else the base model."""
        return next((t for t in reversed(self.trials) if t.outcome in ("promoted", "baseline")), None)

    def use(self, gate: GateName, trial: int) -> int:
        """Count a comparison before its result is seen, and once only. The first is use 1."""
        if trial not in self.uses[gate]:
            self.record("use", gate=gate, trial=trial)
        return self.uses[gate].index(trial) + 1

    def status(self) -> dict[str, Any]:
        with suppress(OSError, Corrupt):
            return read_document(self.folder / STATUS)
        return {}

    def seconds(self) -> float:
        return max(float(self.status().get("seconds", 0)), sum(trial.seconds for trial in self.trials))

    def standing(self) -> Standing:
        best = self.best if self.best and self.best.number else None
        names: tuple[GateName, ...] = ("benchmark", "held_out", "dev")
        gate = next(filter(None, map(best.gate, names)), None) if best else None
        met = bool(gate and gate.name == "benchmark" and gate.outcome == "passed")
        if best and gate:
            claim = f"Trial {best.number} is the best so far. {gate.explanation}"
            claim += " The goal is met." if met else " The goal is not met."
        else:
            claim = "No checkpoint has been promoted, so nothing is claimed."
        return Standing(
            name=self.folder.resolve().name,
            goal=self.goal,
            goal_met=met,
            claim=claim,
            label=gate.label if gate else None,
            best=best.number if best else None,
            checkpoint=str(self.folder / best.checkpoint) if best else None,
            uses={name: len(self.uses[name]) for name in reversed(names)},
            minutes=round(self.seconds() / 60, 1),
            blockers=self.blockers,
            stop=self.stop,
            trials=tuple(self.trials),
        )
