import re

import ml_dtypes
import numpy as np
import pytest
from cli_runner import Runner
from scipy.special import log_softmax, softmax

ROWS, VOCABULARY = 12, 1001
LOGITS = np.random.default_rng(0).standard_normal((ROWS, VOCABULARY), np.float32)
PROBS = softmax(LOGITS, axis=1)
GREEDY = ("--logits", LOGITS, "--temperature", 0)


@pytest.fixture
def run(bin_dir, server, tmp_path):
    return Runner(bin_dir, server.target, tmp_path)


def best(logits):
    return logits.argmax(axis=1).tolist()


def ranks(values, tokens):
    return (values > values[np.arange(len(values)), tokens, None]).sum(axis=1)


@pytest.mark.parametrize("dtype", ["<i4", ">i8", "<u4", "<u8"])
@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1)])
def test_top_k_for_each_row(run, dtype, shape):
    top_k = np.tile([1, 3, 50], ROWS // 3)
    tokens = run.tokens(
        "--probs", PROBS, "--top-k", top_k.astype(dtype).reshape(shape), "--seed", 1
    )
    assert (ranks(PROBS, tokens) < top_k).all()
    assert ranks(PROBS, tokens).max() >= 3


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_input_types(run, dtype):
    logits = LOGITS.astype(dtype)
    result = run("sample", "--logits", logits, "--top-k", 1, "--seed", 0)
    assert result.stdout == "".join(f"{token}\n" for token in best(logits.astype(float)))
    assert ("from f64 to f32" in result.stderr) == (dtype == np.float64)


@pytest.mark.parametrize(
    ("flag", "greedy", "off"), [("--top-p", 0, 1), ("--min-p", 1, 0), ("--temperature", 0, 1)]
)
def test_filters_take_a_number_or_a_file(run, flag, greedy, off):
    common = ("--logits", LOGITS, "--seed", 5)
    assert run.tokens(*common, flag, greedy) == best(LOGITS)
    even = np.arange(ROWS) % 2 == 0
    expected = np.where(even, best(LOGITS), run.tokens(*common)).tolist()
    for dtype in (float, int):
        assert run.tokens(*common, flag, np.where(even, greedy, off).astype(dtype)) == expected


def test_the_reported_seed_replays_the_call(run):
    first = run("sample", "--probs", PROBS)
    seed = re.search(r"seed (\d+)", first.stderr)[1]
    again = run("sample", "--probs", PROBS, "--seed", seed)
    assert (again.stdout, again.stderr) == (first.stdout, "")
    assert run("sample", "--probs", PROBS, "--seed", seed, "--step", 1).stdout != first.stdout
    assert run("sample", "--probs", PROBS).stdout != first.stdout


def test_a_row_with_its_own_seed_draws_as_it_would_alone(run):
    seeds = np.array([0, 2**63, 2**64 - 1], np.uint64)
    steps = np.array([4, 0, 9])
    alone = [
        run.tokens("--probs", PROBS[i], "--seed", seeds[i], "--step", steps[i])[0] for i in range(3)
    ]
    for file in (seeds, seeds.view(np.int64)):
        assert run.tokens("--probs", PROBS[:3], "--seed", file, "--step", steps) == alone


def test_bad_rows(run):
    probs = np.eye(16, dtype=np.float32)[[7, 0, 9]]
    probs[1] = np.nan
    assert "row 1" in run.error("sample", "--probs", probs)
    result = run("sample", "--probs", probs, "--skip-bad-rows")
    assert result.stdout == "7\n-1\n9\n"
    assert "row 1" in result.stderr


def test_no_rows(run):
    assert run.tokens("--probs", PROBS[:0], "--top-k", np.zeros(0, int)) == []


def test_allowed_tokens(run):
    allowed = np.random.default_rng(1).random((ROWS, 1024)) < 0.3
    expected = best(np.where(allowed[:, :VOCABULARY], LOGITS, -np.inf))
    packed = np.packbits(allowed, axis=1, bitorder="little")
    words = packed.view(np.int32)
    for mask in (words, packed.view(np.uint32), packed.view(np.uint64), words.astype(np.int64)):
        assert run.tokens(*GREEDY, "--allowed-bitmask", mask) == expected
    bools = allowed[:, :VOCABULARY]
    for mask in (bools, np.asfortranarray(bools)):
        assert run.tokens(*GREEDY, "--allowed-tokens", mask) == expected
    padded_ids = np.where(bools, np.arange(VOCABULARY), -1)
    assert run.tokens(*GREEDY, "--allowed-ids", padded_ids) == expected

    shared = best(np.where(bools[0], LOGITS, -np.inf))
    assert run.tokens(*GREEDY, "--allowed-bitmask", words[0]) == shared
    assert run.tokens(*GREEDY, "--allowed-tokens", bools[0]) == shared
    assert run.tokens(*GREEDY, "--allowed-ids", np.flatnonzero(bools[0])) == shared
    ids = np.array([31, 32, 1000])
    for flag in ("--allowed-tokens", "--allowed-ids"):
        assert run.tokens(*GREEDY, flag, "31,-1,32,1000") == ids[best(LOGITS[:, ids])].tolist()
        assert run.tokens(*GREEDY, flag, "", "--skip-bad-rows") == [-1] * ROWS


def test_numbers_are_decimal(run):
    def draw(flag, text):
        seed = () if flag == "--seed" else ("--seed", 1)
        return run("sample", "--logits", LOGITS, *seed, flag, text).stdout

    for flag in ("--first-row", "--seed", "--step", "--top-k", "--logprobs", "--allowed-ids"):
        assert draw(flag, "010") == draw(flag, " +10 ") == draw(flag, 10) != draw(flag, "08")
        status = 2 if flag in ("--first-row", "--logprobs") else 1
        for text in ("0x10", "1e1", "1 0", "10.0", "9" * 20):
            assert flag in run.error("sample", "--logits", LOGITS, flag, text, status=status)


def test_a_negative_seed_is_its_64_bits(run):
    draw = ("--probs", PROBS, "--seed")
    assert run.tokens(*draw, -1) == run.tokens(*draw, 2**64 - 1)
    seeds = -np.arange(ROWS)
    assert run.tokens(*draw, seeds.astype(np.int32)) == run.tokens(*draw, seeds.view(np.uint64))


def test_empty_and_padded_lists(run):
    favour = (*GREEDY, "--frequency-penalty", -20)
    for empty in ("", " ", "-1", "-1,-100", np.array([]), np.zeros((ROWS, 0), int)):
        assert run.tokens(*favour, "--output-tokens", empty) == best(LOGITS)
    assert run.tokens("--output-tokens=", "--prompt-tokens=", "--logit-bias=", *favour) == best(
        LOGITS
    )
    for nine in (",9", "9,", "-1, 09"):
        assert run.tokens(*favour, "--output-tokens", nine) == [9] * ROWS


def test_logit_bias(run):
    bias = np.where(LOGITS > 2, -np.inf, 0) + 2 * np.eye(ROWS, VOCABULARY)
    assert run.tokens(*GREEDY, "--logit-bias", bias) == best(LOGITS + bias)
    assert run.tokens(*GREEDY, "--logit-bias", "5=20,6=50,6=-inf") == [5] * ROWS


def test_penalties(run):
    order = np.argsort(-LOGITS, axis=1)
    prompt, output = order[:, :1], order[:, [1, 2, 2, 3]]
    output[::2, 2:] = -1
    counts = np.array([np.bincount(row[row >= 0], minlength=VOCABULARY) for row in output])
    seen = (counts > 0) | (np.arange(VOCABULARY) == prompt)
    repetition = np.linspace(0.9, 1.3, ROWS)
    logits = (
        np.where(seen, LOGITS / repetition[:, None], LOGITS) + 0.3 * counts - 0.2 * (counts > 0)
    )
    tokens = run.tokens(
        *GREEDY,
        *("--prompt-tokens", prompt, "--output-tokens", output),
        *("--repetition-penalty", repetition),
        *("--frequency-penalty", -0.3, "--presence-penalty", 0.2),
    )
    assert tokens == best(logits) != best(LOGITS)
    assert run.tokens(*GREEDY, "--output-tokens", "8,9,9", "--frequency-penalty", -20) == [9] * ROWS


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs(run, count):
    lines = run("sample", "--logits", LOGITS, "--logprobs", count).stdout.splitlines()
    for line, expected in zip(lines, log_softmax(LOGITS.astype(float), axis=1), strict=True):
        token, logprob, *top = line.split("\t")
        assert float(logprob) == pytest.approx(expected[int(token)], abs=1e-4)
        pairs = [item.split("=") for item in top]
        assert [int(i) for i, _ in pairs] == np.argsort(-expected)[:count].tolist()
        assert [float(x) for _, x in pairs] == pytest.approx(-np.sort(-expected)[:count], abs=1e-4)


def test_hidden_states(run):
    rng = np.random.default_rng(2)
    head = rng.standard_normal((VOCABULARY, 48)).astype(ml_dtypes.bfloat16)
    hidden = rng.standard_normal((ROWS, 48), np.float32)
    weights = run.put(head)
    logits = hidden.astype(head.dtype).astype(float) @ head.astype(float).T
    result = run("sample", "--hidden", hidden, "--weights", weights, "--top-k", 1)
    assert list(map(int, result.stdout.split())) == best(logits)
    assert "from f32 to bf16" in result.stderr
    hidden64 = np.vstack([hidden, np.full(48, 1e-60)])
    assert "only zeros of row 12" in run.error("sample", "--hidden", hidden64, "--weights", weights)
    assert "must be [N, 47]" in run.error("sample", "--hidden", hidden[:, 1:], "--weights", weights)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--top-k", "fifty", "expected an integer"),
        ("--top-k", "2.5", "expected an integer"),
        ("--top-k", np.ones(5, int), "has shape [5]; expected [12]"),
        ("--top-k", np.ones((3, 4), int), "has shape [3, 4]"),
        ("--top-k", np.ones(ROWS), "holds f64; expected integers"),
        ("--seed", np.ones(1, int), "expected [12]"),
        ("--seed", 2**64, "expected an integer"),
        ("--min-p", 2, "min_p"),
        ("--temperature", "nan", "temperature"),
        ("--logit-bias", "5", "expected pairs"),
        ("--logit-bias", np.ones(7), "1001 columns"),
        ("--temperature", "0x1", "expected a number"),
        ("--temperature", np.ones(ROWS, bool), "holds bool"),
        ("--step", -1, "cannot be negative"),
        ("--step", -np.arange(ROWS), "cannot be negative"),
        ("--allowed-tokens", VOCABULARY, "vocabulary"),
        ("--allowed-tokens", np.arange(500, 532), "as --allowed-ids, and one of packed bits as"),
        ("--allowed-tokens", np.ones(1000, bool), "padded"),
        ("--allowed-ids", np.ones(VOCABULARY, bool), "holds bool"),
        ("--allowed-bitmask", np.ones(31, np.int32), "32 columns"),
        ("--allowed-bitmask", np.full(32, 2**32), "not a 32-bit word"),
        ("--output-tokens", "5,,7", "expected ids"),
        ("--output-tokens", np.ones((2, 4), int), "12 rows"),
        ("--output-tokens", np.array([2**32]), "not a token id"),
    ],
)
def test_a_bad_option_is_explained(run, flag, value, cause):
    assert cause in run.error("sample", "--logits", LOGITS, flag, value)


def test_tokens_do_not_depend_on_where_a_file_is_cut(run):
    rng = np.random.default_rng(3)
    rows, cut = 70_000, 65_000  # The command itself cuts at 65,536.
    probs, top_k = rng.random((rows, 8), np.float32), rng.integers(1, 8, rows)
    whole = run.tokens("--probs", np.asfortranarray(probs), "--top-k", top_k, "--seed", 1)
    assert (ranks(probs, whole) < top_k).all()
    rest = run.tokens(
        "--probs", probs[cut:], "--top-k", top_k[cut:], "--seed", 1, "--first-row", cut
    )
    assert rest == whole[cut:]
    probs[69_000] = np.nan
    assert "row 69000" in run.error("sample", "--probs", probs)
