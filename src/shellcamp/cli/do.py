"""`shellcamp do`, which gives a model a request to carry out on a folder."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shellcamp.cli.export import end_as_on_ctrl_c
from shellcamp.cli.options import BaseUrl, Json, RecipeOptions, only_given
from shellcamp.cli.printing import note, plain, say
from shellcamp.core.errors import InputError

if TYPE_CHECKING:
    from shellcamp.core.records import Result
    from shellcamp.do.job import FinishedWork, FolderJob

_MAX_SHOWN_CHARACTERS = 2000
_LIMITS = {
    "max_turns": "it had used all its turns (agent.max_turns)",
    "max_tokens": "it had used all its tokens (agent.max_tokens)",
    "context": "its context was full (model.context)",
    "timeout": "its time was up (agent.timeout)",
    "format_errors": "its reply held no command that could be run",
}
"""Why a model stopped without saying that it was done, by the agent's stop reason."""


def do(
    request: Annotated[str, Argument(metavar="REQUEST", help="What the model is to do, in your words.")],
    *,
    model: Annotated[
        str,
        Option(
            metavar="NAME", help="A run, a checkpoint, an export, a hub name, or the model at --base-url."
        ),
    ],
    base_url: BaseUrl = None,
    folder: Annotated[
        Path,
        Option("--in", metavar="DIR", help="The folder to work on. Default: this one.", show_default=False),
    ] = Path(),
    apply: Annotated[bool, Option("--apply", help="Apply the changes without asking.")] = False,
    network: Annotated[bool, Option("--network", help="Let commands reach the public network.")] = False,
    options: RecipeOptions,
    as_json: Json = False,
) -> None:
    """Have a model carry out a request on a folder."""
    if not request.strip():
        raise InputError("REQUEST is empty; say what the model is to do")
    if sys.platform != "linux":
        raise InputError("`do` needs the native sandbox, which needs Linux")
    from shellcamp.do.job import open_job
    from shellcamp.do.settings import load_settings

    overrides = options.overrides() | only_given({"model.base_url": base_url})
    recipe = load_settings(model, options.recipe, overrides)
    with open_job(folder, recipe, network=network) as job:
        work = job.run(request, _PrintingWatcher())
        _print_work(job, work, _note_line if as_json else say)
        try:
            if work.changes and (apply or _user_agrees()):
                end_as_on_ctrl_c()
                job.apply(work.changes)
        finally:
            if as_json:
                _print_work_as_json(work, job.is_applied)
            if job.is_applied:
                note("Applied.")


class _PrintingWatcher:
    """Prints the model's steps on stderr. Each line has a prefix, so none can pass for one of ours."""

    def remark(self, text: str) -> None:
        _print_prefixed("# ", _shortened(text), _note_line)

    def command(self, command: str) -> None:
        _print_prefixed("$ ", command, _note_line)

    def result(self, result: "Result") -> None:
        if result.output.strip():
            _print_prefixed("  ", _shortened(result.output), _note_line)
        if result.timed_out:
            note("[killed at agent.command_timeout]")
        elif result.exit_code:
            note(f"[exit {result.exit_code}]")


def _note_line(line: str) -> None:
    """Print one line on stderr. A line break inside it, as a file's name may have, is escaped."""
    note(plain(line))


def _shortened(text: str) -> str:
    from shellcamp.core.text import head_and_tail

    return head_and_tail(text, _MAX_SHOWN_CHARACTERS)


def _print_prefixed(prefix: str, text: str, print_line: Callable[[str], None]) -> None:
    for line in text.strip("\n").split("\n"):
        print_line(prefix + line.expandtabs())


def _print_work(job: "FolderJob", work: "FinishedWork", print_line: Callable[[str], None]) -> None:
    """Print the answer, the diff and the list of changes. The list is last, to stand beside the question."""
    if work.stop != "submitted":
        note(f"The model stopped before it said that it was done: {_LIMITS.get(work.stop, work.stop)}.")
    if work.answer.strip():
        print_line("Answer:")
        _print_prefixed("  ", work.answer, print_line)
    if not work.changes:
        print_line("No file was changed.")
        return
    for line in job.diff_lines(work.changes):
        print_line(line)
    print_line("Changes:")
    for line in job.summary_lines(work.changes):
        print_line(f"  {line}")


def _user_agrees() -> bool:
    """Ask whether to apply the changes. Only a person at a terminal can agree."""
    import termios

    if not (sys.stdin and sys.stdin.isatty()):
        note("Nothing was applied, as there is no terminal to ask on. To apply changes, give --apply.")
        return False
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the changes were shown is no answer.
    print("Apply these changes? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes"):
        return True
    note("Nothing was applied.")
    return False


def _print_work_as_json(work: "FinishedWork", is_applied: bool) -> None:
    # A file's name need not be UTF-8, so it may hold halves of surrogate pairs, which only `json` can write.
    changes = [{"path": change.path, "change": change.change} for change in work.changes]
    fields = {"commands": work.commands, "answer": work.answer, "stop": work.stop, "changes": changes}
    print(json.dumps(fields | {"applied": is_applied}), flush=True)
