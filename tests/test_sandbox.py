import asyncio
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import uuid
from pathlib import Path

import pytest
from support import SHELLCAMP, running, wait_until, write_task

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.records import Limits
from shellcamp.sandbox.images import host_image, resolve_image
from shellcamp.sandbox.native import NativeSandbox
from shellcamp.sandbox.shell import Shell


@pytest.fixture
async def start():
    started = []

    async def start(image=None, **limits):
        sandbox = NativeSandbox(image or host_image(), Limits(**limits), workdir="/app")
        started.append(sandbox)
        await sandbox.start()
        return sandbox

    yield start
    for sandbox in started:
        await sandbox.close()


@pytest.fixture
async def shell(start):
    return Shell(await start())


async def test_shell_keeps_its_state(shell):
    await shell.run("cd /tmp; x=1; export y=2; f() { echo fn; }")
    result = await shell.run("echo $PWD $x $y; f; echo err >&2; false")
    assert (result.output, result.exit_code) == ("/tmp 1 2\nfn\nerr\n", 1)


@pytest.mark.parametrize(
    "command",
    [
        "cat",
        "read y",
        'echo "open',
        "cat <<END",
        "break",
        "if",
        "\0",
        "set -x",
        "printf() { :; }",
        "exec 0<&-",
    ],
)
async def test_odd_commands_neither_hang_nor_break_the_shell(shell, command):
    await shell.run("x=kept")
    assert not (await shell.run(command, 20)).timed_out
    assert "kept\n" in (await shell.run("echo $x", 20)).output


@pytest.mark.parametrize(("command", "code"), [("exit 3", 3), ("set -e; false", 1), ("kill -9 $$", 137)])
async def test_a_shell_that_ends_is_replaced(shell, command, code):
    await shell.run("cd /tmp; export y='a \"b'; sleep 100 &")
    result = await shell.run(command, 20)
    assert (result.exit_code, result.restarted, result.timed_out) == (code, True, False)
    assert (await shell.run("echo $PWD $y")).output == '/tmp a "b\n'


@pytest.mark.parametrize("hang", ["sleep 71", "while :; do :; done", "trap '' TERM; (sleep 71 &); sleep 71"])
async def test_timeout_ends_the_command_and_spares_services(shell, hang):
    await shell.run("(while :; do sleep 70; done) &")
    result = await shell.run(f"echo before; {hang}; touch late", 0.5)
    assert (result.timed_out, result.output) == (True, "before\n")
    assert (await shell.run("ls; pgrep -a sleep | cut -d' ' -f3")).output == "70\n"


async def test_endless_and_binary_output(shell):
    result = await shell.run("echo first; yes", 1)
    assert result.timed_out and result.output.startswith("first\n") and len(result.output) < 1.1 * 2**20
    result = await shell.run("seq 1000000")
    assert result.output.startswith("1\n2\n") and result.output.endswith("\n1000000\n")
    assert (await shell.run(r"printf 'a\377\0é'")).output == "a\ufffd\0é"


async def test_a_long_command(shell):
    assert (await shell.run(f"wc -c <<END\n{'x' * 999_999}\nEND", 30)).output == "1000000\n"


async def test_a_daemon_holding_the_output_does_not_stall_exec(start):
    result = await (await start()).exec("sleep 100 & echo started", timeout=20)
    assert (result.output, result.timed_out) == ("started\n", False)


async def test_the_host_is_out_of_sight(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    (tmp_path / "secret").write_text("x")
    sandbox = await start()
    assert "hunter2" not in (await sandbox.exec("env; cat /proc/*/environ")).output
    for path in (tmp_path / "secret", "/etc/shadow", "/sys", "/proc/1/root/"):
        assert (await sandbox.exec(f"ls {path}")).exit_code != 0
    assert (await sandbox.exec("find /home /root -mindepth 1")).output == ""
    assert "pytest" not in (await sandbox.exec("ps -e -o args")).output


async def test_capabilities_are_dropped_for_good(start):
    sandbox = await start()
    status = dict(re.findall(r"(\w+):\s+(\S+)", (await sandbox.exec("cat /proc/self/status")).output))
    assert [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapAmb", "NoNewPrivs")] == [0, 0, 0, 1]
    assert (await sandbox.exec("mount -t tmpfs none /tmp")).exit_code != 0


@pytest.mark.skipif(os.getuid() != 0, reason="only root owns the host's device nodes")
async def test_devices_and_proc_are_mounted_read_only(start):
    output = (await (await start()).exec("echo x >/dev/null && cat /proc/self/mountinfo")).output
    options = {fields[4]: fields[5].split(",") for fields in map(str.split, output.splitlines())}
    assert "ro" in options["/dev/null"] and "ro" in options["/proc"]


@pytest.mark.parametrize("network", [False, True])
async def test_network_only_when_allowed(start, server, network):
    sandbox = await start(network=network)
    result = await sandbox.exec(f": </dev/tcp/127.0.0.1/{server.server_port}")
    assert (result.exit_code == 0) is network


async def test_writes_stay_in_one_sandbox(start):
    first, second, name = await start(), await start(), uuid.uuid4().hex
    paths = [f"/{folder}/{name}" for folder in ("usr", "etc", "tmp", "dev/shm")]
    assert (await first.exec(f"touch {' '.join(paths)}")).exit_code == 0
    assert (await first.exec(f"ls {' '.join(paths)}")).exit_code == 0
    assert (await second.exec(f"ls {' '.join(paths)} 2>/dev/null")).output == ""
    assert not any(map(os.path.exists, paths))


async def test_storage_limit(start):
    result = await (await start(storage_mb=4)).exec("head -c 5M /dev/zero > big")
    assert result.exit_code != 0 and "No space left" in result.output


async def test_read_and_write_resolve_links_inside(start, tmp_path):
    sandbox, data = await start(), bytes(range(256))
    await sandbox.write("deep/er/file", data, 0o750)
    assert await sandbox.read("/app/deep/er/file") == data
    assert (await sandbox.exec("stat -c %a deep/er/file")).output == "750\n"
    (tmp_path / "host").write_text("host")
    await sandbox.exec(f"ln -s {tmp_path}/host link; ln -s ../../../../..{tmp_path}/host up; mkfifo pipe")
    for name in ("link", "up", "pipe"):
        with pytest.raises(OSError):
            await sandbox.read(name)
        with pytest.raises(OSError):
            await sandbox.write(name, b"x")
    assert (tmp_path / "host").read_text() == "host"


async def test_upload_copies_links_as_links(start, tmp_path):
    (tmp_path / "secret").write_text("host")
    (tmp_path / "files/empty").mkdir(parents=True)
    (tmp_path / "files/link").symlink_to(tmp_path / "secret")
    sandbox = await start()
    await sandbox.upload(tmp_path / "files", "/app")
    assert (await sandbox.exec("[[ -d empty && -L link && ! -e link ]]")).exit_code == 0


async def test_nothing_is_left_behind(start):
    await (await start()).close()
    before, marker = len(os.listdir("/proc/self/fd")), uuid.uuid4().hex

    async def one():
        sandbox = await start()
        await Shell(sandbox).run(f"setsid bash -c 'sleep 100; : {marker}' &")
        await sandbox.close()

    await asyncio.gather(*(one() for _ in range(20)))
    assert len(os.listdir("/proc/self/fd")) == before
    assert not running(marker)
    assert not list(Path(os.environ["SHELLCAMP_CACHE"], "mount").iterdir())


async def test_the_agent_cannot_end_its_sandbox_but_the_host_can(start):
    sandbox = await start()
    await sandbox.exec("kill -9 1; kill -9 -1")
    assert (await sandbox.exec("echo alive")).output == "alive\n"
    os.kill(sandbox._init.leader, 9)
    with pytest.raises(SandboxError):
        await sandbox.exec("sleep 1")


def test_sandboxes_die_with_their_owner():
    marker = uuid.uuid4().hex
    write_task("t", solve=f"setsid bash -c 'sleep 100; : {marker}' & sleep 100")
    with subprocess.Popen([*SHELLCAMP, "eval", "t", "--agent", "oracle", "--image", "base:1=host"]) as owner:
        try:
            wait_until(lambda: running(marker))
        finally:
            owner.kill()
    wait_until(lambda: not running(marker), 10)


@pytest.mark.parametrize("packed", [False, True])
async def test_a_root_file_system_as_folder_or_tarball(start, tmp_path, packed):
    root = tmp_path / "my root, v:1"
    for name in ("bash", "cat"):
        program = shutil.which(name, path="/usr/bin:/bin")
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
        for source, target in [(program, f"bin/{name}"), *((path, path[1:]) for path in libraries)]:
            (root / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, root / target)
    (root / "marker").write_text("mine")
    (root / "link").symlink_to("/marker")
    reference = shutil.make_archive(tmp_path / "root", "gztar", root) if packed else str(root)
    sandbox = await start(resolve_image("base:1", {"base:1": reference}))
    assert (await sandbox.exec("cat /link; echo changed > /marker")).output == "mine"
    assert (root / "marker").read_text() == "mine"


def test_a_tarball_cannot_write_outside_its_root(tmp_path):
    with tarfile.open("bad.tar", "w") as archive:
        link = tarfile.TarInfo("out")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("out/escaped"), io.BytesIO())
    with pytest.raises(InputError, match="not a usable tarball"):
        resolve_image("x", {"x": "bad.tar"})
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("name", ["host", "/", "ubuntu:24.04"])
def test_a_task_cannot_choose_the_hosts_files_itself(name):
    with pytest.raises(InputError, match="--image"):
        resolve_image(name, {})


def test_an_image_whose_mount_point_is_a_link_is_refused(tmp_path):
    (tmp_path / "logs").symlink_to(tmp_path)
    with pytest.raises(InputError, match="/logs is a link"):
        resolve_image("x", {"x": str(tmp_path)})


async def test_the_last_status_and_a_lost_directory(shell):
    await shell.run("(exit 5)")
    assert (await shell.run("echo $?")).output == "5\n"
    await shell.run("rmdir /app; exit")
    assert (await shell.run("pwd")).output == "/\n"


def test_the_host_image_with_mounts_and_data_below_usr():
    write_task("t", solve='[ -z "$(ls /usr/src)" ] && ! touch /usr/bin/new && touch done')
    script = 'mount -t tmpfs none /usr/src && touch /usr/src/secret && exec "$@"'
    arguments = ["eval", "t", "--agent", "oracle", "--image", "base:1=host", "--json"]
    output = subprocess.check_output(["unshare", "-rm", "sh", "-c", script, "sh", *SHELLCAMP, *arguments])
    assert json.loads(output)["passed"] == 1
