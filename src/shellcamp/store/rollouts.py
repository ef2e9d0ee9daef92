"""A folder of rollouts. Each is written to a file of its own as soon as it ends."""

import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from shellcamp.core.records import Key, Rollout
from shellcamp.store.documents import Corrupt, read_document, write_document
from shellcamp.store.index import RolloutIndex, StoredRow

logger = logging.getLogger(__name__)
_DAMAGED = "%s is damaged, and counts as not run"


class RolloutStore:
    """Stores rollouts by their keys. Iterating over it reads them all, in the order of their files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = RolloutIndex(folder)
        self.judgements = folder.with_name("judgements")
        """The folder in which the judge's answers about these rollouts are kept."""

    def _path(self, key: Key) -> Path:
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", key.task)[-60:]
        # The hash keeps apart names that differ only in case or in odd characters.
        digest = hashlib.sha256(key.task.encode(errors="replace")).hexdigest()[:10]
        return self._folder / group_folder(key) / f"{name}.{digest}.{key.attempt}.json"

    def artifacts(self, key: Key) -> Path:
        """Return the folder for a rollout's artifacts, which are the files taken from its sandbox.

        It lies outside the folder of rollouts, so that no file of an agent's can be read as a rollout.
        """
        return self._folder.with_name("artifacts") / self._path(key).relative_to(self._folder).with_suffix("")

    def payment(self, key: Key) -> Path:
        """Return the file that breaks the rollout's training reward down into its terms."""
        return self._folder.with_name("payments") / self._path(key).relative_to(self._folder)

    def put(self, rollout: Rollout) -> None:
        """Store a rollout, in place of any earlier one with the same key."""
        path = self._path(rollout.key)
        write_document(path, rollout.model_dump(mode="json"), durable=False)
        self._index.add(rollout, path)

    def rows(self) -> list[StoredRow]:
        """Return how each rollout ended, in no set order. This is far quicker than reading the rollouts."""
        rows, damaged = self._index.read()
        for path in damaged:
            logger.warning(_DAMAGED, path)
        return rows

    def get(self, key: Key) -> Rollout | None:
        """Read one rollout. The result is None if it has not run, or if its file is damaged."""
        return _read(self._path(key))

    def __iter__(self) -> Iterator[Rollout]:
        rollouts = map(_read, sorted(self._folder.rglob("*.json")))
        return (rollout for rollout in rollouts if rollout is not None)


def group_folder(key: Key) -> str:
    """Return the name of the subfolder for the files of an RL group. It is empty outside RL."""
    return "" if key.group is None else f"{key.group:07d}"


def _read(path: Path) -> Rollout | None:
    if not path.exists():
        return None
    try:
        return Rollout.model_validate(read_document(path))
    except (Corrupt, ValidationError):
        logger.warning(_DAMAGED, path)
        return None
