"""The peer of serve.py: a server made with the `openenv` package, which runs commands with no isolation."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from typing import Any

from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State

END = b"\x1e"
ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
"""As in a sandbox on the image `host`."""


class Command(Action):
    action_type: str = "exec"
    command: str = ""


class Output(Observation):
    output: str = ""
    success: bool = True


class BashEach(Environment):
    """A new bash for each command, in the session's own folder."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    folder = ""

    def reset(self, **_: Any) -> Output:
        self.folder = tempfile.mkdtemp()
        return Output()

    def step(self, action: Command, **_: Any) -> Output:
        done = subprocess.run(
            ["/bin/bash", "-c", action.command],
            cwd=self.folder,
            env=ENV,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return Output(output=done.stdout.decode(), success=done.returncode == 0)

    @property
    def state(self) -> State:
        return State()

    def close(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder)


class LiveShell(BashEach):
    """The least that keeps a shell's state: one bash for each session, without threads or time limits."""

    shell = None

    async def reset_async(self, **_: Any) -> Output:
        self.reset()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.shell = await asyncio.create_subprocess_exec("/bin/bash", cwd=self.folder, env=ENV, **pipes)
        return Output()

    async def step_async(self, action: Command, **_: Any) -> Output:
        self.shell.stdin.write(action.command.encode() + b"\nprintf '\\n%s\\036' $?\n")
        output, _, code = (await self.shell.stdout.readuntil(END)).rpartition(b"\n")
        return Output(output=output.decode(), success=code == b"0" + END)

    def close(self) -> None:
        if self.shell:
            os.kill(self.shell.pid, 9)
        super().close()


KIND = {"bash-each": BashEach, "live-shell": LiveShell}[os.environ["PEER_KIND"]]
app = create_app(KIND, Command, Output, max_concurrent_envs=int(os.environ["PEER_SESSIONS"]))
