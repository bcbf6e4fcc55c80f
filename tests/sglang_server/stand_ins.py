"""What SGLang needs in order to run without a GPU: absent packages, and its device copies written in torch."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import torch
import transformers.utils

# SGLang imports these whatever the model. A text model on a CPU calls nothing in them.
ABSENT = "sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess"


class AbsentPackages:
    """An importer that makes a mock of each absent package and its modules."""

    def find_spec(self, name, path=None, target=None):
        absent = any(f"{name}.".startswith(f"{package}.") for package in ABSENT)
        return ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def copy_layers(src_layers, dst_layers, src_indices, dst_indices, page_size):
    """SGLang's copy between device and host pools that both keep each layer apart."""
    for source, target in zip(src_layers, dst_layers, strict=True):
        target.index_copy_(0, dst_indices, source.index_select(0, src_indices))


def without_pinning(create):
    return lambda *args, pin_memory=False, **kwargs: create(*args, **kwargs)


def install():
    assert not transformers.utils.is_torchvision_available()  # Transformers remembers this, and ignores the mock.
    sys.meta_path.insert(0, AbsentPackages())
    torch.cpu.Stream.synchronize = lambda stream: None

    from sglang.srt.mem_cache.pool_host import common, mha

    common._cuda_host_register = common._cuda_host_unregister = lambda *args, **kwargs: None
    mha.transfer_kv_direct = copy_layers
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in "tensor", "zeros", "empty":
        setattr(torch, name, without_pinning(getattr(torch, name)))
