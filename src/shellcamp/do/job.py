"""One request: start the sandbox, let the agent work, and hold the changes until the user has decided.

    with open_job(folder, recipe) as job:
        work = job.run("Sort names.txt.", watcher)
        if work.changes and the_user_agrees:
            job.apply(work.changes)

A request has no verifier and no reward, so it is no episode, and nothing of it is stored.
"""

import asyncio
import gc
import logging
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from shellcamp.agents.bash import split_submit
from shellcamp.agents.spec import spec_of
from shellcamp.core.errors import ShellcampError
from shellcamp.core.protocols import Environment
from shellcamp.core.records import FINAL_ANSWER, Message, Result, Tool
from shellcamp.do import diffs
from shellcamp.do.apply import STAGE_PREFIX, ChangeApplier
from shellcamp.do.changes import FolderChange, FolderComparison, take_snapshot
from shellcamp.do.settings import shell_agent_class
from shellcamp.do.tree import OPEN_FOLDER, Tree
from shellcamp.do.workspace import MOUNT_POINT, check_folder, freeze, make_sandbox
from shellcamp.environments.terminal.environment import BASH
from shellcamp.evals.model import open_model
from shellcamp.models.recorder import RecordingModel, Responder
from shellcamp.recipe import Recipe
from shellcamp.rollout.play import act
from shellcamp.sandbox.native.sandbox import NativeSandbox
from shellcamp.sandbox.shell import Shell
from shellcamp.tasks.discover import without_garbage_collection

logger = logging.getLogger(__name__)


class JobWatcher(Protocol):
    """Is told of each step while the model works. All of the texts come from the model or its commands."""

    def remark(self, text: str) -> None:
        """The model has written something besides a command."""

    def command(self, command: str) -> None:
        """A command is about to run."""

    def result(self, result: Result) -> None:
        """A command has ended."""


@dataclass(frozen=True)
class FinishedWork:
    """What the model did for a request."""

    commands: list[str]
    answer: str
    stop: str
    """Why the agent stopped: "submitted", or a limit such as "max_turns"."""
    changes: list[FolderChange]


@contextmanager
def open_job(folder: Path, recipe: Recipe, *, network: bool = False) -> Iterator["FolderJob"]:
    """Start a sandbox over `folder`. When the block ends, all that was not applied is thrown away."""
    folder = check_folder(folder)
    sandbox = make_sandbox(folder, recipe.sandbox, network=network)
    with ExitStack() as cleanup:
        # The loop runs only for one step at a time, so that Ctrl-C interrupts the question to the user.
        runner = cleanup.enter_context(asyncio.Runner())
        folder_fd = os.open(folder, OPEN_FOLDER)
        cleanup.callback(os.close, folder_fd)
        cleanup.callback(lambda: runner.run(sandbox.close()))
        runner.run(sandbox.start())
        for warning in sandbox.warnings:
            logger.warning("%s", warning)
        view_fd = sandbox.open_folder(MOUNT_POINT)
        cleanup.callback(os.close, view_fd)
        yield FolderJob(recipe, runner, sandbox, Tree(folder_fd), Tree(view_fd))


class FolderJob:
    """The user's `folder`, and a started sandbox with its `view` of that folder. It serves one request."""

    def __init__(
        self, recipe: Recipe, runner: asyncio.Runner, sandbox: NativeSandbox, folder: Tree, view: Tree
    ) -> None:
        self._recipe = recipe
        self._runner = runner
        self._sandbox = sandbox
        self._folder = folder
        self._view = view
        self._applier: ChangeApplier | None = None
        self._snapshot = take_snapshot(folder)
        for name in self._snapshot.get("", ()):
            if name.startswith(STAGE_PREFIX):
                logger.warning(
                    "an earlier `do` did not finish applying changes: %s holds your earlier files in "
                    "old/ and the model's in new/; take what you need, and remove it",
                    name,
                )

    def run(self, request: str, watcher: JobWatcher) -> FinishedWork:
        """Let the model work on the request, and return what it did. The folder stays as it is."""
        commands, answer, stop = self._runner.run(self._run_agent(request, watcher))
        touched = self._runner.run(freeze(self._sandbox))
        try:
            changes = FolderComparison(self._folder, self._snapshot, self._view, touched).changes()
        except OSError as error:
            raise ShellcampError(f"the changes cannot be read ({error}), so none was applied") from error
        return FinishedWork(commands, answer, stop, _without_special_files(changes))

    async def _run_agent(self, request: str, watcher: JobWatcher) -> tuple[list[str], str, str]:
        """Return the model's commands, its answer, and why it stopped."""
        settings = self._recipe.agent
        # The tool for answers is not shown to the model. But it would lengthen the agent's own prompt.
        tools = (BASH,) if settings.system is None else (BASH, FINAL_ANSWER)
        commands = []

        def on_command(command: str) -> None:
            script = split_submit(command, settings.submit, with_answer=FINAL_ANSWER in tools).script
            if script.strip():
                commands.append(script)
                watcher.command(script)

        shell = _RequestShell(request, tools, Shell(self._sandbox), watcher)
        agent = shell_agent_class(settings)(settings, on_command)
        async with AsyncExitStack() as cleanup:
            with without_garbage_collection():  # It would take much of the time of importing torch.
                # Only vLLM's servers would write to the folder that is given here.
                opened = open_model(self._recipe, Path(), one_episode=True)
                responder = await cleanup.enter_async_context(opened)
                gc.freeze()  # Later collections, and the one at the exit, skip all that has been loaded.
            while True:
                model = _WatchedModel(responder, self._recipe, watcher)
                stop = await act(agent, cast(Environment, shell), model, settings.timeout)
                # A chat server may turn out to have no tool calls. The agent then starts again without them.
                if commands or not responder or responder.native_tools == model.native_tools:
                    break
        answer = shell.answer if spec_of(settings).hands_in_answers else model.last_remark
        return commands, answer.strip("\n"), stop

    def diff_lines(self, changes: Sequence[FolderChange]) -> Iterator[str]:
        """Yield a unified diff of the files that get new content."""
        return diffs.diff_lines(changes, self._folder, self._view)

    def summary_lines(self, changes: Sequence[FolderChange]) -> Iterator[str]:
        """Yield a line for each change."""
        return diffs.summary_lines(changes, self._view)

    def apply(self, changes: Sequence[FolderChange]) -> None:
        """Make the changes in the folder, or raise an error and make none."""
        self._applier = ChangeApplier(self._folder, self._snapshot, self._view, changes)
        self._applier.apply()

    @property
    def is_applied(self) -> bool:
        """Whether the changes are in the folder. They may be even if `apply` raised KeyboardInterrupt."""
        return self._applier is not None and self._applier.is_applied


def _without_special_files(changes: list[FolderChange]) -> list[FolderChange]:
    """Leave out the named pipes, sockets and devices that the model made or changed, each with a warning."""
    kept = []
    for change in changes:
        if change.makes_special_file:
            logger.warning("%r is not a file, a folder or a link, and is left out", change.path)
            before, after = change.before, change.after
            # An entry of the same type stays as it is. One of another type is gone all the same.
            if before and after and stat.S_IFMT(before.mode) != stat.S_IFMT(after.mode):
                kept.append(FolderChange(change.path, before, None))
        else:
            kept.append(change)
    return kept


class _RequestShell:
    """The part of an `Environment` that an agent uses: the request as its instruction, and a shell."""

    def __init__(self, request: str, tools: Sequence[Tool], shell: Shell, watcher: JobWatcher) -> None:
        self.instruction = request
        self.tools = tools
        self.answer = ""
        """What the model handed in, or else the output of its last command."""
        self._shell = shell
        self._watcher = watcher

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        if tool == FINAL_ANSWER.name:
            self.answer = arguments["answer"]
            return Result(output="")
        result = await self._shell.run(arguments["command"], timeout)
        self._watcher.result(result)
        self.answer = result.output
        return result


class _WatchedModel(RecordingModel):
    """A model that passes on to the watcher what each reply says before its command."""

    def __init__(self, responder: Responder | None, recipe: Recipe, watcher: JobWatcher) -> None:
        super().__init__(responder, recipe.sampling, recipe.agent, recipe.seed)
        self._watcher = watcher
        self.last_remark = ""

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, aside: bool = False
    ) -> Message:
        reply = await super().reply(messages, tools, aside=aside)
        if not aside and (remark := reply.content.partition("```")[0].strip()):
            self.last_remark = remark
            self._watcher.remark(remark)
        return reply
