"""Identifies LoRA adapters by the contents of their files.

A worker reads an adapter's files once, and keeps using that copy whatever happens to them. So the identity that counts
is the one that the worker takes as it loads. For an adapter that is not loaded yet, the scheduler reads the files.
"""

import secrets
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import msgspec
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from kvferry.engines.common.weights import Checkpoint, LoadStart
from kvferry.engines.vllm.internals import wrap_method

_HASH_TIMEOUT = 2.0  # seconds that a worker waits for the hash of an adapter that it has just read


def identify_adapter_files(lora_request: Any) -> str | None:
    """The identity that the adapter would have if it were loaded now. This reads its files, and may download them."""
    if not _comes_from_files(lora_request):
        return None
    checkpoint, started = _before_load(lora_request)
    return _identity(lora_request, checkpoint.digest(started))


class LoadedAdapters:
    """The identity of each adapter that one worker has in memory."""

    def __init__(self, lora_manager: Any) -> None:
        self._manager = lora_manager
        self._identities: dict[int, str] = {}
        self._changed = False
        wrap_method(lora_manager, "_load_adapter", self._load)

    def take_changes(self) -> dict[int, str] | None:
        """All the identities by adapter id, or None if they are as they were at the last call."""
        for removed in self._identities.keys() - self._manager.list_adapters():
            del self._identities[removed]
            self._changed = True
        changed, self._changed = self._changed, False
        return dict(self._identities) if changed else None

    def _load(self, load: Callable[[Any], Any], lora_request: Any) -> Any:
        identity = None
        if _comes_from_files(lora_request):
            checkpoint, started = _before_load(lora_request)
            adapter = load(msgspec.structs.replace(lora_request, lora_path=checkpoint.source))
            if wait([digest := checkpoint.digest(started)], _HASH_TIMEOUT).done:
                identity = _identity(lora_request, digest)
        else:
            adapter = load(lora_request)
        self._identities[lora_request.lora_int_id] = identity or f"private:{secrets.token_hex(16)}"
        self._changed = True
        return adapter


def _comes_from_files(lora_request: Any) -> bool:
    """Training frameworks subclass the request, to pass tensors in place of the files at its path."""
    return type(lora_request) is LoRARequest


def _before_load(lora_request: Any) -> tuple[Checkpoint, LoadStart]:
    checkpoint = Checkpoint(get_adapter_absolute_path(lora_request.lora_path), load_format="lora")
    return checkpoint, LoadStart.record(checkpoint.paths())


def _identity(lora_request: Any, digest: Future[str | None]) -> str | None:
    files = digest.result()
    return files and f"{files}:{lora_request.is_3d_lora_weight}"
