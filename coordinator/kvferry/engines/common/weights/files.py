"""Finds the files that an engine reads for a checkpoint, by the rules of vLLM's and SGLang's loaders."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# For each load format, a loader reads the files that match the first pattern that matches any.
_HF_PATTERNS = ("*.safetensors", "*.bin", "*.pt")
_PATTERNS = {
    "auto": ("consolidated*.safetensors", *_HF_PATTERNS),  # vLLM's default; SGLang's is the same as "hf"
    "mistral": ("consolidated*.safetensors",),
    "pt": ("*.pt",),
    "npcache": ("*.bin",),
    "gguf": ("*.gguf",),
    "lora": ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt"),
    **dict.fromkeys(("hf", "bitsandbytes", "layered"), _HF_PATTERNS),
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor", "runai_streamer"), ("*.safetensors",)),
    **dict.fromkeys(("sharded_state", "runai_streamer_sharded"), ("*.safetensors",)),
}
_TRAINING_STATE = {"training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"}
# Files that a loader reads if they exist, although no index lists them.
_MODEL_COMPANIONS = (
    *("hf_quant_config.json", "quant_config.json", "quantize_config.json", "mtp.safetensors"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_LORA_COMPANIONS = ("adapter_config.json", "added_tokens.json", "new_embeddings.safetensors", "new_embeddings.bin")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_GGUF_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


class UnknownFiles(Exception):
    """The files that were loaded cannot be identified. The message says why."""


class CheckpointFiles(NamedTuple):
    folder: Path | None  # where the weights were searched for; None for a file that was named directly
    weights: dict[str, Path]  # by a name that is the same in every copy
    companions: dict[str, Path]
    pointers: list[Path]  # files that decided which others were read: an index of shards, or a Hub branch

    def paths(self) -> list[Path]:
        return [*self.weights.values(), *self.companions.values(), *self.pointers]


def find_files(
    source: str,
    load_format: str = "auto",
    revision: str | None = None,
    download_dir: str | None = None,
    subfolder: str | None = None,
    patterns: Sequence[str] | None = None,
) -> CheckpointFiles:
    """`source` is a folder, a file or a Hub id. The network is never used. Raises `UnknownFiles` or `OSError`."""
    if load_format not in _PATTERNS:
        raise UnknownFiles(f"the load format {load_format!r} does not read a checkpoint's files as they are")
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return CheckpointFiles(None, _file_and_its_shards(path), {}, [])
    folders, pointers = ([path], []) if path.is_dir() else _hub_snapshots(source, revision, download_dir)
    searched = folders[0] / (subfolder or "")
    weights, index = _weight_files(searched, patterns or _PATTERNS[load_format])
    config = "params.json" if next(iter(weights)).startswith("consolidated") else "config.json"
    names = _LORA_COMPANIONS if load_format == "lora" else (config, *_MODEL_COMPANIONS)
    companions = {name: folder / name for name in names for folder in reversed(folders) if (folder / name).is_file()}
    return CheckpointFiles(searched, weights, companions, pointers + index)


def in_hub_snapshot(path: Path) -> bool:
    """Whether the path itself names a commit, so that its contents are the same wherever it leads."""
    return any(step.parent.name == "snapshots" and _COMMIT.fullmatch(step.name) for step in (path, *path.parents))


def _file_and_its_shards(path: Path) -> dict[str, Path]:
    if not (shard := _GGUF_SHARD.search(path.name)):
        return {"": path}
    stem = path.name[: shard.start()]
    siblings = (file for file in sorted(path.parent.iterdir()) if _GGUF_SHARD.sub(r"\1", file.name) == stem + shard[1])
    return {file.name.removeprefix(stem): file for file in siblings}


def _weight_files(folder: Path, patterns: Sequence[str]) -> tuple[dict[str, Path], list[Path]]:
    """The weight files, and the index that lists them if there is one."""
    for pattern in patterns:
        names = {str(file.relative_to(folder)) for file in folder.glob(pattern) if not file.name.startswith(".")}
        index = folder / f"{'consolidated' if pattern.startswith('consolidated') else 'model'}.safetensors.index.json"
        indexes = [index] if pattern.endswith("*.safetensors") and index.is_file() else []
        if indexes:
            try:
                listed = set(json.loads(index.read_bytes())["weight_map"].values())
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UnknownFiles(f"{index} is not an index of shards") from error
            names = {name for name in listed if (folder / name).is_file()} or names
        if names := names - _TRAINING_STATE:
            return {name: folder / name for name in sorted(names)}, indexes
    raise UnknownFiles(f"{folder} holds no weight files")


def _hub_snapshots(repo_id: str, revision: str | None, download_dir: str | None) -> tuple[list[Path], list[Path]]:
    """The snapshot folders of one commit, and the branch file that chose the commit if there was a choice.

    The first folder holds the weights. With a `download_dir`, engines still keep the configs in the default cache.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    caches = [download_dir, HF_HUB_CACHE] if download_dir else [HF_HUB_CACHE]
    repos = [Path(cache).expanduser().absolute() / f"models--{repo_id.replace('/', '--')}" for cache in caches]
    if not repos[0].is_dir():
        raise UnknownFiles(f"{repo_id} is neither a local path nor in the Hugging Face cache")
    commit, pointers = getattr(revision, "resolved", None) or revision or "main", []
    if not _COMMIT.fullmatch(commit):
        branch = repos[0] / "refs" / commit
        commit = branch.read_text().strip()
        if len(list((repos[0] / "snapshots").iterdir())) > 1:
            pointers.append(branch)
    return [repo / "snapshots" / commit for repo in repos], pointers
