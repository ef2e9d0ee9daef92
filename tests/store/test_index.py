"""The index of a folder of rollouts agrees with the files, whatever happened to either."""

import json
import os
import random
from dataclasses import astuple
from pathlib import Path

import pytest

from shellcamp import Rollout
from shellcamp.core.records import Key
from shellcamp.store import index
from shellcamp.store.index import RolloutIndex
from shellcamp.store.rollouts import RolloutStore
from tests.support.evaluation import evaluate
from tests.support.processes import cli
from tests.support.tasks import write_task

FOLDER, INDEX = Path("out/rollouts"), Path("out/rollouts.index")


def outcomes(rows):
    return sorted((row.group or 0, row.task, row.attempt, row.reward, row.error) for row in rows)


def from_files():
    each = RolloutStore(FOLDER)
    return sorted((r.key.group or 0, r.key.task, r.key.attempt, r.reward, r.error) for r in each)


@pytest.mark.parametrize("seed", range(8))
def test_rows_are_those_of_the_files_after_retries_crashes_and_deletions(seed):
    chance, store, kept = random.Random(seed), RolloutStore(FOLDER), RolloutIndex(FOLDER)
    for turn in range(60):
        key = Key(task=chance.choice(["a", "A", "b\n/é"]), group=chance.choice([None, 1, 2]))
        reward = chance.choice([0.0, 1.0, None])
        before = INDEX.read_bytes() if INDEX.exists() else b""
        store.put(Rollout(key=key, stop="s", reward=reward, error="no\nverdict" if reward is None else None))
        files, mishap = sorted(FOLDER.rglob("*.json")), chance.randrange(10)
        if mishap < 2:  # Killed before the line was whole. A later start writes at a later time.
            INDEX.write_bytes(INDEX.read_bytes()[: len(before) + chance.randrange(40)])
            os.utime(store._path(key), ns=(turn, turn))
        elif mishap == 2:
            chance.choice(files).unlink()
        elif mishap == 3:
            chance.choice(files).write_text('{"format": 1, "key"')
        elif mishap == 4 and turn % 3 == 0:
            INDEX.unlink()
        assert outcomes(RolloutStore(FOLDER).rows()) == outcomes(kept.read()[0]) == from_files()


def test_only_files_that_the_index_does_not_vouch_for_are_opened(monkeypatch):
    store, opened, read = RolloutStore(FOLDER), [], index.read_document
    monkeypatch.setattr(index, "read_document", lambda path: opened.append(path.name[0]) or read(path))
    for task in "abc":
        store.put(Rollout(key=Key(task=task), stop="s", reward=1, tampering=("x",), warnings=("w",)))
    indexed = sorted(map(astuple, store.rows()))  # `==` on rows leaves out file, size and time.
    assert not opened
    lines = INDEX.read_bytes().split(b"\n")
    INDEX.write_bytes(b"\n".join([lines[1], b"\0\0\xff", lines[2].replace(b"[3,", b"[4,"), b"[3]", lines[3]]))
    assert sorted(map(astuple, RolloutStore(FOLDER).rows())) == indexed
    assert opened == ["b"]


@pytest.mark.heavy
def test_a_reports_rows_hold_nothing_of_the_index():
    evaluate(write_task("t"))
    (row,) = json.loads(cli("report", "out", "--json").stdout)["rollouts"]
    assert (row["task"], row["reward"], row["tampering"]) == ("t", 1, [])
    assert not row.keys() & {"file", "size", "written_ns"}
