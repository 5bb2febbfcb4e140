"""The NumPy function in docs/sampling.md, against the golden tokens and against a server."""

import ast

import numpy as np
import pytest
from harness import ROOT
from markdown import code_blocks
from raw import BF16, connect, pb, tensor


@pytest.fixture(scope="module")
def spec():
    (code,) = code_blocks("docs/sampling.md", "python")
    names = {}
    exec(code, names)
    return names


def goldens():
    lines = (ROOT / "tests/kernels/sampling/golden.inc").read_text().splitlines()
    as_tuples = str.maketrans("{}", "()")
    return [ast.literal_eval(line.translate(as_tuples))[0] for line in lines if line[0] == "{"]


def test_the_first_word_is_philox(spec):
    """Known answers of Philox4x32-10, for all bits clear and all bits set."""
    ones = 2**64 - 1
    assert next(spec["random_words"](0, 0, 0)) == 0xE169C58D_6627E8D5
    assert next(spec["random_words"](ones, ones, ones)) == 0x41C83B0E_408F276D


@pytest.mark.parametrize(("logits", "vocabulary", "params", "token"), goldens())
def test_golden_tokens(spec, server, logits, vocabulary, params, token):
    seed, step, row_key, top_k, top_p, min_p, _, temperature = params
    ids = np.arange(vocabulary, dtype=np.uint32)
    row = ((ids * ids * np.uint32(2654435761) >> 20) / 512).astype(np.float32)
    assert spec["draw"](row, seed, step, row_key, logits, temperature, min_p, top_k, top_p) == token

    request = pb.SampleRequest(
        **{"logits" if logits else "probs": tensor(row[None])},
        seed=seed,
        step=[step],
        first_row=row_key,
        top_k=[top_k],
        top_p=[top_p],
        min_p=[min_p],
        temperature=[temperature] if logits else [],
    )
    assert connect(server).Sample(request).tokens == [token]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("kind", ["probs", "logits"])
@pytest.mark.parametrize(("rows", "vocabulary"), [(200, 97), (16, 50257)])
def test_random_rows(spec, server, dtype, kind, rows, vocabulary):
    random = np.random.default_rng(vocabulary)
    values = random.standard_normal((rows, vocabulary)) * random.choice([0, 1, 8], (rows, 1))
    options = {
        "top_k": random.choice([-1, 0, 1, 5, 50, 5000, 2**30], rows).tolist(),
        "top_p": random.choice([0, 0.01, 0.6, 0.9, 0.9999999, 1, 2], rows).tolist(),
        "min_p": random.choice([0, 0, 0, 0.05, 1], rows).tolist(),
    }
    if kind == "logits":
        options["temperature"] = random.choice([0, 1e-42, 0.7, 1, 1, 30], rows).tolist()
    else:
        values = np.exp(values - values.max(axis=1, keepdims=True))
    values = values.astype(dtype)
    seeds, steps = random.integers(2**64, size=(2, rows), dtype=np.uint64).tolist()

    def expected(row, seed, row_key):
        own = {name: each[row] for name, each in options.items()}
        return spec["draw"](values[row], seed, steps[row], row_key, kind == "logits", **own)

    def served(**seeding):
        request = pb.SampleRequest(**{kind: tensor(values)}, step=steps, **options, **seeding)
        return connect(server).Sample(request).tokens

    assert served(row_seeds=seeds) == [expected(row, seeds[row], 0) for row in range(rows)]
    assert served(seed=7, first_row=1000) == [expected(row, 7, 1000 + row) for row in range(rows)]
