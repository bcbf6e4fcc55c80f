"""Real servers with a tiny random model, compared with one that has no cache."""

import json
import shutil

import pytest
import transformers
from server import TINY, Answer, Server, prompt, save_random_model

from support import cli, eventually

pytestmark = pytest.mark.timeout(900)

PROMPT, OTHER, HIT = prompt(1), prompt(2), 384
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


def test_a_hit_a_copy_elsewhere_and_an_update_in_place_give_the_uncached_tokens(start, folder):
    model = save_random_model(transformers.LlamaConfig(**TINY), folder / "model")
    with Server(model, *TRAINER, cached=False) as reference:
        old, old_other = (answer.tokens for answer in answers(reference, PROMPT, OTHER))
        update(reference, 1)
        new, new_other = (answer.tokens for answer in answers(reference, PROMPT, OTHER))
    assert old != new
    assert old_other != new_other

    start({"host.size": "256MiB"})
    with Server(model, *TRAINER) as server:
        assert answers(server, PROMPT, PROMPT) == [Answer(0, old), Answer(HIT, old)]

        update(server, 1)
        server.forget()
        assert answers(server, PROMPT, PROMPT, OTHER) == [Answer(0, new), Answer(HIT, new), Answer(0, new_other)]

        update(server, -1)  # with no reset after it, so that only a sample can notice
        assert answers(server, PROMPT) == [Answer(HIT, old)]
        eventually(lambda: server.metric("vllm:kvferry_weight_changes_total") == 2)

    copy = shutil.copytree(model, folder / "elsewhere" / "copy")
    settings = "--max-model-len", "768", "--served-model-name", "chat", "chat-v2"
    speculation = "--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 2})
    connector = "--kv-transfer-config", json.dumps(IN_MULTI_CONNECTOR)
    with Server(str(copy), *settings, *speculation, *connector, cached=False) as server:
        assert answers(server, PROMPT, OTHER) == [Answer(HIT, old), Answer(0, old_other)]
        eventually(lambda: server.metric("vllm:kvferry_loads_total") == 1)
        assert cli("clear", "--model", "chat-v2").returncode == 0
        assert answers(server, PROMPT) == [Answer(0, old)]
