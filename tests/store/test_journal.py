"""A journal survives a write that was cut off."""

from pathlib import Path

import pytest

from shellcamp.store import journal
from shellcamp.store.documents import Corrupt


def test_a_journal_cut_at_any_byte_loses_only_its_last_line():
    file = Path("journal")
    for number in range(2):
        journal.append(file, "note", {"n": number, "text": "é\n\u2028"})
    whole = file.read_bytes()
    for cut in range(whole.index(b"\n") + 1, len(whole) + 1):
        file.write_bytes(whole[:cut])
        kept = [0, 1] if cut >= len(whole) - 1 else [0]
        assert [entry["n"] for entry in journal.read(file)] == kept
        journal.append(file, "note", {"n": 2})
        assert [entry["n"] for entry in journal.read(file)] == [*kept, 2]
        assert file.read_bytes().startswith(whole[:cut])
    file.write_bytes(whole[:20] + b"\n" + whole)
    with pytest.raises(Corrupt, match="journal:1: damaged"):
        journal.read(file)
