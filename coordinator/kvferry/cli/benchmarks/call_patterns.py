"""The ways in which engines call a tier, for replays."""

from collections.abc import Iterable, Iterator

from kvferry.cli.launcher.plan import DryTier, Engine, load_then_store
from kvferry.protocol.keys import Keys

_CHUNK = 4  # A prefill is stored this many blocks at a time, or a quarter of it if that is more.
_GENERATED = 2  # This many blocks at the end of a prompt are stored one at a time.


def in_slices(tier: DryTier, prompts: Iterable[Keys], device: DryTier | None = None) -> Iterator[int]:
    """Each request that is running stores one slice between one arrival and the next."""
    running: list[Iterator[Keys]] = []
    for keys in prompts:
        on_device = device.lookup(keys) if device else 0
        found = on_device + tier.load(keys[on_device : tier.lookup(keys)])
        yield found
        if device:
            device.store(keys)
        for slices in running.copy():
            if next_slice := next(slices, None):
                tier.store(next_slice)
            else:
                running.remove(slices)
        running.append(_slices(keys, found))


def behind_a_device(tier: DryTier, prompts: Iterable[Keys]) -> Iterator[int]:
    """The engine has a cache of its own, a quarter of the size, and loads only what follows that."""
    return in_slices(tier, prompts, DryTier(tier.blocks // 4, "lru"))


def two_models(tier: DryTier, prompts: Iterable[Keys]) -> Iterator[int]:
    """Half of all first blocks belong to a model whose pages are three times the size."""
    for keys in prompts:
        tier.switch(3 if keys and keys[0][0] % 2 else 1)
        yield from load_then_store(tier, [keys])


def _slices(keys: Keys, start: int) -> Iterator[Keys]:
    chunk = max(_CHUNK, (len(keys) - start) // 4)
    while start < len(keys):
        stop = max(min(start + chunk, len(keys) - _GENERATED), start + 1)
        yield keys[start:stop]
        start = stop


ENGINES: dict[str, Engine] = {
    "whole prompts": load_then_store,
    "slices": in_slices,
    "behind a device": behind_a_device,
    "two models": two_models,
}
