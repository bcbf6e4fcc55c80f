"""The process of one rank under the launcher."""

import logging
import os

import torch

from kvferry.cli.launcher.cluster import replica_of
from kvferry.cli.launcher.commands import RankCommand, RankSpec
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.cli.launcher.workload import device_blocks
from kvferry.config import Config
from kvferry.device.gpu import cpus_near_gpu
from kvferry.errors import ConfigError
from kvferry.manager.child import Parent
from kvferry.units import Size


def main(parent: Parent) -> None:
    spec: RankSpec = parent.receive(RankSpec)
    logging.basicConfig(format=f"kvferry replica {spec.dp_rank} rank {spec.tp_rank}: %(message)s")
    config = Config.from_builtins(spec.config)
    tp = config.parallel.sizes[spec.dp_rank]
    kv = SyntheticKv(config.model, tp, spec.tp_rank, device_blocks(config), _device(config, spec))
    with kv.worker(replica_of(config, spec.address, spec.engine, spec.dp_rank), spec.tp_rank) as worker:
        parent.answer(0)
        while True:
            command: RankCommand = parent.receive(RankCommand)
            if command.drain:
                worker.drain()
            kv.scrub(command.scrub)
            wrong = kv.count_wrong(command.check.keys, command.check.ids)
            kv.fill(command.fill.keys, command.fill.ids)
            parent.answer(wrong)


def _device(config: Config, spec: RankSpec) -> torch.device:
    if config.device.kind != "cpu" and torch.cuda.is_available():
        return _gpu(config, spec)
    if config.device.kind == "cuda":
        raise ConfigError('device.kind is "cuda" but torch finds no GPU; install a CUDA build of torch, or use "cpu"')
    if config.device.size > spec.spare_memory:
        raise ConfigError(
            f"device.size is {config.device.size} but there is main memory for {Size(spec.spare_memory)} a rank; "
            "lower device.size, host.size or the number of ranks"
        )
    return torch.device("cpu")


def _gpu(config: Config, spec: RankSpec) -> torch.device:
    """Ranks take the GPUs in turn, and share them when they outnumber them."""
    gpus = torch.cuda.device_count()
    index = (sum(config.parallel.sizes[: spec.dp_rank]) + spec.tp_rank) % gpus
    torch.cuda.set_device(index)
    share = torch.cuda.mem_get_info()[1] // len(range(index, sum(config.parallel.sizes), gpus))
    if config.device.size > share:
        raise ConfigError(
            f"device.size is {config.device.size} but GPU {index} has {Size(share)} for each of its ranks; "
            "lower device.size or the number of ranks"
        )
    os.sched_setaffinity(0, cpus_near_gpu(index))
    return torch.device("cuda", index)
