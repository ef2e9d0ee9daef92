"""vLLM as the sampler, against a stand-in that runs a tiny model. test_real_server.py uses the real one."""

import asyncio
import base64
import os
import pickle
import pkgutil
import queue
import signal
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import fastapi
import httpx
import pytest
import torch
import transformers

from shellcamp.core.clock import limit
from shellcamp.core.errors import InputError, ModelError, ShellcampError
from shellcamp.train.trainer import open_trainer
from shellcamp.vllm import buckets, fleet, nccl, probe, sampler, server
from shellcamp.vllm.policy import follow_on_vllm
from shellcamp.vllm.updates import refuse_vision_tower
from tests.support.evaluation import evaluate, stored
from tests.support.fake_vllm import FakeVllm, Program, Refusal
from tests.support.tasks import write_task
from tests.support.tiny_models import load, plain_logprobs
from tests.support.vllm_policy import ask, assert_follows, following, recipe_for, train

pytestmark = pytest.mark.heavy

each_kind = pytest.mark.parametrize("rank", [4, 0], ids=["adapter", "whole"])


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    for module in (fleet, server):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(probe, "_TOKENS", 5)
    for name in ("CUDA_VISIBLE_DEVICES", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def serve(tiny):
    running = []

    def start(folder=None, **options):
        running.append(FakeVllm(folder or tiny(), **options))
        return running[-1]

    yield start
    for fake in running:
        fake.release.set()
        fake.kill()


@pytest.fixture
def program():
    with Program() as running:
        yield running
        running.shutdown()


def on(*fakes, rank=4, name=None, vllm=None, **sections):
    urls = [fake.url + "/v1/" for fake in fakes]
    return following(recipe_for(name or fakes[0].folder, rank, {"urls": urls} | (vllm or {}), **sections))


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def in_flight(fake, policy, **options):
    """A request that has drawn two tokens, and goes on after the block."""
    fake.hold_at, before = 2, len(fake.held)
    task = asyncio.create_task(ask(policy, **options))
    await until(lambda: len(fake.held) > before)
    fake.hold_at = None
    yield task
    fake.release.set()


@each_kind
async def test_samples_follow_every_update_whatever_its_number(serve, rank):
    fake = serve()
    async with on(fake, rank=rank, sampling={"temperature": 0.7}) as (trainer, policy):
        for version in (0, 2, 1):
            await train(trainer)
            assert (await policy.update(version))["probe_gap"] < 1e-4
            # The same prompt each time, so a cache that outlived its weights would show.
            await assert_follows(trainer, policy, version, temperature=0.7)
        assert len(fake.adapters) == bool(rank) and len(list(Path("logs/vllm-weights").iterdir())) == 1
        assert fake.requests[-1].keys() >= {"top_p", "top_k", "min_p", "repetition_penalty", "ignore_eos"}
    assert not fake.adapters and not Path("logs/vllm-weights").exists()


async def test_a_request_keeps_its_adapter_until_it_ends(serve):
    fake = serve()
    async with on(fake) as (trainer, policy):
        before = await ask(policy)
        async with in_flight(fake, policy) as task:
            await train(trainer)
            await policy.update(1)
            assert len(fake.adapters) == 2 == len(list(Path("logs/vllm-weights").iterdir()))
        assert await task == before
        await policy.update(2)
        assert len(fake.adapters) == 1


@pytest.mark.parametrize(
    ("spans", "new", "versions", "switches"),
    [
        (True, 6, (5, 6), ((2, 6),)),
        (False, 6, (5, 5), ()),
        (True, 3, (3, 5), ((0, 5), (2, 3))),
        (False, 3, (3, 3), ()),
    ],
)
async def test_whole_weights_change_in_flight_and_no_token_claims_too_much(
    serve, spans, new, versions, switches
):
    fake = serve()
    fake.spans = spans
    async with on(fake, rank=0) as (trainer, policy):
        await policy.update(5)
        async with in_flight(fake, policy) as task:
            await train(trainer)
            await policy.update(new)
        sample = await task
        assert (sample.versions, sample.switches) == (versions, switches)
        assert "/pause?mode=keep&clear_cache=false" in fake.calls


async def test_the_agents_clock_stands_while_its_request_is_paused(serve):
    fake, seen = serve(), []
    async with on(fake, rank=0) as (_, policy), limit(1000) as deadline:
        fake.update_weight_version = lambda body: (
            seen.append(deadline.when()) or FakeVllm.update_weight_version(fake, body)
        )
        async with in_flight(fake, policy) as task:
            await policy.update(1)
        await task
        assert seen == [None] and deadline.when() is not None


async def test_rollouts_are_spread_and_stay_pinned(serve):
    fakes = serve(), serve()
    async with on(*fakes) as (_, policy):
        for order in (range(8), reversed(range(8))):
            await asyncio.gather(*(ask(policy, rollout=n, seed=100 + n, tokens=2) for n in order))
    seeds = [[each["seed"] for each in fake.requests if each["seed"] >= 100] for fake in fakes]
    assert [(len(each), len(set(each))) for each in seeds] == [(8, 4), (8, 4)]


async def test_hundreds_are_in_flight_at_once_and_cancelling_aborts_them(serve):
    fake = serve()
    async with on(fake, rank=0) as (_, policy):
        fake.hold_at = 0
        tasks = [asyncio.create_task(ask(policy, rollout=n)) for n in range(200)]
        await until(lambda: len(fake.held) == 200)
        for task in tasks:
            task.cancel()
        await until(lambda: fake.aborted == 200)
        fake.hold_at = None
        assert (await ask(policy)).ids


async def test_a_reply_without_all_its_logprobs_is_an_error(serve):
    fake = serve()
    async with on(fake, rank=0) as (_, policy):
        spoilt = [{"logprobs": {"token_logprobs": each}} for each in ([-1, -9999.0], [-1, None], [-1])]
        for change in (*spoilt, {"logprobs": None}, {"token_ids": None}, {"finish_reason": "abort"}):
            fake.spoil = lambda choice, change=change: choice.update(change)
            with pytest.raises(ModelError, match=r"log-prob|token ids|abort"):
                await ask(policy, tokens=2)


@pytest.mark.parametrize(("rank", "spans"), [(4, True), (0, True), (0, False)])
async def test_an_unnoticed_restart_never_answers_with_the_base(serve, rank, spans):
    fake = serve()
    fake.spans = spans
    async with on(fake, rank=rank) as (trainer, policy):
        await train(trainer)
        await policy.update(1)
        fake.forget()
        await assert_follows(trainer, policy, 1)
        assert (await policy.update(2))["vllm_restarts"] == 1


async def test_a_death_costs_only_what_was_in_flight_there(serve):
    doomed, other = serve(), serve()
    async with on(doomed, other) as (trainer, policy):
        async with in_flight(doomed, policy, rollout=1) as lost, in_flight(other, policy, rollout=2) as kept:
            doomed.kill()
            with pytest.raises(ModelError):
                await lost
        assert (await kept).ids
        await train(trainer)
        assert (await policy.update(1))["vllm_servers"] == 1
        await assert_follows(trainer, policy, 1, rollout=1)
        other.kill()
        async with limit(100) as deadline:
            waiting = asyncio.create_task(assert_follows(trainer, policy, 1))
            await until(lambda: deadline.when() is None)  # The agent's clock stands still.
            serve(port=doomed.server_port)
            await waiting


async def test_time_lost_to_a_silent_server_is_an_error_and_to_a_slow_one_is_not(serve, monkeypatch):
    fake = serve()

    async def run_out_of_time():
        async with limit(1000) as deadline:
            fake._hold = lambda _: loop.call_soon_threadsafe(deadline.reschedule, 0) and fake.release.wait()
            await ask(policy)

    async with on(fake, rank=0) as (_, policy):
        loop, fake.hold_at = asyncio.get_running_loop(), 2
        with pytest.raises(TimeoutError):
            await run_out_of_time()
        assert policy._fleet.serving
        monkeypatch.setattr(sampler, "_SILENT_SECONDS", 0.1)
        fake.health = lambda _: fake.release.wait()
        with pytest.raises(ModelError, match="did not answer"):
            await run_out_of_time()
        assert not policy._fleet.serving


async def test_a_server_that_stays_away_ends_the_wait(serve):
    fake = serve()
    async with on(fake, rank=0) as (_, policy):
        policy._fleet.servers[0].timeout = 0.2
        fake.kill()
        with pytest.raises(ModelError, match="has not come back"):
            await ask(policy)


async def test_ours_are_restarted_a_few_times_and_end_with_the_run(tiny, program):
    async with following(recipe_for(tiny(), 0, {"command": program.command})) as (trainer, policy):
        await train(trainer)
        await policy.update(1)
        first = program.started[0]
        assert first.argv[first.argv.index("--host") + 1] == "127.0.0.1"
        assert first.env["VLLM_NO_USAGE_STATS"] == "1" and first.key not in " ".join(first.argv)
        os.kill(first.pid, signal.SIGKILL)
        await until(lambda: not first.alive)
        await assert_follows(trainer, policy, 1)
        program.failure = "CUDA out of memory"
        os.kill(program.started[1].pid, signal.SIGKILL)
        await until(lambda: not program.started[1].alive)
        with pytest.raises(ModelError, match=r"(?s)failed 4 times.*CUDA out of memory"):
            await ask(policy)


async def test_a_server_of_ours_asks_for_its_key_on_every_route(tiny, program, monkeypatch):
    async with following(recipe_for(tiny(), 0, {"command": program.command})):
        (fake,) = program.started
    # vLLM imports the class by this name, and adds it to its FastAPI app.
    monkeypatch.syspath_prepend(fake.env["PYTHONPATH"].split(os.pathsep)[0])
    monkeypatch.setenv("VLLM_API_KEY", key := fake.env["VLLM_API_KEY"])
    app = fastapi.FastAPI()
    app.add_middleware(pkgutil.resolve_name(fake.argv[fake.argv.index("--middleware") + 1]))
    app.post("/{route}")(lambda route: route)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://server") as client:
        for given, expected in ((key, 200), (key[:-1], 401), ("", 401)):
            reply = await client.post("/collective_rpc", headers={"Authorization": f"Bearer {given}"})
            assert reply.status_code == expected
        assert (await client.post("/health")).status_code == 200


async def test_a_failed_start_says_why(tiny, program):
    program.failure = "ValueError: no such kernel"
    with pytest.raises(ShellcampError, match=r"(?s)vllm-0\.log.*no such kernel"):
        async with following(recipe_for(tiny(), 4, {"command": program.command})):
            pass
    with pytest.raises(InputError, match=r"vllm\.command: 'no vllm' was not found"):
        async with following(recipe_for(tiny(), 4, {"command": ["no vllm"]})):
            pass


@each_kind
async def test_a_shared_gpu_is_never_held_by_both(tiny, program, rank):
    recipe, resident = recipe_for(tiny(), rank, {"command": program.command, "share_gpu": True}), [True]
    async with open_trainer(recipe, Path("logs")) as trainer:

        async def set_resident(wanted):
            assert all(fake.asleep for fake in program.started)
            resident.append(wanted)

        trainer.set_resident = set_resident
        async with follow_on_vllm(recipe, trainer, Path("logs")) as policy:
            (fake,) = program.started
            assert not resident[-1] and not fake.asleep
            async with policy.learning():
                assert resident[-1] and fake.asleep
                waiting = asyncio.create_task(ask(policy))
                await train(trainer)
                assert not waiting.done()
            assert (await waiting).versions == (0, 0)
            await policy.update(1)
            assert not resident[-1]
            await assert_follows(trainer, policy, 1)
    await until(lambda: not fake.alive)


async def test_an_adapter_that_does_nothing_is_caught_before_any_step(serve):
    fake = serve()
    fake.ignored = ("k_proj", "down_proj")
    with pytest.raises(ShellcampError, match="ignores their down_proj, k_proj layers"):
        async with on(fake):
            pass


@each_kind
async def test_an_update_without_effect_stops_the_run(serve, rank):
    fake = serve()
    async with on(fake, rank=rank) as (trainer, policy):
        fake.ignored = ("model",)
        await train(trainer)
        with pytest.raises(ShellcampError, match=r"differ by .* version 1.*had no effect"):
            await policy.update(1)
        with pytest.raises(ModelError, match="differ by"):
            await ask(policy)


async def test_a_wrongly_started_server_is_named(serve, tiny, monkeypatch):
    raw = serve()
    raw.processed = False
    for fake, options, message in (
        (raw, {"sampling": {"temperature": 0.7}}, "processed_logprobs"),
        (serve(tiny("qwen2")), {"name": tiny()}, "serves .*, not"),
        (serve(tiny("qwen2"), name=str(tiny())), {"name": tiny()}, "another model or revision"),
        (serve(dev=False), {"rank": 0}, "VLLM_SERVER_DEV_MODE"),
        (locked := serve(key="secret"), {}, "VLLM_API_KEY"),
    ):
        with pytest.raises(ShellcampError, match=message):
            async with on(fake, **options):
                pass
    monkeypatch.setenv("VLLM_API_KEY", "secret\n")
    async with on(locked, rank=0) as (trainer, policy):
        await assert_follows(trainer, policy, 0)
    with pytest.raises(InputError, match="weights of a training run"):
        async with on(locked):
            pass


@pytest.fixture
def wrapped(tiny, tmp_path):
    """Qwen3.5 as it is published: the language model beside a vision tower."""
    text = load(tiny("qwen3_5_text"))
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=text.network.config.to_dict(), vision_config=vision
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "wrapped")
    text.chat.save(tmp_path / "wrapped")
    return tmp_path / "wrapped"


async def test_an_adapter_gets_the_names_of_a_multimodal_checkpoint(serve, wrapped):
    async with on(serve(wrapped)) as (trainer, policy):
        await train(trainer)
        await policy.update(1)
        await assert_follows(trainer, policy, 1)


@each_kind
async def test_training_goes_on_from_an_adapter(serve, tiny, rank):
    async with open_trainer(recipe_for(tiny(), 2, {}), Path("logs")) as first:
        await train(first)
        await first.save(Path("first"))
    async with on(serve(), name="first", rank=rank) as (trainer, policy):
        await train(trainer)
        await policy.update(1)
        await assert_follows(trainer, policy, 1)


class Wire:
    """In place of an NCCL communicator."""

    made = []

    def __init__(self, device):
        self.unique_id, self.inboxes, self.ranks = os.urandom(128), [], {0}
        self.full, self.aborted = threading.Event(), False
        self.made.append(self)

    @classmethod
    def enter(cls, nccl_unique_id_b64, rank_offset, world_size):
        (wire,) = (each for each in cls.made if each.unique_id == base64.b64decode(nccl_unique_id_b64))
        wire.inboxes.append(inbox := queue.Queue())
        wire.ranks |= {rank_offset, rank_offset + 1}
        if wire.ranks == set(range(world_size)):
            wire.full.set()
        assert wire.full.wait(60)
        return inbox

    def join(self, world_size):
        assert self.full.wait(60) and world_size == len(self.ranks)

    def broadcast(self, tensor):
        for inbox in self.inboxes:
            inbox.put(tensor.clone())

    def abort(self):
        self.aborted = True


async def test_the_broadcast_keeps_to_vllms_handshake(serve, wrapped, monkeypatch):
    monkeypatch.setattr(nccl, "Communicator", Wire)
    monkeypatch.setattr(Wire, "made", [])
    monkeypatch.setattr(FakeVllm, "nccl", Wire, raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    fakes = serve(wrapped, key="s3cret"), serve(wrapped, key="s3cret")
    fakes[0].alignment = 1  # This one is a vLLM from before 0.35.
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 50_000)
    async with on(*fakes, rank=0, vllm={"transfer": "nccl"}, model={"device": "auto"}) as (trainer, policy):
        assert 1 < fakes[0].calls.count("/update_weights") < len(await trainer.describe_weights()) / 2
        send_weights = trainer.send_weights
        trainer.send_weights = lambda send: send_weights(pickle.loads(pickle.dumps(send)))
        await train(trainer)
        await policy.update(1)
        for rollout in (1, 2):
            await assert_follows(trainer, policy, 1, rollout=rollout)
        assert [len(wire.ranks) for wire in Wire.made] == [5]
        fakes[0].forget()
        await assert_follows(trainer, policy, 1, rollout=1)
        await until(lambda: fakes[0].label == fakes[1].label)
        assert (await policy.update(2))["vllm_servers"] == 2
        assert [(len(wire.ranks), wire.aborted) for wire in Wire.made] == [(5, True), (3, True), (5, False)]

        def refuse(_):
            raise Refusal(500, "Weight transfer not configured")

        fakes[1].start_weight_update = refuse
        with pytest.raises(ShellcampError, match=r"not configured.*--weight-transfer-config"):
            await policy.update(3)


async def test_a_server_that_would_miss_its_vision_tower_is_refused_untouched(serve, wrapped):
    fake = serve(wrapped)
    fake.multimodal_config = {"language_model_only": False, "limit_per_prompt": {"image": {"count": 0}}}
    with pytest.raises(InputError, match="start it with --language-model-only"):
        async with on(fake, rank=0):
            pass
    assert not any(call.startswith(("/pause", "/collective_rpc")) for call in fake.calls)

    client = server.VllmServer(fake.url, Path("log"), 60)
    fake.vllm_env = {}  # An older vLLM keeps the weights that an update leaves out.
    await refuse_vision_tower(client)
    fake.vllm_env = {"VLLM_RELOAD_MODE": "auto"}
    fake.multimodal_config["limit_per_prompt"]["video"] = {"count": 0}
    await refuse_vision_tower(client)
    await client.close()


@each_kind
def test_eval_starts_a_server_for_a_checkpoint(tiny, program, rank):
    async def save():
        async with open_trainer(recipe_for(tiny(), rank, {}), Path("logs")) as trainer:
            await train(trainer)
            await trainer.save(Path("trained"))

    asyncio.run(save())
    settings = {"model__name": "trained", "sampling__max_tokens": 4, "agent__max_turns": 1}
    evaluate(write_task("t"), "bash", vllm__command=program.command, **settings)
    ((turn, *_),), (fake,) = [rollout.turns for rollout in stored("out")], program.started
    with torch.no_grad():
        expected = plain_logprobs(load("trained").network, turn.prompt_ids + turn.sampled_ids)
    assert turn.logprobs == pytest.approx(expected[-turn.tokens :].tolist(), abs=1e-4)
    assert "VLLM_SERVER_DEV_MODE" not in fake.env and ("--enable-lora" in fake.argv) == bool(rank)
    assert not any(
        fake.key.encode() in path.read_bytes() for path in Path("out").rglob("*") if path.is_file()
    )
