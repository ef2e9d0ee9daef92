"""What the synthesis of terminal tasks and of tool tasks have in common, above all the rule for resuming."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from shellcamp.factory.repair.drafts import DRAFTS
from shellcamp.factory.repair.edits import Text
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.folder import ResumableFolder

MAX_COUNT = 100_000
"""The most tasks or families that one command may ask for."""

SynthResult = Literal["kept", "rejected", "unanswered", "blocked", "unfinished"]
"""What became of one task that was asked for.

- `kept` means that it lies in the output folder.
- `rejected` means that its last draft was not good enough.
- `unanswered` means that the model gave no usable draft.
- `blocked` means that the draft could not be judged here.
- `unfinished` means that the budget of tokens ran out first.
"""

NonBlankText = Annotated[Text, Field(pattern=r"\S")]
"""The text of a file in a model's answer, which must hold more than white space."""


def begin_or_resume(
    out: Path, fixed: dict[str, Any], free: dict[str, Any], is_fixed: Callable[[str], bool] = lambda key: True
) -> None:
    """Record a start in the output folder. Once a draft exists, refuse changes of the `fixed` settings.

    The `free` settings may change, and are recorded at each start. `is_fixed` is asked about each changed key
    of `fixed`, and can let a key change that has no effect on the tasks.
    """
    folder = ResumableFolder(out, f"{DRAFTS}/synth.json")
    file = out / folder.record
    starts = []
    if folder.has_begun():
        stored = read_document(file)
        starts = stored.get("starts", [])
        has_drafts = any(file.parent.glob("synth-*/1"))
        if has_drafts:
            old = stored.get("settings", {})
            # Another kind of task changes most other settings too, so the kind is the one to name.
            folder.check_settings(old, fixed, lambda key: key == "kind")
            folder.check_settings(old, fixed, is_fixed)
    starts.append({"at": datetime.now(UTC).isoformat(timespec="seconds")} | free)
    write_document(file, {"settings": fixed, "starts": starts})
