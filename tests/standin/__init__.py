"""Builds and steers the stand-in for the CUDA driver."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

from support import ROOT

HERE = Path(__file__).parent
A_WHILE = 0.05  # for something that must not happen
ALIVE = ("contexts", "pushes", "streams", "events", "allocations", "pins", "modules")


def compile_against_nvidia(source, *options):
    """Returns the compiler's warnings."""
    [headers, *_] = (found.parent for folder in sys.path for found in Path(folder).glob("nvidia/cu13/include/cuda.h"))
    command = ["c++", "-std=c++20", "-I", ROOT / "kernels", "-isystem", headers, HERE / source, *options]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    return compiled.stderr


def build(folder):
    """Once for all the processes of a test run. A misaligned word in the kernel traps, as it does on a GPU."""
    library = folder / "libstandin.so"
    with FileLock(folder / "standin.lock"):
        if not library.exists():
            checks = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"
            compile_against_nvidia("driver.cpp", "-O1", "-shared", "-fPIC", "-pthread", *checks, "-o", library)
    return library


class _OnGpu(torch.Tensor):
    device = torch.device("cuda", 0)


class StandIn:
    """One loaded copy of the library. Its device memory is main memory, which tests read and write directly."""

    def __init__(self, path):
        self.path = str(path)
        self.current_stream = 0  # what torch would report; the legacy stream at first
        self._library = ctypes.CDLL(self.path)

    def __getattr__(self, name):
        """The controls at the foot of driver.cpp."""
        control = self._library[f"standin_{name}"]
        control.restype = ctypes.c_char_p if name == "violations" else ctypes.c_long
        return lambda *given: control(*(one.encode() if isinstance(one, str) else ctypes.c_long(one) for one in given))

    def adopt(self, tensors):
        """The same memory, as tensors that claim to be on the GPU."""
        for tensor in tensors:
            self.add_memory(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())
        return [tensor.as_subclass(_OnGpu) for tensor in tensors]

    def enqueue_compute(self, target, source):
        """A kernel of the engine's, on the current stream, that copies one contiguous tensor to another."""
        self.compute(self.current_stream, target.data_ptr(), source.data_ptr(), source.nbytes)

    @contextmanager
    def holding(self, kind):
        """Hold up "compute", "dma", "kernel" or "callback" work, or every call of one driver function."""
        self.hold(kind)
        try:
            yield
        finally:
            self.release(kind)

    def alive(self):
        return {what: count for what in ALIVE if (count := self.count(what))}
