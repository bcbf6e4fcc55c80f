"""`Checkpoint`: the files that a model, a draft model or an adapter is loaded from, and a digest of their contents."""

import hashlib
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from kvferry.engines.common.weights.file_hashes import OpenFile
from kvferry.engines.common.weights.files import CheckpointFiles, UnknownFiles, find_files, in_hub_snapshot
from kvferry.engines.common.weights.provenance import FileState, LoadStart

log = logging.getLogger(__name__)

_SAMPLED_FILES = 4
_HASHING_NICENESS = 10


@dataclass(frozen=True)
class Checkpoint:
    """`source` is a folder, a file or a Hub id, and the other fields are what the engine's loader was given.

    `load_format` is one of the engines' own, or "lora" for an adapter. `patterns` replace the format's file patterns.
    No method raises because of the state of the files, and none uses the network.
    """

    source: str
    _: KW_ONLY
    load_format: str = "auto"
    revision: str | None = None
    download_dir: str | None = None
    subfolder: str | None = None
    patterns: Sequence[str] | None = None

    def paths(self) -> list[Path]:
        """The files as they are now, for `LoadStart.record`."""
        try:
            return self._files().paths()
        except (UnknownFiles, OSError):
            return []

    def sample(self) -> str | None:
        """A quick digest of parts of the weights, for `model_label`. None if the files cannot be found."""
        try:
            paths, digest = list(self._files().weights.values()), hashlib.sha256()
            for path in paths[:: -(-len(paths) // _SAMPLED_FILES)]:
                with closing(OpenFile(path)) as file:
                    digest.update(file.sample())
        except (UnknownFiles, OSError):
            return None
        return digest.hexdigest()

    def digest(self, load_start: LoadStart) -> Future[str | None]:
        """Start to hash the files in the background. Call this once they are loaded.

        The result is None if the files may not be the ones that a load that began at `load_start` has read.
        """
        result: Future[str | None] = Future()
        result.set_running_or_notify_cancel()
        try:
            opened = _LoadedFiles(self._files(), load_start)
        except (UnknownFiles, OSError) as error:
            self._give_up(result, error)
        else:
            threading.Thread(target=self._hash, args=(opened, result), name="kvferry-hash", daemon=True).start()
        return result

    def _files(self) -> CheckpointFiles:
        source = os.fspath(self.source)
        return find_files(source, self.load_format, self.revision, self.download_dir, self.subfolder, self.patterns)

    def _hash(self, files: "_LoadedFiles", result: Future[str | None]) -> None:
        with suppress(OSError):  # on Linux, this lowers the CPU and disk priority of this thread alone
            os.nice(_HASHING_NICENESS)
        try:
            with closing(files):
                digest = files.digest()
        except Exception as error:
            self._give_up(result, error)
        else:
            result.set_result(digest)

    def _give_up(self, result: Future[str | None], reason: Exception) -> None:
        log.warning("cannot identify %s by its files, so fewer servers may share its KV: %s", self.source, reason)
        result.set_result(None)


def model_label(architecture: str, sample: str | None) -> str:
    """A name for `Replica.model` that is equal for copies of a model, such as `LlamaForCausalLM-3fa94c1e`.

    Fine-tunes usually get different labels, but only the weights' identity in the keys guarantees to separate them.
    """
    return f"{architecture}-{sample[:8]}" if sample else architecture


class _LoadedFiles:
    """A checkpoint's files, held open. Raises `UnknownFiles` unless they are the ones that were loaded."""

    def __init__(self, files: CheckpointFiles, load_start: LoadStart) -> None:
        self._files: dict[str, OpenFile] = {}
        self._hub_hashes: dict[str, str] = {}  # for files that were downloaded during the load
        with ExitStack() as stack:
            for name, path in (files.weights | files.companions).items():
                file = self._files[name] = stack.enter_context(closing(OpenFile(path)))
                if changed := load_start.find_change(path, file.state):
                    self._hub_hashes[name] = _hub_hash(path, changed)
            for path in files.pointers:
                if changed := load_start.find_change(path, FileState.of(path.stat())):
                    _hub_hash(path, changed)
            if (folder := files.folder) and not in_hub_snapshot(folder) and load_start.may_have_lost_files(folder):
                raise UnknownFiles(f"files were added to or removed from {folder} while the weights were being loaded")
            self.close = stack.pop_all().close

    def digest(self) -> str:
        # The first pass skips files that others are hashing, so that processes that start together divide the work.
        hashes = {name: file.sha256(wait=False) for name, file in self._files.items()}
        hashes = {name: found or self._files[name].sha256() for name, found in hashes.items()}
        for name, expected in self._hub_hashes.items():
            file = self._files[name]
            if expected != hashes[name] and (len(expected) != 40 or expected != file.git_hash()):
                raise UnknownFiles(f"{file.path} is not what was downloaded from the Hub")
        return hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()


def _hub_hash(path: Path, changed: Path) -> str:
    """The hash that the Hub gave for a file in a snapshot, where each file is a link to a blob named by its hash.

    A commit has only one set of contents, so it does not matter when such a file arrived. The name alone is not
    believed, because saving a model into a snapshot writes through the links.
    """
    if in_hub_snapshot(path) and path.is_symlink():
        return path.readlink().name
    raise UnknownFiles(f"{changed} changed while the weights were being loaded")
