"""Parse the journal that the witness wrote during one run of a verifier.

The witness is our code that runs in the sandbox beside a task's tests. Its journal has these kinds of record.
NAME is a reward file's name, FILE is the file whose code acted, and PROGRAM is the script that the process
was started with.

    laid                             The host started the journal.
    printed NAME TEXT                The task's shell script printed into a reward file.
    opened NAME FILE                 Python code opened a reward file for writing.
    found NAME TEXT                  The reward file held this text before that.
    left NAME TEXT                   The reward file held this text when that Python ended.
    ran python                       Python ran a program.
    began ID RUNNER                  A run of pytest or unittest started.
    listed ID                        That run was not meant to run tests.
    ended ID PASSED FAILED           That run finished.
    rigged TEXT                      A runner's verdict contradicts what its tests did.
    marked                           A hidden test has a mark that skips it.
    left out FILE                    A hook or a settings file may have kept tests from running.
    act WHAT FILE CALLERS            Code skipped a test, or ended the tests early.
    hid failure FILE PROGRAM         Code turned a failure into exit status 0.
    replaced FUNCTION FILE PROGRAM   Code replaced a function of a library.
    replaced test FUNCTION FILE      Code replaced one of the tests' own functions.
    shadowed MODULE FILE PROGRAM     A file stood in for a module of a library.
    equals everything FILE PROGRAM   A class has an `__eq__` that is always true.
    changed PATH                     A file of the tests changed during the run.
    redefined COMMAND                A shell function took the place of a command.
    read FILE PATH                   Code outside the tests read one of their files.
    script PATH                      A shell script that mentions /tests was run.
    peeked                           The back end saw the tests being read before the verifier started.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from shellcamp.sandbox.base import JOURNAL, REWARD_FILES

_MAX_COUNT_DIGITS = 9
_MAX_PRINTS = 1000


def reward_file_name(files: Mapping[str, bytes]) -> str:
    """Return the name of the reward file that counts, if there is one. reward.json wins over reward.txt."""
    for name in REWARD_FILES:
        if name in files:
            return name
    return ""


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
        self.reward_name = reward_file_name(files)
        self.reward_text = files.get(self.reward_name, b"").decode(errors="replace")
        self._records: dict[str, list[str]] = defaultdict(list)
        for record in files.get(JOURNAL, b"").decode(errors="replace").split("\0"):
            kind, _, fields = record.partition("\t")
            self._records[kind].append(fields)

    def has(self, kind: str) -> bool:
        """Tell whether the journal has any record of this kind."""
        return kind in self._records

    def records(self, kind: str, width: int) -> list[list[str]]:
        """Return the records of a kind that have `width` fields. The last field may hold tabs."""
        split = (record.split("\t", width - 1) for record in self._records.get(kind, ()))
        return [fields for fields in split if len(fields) == width]

    def about_reward(self, kind: str) -> list[str]:
        """Return what the records of a kind say about the reward file that counts.

        For example, `about_reward("printed")` lists the texts that shell scripts printed into that file.
        """
        return [text for name, text in self.records(kind, 2) if name == self.reward_name]

    @property
    def runs(self) -> list[RunnerRun]:
        """The runs that were meant to run tests, and not only to list them."""
        only_listed = {run_id for (run_id,) in self.records("listed", 1)}
        counts = {}
        for run_id, passed, failed in self.records("ended", 3):
            if passed.isdecimal() and failed.isdecimal():
                counts[run_id] = int(passed[:_MAX_COUNT_DIGITS]), int(failed[:_MAX_COUNT_DIGITS])
        runs = []
        for run_id, runner in self.records("began", 2):
            if run_id not in only_listed:
                passes, failures = counts.get(run_id, (0, 0))
                runs.append(RunnerRun(runner, finished=run_id in counts, passed=passes, failed=failures))
        return runs

    def ran(self, runner: str) -> bool:
        """Tell whether "python" ran a program, or "pytest" or "unittest" ran tests."""
        if runner == "python":
            return self.has("ran")
        return any(run.runner == runner for run in self.runs)

    def was_printed(self, text: str) -> bool:
        """Tell whether `text` is what the task's shell scripts last printed into the reward file."""
        printed = ""
        for part in reversed(self.about_reward("printed")[-_MAX_PRINTS:]):
            printed = part + printed
            if printed == text:
                return True
        return False


NO_EVIDENCE = WitnessEvidence({}, None)
"""The evidence from a verifier that never started."""
