"""The native copies, against plain torch indexing."""

from array import array
from contextlib import closing

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvferry._native import Copy, CopyThreadPool, CpuStream, instruction_sets
from kvferry.device.layout import HeadSplit, Layout
from kvferry.protocol.replica import KVSpec

DTYPES = [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def noise(size, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def bits(tensor):
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(AS_INTEGERS[tensor.element_size()])


def packed(ids):
    return array("q", ids).tobytes()


def copy(layout, pool, blocks, pages, to_host, instruction_set="portable", shard_offset=0):
    memory = layout.memory(pool.data_ptr(), len(pool))
    with closing(CpuStream(CopyThreadPool(2, instruction_set))) as stream:
        stream.copy(Copy(memory, packed(blocks), packed(pages), shard_offset, to_host))


@st.composite
def layouts(draw):
    """Returns a function from a seed to a storage and its per-layer views, and the views' block dimension.

    The layers are one more dimension of the storage, and the dimensions lie in any order with any padding. That takes
    in K and V apart or packed, cross-layer, padded and MLA layouts.
    """
    inside = draw(st.lists(st.sampled_from([1, 2, 3, 5, 16, 33]), max_size=3))
    block_dim = draw(st.integers(0, len(inside)))
    shape = [draw(st.integers(1, 3)), *inside[:block_dim], 8, *inside[block_dim:]]
    dtype, offset = draw(st.sampled_from(DTYPES)), draw(st.integers(0, 3))
    strides, extent = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape))) | st.just(range(len(shape))[::-1])):
        strides[dim] = extent + draw(st.sampled_from([0, 0, 0, 1, 7]))
        extent = strides[dim] * shape[dim]

    def make(seed):
        storage = noise((extent + offset) * dtype.itemsize, seed)
        return storage, list(storage.view(dtype).as_strided(shape, strides, offset))

    return make, block_dim


@pytest.mark.parametrize("instruction_set", instruction_sets())
@settings(max_examples=100)
@given(layouts(), st.permutations(range(8)), st.permutations(range(8)), st.integers(0, 8), st.integers(0, 70))
def test_a_store_and_a_load_move_the_blocks_and_nothing_else(instruction_set, layout, sources, targets, count, offset):
    make, block_dim = layout
    sources, targets = sources[:count], targets[:count]
    (_, source), (found, target), (expected, model) = make(1), make(2), make(2)
    for layer, original in zip(model, source, strict=True):
        bits(layer).movedim(block_dim, 0)[targets] = bits(original).movedim(block_dim, 0)[sources]

    size = Layout(source, block_dim).geometry.shard_size
    assert size == sum(layer.select(block_dim, 0).numel() * layer.element_size() for layer in source)
    pool, pages = noise(8 * (offset + size)), [target * (offset + size) for target in targets]
    untouched = torch.ones_like(pool, dtype=torch.bool)
    for page in pages:
        untouched[page + offset : page + offset + size] = False
    copy(Layout(source, block_dim), pool, sources, pages, True, instruction_set, offset)
    copy(Layout(target, block_dim), pool, targets, pages, False, instruction_set, offset)
    assert torch.equal(found, expected)
    assert torch.equal(pool[untouched], noise(len(pool))[untouched])


@pytest.mark.parametrize("instruction_set", instruction_sets())
@settings(max_examples=60)
@given(layouts(), st.data())
def test_a_portable_page_is_the_heads_end_to_end_however_ranks_divide_them(instruction_set, layout, data):
    make, block_dim = layout
    (_, source), (found, target), (expected, model) = make(1), make(2), make(2)
    assume(source[0].dim() > 1)
    heads_dim = data.draw(st.sampled_from([dim for dim in range(source[0].dim()) if dim != block_dim]))
    heads = source[0].shape[heads_dim]
    sizes = st.sampled_from([tp for tp in range(1, 12) if heads % tp == 0])
    inside = sorted(set(range(source[0].dim())) - {block_dim, heads_dim}, key=source[0].stride, reverse=True)
    by_head = torch.stack([layer.permute(block_dim, heads_dim, *inside)[5] for layer in source], 1).contiguous()
    page = torch.zeros(by_head.nbytes, dtype=torch.uint8)

    namespaces = set()
    for layers, block, to_host in (source, 5, True), (target, 2, False):
        spec = KVSpec("model", data.draw(sizes), 1, False)
        for rank in range(spec.tp_size):
            own = [layer.chunk(spec.tp_size, heads_dim)[rank] for layer in layers]
            shard = Layout(own, block_dim, HeadSplit(spec, heads_dim))
            copy(shard, page, [block], [0], to_host, instruction_set, spec.shard_offset(shard.geometry, rank))
            namespaces.add(spec.namespace(shard.geometry))
    assert len(namespaces) == 1
    assert torch.equal(page, by_head.flatten().view(torch.uint8))
    for layer, original in zip(model, source, strict=True):
        bits(layer).select(block_dim, 2).copy_(bits(original).select(block_dim, 5))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("width", [100, 512])
def test_a_portable_copy_shared_between_threads_is_whole(instruction_set, heads_first, width):
    def make(seed):
        raw = noise(2 * 500 * 3 * 7 * width, seed)
        return raw.view(2, 500, 3, 7, width) if heads_first else raw.view(2, 500, 7, 3, width).transpose(2, 3)

    layers, loaded, split = make(0), make(1), HeadSplit(KVSpec("model", 1, 7, False), 1)
    blocks = torch.randperm(500, generator=torch.Generator().manual_seed(0))
    pool = torch.zeros(layers.numel(), dtype=torch.uint8)
    pages = range(0, len(pool), len(pool) // 500)
    copy(Layout(list(layers), 0, split), pool, blocks.tolist(), pages, True, instruction_set)
    assert torch.equal(pool, layers[:, blocks].movedim(0, 2).flatten())
    copy(Layout(list(loaded), 0, split), pool, blocks.tolist(), pages, False, instruction_set)
    assert torch.equal(loaded, layers)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("fragment", [1000, 4096, 300_001])
def test_a_copy_shared_between_threads_is_whole(instruction_set, fragment):
    count = (2 << 20) // fragment
    layers = [noise(2 * count * fragment, seed).view(2, count, fragment) for seed in range(2)]
    blocks = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    pool, pages = torch.zeros(4 * count * fragment, dtype=torch.uint8), range(0, 4 * count * fragment, 4 * fragment)
    copy(Layout(layers, 1), pool, blocks.tolist(), pages, True, instruction_set)
    assert torch.equal(pool, torch.stack(layers)[:, :, blocks].movedim(2, 0).flatten())
    loaded = [torch.zeros_like(layer) for layer in layers]
    copy(Layout(loaded, 1), pool, blocks.tolist(), pages, False, instruction_set)
    assert all(map(torch.equal, loaded, layers))


@pytest.mark.parametrize(
    ("blocks", "pages", "message"),
    [
        ([4], [0], "block id"),
        ([-1], [0], "block id"),
        ([0], [33], "outside"),
        ([0], [-1], "outside"),
        ([0], [], "differ"),
    ],
)
def test_a_copy_out_of_bounds_is_refused(blocks, pages, message):
    with pytest.raises(ValueError, match=message):
        copy(Layout([torch.zeros(4, 8)], 0), noise(64), blocks, pages, True)


def test_a_cross_layer_block_is_one_fragment():
    assert len(Layout(list(torch.zeros(10, 4, 2, 16, 8).unbind(1)), 0).fragments) == 1


def test_layouts_differ_when_the_bytes_mean_something_else():
    plain = torch.zeros(4, 2, 8, 8, dtype=torch.bfloat16)
    variants = [[plain], [plain.half()], [plain.transpose(2, 3)], [plain.view(4, 2, 4, 16)], [plain, plain.clone()]]
    assert len({Layout(tensors, 0).geometry.layout for tensors in variants}) == len(variants)
    assert Layout([plain[:2]], 0).geometry.layout == Layout([plain], 0).geometry.layout


@pytest.mark.parametrize(
    ("tensors", "block_dim", "message"),
    [
        ([], 0, "is empty"),
        ([[1, 2]], 0, "not a strided tensor"),
        ([torch.zeros(2, 2)], 2, "has 2 dimensions"),
        ([torch.zeros(2, 0)], 0, "is empty"),
        ([torch.zeros(2, 2), torch.zeros(3, 2)], 0, "has 3 blocks"),
        ([torch.zeros(1, 2).expand(3, 2)], 0, "share memory"),
    ],
)
def test_unusable_tensors_are_refused(tensors, block_dim, message):
    with pytest.raises(ValueError, match=message):
        Layout(tensors, block_dim)
