"""Servers of different tensor-parallel sizes share what does not depend on the size, and nothing else."""

from itertools import permutations

import pytest
from driver import carrying, prompt, setting
from layers import BLOCK, MLA, SLIDING_WITH, STATE, attention, spec_of
from vllm.v1.kv_cache_interface import KVQuantMode

PROMPT = prompt(1, 100)
HEADS = 4


@pytest.fixture
def sized(vllm):
    """Starts a server of one model with `HEADS` KV heads. `layers` makes its layers from the heads of a rank."""

    def sized(tp, layers=lambda heads: (attention(heads=heads),) * 2, **settings):
        return vllm(layers(max(HEADS // tp, 1)), tp=tp, kv_heads=HEADS, **settings)

    return sized


def quantized_checkpoint(**scheme):
    def adjust(config):
        config.model_config.quantization = "compressed-tensors"
        config.model_config.model_arch_config.quantization_config = {"kv_cache_scheme": scheme}

    return adjust


def packed(**packing):
    return {"layers": lambda heads: (attention(heads=heads, packing=packing),)}


def test_every_size_hits_what_every_other_has_stored_and_each_head_is_stored_once(sized, coordinator):
    engines = [sized(tp) for tp in (1, 2, 4, 8)]
    for number, (writer, reader) in enumerate(permutations(engines, 2)):
        assert [engine.generate(prompt(number, 100)).hit for engine in (writer, reader)] == [0, 96]
    page = 2 * spec_of(attention(heads=HEADS)).page_size_bytes
    assert coordinator.status().counters["stored_bytes"] == 12 * 6 * page


PORTABLE = {
    **{layout: {"layout": layout} for layout in ("LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")},
    "kernel blocks": {"kernel_block": BLOCK // 2},
    "pipeline stages": {"pp": 2},
    "full and sliding": {"layers": lambda heads: (attention(heads=heads), SLIDING_WITH[heads])},
    "MLA": {"layers": lambda heads: (MLA, MLA), "backend": "FLASHMLA"},
    "fp8 with a scale for each tensor": packed(kv_quant_mode=KVQuantMode.FP8_PER_TENSOR),
    "a quantized checkpoint": {"adjust": quantized_checkpoint(strategy="tensor")},
}
NOT_PORTABLE = {
    "states": {"layers": lambda heads: (STATE, STATE)},
    "a scale for each token and head": packed(kv_quant_mode=KVQuantMode.FP8_PER_TOKEN_HEAD),
    "a scale for each head": {"adjust": quantized_checkpoint(strategy="attn_head")},
    "heads in the back end's own slots": {"layers": lambda heads: packed(num_head_slots=heads)["layers"](heads)},
    "an unknown back end": {"backend": "CUSTOM"},
    "weights quantized at load": {"adjust": setting("model_config.quantization", "fp8")},
    "heads that the model does not declare": {
        "adjust": setting("model_config.model_arch_config.total_num_kv_heads", 3)
    },
}


@pytest.mark.parametrize("settings", PORTABLE.values(), ids=PORTABLE)
def test_sizes_share(sized, settings):
    assert [sized(tp, **settings).generate(PROMPT).hit for tp in (2, 1, 8)] == [0, 96, 96]


@pytest.mark.parametrize("settings", NOT_PORTABLE.values(), ids=NOT_PORTABLE)
def test_what_depends_on_the_size_is_shared_only_at_that_size(sized, vllm_log, settings):
    assert [sized(tp, **settings).generate(PROMPT).hit for tp in (2, 1, 2)] == [0, 0, 96]
    assert "is shared only at this tensor-parallel size, because" in vllm_log.text


def test_context_parallelism_is_not_portable(sized, vllm_log):
    sized(8, adjust=setting("parallel_config.decode_context_parallel_size", 2))
    assert "because decode context parallelism divides" in vllm_log.text


def test_ranks_are_not_taken_to_hold_the_same_head_on_the_word_of_the_config(vllm):
    """Each of the four ranks has a head of its own. Storing two of them would give the others wrong KV."""
    two_heads = setting("model_config.model_arch_config.total_num_kv_heads", 2)
    engines = [vllm((attention(heads=1),), tp=4, kv_heads=4, adjust=two_heads) for _ in range(2)]
    assert [engine.generate(PROMPT).hit for engine in engines] == [0, 96]


def test_weights_that_were_changed_in_memory_are_shared_only_at_their_size(sized):
    engines = [sized(tp) for tp in (2, 1, 2)]
    for engine in engines:
        engine.update_weights("two")
        engine.forget()
    assert [engine.generate(PROMPT).hit for engine in engines] == [0, 0, 96]


@pytest.mark.parametrize(("prefill_size", "decode_size"), [(1, 2), (8, 1)])
def test_a_handoff_crosses_sizes_with_its_partial_block(sized, prefill_size, decode_size):
    producer, consumer = sized(prefill_size, role="kv_producer"), sized(decode_size, role="kv_consumer")
    params = producer.generate(PROMPT, **carrying({"do_remote_decode": True})).params
    assert consumer.generate(PROMPT, **carrying(params)).hit == 99
    assert consumer.counters["received_handoffs"] == 1
