"""Write an archive of what a release stores, for test_stored.py to open and resume.

Run it once for a release, with that release's source and test helpers on the path:

    PYTHONPATH=RELEASE/src:RELEASE python tests/product/stored/make.py tests/product/stored/RELEASE.tar.xz

The archive's text files have /ARCHIVE in place of the folder that they were written in.
"""

import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import tomli_w
import torch
import transformers

import shellcamp
from shellcamp.campaign.loop import loop
from shellcamp.campaign.settings import load_campaign
from shellcamp.factory.audit.command import audit
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.curriculum.generate import generate_tasks
from tests.support.chat_server import FakeServer, call
from tests.support.evaluation import HOST, evaluate, private_cache
from tests.support.tasks import passes_if, write_task
from tests.support.tiny_models import make_tokenizer

RECIPE = {
    "model": {"name": "model", "context": 1024, "device": "cpu"},
    "sampling": {"max_tokens": 4},
    "agent": {"system": "", "max_turns": 1},
    "sandbox": {"images": {"*": "host"}, "backend": "native"},
    "learner": {"lora_rank": 1},
    "tasks": {
        "held_out": "held_out",
        "mix": {"own": {"path": "train"}},
        "generate": {"train": 1, "families": ["last-lines"]},
    },
    "sft": {"demonstrations": 3, "data": "data.jsonl", "epochs": 1, "batch": 2, "checkpoint_every": 1},
    "rl": {"steps": 2, "groups": 1, "group_size": 2, "flat_groups": "keep"},
    "reward": {"parts": {"mine": {"weight": 0.1, "function": "stored_code:part"}}},
}
CAMPAIGN = {
    "recipe": "recipe.toml",
    "goal": {"model_size": "10M", "benchmark": "none@1", "threshold": 0.5},
    "stages": ["sft"],
    "budget": {"trials": 2},
    "gates": {"smoke": False, "dev": {"tasks": "dev"}, "benchmark": {"enabled": False}},
}
CODE = """class Agent:
    async def run(self, environment, model):
        await environment.call("bash", {"command": "touch a"})
        return "submitted"


def part(rollout, task):
    return 0.5
"""


class Stopped(Exception):
    pass


def write_inputs():
    tokenizer = make_tokenizer()
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, tie_word_embeddings=True, **shape
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    for split in ("train", "dev", "held_out"):
        for name in "ab":
            text, check = f"Make {name} for {split}.", passes_if(f"[ -f {name} ]")
            write_task(f"{split}/{name}", instruction=text, solve=f"touch {name}", test=check)
    write_task("audited/sound")
    write_task("audited/faulty", test=passes_if("true"))
    generate_tasks(Path("tools"), count=1, split="train", seed=0, families=["close-by-id"])
    Path("questions.csv").write_text("id,question,answer\nsum,What is 2 + 2?,4\n")
    Path("data.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "ok"}]}\n'
    )
    Path("stored_code.py").write_text(CODE)
    Path("recipe.toml").write_text(tomli_w.dumps(RECIPE))
    Path("campaign.toml").write_text(tomli_w.dumps(CAMPAIGN))


def run_until(stage):
    def stop(name, done, total, note=""):
        if (name, done) == (stage, 1):
            raise Stopped

    with suppress(Stopped):
        shellcamp.run(shellcamp.load_recipe("recipe.toml"), "run", progress=stop)
    shutil.copytree("run", f"stopped-in-{stage}")


def write_results():
    native = {"sandbox__backend": "native"}
    with FakeServer() as server:
        server.script = [call("touch a\nsubmit")]
        evaluate("held_out", "bash", "eval-served", model__name="m", model__base_url=server.url, **native)
    evaluate("held_out", "stored_code:Agent", "eval-own", **native)
    evaluate("questions.csv", "oracle", "eval-questions", **native)
    evaluate("tools", "oracle", "eval-tools", **native)
    evaluate("held_out", "oracle", None, **native)
    audit("audited", shellcamp.load_recipe(None, HOST), AuditSettings(repeats=1, first=True))
    run_until("sft")
    run_until("rl")
    shutil.rmtree("run")
    loop(load_campaign("campaign.toml", {}), "campaign", once=True)


def without_owner(member):
    if "__pycache__" in member.name or member.name.endswith(".log"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(archive):
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as cache,
        private_cache(cache),
    ):
        os.chdir(folder)
        write_inputs()
        write_results()
        for file in Path().rglob("*"):
            if file.is_file() and folder.encode() in (data := file.read_bytes()):
                assert file.suffix not in (".safetensors", ".distcp", ".metadata"), file
                file.write_bytes(data.replace(folder.encode(), b"/ARCHIVE"))
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(".", filter=without_owner)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
