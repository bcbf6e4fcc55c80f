"""Digests of the weights in a process's memory: a full one, and a cheap sample."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy
import torch
import xxhash

Tensors = Mapping[str, torch.Tensor]
UNREADABLE = torch.empty(1, device="meta")  # stands for a weight that is elsewhere, or that the engine moves about

_CHUNK_SIZE = 32 << 20  # bytes hashed in one step; on an accelerator, a step needs twice this as scratch memory
_ROW_WORDS = 1 << 14  # 32-bit words in each checksum on an accelerator
_SAMPLED_VALUES = 32  # from each tensor
_PARALLEL_FROM = 16 << 20  # bytes, below which starting threads takes longer than hashing
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
# The engines' parameters are subclasses that pass every call through Python, which would triple the cost of a sample.
_as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def model_tensors(model: torch.nn.Module, prefix: str = "", *, all_buffers: bool = False) -> dict[str, torch.Tensor]:
    """The model's parameters and persistent buffers, by name.

    Other buffers hold scratch data or tables that follow from the settings, and are left out unless `all_buffers`.
    This is several times faster than `state_dict`, and runs none of the model's hooks.
    """
    tensors: dict[str, torch.Tensor] = {}
    seen, stack = {id(model)}, [(prefix, model)]
    while stack:
        path, module = stack.pop()
        for name, parameter in module._parameters.items():
            if parameter is not None:
                tensors[path + name] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None and (all_buffers or name not in module._non_persistent_buffers_set):
                tensors[path + name] = buffer
        for name, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                stack.append((f"{path}{name}.", child))
    return tensors


def unreadable(tensors: Tensors) -> list[str]:
    """The names of weights whose values a fingerprint cannot see, such as those packed into a library's own memory."""
    return [
        name
        for name, tensor in tensors.items()
        if (name.endswith("weight") and not tensor.numel()) or not all(map(_is_readable, _unwrap(tensor)))
    ]


@torch.no_grad()
def fingerprint(tensors: Tensors) -> str:
    """A digest of every name, dtype, shape and byte. Only a few bytes for each tensor leave its device."""
    parts = {name: [part for part in _unwrap(tensor) if _is_readable(part)] for name, tensor in tensors.items()}
    distinct = {id(part): part for found in parts.values() for part in found}  # tied weights are read once
    on_cpu = {key: part for key, part in distinct.items() if part.is_cpu}
    checksums = {key: _device_checksums(part) for key, part in distinct.items() if key not in on_cpu}
    hashes = dict(zip(on_cpu, _hash_on_cpu(list(on_cpu.values())), strict=True))
    hashes |= {key: xxhash.xxh3_128_digest(sums.cpu().numpy().data) for key, sums in checksums.items()}
    facts = [
        (name, tensor.dtype, tuple(tensor.shape), [hashes[id(part)] for part in parts[name]])
        for name, tensor in sorted(tensors.items())
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@torch.no_grad()
def sample(tensors: Tensors) -> str:
    """A digest of a few values from every tensor. It is equal for copies of a model, and on every device."""
    groups: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
    with _as_plain_tensors():
        for tensor in tensors.values():
            for part in _unwrap(tensor):
                if _is_readable(part):
                    groups[part.device, part.dtype].append(_sampled_values(part))
    digest = hashlib.sha256()
    for views in groups.values():
        digest.update(torch.cat(views).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def write_marks(tensors: Tensors) -> list[tuple[int, int]]:
    """Changes when a tensor is replaced, or written in a way that torch counts. A write through `.data` is not."""
    with _as_plain_tensors():
        return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors.values()]


def _unwrap(tensor: Any) -> list[torch.Tensor]:
    """The ordinary tensors that hold the values of a quantized or distributed one."""
    if type(tensor) in _PLAIN_TYPES or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for one in inner if isinstance(one, torch.Tensor) for part in _unwrap(one)]


def _is_readable(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    if type(tensor) not in _PLAIN_TYPES and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0  # offloading can free a tensor's storage


def _sampled_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype.itemsize == 1:  # torch cannot join some one-byte dtypes
        tensor = tensor.view(torch.uint8)
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = (span // _SAMPLED_VALUES - 1) | 1 if span > _SAMPLED_VALUES else 1  # odd, so that it visits many columns
    return tensor.as_strided((min(span, _SAMPLED_VALUES),), (step,))


def _byte_chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor's values in row-major order, as bytes. One that is not contiguous is copied a chunk at a time."""
    with _as_plain_tensors():
        tensor = tensor.detach()
    if not tensor.numel():
        return
    if tensor.is_contiguous() or tensor.nbytes <= _CHUNK_SIZE:
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        yield from torch.split(flat.view(torch.uint8), _CHUNK_SIZE)
    elif len(tensor) == 1:
        yield from _byte_chunks(tensor[0])
    else:
        for rows in tensor.chunk(-(-tensor.nbytes // _CHUNK_SIZE)):
            yield from _byte_chunks(rows)


def _hash_on_cpu(tensors: list[torch.Tensor]) -> list[bytes]:
    def hash_one(tensor: torch.Tensor) -> bytes:
        digest = xxhash.xxh3_128()
        for chunk in _byte_chunks(tensor):
            digest.update(chunk.numpy().data)
        return digest.digest()

    if torch.get_num_threads() == 1 or sum(tensor.nbytes for tensor in tensors) < _PARALLEL_FROM:
        return list(map(hash_one, tensors))
    with ThreadPoolExecutor(torch.get_num_threads(), "kvferry-fingerprint") as threads:
        return list(threads.map(hash_one, tensors))


def _device_checksums(tensor: torch.Tensor) -> torch.Tensor:
    """One 64-bit sum for each 64 KiB, in which every 32-bit word is multiplied by a random number of its own.

    Integer sums are exact in any order. Whatever changes within 64 KiB, its sum stays the same with a chance of at
    most 2**-32, and one changed word always shows.
    """
    multipliers = _multipliers(tensor.device)
    sums = [multipliers[:0]]
    for chunk in _byte_chunks(tensor):
        if len(chunk) % 4 or chunk.storage_offset() % 4:
            chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 4)])
        words = chunk.view(torch.int32)
        whole = len(words) // _ROW_WORDS * _ROW_WORDS
        for rows in words[:whole].view(-1, _ROW_WORDS), words[whole:].unsqueeze(0):
            if rows.numel():
                sums.append((rows * multipliers[: rows.shape[1]]).sum(1))
    return torch.cat(sums)


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    stream = hashlib.shake_128(b"kvferry weight fingerprint").digest(8 * _ROW_WORDS)
    return torch.from_numpy(numpy.frombuffer(stream, "<i8") | 1).to(device)
