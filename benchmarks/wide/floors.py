"""The floors: for each case, the same work done in the plainest way, with no checks and no isolation.

    python -m wide.floors NAME SIZE MODEL_URL

A floor runs in the folder in which its command has just run. Where a command decides by itself how much to
do, as an audit does, the floor counts the command's stored runs and makes as many. Only the benchmark's own
tasks are run here, so no sandbox is needed.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from wide.plain_replay import replay
from wide.scripted_model import DRAFT, command_of_turn

INPUT = Path("input")


def start() -> None:
    """Import Typer and define a pydantic model, as any program on those libraries must. Every floor does."""
    import pydantic
    import typer  # noqa: F401

    pydantic.create_model("Row", name=(str, ...))


# Files.


def _files(folder: str | Path) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each file below a folder."""
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            with open(path, "rb") as file:
                yield path, file.read()


def _hashed_files() -> Iterator[tuple[str, bytes]]:
    """Yield the input's files, after hashing each and parsing each task.toml."""
    for path, data in _files(INPUT):
        hashlib.sha256(data).hexdigest()
        if path.endswith("task.toml"):
            tomllib.loads(data.decode())
        yield path, data


def read_tasks() -> None:
    """Read and hash every file, parse each task.toml, and print the tasks' folders."""
    print("\n".join(path for path, _ in _hashed_files() if path.endswith("task.toml")))


def index_wording() -> None:
    """Read the tasks, and count how many instructions hold each word."""
    holders: Counter[str] = Counter()
    for path, data in _hashed_files():
        if path.endswith("instruction.md"):
            holders.update(set(data.decode().lower().split()))


def search_tasks() -> None:
    """Read the tasks, search every file for a word, and split the instructions into words."""
    for path, data in _hashed_files():
        assert b"canary" not in data.lower()
        if path.endswith("instruction.md"):
            set(data.decode().lower().split())


def append_labels() -> None:
    """Read the tasks and their audits, and write each task.toml again."""
    for path, data in _hashed_files():
        if path.endswith(".json"):
            json.loads(data)
        elif path.endswith("task.toml"):
            with open(path, "wb") as file:
                file.write(data)
                os.fsync(file.fileno())


def read_questions() -> list[dict[str, Any]]:
    """Parse and hash each row, and print the ids."""
    rows = []
    for line in (INPUT / "questions.jsonl").read_bytes().splitlines():
        hashlib.sha256(line).hexdigest()
        rows.append(json.loads(line))
    print("\n".join(row["id"] for row in rows))
    return rows


def copy_output() -> None:
    """Copy the files that the command wrote."""
    shutil.copytree("out", "copy")


def read_cache() -> None:
    """Parse the entries of the cache."""
    for _, data in _files("original"):
        json.loads(data)


def read_rollouts() -> None:
    """Parse every rollout."""
    for _, data in _files(INPUT / "rollouts"):
        json.loads(data)


def rewrite_rollouts() -> None:
    """Parse every rollout, and write its messages as a line of one file."""
    with open("rows.jsonl", "w") as rows:
        for _, data in _files(INPUT / "rollouts"):
            print(
                json.dumps([[turn["messages"], turn["reply"]] for turn in json.loads(data)["turns"]]),
                file=rows,
            )


def copy_rollouts() -> None:
    """Parse every rollout, and write it to a file of its own."""
    os.mkdir("copy")
    for path, data in _files(INPUT / "rollouts"):
        Path("copy", os.path.basename(path)).write_text(json.dumps(json.loads(data)))


# Programs. They run on all cores, as the commands' sandboxes do.


def _run_each(scripts: list[list[str]], files: Path) -> None:
    """Run each list of bash scripts in a new copy of the folder `files`."""

    def run(steps: list[str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(files, folder, dirs_exist_ok=True)
            for step in steps:
                script = step.replace("/logs/verifier", folder).replace("/app", folder)
                subprocess.run(["bash", "-c", script], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, scripts))


def _solve(times: int) -> None:
    """Run the solution and the test of the input's first task, in a new folder each time."""
    task = min(INPUT.glob("**/solution")).parent
    steps = [(task / script).read_text() for script in ("solution/solve.sh", "tests/test.sh")]
    _run_each([steps] * times, task / "environment")


def _stored(pattern: str) -> int:
    """Count the runs that the command has stored in files which match the pattern."""
    count = len(list(Path().glob(pattern)))
    assert count, f"nothing matches {pattern}"
    return count


def solve_tasks() -> None:
    """Solve and test once for each task."""
    _solve(SIZE)


def solve_per_rollout() -> None:
    """Solve and test once for each of the command's rollouts."""
    _solve(_stored("out/**/rollouts/**/*.json"))


def solve_per_attempt() -> None:
    """Solve and test once for each run of the command's audits."""
    _solve(_stored("input/.audit/*/attempts/*"))


def check_per_attempt() -> None:
    """Run the scripted model's solution and its check once for each run of the command's audits."""
    steps = [DRAFT["solution"], f'/usr/bin/python3 -c "{DRAFT["check"]}"']
    _run_each([steps] * _stored("out/.audit/*/attempts/*"), min(Path("out").glob("*/environment")))


def test_per_attempt() -> None:
    """Read the repository's history, and run its tests once for each run of the command's audit."""
    subprocess.run(["git", "-C", INPUT, "log", "--patch"], check=True)
    steps = [f"PYTHONPATH=src PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q"]
    _run_each([steps] * _stored("out/.audit/*/attempts/*"), INPUT)


def run_script() -> None:
    """Run the commands of the input's script."""
    subprocess.run(["bash", (INPUT / "script.sh").resolve()], cwd=tempfile.mkdtemp(dir="."), check=False)


def run_script_with_mcp() -> None:
    """Import the library that serves MCP, and run the commands of the input's script."""
    import mcp.server  # noqa: F401

    run_script()


def run_scripts() -> None:
    """Run each of the input's scripts."""
    for script in INPUT.glob("*.sh"):
        subprocess.run(["bash", script], check=True)


def _replay(tasks: list[Path]) -> None:
    from shellcamp.environments.tools.general_agent import tools

    sys.modules["general_agent.tools"] = tools
    assert all(map(replay, tasks))


def replay_tools() -> None:
    """Replay each tool task's gold calls, all in this process."""
    _replay(sorted(INPUT.glob("store*")))


def replay_per_attempt() -> None:
    """Replay a tool task's gold calls once for each run of its audit."""
    _replay([INPUT / attempt.parents[1].name for attempt in INPUT.glob(".audit/*/attempts/*")])


# Models.


def _complete(connection: HTTPConnection, path: str, messages: list[dict[str, Any]]) -> dict[str, Any]:
    connection.request("POST", f"{path}/chat/completions", json.dumps({"messages": messages}).encode())
    return json.loads(connection.getresponse().read())["choices"][0]["message"]


def ask_questions() -> None:
    """Send each question to the chat server, and write the answer to a file."""
    connection = HTTPConnection(urlsplit(MODEL_URL).netloc)
    for row in read_questions():
        reply = _complete(connection, "/answer", [{"role": "user", "content": row["question"]}])
        Path(f"{row['id']}.json").write_text(json.dumps([row, reply]))


def long_episode() -> None:
    """Send the whole conversation in each turn, as the chat API demands, and run the command in one bash."""
    connection = HTTPConnection(urlsplit(MODEL_URL).netloc)
    messages = [{"role": "user", "content": DRAFT["instruction"]}]
    with subprocess.Popen("bash", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        for turn in range(SIZE):
            reply = _complete(connection, f"/turns/{SIZE}", messages)
            print(f"{command_of_turn(turn)}; echo end", file=shell.stdin, flush=True)
            output = "".join(iter(shell.stdout.readline, "end\n"))
            messages += [reply, {"role": "tool", "content": output, "tool_call_id": f"call_{turn}"}]


def train() -> None:
    """Sample, solve, test and learn once for each of the command's rollouts, 16 at a time in transformers."""
    import peft
    import torch
    import transformers

    rollouts = _stored("out/**/rollouts/**/*.json")
    tokenizer = transformers.AutoTokenizer.from_pretrained(INPUT / "model")
    network = transformers.AutoModelForCausalLM.from_pretrained(INPUT / "model")
    network = peft.get_peft_model(network, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.AdamW(network.parameters())
    for _ in range(0, rollouts, 16):
        prompts = tokenizer([DRAFT["instruction"]] * 16, return_tensors="pt")
        ids = network.generate(prompts.input_ids, do_sample=True, max_new_tokens=16)
        network(ids, labels=ids).loss.backward()
        optimizer.step()
    network.save_pretrained("adapter")
    _solve(rollouts)


def copy_weights() -> None:
    """Load the model with transformers, and save it again."""
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(INPUT / "model").save_pretrained("copy")
    transformers.AutoTokenizer.from_pretrained(INPUT / "model").save_pretrained("copy")


if __name__ == "__main__":
    SIZE, MODEL_URL = int(sys.argv[2]), sys.argv[3]
    start()
    globals()[sys.argv[1]]()
