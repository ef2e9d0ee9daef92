"""The slots that hold a folder of files, or an archive of one."""

import posixpath
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from shellcamp.factory.curriculum.case import lines
from shellcamp.factory.curriculum.composed.scene import Phrase, Scene, in_shell, padded
from shellcamp.factory.curriculum.composed.slots.filler import Slot, SlotContext, number_phrase
from shellcamp.factory.curriculum.composed.slots.paths import PathSlot
from shellcamp.factory.curriculum.composed.slots.texts import line_for

_SPEAKS_OF_DEPTH = re.compile(
    r"\b(under|below|beneath|anywhere|recursive|sub-?(folder|dir)|nested|depth|tree\b(?![.}])|throughout)",
    re.I,
)
_UNITS = {
    "k": ("K", "KB", " KB", " kilobytes", "k"),
    "M": ("M", "MB", " MB", "MB", " megabytes", "mb"),
    "G": ("G", "GB", " GB", " gigabytes"),
}


@dataclass
class FolderMember:
    """One file of a folder."""

    stem: str
    extension: str
    subfolder: str = ""
    lines: list[str] = field(default_factory=list)
    size: int = 0
    """The bytes that the file is filled up to, or 0."""

    @property
    def name(self) -> str:
        """The file's name."""
        return f"{self.stem}.{self.extension}"


class NewFolderSlot(PathSlot):
    """A folder that does not exist yet."""

    stems = "folders"

    @cached_property
    def nested(self) -> Phrase:
        """A path one or two levels below the folder."""
        below = [self.scene.fresh("folders") for _ in range(self.scene.randint(1, 2))]
        return self._part_of_name(posixpath.join(self.written, *below))


class DirectorySlot(NewFolderSlot):
    """A folder with a few files of three types, which the request names."""

    nouns = ("folder", "directory", "directory", "dir")
    sizes = (3, 5)
    """The least and the most files."""
    here_chance = 0.0
    """How often the folder is the working folder."""

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        if self.is_searched or (self.here_chance and context.is_saved):
            scene.scanned.append(scene.absolute(self.written))
        self._types = [word.split(":") for word in scene.words("extensions", 3)]
        self._subfolders: list[str] = []
        self._commands: list[tuple[str, list[FolderMember]]] = []
        self.members: list[FolderMember] = []
        self._add(scene.randint(*self.sizes))

    def _draw_path(self) -> str:
        scene = self.scene
        if self.here_chance and not self.context.is_one_of_many:
            if scene.chance(self.here_chance):
                return "."
            if scene.chance(0.06):
                return "~"
        return scene.top_folder() if scene.chance(0.1) else super()._draw_path()

    def _phrase(self) -> Phrase:
        scene = self.scene
        if self.written == ".":
            return Phrase(".", scene.wording("[the current|the current|this|the working] <folder>"), ".")
        if self.written == "~":
            return Phrase("~", scene.wording("[my home <folder>|my home <folder>|the home <folder>|~]"), "~")
        if scene.chance(0.12):
            with_slash = scene.named(f"{self.written}/")
            return Phrase(in_shell(self.written), with_slash, with_slash)
        return super()._phrase()

    def _add(self, count: int) -> list[FolderMember]:
        """Add files, whose types take turns."""
        scene = self.scene
        for index in range(len(self.members), len(self.members) + count):
            member = FolderMember(scene.stem(), self._types[(0, 1, 0, 2, 1)[index % 5]][0])
            member.subfolder = scene.choice(["", *self._subfolders])
            member.lines = [line_for(scene, member.name) for _ in range(scene.randint(1, 2))]
            self.members.append(member)
        return self.members[-count:]

    def _some(self) -> list[FolderMember]:
        """Draw about half of the files."""
        half = len(self.members) // 2
        return self.scene.sample(self.members, self.scene.randint(half, half + 1))

    def _path_of(self, *names: str) -> str:
        return posixpath.join(self.written, *names).removeprefix("./")

    def _paths_of(self, members: Iterable[FolderMember]) -> str:
        return shlex.join(self.scene.absolute(self._path_of(one.subfolder, one.name)) for one in members)

    def finish(self) -> None:
        scene = self.scene
        for folder in ("", *self._subfolders):
            scene.make_folder(self._path_of(folder))
        for member in self.members:
            text = lines(member.lines)
            path = self._path_of(member.subfolder, member.name)
            scene.write(path, padded(text, member.size) if member.size else text)
        # These come before the operation's own commands, and after the names have settled.
        scene.commands += [f"{command} {self._paths_of(members)}" for command, members in self._commands]

    # How a request or a command names the folder.

    @cached_property
    def inside(self) -> Phrase:
        """The words that say where to look, such as "in src". A question may leave "here" unsaid."""
        scene = self.scene
        if self.written == "." and scene.chance(0.5):
            unsaid = () if self.context.changes_files else ("", "")
            return Phrase(".", scene.choice((*unsaid, "here", "in here")))
        return Phrase(
            self.whole.shell, f"{scene.choice(('in', 'in', 'in', 'in', 'inside'))} {self.whole.said}"
        )

    @cached_property
    def arg(self) -> str:
        """The folder as the argument of a command that takes the working folder by default."""
        return "" if self.written == "." else self.whole.shell

    @cached_property
    def prefix(self) -> str:
        """What goes before a pattern to match the folder's files."""
        return "" if self.written == "." else f"{self.written}/"

    # Names.

    def _type(self, index: int) -> Phrase:
        extension = self._types[index][0]
        return Phrase(extension, self.scene.named(f".{extension}"))

    def _kind(self, index: int) -> Phrase:
        extension, *names = self._types[index]
        dotted = self.scene.named(f".{extension}")
        choices = (dotted, dotted, dotted, self.scene.named(f"*.{extension}"), extension, *names, *names)
        return Phrase(extension, self.scene.choice(choices))

    @cached_property
    def ext(self) -> Phrase:
        """The extension of some files, said as ".py"."""
        return self._type(0)

    @cached_property
    def ext2(self) -> Phrase:
        """The extension of some others."""
        return self._type(1)

    @cached_property
    def newext(self) -> Phrase:
        """An extension that no file has."""
        extension = self.scene.choice(("old", "orig", "text", "done", "data", "save"))
        return Phrase(extension, self.scene.named(f".{extension}"))

    @cached_property
    def kind(self) -> Phrase:
        """The same as `ext`, said as in "Python files" or "*.py files"."""
        return self._kind(0)

    @cached_property
    def kind2(self) -> Phrase:
        """The same as `ext2`, said as `kind` is."""
        return self._kind(1)

    @cached_property
    def member(self) -> Phrase:
        """The name of one file."""
        return self._part_of_name(self.members[0].name)

    @cached_property
    def word(self) -> Phrase:
        """A word that some names hold, at the start or further in."""
        word = self.scene.fresh("name_parts")
        for member in self._some():
            member.stem = self.scene.choice((f"{word}_{member.stem}", f"{member.stem}_{word}"))
        return self.scene.literal(word)

    @cached_property
    def start(self) -> Phrase:
        """A word with which some names begin, and that another holds further in."""
        word = self.scene.fresh("name_parts")
        self.scene.choice(self.members).stem += f"_{word}"
        for member in self._some():
            member.stem = f"{word}_{member.stem}"
        return self.scene.literal(word)

    @cached_property
    def cases(self) -> None:
        """Write some names in capitals."""
        for member in self._some():
            member.stem, member.extension = member.stem.upper(), member.extension.upper()

    @cached_property
    def spaces(self) -> None:
        """Put a space into some names."""
        for member in self._some():
            member.stem = f"{self.scene.word('qualifiers')} {member.stem}"

    @cached_property
    def hidden(self) -> None:
        """Add hidden files."""
        for member in self._add(self.scene.randint(2, 7)):
            member.stem = f".{member.stem}"

    # The shape of the folder.

    @cached_property
    def many(self) -> None:
        """Make the number of files vary widely."""
        self._add(self.scene.randint(1, 24))

    @cached_property
    def deep(self) -> None:
        """Spread the files over subfolders."""
        first, second, third = (self.scene.fresh("folders") for _ in range(3))
        self._subfolders += [first, second, f"{first}/{third}"]
        places = [f"{first}/{third}", second, "", first, "", ""]
        for index, member in enumerate(self.members):
            member.subfolder = places[index % len(places)]

    @cached_property
    def sub(self) -> Phrase:
        """The name of a subfolder that has files."""
        _ = self.deep
        return self._part_of_name(self._subfolders[0])

    @cached_property
    def subfolders(self) -> None:
        """Add empty subfolders."""
        for _ in range(self.scene.randint(2, 11)):
            self.scene.make_folder(self._path_of(self.scene.stem("folders")))

    @cached_property
    def links(self) -> None:
        """Add symbolic links to some files."""
        for member in self.scene.sample(self.members, self.scene.randint(2, min(6, len(self.members)))):
            link = in_shell(self._path_of(self.scene.stem("links")))
            self.scene.commands.append(
                f"ln -s {shlex.quote(posixpath.join(member.subfolder, member.name))} {link}"
            )

    @cached_property
    def broken(self) -> None:
        """Add symbolic links that lead nowhere."""
        for _ in range(self.scene.randint(2, 3)):
            link = in_shell(self._path_of(self.scene.stem("links")))
            self.scene.commands.append(f"ln -s {self.scene.stem()}.txt {link}")

    # Contents.

    @cached_property
    def text(self) -> Phrase:
        """A word that some files hold."""
        word = self.scene.fresh("terms")
        for member in self._some():
            member.lines += [f"{word} {line_for(self.scene, '')}" for _ in range(self.scene.randint(1, 3))]
        return self.scene.literal(word)

    @cached_property
    def shouts(self) -> None:
        """Put `text` into some files in another letter case."""
        for member in self._some():
            member.lines.append(f"{line_for(self.scene, '')} {self.text.shell.swapcase()}")

    @cached_property
    def empty(self) -> None:
        """Empty some files."""
        for member in self._some():
            member.lines = []

    @cached_property
    def lengths(self) -> None:
        """Give each file another number of lines."""
        counts = self.scene.sample(range(1, len(self.members) + 9), len(self.members))
        for member, count in zip(self.members, counts, strict=True):
            member.lines = self.scene.words("things", count)

    @cached_property
    def weights(self) -> None:
        """Give each file another size. They differ by whole blocks of the disk."""
        blocks = self.scene.sample(range(1, len(self.members) + 4), len(self.members))
        for member, count in zip(self.members, blocks, strict=True):
            member.size = count * 4096 - self.scene.randint(1, 900)

    # What `stat` shows.

    @cached_property
    def size(self) -> Phrase:
        """A size that some files exceed. Those are sparse, so they take no room."""
        scene = self.scene
        unit = scene.choice("kkMMMMMG")
        number = scene.choice((2, 3) if unit == "G" else (2, 5, 10, 10, 20, 25, 50, 100, 100, 200, 500))
        self._commands.append((f"truncate -s {number - 1}{unit}", self._some()))
        self._commands.append((f"truncate -s {number * 3 // 2}{unit}", self._some()))
        return Phrase(f"{number}{unit}", f"{number}{scene.choice(_UNITS[unit])}")

    def _age(self, limit: int, unit: str) -> None:
        """Make some files clearly older than a limit, and the rest clearly newer."""
        self._commands.append((f"touch -d '{limit // 3} {unit} ago'", self.members))
        self._commands.append((f"touch -d '{limit * 3 // 2 + 2} {unit} ago'", self._some()))

    @cached_property
    def days(self) -> Phrase:
        """A number of days that some files are older than."""
        days = self.scene.choice((2, 3, 5, 7, 7, 10, 14, 15, 20, 30, 30, 45, 60, 90, 180, 365))
        self._age(days, "days")
        return number_phrase(self.scene, days)

    @cached_property
    def period(self) -> Phrase:
        """The same in words, as in "the last week"."""
        said, days = self.scene.choice(
            (("day", 1), ("24 hours", 1), ("week", 7), ("month", 30), ("year", 365))
        )
        self._age(days, "days")
        return Phrase(str(days), said)

    @cached_property
    def minutes(self) -> int:
        """A number of minutes that some files are older than."""
        minutes = self.scene.choice((20, 30, 30, 45, 60, 90, 120))
        self._age(minutes, "minutes")
        return minutes

    @cached_property
    def ages(self) -> None:
        """Give each file another age."""
        days = self.scene.sample(range(1, 99), len(self.members))
        for member, age in zip(self.members, days, strict=True):
            self._commands.append((f"touch -d '{age} days ago'", [member]))

    @cached_property
    def mode(self) -> str:
        """The permissions that some files have."""
        mode = self.scene.choice(("777", "777", "600", "755", "664", "666", "700", "640", "444"))
        self._commands.append((f"chmod {mode}", self._some()))
        return mode

    @cached_property
    def executables(self) -> None:
        """Make some files executable."""
        self._commands.append(("chmod 755", self._some()))

    @cached_property
    def writable(self) -> None:
        """Let everybody write to some files."""
        self._commands.append(("chmod 666", self._some()))

    @cached_property
    def owner(self) -> Phrase:
        """A user who owns some files."""
        name, number = self.scene.fresh("people"), self.scene.randint(2000, 2999)
        self.scene.changes_accounts = True
        self.scene.commands.append(f"echo {name}:x:{number}:0::/:/bin/sh >> /etc/passwd")
        self._commands.append((f"chown {number}", self._some()))
        return self._part_of_name(name)


class DestinationSlot(DirectorySlot):
    """A folder with one file, into which others go."""

    sizes = (1, 1)


class EmptyFolderSlot(DirectorySlot):
    """A folder with nothing in it."""

    sizes = (0, 0)


class FolderSlot(DirectorySlot):
    """A folder whose own files an operation works on. It may be the working folder or the home folder."""

    sizes = (5, 8)
    here_chance = 0.4


class TreeSlot(FolderSlot):
    """A folder that an operation searches.

    It has subfolders only if the request speaks of them. Otherwise "the files in src" could be read in two
    ways, and one right solution would fail.
    """

    is_searched = True
    sizes = (7, 11)
    here_chance = 0.3

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        if "{tree.inside}" in context.request and scene.chance(0.3):
            self.inside = Phrase(self.whole.shell, f"{scene.wording('<under>')} {self.whole.said}")
            _ = self.deep
        elif _SPEAKS_OF_DEPTH.search(context.request):
            _ = self.deep


class TarballSlot(PathSlot):
    """A compressed tar archive of a few files."""

    nouns: tuple[str, ...] = ("archive", "tarball", "file")
    extensions: tuple[str, ...] = (".tar.gz", ".tar.gz", ".tar.gz", ".tgz")
    stems = "archives"
    packer = "tar -czf"

    def __init__(self, scene: Scene, context: SlotContext) -> None:
        super().__init__(scene, context)
        self._names = [self._member_name() for _ in range(scene.randint(2, 4))]

    def _member_name(self) -> str:
        return self.scene.stem() + self.scene.choice((".txt", ".md", ".csv", ".log", ".py"))

    @cached_property
    def member(self) -> Phrase:
        """The name of one file in the archive."""
        return self._part_of_name(self._names[0])

    @cached_property
    def many(self) -> None:
        """Make the number of files vary widely."""
        self._names += [self._member_name() for _ in range(self.scene.randint(0, 16))]

    def finish(self) -> None:
        scene = self.scene
        staging = f"{scene.workdir}/.packing-{scene.fresh('things')}"
        scene.watch(self.written)
        for name in self._names:
            scene.write(f"{staging}/{name}", f"{line_for(scene, name)}\n")
        archive = shlex.quote(scene.absolute(self.written))
        pack = f"{self.packer} {archive} {shlex.join(self._names)}"
        scene.commands.append(f"cd {staging}; {pack}; cd {scene.workdir}; rm -r {staging}")


def archive_type(extension: str, packer: str) -> type[TarballSlot]:
    """Make the type of slot for an archive in another format. `packer` is the command that creates one."""
    attributes = {"extensions": (extension,), "packer": packer, "nouns": ("archive", "file")}
    return type("Archive", (TarballSlot,), attributes)


FOLDER_SLOTS: dict[str, type[Slot]] = {
    "dir": DirectorySlot,
    "dest": DestinationSlot,
    "emptydir": EmptyFolderSlot,
    "newdir": NewFolderSlot,
    "folder": FolderSlot,
    "tree": TreeSlot,
    "tgz": TarballSlot,
    "tar": archive_type(".tar", "tar -cf"),
    "tbz": archive_type(".tar.bz2", "tar -cjf"),
    "txz": archive_type(".tar.xz", "XZ_OPT=-0 tar -cJf"),
    "zip": archive_type(".zip", "zip -q"),
}
"""The slots that hold a folder or an archive, by the name that texts call them."""
