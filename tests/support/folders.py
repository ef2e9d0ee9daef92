"""Make a folder with a shell script, and read back all that it holds."""

import os
import stat
import subprocess
from pathlib import Path


def run_in(folder, script):
    """Run a bash script in a folder, which is made if it is missing. Return the folder."""
    Path(folder).mkdir(exist_ok=True)
    subprocess.run(["bash", "-ec", script], cwd=folder, check=True, umask=0o022)
    return Path(folder)


def contents(folder):
    """Return each entry's mode, with a file's bytes or a link's target, by its relative path."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
            found[str(path.relative_to(folder))] = (stat.filemode(mode), content)
    return found
