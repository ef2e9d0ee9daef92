"""Work out which files a command acts on, and write the set-up script that makes them.

The script gives the same files in every sandbox, with the same times, since an effect is what differs between
two sandboxes. It is run only in sandboxes.
"""

import posixpath
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from shlex import join, quote

from shellcamp.factory.importing.samples import (
    AWKS,
    FOLDERS,
    GREPS,
    STEMS,
    SampleTexts,
    file_name,
    glob_match,
)
from shellcamp.factory.importing.syntax import CallOption, ParsedCommand, ProgramCall
from shellcamp.factory.importing.trees import FixtureEntry, populate

WORKDIR = "/app"
_HOME = "/root"
_NOT_MADE = ("/dev/", "/proc/", "/sys/", "/logs/", "/tests/", "/solution/")
_READ_FILES = """
    b2sum base32 base64 bzip2 cat cksum cmp column comm csplit cut diff diff3 expand file fmt fold gzip head
    hexdump join md5sum nl od paste pr readlink realpath rev rm sdiff sha1sum sha224sum sha256sum sha384sum
    sha512sum shasum shred sort stat strings sum tac tail truncate tsort unexpand unlink wc xxd xz
""".split()  # noqa: SIM905
"""Programs whose operands all exist."""
_READ_FOLDERS = ("ls", "dir", "vdir", "du", "tree", "cd", "pushd")
_MAKE_OPERANDS = ("mkdir", "touch", "tee", "mkfifo")
_COPY = ("cp", "mv", "ln", "link", "install", "rsync", "uniq", "split", "zip")
"""Programs that read their first operands, and make the last."""
_TAKE_A_SCRIPT = ("sed", "perl", "chmod", "chown", "chgrp", "rename", *GREPS, *AWKS)
"""Programs whose first operand is a pattern, a program, a mode or an owner."""
_TAKE_NO_FILES = ("echo", "printf", "tr", "seq", "basename", "dirname", "expr", "date", "sh", "bash", "yes")
_UNZIP = ("zcat", "gunzip", "zgrep", "zless", "zmore", "zdiff", "zcmp")
_TARBALL = re.compile(r"\.(tar(\.\w+)?|tgz)$")
_LOOKS_LIKE_A_PATH = re.compile(r"[\w~.*/-]*(/[\w.*-]*|\.[A-Za-z]\w*)")
_ACCOUNT = re.compile(r"[a-z_][\w-]*")


class Fixture:
    """The files, folders and users that one command needs."""

    def __init__(self, command: ParsedCommand, rng: random.Random) -> None:
        self._rng = rng
        self._texts = SampleTexts(command, rng)
        self._entries: dict[str, FixtureEntry] = {WORKDIR: FixtureEntry("d")}
        self._accounts: list[str] = []
        self._packed: dict[str, str] = {}
        """For each compressed file or archive, the file or folder that it is made of."""
        self._shows_dates = bool(re.search(r"\b(ls|stat|tar)\b|-printf|-ls\b", command.text))
        self.inputs: list[str] = []
        """The files and folders that the command reads, as it spells them."""
        self.outputs: list[str] = []
        """Those that it makes."""
        for call in command.calls:
            self._add_operands(call, is_first=call is command.calls[0])
        for path in command.redirected("<"):
            self._add_input(path)
        for path in command.redirected(">", ">>", "&>"):
            self._add_output(path)
        for path in command.redirected(">>"):  # Appending must differ from overwriting.
            self._add(path, FixtureEntry())
        for _ in range(rng.randint(1, 3)):
            self._add(file_name(rng), FixtureEntry())

    # What each program does with its operands.

    def _add_operands(self, call: ProgramCall, *, is_first: bool) -> None:
        program = call.program
        operands = [operand.text for operand in call.operands]
        is_recursive = program == "rgrep" or (
            program not in ("sort", "sed", "tail") and call.has("-r", "-R", "--recursive", "--archive")
        )
        if program in _TAKE_A_SCRIPT and not call.has("-e", "-f", "--regexp", "--expression", "--reference"):
            if program in ("chown", "chgrp") and operands:
                self._accounts += re.split("[:.]", operands[0])
            operands = operands[1:]
        for path in call.values("--reference") + (call.values("-f", "--file") if program in GREPS else []):
            self._add_input(path)

        if program == "find":
            self._add_searched(operands or ["."], call.options)
        elif program == "tar":
            self._add_tar(call, operands)
        elif program in _MAKE_OPERANDS:
            for path in operands:
                self._add_output(path, has_parent=not call.has("-p", "--parents"))
        elif program == "rmdir":
            for path in operands:
                self._add(path, FixtureEntry("d"))
        elif program in _COPY:
            self._add_copy(call, operands, is_recursive=is_recursive or program == "rsync")
        elif program in _READ_FOLDERS or (is_recursive and program in GREPS):
            for path in operands or (["."] if is_first else []):
                self._add_input(path, prefers_folder=True)
        elif program not in _TAKE_NO_FILES:
            for path in operands:
                if program in (*_READ_FILES, *_TAKE_A_SCRIPT, *_UNZIP) or _LOOKS_LIKE_A_PATH.fullmatch(path):
                    self._add_input(path, prefers_folder=is_recursive, is_link=program == "readlink")

    def _add_searched(self, roots: Sequence[str], tests: Sequence[CallOption]) -> None:
        for test in tests:
            if test.name in ("-newer", "-anewer", "-samefile") and self._is_usable(test.value):
                self.inputs.append(test.value)
                self._add(test.value, FixtureEntry(date="2021-06-01 00:00"))
        for root in filter(self._is_usable, roots):
            self.inputs.append(root)
            self._add_tree(root if root == "." else glob_match(root, self._rng.choice(FOLDERS)), tests)
        if all(_absolute(root).startswith(f"{WORKDIR}/") for root in roots):
            self._add_tree("elsewhere", tests)  # Searching the whole folder must find too much.

    def _add_copy(self, call: ProgramCall, operands: list[str], *, is_recursive: bool) -> None:
        folders = call.values("-t", "--target-directory")
        if call.program == "zip":
            operands = operands[1:] + operands[:1]
        if not folders and len(operands) > 1:
            *operands, target = operands
            takes_several = len(operands) > 1 or "*" in operands[0] or operands[0] == "{}"
            if call.program != "zip" and (takes_several or _is_folder(target)):
                folders = [target]
            elif call.has("-f", "--force", "-n", "--no-clobber", "-b", "--backup"):
                self._add(target, FixtureEntry())
            self._add_output(target)
        for folder in folders:
            self._add(folder, FixtureEntry("d"))
        for path in operands:
            self._add_input(path, prefers_folder=is_recursive or call.has("-a"))

    def _add_tar(self, call: ProgramCall, operands: Sequence[str]) -> None:
        creates = call.has("-c", "--create")
        for folder in call.values("-C", "--directory"):
            self._add_input(folder, prefers_folder=True)
        for archive in call.values("-f", "--file"):
            if creates:
                self._add_output(archive)
            else:
                self._add_input(archive)
        for path in operands if creates else ():
            self._add_input(path, prefers_folder=True)

    # Adding entries.

    def _is_usable(self, path: str) -> bool:
        """Tell whether a word names a path that can be made."""
        if not path or path.startswith(("-", "+")) or re.search(r"[{}%\n]", path):
            return False
        return not f"{_absolute(path)}/".startswith(_NOT_MADE) and _absolute(path) != "/"

    def _add(self, path: str, entry: FixtureEntry) -> None:
        """Add an entry, unless its path is taken."""
        if self._is_usable(path):
            self._entries.setdefault(_absolute(path), entry)

    def _add_output(self, path: str, *, has_parent: bool = True) -> None:
        if self._is_usable(path):
            self.outputs.append(path)
            if has_parent:
                self._add(posixpath.dirname(path.rstrip("/")), FixtureEntry("d"))

    def _add_input(self, path: str, *, prefers_folder: bool = False, is_link: bool = False) -> None:
        """Add what a command reads. With `prefers_folder`, a name without an extension is a folder's."""
        if not self._is_usable(path) or path in self.outputs:
            return
        self.inputs.append(path)
        folder, name = posixpath.split(path)
        if name == "*" and prefers_folder:
            self._add_tree(glob_match(folder or ".", self._rng.choice(FOLDERS)))
        elif re.search(r"[*?\[]", path):
            for stem in self._rng.sample(STEMS, self._rng.randint(2, 6)):
                self._add_file(glob_match(path, stem), FixtureEntry())
            self._add(posixpath.join(glob_match(folder, "other"), f"{file_name(self._rng)}~"), FixtureEntry())
        elif _is_folder(path) or (prefers_folder and not re.search(r"\w\.\w|file", name)):
            self._add_tree(path)
        else:
            self._add_file(path, FixtureEntry("l" if is_link or "link" in name else "f", content="long"))

    def _add_file(self, path: str, entry: FixtureEntry) -> None:
        """Add a file, which is an archive or is compressed if its name says so."""
        if _TARBALL.search(path):
            source = f"/tmp/.{len(self._packed)}/{self._rng.choice(FOLDERS)}"
            self._add_tree(source)
        elif path.endswith((".gz", ".bz2", ".xz")):
            source = f"/tmp/.{len(self._packed)}/text"
            self._add(source, entry)
        else:
            self._add(path, entry)
            return
        self._add(posixpath.dirname(path), FixtureEntry("d"))
        self._packed[_absolute(path)] = source

    def _add_tree(self, root: str, tests: Sequence[CallOption] = ()) -> None:
        self._add(root, FixtureEntry("d"))
        for path, entry in populate(root.rstrip("/"), tests, self._texts.needles, self._rng).items():
            self._add(path, entry)

    # The script.

    def script(self) -> str:
        """Write the bash script that makes all entries. It leaves the image's own files as they are."""
        parents = {parent for path in self._entries for parent in _parents(path)}
        entries = {path: FixtureEntry("d") for path in sorted(parents)}
        # An entry that has others below it is a folder, whatever it was meant to be.
        entries |= {path: e for path, e in self._entries.items() if e.kind == "d" or path not in parents}
        folders = [path for path, entry in entries.items() if entry.kind == "d"]
        lines = ["set -o noclobber", *self._account_lines(), f"mkdir -p {join(folders)}"]
        for path, entry in entries.items():
            if entry.kind == "l":
                target = f"/tmp/{file_name(self._rng)}"
                lines += [self._write_line(target, entry), f"ln -s {target} {quote(path)}"]
            elif entry.kind == "f":
                lines.append(self._write_line(path, entry))
        lines += self._property_lines(entries)
        lines += self._packing_lines()
        return "\n".join([*lines, "true\n"])

    def _write_line(self, path: str, entry: FixtureEntry) -> str:
        text = self._texts.text(path, is_long=entry.content == "long", has_needles=entry.content != "other")
        return f"printf %s {quote('' if entry.content == 'empty' else text)} > {quote(path)}"

    def _account_lines(self) -> Iterator[str]:
        """Yield the lines that add a user and a group for each name that the command or an entry uses."""
        names = self._accounts + [name for e in self._entries.values() for name in (e.owner, e.group)]
        for number, name in enumerate(filter(_ACCOUNT.fullmatch, dict.fromkeys(names)), 2001):
            user = f"{name}:x:{number}:{number}::/home/{name}:/bin/bash"
            yield f"grep -q ^{name}: /etc/passwd || echo {user} >> /etc/passwd"
            yield f"grep -q ^{name}: /etc/group || echo {name}:x:{number}: >> /etc/group"

    def _property_lines(self, entries: dict[str, FixtureEntry]) -> Iterator[str]:
        """Yield one line for each size, owner, mode and date, which gives it to all entries that have it."""
        usual_date = self._date()
        paths_of: dict[tuple[int, str], list[str]] = defaultdict(list)
        for path, entry in entries.items():
            date = entry.date or (self._date() if self._shows_dates else usual_date)
            commands = [
                f"truncate -s {entry.size}" if entry.size is not None and entry.kind == "f" else "",
                f"chown -h -- {quote(entry.owner)}" if entry.owner else "",
                f"chgrp -h -- {quote(entry.group)}" if entry.group else "",
                f"chmod -- {quote(entry.mode)}" if entry.mode else "",
                f"touch -h -d {quote(date)}",
            ]
            for order, command in enumerate(commands):
                if command:
                    paths_of[order, command].append(path)
        for (_, command), paths in sorted(paths_of.items()):
            yield f"{command} {join(paths)}"

    def _packing_lines(self) -> Iterator[str]:
        for path, source in self._packed.items():
            folder, name = posixpath.split(source)
            if _TARBALL.search(path):
                yield f"tar --sort=name -caf {quote(path)} -C {folder} {name}"
            else:
                compress = {"gz": "gzip -n", "bz2": "bzip2", "xz": "xz"}[path.rpartition(".")[2]]
                yield f"{compress} < {source} > {quote(path)}"
            yield f"rm -r {folder}; touch -d '{self._date()}' {quote(path)} {quote(posixpath.dirname(path))}"

    def _date(self) -> str:
        rng = self._rng
        day = f"{rng.randint(2019, 2023)}-{rng.randint(1, 12):02d}-{rng.randint(1, 28):02d}"
        return f"{day} {rng.randint(7, 19):02d}:{rng.randint(0, 59):02d}"


def _is_folder(path: str) -> bool:
    """Tell whether a path's spelling shows that it is a folder's."""
    name = posixpath.basename(path)
    return name in ("", ".", "..", "~", "tmp", *FOLDERS) or bool(
        re.fullmatch(r"(?i)\w*(dir|folder)\w*", name)
    )


def _absolute(path: str) -> str:
    return posixpath.normpath(posixpath.join(WORKDIR, re.sub(r"^~(?=/|$)", _HOME, path)))


def _parents(path: str) -> Iterator[str]:
    while path.strip("/"):
        path = posixpath.dirname(path)
        yield path
