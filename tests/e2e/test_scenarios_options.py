"""Scenarios for cutting and for options: each means the same in every library, cut or not."""

import numpy as np
import pytest
import raw
import warpline
from libraries import Named
from scenarios import integers, one_hot, product, served
from warpline.v1 import warpline_pb2 as pb

# An odd number of 32-bit words, so that the last 64-bit word is half empty.
ROWS, VOCABULARY = 13, 90
LOGITS = raw.normal(0, ROWS, VOCABULARY, dtype=np.float32)


@pytest.fixture
def client(connect, server):
    """It cuts the matrices below into many ranges."""
    with connect(server.target, piece_bytes=1000, connections=3) as client:
        yield client


def bitmask(allowed, dtype):
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % (8 * np.dtype(dtype).itemsize))))
    return np.packbits(padded, axis=1, bitorder="little").view(dtype)


def random_options(rng):
    """Some options, shared or per row: as the libraries take them, and as the proto does."""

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
        "step": lambda: int(rng.integers(2**64, dtype=np.uint64)),
    }
    ours = {"logprobs": int(rng.integers(4)), "first_row": int(rng.integers(2**40))}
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
        if name == "logit_bias":
            theirs[name] = [pb.LogitBias(tokens=v.keys(), values=v.values()) for v in values]
        elif name.endswith("_tokens"):
            theirs[name] = [pb.TokenList(tokens=v) for v in values]
        else:
            theirs[name] = values

    allowed = rng.random((rng.choice([1, ROWS]), VOCABULARY)) < 0.5
    forms = [("allowed_tokens", allowed)]
    forms += [("allowed_ids", [np.flatnonzero(row).tolist() for row in allowed])]
    forms += [("allowed_bitmask", bitmask(allowed, dtype)) for dtype in ("i4", "u4", "i8", "u8")]
    if rng.random() < 0.8:
        ours.update([forms[rng.integers(len(forms))]])
        theirs["allowed_tokens"] = raw.tensor(bitmask(allowed, np.int32))
    return ours, theirs


def test_a_cut_call_with_any_options_equals_one_plain_call(client, server):
    stub, rng = raw.connect(server), np.random.default_rng(0)
    for _ in range(40):
        ours, theirs = random_options(rng)
        result = client.sample(logits=LOGITS, **ours)
        expected = stub.Sample(pb.SampleRequest(logits=raw.tensor(LOGITS), **theirs))
        assert result.tokens.tolist() == list(expected.tokens)
        assert result.seed == ours.get("seed")
        assert result.logprobs.tolist() == list(expected.logprobs)
        assert [list(top.items()) for top in result.top_logprobs] == [
            list(zip(top.tokens, top.logprobs, strict=True)) for top in expected.top_logprobs
        ]


def test_negative_ids_are_padding_and_an_empty_list_is_empty(client):
    logits = np.tile(np.float32([1, 2, 3]), (2, 1))

    def greedy(**options):
        return client.sample(logits=logits, temperature=0, **options).tokens.tolist()

    assert greedy(output_tokens=[[2, -1], [-1, -100]], presence_penalty=9) == [1, 2]
    assert greedy(prompt_tokens=[[-1, -1], [2, -1]], repetition_penalty=9) == [2, 1]
    assert greedy(output_tokens=[], prompt_tokens=[], presence_penalty=9) == [2, 2]
    assert greedy(allowed_ids=[[0, -1], None]) == [0, 2]
    assert greedy(allowed_ids=[[], [-1]], skip_bad_rows=True) == [-1, -1]
    assert greedy(allowed_ids=[], skip_bad_rows=True) == [-1, -1]


def test_a_negative_seed_is_its_64_bits(client):
    def draw(**seeds):
        return client.sample(logits=LOGITS, step=0, **seeds).tokens.tolist()

    assert draw(seed=-1) == draw(seed=2**64 - 1) != draw(seed=1)
    assert draw(row_seeds=[-2] * ROWS) == draw(row_seeds=[2**64 - 2] * ROWS)


def test_ids_are_never_taken_for_a_bitmask(client):
    logits, ids = np.zeros((64, 1000), np.float32), np.arange(500, 532, dtype=np.int32)
    with pytest.raises(warpline.InvalidArgumentError) as raised:
        client.sample(logits=logits, allowed_tokens=ids)
    assert "allowed_ids" in str(raised.value) and "allowed_bitmask" in str(raised.value)
    assert set(client.sample(logits=logits, allowed_ids=ids).tokens) <= set(ids)
    with pytest.raises(warpline.InvalidArgumentError, match="allowed_"):
        client.sample(logits=logits, allowed_ids=ids, allowed_tokens=np.ones(1000, bool))


@pytest.mark.parametrize("rows", [1, 200])
def test_masks_with_hidden_states(client, rows):
    """A library that is given only an id must still fit 64-bit words to the vocabulary."""
    hidden, head = integers(rows, 8), integers(VOCABULARY, 8)
    allowed = np.arange(VOCABULARY)[None] == VOCABULARY - 1
    short = np.ones((1, 20), bool)
    handle = client.put(head)
    for weights in (handle.id, handle, head):
        for name, form in [
            ("allowed_tokens", lambda mask: mask),
            ("allowed_bitmask", lambda mask: bitmask(mask, "i4")),
            ("allowed_bitmask", lambda mask: bitmask(mask, "i8")),
        ]:
            result = client.sample(hidden=hidden, weights=weights, **{name: form(allowed)})
            assert result.tokens.tolist() == [VOCABULARY - 1] * rows
            assert result.weights == (None if weights is head else handle.id)
            with pytest.raises(warpline.InvalidArgumentError, match="padd.*allowed_ids"):
                client.sample(hidden=hidden, weights=weights, **{name: form(short)})
    client.delete(handle)


def test_a_mask_of_bools_must_match_the_vocabulary(client):
    """These lengths fill the same number of words, so the server cannot tell."""
    for length in (VOCABULARY - 1, VOCABULARY + 1):
        with pytest.raises(warpline.InvalidArgumentError, match=f"{length}.*{VOCABULARY}"):
            client.sample(logits=LOGITS, allowed_tokens=np.ones(length, bool))


def test_bad_rows_keep_their_numbers(client):
    probs = one_hot(ROWS, VOCABULARY)
    probs[[7, 11], 3] = np.nan
    with pytest.raises(warpline.InvalidArgumentError, match="row 107"):
        client.sample(probs, first_row=100)
    result = client.sample(probs, skip_bad_rows=True, first_row=100)
    assert result.tokens.tolist() == [-1 if row in (7, 11) else row for row in range(ROWS)]
    assert list(result.bad_rows) == [107, 111]


def test_each_of_many_bad_rows_has_its_reason(connect, server):
    with connect(server.target) as client:
        result = client.sample(np.zeros((30_000, 2), np.float32), skip_bad_rows=True)
    assert list(result.bad_rows) == list(range(30_000))
    [reason] = set(result.bad_rows.values())
    assert reason


def test_overflow_is_an_error_where_warpline_chose_the_type(client):
    fives = np.full((3, 4096), 5, np.float32)
    with pytest.raises(warpline.InvalidArgumentError, match="result_dtype"):
        client.gemm(fives, fives)
    assert (client.gemm(fives, fives, result_dtype="float32") == 102_400).all()
    assert np.isinf(client.gemm(fives, fives, result_dtype="float16")).all()
    assert np.isinf(client.gemm(fives.astype(np.float16), fives)).all()


@pytest.mark.parametrize("n", [2, 500])
def test_rounding_to_nothing_but_zeros_is_an_error(client, n):
    """The smaller B travels with the request, and the larger one as a temporary."""
    a, b = np.ones((3, 8), np.float32), np.ones((n, 8), np.float32)
    faint_row = a * np.float32([[1], [1e-9], [1]])
    for call in (
        lambda: client.gemm(faint_row, b),
        lambda: client.gemm(a, b * 1e-9),
        lambda: client.put(b * 1e-9),
        lambda: client.sample(hidden=faint_row, weights=b),
    ):
        with pytest.raises(warpline.InvalidArgumentError, match="zero"):
            call()
    with pytest.raises(warpline.InvalidArgumentError, match="row 41"):
        client.gemm(faint_row, b, first_row=40)
    b[1:] = 1e-9
    assert client.gemm(a, b, first_row=40).tolist() == [[8] + [0] * (n - 1)] * 3


@pytest.mark.parametrize("rows", [10, 40])
def test_wide_weights_are_cut_by_their_real_shape(connect, start_server, rows):
    server = start_server("--max-message-bytes", "1MiB", "--max-admitted-bytes", "16MiB")
    a, b = integers(rows, 2), integers(250_000, 2)
    weights = Named(raw.put(raw.connect(server), b, size=2**19), len(b))
    with connect(server.target, connections=2) as client:
        assert np.array_equal(client.gemm(a, weights, result_dtype="float32"), product(a, b))


def test_a_call_of_one_range_is_one_request(connect, start_server):
    server = start_server()
    a, b = integers(4, 8), integers(300, 8)
    weights = Named(raw.put(raw.connect(server), b), len(b))
    with connect(server.target) as client:
        assert np.array_equal(client.gemm(a, weights), product(a, b))
        assert client.sample(hidden=a, weights=weights).weights == weights
    assert [served(server, name) for name in ("put", "gemm", "sample")] == [1, 1, 1]
    assert server.metric("warpline_requests_total") == 3


def test_calls_wait_out_a_full_server(connect, start_server):
    server = start_server("--max-message-bytes", "1MiB", "--max-admitted-bytes", "4MiB")
    a, b = integers(2000, 256), integers(2048, 256)
    with connect(server.target, piece_bytes=2**19, connections=16, retry_for=60) as client:
        handle = client.put(b)
        for right in (b, handle, Named(handle.id, len(b))):
            assert np.array_equal(client.gemm(a, right), product(a, b))
    assert server.metric("warpline_requests_total", code="RESOURCE_EXHAUSTED") > 0
