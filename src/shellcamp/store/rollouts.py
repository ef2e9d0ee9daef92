"""A folder of rollouts, one file each, written as each one ends."""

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
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = RolloutIndex(folder)
        self.judgements = folder.with_name("judgements")

    def _path(self, key: Key) -> Path:
        # The hash keeps apart names that differ only in case or in odd characters.
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", key.task)[-60:]
        digest = hashlib.sha256(key.task.encode(errors="replace")).hexdigest()[:10]
        group = "" if key.group is None else f"{key.group:07d}"
        return self._folder / group / f"{name}.{digest}.{key.attempt}.json"

    def artifacts(self, key: Key) -> Path:
        """Beside the rollouts, so that nothing an agent wrote can be read as one."""
        return self._folder.with_name("artifacts") / self._path(key).relative_to(self._folder).with_suffix("")

    def payment(self, key: Key) -> Path:
        """The file that says what training paid for the rollout, part by part."""
        return self._folder.with_name("payments") / self._path(key).relative_to(self._folder)

    def put(self, rollout: Rollout) -> None:
        path = self._path(rollout.key)
        write_document(path, rollout.model_dump(mode="json"), durable=False)
        self._index.add(rollout, path)

    def rows(self) -> list[StoredRow]:
        """How each ended, in no set order. Far quicker than reading them."""
        rows, damaged = self._index.read()
        for path in damaged:
            logger.warning(_DAMAGED, path)
        return rows

    def get(self, key: Key) -> Rollout | None:
        return _read(self._path(key))

    def __iter__(self) -> Iterator[Rollout]:
        return filter(None, map(_read, sorted(self._folder.rglob("*.json"))))


def _read(path: Path) -> Rollout | None:
    if not path.exists():
        return None
    try:
        return Rollout.model_validate(read_document(path))
    except (Corrupt, ValidationError):
        logger.warning(_DAMAGED, path)
        return None
