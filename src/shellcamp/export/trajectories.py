"""The format `atif`: a JSON file for each rollout, in the Agent Trajectory Interchange Format.

That is the format in which Harbor, a framework for evaluating agents, stores what an agent did.
"""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from shellcamp.agents.spec import spec_named
from shellcamp.agents.table import AGENTS
from shellcamp.core.errors import InputError
from shellcamp.core.records import Key, Rollout
from shellcamp.core.task import Record
from shellcamp.evals.results import evaluation_folder
from shellcamp.export.drafts import draft_for, publish
from shellcamp.formats.atif import agent_name, trajectory
from shellcamp.formats.harbor_jobs import read_object
from shellcamp.store.lineage import run_of
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, read_manifest

_MAX_TASK_CHARACTERS = 60
"""A file's name holds at most this much of the end of its task's name."""


class TrajectoryExport(Record):
    """The folder that an export of trajectories wrote, and the files in it."""

    format: str = "atif"
    source: Path
    path: Path
    trajectories: int
    files: tuple[str, ...]


def export_trajectories(run: Path, out: Path) -> TrajectoryExport:
    """Export an evaluation, a run's last evaluated stage, or a run's `sft`, `distill` or `rl` folder.

    A file in `out` is replaced only if an earlier export of the same rollout wrote it.
    """
    parent = run_of(run)
    source = run if parent else evaluation_folder(run)
    manifest = read_manifest(parent or source)
    if out.resolve().is_relative_to((source / "rollouts").resolve()):
        raise InputError(f"--out {out}: the rollouts themselves are kept there; pick another folder")
    store = RolloutStore(source / "rollouts")
    names = {rollout.key: _file_name_and_id(source, rollout.key) for rollout in store}
    if not names:
        raise InputError(f"{source}: holds no rollouts yet; start the same command again to go on")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out}: is a file; pick another place, or a folder")
    target = out.resolve()
    with draft_for(target) as draft:
        for name, identity in names.values():
            if os.path.lexists(out / name) and read_object(out / name).get("trajectory_id") != identity:
                raise InputError(
                    f"{out / name}: is not an export of {source}; move it, or pick another --out"
                )
        written = []
        for key, (name, identity) in names.items():
            # Each rollout is read again, since all of them together may not fit in memory.
            if rollout := store.get(key):
                text = json.dumps(_trajectory(rollout, manifest, identity))
                (draft / name).write_text(text + "\n")
                written.append(name)
        publish(draft, target)
    return TrajectoryExport(source=source, path=out, trajectories=len(written), files=tuple(written))


def _file_name_and_id(source: Path, key: Key) -> tuple[str, str]:
    """Return a rollout's file name, and the id by which a later export knows the file as its own."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", key.task)[-_MAX_TASK_CHARACTERS:].lstrip("-")
    parts = [readable] if readable else []
    parts.append(_short_digest(key.task))
    if key.group is not None:
        parts.append(str(key.group))
    parts.append(str(key.attempt))
    stem = "-".join(parts)
    return f"{stem}.json", f"{_short_digest(str(source.resolve()))}-{stem}"


def _short_digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:10]


def _trajectory(rollout: Rollout, manifest: Manifest, identity: str) -> dict[str, Any]:
    name = agent_name(rollout, manifest)
    are_output = name in AGENTS and spec_named(name).user_messages_are_output
    return trajectory(rollout, manifest, identity, user_messages_are_output=are_output)
