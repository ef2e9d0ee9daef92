"""Make the inputs of the cases from a seed. Each public function fills a folder with one kind of input.

    python -m wide.inputs NAME SEED SIZE=FOLDER...

The two corpora have the shape of published ones: the files of a TMax task and of a general-agent task, in
about their sizes. Their words are made up.
"""

import itertools
import json
import os
import random
import shutil
import string
import subprocess
import sys
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path

import tomli_w

import shellcamp
from shellcamp import Message, Rollout, Score, ToolCall, Turn
from shellcamp.core.records import Key
from shellcamp.factory.audit.evidence import copy_task
from shellcamp.sandbox.images.cache import CacheEntry
from shellcamp.sandbox.images.image import Image
from shellcamp.store.documents import write_document
from shellcamp.store.rollouts import RolloutStore
from shellcamp.store.runs import MANIFEST, Manifest, TaskEntry
from wide.scripted_model import DRAFT, command_of_turn

_ATTEMPTS = 4


class Draw(random.Random):
    """A source of random numbers and of made-up text, whose words follow Zipf's law as real ones do."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._words = [
            "".join(self.choices(string.ascii_lowercase, k=self.randint(2, 9))) for _ in range(20000)
        ]
        self._weights = list(itertools.accumulate(1 / rank for rank in range(1, len(self._words) + 1)))

    def words(self, count: int) -> str:
        """Return a line of about `count` words."""
        return " ".join(
            self.choices(
                self._words, cum_weights=self._weights, k=self.randint(count // 2 + 1, count * 3 // 2)
            )
        )

    def text(self, lines: int) -> str:
        """Return some sentences, each on a line."""
        return "".join(f"{self.words(12).capitalize()}.\n" for _ in range(lines))


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def nothing(folder: Path, size: int, draw: Draw) -> None:
    """Leave the folder empty."""


def terminal_corpus(folder: Path, size: int, draw: Draw) -> None:
    """Write terminal tasks that are only read, 50 to a subfolder. One in 50 repeats another's instruction."""
    setups = [draw.text(35) for _ in range(10)]
    instruction = ""
    for number in range(1, size + 1):
        if number % 50 or not instruction:
            instruction = draw.text(30)
        metadata = {"domain": f"domain {number % 9}", "skills": [draw.words(4) for _ in range(4)]}
        config = {
            "schema_version": "1.1",
            "task": {"name": f"corpus/task-{number}", "description": draw.words(5)},
            "metadata": metadata | {key: draw.words(8) for key in ("scenario", "complexity", "language")},
            "agent": {"timeout_sec": 600.0},
            "verifier": {"timeout_sec": 120.0},
            "environment": {"docker_image": "base:1", "cpus": 1, "memory_mb": 2048, "allow_internet": False},
        }
        steps = "".join(f"COPY {name}.sh /tmp/\nRUN bash /tmp/{name}.sh\n\n" for name in ("base", "setup"))
        files = {
            "task.toml": tomli_w.dumps(config),
            "instruction.md": instruction,
            "environment/Dockerfile": f"# {draw.words(8)}\nFROM base:1\n\nENV LANG=C.UTF-8\n{steps}",
            "environment/base.sh": draw.choice(setups),
            "environment/setup.sh": draw.text(3) + draw.choice(setups),
            "tests/test.sh": "#!/bin/bash\npytest /tests\necho $((! $?)) > /logs/verifier/reward.txt\n",
            "tests/test_state.py": draw.text(3) + draw.choice(setups),
        }
        _write(folder / f"part-{(number - 1) // 50}" / f"task-{number}", files)


_TOOL_MODEL = """
class {Row}(BaseModel):
    id: str
    name: str
    price: float
    count: int = 0
    status: str = "open"
    tags: list[str] = []
    note: Optional[str] = None
"""
_TOOL_METHODS = '''
    @tool
    def list_{row}(self, status: Optional[str] = None, max_price: Optional[float] = None) -> list[dict]:
        """{text}.

        Args:
            status: {text}.
            max_price: {text}.
        """
        rows = [row for row in self.db.{row} if status in (None, row.status)]
        return [row.model_dump() for row in rows if max_price is None or row.price <= max_price]

    @tool
    def book_{row}(self, row_id: str, count: int, urgent: bool = False) -> dict:
        """{text}.

        Args:
            row_id: {text}.
            count: {text}.
        """
        for row in self.db.{row}:
            if row.id == row_id:
                if row.status != "open":
                    raise ValueError(f"{{row_id}} is {{row.status}}")
                row.count += count
                row.status = "urgent" if urgent else "booked"
                return row.model_dump()
        raise ValueError(f"{{row_id}} not found")
'''


def tool_corpus(folder: Path, size: int, draw: Draw) -> None:
    """Write tool tasks with six tables, twelve tools and six gold calls. A quarter have large tables."""
    notes = [draw.words(4) for _ in range(200)]
    tables = [f"table{index}" for index in range(6)]
    for number in range(1, size + 1):
        count = 100 if number % 4 == 0 else 10
        database = {
            table: [
                {"id": f"R{row}", "name": draw.choice(notes), "price": draw.randrange(9999) / 100}
                for row in range(count)
            ]
            for table in tables
        }
        gold = []
        for table in tables[:3]:
            gold.append([f"list_{table}", {"max_price": 20}])
            gold.append([f"book_{table}", {"row_id": f"R{draw.randrange(count)}", "count": 2}])
        source = [
            "from typing import Optional\n\nfrom general_agent.tools import DB, Tools, tool\n"
            "from pydantic import BaseModel\n",
            *(_TOOL_MODEL.format(Row=table.title()) for table in tables),
            "\nclass TaskDB(DB):\n",
            *(f"    {table}: list[{table.title()}] = []\n" for table in tables),
            "\nclass TaskTools(Tools):\n    db: TaskDB\n",
            *(_TOOL_METHODS.format(row=table, text=draw.choice(notes)) for table in tables),
            "\ndef verify(db: TaskDB) -> float:\n    tables = db.table0, db.table1, db.table2\n"
            "    return float(all(any(row.count == 2 for row in table) for table in tables))\n",
        ]
        files = {
            "task.toml": tomli_w.dumps({"metadata": {"description": draw.words(20), "tier": 0}}),
            "instruction.md": draw.text(6),
            "db.json": json.dumps(database, indent=2),
            "gold.json": json.dumps(gold, indent=2),
            "tools.py": "".join(source),
        }
        _write(folder / f"store{number}_t0", files)


def questions(folder: Path, size: int, draw: Draw) -> None:
    """Write a file of questions whose answers are numbers."""
    with (folder / "questions.jsonl").open("w") as file:
        for number in range(1, size + 1):
            row = {"id": f"question-{number}", "question": draw.text(3), "answer": str(draw.randrange(99))}
            print(json.dumps(row | {"level": number % 3, "category": f"topic {number % 7}"}), file=file)


def _shell_task(folder: Path, draw: Draw, instruction: str = "") -> None:
    """Write a task that the solution of the scripted model's draft solves."""
    loads = [draw.randrange(10**5) for _ in range(20)]
    environment = {"docker_image": "base:1", "workdir": "/app", "network_mode": "no-network"}
    files = {
        "task.toml": tomli_w.dumps({"environment": environment}),
        "instruction.md": instruction or DRAFT["instruction"],
        "environment/loads.txt": "".join(f"{load}\n" for load in loads),
        "solution/solve.sh": f"#!/bin/bash\n{DRAFT['solution']}\n",
        "tests/test.sh": f'#!/bin/bash\n[ "$(< /app/total.txt)" = {sum(loads)} ]\n'
        "echo $((! $?)) > /logs/verifier/reward.txt\n",
    }
    _write(folder, files)


def shell_tasks(folder: Path, size: int, draw: Draw) -> None:
    """Write terminal tasks that take a few milliseconds to solve and to test."""
    for number in range(1, size + 1):
        _shell_task(folder / f"task-{number}", draw)


def one_task(folder: Path, size: int, draw: Draw) -> None:
    """Write one terminal task, and a script of `size` commands that ends by solving it."""
    _shell_task(folder / "task", draw)
    _write(folder, {"script.sh": "\n".join([*map(command_of_turn, range(size)), DRAFT["solution"], ""])})


def audited_tasks(folder: Path, size: int, draw: Draw) -> None:
    """Audit one terminal task, and copy it with its evidence."""
    _shell_task(folder / "task-1", draw)
    audit = ["tasks", "audit", folder, "--repeats=1", "--image=base:1=host"]
    subprocess.run([sys.executable, "-m", "shellcamp", *audit], check=True)
    for number in range(2, size + 1):
        copy_task(folder / "task-1", folder / f"task-{number}")


def evaluation(folder: Path, size: int, draw: Draw) -> None:
    """Store rollouts of five turns with token ids, as an evaluation of a local model does."""

    def later_turn(parent: int) -> Turn:
        output = Message(role="tool", content=draw.text(4), tool_call_id=f"call_{parent}")
        return turn(parent + 1, (output,)).model_copy(update={"parent": parent})

    def turn(index: int, messages: tuple[Message, ...]) -> Turn:
        call = ToolCall(id=f"call_{index}", name="bash", arguments={"command": draw.words(6)})
        return Turn(
            messages=messages,
            reply=Message(role="assistant", content=draw.text(1), tool_calls=(call,)),
            prompt_ids=tuple(draw.choices(range(49152), k=80)),
            sampled_ids=tuple(draw.choices(range(49152), k=30)),
            logprobs=tuple(-draw.random() for _ in range(30)),
            tokens=30,
        )

    choices = [[later_turn(parent) for _ in range(50)] for parent in range(4)]
    store, tasks = RolloutStore(folder / "rollouts"), {}
    for number in range(size):
        name = f"task-{number // _ATTEMPTS}"
        if name not in tasks:
            metadata = {"tier": len(tasks) % 3, "domain": f"domain {len(tasks) % 7}"}
            tasks[name] = TaskEntry(family=f"family-{len(tasks) % 40}", digest=name, metadata=metadata)
            first = turn(0, (Message(role="user", content=draw.text(5)),))
        reward = float(draw.random() < 0.5)
        key = Key(task=name, attempt=number % _ATTEMPTS)
        turns = (first, *map(draw.choice, choices))
        scores = (Score(name="reward", value=reward),)
        store.put(Rollout(key=key, turns=turns, stop="submitted", scores=scores, reward=reward))
    settings = {"eval.attempts": _ATTEMPTS, "agent.name": "bash"}
    write_document(folder / MANIFEST, Manifest(kind="eval", settings=settings, tasks=tasks).model_dump())


def repository(folder: Path, size: int, draw: Draw) -> None:
    """Write a git history in which each commit adds a function. Only the second commit brings tests."""

    def git(*words: str) -> None:
        settings = ["-c", "user.name=benchmark", "-c", "user.email=none", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", "-C", folder, *settings, *words], check=True)

    git("init", "-q", "-b", "main")
    source = ""
    tests = "import shelf\n\n\ndef test_scale_0():\n    assert shelf.scale_0(0) == 0\n"
    for number in range(max(size, 2)):
        factor = draw.randrange(2, 99)
        source += f'def scale_{number}(value):\n    """Multiply by {factor}, but never go below 0."""\n'
        source += f"    if value < 0:\n        return 0\n    return value * {factor}\n\n\n"
        for value in (-3, 2, 5, 70) if number == 1 else ():
            tests += f"\n\ndef test_value_{value + 3}():\n"
            tests += f"    assert shelf.scale_1({value}) == {max(0, value * factor)}\n"
        files = {"src/shelf/__init__.py": source, "tests/test_shelf.py": tests}
        _write(folder, files | {"pyproject.toml": "[project]\nname = 'shelf'\n"})
        git("add", "-A")
        git("commit", "-qm", f"Add scale_{number}()")


def _tiny_model(folder: Path, layers: int, draw: Draw) -> None:
    """Save a Llama of random weights, with a tokenizer that has a token for each byte."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.add_special_tokens(tokens[:2])
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=template
    ).save_pretrained(folder)
    torch.manual_seed(draw.randrange(2**32))
    shape = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(vocab_size=len(tokens), bos_token_id=None, eos_token_id=1, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def training(folder: Path, size: int, draw: Draw, layers: int = 2) -> None:
    """Write a recipe and a campaign for SFT of a tiny model, with `size` tasks in each of their sets."""
    _tiny_model(folder / "model", layers, draw)
    for part, number in itertools.product(("train", "dev", "held_out"), range(size)):
        _shell_task(folder / part / f"{part}-{number}", draw, draw.words(8))
    recipe = {
        "model": {"name": str(folder / "model"), "context": 256, "device": "cpu"},
        "sampling": {"max_tokens": 16},
        "agent": {"system": "", "max_turns": 1},
        "sandbox": {"images": {"base:1": "host"}},
        "tasks": {"train": str(folder / "train"), "held_out": str(folder / "held_out")},
        "sft": {"demonstrations": size, "epochs": 1, "batch": 2},
    }
    gates = {"smoke": False, "dev": {"tasks": str(folder / "dev")}, "benchmark": {"enabled": False}}
    goal = {"model_size": "10M", "benchmark": "terminal-bench@2.0", "threshold": 0.5}
    campaign = {"recipe": "recipe.toml", "goal": goal, "budget": {"trials": 1}, "gates": gates}
    _write(folder, {"recipe.toml": tomli_w.dumps(recipe), "campaign.toml": tomli_w.dumps(campaign)})


def trained_run(folder: Path, size: int, draw: Draw) -> None:
    """Train a tiny model of `size` layers for one step."""
    training(folder, 2, draw, layers=size)
    with chdir(folder):
        shellcamp.run(shellcamp.load_recipe("recipe.toml"), "run")


def scripts(folder: Path, size: int, draw: Draw) -> None:
    """Write shell scripts that print a line."""
    _write(folder, {f"example-{number + 1}.sh": f"echo {draw.words(5)}\n" for number in range(size)})


def image_cache(folder: Path, size: int, draw: Draw) -> None:
    """Write a cache's entries for images that share a layer. The layers themselves do not exist."""
    for number in range(size):
        layers = {"/": (str(folder / f"layer-{number}"),)}
        image = Image(layers=layers, sizes={"base": 10**8, f"layer-{number}": draw.randrange(10**8)})
        entry = CacheEntry(key=f"{number:024x}", name=f"image-{number}", backend="native", image=image)
        write_document(folder / "images" / f"{entry.key}.json", entry.model_dump(mode="json"), durable=False)


def main(kind: str, seed: str, *wanted: str) -> None:
    """Make each input in its final place, since some name their own paths. One that fails is removed."""
    for size, _, path in (item.partition("=") for item in wanted):
        os.mkdir(path)
        try:
            globals()[kind](Path(path), int(size), Draw(int(seed)))
        except BaseException:
            shutil.rmtree(path)
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
