"""How soon `shellcamp view` shows 100,000 rollouts, beside reading every file. See docs/evaluation.md."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from shellcamp import Message, Rollout, Score, Turn
from shellcamp.core.records import Key
from shellcamp.store.checkpoints import StageStore
from shellcamp.store.documents import write_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, Manifest, TaskEntry

ATTEMPTS, GROUPS_A_STEP = 8, 8
MISSING_TEXT = "words that no rollout holds"


def turns(chance: random.Random) -> tuple[Turn, ...]:
    """Three, with token ids and log-probs: about 6 kB, as in the recipe `families`."""
    return tuple(
        Turn(
            parent=place - 1 if place else None,
            messages=(Message(role="user", content="total 4\n-rw-r--r-- 1 root root 0 notes.txt\n" * 5),),
            reply=Message(role="assistant", content="```bash\nls -l /app\n```"),
            prompt_ids=tuple(chance.randrange(49152) for _ in range(110)),
            sampled_ids=tuple(chance.randrange(49152) for _ in range(25)),
            logprobs=tuple(-chance.random() for _ in range(25)),
        )
        for place in range(3)
    )


def write_folder(folder: Path, count: int, *, rl: bool) -> Path:
    """Through the store, as a run does. Gives the folder that holds `rollouts`."""
    chance, place = random.Random(0), folder / "rl" if rl else folder
    tasks = {
        f"task-{n:06d}": TaskEntry(family=f"family-{n % 40}", digest=f"{n:064x}", metadata={"level": n % 3})
        for n in range(count // ATTEMPTS)
    }
    manifest = Manifest(kind="run" if rl else "eval", settings={"eval.attempts": ATTEMPTS}, tasks=tasks)
    write_document(folder / MANIFEST, manifest.model_dump())
    store, said = RolloutStore(place / "rollouts"), turns(chance)
    for group, task in enumerate(tasks):
        for attempt in range(ATTEMPTS):
            key, reward = Key(task=task, attempt=attempt, group=group if rl else None), chance.random() < 0.4
            scores = (Score(name="reward", value=reward, explanation="1 test ran"),)
            store.put(Rollout(key=key, turns=said, stop="submitted", scores=scores, reward=reward))
        if rl and group % GROUPS_A_STEP == 0:
            names = ("reward", "error_rate", "truncated_share", "logprob_gap", "entropy", "grad_norm", "lag")
            StageStore(place).log({"step": group // GROUPS_A_STEP + 1} | {n: chance.random() for n in names})
    return place


def read_every_file(place: Path, count: int) -> float:
    """The least that a viewer without an index must do. It is not charged for its start or for a page."""
    started, rewards = time.perf_counter(), []
    for parent, _, names in os.walk(place / "rollouts"):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                rewards.append(json.loads(file.read())["reward"])
    assert len(rewards) == count
    return time.perf_counter() - started


def open_pages(folder: Path, count: int, at: str, *, only_first: bool = False) -> dict[str, float]:
    """In a new process, which has read nothing yet."""
    command = [sys.executable, "-m", "shellcamp", "view", str(folder), "--port=0", "--json"]
    with httpx.Client(timeout=600, trust_env=False) as client:
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:

            def page(address: str, expected: str) -> float:
                asked = time.perf_counter()
                assert expected in client.get(url + address).raise_for_status().text, address
                return time.perf_counter() - asked

            try:
                assert process.stdout
                url = json.loads(process.stdout.readline())["url"]
                seconds = {"start": time.perf_counter() - started, "first_page": page("", f"{count:,}")}
                seconds["start_and_first_page"] = sum(seconds.values())
                if only_first:
                    return seconds
                return seconds | {
                    "filter": page(f"rollouts?at={at}&reward=failed&stop=submitted&page=2", "51 to 100 of"),
                    "search_with_hits": page(f"rollouts?at={at}&text=notes.txt", "50 found"),
                    "search_without": page(f"rollouts?at={at}&text={MISSING_TEXT}", ">0 found"),
                }
            finally:
                process.terminate()


def measure(folder: Path, count: int, at: str) -> dict[str, float]:
    """Each side goes twice, as the kernel may have dropped the files from its cache before the first."""
    first = open_pages(folder, count, at, only_first=True)["start_and_first_page"]
    seconds = {"first_try": first} | open_pages(folder, count, at)
    return seconds | {
        key: read_every_file(folder / at, count) for key in ("every_file_first_try", "every_file")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000, help="at least 400; each takes 6 kB, twice")
    parser.add_argument("--keep", type=Path, help="a folder in which the runs stay, and are found again")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    count, cases = max(400, options.rollouts) // ATTEMPTS * ATTEMPTS, {}
    with tempfile.TemporaryDirectory() as temporary:
        for name, at in (("rl", "rl"), ("eval", "")):
            if not (folder := (options.keep or Path(temporary)) / f"{name}-{count}").exists():
                write_folder(folder, count, rl=name == "rl")
                os.sync()  # Or writing would go on while reading is timed.
            cases[name] = measure(folder, count, at)
    slower = max(cases.values(), key=lambda case: case["start_and_first_page"])
    ours, peer = slower["start_and_first_page"], slower["every_file"]
    if options.json:
        print(json.dumps({"ours": ours, "peer": peer, "ratio": peer / ours, "rollouts": count, **cases}))
        return
    for name, seconds in cases.items():
        print(
            f"{name}: " + ", ".join(f"{key.replace('_', ' ')} {each:.2f} s" for key, each in seconds.items())
        )
    print(f"{count} rollouts open in {ours:.2f} s, against {peer:.2f} s for reading every file")


if __name__ == "__main__":
    main()
