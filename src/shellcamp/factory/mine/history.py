"""Read a git repository's commits and files. Nothing is checked out, and nothing of it runs."""

import hashlib
import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.files import atomic_folder, cache_folder, file_lock
from shellcamp.factory.mine.records import Rejected, Tree, TreeFile
from shellcamp.tasks.git import run_git

MAX_TREE_BYTES = 256 << 20
_URL = re.compile(r"[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:", re.I)
_PULL = re.compile(r"(https?://[^/]+/[^/]+/[^/]+)/pull/(\d+)([/?#].*)?", re.I)
_LINK = "120000"


@dataclass(frozen=True)
class MergedChange:
    head: str
    base: str
    """Empty for a first commit."""
    subject: str


def split_pull(source: str) -> tuple[str, int | None]:
    """A pull request's address is its repository's and a number."""
    hit = _PULL.fullmatch(source.strip())
    return (hit[1], int(hit[2])) if hit else (source.strip(), None)


class Repository:
    def __init__(self, source: str) -> None:
        """A folder is read where it lies. A URL is fetched into the cache."""
        if not shutil.which("git"):
            raise ShellcampError("reading a repository needs git; install it")
        self._remote = source if _URL.match(source) else ""
        self.url, self.name = without_credentials(self._remote), without_credentials(source)
        self._folder = Path(source).expanduser()
        if self._remote:
            self._folder = cache_folder() / "repos" / hashlib.sha256(self.url.encode()).hexdigest()[:16]
            self._fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/origin/head")
        elif not self._folder.is_dir():
            raise InputError(f"{source}: no such folder; give a git repository's folder or URL")
        try:
            inside = self._git("rev-parse", "--show-prefix").strip()
        except ShellcampError as error:
            raise InputError(f"{source}: not a usable git repository ({error}); give one") from error
        if inside:
            raise InputError(
                f"{source}: lies inside a repository; give its top folder, and --source {inside}"
            )

    def _git(self, *arguments: str) -> str:
        return os.fsdecode(run_git(self._folder, *arguments))

    def _fetch(self, *refs: str) -> None:
        self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with file_lock(self._folder.with_suffix(".lock")):
            if not self._folder.exists():
                with atomic_folder(self._folder) as draft:
                    run_git(draft, "init", "--quiet", "--bare")
                    run_git(draft, "symbolic-ref", "HEAD", "refs/origin/head")
            try:
                self._git("fetch", "--quiet", "--", self._remote, *refs)
            except ShellcampError as error:
                # A folder that is no repository is bad input. A server may just be out of reach.
                kind = (
                    InputError
                    if self.url.startswith("file:") or "remote ref" in str(error)
                    else ShellcampError
                )
                raise kind(
                    without_credentials(f"{self.url}: cannot be fetched ({error}); check it")
                ) from None

    def commit(self, revision: str) -> str:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
        except ShellcampError:
            raise InputError(f"{self.name}: has no commit {revision!r}; give one that it has") from None

    def _log(self, *arguments: str) -> list[tuple[str, list[str], str]]:
        text = run_git(self._folder, "rev-list", "--first-parent", "--format=%P%x00%s", *arguments, "--")
        found = re.findall(r"^commit (\w+)\n(.*?)\0(.*)", text.decode(errors="replace"), re.M)
        return [(commit, parents.split(), subject) for commit, parents, subject in found]

    def changes(self, span: str, last: int | None) -> list[MergedChange]:
        """The first-parent commits up to a revision, or of `A..B`. The newest is first."""
        start, dots, end = span.partition("..") if ".." in span else ("", "", span)
        words = [self.commit(end or "HEAD"), *([f"^{self.commit(start or 'HEAD')}"] if dots else ())]
        found = self._log(*words, *([f"--max-count={last}"] if last else ()))
        if not found:
            raise InputError(f"{self.name}: {span} holds no commit; write the range as OLDER..NEWER")
        return [MergedChange(commit, "".join(parents[:1]), subject) for commit, parents, subject in found]

    def pull(self, number: int) -> MergedChange:
        """The commit that merged or squashed it. Otherwise its head against where it branched off."""
        line, reference = self._log(self.commit("HEAD")), f"refs/pull/{number}/head"
        said = re.compile(rf"^Merge pull request #{number}\b|\(#{number}\)$")
        for commit, parents, subject in reversed(line):
            if parents and said.search(subject):
                return MergedChange(commit, parents[0], subject)
        if self._remote:
            self._fetch(f"+{reference}:{reference}")
        try:
            head = self.commit(reference)
        except InputError:
            raise InputError(
                f"{self.name}: has neither a merge of pull request {number} nor {reference}; "
                "fetch that, or give the repository's URL"
            ) from None
        for commit, parents, subject in line:
            if head in parents[1:]:
                return MergedChange(commit, parents[0], subject)
        with suppress(ShellcampError):
            if (base := self._git("merge-base", "HEAD", head).strip()) != head:
                return MergedChange(head, base, self._log(head, "--max-count=1")[0][2])
        raise InputError(f"{self.name}: nothing shows where pull request {number} began; use --range")

    def messages(self, change: MergedChange, paths: Sequence[str]) -> list[str]:
        """The head's own, then those of the commits under it that touch `paths`, oldest first."""
        own = ["--max-count=1", change.head, "--"]
        rest = ["--no-merges", "--reverse", change.head, f"^{change.base}", "--"]
        rest += [f":(literal){path}" for path in paths]
        texts = b"".join(
            run_git(self._folder, "rev-list", "--format=%B%x00", *words) for words in (own, rest)
        )
        return re.findall(r"^commit \w+\n(.*?)\0", texts.decode(errors="replace"), re.M | re.S)

    def listing(self, commit: str) -> dict[str, tuple[str, str, int]]:
        """Each file's mode, id and size. Submodules are left out."""
        found = {}
        for entry in filter(None, self._git("ls-tree", "-rlz", "--full-tree", commit).split("\0")):
            facts, _, path = entry.partition("\t")
            mode, kind, blob, size = facts.split()
            if kind == "blob" and not {"", ".", "..", ".git"} & set(path.lower().split("/")):
                if not size.isdigit():
                    raise InputError(f"{self.name}: lacks {path} of {commit[:10]}; use a full clone")
                found[path] = mode, blob, int(size)
        return found

    def tree(self, commit: str) -> Tree:
        """A link to a file of the commit becomes a copy. Other links are left out."""
        listed = self.listing(commit)
        if (size := sum(size for _, _, size in listed.values())) > MAX_TREE_BYTES:
            raise Rejected("too_large", f"its files take {size >> 20} MiB, over {MAX_TREE_BYTES >> 20}")
        asked = "".join(f"{blob}\n" for _, blob, _ in listed.values()).encode()
        data, at, files, links = run_git(self._folder, "cat-file", "--batch", stdin=asked), 0, {}, {}
        for path, (mode, _, size) in listed.items():
            start = data.index(b"\n", at) + 1
            content, at = data[start : start + size], start + size + 1
            if mode == _LINK:
                links[path] = posixpath.normpath(
                    posixpath.join(posixpath.dirname(path), os.fsdecode(content))
                )
            else:
                files[path] = TreeFile(content, mode.endswith("755"))
        return files | {path: files[target] for path, target in links.items() if target in files}
