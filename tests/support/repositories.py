"""Small git repositories."""

import subprocess
from pathlib import Path

from tests.support.files import write_files


def git(folder, *words):
    """Run git in a folder, and return its output."""
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *settings, *words], text=True).strip()


def commit(folder, message, files):
    """Write files, commit the whole folder, and return the commit's id. A repository is made if needed."""
    write_files(folder, files)
    if not Path(folder, ".git").exists():
        git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "--allow-empty", "-qm", message)
    return git(folder, "rev-parse", "HEAD")
