"""The Python client against a real server, compared with NumPy: arrays, GEMM and weights."""

import asyncio
import concurrent.futures
import contextlib
import hashlib

import ml_dtypes
import numpy as np
import pytest
import warpline
from harness import wait_until
from python_clients import FORMS, connect
from scenarios import ids_on, target_of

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
    "bfloat16 that NumPy loaded": lambda x: x.astype(ml_dtypes.bfloat16).view("V2"),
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


@pytest.mark.parametrize("leading", [(), (5,), (2, 7), (2, 1, 3), (2, 0)])
@pytest.mark.parametrize("k", [0, 64])
def test_gemm_keeps_leading_dimensions(client, leading, k):
    a, b = np.rint(normal(*leading, k)), np.rint(normal(9, k))
    for layout in (a, np.asfortranarray(a)):
        assert np.array_equal(client.gemm(layout, b), a @ b.T)


def test_float64_is_checked_as_float32_is(client):
    """These values are too small for float32 too, so the first rounding must not hide them."""
    ones, faint = np.ones((3, 4096)), np.full((3, 4096), 1e-300)
    for a, b, words in [
        (5 * ones, 5 * ones, "result_dtype"),
        (ones, faint, "zero"),
        (faint, ones, "zero"),
    ]:
        with pytest.raises(warpline.InvalidArgumentError, match=words):
            client.gemm(a, b)


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
@pytest.mark.parametrize("dtype", [">f2", ml_dtypes.bfloat16, np.float32, ">f4", np.float64])
def test_an_unchanged_array_is_uploaded_again(client, dtype, stored):
    """The client works out the id first, so it must round as the server does."""
    b = normal(40, 32) * np.logspace(-9, 3, 32)
    b[0, :5] = np.nan, -np.nan, np.inf, -np.inf, -0.0
    weights = client.put(b.astype(dtype), f32_as=stored)
    client.delete(weights)
    assert client.gemm(np.ones(32), weights).shape == (40,)
    client.delete(weights)


def test_a_changed_array_fails_no_call_while_a_replica_has_the_original(form, start_server):
    servers, a, b = (
        [start_server(), start_server()],
        np.rint(normal(40, 64)),
        np.rint(normal(9, 64)),
    )
    expected = a @ b.T
    with warpline.Client(servers[0].target) as client:
        weights = client.put(b)
    b += 1
    with connect(form, target_of(servers), piece_bytes=PIECE, connections=1) as client:
        wait_until(lambda: client.info().replica != client.info().replica)
        for rows in (1, 1, 40):
            assert np.array_equal(client.gemm(a[:rows], weights), expected[:rows])
    assert ids_on(servers[1]) == []


def test_a_name_may_come_back_with_another_shape(form, start_server, tmp_path):
    target = "127.0.0.1:0"
    with contextlib.ExitStack() as stack:
        client = None
        for shape in [(5, 8), (900, 16), (7, 16)]:
            a, b = np.rint(normal(3, shape[1])), np.rint(normal(*shape))
            np.save(tmp_path / "head.npy", b)
            server = start_server("--preload", f"head={tmp_path}/head.npy", "--listen", target)
            target = server.target
            client = client or stack.enter_context(connect(form, target, piece_bytes=PIECE))
            assert np.array_equal(client.gemm(a, "head"), a @ b.T)
            with pytest.raises(ValueError, match=rf"a is \[3, 4\] but b is \[{shape[0]}, "):
                client.gemm(a[:, :4], "head")
            server.kill()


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


def test_a_wrong_gemm_argument_is_named(client):
    a = normal(30, 64)
    with pytest.raises(ValueError, match=r"a is \[30, 64\] but b is \[64, 30\]"):
        client.gemm(a, a.T)
    with pytest.raises(ValueError, match="result_dtype: int8"):
        client.gemm(a, a, result_dtype="int8")
    for call, message in [
        (lambda: client.gemm(a, a, first_row=-1), "first_row: got -1"),
        (lambda: client.gemm(a, ""), "b: got ''; expected an id or a name"),
        (lambda: client.gemm(np.float32(1), a), r"a: shape \[\]"),
        (lambda: client.gemm("a.npy", a), "a: expected an array"),
        (lambda: client.gemm(np.ma.masked_less(a, 0), a), "a: a masked array"),
        (lambda: client.gemm(a, a, timeout="1"), "timeout: '1'"),
        (lambda: client.put(a, f32_as="float32"), "f32_as: got float32"),
        (lambda: client.delete(a), "weights: got array"),
    ]:
        with pytest.raises(warpline.InvalidArgumentError, match=message):
            call()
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
        assert client.list() == [head]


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
