"""A digest of an engine's settings, in which every setting counts unless it is known not to change KV."""

import dataclasses
import enum
import fnmatch
import hashlib
import inspect
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kvferry.engines.common.weights.fingerprints import fingerprint

PLAIN_DTYPES = {torch.float16, torch.bfloat16, torch.float32}  # KV in any other is quantized
# These say where a Transformers config came from, and nothing about the model.
_CONFIG_ORIGIN = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
_THIS_PROCESS = secrets.token_hex(16)


def settings_digest(settings: Mapping[str, object], ignored: Iterable[str] = ()) -> str:
    """Equal in two processes only if their `settings` are, apart from those that are `ignored`."""
    return flat_digest(flatten_settings(settings, ignored))


def flat_digest(flat: Mapping[str, str]) -> str:
    """The digest of what `flatten_settings` gave."""
    return hashlib.sha256(repr(sorted(flat.items())).encode()).hexdigest()


def flatten_settings(settings: Mapping[str, object], ignored: Iterable[str] = ()) -> dict[str, str]:
    """Each setting that counts, by its dotted path, as text that is the same in every process.

    Values may be mappings, sequences, dataclasses, msgspec structs, Transformers configs or other objects, nested to
    any depth. `ignored` holds paths such as "cache.block_size", in which `*` matches anything. Ignoring a path ignores
    all that is inside it. A value that cannot be described is equal to no value in any other process.
    """
    is_ignored = _matcher(tuple(ignored))
    flat: dict[str, str] = {}
    for name, value in settings.items():
        _flatten(name, value, is_ignored, flat, ())
    return dict(sorted(flat.items()))


def remote_code_digest() -> str:
    """A digest of the model code that this process has imported from checkpoints with `trust_remote_code`."""
    digests = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.startswith("transformers_modules.") else None
        if file and Path(file).name != "__init__.py":
            try:
                digests.add(hashlib.sha256(Path(file).read_bytes()).hexdigest())
            except OSError:
                digests.add(_THIS_PROCESS)
    return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()


def device_generation(kv_dtype: torch.dtype) -> object:
    """What must also be equal for two servers to share KV of this dtype.

    The scales and layout of quantized KV can depend on the GPU. NVFP4's differ between SM90, SM100 and SM120.
    """
    return None if kv_dtype in PLAIN_DTYPES or not torch.cuda.is_available() else torch.cuda.get_device_capability()


@cache
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], object]:
    """Most patterns are plain names, and compiling those too would take longer than all else at an engine's start."""
    names = frozenset(patterns)
    wild = re.compile("|".join(fnmatch.translate(one) for one in patterns if "*" in one) or "(?!)")
    return lambda path: path in names or wild.match(path)


def _flatten(
    path: str, value: Any, is_ignored: Callable[[str], object], flat: dict[str, str], enclosing: tuple[int, ...]
) -> None:
    if is_ignored(path):
        return
    if id(value) in enclosing:
        flat[path] = f"cycle to level {enclosing.index(id(value))}"
    elif (text := _describe(value)) is not None:
        flat[path] = text
    elif (members := _members(value)) is None:
        flat[path] = f"{type(value).__qualname__} {id(value)} in process {_THIS_PROCESS}"
    else:
        flat[path] = type(value).__qualname__
        for name, member in members.items():
            # Quoting keeps the key 1 apart from "1", and the key "a.b" apart from a "b" inside an "a".
            step = name if isinstance(name, str) and name.isidentifier() else repr(name)
            _flatten(f"{path}.{step}", member, is_ignored, flat, (*enclosing, id(value)))


def _describe(value: Any) -> str | None:
    """The text of a value that has no members."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if value is None or isinstance(value, int | float | str | bytes | Path | range | torch.dtype | torch.device):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return fingerprint({"": value})
    if isinstance(value, set | frozenset):
        return repr(sorted(repr(flatten_settings({"": item})) for item in value))
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isclass(value) or (inspect.isroutine(value) and "<" not in getattr(value, "__qualname__", "<")):
        module = getattr(value, "__module__", None) or ""
        # The name of a checkpoint's own module holds its folder. `remote_code_digest` covers the code instead.
        return f"{'' if module.startswith('transformers_modules.') else module}.{value.__qualname__}"
    return None


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        return {"values": value.tolist()}
    if inspect.isroutine(value):  # a lambda or a local function, whose name does not say what it does
        return None
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = list(getattr(value, "__struct_fields__", ()))
    members = {name: getattr(value, name, None) for name in names}
    if hasattr(value, "to_diff_dict"):  # a Transformers config keeps settings that it does not declare, too
        return {name: member for name, member in (members | vars(value)).items() if name not in _CONFIG_ORIGIN}
    return members or getattr(value, "__dict__", None) or None
