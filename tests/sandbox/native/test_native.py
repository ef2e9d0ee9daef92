"""What only the native back end does."""

import asyncio
import gc
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from shellcamp.core.files import cache_folder
from shellcamp.core.task import Container, Limits, Network
from shellcamp.recipe import SandboxSettings
from shellcamp.sandbox import backend as backends
from shellcamp.sandbox.native import gpus
from shellcamp.sandbox.native.launcher import monitor
from shellcamp.sandbox.shell import Shell
from tests.support.evaluation import HOST, grade
from tests.support.files import PROGRAMS, ROOT
from tests.support.processes import SHELLCAMP
from tests.support.services import lacking, need
from tests.support.tasks import passes_if, write_task

pytestmark = pytest.mark.heavy


@pytest.fixture
def start(open_sandbox):
    return lambda **container: open_sandbox({"sandbox__images": HOST["sandbox.images"]}, **container)


def test_the_host_image_with_mounts_and_data_below_usr():
    write_task("t", solve='[ -z "$(ls /usr/src)$(ls /usr/local/etc)" ] && ! touch /usr/bin/new && touch done')
    script = 'for d in /usr/src /usr/local/etc; do mount -t tmpfs none $d; touch $d/secret; done && exec "$@"'
    arguments = ["eval", "t", "--agent", "oracle", "--image", "base:1=host", "--json"]
    output = subprocess.check_output(["unshare", "-rm", "sh", "-c", script, "sh", *SHELLCAMP, *arguments])
    assert json.loads(output)["passed"] == 1


async def test_the_host_is_out_of_sight(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    (tmp_path / "secret").write_text("x")
    sandbox = await start()
    assert "hunter2" not in (await sandbox.exec("env; cat /proc/*/environ")).output
    for path in (tmp_path / "secret", "/etc/shadow", "/proc/1/root/"):
        assert (await sandbox.exec(f"ls {path}")).exit_code != 0
    assert (await sandbox.exec("find /home /root -mindepth 1")).output == ""
    assert "pytest" not in (await sandbox.exec("ps -e -o args")).output


async def test_the_agent_holds_only_dockers_capabilities_and_no_descriptor(start):
    sandbox = await start()
    status = dict(re.findall(r"(\w+):\s+(\S+)", (await sandbox.exec("cat /proc/self/status")).output))
    assert status["CapEff"] == status["CapBnd"] == "00000000a80425fb"
    assert (await sandbox.exec("cd /proc/$$/fd; echo ?")).output == "0 1 2 3\n"  # 3 is the listing's.
    assert (await sandbox.exec("prlimit --pid 1 --nofile=0")).exit_code != 0
    assert (await sandbox.exec("pgrep -f 'pytho[n]'")).exit_code == 1


@pytest.mark.skipif(os.getuid() != 0, reason="only root owns the host's device nodes")
async def test_what_root_owns_on_the_host_is_mounted_read_only(start):
    output = (await (await start()).exec("echo x >/dev/null && cat /proc/self/mountinfo")).output
    options = {fields[4]: fields[5].split(",") for fields in map(str.split, output.splitlines())}
    assert (
        all("ro" in options[path] for path in ("/dev/null", "/proc/sys", "/sys")) and "nodev" in options["/"]
    )


async def test_the_standard_folders_replace_what_an_image_has_there(open_sandbox, tiny_root, tmp_path):
    root = shutil.copytree(tiny_root, tmp_path / "root", symlinks=True)
    (root / "tests").symlink_to("/bin")
    (root / "logs/agent").mkdir(mode=0o700, parents=True)
    (root / "logs/verifier").write_text("a file")
    sandbox = await open_sandbox({"sandbox__images": {"*": str(root)}})
    listing = await sandbox.exec("ls -ld /logs/agent /logs/artifacts /logs/verifier /tests")
    assert [line[:10] for line in listing.output.splitlines()] == [*["drwxrwxrwx"] * 3, "drwxr-xr-x"]
    await sandbox.exec("touch /logs/artifacts/mine")
    other = await open_sandbox({"sandbox__images": {"*": str(root)}})
    assert (await other.exec("ls /logs/artifacts /tests")).output.split() == ["/logs/artifacts:", "/tests:"]


async def test_the_hosts_loopback_is_out_of_reach(open_sandbox, native):
    sandbox = await open_sandbox(native, network=Network(mode="public"))
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        send = f"""
import socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"tap0")
s.sendto(b"x", (sys.argv[1], {listener.getsockname()[1]}))
"""
        await sandbox.write("send.py", send.encode())
        for address in ("127.0.0.1", "10.0.2.2", "0.0.0.0"):
            await sandbox.exec(f"python3 send.py {address}")
        listener.settimeout(0.3)
        with pytest.raises(TimeoutError):
            listener.recv(1)
    for kind in ("AF_PACKET, SOCK_RAW", "AF_INET, SOCK_RAW, 255", "AF_VSOCK"):
        assert "Errno" in (await sandbox.exec(f"python3 -c 'from socket import *; socket({kind})'")).output


def test_apt_installs_a_package_and_that_is_no_tampering(native, monkeypatch):
    monkeypatch.delenv("SHELLCAMP_ALLOW_INDEXES")
    solve = "apt-get update -qq && apt-get install -y -qq --reinstall jq python3-pytest python-is-python3"
    config = {"environment": {"network_mode": "public"}}
    rollout = grade(
        on=native, solve=solve, test=passes_if("jq -n 1 && python -m pytest --version"), config=config
    )
    assert (rollout.stop, rollout.reward, rollout.tampering) == ("submitted", 1, ())


async def test_a_large_disk_limit_kills_the_writer_and_the_agent_can_make_room(start):
    shell = Shell(await start(limits=Limits(storage_mb=50, memory_mb=256)))
    result = await shell.run("while head -c 10M /dev/zero; do sleep 0.02; done > big", 60)
    assert result.exit_code == 137 and "files passed 50 MB" in result.output
    assert (await shell.run("sleep 0.6; rm big; echo room")).output == "room\n"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give the cache a small disk")
def test_a_full_host_disk_is_an_error_not_a_zero(monkeypatch):
    write_task("t", solve="head -c 80M /dev/zero > big && touch done")
    monkeypatch.setenv("SHELLCAMP_CACHE", "cache")
    script = 'mkdir cache && mount -t tmpfs -o size=64m none cache && exec "$@"'
    arguments = ["eval", "t", "--agent", "oracle", "--image", "base:1=host", "--json"]
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", script, "sh", *SHELLCAMP, *arguments], capture_output=True
    )
    assert "ran full" in json.loads(done.stdout)["rollouts"][0]["error"] and done.returncode == 1


def test_what_the_runner_ignores_does_not_reach_a_task():
    test = passes_if("""[[ $(grep SigIgn /proc/self/status) = *0000000 && $(ulimit -n) -gt 512 ]]""")
    arguments = ["eval", write_task("t", test=test), "--agent", "nop", "--image", "base:1=host", "--json"]
    script = 'trap "" HUP QUIT; ulimit -Sn 512; exec "$@"'
    assert (
        json.loads(subprocess.check_output(["sh", "-c", script, "sh", *SHELLCAMP, *arguments]))["passed"] == 1
    )


async def test_a_deep_tree_is_cleared_away(open_sandbox, native):
    sandbox = await open_sandbox(native)
    script = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')"
    assert (await sandbox.exec(f'python3 -c "{script}"')).exit_code == 0
    assert "/etc/hosts" in await sandbox.written()
    await sandbox.close()
    assert not os.listdir(cache_folder() / "sandboxes")


def test_what_a_killed_monitor_left_is_swept(tmp_path):
    for name in ("shellcamp-old", "shellcamp-new", "other"):
        (tmp_path / name / "upper").mkdir(parents=True)
        os.utime(tmp_path / name, None if name.endswith("new") else (0, 0))
    monitor.sweep([str(tmp_path)])
    assert sorted(os.listdir(tmp_path)) == ["other", "shellcamp-new"]


async def test_a_cancelled_start_leaves_nothing(start):
    need("slirp4netns")
    await (await start()).close()
    gc.collect()  # Or the files that earlier tests have left open might be closed between the two counts.
    before = len(os.listdir("/proc/self/fd"))
    backend = backends.Backend(SandboxSettings(images=HOST["sandbox.images"]))
    spec = backend.prepare(Container(image="x", network=Network(mode="public")))
    for wait in range(0, 40, 2):
        sandbox = backend.make(spec)
        with suppress(TimeoutError):
            async with asyncio.timeout(wait / 1000):
                await sandbox.start()
                await sandbox.exec("sleep 100")
        await sandbox.close()
    assert len(os.listdir("/proc/self/fd")) == before and not os.listdir(cache_folder() / "sandboxes")


def test_docker_is_chosen_where_namespaces_are_not(docker, monkeypatch):
    assert backends.choose_backend("auto") == "native"
    monkeypatch.setattr(backends, "native_obstacle", lambda: "no namespaces")
    assert (backends.choose_backend("auto"), backends.choose_backend("native")) == ("docker", "native")
    assert grade(on=docker | {"sandbox__backend": "auto"}).reward == 1
    assert json.loads(Path("out/run.json").read_text())["settings"]["sandbox.backend"] == "docker"


@pytest.mark.skipif(not gpus.cards(), reason="needs a GPU")
def test_a_gpu_is_passed_through_only_when_asked_for():
    start_cuda = 'import ctypes, sys; sys.exit(ctypes.CDLL("libcuda.so.1").cuInit(0))'
    test = passes_if(f"nvidia-smi -L && python3 -c '{start_cuda}'")
    rollout = grade(test=test, config={"environment": {"gpus": 1, "gpu_types": ["none-such"]}})
    assert rollout.reward == 1 and "none-such" in rollout.warnings[0]
    assert grade(test=passes_if("ls /dev/nvidia*")).reward == 0


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("spare_ids", [pytest.param(True, marks=pytest.mark.slow), False])
def test_it_works_for_an_ordinary_user(debian, spare_ids):
    if os.getuid() != 0:
        pytest.skip("this whole run is an ordinary user's")
    if not Path("/usr/bin/newuidmap").exists():
        lacking("uidmap is not installed")
    names = (
        "users fork_bomb phase left_behind their_owner apt_installs entrypoint separate capped leftover_proc"
    )
    if spare_ids:
        chosen = [
            "-k",
            f"not docker and ({' or '.join(names.split())})",
            "tests/sandbox/test_conformance.py",
            "tests/sandbox/native/test_native.py",
            "tests/sandbox/images/test_images.py",
            "tests/environments/terminal/test_format.py",
            "tests/environments/terminal/test_grading.py",
        ]
    else:
        chosen = ["tests/environments/terminal/test_reader.py"]
    command = [
        sys.executable,
        PROGRAMS / "as_user.py",
        str(int(spare_ids)),
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run([*command, *chosen], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
