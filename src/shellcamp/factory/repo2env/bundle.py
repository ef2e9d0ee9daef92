"""A task's identity as Repo2RLEnv computes it. Its labels are no part of that."""

import hashlib
import json
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import hash_file, read_toml
from shellcamp.core.task import Record
from shellcamp.environments.digests import entries_below
from shellcamp.factory.audit.evidence import LABELS

_FOLDERS, _FILES = ("environment/", "solution/", "tests/"), ("task.toml", "instruction.md")
_DRAFT = ".task.toml.partial"  # A labelling that was killed leaves it, and the next takes it away.


class Bundle(Record):
    hash: str
    objection: str
    """Why Repo2RLEnv would refuse the folder. We read more: any mode with the right run bit, any file."""


def with_labels(config: Mapping[str, Any], labels: Mapping[str, Any]) -> dict[str, Any]:
    """The configuration with these in place of its `bundle_hash` and `evaluation`."""
    metadata = config.get("metadata", {})
    rest = {k: v for k, v in metadata.get("repo2env", {}).items() if k not in LABELS}
    return {**config, "metadata": metadata | {"repo2env": rest | dict(labels)}}


def read_bundle(task: Path) -> Bundle:
    """One without the table is hashed as it will be once labelled. Raises InputError if it has no hash."""
    config = read_toml(task / "task.toml")
    if not isinstance(own := config.get("metadata", {}).get("repo2env", {}), dict):
        raise InputError(f"{task / 'task.toml'}: metadata.repo2env = {own!r}; make it a table")
    tracked, runnable = (_paths(task, own, key) for key in ("tracked_files", "executable_files"))
    files: dict[str, dict[str, Any]] = {}
    objections = []
    for entry in entries_below(task):
        name = entry.path.removeprefix(f"{task}/")
        if name == _DRAFT:
            continue
        if not entry.is_file(follow_symlinks=False):
            raise InputError(f"{entry.path}: a bundle holds no link or special file; put a plain file there")
        found = stat.S_IMODE(entry.stat().st_mode)
        listed = name in tracked or ("tracked_files" in own and name in _FILES)
        mode = 0o755 if (name in runnable if listed else found & 0o100) else 0o644
        if found != mode:
            objections.append(f"{name} has mode {found:o}, not {mode:o}")
        if name not in _FILES and not name.startswith(_FOLDERS):
            objections.append(f"{name} lies outside {', '.join(_FOLDERS)}")
        if name != "task.toml":
            files[name] = {"sha256": hash_file(entry.path)} | ({} if name in tracked else {"mode": mode})
    record = {"configuration": with_labels(config, {}), "files": files}
    text = json.dumps(record, sort_keys=True, separators=(",", ":"), default=str)
    return Bundle(hash=f"sha256:{hashlib.sha256(text.encode()).hexdigest()}", objection=[*objections, ""][0])


def _paths(task: Path, table: Mapping[str, Any], key: str) -> set[str]:
    paths = table.get(key, [])
    if not (isinstance(paths, list) and all(isinstance(path, str) for path in paths)):
        raise InputError(f"{task / 'task.toml'}: metadata.repo2env.{key} = {paths!r}; give a list of paths")
    return set(paths)
