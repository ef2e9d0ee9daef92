"""A `[vllm]` table that cannot work is refused before a server starts."""

import pytest

from shellcamp.core.errors import InputError
from shellcamp.recipe import Recipe
from shellcamp.vllm.checks import check


@pytest.mark.parametrize(
    ("vllm", "message"),
    [
        ({"share_gpu": True}, "rl.lag = 1"),
        ({"transfer": "NCCL"}, "lora_rank = 0"),
        ({"urls": ["localhost:8000"]}, "http://HOST:PORT"),
        ({"urls": ["http://a:1", "http://A:1/v1"]}, "twice"),
        ({"urls": ["http://me:hunter2@a:1"]}, "VLLM_API_KEY"),
        ({"arguments": ["--api-key=hunter2"]}, "stored"),
        ({"command": ["env", "HF_TOKEN=hunter2", "vllm"]}, "stored"),
        ({"command": ["env", "S3_KEY=hunter2", "vllm"]}, "stored"),
        ({"arguments": ["--port", "1"]}, "sets --port"),
        ({"arguments": ["-tp", "2"]}, "vllm.tensor_parallel"),
        ({"hosts": ["a", "b"]}, "vllm.nodes = 1"),
        ({"hosts": ["-oProxyCommand=x"]}, "no host"),
    ],
)
def test_a_bad_table_is_refused_without_its_secrets(vllm, message):
    with pytest.raises(InputError, match=message) as refusal:
        check(Recipe.model_validate({"vllm": vllm, "rl": {"lag": 1}}))
    assert "hunter2" not in str(refusal.value)
