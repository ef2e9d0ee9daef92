"""Applying changes, with a plain copy of the folder in the place of the sandbox's view."""

import errno
import itertools
import os
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from shellcamp.core.errors import ShellcampError
from shellcamp.do.apply import STAGE_PREFIX, ChangeApplier, ChangedMeanwhile
from shellcamp.do.changes import FolderComparison, take_snapshot
from shellcamp.do.tree import OPEN_FOLDER, Tree
from tests.support.folders import contents, run_in

pytestmark = pytest.mark.heavy

FILES = "echo A >a; echo B >b; echo M >moved; echo F >f; mkdir d gone kept; echo X >d/x; echo G >gone/g"
EDITS = (
    "mv a t; mv b a; mv t b; mv moved kept/here; rm -r gone f; mkdir f; echo I >f/in; rm -r d; ln -s a d;"
    "chmod 700 kept"
)
STEPS = ("utime", "link", "rename", "fchmod", "unlink")
"""The functions of `os` before which a signal is sent. They occur in every phase of applying."""


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Syncing matters only in a power cut, and would take most of these tests' time."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@contextmanager
def applier_of(files, edits, touched=None):
    """Make `folder` and its edited copy `view`, and yield what would apply the difference."""
    run_in(".", f"rm -rf folder view; mkdir folder; cd folder; {files}; cp -a . ../view; cd ../view; {edits}")
    folder, view = (Tree(os.open(name, OPEN_FOLDER)) for name in ("folder", "view"))
    try:
        snapshot = take_snapshot(folder)
        touched = contents("view") if touched is None else touched
        yield ChangeApplier(
            folder, snapshot, view, FolderComparison(folder, snapshot, view, touched).changes()
        )
    finally:
        os.close(folder.fd)
        os.close(view.fd)


def before_call(patch, number, action, names):
    """Run `action` just before the call of this number, counted over the named functions of `os`."""
    counter = itertools.count()

    def intercepted(function):
        def call(*arguments, **options):
            if next(counter) == number:
                action()
            return function(*arguments, **options)

        return call

    for name in names:
        patch.setattr(os, name, intercepted(getattr(os, name)))


def fail(code):
    raise OSError(code, os.strerror(code))


def apply_until_signal(applier, step, number):
    """Apply in a child that gets a signal at one of its steps, and tell whether it came to that step."""
    if (pid := os.fork()) == 0:
        try:
            before_call(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), number), STEPS)
            applier.apply()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_at_any_step_loses_nothing(number):
    seen = set()
    for step in itertools.count(0, 1 if number == signal.SIGKILL else 3):
        with applier_of(FILES, EDITS) as applier:
            old, new = contents("folder"), contents("view")
            was_stopped = apply_until_signal(applier, step, number)
        everything = contents("folder")
        now = {path: entry for path, entry in everything.items() if not path.startswith(STAGE_PREFIX)}
        state = "old" if now == old else "new" if now == new else "between"
        seen.add(state)
        if not was_stopped:
            break
        if number == signal.SIGINT:
            assert everything in (old, new)
        elif state == "between":
            (stage,) = Path("folder").glob(f"{STAGE_PREFIX}*")
            assert all(entry in (old.get(path), new.get(path)) for path, entry in now.items())
            assert {"a", "b"} <= now.keys()
            for version, kept in ((old, contents(stage / "old")), (new, contents(stage / "new"))):
                files = {path: entry for path, entry in version.items() if entry[1]}
                assert all(entry in (now.get(path), kept.get(path)) for path, entry in files.items())
    assert everything == new
    assert seen == ({"old", "between", "new"} if number == signal.SIGKILL else {"old", "new"})


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_an_error_at_any_rename_undoes_everything(has_hard_links):
    for step in itertools.count():
        with applier_of(FILES, EDITS) as applier, pytest.MonkeyPatch.context() as patch:
            old = contents("folder")
            if not has_hard_links:
                patch.setattr(os, "link", lambda *_, **__: fail(errno.EPERM))
            before_call(patch, step, lambda: fail(errno.EIO), ["rename"])
            try:
                applier.apply()
                break
            except ShellcampError as error:
                assert "none was made" in str(error)
        assert contents("folder") == old
    assert step > 5 and contents("folder") == contents("view")


@pytest.mark.parametrize("while_copying", [False, True])
@pytest.mark.parametrize(
    ("meanwhile", "path"),
    [
        ("cp -p b t; echo Z >b; touch -r t b; rm t", "b"),  # The size and the time of modification stay.
        ("rm b", "b"),
        ("echo mine >kept/here", "kept/here"),
        ("echo mine >gone/new", "gone"),
        ("echo mine >gone/g", "gone/g"),
        ("rmdir kept; ln -s ../outside kept", "kept"),
    ],
)
def test_what_changed_meanwhile_stops_all_changes(meanwhile, path, while_copying, monkeypatch):
    run_in("outside", ":")
    expected = {}

    def edit():
        run_in("folder", meanwhile)
        expected.update((name, entry) for name, entry in contents("folder").items() if name[0] != ".")

    with applier_of(FILES, EDITS) as applier:
        if while_copying:
            before_call(monkeypatch, 0, edit, ["fsync"])
        else:
            edit()
        with pytest.raises(ChangedMeanwhile, match=f"'{path}'"):
            applier.apply()
    assert contents("folder") == expected and not contents("outside")
    assert Path("outside").stat().st_mode & 0o777 == 0o755


def test_folders_that_the_kernel_renamed_without_copying_are_applied_whole():
    files = "mkdir -p a/sub b; echo 1 >a/x; echo 2 >b/x; echo 3 >a/sub/y"
    with applier_of(files, "mv a t; mv b a; mv t c", touched={"a", "c"}) as applier:
        applier.apply()
    assert contents("folder") == contents("view")


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_undoing_needs_no_room_on_the_disk(has_hard_links, monkeypatch):
    def fill_the_disk():
        monkeypatch.setattr(os, "mkdir", lambda *_, **__: fail(errno.ENOSPC))
        fail(errno.ENOSPC)

    with applier_of(FILES, EDITS) as applier:
        old = contents("folder")
        if not has_hard_links:
            monkeypatch.setattr(os, "link", lambda *_, **__: fail(errno.EPERM))
        # Folders are synced last, when all the changes have been made.
        monkeypatch.setattr(os, "fsync", lambda fd: os.path.isdir(fd) and fill_the_disk())
        with pytest.raises(ShellcampError, match="none was made"):
            applier.apply()
    assert contents("folder") == old and not applier.is_applied


def test_a_failed_undo_names_a_folder_that_exists(monkeypatch):
    with applier_of(":", "touch a") as applier:
        monkeypatch.setattr(os, "fsync", lambda fd: os.path.isdir(fd) and fail(errno.EIO))
        monkeypatch.setattr(os, "unlink", lambda *_, **__: fail(errno.EIO))
        with pytest.raises(ShellcampError, match="some could not be undone") as caught:
            applier.apply()
    assert Path("folder", str(caught.value).split()[-1]).is_dir()


def test_a_file_that_does_not_fit_on_the_disk_is_refused(monkeypatch):
    monkeypatch.setattr(os, "fstatvfs", lambda fd: SimpleNamespace(f_blocks=9, f_bavail=1, f_frsize=4096))
    with applier_of(":", "truncate -s 1M sparse") as applier:
        applier.apply()
    assert contents("folder") == contents("view")
    with (
        applier_of("echo A >a", "rm a; seq 9999 >large") as applier,
        pytest.raises(ShellcampError, match="no room"),
    ):
        applier.apply()
    assert list(contents("folder")) == ["a"]
