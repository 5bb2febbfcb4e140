"""`score` and `top`, and the log-probabilities of `sample`."""

import io
import json

import numpy as np
import pytest
from cli_runner import Runner
from head_reference import assert_close, best, entropy_of, log_softmax, logits_of, normal, pick
from safetensors.numpy import save_file

HIDDEN, MATRIX = normal(6, 32), normal(300, 32) / 4
LOGITS = normal(6, 300, dtype=np.float32)
TOKENS = np.array([5, 299, 0, 17, 256, 10])


@pytest.fixture
def run(bin_dir, server, tmp_path):
    return Runner(bin_dir, server.target, tmp_path)


def table(result):
    return [line.split("\t") for line in result.stdout.splitlines()]


def entries(lines):
    """The ids and the values of lines of `id=value`."""
    pairs = np.array([[field.split("=") for field in line] for line in lines])
    return pairs[..., 0].astype(int), pairs[..., 1].astype(float)


def assert_scores(result, logprobs, tokens):
    expected = np.stack([pick(logprobs, tokens), entropy_of(logprobs)], axis=1)
    assert_close(np.loadtxt(io.StringIO(result.stdout), ndmin=2), expected)


def test_scores_match_float64(run):
    head = ("--hidden", HIDDEN, "--weights", run.put(MATRIX, "--soft-cap", 2))
    for given, logits in [
        (("--logits", LOGITS), LOGITS),
        (("--probs", np.exp(LOGITS)), LOGITS),
        (head, logits_of(HIDDEN, MATRIX, soft_cap=2)),
    ]:
        words = ("score", *given, "--tokens", TOKENS, "--top-k", 200)
        raw, processed = run(*words), run(*words, "--logprobs-mode", "processed")
        assert_scores(raw, log_softmax(logits), TOKENS)
        assert_scores(processed, log_softmax(logits, top_k=200), TOKENS)
        assert "add --logprobs-mode processed" in raw.stderr
        assert "add --logprobs-mode" not in processed.stderr


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_scoring_prints_what_sampling_printed(run, mode):
    words = ["--logits", LOGITS, "--logprobs-mode", mode, "--logprobs", 2, "--kept", 3]
    words += ["--temperature", np.linspace(0.5, 1, 6), "--top-k", 90, "--top-p", 0.9]
    words += ["--min-p", 0.1, "--logit-bias", "7=2", "--allowed-tokens", LOGITS < 2]
    words += ["--prompt-tokens", best(LOGITS, 20), "--output-tokens", best(LOGITS, 30)[:, 15:]]
    words += ["--repetition-penalty", 1.2, "--frequency-penalty", 0.1, "--presence-penalty", 0.2]
    drawn = table(run("sample", *words))
    scored = table(run("score", *words, "--tokens", "-", input="\n".join(x[0] for x in drawn)))
    assert [[line[0], *line[2:]] for line in scored] == [line[1:] for line in drawn]


def test_the_kept_set(run):
    lines = table(run("sample", "--logits", LOGITS, "--top-k", 4, "--kept", 3))
    assert {line[1] for line in lines} == {"kept=4"}
    ids, logprobs = entries(line[2:] for line in lines)
    assert np.array_equal(ids, best(LOGITS, 3))
    assert_close(logprobs, pick(log_softmax(LOGITS, top_k=4), ids))
    greedy = run("sample", "--logits", LOGITS, "--top-k", 1, "--logprobs-mode", "processed")
    assert table(greedy) == [[str(token), "0"] for token in LOGITS.argmax(axis=1)]


def saved(function, *args, **options):
    function(file := io.BytesIO(), *args, **options)
    return file.getvalue()


LINES = "".join(f"{token}\n" for token in TOKENS).encode()
TOKEN_FILES = {
    **{dtype: saved(np.save, TOKENS.astype(dtype)) for dtype in ("u2", ">i2", "i4", "u4", "u8")},
    "a column": saved(np.save, TOKENS[:, None]),
    "sequences": saved(np.save, TOKENS.reshape(2, 3)),
    "in Fortran order": saved(np.save, np.asfortranarray(TOKENS.reshape(2, 3), "u2")),
    "lines": LINES,
    "from Windows": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n").strip(),
    "with a heading": b'"token id"\n\n' + LINES + b"\n\n",
    "savetxt": saved(np.savetxt, TOKENS, header="step 12"),
    "JSON": json.dumps({"input_ids": TOKENS.tolist()}).encode(),
    "printed": repr(np.int32(TOKENS).reshape(2, 3)).encode(),
    "printed by PyTorch": b"tensor([  5, 299,   0,  17, 256,  10], device='cuda:0')",
    "CSV": b"5,299,0\n17;256;010\n",
}


@pytest.mark.parametrize("form", TOKEN_FILES)
def test_tokens_as_people_save_them(run, tmp_path, form):
    (tmp_path / "tokens").write_bytes(TOKEN_FILES[form])
    result = run("score", "--logits", LOGITS, "--tokens", "tokens")
    assert_scores(result, log_softmax(LOGITS), TOKENS)


def test_tokens_that_are_typed_piped_or_in_safetensors(run, tmp_path):
    save_file({"logits": LOGITS, "ids": TOKENS.astype(np.uint16)}, tmp_path / "a.safetensors")
    for spec in ("a.safetensors:ids", "5,299,0,17,256,10", "/dev/stdin"):
        words = ("--logits", "a.safetensors:logits", "--tokens", spec)
        assert_scores(run("score", *words, input=LINES.decode()), log_softmax(LOGITS), TOKENS)


BAD_TOKENS = {
    "has 0 ids for 6 rows": b"",
    "has 7 ids for 6 rows; give one for each row. If the first is a column's name": b"0\n" + LINES,
    "Line 2 has more than one": b",token\n" + b"0,5\n" * 6,
    "Line 6 has more than one": LINES.replace(b"10", b'"1,000"'),
    "'N/A' on line 2 was taken for a heading": b"token\nN/A" + LINES[1:],
    "line 1: '-0.5' is not a token id; if the ids are the first column": b"5\t-0.5\n" * 6,
    "line 2: 'the' is not a token id": b"5\nthe\n",
    "line 1: '0x10' is not": b"0x10\n" + LINES,
    "line 1: 'nan' is not": b"nan\n" + LINES,
    "'4294967301' is not": b"4294967301\n" * 6,
    "Python left some out": b"[1 2 3 ... 4 5 6]",
    "UTF-16": LINES.decode().encode("utf-16"),
    "has shape [5]; expected [6]": saved(np.save, TOKENS[1:]),
    "holds f64; expected integers": saved(np.save, TOKENS / 1),
    "18446744073709551615 is not": saved(np.save, np.full(6, 2**64 - 1, np.uint64)),
    "300": saved(np.save, TOKENS + 1),
    ".npz": saved(np.savez, TOKENS),
}


@pytest.mark.parametrize("cause", BAD_TOKENS)
def test_bad_tokens_are_refused_with_the_cause(run, tmp_path, cause):
    (tmp_path / "bad").write_bytes(BAD_TOKENS[cause])
    assert cause in run.error("score", "--logits", LOGITS, "--tokens", "bad")


def test_padding_and_bad_rows(run):
    hidden = HIDDEN[:3].copy()
    hidden[1] = np.nan
    words = ("--hidden", hidden, "--weights", run.put(MATRIX), "--first-row", 10)
    for command in (("score", "--tokens", "-100,1,2"), ("top",)):
        assert "row 11" in run.error(*command, *words)
    scored = run("score", "--tokens", "-100,1,2", *words, "--skip-bad-rows")
    assert (table(scored)[0][0], table(scored)[1]) == ("0", ["nan", "nan"])
    top = run("top", *words, "--skip-bad-rows")
    assert [line.count("=") for line in top.stdout.splitlines()] == [10, 0, 10]
    assert "skipped row 11" in scored.stderr
    assert "skipped row 11" in top.stderr
    assert run("score", "--logits", LOGITS[:0], "--tokens", np.array([])).stdout == ""


def test_top_matches_float64(run):
    words = ("top", "--hidden", HIDDEN, "--weights", run.put(MATRIX, "--scale", 2))
    logits = logits_of(HIDDEN, MATRIX, scale=2)
    for more, allowed, count in [
        (("--n", 5), True, 5),
        (("--n", 1024), True, 300),
        (("--n", 5, "--allowed-tokens", LOGITS > 0), LOGITS > 0, 5),
        (("--n", 5, "--allowed-ids", "0,1,2"), np.arange(300) < 3, 3),
        (("--n", 5, "--allowed-bitmask", np.int64([15, 0, 0, 0, 0])), np.arange(300) < 4, 4),
    ]:
        ids, scores = entries(table(run(*words, *more)))
        assert np.array_equal(ids, best(np.where(allowed, logits, -np.inf), count))
        assert_close(scores, pick(logits, ids))


def test_a_million_rows_take_flat_memory_and_keep_their_order(run, tmp_path):
    rows = 1_000_000  # 256 MB, nearly all zeros that take no room on disk.
    logits = np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (rows, 64))
    tokens = np.where(np.arange(rows) % 7 == 0, -1, np.arange(rows) % 64)
    logits[::100_003] = np.arange(64)
    logits.flush()
    np.save(tmp_path / "sequences.npy", tokens.reshape(1000, 1000))
    with open(tmp_path / "out.txt", "w") as out:
        peak = run.peak_bytes(
            "score", "--logits", "big.npy", "--tokens", "sequences.npy", stdout=out
        )
    assert peak < 200 << 20
    expected = np.full(rows, -np.log(64))
    expected[::100_003] = pick(log_softmax(logits[::100_003]), tokens[::100_003])
    assert_close(np.loadtxt(tmp_path / "out.txt", usecols=0), np.where(tokens < 0, 0, expected))


def test_score_and_top_take_sequences(run):
    head, hidden, tokens = (
        ("--weights", run.put(MATRIX)),
        HIDDEN.reshape(2, 3, 32),
        TOKENS.reshape(2, 3),
    )
    flat = run("score", "--hidden", HIDDEN, *head, "--tokens", TOKENS).stdout
    score = ("score", "--hidden", hidden, *head, "--tokens")
    for given in (TOKENS, tokens, tokens[..., None]):
        assert run(*score, given).stdout == flat
    assert "has shape [3, 2]; expected [2, 3]" in run.error(*score, tokens.T)
    top = ("top", *head, "--hidden")
    assert run(*top, hidden).stdout == run(*top, HIDDEN).stdout
    assert "ascontiguousarray" in run.error(*top, np.asfortranarray(hidden))
    assert "[:, -1]" in run.error("sample", "--hidden", hidden, *head)


def test_16_bit_words_are_not_taken_for_32_bit_ones(run):
    message = run.error("sample", "--logits", LOGITS, "--allowed-bitmask", np.ones(10, np.int16))
    assert "holds 16-bit integers; expected 32- or 64-bit words" in message
