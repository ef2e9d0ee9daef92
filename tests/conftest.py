"""The fixtures, the order and the time limits that all tests share."""

import gc
import os
import signal
import tempfile

import pytest

from tests.support.chat_server import FakeServer
from tests.support.evaluation import private_cache

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["SHELLCAMP_PULL"] = "0"  # Tests ask no registry but their own.
os.environ["SHELLCAMP_ALLOW_INDEXES"] = "0"  # Nor do they look up the package indexes of this host.
# A job that a shell starts in the background ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest_plugins = [
    "tests.support.quick_tier",
    "tests.support.services",
    "tests.support.peers",
    "tests.support.benchmarks",
    "tests.support.campaigns",
]
LONGEST = {
    "tests.bridges.trl.test_trainers",
    "tests.campaign.test_loop",
    "tests.product.test_crashes",
    "tests.product.test_quickstart",
    "tests.product.test_training",
    "tests.rollout.ray.test_cluster",
    "tests.sandbox.docker.test_compose",
    "tests.train.test_ranks",
    "tests.vllm.test_policy",
}
SLOW_TEST_SECONDS = 1800


def pytest_configure(config):
    """Trackio fixes its folder on import, and any test of TRL may be the first to import it."""
    folder = tempfile.TemporaryDirectory(prefix="trackio-")
    config.add_cleanup(folder.cleanup)
    os.environ["TRACKIO_DIR"] = folder.name


def values_of(item):
    """Return those of a test's parameters that are strings."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {value for value in parameters if isinstance(value, str)}


def group_of(item):
    """Name a test's group: its back end, whose tests share images, or else its module."""
    if {"backend", "docker", "dockerd", "registry"}.isdisjoint(item.fixturenames):
        return item.module.__name__
    return "native" if "native" in values_of(item) else "docker"


def place_in_order(item):
    """Put the longest groups first and the light files last, or the run would end on one worker."""
    return (
        group_of(item) not in ("docker", "native"),
        item.module.__name__ not in LONGEST,
        not item.parent.get_closest_marker("heavy"),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order the tests, keep each group on one worker under `-n`, and mark what is slow."""
    items.sort(key=place_in_order)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if any({"docker", *mark.args} <= values_of(item) for mark in item.iter_markers("slow_on_docker")):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_SECONDS))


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
    """Keep the tests out of the user's cache."""
    os.environ["SHELLCAMP_NODE_CACHE"] = str(tmp_path_factory.mktemp("node cache"))
    with private_cache(tmp_path_factory.mktemp("the cache")):
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Run each test in an empty folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    """Run a scripted chat server."""
    with FakeServer() as running:
        yield running


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Give a function that returns the folder of a tiny random model of an architecture."""
    from tests.support.tiny_models import save_tiny

    root = tmp_path_factory.mktemp("models")
    return lambda kind="llama": root / kind if (root / kind).exists() else save_tiny(root / kind, kind)


@pytest.fixture(scope="session")
def guesser(tiny, tmp_path_factory):
    """Return the folder of a tiny model that knows the format, and touches one of four files at random."""
    from tests.support.tiny_models import save_guesser

    return save_guesser(tiny(), tmp_path_factory.mktemp("guesser"))
