"""What a set of thousands of images needs: private names, shared bases, and limits that fit the host."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from shellcamp.core.errors import BuildError
from shellcamp.core.task import Container
from shellcamp.factory.prebuild import prebuild
from shellcamp.recipe import SandboxSettings
from shellcamp.rollout.ray.bundles import moved
from shellcamp.sandbox.backend import open_cache
from shellcamp.sandbox.harbor.provider import Provider
from shellcamp.sandbox.images import builder
from shellcamp.sandbox.images.cache import ImageCache
from shellcamp.sandbox.images.image import Image
from shellcamp.sandbox.images.resolver import ImageResolver
from shellcamp.tasks.discover import load_tasks
from tests.support.evaluation import private_cache
from tests.support.tasks import write_task

PRIVATE = "tmax/task_000001_1a2b3c4d:latest"
BASE = "FROM base:1\nENV LANG=C\nCOPY base.sh /base.sh\nRUN bash /base.sh\n"
OWN = "COPY own.sh /own.sh\nRUN bash /own.sh\nRUN true\n"


class RecordingBuilder:
    """A builder that makes nothing, and notes what it is asked for. Each of its images takes 1 GB."""

    def __init__(self):
        self.pulled, self.built, self.kept = [], [], set()
        self.failing = ""

    def local(self, name):
        return None

    def pull(self, reference, tag, seconds):
        self.pulled.append(reference)

    def build(self, build, tag, mounts):
        text = build.dockerfile.read_text()
        self.built.append((text.count("RUN"), build.seconds))
        if self.failing and self.failing in text:
            raise BuildError("no such package")

    def describe(self, tag):
        self.kept.add(tag)
        return Image(id=tag, sizes={tag: 10**9})

    def has(self, image):
        return image.id in self.kept

    def remove(self, tag):
        self.kept.remove(tag)

    def tidy(self):
        pass

    def store_folder(self):
        return Path.cwd()


@pytest.fixture
def recorder(monkeypatch, tmp_path):
    monkeypatch.setenv("SHELLCAMP_CACHE", str(tmp_path / "cache"))
    return RecordingBuilder()


def resolver_for(recorder, **settings):
    return ImageResolver("native", ImageCache({"native": recorder}), SandboxSettings(pull=True, **settings))


def write(name, dockerfile=BASE + OWN, base=":", image="", seconds=600):
    files = {"Dockerfile": dockerfile, "base.sh": base, "own.sh": f": > /{name}"}
    config = {"environment": {"docker_image": image, "build_timeout_sec": seconds}}
    write_task(
        f"set/{name}", files={f"environment/{path}": text for path, text in files.items()}, config=config
    )


def containers():
    return {task.path.name: task.container for task in load_tasks("set")}


def shared_bases():
    return {name: container.shared_bases for name, container in containers().items()}


def test_a_private_platforms_name_is_never_pulled(recorder):
    write("a", image=PRIVATE)
    resolver = resolver_for(recorder)
    assert "private platform" in resolver.for_container(containers()["a"]).notes[0]
    assert (recorder.pulled, len(recorder.built)) == (["base:1"], 1)
    Path("Dockerfile").write_text(f"FROM {PRIVATE}\n")
    for container in (Container(image=PRIVATE), Container(dockerfile=Path("Dockerfile"))):
        with pytest.raises(BuildError, match=r"private platform.*--image"):
            resolver.for_container(container)
    assert recorder.pulled == ["base:1"]


def test_a_private_name_that_was_once_pulled_is_not_used_and_a_substitute_is(recorder):
    write("a", image=PRIVATE)
    strangers = resolver_for(recorder).named(f"docker.io/{PRIVATE}")
    assert resolver_for(recorder).for_container(containers()["a"]).id != strangers.id
    resolver_for(recorder, images={PRIVATE: "mine.example/a:1"}).for_container(containers()["a"])
    assert recorder.pulled[-1] == "mine.example/a:1"


def test_a_cloud_is_not_given_a_private_name_either(recorder, monkeypatch):
    monkeypatch.setattr(Provider, "_worker", lambda self: None)
    write("a", image=PRIVATE)
    provider = Provider(SandboxSettings(backend="harbor:cloud"), resolver_for(recorder))
    assert Path(provider._remote_image(containers()["a"]).id, "Dockerfile").read_text() == BASE + OWN
    with pytest.raises(BuildError, match="private platform"):
        provider._remote_image(Container(image=PRIVATE))


def test_a_base_is_shared_if_its_instructions_and_its_files_are():
    for name in "ab":
        write(name)
    write("other-script", base="echo")
    write("other-variable", BASE.replace("LANG=C", "LANG=POSIX") + OWN)
    assert shared_bases() == {"a": {1: 1200}, "b": {1: 1200}, "other-script": {}, "other-variable": {}}
    assert moved(load_tasks("set")[0], Path("/on/a/node")).container.shared_bases == {1: 1200}


def test_bases_nest_and_their_limit_stops_at_an_hour():
    for name in "abcde":
        write(name)
    for name in "fg":
        write(name, BASE + "RUN more\nRUN and more\n" + OWN)
    assert (shared_bases()["a"], shared_bases()["f"]) == ({1: 3600}, {1: 3600, 3: 1200})
    write("slow", seconds=5000)
    assert shared_bases()["a"] == {1: 5000}


@pytest.mark.parametrize(
    ("dockerfile", "expected"),
    [
        (BASE, {}),  # The tasks have one image.
        (BASE + "RUN true\nWORKDIR /app\n", {}),
        ("FROM base:1\n" + OWN, {}),
        ("FROM base:1\nCOPY *.sh /\nRUN true\n" + OWN, {}),
        ('FROM base:1\nCOPY ["own.sh", "/"]\nRUN true\n' + OWN, {}),
        ("FROM base:1\nRUN --mount=type=bind,target=/c true\n" + OWN, {}),
        ("from base:1\ncopy --chmod=755 \\\n  /base.sh /\nrun true\n" + OWN, {1: 1200}),
        ("FROM base:1\nCOPY ../environment/../../.. /\nRUN true\n" + OWN, {1: 1200}),
        (BASE + "FROM base:1\nRUN true\n" + OWN, {1: 1200}),
    ],
)
def test_where_a_shared_base_ends(dockerfile, expected):
    for name in "ab":
        write(name, dockerfile)
    assert shared_bases() == {"a": expected, "b": expected}


def test_a_base_that_fails_is_not_tried_by_each_of_its_tasks(recorder):
    for name in "abc":
        write(name)
    recorder.failing = "base.sh"
    resolver = resolver_for(recorder)
    for container in containers().values():
        with pytest.raises(BuildError, match="shares with other tasks, no such package"):
            resolver.for_container(container)
    assert recorder.built == [(1, 1800)]


def test_a_rebuild_has_the_time_of_the_base_that_it_repeats(recorder):
    for name in "ab":
        write(name)
    resolver = resolver_for(recorder)
    for container in containers().values():
        resolver.for_container(container)
    resolver.forget(containers()["a"])
    resolver.for_container(containers()["a"])
    assert recorder.built == [(1, 1200), (3, 600), (3, 600), (3, 1800)]


@pytest.mark.heavy
@pytest.mark.slow_on_docker
@pytest.mark.parametrize("name", ["native", "docker"])
def test_builds_that_start_together_run_their_base_once(name, request, tmp_path, tiny_root):
    if name == "docker":
        request.getfixturevalue("dockerd")
    for task in "abc":
        write(task, BASE + "COPY own.sh /\n", base="echo $RANDOM$RANDOM > /stamp; cat /bin/bash > /heavy")
    os.utime("set/b/environment/base.sh", (1, 1))  # The files of a checkout differ in their times.
    settings = SandboxSettings(backend=name, images={"base:1": str(tiny_root)}, builds=3)
    with private_cache(tmp_path / "cache"):
        assert prebuild("set", settings).built == 3
        images = {entry.name: entry.image for entry in open_cache().entries()}
        (base,) = (image for title, image in images.items() if title.startswith("the shared base"))
        for task in "abc":
            assert images[str(Path("set", task).resolve())].sizes.keys() > base.sizes.keys()


@pytest.mark.parametrize(
    ("cores", "free_gb", "builds"), [(2, 20, 2), (64, 500, 16), (64, 20, 5), (224, 2000, 32)]
)
def test_builds_follow_the_cores_and_the_memory(monkeypatch, cores, free_gb, builds):
    monkeypatch.setattr(builder, "usable_cores", lambda: cores)
    monkeypatch.setattr(builder, "free_memory", lambda: free_gb * 10**9)
    assert builder.builds_for_host() == builds


def test_without_a_cap_the_cache_leaves_a_fifth_of_its_room_free(recorder, monkeypatch):
    def disk_usage(folder):
        return SimpleNamespace(free=(21 - len(recorder.kept)) * 10**9)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    resolver = resolver_for(recorder)
    sizes = []
    for number in range(20):
        resolver.named(f"image:{number}")
        sizes.append(len(recorder.kept))
    assert sizes == [*range(1, 17), 14, 15, 16, 14]
