"""Remembers the CUDA streams that this process's engine computes on, so that transfers can wait for them.

A stream is followed once it has been current where a `Worker` was given its tensors, or where a `Client` of the same
process was asked for a transfer.
"""

import sys

_streams: dict[int, set[int]] = {}  # handles, by GPU


def follow_current_stream(gpu: int) -> None:
    stream = sys.modules["torch"].cuda.current_stream(gpu)  # Importing this module must not import torch.
    _streams.setdefault(gpu, set()).add(stream.cuda_stream)


def follow_current_streams() -> None:
    """Follow the current stream of each GPU that has had a worker in this process. With none, it costs nothing."""
    for gpu in list(_streams):
        follow_current_stream(gpu)


def followed_streams(gpu: int) -> list[int]:
    return list(_streams[gpu])
