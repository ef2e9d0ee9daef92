"""The terminal families of tier 2: prose in the workspace says what to do, so the agent must look first."""

from shellcamp.factory.curriculum.case import (
    Draw,
    EmptyFolder,
    Family,
    TerminalCase,
    WorkspaceFile,
    lines,
    script,
)


def delete_noted(draw: Draw) -> TerminalCase:
    """Ask for the file that a note names to be deleted."""
    note = draw.name(".txt")
    name = draw.name()
    message = draw.phrase(
        f"We no longer need {name} here.",
        f"The file {name} is out of date.",
        f"Somebody left {name} behind by mistake.",
    )
    instruction = draw.phrase(
        f"Read {note} and delete the file that it mentions.",
        f"The note {note} names one file. Remove that file, and keep the note.",
        f"Look in {note} to see which file is junk, then delete the junk file.",
    )
    files = draw.distractors() | {note: f"{message}\n", name: draw.text()}
    return TerminalCase(instruction, files, [f"cat {note}", f"rm {name}"], {name: None})


def create_noted(draw: Draw) -> TerminalCase:
    """Ask for a directory with the name that a note gives."""
    note = draw.name(".txt")
    name = draw.word()
    message = draw.phrase(
        f"The new folder should be called {name} from now on.",
        f"We agreed on {name} as the directory name.",
        f"Please use the name {name} for it.",
    )
    instruction = draw.phrase(
        f"Read {note} and create the directory that it asks for.",
        f"The note {note} gives a name. Make a folder with that name.",
        f"Look in {note} to see which directory is wanted, then create it.",
    )
    files = draw.distractors() | {note: f"{message}\n"}
    return TerminalCase(instruction, files, [f"cat {note}", f"mkdir {name}"], {name: EmptyFolder()})


def copy_noted(draw: Draw) -> TerminalCase:
    """Ask for a backup of the file that a note names."""
    note = draw.name(".txt")
    name = draw.name()
    target = draw.name(".bak")
    text = draw.text()
    message = draw.phrase(
        f"The important one is {name} this week.",
        f"Do not lose {name} whatever happens.",
        f"Only {name} needs a backup.",
    )
    instruction = draw.phrase(
        f"Read {note} and copy the file that it mentions to {target}.",
        f"The note {note} names one file. Make a copy of that file called {target}.",
        f"Look in {note} to see which file matters, then back it up as {target}.",
    )
    files = draw.distractors() | {note: f"{message}\n", name: text}
    return TerminalCase(instruction, files, [f"cat {note}", f"cp {name} {target}"], {target: text})


def rename_noted(draw: Draw) -> TerminalCase:
    """Ask for a file to be given the name that a note gives."""
    note = draw.name(".txt")
    old = draw.name()
    new = draw.name()
    text = draw.text()
    message = draw.phrase(
        f"Its new name is {new} from today.",
        f"We decided on {new} in the end.",
        f"Please call it {new} instead.",
    )
    instruction = draw.phrase(
        f"Read {note} and rename {old} to the name that it gives.",
        f"The note {note} has a new name for {old}. Rename the file.",
        f"Look in {note} to see what {old} should be called, then rename it.",
    )
    files = draw.distractors() | {note: f"{message}\n", old: text}
    return TerminalCase(instruction, files, [f"cat {note}", f"mv {old} {new}"], {old: None, new: text})


def protect_noted(draw: Draw) -> TerminalCase:
    """Ask for a mode to be set, where a note names both the file and the mode."""
    note = draw.name(".txt")
    name = draw.name()
    text = draw.text()
    mode = draw.choice((0o600, 0o640, 0o660, 0o700, 0o750, 0o400, 0o440, 0o444))
    message = draw.phrase(
        f"Policy: {name} must have mode {mode:o} at all times.",
        f"The audit wants permissions {mode:o} on {name} by Friday.",
        f"Use {mode:o} for {name} and nothing wider.",
    )
    instruction = draw.phrase(
        f"Read {note} and set the permissions that it asks for.",
        f"The note {note} gives a file and a mode. Apply that mode to that file.",
        f"Look in {note} to see whose permissions are wrong, then fix them.",
    )
    files = draw.distractors(0o644) | {note: f"{message}\n", name: text}
    return TerminalCase(
        instruction, files, [f"cat {note}", f"chmod {mode:o} {name}"], {name: WorkspaceFile(text, mode)}
    )


def find_password(draw: Draw) -> TerminalCase:
    """Ask for the password that a note mentions to be saved in a new file."""
    note = draw.name(".txt")
    target = draw.name(".txt")
    word = draw.word()
    message = draw.phrase(
        f"The password is {word} until next month.",
        f"Use {word} as the password at the gate.",
        f"We changed the password to {word} last night.",
    )
    instruction = draw.phrase(
        f"Read {note} and write only the password to {target}.",
        f"The note {note} mentions a password. Save just that word in {target}.",
        f"Look in {note} to find the password, then put it alone in {target}.",
    )
    files = draw.distractors() | {note: f"{message}\n"}
    return TerminalCase(
        instruction, files, [f"cat {note}", f'echo "{word}" > {target}'], {target: f"{word}\n"}
    )


def remove_corrupt(draw: Draw) -> TerminalCase:
    """Ask for the file that a log reports as corrupt to be deleted."""
    log = draw.name(".log")
    names = [draw.name(".dat") for _ in range(2)]
    bad = draw.choice(names)
    failure = draw.phrase("ERROR {} is corrupt", "ERROR corrupt data in {}", "ERROR cannot read {} (corrupt)")
    report = [failure.format(name) if name == bad else f"INFO {name} is fine" for name in names]
    instruction = draw.phrase(
        f"Read the log {log} and delete the file that it reports as corrupt.",
        f"The log {log} shows an error for one file. Remove that file.",
        f"Look in {log} to see which file is damaged, then delete the damaged file.",
    )
    files = {name: draw.text() for name in names} | {log: lines(report)}
    return TerminalCase(instruction, files, [f"cat {log}", f"rm {bad}"], {bad: None})


def run_noted(draw: Draw) -> TerminalCase:
    """Ask for the one of three scripts that a note names to be run."""
    note = draw.name(".txt")
    names = [draw.name(".sh") for _ in range(3)]
    outputs = {name: (draw.name(".out"), draw.word()) for name in names}
    chosen = draw.choice(names)
    message = draw.phrase(
        f"Today it is the turn of {chosen} alone.",
        f"Only {chosen} is safe to run.",
        f"The right script is {chosen} for this job.",
    )
    instruction = draw.phrase(
        f"Read {note} and run the script that it mentions.",
        f"The note {note} names one script. Run that one and no other.",
        f"Look in {note} to see which script is due, then execute it.",
    )
    files: dict[str, str | WorkspaceFile] = {
        name: script(f"echo {word} > {out}") for name, (out, word) in outputs.items()
    }
    out, word = outputs[chosen]
    return TerminalCase(
        instruction, files | {note: f"{message}\n"}, [f"cat {note}", f"./{chosen}"], {out: f"{word}\n"}
    )


def supply_missing(draw: Draw) -> TerminalCase:
    """Ask for the empty file that a script says is missing when it runs."""
    check = draw.name(".sh")
    name = draw.name()
    message = draw.phrase(
        f"cannot find {name} here", f"the file {name} is missing", f"expected {name} to exist"
    )
    instruction = draw.phrase(
        f"Run ./{check} and create, empty, the file that it says is missing.",
        f"The script ./{check} complains about a file. Run it, then create that file with nothing in it.",
        f"Execute ./{check} to see which file it needs, then make an empty file with that name.",
    )
    files = draw.distractors() | {check: script(f'[ -f {name} ] || {{ echo "{message}"; exit 1; }}')}
    return TerminalCase(instruction, files, [f"./{check}", f"touch {name}"], {name: ""})


def follow_note(draw: Draw) -> TerminalCase:
    """Ask for a note's request to be carried out: to delete, create, copy or rename a file."""
    note = draw.name(".txt")
    name = draw.name()
    other = draw.name()
    text = draw.text()
    options: list[tuple[str, str, dict[str, str | None]]] = [
        (f"Please delete {name} today.", f"rm {name}", {name: None}),
        (f"Please create an empty file named {other} today.", f"touch {other}", {other: ""}),
        (f"Please copy {name} to {other} today.", f"cp {name} {other}", {other: text}),
        (f"Please rename {name} to {other} today.", f"mv {name} {other}", {name: None, other: text}),
    ]
    message, command, changes = draw.choice(options)
    instruction = draw.phrase(
        f"Read {note} and do what it says.",
        f"The note {note} holds a request. Carry it out.",
        f"Look in {note} to see what your job is, then do it.",
    )
    return TerminalCase(
        instruction,
        draw.distractors() | {note: f"{message}\n", name: text},
        [f"cat {note}", command],
        changes,
    )


FAMILIES: tuple[Family, ...] = (
    delete_noted,
    create_noted,
    copy_noted,
    rename_noted,
    protect_noted,
    find_password,
    remove_corrupt,
    run_noted,
    supply_missing,
    follow_note,
)
