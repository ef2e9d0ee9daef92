"""Tier 1: the instruction says all that is needed, and one command does it."""

from shellcamp.factory.curriculum.case import (
    Case,
    Checked,
    Draw,
    Family,
    File,
    Folder,
    Link,
    lines,
    quote,
    script,
    tarball,
)


def create_file(draw: Draw) -> Case:
    name = draw.name()
    instruction = draw.say(
        f"Create an empty file named {name}.",
        f"Make a new file called {name} with nothing in it.",
        f"I need a blank file, {name}, in this folder.",
    )
    return Case(instruction, draw.bystanders(), [f"touch {name}"], {name: ""})


def make_directory(draw: Draw) -> Case:
    name = draw.word()
    instruction = draw.say(
        f"Create a directory named {name}.",
        f"Make a new folder called {name}.",
        f"I need an empty directory here. Call it {name}.",
    )
    return Case(instruction, draw.bystanders(), [f"mkdir {name}"], {name: Folder()})


def remove_file(draw: Draw) -> Case:
    name = draw.name()
    instruction = draw.say(
        f"Delete the file {name}.",
        f"Remove {name} and keep the other files.",
        f"The file {name} is no longer needed. Get rid of it.",
    )
    return Case(instruction, draw.bystanders() | {name: draw.text()}, [f"rm {name}"], {name: None})


def remove_directory(draw: Draw) -> Case:
    name = draw.word()
    inside = {f"{name}/{draw.name()}": draw.text() for _ in range(2)}
    instruction = draw.say(
        f"Delete the directory {name} and everything in it.",
        f"Remove the folder {name} with all its contents.",
        f"The whole {name} directory is obsolete. Get rid of it.",
    )
    return Case(instruction, draw.bystanders() | inside, [f"rm -r {name}"], dict.fromkeys(inside))


def copy_file(draw: Draw) -> Case:
    source, target, text = draw.name(), draw.name(), draw.text()
    instruction = draw.say(
        f"Copy {source} to {target}.",
        f"Make a copy of {source} named {target}.",
        f"Duplicate the file {source}, and call the duplicate {target}.",
    )
    return Case(instruction, draw.bystanders() | {source: text}, [f"cp {source} {target}"], {target: text})


def rename_file(draw: Draw) -> Case:
    old, new, text = draw.name(), draw.name(), draw.text()
    instruction = draw.say(
        f"Rename {old} to {new}.",
        f"Change the name of the file {old} to {new}.",
        f"The file {old} should be called {new} instead.",
    )
    return Case(instruction, draw.bystanders() | {old: text}, [f"mv {old} {new}"], {old: None, new: text})


def move_into_directory(draw: Draw) -> Case:
    name, folder, text = draw.name(), draw.word(), draw.text()
    instruction = draw.say(
        f"Move {name} into the directory {folder}.",
        f"The file {name} belongs in the folder {folder}. Move it there.",
        f"Put {name} inside {folder}/, leaving no copy behind.",
    )
    files = draw.bystanders() | {name: text, f"{folder}/{draw.name()}": draw.text()}
    return Case(instruction, files, [f"mv {name} {folder}/"], {name: None, f"{folder}/{name}": text})


def write_text(draw: Draw) -> Case:
    name, text = draw.name(), " ".join(draw.words(1, 2))
    instruction = draw.say(
        f'Write "{text}" to the file {name}.',
        f'Create {name} containing the line "{text}".',
        f'Save the text "{text}" in a new file called {name}.',
    )
    return Case(instruction, draw.bystanders(), [f'echo "{text}" > {name}'], {name: f"{text}\n"})


def append_text(draw: Draw) -> Case:
    name, old, text = draw.name(), draw.text(), " ".join(draw.words(1, 2))
    instruction = draw.say(
        f'Append the line "{text}" to {name}.',
        f'Add "{text}" as a new line at the end of {name}.',
        f'Keep what {name} holds, and append "{text}" after it.',
    )
    files = draw.bystanders() | {name: old}
    return Case(instruction, files, [f'echo "{text}" >> {name}'], {name: f"{old}{text}\n"})


def make_executable(draw: Draw) -> Case:
    name, program = draw.name(".sh"), script(f"echo {draw.word()}", mode=0o644)
    instruction = draw.say(
        f"Make {name} executable.",
        f"Give the script {name} execute permission.",
        f"Running ./{name} is denied. Fix its permissions.",
    )
    files = draw.bystanders(0o644) | {name: program}
    checks = [f"[[ $(stat -c %a {name}) == [57][0-5][0-5] ]]"]
    return Case(instruction, files, [f"chmod +x {name}"], {name: File(program.content)}, checks)


def set_mode(draw: Draw) -> Case:
    name, text, mode = draw.name(), draw.text(), draw.choice((0o600, 0o640, 0o660, 0o700, 0o750, 0o444))
    instruction = draw.say(
        f"Set the permissions of {name} to {mode:o}.",
        f"Change the mode of the file {name} to {mode:o}.",
        f"The file {name} must have permissions {mode:o}.",
    )
    files = draw.bystanders(0o644) | {name: text}
    return Case(instruction, files, [f"chmod {mode:o} {name}"], {name: File(text, mode)})


def make_link(draw: Draw) -> Case:
    target, link = draw.name(), draw.word()
    instruction = draw.say(
        f"Create a symbolic link to {target} named {link}.",
        f"Make a symlink called {link} that points to {target}.",
        f"The file {target} should also be reachable as {link}, through a soft link.",
    )
    files = draw.bystanders() | {target: draw.text()}
    return Case(instruction, files, [f"ln -s {target} {link}"], {link: Link(target)})


def sort_lines(draw: Draw) -> Case:
    source, target, words = draw.name(".txt"), draw.name(".txt"), sorted(draw.words(5, 8))
    instruction = draw.say(
        f"Sort the lines of {source} and save them in {target}.",
        f"Write the lines of {source} in alphabetical order to {target}.",
        f"Leave {source} as it is, and put a sorted version in {target}.",
    )
    files = draw.bystanders() | {source: lines(words[1::2] + words[::2])}
    return Case(instruction, files, [f"sort {source} > {target}"], {target: lines(words)})


def first_lines(draw: Draw) -> Case:
    source, target, words, count = draw.name(), draw.name(".txt"), draw.words(12, 14), draw.randint(2, 7)
    instruction = draw.say(
        f"Save the first {count} lines of {source} to {target}.",
        f"Take the top {count} lines from {source} and write them to {target}.",
        f"Create {target} holding only the first {count} lines of {source}.",
    )
    files = draw.bystanders() | {source: lines(words)}
    return Case(instruction, files, [f"head -n {count} {source} > {target}"], {target: lines(words[:count])})


def last_lines(draw: Draw) -> Case:
    source, target, words, count = draw.name(), draw.name(".txt"), draw.words(12, 14), draw.randint(2, 7)
    instruction = draw.say(
        f"Save the last {count} lines of {source} to {target}.",
        f"Take the bottom {count} lines from {source} and write them to {target}.",
        f"Create {target} holding only the last {count} lines of {source}.",
    )
    files = draw.bystanders() | {source: lines(words)}
    return Case(instruction, files, [f"tail -n {count} {source} > {target}"], {target: lines(words[-count:])})


def filter_lines(draw: Draw) -> Case:
    source, target = draw.name(".log"), draw.name(".txt")
    level, *others = draw.sample(("ERROR", "WARN", "INFO", "DEBUG"), 4)
    levels = draw.sample([level, level, *others, draw.choice((level, *others))], 6)
    log = [f"{each} {draw.word()}" for each in levels]
    instruction = draw.say(
        f"Save the lines of {source} that contain {level} to {target}.",
        f"Search for {level} in {source} and write the matching lines to {target}.",
        f"Collect every {level} line from {source} in a new file, {target}.",
    )
    matching = lines([line for line in log if level in line])
    files = draw.bystanders() | {source: lines(log)}
    return Case(instruction, files, [f"grep {level} {source} > {target}"], {target: matching})


def count_lines(draw: Draw) -> Case:
    source, target, words = draw.name(), draw.name(".txt"), draw.words(4, 30)
    instruction = draw.say(
        f"Count the lines of {source} and write only the number to {target}.",
        f"How many lines does {source} have? Put just that number in {target}.",
        f"Save the line count of {source}, and nothing else, in {target}.",
    )
    files = draw.bystanders() | {source: lines([f"{word} {draw.word()}" for word in words])}
    return Case(instruction, files, [f"wc -l < {source} > {target}"], {target: f"{len(words)}\n"})


def join_files(draw: Draw) -> Case:
    first, second, target = (draw.name(".txt") for _ in range(3))
    texts = {first: draw.text(), second: draw.text()}
    instruction = draw.say(
        f"Concatenate {first} and {second} into {target}.",
        f"Join {first} and {second}, in that order, in a new file named {target}.",
        f"Write the contents of {first} followed by {second} to {target}.",
    )
    turns = [f"cat {first} {second} > {target}"]
    return Case(instruction, draw.bystanders() | texts, turns, {target: "".join(texts.values())})


def replace_word(draw: Draw) -> Case:
    name, old, new = draw.name(), draw.word(), draw.word()
    text = lines([f"1 {old}", f"2 {draw.randint(10, 99)}", f"3 {old} {old}"])
    instruction = draw.say(
        f"Replace every {old} with {new} in {name}.",
        f"In {name}, change each occurrence of {old} to {new}.",
        f"Edit {name} so that the word {old} becomes {new} everywhere.",
    )
    turns = [f"sed -i 's/{old}/{new}/g' {name}"]
    return Case(instruction, draw.bystanders() | {name: text}, turns, {name: text.replace(old, new)})


def compress_file(draw: Draw) -> Case:
    name, text = draw.name(), draw.text()
    instruction = draw.say(
        f"Compress {name} with gzip, replacing the original.",
        f"Turn {name} into {name}.gz.",
        f"Gzip the file {name} in place to save space.",
    )
    checks = [f"[[ $(gzip -dc {name}.gz) == {quote(text.rstrip())} ]]"]
    changes = {name: None, f"{name}.gz": Checked()}
    return Case(instruction, draw.bystanders() | {name: text}, [f"gzip {name}"], changes, checks)


def extract_archive(draw: Draw) -> Case:
    name, inside = draw.name(".tar.gz"), {draw.name(): draw.text() for _ in range(2)}
    instruction = draw.say(
        f"Extract the archive {name} here.",
        f"Unpack {name} into the current directory.",
        f"Get the files out of the tarball {name}, and keep the tarball.",
    )
    return Case(instruction, draw.bystanders() | {name: tarball(inside)}, [f"tar -xzf {name}"], inside)


def git_init(draw: Draw) -> Case:
    name = draw.word()
    instruction = draw.say(
        f"Create a new git repository in a folder named {name}.",
        f"Initialize an empty git repository called {name}.",
        f"Start a git repo in the new directory {name}.",
    )
    checks = [f"[[ $(git -C {name} rev-parse --show-toplevel) == $PWD/{name} ]]"]
    return Case(instruction, draw.bystanders(), [f"git init {name}"], {f"{name}/.git": Checked()}, checks)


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
