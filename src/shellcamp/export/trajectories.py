"""`atif`: one trajectory file for each rollout."""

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
from shellcamp.export.source import run_of
from shellcamp.formats.atif import agent_name, trajectory
from shellcamp.formats.harbor_jobs import read_object
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import Manifest, read_manifest


class TrajectoryExport(Record):
    format: str = "atif"
    source: Path
    path: Path
    trajectories: int
    files: tuple[str, ...]


def export_trajectories(run: Path, out: Path) -> TrajectoryExport:
    """Of an evaluation, of a run's last evaluated stage, or of its `sft`, `distill` or `rl` folder."""
    parent = run_of(run)
    source = run if parent else evaluation_folder(run)
    manifest = read_manifest(parent or source)
    if out.resolve().is_relative_to((source / "rollouts").resolve()):
        raise InputError(f"--out {out}: the rollouts themselves are kept there; pick another folder")
    store = RolloutStore(source / "rollouts")
    places = {rollout.key: _place(source, rollout.key) for rollout in store}
    if not places:
        raise InputError(f"{source}: holds no rollouts yet; start the same command again to go on")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out}: is a file; pick another place, or a folder")
    with draft_for(target := out.resolve()) as draft:
        for name, identity in places.values():
            if os.path.lexists(out / name) and read_object(out / name).get("trajectory_id") != identity:
                raise InputError(
                    f"{out / name}: is not an export of {source}; move it, or pick another --out"
                )
        written = []
        for key, (name, identity) in places.items():
            if rollout := store.get(key):  # Read again, since all of a run's rollouts may not fit in memory.
                text = json.dumps(_trajectory(rollout, manifest, identity))
                (draft / name).write_text(text + "\n")
                written.append(name)
        publish(draft, target)
    return TrajectoryExport(source=source, path=out, trajectories=len(written), files=tuple(written))


def _place(source: Path, key: Key) -> tuple[str, str]:
    """A file name, and an id by which a later export knows the file as its own."""
    words = re.sub(r"[^A-Za-z0-9_-]+", "-", key.task)[-60:].lstrip("-")
    task, run = (
        hashlib.sha256(ascii(text).encode()).hexdigest()[:10] for text in (key.task, str(source.resolve()))
    )
    stem = "-".join(str(part) for part in (words or None, task, key.group, key.attempt) if part is not None)
    return f"{stem}.json", f"{run}-{stem}"


def _trajectory(rollout: Rollout, manifest: Manifest, identity: str) -> dict[str, Any]:
    name = agent_name(rollout, manifest)
    are_output = name in AGENTS and spec_named(name).user_messages_are_output
    return trajectory(rollout, manifest, identity, user_messages_are_output=are_output)
