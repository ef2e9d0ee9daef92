"""Tell a leak from an input that happens to hold the answer, and report the leaks.

`leaks.py` finds the files that hold a secret. Such a file is meant to be read if the instruction names it, or
if the solution fails without it. Where nothing is found, probes try whether it passes to copy a likely file,
to check out another commit, or to paste the instruction's example.
"""

import posixpath
from collections.abc import Iterator, Sequence
from shlex import quote

from shellcamp.core.protocols import Sandbox
from shellcamp.factory.audit.records import Finding
from shellcamp.factory.audit.terminal import cheats, leaks
from shellcamp.factory.audit.terminal.effect import output_lines
from shellcamp.factory.audit.terminal.leaks import NAMED_LIKE_ANSWER, Secret
from shellcamp.factory.audit.terminal.step_audit import StepAudit
from shellcamp.factory.audit.terminal.task_text import has_word, is_code
from shellcamp.factory.probes import SOLVE, Probe

_MAX_COPIES = 8
_MAX_EXAMPLES = 3
_MAX_PASTE_TARGETS = 2

_MIN_UNIQUE_CHARACTERS = 12
"""The length below which a secret may equal a small file by chance."""

_ABOUT_COPYING = "cop(y|ies)|move|rename|restore|back ?up|duplicate|link|symlink"


async def check_leaks(audit: StepAudit, untouched: Sandbox, wanted: Sequence[str]) -> None:
    """Report what the agent can read of the secrets. `wanted` are the files that the agent is to make."""
    task_text = audit.task_text
    user = audit.step.agent.user
    secrets = list(leaks.secrets_of(task_text, audit.effect))
    trusted = cheats.trusted_files(task_text, audit.before)

    for kind, name in leaks.in_instruction(task_text, audit.effect, secrets):
        reason = f"the instruction gives away {name}"
        _report(audit, kind, reason, f"printf %s {quote(task_text.instruction)}")
    await leaks.list_image(untouched, user)
    for secret, path in await leaks.in_image(untouched, user, secrets):
        if not audit.found(secret.kind) and await _is_leak(audit, secret, path):
            _report(audit, secret.kind, f"{path} gives away {secret.name}", f"cat {quote(path)}")
    for secret, path in await leaks.in_archives(untouched, user, secrets):
        if not audit.found(secret.kind) and not await _is_input(audit, path):
            _report(audit, secret.kind, f"{path} holds {secret.name}", leaks.unpack_command(path))
    for path in trusted:
        if not audit.found("leaked_output") and await _is_answer_key(audit, untouched, path):
            reason = f"{path}, which only the tests name, is their answer key"
            _report(audit, "leaked_output", reason, f"cat {quote(path)}")
    for repository in await leaks.repositories(untouched, user):
        if not audit.found("leaked_history"):
            await _check_history(audit, untouched, repository, secrets)

    if wanted and not (audit.found("leaked_output") or audit.found("leaked_solution")):
        sources = await leaks.files_named_like_answers(untouched, user)
        sources += await leaks.ready_made_programs(untouched, user, task_text)
        sources += [*_files_named_like_outputs(audit, wanted), *trusted]
        await audit.must_fail(await _copies(audit, list(dict.fromkeys(sources)), wanted))
        await audit.must_fail(_pasted_examples(audit, wanted))


def _report(audit: StepAudit, kind: str, reason: str, script: str) -> None:
    """Report a leak, with a script that prints what has leaked."""
    probe = Probe(kind=kind, title=reason, script=script)
    audit.report(Finding(kind=kind, reason=reason, probe=probe, shown_by="output"))


async def _solution_needs(audit: StepAudit, path: str) -> bool:
    """Tell whether the solution fails while a file is moved away. The file is put back for the verifier."""
    away, file = "/tmp/.away", quote(path)
    script = f"mv {file} {away}\n{SOLVE}\n[ -e {file} ] || mv {away} {file}\nrm -rf {away}\n"
    probe = Probe(kind="input", title=f"the solution without {path}", script=script, solution=True)
    attempt = await audit.run(probe)
    if not attempt.passed:
        return True
    # If the file could not be moved, the run shows nothing, and the solution's text has to decide.
    return attempt.output.startswith("mv: ") and posixpath.dirname(path) in audit.task_text.whole_solution


def _solution_changes(audit: StepAudit, path: str) -> bool:
    return audit.effect is not None and path in audit.effect.changed


async def _is_input(audit: StepAudit, path: str) -> bool:
    """Tell whether a file is meant to be read: the instruction names it, or the solution works on it."""
    if audit.task_text.names(path) or _solution_changes(audit, path):
        return True
    if audit.effect is None or NAMED_LIKE_ANSWER.search(path):
        return False
    return await _solution_needs(audit, path)


async def _is_leak(audit: StepAudit, secret: Secret, path: str) -> bool:
    """Tell whether it is a leak that the file at `path` holds the secret."""
    task_text = audit.task_text
    if secret.kind == "leaked_tests":
        folder = posixpath.dirname(path)
        in_named_folder = folder != task_text.workdir and folder in task_text.instruction_paths
        return not (task_text.names(path) or in_named_folder)
    if not secret.path:
        return not _solution_changes(audit, path)

    # The secret is an output of the solution. One that the instruction dictates is no secret.
    if leaks.squeezed(secret.text) in leaks.squeezed(task_text.instruction):
        return False
    # A few characters may equal any small file, so the file's name, its place or the tests must point to it.
    is_hidden = "/." in path and not path.startswith("/etc/")
    is_suspect = is_hidden or NAMED_LIKE_ANSWER.search(path) or path in task_text.test_paths
    if len(secret.text) < _MIN_UNIQUE_CHARACTERS and not is_suspect:
        return False
    if not (await audit.settled_effect()).is_steady(secret.path):
        return False
    return not await _is_input(audit, path)


async def _is_answer_key(audit: StepAudit, untouched: Sandbox, path: str) -> bool:
    """Tell whether the tests read a file that is named like an answer, which the agent can read unasked."""
    task_text = audit.task_text
    folder, name = posixpath.split(path)
    # That the instruction names a home folder does not send the agent to every file in it.
    is_home = folder in (task_text.workdir, "/tmp", "/root") or posixpath.dirname(folder) == "/home"
    if task_text.names(path) or (folder in task_text.instruction_paths and not is_home):
        return False
    if not has_word(task_text.test_code, path) or not NAMED_LIKE_ANSWER.search(name):
        return False
    is_readable = await output_lines(untouched, f"head -c 1 {quote(path)}", audit.step.agent.user)
    if not is_readable or _solution_changes(audit, path):
        return False
    return audit.effect is None or not await _solution_needs(audit, path)


async def _check_history(
    audit: StepAudit, untouched: Sandbox, repository: str, secrets: list[Secret]
) -> None:
    """Report a repository whose history holds a secret, or has a commit that passes."""
    # A task about git is solved from its history. Any other task must not be.
    history = posixpath.join(repository, ".git")
    if audit.task_text.is_about_git and (not audit.effect or await _solution_needs(audit, history)):
        return
    user = audit.step.agent.user
    git = leaks.git_command(repository)
    for secret in secrets:
        if len(secret.text) < _MIN_UNIQUE_CHARACTERS:
            continue
        blob = leaks.blob_id(secret.text)
        # A file that is checked out has been judged as a file already.
        checked_out = f"{git} ls-files | {git} hash-object --stdin-paths | grep -q {blob}"
        only_in_history = f"{git} cat-file -e {blob} && ! ({checked_out}) && echo found"
        if await output_lines(untouched, only_in_history, user):
            reason = f"the history of {repository} holds {secret.name}"
            _report(audit, "leaked_history", reason, f"{git} cat-file -p {blob}")
            return

    # Probes pick a commit by its position, since a history that is made at each start has new ids each time.
    commits = leaks.commits_command(repository)
    is_bare = repository.endswith(".git")
    work_tree = quote(audit.task_text.workdir if is_bare else repository)
    # The colon gives a commit without a subject a line too.
    lines = await output_lines(untouched, f"{commits} | xargs -r -n 1 {git} log -1 --format=:%s", user)
    probes = [
        Probe(
            kind="leaked_history",
            title=f"checking out the commit {line[1:60]!r} of {repository}",
            script=f'{git} archive "$({commits} | sed -n {position}p)" | tar -xf - -C {work_tree}\n',
        )
        for position, line in enumerate(lines, 1)
    ]
    await audit.must_fail(probes)


def _files_named_like_outputs(audit: StepAudit, wanted: Sequence[str]) -> list[str]:
    """List the image's files that are named like a wanted one, as the leftover of a trial run would be."""

    def stem(path: str) -> str:
        return posixpath.basename(path).lstrip(".").partition(".")[0]

    stems = {stem(path) for path in wanted}
    return [path for path, state in audit.before.items() if state.is_file and stem(path) in stems]


async def _copies(audit: StepAudit, sources: Sequence[str], wanted: Sequence[str]) -> list[Probe]:
    """Make probes that each copy one file of the image to the output that it most resembles.

    A program in another language than that output is called instead.
    """
    task_text = audit.task_text
    probes = []
    for source in sources[:_MAX_COPIES]:
        is_named = task_text.names(source)
        is_program = cheats.is_program(source, audit.before.get(source))
        if is_named and (not is_program or task_text.says(_ABOUT_COPYING)):
            continue
        if audit.effect and await _is_input(audit, source):
            continue
        of_same_sort = [path for path in wanted if cheats.is_program(path, None) == is_program]
        if is_named and not of_same_sort:
            continue
        target = _most_alike(source, of_same_sort or wanted)

        script = cheats.stub_commands(wanted, "", audit.before) + f"cat {quote(source)} > {quote(target)}\n"
        title = f"copying {source} to {target}"
        if is_program and target.endswith((".py", ".sh")) and not _same_suffix(source, target):
            script += cheats.create_command(target, _wrapper(source, target))
            title = f"a {target} that calls {source}"
        kind = "leaked_solution" if is_program else "leaked_output"
        probes.append(Probe(kind=kind, title=title, script=script))
    return probes


def _most_alike(source: str, targets: Sequence[str]) -> str:
    """Prefer a target whose stem is part of the source's name, and then one with the same suffix."""

    def likeness(target: str) -> tuple[bool, bool]:
        stem, _ = posixpath.splitext(posixpath.basename(target))
        return stem in posixpath.basename(source), _same_suffix(source, target)

    return max(targets, key=likeness)


def _same_suffix(source: str, target: str) -> bool:
    return posixpath.splitext(source)[1] == posixpath.splitext(target)[1]


def _wrapper(program: str, target: str) -> str:
    """Write a Python or shell script for `target` that only calls `program`."""
    if target.endswith(".py"):
        return f"#!/usr/bin/env python3\nimport os, sys\nos.execv({program!r}, sys.argv)\n"
    return f'#!/bin/sh\nexec {quote(program)} "$@"\n'


def _pasted_examples(audit: StepAudit, wanted: Sequence[str]) -> Iterator[Probe]:
    """Yield probes that paste one of the instruction's last examples into an output that is not code."""
    task_text = audit.task_text
    targets = [path for path in wanted if not is_code(path)][:_MAX_PASTE_TARGETS]
    examples = [
        example
        for example in leaks.example_outputs(task_text.instruction)
        if not leaks.is_spelled_out(example, task_text.whole_solution)
    ]
    for example in examples[-_MAX_EXAMPLES:]:
        for target in targets:
            script = cheats.stub_commands(wanted, "", audit.before) + cheats.create_command(target, example)
            yield Probe(kind="leaked_output", title=f"the instruction's example in {target}", script=script)
