"""`score`, `top`, and what `sample` reports beside its tokens, against NumPy's float64."""

import inspect
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import raw
import warpline
from python_clients import FORMS, connect
from scenarios import integers, served
from scipy import special
from warpline.v1 import warpline_pb2 as pb

BATCH, SEQ, VOCABULARY, WIDTH = 3, 7, 200, 16
HIDDEN = raw.normal(1, BATCH * SEQ, WIDTH).reshape(BATCH, SEQ, WIDTH)
HEAD = raw.normal(2, VOCABULARY, WIDTH)
LOGITS = HIDDEN.astype(float) @ HEAD.astype(float).T
ROWS = LOGITS.reshape(-1, VOCABULARY)
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, SEQ))


@pytest.fixture(scope="module", params=FORMS)
def client(request, server):
    """It cuts the inputs above into many ranges."""
    with connect(request.param, server.target, piece_bytes=200, connections=3) as client:
        yield client


@pytest.fixture(scope="module")
def uncut(server):
    with warpline.Client(server.target) as client:
        yield client


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected) and actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-5)


def assert_scores(result, logits, tokens):
    exact = special.log_softmax(logits, axis=-1)
    assert_close(result.logprobs, np.take_along_axis(exact, tokens[..., None], -1)[..., 0])
    assert_close(result.entropy, special.entr(np.exp(exact)).sum(-1))


def ranked(x):
    return np.argsort(-x, axis=-1, kind="stable")


@pytest.mark.parametrize(
    ("method", "message"), [("score", pb.ScoreRequest), ("top", pb.TopRequest)]
)
def test_each_field_of_the_proto_is_an_argument(method, message):
    parameters = inspect.signature(getattr(warpline.Client, method)).parameters
    assert set(message.DESCRIPTOR.fields_by_name) <= parameters.keys()


def test_every_input_gives_the_same_scores(client):
    handle = client.put(HEAD)
    for given, answered in [
        ({"logits": LOGITS}, None),
        ({"probs": 5 * special.softmax(LOGITS, axis=-1)}, None),
        ({"hidden": HIDDEN, "weights": HEAD}, None),
        ({"hidden": HIDDEN, "weights": handle}, handle.id),
        ({"hidden": HIDDEN, "weights": handle.id}, handle.id),
    ]:
        result = client.score(TOKENS, **given)
        assert_scores(result, LOGITS, TOKENS)
        assert (result.weights, result.kept, result.top_logprobs) == (answered, None, [])
        assert len(result.timings) > 1
    client.delete(handle)


@pytest.mark.parametrize(
    "view",
    [np.s_[:, :-1], np.s_[::-1, ::2], np.s_[1], np.s_[:, None, 2:], np.s_[:, :0], np.s_[0, :0]],
    ids=str,
)
def test_leading_dimensions_are_kept(client, view):
    for tokens in (TOKENS[view], TOKENS[view][..., None].astype(np.uint8)):
        result = client.score(tokens, hidden=HIDDEN[view], weights=HEAD, kept=2)
        assert_scores(result, LOGITS[view], TOKENS[view])
        assert np.array_equal(result.kept.tokens, ranked(LOGITS[view])[..., :2])
        assert result.kept.counts.shape == TOKENS[view].shape
    assert np.array_equal(client.top(HIDDEN[view], HEAD, 3).ids, ranked(LOGITS[view])[..., :3])


def test_a_vector_is_one_row(client):
    for token in (5, [5], np.int32(5)):
        for row in (ROWS[0], ROWS[:1]):
            assert_scores(client.score(token, logits=row), ROWS[:1], np.array([5]))
    assert client.top(HIDDEN[0, 0], HEAD).ids.tolist() == [ranked(ROWS[0])[:10].tolist()]


def test_padding_scores_zero_and_a_bad_row_nan(client):
    tokens, logits = TOKENS.copy(), LOGITS.copy()
    tokens[:, -2:] = -100
    logits[2, 1, 0] = np.nan
    with pytest.raises(warpline.InvalidArgumentError, match="row 115"):
        client.score(tokens, logits=logits, first_row=100)
    result = client.score(tokens, logits=logits, skip_bad_rows=True, kept=1)
    assert list(result.bad_rows) == [15]
    assert (result.logprobs[:, -2:] == 0).all() and (result.entropy[:, -2:] > 0).all()
    for values in (result.logprobs, result.entropy):
        assert np.argwhere(np.isnan(values)).tolist() == [[2, 1]]
    assert (result.kept.counts[2, 1], result.kept.tokens[2, 1, 0]) == (0, -1)


@pytest.mark.filterwarnings("ignore:score gave raw")
def test_options_may_follow_the_leading_dimensions(client):
    temperature = np.array([[4.0], [1.0], [2.0]])
    allowed = np.random.default_rng(1).random((BATCH, 1, VOCABULARY)) < 0.5
    expected = np.where(allowed, LOGITS, -np.inf) / temperature[..., None]
    each = np.repeat(temperature, SEQ, 1)
    ids = np.where(allowed, np.arange(VOCABULARY), -1)
    for options in [
        {"temperature": temperature, "allowed_tokens": allowed},
        {"temperature": [[4], [None], [2]], "allowed_ids": ids},
        {"temperature": each, "logit_bias": np.where(allowed, 0, -np.inf)},
        {
            "temperature": each.reshape(-1).astype(ml_dtypes.bfloat16),
            "allowed_tokens": np.repeat(allowed[:, 0], SEQ, 0),
        },
    ]:
        result = client.score(TOKENS, logits=LOGITS, logprobs_mode="processed", **options)
        assert_scores(result, expected, TOKENS)
    assert_scores(client.score(TOKENS, logits=LOGITS, **options), LOGITS, TOKENS)  # Raw.


def test_processed_reports_and_kept_sets(client):
    top_k = 1 + np.arange(len(ROWS)) % 9
    rank = np.argsort(ranked(ROWS), axis=-1)
    shaped = np.where(rank < top_k[:, None], ROWS / 4, -np.inf)
    result = client.sample(
        logits=ROWS, top_k=top_k, temperature=4, logprobs_mode="processed", kept=6
    )
    assert_scores(result, shaped, result.tokens)
    assert result.top_logprobs == []
    assert result.kept.counts.tolist() == top_k.tolist()
    listed = np.arange(6) < top_k[:, None]
    assert np.array_equal(result.kept.tokens, np.where(listed, ranked(ROWS)[:, :6], -1))
    assert_close(result.kept.logprobs, -np.sort(-special.log_softmax(shaped, axis=-1))[:, :6])

    only_counts = client.sample(logits=ROWS, top_k=top_k, kept=0)
    assert only_counts.kept.counts.tolist() == top_k.tolist()
    assert only_counts.kept.tokens.shape == (len(ROWS), 0)
    assert only_counts.logprobs is only_counts.entropy is None
    unshaped = client.sample(logits=ROWS, top_k=top_k, temperature=4, logprobs=0)
    assert_scores(unshaped, ROWS, unshaped.tokens)


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_scoring_gives_the_bits_that_sampling_reported(client, uncut, mode):
    options = {"hidden": HIDDEN.reshape(-1, WIDTH), "weights": HEAD, "logprobs_mode": mode}
    options |= {"temperature": 3, "top_p": 0.9, "logprobs": 4, "kept": 1024}
    options |= {"output_tokens": TOKENS.reshape(-1, 1), "presence_penalty": 2}
    drawn = uncut.sample(**options)
    scored = client.score(drawn.tokens, **options)
    assert scored.logprobs.tobytes() == drawn.logprobs.tobytes()
    assert scored.entropy.tobytes() == drawn.entropy.tobytes()
    assert scored.top_logprobs == drawn.top_logprobs and len(drawn.top_logprobs) == len(ROWS)
    for field, values in vars(drawn.kept).items():
        assert np.array_equal(getattr(scored.kept, field), values)


@pytest.mark.parametrize("n", [1, 10, VOCABULARY, 1024])
def test_top_is_sorted_and_padded(client, n):
    queries, vectors = integers(9, WIDTH), integers(VOCABULARY, WIDTH)  # With many ties.
    allowed = np.random.default_rng(n).random((9, VOCABULARY)) < np.linspace(0, 1, 9)[:, None]
    for options in [
        {},
        {"allowed_tokens": allowed},
        {"allowed_ids": [np.flatnonzero(row) for row in allowed]},
    ]:
        scores = np.full((9, 1024), -np.inf)
        scores[:, :VOCABULARY] = np.where(allowed if options else True, 0, -np.inf)
        scores[:, :VOCABULARY] += queries.astype(float) @ vectors.astype(float).T
        best = -np.sort(-scores)[:, :n]
        result = client.top(queries, vectors, n, **options)
        assert np.array_equal(result.scores, best)
        assert np.array_equal(result.ids, np.where(best > -np.inf, ranked(scores)[:, :n], -1))
        assert (result.ids.dtype, result.scores.dtype) == (np.int64, np.float32)


def test_top_can_skip_a_bad_row(client):
    queries = HIDDEN[0].copy()
    queries[5] = np.nan
    result = client.top(queries, HEAD, 2, skip_bad_rows=True, first_row=10)
    assert list(result.bad_rows) == [15]
    assert (result.ids[5].tolist(), result.scores[5].tolist()) == ([-1, -1], [-np.inf, -np.inf])
    assert np.array_equal(result.ids[:5], ranked(LOGITS[0, :5])[:, :2])


@pytest.mark.parametrize("form", FORMS)
def test_long_lists_count_towards_the_size_of_a_range(form, start_server):
    server = start_server("--max-message-bytes", "1MiB", "--max-admitted-bytes", "4MiB")
    hidden, weights = np.ones((300, 1), np.float16), np.float16(-np.arange(1100)[:, None] / 256)
    with connect(form, server.target, piece_bytes=2**20, connections=1) as client:
        client.put(weights, name="head")
        given = {"hidden": hidden, "weights": "head"}
        assert (client.top(**given, n=1024).ids == np.arange(1024)).all()
        assert (client.sample(**given, kept=1024).kept.tokens == np.arange(1024)).all()
        assert (client.score([0] * 300, **given, kept=1024).kept.counts == 1100).all()
    assert all(served(server, operation) > 1 for operation in ("top", "sample", "score"))


def test_a_million_rows_take_little_more_memory_than_their_scores(server):
    # Both a float64 array and a view that skips rows would be copied by a simpler client.
    logits = np.broadcast_to(np.log([1.0, 2, 5, 8]), (1000, 1001, 4))[:, :-1]
    tokens = np.arange(10**6).reshape(1000, 1000) % 4
    with warpline.Client(server.target, connections=2) as client:
        tracemalloc.start()
        try:
            result = client.score(tokens, logits=logits)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert_close(result.logprobs, np.log(np.array([1, 2, 5, 8]) / 16)[tokens])
    assert peak < 1.4 * (result.logprobs.nbytes + result.entropy.nbytes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": None}, "tokens: got None"),
        ({"tokens": TOKENS.T}, r"tokens: got shape \[7, 3\]; expected \[3, 7\]"),
        ({"tokens": TOKENS[:, 1:]}, r"tokens: got shape \[3, 6\]"),
        ({"tokens": 5}, r"tokens: got shape \[\]"),
        ({"tokens": TOKENS * 1.0}, "tokens: got float64"),
        ({"tokens": TOKENS > 0}, "tokens: got bool"),
        ({"tokens": TOKENS + 2**32}, "tokens"),
        ({"tokens": np.full((3, 7), 2**63, np.uint64)}, "tokens: .* not a token"),
        ({"tokens": np.full((3, 7), VOCABULARY)}, "tokens.*200"),
        ({"logits": None}, "score: give exactly one of"),
        ({"weights": HEAD}, "score: give both hidden and weights"),
        ({"logits": None, "hidden": HIDDEN, "weights": HEAD.T}, r"hidden is \[3, 7, 16\]"),
        ({"logits": LOGITS * 1e300}, "logits: a finite value does not fit"),
        ({"logprobs_mode": "RAW"}, "logprobs_mode: got 'RAW'"),
        ({"logprobs_mode": 2}, "logprobs_mode: got 2"),
        ({"kept": True}, "kept: got True"),
        ({"kept": -1}, "kept"),
        ({"kept": 2**31 - 1}, "kept"),
        ({"temperature": [1, 2, 3]}, r"temperature: got 3 values for 21 rows.*\[3, 7\]"),
        ({"temperature": np.ones((7, 3))}, r"temperature: got shape \[7, 3\]"),
        ({"top_k": np.ones(21)}, "top_k: "),
    ],
)
def test_a_wrong_argument_of_score_is_named(uncut, arguments, message):
    with pytest.raises(warpline.InvalidArgumentError, match=message):
        uncut.score(**{"tokens": TOKENS, "logits": LOGITS, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"n": n}, "^n: ") for n in (0, -1, 1025, 2**31 - 1, 2**31, 2.5, None, True, "3")),
        ({"hidden": None}, "top: give both hidden and weights"),
        ({"weights": None}, "top: give both hidden and weights"),
        ({"weights": HEAD[:, :3]}, r"top: hidden is \[3, 7, 16\] but weights is \[200, 3\]"),
        ({"allowed_ids": [1], "allowed_tokens": [True]}, "top: give only one of"),
    ],
)
def test_a_wrong_argument_of_top_is_named(uncut, arguments, message):
    with pytest.raises(warpline.InvalidArgumentError, match=message):
        uncut.top(**{"hidden": HIDDEN, "weights": HEAD, **arguments})


def test_a_dense_bias_must_fit_the_head(client):
    client.put(HEAD, name="biased")
    bias = np.zeros(VOCABULARY)
    bias[7] = 1000
    for weights in ("biased", HEAD):
        # These look like ids, and would have been added to tokens 0 and 1.
        with pytest.raises(warpline.InvalidArgumentError, match="logit_bias: got 2 .* 200"):
            client.sample(hidden=HIDDEN[0, 0], weights=weights, logit_bias=np.array([5.0, 17.0]))
        assert client.sample(hidden=HIDDEN[0, 0], weights=weights, logit_bias=bias).tokens == [7]


def test_score_warns_of_options_that_the_default_mode_passes_over(client, recwarn):
    raw_scores = client.score(TOKENS, logits=LOGITS, temperature=0.5, logprobs_mode="raw")
    assert not [one for one in recwarn if "logprobs_mode" in str(one.message)]
    with pytest.warns(UserWarning, match='logprobs_mode="processed"'):
        scores = client.score(TOKENS, logits=LOGITS, temperature=0.5)
    assert np.array_equal(scores.logprobs, raw_scores.logprobs)


def test_a_path_in_place_of_weights_is_sent_to_put(client, tmp_path):
    for path in (tmp_path, str(tmp_path)):
        with pytest.raises(warpline.InvalidArgumentError, match=r"weights: .* is a path.*put\(\)"):
            client.top(HIDDEN, path)
