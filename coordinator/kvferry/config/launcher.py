"""The settings of `kvferry run`, which describe its made-up replicas and workload. A real engine has its own."""

from typing import Annotated, Literal

from msgspec import Meta

from kvferry.config.server import Positive, Section, check_choice
from kvferry.errors import ConfigError
from kvferry.protocol.ranks import MAX_RANKS
from kvferry.units import Size

Ranks = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Count = Annotated[int, Meta(ge=0)]
ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "int8": 1, "uint8": 1}


class ParallelConfig(Section, frozen=True):
    tp: Ranks = 2
    dp: Positive = 2
    prefill: Count = 0
    hosts: tuple[Ranks, ...] = ()  # For each host of a fleet, the ranks of its one replica. It replaces `tp` and `dp`.

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many ranks each replica has."""
        return self.hosts or (self.tp,) * self.dp


class ModelConfig(Section, frozen=True):
    name: Annotated[str, Meta(min_length=1)] = "example"
    layers: Positive = 4
    kv_heads: Positive = 8
    head_dim: Positive = 64
    dtype: str = "bfloat16"
    block_tokens: Positive = 16
    mla: bool = False
    portable: bool = False  # Whether the ranks name their heads, so that pages do not depend on `parallel.tp`.

    def block_shape(self, tp: int) -> tuple[int, ...]:
        """The shape of one layer of one block on one rank."""
        if self.mla:
            return 1, self.block_tokens, 1, self.head_dim
        return 2, self.block_tokens, max(self.kv_heads // tp, 1), self.head_dim

    def shard_size(self, tp: int) -> int:
        """Bytes of one block on one rank."""
        planes, tokens, heads, width = self.block_shape(tp)
        return self.layers * planes * tokens * heads * width * ITEM_SIZES[self.dtype]


class DeviceConfig(Section, frozen=True):
    kind: Literal["auto", "cpu", "cuda"] = "auto"
    size: Size = Size(128 << 20)


class WorkloadConfig(Section, frozen=True):
    engine: Literal["synthetic", "transformers"] = "synthetic"
    document_tokens: Positive = 2000  # Only the Transformers engine uses this.
    trace: str | None = None
    requests: Positive | None = None
    seed: int = 0
    in_flight: Annotated[int, Meta(ge=1, le=1024)] = 16
    restarts: Count = 3


def check_launcher_settings(parallel: ParallelConfig, model: ModelConfig, workload: WorkloadConfig) -> None:
    """Refuse values that have the right type but cannot work."""
    check_choice("model.dtype", model.dtype, list(ITEM_SIZES))
    if parallel.prefill >= len(parallel.sizes):
        raise ConfigError(f"parallel.prefill leaves none of the {len(parallel.sizes)} replicas to decode")
    for tp in set(parallel.sizes):
        repeats_heads = model.portable and tp % model.kv_heads == 0
        if model.kv_heads % tp and not model.mla and not repeats_heads:
            setting = "a size in parallel.hosts" if parallel.hosts else "parallel.tp"
            raise ConfigError(f"model.kv_heads is {model.kv_heads}, which {setting}, {tp}, does not divide")
    if len(set(parallel.hosts)) > 1 and not model.portable:
        raise ConfigError("parallel.hosts has several sizes, which share nothing unless model.portable is true")
    if parallel.hosts and workload.engine != "synthetic":
        raise ConfigError("parallel.hosts works only with the synthetic engine")
