"""Python programs that are forked in place of an exec, since importing pydantic costs more than a sandbox.

Only the launcher of the image `host-python` does this. It runs on that image's own files, from the host's
side, and never sees a task. So a fork holds what a new interpreter in the sandbox would have loaded.
"""

import importlib
import os
import signal
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from . import jobs, kernel

_COMMON = "base64 collections datetime hashlib inspect json math random re typing uuid"
# pydantic imports much of itself only on first use.
_EXERCISE = """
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
_path: list[str] = []
_finders: list[Any] = []


def prepare(inside: str) -> None:
    """In the zygote. `inside` is where a sandbox has this interpreter, and where later imports must look."""
    for name in _COMMON.split():
        importlib.import_module(name)
    exec(_EXERCISE, {"__name__": __name__})
    outside = sys.prefix

    def moved(path: str) -> str:
        return inside + path.removeprefix(outside) if path.startswith(outside) else path

    for module in filter(None, list(sys.modules.values())):
        names = vars(module)
        if names.get("__file__"):
            names["__file__"] = moved(names["__file__"])
        if names.get("__path__"):
            names["__path__"][:] = map(moved, names["__path__"])
    _path.extend(moved(each) for each in sys.path if each.startswith(outside))
    _finders.extend(sys.meta_path)
    sys.path_importer_cache.clear()
    sys.executable = moved(sys.executable)
    sys.prefix = sys.base_prefix = sys.exec_prefix = sys.base_exec_prefix = inside


def run(
    code: dict[str, types.CodeType], argv: list[str], env: dict[str, str], user: str, cwd: list[str]
) -> None:
    """In a confined child of init. `code` holds the modules of the package `argv[0]`.

    This does by hand what an exec would. The process stays undumpable, and `random` reseeds itself in a fork.
    """
    home = jobs.settle(user, cwd)
    kernel.close_from(3)
    kernel.hide("python3")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update({"HOME": home} | env)
    for name in [name for name, module in sys.modules.items() if module is None]:
        del sys.modules[name]
    sys.argv, sys.orig_argv = argv, ["python3", "-m", *argv]
    sys.path[:], sys.meta_path[:] = _path, [_Package(argv[0], code), *_finders]
    importlib.import_module(f"{argv[0]}.__main__")


class _Package:
    """Imports from code that the owner has compiled."""

    def __init__(self, name: str, code: dict[str, types.CodeType]) -> None:
        self._name = name
        self._code = {f"{name}.{key}".removesuffix(".__init__"): each for key, each in code.items()}

    def find_spec(self, name: str, *_: object) -> Any:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=name == self._name) if name in self._code else None

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        exec(self._code[module.__name__], vars(module))
