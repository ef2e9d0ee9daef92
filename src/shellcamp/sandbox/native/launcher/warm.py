"""Warm starts: run a Python package in a fork of init, in place of a new interpreter.

Init is a sandbox's process 1, and descends from the zygote, the process from which all sandboxes are forked.
Importing pydantic takes longer than starting a sandbox, so the zygote imports it once for all its forks.

Only the zygote of the image `host-python` does this. It runs on that image's own files, from the host's side,
and never sees a task. So a fork holds just what a new interpreter in the sandbox would have loaded.
"""

import importlib
import os
import signal
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from . import jobs, kernel, users

_COMMON_MODULES = "base64 collections datetime hashlib inspect json math random re typing uuid"
# pydantic imports much of itself only on first use.
_USE_PYDANTIC = """
from typing import Optional
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
class Row(BaseModel):
    names: list[str] = Field(default_factory=list)
    size: Optional[float] = None
class Table(BaseModel):
    rows: dict[str, Row] = {}
Table.model_validate({"rows": {"a": {}}}).model_dump_json()
TypeAdapter(Table | None).json_schema()
"""
# The zygote empties sys.path and sys.meta_path. These two lists keep what a fork puts back.
_saved_path: list[str] = []
_saved_finders: list[Any] = []


def preload(sandbox_prefix: str) -> None:
    """In the zygote, import the common modules, and point later imports at a sandbox's copy of this Python.

    `sandbox_prefix` is the folder in which a sandbox has this interpreter.
    """
    for name in _COMMON_MODULES.split():
        importlib.import_module(name)
    exec(_USE_PYDANTIC, {"__name__": __name__})
    host_prefix = sys.prefix

    def in_sandbox(path: str) -> str:
        return sandbox_prefix + path.removeprefix(host_prefix) if path.startswith(host_prefix) else path

    loaded = [module for module in sys.modules.values() if module]  # None marks a module that is blocked.
    for module in loaded:
        attributes = vars(module)
        if attributes.get("__file__"):
            attributes["__file__"] = in_sandbox(attributes["__file__"])
        if attributes.get("__path__"):
            attributes["__path__"][:] = map(in_sandbox, attributes["__path__"])
    _saved_path.extend(in_sandbox(folder) for folder in sys.path if folder.startswith(host_prefix))
    _saved_finders.extend(sys.meta_path)
    sys.path_importer_cache.clear()
    sys.executable = in_sandbox(sys.executable)
    sys.prefix = sys.base_prefix = sys.exec_prefix = sys.base_exec_prefix = sandbox_prefix


def run(
    code: dict[str, types.CodeType], argv: list[str], env: dict[str, str], user: str, cwd: list[str]
) -> None:
    """In a confined child of init, run the package `argv[0]`, whose compiled modules are in `code`.

    This does by hand what an exec would do. The process stays hidden from inspection, and `random` reseeds
    itself in a fork.
    """
    jobs.enter_directory(cwd)
    home = users.become(user)
    kernel.close_from(3)
    kernel.hide_process("python3")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update({"HOME": home} | env)
    blocked = [name for name, module in sys.modules.items() if module is None]
    for name in blocked:
        del sys.modules[name]
    sys.argv = argv
    sys.orig_argv = ["python3", "-m", *argv]
    sys.path[:] = _saved_path
    sys.meta_path[:] = [_CompiledImporter(argv[0], code), *_saved_finders]
    importlib.import_module(f"{argv[0]}.__main__")


class _CompiledImporter:
    """A finder and loader of `importlib`, for one package whose modules the owner has compiled."""

    def __init__(self, package: str, code: dict[str, types.CodeType]) -> None:
        self._package = package
        self._code = {f"{package}.{stem}".removesuffix(".__init__"): body for stem, body in code.items()}

    def find_spec(self, name: str, *_: object) -> Any:
        if name not in self._code:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=name == self._package)

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        exec(self._code[module.__name__], vars(module))
