"""The kinds of layer that the tests build models from, described in the way that the installed vLLM takes them."""

from dataclasses import replace

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK = 16
WINDOW = 40
CHUNK = 3 * BLOCK
HAS_LAYER_CONFIGS = hasattr(managers.FullAttentionManager, "layer_config")  # from 0.35; before, a spec said it all
KEEPS_LAST_STATE = hasattr(managers.MambaManager, "cache_blocks_on_free")  # from 0.35: that at the end of an answer


def spec_of(layer):
    return layer.spec if HAS_LAYER_CONFIGS else layer


def attention(kind="FullAttention", block=BLOCK, dtype=torch.float16, heads=2, packing=None, **parameters):
    """`heads` are those of one rank."""
    shape = {"block_size": block, "num_kv_heads": heads, "head_size": 8, "dtype": dtype} | (packing or {})
    if HAS_LAYER_CONFIGS:
        return getattr(managers, f"{kind}Manager").layer_config(specs.AttentionSpec(**shape), **parameters)
    return getattr(specs, f"{kind}Spec")(**shape, **parameters)


FULL = attention()
PAGE = spec_of(FULL).page_size_bytes  # of one layer; the same for all but FP8
FP8 = attention(dtype=torch.uint8)
SLIDING_WITH = {heads: attention("SlidingWindow", heads=heads, sliding_window=WINDOW) for heads in (1, 2, 4)}
SLIDING = SLIDING_WITH[2]
WIDE_SLIDING = attention("SlidingWindow", 2 * BLOCK, heads=1, sliding_window=WINDOW)
CHUNKED = attention("ChunkedLocalAttention", attention_chunk_size=CHUNK)
MLA = specs.MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=32, dtype=torch.float16, max_tp_shards=1)
STATE = specs.MambaSpec(block_size=BLOCK, shapes=((10, 8),), dtypes=(torch.float32,), page_size_padded=PAGE)
if HAS_LAYER_CONFIGS:
    MLA = managers.FullAttentionManager.layer_config(MLA)
    STATE = managers.MambaManager.layer_config(STATE, enable_prefix_caching=True)
else:
    STATE = replace(STATE, mamba_cache_mode="align")

MODELS = {
    "dense": {},
    "fp8": {"layers": (FP8, FP8), "cache_dtype": "fp8"},
    "mla": {"layers": (MLA, MLA), "tp": 2},
    "tp and pp": {"layers": (FULL,) * 4, "tp": 2, "pp": 2},
    "sliding": {"layers": (SLIDING, SLIDING)},
    "full and sliding": {"layers": (FULL, SLIDING, SLIDING), "tp": 2},
    "two block sizes": {"layers": (FULL, WIDE_SLIDING)},
    "chunked attention": {"layers": (FULL, CHUNKED)},
    "states": {"layers": (STATE, STATE)},
    "full and states": {"layers": (FULL, STATE, STATE), "tp": 2},
    "a stage without attention": {"layers": (STATE, STATE, FULL, SLIDING), "pp": 2},
}
