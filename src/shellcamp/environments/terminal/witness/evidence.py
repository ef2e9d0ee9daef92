"""What the witness saw in one run of a verifier."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from shellcamp.sandbox.base import JOURNAL, REWARD_FILES


@dataclass(frozen=True)
class RunnerRun:
    """One run of pytest or unittest."""

    runner: str
    finished: bool
    passed: int = 0
    failed: int = 0


class WitnessEvidence:
    """The witness's journal, with the reward file and the exit status that the verifier left.

    A record is a kind and its fields, with tabs between them and a NUL at the end. Code in the sandbox can
    write anything there, so a malformed record must do no harm.
    """

    def __init__(self, files: Mapping[str, bytes], exit_code: int | None) -> None:
        self.exit_code = exit_code or 0
        self.reward_name = next((name for name in REWARD_FILES if name in files), "")
        self.reward_text = files.get(self.reward_name, b"").decode(errors="replace")
        self._records: dict[str, list[str]] = defaultdict(list)
        for record in files.get(JOURNAL, b"").decode(errors="replace").split("\0"):
            kind, _, fields = record.partition("\t")
            self._records[kind].append(fields)

    def has(self, kind: str) -> bool:
        return kind in self._records

    def records(self, kind: str, width: int) -> list[list[str]]:
        """Return the records of a kind that have `width` fields. The last field may hold tabs."""
        split = (record.split("\t", width - 1) for record in self._records.get(kind, ()))
        return [fields for fields in split if len(fields) == width]

    def about_reward(self, kind: str) -> list[str]:
        """Return what the records of a kind say about the reward file that counts."""
        return [text for name, text in self.records(kind, 2) if name == self.reward_name]

    @property
    def runs(self) -> list[RunnerRun]:
        """The runs that were meant to run tests, and not only to list them."""
        listed = {name for (name,) in self.records("listed", 1)}
        counts = {
            name: (int(passed[:9]), int(failed[:9]))
            for name, passed, failed in self.records("ended", 3)
            if passed.isdecimal() and failed.isdecimal()
        }
        return [
            RunnerRun(runner, name in counts, *counts.get(name, ()))
            for name, runner in self.records("began", 2)
            if name not in listed
        ]

    def ran(self, runner: str) -> bool:
        """Tell whether "python" ran a program, or "pytest" or "unittest" ran tests."""
        return self.has("ran") if runner == "python" else any(run.runner == runner for run in self.runs)

    def was_printed(self, text: str) -> bool:
        """Tell whether `text` is what the task's shell scripts last printed into the reward file."""
        printed = ""
        for part in reversed(self.about_reward("printed")[-1000:]):
            printed = part + printed
            if printed == text:
                return True
        return False


NO_EVIDENCE = WitnessEvidence({}, None)
"""What there is of a verifier that never started."""
