"""What a miss costs under Transformers, against the same call with no cache.

    .venv/bin/python benchmarks/transformers_miss.py

Each round gives one new prompt to the same model in the same process, with and without `PrefixCache`, in alternating
order. Two equal calls can differ by more than the cache adds, so the time in the adapter's own code is given too.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter

import torch
from weight_checks import make_model

import kvferry
from kvferry.engines.transformers import PrefixCache

own_seconds = Counter()


def time_method(name):
    method = getattr(PrefixCache, name)

    def timed(*args):
        began = time.perf_counter()
        result = method(*args)
        own_seconds[name] += time.perf_counter() - began
        return result

    setattr(PrefixCache, name, timed)


def seconds_for(generate, prompt, new_tokens):
    began = time.perf_counter()
    generate(prompt, max_new_tokens=new_tokens, do_sample=False)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--new-tokens", type=int, default=24)
    options = parser.parse_args()
    model, cold, misses = make_model(), [], []
    warm_up, *prompts = torch.randint(3, model.config.vocab_size, (options.rounds + 1, 1, options.prompt_tokens))
    plain = model.generate
    time_method("_before_forward"), time_method("_store")
    with tempfile.TemporaryDirectory() as folder:
        config = kvferry.Config.load(None, {"host.size": "512MiB", "coordinator.address": f"{folder}/c.sock"})
        with kvferry.Coordinator(config), PrefixCache(model, config) as cache:
            seconds_for(model.generate, warm_up, options.new_tokens)
            own_seconds.clear()
            for number, prompt in enumerate(prompts):
                for generate, times in [(plain, cold), (model.generate, misses)][:: (-1) ** number]:
                    times.append(seconds_for(generate, prompt, options.new_tokens))
            assert not cache.hit_tokens + cache.faulted_calls + cache.bypassed.total()
    slower = [miss / alone - 1 for miss, alone in zip(misses, cold, strict=True)]
    error = statistics.stdev(slower) / len(slower) ** 0.5
    before, after = (1000 * own_seconds[name] / len(cold) for name in ("_before_forward", "_store"))
    print(f"No cache: {1000 * statistics.mean(cold):,.0f} ms. A miss: {statistics.mean(slower):+.1%} ± {error:.1%}")
    print(
        f"In the adapter: {own_seconds.total() / sum(cold):.1%} ({before:.0f} ms to look up, {after:.0f} ms to store)"
    )


if __name__ == "__main__":
    main()
