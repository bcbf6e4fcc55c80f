"""A setting or a part of a request goes into the keys if it changes the KV, or might."""

from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from driver import carrying, hits, image, prompt, setting
from layers import FP8, FULL
from ranks import Model
from vllm.config import CacheConfig, MultiModalConfig, VllmConfig
from vllm.renderers.base import BaseRenderer

from kvferry.engines.common.settings import device_generation

PROMPT = prompt(1, 100)
SHORTER = setting("model_config.max_model_len", 256)

CHANGES_KV = {
    "fp8 format": {"cache_dtype": "fp8_e5m2"},
    "layout": {"layout": "LBHNC"},
    "pp": {"pp": 2},
    "dtype": {"layers": (FULL, FULL)},
    "override": {"adjust": setting("model_config.hf_config.rms_norm_eps", 1.0)},
    "unknown override": {"adjust": setting("model_config.hf_config.loop_count", 2)},
    "an encoder's override": {"adjust": setting("model_config.hf_config.visual_tokenizer_config", {"tau": 2})},
    "quantization": {"adjust": setting("model_config.quantization", "fp8")},
    "a plugin's option": {"adjust": setting("additional_config", {"kv_rounding": "down"})},
    "indexer dtype": {"adjust": setting("attention_config.indexer_kv_dtype", "mxfp4")},
}
LEAVES_KV = {
    "max_model_len": {"adjust": SHORTER},
    "n-gram speculation": {"speculation": {"method": "ngram", "num_speculative_tokens": 3}},
    "lora": {"lora": True},
    "batching and memory": {"budget": 64, "blocks": 50, "overlap": True, "gpu_memory_utilization": 0.5},
    "prefix caching off": {"enable_prefix_caching": False},
    "role": {"role": "kv_consumer"},
    "seed": {"adjust": setting("model_config.seed", 7)},
    "tokenizer": {"adjust": setting("model_config.tokenizer_revision", "v2")},
    "sleep mode": {"adjust": setting("model_config.enable_sleep_mode", True)},
    "served name": {"adjust": setting("model_config.served_model_name", "chat")},
}


@pytest.mark.parametrize("other", CHANGES_KV.values(), ids=CHANGES_KV)
def test_a_setting_that_changes_the_kv_is_a_miss(vllm, other):
    usual = {"layers": (FP8, FP8), "cache_dtype": "fp8_e4m3"}
    assert [vllm(**settings).generate(PROMPT).hit for settings in (usual, usual | other, usual)] == [0, 0, 96]


@pytest.mark.parametrize("other", LEAVES_KV.values(), ids=LEAVES_KV)
def test_a_setting_that_leaves_the_kv_as_it_is_costs_no_hit(vllm, other):
    assert [vllm(**settings).generate(PROMPT).hit for settings in ({}, other)] == [0, 96]


@pytest.mark.parametrize(("layer", "hit"), [(FP8, 0), (FULL, 96)], ids=["quantized", "plain"])
def test_quantized_kv_is_shared_only_within_a_gpu_generation(vllm, monkeypatch, layer, hit):
    """FlashInfer swizzles NVFP4's scales on SM100, and not on SM120."""

    def on(capability):
        def generation(dtype):
            with patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda: capability):
                return device_generation(dtype)

        monkeypatch.setattr("kvferry.engines.vllm.worker.device_generation", generation)
        return vllm((layer, layer)).generate(PROMPT).hit

    assert [on(capability) for capability in ((10, 0), (12, 0), (10, 0))] == [0, hit, 96]


def test_a_setting_that_kvferry_has_never_heard_of_is_a_miss(vllm):
    @dataclass
    class Forked(CacheConfig):
        novelty: int = 0

    def with_novelty(value):
        def adjust(config: VllmConfig):
            config.cache_config.__class__, config.cache_config.novelty = Forked, value

        return vllm(adjust=adjust)

    assert [with_novelty(value).generate(PROMPT).hit for value in (1, 2, 1)] == [0, 0, 96]


@pytest.mark.parametrize(
    ("name", "value", "hit"),
    [
        ("VLLM_SSM_CONV_STATE_LAYOUT", "DS", 0),
        ("VLLM_FLOAT32_MATMUL_PRECISION", "medium", 0),
        ("VLLM_NIXL_SIDE_CHANNEL_PORT", "5601", 96),
        ("VLLM_DP_RANK", "1", 96),
        ("VLLM_CPU_OMP_THREADS_BIND", "0-3", 96),
        ("VLLM_ALLOW_INSECURE_SERIALIZATION", "1", 96),
        ("CUDA_VISIBLE_DEVICES", "3", 96),
    ],
)
def test_environment_variables_count_as_settings(vllm, monkeypatch, name, value, hit):
    vllm().generate(PROMPT)
    assert vllm(after_load=lambda: monkeypatch.setenv(name, value)).generate(PROMPT).hit == hit


@pytest.mark.parametrize("model", ["longrope", "from a plugin"])
def test_max_model_len_counts_for_a_model_that_may_depend_on_it(vllm, monkeypatch, model):
    def engine(length):
        def adjust(config):
            config.model_config.max_model_len = length
            if model == "longrope":
                config.model_config.hf_config.rope_parameters["rope_type"] = "longrope"

        return vllm(adjust=adjust)

    if model == "from a plugin":
        monkeypatch.setattr(Model, "__module__", "some_plugin.models")
    assert [engine(length).generate(PROMPT).hit for length in (256, 320, 256)] == [0, 0, 96]


def test_a_drafter_that_reads_ahead_shares_a_block_only_if_the_next_token_is_the_same(vllm, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.hashes.unhashed_lookahead_tokens", lambda config: 1)
    vllm().generate(PROMPT)
    assert [vllm().generate([*PROMPT[:shared], 999, 999]).hit for shared in (64, 65)] == [48, 64]


def test_salts_keep_tenants_apart(vllm):
    one, two = {"cache_salt": "one"}, {"cache_salt": "two"}
    assert hits(vllm(), PROMPT, one, two, {}, one) == [0, 0, 0, 96]


def test_a_different_image_shares_only_the_blocks_before_it(vllm):
    assert hits(vllm(), PROMPT, *(image(name, 40, 20) for name in ("cat", "dog", "cat"))) == [0, 32, 96]


@pytest.mark.parametrize(("processor_cache_gb", "hit"), [(0, 32), (4, 96)])
def test_media_that_vllm_names_by_a_counter_end_what_is_cached(vllm, processor_cache_gb, hit):
    def engine():
        started = vllm(enable_prefix_caching=False)
        started.config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=processor_cache_gb)
        return started

    def first_image(engine):
        """Named as vLLM's front end names the image of its first request."""
        renderer = SimpleNamespace(model_config=engine.config.model_config, config=engine.config)
        renderer._validate_mm_uuids = lambda *_: None
        items = SimpleNamespace(get_all_counts=lambda: {"image": 1})
        names = BaseRenderer._process_mm_uuids(renderer, {}, items, {}, "renderer0-mm-1")
        return image(names["image"][0] if names else "a hash of its contents", 40, 20)

    one, two, decode = engine(), engine(), engine()
    params = one.generate(PROMPT, **first_image(one), **carrying({"do_remote_decode": True})).params
    assert two.generate(PROMPT, **first_image(two)).hit == hit
    assert decode.generate(PROMPT, **first_image(decode), **carrying(params)).hit == (99 if processor_cache_gb else 32)
    assert hits(two, prompt(2, 100), {}, {}) == [0, 96]


def test_a_request_for_prompt_logprobs_computes_everything(vllm, coordinator):
    assert hits(vllm(), PROMPT, {}, {"sampling": {"prompt_logprobs": 1}}) == [0, 0]
    assert coordinator.status().pins == 0
