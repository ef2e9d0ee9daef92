"""The three real trackers, kept on this machine, with their values read back."""

import json
import struct
import sys
from pathlib import Path

import pytest

from shellcamp.core.errors import ShellcampError
from shellcamp.recipe import TrackingSettings
from shellcamp.store.tracking import tracking

pytestmark = pytest.mark.heavy

OUT = Path("my run")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    home = tmp_path_factory.getbasetemp() / "trackers"
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(home / name))
    for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def from_trackio():
    from trackio.sqlite_storage import SQLiteStorage

    (run,) = SQLiteStorage.get_runs("camp")
    assert SQLiteStorage.get_run_config("camp", run)["rl.steps"] in (1, 2)
    rows = SQLiteStorage.get_logs("camp", run)
    return {(key, row["step"]): value for row in rows for key, value in row.items() if "/" in key}


def wandb_records(file):
    """After the file's header of seven bytes, each record has a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = file.read_bytes(), 7
    while at < len(data):
        _, size, _ = struct.unpack_from("<IHB", data, at)
        yield Record.FromString(data[at + 7 : (at := at + 7 + size)])


def from_wandb():
    import wandb

    wandb.teardown()
    records = [record for file in OUT.glob("wandb/offline-*/*.wandb") for record in wandb_records(file)]
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    axes = {record.metric.glob_name: record.metric.step_metric for record in records}
    found = {}
    for record in records:
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for key, value in row.items():
            if "/" in key and key != (axis := axes[f"{key.split('/')[0]}/*"]):
                found[key, row[axis]] = value
    return found


def from_tensorboard():
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    events = [event for file in OUT.glob("tensorboard/*") for event in EventFileLoader(str(file)).Load()]
    return {
        (value.tag, event.step): make_ndarray(value.tensor).item()
        for event in events
        for value in event.summary.value
    }


@pytest.mark.parametrize("read", [from_trackio, from_wandb, from_tensorboard])
def test_numbers_arrive_and_a_resumed_run_is_the_same_run(read, capsys, caplog):
    name = read.__name__.removeprefix("from_")
    settings = TrackingSettings(to=(name, name.upper()), project="camp")
    with tracking(settings, OUT, {"rl.steps": 1}) as track:
        track("sft", {"step": 7, "loss": 1.5, "note": "text", "gap": None})
        track("rl", {"step": 1, "reward": 0.25, "ratio": float("inf"), "norm": float("nan")})
    with tracking(settings, OUT, {"rl.steps": 2}) as track:
        track("rl", {"step": 2, "reward": 0.5})
        track("dev", {"step": 2, "passed": 3})
    assert not capsys.readouterr().out and "no more metrics" not in caplog.text
    assert read() == {
        ("sft/loss", 7): 1.5,
        ("rl/reward", 1): 0.25,
        ("rl/reward", 2): 0.5,
        ("dev/passed", 2): 3,
    }


def test_a_missing_package_is_an_error_before_anything_is_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    settings = TrackingSettings(to=("tensorboard", "wandb"))
    with pytest.raises(ShellcampError, match="`wandb` extra"), tracking(settings, OUT, {}):
        pass
    assert not OUT.exists()


def test_a_tracker_that_cannot_start_is_an_error():
    OUT.mkdir()
    (OUT / "tensorboard").touch()
    settings = TrackingSettings(to=("tensorboard",))
    with pytest.raises(ShellcampError, match="tensorboard could not start"), tracking(settings, OUT, {}):
        pass


def test_a_tracker_that_fails_warns_once_and_the_others_go_on(monkeypatch, caplog):
    from trackio import Run

    def fail(*_, **__):
        raise OSError("no space left")

    monkeypatch.setattr(Run, "log", fail)
    with tracking(TrackingSettings(to=("trackio", "tensorboard"), project="other"), OUT, {}) as track:
        for step in (1, 2):
            track("rl", {"step": step, "reward": step})
    assert caplog.text.count("no space left") == 1
    assert from_tensorboard() == {("rl/reward", 1): 1, ("rl/reward", 2): 2}


def test_no_tracker_writes_nothing():
    with tracking(TrackingSettings(), OUT, {}) as track:
        track("rl", {"step": 1, "reward": 1})
    assert not OUT.exists()
