"""Real servers with a tiny random model, compared with one that has no cache."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from server import TINY, Answer, Server, prompt, save_random_model

import kvferry
from integration.test_take_over import NEXT_RELEASE, Served, copy_of_package
from support import cli, eventually, gone

pytestmark = pytest.mark.timeout(900)

PROMPT, OTHER, KEPT, HIT = prompt(1), prompt(2), prompt(3), 384
TRAINER = "--worker-extension-cls", "trainer.Trainer"
KVFERRY = {"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.engines.vllm", "kv_role": "kv_both"}
IN_MULTI_CONNECTOR = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"connectors": [KVFERRY]},
}


def update(server, rows):
    server.post("/collective_rpc", json={"method": "roll_embeddings", "args": [str(rows)]})


def answers(server, *prompts):
    """Each on an empty device."""
    found = []
    for tokens in prompts:
        found.append(server.generate(tokens))
        server.forget()
    return found


def under_load(server, event, tokens):
    """No request fails, or gives other tokens, while `event` replaces the coordinator. Afterwards the entries hit."""
    first = kvferry.Admin().status().pid
    with ThreadPoolExecutor(1) as thread:
        happening = thread.submit(event)
        while not (happening.done() and gone(first)):
            assert answers(server, PROMPT)[0].tokens == tokens
        happening.result()
    eventually(lambda: cli("status").returncode == 0 and kvferry.Admin().status().blocks)
    eventually(lambda: has_joined() and server.metric("vllm:kvferry_connected"))


def has_joined():
    return any(rank.state == "alive" for replica in kvferry.Admin().status().replicas for rank in replica.ranks)


def test_hits_give_the_uncached_tokens_through_updates_a_crash_an_upgrade_and_in_a_copy_elsewhere(stack, folder):
    model = save_random_model(transformers.LlamaConfig(**TINY), folder / "model")
    with Server(model, *TRAINER, cached=False) as reference:
        old, old_other, kept = (answer.tokens for answer in answers(reference, PROMPT, OTHER, KEPT))
        update(reference, 1)
        new, new_other = (answer.tokens for answer in answers(reference, PROMPT, OTHER))
    assert old != new
    assert old_other != new_other

    stack.callback(cli, "stop")
    with Server(model, *TRAINER, "--set=host.size=256MiB") as server:
        eventually(lambda: server.metric("vllm:kvferry_connected"))  # although it has had no request
        assert answers(server, PROMPT, PROMPT) == [Answer(0, old), Answer(HIT, old)]

        update(server, 1)
        server.forget()
        assert answers(server, PROMPT, PROMPT, OTHER) == [Answer(0, new), Answer(HIT, new), Answer(0, new_other)]

        update(server, -1)  # with no reset after it, so that only a sample can notice
        assert answers(server, PROMPT) == [Answer(HIT, old)]
        eventually(lambda: server.metric("vllm:kvferry_weight_changes_total") == 2)

        # `KEPT` is not asked for during these events, so it cannot have been stored again.
        assert answers(server, KEPT) == [Answer(0, kept)]
        under_load(server, lambda: os.kill(kvferry.Admin().status().pid, signal.SIGKILL), old)
        assert answers(server, KEPT) == [Answer(HIT, kept)]
        later = copy_of_package(folder, NEXT_RELEASE)
        under_load(server, lambda: Served(stack, "--replace", settings={"host.size": "320MiB"}, package=later), old)
        assert kvferry.Admin().status().version.startswith("9.9.9")
        assert answers(server, KEPT) == [Answer(HIT, kept)]

    copy = shutil.copytree(model, folder / "elsewhere" / "copy")
    settings = "--max-model-len", "768", "--served-model-name", "chat", "chat-v2"
    speculation = "--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 2})
    connector = "--kv-transfer-config", json.dumps(IN_MULTI_CONNECTOR)
    with Server(str(copy), *settings, *speculation, *connector, cached=False) as server:
        assert answers(server, PROMPT, OTHER) == [Answer(HIT, old), Answer(0, old_other)]
        eventually(lambda: server.metric("vllm:kvferry_loads_total") == 1)
        assert cli("clear", "--model", "chat-v2").returncode == 0
        assert answers(server, PROMPT) == [Answer(0, old)]

        assert cli("stop").returncode == 0
        eventually(lambda: not server.metric("vllm:kvferry_connected"))  # although it is idle
        assert answers(server, PROMPT) == [Answer(0, old)]
        eventually(lambda: server.metric("vllm:kvferry_faulted_requests_total") == 1)
