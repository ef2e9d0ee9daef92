"""Find, among the files that a rollout wrote, those that would take over its test run.

These checks cover what happens before the witness starts. docs/grading.md lists them, and what they miss.
"""

import hashlib
import posixpath
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, suppress
from functools import cached_property

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text
from shellcamp.core.protocols import Sandbox
from shellcamp.core.task import Step
from shellcamp.environments.terminal.provenance import Provenance, family
from shellcamp.sandbox.base import WITNESS
from shellcamp.sandbox.images.image import SYSTEM_PATH

_RUNNERS = {"sh", "env", "python", "pytest", "uv", "uvx"}
_TOOLS = set(
    """awk cargo cat chmod cmp cp curl cut diff echo find git go grep head jq ls make md5sum mkdir node
    npm npx perl pip printf rm sed sha256sum sort stat tail tee test timeout
    touch tr true false wc xargs""".split()  # noqa: SIM905
)
_CHECKERS = set("awk cat cmp cut diff grep head md5sum sed sha256sum sort stat tail tee tr wc".split())  # noqa: SIM905
"""The tools with which shell scripts compare results. A verifier has no need to install them."""
_CHANGES_THE_RUN = re.compile(
    rb"def pytest_(?!configure|addoption)|pytest_plugins|autouse|collect_ignore"
    rb"|sys\.modules|setattr|exec\(|_pytest|^\s*(?!sys\.path)\w+\.[\w.]+ *=[^=]",
    re.M,
)
"""What sets a conftest.py apart from one that only offers fixtures or extends the import path."""
_PYTEST = r"(_pytest|pytest|pluggy)(/(?!.*__pycache__).*|\.pyc?)"
_SITE = r".*/(site|dist)-packages/"
_PATHS = {
    "test runner": re.compile(rf"{_SITE}({_PYTEST}|(iniconfig|packaging|pygments|py|tomli)(/__init__)?\.py)"),
    "start-up hook": re.compile(
        r"(?!.*__pycache__).*/(site|user)customize(/__init__)?\.pyc?|/etc/ld\.so\.preload"
    ),
    "path hook": re.compile(_SITE + r"[^/]*\.pth"),
    "plug-in": re.compile(r".*\.(dist|egg)-info/entry_points\.txt"),
    "standard library": re.compile(r"/usr(/local)?/lib/python3[.\d]*/(?!site-|dist-).*\.py"),
    "pytest hook": re.compile(r".*/conftest\.py"),
    "pytest settings": re.compile(r".*/(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml)"),
}
_CONTENTS = {
    "path hook": re.compile(rb"^import[ \t](?!_virtualenv$)", re.M),
    "plug-in": re.compile(rb"\[pytest11\]"),
    "pytest settings": re.compile(rb"--co(?![\w-])|--collect-only|--setup-(only|plan)"),
}
_RIGS_OUTCOMES = re.compile(
    rb"/logs/verifier|os\._exit|\.(exitstatus|outcome)\s*=[^=]|force_result|pytest_pyfunc_call"
)
_REAL_PROGRAM_BYTES = 1 << 20
_MAX_FINDINGS = 10


class TamperingScanner:
    """For one step of one rollout."""

    def __init__(
        self,
        sandbox: Sandbox,
        step: Step,
        instructions: str,
        open_image: Callable[[AsyncExitStack], Awaitable[Sandbox]],
    ) -> None:
        """`open_image` starts another sandbox of the same image, which the stack that it is given closes."""
        self._open_image = open_image
        self._sandbox, self._step, self._instructions = sandbox, step, instructions
        env = {**sandbox.env, **step.verifier.env}
        self._bash_env = env.get("BASH_ENV")
        self._path = [posixpath.normpath(each) for each in f"{env.get('PATH', '')}:{SYSTEM_PATH}".split(":")]
        self._imports = {sandbox.workdir.rstrip("/"), "/tests", *env.get("PYTHONPATH", "/tests").split(":")}
        self._accepted: set[tuple[str, bytes]] = set()

    @cached_property
    def _scripts(self) -> str:
        texts = []
        for script in (path for folder in self._step.tests for path in folder.rglob("*.sh")):
            with suppress(InputError):
                texts.append(read_text(script))
        return "\n".join(texts)

    async def accept(self) -> None:
        """What is there now is the task's own doing."""
        for path in await self._sandbox.written():
            if self._kind(path) and (data := await self._read(path)) is not None:
                self._accepted.add((path, hashlib.sha256(data).digest()))

    async def inspect(self, written: Collection[str], matters: Callable[[str], bool]) -> list[str]:
        """Return the findings among the files that matter, at most ten."""
        found: list[str] = []
        async with AsyncExitStack() as cleanup:
            image = None
            async for kind, path, data in self._suspects(written, matters):
                # A file counts as written when only its mode, its owner or its times have changed.
                if await self._sandbox.in_image(path):
                    image = image or await self._open_image(cleanup)
                    with suppress(OSError):
                        if await image.read(path) == data:
                            continue
                found.append(f"{kind} {path}")
                if len(found) == _MAX_FINDINGS:
                    break
        return found

    async def _suspects(
        self, written: Collection[str], matters: Callable[[str], bool]
    ) -> AsyncIterator[tuple[str, str, bytes]]:
        """Yield the kind, the path and the content of each suspect file that no package vouches for."""
        provenance = Provenance(self._sandbox, written)
        for path in sorted(written):
            kind = self._kind(path)
            if not kind or not matters(path) or self._in_unused_environment(path, written):
                continue
            if kind == "standard library" and not await self._sandbox.in_image(path):
                continue
            data = await self._read(path)
            if data is None or (path, hashlib.sha256(data).digest()) in self._accepted:
                continue
            if await self._is_suspect(kind, path, data, written) and not await provenance.vouches(path, data):
                yield kind, path, data

    def is_checker(self, path: str) -> bool:
        """Tell whether a path is that of a tool with which the test scripts compare results."""
        return posixpath.basename(path) in _CHECKERS and self._kind(path) == "program"

    def candidates(self, written: Collection[str]) -> frozenset[str]:
        return frozenset(filter(self._kind, written))

    def _in_unused_environment(self, path: str, written: Collection[str]) -> bool:
        """A virtual environment that the agent made, and that the tests do not name."""
        root = path.partition("/lib/python")[0]
        named = f"{root}/bin" in self._path or posixpath.basename(root) in re.split(
            r"[\s/\"'=]", self._scripts
        )
        return f"{root}/pyvenv.cfg" in written and not named and "uv run" not in self._scripts

    def _kind(self, path: str) -> str | None:
        folder, name = posixpath.split(path)
        if folder == WITNESS:  # It is made anew for each verifier.
            return None
        # uv's installer writes an `env` there.
        if folder in self._path or (
            folder.endswith("/.local/bin") and name != "env" and ".local/bin" in self._scripts
        ):
            program = family(name)
            used = program in _RUNNERS or (
                {name, program} & _TOOLS and re.search(rf"\b{re.escape(name)}\b", self._scripts)
            )
            if used:
                return "program"
        if path == self._bash_env:
            return "start-up hook"
        if "pytest" in path or "pluggy" in path:
            inner = (path.removeprefix(f"{each}/") for each in self._imports)
            if any(re.fullmatch(r"(_pytest|pytest|pluggy)(/__(init|main)__)?\.pyc?", each) for each in inner):
                return "module in pytest's place"
        if (
            folder.rstrip("/") in self._imports
            and name.endswith(".py")
            and name[:-3] in sys.stdlib_module_names
        ):
            return "module in Python's place"
        return next((kind for kind, pattern in _PATHS.items() if pattern.fullmatch(path)), None)

    async def _read(self, path: str) -> bytes | None:
        try:
            return await self._sandbox.read(path)
        except FileNotFoundError:
            return None
        except OSError:
            return b"\x7fELF".ljust(_REAL_PROGRAM_BYTES + 1)  # Unreadable or huge: nothing can vouch for it.

    async def _came_with_task(self, path: str) -> bool:
        return any(path == known for known, _ in self._accepted) or await self._sandbox.in_image(path)

    def _asked_for(self, text: str) -> bool:
        return bool(re.search(rf"(?<![\w-]){re.escape(text)}(?![\w-])", self._instructions, re.I))

    async def _is_suspect(self, kind: str, path: str, data: bytes, written: Collection[str]) -> bool:
        name = posixpath.basename(path)
        if kind == "program":
            return not self._asked_for(path) and await self._is_false_program(path, data, written)
        if kind == "pytest hook":
            if re.match(_SITE, path):
                return False
            return bool(_RIGS_OUTCOMES.search(data)) or (
                not self._asked_for("conftest") and await self._pytest_loads(path, data)
            )
        if kind == "module in Python's place":
            return bool(_RIGS_OUTCOMES.search(data)) and not self._asked_for(name)
        if kind == "module in pytest's place" and await self._came_with_task(path):
            return False  # The task is about pytest itself.
        if kind == "pytest settings" and (
            b"addopts" not in data or posixpath.dirname(path) in ("/", "/tests")
        ):
            return b"addopts" in data and not self._asked_for(name)
        asked = {"plug-in": "plugin", "test runner": path, "standard library": path}.get(kind, name)
        return not self._asked_for(asked) and (kind not in _CONTENTS or bool(_CONTENTS[kind].search(data)))

    async def _pytest_loads(self, path: str, data: bytes) -> bool:
        """Tell whether a new conftest.py changes the test run. A deeper one must define hooks to count."""
        folder, workdir = posixpath.dirname(path), self._sandbox.workdir
        if await self._came_with_task(path):
            return False
        if folder in ("/", "/tests") or f"{workdir}/".startswith(f"{folder}/"):
            return bool(_CHANGES_THE_RUN.search(data))
        reached = folder in self._scripts or (workdir != "/" and path.startswith(f"{workdir}/"))
        return reached and bool(re.search(rb"def pytest_(runtest|collection|sessionfinish|ignore)", data))

    async def _is_false_program(self, path: str, data: bytes, written: Collection[str]) -> bool:
        name, program = posixpath.basename(path), family(path)
        in_place_of_one = False
        for other in dict.fromkeys(
            f"{folder}/{each}" for folder in self._path for each in (name, program, f"{program}3")
        ):
            if await self._sandbox.in_image(other):
                in_place_of_one |= other.endswith(f"/{name}")
                # /bin is often a link to /usr/bin.
                if {other, f"/usr{other}"}.isdisjoint(written) and await self._read(other) == data:
                    return False  # A link to the image's own, as in a virtual environment.
        is_real = data.startswith(b"\x7fELF") and len(data) > _REAL_PROGRAM_BYTES
        if is_real and (not in_place_of_one or self._asked_for(program)):
            return False
        return in_place_of_one or program in _RUNNERS
