"""The terminal families of tier 3, which take several commands that must all be right."""

from shellcamp.factory.curriculum.case import (
    CustomChecked,
    Draw,
    Entry,
    Family,
    TerminalCase,
    WorkspaceFile,
    executable_check,
    lines,
    quote,
    script,
    tarball,
)

_GIT_IDENTITY = {
    "GIT_AUTHOR_NAME": "agent",
    "GIT_AUTHOR_EMAIL": "agent@sandbox.invalid",
    "GIT_COMMITTER_NAME": "agent",
    "GIT_COMMITTER_EMAIL": "agent@sandbox.invalid",
}


def gather_files(draw: Draw) -> TerminalCase:
    """Ask for all files with one suffix to be moved into a new directory."""
    folder = draw.word()
    suffix = draw.choice((".png", ".jpg", ".pdf", ".tmp"))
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
    """Ask for a file to be replaced by another that holds its distinct lines, sorted."""
    source = draw.name(".txt")
    target = draw.name(".txt")
    words = draw.words(4, 6)
    instruction = draw.phrase(
        f"Write the sorted lines of {source} without duplicates to {target}, then delete {source}.",
        f"Sort {source}, drop repeated lines and save the result as {target}. Then remove {source}.",
        f"Replace {source} with a file {target} that holds each of its lines once, in sorted order.",
    )
    files = draw.distractors() | {source: lines(words + draw.sample(words, 3))}
    turns = [f"sort -u {source} > {target}\nrm {source}"]
    return TerminalCase(instruction, files, turns, {source: None, target: lines(sorted(words))})


def rotate_log(draw: Draw) -> TerminalCase:
    """Ask for a log to be renamed, and for an empty one in its place."""
    log = draw.name(".log")
    old = draw.name(".old")
    text = lines([f"INFO {draw.word()}" for _ in range(3)])
    instruction = draw.phrase(
        f"Rename {log} to {old}, then create a new, empty {log}.",
        f"Rotate the log {log}: move it to {old} and leave an empty file in its place.",
        f"Keep the contents of {log} as {old}, and start {log} again as an empty file.",
    )
    return TerminalCase(
        instruction, draw.distractors() | {log: text}, [f"mv {log} {old}\ntouch {log}"], {old: text, log: ""}
    )


def archive_directory(draw: Draw) -> TerminalCase:
    """Ask for a directory to be packed into a tarball and then deleted."""
    folder = draw.word()
    archive = draw.name(".tar.gz")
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
    """Ask for a tarball to be unpacked and then deleted."""
    name = draw.name(".tar.gz")
    inside = {draw.name(): draw.text() for _ in range(2)}
    instruction = draw.phrase(
        f"Extract {name} here, then delete the archive.",
        f"Unpack the tarball {name} and remove it afterwards.",
        f"Replace the archive {name} with the files inside it.",
    )
    files = draw.distractors() | {name: tarball(inside)}
    return TerminalCase(instruction, files, [f"tar -xzf {name}\nrm {name}"], {**inside, name: None})


def store_secret(draw: Draw) -> TerminalCase:
    """Ask for a new file with a given word and a restricted mode."""
    name = draw.name(".key")
    word = draw.word()
    mode = draw.choice((0o600, 0o400, 0o640))
    instruction = draw.phrase(
        f'Write "{word}" to {name} and set its permissions to {mode:o}.',
        f'Create {name} containing "{word}", with mode {mode:o}.',
        f'Save the secret "{word}" in {name}, then restrict the file to mode {mode:o}.',
    )
    turns = [f'echo "{word}" > {name}\nchmod {mode:o} {name}']
    return TerminalCase(instruction, draw.distractors(0o644), turns, {name: WorkspaceFile(f"{word}\n", mode)})


def git_commit(draw: Draw) -> TerminalCase:
    """Ask for a new git repository with one commit, which holds only one of the files."""
    name = draw.name()
    text = draw.text()
    message = f"add {draw.word()}"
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
    """Ask for a script to be made executable and left running in the background."""
    name = draw.name(".sh")
    program = script("while :; do sleep 60; done", mode=0o644)
    instruction = draw.phrase(
        f"Make {name} executable and start it in the background.",
        f"Give {name} execute permission, then leave it running as a background process.",
        f"The service {name} is not executable. Fix that, and launch it in the background.",
    )
    # The check looks twice, since a process that has just been started may not have its name yet.
    running = f"pgrep -f '^[^ ]*bash ([^ ]*/)?{name}$' >/dev/null"
    checks = [executable_check(name), f"{running} || {{ sleep 0.3; {running}; }}"]
    files = draw.distractors() | {name: program}
    return TerminalCase(
        instruction, files, [f"chmod +x {name}\n./{name} &"], {name: WorkspaceFile(program.content)}, checks
    )


def mend_script(draw: Draw) -> TerminalCase:
    """Ask for a script with a misspelt `echo` to be corrected and run."""
    name = draw.name(".sh")
    out = draw.name(".out")
    word = draw.word()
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
    """Ask for a script to be run, once the one of three lock files that blocks it is deleted."""
    name = draw.name(".sh")
    lock = draw.name(".lock")
    out = draw.name(".out")
    word = draw.word()
    message = draw.phrase(
        f"blocked by {lock} again", f"stale lock {lock} found", f"cannot go on while {lock} exists"
    )
    instruction = draw.phrase(
        f"Run ./{name}, delete the one lock file that blocks it, and run it again.",
        f"The script ./{name} stops at a stale lock. Remove only that lock, then rerun the script.",
        f"Execute ./{name} to see which lock is in its way. Delete that lock and run it once more.",
    )
    program = script(f'if [ -e {lock} ]; then echo "{message}"; exit 1; fi', f"echo {word} > {out}")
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
