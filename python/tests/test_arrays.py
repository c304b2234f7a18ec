"""What can be sent, and what it comes as."""

import array
import ast
import gc
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from conftest import PATIENCE

import railcast

# On both sides of the size up to which a tensor travels inside frames.
ROWS = [6, 3000]


def carry(pair, value, out=None):
    sending = pair[0].isend(1, "x", value)
    received = pair[1].recv(0, "x", out, PATIENCE)
    sending.wait(PATIENCE)
    return received


def numbers(rows, dtype=np.float32):
    return (np.arange(rows * 24) % 101).astype(dtype).reshape(rows, 24)


def raw(tensor):
    return tensor.contiguous().view(torch.uint8)


def test_every_numpy_type_comes_as_it_was_sent(pair):
    exotic = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    for dtype in [*"?bBhHiIlLqQefdF", *exotic]:
        for rows in ROWS:
            sent = numbers(rows, dtype)
            got = carry(pair, sent)
            assert (type(got), got.dtype, got.shape) == (np.ndarray, sent.dtype, sent.shape)
            assert got.tobytes() == sent.tobytes() and got.flags.writeable


def test_every_torch_type_comes_as_it_was_sent(pair):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    for name in [*names.split(), "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "uint16"]:
        sent = torch.from_numpy(numbers(3000)).to(getattr(torch, name))
        for got in carry(pair, sent), carry(pair, sent, torch.empty_like(sent)):
            assert (type(got), got.dtype, got.shape) == (torch.Tensor, sent.dtype, sent.shape)
            assert torch.equal(raw(got), raw(sent))


VIEWS = {
    "transposed": lambda a: a.T,
    "column": lambda a: a[:, 5],
    "columns": lambda a: a[1:, 2:20:3],
    "reversed": lambda a: a[::-1, ::-2],
    "rows": lambda a: a[2:-1],
    "scalar": lambda a: a[3, 4, ...],
    "empty": lambda a: a[:, :0],
}


def test_views_are_sent_and_filled_and_their_gaps_left_alone(pair):
    for rows in ROWS:
        for name, view in VIEWS.items():
            sent = numbers(rows)
            expected = np.full_like(sent, -1)
            view(expected)[...] = view(sent)
            np.testing.assert_array_equal(carry(pair, view(sent)), view(sent), strict=True)
            for whole in np.empty_like(sent), pair[1].alloc(sent.shape):
                whole[:] = -1
                out = view(whole)
                assert carry(pair, view(sent), out) is out
                np.testing.assert_array_equal(whole, expected, name)
            if name != "reversed":
                whole = torch.full(sent.shape, -1.0)
                carry(
                    pair,
                    view(torch.from_numpy(sent)),
                    whole.T if name == "transposed" else view(whole),
                )
                np.testing.assert_array_equal(whole, expected, name)


def test_read_only_repeating_and_scalar_arrays_are_sent(pair):
    repeating = np.broadcast_to(np.arange(5000), (4, 5000))
    np.testing.assert_array_equal(carry(pair, repeating), repeating)
    assert torch.equal(carry(pair, torch.ones(1).expand(9000, 3)), torch.ones(9000, 3))
    for scalar in np.float16(2.5), torch.tensor(2.5):
        got = carry(pair, scalar)
        assert (got.shape, got.dtype, got) == ((), scalar.dtype, 2.5)
    assert carry(pair, torch.empty(0, 3, dtype=torch.bfloat16)).shape == (0, 3)


def test_parameters_are_sent_and_filled(pair):
    sent, out = torch.nn.Parameter(torch.rand(200, 200)), torch.nn.Parameter(torch.zeros(200, 200))
    assert carry(pair, sent, out) is out
    assert torch.equal(out, sent) and out.requires_grad and out.is_leaf
    assert torch.equal(carry(pair, sent * 2), sent * 2)


def test_arrays_that_cannot_be_used_where_they_lie_are_staged(pair):
    records = np.zeros(20000, [("flag", "u1"), ("value", "f4")])
    records["value"] = np.arange(20000)
    for sent in np.arange(20000, dtype=">f4"), records["value"]:
        np.testing.assert_array_equal(carry(pair, sent), np.arange(20000))
        for out in np.zeros(20000, ">f4"), np.zeros_like(records)["value"]:
            np.testing.assert_array_equal(carry(pair, sent, out), np.arange(20000))
    lazy = torch.rand(9, dtype=torch.complex64).conj()
    assert torch.equal(carry(pair, lazy), lazy)
    assert torch.equal(carry(pair, lazy, torch.zeros_like(lazy).conj()), lazy)
    assert torch.equal(carry(pair, lazy.imag), lazy.imag)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_buffers_and_dlpack(pair):
    assert [carry(pair, value) for value in (b"\0text", bytearray(b"ab"), b"")] == [
        b"\0text",
        b"ab",
        b"",
    ]
    assert carry(pair, array.array("i", [1, 2])).tolist() == [1, 2]
    assert carry(pair, b"abc", bytearray(3)) == b"abc"
    for dtype in torch.float32, torch.bfloat16:
        sent, out = torch.arange(9).to(dtype), torch.zeros(9, dtype=dtype)
        assert carry(pair, OnlyDLPack(sent)).tolist() == sent.tolist()
        carry(pair, sent, OnlyDLPack(out))
        assert torch.equal(out, sent)


def test_what_cannot_travel_is_refused_by_name(pair):
    refused = {
        "object": np.array([{}]),
        "<U4": np.array(["text"]),
        "float64": np.zeros(2, [("float64", "u1")]),
        "datetime64": np.array([0], "datetime64[s]"),
        "complex128": torch.zeros(2, dtype=torch.complex128),
        "MaskedArray": np.ma.masked_array([1, 2], [0, 1]),
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "set": {1, 2},
        "range": {"a": [range(2)]},
    }
    for name, value in refused.items():
        with pytest.raises(railcast.UnsupportedError, match=name):
            pair[0].send(1, "x", value)
    for out in b"abcd", np.broadcast_to(np.zeros(4), 4), np.float32(1):
        with pytest.raises(ValueError, match="read-only"):
            pair[1].recv(0, "x", out)
    with pytest.raises(ValueError, match="overlap"):
        pair[1].recv(0, "x", torch.zeros(1).expand(4))
    for peer, why in (7, "7"), (-1, "-1 is not a rank"):
        with pytest.raises(railcast.InvalidError, match=why):
            pair[0].send(peer, "x", np.zeros(1))


def test_a_mismatch_touches_nothing_and_loses_nothing(pair):
    sending, out = pair[0].isend(1, "x", numbers(3000)), np.zeros((3000, 25), np.float32)
    with pytest.raises(railcast.MismatchError, match=r"\[3000, 24\].*\[3000, 25\]"):
        pair[1].recv(0, "x", out, PATIENCE)
    assert not out.any()
    np.testing.assert_array_equal(pair[1].recv(0, "x", timeout=PATIENCE), numbers(3000))
    sending.wait(PATIENCE)


def test_an_array_is_kept_while_in_use_and_no_longer(pair):
    # Large enough to be unmapped when freed.
    parameter = torch.nn.Parameter(torch.full((9 << 20,), 3.0))
    pair[0].isend(1, "x", parameter)
    pair[0].isend(1, "x", pair[0].alloc(1 << 20)[5:])
    parameter.data = torch.zeros(1)
    gc.collect()
    assert (pair[1].recv(0, "x", timeout=PATIENCE) == 3).all()
    assert not pair[1].recv(0, "x", timeout=PATIENCE).any()

    sent, out = np.ones(50000), np.zeros(50000)
    before = sys.getrefcount(sent), sys.getrefcount(out)
    carry(pair, sent, out)
    for closing in [node.iclose() for node in pair]:
        closing.wait(PATIENCE)
    pair[0].report()
    assert (sys.getrefcount(sent), sys.getrefcount(out)) == before


def test_alloc_gives_zeros_of_either_kind(pair):
    node = pair[0]
    node.alloc(1000)[:] = 1
    assert not node.alloc(1000).any()
    tensor = node.alloc((2, 3), torch.bfloat16)
    assert (type(tensor), tensor.shape, tensor.dtype) == (torch.Tensor, (2, 3), torch.bfloat16)
    assert [node.alloc(shape, "int8").shape for shape in ((), 0, (2, 0))] == [(), (0,), (2, 0)]
    for shape, dtype in (-1, "f4"), ((2**40, 2**40), "f4"), (2, object):
        with pytest.raises(railcast.InvalidError):
            node.alloc(shape, dtype)


def test_torch_and_ml_dtypes_are_optional(with_child):
    node, child = with_child("""
        assert "torch" not in sys.modules
        sys.modules.update(torch=None, ml_dtypes=None)
        plain, exotic = node.recv(0, "x"), node.recv(0, "x")
        print(type(plain).__name__, plain.tolist(), exotic.dtype.names)
        node.send(0, "back", exotic)
    """)
    node.send(1, "x", torch.arange(3))
    node.send(1, "x", torch.arange(3).bfloat16())
    assert child.stdout.readline() == "ndarray [0, 1, 2] ('bfloat16',)\n"
    assert node.recv(1, "back", torch.zeros(3).bfloat16(), PATIENCE).tolist() == [0, 1, 2]


def test_the_stubs_match_the_native_module():
    stubs = railcast.__file__.replace("__init__.py", "_native.pyi")
    with open(stubs) as file:
        tree = ast.parse(file.read())
    for declared in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        names = {item.name for item in declared.body if isinstance(item, ast.FunctionDef)}
        actual = vars(getattr(railcast._native, declared.name))
        assert {name for name in actual if name[0] != "_"} <= names <= actual.keys()
