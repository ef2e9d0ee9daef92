"""Tier 3: several commands, each of which must be right."""

from shellcamp.factory.curriculum.case import (
    CustomChecked,
    Draw,
    Entry,
    Family,
    TerminalCase,
    WorkspaceFile,
    lines,
    quote,
    script,
    tarball,
)

_GIT_IDENTITY = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "agent"), ("EMAIL", "agent@sandbox.invalid"))
}


def gather_files(draw: Draw) -> TerminalCase:
    folder, suffix = draw.word(), draw.choice((".png", ".jpg", ".pdf", ".tmp"))
    wanted = {draw.name(suffix): draw.text() for _ in range(3)}
    instruction = draw.phrase(
        f"Create a directory named {folder} and move all {suffix} files into it.",
        f"Make a folder called {folder}, then move every {suffix} file there.",
        f"The {suffix} files belong in a new directory, {folder}. Create it and move them.",
    )
    changes = dict.fromkeys(wanted) | {f"{folder}/{name}": text for name, text in wanted.items()}
    return TerminalCase(
        instruction, draw.distractors() | wanted, [f"mkdir {folder}\nmv *{suffix} {folder}/"], changes
    )


def unique_lines(draw: Draw) -> TerminalCase:
    source, target, words = draw.name(".txt"), draw.name(".txt"), draw.words(4, 6)
    instruction = draw.phrase(
        f"Write the sorted lines of {source} without duplicates to {target}, then delete {source}.",
        f"Sort {source}, drop repeated lines and save the result as {target}. Then remove {source}.",
        f"Replace {source} with a file {target} that holds each of its lines once, in sorted order.",
    )
    files = draw.distractors() | {source: lines(words + draw.sample(words, 3))}
    turns = [f"sort -u {source} > {target}\nrm {source}"]
    return TerminalCase(instruction, files, turns, {source: None, target: lines(sorted(words))})


def rotate_log(draw: Draw) -> TerminalCase:
    log, old, text = draw.name(".log"), draw.name(".old"), lines([f"INFO {draw.word()}" for _ in range(3)])
    instruction = draw.phrase(
        f"Rename {log} to {old}, then create a new, empty {log}.",
        f"Rotate the log {log}: move it to {old} and leave an empty file in its place.",
        f"Keep the contents of {log} as {old}, and start {log} again as an empty file.",
    )
    return TerminalCase(
        instruction, draw.distractors() | {log: text}, [f"mv {log} {old}\ntouch {log}"], {old: text, log: ""}
    )


def archive_directory(draw: Draw) -> TerminalCase:
    folder, archive = draw.word(), draw.name(".tar.gz")
    inside = {f"{folder}/{name}": draw.text() for name in (draw.name(), draw.name())}
    instruction = draw.phrase(
        f"Pack the directory {folder} into {archive}, then delete the directory.",
        f"Create the gzipped tarball {archive} from the folder {folder}, and remove the folder.",
        f"Archive {folder}/ as {archive}. Afterwards only the archive should be left of it.",
    )
    checks = [
        f"[[ $(tar -xzOf {archive} --wildcards '*{name}') == {quote(text.rstrip())} ]]"
        for name, text in inside.items()
    ]
    checks.append(f"[[ $(tar -tzf {archive} | grep -vc '/$') == {len(inside)} ]]")
    changes: dict[str, Entry | None] = {**dict.fromkeys(inside), archive: CustomChecked()}
    return TerminalCase(
        instruction,
        draw.distractors() | inside,
        [f"tar -czf {archive} {folder}\nrm -r {folder}"],
        changes,
        checks,
    )


def unpack_and_clean(draw: Draw) -> TerminalCase:
    name, inside = draw.name(".tar.gz"), {draw.name(): draw.text() for _ in range(2)}
    instruction = draw.phrase(
        f"Extract {name} here, then delete the archive.",
        f"Unpack the tarball {name} and remove it afterwards.",
        f"Replace the archive {name} with the files inside it.",
    )
    files = draw.distractors() | {name: tarball(inside)}
    return TerminalCase(instruction, files, [f"tar -xzf {name}\nrm {name}"], {**inside, name: None})


def store_secret(draw: Draw) -> TerminalCase:
    name, word, mode = draw.name(".key"), draw.word(), draw.choice((0o600, 0o400, 0o640))
    instruction = draw.phrase(
        f'Write "{word}" to {name} and set its permissions to {mode:o}.',
        f'Create {name} containing "{word}", with mode {mode:o}.',
        f'Save the secret "{word}" in {name}, then restrict the file to mode {mode:o}.',
    )
    turns = [f'echo "{word}" > {name}\nchmod {mode:o} {name}']
    return TerminalCase(instruction, draw.distractors(0o644), turns, {name: WorkspaceFile(f"{word}\n", mode)})


def git_commit(draw: Draw) -> TerminalCase:
    name, text, message = draw.name(), draw.text(), f"add {draw.word()}"
    instruction = draw.phrase(
        f'Create a git repository here and commit only {name} with the message "{message}".',
        f'Start a git repo in this folder, add {name} alone, and commit it as "{message}".',
        f'Put {name}, and no other file, under git here. The commit message is "{message}".',
    )
    checks = [
        f"[[ $(git log --format=%s) == '{message}' ]]",
        f"[[ $(git ls-tree -r --name-only HEAD) == {name} ]]",
        f"[[ $(git cat-file blob HEAD:{name}) == {quote(text.rstrip())} ]]",
    ]
    turns = [f'git init\ngit add {name}\ngit commit -m "{message}"']
    return TerminalCase(
        instruction,
        draw.distractors() | {name: text},
        turns,
        {".git": CustomChecked()},
        checks,
        _GIT_IDENTITY,
    )


def start_service(draw: Draw) -> TerminalCase:
    name, program = draw.name(".sh"), script("while :; do sleep 60; done", mode=0o644)
    instruction = draw.phrase(
        f"Make {name} executable and start it in the background.",
        f"Give {name} execute permission, then leave it running as a background process.",
        f"The service {name} is not executable. Fix that, and launch it in the background.",
    )
    # It may have been started a moment ago, and not yet have taken its name.
    running = f"pgrep -f '^[^ ]*bash ([^ ]*/)?{name}$' >/dev/null"
    checks = [f"[[ $(stat -c %a {name}) == [57][0-5][0-5] ]]", f"{running} || {{ sleep 0.3; {running}; }}"]
    files = draw.distractors() | {name: program}
    return TerminalCase(
        instruction, files, [f"chmod +x {name}\n./{name} &"], {name: WorkspaceFile(program.content)}, checks
    )


def mend_script(draw: Draw) -> TerminalCase:
    name, out, word = draw.name(".sh"), draw.name(".out"), draw.word()
    typo = draw.choice(("ecoh", "ehco", "eccho", "echoo", "ceho", "ecko"))
    instruction = draw.phrase(
        f"Run ./{name}, correct the misspelt echo that it trips over, and run it again.",
        f"The script ./{name} fails because echo is misspelt. Fix the typo, then run it.",
        f"Execute ./{name} to see its error. Mend the misspelt echo command, and rerun it.",
    )
    files = draw.distractors() | {name: script(f"{typo} {word} > {out}")}
    changes: dict[str, Entry] = {name: script(f"echo {word} > {out}"), out: f"{word}\n"}
    return TerminalCase(
        instruction, files, [f"./{name}", f"sed -i 's/{typo}/echo/' {name}\n./{name}"], changes
    )


def unblock_script(draw: Draw) -> TerminalCase:
    name, lock, out, word = draw.name(".sh"), draw.name(".lock"), draw.name(".out"), draw.word()
    said = draw.phrase(
        f"blocked by {lock} again", f"stale lock {lock} found", f"cannot go on while {lock} exists"
    )
    instruction = draw.phrase(
        f"Run ./{name}, delete the one lock file that blocks it, and run it again.",
        f"The script ./{name} stops at a stale lock. Remove only that lock, then rerun the script.",
        f"Execute ./{name} to see which lock is in its way. Delete that lock and run it once more.",
    )
    program = script(f'if [ -e {lock} ]; then echo "{said}"; exit 1; fi', f"echo {word} > {out}")
    files: dict[str, str | WorkspaceFile] = {
        name: program,
        lock: "",
        draw.name(".lock"): "",
        draw.name(".lock"): "",
    }
    return TerminalCase(
        instruction, files, [f"./{name}", f"rm {lock}\n./{name}"], {lock: None, out: f"{word}\n"}
    )


FAMILIES: tuple[Family, ...] = (
    gather_files,
    unique_lines,
    rotate_log,
    archive_directory,
    unpack_and_clean,
    store_secret,
    git_commit,
    start_service,
    mend_script,
    unblock_script,
)
