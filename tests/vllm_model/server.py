"""A real vLLM server on a CPU, on loopback."""

import os
import random
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import requests
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

import kvferry
from support import ROOT, eventually

_ARGUMENTS = [
    *("--host", "127.0.0.1", "--dtype", "float32", "--enforce-eager", "--max-model-len", "1024"),
    *("--kv-cache-memory-bytes", str(256 << 20), "--gpu-memory-utilization", "0.1", "--max-num-batched-tokens", "256"),
    *("--max-num-seqs", "4", "--enable-prompt-tokens-details", "--enable-prefix-caching", "--skip-tokenizer-init"),
]
_ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parent),  # for the worker extension in trainer.py
}
TINY = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # large enough for the greedy tokens to depend on the weights
    "tie_word_embeddings": False,
}


class Answer(NamedTuple):
    hit: int
    tokens: list[int]


def prompt(number, length=400):
    return random.Random(number).choices(range(100, 1000), k=length)


def save_random_model(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def stop_coordinator(admin):
    """One that a server has started outlives it."""
    with suppress(kvferry.Unavailable):
        process = psutil.Process(admin.status().pid)
        process.terminate()
        eventually(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


class Server:
    """With `cached`, it is started by `launch/vllm-serve`, and so uses the test's default address."""

    def __init__(self, model, *arguments, cached=True):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        start = [ROOT / "launch/vllm-serve"] if cached else ["-m", "vllm.entrypoints.openai.api_server", "--model"]
        self._command = [sys.executable, *start, model, *_ARGUMENTS, "--port", str(port), *arguments]

    def __enter__(self):
        self._process = psutil.Popen(self._command, env=os.environ | _ENVIRONMENT)
        try:
            eventually(self._healthy, timeout=400)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            family = [self._process, *self._process.children(recursive=True)]
            self._process.terminate()
            psutil.wait_procs([self._process], 20)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def generate(self, tokens, new=12, replica=None, **fields):
        body = {"prompt": tokens, "max_tokens": new, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        reply = self.post("/v1/completions", json=body | fields, headers=headers).json()
        details = reply["usage"].get("prompt_tokens_details") or {}
        return Answer(details.get("cached_tokens", 0), reply["choices"][0]["token_ids"])

    def prefill(self, tokens):
        """Asks as vLLM's disaggregation proxy does, and gives what it would pass on."""
        remote = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
        params = {"do_remote_decode": True, "do_remote_prefill": False, **remote}
        reply = self.post("/v1/completions", json={"prompt": tokens, "max_tokens": 1, "kv_transfer_params": params})
        return reply.json().get("kv_transfer_params")

    def forget(self):
        """Empty the device's prefix cache. Stores in flight end first."""
        assert self.post("/reset_prefix_cache").json()["success"]

    def metric(self, name):
        families = text_string_to_metric_families(requests.get(f"{self._url}/metrics", timeout=60).text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def post(self, path, check=True, **options):
        reply = requests.post(self._url + path, timeout=120, **options)
        assert reply.ok or not check, reply.text
        return reply

    def _healthy(self):
        assert psutil.wait_procs([self._process], 0.5)[1], "the server ended"
        with suppress(requests.ConnectionError):
            return requests.get(f"{self._url}/health", timeout=400).ok
