"""A stand-in for vLLM that really runs a tiny model. Like vLLM, it ignores unknown names in an adapter."""

import copy
import json
import math
import select
import socket
import socketserver
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import torch
import transformers
from safetensors.torch import load_file

_LOADING = threading.Lock()  # transformers cannot load on two threads at once.
_DEV = {"pause", "resume", "sleep", "wake_up", "weight_info", "collective_rpc", "update_weight_version"}


def _load(folder):
    with _LOADING:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def unpack(packed, info, buffer_size, alignment):
    """Yield the names and tensors of a packed broadcast. The alignment is 1 up to vLLM 0.34, then 16."""
    assert len(packed) <= buffer_size - buffer_size % alignment  # Or vLLM would expect a second broadcast.
    end = 0
    for name, dtype_name, shape in zip(info["names"], info["dtype_names"], info["shapes"], strict=True):
        dtype, start = getattr(torch, dtype_name), end + -end % alignment
        end = start + math.prod(shape) * dtype.itemsize
        yield name, packed[start:end].view(dtype).view(shape)
    assert end == len(packed)


class Refusal(Exception):
    """The server answers a request with this status and message."""


class FakeVllm(ThreadingHTTPServer):
    """A server with a method for each of vLLM's routes, which a test may replace."""

    request_queue_size = 1024

    def __init__(self, folder, port=0, name=None, key="", dev=True):
        super().__init__(("127.0.0.1", port), _Handler)
        self.folder, self.name, self.key, self.dev = folder, name or str(folder), key, dev
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.wrapped = "text_config" in json.loads(Path(folder, "config.json").read_text())
        self.spans, self.processed, self.ignored, self.spoil = True, True, (), lambda choice: None
        self.alignment, self.vllm_env = 16, {"VLLM_RELOAD_MODE": "auto"}
        self.multimodal_config = {"language_model_only": True, "limit_per_prompt": {}}
        self.calls, self.requests, self.connections = [], [], set()
        self.hold_at, self.release, self.held, self.aborted = None, threading.Event(), [], 0
        self.network = _load(folder)
        self._original = copy.deepcopy(self.network)
        self.forget()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def forget(self):
        """A restart, too quick to be seen."""
        self.network, self.adapters, self.label, self.cache = copy.deepcopy(self._original), {}, "default", {}
        self.running, self.asleep, self.updating = threading.Event(), False, False
        self.running.set()

    def kill(self):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*_)

    def health(self, _):
        pass

    def models(self, _):
        adapters = [{"id": name, "parent": self.name} for name in self.adapters]
        return {"data": [{"id": self.name, "root": str(self.folder), "parent": None}, *adapters]}

    def _parameter(self, network, name):
        if self.wrapped and not name.startswith(("model.language_model.", "lm_head.")):
            return None
        known = dict(network.named_parameters())
        return (
            None if any(each in name for each in self.ignored) else known[name.replace("language_model.", "")]
        )

    def load_lora_adapter(self, body):
        folder, network = Path(body["lora_path"]), copy.deepcopy(self.network)
        if body["lora_name"] in self.adapters:
            raise Refusal(400, f"The lora adapter '{body['lora_name']}' has already been loaded.")
        config = json.loads((folder / "adapter_config.json").read_text())
        tensors = load_file(folder / "adapter_model.safetensors")
        for name, down in tensors.items():
            target = name.removeprefix("base_model.model.").replace(".lora_A", "")
            if ".lora_A." in name and (parameter := self._parameter(network, target)) is not None:
                parameter.data += (
                    tensors[name.replace("_A.", "_B.")] @ down * config["lora_alpha"] / config["r"]
                )
        self.adapters[body["lora_name"]] = network

    def unload_lora_adapter(self, body):
        if not self.adapters.pop(body["lora_name"], None):
            raise Refusal(404, "no such adapter")

    def pause(self, _):
        self.running.clear()

    def resume(self, _):
        self.running.set()

    def sleep(self, _):
        self.asleep = True

    def wake_up(self, _):
        self.asleep = False

    def weight_info(self, _):
        return {"weight_version": self.label}

    def update_weight_version(self, body):
        self.label = body["new_version"]

    def collective_rpc(self, body):
        assert body["method"] == "reload_weights" and not self.running.is_set() and not self.asleep
        if not self.ignored:
            self.network = _load(body["kwargs"]["weights_path"])

    def server_info(self, _):
        model = {"multimodal_config": self.multimodal_config if self.wrapped else None}
        return {"vllm_env": self.vllm_env, "vllm_config": {"lora_config": None, "model_config": model}}

    def get_world_size(self, _):
        return {"world_size": 2}

    def init_weight_transfer_engine(self, body):
        info = body["init_info"]
        assert info.pop("packed")
        self.buffer_size = info.pop("packed_buffer_size_bytes")
        self.inbox = self.nccl.enter(**info)

    def start_weight_update(self, _):
        assert not self.running.is_set()
        self.updating = True

    def update_weights(self, body):
        assert self.updating
        info, network = body["update_info"], copy.deepcopy(self.network)
        for name, tensor in unpack(self.inbox.get(timeout=60), info, self.buffer_size, self.alignment):
            self._parameter(network, name).data = tensor
        self.network = network

    def finish_weight_update(self, _):
        assert self.updating
        self.updating = False

    @torch.no_grad()
    def completions(self, body, connection):
        if body["model"] != self.name and body["model"] not in self.adapters:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        assert not self.asleep
        self.requests.append(body)
        adapter, prompt = self.adapters.get(body["model"]), body["prompt"]
        ids, logprobs, spans = [], [], []
        generator = torch.Generator().manual_seed(body["seed"])
        while len(ids) < body["max_tokens"] and not (ids and ids[-1] in body["stop_token_ids"]):
            if len(ids) == self.hold_at and body["max_tokens"] > 1:
                self._hold(connection)
            self.running.wait()
            rows = (adapter or self.network)(torch.tensor([prompt + ids])).logits[0]
            if not ids:  # The prefix cache, which knows nothing of weights.
                rows = self.cache.setdefault((body["model"], body["cache_salt"], *prompt), rows)
            logits = rows[-1] / (body["temperature"] or 1e-5)
            if allowed := body.get("allowed_token_ids"):
                logits = logits.where(
                    torch.isin(torch.arange(len(logits)), torch.tensor(allowed)), -torch.inf
                )
            if not spans or spans[-1]["version"] != self.label:
                spans.append({"version": self.label, "start": len(ids)})
            ids.append(int(logits.softmax(-1).multinomial(1, generator=generator)))
            logprobs.append(float((logits if self.processed else rows[-1]).log_softmax(-1)[ids[-1]]))
            spans[-1]["end"] = len(ids)
        reason = "stop" if ids[-1] in body["stop_token_ids"] else "length"
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}
        if wanted := body.get("logprob_token_ids"):
            row = logits.log_softmax(-1)
            choice["logprobs"]["top_logprobs"] = [{f"token_id:{n}": float(row[n]) for n in wanted}]
        if body.get("prompt_logprobs") is not None:
            rows = (adapter or self.network)(torch.tensor([prompt])).logits[0].log_softmax(-1)
            entries = [{str(n): {"logprob": float(row[n])}} for row, n in zip(rows, prompt[1:], strict=False)]
            choice["prompt_logprobs"] = [None, *entries]
        if self.spans and body.get("return_weight_versions"):
            choice["weight_versions"] = spans
        self.spoil(choice)
        return {"choices": [choice]}

    def _hold(self, connection):
        self.held.append(connection)
        while not self.release.wait(0.1):
            waiting = select.poll()
            waiting.register(connection, select.POLLIN)
            if waiting.poll(0):
                self.aborted += 1
                raise ConnectionResetError


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server, path = self.server, urlsplit(self.path).path
        server.connections.add(self.connection)
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        route = path.removeprefix("/v1").strip("/")
        server.calls += [self.path] * (route != "health")
        try:
            if server.key and route != "health" and self.headers["authorization"] != f"Bearer {server.key}":
                raise Refusal(401, "Unauthorized")
            if route in _DEV and not server.dev:
                raise Refusal(404, "Not Found")
            status, reply = 200, getattr(server, route)(body, *[self.connection] * (route == "completions"))
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        except (AssertionError, AttributeError) as error:
            status, reply = 500, {"error": {"message": repr(error)}}
        data = b"" if reply is None else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json" if data else "text/plain")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


_PROGRAM = """
import json, os, socket, sys
link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
link.sendall(json.dumps([sys.argv[2:], dict(os.environ), os.getpid()]).encode() + b"\\n")
sys.exit(link.recv(1000).decode())
"""


class Program(socketserver.ThreadingTCPServer):
    """A stand-in for the `vllm` program.

    `command` starts a light process. While that lives, a FakeVllm runs here, where torch is loaded already.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Starter)
        self.command = [sys.executable, "-S", "-c", _PROGRAM, str(self.server_address[1])]
        self.started, self.failure = [], ""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Starter(socketserver.StreamRequestHandler):
    def handle(self):
        argv, env, pid = json.loads(self.rfile.readline())
        if self.server.failure:
            self.wfile.write(self.server.failure.encode())
            return
        port, name = (argv[argv.index(option) + 1] for option in ("--port", "--served-model-name"))
        fake = FakeVllm(argv[1], int(port), name, env["VLLM_API_KEY"], "VLLM_SERVER_DEV_MODE" in env)
        fake.argv, fake.env, fake.pid, fake.alive = argv, env, pid, True
        self.server.started.append(fake)
        with suppress(OSError):
            self.rfile.read()
        fake.kill()
        fake.alive = False
