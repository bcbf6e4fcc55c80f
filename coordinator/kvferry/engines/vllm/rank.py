"""The connector's half in one of vLLM's workers."""

import socket
from collections import deque
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import group_kernel_blocks

from kvferry.client.coordinator import ensure_coordinator
from kvferry.client.worker import Worker
from kvferry.config import Config
from kvferry.device.compute import follow_current_streams
from kvferry.engines.vllm.identity import digest
from kvferry.engines.vllm.messages import Greeting, Offer, Orders, Progress
from kvferry.engines.vllm.versions import layer_group
from kvferry.protocol.replica import Replica


class Rank:
    """Serves this worker's tensors. The coordinator tells it what to copy, so vLLM's steps only ask for fences."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, config: Config) -> None:
        self._vllm_config, self._kv_cache_config, self._config = vllm_config, kv_cache_config, config
        self._seat = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        self._device = torch.device("cpu")
        self._workers: list[Worker] = []
        self._failed_loads: set[str] = set()
        self._unfinished: deque[tuple[int, torch.Event]] = deque()
        self._finished = 0
        self.greeting = Greeting(socket.gethostname(), [])

    def register(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.close()
        address = ensure_coordinator(self._config)
        parallel, (stage, tp_rank) = self._vllm_config.parallel_config, self._seat
        for number, group in enumerate(map(layer_group, self._kv_cache_config.kv_cache_groups)):
            # Layers that share another's KV come with the same tensor, and other stages' layers with none.
            layers = {kv_caches[layer].data_ptr(): layer for layer in group.specs if layer in kv_caches}.values()
            if not layers:
                continue
            specs = {layer: group.specs[layer] for layer in layers}
            tensors = [group_kernel_blocks(kv_caches[layer], self._kv_cache_config.num_blocks) for layer in layers]
            unsharded = all(getattr(spec, "max_tp_shards", None) == 1 for spec in specs.values())
            replica = Replica(
                address,
                self._vllm_config.model_config.model,
                parallel.data_parallel_index,
                parallel.tensor_parallel_size,
                group.block_tokens,
                engine=f"{self._vllm_config.kv_transfer_config.engine_id}, stage {stage}, group {number}",
                replicated=unsharded and parallel.decode_context_parallel_size == 1,
                key=self._config.coordinator.key,
            )
            self._device = tensors[0].device
            self._workers.append(Worker(replica, tp_rank, tensors))
            self._workers[-1].start()
            self.greeting.offers.append(Offer(number, replica, digest(specs, self._kernels(specs))))

    def end_step(self, orders: Orders) -> None:
        """Call once all the step's device work is queued."""
        follow_current_streams()  # vLLM makes its compute stream on first use, which may be after `register`
        if orders.fence:
            self.drain()
        self._failed_loads |= orders.failed_loads
        if self._device.type == "cpu":
            self._finished = orders.step
        else:
            self._unfinished.append((orders.step, torch.accelerator.current_stream(self._device).record_event()))

    def results(self) -> Any:
        failed, self._failed_loads = self._failed_loads, set()
        return KVConnectorTransferResults(finished_recving=failed, failed_recving=set(failed))

    def progress(self) -> Progress:
        while self._unfinished and self._unfinished[0][1].query():
            self._finished, _ = self._unfinished.popleft()
        return Progress({self._seat: self._finished})

    def drain(self) -> None:
        for worker in self._workers:
            worker.drain()

    def close(self) -> None:
        self.greeting.offers.clear()
        while self._workers:
            self._workers.pop().release()

    def _kernels(self, specs: dict[str, Any]) -> object:
        """Attention back ends order the inside of a block as they like, and the CPU's does so by processor."""
        modules = self._vllm_config.compilation_config.static_forward_context
        backends = [modules[layer].get_attn_backend().__name__ for layer in specs if layer in modules]
        return backends, torch.cpu.get_capabilities()["cpu_name"] if self._device.type == "cpu" else self._device.type
