"""A live program, where a provider only runs a command to its end.

The program is detached, with named pipes for its streams. One script writes to its stdin, and another
waits for its output. Each is numbered, so that a repeat starts, sends and loses nothing.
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
from shellcamp.sandbox.processes import ProcessControl, kill_command

# It holds the pipes until the last output is fetched, and then drains them for any daemon that is left.
_KEEPER = """unset _RUN; d={folder}
(echo $$ $BASHPID >$d/pids; exec <$d/in >$d/out 2>$d/err 3>&- 4>&- 5>&- 6>&-
{program})
echo $? >$d/code; read -u 6; exec 7<$d/out 8<$d/err 3>&- 4>&- 5>&- 6>&-
PATH={path}; cat <&7 & exec cat <&8"""
# Without job control, bash would make the program deaf to Ctrl-C.
_LAUNCH = """if mkdir -m 700 $d 2>/dev/null; then
  mkfifo -m 666 $d/{{in,out,err,end,nap}} && setsid=$(type -P setsid) || exit
  exec 3<>$d/in 4<>$d/out 5<>$d/err 6<>$d/end; set -m
  PATH=$_path _RUN={keeper} $setsid $BASH -c 'eval "$_RUN"' </dev/null >/dev/null 2>&1 &
  set +m; disown -a; exec 3>&-
fi
"""
# It answers when the program has ended, or has written and paused for $patience naps, or at a limit.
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
_SEND = """[ -p $d/in ] || exit; read sent 2>/dev/null <$d/sent; ((sent < n)) || exit; echo $n >$d/sent
exec 3<>$d/in 4>$d/in 3>&-; printf %s {data} | base64 -d >&4"""
# If it has not begun yet, it never will.
_PIDS = """mkdir $d 2>/dev/null && exit
for _ in {1..100}; do [ -s $d/pids ] && break; sleep 0.05; done; cat $d/pids"""
_FRAME = re.compile(r"^#([45x])([^#]*)", re.M)
_KILL_SECONDS = 60


def program(argv: Sequence[str], env: Mapping[str, str], workdir: str, anywhere: bool) -> str:
    enter = f"cd -- {shlex.quote(workdir)}" + (" 2>/dev/null" if anywhere else " || exit 126")
    exports = [f"export {shlex.quote(f'{name}={value}')} 2>/dev/null" for name, value in env.items()]
    return "\n".join([enter, *exports, f"exec {shlex.join(argv)}"])


class HarborProcess(Pipes):
    def __init__(
        self,
        link: EnvironmentClient,
        folder: str,
        control: ProcessControl,
        wreck: Callable[[], Awaitable[None]],
        streams: set[Pipes],
    ) -> None:
        super().__init__(streams.discard)
        streams.add(self)
        self.folder = f"{folder}/{os.urandom(6).hex()}"
        self._client, self._control, self._wreck = link, control, wreck
        with self.handing_over() as (_, stdout, stderr):
            self._sinks = {"4": os.dup(stdout), "5": os.dup(stderr)}
        for fd in self._sinks.values():
            os.set_blocking(fd, False)
        self._outbox, self._sent, self._sending = bytearray(), 0, False
        self._launched = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, script: str, user: str | None, *, live: bool, finished: Collection[str]) -> None:
        """A `live` one's output is fetched at once. The folders of `finished` programs are removed."""
        keeper = _KEEPER.format(folder=self.folder, program=script, path=SYSTEM_PATH)
        launch = f"rm -rf {' '.join(finished)} 2>/dev/null\n" + _LAUNCH.format(keeper=shlex.quote(keeper))
        self._begin(self._follow(launch, user, live))

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._end(126, f"{error}\n")

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)

    async def _follow(self, launch: str, user: str | None, live: bool) -> None:
        if live:  # Its input cannot wait for its first output.
            await self._fetched(f"d={self.folder}\n{launch}", user)
            self._launched.set()
        number = 0
        while self.exit_code is None:
            number += 1
            head = f"d={self.folder} n={number} patience={1 if live else 100}\n"
            if number == 1 and not live:
                await self._fetched(head + launch + _FETCH, user)
            else:
                await self._fetched(head + _FETCH, "root")

    async def _fetched(self, script: str, user: str | None) -> None:
        failed, answer = await self._client.run(script, user)
        if failed:
            raise OSError(answer.strip()[-500:])
        for stream, text in _FRAME.findall(answer):
            if stream == "x":
                return self._end(int(text.split()[0]))
            data = base64.b64decode(text)
            while data:
                with suppress(BlockingIOError):
                    data = data[os.write(self._sinks[stream], data) :]
                await asyncio.sleep(0)
        return None

    def _end(self, code: int, note: str = "") -> None:
        self.ended(code, note)
        while self._sinks:
            os.close(self._sinks.popitem()[1])
        for task in self._tasks:
            task.cancel()

    def send(self, data: bytes) -> None:
        self._outbox += data
        if not self._sending and self.exit_code is None:
            self._sending = True
            self._begin(self._send_all())

    async def _send_all(self) -> None:
        await self._launched.wait()
        while self._outbox:
            data, self._outbox, self._sent = self._outbox, bytearray(), self._sent + 1
            script = _SEND.format(data=base64.b64encode(data).decode())
            await self._client.run(f"d={self.folder} n={self._sent}\n{script}")
        self._sending = False

    async def receive(self) -> bytes | None:
        record = await super().receive()
        if self._client.fault:
            raise self._client.fault
        return record

    async def wait(self) -> int:
        code = await super().wait()
        if self._client.fault:
            raise self._client.fault
        return code

    async def kill(self, spare: Collection[int] = (), *, jobs: bool = True) -> None:
        try:
            async with asyncio.timeout(_KILL_SECONDS):
                if pids := re.fullmatch(
                    r"(\d+) (\d+)\s*", (await self._client.run(f"d={self.folder}\n{_PIDS}"))[1]
                ):
                    keeper, leader = map(int, pids.groups())
                    await kill_command(self._control, leader, keeper, spare, jobs, keep={keeper})
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self.wait(), 30)
        except OSError:
            await self._wreck()  # It must not run on while it is graded.
        except SandboxError:
            pass  # The link keeps it for whoever comes next.
        self._end(137)

    def close(self) -> None:
        self._end(137)
        super().close()
