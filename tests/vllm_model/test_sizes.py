"""Real servers of different tensor-parallel sizes give the uncached tokens from each other's KV."""

import pytest
import transformers
from server import TINY, Answer, Server, prompt, save_random_model, stop_coordinator

import kvferry
from fleets import KEY
from namespaces import Network, needs_namespaces
from redis_servers import Server as RedisServer
from redis_servers import needs_redis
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


@needs_redis
@needs_namespaces
def test_one_rank_prefills_on_one_host_and_two_ranks_decode_on_another(stack, folder, monkeypatch):
    model, network = save_model(folder, kv_heads=4), Network(stack)
    first, second, third, _ = zip(PROMPTS, uncached_tokens(model), strict=True)
    with network.entered():
        directory = RedisServer(stack, folder, "--bind", "127.0.0.1", network.address, "--protected-mode", "no")
    monkeypatch.setenv("KVFERRY_PEERS_DIRECTORY", f"redis://{network.address}:{directory.port}")
    monkeypatch.setenv("KVFERRY_PEERS_KEY", KEY)

    def serve(host, *arguments):
        """The server starts its host's coordinator. Its own port is on that host's loopback."""
        admin = kvferry.Admin(address := str(folder / f"{host.address}.sock"))
        settings = {"host.size": "64MiB", "coordinator.address": address, "peers.address": f"{host.address}:7700"}
        stack.callback(stop_coordinator, admin)
        with host.entered():
            options = (f"--set={key}={value}" for key, value in settings.items())
            return stack.enter_context(Server(model, *arguments, *options)), admin

    here, there = network.add_host(), network.add_host()
    producer, producers_host = serve(here, "--role", "kv_producer")
    consumer, consumers_host = serve(there, "--role", "kv_consumer", *TWO_RANKS)

    def prefill(tokens):
        with here.entered():
            return producer.prefill(tokens)

    with there.entered():
        tokens, answer = first
        assert decode(consumer, tokens, prefill(tokens)) == Answer(len(tokens) - 1, answer)
        eventually(lambda: producers_host.status().counters.get("handoffs: delivered") == 1)
        assert consumers_host.status().counters["peers_read_bytes"] == producers_host.status().counters["lent_bytes"]

        tokens, answer = second  # an ordinary hit, with no handle
        with here.entered():
            producer.generate(tokens)
            producer.forget()
        producers_host.flush()
        assert consumer.generate(tokens) == Answer(HIT, answer)

        tokens, answer = third
        params = prefill(tokens)
        with network.without(here):
            assert decode(consumer, tokens, params) == Answer(0, answer)
