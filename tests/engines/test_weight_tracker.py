"""Any change to the weights in memory changes their identity, and nothing else does."""

import copy
from concurrent.futures import Future

import pytest
import torch

from kvferry.engines.common.weights import WeightTracker, fingerprints, model_tensors, weights_identity

DTYPES = torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.int64, torch.bool, torch.complex64


def make_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200))


def track(model, files="checkpoint"):
    digest = Future()
    digest.set_result(files)
    return WeightTracker(lambda: model_tensors(model), [digest])


def identity(*trackers):
    return weights_identity([tracker.state for tracker in trackers])


def cpu_digest(tensor):
    return fingerprints.fingerprint({"w": tensor})


def accelerator_digest(tensor):
    return fingerprints._device_checksums(tensor).tolist()


@pytest.mark.parametrize("digest", [cpu_digest, accelerator_digest])
def test_changes_that_keep_sums_are_seen(digest):
    torch.manual_seed(0)
    weight = torch.randn(64, 1 << 14)
    swapped, signs, moved = weight.clone(), weight.clone(), weight.clone()
    swapped[3, [0, 2]] = weight[3, [2, 0]]
    signs[:, [1, 3]] *= -1
    moved.view(torch.int32)[5, [0, 2]] += torch.tensor([1, -1], dtype=torch.int32)
    variants = weight, swapped, signs, moved, weight.flip(0), weight.flip(1), -weight
    assert len({str(digest(variant)) for variant in variants}) == len(variants)
    assert digest(weight) == digest(weight.clone())


@pytest.mark.parametrize("digest", [cpu_digest, accelerator_digest])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_byte_counts_in_any_dtype_and_layout(digest, dtype, monkeypatch):
    monkeypatch.setattr(fingerprints, "_CHUNK_SIZE", 16)
    raw = torch.zeros(36 * dtype.itemsize, dtype=torch.uint8)
    values = raw.view(dtype)
    for tensor in values[1:], values[1:].view(5, 7).t(), values[1:].view(1, 5, 7).transpose(1, 2):
        seen = {str(digest(tensor))}
        for position in range(dtype.itemsize, len(raw)):
            raw[position] = 1
            seen.add(str(digest(tensor)))
            raw[position] = 0
        assert len(seen) == 1 + 35 * dtype.itemsize
    odd_shapes = {"scalar": values[0], "empty": values[:0], "column": values.view(6, 6)[:1, 0], "all": values}
    assert fingerprints.sample(odd_shapes) != fingerprints.sample({})
    assert all(digest(tensor) == digest(tensor.clone()) for tensor in odd_shapes.values())


def test_the_identity_of_loaded_files_does_not_depend_on_the_number_of_ranks():
    assert identity(track(make_model())) == identity(track(make_model(1)), track(make_model(2)))
    assert identity(track(make_model())) != identity(track(make_model(), "another checkpoint"))


def test_servers_share_after_the_same_update_and_again_when_it_is_undone():
    models = make_model(), make_model()
    first, second = map(track, models)
    original, saved = identity(first), models[0][0].weight[7, 9].item()
    assert not first.check()
    models[0][0].weight.data[7, 9] = 5
    assert first.check()
    assert identity(first) != identity(second) == original
    models[1][0].weight.data[7, 9] = 5
    assert second.check()
    assert identity(first) == identity(second)
    models[0][0].weight.data[7, 9] = saved
    assert first.check()
    assert identity(first) == original


def test_an_update_to_one_rank_changes_the_whole_identity():
    models = make_model(), make_model(1)
    ranks = [track(model) for model in models]
    before = identity(*ranks)
    models[1][1].running_mean += 1
    assert [rank.check() for rank in ranks] == [False, True]
    assert identity(*ranks) != before


@pytest.mark.parametrize(
    "update",
    [
        lambda layer: layer.weight.data.mul_(1.5),
        lambda layer: setattr(layer.weight, "data", layer.weight.data + 1),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight + 1)),
        lambda layer: layer.weight.detach()[7, 9].add_(1),
    ],
)
def test_the_sample_sees_updates(update):
    model = make_model()
    tracker = track(model)
    assert not tracker.check_sample()
    update(model[0])
    assert tracker.check_sample()
    assert not tracker.check_sample()


def test_the_sample_gives_way_to_a_full_check_now_and_then(monkeypatch):
    monkeypatch.setattr("kvferry.engines.common.weights.tracker._FULL_CHECK_SPACING", 0)
    model = make_model()
    tracker = track(model)
    model[0].weight.data[7, 9] += 1
    assert tracker.check_sample()


def test_memory_identifies_the_weights_while_the_files_are_unknown():
    model, digest = make_model(), Future()
    hashing = WeightTracker(lambda: model_tensors(model), [digest])
    assert hashing.state.hashing
    assert not hashing.wait_for_files(0)
    assert identity(hashing) == identity(track(make_model(), None)) != identity(track(make_model(1), None))
    digest.set_result("checkpoint")
    assert identity(hashing) == identity(track(model))


@pytest.mark.parametrize("hidden", [torch.empty(0), torch.empty(200, 300, device="meta")])
def test_weights_that_cannot_be_read_are_shared_only_through_their_files(hidden):
    model = make_model()
    model[0].weight = torch.nn.Parameter(hidden)
    assert identity(track(model, None)) != identity(track(copy.deepcopy(model), None))
    trackers = track(model), track(model), track(model, "another checkpoint")
    model[0].bias.data += 1
    assert all(tracker.check() for tracker in trackers)
    assert identity(trackers[0]) == identity(trackers[1]) != identity(trackers[2])


def test_an_announced_update_ends_sharing_only_if_some_weights_cannot_be_read():
    readable, packed = make_model(), make_model()
    packed[0].weight = torch.nn.Parameter(torch.empty(0))
    assert not track(readable).check(after_update=True)
    trackers = track(packed), track(packed), track(packed)
    assert all(tracker.check(after_update=True) for tracker in trackers[:2])
    assert not trackers[0].check()
    assert len(set(map(identity, trackers))) == 3


def test_weights_that_were_unreadable_only_during_a_reload_are_known_by_their_files_again():
    """vLLM moves each layer to the meta device until its new weights arrive."""
    tracker = track(model := make_model())
    loaded, weight = identity(tracker), model[0].weight
    model[0].weight = torch.nn.Parameter(weight.to("meta"))
    assert tracker.check(after_update=True)
    assert identity(tracker) != loaded
    model[0].weight = weight
    assert tracker.check(after_update=True)
    assert identity(tracker) == loaded


def test_subclasses_and_wrappers_are_read():
    from torch.testing._internal.two_tensor import TwoTensor

    class EngineParameter(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs or {})

    inner = torch.zeros(100), torch.zeros(100)
    tensors = {"a.weight": EngineParameter(inner[0]), "b.weight": TwoTensor(torch.zeros(100), inner[1])}
    assert not fingerprints.unreadable(tensors)
    tracker = WeightTracker(lambda: tensors)
    for values in inner:
        values.data += 1
        assert tracker.check_sample()
