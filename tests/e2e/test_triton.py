"""NVIDIA's unmodified clients, compared with Warpline's own protocol. Run in .venv-triton."""

import os
import queue
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import ml_dtypes
import numpy as np
import pytest
import warpline
from markdown import code_blocks
from triton_inputs import inputs, triton
from warpline.v1 import warpline_pb2 as pb
from warpline.v1 import warpline_pb2_grpc

rng = np.random.default_rng(0)
LOGITS = rng.standard_normal((5, 1000), np.float32)
PROBS = np.exp(LOGITS)
A = rng.standard_normal((5, 64)).astype(np.float16)
HEAD = rng.standard_normal((1000, 64)).astype(np.float16)
DRAW = {"seed": np.uint64([2**64 - 1]), "step": np.uint64([3])}


@pytest.fixture(scope="module")
def server(start_shared_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "head.npy"
    np.save(path, HEAD)
    return start_shared_server("--preload", f"head={path}")


@pytest.fixture
def client(triton_client):
    return triton_client


@pytest.fixture
def native(server):
    with warpline.Client(server.target) as client:
        yield client


def test_health_metadata_and_configuration(client, native):
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata().version == native.info().version
    assert not client.is_model_ready("gemm.other")

    for name, required, first_output in [
        ("sample_probs", [("probs", "FP32", [-1, -1])], ("samples", "INT64", [-1])),
        ("sample_logits", [("logits", "FP32", [-1, -1])], ("samples", "INT64", [-1])),
        ("sample.head", [("hidden", "FP16", [-1, 64])], ("samples", "INT64", [-1])),
        ("gemm", [("A", "FP16", [-1, -1]), ("B", "FP16", [-1, -1])], ("C", "FP16", [-1, -1])),
        ("gemm.head", [("A", "FP16", [-1, 64])], ("C", "FP16", [-1, 1000])),
    ]:
        assert client.is_model_ready(name) and client.is_model_ready(name, "1")
        metadata, config = client.get_model_metadata(name), client.get_model_config(name).config
        described = [(t.name, t.datatype, t.shape) for t in [*metadata.inputs, *metadata.outputs]]
        assert described == [
            (t.name, triton.model_config_pb2.DataType.Name(t.data_type)[len("TYPE_") :], t.dims)
            for t in [*config.input, *config.output]
        ]
        assert [
            d for d, t in zip(described, config.input, strict=False) if not t.optional
        ] == required
        assert described[len(config.input)] == first_output


def test_statistics_are_neither_listed_nor_served(client):
    assert "statistics" not in client.get_server_metadata().extensions
    with pytest.raises(triton.InferenceServerException, match="UNIMPLEMENTED"):
        client.get_inference_statistics()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_model_gives_the_native_bytes(client, native, dtype):
    options = {"top_k": np.int32([1, 5, 50, 0, 2**30]), **DRAW}
    same = {**options, "seed": int(DRAW["seed"][0])}
    for model, name, rows, weights in [
        ("sample_probs", "probs", PROBS.astype(dtype), None),
        ("sample_logits", "logits", LOGITS.astype(dtype), None),
        ("sample.head", "hidden", A.astype(np.float32), "head"),
    ]:
        samples = client.infer(model, inputs(**{name: rows}, **options)).as_numpy("samples")
        expected = native.sample(**{name: rows}, weights=weights, **same).tokens
        assert (samples.dtype, samples.tolist()) == (np.int64, expected.tolist())

    a, b = A.astype(dtype), HEAD.astype(dtype)
    c = client.infer("gemm", inputs(A=a, B=b)).get_response()
    assert c.raw_output_contents == [native.gemm(a, b).tobytes()]
    c = client.infer("gemm.head", inputs(A=A), parameters={"result_dtype": "FP32"}).as_numpy("C")
    assert np.array_equal(c, native.gemm(A, "head", result_dtype="float32"))


def test_a_result_over_4_mib_comes_whole(client, native):
    a = rng.standard_normal((2200, 64)).astype(np.float16)
    assert np.array_equal(
        client.infer("gemm.head", inputs(A=a)).as_numpy("C"), native.gemm(a, HEAD)
    )


def test_every_sampling_option(client, native):
    best = np.argsort(-LOGITS)[:, :6].astype(np.int32)
    options = {
        "top_k": np.int64([40]),
        "top_p": np.float32([0.9]),
        "min_p": np.float32([0.01, 0.1, 0.2, 0.3, 0]),
        "temperature": np.float32([0.5, 0, 1, 0.2, 0.7]),
        "repetition_penalty": np.float32([1.2]),
        "frequency_penalty": np.float32([0.3]),
        "presence_penalty": np.float32([0.4]),
        "prompt_tokens": best[:, :2],
        "row_seeds": np.arange(5, dtype=np.uint64),
    }
    bitmask = rng.integers(2**31, size=(5, 32), dtype=np.int32)
    padded = np.where(np.tri(5, 6, -1), best, -1).astype(np.int32)
    for step in np.arange(20, dtype=np.uint64)[:, None]:
        expected = native.sample(
            logits=LOGITS,
            step=step,
            output_tokens=[row[row >= 0] for row in padded],
            logit_bias={7: 3.0, 8: -np.inf},
            allowed_bitmask=bitmask,
            logprobs=3,
            **options,
        )
        tensors = inputs(
            logits=LOGITS,
            step=step,
            output_tokens=padded,
            logit_bias_tokens=np.int32([[7, 8]]),
            logit_bias_values=np.float32([[3, -np.inf]]),
            allowed_tokens=bitmask,
            logprobs=np.int32([3]),
            **options,
        )
        output = client.infer("sample_logits", tensors).as_numpy
        assert output("samples").tolist() == expected.tokens.tolist()
        assert output("logprobs").tobytes() == expected.logprobs.tobytes()
        top = zip(output("top_tokens").tolist(), output("top_logprobs").tolist(), strict=True)
        assert [dict(zip(*row, strict=True)) for row in top] == expected.top_logprobs


def test_the_returned_seed_replays_a_cut_call(client, native):
    result = client.infer("sample_probs", inputs(probs=PROBS))
    seed, samples = result.as_numpy("seed"), result.as_numpy("samples").tolist()
    assert native.sample(PROBS, seed=seed[0], step=0).tokens.tolist() == samples
    tail = inputs(probs=PROBS[2:], seed=seed, step=np.uint64([0]), first_row=np.uint64([2]))
    result = client.infer("sample_probs", tail, outputs=[triton.InferRequestedOutput("samples")])
    assert (result.as_numpy("samples").tolist(), result.as_numpy("seed")) == (samples[2:], None)


def test_skipped_rows_are_named(client):
    probs = np.float32([[0, 1], [np.nan, 1]])
    result = client.infer("sample_probs", inputs(probs=probs, skip_bad_rows=np.bool_([True])))
    assert result.as_numpy("samples").tolist() == [1, -1]
    assert result.get_response().parameters["bad_rows"].string_param.startswith("row 1 ")


def test_async_infer(client, native):
    replies = queue.SimpleQueue()
    for row in range(len(A)):
        client.async_infer(
            "gemm.head",
            inputs(A=A[row : row + 1]),
            lambda result, error: replies.put(error or result),
            request_id=str(row),
        )
    results = sorted((replies.get(timeout=30) for _ in A), key=lambda r: r.get_response().id)
    assert np.array_equal(np.vstack([r.as_numpy("C") for r in results]), native.gemm(A, "head"))


def test_a_stream_answers_in_order_and_outlives_an_error(client, native):
    replies = queue.SimpleQueue()
    client.start_stream(lambda result, error: replies.put(error or result))
    slow = np.tile(A, (400, 1))
    client.async_stream_infer("gemm.head", inputs(A=slow), request_id="slow")
    client.async_stream_infer("sample_probs", inputs(probs=-PROBS), request_id="negative")
    client.async_stream_infer("gemm.head", inputs(A=A), request_id="quick")
    first, error, last = (replies.get(timeout=30) for _ in range(3))
    client.stop_stream()

    assert np.array_equal(first.as_numpy("C"), native.gemm(slow, "head"))
    assert np.array_equal(last.as_numpy("C"), native.gemm(A, "head"))
    with pytest.raises(warpline.InvalidArgumentError) as expected:
        native.sample(-PROBS)
    assert "negative" in error.message() and error.message().endswith(str(expected.value))


@pytest.mark.parametrize(
    ("model", "arrays"),
    [
        ("sample_probs", {"probs": np.float32([[1, 1], [1, np.nan]])}),
        ("sample_probs", {"probs": PROBS[None]}),
        ("sample_probs", {"probs": PROBS.astype(np.int32)}),
        ("sample_probs", {"probs": PROBS, "top_k": np.int32([1, 2])}),
        ("sample_probs", {"probs": PROBS, "temperature": np.float32([1])}),
        ("sample_logits", {"logits": LOGITS, "min_p": np.float32([2])}),
        ("sample_logits", {"logits": LOGITS, "row_seeds": np.arange(5, dtype=np.uint64)}),
        ("sample.head", {"hidden": A[:, :8]}),
        ("gemm", {"A": A, "B": HEAD.T}),
        ("gemm", {"A": np.float32([[1e6]]), "B": np.float16([[1]])}),
        ("gemm.head", {"A": A.astype(ml_dtypes.bfloat16)}),
    ],
)
def test_both_protocols_give_the_same_error(client, server, model, arrays):
    def field(x):
        if x.ndim == 1:
            return x.tolist()
        dtype = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int32": "I32"}
        return pb.Tensor(dtype=f"D_TYPE_{dtype[x.dtype.name]}", shape=x.shape, data=x.tobytes())

    fields = {name.lower(): field(x) for name, x in arrays.items()}
    fields["weights"] = model.partition(".")[2] or None
    with grpc.insecure_channel(server.target) as channel, pytest.raises(grpc.RpcError) as ours:
        stub = warpline_pb2_grpc.WarplineServiceStub(channel)
        if model.startswith("gemm"):
            list(stub.Gemm(pb.GemmRequest(**fields)))
        else:
            stub.Sample(pb.SampleRequest(**fields))
    with pytest.raises(triton.InferenceServerException) as theirs:
        client.infer(model, inputs(**arrays))
    assert ours.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert theirs.value.status() == str(ours.value.code())
    assert theirs.value.message() == ours.value.details()


@pytest.mark.parametrize(
    ("model", "arrays", "message"),
    [
        ("gemm.other", {"A": A}, "NOT_FOUND.*gemm.other"),
        ("gemm", {"A": A}, "INVALID_ARGUMENT.*B: missing"),
        ("sample_probs", {"probs": PROBS, "topk": np.int32([1])}, "topk.*it has probs, top_k"),
        ("sample_probs", {"probs": PROBS, "top_k": np.float32([1])}, "top_k: datatype"),
        ("sample_probs", {"probs": PROBS, "seed": np.arange(5, dtype=np.uint64)}, "row_seeds"),
    ],
)
def test_a_wrong_model_or_input_is_named(client, model, arrays, message):
    with pytest.raises(triton.InferenceServerException, match=message):
        client.infer(model, inputs(**arrays))


def test_the_manuals_snippet(server):
    [program] = code_blocks("docs/clients.md", "python")
    names = {}
    exec(program.replace("127.0.0.1:50051", server.target), names)
    assert names["samples"].tolist() == [1, 0]


def test_the_manuals_perf_analyzer_commands(server, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if not shutil.which("perf_analyzer", path=path):
        pytest.skip("perf_analyzer needs glibc 2.38, or install_perf_analyzer.sh")

    def served():
        counter = "warpline_requests_total"
        return [server.metric(counter, operation=name, code="OK") for name in ("gemm", "sample")]

    [block] = [b for b in code_blocks("docs/clients.md", "sh") if b.startswith("perf_analyzer ")]
    before = served()
    output = subprocess.check_output(
        ["bash", "-euc", block.replace("127.0.0.1:50051", server.target)],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        text=True,
        timeout=120,
    )
    assert output.count("Request count: 100") == 2, output
    assert served() == [count + 100 for count in before]
