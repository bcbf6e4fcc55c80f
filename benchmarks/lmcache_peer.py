"""LMCache as a `--peer` of `kvferry bench`, through the adapters that its vLLM connector uses."""

import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ.update(LMCACHE_TRACK_USAGE="false", DO_NOT_TRACK="1", VLLM_NO_USAGE_STATS="1", LMCACHE_LOG_LEVEL="ERROR")

import msgspec
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.multiprocess import native_completion
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from kvferry.cli.benchmarks.dispatcher import Handlers, Submit
from kvferry.cli.benchmarks.harness import Cache, Prompt
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.config import Config, ModelConfig
from kvferry.errors import Unavailable

TIMEOUT = 120.0
SETTINGS = {
    "lmcache.mp.mp_transfer_mode": "engine_driven",
    "lmcache.mp.nonblocking_lookup_status": False,  # it waits for the answer, where polling would fight it for the GIL
    "lmcache.mp.mq_timeout": TIMEOUT,
}


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise Unavailable(f"could not {what} in {TIMEOUT:g} s")
        time.sleep(0.001)


class LMCache(Cache):
    def __init__(self, stack: ExitStack, url: str, kv: SyntheticKv, model: ModelConfig, folder: Path | None) -> None:
        super().__init__(kv, model)
        alone = adapters.ParallelStrategy(False, vllm_world_size=1, vllm_worker_id=0, tp_size=1, pp_size=1, n_servers=1)
        common = zmq.Context.instance(), model.name, model.block_tokens, alone
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([url], *common, extra_config=SETTINGS)
        stack.callback(self._scheduler.shutdown)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, *common, extra_config=SETTINGS)
        stack.callback(self._worker.shutdown)
        layers = {str(layer): tensor for layer, tensor in enumerate(kv.tensors)}
        self._worker.register_kv_caches(layers, layout_hints={"kv_layout": "NHD"})
        self._folder, self.chunks, self._synced = folder, 0, set[Path]()
        self._stored: list[Prompt] = []
        self._locked: dict[bytes, tuple[str, bytes, int]] = {}  # a lookup's request, tokens and hit, by prompt
        self._requests: list[str] = []

    def store(self, prompt: Prompt) -> None:
        request = self._request()
        self._worker.submit_store_request(request, self._operation(prompt, pack_token_ids(prompt.tokens)), None)
        if not self._worker.store_futures.pop(request).result(TIMEOUT):
            raise Unavailable("LMCache refused a store")
        self._stored.append(prompt)
        self.chunks += len(prompt.blocks) // self._worker.blocks_in_chunk

    def lookup(self, prompt: Prompt) -> int:
        request, packed = self._request(), pack_token_ids(prompt.tokens)
        self._scheduler.maybe_submit_lookup_request(request, packed)
        while (hit := self._scheduler.check_lookup_result(request)) is None:
            time.sleep(0)  # lets its messaging thread run
        self._locked[prompt.content_keys] = request, packed, hit
        return int(hit) // self.model.block_tokens

    def load(self, prompt: Prompt) -> None:
        request, packed, _ = self._locked.pop(prompt.content_keys)
        self._worker.submit_retrieve_request(request, self._operation(prompt, packed), None)
        self._worker.retrieve_futures.pop(request)[0].result(TIMEOUT)

    def flush(self) -> None:
        """It has no call for this, so its files are counted, and then synced as kvferry's are."""
        if self._folder:
            wait_for(lambda: len(self._files()) >= self.chunks, "get LMCache's files written")
            for path in self._files() - self._synced:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            self._synced = self._files()

    def drop_from_memory(self) -> None:
        self.make_room()
        for path in self._files():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def make_room(self) -> None:
        """It evicts once a second and refuses stores meanwhile, so its pool is emptied for it."""
        time.sleep(0.05 if self._folder else 0)  # until its writer has unlocked what it wrote
        if not self._scheduler.reset_cache():
            raise Unavailable("LMCache did not empty its pool")

    def finish_requests(self) -> None:
        """Its stores become visible a little after they are reported done, and its lookups hold locks."""
        while self._stored:
            wait_for(partial(self._is_visible, self._stored.pop()), "see a store of LMCache's")
        self._end_requests()

    def _is_visible(self, prompt: Prompt) -> bool:
        found = self.lookup(prompt)
        self._end_requests()
        return found == len(prompt.blocks)

    def _end_requests(self) -> None:
        for request, packed, hit in self._locked.values():
            self._scheduler.free_lookup_locks(packed, 0, hit, request)
        for request in self._requests:
            self._scheduler.end_session(request)
            self._scheduler.cleanup_lookup_result(request)
        self._locked, self._requests = {}, []
        time.sleep(0.003)  # neither call waits, and their work must not fall into the next timing

    def _request(self) -> str:
        self._requests.append(str(time.monotonic_ns()))
        return self._requests[-1]

    def _operation(self, prompt: Prompt, packed: bytes) -> Any:
        return adapters.LoadStoreOp(packed, [prompt.blocks], 0, len(prompt.tokens))

    def _files(self) -> set[Path]:
        return set(self._folder.glob("*.data")) if self._folder else set()


@contextmanager
def server(options: list[str]) -> Iterator[str]:
    """On loopback, with no fleet coordinator or controller. Gives its URL once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, http_port = one.getsockname()[1], other.getsockname()[1]
    addresses = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port}"
    command = [str(Path(sys.executable).with_name("lmcache")), "server", *addresses.split(), *options]

    def listens() -> bool:
        if process.poll() is not None:
            raise Unavailable(f"LMCache's server exited with status {process.returncode}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", http_port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(listens, "start LMCache")
            yield f"tcp://127.0.0.1:{port}"
        finally:
            process.kill()


@contextmanager
def open_lmcache(
    kv: SyntheticKv, model: ModelConfig, pool_size: int, adapter: Mapping[str, Any] | None
) -> Iterator[LMCache]:
    """`adapter` describes its lower tier."""
    segment = f"kvferry-bench-{uuid.uuid4().hex}"
    options = (
        f"--l1-size-gb {pool_size / 2**30} --no-l1-use-lazy --eviction-policy LRU --disable-observability "
        f"--eviction-trigger-watermark 1 --supported-transfer-mode engine_driven --shm-name {segment}"
    ).split()
    if adapter:
        options += "--l2-adapter", msgspec.json.encode(adapter).decode()
    folder = Path(adapter["base_path"]) if adapter and "base_path" in adapter else None
    with ExitStack() as stack:
        stack.callback(_remove_segments, segment)
        yield LMCache(stack, stack.enter_context(server(options)), kv, model, folder)


@contextmanager
def cache(kv: SyntheticKv, model: ModelConfig, overrides: Mapping[str, object], **disk: bool) -> Iterator[LMCache]:
    config, adapter = Config.load(None, overrides), None
    if config.disk.path:
        (folder := Path(f"{config.disk.path}-{uuid.uuid4().hex}")).mkdir()
        adapter = {"type": "fs_native", "base_path": str(folder), **disk}
    with open_lmcache(kv, model, config.host.size, adapter) as peer:
        _warm(peer, config.host.size)
        yield peer


def _warm(peer: LMCache, pool_size: int) -> None:
    """Touch the whole pool, in both directions: first touches make it several times slower."""
    [prompt] = peer.prompts(-1, 1, 2048)
    size = sum(tensor.nbytes for tensor in peer.kv.tensors) // len(peer.blocks) * len(prompt.blocks)
    for number in range(pool_size // size):
        prompt.tokens[0] = 128_000 + number
        peer.store(prompt)
        peer.flush()
        peer.finish_requests()
        peer.lookup(prompt)
        peer.load(prompt)
        peer.finish_requests()


def _remove_segments(name: str) -> None:
    for path in Path("/dev/shm").glob(f"*{name}*"):
        path.unlink(missing_ok=True)


@contextmanager
def dispatcher(handlers: Handlers) -> Iterator[Submit]:
    """As its server runs it. Without a GPU it has no stream: a callback goes straight into the buffer."""
    theirs = native_completion.DeviceHostFuncDispatcher()
    for kind, handler in handlers.items():
        theirs.register(kind, handler, float)
    theirs.start()
    try:
        yield partial(native_completion.submit_callback_to_stream, SimpleNamespace(ptr=0))
    finally:
        theirs.stop()


CACHES = {"LMCache": cache}
DISK_CACHES = {"LMCache, buffered": cache, "LMCache, direct": partial(cache, use_odirect=True)}
DISPATCHERS = {"LMCache": dispatcher}
