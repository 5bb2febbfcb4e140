"""The commonest calls skip the checks in Python. They must answer as the general path does."""

import random

import numpy as np
import torch
import warpline_kernels as wk
from cases import assert_same_bits
from warpline_kernels import _direct


def outcome(function, **arguments):
    try:
        return function(**arguments)
    except (TypeError, ValueError) as error:
        return repr(error)


def compare(function, shortcut, cases, monkeypatch):
    served = []
    original = getattr(_direct, shortcut)

    def counted(*args):
        served.append(original(*args))
        return served[-1]

    monkeypatch.setattr(_direct, shortcut, counted)
    direct = [outcome(function, **case) for case in cases]
    assert sum(result is not None for result in served) > 20
    monkeypatch.setattr(_direct, shortcut, lambda *_: None)
    for case, result in zip(cases, direct, strict=True):
        assert_same_bits(result, outcome(function, **case))


def pick(rng, usual, odd):
    return rng.choice(usual if rng.random() < 0.88 else odd)


def test_sample(device, monkeypatch):
    rng, cases = random.Random(0), []
    x = torch.rand(6, 2056, device=device)
    x[4, 9] = torch.nan
    each = torch.arange(6, device=device) * 7
    odd = [-1, 2**63, 2**70, True, 1.5, np.int64(3), [3], each[:2], each.short(), each.float()]
    odd += [each.cpu(), each[:, None], each[:0], each[3:4], each > 9]
    rows = [x, x.half(), x.bfloat16().view(2, 3, -1)]
    odd_rows = [x.double(), x.int(), x[:, ::2], x[:, :0], x[:0], x[0], x[0, 0], None, x.tolist()]
    for _ in range(400):
        name = rng.choice(["probs", "logits"])
        seeds = pick(rng, [{"seed": 5}, {"seed": each[1]}, {"row_seeds": each}], [{}])
        case = {
            name: pick(rng, rows, odd_rows),
            "step": pick(rng, [2, each[2], each, each.int()], [None, *odd]),
            "top_k": pick(rng, [None, 0, 40, 9000, each, each.int()], odd),
            "top_p": pick(rng, [None, 0.8], [1, -0.5, torch.nan, "1", x[:, 0]]),
            "min_p": pick(rng, [None, 0.3], [2.0]),
            "temperature": pick(rng, [None, 0.0, 0.2] if name == "logits" else [None], [0, 0.7]),
        }
        cases.append(case | (seeds or {rng.choice(["seed", "row_seeds"]): rng.choice(odd)}))
    compare(wk.sample, "draw", cases, monkeypatch)


def test_gemm(device, monkeypatch):
    a, b = torch.randn(6, 72, device=device).half(), torch.randn(40, 72, device=device).half()

    def forms(x):
        shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
        views = [x[0], x[0, 0], x[:0], x[:, :0], x[:, :8], x[::2], x.T, x.view(2, -1, 72), shifted]
        others = [x.bfloat16(), x.float(), x.short(), x.cpu(), x.clone().requires_grad_(), None]
        return [x] * 3 + views + others

    cases = [{"a": one, "b": other} for one in forms(a) for other in forms(b)]
    compare(wk.gemm, "gemm", cases, monkeypatch)


def test_one_launch_draws_as_the_cpu_does(cuda):
    """Rows with the same options, and only their seeds and steps on the GPU, take one launch."""
    rng = random.Random(1)
    for _ in range(60):
        rows, vocabulary = rng.choice([(1, 8), (3, 128256), (70, 4104), (40000, 16)])
        values = torch.rand(rows, vocabulary + 8).to(rng.choice([torch.float32, torch.bfloat16]))
        values[-1, 3] = rng.choice([0.5, torch.nan])
        words = torch.randint(-(2**62), 2**62, (rows, 3))
        name, seeds = rng.choice(["probs", "logits"]), rng.choice(["seed", "row_seeds"])
        options = {"top_k": rng.choice([0, 1, 50, 3000]), "top_p": rng.choice([None, 0.9])}
        options["first_row"] = rng.choice([0, 77]) if seeds == "seed" else 0
        shared, steps = rng.choice([5, 2**64 - 1, None]), rng.choice([0, slice(None)])
        results = []
        for device in (cuda, "cpu"):
            on = words.to(device)
            seed = on[:, 0] if seeds == "row_seeds" else shared or on[0, 0]
            given = {name: values.to(device)[:, :vocabulary], seeds: seed, "step": on[steps, 1]}
            results.append(wk.sample(**given, **options))
        assert_same_bits(*results)
