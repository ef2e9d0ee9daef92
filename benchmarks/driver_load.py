"""Measure the share of one core that RL's driver needs to keep many agents going. See docs/speed.md.

All that the driver's process does is real: the loop, TMax's agent, the renderer, the vLLM client with its
requests, the store of rollouts and the making of examples. The environments and the learner are scripted, and
another process gives every request the same reply. Waiting passes on a virtual clock, so the share is the
processor time divided by the time that the episodes would take.
"""

import argparse
import asyncio
import json
import math
import multiprocessing
import random
import resource
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from virtual_rl import ScriptedLearner, numbered_tasks, run_virtually, train

from shellcamp import Message, Result, Score, Tool, load_recipe
from shellcamp.engine.chat import load_chat
from shellcamp.environments.own import PlainEnvironment
from shellcamp.models.tokens import TokenResponder
from shellcamp.recipe import ModelSettings
from shellcamp.rollout.runner import Runner
from shellcamp.store.checkpoints import StageStore
from shellcamp.vllm.fleet import Fleet, WeightUpdate
from shellcamp.vllm.sampler import VllmSampler
from shellcamp.vllm.server import VllmServer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The means of the trials of Qwen3.5-2B that `scheduling.py` credits: 56 turns in 509 s, and 14,000 sampled
# tokens. With outputs as long as the replies, a turn's prompt has about their 14,000 tokens too.
TURNS, TURN_SECONDS, TURN_TOKENS = 56, 9.1, 250
GROUPS, GROUP_SIZE = 8, 32
TEXT = "the linker cannot find a symbol in this file\n" * (TURN_TOKENS // 11)
RANDOM = random.Random(0)


class Terminal(PlainEnvironment):
    """An environment whose commands all print the same, and whose reward is a toss of a coin."""

    tools = (Tool(name="bash", description="Run a command.", parameters={}),)

    async def call(self, tool: str, arguments: Mapping[str, Any], *, timeout: float | None = None) -> Result:
        return Result(output=TEXT if "make" in arguments["command"] else "")

    async def grade(self) -> list[Score]:
        return [Score(name="reward", value=RANDOM.randrange(2))]


def answer_requests(listener: socket.socket, ids: list[int]) -> None:
    """Answer each request as vLLM would if it had sampled these ids."""
    rng = random.Random(0)
    names, logprobs = [f"token_id:{token}" for token in ids], [-rng.expovariate(2) for _ in ids]
    details = {
        "tokens": names,
        "token_logprobs": logprobs,
        "top_logprobs": [{name: logprob} for name, logprob in zip(names, logprobs, strict=True)],
        "text_offset": list(range(len(ids))),
    }
    choice = json.dumps({"finish_reason": "stop", "text": TEXT, "token_ids": ids, "logprobs": details})

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while await reader.readline():
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            request = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            prompt = request[request.index(b"[") : request.index(b"]") + 1]  # vLLM sends it back.
            body = b'{"choices": [%b, "prompt_token_ids": %b}]}' % (choice[:-1].encode(), prompt)
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n")
            writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body))

    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    asyncio.run(serve())


class SlowServer(VllmServer):
    """A server whose replies take a turn's time on the virtual clock, which stops for the request."""

    async def call(self, route: str, body: Any = None, *, timeout: float | None = None) -> Any:
        # Replies fall on whole seconds, so that the two processes need not take turns for each request.
        await asyncio.sleep(round(RANDOM.uniform(0, 2 * TURN_SECONDS)))
        with asyncio.get_running_loop().really_waiting():
            return await super().call(route, body, timeout=timeout)


async def measure(agents: int, turns: int, responder: TokenResponder, folder: Path) -> dict[str, float]:
    """Let all agents play one episode at once, and train on those."""
    groups = math.gcd(GROUPS, agents // GROUP_SIZE)
    steps = agents // (groups * GROUP_SIZE)
    rl = {"steps": steps, "lag": steps - 1, "groups": groups, "max_groups": groups, "group_size": GROUP_SIZE}
    settings = {
        "rl": rl | {"unsubmitted": "keep", "flat_groups": "keep", "checkpoint_every": steps},
        "agent": {"name": "tmax", "max_turns": turns},
        "rollout": {"concurrency": agents, "environment": f"{__name__}:Terminal"},
    }
    runner, store = Runner(load_recipe(None, settings)), StageStore(folder)
    began = time.process_time()
    await train(runner, ScriptedLearner(120), numbered_tasks(range(100)), store, responder=responder)
    seconds = time.process_time() - began
    logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if (played := sum(step["turns"] for step in logged)) != agents * turns:
        raise SystemExit(f"{played} of {agents * turns} turns were played")
    return {
        "agents": agents,
        "turns": turns,
        "share": seconds / (turns * TURN_SECONDS),
        "ms_per_turn": 1000 * seconds / played,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.agents < 1 or options.agents % GROUP_SIZE or not 1 <= options.turns <= 100:
        parser.error(f"the agents must be a multiple of {GROUP_SIZE}, and the turns from 1 to 100")
    renderer = load_chat(ModelSettings(name=TOKENIZER)).renderer
    prompt = renderer.render([Message(role="user", content="Begin.")], ())
    ids = renderer.write(prompt, Message(role="assistant", content=f"THOUGHT: {TEXT}```bash\nmake\n```"))
    with socket.create_server(("127.0.0.1", 0)) as listener, TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(
            target=answer_requests, args=(listener, list(ids))
        )
        process.start()
        try:
            server = SlowServer(f"http://127.0.0.1:{listener.getsockname()[1]}", Path(folder), 600)
            fleet = Fleet([server])
            fleet.serving[server] = WeightUpdate(0, install=None)
            responder = TokenResponder(renderer, VllmSampler(fleet), context=67_584)
            found = run_virtually(measure(options.agents, options.turns, responder, Path(folder, "rl")))
        finally:
            process.kill()
            process.join()
    if options.json:
        unit = "cores that the driver needs; the peer is the one core that it can use"
        print(
            json.dumps({"ours": found["share"], "peer": 1, "ratio": 1 / found["share"], "unit": unit} | found)
        )
    else:
        line = "{agents} agents, {turns} turns: {share:.0%} of a core, {ms_per_turn:.1f} ms a turn"
        print(line.format(**found), f"and {found['peak_gb']:.1f} GB")


if __name__ == "__main__":
    main()
