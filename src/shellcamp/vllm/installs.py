"""Ask a machine what it has installed: vLLM, NCCL, flash-linear-attention (fla), and how many GPUs.

vLLM usually has a Python of its own, and may lie on another machine. So each question is a short program
that runs there, through `cluster.launcher`. No server is started, and this process does not import torch.

NCCL is NVIDIA's library for sending tensors between GPUs. It refuses to connect two processes whose versions
of it differ in any way, and each PyTorch brings its own.
"""

import json
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from shellcamp.core.children import Child
from shellcamp.core.errors import ShellcampError
from shellcamp.recipe import Recipe
from shellcamp.sandbox.native import gpus
from shellcamp.vllm.launch import ServerRequirements, launches

OLDEST_VLLM = "0.32"
OLDEST_FLA = "0.6.2"
OLDEST_TRITON = "3.7.1"
"""With an older Triton, fla refuses its first backward pass on an H100."""
INSTALL_FLA = "run pip install 'shellcamp[train,gpu]'"
_ANSWER_SECONDS = 300
"""How long a question may take. Importing fla from a cluster's shared disk can take minutes."""
_POLL_SECONDS = 0.01
_OUTPUT_LINES = 200
_NOT_FOUND = "shellcamp: not found"
_START_OF_PROGRAM = f"""program=$(command -v -- "$1") && [ -x "$program" ] || {{ echo {_NOT_FOUND}; exit; }}
head -c 1024 -- "$program" | head -n 2 | tr -d '\\0'"""
"""Bash that prints the first two lines of the program in $1."""
_PYTHON_OF_SCRIPT = re.compile(
    r"""^(?:#! ?(?:/usr/bin/env )?|'''exec' ["']?)(?P<python>(?:/[^"'\n]*/)?python[\d.]*t?)(?=["'\s]|$)""",
    re.MULTILINE,
)
"""The Python in a script's first line, or in its second, where pip and uv put a long path."""


class NoReport(ShellcampError):
    """A machine could not be reached, or a Python on it could not say what it has."""


@dataclass(frozen=True)
class Install:
    """The versions that one Python has. Each is empty if the package is missing, or cannot be seen."""

    vllm: str = ""
    nccl: str = ""
    fla: str = ""
    triton: str = ""
    fla_error: str = ""
    """Why fla cannot be imported, if that was tried."""


@dataclass(frozen=True)
class Machine:
    """This machine, or with a `host` one that `launcher` reaches. Its methods block, and raise NoReport."""

    host: str = ""
    launcher: tuple[str, ...] = ()

    @property
    def where(self) -> str:
        """The words that name the machine in a message."""
        return f"on {self.host}" if self.host else "here"

    def gpu_count(self) -> int:
        """Count the NVIDIA GPUs. The count is 0 also where `nvidia-smi` is missing."""
        if not self.host:
            return len(gpus.cards())
        listing = self._output_of(["bash", "-c", "nvidia-smi --list-gpus || true"])
        return len(re.findall(r"^GPU \d+:", listing, re.MULTILINE))

    def learner_install(self) -> Install:
        """Return what the learner's Python has, which lies at the same path on every machine."""
        return self._install_of(sys.executable)

    def fla_problem(self) -> str:
        """Return why the learner's Python cannot use fla, or "" if it can.

        An import takes seconds and shows little without a GPU, so there only the versions are read.
        """
        install = self._install_of(sys.executable, "fla") if self.gpu_count() else self.learner_install()
        if not install.fla:
            return "is not installed"
        if is_older(install.fla, OLDEST_FLA):
            return f"has version {install.fla}, and must have {OLDEST_FLA} or later"
        if install.triton and is_older(install.triton, OLDEST_TRITON):
            return f"has Triton {install.triton}, and must have {OLDEST_TRITON} or later"
        return f"cannot be imported ({install.fla_error})" if install.fla_error else ""

    def vllm_install(self, command: Sequence[str]) -> Install | None:
        """Return what the Python of a `vllm.command` has, or None if the command would not be found.

        A wrapper, such as one that starts a container, is not run, and so its versions are all empty.
        """
        start = self._output_of(["bash", "-c", _START_OF_PROGRAM, "shellcamp", command[0]])
        if _NOT_FOUND in start:
            return None
        if re.fullmatch(r"python[\d.]*", Path(command[0]).name):
            python = command[0]
        elif script := _PYTHON_OF_SCRIPT.search(start):
            python = script["python"]
        else:
            return Install()
        install = self._install_of(python, "server")
        if install.vllm:
            return install
        imports_vllm = re.match(r"-m vllm\b", " ".join(command[1:]))
        return None if imports_vllm else Install()

    def _install_of(self, python: str, *arguments: str) -> Install:
        program = Path(__file__).with_name("report_install.py").read_text()
        output = self._output_of([python, "-c", program, *arguments])
        for line in output.splitlines():  # A launcher or an import may print other lines.
            if line.startswith('{"install"'):
                return Install(**json.loads(line)["install"])
        raise NoReport(f"{python} {self.where} did not say what it has installed")

    def _output_of(self, argv: Sequence[str]) -> str:
        """Run a program to its end, and return what it printed."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(Child(argv, Path(folder, "log"), host=self.host, launcher=self.launcher)) as child,
        ):
            while child.status is None:
                if time.monotonic() > deadline:
                    raise NoReport(f"{argv[0]} {self.where} gave no answer in {_ANSWER_SECONDS} s")
                time.sleep(_POLL_SECONDS)
            if child.status:
                raise NoReport(f"{argv[0]} {self.where} ended with status {child.status} ({child.tail(1)})")
            return child.tail(_OUTPUT_LINES)


def is_older(version: str, oldest: str) -> bool:
    """Tell whether a version's release comes before `oldest`. One that cannot be read does not."""
    try:
        return Version(version).release < Version(oldest).release
    except InvalidVersion:
        return False


def learner_machines(recipe: Recipe) -> list[Machine]:
    """Return the machine of each of the learner's nodes, beginning with that of its first rank."""
    learner = recipe.learner
    return [Machine(host, recipe.cluster.launcher) for host in learner.hosts or [""] * learner.nodes]


def server_machines(recipe: Recipe) -> list[Machine]:
    """Return the machine of each vLLM server that the recipe would start."""
    if not recipe.vllm or recipe.vllm.urls:
        return []
    # On a CPU the servers are placed alike, and no GPU has to be found for them.
    on_cpu = recipe.model_copy(update={"model": recipe.model.model_copy(update={"device": "cpu"})})
    planned = launches(on_cpu, ServerRequirements(recipe.model.name, context=1))
    return [Machine(launch.host, launch.launcher) for launch in planned]


def could_broadcast(recipe: Recipe) -> bool:
    """Tell whether a recipe sends whole weights from GPUs of the learner's own, as NCCL needs."""
    if not recipe.vllm or recipe.vllm.share_gpu:  # NCCL cannot join two ranks on one GPU.
        return False
    return recipe.model.device != "cpu" and not recipe.learner.lora_rank


@dataclass(frozen=True)
class NcclObstacle:
    """Why the learner may be unable to send its weights to vLLM by NCCL."""

    reason: str
    is_certain: bool
    """Whether both versions were seen to differ. Otherwise one of them could not be seen."""


def compare_nccl(learner: Install, server: Install, machine: Machine) -> NcclObstacle | None:
    """Return what keeps the learner from sending by NCCL to a server on `machine`, if anything does."""
    if not learner.nccl:
        return NcclObstacle("no NCCL was found in the learner's Python", is_certain=False)
    if not server.nccl:
        return NcclObstacle(f"the NCCL of vLLM {machine.where} cannot be seen", is_certain=False)
    if learner.nccl != server.nccl:
        reason = f"the learner has NCCL {learner.nccl}, and vLLM {machine.where} has {server.nccl}"
        return NcclObstacle(reason, is_certain=True)
    return None


def nccl_obstacle(recipe: Recipe) -> NcclObstacle | None:
    """Compare the NCCL of the learner's first rank with that of each server that the recipe would start."""
    machines = list(dict.fromkeys(server_machines(recipe)))
    if not (recipe.vllm and machines):
        return None
    command = recipe.vllm.command
    learner = learner_machines(recipe)[0].learner_install()

    def compare(machine: Machine) -> NcclObstacle | None:
        return compare_nccl(learner, machine.vllm_install(command) or Install(), machine)

    with ThreadPoolExecutor(len(machines)) as threads:
        obstacles = [obstacle for obstacle in threads.map(compare, machines) if obstacle]
    return max(obstacles, key=lambda obstacle: obstacle.is_certain, default=None)
