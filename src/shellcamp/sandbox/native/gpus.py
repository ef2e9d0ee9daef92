"""Pass NVIDIA cards into native sandboxes.

A program needs a card's device files, and the libraries of the very driver that the host's kernel runs. No
image can bring those libraries, so the host's are mounted.
"""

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
"""The folder in which a sandbox has the driver's `bin` and `lib`."""
_DRIVER_LIBRARY = re.compile(r"(?:libcuda|libcudadebugger|libnvcuvid|libnvidia-[\w-]+)\.so\S*")
_LDCONFIG_LINE = re.compile(rf"\s*(?P<name>{_DRIVER_LIBRARY.pattern}) .*64.* => (?P<path>.*)")
"""A line of `ldconfig -p` for a 64-bit library of the driver: `libcuda.so.1 (libc6,x86-64) => /lib/...`."""
_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
_sandboxes_by_device: Counter[str] = Counter()


@dataclass(frozen=True)
class GpuCard:
    """One GPU of the host, with its product name and the path of its device file."""

    name: str
    device: str


def _output_of(program: str, *arguments: str) -> str:
    """Run a program of the host, and return its output, or an empty text if it is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output([find_program(program) or program, *arguments], text=True, timeout=60)
    return ""


@functools.cache
def cards() -> list[GpuCard]:
    """List the host's cards that CUDA_VISIBLE_DEVICES leaves to this program."""
    report = _output_of("nvidia-smi", "--query")

    def values_of(key: str) -> list[str]:
        return re.findall(rf"^ +{key} +: (.*)", report, re.MULTILINE)

    rows = zip(values_of("Product Name"), values_of("GPU UUID"), values_of("Minor Number"), strict=False)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    found = []
    for index, (name, uuid, minor) in enumerate(rows):
        if visible is None or {str(index), uuid} & set(visible.split(",")):
            found.append(GpuCard(name, f"/dev/nvidia{minor}"))
    return found


def has_type(card: GpuCard, types: Sequence[str]) -> bool:
    """Tell whether a card is of one of a task's `gpu_types`. If the task names none, any card is.

    Only a type's first word counts, so `A100-80GB` matches every A100.
    """
    if not types:
        return True
    name_words = re.findall(r"\w+", card.name.lower())
    for gpu_type in types:
        first_word = re.search(r"\w+", gpu_type.lower())
        if first_word and first_word[0] in name_words:
            return True
    return False


@functools.cache
def driver_files() -> dict[str, str]:
    """Return the host's paths of the driver's libraries and of nvidia-smi, by their paths in a sandbox."""
    libraries = {}
    for line in _output_of("ldconfig", "-p").splitlines():
        library = _LDCONFIG_LINE.fullmatch(line)
        if library and "/stubs/" not in library["path"]:  # A stub only serves to link programs.
            libraries[library["name"]] = library["path"]
    for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        if folder and Path(folder, "libnvidia-ml.so.1").exists():
            for file in Path(folder).glob("lib*.so*"):
                if _DRIVER_LIBRARY.match(file.name):
                    libraries[file.name] = str(file)
    files = {f"{FOLDER}/lib/{name}": path for name, path in libraries.items() if os.path.exists(path)}
    return files | {f"{FOLDER}/bin/nvidia-smi": find_program("nvidia-smi") or ""}


@contextmanager
def assign(count: int, types: Sequence[str]) -> Iterator[list[GpuCard]]:
    """Choose a sandbox's cards: those of the wanted types first, and among them the least used.

    Sandboxes may share a card, since waiting for a free one could deadlock.
    """
    ranked = sorted(cards(), key=lambda card: (not has_type(card, types), _sandboxes_by_device[card.device]))
    chosen = ranked[:count]
    _sandboxes_by_device.update(card.device for card in chosen)
    try:
        yield chosen
    finally:
        _sandboxes_by_device.subtract(card.device for card in chosen)


def devices(chosen: Sequence[GpuCard]) -> list[str]:
    """List the device files that a sandbox needs in order to use these cards."""
    shared = [device for device in _SHARED_DEVICES if os.path.exists(device)]
    return shared + [card.device for card in chosen]
