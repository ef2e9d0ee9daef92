"""Small git repositories, for tests."""

import subprocess
from pathlib import Path

from shellcamp.factory.mine.records import File


def tree(texts):
    return {name: File(text.encode()) for name, text in texts.items()}


def git(folder, *words):
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *settings, *words], text=True).strip()


def commit(folder, message, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(text.encode())
    if not Path(folder, ".git").exists():
        git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", message)
    return git(folder, "rev-parse", "HEAD")
