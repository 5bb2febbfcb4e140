"""Weights with a bias, a scale and a soft cap."""

import hashlib
import itertools

import numpy as np
import pytest
from harness import StartError
from model_folder import write_model
from raw import (
    BF16,
    Code,
    Stream,
    assert_error,
    assert_recovered,
    connect,
    fails,
    gemm,
    head_logits,
    header,
    normal,
    pb,
    put,
    tensor,
)

MATRIX, HIDDEN = normal(0, 1003, 48), normal(1, 6, 48)
STEPS = {"bias": 3 * normal(2, 1003, dtype=np.float32), "scale": 0.5, "soft_cap": 4.0}
HEADS = [dict(some) for n in (1, 2, 3) for some in itertools.combinations(STEPS.items(), n)]


def fields(head):
    return {name: tensor(value) if name == "bias" else value for name, value in head.items()}


def logits_of(stub, weights, hidden=HIDDEN):
    return gemm(stub, hidden, weights=weights, result_dtype=pb.D_TYPE_F32)


@pytest.fixture
def stub(start_server):
    return connect(start_server())


def test_gemm_gives_the_logits_and_sampling_draws_from_them(stub):
    for head in HEADS:
        weights = put(stub, MATRIX, **fields(head))
        logits = logits_of(stub, weights)
        np.testing.assert_allclose(logits, head_logits(HIDDEN, MATRIX, **head), atol=1e-4)
        assert np.array_equal(gemm(stub, HIDDEN, weights=weights), logits.astype(np.float16))
        for step in range(5):
            options = {"seed": 1, "step": [step], "top_p": [0.9], "logprobs": 4}
            fused = stub.Sample(pb.SampleRequest(hidden=tensor(HIDDEN), weights=weights, **options))
            apart = stub.Sample(pb.SampleRequest(logits=tensor(logits), **options))
            for name in "tokens", "logprobs", "entropy", "top_logprobs":
                assert getattr(fused, name) == getattr(apart, name)


def test_logits_do_not_depend_on_how_a_large_call_is_cut(stub):
    weights = put(stub, MATRIX, **fields(STEPS))
    hidden = normal(3, 2500, 48)
    whole = logits_of(stub, weights, hidden)
    for row in 0, 1044, 1045, 2499:
        assert np.array_equal(logits_of(stub, weights, hidden[row : row + 1])[0], whole[row])


def test_the_id_covers_every_step_as_the_proto_defines(stub):
    def expected(text, *arrays):
        content = text.encode() + b"".join(array.tobytes() for array in arrays)
        return hashlib.sha256(content).hexdigest()[:32]

    assert put(stub, MATRIX, scale=1) == put(stub, MATRIX) == expected("f16 [1003, 48]\n", MATRIX)
    text = "f16 [1003, 48] bias scale=3f000000 soft_cap=40800000\n"
    assert put(stub, MATRIX, **fields(STEPS)) == expected(text, STEPS["bias"], MATRIX)
    assert len({put(stub, MATRIX, **fields(head)) for head in HEADS}) == len(HEADS)
    listed = stub.ListTensors(pb.ListTensorsRequest()).tensors
    assert {(one.has_bias, one.scale, one.soft_cap) for one in listed} == set(
        itertools.product([False, True], [0, 0.5], [0, 4])
    )


def test_a_bias_is_the_same_in_any_type_or_shape_that_holds_it(stub):
    bias = np.arange(1003, dtype=np.float32) % 64
    forms = [bias, bias[None], bias[:, None], bias.astype(np.float16), bias.astype(BF16)]
    assert len({put(stub, MATRIX, bias=tensor(form)) for form in forms}) == 1


def test_a_temporary_can_be_a_head(stub):
    stream = Stream(stub)
    name = stream.ask(create_temporary=header(MATRIX, **fields(STEPS))).put.tensor.id
    stream.ask(write_temporary={"id": name, "data": MATRIX.tobytes()})
    assert np.array_equal(
        logits_of(stub, name), logits_of(stub, put(stub, MATRIX, **fields(STEPS)))
    )
    assert_error(
        stream.ask(create_temporary=header(MATRIX, name="x")), Code.INVALID_ARGUMENT, "name"
    )
    stream.close()


def test_a_bad_head_is_named_and_leaves_nothing(start_server):
    server = start_server()
    nan_at_5 = np.where(np.arange(1003) == 5, np.nan, 0).astype(np.float32)
    for bad, cause in [
        (
            {"bias": tensor(np.ones(48, np.float32))},
            "bias: has 48 values; expected a vector of 1003",
        ),
        ({"bias": tensor(np.ones((17, 59), np.float32))}, "expected a vector of 1003"),
        ({"bias": tensor(np.ones(1003, np.int32))}, "bias: dtype is i32"),
        ({"bias": tensor(nan_at_5)}, "bias: the value at index 5 is not finite"),
        ({"bias": {"dtype": pb.D_TYPE_F32, "shape": [1003]}}, "needs 4012 bytes, got 0"),
        *(({"scale": value}, "scale: ") for value in (0, -1, np.inf, np.nan)),
        *(({"soft_cap": value}, "soft_cap: ") for value in (0, -1, np.inf, np.nan)),
    ]:
        with fails(Code.INVALID_ARGUMENT, cause):
            put(connect(server), MATRIX, **bad)
    assert_recovered(server)


def test_preload_finds_the_head_in_a_folder(start_server, tmp_path):
    write_model(tmp_path, MATRIX, STEPS["bias"])
    bare = f"bare={tmp_path}:lm_head.weight"
    stub = connect(start_server("--preload", f"head={tmp_path}", "--preload", bare))
    ids = {one.names[0]: one.id for one in stub.ListTensors(pb.ListTensorsRequest()).tensors}
    assert ids == {"head": put(stub, MATRIX, bias=tensor(STEPS["bias"])), "bare": put(stub, MATRIX)}


def test_preload_refuses_an_unchecked_model_before_it_loads_anything(start_server, tmp_path):
    write_model(tmp_path, MATRIX, model_type="novel")
    good = f"a={tmp_path}:lm_head.weight"
    with pytest.raises(
        StartError, match="--preload b: .*novel.*`warpline put .*--soft-cap"
    ) as error:
        start_server("--preload", good, "--preload", f"b={tmp_path}")
    assert "preloading" not in str(error.value)


def test_preload_rounds_f64_once(start_server, tmp_path):
    just_past_a_tie = np.float64([[1 + 2**-11 + 2**-40]])  # Through f32, it would round down.
    np.save(tmp_path / "w.npy", just_past_a_tie)
    stub = connect(start_server("--preload", f"w={tmp_path}/w.npy"))
    assert gemm(stub, np.float16([[1]]), weights="w") == 1 + 2**-10
