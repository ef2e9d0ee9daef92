"""Prove a pair of a request and a command, and write it as a task that is graded by its effect.

An effect is a command's output with its changes to the files. `environments/terminal/effects.py` compares
effects, here as in grading. A pair is kept if its command works on the files that are made for it, has an
effect, has the same one again, and has another than each wrong command. The proof cannot show that the
command does what the request says, beyond the checks of `agreement.py`.
"""

import asyncio
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from shellcamp.core.protocols import Sandbox
from shellcamp.core.records import Result
from shellcamp.environments.terminal.effects import CommandEffect, observe_effect
from shellcamp.factory.importing.agreement import check_agreement
from shellcamp.factory.importing.fixture import Fixture
from shellcamp.factory.importing.placeholders import UNFILLED, fill_placeholders, fill_variables, name_paths
from shellcamp.factory.importing.proof import COMMAND_SECONDS, ImportSandboxes, ProvedTask, Unfit, run_cleanly
from shellcamp.factory.importing.syntax import ParsedCommand, ProgramCall, source_of
from shellcamp.factory.importing.trees import NOT_REPEATABLE
from shellcamp.factory.importing.wrong_commands import WrongCommand, wrong_commands
from shellcamp.sandbox.shell import Shell
from shellcamp.tasks.raw_sets import Pair

_MAX_COMMAND_CHARACTERS = 1000
_MAX_SETUP_BYTES = 60_000
"""The set-up script is quoted and passed as one argument, which Linux limits to 128 KiB."""
_MAX_OUTPUT_CHARACTERS = 20_000
_MAX_WRITTEN_FILES = 1000
_FILES_SEARCHED_FOR_TIMES = 5
_NETWORK_PROGRAMS = """
    apt apt-get aws az cargo curl dig docker ftp gcloud gem gh gsutil host kubectl nc npm npx nslookup ping
    pip pip3 scp sftp ssh telnet traceroute uv wget whois yarn
""".split()  # noqa: SIM905
_MACHINE_PROGRAMS = """
    chroot fdisk halt hwclock insmod journalctl localectl loginctl losetup mkfs mkswap modprobe mount
    poweroff reboot rmmod rtcwake service shutdown swapoff swapon sysctl systemctl systemd timedatectl
    umount
""".split()  # noqa: SIM905
"""Programs that manage devices, the kernel or services, none of which a task's sandbox has."""
_TERMINAL_PROGRAMS = ("emacs", "less", "man", "more", "nano", "screen", "su", "tmux", "vi", "vim")
_SHELL_SETTERS = ("alias", "bind", "cd", "read", "set", "shopt", "unalias")
_ASSIGNMENTS = ("variable_assignment", "declaration_command", "unset_command")
_NO_EFFECT = "has no effect, so doing nothing passes"
_ONLY_HELP = "only shows a program's help or version"
_MANAGES_THE_MACHINE = "manages devices, the kernel or services"
_DEVICE = re.compile(r"/dev/(?!null|zero|std|fd/|u?random)")
_UNSTEADY_PROGRAMS = """
    df dmesg free ipcs last lscpu lsipc lsns lsof mktemp netstat pgrep pidof ps pstree shuf ss top uptime
    vmstat w watch who
""".split()  # noqa: SIM905
"""Programs whose output may be the same twice, and different the next time."""
_UNSTEADY_TEXT = re.compile(r"\$\{?(RANDOM|SECONDS)|/dev/u?random|/proc/|--random|\bsort -\w*R")
_CLOCK_TIME = re.compile(r"(?<![\d:])\d\d:\d\d")


async def prove_pair(
    pair: Pair, metadata: dict[str, str], sandboxes: ImportSandboxes, rng: random.Random
) -> ProvedTask:
    """Make the task of a pair, with this metadata. Raise Unfit if it would not be sound."""
    request, command = _concrete(pair, sandboxes.programs, rng)
    fixture = Fixture(command, rng)
    request = name_paths(request, fixture.inputs, fixture.outputs, rng)
    check_agreement(request, command)
    setup = fixture.script()
    if len(setup.encode()) > _MAX_SETUP_BYTES:
        raise Unfit("needs too many files")
    effect = await _prove_effect(command.text, setup, wrong_commands(command, fixture.inputs), sandboxes)
    # The output that counts is that of the last command, so an agent that checked its work would fail.
    grading = {"max_turns": 1, "setup": [setup], "references": {"commands": [command.text]}}
    files = {
        "task.toml": sandboxes.task_file(metadata, shellcamp=grading),
        "instruction.md": f"{request}\n",
        "solution/solve.sh": f"#!/bin/bash\n{command.text}\n",
    }
    return ProvedTask(files=files, answer="" if effect.changes else effect.result.output)


def _concrete(pair: Pair, programs: frozenset[str], rng: random.Random) -> tuple[str, ParsedCommand]:
    """Return the request and the command with all values filled in. Raise Unfit if it is not worth a run."""
    if len(pair.command) > _MAX_COMMAND_CHARACTERS:
        raise Unfit(f"is longer than {_MAX_COMMAND_CHARACTERS} characters")
    # The agent is root, and the image need not have sudo.
    request, text = pair.request, re.sub(r"(^|[|;&] *|-exec |xargs )sudo +(?!-)", r"\1", pair.command)
    if pair.program:
        if programs.isdisjoint((pair.program, pair.program.split("-")[0])):
            raise Unfit("needs a program that the image lacks", pair.program)
        request, text = fill_placeholders(request, text, pair.program, rng)
    request, text = fill_variables(request, ParsedCommand(text), rng)
    command = ParsedCommand(text)
    if not command.is_valid or "\0" in text:
        raise Unfit("is not valid bash")
    if re.search(r"\w://|/dev/(tcp|udp)/", text):
        raise Unfit("needs a network")
    if _DEVICE.search(text):
        raise Unfit(_MANAGES_THE_MACHINE)
    if _UNSTEADY_TEXT.search(text):
        raise Unfit(NOT_REPEATABLE)
    if _only_sets_the_shell(command):
        raise Unfit(_NO_EFFECT)
    if re.match(r"(Display|Show|Print) (the )?(help|version)", pair.request):
        raise Unfit(_ONLY_HELP)
    for call in command.calls:
        _check_call(call, programs)
    return request, command


def _only_sets_the_shell(command: ParsedCommand) -> bool:
    """Tell whether each statement sets a variable or the like. The shell's own state is no effect."""
    return all(
        statement.type in _ASSIGNMENTS
        or (statement.type == "command" and source_of(statement).partition(" ")[0] in _SHELL_SETTERS)
        for root in command.nodes("program")
        for statement in root.named_children
    )


def _check_call(call: ProgramCall, programs: frozenset[str]) -> None:
    program = call.program
    if program in _NETWORK_PROGRAMS:
        raise Unfit("needs a network", program)
    if re.split(r"[-.]", program)[0] in _MACHINE_PROGRAMS:
        raise Unfit(_MANAGES_THE_MACHINE, program)
    if program in _TERMINAL_PROGRAMS:
        raise Unfit("needs a terminal", program)
    if program == "command" or any(operand.text == "..." for operand in call.operands):
        raise Unfit(UNFILLED, program)
    if program not in programs:
        raise Unfit("needs a program that the image lacks", program)
    if program in _UNSTEADY_PROGRAMS or (program == "date" and not call.has("-d", "--date", "-r")):
        raise Unfit(NOT_REPEATABLE, program)
    if call.has("--help", "--version"):
        raise Unfit(_ONLY_HELP)
    is_recursive = program in ("find", "du") or call.has("-r", "-R", "--recursive")
    if is_recursive and any(operand.text in ("/", "/*") for operand in call.operands):
        raise Unfit("walks the whole file system")


async def _prove_effect(
    command: str, setup: str, wrong: Sequence[WrongCommand], sandboxes: ImportSandboxes
) -> CommandEffect:
    """Return the command's effect after the set-up. Raise Unfit unless that effect makes a sound check."""
    async with sandboxes.fresh([setup]) as sandbox:
        result = await run_cleanly(sandbox, command)
        next_second = int(time.time()) + 1
        if len(result.output) > _MAX_OUTPUT_CHARACTERS:
            raise Unfit(f"prints more than {_MAX_OUTPUT_CHARACTERS} characters")
        if len(await sandbox.written()) > _MAX_WRITTEN_FILES:
            raise Unfit("needs too many files")
        async with sandboxes.fresh([setup]) as untouched:
            effect = await observe_effect(sandbox, untouched, command, result)
            if not effect.is_decisive:
                raise Unfit(_NO_EFFECT)
            await _refuse_clock_times(sandbox, effect, known=f"{setup} {command} 00:00")

            async def difference_of(other: str) -> str:
                """Run a command in a new sandbox, and say how its effect differs."""
                async with sandboxes.fresh([setup]) as fresh:
                    outcome = await Shell(fresh).run(other, COMMAND_SECONDS)
                    if difference := _output_difference(outcome, effect):
                        return difference
                    return (await observe_effect(fresh, untouched, other, outcome)).difference_from(effect)

            if not effect.changes:
                wrong = await _with_the_same_output(wrong, effect, sandbox, untouched)
            for candidate in wrong:
                if not await difference_of(candidate.text):
                    raise Unfit(f"cannot be told from {candidate.kind}", candidate.text)
            # An effect that holds the time, as an archive's may, is the same within one second.
            await asyncio.sleep(next_second - time.time())
            if difference := await difference_of(command):
                raise Unfit("has another effect each time", difference)
    return effect


def _output_difference(result: Result, effect: CommandEffect) -> str:
    """Compare only the outputs, which is much quicker than examining the files."""
    return replace(effect, result=result).difference_from(effect)


async def _with_the_same_output(
    wrong: Sequence[WrongCommand], effect: CommandEffect, sandbox: Sandbox, untouched: Sandbox
) -> Sequence[WrongCommand]:
    """Rule out wrong commands by their output, without starting a sandbox for each. Return the others.

    They all run in `sandbox`, whose files are still as the set-up left them. If one of them changes a file,
    the later ones have proved nothing, and so none is ruled out.
    """
    same = []
    for candidate in wrong:
        if not _output_difference(await Shell(sandbox).run(candidate.text, COMMAND_SECONDS), effect):
            same.append(candidate)
    afterwards = await observe_effect(sandbox, untouched, "", Result(output=""))
    return wrong if afterwards.changes else same


async def _refuse_clock_times(sandbox: Sandbox, effect: CommandEffect, known: str) -> None:
    """Raise Unfit if the effect holds a time of day that is not in the text `known`.

    That is the time of the run, as `ls -l` shows it for a new file. A repeat within the minute would miss it.
    """
    texts = [effect.result.output, *effect.changes]
    for path in sorted(effect.changes)[:_FILES_SEARCHED_FOR_TIMES]:
        with suppress(OSError):  # The path may be a folder, or gone.
            texts.append((await sandbox.read(path))[:_MAX_OUTPUT_CHARACTERS].decode(errors="replace"))
    for clock_time in _CLOCK_TIME.findall("\n".join(texts)):
        if clock_time not in known:
            raise Unfit(NOT_REPEATABLE, f"its effect holds the time {clock_time}")
