"""Files that a task takes out of the agent's sandbox: to keep, and for a separate verifier."""

import posixpath
import shlex
import tarfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from shellcamp.core.errors import VerifierError
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Artifact, Step
from shellcamp.sandbox import archives

ALWAYS = "/logs/artifacts"


class Artifacts:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._taken: list[tuple[Artifact, IO[bytes]]] = []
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
        used = self._step.collect or any(path.startswith(f"{ALWAYS}/") for path in written)
        if used and all(each.source.rstrip("/") != ALWAYS for each in wanted):
            wanted.append(Artifact(source=ALWAYS))
        for artifact in wanted:
            source = posixpath.normpath(posixpath.join(sandbox.workdir, artifact.source))
            try:
                with archives.scratch_file() as raw:
                    await sandbox.get(source, raw, service=artifact.service)
                    archive, unsafe = archives.sift(raw, posixpath.basename(source), artifact.exclude)
            except (OSError, tarfile.TarError, KeyError) as error:
                self.remarks.append(
                    f"artifact {source} was not collected ({getattr(error, 'strerror', None) or error})"
                )
                continue
            self._taken.append((artifact.model_copy(update={"source": source}), archive))
            if unsafe:
                self.remarks.append(f"artifact {source}: left out {', '.join(unsafe[:10])} as unsafe")

    def holds(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{artifact.source}/") for artifact, _ in self._taken)

    async def restore(self, sandbox: Sandbox) -> None:
        """Each goes back to its path, in place of what the image has there."""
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
                renamed, _ = archives.sift(archive, artifact.destination or artifact.source[1:])
                with renamed:
                    archives.unpack(renamed, folder / self._step.name)
            except OSError as error:
                yield f"artifact {artifact.source} was not saved ({error})"

    def close(self) -> None:
        for _, archive in self._taken:
            archive.close()
