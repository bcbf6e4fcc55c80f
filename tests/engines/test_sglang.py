"""The SGLang back end, made by SGLang's own factory and given its own host pools."""

import fnmatch
import hashlib
import os
import shutil
import signal
import sys
import threading
import time
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

import kvferry
from support import WAIT, at_rest, eventually, gone

pytest.importorskip("sglang", reason="run tests/run-sglang backend")
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
)
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context, get_parallel

# SGLang's settings import torchvision for image models, and no build of it suits CPU torch.
if "torchvision" not in sys.modules and not find_spec("torchvision"):
    import transformers.utils

    assert not transformers.utils.is_torchvision_available()  # which it remembers
    for module in "", ".io", ".transforms", ".transforms.functional":
        sys.modules[f"torchvision{module}"] = MagicMock()

PAGE, LAYERS, CPU = 4, 3, torch.device("cpu")
EXTRA = {
    "backend_name": "kvferry",
    "module_path": "kvferry.engines.sglang",
    "class_name": "KVFerryStorage",
    "interface_v1": 1,
}
SIZES = {"device_capacity_tokens": 32, "start_layer": 0, "end_layer": LAYERS, "pin_memory": False}


def layers(*shape, dtype=torch.bfloat16):
    tensors = tuple(torch.zeros(32, *shape, dtype=dtype) for _ in range(LAYERS))
    return tensors, torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)


def mha(layout="page_first", dtype=torch.bfloat16, ratio=2):
    (k, k_pointers), (v, v_pointers) = layers(2, 8, dtype=dtype), layers(2, 8, dtype=dtype)
    buffers = info.KVBuffers(k=k, v=v, k_data_ptrs=k_pointers, v_data_ptrs=v_pointers, layout=info.KVBufferLayout.NHD)
    device = info.MHABufferInfo(
        buffers=buffers, page_size=PAGE, head_num=2, head_dim=8, v_head_dim=8, dtype=dtype, device=CPU
    )
    return MHATokenToKVPoolHost(device, ratio, 0, PAGE, layout, **SIZES)


def mla(layout="page_first", ratio=2):
    buffers, pointers = layers(1, 24)
    device = info.MLABufferInfo(
        buffers=buffers,
        data_ptrs=pointers,
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        page_size=PAGE,
        kv_lora_rank=16,
        qk_rope_head_dim=8,
        kv_cache_dim=24,
        dtype=torch.bfloat16,
        device=CPU,
    )
    return MLATokenToKVPoolHost(device, ratio, 0, PAGE, layout, target_layer_num=LAYERS, **SIZES)


def mamba():
    device = info.MambaStateBufferInfo(temporal=torch.zeros(2, 8, 2, 4, 4), conv=(torch.zeros(2, 8, 6, 3),))
    return MambaPoolHost(device, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")


def hashes(count, prompt="a"):
    return [hashlib.sha256(f"{prompt} {page}".encode()).hexdigest() for page in range(count)]


def indices(pool, pages):
    return torch.cat([torch.arange(page * pool.page_size, (page + 1) * pool.page_size) for page in pages])


def scramble(pool):
    for buffer in pool.get_hybrid_pool_buffer():
        buffer.view(torch.uint8).random_()
    return pool


def contents(pool, pages):
    """Read through SGLang's copying call, which the back end does not use."""
    return [pool.get_data_page(page * pool.page_size).view(torch.uint8).numpy().tobytes() for page in pages]


@pytest.fixture
def server(stack, folder, tmp_path, monkeypatch):
    """Publishes a server's settings, as if it had started after the last change to its checkpoint."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("kvferry.engines.sglang.watcher._FIRST_WAIT", WAIT)
    (folder / "model.safetensors").write_text("first")
    started = SimpleNamespace(create_time=lambda: time.time() + 10)
    monkeypatch.setattr("kvferry.engines.sglang.server.psutil", SimpleNamespace(Process=lambda: started))

    def publish(**settings):
        stack.enter_context(get_context().override_server_args(**{"model_path": str(folder)} | settings))
        return started

    publish()
    return publish


@pytest.fixture
def attach(stack, coordinator, server):
    def attach(pool, extra=None, **ranks):
        config = HiCacheStorageConfig(
            **{"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1} | ranks,
            is_mla_model=isinstance(pool, MLATokenToKVPoolHost),
            enable_storage_metrics=False,
            is_page_first_layout=pool.layout == "page_first",
            model_name="model",
            extra_config=EXTRA | (extra or {}),
        )
        backend = StorageBackendFactory.create_backend("dynamic", config, pool)
        stack.callback(backend.close)
        backend.register_mem_pool_host(scramble(pool))
        backend.register_mem_host_pool_v2(pool, "kv")
        backend.on_host_pools_registered()
        return backend

    return attach


def store(backend, count=3):
    assert backend.batch_set_v1(hashes(count), indices(backend.mem_pool_host, range(count))) == [True] * count
    return backend


@pytest.mark.parametrize(
    ("make", "layout"),
    [(mha, layout) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")]
    + [(mla, layout) for layout in ("layer_first", "page_first", "page_first_direct")],
)
def test_another_server_gets_the_same_bytes_and_no_other_page_changes(attach, coordinator, make, layout):
    ours, theirs = make(layout), make(layout, ratio=3)
    writer, reader, keys = attach(ours), attach(theirs), hashes(5)
    assert writer.batch_set_v1(keys[:2], indices(ours, [7, 0])) == [True] * 2
    assert writer.batch_set_v1(keys[2:3], indices(ours, [ours.page_num - 1]), HiCacheStorageExtraInfo(keys[:2]))[0]
    assert (reader.batch_exists(keys), reader.batch_exists(keys[1:]), reader.exists(keys[3])) == (3, 2, False)

    targets = [theirs.page_num - 1, 2, 5]
    others = [page for page in range(theirs.page_num) if page not in targets]
    before = contents(theirs, others)
    assert reader.batch_get_v1(keys, indices(theirs, [*targets, 8, 9])) == [True, True, True, False, False]
    assert contents(theirs, targets) == contents(ours, [7, 0, ours.page_num - 1])
    assert contents(theirs, others) == before
    assert at_rest(coordinator.status())


def test_ranks_stages_layouts_and_dtypes_never_share_pages(attach):
    store(attach(mha(), tp_size=2))
    strangers = [
        attach(mha(), tp_size=2, tp_rank=1),
        attach(mha()),
        attach(mha(), tp_size=2, pp_size=2, pp_rank=1),
        attach(mha(), tp_size=2, attn_cp_size=2, attn_cp_rank=1),
        attach(mha("page_head"), tp_size=2),
        attach(mha(dtype=torch.float16), tp_size=2),
    ]
    assert [backend.batch_exists(hashes(3)) for backend in strangers] == [0] * 6
    assert attach(mha(), tp_size=2, dp_rank=1).batch_exists(hashes(3)) == 3


def test_mla_is_kept_once_but_its_state_space_pool_for_each_rank(attach, coordinator):
    ranks = [store(attach(mla(), tp_size=2, tp_rank=rank)) for rank in range(2)]
    assert coordinator.status().blocks == 3
    for rank in ranks:
        rank.register_mem_host_pool_v2(mamba(), "mamba")
        rank.batch_set_v2([PoolTransfer("mamba", torch.tensor([0]), keys=hashes(1))])
    assert coordinator.status().blocks == 5


@pytest.mark.parametrize(
    "change",
    [
        {"quantization": "fp8"},
        {"json_model_override_args": '{"rope_theta": 1}'},
        {"inkling2_loop_num_passes": 3},
        {"inkling2_loop_share_cache": "changed"},
        {"enable_deepseek_v4_fp4_indexer": True},
        {"attention_backend": "aiter"},
        {"speculative_algorithm": "EAGLE"},
    ],
    ids=str,
)
def test_servers_with_other_settings_never_share_pages(attach, server, change):
    store(attach(mha()))
    server(**change)
    assert attach(mha()).batch_exists(hashes(3)) == 0


def test_a_setting_or_variable_that_nobody_has_heard_of_gives_a_miss(attach, monkeypatch):
    store(attach(mha()))
    with monkeypatch.context() as patch:
        patch.setenv("SGLANG_NEW_KV_LAYOUT", "1")
        assert attach(mha()).batch_exists(hashes(3)) == 0
    known = get_context().resolved_server_args_dict()
    monkeypatch.setattr(type(get_context()), "resolved_server_args_dict", lambda _: known | {"new_rotary_trick": 1})
    assert attach(mha()).batch_exists(hashes(3)) == 0


def test_settings_that_do_not_change_kv_keep_the_hits(attach, server, monkeypatch):
    store(attach(mha()))
    monkeypatch.setenv("SGLANG_SERVICE_HOST", "127.0.0.1")  # Kubernetes sets this for a service named sglang.
    server(
        port=1,
        served_model_name="other",
        api_key="secret",
        random_seed=7,
        log_level="debug",
        mem_fraction_static=0.5,
        max_running_requests=3,
        attention_backend="triton",
        speculative_algorithm="NGRAM",
        speculative_num_draft_tokens=4,
        enable_lora=True,
        max_lora_rank=8,
        lora_target_modules=["all"],
        weight_version="2",
    )
    assert attach(mha()).batch_exists(hashes(3)) == 3


def test_every_ignored_name_is_one_of_sglangs_settings(server):
    from kvferry.engines.sglang.settings import _IGNORED

    names = [f"args.{name}" for name in get_context().resolved_server_args_dict()]
    assert [name for name in _IGNORED if name.startswith("args.") and not fnmatch.filter(names, name)] == []


def test_quantized_pages_are_shared_only_within_a_gpu_generation(attach):
    def on(capability, dtype):
        pool = mha(dtype=dtype)
        with patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda: capability):
            return attach(pool)

    store(on((10, 0), torch.uint8)), store(on((10, 0), torch.bfloat16))
    assert [on(capability, torch.uint8).batch_exists(hashes(3)) for capability in ((10, 0), (12, 0))] == [3, 0]
    assert on((12, 0), torch.bfloat16).batch_exists(hashes(3)) == 3


def test_a_copy_of_a_checkpoint_shares_pages(attach, server, folder, tmp_path):
    store(attach(mha()))
    shutil.copy(folder / "model.safetensors", tmp_path)
    server(model_path=f"{tmp_path}/")
    assert attach(mha()).batch_exists(hashes(3)) == 3


def test_two_checkpoints_at_one_path_never_share_pages(attach, folder):
    store(attach(mha()))
    (folder / "model.safetensors").write_text("other")
    assert attach(mha()).batch_exists(hashes(3)) == 0


@pytest.mark.parametrize("setting", ["speculative_draft_model_path", "quantization_param_path"])
def test_draft_models_and_kv_scales_are_known_by_their_contents(attach, server, tmp_path, setting):
    def start(name, contents):
        (tmp_path / name).write_text(contents)
        server(**{setting: str(tmp_path / name)}, speculative_algorithm="EAGLE")
        return attach(mha())

    store(start("one", "first"))
    assert start("copy", "first").batch_exists(hashes(3)) == 3
    assert start("one", "other").batch_exists(hashes(3)) == 0


def test_a_hub_model_shares_with_a_folder_of_the_same_contents(attach, server, tmp_path):
    def download(commit, contents):
        home = tmp_path / "models--maker--model"
        for name, text in (f"snapshots/{commit}/model.safetensors", contents), ("refs/main", commit):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        return attach(mha())

    store(attach(mha()))
    server(model_path="maker/model", download_dir=str(tmp_path))
    assert download("a" * 40, "first").batch_exists(hashes(3)) == 3
    assert download("b" * 40, "other").batch_exists(hashes(3)) == 0


@pytest.mark.parametrize("settings", [{"load_format": "dummy"}, {"model_path": "s3://bucket/model"}, {}])
def test_weights_that_cannot_be_identified_are_not_shared(attach, server, settings):
    process = server(**settings)
    if not settings:
        process.create_time = lambda: 0  # the files were written after the server started
    assert store(attach(mha())).batch_exists(hashes(3)) == 3
    assert attach(mha()).batch_exists(hashes(3)) == 0


def test_a_weights_version_separates_equal_weights_and_never_joins_different_ones(attach, folder):
    store(attach(mha(), {"weights_version": "1"}))
    assert [attach(mha(), {"weights_version": name}).batch_exists(hashes(3)) for name in "12"] == [3, 0]
    (folder / "model.safetensors").write_text("other")
    assert attach(mha(), {"weights_version": "1"}).batch_exists(hashes(3)) == 0


def test_a_hybrid_hit_ends_where_every_pool_has_what_it_needs(attach):
    writer, reader, keys = store(attach(mha()), 8), attach(mha()), hashes(9)
    for backend in writer, reader:
        for name, pool in ("mamba", mamba()), ("swa", mha()), ("draft", mha()):
            backend.register_mem_host_pool_v2(scramble(pool), name)
    ours, theirs = writer.registered_pools, reader.registered_pools
    for name, pages in ("mamba", [1]), ("mamba", [4]), ("mamba", [7]), ("swa", [3, 4, 5, 6, 7]), ("draft", range(6)):
        transfer = PoolTransfer(name, indices(ours[name], pages), keys=[keys[page] for page in pages])
        assert writer.batch_set_v2([transfer]) == {name: [True] * len(pages)}

    state = PoolTransfer("mamba", keys=["?"], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    window = PoolTransfer("swa", keys=["?", "?"], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    assert reader.batch_exists_v2(keys, [state]).restorable_prefix_pages == [2, 5, 8]
    assert reader.batch_exists_v2(keys, [state, window]).restorable_prefix_pages == [5, 8]
    found = reader.batch_exists_v2(keys, [state, window, PoolTransfer("draft")])
    assert (found.kv_hit_pages, found.extra_pool_hit_pages) == (5, {"kv": 8, "mamba": 8, "swa": 8, "draft": 6})

    wanted = [
        PoolTransfer("mamba", torch.tensor([9]), keys=keys[4:5]),
        PoolTransfer("swa", indices(theirs["swa"], [1, 0]), keys=keys[3:5]),
    ]
    assert reader.batch_get_v2(wanted) == {"mamba": [True], "swa": [True, True]}
    assert contents(theirs["mamba"], [9]) == contents(ours["mamba"], [4])
    assert contents(theirs["swa"], [1, 0]) == contents(ours["swa"], [3, 4])


def test_clear_forgets_the_models_pages(attach):
    backend = store(attach(mha()))
    backend.clear()
    assert backend.batch_exists(hashes(3)) == 0


def test_nested_options_reach_the_coordinator_that_the_back_end_starts(attach, stack, folder):
    nested = {"coordinator": {"address": f"{folder}/own.sock"}, "host": {"size": "8MiB"}}
    attach(mha(), nested | {"disk": {"path": f"{folder}/kv", "size": "64MiB"}})
    status = kvferry.Admin(f"{folder}/own.sock").status()
    stack.callback(eventually, lambda: gone(status.pid))
    stack.callback(os.kill, status.pid, signal.SIGTERM)
    assert "disk" in status.ledger.pools


def test_an_unsupported_release_is_refused_by_name(attach, monkeypatch):
    monkeypatch.setattr("sglang.__version__", "0.5.9")
    with pytest.raises(kvferry.ConfigError, match=r"does not support sglang 0\.5\.9"):
        attach(mha())


def test_a_dead_coordinator_gives_misses_until_it_is_back(attach, coordinator):
    backend, pages = store(attach(pool := mha())), indices(pool, range(3))
    os.kill(coordinator.pid, signal.SIGKILL)
    eventually(lambda: not coordinator.running)
    assert backend.batch_exists(hashes(3)) == 0
    assert backend.batch_get_v1(hashes(3), pages) == backend.batch_set_v1(hashes(3), pages) == [False] * 3
    coordinator.start()
    assert eventually(lambda: all(backend.batch_set_v1(hashes(3), pages)))


def test_what_cannot_be_served_is_refused_at_start_by_name(attach):
    with pytest.raises(kvferry.ConfigError, match="interface_v1"):
        attach(mha(), {"interface_v1": 0})
    with pytest.raises(kvferry.ConfigError, match=r"nearest valid one is 'host\.size'"):
        attach(mha(), {"host.sise": "1GiB"})
    with pytest.raises(kvferry.ConfigError, match="decode context parallelism"):
        attach(mla(), tp_size=2, dcp_size=2, logical_page_size=PAGE)
    state = mamba()
    state.slot_state_device_tensors = [torch.zeros(8)]
    with pytest.raises(kvferry.ConfigError, match="MambaPoolHost"):
        attach(mha()).register_mem_host_pool_v2(state, "mamba")


def test_sglangs_controller_attaches_backs_up_fetches_and_detaches(stack, coordinator, server, folder, monkeypatch):
    """SGLang compiles its hash for this, which takes half a minute the first time."""
    from sglang.srt.managers.cache_controller import HiCacheController, PrefetchOperation
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.mem_cache.utils import get_storage_hash_str

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=0, world_size=1)
    stack.callback(torch.distributed.destroy_process_group)
    for kind in "tp", "pp", "attn_cp", "attn_dcp":
        stack.enter_context(get_parallel().override(**{f"{kind}_size": 1, f"{kind}_rank": 0}))
    device = MHATokenToKVPool(64, PAGE, torch.bfloat16, 2, 8, LAYERS, "cpu", False, enable_alt_stream=False)
    allocator, group = SimpleNamespace(get_kvcache=lambda: device), torch.distributed.group.WORLD
    ours, theirs = pools = [scramble(mha()) for _ in range(2)]
    writer, reader = (
        HiCacheController(allocator, pool, PAGE, group, threading.Event(), io_backend="direct") for pool in pools
    )
    tokens = list(range(3 * PAGE))
    keys = get_storage_hash_str(tokens, page_size=PAGE)
    try:
        for controller in writer, reader:
            controller.attach_storage_backend("dynamic", PAGE, "model", dict(EXTRA))
        writer.write_storage(indices(ours, [3, 1, 2]), tokens, keys)
        assert writer.ack_backup_queue.get(timeout=WAIT).completed_tokens == len(tokens)
        fetch = PrefetchOperation("request", tokens)
        assert reader._storage_hit_query(fetch) == (keys, len(tokens))
        assert reader.page_get_func(fetch, keys, indices(theirs, [0, 5, 6])) == 3
        assert contents(theirs, [0, 5, 6]) == contents(ours, [3, 1, 2])
    finally:
        for controller in writer, reader:
            controller.detach_storage_backend()
    assert eventually(lambda: not coordinator.status().replicas)
