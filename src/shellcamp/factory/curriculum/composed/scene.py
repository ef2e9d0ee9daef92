"""The world of one composed task: its folders, files and variables, and the script that creates them.

A scene also makes up the names. They vary widely, so that a model learns to copy them from the request.
"""

import posixpath
import random
import re
import shlex
from typing import NamedTuple

from shellcamp.factory.curriculum.case import quote
from shellcamp.factory.curriculum.composed.catalogue import catalogue, vocabulary
from shellcamp.factory.curriculum.composed.wordings import expand

_SHARED_FOLDERS = re.compile(r"/(tmp|etc|opt|srv|mnt|home|var(/(log|tmp|lib))?|usr(/local)?(/share)?)?")
"""Matches the folders that hold more than the task's own files, and so are not watched as a whole."""
_TOP_FOLDERS = (
    "bin boot dev etc home lib64 lib32 libx32 logs media mnt opt proc root run sbin solution srv sys"
)
_TAKEN_AT_THE_TOP = f"{_TOP_FOLDERS} tests tmp usr var".split()
_QUOTES = {"": 66, "`": 12, "'": 13, '"': 9}
"""The marks that a request puts around names, each with its weight."""


class Phrase(NamedTuple):
    """What fills a slot."""

    shell: str
    """The text for a command."""
    said: str
    """The text for the request, such as "the folder src"."""
    bare: str = ""
    """The text for a place where the request has its own word for the thing, such as "src"."""


class Scene(random.Random):
    """A seeded source of names, and the record of all that a task starts with.

    Paths are given as a request would write them: relative, absolute, or starting with `~`.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._used: set[str] = set()
        self._files: dict[str, str] = {}
        self._folders: set[str] = set()
        self._last_parent: str | None = None
        self.home = f"/home/{self.fresh('people')}"
        self.workdir = self.choice([*vocabulary()["workdirs"], f"/srv/{self.word('projects')}"])
        self.quotes = self.choices(list(_QUOTES), list(_QUOTES.values()))[0]
        self.env = {"HOME": self.home}
        self.commands: list[str] = []
        """The commands that run once the files are written."""
        self.roots = {self.workdir, self.home}
        """The verifier compares all that lies at or below a path which starts with one of these."""
        self.scanned: list[str] = []
        """The folders that the solution searches. No further path is put into them."""
        self.changes_accounts = False
        """Whether the task changes the users and groups in /etc."""

    # Words.

    def chance(self, probability: float) -> bool:
        """Return True with this probability."""
        return self.random() < probability

    def word(self, pool: str) -> str:
        """Draw a word from one list of the vocabulary."""
        return self.choice(vocabulary()[pool])

    def words(self, pool: str, count: int) -> list[str]:
        """Draw up to `count` different words from one list of the vocabulary."""
        words = vocabulary()[pool]
        return self.sample(words, min(count, len(words)))

    def fresh(self, pool: str) -> str:
        """Draw a word that no earlier call has returned."""
        word = self.word(pool)
        for _ in range(8):
            if word not in self._used:
                break
            word = self.word(pool)
        while word in self._used:
            word += str(self.randint(2, 9))
        self._used.add(word)
        return word

    def wording(self, text: str) -> str:
        """Choose among the synonyms and alternatives of a text."""
        return expand(text, self, catalogue().synonyms)

    def stem(self, pool: str = "stems") -> str:
        """Draw a new name for a file or a folder, without an extension."""
        base = self.fresh(pool if self.chance(0.75) else self.choice(("things", "projects", "people")))
        joint = self.choice("__-")
        roll = self.random()
        if roll < 0.55:
            return base
        if roll < 0.70:
            return f"{self.word('qualifiers')}{joint}{base}"
        if roll < 0.80:
            return f"{base}{joint}{self.word('stems')}"
        if roll < 0.90:
            return f"{base}{self.choice(('', '', joint))}{self.choice((1, 2, 3, self.randint(4, 99)))}"
        if roll < 0.94:
            return f"{base}{joint}{self.choice((self.randint(2015, 2025), 'v2', 'old', 'final', 'new'))}"
        return base.capitalize() if roll < 0.97 else f"{self.word('qualifiers')}{base.capitalize()}"

    def date(self) -> str:
        """Draw a day in the past, as YYYY-MM-DD."""
        return f"{self.randint(2018, 2025)}-{self.randint(1, 12):02}-{self.randint(1, 28):02}"

    def address(self) -> str:
        """Draw an IPv4 address."""
        network = self.choice(("10.0", "10.1", "192.168", "172.16"))
        return f"{network}.{self.randint(0, 9)}.{self.randint(2, 250)}"

    def named(self, name: str) -> str:
        """Write a name or a path as this request does, in quotes or not."""
        quotes = self.quotes or (self.choice("\"'") if " " in name else "")
        return f"{quotes}{name}{quotes}"

    def literal(self, text: str) -> Phrase:
        """Make the phrase for a text that is searched for or written. A command quotes it by itself."""
        may_be_bare = re.fullmatch(r"[\w.@-]+", text) and self.chance(0.4)
        quotes = self.quotes or ("" if may_be_bare else self.choice('""\''))
        return Phrase(text, f"{quotes}{text}{quotes}")

    # Paths.

    def absolute(self, path: str) -> str:
        """Resolve a path as the task's shell would."""
        if path == "~" or path.startswith("~/"):
            path = self.home + path[1:]
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def parent(self, usual: str = "") -> str:
        """Draw where a path lies: "" for the working folder, or else a folder with its last slash.

        `usual` is a system folder that suits the path. A second path mostly lies beside the first.
        """
        parent = self._last_parent if self.chance(0.65) else None
        while parent is None or self._is_scanned(parent):
            parent = self._new_parent(usual)
        self._last_parent = parent
        return parent

    def _new_parent(self, usual: str) -> str:
        roll = self.random()
        if roll < 0.56:
            return ""
        if roll < 0.58:
            return "./"
        if roll < 0.67:
            return f"{self.fresh('folders')}/"
        if roll < 0.74:
            return self.choice(("~/", "~/", f"~/{self.fresh('home_folders')}/"))
        if roll < 0.79:
            return "/tmp/"
        if roll < 0.84:
            return f"{self.choice((self.home, self.workdir))}/"
        if roll < 0.92:
            return usual or f"{self.word('system_folders')}/{self.fresh('projects')}/"
        return f"{self.top_folder()}/" + (f"{self.fresh('folders')}/" if self.chance(0.3) else "")

    def top_folder(self) -> str:
        """Draw a folder right below `/`, whose name is not the start of one that systems have."""
        while True:
            name = self.stem("folders")
            if not any(taken.startswith(name) for taken in [*_TAKEN_AT_THE_TOP, self.workdir[1:]]):
                return f"/{name}"

    def _is_scanned(self, parent: str) -> bool:
        return any(f"{self.absolute(parent)}/".startswith(f"{folder}/") for folder in self.scanned)

    def watch(self, path: str) -> None:
        """Have the verifier look at a path, and make sure that its folder exists."""
        root = self.absolute(path)
        self._folders.add(posixpath.dirname(root))
        while not _SHARED_FOLDERS.fullmatch(posixpath.dirname(root)):
            root = posixpath.dirname(root)
        self.roots.add(root)

    def make_folder(self, path: str) -> None:
        """Have the task start with a folder."""
        self.watch(path)
        self._folders.add(self.absolute(path))

    def write(self, path: str, text: str) -> None:
        """Have the task start with a file."""
        self.watch(path)
        self._files[self.absolute(path)] = text

    def setup_script(self) -> str:
        """Write the script that creates the scene. It starts few programs, since each takes time."""
        folders = {self.workdir, self.home, *self._folders}
        lines = [f"umask 022; mkdir -p {shlex.join(sorted(folders))}; cd {self.workdir}"]
        for path, text in self._files.items():
            path = shlex.quote(path.removeprefix(f"{self.workdir}/"))
            text, is_padded, size = text.partition("\0")
            if is_padded:
                lines.append(f"printf '%s\\0%{int(size) - len(text) - 2}s\\n' {quote(text)} > {path}")
            else:
                lines.append(f"printf %s {quote(text)} > {path}")
        return "\n".join([*lines, *self.commands])


def padded(text: str, size: int) -> str:
    """Mark a file's text for `Scene.write` to fill it up to `size` bytes, without a long set-up script."""
    return f"{text}\0{size}"


def in_shell(path: str) -> str:
    """Write a path as one would type it, which is in quotes only if it has a space."""
    if " " not in path:
        return path
    return f'~/"{path[2:]}"' if path.startswith("~/") else f'"{path}"'
