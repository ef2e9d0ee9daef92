"""A benchmark's canary is found in any file of a task."""

from pathlib import Path

import pytest

from shellcamp.tasks import canaries
from tests.support.task_sets import CANARY, GUID, task


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (f"# {CANARY.upper()}".encode(), True),
        (CANARY.encode("utf-16"), True),
        (b"x" * 990 + CANARY.encode(), True),
        (f'CANARY_STRING = "set:{GUID}"'.encode(), True),
        (" ".join(["never", "appear", "in", "training", "corpora"]).encode(), True),
        ("-".join(["# some", "bench", "canary"]).encode(), True),
        (f'Roll out the canary: {{"web-canary": "{GUID}"}}'.encode(), False),
    ],
)
def test_canaries_are_found_in_any_file(content, found, monkeypatch):
    monkeypatch.setattr(canaries, "_CHUNK", 1000)
    (task("t") / "environment/data").write_bytes(content)
    assert bool(canaries.find_canary(Path("t"))) == found
