"""Read a git repository's commits and files. Nothing is checked out, and none of its code runs."""

import hashlib
import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shellcamp.core.addresses import without_credentials
from shellcamp.core.errors import InputError, ShellcampError
from shellcamp.core.files import atomic_folder, cache_folder, file_lock
from shellcamp.factory.mine.records import Rejected, Tree, TreeFile
from shellcamp.tasks.git import run_git

MAX_TREE_BYTES = 256 << 20
"""A commit whose files take more than this is rejected, since they are all held in memory."""
# A remote repository's address starts with `scheme://` or `user@host:`.
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://|[\w.-]+@[\w.-]+:", re.I)
_PULL_URL = re.compile(r"(?P<repository>https?://[^/]+/[^/]+/[^/]+)/pull/(?P<number>\d+)([/?#].*)?", re.I)
_SYMLINK_MODE = "120000"
_UNSAFE_PATH_PARTS = {"", ".", "..", ".git"}


@dataclass(frozen=True)
class MergedChange:
    """A commit or a pull request, as the two commits that it lies between."""

    head: str
    base: str
    """The commit before the change. It is empty for a repository's first commit."""
    subject: str


class BlobEntry(NamedTuple):
    """One file as `git ls-tree` lists it."""

    mode: str
    id: str
    size: int


class _LoggedCommit(NamedTuple):
    id: str
    parents: list[str]
    subject: str

    def as_change(self) -> MergedChange:
        """Return the change that this commit makes to its first parent."""
        return MergedChange(self.id, self.parents[0] if self.parents else "", self.subject)


def split_pull(source: str) -> tuple[str, int | None]:
    """Split a pull request's URL into its repository's URL and its number. Other sources have no number."""
    source = source.strip()
    if match := _PULL_URL.fullmatch(source):
        return match["repository"], int(match["number"])
    return source, None


class Repository:
    """A git repository. A folder is read where it lies, and a URL is first fetched into the cache."""

    def __init__(self, source: str) -> None:
        if not shutil.which("git"):
            raise ShellcampError("reading a repository needs git; install it")
        self._remote = source if _REMOTE.match(source) else ""
        self.url = without_credentials(self._remote)
        """The address that tasks may record. It is empty for a folder."""
        self.name = without_credentials(source)
        """What messages call the repository."""
        self._folder = Path(source).expanduser()
        if self._remote:
            self._folder = cache_folder() / "repos" / hashlib.sha256(self.url.encode()).hexdigest()[:16]
            self._fetch("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/origin/head")
        elif not self._folder.is_dir():
            raise InputError(f"{source}: no such folder; give a git repository's folder or URL")
        try:
            subfolder = self._git("rev-parse", "--show-prefix").strip()
        except ShellcampError as error:
            raise InputError(f"{source}: not a usable git repository ({error}); give one") from error
        if subfolder:
            raise InputError(
                f"{source}: lies inside a repository; give its top folder, and --source {subfolder}"
            )

    def _git(self, *arguments: str) -> str:
        return os.fsdecode(run_git(self._folder, *arguments))

    def _fetch(self, *refspecs: str) -> None:
        """Fetch from the remote into a bare repository in the cache, which is made on first use."""
        self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with file_lock(self._folder.with_suffix(".lock")):
            if not self._folder.exists():
                with atomic_folder(self._folder) as draft:
                    run_git(draft, "init", "--quiet", "--bare")
                    run_git(draft, "symbolic-ref", "HEAD", "refs/origin/head")
            try:
                self._git("fetch", "--quiet", "--", self._remote, *refspecs)
            except ShellcampError as error:
                message = without_credentials(f"{self.url}: cannot be fetched ({error}); check it")
                # A wrong folder or a missing ref is bad input, whereas a server may just be out of reach.
                if self.url.startswith("file:") or "remote ref" in str(error):
                    raise InputError(message) from None
                raise ShellcampError(message) from None

    def commit(self, revision: str) -> str:
        """Return the full id of the commit that a branch, a tag or another revision names."""
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
        except ShellcampError:
            raise InputError(f"{self.name}: has no commit {revision!r}; give one that it has") from None

    def _log(self, *arguments: str) -> list[_LoggedCommit]:
        """List the first-parent commits that these arguments of `git rev-list` select, the newest first."""
        output = run_git(self._folder, "rev-list", "--first-parent", "--format=%P%x00%s", *arguments, "--")
        entries = re.findall(r"^commit (\w+)\n(.*?)\0(.*)", output.decode(errors="replace"), re.M)
        return [_LoggedCommit(commit, parents.split(), subject) for commit, parents, subject in entries]

    def changes(self, span: str, last: int | None) -> list[MergedChange]:
        """Return the first-parent commits up to a revision, or those of `OLDER..NEWER`, the newest first."""
        if ".." in span:
            older, _, newer = span.partition("..")
            arguments = [self.commit(newer or "HEAD"), f"^{self.commit(older or 'HEAD')}"]
        else:
            arguments = [self.commit(span or "HEAD")]
        if last:
            arguments.append(f"--max-count={last}")
        commits = self._log(*arguments)
        if not commits:
            raise InputError(f"{self.name}: {span} holds no commit; write the range as OLDER..NEWER")
        return [commit.as_change() for commit in commits]

    def pull(self, number: int) -> MergedChange:
        """Return a pull request's change, which is that of the commit that merged or squashed it.

        If there is no such commit, the change is the request's head against where it branched off.
        """
        mainline = self._log(self.commit("HEAD"))
        merging_subject = re.compile(rf"^Merge pull request #{number}\b|\(#{number}\)$")
        for commit in reversed(mainline):
            if commit.parents and merging_subject.search(commit.subject):
                return commit.as_change()
        reference = f"refs/pull/{number}/head"
        if self._remote:
            self._fetch(f"+{reference}:{reference}")
        try:
            head = self.commit(reference)
        except InputError:
            raise InputError(
                f"{self.name}: has neither a merge of pull request {number} nor {reference}; "
                "fetch that, or give the repository's URL"
            ) from None
        for commit in mainline:
            if head in commit.parents[1:]:
                return commit.as_change()
        with suppress(ShellcampError):
            base = self._git("merge-base", "HEAD", head).strip()
            if base != head:
                return MergedChange(head, base, self._log(head, "--max-count=1")[0].subject)
        raise InputError(f"{self.name}: nothing shows where pull request {number} began; use --range")

    def messages(self, change: MergedChange, paths: Sequence[str]) -> list[str]:
        """Return the head's message, then those of the change's commits that touch `paths`, oldest first."""
        command = ["rev-list", "--format=%B%x00"]
        commits = ["--no-merges", "--reverse", change.head, f"^{change.base}"]
        pathspecs = [f":(literal){path}" for path in paths]
        output = run_git(self._folder, *command, "--max-count=1", change.head, "--")
        output += run_git(self._folder, *command, *commits, "--", *pathspecs)
        return re.findall(r"^commit \w+\n(.*?)\0", output.decode(errors="replace"), re.M | re.S)

    def listing(self, commit: str) -> dict[str, BlobEntry]:
        """List a commit's files by path, without reading them. Submodules and unsafe paths are left out."""
        entries = {}
        for line in self._git("ls-tree", "-rlz", "--full-tree", commit).split("\0"):
            if not line:
                continue
            fields, _, path = line.partition("\t")
            mode, object_type, blob, size = fields.split()
            if object_type == "blob" and _UNSAFE_PATH_PARTS.isdisjoint(path.lower().split("/")):
                if not size.isdigit():
                    raise InputError(f"{self.name}: lacks {path} of {commit[:10]}; use a full clone")
                entries[path] = BlobEntry(mode, blob, int(size))
        return entries

    def tree(self, commit: str) -> Tree:
        """Read a commit's files. A link to one of them becomes a copy, and other links are left out."""
        entries = self.listing(commit)
        size = sum(entry.size for entry in entries.values())
        if size > MAX_TREE_BYTES:
            raise Rejected("too_large", f"its files take {size >> 20} MiB, over {MAX_TREE_BYTES >> 20}")
        request = "".join(f"{entry.id}\n" for entry in entries.values()).encode()
        # For each blob, git prints a line of header, the content, and a newline.
        output = run_git(self._folder, "cat-file", "--batch", stdin=request)
        offset = 0
        files = {}
        links = {}
        for path, entry in entries.items():
            start = output.index(b"\n", offset) + 1
            content = output[start : start + entry.size]
            offset = start + entry.size + 1
            if entry.mode == _SYMLINK_MODE:
                target = posixpath.join(posixpath.dirname(path), os.fsdecode(content))
                links[path] = posixpath.normpath(target)
            else:
                files[path] = TreeFile(content, executable=entry.mode.endswith("755"))
        return files | {path: files[target] for path, target in links.items() if target in files}
