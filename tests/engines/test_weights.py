"""The digest that names an engine's weights."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from kvtier import InvalidArgument
from kvtier.engines import weights
from kvtier.engines.weights import digest_tensors

DTYPES = [
    torch.uint8,
    torch.float8_e4m3fn,
    torch.float4_e2m1fn_x2,
    torch.bfloat16,
    torch.float32,
    torch.int64,
    torch.complex128,
]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 256)
    monkeypatch.setattr(weights, "_THREAD_BYTES", 128)


def digest(tensor):
    return digest_tensors([("w", tensor)])


def noise(*shape, dtype=torch.uint8):
    shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(256, shape, dtype=torch.uint8, generator=seeded).view(dtype)


def test_every_byte_counts(small_pieces):
    tensor = noise(2, 3, 101)
    seen = {digest(tensor)}
    for index in range(tensor.numel()):
        tensor.view(-1)[index] ^= 0x80
        seen.add(digest(tensor))
    assert len(seen) == tensor.numel() + 1


def test_the_place_of_a_value_and_pairs_of_signs_count():
    tensor = torch.arange(1.0, 1 + 4 * 2**14).view(4, -1)
    signs = tensor.clone()
    signs[0, [1, 3]] *= -1
    others = [tensor, tensor.flip(0), tensor.flip(1), tensor.roll(2, 1), -tensor, signs]
    assert len({digest(other) for other in others}) == len(others)


def test_names_shapes_and_dtypes_count_and_order_does_not():
    a, b = torch.zeros(4, dtype=torch.float16), torch.ones(4, dtype=torch.float16)
    models = [
        {"a": a, "b": b},
        {"a": b, "b": a},
        {"a": a, "c": b},
        {"a": a.view(2, 2), "b": b},
        {"a": a.bfloat16(), "b": b},
        {"a": a, "b": b, "empty": torch.empty(0)},
        {"a": a, "b": b, "scalar": torch.tensor(True)},
        {"a": a, "b": a},
        {},
    ]
    assert len({digest_tensors(model.items()) for model in models}) == len(models)
    assert digest_tensors([("b", b), ("a", a)]) == digest_tensors([("a", a), ("b", b)])
    assert digest_tensors([("a", a), ("b", a)]) == digest_tensors([("a", a), ("b", a.clone())])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strides_and_offsets_do_not_count(dtype, small_pieces):
    whole = noise(5, 7, 45, dtype=dtype)
    data = whole.view(torch.uint8).view(5, 7, 45, -1)
    for cut in (
        lambda t: t.transpose(0, 2),
        lambda t: t[1:, ::2, 1:],
        lambda t: t[0, 0, 1:],
        lambda t: t[:1, 0, 3],
        lambda t: t[:1].expand(3, *t.shape[1:]),
    ):
        packed = cut(data).flatten().clone().view(dtype).view(cut(whole).shape)
        assert digest(cut(whole)) == digest(packed)


@pytest.mark.parametrize("size", [1, 4, 2**16 - 1, 2**16, 3 * 2**16 + 6])
def test_the_reduction_for_devices_equals_the_hosts_and_plain_arithmetic(size):
    piece, factors = noise(size), weights._factors()
    words = torch.cat([piece, piece.new_zeros(-size % 4)]).view(torch.int32)
    expected = [
        sum(word * factor for word, factor in zip(row.tolist(), factors.tolist(), strict=False))
        for row in words.split(2**14)
    ]
    for sums in weights._host_sums(piece), weights._device_sums(piece, torch.from_numpy(factors)):
        assert [found % 2**64 for found in sums.tolist()] == [each % 2**64 for each in expected]


def test_no_piece_is_larger_than_the_bound(small_pieces):
    for shape in (1000,), (1, 1000), (1000, 1), (3, 5, 70):
        sizes = [piece.nbytes for piece in weights._pieces(torch.zeros(shape))]
        assert max(sizes) <= 256 and sum(sizes) == torch.zeros(shape).nbytes


def test_the_digest_is_the_same_in_every_process():
    assert digest(torch.arange(300_000, dtype=torch.int32)) == "ead08b8ef13a4ba32169016904063def"


class Tagged(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def test_a_parameter_of_any_class_is_its_data():
    tensor = torch.arange(6.0)
    with torch.inference_mode():
        frozen = tensor.clone()
    assert digest(Tagged(tensor)) == digest(torch.nn.Parameter(tensor)) == digest(tensor)
    assert digest(frozen) == digest(tensor)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: TwoTensor(torch.ones(2, 2), torch.full((2, 2), x)),
        lambda x: torch.quantize_per_tensor(torch.full((2, 2), x), 1.0, 0, torch.qint8),
        lambda x: torch.quantize_per_tensor(torch.full((2, 2), x), x, 0, torch.qint8),
        lambda x: torch.quantize_per_channel(
            torch.full((2, 2), x), torch.full((2,), x), torch.zeros(2).long(), 0, torch.qint8
        ),
        lambda x: (torch.eye(2) * x).to_sparse(),
        lambda x: (torch.eye(2) * x).to_sparse_csr(),
        lambda x: (torch.eye(2) * x).to_mkldnn(),
    ],
)
def test_packed_tensors_are_read_through(make):
    assert digest(make(1.0)) == digest(make(1.0)) != digest(make(2.0))


@pytest.mark.parametrize(
    "tensor",
    [torch.empty(2, device="meta"), torch.nn.UninitializedParameter()],
    ids=["meta", "lazy"],
)
def test_a_tensor_without_data_is_refused_by_name(tensor):
    with pytest.raises(InvalidArgument, match="the weight w has no data"):
        digest(tensor)
