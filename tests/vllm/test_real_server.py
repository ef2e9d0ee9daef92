"""Against a real vLLM, whose program $SHELLCAMP_VLLM names. docs/scaling-out.md sets one up for a CPU."""

import asyncio
import os

import pytest
import torch

from tests.support import tiny_models
from tests.support.vllm_policy import ask, assert_follows, following, recipe_for, train

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]
needs_vllm = pytest.mark.skipif(not os.environ.get("SHELLCAMP_VLLM"), reason="SHELLCAMP_VLLM is not set")
PROGRAM = os.path.abspath(os.environ.get("SHELLCAMP_VLLM", ""))


@needs_vllm
@pytest.mark.parametrize("rank", [8, 0], ids=["adapter", "whole"])
async def test_a_real_server_follows_the_learner(tmp_path, monkeypatch, rank):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # vLLM's attention has no kernel for the usual tiny heads.
    monkeypatch.setitem(tiny_models._EXTRA, "qwen3", {"hidden_size": 128, "head_dim": 64})
    gpus = torch.cuda.device_count()
    model = {"device": "cuda", "dtype": "bfloat16"} if gpus else {}
    # With two GPUs, whole weights go by NCCL. With fewer, this takes the server through sleep and wake.
    vllm = {"command": [PROGRAM], "arguments": ["--enforce-eager"], "share_gpu": gpus < 2, "gpu_memory": 0.3}
    folder = tiny_models.save_tiny(tmp_path / "model", "qwen3")
    async with following(recipe_for(folder, rank, vllm, model, sampling={"temperature": 0.7})) as both:
        trainer, policy = both
        for version in range(1, 6):
            async with policy.learning():
                await train(trainer)
            earlier = asyncio.create_task(ask(policy, tokens=50))
            metrics = await policy.update(version)
            print(version, metrics)
            assert metrics["probe_gap"] < (0.1 if gpus else 1e-4) and not metrics["vllm_restarts"]
            assert len((await earlier).ids) == 50
            await assert_follows(trainer, policy, version, temperature=0.7, within=0.5 if gpus else 1e-3)
        free = await ask(policy, tokens=8)
        end = free.ids.index(free.ids[3]) + 1
        assert (await ask(policy, tokens=8, stop=[free.ids[3]])).ids == free.ids[:end]
