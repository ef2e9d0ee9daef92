"""The repository's paths, and writers of the files that tests need."""

import json
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/support/programs"


def write_wheel(folder, name, version, files):
    """Write a wheel that installs `files`, which maps each path to its content."""
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(Path(folder, f"{name}-{version}-py3-none-any.whl"), "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)


def write_files(folder, files):
    """Write each text under its relative path, and return the folder. A text of None writes no file."""
    for name, text in files.items():
        if text is not None:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
    return Path(folder)


def write_jsonl(path, *rows):
    """Write each row as a line of JSON, and return the file's path."""
    write_files(".", {path: "".join(json.dumps(row) + "\n" for row in rows)})
    return Path(path)


def write_chat_data(*prompts):
    """Write data.jsonl, with a conversation for each prompt in which the assistant says "ok"."""
    reply = {"role": "assistant", "content": "ok"}
    write_jsonl("data.jsonl", *({"messages": [{"role": "user", "content": text}, reply]} for text in prompts))
