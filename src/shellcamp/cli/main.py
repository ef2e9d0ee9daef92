"""The `shellcamp` program: its table of commands, its warnings and its exit status."""

import atexit
import gc
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from shellcamp.cli import (
    audit,
    bridges,
    do,
    evaluation,
    examples,
    export,
    host,
    importing,
    loop,
    mine,
    run,
    sets,
    synth,
    tasks,
)
from shellcamp.cli.printing import note, plain, say
from shellcamp.core.errors import InputError, ShellcampError

Command = Callable[..., None]
"""A function whose parameters are a command's arguments, options and groups of options."""

_OBJECTS_PER_COLLECTION = 20_000
"""How many new objects gather before the garbage collector runs."""

_COMMANDS: dict[str, Command] = {
    "run": run.run,
    "do": do.do,
    "eval": evaluation.evaluate,
    "loop": loop.loop,
    "report": evaluation.report,
    "compare": evaluation.compare,
    "regrade": evaluation.regrade,
    "export": export.export,
    "view": evaluation.view,
    "mcp": bridges.mcp,
    "serve": bridges.serve,
    "examples": examples.examples,
    "shell": bridges.shell,
    "doctor": host.doctor,
}
_TASKS_COMMANDS: dict[str, Command] = {
    "list": tasks.list_tasks,
    "build": tasks.build,
    "generate": tasks.generate,
    "import": importing.import_tasks,
    "mine": mine.mine,
    "mutate": mine.mutate,
    "synth": synth.synth,
    "audit": audit.audit,
    "probe": audit.probe,
    "calibrate": sets.calibrate,
    "split": sets.split,
    "overlap": sets.overlap,
    "label": sets.label,
}
_CACHE_COMMANDS: dict[str, Command] = {"list": host.list_images, "prune": host.prune}


def spread_groups(command: Command) -> Command:
    """Let a command take groups of options, which Typer cannot do by itself.

    A group is a dataclass whose fields are options or further groups. Typer is shown a function with one
    parameter for each option. When it calls that function, the values are put back into their groups.
    """

    @wraps(command)
    def with_flat_options(**values: Any) -> None:
        _call_with_groups(command, values)

    parameters = list(_flat_parameters(command))
    with_flat_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flat_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flat_options


def _flat_parameters(command_or_group: Any) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(command_or_group).parameters.values():
        if is_dataclass(parameter.annotation):
            yield from _flat_parameters(parameter.annotation)
        else:
            yield parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)


def _call_with_groups(command_or_group: Any, values: Mapping[str, Any]) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(command_or_group).parameters.items():
        if is_dataclass(parameter.annotation):
            arguments[name] = _call_with_groups(parameter.annotation, values)
        else:
            arguments[name] = values[name]
    return command_or_group(**arguments)


def _make_app(summary: str, commands: Mapping[str, Command]) -> typer.Typer:
    made = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Help that Rich draws is slow to appear.
        context_settings={
            "help_option_names": ["-h", "--help"],
            "default_map": {"help": False},  # Typer would import pydantic to check an unset `--help`.
            "max_content_width": 110,
        },
    )
    for name, command in commands.items():
        made.command(name)(spread_groups(command))
    return made


app = _make_app("Turn a small open model into a better terminal agent, and show by how much.", _COMMANDS)
"""The whole command line, as Typer runs it."""
app.add_typer(_make_app("List, build, make and check tasks.", _TASKS_COMMANDS), name="tasks")
app.add_typer(_make_app("List and prune the cache of images.", _CACHE_COMMANDS), name="cache")


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        from importlib import metadata

        say(metadata.version("shellcamp"))
        raise typer.Exit


class _WarningHandler(logging.Handler):
    """Prints what the packages log as one line on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        note(plain(f"warning: {record.getMessage()}"))


def main() -> None:
    """Run the command in `sys.argv`. Exit with 2 on bad input, and with 1 if the work could not be done."""
    # By default the collector walks all of torch's objects many times during the import, and again at exit.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    logging.getLogger("shellcamp").addHandler(_WarningHandler())
    try:
        app(prog_name="shellcamp")
    except (ShellcampError, OSError) as error:
        note(plain(f"error: {error}"))
        sys.exit(2 if isinstance(error, InputError) else 1)
