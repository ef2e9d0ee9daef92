"""The benchmark chores@1.0, whose three tasks lie in a local git repository."""

from pathlib import Path

import pytest
import tomli_w

from tests.support.repositories import commit
from tests.support.tasks import write_task

NAME = "chores@1.0"
MANIFEST = Path("manifests", f"{NAME}.toml")


def pin(**changes):
    """Commit the repository, and write a manifest for that commit. A key that is None is left out."""
    revision = commit("a repo", "Add tasks", {})
    table = {"url": "../a repo", "revision": revision, "path": "tasks", "tasks": 3}
    MANIFEST.write_text(tomli_w.dumps({k: v for k, v in (table | changes).items() if v is not None}))


def publish(image="base:1"):
    """Write the benchmark's tasks on an image, and pin them."""
    for name in "abc":
        config = {"agent": {"timeout_sec": 60}, "environment": {"docker_image": image}}
        write_task(f"a repo/tasks/{name}", instruction=f"Create done, {name}.", config=config)
    pin()


@pytest.fixture
def chores_benchmark(own_folder, tmp_path, monkeypatch):
    """Publish the benchmark in the test's folder, with an empty cache."""
    monkeypatch.setenv("SHELLCAMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHELLCAMP_BENCHMARKS", str(tmp_path / "manifests"))
    MANIFEST.parent.mkdir()
    write_task("a repo/template")
    publish()
