"""The variables that give builds and sandboxes a run's package index and proxy."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from shellcamp.recipe import SandboxSettings


def index_variables(settings: SandboxSettings) -> dict[str, str]:
    """Return what points pip and uv at `sandbox.pip_index`, and uv at `sandbox.python_mirror`."""
    variables = {}
    if settings.pip_index:
        variables = {"PIP_INDEX_URL": settings.pip_index, "UV_INDEX_URL": settings.pip_index}
        if (url := urlsplit(settings.pip_index)).scheme == "http":  # pip would ignore it otherwise.
            variables["PIP_TRUSTED_HOST"] = url.netloc.rpartition("@")[2]
    if settings.python_mirror:
        variables["UV_PYTHON_INSTALL_MIRROR"] = settings.python_mirror
    return variables


def proxy_variables(settings: SandboxSettings, neighbours: Iterable[str] = ()) -> dict[str, str]:
    """Return what sends HTTP through `sandbox.proxy`, except to the sandbox itself and its `neighbours`."""
    if not settings.proxy:
        return {}
    direct = ",".join(["localhost", "127.0.0.1", "0.0.0.0", "::1", "sandbox", *neighbours])
    variables = {"http_proxy": settings.proxy, "https_proxy": settings.proxy, "no_proxy": direct}
    return variables | {name.upper(): value for name, value in variables.items()}
