"""Copy a task's artifacts out of the agent's sandbox, to keep them and for a separate verifier.

An artifact is a file or a folder that the task asks to have collected after the agent's work. A separate
verifier runs the tests in a sandbox of its own, and gets nothing else from the agent's. A step is one
instruction of a task, with its tests.
"""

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
"""The folder whose contents are collected without the task having to name it."""


async def _copy_out(sandbox: Sandbox, artifact: Artifact, source: str) -> tuple[IO[bytes], list[str]]:
    """Copy an artifact out as an archive, and list the unsafe entries that were left out."""
    with archives.scratch_file() as raw:
        try:
            await sandbox.get(source, raw, service=artifact.service)
        except OSError as error:
            if os.fstat(raw.fileno()).st_size >= archives.MAX_BYTES:  # Docker gives no reason.
                raise OSError(errno.EFBIG, "File too large") from error
            raise
        return archives.sanitize(raw, posixpath.basename(source), artifact.exclude)


class CollectedArtifacts:
    """The artifacts of one step, held as archives in temporary files until `close`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._archives: list[tuple[Artifact, IO[bytes]]] = []
        self._missing: list[str] = []
        self.remarks: list[str] = []
        """What went wrong while collecting, for the score's explanation."""

    async def collect(self, sandbox: Sandbox, written: Collection[str]) -> None:
        """Run the step's collect hooks, and copy its artifacts out. `written` lists the agent's files."""
        for hook in self._step.collect:
            result = await sandbox.exec(
                hook.command, timeout=hook.timeout_sec, user=hook.user, service=hook.service
            )
            if result.exit_code:
                self.remarks.append(f"collect `{hook.command}` exited with {result.exit_code}")
        wanted = list(self._step.artifacts)
        may_hold_files = self._step.collect or any(
            path.startswith(f"{ARTIFACTS_FOLDER}/") for path in written
        )
        is_named = any(artifact.source.rstrip("/") == ARTIFACTS_FOLDER for artifact in wanted)
        if may_hold_files and not is_named:
            wanted.append(Artifact(source=ARTIFACTS_FOLDER))
        for artifact in wanted:
            source = posixpath.normpath(posixpath.join(sandbox.workdir, artifact.source))
            try:
                archive, unsafe = await _copy_out(sandbox, artifact, source)
            except (OSError, tarfile.TarError, KeyError) as error:
                self._note_failure(source, error)
                continue
            self._archives.append((artifact.model_copy(update={"source": source}), archive))
            if unsafe:
                self.remarks.append(f"artifact {source}: left out {', '.join(unsafe[:10])} as unsafe")

    def _note_failure(self, source: str, error: Exception) -> None:
        """Record that an artifact was not collected, and raise an error if a separate verifier needs it.

        The verifier's image may have its own file at that path, which must not be graded as the agent's work.
        So if the agent left no such file, `restore` removes it from the verifier's sandbox too.
        """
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
        """Tell whether a path is one of the collected artifacts, or lies below one."""
        return any(f"{path}/".startswith(f"{artifact.source}/") for artifact, _ in self._archives)

    async def restore(self, sandbox: Sandbox) -> None:
        """Put each artifact at its path in a separate verifier's sandbox, in place of what is there."""
        for source in self._missing:
            await sandbox.exec(f"rm -rf -- {shlex.quote(source)}", user="0")
        # A folder comes before the artifacts inside it, whose paths are longer.
        for artifact, archive in sorted(self._archives, key=lambda pair: len(pair[0].source)):
            path = shlex.quote(artifact.source)
            await sandbox.exec(f"shopt -s dotglob; [ -L {path} ] || rm -rf -- {path}/*", user="0")
            try:
                await sandbox.put(archive, posixpath.dirname(artifact.source))
            # The agent may have made it too large. Grading finds out by running the verifier on the task
            # without any agent.
            except OSError as error:
                raise VerifierError(f"cannot give {artifact.source} to the verifier: {error}") from error
            # As in Harbor, whose task format this is, a verifier that is not root may write beside the
            # artifact.
            parent = shlex.quote(posixpath.dirname(artifact.source))
            await sandbox.exec(
                f"if [ -d {path} ]; then chmod 777 {path}; else chmod a+rwx {parent}; fi", user="0"
            )

    def save(self, folder: Path) -> Iterator[str]:
        """Unpack the artifacts into a folder of the host, and yield a message for each that fails.

        Failures are not raised, because the rollout would then lose its verdict.
        """
        for artifact, archive in self._archives:
            try:
                renamed, _ = archives.sanitize(archive, artifact.destination or artifact.source[1:])
                with renamed:
                    archives.unpack(renamed, folder / self._step.name)
            except OSError as error:
                yield f"artifact {artifact.source} was not saved ({error})"

    def close(self) -> None:
        """Free the temporary files."""
        for _, archive in self._archives:
            archive.close()
