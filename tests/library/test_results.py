"""Results against float64, and what the calls accept and refuse."""

import copy

import numpy as np
import pytest
import torch
import warpline_kernels as wk
from cases import assert_same_bits, moved


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_head_against_float64(device, dtype):
    hidden = torch.randn(2, 3, 96, device=device).to(dtype)
    weight = torch.randn(3001, 96, device=device).to(dtype)
    bias = torch.randn(3001, device=device).to(dtype)
    head = wk.Head(weight, bias=bias, scale=0.25, soft_cap=9.0, screen=True)
    sums = hidden.double() @ weight.double().T
    logits = 9 * torch.tanh(0.25 * (sums + bias) / 9)
    close(wk.gemm(hidden, weight, result_dtype=torch.float32), sums, 1e-4)
    close(wk.gemm(hidden, head, result_dtype=torch.float32), logits, 1e-4)
    best = wk.top(hidden, head, 5)
    assert_same_bits(best.ids, logits.topk(5).indices)
    close(best.scores, logits.topk(5).values, 1e-4)
    assert_same_bits(wk.sample(hidden=hidden, head=head, temperature=0).tokens, logits.argmax(-1))
    tokens = torch.randint(3001, (2, 3), device=device)
    scored, logprobs = wk.score(tokens, hidden=hidden, head=head), logits.log_softmax(-1)
    close(scored.logprobs, logprobs.gather(-1, tokens[..., None])[..., 0], 1e-4)
    close(scored.entropy, -(logprobs.exp() * logprobs).sum(-1), 1e-4)


def test_draws_follow_the_distribution(device):
    logits = torch.tensor([2.0, 1.0, 0.0, 1.5, -1.0], device=device)
    # More rows than one launch takes.
    drawn = wk.sample(
        logits=logits.expand(40000, 5),
        temperature=0.8,
        top_k=3,
        output_tokens=[0, 0],
        frequency_penalty=0.5,
        seed=1,
        step=0,
    )
    expected = (torch.tensor([1.0, 1.0, -torch.inf, 1.5, -torch.inf]).double() / 0.8).softmax(0)
    close(drawn.tokens.bincount(minlength=5).cpu() / 40000, expected, 0.01)


def test_rows_draw_alike_in_any_launch(device):
    logits = torch.randn(33000, 7, device=device)
    options = {"top_k": torch.randint(7, (33000,)), "prompt_tokens": torch.randint(7, (33000, 2))}
    options = moved(options | {"allowed_tokens": torch.rand(33000, 7) < 0.7}, device)
    shared = {"seed": 5, "step": 2, "kept": 3, "logprobs": 2, "repetition_penalty": 2.0}
    whole = wk.sample(logits=logits, **options, **shared)
    tail = {name: value[-9:] for name, value in options.items()}
    part = wk.sample(logits=logits[-9:], first_row=33000 - 9, **tail, **shared)
    for name in ("tokens", "status", "logprobs", "top_tokens"):
        assert_same_bits(getattr(part, name), getattr(whole, name)[-9:])
    assert_same_bits(part.kept.tokens, whole.kept.tokens[-9:])


def test_a_large_product_is_cut_into_launches(device):
    a = torch.randn(400, 8, device=device).half()
    head = wk.Head(torch.randn(140000, 8, device=device).half(), scale=0.5)
    for b in (head, head.weight):
        whole = wk.gemm(a, b, result_dtype=torch.float32)
        assert_same_bits(whole[::57], wk.gemm(a[::57], b, result_dtype=torch.float32))
    assert_same_bits(wk.top(a, head, 1).ids[:, 0], whole.argmax(-1))


def test_without_a_seed_pytorchs_generator_picks_one(device):
    probs = torch.ones(64, 1000, device=device)
    torch.manual_seed(3)
    first, second = wk.sample(probs), wk.sample(probs)
    torch.manual_seed(3)
    assert_same_bits(wk.sample(probs), first)
    assert not torch.equal(first.tokens, second.tokens)
    assert_same_bits(wk.sample(probs, seed=second.seed, step=0).tokens, second.tokens)


def test_bad_rows_leave_the_others_alone(device):
    probs = torch.tensor([[0, 1], [torch.nan, 1], [torch.inf, 1], [-1, 1], [0, 0]], device=device)
    drawn = wk.sample(probs, logprobs=1, kept=1)
    assert drawn.tokens.tolist() == drawn.top_tokens[:, 0].tolist() == [1, -1, -1, -1, -1]
    assert drawn.status.tolist() == list(wk.Status)[:5]
    assert drawn.logprobs.isnan().tolist() == [False, True, True, True, True]
    assert drawn.kept.counts.tolist() == [1, 0, 0, 0, 0]
    assert list(drawn.bad_rows) == [1, 2, 3, 4]


def test_leading_dimensions_and_forms(device):
    logits = torch.randn(2, 3, 50, device=device)
    seeds = {"seed": 1, "step": 0}
    ids = torch.randint(50, (2, 1, 4))
    flat = wk.sample(
        logits=logits.reshape(6, 50),
        top_k=[2, 2, 2, 9, 9, 9],
        temperature=0.5,
        allowed_ids=ids.expand(2, 3, 4).reshape(6, 4).tolist(),
        **seeds,
    )
    for top_k, temperature in [
        (torch.tensor([[2], [9]], device=device, dtype=torch.int16), np.float64(0.5)),
        (np.array([[2], [9]], np.uint8), torch.full((2, 3, 1), 0.5, device=device).bfloat16()),
        ([[2] * 3, [9] * 3], [0.5]),
    ]:
        options = {"top_k": top_k, "temperature": temperature, "allowed_ids": ids.to(device)}
        drawn = wk.sample(logits=logits, **options, **seeds)
        assert_same_bits(drawn.tokens, flat.tokens.reshape(2, 3))
    assert wk.sample(logits=logits[0, 0], allowed_ids={7}).tokens.tolist() == 7
    assert wk.sample(logits=logits[0, 0], allowed_ids=[]).status == wk.Status.NO_MASS


def test_score_warns_of_options_that_change_nothing():
    with pytest.warns(UserWarning, match='logprobs_mode="processed"'):
        wk.score([0], logits=torch.ones(1, 4), temperature=0.5)


def test_empty_shapes(device):
    weight = torch.ones(5, 8, device=device).half()
    assert wk.sample(hidden=weight[:0], head=weight, logprobs=2).top_tokens.shape == (0, 2)
    assert wk.score([], logits=weight[:0]).logprobs.shape == (0,)
    assert wk.gemm(weight[:0], weight).shape == (0, 5)
    assert wk.gemm(weight, weight[:0]).shape == (5, 0)
    assert_same_bits(wk.gemm(weight[:, :0], weight[:, :0]), torch.zeros(5, 5).half())


@pytest.mark.parametrize("screen", [True, False])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_head_is_one_version_of_the_weights_until_it_is_updated(device, screen, mode):
    weight, bias = torch.randn(8192, 64, device=device).half(), torch.randn(8192, device=device)
    hidden = torch.randn(2, 64, device=device).half()
    with mode():
        head = wk.Head(weight, bias=bias, screen=screen)
    before = wk.top(hidden, head)
    weight.data[7] = hidden[0]  # As a fused optimiser would, unseen by PyTorch.
    bias.data[9] = 1000
    assert_same_bits(wk.top(hidden, head), before)
    for cause, values in {"shape": (weight[1:], bias), "bias": (weight,)}.items():
        with pytest.raises(ValueError, match=cause):
            head.update(*values)
    assert_same_bits(wk.top(hidden, head), before)
    head.update(weight, bias)
    after = wk.top(hidden, head)
    assert after.ids[0, :2].tolist() == [9, 7]
    assert_same_bits(after, wk.top(hidden, wk.Head(weight, bias=bias, screen=False)))


def test_the_screen_of_shared_weights_follows_them(device):
    weight = torch.randn(8192, 64, device=device).half()
    hidden = torch.randn(2, 64, device=device).half()
    head = wk.Head(weight, screen=True, copy=False)
    weight.normal_()
    assert_same_bits(wk.top(hidden, head), wk.top(hidden, weight))
    weight.data[7] = hidden[0]
    assert_same_bits(wk.top(hidden, copy.deepcopy(head)), wk.top(hidden, weight))
    # Only a screen that is really in use can be out of date.
    assert not torch.equal(wk.top(hidden, head).ids, wk.top(hidden, weight).ids)
    head.refresh()
    assert_same_bits(wk.top(hidden, head), wk.top(hidden, weight))
    weight.data = torch.cat([weight, weight])
    with pytest.raises(ValueError, match="changed shape"):
        wk.top(hidden, head)


def test_tensors_that_need_gradients_are_refused(device):
    plain = torch.randn(4, 8, device=device).half()
    trained = plain.clone().requires_grad_()
    calls = [
        lambda: wk.gemm(trained, plain),
        lambda: wk.top(trained, plain),
        lambda: wk.gemm(plain, wk.Head(plain, bias=trained[:, 0])),
        lambda: wk.sample(logits=trained, logprobs=0),
        lambda: wk.score([0] * 4, logits=trained),
        lambda: wk.score([0] * 4, hidden=plain, head=trained),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="no gradients"):
            call()
        with torch.no_grad():
            call()
    assert wk.sample(logits=trained).bad_rows == {}


@pytest.mark.parametrize(
    "message, call",
    [
        ("exactly one of", lambda x, w: wk.sample(x, logits=x)),
        ("head: goes with hidden", lambda x, w: wk.sample(hidden=x)),
        ("probs: dtype is torch.float64", lambda x, w: wk.sample(x.double())),
        ("probs: has 0 tokens", lambda x, w: wk.sample(x[:, :0])),
        ("expected a CPU or CUDA", lambda x, w: wk.sample(x.to("meta"), seed=1, step=0)),
        ("temperature: applies to logits", lambda x, w: wk.sample(x, temperature=x[:, 0])),
        ("top_p: has 8 values", lambda x, w: wk.sample(x, top_p=x[0])),
        ("top_p: got shape", lambda x, w: wk.sample(x, top_p=x)),
        ("top_p: got '0.9'", lambda x, w: wk.sample(x, top_p="0.9")),
        ("top_k: got 0.5", lambda x, w: wk.sample(x, top_k=0.5)),
        ("top_k: got True", lambda x, w: wk.sample(x, top_k=True)),
        ("top_k: dtype is", lambda x, w: wk.sample(x, top_k=x[:, 0])),
        ("step: got -1", lambda x, w: wk.sample(x, step=-1)),
        ("seed: expected one number", lambda x, w: wk.sample(x, seed=[1, 2, 3], step=0)),
        ("row_seeds: has 1 values", lambda x, w: wk.sample(x, row_seeds=[1], step=0)),
        ("logprobs_mode: got 'x'", lambda x, w: wk.sample(x, logprobs_mode="x")),
        ("kept: 2147483647 is out", lambda x, w: wk.sample(x, kept=2**40)),
        ("allowed_tokens: got 7", lambda x, w: wk.sample(logits=x, allowed_tokens=x[:, :7] > 0)),
        ("allowed_tokens: shape is", lambda x, w: wk.sample(logits=x, allowed_tokens=w > 0)),
        ("output_tokens: has 5", lambda x, w: wk.sample(logits=x, output_tokens=w.int())),
        ("logit_bias: has 5", lambda x, w: wk.sample(logits=x, logit_bias=w)),
        ("only one of", lambda x, w: wk.top(x, w, allowed_ids=[1], allowed_tokens=[True] * 5)),
        ("tokens: has 1 values", lambda x, w: wk.score([1], logits=x)),
        ("tokens: token 8 for row 1", lambda x, w: wk.score([1, 8, 1], logits=x)),
        ("n: 0 is out of range", lambda x, w: wk.top(x, w, 0)),
        (r"b must be \[N, 8\]", lambda x, w: wk.gemm(x, w.T)),
        ("a is torch.bfloat16", lambda x, w: wk.gemm(x.bfloat16(), w)),
        ("result_dtype", lambda x, w: wk.gemm(x, w, result_dtype=torch.bfloat16)),
        ("weight: dtype is torch.float32", lambda x, w: wk.Head(x)),
        (r"bias: got \[8\]", lambda x, w: wk.Head(w, bias=x[0])),
        ("scale: 0 is out of range", lambda x, w: wk.Head(w, scale=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(device, message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.rand(3, 8, device=device), torch.rand(5, 8, device=device).half())
