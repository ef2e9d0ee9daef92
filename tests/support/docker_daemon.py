"""A private Docker daemon, for the tests and for benchmarks/trials.py."""

import shutil
import subprocess
from contextlib import contextmanager, nullcontext

from tests.support.files import ROOT
from tests.support.processes import background_process, wait_until


def client_variables(folder):
    """Return the environment variables that point Docker's clients at the daemon of a folder.

    The folder's path must be short, since it holds a socket.
    """
    return {"DOCKER_HOST": f"unix://{folder}/docker.sock", "DOCKER_CONFIG": str(folder)}


@contextmanager
def in_memory(folder):
    """Keep a folder in memory if the host allows it. On a disk, Docker spends most of its time in fsync."""
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True)
    try:
        yield
    finally:
        while not subprocess.run(["umount", "--lazy", folder], capture_output=True).returncode:
            pass  # The daemon mounts the folder on itself once more.


@contextmanager
def private_daemon(program, folder, *, on_disk=False, own_session=False):
    """Run the `dockerd` at the path `program`, with all its files in `folder`. It needs root.

    The caller must have set the folder's `client_variables`. With `own_session`, Ctrl-C reaches only the
    caller, so the daemon is still there to remove its containers.
    """
    argv = [program, "--iptables=false", "--ip-forward=false", "--bridge=none"]
    argv += [f"--{option}={folder}/{option}" for option in ("data-root", "exec-root", "pidfile")]
    host = f"--host={client_variables(folder)['DOCKER_HOST']}"
    argv.append(host)
    if compose := shutil.which("docker-compose", path=f"{ROOT}/build/compose/bin"):
        (folder / "cli-plugins").mkdir()
        (folder / "cli-plugins/docker-compose").symlink_to(compose)
    store = nullcontext() if on_disk else in_memory(folder / "data-root")
    with store, background_process(argv, folder / "log", start_new_session=own_session) as daemon:
        wait_until(
            lambda: daemon.poll() or not subprocess.run(["docker", "info"], capture_output=True).returncode
        )
        assert daemon.poll() is None, (folder / "log").read_text()
        try:
            yield
        finally:  # Containers and bridges would outlive the daemon.
            listed = subprocess.run(["docker", host, "ps", "--all", "--quiet"], capture_output=True)
            subprocess.run(["docker", host, "rm", "--force", *listed.stdout.split()], capture_output=True)
            subprocess.run(["docker", host, "network", "prune", "--force"], capture_output=True)
