"""A stage's checkpoint is whole or absent."""

import pytest

from shellcamp.store.checkpoints import StageStore


async def test_a_half_written_checkpoint_is_never_used(tmp_path):
    async def whole(folder):
        (folder / "weights").write_text("whole")

    async def fail(folder):
        (folder / "weights").write_text("half")
        raise OSError("disk full")

    store = StageStore(tmp_path)
    await store.save(whole, {"step": 1})
    with pytest.raises(OSError, match="disk full"):
        await store.save(fail, {"step": 2})
    assert store.resume() == {"step": 1} and (store.latest() / "weights").read_text() == "whole"
