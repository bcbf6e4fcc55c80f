"""What the coordinator tells `kvferry record` of its clients' calls."""

import msgspec


class Call(msgspec.Struct, array_like=True, gc=False):
    """A lookup or a store."""

    time: float  # On the host's monotonic clock.
    is_store: bool
    namespace: bytes
    block_tokens: int
    page_size: int
    keys: bytes
    parent: bytes  # The key before the first. Only a store of a slice has one.


class Calls(msgspec.Struct):
    calls: list[Call]
    dropped: int  # How many more there were, which did not fit in the coordinator's buffer.
