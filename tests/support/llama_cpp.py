"""Real llama.cpp and Ollama servers on loopback, and the GGUF file of a Llama model for them to serve."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import gguf
import httpx
import transformers
from safetensors.torch import load_file

from shellcamp.core.children import free_port
from tests.support.processes import background_process, wait_until
from tests.support.services import need


def write_gguf(folder, file):
    """Convert a transformers Llama with a byte-level tokenizer, in full precision."""
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    control = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in control else gguf.TokenType.NORMAL for n in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(f"{folder}/model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates the two halves of a head, and llama.cpp neighbouring pairs.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@contextmanager
def llama_server(file, *options):
    """Serve a GGUF file, and give the base URL."""
    port = free_port()
    argv = [need("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", port, "--threads", 1]
    log = file.with_name(f"{port}.log")
    with _serving([*argv, "--offline", *options], log, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama_server(home, modelfiles):
    """Serve a model for each Modelfile in `modelfiles`, under its key, and give the server's URL."""
    ollama, url = need("ollama"), f"http://127.0.0.1:{free_port()}"
    home.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    with _serving([ollama, "serve"], home / "log", url, env=env):
        for name, file in modelfiles.items():
            subprocess.run([ollama, "create", name, "--file", file], env=env, check=True)
        yield url


@contextmanager
def _serving(argv, log, health_url, **options):
    """Run a server until the block ends. The block starts once `health_url` answers."""

    def healthy():
        with suppress(httpx.TransportError):
            return httpx.get(health_url, trust_env=False, verify=False).is_success

    with background_process(list(map(str, argv)), log, **options) as process:
        wait_until(lambda: process.poll() is not None or healthy())
        assert process.poll() is None, log.read_text()
        yield
