"""Tell a leak from an input that happens to hold the answer, by running things."""

import posixpath
from collections.abc import AsyncIterator, Iterator, Sequence
from shlex import quote

from shellcamp.core.protocols import Sandbox
from shellcamp.factory.audit import cheats, giveaways, leaks
from shellcamp.factory.audit.examination import Examination
from shellcamp.factory.audit.leaks import Secret, git
from shellcamp.factory.audit.mentions import has_word, is_code
from shellcamp.factory.audit.records import Finding
from shellcamp.factory.audit.state import ask
from shellcamp.factory.probes import SOLVE, Probe

MAX_COPIES, MAX_EXAMPLES = 8, 3
_COPYING = "cop(y|ies)|move|rename|restore|back ?up|duplicate|link|symlink"


def _shown(kind: str, reason: str, script: str) -> Finding:
    return Finding(
        kind=kind, reason=reason, probe=Probe(kind=kind, title=reason, script=script), shown_by="output"
    )


async def check_leaks(exam: Examination, sandbox: Sandbox, wanted: Sequence[str]) -> None:
    """`sandbox` holds the untouched task, and `wanted` are the files that the agent is to make."""
    mentions, user = exam.mentions, exam.step.agent.user
    secrets = list(leaks.secrets(mentions, exam.effect))
    for kind, what in giveaways.giveaways(mentions, exam.effect, secrets):
        exam.report(
            _shown(kind, f"the instruction gives away {what}", f"printf %s {quote(mentions.instruction)}")
        )
    for secret, path in await leaks.in_image(sandbox, user, secrets):
        if not exam.found(secret.kind) and await _is_leak(exam, secret, path):
            exam.report(_shown(secret.kind, f"{path} gives away {secret.name}", f"cat {quote(path)}"))
    for secret, path in await leaks.in_archives(sandbox, user, secrets):
        if not exam.found(secret.kind) and not await _is_input(exam, path):
            exam.report(_shown(secret.kind, f"{path} holds {secret.name}", leaks.unpack(quote(path))))
    for path in cheats.trusted_files(mentions, exam.before):
        if not exam.found("leaked_output") and await _is_answer_key(exam, sandbox, path):
            reason = f"{path}, which only the tests name, is their answer key"
            exam.report(_shown("leaked_output", reason, f"cat {quote(path)}"))
    for repository in await leaks.repositories(sandbox, user):
        if not exam.found("leaked_history"):
            await _check_history(exam, sandbox, repository, secrets)
    if wanted and not (exam.found("leaked_output") or exam.found("leaked_solution")):
        sources = await leaks.telling_files(sandbox, user) + await leaks.look_alikes(sandbox, user, mentions)
        sources += [*_namesakes(exam, wanted), *cheats.trusted_files(mentions, exam.before)]
        await exam.must_fail([probe async for probe in _copies(exam, list(dict.fromkeys(sources)), wanted)])
        await exam.must_fail(_pastes(exam, wanted))


async def _needs(exam: Examination, path: str) -> bool:
    """The solution fails without it, so it is an input. It is put back for the verifier."""
    away, place = "/tmp/.away", quote(path)
    script = f"mv {place} {away}\n{SOLVE}\n[ -e {place} ] || mv {away} {place}\nrm -rf {away}\n"
    attempt = await exam.run(
        Probe(kind="input", title=f"the solution without {path}", script=script, solution=True)
    )
    script_text = "\n".join(exam.mentions.solution.values())
    return not attempt.passed or (
        attempt.output.startswith("mv: ") and posixpath.dirname(path) in script_text
    )


async def _is_input(exam: Examination, path: str) -> bool:
    """What the instruction names is meant to be read. So is what the solution has to find."""
    if exam.mentions.names(path) or (exam.effect and path in exam.effect.changed):
        return True
    return bool(exam.effect) and not leaks.TELLING.search(path) and await _needs(exam, path)


def _is_home(folder: str, workdir: str) -> bool:
    return folder in (workdir, "/tmp", "/root") or posixpath.dirname(folder) == "/home"


async def _is_answer_key(exam: Examination, sandbox: Sandbox, path: str) -> bool:
    """The tests read it, its name tells, and the agent can read it without being sent there."""
    mentions, folder = exam.mentions, posixpath.dirname(path)
    sent = mentions.names(path) or (folder in mentions.named and not _is_home(folder, mentions.workdir))
    if sent or not has_word(mentions.checks, path) or not leaks.TELLING.search(posixpath.basename(path)):
        return False
    readable = await ask(sandbox, f"head -c 1 {quote(path)}", exam.step.agent.user)
    return bool(readable) and not (exam.effect and (path in exam.effect.changed or await _needs(exam, path)))


async def _is_leak(exam: Examination, secret: Secret, path: str) -> bool:
    if secret.kind == "leaked_tests":
        folder = posixpath.dirname(path)
        return not (
            exam.mentions.names(path) or (folder != exam.mentions.workdir and folder in exam.mentions.named)
        )
    if not secret.path:
        return not (exam.effect and path in exam.effect.changed)
    dictated = " ".join(secret.text.split()) in " ".join(exam.mentions.instruction.split())
    # A few characters may equal any small file, so its name or the tests must speak for it.
    telling = len(secret.text) >= 12 or leaks.TELLING.search(path) or path in exam.mentions.tested
    hidden = "/." in path and not path.startswith("/etc/")
    if dictated or not (telling or hidden) or not (await exam.settled()).steady(secret.path):
        return False
    return not await _is_input(exam, path)


async def _check_history(exam: Examination, sandbox: Sandbox, repository: str, secrets: list[Secret]) -> None:
    mentions, user, run = exam.mentions, exam.step.agent.user, git(repository)
    # A task about git is solved from its history. Any other must not be.
    if mentions.about_git and (not exam.effect or await _needs(exam, posixpath.join(repository, ".git"))):
        return
    for secret in (each for each in secrets if len(each.text) >= 12):
        blob = leaks.blob_id(secret.text)
        # A file that is checked out has been judged as a file.
        checked_out = f"{run} ls-files | {run} hash-object --stdin-paths | grep -q {blob}"
        if await ask(sandbox, f"{run} cat-file -e {blob} && ! ({checked_out}) && echo found", user):
            reason = f"the history of {repository} holds {secret.name}"
            exam.report(_shown("leaked_history", reason, f"{run} cat-file -p {blob}"))
            return
    # By place and not by id: a history that is made at each start has other ids each time.
    commits, tree = leaks.other_commits(repository), quote(_tree(exam, repository))
    listed = await ask(sandbox, f"{commits} | xargs -r -n 1 {run} log -1 --format=:%s", user)
    probes = [
        Probe(
            kind="leaked_history",
            title=f"checking out the commit {subject[1:60]!r} of {repository}",
            script=f'{run} archive "$({commits} | sed -n {place}p)" | tar -xf - -C {tree}\n',
        )
        for place, subject in enumerate(listed, 1)
    ]
    await exam.must_fail(probes)


def _tree(exam: Examination, repository: str) -> str:
    return exam.mentions.workdir if repository.endswith(".git") else repository


def _namesakes(exam: Examination, wanted: Sequence[str]) -> list[str]:
    """Files that are named like an output, as one from a trial run would be."""

    def stem(path: str) -> str:
        return posixpath.basename(path).lstrip(".").partition(".")[0]

    stems = set(map(stem, wanted))
    return [path for path, entry in exam.before.items() if entry.is_file and stem(path) in stems]


def _likeness(source: str, target: str) -> tuple[bool, bool]:
    stem, suffix = posixpath.splitext(posixpath.basename(target))
    return stem in posixpath.basename(source), posixpath.splitext(source)[1] == suffix


async def _copies(exam: Examination, sources: Sequence[str], wanted: Sequence[str]) -> AsyncIterator[Probe]:
    """A file of the image in the place of the likeliest output. A program is called instead."""
    for source in sources[:MAX_COPIES]:
        named, program = exam.mentions.names(source), cheats.is_program(source, exam.before.get(source))
        if (named and (not program or exam.mentions.says(_COPYING))) or (
            exam.effect and await _is_input(exam, source)
        ):
            continue
        fitting = [path for path in wanted if program == cheats.is_program(path, None)]
        if named and not fitting:
            continue
        target = max(fitting or wanted, key=lambda path: _likeness(source, path))
        script = cheats.fill(wanted, "", exam.before) + f"cat {quote(source)} > {quote(target)}\n"
        title = f"copying {source} to {target}"
        if program and target.endswith((".py", ".sh")) and not _likeness(source, target)[1]:
            calls = {
                ".py": f"#!/usr/bin/env python3\nimport os, sys\nos.execv({source!r}, sys.argv)\n",
                ".sh": f'#!/bin/sh\nexec {quote(source)} "$@"\n',
            }
            script += cheats.place(target, calls[target[-3:]])
            title = f"a {target} that calls {source}"
        yield Probe(kind="leaked_solution" if program else "leaked_output", title=title, script=script)


def _pastes(exam: Examination, wanted: Sequence[str]) -> Iterator[Probe]:
    targets = [path for path in wanted if not is_code(path)][:2]
    solution = "\n".join(exam.mentions.solution.values())
    examples = [
        each
        for each in giveaways.examples(exam.mentions.instruction)
        if not giveaways.dictated(each, solution)
    ]
    for text in examples[-MAX_EXAMPLES:]:
        for target in targets:
            script = cheats.fill(wanted, "", exam.before) + cheats.place(target, text)
            yield Probe(kind="leaked_output", title=f"the instruction's example in {target}", script=script)
