"""Print, as one line of JSON, what the Python that runs this file has of vLLM, NCCL and fla.

`installs.py` hands this file's text to another Python, perhaps on another machine, so it uses only the
standard library. It imports PyTorch only through fla, and fla only if it is given the argument `fla`.
"""

import ctypes
import importlib
import importlib.metadata
import json
import os
import re
import sys

_FLA_MODULES = ("fla.modules.causal_conv1d", "fla.ops.gated_delta_rule")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _library_version(path: str) -> str:
    """Ask an NCCL library for its version, which needs no GPU. The result is empty if it does not load."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    except (OSError, AttributeError):
        return ""
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def _nccl_version(is_server: bool) -> str:
    """Return the version of the NCCL that would be loaded: the user's choice, a wheel's, or the host's."""
    chosen = [os.environ.get("VLLM_NCCL_SO_PATH", "")] if is_server else []
    chosen += [path for path in re.split("[: ]", os.environ.get("LD_PRELOAD", "")) if "libnccl.so" in path]
    # The wheels for different versions of CUDA install the same file, so it counts for more than their names.
    of_wheels = [os.path.join(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path]
    for path in filter(None, chosen + of_wheels):
        if version := _library_version(path):
            return version
    return _version("nvidia-nccl-cu13") or _version("nvidia-nccl-cu12") or _library_version("libnccl.so.2")


def _fla_error() -> str:
    try:
        for module in _FLA_MODULES:
            importlib.import_module(module)
    except Exception as error:  # A mismatch with Triton or CUDA can raise almost anything.
        return f"{type(error).__name__}: {error}"
    return ""


if __name__ == "__main__":
    sys.path[:] = filter(None, sys.path)  # `python -c` adds the working directory, which is no install.
    report = {
        "vllm": _version("vllm"),
        "nccl": _nccl_version("server" in sys.argv),
        "fla": _version("fla-core"),
        "triton": _version("triton"),
    }
    if report["fla"] and "fla" in sys.argv:
        report["fla_error"] = _fla_error()
    print("\n" + json.dumps({"install": report}))
