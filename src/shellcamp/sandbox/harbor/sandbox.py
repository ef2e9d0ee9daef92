"""One sandbox on any of Harbor's environment types.

Harbor is a framework for agent benchmarks, and an environment type is one of its providers of sandboxes.
Nearly every method runs a shell script through `EnvironmentClient`. A provider's answers are text, so the
scripts print binary data in base64.
"""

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
from shellcamp.sandbox.base import BASH_PREAMBLE, LOG_FOLDERS, RESET, TEST_SCRIPT, BaseSandbox, SandboxSpec
from shellcamp.sandbox.harbor import worker
from shellcamp.sandbox.harbor.client import (
    MAX_SCRIPT_BYTES,
    STAGING_FOLDER,
    EnvironmentClient,
    SandboxDamaged,
)
from shellcamp.sandbox.harbor.process import HarborProcess, program_script
from shellcamp.sandbox.processes import EXIT_CANNOT_RUN, ProcessInfo, parse_process_table

logger = logging.getLogger(__name__)
WEAKER_GUARD = "on Harbor, a process that the agent leaves running can read the tests unnoticed"
"""The note that each rollout on this back end carries."""
_NEEDED_PROGRAMS = "base64 cat dd find grep mkfifo setsid tar"
# This fails with the name of a program that the image lacks, or else prints the image's settings.
_INSPECT_IMAGE = f"""\
for name in {_NEEDED_PROGRAMS}; do type -P $name >/dev/null || {{ echo $name; exit 1; }}; done
printf '%s\\0' "$PWD" "$BASH" "$_path" "$PYTHONPATH" "$BASH_ENV" | base64"""
_FIND_ALL = f"find / -xdev -path {STAGING_FOLDER} -prune -o"
_FIND_FILES = f"{_FIND_ALL} ! -type d"
_IMAGE_FILES = f"{STAGING_FOLDER}/image"
"""A list of the files that the sandbox started with."""
_START_STAMP = f"{STAGING_FOLDER}/began"
"""A file whose time is that of the sandbox's start. All that has changed since then is newer."""
_IN_MEMORY = f"/dev{STAGING_FOLDER}"
# This prints the folder for the programs' pipes, and then the names in /tests. That folder lies in memory if
# possible, so that a full disk does not silence the shell.
_PREPARE = f"""\
mkdir -p {STAGING_FOLDER} {LOG_FOLDERS} && chmod 1733 {STAGING_FOLDER} && chmod 777 {LOG_FOLDERS} || exit
{_FIND_FILES} -print0 >{_IMAGE_FILES} 2>/dev/null; : >{_START_STAMP}; sleep 0.02
{{ mkdir -p {_IN_MEMORY} && chmod 1733 {_IN_MEMORY} && echo {_IN_MEMORY}; }} 2>/dev/null \
|| echo {STAGING_FOLDER}
ls -A /tests 2>/dev/null; :"""
_LIST_PROCESSES = (
    r"""for f in /proc/[0-9]*/stat; do l=; read -rd '' l <$f; printf '%s\0' "$l"; done 2>&- | base64"""
)
# This packs $path into the archive $to. It prints a small archive, which saves two round trips. tar ends with
# 1 if a file changed while it was read, and dies of signal 25 (SIGXFSZ) if the archive reaches the limit.
_PACK = f"""[ -e "$path" ] || exit 44; path=$(readlink -f -- "$path"); ulimit -f {archives.MAX_BYTES >> 10}
name=${{path##*/}}; tar -cf $to -C "${{path%/*}}/" -- "${{name:-.}}" 2>/dev/null
code=$?; ((code < 2)) || {{ rm -f $to; exit $((code == 128 + 25 ? 45 : 1)); }}
(($(wc -c <$to) > 500000)) || {{ base64 <$to; rm $to; }}"""
_ERRNO_OF_EXIT_CODE = {44: errno.ENOENT, 45: errno.EFBIG}
_MAX_INLINE_ARCHIVE_BYTES = MAX_SCRIPT_BYTES * 2 // 3
"""An archive below this size still fits into a script after base64 has made it a third longer."""


class HarborSandbox(BaseSandbox):
    """A `Sandbox` in the Harbor environment that `plan` describes. `label` names the back end in messages.

    `plan` is the dict from `Provider._plan`, with the type, the image, the limits and the networks.
    """

    notes = (WEAKER_GUARD,)

    def __init__(self, spec: SandboxSpec, plan: Mapping[str, Any], label: str) -> None:
        super().__init__(spec)
        self._plan = plan
        self._client = EnvironmentClient(worker.shared(), label)
        self._network = spec.container.network
        self._programs: list[HarborProcess] = []
        """The programs whose folders are still in the sandbox."""
        self._written: set[str] = set()
        self._holds_tests = False
        """Whether the tests of a finished verifier are still in the sandbox."""

    # Starting and ending, and the network.

    async def start(self) -> None:
        client = self._client
        seconds = self._spec.container.build_seconds
        self._cleanup.enter_context(self._image.in_use())
        self._cleanup.push_async_callback(self._delete)
        folder = client.worker.folder / client.name
        try:
            async with asyncio.timeout(seconds):
                await client.worker.call(
                    "environments.start", name=client.name, folder=folder, plan=self._plan
                )
        except (TimeoutError, SandboxError) as error:
            reason = str(error) or f"not up after {seconds:g} s"
            raise SandboxError(f"{client.label} did not start a sandbox: {reason}") from error
        try:
            await self._inspect_image()
            await self._prepare()
        except OSError as error:
            raise SandboxError(f"the sandbox on {client.label} cannot be prepared: {error}") from error

    async def _inspect_image(self) -> None:
        """Ask the running sandbox for its image's directory, bash and variables, which no provider tells."""
        failed, output = await self._client.run(_INSPECT_IMAGE, user=None, cwd=None)
        if failed:
            raise InputError(
                f"the image has no {output.strip()}, which {self._client.label} needs; install it"
            )
        workdir, bash, *values, _ = os.fsdecode(base64.b64decode(output)).split("\0")
        self.workdir = self._spec.container.workdir or workdir
        self._image = self._image.model_copy(update={"bash": bash})
        variables = zip(("PATH", "PYTHONPATH", "BASH_ENV"), values, strict=True)
        image_env = {name: value for name, value in variables if value}
        self.env = self.env | image_env | self._spec.container.env

    async def _prepare(self) -> None:
        """Make the sandbox's folders, and record the files and the tests that it starts with."""
        if self._image.entrypoint:
            await self._await_entrypoint()
        output = await self._check_output(f"mkdir -p -- {shlex.quote(self.workdir)}\n{_PREPARE}")
        self._pipes_folder, *image_tests = output.split()
        if image_tests:
            await self._save_image_tests()

    async def _delete(self) -> None:
        for stream in list(self._streams):
            stream.close()
        client = self._client
        try:
            await client.worker.call("environments.stop", name=client.name)
        except SandboxError as error:  # The rollout's verdict stands all the same.
            logger.warning("%s may still run on %s; delete it (%s)", client.name, client.label, error)

    async def _destroy(self) -> None:
        """Delete the sandbox, because a command in it could not be killed. The agent is to blame."""
        self._client.destroyed = True
        await self._delete()

    async def _check_alive(self) -> None:
        if self._client.fault:
            raise self._client.fault

    async def set_network(self, network: Network) -> None:
        if network != self._network and not self._client.destroyed:
            await self._client.call("set_network", network=network.model_dump())
            self._network = network

    # Running programs.

    async def _check_output(self, script: str) -> str:
        """Run a script of ours as root, and return its output. Raise OSError if it fails."""
        exit_code, output = await self._client.run(script)
        if exit_code:
            reason = output.strip() or f"exit status {exit_code}"
            raise OSError(_ERRNO_OF_EXIT_CODE.get(exit_code, errno.EIO), reason)
        return output

    async def _launch(
        self, argv: Sequence[str], env: Mapping[str, str], user: str | None, *, require_workdir: bool = False
    ) -> HarborProcess:
        await self._check_alive()
        # In a task with several instructions, the agent must not find the previous one's tests.
        if self._holds_tests:
            self._holds_tests = False
            with suppress(OSError):
                await self._check_output(RESET)
        old_folders = [program.folder for program in self._programs if program.exit_code is not None]
        process = HarborProcess(self._client, self._pipes_folder, self, self._destroy, self._streams)
        self._programs = [program for program in self._programs if program.exit_code is None]
        self._programs.append(process)
        variables = {**self._spec.container.env, **env}
        script = program_script(argv, variables, self.workdir, require_workdir=require_workdir)
        # A command of `exec` or `verify` takes no input, and nothing reads its output before it has ended.
        is_plain_command = list(argv[:2]) == [self._image.bash, "-c"] and argv[2].startswith(BASH_PREAMBLE)
        process.start(script, user, interactive=not is_plain_command, old_folders=old_folders)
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
            await self._check_output(RESET)
            await self._put_tests(tests, witness)
        except OSError as error:
            return Result(output=str(error), exit_code=EXIT_CANNOT_RUN), {}
        self._holds_tests = False  # Otherwise `_launch` would remove the new tests.
        process = await self._launch(self._bash_argv(TEST_SCRIPT), env, user, require_workdir=True)
        result = await self._finish(process, timeout)
        self._holds_tests = True
        return result, await self._read_rewards()

    async def interact(self, user: str | None) -> int:
        raise InputError(f"{self._client.label} has no terminal to give; use --sandbox native or docker")

    async def processes(self) -> Mapping[int, ProcessInfo]:
        stats = _decode_base64(await self._check_output(_LIST_PROCESSES))
        return parse_process_table(stats.split(b"\0"))

    async def signal(self, pids: Collection[int], name: str) -> None:
        if pids:
            await self._client.run(f"kill -{name} {' '.join(map(str, pids))}")

    # Files.

    async def put(self, archive: IO[bytes], folder: str) -> None:
        target = shlex.quote(self._absolute(folder))
        unpack = f"{{ mkdir -p -- {target} && tar -xpf - -C {target}; }}"
        archive.seek(0)
        data = archive.read(MAX_SCRIPT_BYTES)
        if len(data) < _MAX_INLINE_ARCHIVE_BYTES:
            await self._check_output(f"printf %s {base64.b64encode(data).decode()} | base64 -d | {unpack}")
            return
        uploaded = await self._client.upload(archive)
        try:
            await self._check_output(f"{unpack} <{uploaded}")
        finally:
            await self._client.run(f"rm -f {uploaded}")

    async def get(self, path: str, archive: IO[bytes], *, service: str = MAIN) -> None:
        packed = f"{STAGING_FOLDER}/{os.urandom(8).hex()}"
        try:
            output = await self._check_output(
                f"path={shlex.quote(self._absolute(path))} to={packed}\n{_PACK}"
            )
        except FileNotFoundError:
            raise OSError(errno.ENOENT, "No such file or directory", path) from None
        if output.strip():
            archive.write(_decode_base64(output))
        else:
            await self._client.download(packed, archive)
            await self._client.run(f"rm -f {packed}")
        archive.flush()

    async def written(self) -> Collection[str]:
        with suppress(OSError):
            self._written = await self._changed_since_start(_FIND_FILES)
        return self._written

    async def touched(self) -> Collection[str]:
        return await self._changed_since_start(_FIND_ALL)

    async def _changed_since_start(self, find: str) -> set[str]:
        """Return the paths of a `find` command whose times show a change, since no provider tracks those."""
        output = await self._check_output(f"{find} -cnewer {_START_STAMP} -print0 2>/dev/null | base64")
        return set(os.fsdecode(_decode_base64(output)).split("\0")) - {""}

    async def in_image(self, path: str) -> bool:
        quoted = shlex.quote(posixpath.normpath(path))
        # A path that has not been written is the image's if it exists.
        test = f"grep -qzxFe {quoted} {_IMAGE_FILES}" if path in self._written else f"[ -e {quoted} ]"
        try:
            await self._check_output(test)
        except OSError:
            return False
        return True


def _decode_base64(output: str) -> bytes:
    """Decode a script's output. If that is no base64, the sandbox's programs no longer work."""
    try:
        return base64.b64decode(output)
    except ValueError as error:
        raise SandboxDamaged(output[-500:]) from error
