import os

import pytest
from support import FakeServer, private_cache

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["SHELLCAMP_PULL"] = "0"  # Tests ask no registry but their own.
pytest_plugins = ["services", "peers"]
LONGEST = ("test_compose", "test_crashes", "test_ranks", "test_ray", "test_real_model", "test_training")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n`, a file's tests stay together, and one worker alone starts Docker."""
    items.sort(key=lambda item: item.module.__name__ not in LONGEST)  # Or the run would end on one worker.
    for item in items:
        docker = {"backend", "docker", "dockerd", "registry"} & set(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("docker" if docker else item.module.__name__))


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
