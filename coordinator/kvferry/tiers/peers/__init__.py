"""The sockets and threads under the fleet's logic, which is in `kvferry.core.fleet`.

| File | Job |
| --- | --- |
| `service.py` | Opens and closes all of these for one coordinator |
| `directory.py` | The hints and the registry, in Valkey or Redis |
| `checkpoints.py` | Remembers with the pool and the disk which clears they have had |
| `channel.py` | One authenticated connection between two hosts |
| `network.py` | Calls to other hosts |
| `server.py` | Calls from other hosts |
| `transport.py` | What moves the pages of a read, and the transport that streams them over the channel |
| `nixl.py` | The transport for RDMA |
| `payloads.py` | Carries a handoff's payload from a buffer on one host to a buffer on another |
| `threads.py` | Threads for work that waits |
"""

from kvferry.errors import missing_extra

try:
    import redis  # noqa: F401
except ImportError:
    raise missing_extra("peers.directory", "the Redis client", "remote") from None
