"""Carry out a client's actions in a terminal task, as the user that the agent would be.

The actions are those of tbench2_env, the environment for Terminal-Bench 2 in the OpenEnv project, so that its
clients work unchanged. A blocking command runs in the task's own shell. A command in the background gets a
shell of its own and a name, by which later actions can write to it, wait for it or kill it. tbench2_env calls
such a named command a session, and so does this module.
"""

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
"""The session of a background action that names none."""
MAX_BACKGROUND = 8
"""The most commands that may run in the background at once."""
_MAX_REMEMBERED = 4 * MAX_BACKGROUND
"""The most sessions that are kept, including those that have ended and whose output may still be read."""
_ANSWER_SECONDS = 0.3
"""The time that a program gets to answer a line that it was sent."""
_PRINT_SHELL_STATE = r"""builtin declare -px; builtin printf 'cd -- %q\n' "$PWD" """
"""Prints a script that restores the shell's exported variables and its working directory."""


class TerminalActions:
    """The terminal of one episode, with the commands that run in its background."""

    def __init__(self, episode: ClientEpisode) -> None:
        self._episode = episode
        self._background: dict[str, Process] = {}

    async def open_shell(self) -> None:
        """Start the shell of a task that has one on this machine. A fault ends the episode."""
        if not self._episode.done and (environment := local_terminal(self._episode.environment)):
            async with self._episode.guarded():
                await environment.open_shell()
            self._episode.restart_clock()

    async def act(self, action: Action) -> tuple[Result, bool]:
        """Carry out an action. Return its result, and whether its background command still runs."""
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
        """Write a file through the shell, because `Sandbox.write` has the rights of root."""
        if not path:
            return _usage_error("write_file needs a file_path.")
        folder, file, text = map(shlex.quote, (posixpath.dirname(path) or ".", path, content))
        result = await self._run(f"mkdir -p -- {folder} && builtin printf %s {text} > {file}")
        return result if result.exit_code else Result(output=f"Wrote {path}")

    async def _in_background(self, action: Action, name: str) -> tuple[Result, bool]:
        """Start, view, write to, wait for or kill the background command of this name."""
        seconds = 0.0
        if action.action_type == "exec":
            if refusal := await self._start(name, action.command):
                return refusal, False
        elif name not in self._background:
            return _usage_error(
                f"There is no session {name!r}; start one with exec and block = false."
            ), False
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
        """Start a command in the background. Return None, or the result that says why it did not start."""
        environment = local_terminal(self._episode.environment)
        if not environment:
            return _usage_error("This task runs nothing in the background.")
        running = [key for key, process in self._background.items() if await _exit_code(process, 0) is None]
        if name in running or len(running) >= MAX_BACKGROUND:
            return _usage_error(
                f"These sessions still run: {', '.join(running)}. Kill one, or wait for its end."
            )
        if "\0" in command:
            return _usage_error("A command cannot hold a NUL byte.")
        shell_state = await self._run(_PRINT_SHELL_STATE)
        if shell_state.exit_code or self._episode.done:
            return shell_state
        while len(self._background) >= _MAX_REMEMBERED:
            oldest_ended = next(key for key in self._background if key not in running)
            del self._background[oldest_ended]
        # The script comes through stdin, as an argument's length is limited. The command runs in a subshell.
        # Otherwise the check at grading for programs that still run could take it for an idle shell.
        restore = shlex.quote(shell_state.output)
        script = f"exec 2>&1; eval {restore} 2>/dev/null; (eval -- {shlex.quote(command)}); exit\n"
        process = await environment.sandbox.spawn(["bash", "--norc"], user=environment.step.agent.user)
        process.send(script.encode(errors="replace"))
        self._background[name] = process
        return None


async def _exit_code(process: Process, seconds: float) -> int | None:
    """Wait this long for a process to end. Return its exit code, or None if it still runs."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await process.wait()
    return None


def _usage_error(text: str) -> Result:
    return Result(output=text, exit_code=2)
