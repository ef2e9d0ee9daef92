"""tbench2_env's actions in a terminal task. All run as the agent's user."""

import asyncio
import posixpath
import shlex
from contextlib import suppress

from shellcamp.bridges.client_episode import ClientEpisode
from shellcamp.bridges.server.messages import Action
from shellcamp.core.protocols import Process
from shellcamp.core.records import FAILED, Result
from shellcamp.environments.terminal.environment import BASH, local_terminal

BACKGROUND = "background"
"""The session of an action that names none."""
MAX_BACKGROUND = 8
_ANSWER_SECONDS = 0.3
"""For a program to answer the line that it was sent."""
_WHERE = r"""builtin declare -px; builtin printf 'cd -- %q\n' "$PWD" """


class Terminal:
    def __init__(self, episode: ClientEpisode) -> None:
        self._episode = episode
        self._background: dict[str, Process] = {}

    async def act(self, action: Action) -> tuple[Result, bool]:
        """With whether a command in the background still runs."""
        if action.action_type == "exec" and action.block:
            return await self._run(action.command), False
        if action.action_type == "write_file":
            return await self._write_file(action.file_path, action.content), False
        async with self._episode.guarded():
            return await self._in_background(action, action.session_id or BACKGROUND)
        return FAILED, False

    async def _run(self, command: str) -> Result:
        return await self._episode.call(BASH.name, {"command": command})

    async def _write_file(self, path: str, content: str) -> Result:
        """Through the shell, because `Sandbox.write` has the rights of root."""
        if not path:
            return _slip("write_file needs a file_path.")
        folder, file, text = map(shlex.quote, (posixpath.dirname(path) or ".", path, content))
        result = await self._run(f"mkdir -p -- {folder} && builtin printf %s {text} > {file}")
        return result if result.exit_code else Result(output=f"Wrote {path}")

    async def _in_background(self, action: Action, name: str) -> tuple[Result, bool]:
        seconds = 0.0
        if action.action_type == "exec":
            if refusal := await self._start(name, action.command):
                return refusal, False
        elif name not in self._background:
            return _slip(f"There is no session {name!r}; start one with exec and block = false."), False
        process = self._background[name]
        if action.action_type == "kill":
            await self._background.pop(name).kill()
            return Result(output=process.take_output()), False
        if action.action_type == "write":
            process.send(action.command.encode(errors="replace") + b"\n")
            seconds = _ANSWER_SECONDS
        elif action.action_type == "wait":
            seconds = action.wait_seconds or 0
        code = await _exit_code(process, min(seconds, self._episode.command_seconds))
        return Result(output=process.take_output(), exit_code=code or 0), code is None

    async def _start(self, name: str, command: str) -> Result | None:
        environment = local_terminal(self._episode.environment)
        if not environment:
            return _slip("This task runs nothing in the background.")
        running = [key for key, each in self._background.items() if await _exit_code(each, 0) is None]
        if name in running or len(running) >= MAX_BACKGROUND:
            return _slip(f"These sessions still run: {', '.join(running)}. Kill one, or wait for its end.")
        if "\0" in command:
            return _slip("A command cannot hold a NUL byte.")
        if (where := await self._run(_WHERE)).exit_code or self._episode.done:
            return where
        while len(self._background) >= 4 * MAX_BACKGROUND:
            del self._background[next(key for key in self._background if key not in running)]
        # The script comes through stdin, as an argument's length is limited. Its subshell keeps the command
        # from passing for an idle shell when the task is graded.
        state, quoted = shlex.quote(where.output), shlex.quote(command)
        script = f"exec 2>&1; eval {state} 2>/dev/null; (eval -- {quoted}); exit\n"
        process = await environment.sandbox.spawn(["bash", "--norc"], user=environment.step.agent.user)
        process.send(script.encode(errors="replace"))
        self._background[name] = process
        return None


async def _exit_code(process: Process, seconds: float) -> int | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await process.wait()
    return None


def _slip(text: str) -> Result:
    return Result(output=text, exit_code=2)
