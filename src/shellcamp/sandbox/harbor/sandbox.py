"""One sandbox on any of Harbor's environment types."""

import asyncio
import base64
import errno
import logging
import os
import posixpath
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from shellcamp.core.errors import InputError, SandboxError
from shellcamp.core.records import Result
from shellcamp.core.task import MAIN, Network
from shellcamp.sandbox import archives
from shellcamp.sandbox.base import LOG_FOLDERS, RESET, TEST_SCRIPT, WITNESS, BaseSandbox, SandboxSpec
from shellcamp.sandbox.harbor import worker
from shellcamp.sandbox.harbor.client import FILES, INLINE_BYTES, EnvironmentClient, SandboxDamaged
from shellcamp.sandbox.harbor.process import HarborProcess, program
from shellcamp.sandbox.processes import ProcessInfo, parse_table

logger = logging.getLogger(__name__)
WEAKER_GUARD = "on Harbor, a process that the agent leaves running can read the tests unnoticed"
_NEEDED = "base64 cat dd find grep mkfifo setsid tar"
_LOOK = f"""for each in {_NEEDED}; do type -P $each >/dev/null || {{ echo $each; exit 1; }}; done
printf '%s\\0' "$PWD" "$BASH" "$_path" "$PYTHONPATH" "$BASH_ENV" | base64"""
_FIND_ALL = f"find / -xdev -path {FILES} -prune -o"
_FIND = f"{_FIND_ALL} ! -type d"
# Pipes go in memory where they can, so that a full disk does not silence the shell.
_PREPARE = f"""mkdir -p {FILES} {LOG_FOLDERS} && chmod 1733 {FILES} && chmod 777 {LOG_FOLDERS} || exit
{_FIND} -print0 >{FILES}/image 2>/dev/null; : >{FILES}/began; sleep 0.02
{{ mkdir -p /dev{FILES} && chmod 1733 /dev{FILES} && echo /dev{FILES}; }} 2>/dev/null || echo {FILES}
ls -A /tests 2>/dev/null; :"""
_PROCESSES = (
    r"""for f in /proc/[0-9]*/stat; do l=; read -rd '' l <$f; printf '%s\0' "$l"; done 2>&- | base64"""
)
_ERRNOS = {44: errno.ENOENT, 45: errno.EFBIG}
"""By the exit status of our scripts. tar dies of signal 25 when its archive reaches the limit."""
# A small archive comes with the answer, which saves two round trips.
_PACK = f"""[ -e "$path" ] || exit 44; path=$(readlink -f -- "$path"); ulimit -f {archives.MAX_BYTES >> 10}
name=${{path##*/}}; tar -cf $to -C "${{path%/*}}/" -- "${{name:-.}}" 2>/dev/null
code=$?; ((code < 2)) || {{ rm -f $to; exit $((code == 128 + 25 ? 45 : 1)); }}
(($(wc -c <$to) > 500000)) || {{ base64 <$to; rm $to; }}"""


class HarborSandbox(BaseSandbox):
    notes = (WEAKER_GUARD,)

    def __init__(self, spec: SandboxSpec, plan: Mapping[str, Any], label: str) -> None:
        """`plan` is what Harbor's environment is made from."""
        super().__init__(spec)
        self._plan, self._client = plan, EnvironmentClient(worker.shared(), label)
        self._network = spec.container.network
        self._programs: list[HarborProcess] = []
        self._changed: set[str] = set()
        self._image_tests: IO[bytes] | None = None
        self._graded = False

    async def start(self) -> None:
        link, container = self._client, self._spec.container
        self._cleanup.enter_context(self._image.in_use())
        self._cleanup.push_async_callback(self._delete)
        folder = link.worker.folder / link.name
        try:
            async with asyncio.timeout(container.build_seconds):
                await link.worker.call("environments.start", name=link.name, folder=folder, plan=self._plan)
        except (TimeoutError, SandboxError) as error:
            why = str(error) or f"not up after {container.build_seconds:g} s"
            raise SandboxError(f"{link.label} did not start a sandbox: {why}") from error
        try:
            await self._prepare()
        except OSError as error:
            raise SandboxError(f"the sandbox on {link.label} cannot be prepared: {error}") from error

    async def _prepare(self) -> None:
        lacks, found = await self._client.run(_LOOK, user=None, cwd=None)
        if lacks:
            raise InputError(
                f"the image has no {found.strip()}, which {self._client.label} needs; install it"
            )
        workdir, bash, *values, _ = os.fsdecode(base64.b64decode(found)).split("\0")
        self.workdir = self._spec.container.workdir or workdir
        self._image = self._image.model_copy(update={"bash": bash})
        own = zip(("PATH", "PYTHONPATH", "BASH_ENV"), values, strict=True)
        self.env = self.env | {name: value for name, value in own if value} | self._spec.container.env
        if self._image.entrypoint:
            await self._await_entrypoint()
        answer = await self._must(f"mkdir -p -- {shlex.quote(self.workdir)}\n{_PREPARE}")
        self._pipes, *tests = answer.split()
        if tests:  # Copied now, before the agent can change them.
            self._image_tests = self._cleanup.enter_context(archives.scratch_file())
            await self.get("/tests", self._image_tests)

    async def _delete(self) -> None:
        for each in list(self._streams):
            each.close()
        try:
            await self._client.worker.call("environments.stop", name=self._client.name)
        except SandboxError as error:  # The verdict stands.
            logger.warning(
                "%s may still run on %s; delete it (%s)", self._client.name, self._client.label, error
            )

    async def _must(self, script: str) -> str:
        code, output = await self._client.run(script)
        if code:
            raise OSError(_ERRNOS.get(code, errno.EIO), output.strip() or f"exit status {code}")
        return output

    async def _check_alive(self) -> None:
        if self._client.fault:
            raise self._client.fault

    async def _wreck(self) -> None:
        self._client.given_up = True
        await self._delete()

    async def _launch(
        self, argv: Sequence[str], env: Mapping[str, str], user: str | None, *, anywhere: bool = True
    ) -> HarborProcess:
        await self._check_alive()
        if self._graded:  # The next step's agent must not find the last step's tests.
            self._graded = False
            with suppress(OSError):
                await self._must(RESET)
        finished = [each.folder for each in self._programs if each.exit_code is not None]
        process = HarborProcess(self._client, self._pipes, self, self._wreck, self._streams)
        self._programs = [*(each for each in self._programs if each.exit_code is None), process]
        script = program(argv, {**self._spec.container.env, **env}, self.workdir, anywhere)
        live = list(argv[:2]) != self._bash("")[:2] or not argv[2].startswith(self._bash("")[2])
        process.start(script, user, live=live, finished=finished)
        return process

    async def verify(
        self,
        tests: IO[bytes],
        witness: IO[bytes],
        *,
        timeout: float,
        env: Mapping[str, str],
        user: str | None,
        services: bool = True,
    ) -> tuple[Result, dict[str, bytes]]:
        try:
            await self._must(RESET)
            if self._image_tests:
                await self.put(self._image_tests, "/")
            await self.put(tests, "/tests")
            await self.put(witness, WITNESS)
        except OSError as error:
            return Result(output=str(error), exit_code=126), {}
        self._graded = False
        process = await self._launch(self._bash(TEST_SCRIPT), env, user, anywhere=False)
        result = await self._finish(process, timeout)
        self._graded = True
        return result, await self._read_rewards()

    async def put(self, archive: IO[bytes], folder: str) -> None:
        place = shlex.quote(self._absolute(folder))
        unpack = f"{{ mkdir -p -- {place} && tar -xpf - -C {place}; }}"
        archive.seek(0)
        if len(data := archive.read(INLINE_BYTES)) < INLINE_BYTES * 2 // 3:
            await self._must(f"printf %s {base64.b64encode(data).decode()} | base64 -d | {unpack}")
            return
        path = await self._client.upload(archive)
        try:
            await self._must(f"{unpack} <{path}")
        finally:
            await self._client.run(f"rm -f {path}")

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        packed = f"{FILES}/{os.urandom(8).hex()}"
        try:
            answer = await self._must(f"path={shlex.quote(self._absolute(path))} to={packed}\n{_PACK}")
        except FileNotFoundError:
            raise OSError(errno.ENOENT, "No such file or directory", path) from None
        if answer.strip():
            archive.write(_decoded(answer))
        else:
            await self._client.download(packed, archive)
            await self._client.run(f"rm -f {packed}")
        archive.flush()

    async def written(self) -> Collection[str]:
        """No provider tells, so this goes by the times of change."""
        with suppress(OSError):
            self._changed = await self._newer(_FIND)
        return self._changed

    async def touched(self) -> Collection[str]:
        return await self._newer(_FIND_ALL)

    async def _newer(self, find: str) -> set[str]:
        answer = await self._must(f"{find} -cnewer {FILES}/began -print0 2>/dev/null | base64")
        return set(os.fsdecode(_decoded(answer)).split("\0")) - {""}

    async def in_image(self, path: str) -> bool:
        word = shlex.quote(posixpath.normpath(path))
        try:
            await self._must(
                f"grep -qzxFe {word} {FILES}/image" if path in self._changed else f"[ -e {word} ]"
            )
        except OSError:
            return False
        return True

    async def processes(self) -> Mapping[int, ProcessInfo]:
        return parse_table(_decoded(await self._must(_PROCESSES)).split(b"\0"))

    async def signal(self, pids: Collection[int], name: str) -> None:
        if pids:
            await self._client.run(f"kill -{name} {' '.join(map(str, pids))}")

    async def set_network(self, network: Network) -> None:
        if network != self._network and not self._client.given_up:
            await self._client.call("set_network", network=network.model_dump())
            self._network = network

    async def interact(self, user: str | None) -> int:
        raise InputError(f"{self._client.label} has no terminal to give; use --sandbox native or docker")


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise SandboxDamaged(text[-500:]) from error
