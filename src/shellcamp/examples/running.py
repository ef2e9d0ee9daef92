"""Run one of the user's examples, on the host."""

import hashlib
import os
import sys
import sysconfig
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError
from shellcamp.examples import commands, copies
from shellcamp.examples.commands import RoundSettings
from shellcamp.examples.finding import ExampleFile, imports
from shellcamp.examples.header import Header, read_header
from shellcamp.examples.host_runner import HostRunner
from shellcamp.examples.memory import ExampleMemory
from shellcamp.examples.packages import python_for
from shellcamp.examples.records import ExampleRun, last_words
from shellcamp.runs.recipes import load_recipe


def header_or_none(example: ExampleFile) -> Header:
    """A broken block is reported when the example runs."""
    with suppress(InputError):
        return read_header(example.text)
    return Header()


def run_example(
    example: ExampleFile, folder: Path, order: RoundSettings, memory: ExampleMemory
) -> ExampleRun:
    log, seconds = memory.new_log(example), order.seconds(header_or_none(example))
    at, code, reason = datetime.now(UTC).isoformat(timespec="seconds"), None, ""
    with copies.empty(memory.scratch) as scratch:
        file = copies.copy_in_place(folder, scratch) / example.path.relative_to(folder)
        began = time.monotonic()
        with closing(
            HostRunner(log.open("wb"), seconds, file.parent, _environment(order, file.parent))
        ) as job:
            try:
                argv = _command(example, file, order, job, memory)
                code = job.run(argv)
            except InputError as error:
                reason = str(error).replace(f"{file}: ", "").encode(errors="backslashreplace").decode()
                job.write(f"error: {reason}\n".encode())
        took = time.monotonic() - began
    if job.timed_out:
        reason = f"it did not end in {seconds:g} s"
    elif code:
        reason = f"exit {code}: {last_words(log.read_text('utf-8', 'replace'))}".removesuffix(": ")
    return ExampleRun(
        example=example.name,
        digest=example.digest,
        ok=not reason,
        outcome="timed_out" if job.timed_out else "failed" if reason else "passed",
        exit_code=code,
        reason=reason,
        seconds=round(took, 2),
        at=at,
        log=log.name,
        workload={key: without_credentials(value) for key, value in order.workload.items()},
    )


def _run_folder(example: ExampleFile, order: RoundSettings, memory: ExampleMemory) -> Path:
    """The same recipe resumes in the same folder, and other settings would be refused there."""
    settings = repr((example.digest, order.whole, order.workload, order.flags))
    return memory.files / "runs" / hashlib.sha256(settings.encode()).hexdigest()[:12]


def _environment(order: RoundSettings, cwd: Path) -> dict[str, str]:
    env = os.environ | order.env | {"PWD": str(cwd)}
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    for name in ("PATH", "PYTHONPATH", "SHELLCAMP_CACHE"):  # The working directory is another.
        if env.get(name):
            env[name] = os.pathsep.join(map(os.path.abspath, env[name].split(os.pathsep)))
    return env


def _command(
    example: ExampleFile, file: Path, order: RoundSettings, job: HostRunner, memory: ExampleMemory
) -> list[str]:
    if example.problem:
        raise InputError(example.problem)
    header, python = read_header(example.text), Path(sys.executable)
    copies.put(file, example.text)
    if header.requirements or header.python or header.shellcamp:
        imported = {name.partition(".")[0] for name in imports(example.text)}
        needed = bool(header.shellcamp) or "shellcamp" in imported or example.kind == "recipe"
        python = python_for(header, job, example.path.parent, with_shellcamp=needed)
    job.env["PATH"] = f"{python.parent}{os.pathsep}{job.env['PATH']}"
    if example.kind != "recipe":
        return commands.script_command(example, header, order, str(python), str(file))
    recipe = load_recipe(file, commands.given_keys(order))
    out = _run_folder(example, order, memory)
    job.write(os.fsencode(f"The run's folder is {out}\n"))
    found = commands.found_elsewhere(recipe, example.path.parent)
    return commands.recipe_command(recipe, order, found, str(python), str(file), str(out))
