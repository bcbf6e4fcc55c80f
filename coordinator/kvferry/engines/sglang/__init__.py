"""A storage back end for SGLang's hierarchical cache."""

from typing import TYPE_CHECKING, Any

from kvferry.engines.common import releases

if TYPE_CHECKING:
    from kvferry.engines.sglang.storage import KVFerryStorage

__all__ = ["KVFerryStorage"]


def __getattr__(name: str) -> Any:
    """Import the back end when it is asked for, because SGLang loads `plugin` even in servers that do not use it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    releases.SGLANG.check()
    from kvferry.engines.sglang.storage import KVFerryStorage

    return KVFerryStorage
