"""Run Python as a made-up ordinary user: `as_user.py 1|0 ARGUMENTS`, with or without spare ids.

Start it as root, in the repository's top folder.
The user exists only in a private mount namespace, so the host is left as it is.
"""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

UID = 61234


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def open_way_to(folder, spare):
    """Python or the repository may lie in root's home, which then gets a stand-in that shows only them."""
    closed = next((each for each in reversed(folder.parents) if not each.stat().st_mode & stat.S_IXOTH), None)
    return closed and (closed, spare / str(closed)[1:], folder)


def main(spare_ids, arguments, home):
    for name, line in {
        "passwd": f"tester:x:{UID}:{UID}::{home}:/bin/bash\n",
        "group": f"tester:x:{UID}:\n",
        "subuid": "tester:700000:65536\n" * spare_ids,
        "subgid": "tester:700000:65536\n" * spare_ids,
    }.items():
        (home / name).write_text(Path("/etc", name).read_text() + line)
        mount("--bind", home / name, f"/etc/{name}")
    mount("-t", "tmpfs", "none", "/dev/net")
    os.mknod("/dev/net/tun", stat.S_IFCHR, os.makedev(10, 200))
    os.chmod("/dev/net/tun", 0o666)  # As udev leaves it.
    needed = {Path(sys.base_prefix).resolve(), Path.cwd()}
    ways = list(filter(None, (open_way_to(folder, home / "ways") for folder in needed)))
    for closed, stand_in, folder in ways:
        (stand_in / folder.relative_to(closed)).mkdir(parents=True)
        mount("--bind", folder, stand_in / folder.relative_to(closed))
    for closed, stand_in in {way[:2] for way in ways}:
        mount("--rbind", stand_in, closed)
    os.chown(home, UID, UID)
    env = {"HOME": str(home), "TMPDIR": str(home), "USER": "tester", "LOGNAME": "tester"}
    env |= {"PATH": "/usr/bin:/bin:/usr/sbin", "HYPOTHESIS_STORAGE_DIRECTORY": str(home / "hypothesis")}
    user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
    os.execvpe("setpriv", [*user, sys.executable, *arguments], os.environ | env)


if __name__ == "__main__":
    if home := os.environ.get("TESTER_HOME"):
        main(int(sys.argv[1]), sys.argv[2:], Path(home))
    with tempfile.TemporaryDirectory() as home:
        sys.exit(
            subprocess.call(["unshare", "--mount", *sys.orig_argv], env=os.environ | {"TESTER_HOME": home})
        )
