"""A live program in a sandbox whose provider can only run a command to its end.

The providers are those of the benchmark framework Harbor. The program runs detached, and has named pipes
(FIFOs) for its streams. One script writes to its stdin, and another, the *fetch*, waits for its output. A
call whose answer is lost is made again. The calls are numbered, so that a repeat neither sends its input
twice nor loses output.

In the scripts, `$n` is the call's number, and `$d` is the program's folder, which holds:

- `in`, `out` and `err`, the pipes of the program's streams;
- `end`, a pipe that gets a line once the last output has been fetched;
- `nap`, a pipe that never gets anything, so that `read -t` on it is a sleep without a new process;
- `pids`, with the pids of the keeper (see `_KEEPER`) and of the program, and `code`, with the exit code;
- `sent`, with the number of the last input, and `reader`, with the pid of the newest fetch;
- the answer to each fetch, under that fetch's number.
"""

import asyncio
import base64
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shellcamp.core.errors import SandboxError
from shellcamp.sandbox.harbor.client import EnvironmentClient
from shellcamp.sandbox.images.image import SYSTEM_PATH
from shellcamp.sandbox.pipes import Pipes
from shellcamp.sandbox.processes import EXIT_CANNOT_RUN, EXIT_KILLED, ProcessControl, kill_command

# The keeper is the program's parent. It holds the pipes open until the last output has been fetched, and then
# keeps emptying them for any daemon that is left.
_KEEPER = """unset _RUN; d={folder}
(echo $$ $BASHPID >$d/pids; exec <$d/in >$d/out 2>$d/err 3>&- 4>&- 5>&- 6>&-
{program})
echo $? >$d/code; read -u 6; exec 7<$d/out 8<$d/err 3>&- 4>&- 5>&- 6>&-
PATH={path}; cat <&7 & exec cat <&8"""
# This starts the keeper in a session of its own. Only the call that makes the folder does so, and a repeated
# one does nothing. Without job control (`set -m`), bash would start the program with SIGINT ignored.
_LAUNCH = """if mkdir -m 700 $d 2>/dev/null; then
  mkfifo -m 666 $d/{{in,out,err,end,nap}} && setsid=$(type -P setsid) || exit
  exec 3<>$d/in 4<>$d/out 5<>$d/err 6<>$d/end; set -m
  PATH=$_path _RUN={keeper} $setsid $BASH -c 'eval "$_RUN"' </dev/null >/dev/null 2>&1 &
  set +m; disown -a; exec 3>&-
fi
"""
# This answers with frames: `#4` or `#5` and a piece of stdout or stderr in base64, or `#x` and the exit code.
# It answers when the program has ended, or has written and then been quiet for $patience naps of 20 ms, or
# after 16 frames or 1000 naps. A keeper that has vanished counts as killed. An older fetch yields to a newer.
_FETCH = r"""[ -p $d/nap ] || { echo '#x 137'; exit; }
if [ ! -e $d/$n ]; then
  exec 4<>$d/out 5<>$d/err 6<>$d/end 7<>$d/nap 8>>$d/part; echo $BASHPID >$d/reader; : >$d/$((n - 1))
  frames=0 naps=0 quiet=0 code= keeper=
  while ((frames < 16 && naps < 1000 && quiet < patience)); do
    read reader <$d/reader && [ $reader = $BASHPID ] || exit
    [ "$keeper" ] || read keeper _ <$d/pids
    state=; [ -z "$keeper" ] || read -r _ _ state _ </proc/$keeper/stat || state=Z
    read code <$d/code || { [[ $state = Z || -z $keeper && $naps = 999 ]] && code=137; }
    before=$frames
    for fd in 4 5; do
      read -t 0 -u $fd && { echo "#$fd"; dd bs=65536 count=1 <&$fd | base64; ((++frames)); } >&8
    done
    [ "$code" ] && { echo "#x $code" >&8; echo >&6; break; }
    ((frames > before)) || { read -t 0.02 -u 7; ((++naps, quiet += frames > 0)); }
  done 2>/dev/null
  mv $d/part $d/$n
fi
cat $d/$n"""
# This writes input number $n, unless that was sent before. Descriptor 3 keeps the opening from blocking.
_SEND = """[ -p $d/in ] || exit; read sent 2>/dev/null <$d/sent; ((sent < n)) || exit; echo $n >$d/sent
exec 3<>$d/in 4>$d/in 3>&-; printf %s {data} | base64 -d >&4"""
# This prints the two pids. If the program has not been launched yet, making its folder ensures it never is.
_PIDS = """mkdir $d 2>/dev/null && exit
for _ in {1..100}; do [ -s $d/pids ] && break; sleep 0.05; done; cat $d/pids"""
_FRAME = re.compile(r"^#([45x])([^#]*)", re.MULTILINE)
_STDOUT_FRAME, _STDERR_FRAME, _EXIT_FRAME = "4", "5", "x"
_INTERACTIVE_PATIENCE = 1
_BATCH_PATIENCE = 100
_KILL_SECONDS = 60
_EXIT_REPORT_SECONDS = 30


def program_script(
    argv: Sequence[str], env: Mapping[str, str], workdir: str, *, require_workdir: bool
) -> str:
    """Write the script that enters `workdir`, sets the variables, and turns into the program `argv`.

    If `workdir` is missing, the script fails with `require_workdir`, and otherwise goes on where it is.
    """
    if_missing = f"|| exit {EXIT_CANNOT_RUN}" if require_workdir else "2>/dev/null"
    lines = [f"cd -- {shlex.quote(workdir)} {if_missing}"]
    for name, value in env.items():
        assignment = shlex.quote(f"{name}={value}")
        lines.append(f"export {assignment} 2>/dev/null")
    lines.append(f"exec {shlex.join(argv)}")
    return "\n".join(lines)


class HarborProcess(Pipes):
    """A `Process` in a Harbor environment. The output that it fetches is fed into its own local pipes.

    If the program cannot be killed, `destroy_sandbox` deletes the whole sandbox.
    """

    def __init__(
        self,
        client: EnvironmentClient,
        parent_folder: str,
        control: ProcessControl,
        destroy_sandbox: Callable[[], Awaitable[None]],
        open_streams: set[Pipes],
    ) -> None:
        super().__init__(open_streams)
        self.folder = f"{parent_folder}/{os.urandom(6).hex()}"
        self._client = client
        self._control = control
        self._destroy_sandbox = destroy_sandbox
        with self.child_ends() as (_, stdout, stderr):
            self._output_fds = {_STDOUT_FRAME: os.dup(stdout), _STDERR_FRAME: os.dup(stderr)}
        for fd in self._output_fds.values():
            os.set_blocking(fd, False)
        self._pending_input = bytearray()
        self._inputs_sent = 0
        self._is_sending = False
        self._launched = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(
        self, script: str, user: str | None, *, interactive: bool, old_folders: Collection[str]
    ) -> None:
        """Launch a `program_script`, and remove the folders of programs that have ended.

        An `interactive` program takes input, and its output is fetched at once. The output of any other
        program is gathered for longer, which saves round trips.
        """
        keeper = _KEEPER.format(folder=self.folder, program=script, path=SYSTEM_PATH)
        launch = f"rm -rf {' '.join(old_folders)} 2>/dev/null\n" + _LAUNCH.format(keeper=shlex.quote(keeper))
        self._run_in_background(self._launch_and_fetch(launch, user, interactive))

    def _run_in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` as a task. If it fails, the program counts as ended, with the error as its output."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._end(EXIT_CANNOT_RUN, f"{task.exception()}\n")

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)

    async def _launch_and_fetch(self, launch: str, user: str | None, interactive: bool) -> None:
        if interactive:  # The launch is a call of its own, since the input cannot wait for the first output.
            await self._run_and_read_frames(f"d={self.folder}\n{launch}", user)
            self._launched.set()
        patience = _INTERACTIVE_PATIENCE if interactive else _BATCH_PATIENCE
        number = 0
        while self.exit_code is None:
            number += 1
            variables = f"d={self.folder} n={number} patience={patience}\n"
            if number == 1 and not interactive:
                await self._run_and_read_frames(variables + launch + _FETCH, user)
            else:
                await self._run_and_read_frames(variables + _FETCH, "root")

    async def _run_and_read_frames(self, script: str, user: str | None) -> None:
        failed, answer = await self._client.run(script, user)
        if failed:
            raise OSError(answer.strip()[-500:])
        for kind, text in _FRAME.findall(answer):
            if kind == _EXIT_FRAME:
                self._end(int(text.split()[0]))
                return
            data = base64.b64decode(text)
            while data:
                with suppress(BlockingIOError):
                    written = os.write(self._output_fds[kind], data)
                    data = data[written:]
                await asyncio.sleep(0)  # The event loop empties the pipe meanwhile.

    def _end(self, exit_code: int, note: str = "") -> None:
        """Record the program's end, and stop fetching and sending."""
        self.mark_ended(exit_code, note)
        while self._output_fds:
            _, fd = self._output_fds.popitem()
            os.close(fd)
        for task in self._tasks:
            task.cancel()

    def send(self, data: bytes) -> None:
        self._pending_input += data
        if not self._is_sending and self.exit_code is None:
            self._is_sending = True
            self._run_in_background(self._send_pending_input())

    async def _send_pending_input(self) -> None:
        await self._launched.wait()
        while self._pending_input:
            script = _SEND.format(data=base64.b64encode(self._pending_input).decode())
            self._pending_input = bytearray()
            self._inputs_sent += 1
            await self._client.run(f"d={self.folder} n={self._inputs_sent}\n{script}")
        self._is_sending = False

    async def receive(self) -> bytes | None:
        record = await super().receive()
        if self._client.fault:
            raise self._client.fault
        return record

    async def wait(self) -> int:
        exit_code = await super().wait()
        if self._client.fault:
            raise self._client.fault
        return exit_code

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        try:
            async with asyncio.timeout(_KILL_SECONDS):
                _, answer = await self._client.run(f"d={self.folder}\n{_PIDS}")
                if pids := re.fullmatch(r"(\d+) (\d+)\s*", answer):
                    keeper, leader = map(int, pids.groups())
                    await kill_command(self._control, leader, keeper, spare, jobs, helpers={keeper})
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self.wait(), _EXIT_REPORT_SECONDS)
        except OSError:  # This includes TimeoutError.
            await self._destroy_sandbox()  # The program must not run on while its work is graded.
        except SandboxError:
            pass  # The client keeps the fault, and raises it at its next call.
        self._end(EXIT_KILLED)

    def close(self) -> None:
        self._end(EXIT_KILLED)
        super().close()
