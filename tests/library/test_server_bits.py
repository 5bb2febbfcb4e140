"""The library and the server give the same bits, and the same errors."""

import pytest
import torch
import warpline
import warpline_kernels as wk
from cases import assert_same_bits, moved, random_options, random_seeds

pytestmark = pytest.mark.filterwarnings("ignore:score .* raw log-probabilities")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_same(ours, theirs):
    for name in ("tokens", "logprobs", "entropy", "ids", "scores"):
        if hasattr(theirs, name):
            expected = getattr(theirs, name)
            expected = None if expected is None else torch.from_numpy(expected)
            assert_same_bits(getattr(ours, name), expected)
    for why, in_full in zip(ours.bad_rows.values(), theirs.bad_rows.values(), strict=True):
        assert in_full.startswith(why)
    if getattr(theirs, "kept", None):
        parts = theirs.kept.counts, theirs.kept.tokens, theirs.kept.logprobs
        assert_same_bits(ours.kept, tuple(map(torch.from_numpy, parts)))
    if getattr(theirs, "top_logprobs", None):
        lists = zip(ours.top_tokens.tolist(), ours.top_logprobs.tolist(), strict=True)
        listed = [[pair for pair in zip(*row, strict=True) if pair[0] >= 0] for row in lists]
        assert listed == [list(row.items()) for row in theirs.top_logprobs]


def compare_sample_and_score(client, device, case, ours, theirs, shape):
    """Options go to the library in host memory, and then on the device."""
    options = random_options(case, *shape, logits="probs" not in ours)
    seeds = random_seeds(case, shape[0])
    tokens = torch.randint(-1, shape[1], shape[:1])
    drawn = client.sample(**theirs, **options, **seeds, skip_bad_rows=True)
    scored = client.score(tokens, **theirs, **options, skip_bad_rows=True)
    for place in {"cpu", device}:
        assert_same(wk.sample(**ours, **moved(options | seeds, place)), drawn)
        assert_same(wk.score(tokens.to(place), **ours, **moved(options, place)), scored)


@pytest.mark.parametrize("case", range(48))
def test_rows(client, device, case):
    shape = [(5, 1000), (1, 50257), (9, 33), (3, 70001)][case % 4]
    name, rows = "logits", 3 * torch.randn(shape)
    if case % 5 == 0:
        name, rows = "probs", rows.softmax(-1)
    if case % 7 == 0:
        rows[0, 3] = [torch.nan, torch.inf][case % 2]
    rows = rows.to(DTYPES[case % 3])
    compare_sample_and_score(client, device, case, {name: rows.to(device)}, {name: rows}, shape)


@pytest.fixture(scope="module", params=["plain", "transformed"])
def heads(request, client, device):
    torch.manual_seed(1)
    if request.param == "plain":
        weight, settings = torch.randn(16384, 128).bfloat16(), {}
    else:
        weight = torch.randn(9001, 72).half()
        settings = {"bias": torch.randn(9001), "scale": 0.3, "soft_cap": 20.0}
    head = wk.Head(weight.to(device), **moved(settings, device), screen=True)
    assert head.screened
    return head, client.put(weight, **settings)


@pytest.mark.parametrize("case", range(12))
def test_hidden_states(client, device, heads, case):
    head, resident = heads
    rows, (vocabulary, width) = [1, 4, 70][case % 3], head.weight.shape
    hidden = torch.randn(rows, width).to([torch.float32, head.weight.dtype][case % 2])
    ours = {"hidden": hidden.to(device), "head": head}
    theirs = {"hidden": hidden, "weights": resident}
    compare_sample_and_score(client, device, 100 + case, ours, theirs, (rows, vocabulary))
    screened = {"top_k": torch.full((rows,), 1 + case), "seed": case, "step": 0}
    assert_same(wk.sample(**ours, **moved(screened, device)), client.sample(**theirs, **screened))
    allowed = {"allowed_ids": torch.randint(vocabulary, (rows, 20))} if case % 4 == 3 else {}
    n = [1, 10, 1024, 30][case % 4]
    assert_same(wk.top(**ours, n=n, **moved(allowed, device)), client.top(**theirs, n=n, **allowed))


@pytest.mark.parametrize("result_dtype", [None, torch.float32])
def test_gemm_with_a_head(client, device, heads, result_dtype):
    head, resident = heads
    a = torch.randn(2, 19, head.weight.shape[1]).to(head.weight.dtype)
    expected = client.gemm(a, resident, result_dtype=result_dtype)
    assert_same_bits(wk.gemm(a.to(device), head, result_dtype=result_dtype), expected)


@pytest.mark.parametrize("m, n, k", [(1, 1, 1), (5, 33, 77), (130, 512, 256), (3, 64, 16400)])
def test_gemm(client, device, m, n, k):
    a, b = torch.randn(m, k).half(), torch.randn(n, k).half()
    assert_same_bits(wk.gemm(a.to(device), b.to(device)), client.gemm(a, b))


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": -0.5},
        {"min_p": [0.1, 0.2, 2.0]},
        {"temperature": torch.tensor([1.0, torch.nan, 1.0])},
        {"repetition_penalty": 0},
        {"seed": 1},
        {"seed": 1, "row_seeds": [1, 2, 3], "step": 0},
        {"logprobs": 33},
        {"kept": -1},
        {"prompt_tokens": [[1], [2], [100]]},
        {"allowed_ids": [100]},
        {"logit_bias": {-2: 1.0}},
        {"logit_bias": {2: torch.inf}},
    ],
    ids=str,
)
def test_errors(client, device, options):
    logits = torch.randn(3, 100)
    with pytest.raises(ValueError) as ours:
        wk.sample(logits=logits.to(device), **options)
    with pytest.raises(warpline.InvalidArgumentError) as theirs:
        client.sample(logits=logits, **options)
    assert str(ours.value) in str(theirs.value)
