"""Start programs that end when this process does, even if it is killed with `kill -9`.

The program runs under the tether, a few lines of bash that read from a pipe whose other end only this
process holds. However this process ends, the kernel closes that end, and the tether then ends the program's
process group. It needs nothing but bash, so it also works on another machine, through ssh or srun.

A process that leaves the group is not ended. That is on purpose: the helpers that remove a run's containers
and cloud sandboxes have sessions of their own, so that they can finish after the run is gone.
"""

import os
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_tail

# The tether runs its arguments, and watches the pipe on descriptor 3. Job control (`set -m`) gives the
# program and the watcher a process group each. Bash's messages about jobs are kept out of the output.
_TETHER = """exec 4>&1 5>&2 >/dev/null 2>&1; set -m
"$@" >&4 2>&5 3<&- 4>&- 5>&- & child=$!
exec 4>&- 5>&-
{{ command -p cat <&3; kill -TERM -- -$child
  command -p sleep {grace_seconds}; kill -KILL -- -$child; }} & watcher=$!
set +m; wait $child; status=$?
kill -KILL -- -$child -$watcher; exit $status"""
_GRACE_SECONDS = 10
_TAIL_BYTES = 1 << 16


class TetheredProcess(subprocess.Popen[bytes]):
    """A `Popen` on this machine, whose program ends on `stop`, after a `with` block, or with this process.

    Its process group gets SIGTERM, and SIGKILL once the program has ended or `grace_seconds` have passed.
    If a signal ends the program, the exit status is 128 plus the signal's number.
    """

    def __init__(self, argv: Sequence[str | Path], *, grace_seconds: float, **options: Any) -> None:
        watched, held = os.pipe()
        self._held = os.fdopen(held, "wb", buffering=0)
        script = f"exec 3<&{watched}-\n{_TETHER.format(grace_seconds=grace_seconds)}"
        env = options.get("env")
        if env is not None and "PWD" not in env:
            script = f"export -n PWD\n{script}"  # Bash would add it to the program's variables.
        # The program's own PATH must not choose the tether's bash, which also reads no start-up file.
        tether = [shutil.which("bash") or "/bin/bash", "--norc", "-pc", script, "tether"]
        try:
            super().__init__([*tether, *argv], pass_fds=[watched], start_new_session=True, **options)
        except BaseException:
            self.stop()
            raise
        finally:
            os.close(watched)

    def stop(self) -> None:
        """Have the program ended, without waiting for that. Any thread may call this."""
        self._held.close()

    def __exit__(self, *exception: Any) -> None:
        self.stop()
        super().__exit__(*exception)


class Child:
    """A long-lived program, here or on another machine, whose output goes to a log file.

    `argv` is its command, and `env` holds further environment variables. With a `host`, the program is
    started through `launcher`, a command such as `("ssh", "{host}")`. A launcher passes on only the standard
    streams, so the tether's pipe is stdin.
    """

    def __init__(
        self,
        argv: Sequence[str],
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        host: str = "",
        launcher: Sequence[str] = (),
    ) -> None:
        # The script goes by stdin, so that no launcher's quoting matters and `ps` shows no secret.
        lines = [f"cd {shlex.quote(str(Path.cwd()))}"] if host else []
        lines += [f"export {name}={shlex.quote(value)}" for name, value in (env or {}).items()]
        lines += [f"set -- {shlex.join(argv)}", "exec 3<&0 </dev/null"]
        # Bash reads all that is in the braces before it runs any of it.
        script = "\n".join(["{", *lines, _TETHER.format(grace_seconds=_GRACE_SECONDS), "}", ""])
        prefix = [word.replace("{host}", host) for word in launcher] if host else []
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            try:
                self._process = subprocess.Popen(
                    [*prefix, "bash"], stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True
                )
            except OSError as error:
                raise InputError(f"cluster.launcher: {error.filename} cannot be run; correct it") from error
        assert self._process.stdin
        self._held = self._process.stdin
        with suppress(BrokenPipeError):  # The launcher has failed, as `status` will tell.
            self._held.write(script.encode())
            self._held.flush()

    @property
    def status(self) -> int | None:
        """The program's exit status, or None while it runs."""
        return self._process.poll()

    def tail(self, lines: int = 20) -> str:
        """Return the last lines of the log."""
        with self.log.open("rb") as file:
            return "\n".join(read_tail(file, _TAIL_BYTES).splitlines()[-lines:])

    def close(self) -> None:
        """End the program, and wait until it is gone."""
        with suppress(BrokenPipeError):
            self._held.close()
        try:
            self._process.wait(2 * _GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def free_port() -> int:
    """Return a TCP port on loopback that nothing uses at this moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
