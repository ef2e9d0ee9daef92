import gc
import os
import signal
import tempfile

import pytest
from support import FakeServer, private_cache

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["SHELLCAMP_PULL"] = "0"  # Tests ask no registry but their own.
os.environ["SHELLCAMP_ALLOW_INDEXES"] = "0"  # Nor do they look up the package indexes of this host.
# A job that a shell starts in the background ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest_plugins = ["services", "peers"]
LONGEST = {
    f"test_{name}"
    for name in ("campaign", "compose", "crashes", "ranks", "ray", "real_model", "training", "trl", "vllm")
}


def pytest_configure(config):
    """Trackio fixes its folder on import, and any test of TRL may be the first to import it."""
    folder = tempfile.TemporaryDirectory(prefix="trackio-")
    config.add_cleanup(folder.cleanup)
    os.environ["TRACKIO_DIR"] = folder.name


def values_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {value for value in parameters if isinstance(value, str)}


def group_of(item):
    if {"backend", "docker", "dockerd", "registry"}.isdisjoint(item.fixturenames):
        return item.module.__name__
    return "native" if "native" in values_of(item) else "docker"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n`, a file's tests stay together, but for those of a back end, which share its images."""
    # The longest first, or the run would end on one worker.
    items.sort(
        key=lambda item: (group_of(item) not in ("docker", "native"), item.module.__name__ not in LONGEST)
    )
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if any({"docker", *mark.args} <= values_of(item) for mark in item.iter_markers("slow_on_docker")):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch takes a third longer if Python looks for garbage meanwhile."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with private_cache(tmp_path_factory.mktemp("the cache")):
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    with FakeServer() as running:
        yield running


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of a given architecture."""
    from tiny_models import save_tiny

    root = tmp_path_factory.mktemp("models")
    return lambda kind="llama": root / kind if (root / kind).exists() else save_tiny(root / kind, kind)


@pytest.fixture(scope="session")
def guesser(tiny, tmp_path_factory):
    """A tiny model that knows the format, and touches one of four files at random."""
    from tiny_models import save_guesser

    return save_guesser(tiny(), tmp_path_factory.mktemp("guesser"))
