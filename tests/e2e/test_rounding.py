"""Rounding to 16 bits never ruins a result in silence."""

import numpy as np
import pytest
from harness import StartError
from raw import BF16, Code, Stream, assert_error, connect, fails, gemm, header, pb, put, tensor

FIVES = np.full((3, 4096), 5, np.float32)  # Each sum is 102,400, past f16's 65,504.
TINY = np.full((3, 40), 1e-9, np.float32)
ONES = np.ones((3, 40), np.float32)


@pytest.fixture
def stub(start_server):
    return connect(start_server())


def test_overflow_in_a_type_that_the_caller_did_not_choose_is_an_error(stub):
    a = FIVES * np.float32([[0.1], [0.1], [-1]])
    for right in {"b": tensor(FIVES)}, {"weights": put(stub, FIVES)}:
        with fails(Code.INVALID_ARGUMENT, "result_dtype: row 12 ", "f32"):
            gemm(stub, a, first_row=10, **right)
        assert gemm(stub, a, result_dtype=pb.D_TYPE_F32, **right)[2, 0] == -102_400
        assert gemm(stub, a, result_dtype=pb.D_TYPE_F16, **right)[2, 0] == -np.inf
        assert gemm(stub, a.astype(np.float16), **right)[2, 0] == -np.inf
        with fails(Code.INVALID_ARGUMENT, "result_dtype: row 2 "):
            gemm(stub, a.astype(np.float16), refuse_overflow=True, **right)


@pytest.mark.parametrize("n", [1, 31, 200])
def test_overflow_is_found_in_any_column(stub, n):
    for column in {0, n // 2, n - 1}:
        b = np.zeros((n, 1), np.float32)
        b[column] = 300
        with fails(Code.INVALID_ARGUMENT, "result_dtype: row 1 "):
            gemm(stub, np.float32([[1], [300]]), b=tensor(b))


def test_an_infinity_that_the_caller_sent_is_no_overflow(stub):
    assert gemm(stub, np.float32([[np.inf], [2]]), b=tensor([[1]])).tolist() == [[np.inf], [2]]


def test_a_row_that_rounds_to_zeros_is_an_error(stub):
    rows = np.vstack([ONES[:1], -0 * ONES[:1], TINY[:1]])
    weights = put(stub, ONES)
    with fails(Code.INVALID_ARGUMENT, "a: every value of row 2 rounds to zero in f16", "bf16"):
        gemm(stub, rows, weights=weights)
    with fails(Code.INVALID_ARGUMENT, "hidden: every value of row 2 rounds to zero"):
        stub.Sample(pb.SampleRequest(hidden=tensor(rows), weights=weights))
    assert gemm(stub, rows, b=tensor(ONES.astype(BF16)))[2, 0] > 0
    rows[2, 39] = 1
    assert gemm(stub, rows, weights=weights)[:, 0].tolist() == [40, 0, 1]


def test_a_whole_b_that_rounds_to_zeros_is_an_error_by_every_route(stub, start_server, tmp_path):
    cause = "every value rounds to zero in f16"
    with fails(Code.INVALID_ARGUMENT, f"b: {cause}"):
        gemm(stub, ONES, b=tensor(TINY))
    with fails(Code.INVALID_ARGUMENT, cause):
        put(stub, TINY, size=16)
    assert not stub.ListTensors(pb.ListTensorsRequest()).tensors
    stream = Stream(stub)
    name = stream.ask(create_temporary=header(TINY)).put.tensor.id
    stream.ask(write_temporary={"id": name, "data": TINY.tobytes()})
    assert_error(
        stream.ask(gemm={"a": tensor(ONES), "weights": name}), Code.INVALID_ARGUMENT, cause
    )
    stream.close()
    for dtype in np.float32, np.float64:
        np.save(tmp_path / "w.npy", TINY.astype(dtype))
        with pytest.raises(StartError, match="rounding to f16 leaves only zeros"):
            start_server("--preload", f"head={tmp_path}/w.npy")


def test_a_b_that_was_zeros_or_keeps_a_value_is_fine(stub):
    mostly_tiny = np.vstack([TINY, ONES[:1]])
    for b, want in (0 * ONES, [0, 0, 0]), (mostly_tiny, [0, 0, 0, 40]):
        for right in {"b": tensor(b)}, {"weights": put(stub, b, size=16)}:
            assert gemm(stub, ONES[:1], **right).tolist() == [want]
