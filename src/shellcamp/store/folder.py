"""An output folder in which a command can resume its work.

The folder has one writer at a time. A setting may not change if old and new results would then be mixed.

Evaluations, runs, campaigns and the commands that make tasks each store their settings in a file of their
own. All of them ask `ResumableFolder` whether they wrote a folder, and whether they may resume in it.
"""

import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe, Section
from shellcamp.recipe.keys import find_setting, is_by_name, is_optional
from shellcamp.recipe.section import Flag, OverrideOf

WEIGHTS = "model.weights"
"""Stored beside a recipe's keys: a digest of the model's weights, if the model is a folder."""
TEACHER_WEIGHTS = "teacher.model.weights"
"""The same for a run's teacher."""


class ChangedSetting(NamedTuple):
    """A setting whose value differs from the stored one."""

    key: str
    before: Any
    after: Any


@dataclass(frozen=True)
class ResumableFolder:
    """A folder that a command fills, and goes on filling when it is started again."""

    path: Path
    record: str
    """The name of the file or folder inside it that shows that this command has begun there."""

    def has_begun(self) -> bool:
        """Tell whether the command has written to this folder before.

        If it has not, and the folder holds files that are not hidden, raise InputError.
        """
        if (self.path / self.record).exists():
            return True
        if self.path.is_file() or any(not path.name.startswith(".") for path in self.path.glob("*")):
            raise InputError(f"{self.path}: holds other files; give --out a new or empty folder")
        return False

    def check_settings(
        self,
        stored: Mapping[str, Any],
        now: Mapping[str, Any],
        is_fixed: Callable[[str], bool] = lambda key: True,
        root: type[Section] = Recipe,
    ) -> list[ChangedSetting]:
        """Raise InputError if a setting has changed that must not, and return the other changes.

        `stored` and `now` are the old and the new settings, by dotted key. `is_fixed` tells whether a key
        must stay as it was. `root` is the class that declares the keys and their defaults.
        """
        changes = changed_settings(stored, now, root)
        for key, before, after in changes:
            # A local model may have moved. The digest of its weights is compared in place of its path.
            moved = key == "model.name" and WEIGHTS in stored
            moved |= key == "teacher.model.name" and TEACHER_WEIGHTS in stored.keys() & now.keys()
            if is_fixed(key) and not moved:
                raise self.would_mix(f"{key} was {before!r} and is now {after!r}")
        return changes

    def would_mix(self, change: str) -> InputError:
        """Make the error that refuses a change, which is described in a clause."""
        return InputError(
            f"{self.path}: {change}, which would mix results; put it as it was, or pick another --out"
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other writers out. The lock ends with its process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be used as a folder ({error.strerror}); pick another --out"
        ) from error
    try:
        if not _take_lock(fd):
            raise InputError(f"{folder}: another shellcamp is writing here; wait, or pick another --out")
        yield
    finally:
        os.close(fd)


def is_locked(folder: Path) -> bool:
    """Tell whether a writer holds the folder. One that is missing, or cannot be opened, has no writer."""
    try:
        fd = os.open(folder, os.O_RDONLY)
    except OSError:
        return False
    try:
        return not _take_lock(fd)
    finally:
        os.close(fd)


def _take_lock(fd: int) -> bool:
    """Lock an open folder until it is closed, and tell whether that worked."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def changed_settings(
    stored: Mapping[str, Any], now: Mapping[str, Any], root: type[Section] = Recipe
) -> list[ChangedSetting]:
    """List the differences between the `stored` settings and those of `now`, both by dotted key.

    `root` is the class that declares the keys. Keys that it does not declare are compared as they are. Three
    rules let a folder that an earlier version of shellcamp wrote resume:

    - A key that was not stored is taken to have had its default.
    - A stored key that its table no longer declares is ignored.
    - A secret key is ignored if no digest of it was stored, since its old value is unknown.
    """
    changes = []
    for key in sorted(stored.keys() | now.keys()):
        setting = find_setting(key, root)
        is_retired = setting.is_unknown and setting.fields and key not in now and key != WEIGHTS
        was_never_stored = setting.has(Flag.SECRET) and key not in stored
        before, after = _value(stored, key, root), _value(now, key, root)
        if before != after and not is_retired and not was_never_stored:
            changes.append(ChangedSetting(key, before, after))
    return changes


def _value(settings: Mapping[str, Any], key: str, root: type[Section]) -> Any:
    """Return a key's value. A key that is left out has its default, if the settings have its table."""
    if key in settings:
        return settings[key]
    setting = find_setting(key, root)
    if setting.marks(OverrideOf):  # Such a table holds only the keys that were set.
        return None
    table = key.rpartition(".")[0]
    may_be_absent = any(is_optional(field) or is_by_name(field) for field in setting.fields)
    if may_be_absent and not any(other.startswith(f"{table}.") for other in settings):
        return None
    return setting.default
