"""Pass NVIDIA cards, and the driver's libraries, into native sandboxes."""

import functools
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shellcamp.sandbox.native.host import find_program

FOLDER = "/run/nvidia"
_DRIVER = re.compile(r"\s*((?:libcuda|libcudadebugger|libnvcuvid|libnvidia-[\w-]+)\.so\S*) .*64.* => (.*)")
_users: Counter[str] = Counter()


@dataclass(frozen=True)
class Card:
    name: str
    device: str


def _output(name: str, *arguments: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output([find_program(name) or name, *arguments], text=True, timeout=60)
    return ""


@functools.cache
def cards() -> list[Card]:
    """Those that CUDA_VISIBLE_DEVICES leaves to this program."""
    report = _output("nvidia-smi", "--query")
    columns = (
        re.findall(rf"^ +{key} +: (.*)", report, re.M) for key in ("Product Name", "GPU UUID", "Minor Number")
    )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        Card(name, f"/dev/nvidia{minor}")
        for index, (name, uuid, minor) in enumerate(zip(*columns, strict=False))
        if visible is None or {str(index), uuid} & set(visible.split(","))
    ]


def suits(card: Card, types: Sequence[str]) -> bool:
    words = set(re.findall(r"\w+", card.name.lower()))
    return not types or any(re.findall(r"\w+|$", wanted.lower())[0] in words for wanted in types)


@functools.cache
def driver_files() -> dict[str, str]:
    """Path inside -> path on the host."""
    found = (_DRIVER.fullmatch(line) for line in _output("ldconfig", "-p").splitlines())
    paths = {hit[1]: hit[2] for hit in found if hit and "/stubs/" not in hit[2]}
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        if Path(folder, "libnvidia-ml.so.1").exists():
            paths |= {
                path.name: str(path)
                for path in Path(folder).glob("lib*.so*")
                if _DRIVER.match(f"{path.name} 64 => ")
            }
    files = {f"{FOLDER}/lib/{name}": path for name, path in paths.items() if os.path.exists(path)}
    return files | {f"{FOLDER}/bin/nvidia-smi": find_program("nvidia-smi") or ""}


@contextmanager
def lend(count: int, types: Sequence[str]) -> Iterator[list[Card]]:
    """The least used of the fitting cards. They are shared, since waiting for one could deadlock."""
    chosen = sorted(cards(), key=lambda card: (not suits(card, types), _users[card.device]))[:count]
    _users.update(card.device for card in chosen)
    try:
        yield chosen
    finally:
        _users.subtract(card.device for card in chosen)


def devices(chosen: Sequence[Card]) -> list[str]:
    shared = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
    return [*filter(os.path.exists, shared), *(card.device for card in chosen)]
