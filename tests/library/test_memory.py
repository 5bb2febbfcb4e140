"""Views work, and nothing outside a tensor is touched.

On the CPU, tensors lie against pages that cannot be read. On a GPU, tests/gpu/run.sh runs this file
under compute-sanitizer, with each tensor an allocation of its own.
"""

import ctypes
import mmap

import pytest
import torch
import warpline_kernels as wk
from cases import assert_same_bits, bitmask, moved


def fenced(tensor, device, at_end=True):
    """A copy of `tensor` that ends, or starts, where its memory does."""
    if device == "cuda":
        return tensor.to(device)
    page = mmap.PAGESIZE
    room = -(-tensor.nbytes // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), page, 0) == 0
    offset = page + (room - tensor.nbytes if at_end else 0)
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    return flat.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    "rows, vocabulary, dtype",
    [(1, 1, torch.float16), (3, 1001, torch.float32), (3, 50257, torch.bfloat16)],
)
def test_rows_and_options_at_the_edge(device, at_end, rows, vocabulary, dtype):
    allowed = torch.rand(rows, vocabulary) < 0.9
    shared = {
        "logits": torch.randn(rows, vocabulary).to(dtype),
        "top_k": torch.randint(60, (rows,), dtype=torch.int32),
        "temperature": torch.rand(rows),
        "row_seeds": torch.arange(rows),
        "output_tokens": torch.randint(vocabulary, (rows, 5)),
    }
    numbers = {"step": 0, "presence_penalty": 1.0, "logprobs": 2}
    for more in [
        {"allowed_tokens": allowed, "logit_bias": torch.randn(rows, vocabulary)},
        {"allowed_bitmask": bitmask(allowed)},
        {"allowed_ids": torch.randint(vocabulary, (rows, 7))},
    ]:
        tensors = {name: fenced(one, device, at_end) for name, one in (shared | more).items()}
        assert_same_bits(wk.sample(**tensors, **numbers), wk.sample(**shared, **more, **numbers))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("m, n, k", [(1, 3, 5), (3, 4099, 72), (70, 1001, 13)])
def test_products_at_the_edge(device, at_end, m, n, k):
    # Small integers have exact sums, which the CPU and a GPU must agree on.
    tensors = [torch.randint(-4, 5, shape).half() for shape in [(m, k), (n, k)]] + [torch.randn(n)]

    def results(a, weight, bias):
        head = wk.Head(weight, bias=bias, screen=True, copy=False)
        return wk.gemm(a, weight), wk.gemm(a, head), wk.top(a, head, 2)

    assert_same_bits(results(*(fenced(one, device, at_end) for one in tensors)), results(*tensors))


def views_of(matrix):
    """The same values in other layouts, with NaN all round them."""
    rows, columns = matrix.shape
    around = matrix.new_full((2 * rows + 1, 2 * columns + 3), torch.nan)
    yield around.clone()[1::2, 1 : columns + 1].copy_(matrix)
    yield around.clone()[:rows, 3::2].copy_(matrix)
    yield around.clone().view(-1)[1 : matrix.numel() + 1].view(rows, columns).copy_(matrix)
    yield matrix.T.contiguous().T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_of_rows(device, dtype):
    logits = torch.randn(5, 2051, device=device).to(dtype)
    options = {"seed": 1, "step": 0, "top_p": 0.9, "logprobs": 3}
    expected = wk.sample(logits=logits, logit_bias=logits, **options)
    for view in views_of(logits):
        assert_same_bits(wk.sample(logits=view, logit_bias=view, **options), expected)


def test_views_of_operands(device):
    a, b = torch.randn(5, 72, device=device).half(), torch.randn(130, 72, device=device).half()
    for a_view, b_view in zip(views_of(a), views_of(b), strict=True):
        assert_same_bits(wk.gemm(a_view, b_view), wk.gemm(a, b))
        assert_same_bits(wk.top(a_view, wk.Head(b_view, screen=True, copy=False)), wk.top(a, b))


def test_a_large_misaligned_batch_equals_the_cpu(cuda):
    flat = torch.randn(99 * 50257 + 1)
    options = {"seed": 1, "step": 0, "top_k": torch.arange(99), "logprobs": 2, "kept": 3}
    expected = wk.sample(logits=flat[1:].view(99, -1), **options)
    assert_same_bits(wk.sample(logits=flat.to(cuda)[1:].view(99, -1), **options), expected)


def test_the_largest_vocabulary_and_long_lists_equal_the_cpu(cuda):
    logits = torch.randn(2, 2**20)
    options = {"seed": 1, "step": 0, "frequency_penalty": 0.3, "logprobs_mode": "processed"}
    options["output_tokens"] = torch.randint(2**20, (2, 30000))
    # The GPU sorts the ids in windows of 327,680.
    options["logit_bias"] = dict.fromkeys([0, 327679, 327680, 655360, 2**20 - 1], 9.0)
    options |= {"prompt_tokens": [327680, 983039], "repetition_penalty": 1.2, "kept": 8}
    expected = wk.sample(logits=logits, **options)
    assert_same_bits(wk.sample(logits=logits.to(cuda), **options), expected)


@pytest.mark.parametrize(
    "name, good, bad",
    [
        ("top_p", 0.5, -1.0),
        ("min_p", 0.1, 7.0),
        ("temperature", 1.0, torch.nan),
        ("repetition_penalty", 1.5, 0.0),
        ("presence_penalty", 1.0, torch.inf),
        ("allowed_ids", [1, 2], [1, 2**40]),
        ("prompt_tokens", [1, -(2**40)], [100, 2]),
        ("output_tokens", [1, 2], [2**31, 2]),
        ("logit_bias", [0.5] * 100, [torch.nan] * 100),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_on_a_gpu_spoils_only_its_row(cuda, name, good, bad):
    shared = {"logits": torch.randn(3, 100), "seed": 1, "step": 0, "logprobs": 1}
    drawn = wk.sample(**moved(shared | {name: torch.tensor([good, bad, good])}, cuda))
    expected = wk.sample(**shared, **{name: torch.tensor([good] * 3)}).tokens
    expected[1] = -1
    assert_same_bits(drawn.tokens, expected)
    assert drawn.status.tolist() == [wk.Status.OK, wk.Status.BAD_OPTION, wk.Status.OK]


def test_a_token_past_the_vocabulary_spoils_only_its_row(cuda):
    tokens = torch.tensor([2**40, 99, -5], device=cuda)
    scored = wk.score(tokens, logits=torch.randn(3, 100, device=cuda))
    assert list(scored.bad_rows) == [0]
    assert scored.logprobs[0].isnan() and scored.logprobs[1] < 0 and scored.logprobs[2] == 0
