"""Files that a task takes out of the agent's sandbox: to keep, and for a separate verifier."""

import errno
import os
import posixpath
import shlex
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from shellcamp.core.errors import SandboxError, VerifierError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Artifact, Step
from shellcamp.sandbox import archives

ARTIFACTS_FOLDER = "/logs/artifacts"


async def _take(sandbox: Sandbox, artifact: Artifact, source: str) -> tuple[IO[bytes], list[str]]:
    """Copy an artifact out as an archive, and list the unsafe entries that were left out."""
    with archives.scratch_file() as raw:
        try:
            await sandbox.get(source, raw, service=artifact.service)
        except OSError as error:
            if os.fstat(raw.fileno()).st_size >= archives.MAX_BYTES:  # Docker gives no reason.
                raise OSError(errno.EFBIG, "File too large") from error
            raise
        return archives.sanitize(raw, posixpath.basename(source), artifact.exclude)


class Artifacts:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._taken: list[tuple[Artifact, IO[bytes]]] = []
        self._missing: list[str] = []
        self.remarks: list[str] = []

    async def collect(self, sandbox: Sandbox, written: Collection[str]) -> None:
        for hook in self._step.collect:
            result = await sandbox.exec(
                hook.command, timeout=hook.timeout_sec, user=hook.user, service=hook.service
            )
            self.remarks += [f"collect `{hook.command}` exited with {result.exit_code}"] * bool(
                result.exit_code
            )
        wanted = list(self._step.artifacts)
        used = self._step.collect or any(path.startswith(f"{ARTIFACTS_FOLDER}/") for path in written)
        if used and all(each.source.rstrip("/") != ARTIFACTS_FOLDER for each in wanted):
            wanted.append(Artifact(source=ARTIFACTS_FOLDER))
        for artifact in wanted:
            source = posixpath.normpath(posixpath.join(sandbox.workdir, artifact.source))
            try:
                archive, unsafe = await _take(sandbox, artifact, source)
            except (OSError, tarfile.TarError, KeyError) as error:
                self._note_failure(source, error)
                continue
            self._taken.append((artifact.model_copy(update={"source": source}), archive))
            if unsafe:
                self.remarks.append(f"artifact {source}: left out {', '.join(unsafe[:10])} as unsafe")

    def _note_failure(self, source: str, error: Exception) -> None:
        """A separate verifier must never grade its image's copy in place of what the agent left."""
        remark = f"artifact {source} was not collected ({getattr(error, 'strerror', None) or error})"
        self.remarks.append(remark)
        if self._step.separate is None:
            return
        code = getattr(error, "errno", None)
        if code == errno.EFBIG:
            raise SandboxError(
                f"artifact {source} is larger than the limit of {archives.MAX_BYTES >> 20} MiB, so it "
                "cannot be graded; have the task name only the files that its verifier needs"
            ) from error
        if code == errno.ENOSPC:
            raise SandboxError(f"{remark}; make room, or set SHELLCAMP_CACHE") from error
        if code not in (errno.ENOENT, errno.ENOTDIR):
            raise VerifierError(remark) from error
        if source != ARTIFACTS_FOLDER:
            self._missing.append(source)

    def holds(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{artifact.source}/") for artifact, _ in self._taken)

    async def restore(self, sandbox: Sandbox) -> None:
        """Each goes back to its path, in place of what the image has there."""
        for source in self._missing:
            await sandbox.exec(f"rm -rf -- {shlex.quote(source)}", user="0")
        for artifact, archive in sorted(self._taken, key=lambda each: len(each[0].source)):
            path = shlex.quote(artifact.source)
            await sandbox.exec(f"shopt -s dotglob; [ -L {path} ] || rm -rf -- {path}/*", user="0")
            try:
                await sandbox.put(archive, posixpath.dirname(artifact.source))
            except OSError as error:  # It may be too large, which the untouched task will show.
                raise VerifierError(f"cannot give {artifact.source} to the verifier: {error}") from error
            # As in Harbor, so that a verifier that is not root can write beside it.
            parent = shlex.quote(posixpath.dirname(artifact.source))
            await sandbox.exec(
                f"if [ -d {path} ]; then chmod 777 {path}; else chmod a+rwx {parent}; fi", user="0"
            )

    def save(self, folder: Path) -> Iterator[str]:
        """Yields what went wrong, which must not cost the rollout its verdict."""
        for artifact, archive in self._taken:
            try:
                renamed, _ = archives.sanitize(archive, artifact.destination or artifact.source[1:])
                with renamed:
                    archives.unpack(renamed, folder / self._step.name)
            except OSError as error:
                yield f"artifact {artifact.source} was not saved ({error})"

    def close(self) -> None:
        for _, archive in self._taken:
            archive.close()
