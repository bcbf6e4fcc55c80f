"""Real servers of different tensor-parallel sizes give the uncached tokens from each other's KV."""

import pytest
import transformers
from server import TINY, Answer, Server, prompt, save_random_model

from support import eventually

pytestmark = pytest.mark.timeout(900)

HIT = 384
PROMPTS = [prompt(number) for number in range(4)]
TWO_RANKS = "--tensor-parallel-size", "2"


def save_model(folder, kv_heads):
    shape = TINY | {"num_attention_heads": 4, "num_key_value_heads": kv_heads, "head_dim": 64}
    return save_random_model(transformers.LlamaConfig(**shape), folder / "model")


def uncached_tokens(model):
    with Server(model, cached=False) as reference:
        return [reference.generate(tokens).tokens for tokens in PROMPTS]


def decode(server, tokens, params):
    """The hit is taken from the metrics, because a decode server's answer does not count a handoff as cached."""
    hits = "vllm:external_prefix_cache_hits_total"
    before = server.metric(hits)
    answer = server.generate(tokens, kv_transfer_params=params)
    return Answer(server.metric(hits) - before, answer.tokens)


@pytest.mark.parametrize("kv_heads", [4, 1], ids=["two heads a rank", "more ranks than heads"])
def test_hits_and_handoffs_cross_sizes_both_ways(start, folder, kv_heads):
    model = save_model(folder, kv_heads)
    expected = zip(PROMPTS, uncached_tokens(model), strict=True)
    coordinator = start({"host.size": "256MiB"})
    with Server(model) as small, Server(model, *TWO_RANKS) as large:
        for writer, reader in (small, large), (large, small):
            tokens, answer = next(expected)
            assert writer.generate(tokens) == Answer(0, answer)
            writer.forget()
            assert reader.generate(tokens) == Answer(HIT, answer)

            tokens, answer = next(expected)
            assert decode(reader, tokens, writer.prefill(tokens)) == Answer(len(tokens) - 1, answer)
        eventually(lambda: coordinator.status().counters["handoffs: delivered"] == 2)
