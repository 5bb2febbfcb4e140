"""Every kind of bad request gets its code and a message that names the cause."""

import numpy as np
import pytest
from raw import BF16, Code, assert_recovered, channel, connect, fails, normal, pb, put, tensor

F16, F32 = pb.D_TYPE_F16, pb.D_TYPE_F32
ROWS = tensor(np.ones((3, 40), np.float32))
A, B = tensor(normal(0, 8, 16)), tensor(normal(1, 5, 16))
NAN, INF = float("nan"), float("inf")


@pytest.fixture(scope="module")
def own_server(start_shared_server):
    return start_shared_server()


@pytest.fixture
def stub(own_server):
    launches = own_server.metric("warpline_launch_rows_count")
    yield connect(own_server)
    assert own_server.metric("warpline_launch_rows_count") == launches
    assert_recovered(own_server)


BAD_TENSORS = [
    (pb.Tensor(shape=[1, 1], data=b"abcd"), "dtype is unset; expected f32 or f16 or bf16"),
    (pb.Tensor(dtype=99, shape=[1, 1], data=b"abcd"), "dtype is 99"),
    (tensor(np.ones((2, 2), np.int32)), "dtype is i32"),
    (tensor(np.ones(4, np.float32)), "shape [4] has rank 1; expected rank 2"),
    (pb.Tensor(dtype=F32, shape=[1] * 5000), "shape [1, 1, 1, 1, 1, 1, 1, 1, ...] has rank 5000"),
    (pb.Tensor(dtype=F16, shape=[8, 16], data=bytes(254)), "shape [8, 16] of f16 needs 256 bytes"),
    (pb.Tensor(dtype=F16, shape=[-2, -2], data=bytes(8)), "shape [-2, -2] has a negative size"),
    (pb.Tensor(dtype=F32, shape=[2**62, 4]), f"shape [{2**62}, 4] of f32 overflows"),
    (pb.Tensor(dtype=F32, shape=[2**40, 0]), f"shape [{2**40}, 0] is past the limit of 1048576"),
]


@pytest.mark.parametrize(("bad", "cause"), BAD_TENSORS, ids=lambda value: str(value)[:12])
def test_a_bad_tensor_in_any_field(stub, bad, cause):
    for field in "probs", "logits", "hidden":
        with fails(Code.INVALID_ARGUMENT, f"{field}: {cause}"):
            stub.Sample(pb.SampleRequest(**{field: bad}))
    for field in "a", "b":
        with fails(Code.INVALID_ARGUMENT, f"{field}: {cause}"):
            list(stub.Gemm(pb.GemmRequest(**{"a": A, "b": B, field: bad})))
    first = pb.PutTensorRequest(header={"dtype": bad.dtype, "shape": bad.shape}, data=bad.data)
    with fails(Code.INVALID_ARGUMENT, cause):
        stub.PutTensor(iter([first]))


BAD_OPTIONS = [
    ({"top_k": [1, 2]}, "top_k: has 2 values; expected 1, or one for each of the 3 rows"),
    ({"top_p": [0.5, NAN, 0.5], "first_row": 10}, "top_p: nan for row 11 is out of range"),
    ({"top_p": [-0.1]}, "top_p: -0.1 is out of range; expected at least 0"),
    ({"min_p": [1.5]}, "min_p: 1.5"),
    ({"temperature": [-1]}, "temperature: -1"),
    ({"temperature": [INF]}, "temperature: inf"),
    ({"repetition_penalty": [0]}, "repetition_penalty: 0"),
    ({"frequency_penalty": [NAN]}, "frequency_penalty: nan"),
    ({"presence_penalty": [-INF]}, "presence_penalty: -inf"),
    ({"seed": 0}, "step: missing"),
    ({"row_seeds": [1, 2, 3]}, "step: missing"),
    ({"row_seeds": [1], "step": [0]}, "row_seeds: has 1 values"),
    ({"seed": 1, "row_seeds": [1, 2, 3], "step": [0]}, "not both"),
    ({"seed": 1, "step": [0, 1]}, "step: has 2 values"),
    ({"logprobs": 33}, "logprobs: 33"),
    ({"logprobs": -1}, "logprobs: -1"),
    ({"prompt_tokens": [{"tokens": [40]}]}, "prompt_tokens: token 40 is outside the vocabulary"),
    ({"logit_bias": [{"tokens": [-1], "values": [1]}]}, "logit_bias: token -1"),
    ({"allowed_ids": [{"tokens": [40]}]}, "allowed_ids: token 40 is outside the vocabulary"),
    ({"allowed_ids": [{"tokens": [1], "all": True}]}, "allowed_ids: has both"),
    ({"allowed_ids": [{}], "allowed_tokens": tensor(np.ones((1, 2), np.int32))}, "not both"),
    ({"allowed_tokens": tensor(np.ones((1, 1), np.int32))}, "padded beyond their tokenizer's"),
    ({"logit_bias": [{"tokens": [1, 2], "values": [1]}]}, "2 tokens but 1 values"),
    ({"logit_bias": [{"tokens": [1], "values": [INF]}]}, "logit_bias: inf"),
    ({"logit_bias": [{"tokens": [1], "values": [NAN]}]}, "logit_bias: nan"),
    ({"allowed_tokens": tensor(np.ones((3, 1), np.int32))}, "expected [3 or 1, 2]"),
    ({"allowed_tokens": tensor(np.ones((2, 2), np.int32))}, "expected [3 or 1, 2]"),
    ({"allowed_tokens": tensor(np.ones((3, 2), np.float32))}, "dtype is f32; expected i32"),
    ({"weights": "x"}, "weights: applies to hidden"),
]


def test_bad_sampling_options(stub):
    for options, cause in BAD_OPTIONS:
        with fails(Code.INVALID_ARGUMENT, cause):
            stub.Sample(pb.SampleRequest(logits=ROWS, **options))


def test_options_for_logits_are_refused_with_probabilities(stub):
    options = {name: [1] for name in ("temperature", "repetition_penalty")}
    options |= {name: [0] for name in ("frequency_penalty", "presence_penalty")}
    options |= {name: [{}] for name in ("logit_bias", "prompt_tokens", "output_tokens")}
    options["allowed_ids"] = [{}]
    options["allowed_tokens"] = tensor(np.ones((1, 2), np.int32))
    for name, value in options.items():
        with fails(Code.INVALID_ARGUMENT, f"{name}: applies to logits, but the input is probs"):
            stub.Sample(pb.SampleRequest(probs=ROWS, **{name: value}))


def test_missing_parts(stub):
    for request, cause in [
        ({}, "set probs, logits or hidden"),
        ({"hidden": A}, "weights: missing"),
        ({"probs": tensor(np.ones((2, 0), np.float32))}, "probs: the vocabulary is empty"),
    ]:
        with fails(Code.INVALID_ARGUMENT, cause):
            stub.Sample(pb.SampleRequest(**request))
    with fails(Code.INVALID_ARGUMENT, "without a request message"):
        stub.PutTensor(iter([]))
    with fails(Code.INVALID_ARGUMENT, "header: missing"):
        stub.PutTensor(iter([pb.PutTensorRequest(data=b"ab")]))


def test_bad_products(stub):
    for request, cause in [
        ({"b": B}, "a: missing"),
        ({"a": A}, "b: missing"),
        ({"a": A, "b": tensor(normal(0, 5, 9))}, "a is [8, 16] but b is [5, 9]; b must be [N, 16]"),
        ({"a": A, "b": tensor(normal(0, 16, 5))}, "Transpose b"),
        ({"a": A, "b": tensor(normal(0, 5, 16, dtype=BF16))}, "a is f16 but b is bf16"),
        ({"a": A, "b": B, "result_dtype": pb.D_TYPE_BF16}, "is bf16; expected f16 or f32"),
    ]:
        with fails(Code.INVALID_ARGUMENT, cause):
            list(stub.Gemm(pb.GemmRequest(**request)))


def test_unknown_weights(stub):
    with fails(Code.NOT_FOUND, 'nothing called "../etc/passwd"'):
        list(stub.Gemm(pb.GemmRequest(a=A, weights="../etc/passwd")))
    with fails(Code.NOT_FOUND, '"line\\nbreak' + "x" * 70 + '..."'):
        stub.Sample(pb.SampleRequest(hidden=A, weights="line\nbreak" + "x" * 100_000))
    with fails(Code.NOT_FOUND, '"abc"'):
        stub.DeleteTensor(pb.DeleteTensorRequest(id="abc"))


def test_bad_uploads_leave_nothing(stub):
    header = {"dtype": F16, "shape": [2, 2]}
    for messages, cause in [
        ([{"header": header, "data": bytes(8)}, {"data": b"x"}], "needs 8 bytes, got 9"),
        ([{"header": header}, {"header": header}], "first message only"),
        ([{"header": {**header, "store_as": pb.D_TYPE_BF16}}], "store_as: dtype is bf16"),
    ]:
        with fails(Code.INVALID_ARGUMENT, cause):
            stub.PutTensor(pb.PutTensorRequest(**fields) for fields in messages)
    large = np.zeros((600, 700), np.float32)
    large[555, 3] = 70_000
    with fails(Code.INVALID_ARGUMENT, "at row 555, column 3 does not fit f16"):
        put(stub, large, size=333_333)


def test_messages_that_are_not_requests(own_server, stub):
    wire = channel(own_server)
    with fails(Code.INVALID_ARGUMENT, "not a valid warpline.v1.SampleRequest"):
        wire.unary_unary("/warpline.v1.WarplineService/Sample")(b"\x0a\xff")
    with fails(Code.INVALID_ARGUMENT, "limited to"):
        wire.unary_unary("/warpline.v1.WarplineService/Sample")(b"\x82\x01\x00" * 1_100_000)
    with fails(Code.UNIMPLEMENTED, "/warpline.v1.WarplineService/Nothing"):
        wire.unary_unary("/warpline.v1.WarplineService/Nothing")(b"")
