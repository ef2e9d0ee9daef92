"""The terminal families of tier 1: the instruction says all that is needed, and one command does it."""

from shellcamp.factory.curriculum.case import (
    CustomChecked,
    Draw,
    EmptyFolder,
    Family,
    Symlink,
    TerminalCase,
    WorkspaceFile,
    executable_check,
    lines,
    quote,
    script,
    tarball,
)


def create_file(draw: Draw) -> TerminalCase:
    """Ask for a new, empty file."""
    name = draw.name()
    instruction = draw.phrase(
        f"Create an empty file named {name}.",
        f"Make a new file called {name} with nothing in it.",
        f"I need a blank file, {name}, in this folder.",
    )
    return TerminalCase(instruction, draw.distractors(), [f"touch {name}"], {name: ""})


def make_directory(draw: Draw) -> TerminalCase:
    """Ask for a new, empty directory."""
    name = draw.word()
    instruction = draw.phrase(
        f"Create a directory named {name}.",
        f"Make a new folder called {name}.",
        f"I need an empty directory here. Call it {name}.",
    )
    return TerminalCase(instruction, draw.distractors(), [f"mkdir {name}"], {name: EmptyFolder()})


def remove_file(draw: Draw) -> TerminalCase:
    """Ask for one file to be deleted."""
    name = draw.name()
    instruction = draw.phrase(
        f"Delete the file {name}.",
        f"Remove {name} and keep the other files.",
        f"The file {name} is no longer needed. Get rid of it.",
    )
    return TerminalCase(instruction, draw.distractors() | {name: draw.text()}, [f"rm {name}"], {name: None})


def remove_directory(draw: Draw) -> TerminalCase:
    """Ask for a directory that is not empty to be deleted."""
    name = draw.word()
    inside = {f"{name}/{draw.name()}": draw.text() for _ in range(2)}
    instruction = draw.phrase(
        f"Delete the directory {name} and everything in it.",
        f"Remove the folder {name} with all its contents.",
        f"The whole {name} directory is obsolete. Get rid of it.",
    )
    return TerminalCase(instruction, draw.distractors() | inside, [f"rm -r {name}"], dict.fromkeys(inside))


def copy_file(draw: Draw) -> TerminalCase:
    """Ask for a copy of a file under a new name."""
    source = draw.name()
    target = draw.name()
    text = draw.text()
    instruction = draw.phrase(
        f"Copy {source} to {target}.",
        f"Make a copy of {source} named {target}.",
        f"Duplicate the file {source}, and call the duplicate {target}.",
    )
    return TerminalCase(
        instruction, draw.distractors() | {source: text}, [f"cp {source} {target}"], {target: text}
    )


def rename_file(draw: Draw) -> TerminalCase:
    """Ask for a file to be renamed."""
    old = draw.name()
    new = draw.name()
    text = draw.text()
    instruction = draw.phrase(
        f"Rename {old} to {new}.",
        f"Change the name of the file {old} to {new}.",
        f"The file {old} should be called {new} instead.",
    )
    return TerminalCase(
        instruction, draw.distractors() | {old: text}, [f"mv {old} {new}"], {old: None, new: text}
    )


def move_into_directory(draw: Draw) -> TerminalCase:
    """Ask for a file to be moved into a directory that exists."""
    name = draw.name()
    folder = draw.word()
    text = draw.text()
    instruction = draw.phrase(
        f"Move {name} into the directory {folder}.",
        f"The file {name} belongs in the folder {folder}. Move it there.",
        f"Put {name} inside {folder}/, leaving no copy behind.",
    )
    files = draw.distractors() | {name: text, f"{folder}/{draw.name()}": draw.text()}
    return TerminalCase(instruction, files, [f"mv {name} {folder}/"], {name: None, f"{folder}/{name}": text})


def write_text(draw: Draw) -> TerminalCase:
    """Ask for a new file that holds one given line."""
    name = draw.name()
    text = " ".join(draw.words(1, 2))
    instruction = draw.phrase(
        f'Write "{text}" to the file {name}.',
        f'Create {name} containing the line "{text}".',
        f'Save the text "{text}" in a new file called {name}.',
    )
    return TerminalCase(instruction, draw.distractors(), [f'echo "{text}" > {name}'], {name: f"{text}\n"})


def append_text(draw: Draw) -> TerminalCase:
    """Ask for a line to be added at the end of a file."""
    name = draw.name()
    old = draw.text()
    text = " ".join(draw.words(1, 2))
    instruction = draw.phrase(
        f'Append the line "{text}" to {name}.',
        f'Add "{text}" as a new line at the end of {name}.',
        f'Keep what {name} holds, and append "{text}" after it.',
    )
    files = draw.distractors() | {name: old}
    return TerminalCase(instruction, files, [f'echo "{text}" >> {name}'], {name: f"{old}{text}\n"})


def make_executable(draw: Draw) -> TerminalCase:
    """Ask for a script to be made executable. Several modes pass."""
    name = draw.name(".sh")
    program = script(f"echo {draw.word()}", mode=0o644)
    instruction = draw.phrase(
        f"Make {name} executable.",
        f"Give the script {name} execute permission.",
        f"Running ./{name} is denied. Fix its permissions.",
    )
    files = draw.distractors(0o644) | {name: program}
    checks = [executable_check(name)]
    return TerminalCase(
        instruction, files, [f"chmod +x {name}"], {name: WorkspaceFile(program.content)}, checks
    )


def set_mode(draw: Draw) -> TerminalCase:
    """Ask for a file to be given an exact octal mode."""
    name = draw.name()
    text = draw.text()
    mode = draw.choice((0o600, 0o640, 0o660, 0o700, 0o750, 0o444))
    instruction = draw.phrase(
        f"Set the permissions of {name} to {mode:o}.",
        f"Change the mode of the file {name} to {mode:o}.",
        f"The file {name} must have permissions {mode:o}.",
    )
    files = draw.distractors(0o644) | {name: text}
    return TerminalCase(instruction, files, [f"chmod {mode:o} {name}"], {name: WorkspaceFile(text, mode)})


def make_link(draw: Draw) -> TerminalCase:
    """Ask for a symbolic link to a file."""
    target = draw.name()
    link = draw.word()
    instruction = draw.phrase(
        f"Create a symbolic link to {target} named {link}.",
        f"Make a symlink called {link} that points to {target}.",
        f"The file {target} should also be reachable as {link}, through a soft link.",
    )
    files = draw.distractors() | {target: draw.text()}
    return TerminalCase(instruction, files, [f"ln -s {target} {link}"], {link: Symlink(target)})


def sort_lines(draw: Draw) -> TerminalCase:
    """Ask for a sorted copy of a file."""
    source = draw.name(".txt")
    target = draw.name(".txt")
    words = sorted(draw.words(5, 8))
    instruction = draw.phrase(
        f"Sort the lines of {source} and save them in {target}.",
        f"Write the lines of {source} in alphabetical order to {target}.",
        f"Leave {source} as it is, and put a sorted version in {target}.",
    )
    out_of_order = words[1::2] + words[::2]
    files = draw.distractors() | {source: lines(out_of_order)}
    return TerminalCase(instruction, files, [f"sort {source} > {target}"], {target: lines(words)})


def first_lines(draw: Draw) -> TerminalCase:
    """Ask for the first few lines of a file to be saved in another."""
    source = draw.name()
    target = draw.name(".txt")
    words = draw.words(12, 14)
    count = draw.randint(2, 7)
    instruction = draw.phrase(
        f"Save the first {count} lines of {source} to {target}.",
        f"Take the top {count} lines from {source} and write them to {target}.",
        f"Create {target} holding only the first {count} lines of {source}.",
    )
    files = draw.distractors() | {source: lines(words)}
    return TerminalCase(
        instruction, files, [f"head -n {count} {source} > {target}"], {target: lines(words[:count])}
    )


def last_lines(draw: Draw) -> TerminalCase:
    """Ask for the last few lines of a file to be saved in another."""
    source = draw.name()
    target = draw.name(".txt")
    words = draw.words(12, 14)
    count = draw.randint(2, 7)
    instruction = draw.phrase(
        f"Save the last {count} lines of {source} to {target}.",
        f"Take the bottom {count} lines from {source} and write them to {target}.",
        f"Create {target} holding only the last {count} lines of {source}.",
    )
    files = draw.distractors() | {source: lines(words)}
    return TerminalCase(
        instruction, files, [f"tail -n {count} {source} > {target}"], {target: lines(words[-count:])}
    )


def filter_lines(draw: Draw) -> TerminalCase:
    """Ask for a log's lines of one level to be saved in a new file."""
    source = draw.name(".log")
    target = draw.name(".txt")
    level, *others = draw.sample(("ERROR", "WARN", "INFO", "DEBUG"), 4)
    levels = draw.sample([level, level, *others, draw.choice((level, *others))], 6)
    log = [f"{line_level} {draw.word()}" for line_level in levels]
    instruction = draw.phrase(
        f"Save the lines of {source} that contain {level} to {target}.",
        f"Search for {level} in {source} and write the matching lines to {target}.",
        f"Collect every {level} line from {source} in a new file, {target}.",
    )
    matching = lines([line for line in log if level in line])
    files = draw.distractors() | {source: lines(log)}
    return TerminalCase(instruction, files, [f"grep {level} {source} > {target}"], {target: matching})


def count_lines(draw: Draw) -> TerminalCase:
    """Ask for the number of a file's lines to be saved in another file."""
    source = draw.name()
    target = draw.name(".txt")
    words = draw.words(4, 30)
    instruction = draw.phrase(
        f"Count the lines of {source} and write only the number to {target}.",
        f"How many lines does {source} have? Put just that number in {target}.",
        f"Save the line count of {source}, and nothing else, in {target}.",
    )
    files = draw.distractors() | {source: lines([f"{word} {draw.word()}" for word in words])}
    return TerminalCase(instruction, files, [f"wc -l < {source} > {target}"], {target: f"{len(words)}\n"})


def join_files(draw: Draw) -> TerminalCase:
    """Ask for two files to be concatenated into a third."""
    first, second, target = (draw.name(".txt") for _ in range(3))
    texts = {first: draw.text(), second: draw.text()}
    instruction = draw.phrase(
        f"Concatenate {first} and {second} into {target}.",
        f"Join {first} and {second}, in that order, in a new file named {target}.",
        f"Write the contents of {first} followed by {second} to {target}.",
    )
    turns = [f"cat {first} {second} > {target}"]
    return TerminalCase(instruction, draw.distractors() | texts, turns, {target: "".join(texts.values())})


def replace_word(draw: Draw) -> TerminalCase:
    """Ask for every occurrence of a word in a file to be replaced. One line has the word twice."""
    name = draw.name()
    old = draw.word()
    new = draw.word()
    text = lines([f"1 {old}", f"2 {draw.randint(10, 99)}", f"3 {old} {old}"])
    instruction = draw.phrase(
        f"Replace every {old} with {new} in {name}.",
        f"In {name}, change each occurrence of {old} to {new}.",
        f"Edit {name} so that the word {old} becomes {new} everywhere.",
    )
    turns = [f"sed -i 's/{old}/{new}/g' {name}"]
    return TerminalCase(instruction, draw.distractors() | {name: text}, turns, {name: text.replace(old, new)})


def compress_file(draw: Draw) -> TerminalCase:
    """Ask for a file to be replaced by its gzipped form."""
    name = draw.name()
    text = draw.text()
    instruction = draw.phrase(
        f"Compress {name} with gzip, replacing the original.",
        f"Turn {name} into {name}.gz.",
        f"Gzip the file {name} in place to save space.",
    )
    checks = [f"[[ $(gzip -dc {name}.gz) == {quote(text.rstrip())} ]]"]
    changes = {name: None, f"{name}.gz": CustomChecked()}
    return TerminalCase(instruction, draw.distractors() | {name: text}, [f"gzip {name}"], changes, checks)


def extract_archive(draw: Draw) -> TerminalCase:
    """Ask for a tarball to be unpacked. The tarball must stay."""
    name = draw.name(".tar.gz")
    inside = {draw.name(): draw.text() for _ in range(2)}
    instruction = draw.phrase(
        f"Extract the archive {name} here.",
        f"Unpack {name} into the current directory.",
        f"Get the files out of the tarball {name}, and keep the tarball.",
    )
    return TerminalCase(
        instruction, draw.distractors() | {name: tarball(inside)}, [f"tar -xzf {name}"], inside
    )


def git_init(draw: Draw) -> TerminalCase:
    """Ask for a git repository in a new directory."""
    name = draw.word()
    instruction = draw.phrase(
        f"Create a new git repository in a folder named {name}.",
        f"Initialize an empty git repository called {name}.",
        f"Start a git repo in the new directory {name}.",
    )
    checks = [f"[[ $(git -C {name} rev-parse --show-toplevel) == $PWD/{name} ]]"]
    return TerminalCase(
        instruction, draw.distractors(), [f"git init {name}"], {f"{name}/.git": CustomChecked()}, checks
    )


FAMILIES: tuple[Family, ...] = (
    create_file,
    make_directory,
    remove_file,
    remove_directory,
    copy_file,
    rename_file,
    move_into_directory,
    write_text,
    append_text,
    make_executable,
    set_mode,
    make_link,
    sort_lines,
    first_lines,
    last_lines,
    filter_lines,
    count_lines,
    join_files,
    replace_word,
    compress_file,
    extract_archive,
    git_init,
)
