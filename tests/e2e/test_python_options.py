"""The forms that only Python gives sampling options in. The scenarios cover the shared ones."""

import inspect

import numpy as np
import pytest
import raw
import warpline
from warpline.v1 import warpline_pb2 as pb

ROWS, VOCABULARY = 12, 100
LOGITS = raw.normal(0, ROWS, VOCABULARY, dtype=np.float32)
FEW = np.arange(VOCABULARY) < 3


@pytest.fixture(scope="module")
def client(server):
    with warpline.Client(server.target, piece_bytes=1000, connections=3) as client:
        yield client


def draw(client, **options):
    return client.sample(logits=LOGITS, **{"seed": 1, "step": 0, **options}).tokens.tolist()


def test_sample_has_every_option_of_the_proto():
    parameters = inspect.signature(warpline.AsyncClient.sample).parameters
    assert set(pb.SampleRequest.DESCRIPTOR.fields_by_name) <= parameters.keys()


SEEN = {"output_tokens": range(90)}
OPTIONS = {
    "top_k": (1, {}),
    "top_p": (0.01, {}),
    "min_p": (0.99, {}),
    "temperature": (0, {}),
    "repetition_penalty": (0.01, SEEN),
    "frequency_penalty": (9, SEEN),
    "presence_penalty": (9, SEEN),
    "prompt_tokens": (range(50), {"repetition_penalty": 0.01}),
    "output_tokens": (range(90), {"presence_penalty": 9}),
    "logit_bias": ({5: 99.0}, {}),
    "allowed_tokens": (FEW, {}),
    "allowed_ids": ({0, 1, 2}, {}),
    "allowed_bitmask": (np.uint64([7, 0]), {}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_none_is_off_for_its_row(client, name):
    value, others = OPTIONS[name]
    off, on = draw(client, **others), draw(client, **others, **{name: value})
    for odd in (0, 1):
        rows = [value if row % 2 == odd else None for row in range(ROWS)]
        expected = [(on if row % 2 == odd else off)[row] for row in range(ROWS)]
        assert off != expected == draw(client, **others, **{name: rows}) != on
    assert draw(client, **others, **{name: [None] * ROWS}) == off
    # An option that probabilities cannot have is no error when it is off.
    assert len(client.sample(np.exp(LOGITS), **{name: [None] * ROWS}).tokens) == ROWS


def test_a_row_without_a_seed_gets_a_fresh_one_and_needs_no_step(client):
    flat = np.zeros((2, 2**16), np.float32)
    draws = [client.sample(logits=flat, row_seeds=[7, None], step=[3, None]) for _ in range(4)]
    seeded, fresh = map(set, zip(*(result.tokens for result in draws), strict=True))
    assert seeded == set(client.sample(logits=flat[0], row_seeds=[7], step=3).tokens)
    assert len(fresh) > 1


def test_arrays_are_taken_as_the_cli_takes_their_files(client):
    counts = np.arange(ROWS)
    assert draw(client, top_k=counts[:, None]) == draw(client, top_k=counts.tolist())
    assert draw(client, seed=np.int64(-1)) == draw(client, seed=np.uint64(2**64 - 1))
    padded = np.stack([counts, np.full(ROWS, -(2**40))], axis=1)
    assert draw(client, allowed_ids=padded) == counts.tolist()
    dense = 99 * np.eye(ROWS, VOCABULARY, 20)
    assert draw(client, logit_bias=dense) == list(range(20, 20 + ROWS))
    assert draw(client, logit_bias=dense[0]) == [20] * ROWS
    for mask in (dense > 0, np.asfortranarray(dense > 0), (dense > 0).tolist()):
        assert draw(client, allowed_tokens=mask) == list(range(20, 20 + ROWS))
    for dtype in (">i4", ">u8"):
        words = np.zeros(16 // np.dtype(dtype).itemsize, dtype)
        words[0] = 4
        assert draw(client, allowed_bitmask=words) == [2] * ROWS


@pytest.mark.parametrize("length", [127, 128, 3000])
def test_long_lists_arrive_as_they_were_given(scripted, length):
    """From some length on, the client encodes them itself."""
    ids = np.random.default_rng(length).integers(-(2**19), 2**21, (3, length))
    ids[:2, :7] = 0, 127, 128, 16383, 16384, 2**21 - 1, -1
    ids[1, 7], ids[2] = 2**21, -1
    expected = [row[row >= 0].tolist() for row in ids]
    bias = raw.normal(length, 3, length, dtype=np.float32) * (ids > 0)
    with warpline.Client(scripted.target) as client:
        for form in (ids, ids.astype(">i4"), list(ids), ids.tolist()):
            options = {"allowed_ids": form, "prompt_tokens": form, "output_tokens": form[0]}
            client.sample(np.ones((3, length)), logit_bias=bias, **options)
            sent = scripted.requests.pop()
            for lists in (sent.allowed_ids, sent.prompt_tokens):
                assert [one.tokens for one in lists] == expected
            assert [one.tokens for one in sent.output_tokens] == expected[:1]
    for row, entry in zip(bias, sent.logit_bias, strict=True):
        assert (entry.tokens, entry.values) == (row.nonzero()[0].tolist(), row[row != 0].tolist())


def test_the_server_reads_the_clients_own_encoding(client):
    seen = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, 300))
    counts = np.stack([np.bincount(row, minlength=VOCABULARY) for row in seen])
    tokens = draw(client, output_tokens=seen, frequency_penalty=1, temperature=0)
    assert tokens == (LOGITS - counts).argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": None}, "exactly one of"),
        ({"probs": [1.0]}, "exactly one of"),
        ({"weights": "head"}, "both hidden and weights"),
        ({"logits": np.ones((2, 2, 2))}, r"logits: shape \[2, 2, 2\]"),
        ({"logits": np.ones((2, 1, 2))}, r"\[:, -1\] takes"),
        ({"logits": "logits.npy"}, "logits: expected an array"),
        ({"logits": np.ones(2, np.int16)}, "logits: dtype is int16"),
        ({"logits": [[1.0], [1.0, 2.0]]}, "logits: "),
        ({"logits": [1e300]}, "logits: a finite value does not fit"),
        ({"logits": np.ma.masked_less(LOGITS, 0)}, "logits: a masked array"),
        ({"top_k": [1] * (ROWS + 1)}, "top_k: got 13 values for 12 rows"),
        ({"top_k": [None] * (ROWS + 1)}, "top_k: got 13 values for 12 rows"),
        ({"top_k": 0.5}, "top_k: "),
        ({"top_k": "50"}, "top_k: "),
        ({"top_k": True}, "top_k: got True"),
        ({"top_k": np.ones((ROWS, 2), int)}, "top_k: "),
        ({"top_p": -1}, "top_p"),
        ({"logprobs": True}, "logprobs: got True"),
        ({"seed": 1}, "step"),
        ({"seed": 1, "step": [0] + [None] * (ROWS - 1)}, "step: row 1 has a seed"),
        ({"seed": 1, "step": -1}, "step: got -1"),
        ({"seed": [1] * ROWS, "step": 0}, "row_seeds takes"),
        ({"seed": 2**64, "step": 0}, "seed: .* 64 bits"),
        ({"seed": -(2**63) - 1, "step": 0}, "seed: .* 64 bits"),
        ({"row_seeds": 1, "step": 0}, "row_seeds: got 1 values for 12 rows"),
        ({"first_row": -1}, "first_row: got -1"),
        ({"first_row": 2**64 - 1}, "first_row: .* 64 bits"),
        ({"logit_bias": [1.0]}, "logit_bias: "),
        ({"logit_bias": np.ones(3)}, "logit_bias: .* a float for each token"),
        ({"output_tokens": "5,17"}, "output_tokens: got '5,17'"),
        ({"output_tokens": [1.5]}, "output_tokens: "),
        ({"output_tokens": [2**32 + 1]}, "output_tokens: "),
        ({"output_tokens": [2**70] * 200}, "output_tokens: "),
        ({"output_tokens": np.full(200, 2**32 + 1)}, "output_tokens: "),
        ({"output_tokens": np.ones(200)}, "output_tokens: "),
        ({"step": np.arange(ROWS) - 1}, "step: got -1"),
        ({"output_tokens": [None, 5]}, "output_tokens: got 5 for a row"),
        ({"allowed_ids": FEW}, "allowed_ids: got True"),
        ({"allowed_tokens": [1, 2, 3]}, "allowed_tokens: got int64"),
        ({"allowed_tokens": FEW.astype(float)}, "allowed_tokens: got float64"),
        ({"allowed_bitmask": FEW}, "allowed_bitmask: got bool"),
        ({"allowed_bitmask": [7, 0]}, "allowed_bitmask: expected arrays of one dtype"),
        ({"allowed_bitmask": np.int64([7, 0, 0, 0])}, "got 4 64-bit words .* needs 2"),
    ],
)
def test_a_wrong_argument_is_named(client, arguments, message):
    with pytest.raises(warpline.InvalidArgumentError, match=message):
        client.sample(**{"logits": LOGITS, **arguments})
