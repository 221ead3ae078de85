import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import LayerGroup, ModelSpec
from kvtier.memory.views.view import view_of

SPEC = ModelSpec("m", 2, 2, 4, "float16")


def tensor(*shape, dtype=torch.float16, **options):
    return torch.zeros(shape or (2, 5, 4), dtype=dtype, **options)


def with_last(value):
    return [(tensor(), tensor()), (tensor(), value)]


def freed():
    value = tensor()
    value.untyped_storage().resize_(0)
    return value


@pytest.mark.parametrize(
    "kv",
    [
        tensor(2, 2, 2, 5, 4),
        tensor(2, 2, 1, 2, 5, 4),
        tensor(5, 2, 2, 2, 4).permute(1, 2, 3, 0, 4),
        [tensor(2, 2, 5, 4), np.zeros((2, 1, 2, 5, 4), np.float16)],
        [tensor(2, 5, 8).split(4, -1) for _ in range(2)],
        with_last(tensor(requires_grad=True)),
    ],
)
def test_accepted_forms(kv):
    view = view_of(kv, SPEC, name="into", writable=True)
    assert (view.tokens, view.device) == (5, None)


@pytest.mark.parametrize("layer", [tensor(1, 5, 4), [tensor(1, 5, 4)], tensor(1, 1, 1, 5, 4)])
def test_a_layer_of_one_tensor(layer):
    spec = ModelSpec("m", 1, 1, 4, "float16", groups=[LayerGroup(1, 1, 4, value_dim=0)])
    assert view_of([layer], spec, name="into", writable=True).tokens == 5


@pytest.mark.parametrize("kv", [tensor(2, 2, 2, 0, 4), np.zeros((2, 2, 2, 0, 4), np.float16)])
def test_no_tokens(kv):
    assert view_of(kv, SPEC, name="into", writable=True).tokens == 0


BAD = {
    "kv is a dict": dict,
    "kv is a str": lambda: "ab",
    "kv has 1 layers; expected 2": lambda: with_last(tensor())[:1],
    r"kv is a tensor of shape \[3, .* 2 layers": lambda: tensor(3, 2, 2, 5, 4),
    "kv layer 0 is a NoneType": lambda: [None, None],
    "kv layer 0 has 3 items": lambda: [[tensor()] * 3] * 2,
    r"kv layer 0 is a tensor .* \(K, V\) pair": lambda: [tensor(), tensor()],
    "kv layer 1 V is a list": lambda: with_last([1.0]),
    r"layer 1 V has shape \[5, 2, 4\]; expected \[2, tokens, 4\]": lambda: with_last(
        tensor(5, 2, 4)
    ),
    r"layer 1 V has shape \[2, 2, 5, 4\]": lambda: with_last(tensor(2, 2, 5, 4)),
    r"layer 1 V has shape \[4\]": lambda: with_last(tensor(4)),
    "layer 1 V holds 6 tokens, but layer 0 holds 5": lambda: with_last(tensor(2, 6, 4)),
    "V has dtype bfloat16; expected float16": lambda: with_last(tensor(dtype=torch.bfloat16)),
    "V has dtype uint16; expected float16": lambda: with_last(np.zeros((2, 5, 4), np.uint16)),
    "V has dtype >f2": lambda: with_last(np.zeros((2, 5, 4), ">f2")),
    "V holds Python objects": lambda: with_last(np.zeros((2, 5, 4), object)),
    "V is on the device 'meta'": lambda: with_last(tensor(device="meta")),
    "V is a torch.sparse_coo tensor": lambda: with_last(tensor().to_sparse()),
    "V has no memory": lambda: with_last(freed()),
}


@pytest.mark.parametrize("message", BAD)
def test_what_is_wrong_is_named(message):
    with pytest.raises(InvalidArgument, match=message):
        view_of(BAD[message](), SPEC, name="kv", writable=False)


def test_only_numpy_may_stand_in_for_bfloat16():
    spec = replace(SPEC, dtype="bfloat16")
    assert view_of(np.zeros((2, 2, 2, 5, 4), np.uint16), spec, name="kv", writable=True).tokens == 5
    for kv in (tensor(2, 2, 2, 5, 4, dtype=torch.uint16), np.zeros((2, 2, 2, 5, 4), np.int16)):
        with pytest.raises(InvalidArgument, match="expected bfloat16"):
            view_of(kv, spec, name="kv", writable=True)


@pytest.mark.parametrize(
    ("kv", "message"),
    [
        (with_last(np.frombuffer(bytes(80), np.float16).reshape(2, 5, 4)), "1 V is read-only"),
        (with_last(tensor(1, 5, 4).expand(2, 5, 4)), "1 V overlaps itself"),
        (with_last(tensor(40).as_strided((2, 5, 4), (20, 3, 1))), "1 V overlaps itself"),
        ([(tensor(), tensor())] * 2, "0 . shares memory with into layer 1"),
        ([(tensor(), tensor()), (tensor(),) * 2], "1 K shares memory with into layer 1 V"),
    ],
)
def test_a_source_may_be_what_a_destination_may_not(kv, message):
    assert view_of(kv, SPEC, name="kv", writable=False).tokens == 5
    with pytest.raises(InvalidArgument, match=f"into layer {message}"):
        view_of(kv, SPEC, name="into", writable=True)


def test_two_destinations_are_refused_exactly_when_they_share_a_byte():
    rng, memory, outcomes = np.random.default_rng(0), np.zeros(4000, np.float16), []
    spec = replace(SPEC, layers=1)

    def strided():
        strides, extent = [0] * 3, 1
        for axis in rng.permutation(3):
            strides[axis] = extent * rng.integers(1, 3) + rng.integers(2)
            extent += strides[axis] * ((2, 3, 4)[axis] - 1)
        signed = 2 * np.array(strides) * rng.choice([1, 1, -1], 3)
        return as_strided(memory[2000 + rng.integers(40) :], (2, 3, 4), signed)

    for _ in range(2000):
        pair = strided(), strided()
        try:
            view_of([pair], spec, name="into", writable=True)
        except InvalidArgument:
            outcomes.append(True)
        else:
            outcomes.append(False)
        assert outcomes[-1] == np.shares_memory(*pair)
    assert 200 < sum(outcomes) < 1800


def test_a_view_keeps_its_tensors_alive():
    kv = tensor(2, 2, 2, 5, 4)
    reference, view = weakref.ref(kv), view_of(kv, SPEC, name="kv", writable=False)
    del kv
    assert reference() is not None
    del view
    assert reference() is None
