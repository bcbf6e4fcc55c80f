"""What it costs an engine to know its weights: the time added to its start, and the share of serving time.

    .venv/bin/python benchmarks/weight_checks.py transformers
    launch/setup-sglang && PYTHONPATH=.venvs/sglang PATH=.venvs/sglang/bin:$PATH \\
        .venvs/servers/bin/python benchmarks/weight_checks.py sglang

The model has the shape of SmolLM2-135M, with random weights in float32. Requests come one at a time, which is the
worst case, because the engine leaves idle for each. Each prompt is sent twice: a miss, then a hit. The time is taken
inside kvferry's own functions, since the difference between two whole runs is smaller than their noise.
"""

import argparse
import os
import runpy
import sys
import tempfile
import time
from collections import Counter
from functools import wraps
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvferry

SERVER_TOOLS = Path(__file__).parent.parent / "tests/sglang_server"
TIMES = "WEIGHT_CHECK_TIMES"  # names the file to which each process appends what it has measured


def make_model():
    """One with the shape of SmolLM2-135M."""
    torch.manual_seed(0)
    layers = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    shape = LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, eos_token_id=None, **layers)
    return LlamaForCausalLM(shape).eval()


def measure(owner, name):
    function = getattr(owner, name)

    @wraps(function)
    def timed(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds = time.perf_counter() - started
        with Path(os.environ[TIMES]).open("a") as file:
            print(name, seconds, file=file)
        return result

    setattr(owner, name, timed)


def take_times():
    """The seconds spent in each measured function since the last call."""
    file, totals = Path(os.environ[TIMES]), Counter()
    for name, seconds in map(str.split, file.read_text().splitlines()):
        totals[name] += float(seconds)
    file.write_text("")
    return totals


def serve_requests(generate, options):
    """Print the results. `generate` answers a prompt, and returns how long that took."""
    at_start, serving = take_times(), 0.0
    for prompt in torch.randint(3, 49152, (options.prompts, options.prompt_tokens)).tolist():
        serving += generate(prompt) + generate(prompt)
    checks = take_times()
    print(f"Added to the start: {at_start.total():.3f} s ({describe(at_start)})")
    print(f"Checks: {checks.total() / serving:.2%} of {serving:.1f} s of serving ({describe(checks)})")


def describe(times):
    return ", ".join(f"{name} {seconds * 1000:.0f} ms" for name, seconds in times.items())


def run_transformers(model, config, folder, options):
    from kvferry.engines.transformers import PrefixCache, identity, prefix_cache

    def generate(prompt):
        started = time.perf_counter()
        model.generate(torch.tensor([prompt]), max_new_tokens=options.new_tokens, do_sample=False)
        return time.perf_counter() - started

    for owner, name in (prefix_cache, "model_names"), (identity.Identity, "settings"), (identity.Identity, "weights"):
        measure(owner, name)
    with PrefixCache(model, config):
        serve_requests(generate, options)


def run_sglang(model, config, folder, options):
    sys.path.insert(0, str(SERVER_TOOLS))
    from servers import Server

    def generate(prompt):
        started = time.perf_counter()
        server.generate(prompt, options.new_tokens)
        return time.perf_counter() - started

    model.save_pretrained(folder / "model")
    with Server(folder / "model", folder / "server.log", config.coordinator.address, program=__file__) as server:
        serve_requests(generate, options)


def measure_sglang_process():
    sys.path.insert(0, str(SERVER_TOOLS))
    import stand_ins

    stand_ins.install()
    from kvferry.engines.common.weights import WeightTracker
    from kvferry.engines.sglang import server, storage

    measure(server, "record_load_start")
    measure(server.Server, "label")
    measure(storage, "watch_server")
    measure(storage, "identify_settings")
    measure(WeightTracker, "check_sample")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=["transformers", "sglang"])
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ[TIMES] = f"{name}/times"
        config = kvferry.Config.load(None, {"host.size": "512MiB", "coordinator.address": f"{name}/c.sock"})
        with kvferry.Coordinator(config):
            run = run_sglang if options.engine == "sglang" else run_transformers
            run(make_model(), config, Path(name), options)


if TIMES in os.environ:  # This is one of the SGLang server's processes.
    measure_sglang_process()
    if __name__ == "__main__":
        runpy.run_module("sglang.launch_server", run_name="__main__")
elif __name__ == "__main__":
    main()
