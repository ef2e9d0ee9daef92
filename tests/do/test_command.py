"""`shellcamp do` in a real sandbox, with a scripted chat server as its model."""

import json
import os
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shellcamp.cli.main import app
from shellcamp.core.errors import InputError, ModelError
from shellcamp.do import changes
from shellcamp.do.apply import STAGE_PREFIX, ChangeApplier, ChangedMeanwhile
from shellcamp.do.tree import Tree
from tests.support.chat_server import call
from tests.support.folders import contents, run_in
from tests.support.processes import SHELLCAMP, running, unique_sleep

pytestmark = pytest.mark.heavy

FOLDER = "my folder, v:1"
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
ENTRIES = [(0x01, 7, -1), (0x02, 6, 1234), (0x04, 0, -1), (0x10, 7, -1), (0x20, 0, -1)]
SHARED = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)
"""An ACL, as the kernel stores it, that lets in the owner and the user 1234, but not the group."""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


class Meanwhile(list):
    """A server's script that has the user run a command in the folder just before the model's last reply."""

    def __init__(self, replies, command):
        super().__init__(replies)
        self.command = command

    def __getitem__(self, index):
        run_in(FOLDER, self.command)
        return super().__getitem__(index)


@pytest.fixture
def do(server):
    """Give a function that has the model run commands and submit, and returns the command line's result."""

    def run(*commands, options=("--apply", "--json"), meanwhile=":"):
        replies = [
            call(command) if isinstance(command, str) else command for command in (*commands, "submit")
        ]
        server.script = Meanwhile(replies, meanwhile)
        arguments = ["do", "Please.", "--model=m", f"--base-url={server.url}", f"--in={FOLDER}", *options]
        return CliRunner().invoke(app, arguments)

    run_in(FOLDER, "echo one >a.txt")
    return run


def report(result):
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def listed(result):
    return {change["path"]: change["change"] for change in report(result)["changes"]}


def access(path):
    """Return an entry's mode, owner, group and extended attributes."""
    status = os.lstat(path)
    names = os.listxattr(path, follow_symlinks=False)
    attributes = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
    return status.st_mode & 0o7777, status.st_uid, status.st_gid, attributes


def test_nothing_is_applied_without_consent(do):
    before = contents(FOLDER)
    result = do("echo two >>a.txt; mkdir d; printf x >d/new", "cat a.txt\nsubmit", options=["--json"])
    assert report(result) == {
        "commands": ["echo two >>a.txt; mkdir d; printf x >d/new", "cat a.txt"],
        "answer": "one\ntwo",
        "stop": "submitted",
        "changes": [
            {"path": "a.txt", "change": "modified"},
            {"path": "d", "change": "added"},
            {"path": "d/new", "change": "added"},
        ],
        "applied": False,
    }
    assert "$ cat a.txt\n  one\n  two\n" in result.stderr and "give --apply" in result.stderr
    assert "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1,2 @@\n one\n+two\n" in result.stderr
    assert contents(FOLDER) == before


@pytest.mark.parametrize(("answer", "is_applied"), [(b"y\n", True), (b"\n", False)])
def test_a_person_agrees_only_after_seeing_the_changes(server, answer, is_applied):
    run_in(FOLDER, "touch a")
    server.script = [call("rm a\nsubmit")]
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"y\n")  # This is typed too early to count.
    argv = [*SHELLCAMP, "do", "Please.", "--model=m", f"--base-url={server.url}"]
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, cwd=FOLDER, **pipes) as process:
        shown = b""
        while b"[y/N]" not in shown:
            shown += (chunk := process.stdout.read1())
            assert chunk, shown
        assert b"deleted  a\n" in shown and contents(FOLDER)
        os.write(keyboard, answer)
        process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0 and bool(contents(FOLDER)) != is_applied


@pytest.mark.parametrize(
    "script",
    [
        "rm a.txt; rm -r d/sub; rmdir empty",
        "rm -r d; mkdir d; echo new >d/other",
        "mv d e; mv a.txt e/sub/; mv empty d",
        "rm -r d a.txt; echo file >d; mkdir a.txt; echo in >a.txt/x",
        "chmod 755 a.txt; chmod 700 d; chmod 400 d/x; mkdir -p r/s; touch r/s/t; chmod 555 r/s",
        "ln -sfn d link; ln -s nowhere dangling; rm d/x; ln -s ../a.txt d/x; ln a.txt hard",
        "rm link; echo plain >link; rm -r d; ln -s empty d",
        r"head -c 3000000 /dev/zero >big; echo x >$'\xff\n-odd'; echo eno >a.txt",
    ],
)
def test_applying_gives_what_the_commands_would_have_done(do, script):
    run_in(FOLDER, "mkdir -p d/sub empty; echo x >d/x; echo y >d/sub/y; ln -s a.txt link")
    run_in(".", f"cp -a '{FOLDER}' expected; cd expected; {script}")
    assert report(do(script))["applied"]
    assert contents(FOLDER) == contents("expected")


def test_what_ends_as_it_began_is_no_change(do):
    run_in(FOLDER, "mkdir d; echo x >d/x; mkfifo pipe")
    assert listed(do("touch a.txt; mv d e; mv e d; touch t /tmp/t /usr/t; rm t; chmod 700 .")) == {}


def test_no_link_leads_a_write_out_of_the_folder(do):
    outside = run_in("outside", "echo secret >soft; echo shared >hard; mkdir dir; echo in >dir/x").resolve()
    run_in(
        FOLDER, f"ln -s {outside}/soft soft; ln -s ../outside/dir dir; ln {outside}/hard hard; ln hard twin"
    )
    before = contents(outside)
    result = do(
        "cat soft dir/x; echo no >soft; echo no >dir/x",
        f"rm soft dir; echo mine >soft; mkdir dir; echo mine >dir/x; ln -s {outside}/soft new",
        "echo more >>hard; chmod 600 twin",
    )
    assert report(result)["applied"] and contents(outside) == before
    assert "secret" not in result.output and f"new  (a link to {outside}/soft)" in result.stderr
    assert (
        Path(FOLDER, "hard").read_text() == "shared\nmore\n" and Path(FOLDER, "dir/x").read_text() == "mine\n"
    )


def test_set_id_bits_and_special_files_stay_in_the_sandbox(do, caplog):
    os.setxattr(f"{FOLDER}/a.txt", "user.note", b"kept")
    result = do("echo two >a.txt; chmod 6755 a.txt; mkfifo pipe")
    assert contents(FOLDER) == {"a.txt": ("-rwxr-xr-x", b"two\n")}
    assert os.getxattr(f"{FOLDER}/a.txt", "user.note") == b"kept"
    assert "(mode 644 -> 755)" in result.stderr and "'pipe' is not a file" in caplog.text


def test_pipes_and_sockets_outlive_a_change_of_mode(do):
    run_in(FOLDER, "mkfifo pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{FOLDER}/socket")
    assert listed(do("chmod -R go= .")) == {"a.txt": "modified"}
    assert Path(FOLDER, "pipe").is_fifo() and Path(FOLDER, "socket").is_socket()


@needs_root
@pytest.mark.parametrize("move", ["mv d e", "cp -a d e; rm -r d"])
def test_a_move_keeps_all_but_the_set_id_bits_of_files(do, move):
    run_in(
        f"{FOLDER}/d",
        "mkdir tmp team; echo x >x; ln x twin; ln -s x link; echo p >program; truncate -s 9M sparse;"
        "echo data >>sparse; truncate -s 20M sparse; chown -hR 12:34 .; chmod 1777 tmp; chmod 2770 team",
    )
    for name, attribute in (("x", ACL), ("x", "user.note"), ("team", DEFAULT_ACL), ("team", "user.note")):
        os.setxattr(f"{FOLDER}/d/{name}", attribute, SHARED)
    before = {name: access(f"{FOLDER}/d/{name}") for name in (".", *contents(f"{FOLDER}/d"))}
    old = contents(f"{FOLDER}/d")
    os.chmod(f"{FOLDER}/d/program", 0o6644)
    assert report(do(move))["applied"]
    moved = Path(FOLDER, "e")
    assert {name: access(moved / name) for name in before} == before and contents(moved) == old
    assert (moved / "x").samefile(moved / "twin") and (moved / "sparse").stat().st_blocks < 1000


@needs_root
def test_an_owner_of_the_models_choice_is_not_applied_and_widens_nothing(do):
    run_in(FOLDER, "mkdir open; touch listed; echo s >secret; chown 12:34 secret; chmod 640 secret")
    os.setxattr(f"{FOLDER}/listed", ACL, SHARED)
    result = do("cp -a secret copy; cp -a listed second; chown 56:78 a.txt; echo 2 >a.txt; chmod 1777 open")
    assert "(mode 755 -> 1777)" in result.stderr
    for name, mode in {"copy": 0o600, "second": 0o700, "a.txt": 0o644, "open": 0o1777}.items():
        assert access(f"{FOLDER}/{name}") == (mode, 0, 0, {})


@needs_root
def test_new_entries_inherit_from_their_own_folder(do):
    run_in(FOLDER, "mkdir -p plain deep/team; chgrp 34 deep/team; chgrp 56 .; chmod g+s . deep/team")
    os.setxattr(f"{FOLDER}/deep/team", DEFAULT_ACL, SHARED)
    script = "for d in . plain deep/team; do mkdir $d/sub; echo x >$d/x; echo y >$d/sub/y; done"
    run_in(".", f"cp -a '{FOLDER}' expected; cd expected; {script}")
    assert report(do(script))["applied"] and access(f"{FOLDER}/deep/team/sub")[:3] == (0o2770, 0, 34)
    for path in contents("expected"):
        assert access(f"{FOLDER}/{path}") == access(f"expected/{path}"), path


@pytest.mark.parametrize("step", ["rename", "rmdir"])
def test_ctrl_c_that_waited_for_the_changes_reports_them_as_applied(do, monkeypatch, step):
    function = getattr(os, step)

    def interrupted(*arguments, **options):
        monkeypatch.setattr(os, step, function)
        signal.raise_signal(signal.SIGINT)
        return function(*arguments, **options)

    def apply(applier, apply=ChangeApplier.apply):
        monkeypatch.setattr(os, step, interrupted)
        apply(applier)

    monkeypatch.setattr(ChangeApplier, "apply", apply)
    result = do("echo two >a.txt")
    assert result.exit_code == 130 and json.loads(result.stdout)["applied"] and "Applied." in result.stderr
    assert contents(FOLDER) == {"a.txt": ("-rw-r--r--", b"two\n")}


def test_the_diff_shows_what_is_invisible(do):
    run_in(FOLDER, r"printf '\tx\n' >a.txt")
    shown = do(r"printf '       x\n\\tx\nx \nx\r\n\xc2\xa0x\n\xff\n' >a.txt").stderr
    lines = [r"-<\t>x", "+       x", r"+\tx", r"+x<\x20>", r"+x<\r>", r"+<\xa0>x", r"+<\udcff>"]
    assert "\n".join(lines) in shown


def test_the_sandbox_has_nothing_of_the_host_and_leaves_nothing_running(do, server, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    Path("beside").write_text("hunter2")
    sleep = unique_sleep()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{FOLDER}/socket")
        listener.listen()
        connect = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('socket')\""
        result = do(
            f"env; cat ../beside '{Path.cwd()}/beside'; setsid {sleep} &",
            f"{connect} && echo reached-$?; true </dev/tcp/127.0.0.1/{server.server_port} && echo reached-$?",
            "tail -n +3 /proc/net/dev | grep -c -v -E '^ *(lo|sit0|tunl0|ip6tnl0):'",
        )
    assert report(result)["answer"] == "0"
    assert "hunter2" not in result.output and "reached-0" not in result.output and not running(sleep)


def test_the_models_text_is_shown_as_text(do):
    reply = call(r"printf '\e[2J\rx' | tee $'\e[1m\nApplied.'" + " # \x1b[8m\u202e") | {
        "content": "\x1b]0;hi\a"
    }
    result = do(reply, options=[])
    assert result.exit_code == 0 and not {"\x1b", "\r", "\a", "\u202e"} & set(result.output)
    assert r"added    \x1b[1m\nApplied." in result.stdout and r"# \x1b]0;hi\x07" in result.stderr


def test_the_users_work_on_other_files_is_left_alone(do):
    run_in(FOLDER, "echo b >b; echo c >c; mkdir d; touch d/x")
    meanwhile = "echo edited >t; mv t b; rm c; echo new >d/new; chmod 700 d"
    result = do("ls -lR; cat b c; echo two >a.txt; rm d/x", meanwhile=meanwhile)
    assert listed(result) == {"a.txt": "modified", "d/x": "deleted"}
    assert {path: content for path, (_, content) in contents(FOLDER).items() if content} == {
        "a.txt": b"two\n",
        "b": b"edited\n",
        "d/new": b"new\n",
    }


@pytest.mark.parametrize("command", ["echo two >a.txt", "rm a.txt"])
def test_a_file_that_changed_while_the_model_worked_is_not_overwritten(do, command):
    result = do(f"{command}; touch other", meanwhile="echo mine >a.txt")
    assert isinstance(result.exception, ChangedMeanwhile) and not json.loads(result.stdout)["applied"]
    assert contents(FOLDER) == {"a.txt": ("-rw-r--r--", b"mine\n")}


def test_of_a_large_folder_only_what_changed_is_read(do, monkeypatch):
    run_in(FOLDER, "truncate -s 100G huge; for d in {1..20}; do mkdir $d; (cd $d; touch {1..1000}); done")
    opened, open_file = set(), Tree.open
    monkeypatch.setattr(Tree, "open", lambda tree, path: opened.add(path) or open_file(tree, path))
    result = do("echo x >7/7; rm -r 9; find . -type f | wc -l")
    assert report(result)["answer"] == "19002" and len(listed(result)) == 1002 and opened == {"7/7"}
    assert "deleted  9/  (with the 1,000 entries in it)" in result.stderr
    assert not Path(FOLDER, "9").exists() and Path(FOLDER, "7/7").read_text() == "x\n"
    monkeypatch.setattr(changes, "MAX_ENTRIES", 1000)
    assert "give --in a smaller one" in str(do().exception)


def test_a_folder_may_hold_the_cache(do, monkeypatch):
    monkeypatch.setenv("SHELLCAMP_CACHE", f"{FOLDER}/.cache")
    assert listed(do("echo two >a.txt")) == {"a.txt": "modified"}


def test_a_limit_is_named_and_a_failing_server_applies_nothing(do):
    result = do("touch b", "touch c", options=["--json", "--set=agent.max_turns=1"])
    assert report(result)["stop"] == "max_turns" and "agent.max_turns" in result.stderr
    result = do("touch b", (401, "no"), (401, "no"))
    assert isinstance(result.exception, ModelError | InputError) and list(contents(FOLDER)) == ["a.txt"]


def test_other_agents_and_formats(do, server):
    marker = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    result = do("touch b", call(marker) | {"content": "Made b."}, options=["--json", "--set=agent.name=tmax"])
    assert (report(result)["commands"], report(result)["answer"]) == (["touch b"], "Made b.")
    fenced = {"content": "```bash\nsubmit $(wc -l <a.txt) line\n```"}
    result = do(fenced, options=["--json", "--recipe=shell-small"])
    assert report(result)["answer"] == "1 line"
    assert server.requests[-1]["messages"][0]["content"].startswith("Reply with one bash code block.")


def test_the_stage_of_a_killed_command_is_pointed_out(do, caplog):
    run_in(FOLDER, f"mkdir {STAGE_PREFIX}0")
    assert listed(do()) == {} and f"{STAGE_PREFIX}0 holds your earlier files" in caplog.text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--in=missing", "is not a folder"),
        ("--in=/", "mounted inside"),
        ("--sandbox=docker", "needs the native sandbox"),
        ("--set=rl.steps=1", "no effect on `do`"),
        ("--set=agent.name=code", "only `bash` and `tmax`"),
        ("--model=", "is empty"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_asked(do, server, option, message):
    error = do(options=[option]).exception
    assert isinstance(error, InputError) and message in str(error) and not server.requests
