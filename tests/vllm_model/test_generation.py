"""The same greedy tokens as a server without the cache, whatever happens to the cache."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import safetensors.torch
import torch
import transformers
from server import TINY, Answer, Server, prompt, save_random_model, stop_coordinator

import kvferry
from kvferry.device.host_pool import PoolMapping
from kvferry.manager.link import Link
from support import WAIT, at_rest, eventually

pytestmark = pytest.mark.timeout(1200)

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
# The CPU build makes a pipeline stage's input buffers only as it warms up, which it skips in eager mode.
TRACED = "--no-enforce-eager", "--compilation-config", '{"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}'
SHAPES = {
    "tp1": (SMOL,),
    "tp2": (GPT2, "--tensor-parallel-size", "2"),
    "dp2": (SMOL, "--data-parallel-size", "2"),
    "pp2": (GPT2, "--pipeline-parallel-size", "2", *TRACED),
}
PROMPT, HIT = prompt(1), 384
POOL = {"host.size": "256MiB"}


@cache
def uncached(*arguments):
    """The first turn's tokens, and the second turn's prompt and tokens."""
    with Server(*arguments, cached=False) as server:
        first = server.generate(PROMPT, new=130).tokens
        server.forget()
        return first, (turn := PROMPT + first + prompt(2, 20)), server.generate(turn).tokens


def spoil_the_pool(coordinator):
    link = Link(coordinator.address, None, "worker", WAIT)
    link.notify("send_pool")
    fd, record_fd = link.wire.receive_descriptors(2, WAIT)
    os.close(record_fd)
    pool = PoolMapping(fd)
    pool.buffer[:] = bytes(pool.size)
    pool.close()
    os.close(fd)
    link.close()


@pytest.mark.parametrize("shape", SHAPES)
def test_tokens_are_the_same_after_a_hit_a_restart_a_read_from_disk_and_a_kill(folder, stack, start, shape):
    model = SHAPES[shape][0]
    first, turn, second = uncached(model)
    hit = Answer(HIT, first[:12])
    one, other = (0, 1) if shape == "dp2" else (None, None)
    settings = POOL | {"disk.path": folder / "disk", "disk.size": "1GiB"}
    arguments = [*SHAPES[shape], *(f"--set={key}={value}" for key, value in settings.items())]
    stack.callback(stop_coordinator, kvferry.Admin())

    with Server(*arguments) as server:  # starts a coordinator
        assert server.generate(PROMPT, new=130, replica=one) == Answer(0, first)
        server.forget()
        assert server.generate(PROMPT, replica=other) == hit
        server.forget()
        assert server.generate(turn, replica=other) == Answer(512, second)
        server.forget()
        eventually(lambda: at_rest(kvferry.Admin().status()))
        eventually(lambda: server.metric("vllm:kvferry_loads_total") == 2)

    stop_coordinator(kvferry.Admin())
    coordinator = start(settings)  # its pool is empty, because no worker is left to keep the last one
    with Server(*arguments) as server, ThreadPoolExecutor() as threads:  # joins it
        assert server.generate(PROMPT) == hit
        assert coordinator.status().counters["disk_read_bytes"]
        server.forget()

        spoil_the_pool(coordinator)  # the control
        wrong = server.generate(PROMPT)
        assert wrong.hit == HIT
        assert wrong.tokens != hit.tokens
        server.forget()

        coordinator.pause()
        answer = threads.submit(server.generate, PROMPT)
        eventually(lambda: any(replica.transfers for replica in coordinator.status().replicas))
        os.kill(coordinator.pid, signal.SIGKILL)
        assert answer.result().tokens == hit.tokens
        eventually(lambda: server.metric("vllm:kvferry_failed_loads_total") == 1)


HYBRIDS = {
    "sliding": lambda: transformers.Gemma3TextConfig(
        **TINY, head_dim=64, sliding_window=160, layer_types=["sliding_attention", "full_attention"] * 2
    ),
    "states": lambda: transformers.GraniteMoeHybridConfig(
        **TINY,
        layer_types=["mamba", "attention"] * 2,
        num_local_experts=0,
        shared_intermediate_size=256,
        mamba_n_heads=4,
        mamba_d_head=64,
        mamba_d_state=16,
    ),
}


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_model_with_random_weights_gives_the_same_tokens_after_a_hit(start, tmp_path, kind):
    # With or without a connector, the CPU build fails if it has to keep a state from the middle of a step.
    arguments = save_random_model(HYBRIDS[kind](), tmp_path), "--max-num-batched-tokens", "128"
    first, turn, second = uncached(*arguments)
    coordinator = start(POOL)
    with Server(*arguments) as server:
        assert len(coordinator.status().replicas) == 2
        assert server.generate(PROMPT, new=130) == Answer(0, first)
        server.forget()
        assert server.generate(PROMPT) == Answer(HIT, first[:12])
        server.forget()
        again = server.generate(turn)
        assert (again.hit >= HIT, again.tokens) == (True, second)
        server.forget()
        spoil_the_pool(coordinator)
        assert server.generate(PROMPT).tokens != first[:12]


def test_a_prefill_server_and_a_decode_server_give_the_tokens_of_one(start):
    first, turn, second = uncached(SMOL)
    coordinator = start(POOL)
    with Server(SMOL, "--role", "kv_producer") as producer, Server(SMOL, "--role", "kv_consumer") as consumer:

        def decode(tokens, params, **fields):
            before = consumer.metric("vllm:external_prefix_cache_hits_total")
            answer = consumer.generate(tokens, kv_transfer_params=params, **fields)
            consumer.forget()
            return Answer(consumer.metric("vllm:external_prefix_cache_hits_total") - before, answer.tokens)

        assert decode(PROMPT, producer.prefill(PROMPT), new=130) == Answer(len(PROMPT) - 1, first)
        assert decode(turn, producer.prefill(turn)) == Answer(len(turn) - 1, second)
        eventually(lambda: coordinator.status().counters["handoffs: delivered"] == 2)

        assert decode(PROMPT, producer.prefill(prompt(3))) == Answer(HIT, first[:12])  # another prompt's handle
        refused = {"prompt": PROMPT, "max_tokens": 5000, "kv_transfer_params": producer.prefill(PROMPT)}
        assert consumer.post("/v1/completions", check=False, json=refused).status_code == 400
        eventually(lambda: at_rest(coordinator.status()))
        assert coordinator.status().counters["handoffs: aborted"] == 2

        params = producer.prefill(PROMPT)
        producer.forget()
        spoil_the_pool(coordinator)  # the control
        assert decode(PROMPT, params).tokens != first[:12]

        params = producer.prefill(PROMPT)
        os.kill(coordinator.pid, signal.SIGKILL)
        assert decode(PROMPT, params).tokens == first[:12]
        assert producer.prefill(PROMPT) is None


def save_random_adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    shapes = {"A": (8, TINY["hidden_size"]), "B": (TINY["hidden_size"], 8)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": 0.2 * torch.randn(shape)
        for layer in range(TINY["num_hidden_layers"])
        for module in settings["target_modules"]
        for half, shape in shapes.items()
    }
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def test_an_adapter_is_known_by_what_the_worker_has_loaded(start, folder, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    model = save_random_model(transformers.LlamaConfig(**TINY), folder / "model")
    one, two = (save_random_adapter(folder / name, seed) for seed, name in enumerate(("one", "two")))
    arguments = model, "--enable-lora", "--lora-modules", f"one={one}", f"two={two}"
    with Server(*arguments, cached=False) as server:
        base, first, second = (server.generate(PROMPT, model=name).tokens for name in (model, "one", "two"))
    assert base != first != second

    start(POOL)
    with Server(*arguments) as server:

        def answer(name):
            server.forget()
            return server.generate(PROMPT, model=name)

        assert [answer(name) for name in (model, "one", "one")] == [(0, base), (0, first), (HIT, first)]
        save_random_adapter(one, 1)  # now a copy of the second
        assert answer("one") == (HIT, first)
        server.post("/v1/load_lora_adapter", json={"lora_name": "one", "lora_path": str(one), "load_inplace": True})
        assert [answer(name) for name in ("one", "two")] == [(0, second), (HIT, second)]
