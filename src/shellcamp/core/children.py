"""Long-lived programs that a run starts, here or on another machine, and that end when it does."""

import shlex
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_tail

# The program lives as long as our end of its stdin is open. That holds through ssh and srun, and
# after `kill -9`. Job control gives it a process group of its own, so its children end with it.
_TETHER = """set -m; exec 3<&0
"$@" </dev/null 3<&- & child=$!
{ cat <&3 >/dev/null; kill -TERM -- -$child; sleep 10; kill -KILL -- -$child; } 2>/dev/null & watcher=$!
set +m; wait $child; status=$?
kill -KILL -- -$child -$watcher 2>/dev/null; exit $status"""


class Child:
    """With a `host`, it is started through `launcher`, in which `{host}` stands for that name."""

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
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in (env or {}).items())
        enter = f"cd {shlex.quote(str(Path.cwd()))}; " if host else ""
        script = f"{{ {enter}{exports}set -- {shlex.join(argv)}\n{_TETHER}\n}}\n"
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
        self._tether = self._process.stdin
        with suppress(BrokenPipeError):  # The launcher has failed, as `status` will tell.
            self._tether.write(script.encode())
            self._tether.flush()

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._process.poll()

    def tail(self, lines: int = 20) -> str:
        with self.log.open("rb") as file:
            return "\n".join(read_tail(file, 1 << 16).splitlines()[-lines:])

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._tether.close()
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
