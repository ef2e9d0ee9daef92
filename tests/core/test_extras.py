"""A missing extra is the host's fault, so it exits with 1 whichever feature needs it."""

import io
import sys
from pathlib import Path

import pytest

from shellcamp.agents.mcp import require_mcp
from shellcamp.core import row_files
from shellcamp.core.errors import ShellcampError
from shellcamp.evals.model import require_torch
from shellcamp.export import files
from shellcamp.recipe import TrackingSettings
from shellcamp.store.tracking import require_trackers


@pytest.mark.parametrize(
    ("package", "extra", "use"),
    [
        ("mcp", "mcp", require_mcp),
        ("peft", "train", require_torch),
        ("trackio", "trackio", lambda: require_trackers(TrackingSettings(to=("trackio",)))),
        ("pyarrow", "train", lambda: list(row_files._parquet_rows(Path("rows.parquet")))),
        ("pyarrow", "train", lambda: files._write_parquet(iter(()), io.BytesIO())),
    ],
)
def test_a_missing_extra_is_named_and_is_no_bad_input(monkeypatch, package, extra, use):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ShellcampError, match=f"needs {package}; .* `{extra}` extra") as caught:
        use()
    assert caught.type is ShellcampError
