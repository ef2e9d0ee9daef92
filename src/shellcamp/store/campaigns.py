"""A campaign's memory: the events in its journal, and the state that follows from them.

A campaign runs training trials one after another. A trial must pass gates, which are evaluations on the
development tasks, the held-out tasks and the benchmark. A blocker is something that the campaign needs and
lacks, such as a GPU. Their records are in `core/trials.py`.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shellcamp.core.trials import Blocker, Gate, GateName, Standing, Stop, Trial
from shellcamp.store import journal
from shellcamp.store.documents import Corrupt, read_document

MEMORY = "memory.jsonl"
"""The journal of a campaign's events."""
STATUS = "status.json"
"""The seconds spent and the work in hand. It is rewritten every few seconds, so it is not in the journal."""
_GATES: tuple[GateName, ...] = ("dev", "held_out", "benchmark")
"""The gates that can support a claim, from the weakest to the strongest."""


class CampaignMemory:
    """The state of a campaign, rebuilt from its journal.

    Anyone may read it. A caller that records an event must hold the folder's lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings: dict[str, Any] = {}
        self.goal = ""
        self.digests: dict[str, str] = {}
        """For each gate, a digest of its tasks as they were first seen."""
        self.uses: dict[str, list[int]] = defaultdict(list)
        """For each gate, the numbers of the trials that were compared on it, in order."""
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
        """Append an event to the journal, and then apply it to this state.

        `_apply` shows the events, and the `content` that each one needs.
        """
        journal.append(self.folder / MEMORY, event, content)
        self._apply(event, content)

    def _apply(self, event: str, entry: Mapping[str, Any]) -> None:
        if event == "settings":
            self.settings = entry["settings"]
            self.goal = entry["goal"]
        elif event == "tasks":
            self.digests[entry["gate"]] = entry["digest"]
        elif event == "trial":
            trial = Trial.model_validate(entry["trial"])
            self._trials[trial.number] = trial
            self.stop = None
        elif event == "use":
            self.uses[entry["gate"]].append(entry["trial"])
        elif event == "blockers":
            self.blockers = tuple(map(Blocker.model_validate, entry["blockers"]))
        elif event == "stop":
            self.stop = Stop.model_validate(entry["stop"])
            if self.stop.reason == "infrastructure":
                # A trial that the stop interrupted is still running, and does not count.
                ended = (trial.number for trial in self.trials if trial.outcome != "running")
                self.halted_after = max(ended, default=None)
        elif event == "resume":
            self.stop = None

    @property
    def trials(self) -> list[Trial]:
        """All trials in their latest state. A trial's index is its number."""
        return list(self._trials.values())

    @property
    def best(self) -> Trial | None:
        """The last trial that was promoted, or else trial 0 once it has scored the base model."""
        for trial in reversed(self.trials):
            if trial.outcome in ("promoted", "baseline"):
                return trial
        return None

    def use(self, gate: GateName, trial: int) -> int:
        """Record that a trial is compared on a gate's tasks, and return the comparison's number, from 1.

        Promotion gets stricter with that number, so call this before the result is seen. A trial that is
        resumed keeps its number.
        """
        if trial not in self.uses[gate]:
            self.record("use", gate=gate, trial=trial)
        return self.uses[gate].index(trial) + 1

    def status(self) -> dict[str, Any]:
        """Read the status file. The result is empty if the file is missing or damaged."""
        with suppress(OSError, Corrupt):
            return read_document(self.folder / STATUS)
        return {}

    def seconds(self) -> float:
        """Return the seconds that the campaign has spent, over all its starts."""
        return max(float(self.status().get("seconds", 0)), sum(trial.seconds for trial in self.trials))

    def standing(self) -> Standing:
        """Sum the campaign up. Its claim rests on the strongest gate on which the best trial was compared."""
        best = self.best
        if best and best.number == 0:  # The base model supports no claim.
            best = None
        gate = _strongest_gate(best) if best else None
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
            uses={name: len(self.uses[name]) for name in _GATES},
            minutes=round(self.seconds() / 60, 1),
            blockers=self.blockers,
            stop=self.stop,
            trials=tuple(self.trials),
        )


def _strongest_gate(trial: Trial) -> Gate | None:
    for name in reversed(_GATES):
        if gate := trial.gate(name):
            return gate
    return None
