"""The Python client against a real server, compared with NumPy and with plain stubs."""

import asyncio
import concurrent.futures
import hashlib

import grpc
import ml_dtypes
import numpy as np
import pytest
import warpline
from python_clients import FORMS, connect
from warpline.v1 import warpline_pb2 as pb
from warpline.v1 import warpline_pb2_grpc

# Small enough that the matrices below are cut into many ranges.
PIECE = 1000
ROWS, VOCABULARY = 13, 100


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


@pytest.fixture
def client(form, server):
    with connect(form, server.target, piece_bytes=PIECE, connections=3) as client:
        yield client


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.target) as channel:
        yield warpline_pb2_grpc.WarplineServiceStub(channel)


def random_options(rng):
    """Some options, shared or per row: as `sample` takes them, and as the proto does."""

    def tokens():
        return rng.integers(VOCABULARY, size=rng.integers(1, 60)).tolist()

    makers = {
        "top_k": lambda: int(rng.integers(-1, 30)),
        "top_p": rng.random,
        "min_p": lambda: rng.random() / 3,
        "temperature": lambda: rng.random() * 2,
        "repetition_penalty": lambda: 0.5 + rng.random() * 3,
        "frequency_penalty": rng.normal,
        "presence_penalty": rng.normal,
        "prompt_tokens": tokens,
        "output_tokens": tokens,
        "logit_bias": lambda: {token: rng.normal() for token in tokens()},
        "allowed_tokens": lambda: rng.integers(2**31, size=-(-VOCABULARY // 32), dtype=np.int32),
        "step": lambda: int(rng.integers(2**64, dtype=np.uint64)),
    }
    ours = {"logprobs": int(rng.integers(4))}
    if rng.random() < 0.5:
        ours["seed"] = makers["step"]()
    else:
        ours["row_seeds"] = rng.integers(2**64, size=ROWS, dtype=np.uint64)
    theirs = dict(ours)
    for name, make in makers.items():
        if name != "step" and rng.random() < 0.5:
            continue
        values = [make() for _ in range(rng.choice([1, ROWS]))]
        ours[name] = values if len(values) > 1 else values[0]
        if name == "allowed_tokens":
            mask = np.array(values)
            theirs[name] = pb.Tensor(dtype=pb.D_TYPE_I32, shape=mask.shape, data=mask.tobytes())
        elif name == "logit_bias":
            theirs[name] = [pb.LogitBias(tokens=v.keys(), values=v.values()) for v in values]
        elif name.endswith("_tokens"):
            theirs[name] = [pb.TokenList(tokens=v) for v in values]
        else:
            theirs[name] = values
    return ours, theirs


def test_a_cut_call_with_any_options_equals_one_plain_call(client, stub):
    logits = normal(ROWS, VOCABULARY)
    tensor = pb.Tensor(dtype=pb.D_TYPE_F32, shape=logits.shape, data=logits.tobytes())
    rng = np.random.default_rng(0)
    for _ in range(30):
        ours, theirs = random_options(rng)
        result = client.sample(logits=logits, **ours)
        expected = stub.Sample(pb.SampleRequest(logits=tensor, **theirs))
        assert result.tokens.tolist() == list(expected.tokens)
        assert result.seed == ours.get("seed")
        assert result.logprobs.tolist() == list(expected.logprobs)
        assert [list(top.items()) for top in result.top_logprobs] == [
            list(zip(top.tokens, top.logprobs, strict=True)) for top in expected.top_logprobs
        ]
        assert len(result.timings) > 1


def test_sample_has_every_option_of_the_proto():
    parameters = warpline.AsyncClient.sample.__annotations__.keys()
    assert pb.SampleRequest.DESCRIPTOR.fields_by_name.keys() - parameters == {"first_row"}


def test_the_core_job_stays_in_the_top_k_and_replays(form, server):
    probs = np.exp(normal(64, 128256))
    with connect(form, server.target) as client:
        result = client.sample(probs, top_k=50)
        replay = client.sample(probs, top_k=50, seed=result.seed, step=0)
        fresh = client.sample(probs, top_k=50)
    drawn = np.take_along_axis(probs, result.tokens[:, None], axis=1)
    assert ((probs > drawn).sum(axis=1) < 50).all()
    assert result.tokens.dtype == np.int64
    assert replay.tokens.tolist() == result.tokens.tolist() != fresh.tokens.tolist()


LAYOUTS = {
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "big-endian f16": lambda x: x.astype(">f2"),
    "big-endian f32": lambda x: x.astype(">f4"),
    "big-endian f64": lambda x: x.astype(">f8"),
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "read-only, unaligned": lambda x: np.ndarray(x.shape, x.dtype, b"." + x.tobytes(), offset=1),
    "lists": lambda x: x.tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_results(client, layout):
    # Small integers, which every type holds exactly, as it does their products' sums.
    x = np.rint(normal(ROWS, VOCABULARY) * 3)
    options = {"seed": 1, "step": 0}
    tokens = client.sample(logits=layout(x), **options).tokens
    assert tokens.tolist() == client.sample(logits=x, **options).tokens.tolist()
    weights = client.put(layout(x))
    for b in (layout(x), weights):
        assert (client.gemm(layout(x), b, result_dtype=np.float32) == x @ x.T).all()
    client.delete(weights)


def test_one_row_and_no_rows(client):
    assert client.sample([0.0, 0.0, 1.0]).tokens.tolist() == [2]
    assert client.sample(np.ones((0, 5)), top_k=3).tokens.shape == (0,)
    for b in (np.ones((3, 2)), np.ones((3000, 2))):
        assert client.gemm(np.array([1.0, 2.0]), b).tolist() == [3] * len(b)
        assert client.gemm(np.ones((0, 2)), b).shape == (0, len(b))


@pytest.mark.parametrize(("n", "k"), [(0, 8), (5000, 0)])
def test_an_empty_b(client, n, k):
    a, b = np.ones((200, k)), np.ones((n, k))
    weights = client.put(b)
    for right in (b, weights):
        assert np.array_equal(client.gemm(a, right), np.zeros((200, n)))
    client.delete(weights)


def test_more_rows_than_one_request_may_have(form, server):
    with connect(form, server.target, piece_bytes=2**30) as client:
        rows = client.info().limits.max_rows + 1
        probs = np.broadcast_to(np.float16([0, 1]), (rows, 2))
        assert client.sample(probs).tokens.sum() == rows


def test_masks_of_bools_and_empty_token_lists(client):
    allowed = np.eye(ROWS, VOCABULARY, 60, dtype=bool)
    logits = normal(ROWS, VOCABULARY)
    for mask in (allowed, np.asfortranarray(allowed)):
        result = client.sample(logits=logits, allowed_tokens=mask, output_tokens=[])
        assert result.tokens.tolist() == list(range(60, 60 + ROWS))
    assert set(client.sample(logits=logits, allowed_tokens=allowed[0]).tokens) == {60}


def test_long_token_lists_count_towards_the_size_of_a_range(form, start_server):
    server = start_server("--max-message-bytes", "4MiB")
    seen = np.zeros((64, 70_000), np.int32)
    with connect(form, server.target) as client:
        logits = np.zeros((64, 2))
        result = client.sample(logits=logits, output_tokens=seen, presence_penalty=1, top_k=1)
    assert result.tokens.tolist() == [1] * 64


def test_long_token_lists_may_be_bunched_in_a_few_rows(form, start_server):
    server = start_server("--max-message-bytes", "1MiB")
    seen = [[0] * 70_000] * 20 + [[]] * 4000
    with connect(form, server.target, piece_bytes=2**19) as client:
        logits = np.zeros((len(seen), 2))
        result = client.sample(logits=logits, output_tokens=seen, presence_penalty=1, top_k=1)
    assert result.tokens.tolist() == [1] * 20 + [0] * 4000


def test_results_count_towards_the_size_of_a_range(form, start_server):
    server = start_server("--max-message-bytes", "1MiB", "--max-admitted-bytes", "4MiB")
    with connect(form, server.target, piece_bytes=2**20, connections=1) as client:
        result = client.sample(np.ones((3000, 2)), logprobs=32)
        assert [list(top) for top in result.top_logprobs] == [[0, 1]] * 3000
        a, b = np.ones((600, 1)), np.ones((1024, 1))
        assert (client.gemm(a, b, result_dtype="float32") == 1).all()


def test_a_mask_of_bools_must_match_the_vocabulary(client):
    """These lengths fill the same number of words, so the server cannot tell."""
    head = normal(VOCABULARY, 8)
    for inputs in ({"logits": head.T}, {"hidden": head, "weights": head}):
        for length in (VOCABULARY - 1, VOCABULARY + 1):
            with pytest.raises(ValueError, match=f"got {length} bools for a vocabulary of 100"):
                client.sample(**inputs, allowed_tokens=np.ones(length, bool))


@pytest.mark.parametrize(("name", "ulp"), [("f16", 2.0**-10), ("bf16", 2.0**-7)])
def test_a_float64_operand_is_rounded_once(client, name, ulp):
    dtype = np.float16 if name == "f16" else ml_dtypes.bfloat16
    # Rounding to float32 would make ties of those that are just off one.
    x = 1 + ulp * np.array([[0.5 + 2**-30, 1.5 - 2**-30, 0.5, 1.5, 0]])
    rounded = 1 + ulp * np.array([[1, 1, 0, 2, 0]])
    x, rounded = np.vstack([x, -x]), np.vstack([rounded, -rounded]).astype(dtype)
    weights = client.put(x, f32_as=dtype)
    client.delete(weights)
    content = f"{name} [2, 5]\n".encode() + rounded.tobytes()
    assert weights.id == hashlib.sha256(content).hexdigest()[:32]
    identity = np.eye(5, dtype=dtype)
    assert (client.gemm(x, identity) == rounded).all()
    assert (client.gemm(identity, x) == rounded.T).all()
    ours, exact = (client.sample(hidden=h, weights=identity, logprobs=5) for h in (x, rounded))
    assert ours.top_logprobs == exact.top_logprobs


def test_bad_rows_keep_their_numbers(client):
    probs = np.eye(ROWS, VOCABULARY)
    probs[[7, 11], 3] = np.nan
    with pytest.raises(warpline.InvalidArgumentError, match="row 7"):
        client.sample(probs)
    result = client.sample(probs, skip_bad_rows=True)
    assert result.tokens.tolist() == [-1 if row in (7, 11) else row for row in range(ROWS)]
    assert list(result.bad_rows) == [7, 11]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probs": None}, "exactly one of"),
        ({"logits": [1.0]}, "exactly one of"),
        ({"weights": "head"}, "both hidden and weights"),
        ({"probs": np.ones((2, 2, 2))}, r"probs: shape \[2, 2, 2\]"),
        ({"probs": np.ones((2, 1, 2))}, r"\[:, -1\] takes"),
        ({"probs": "probs.npy"}, "probs: expected an array"),
        ({"seed": [1] * ROWS, "step": 0}, "row_seeds takes"),
        ({"probs": np.ones(2, np.int16)}, "probs: dtype is int16"),
        ({"probs": [[1.0], [1.0, 2.0]]}, "probs: "),
        ({"probs": [1e300]}, "probs: a finite value does not fit"),
        ({"top_k": [1] * (ROWS + 1)}, "top_k: got 14 values for 13 rows"),
        ({"top_k": 0.5}, "top_k: "),
        ({"top_k": "50"}, "top_k: "),
        ({"top_k": np.ones((ROWS, 2), int)}, "top_k: "),
        ({"top_p": -1}, "top_p"),
        ({"temperature": 2}, "temperature"),
        ({"seed": 1}, "step"),
        ({"seed": -1, "step": 0}, "seed: "),
        ({"row_seeds": 1, "step": 0}, "row_seeds: got 1 values for 13 rows"),
        ({"logit_bias": [1.0]}, "logit_bias: "),
        ({"allowed_tokens": [1, 2, 3]}, "allowed_tokens: got int64"),
    ],
)
def test_a_wrong_sampling_argument_is_named(client, arguments, message):
    with pytest.raises(warpline.InvalidArgumentError, match=message):
        client.sample(**{"probs": np.ones((ROWS, VOCABULARY)), **arguments})


def test_a_wrong_gemm_argument_is_named(client):
    a = normal(30, 64)
    with pytest.raises(ValueError, match=r"a is \[30, 64\] but b is \[64, 30\]"):
        client.gemm(a, a.T)
    with pytest.raises(ValueError, match="result_dtype: int8"):
        client.gemm(a, a, result_dtype="int8")
    with pytest.raises(warpline.NotFoundError, match="misspelt"):
        client.gemm(a, "misspelt")
    for send in (client.put, lambda b: client.gemm(a, b)):
        with pytest.raises(ValueError, match="fit"):
            send(a * 1e6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_gemm_has_the_same_bits_however_b_travels(form, client, server, dtype):
    a, b = normal(37, 96, dtype=dtype), normal(51, 96)
    weights = client.put(b, f32_as=dtype)
    with connect(form, server.target) as uncut:
        c = uncut.gemm(a, b)
    assert c.dtype == weights.dtype == dtype
    exact = a.astype(float) @ b.astype(dtype).astype(float).T
    np.testing.assert_allclose(c.astype(float), exact, rtol=0.01, atol=0.01)
    for right in (b, b.astype(dtype), weights, weights.id):
        assert client.gemm(a, right).tobytes() == c.tobytes()
        greedy = client.sample(hidden=a, weights=right, temperature=0)
        assert greedy.tokens.tolist() == exact.argmax(axis=1).tolist()
    client.delete(weights)


def test_a_range_whose_result_takes_several_replies(form, server):
    a, b = np.rint(normal(200, 8)), np.rint(normal(10_000, 8))
    with connect(form, server.target, piece_bytes=2**24) as client:
        assert (client.gemm(a, b, result_dtype="float32") == a @ b.T).all()
        assert (client.sample(hidden=a, weights=b, top_k=1).tokens == (a @ b.T).argmax(1)).all()


def test_the_life_of_weights(form, start_server, tmp_path):
    b = normal(40, 32, dtype=np.float16)
    np.save(tmp_path / "head.npy", b[:5])
    server = start_server("--preload", f"head={tmp_path}/head.npy")
    with connect(form, server.target, piece_bytes=PIECE) as client:
        [head] = client.list()
        assert (head.names, head.shape) == (("head",), (5, 32))
        assert (client.gemm(b, "head") == client.gemm(b, head)).all()
        with pytest.raises(warpline.FailedPreconditionError):
            client.delete(head)

        # A one-off operand is left nowhere.
        before = client.info().weights_bytes
        c = client.gemm(b, b)
        assert client.info().weights_bytes == before

        weights = client.put(b)
        assert weights.id == hashlib.sha256(b"f16 [40, 32]\n" + b.tobytes()).hexdigest()[:32]
        assert set(client.list()) == {head, weights}
        client.delete(weights.id)
        with pytest.raises(warpline.NotFoundError):
            client.gemm(b, weights.id)
        assert (client.gemm(b, weights) == c).all()
        assert weights in client.list()

        client.delete(weights)
        b[0, 0] += 1
        with pytest.raises(warpline.FailedPreconditionError, match="changed since put"):
            client.gemm(b, weights)


def test_threads_and_tasks_can_share_a_client(server):
    b = np.rint(normal(50, 64))
    inputs = [np.rint(normal(rows, 64)) for rows in range(1, 17)]
    with (
        warpline.Client(server.target, piece_bytes=PIECE) as client,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        weights = client.put(b)
        client.delete(weights)
        from_threads = list(threads.map(lambda a: client.gemm(a, weights), inputs))
        client.delete(weights)

    async def main():
        async with warpline.AsyncClient(server.target, piece_bytes=PIECE) as client:
            results = await asyncio.gather(*(client.gemm(a, weights) for a in inputs))
            await client.delete(weights)
        return results

    for a, first, second in zip(inputs, from_threads, asyncio.run(main()), strict=True):
        assert first.tolist() == second.tolist() == (a @ b.T).tolist()


def test_calls_wait_out_a_full_server(form, start_server):
    server = start_server("--max-message-bytes", "1MiB", "--max-admitted-bytes", "4MiB")
    a, b = np.rint(normal(2000, 256)), np.rint(normal(2048, 256))
    with connect(form, server.target, piece_bytes=2**19, connections=16, retry_for=60) as client:
        for right in (b, client.put(b)):
            assert np.array_equal(client.gemm(a, right, result_dtype="float32"), a @ b.T)
    assert server.metric("warpline_requests_total", code="RESOURCE_EXHAUSTED") > 0
