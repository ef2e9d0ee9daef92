"""The conformance suite: every test here runs on every back end."""

import asyncio
import gc
import os
import signal
import subprocess
import uuid

import pytest

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.files import cache_folder
from shellcamp.core.task import Limits, Network
from shellcamp.environments.terminal.setup import upload
from shellcamp.sandbox.shell import Shell
from tests.support.processes import SHELLCAMP, running, wait_until
from tests.support.services import containers, sandbox_flags
from tests.support.tasks import write_task

pytestmark = pytest.mark.heavy

PUBLIC = Network(mode="public")
QUICK_ON_HARBOR = ("test_shell_keeps_its_state",)


def pytest_generate_tests(metafunc):
    """Each step on Harbor costs a run of Compose, so most of its cases are slow."""
    marks = () if metafunc.function.__name__ in QUICK_ON_HARBOR else pytest.mark.slow
    names = ["native", "docker", pytest.param("harbor_docker", marks=marks)]
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start(open_sandbox, backend):
    return lambda **container: open_sandbox(backend, **container)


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
        'm["a.txt"]=1',
        "shift 1 2",
        "ulimit -n 100",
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


@pytest.mark.parametrize(
    "hang", ["sleep 71", "while :; do :; done", "trap '' TERM; (sleep 71 &); sleep 71", "su -c 'sleep 71; :'"]
)
async def test_timeout_ends_the_command_and_spares_services(shell, hang):
    await shell.run("(while :; do sleep 70; done) &")
    result = await shell.run(f"echo before; {hang}; touch late", 1)
    assert (result.timed_out, result.output) == (True, "before\n")
    assert (await shell.run("ls; pgrep -af '^sleep 7' | cut -d' ' -f3")).output == "70\n"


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


async def test_writes_stay_in_one_sandbox(start):
    first, second, name = await start(), await start(), uuid.uuid4().hex
    paths = [f"/{folder}/{name}" for folder in ("usr", "etc", "tmp", "dev/shm")]
    assert (await first.exec(f"touch {' '.join(paths)}")).exit_code == 0
    assert (await first.exec(f"ls {' '.join(paths)}")).exit_code == 0
    assert (await second.exec(f"ls {' '.join(paths)} 2>/dev/null")).output == ""
    assert not any(map(os.path.exists, paths))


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
        await sandbox.write(name, b"x")
        assert await sandbox.read(name) == b"x"
    assert (tmp_path / "host").read_text() == "host"


async def test_the_last_status_and_a_lost_directory(shell):
    await shell.run("(exit 5)")
    assert (await shell.run("echo $?")).output == "5\n"
    await shell.run("rmdir /app; exit")
    assert (await shell.run("pwd")).output == "/\n"


async def test_upload_copies_links_as_links(start, tmp_path):
    (tmp_path / "secret").write_text("host")
    (tmp_path / "files/empty").mkdir(parents=True)
    (tmp_path / "files/link").symlink_to(tmp_path / "secret")
    sandbox = await start()
    await upload(sandbox, tmp_path / "files", "/new/folder")
    assert (await sandbox.exec("cd /new/folder; [[ -d empty && -L link && ! -e link ]]")).exit_code == 0


async def test_commands_get_a_plain_bash_with_the_tasks_variables(start, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    sandbox = await start(env={"PATH": "/opt/tools:/usr/bin:/bin", "ODD": "a 'b' $c\nd"})
    for file in ("/etc/profile", "/root/.bashrc"):
        await sandbox.write(file, b"PATH=/nowhere")
    result = await sandbox.exec(
        'shopt -q login_shell || echo "$PATH $HOME $PWD $ODD$HOST_SECRET$MORE"', env={"MORE": "!"}
    )
    assert result.output == "/opt/tools:/usr/bin:/bin /root /app a 'b' $c\nd!\n"
    assert (await sandbox.exec("exit 9")).exit_code == 9


async def test_the_sandboxs_own_processes_match_no_ordinary_search(shell):
    assert (await shell.run("pgrep -f 'app|start|wait|python'")).exit_code == 1


async def test_a_task_sees_its_limits(start):
    sandbox = await start(limits=Limits(memory_mb=256))
    if not sandbox.warnings:
        limit = await sandbox.exec("cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>&-")
        assert int(limit.output) == 256 << 20


async def test_several_users(start):
    sandbox = await start()
    await sandbox.exec("echo 'ann ALL=NOPASSWD: ALL' >> /etc/sudoers")
    script = "useradd -m -G users ann && touch mine && chown ann: mine"
    assert (await sandbox.exec(f"{script} && su ann -c whoami && stat -c %U mine")).output == "ann\nann\n"
    result = await sandbox.exec(
        "id -Gn; echo $HOME >/dev/stdout; touch /x 2>&-; sudo whoami 2>/dev/null", user="ann"
    )
    assert result.output == "ann users\n/home/ann\nroot\n"
    assert (
        await sandbox.exec("id -u; id -g; [ -w / ] || echo no", user="1234:77")
    ).output == "1234\n77\nno\n"
    assert (await sandbox.exec("true", user="absent")).exit_code != 0


async def test_dangerous_system_calls_are_refused(start):
    sandbox = await start()
    assert "Seccomp:\t2" in (await sandbox.exec("cat /proc/self/status")).output
    for command in ("unshare --user true", "mount -t tmpfs none /tmp", "hostname other"):
        assert (await sandbox.exec(command)).exit_code not in (0, 127)


async def test_memory_limit(start):
    sandbox = await start(limits=Limits(memory_mb=64))
    if sandbox.warnings:
        pytest.skip(sandbox.warnings[0])
    assert (await sandbox.exec("python3 -c 'x = b\"x\" * (200 << 20)'")).exit_code == 137


@pytest.mark.slow_on_docker  # Without slow tests, the daemon has its store in memory.
async def test_files_do_not_count_as_memory(start):
    sandbox = await start(limits=Limits(memory_mb=64))
    if sandbox.warnings:
        pytest.skip(sandbox.warnings[0])
    assert (
        await sandbox.exec("head -c 200M /dev/zero > big && python3 -c 'x = b\"x\" * (20 << 20)'")
    ).exit_code == 0


async def test_cpu_limit(start):
    sandbox = await start(limits=Limits(cpus=0.1))
    if sandbox.warnings:
        pytest.skip(sandbox.warnings[0])
    result = await sandbox.exec("TIMEFORMAT=%P; time timeout 2 bash -c 'while :; do :; done'")
    assert float(result.output) < 20


async def test_a_fork_bomb_is_contained(open_sandbox, backend):
    sandbox, other = [await open_sandbox(backend | {"sandbox__processes": 64}) for _ in range(2)]
    result = await Shell(sandbox).run("f() { f | f; }; f", 3)
    if backend["sandbox__backend"] == "harbor:docker":  # To fetch the output takes a process too.
        assert result.timed_out or result.restarted
    else:
        assert "Resource temporarily unavailable" in result.output
    assert (await other.exec("echo unharmed")).output == "unharmed\n"


async def test_a_full_disk_is_refused_or_warned_of(start, backend):
    sandbox = await start(limits=Limits(storage_mb=4))
    result = await sandbox.exec("head -c 5M /dev/zero > big")
    if backend["sandbox__backend"] == "native":
        assert result.exit_code != 0 and "No space left" in result.output
    else:
        assert "storage_mb" in sandbox.warnings[0]


async def test_the_network_follows_the_phase(start, outer_server, server, backend):
    if backend["sandbox__backend"] == "harbor:docker":  # Its firewall would have to be pulled.
        with pytest.raises(InputError, match="network_mode that changes"):
            await start(later_networks=(PUBLIC,))
        for network, code in ((Network(), 1), (PUBLIC, 0)):
            probe = ": </dev/tcp/{}/{}".format(*outer_server.server_address)
            assert (await (await start(network=network)).exec(probe, timeout=20)).exit_code == code
        return
    sandbox = await start(later_networks=(PUBLIC,))

    async def reaches(address, port):
        return (await sandbox.exec(f": </dev/tcp/{address}/{port}", timeout=5)).exit_code == 0

    assert not await reaches(*outer_server.server_address)
    await sandbox.set_network(PUBLIC)
    assert await reaches(*outer_server.server_address)
    assert not await reaches(*server.server_address)
    await sandbox.set_network(Network())
    assert not await reaches(*outer_server.server_address)


async def test_ports_never_clash(start):
    for name, sandbox in [(name, await start(network=PUBLIC)) for name in "ab"]:
        await sandbox.exec(f"echo {name} > who; python3 -m http.server 80 &>/dev/null &")
        script = "until curl -sf localhost/who; do sleep .1; done"
        assert (await sandbox.exec(script, timeout=30)).output == f"{name}\n"


async def test_the_record_of_what_was_written(start):
    sandbox = await start()
    await sandbox.exec("touch new; echo >> /etc/passwd; ln -s x /usr/bin/alias-of-x; rm /usr/bin/yes")
    written = await sandbox.written()
    assert {"/app/new", "/etc/passwd", "/usr/bin/alias-of-x"} <= set(
        written
    ) and "/usr/bin/yes" not in written
    assert [await sandbox.in_image(path) for path in ("/app/new", "/etc/passwd", "/bin/cat")] == [
        False,
        True,
        True,
    ]


async def test_the_agent_cannot_end_its_sandbox_but_the_host_can(start, backend):
    sandbox = await start()
    await sandbox.exec("kill -9 1; kill -INT 1; kill -9 -1")
    assert (await sandbox.exec("echo alive")).output == "alive\n"
    if backend["sandbox__backend"] == "native":
        init = os.open("1", os.O_RDONLY, dir_fd=sandbox._proc_fd)
        signal.pidfd_send_signal(init, signal.SIGKILL)
        os.close(init)
    else:
        subprocess.run(["docker", "kill", *containers()], check=True)
    with pytest.raises(SandboxError):
        await sandbox.exec("sleep 1")


async def test_nothing_is_left_behind(start, backend):
    await (await start()).close()
    gc.collect()  # Or the files that earlier tests have left open might be closed between the two counts.
    before, marker = len(os.listdir("/proc/self/fd")), uuid.uuid4().hex

    async def one(index):
        sandbox = await start(network=PUBLIC if index % 2 else Network())
        await Shell(sandbox).run(f"setsid bash -c 'sleep 100; : {marker}' &")
        await sandbox.close()

    await asyncio.gather(*map(one, range(6)))
    assert len(os.listdir("/proc/self/fd")) == before
    assert not running(marker) and not leftovers(backend)


def leftovers(backend):
    return (
        containers() if backend["sandbox__backend"] != "native" else os.listdir(cache_folder() / "sandboxes")
    )


def test_sandboxes_die_with_their_owner(backend):
    marker = uuid.uuid4().hex
    write_task("t", solve=f"setsid bash -c 'sleep 100; : {marker}' & sleep 100")
    with subprocess.Popen([*SHELLCAMP, "eval", "t", "--agent", "oracle", *sandbox_flags(backend)]) as owner:
        try:
            wait_until(lambda: running(marker))
        finally:
            owner.kill()
    wait_until(lambda: not running(marker) and not leftovers(backend), 30)


def test_a_person_can_open_a_task(backend):
    write_task("t", files={"environment/given": "hello\n"})
    command = [*SHELLCAMP, "shell", "t", "--grade", *sandbox_flags(backend)]
    done = subprocess.run(
        command, input="cat given; touch done\n", capture_output=True, text=True, timeout=120
    )
    if backend["sandbox__backend"] == "harbor:docker":
        assert done.returncode == 2 and "has no terminal" in done.stderr and not containers()
        return
    assert done.stdout == "hello\n" and "Create done." in done.stderr and "reward: 1.0" in done.stderr
    keys, terminal = os.openpty()
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, start_new_session=True):
        os.close(terminal)
        screen = b""
        for awaited, typed in ((b"/app# ", b"tty; exit\n"), (b"reward: 0.0", b"")):
            while awaited not in screen:
                screen += os.read(keys, 4096)
            os.write(keys, typed)
    os.close(keys)
    assert b"/dev/pts/0" in screen
