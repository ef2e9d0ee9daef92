"""Pulls, builds and the cache."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import uuid
from pathlib import Path

import pytest

from shellcamp import InputError
from shellcamp.sandbox.backend import open_cache
from tests.support.evaluation import evaluate, grade, private_cache
from tests.support.processes import SHELLCAMP, cli, running, unique_sleep, wait_until
from tests.support.services import sandbox_flags
from tests.support.tasks import passes_if, write_task

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]

NO_IMAGE = {"environment": {"docker_image": ""}}


@pytest.fixture(params=["native", "docker"])
def on(request, tmp_path, tiny_root):
    if request.param == "docker":
        request.getfixturevalue("dockerd")
    with private_cache(tmp_path / "cache"):
        yield {"sandbox__backend": request.param, "sandbox__images": {"base:1": str(tiny_root)}}


def write_built(folder, *lines, **task):
    files = {"environment/Dockerfile": "\n".join(["FROM base:1", *lines, ""])}
    return write_task(folder, files=files, config=NO_IMAGE, **task)


def test_a_pulled_image_brings_its_settings_and_is_kept(on, registry_image, monkeypatch):
    files = {"task.toml": f"[environment]\ndocker_image = '{registry_image}'\nallow_internet = false"}
    task = {"test": passes_if("[[ $FROM_IMAGE$PWD = yes/work ]]"), "files": files}
    with pytest.raises(InputError, match="pulling is off"):
        grade(on=on | {"sandbox__pull": False}, **task)
    assert (grade(on=on, **task).reward, grade(on=on | {"sandbox__pull": False}, **task).reward) == (1, 1)
    assert [entry.name for entry in open_cache().prune(0)] == [registry_image]
    with pytest.raises(InputError, match="pulling is off"):
        grade(on=on | {"sandbox__pull": False}, **task)


def test_the_dockerfile_is_built_when_the_image_cannot_be_had(on, registry, registry_image):
    dockerfile = (
        f"FROM {registry_image} AS one\nRUN touch /made\nFROM {registry_image}\nCOPY --from=one /made /\n"
    )
    task = {"test": passes_if("[ -f /made ]"), "files": {"environment/Dockerfile": dockerfile}}
    rollout = grade(on=on, config={"environment": {"docker_image": f"{registry}/absent:1"}}, **task)
    assert rollout.reward == 1 and "could not be pulled" in rollout.warnings[0]
    assert grade(on=on, config={"environment": {"docker_image": registry_image}}, **task).reward == 0


def test_one_image_can_stand_for_another(on, registry_image):
    on |= {"sandbox__images": {"docker.io/library/base:1": registry_image}}
    assert grade(on=on, test=passes_if("[ $FROM_IMAGE ]")).reward == 1


@pytest.mark.parametrize("packed", [False, True])
def test_a_root_file_system_as_folder_or_tarball(on, tiny_root, packed):
    reference = shutil.make_archive("my [root]", "gztar", tiny_root) if packed else str(tiny_root)
    on |= {"sandbox__images": {"base:1": reference}}
    assert grade(on=on, solve="rm /bin/touch; : > done").reward == 1
    assert (tiny_root / "bin/touch").exists()


def test_a_tarball_cannot_write_outside_its_root(on, tmp_path):
    with tarfile.open("bad.tar", "w") as archive:
        link = tarfile.TarInfo("out")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("out/escaped"), io.BytesIO())
    cli(
        "eval",
        write_task("t"),
        "--agent",
        "nop",
        "--sandbox",
        on["sandbox__backend"],
        "--image",
        "base:1=bad.tar",
    )
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("name", ["host", "/", "dir:/etc", "oci-archive:/x.tar", "--help"])
def test_a_task_cannot_choose_the_hosts_files_itself(name):
    on = {"sandbox__images": {}}
    with pytest.raises(InputError, match="--image"):
        grade(on=on, config={"environment": {"docker_image": name}})
    with pytest.raises(InputError, match="--image"):
        grade(on=on, config=NO_IMAGE, files={"environment/Dockerfile": f"FROM {name}"})


def test_an_images_links_do_not_lead_its_mounts_to_the_host(tiny_root, tmp_path):
    root, decoy = shutil.copytree(tiny_root, tmp_path / "root", symlinks=True), tmp_path / "decoy"
    decoy.mkdir()
    for name in ("logs", "etc", "proc", "tests"):
        (root / name).symlink_to(decoy)
    assert grade(on={"sandbox__images": {"*": str(root)}}).reward == 1
    assert not os.listdir(decoy)


def test_a_dockerfile_on_the_host_image():
    lines = "FROM base:1\nWORKDIR /app\nCOPY tool /usr/local/bin/\nRUN git init -q . && echo built > note\n"
    files = {"environment/Dockerfile": lines, "environment/tool": "x"}
    assert (
        grade(
            test=passes_if("[[ -d .git && -s note && -s /usr/local/bin/tool ]]"), files=files, config=NO_IMAGE
        ).reward
        == 1
    )


def test_a_build_reaches_the_network_but_not_the_hosts_loopback(native, server, outer_server):
    write_built("t", f"RUN curl -sm 5 {outer_server.url} && ! curl -sm 5 {server.url}")
    assert evaluate("t", **native).passed == 1


def test_what_a_build_writes_below_a_volume_is_kept(on):
    write_built(
        "t", "volume /data", "RUN mkdir -p /data && echo x > /data/kept", test=passes_if("[ -s /data/kept ]")
    )
    assert evaluate("t", "nop", **on).passed == 1


def test_an_image_is_built_once_whoever_asks_and_wherever_the_task_lies(on):
    for name in ("set/a", "set/b", "moved/c"):
        write_built(name, "RUN echo $RANDOM$RANDOM > /stamp", test=f"cat /stamp; {passes_if('true')}")
    argv = [*SHELLCAMP, "eval", "--agent", "nop", "-k", "2", *sandbox_flags(on)]
    racing = [subprocess.Popen([*argv, name, "--out", f"out-{name}"]) for name in ("set", "moved")]
    assert [each.wait() for each in racing] == [0, 0]
    rollouts = [json.loads(path.read_text()) for path in Path().glob("out-*/rollouts/*")]
    assert len(rollouts) == 6 and len({each["scores"][0]["explanation"] for each in rollouts}) == 1
    assert len(open_cache().entries()) == 2


def test_building_takes_none_of_the_agents_time_and_has_its_own_limit(on):
    files = {"environment/Dockerfile": "FROM base:1\nRUN sleep 5"}
    rollout = grade(on=on, files=files, config=NO_IMAGE | {"agent": {"timeout_sec": 4}})
    assert (rollout.stop, rollout.reward) == ("submitted", 1)
    marker = unique_sleep()
    with pytest.raises(InputError, match="not done after 3 s"):
        config = {"environment": {"docker_image": "", "build_timeout_sec": 3}}
        grade(on=on, files={"environment/Dockerfile": f"FROM base:1\nRUN {marker}"}, config=config)
    wait_until(lambda: not running(marker), 30)


def test_a_build_dies_with_its_owner(on):
    marker = unique_sleep()
    with subprocess.Popen(
        [*SHELLCAMP, "tasks", "build", write_built("t", f"RUN {marker}"), *sandbox_flags(on)]
    ) as owner:
        wait_until(lambda: running(marker))
        owner.kill()
    wait_until(lambda: not running(marker), 30)


@pytest.mark.slow_on_docker
def test_tasks_build_resumes_estimates_and_names_what_fails(on):
    def build(*more):
        return json.loads(cli("tasks", "build", "set", "--json", *sandbox_flags(on), *more).stdout)

    def add(name):
        write_built(f"set/{name}", "RUN cat /bin/bash /bin/bash > /shared", f"RUN cat /bin/bash > /{name}")

    add("a")
    write_built("set/bad", "RUN echo no such luck; exit 5")
    assert (build("--dry-run")["left"], build("--dry-run")["estimate_bytes"]) == (2, None)
    first = build()
    assert (first["built"], first["failed"]) == (1, 1) and "no such luck" in first["failures"]["bad"]
    assert evaluate("set", **on).errors == 1
    shutil.rmtree("set/bad")
    add("b")
    second, size = build(), os.path.getsize("/bin/bash")
    assert (second["cached"], second["built"]) == (1, 1)
    assert second["bytes"] - first["bytes"] == pytest.approx(size, rel=0.1)  # The other layers are shared.
    add("c")
    add("d")
    assert build("--dry-run")["estimate_bytes"] == pytest.approx(2 * size, rel=0.1)


@pytest.mark.slow_on_docker
def test_the_cache_can_be_listed_capped_and_pruned(on):
    def listed():
        return json.loads(cli("cache", "list", "--json").stdout)

    for name in "abc":
        write_built(name, f"RUN cat /bin/bash > /{name}")
    for name in "aba":
        evaluate(name, out=f"out-{uuid.uuid4()}", **on)
    before = listed()
    assert [Path(each["name"]).name for each in before["images"]][-1] == "a"
    assert evaluate("c", sandbox__cache_gb=before["bytes"] * 1.01 / 1e9, **on).passed == 1
    assert [Path(each["name"]).name for each in listed()["images"] if len(Path(each["name"]).name) == 1] == [
        "a",
        "c",
    ]
    with open_cache().entries()[-1].image.in_use():
        assert cli("cache", "prune").returncode == 0
        assert len(listed()["images"]) == 1
    assert json.loads(cli("cache", "prune", "--json").stdout)["bytes"] == 0
    assert not list(Path("cache").glob("buildah/overlay/*/diff"))
    assert evaluate("b", out="again", **on).passed == 1


def test_a_cache_whose_path_no_overlay_takes(tmp_path, tiny_root):
    with private_cache(tmp_path / "a, b: c"):
        assert evaluate(write_built("t", "RUN touch /x"), sandbox__images={"*": str(tiny_root)}).passed == 1


def test_a_substitute_keeps_the_settings_of_the_image_that_it_replaces(on):
    root, known = on["sandbox__images"]["base:1"], "ghcr.io/laude-institute/t-bench/ubuntu-24-04:20250624"
    wanted = {known: "/app", "my.base:1": "/my work a $b"}
    for number, (name, found) in enumerate(wanted.items()):
        test = passes_if(f"""[ "$PWD${{WORDS:+ $WORDS}}" = '{found}' ] && [ -f note ]""")
        files = {
            "task.toml": "",
            "environment/Dockerfile": f"FROM {name}\nCOPY note .",
            "environment/note": "",
        }
        write_task(f"set/built{number}", test=test, files=files)
        files = {"task.toml": f"environment.docker_image = '{name}'", "environment/note": ""}
        write_task(f"set/named{number}", test=test, files=files)
    given = {"sandbox.image_settings.my.base:1.workdir": "/my work"}
    given["sandbox.image_settings.my.base:1.env.WORDS"] = "a $b"
    assert evaluate("set", "nop", **on | {"sandbox__images": {"*": root}} | given).passed == 4


def test_one_cached_image_can_be_built_again(on):
    for name in ("one", "two"):
        write_built(f"set/{name}", f"RUN echo {name} $RANDOM$RANDOM > /stamp")

    def build(*options):
        done = cli("tasks", "build", "set", *sandbox_flags(on), "--json", *options)
        assert done.returncode == 0, done.stderr
        return {Path(entry.name).name: entry.image.id for entry in open_cache().entries()}

    before, after = build(), build("--task", "one", "--rebuild")
    assert [name for name in before if before[name] != after[name]] == ["one"]


def test_here_documents_build_with_any_buildah(tiny_root):
    lines = [
        "ARG WORD=two",
        "RUN cat > /one <<'END'",
        "$WORD",
        "END",
        "RUN <<END",
        "echo $WORD > /two",
        "END",
    ]
    lines += ["COPY <<END /three", "three $WORD", "END"]
    write_built("t", *lines, test=passes_if("[[ $(cat /one /two /three) = $'$WORD\\ntwo\\nthree two' ]]"))
    assert evaluate("t", sandbox__backend="native", sandbox__images={"*": str(tiny_root)}).passed == 1
