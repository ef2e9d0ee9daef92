"""Run one of the user's own examples, a script or a recipe, on the host and in a copy of its folder."""

import hashlib
import os
import sys
import sysconfig
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError
from shellcamp.examples import commands, copies
from shellcamp.examples.commands import RoundSettings
from shellcamp.examples.finding import ExampleFile, imported_modules
from shellcamp.examples.header import read_header, read_header_or_empty
from shellcamp.examples.host_runner import HostRunner
from shellcamp.examples.memory import ExampleMemory
from shellcamp.examples.packages import python_for
from shellcamp.examples.records import ExampleRun, RunOutcome, last_line
from shellcamp.runs.recipes import load_variant


def run_example(
    example: ExampleFile, folder: Path, settings: RoundSettings, memory: ExampleMemory
) -> ExampleRun:
    """Run an example of `folder`, and return the record of the run, which the caller stores.

    `memory` provides the paths for the log and for the copy. A fault of the file, such as a broken `# ///
    script` header, raises nothing and gives a failed run.
    """
    log = memory.new_log(example)
    seconds = settings.seconds(read_header_or_empty(example.text))
    started_at = datetime.now(UTC).isoformat(timespec="seconds")
    exit_code = None
    reason = ""
    with copies.empty_folder(memory.scratch) as scratch:
        file = copies.copy_with_surroundings(folder, scratch) / example.path.relative_to(folder)
        began = time.monotonic()
        runner = HostRunner(log.open("wb"), seconds, file.parent, _environment(settings, file.parent))
        with closing(runner):
            try:
                exit_code = runner.run(_prepare_command(example, file, settings, runner, memory))
            except InputError as error:
                reason = str(error).replace(f"{file}: ", "").encode(errors="backslashreplace").decode()
                runner.write(f"error: {reason}\n".encode())
        took = time.monotonic() - began
    outcome: RunOutcome
    if runner.timed_out:
        outcome = "timed_out"
        reason = f"it did not end in {seconds:g} s"
    elif exit_code:
        outcome = "failed"
        reason = f"exit {exit_code}: {last_line(log.read_text('utf-8', 'replace'))}".removesuffix(": ")
    elif reason:
        outcome = "failed"
    else:
        outcome = "passed"
    return ExampleRun(
        example=example.name,
        digest=example.digest,
        ok=outcome == "passed",
        outcome=outcome,
        exit_code=exit_code,
        reason=reason,
        seconds=round(took, 2),
        at=started_at,
        log=log.name,
        workload={key: without_credentials(value) for key, value in settings.workload.items()},
    )


def _environment(settings: RoundSettings, cwd: Path) -> dict[str, str]:
    """Return an example's variables: the host's, and those for `--workload`. `shellcamp` is on the PATH."""
    env = os.environ | settings.env | {"PWD": str(cwd)}
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    # Relative paths would lead elsewhere from the example's working directory.
    for name in ("PATH", "PYTHONPATH", "SHELLCAMP_CACHE"):
        if env.get(name):
            env[name] = os.pathsep.join(map(os.path.abspath, env[name].split(os.pathsep)))
    return env


def _prepare_command(
    example: ExampleFile, file: Path, settings: RoundSettings, runner: HostRunner, memory: ExampleMemory
) -> list[str]:
    """Write the example's copy at `file`, install what it needs, and return the command that runs it."""
    if example.problem:
        raise InputError(example.problem)
    header = read_header(example.text)
    copies.write_script(file, example.text)
    python = Path(sys.executable)
    if header.requirements or header.python or header.shellcamp:
        imported = {name.partition(".")[0] for name in imported_modules(example.text)}
        needs_shellcamp = bool(header.shellcamp) or "shellcamp" in imported or example.kind == "recipe"
        python = python_for(header, runner, example.path.parent, with_shellcamp=needs_shellcamp)
    runner.env["PATH"] = f"{python.parent}{os.pathsep}{runner.env['PATH']}"
    if example.kind != "recipe":
        return commands.script_command(example, header, settings, str(python), str(file))
    recipe = load_variant(file, commands.recipe_overrides(settings))
    out = _run_folder(example, settings, memory)
    runner.write(os.fsencode(f"The run's folder is {out}\n"))
    paths = commands.paths_from_cwd(recipe, example.path.parent)
    return commands.recipe_command(recipe, settings, paths, str(python), str(file), str(out))


def _run_folder(example: ExampleFile, settings: RoundSettings, memory: ExampleMemory) -> Path:
    """Return the folder for a recipe's run. With the same content and settings, the run resumes there."""
    identity = repr((example.digest, settings.whole, settings.workload, settings.flags))
    return memory.files / "runs" / hashlib.sha256(identity.encode()).hexdigest()[:12]
