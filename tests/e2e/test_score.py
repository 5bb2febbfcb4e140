"""Score, processed log-probabilities and the kept set, against float64."""

import numpy as np
import pytest
from harness import wait_until
from raw import Code, Stream, connect, fails, inject, normal, one_hot, pb, put, tensor

RAW, PROCESSED = pb.LOGPROBS_MODE_RAW, pb.LOGPROBS_MODE_PROCESSED
ROWS, VOCABULARY = 7, 3001
LOGITS = 3 * normal(0, ROWS, VOCABULARY, dtype=np.float32)
HEAD, HIDDEN = normal(1, VOCABULARY, 16), normal(2, ROWS, 16)
EDITS = {
    "temperature": [0.7],
    "allowed_ids": [{"tokens": range(0, VOCABULARY, 2)}],
    "logit_bias": [{"tokens": [2, 4], "values": [9, -np.inf]}],
    "prompt_tokens": [{"tokens": range(1000)}],
    "output_tokens": [{"tokens": [2, 2, 6]}],
    "repetition_penalty": [1.3],
    "frequency_penalty": [0.5],
    "presence_penalty": [0.25],
}
FILTERS = [{}, {"top_k": [1]}, {"top_k": [40], "top_p": [0.9]}, {"top_p": [0.8]}, {"min_p": [0.05]}]


def log_softmax(x):
    shifted = x - x.max()
    return shifted - np.log(np.exp(shifted).sum())


def entropy_of(logprobs):
    kept = logprobs[np.isfinite(logprobs)]
    return -(np.exp(kept) * kept).sum()


def processed(row, top_k=(0,), top_p=(1,), min_p=(0,)):
    """The log-probabilities after EDITS and a filter, by docs/sampling.md."""
    x = row.astype(np.float64)
    x[1::2] = -np.inf
    x[[2, 4]] += [9, -np.inf]
    x[:1000] = np.where(x[:1000] > 0, x[:1000] / 1.3, x[:1000] * 1.3)
    x[[2, 6]] -= [2 * 0.5 + 0.25, 0.5 + 0.25]
    x /= 0.7
    order = np.argsort(-x, kind="stable")
    x[np.exp(x - x.max()) < min_p[0]] = -np.inf
    x[order[top_k[0] or len(x) :]] = -np.inf
    shares = np.exp(log_softmax(x))[order]
    if top_p[0] < 1:
        x[order[shares.cumsum() - shares >= top_p[0]]] = -np.inf
    return log_softmax(x)


@pytest.fixture(scope="module")
def stub(start_shared_server):
    stub = connect(start_shared_server())
    put(stub, HEAD, name="head", soft_cap=9)
    return stub


@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_raw_scores_are_those_of_float64(stub, kind):
    rows = LOGITS if kind == "logits" else np.exp(LOGITS)
    tokens = [0, 3000, 17, *LOGITS[3:].argmax(1)]
    reply = stub.Score(pb.ScoreRequest(**{kind: tensor(rows)}, tokens=tokens, top_k=[1]))
    exact = [log_softmax(row.astype(np.float64)) for row in LOGITS]
    np.testing.assert_allclose(reply.logprobs, np.array(exact)[range(ROWS), tokens], atol=1e-5)
    np.testing.assert_allclose(reply.entropy, list(map(entropy_of, exact)), atol=1e-5)
    assert not reply.top_logprobs and not reply.kept and not reply.weights


@pytest.mark.parametrize("chosen", FILTERS[1:], ids=str)
def test_processed_scores_and_the_kept_set_are_those_of_float64(stub, chosen):
    tokens = np.where(np.arange(ROWS) % 2, 2, 2 * LOGITS[:, ::2].argmax(1))
    tokens[0] = 4
    request = {"logits": tensor(LOGITS), "tokens": tokens, "logprobs_mode": PROCESSED, "kept": 5}
    reply = stub.Score(pb.ScoreRequest(**request, **EDITS, **chosen))
    for row, kept in enumerate(reply.kept):
        exact = processed(LOGITS[row], **chosen)
        assert reply.logprobs[row] == pytest.approx(exact[tokens[row]], abs=1e-5)
        assert reply.entropy[row] == pytest.approx(entropy_of(exact), abs=1e-5)
        assert kept.count == np.isfinite(exact).sum()
        assert kept.tokens == np.argsort(-exact, kind="stable")[: min(5, kept.count)].tolist()
        np.testing.assert_allclose(kept.logprobs, exact[kept.tokens], atol=1e-5)
    assert len(reply.kept) == ROWS and reply.logprobs[0] == -np.inf


@pytest.mark.parametrize("mode", [RAW, PROCESSED])
@pytest.mark.parametrize("kind", ["probs", "logits", "hidden"])
def test_scoring_a_row_alone_gives_the_bits_that_sampling_reported(stub, kind, mode):
    rows = {"probs": np.exp(LOGITS), "logits": LOGITS, "hidden": HIDDEN}[kind]
    for chosen in FILTERS:
        options = {"logprobs_mode": mode, "logprobs": 3, "kept": 8, **chosen}
        options |= {} if kind == "probs" else EDITS
        options |= {"weights": "head"} if kind == "hidden" else {}
        drawn = stub.Sample(pb.SampleRequest(**{kind: tensor(rows)}, **options))
        assert np.isfinite(drawn.logprobs).all()
        for row, token in enumerate(drawn.tokens):
            one = {kind: tensor(rows[row : row + 1]), "tokens": [token]}
            scored = stub.Score(pb.ScoreRequest(**one, **options))
            assert scored.weights == drawn.weights
            for name in "logprobs", "entropy", "top_logprobs", "kept":
                assert getattr(scored, name)[:] == getattr(drawn, name)[row : row + 1]


def test_a_mode_alone_asks_for_log_probabilities(stub):
    request = {"logits": tensor(LOGITS), "temperature": [0]}
    assert not stub.Sample(pb.SampleRequest(**request)).entropy
    greedy = stub.Sample(pb.SampleRequest(**request, logprobs_mode=PROCESSED, kept=0))
    assert greedy.logprobs == greedy.entropy == [0] * ROWS and not greedy.top_logprobs
    assert list(greedy.kept) == [pb.KeptSet(count=1)] * ROWS


def test_padding_scores_zero_and_a_bad_row_nan(stub):
    logits = np.float32([[0, 0], [0, 0], [np.nan, 0], [np.nan, 0]])
    request = {"logits": tensor(logits), "tokens": [1, -100, 0, -1], "first_row": 10, "kept": 1}
    with fails(Code.INVALID_ARGUMENT, "logits: row 12 has a NaN"):
        stub.Score(pb.ScoreRequest(**request))
    reply = stub.Score(pb.ScoreRequest(**request, skip_bad_rows=True))
    np.testing.assert_allclose(reply.logprobs, [np.log(0.5), 0, np.nan, np.nan], atol=1e-6)
    np.testing.assert_allclose(reply.entropy, [np.log(2)] * 2 + [np.nan] * 2, atol=1e-6)
    assert [bad.row for bad in reply.bad_rows] == [12, 13]
    assert [kept.count for kept in reply.kept] == [2, 2, 0, 0]
    assert not stub.Score(pb.ScoreRequest(logits=tensor(logits[:0]))).logprobs


def test_bad_requests_name_the_field(stub):
    for options, cause in [
        ({"tokens": []}, "tokens: has 0 values; expected one for each of the 7 rows"),
        ({"tokens": [1]}, "tokens: has 1 values"),
        ({"tokens": [0] * 6 + [2**32 + 1]}, f"tokens: token {2**32 + 1} for row 6 is outside"),
        ({"kept": 1025}, "kept: 1025 is out of range; expected 0 to 1024"),
        ({"kept": -1}, "kept: -1"),
        ({"logprobs": 33}, "logprobs: 33"),
        ({"logprobs_mode": 7}, "logprobs_mode: 7"),
        ({"top_p": [-1]}, "top_p: -1"),
    ]:
        with fails(Code.INVALID_ARGUMENT, cause):
            stub.Score(pb.ScoreRequest(**{"logits": tensor(LOGITS), "tokens": [0] * 7, **options}))


def test_drawing_scoring_and_top_share_a_launch_and_keep_their_answers(start_faulty):
    server = start_faulty("--lanes", 1)
    stub = connect(server)
    rows = {"hidden": tensor(HIDDEN), "weights": put(stub, HEAD, scale=0.5)}
    score = {**rows, "tokens": range(ROWS)}
    requests = [
        {"top": {**rows, "n": 1000}},
        {"sample": {**rows, "seed": 1, "step": [0], "top_k": [9], "kept": 20, "logprobs": 2}},
        {"score": score},
        {"top": {**rows, "n": 3, "allowed_ids": [{"tokens": [5, 6]}]}},
        {"score": {**score, **EDITS, "logprobs_mode": PROCESSED, "logprobs": 32, "kept": 1024}},
    ]
    stream = Stream(stub)
    alone = [stream.ask(**request) for request in requests]
    inject(server, "stall")
    blocker = stub.Sample.future(one_hot(0))
    wait_until(lambda: server.metric("warpline_busy_lanes") == 1)
    for tag, request in enumerate(requests):
        stream.send(tag, **request)
    wait_until(lambda: server.metric("warpline_queue_jobs") == len(requests))
    inject(server, "resume")
    together = stream.close()
    for reply in together:
        kind = reply.WhichOneof("result")
        got, want = getattr(reply, kind), getattr(alone[reply.tag], kind)
        assert got.timing.launch_rows == ROWS * len(requests)
        got.timing.CopyFrom(want.timing)
        assert got == want
    assert len(together) == len(requests) and blocker.result().tokens == [0]
    assert server.metric("warpline_requests_total", operation="top", code="OK") == 4
