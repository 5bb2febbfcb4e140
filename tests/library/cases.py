"""Random options, and comparisons of results, for the library's tests."""

import random

import torch


def assert_same_bits(actual, expected):
    """For tensors, None, and results made of them. NaN equals NaN."""
    if isinstance(expected, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same_bits(one, other)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected


def moved(options, device):
    return {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in options.items()
    }


def bitmask(allowed, word_bits=32):
    padded = torch.nn.functional.pad(allowed, (0, -allowed.shape[-1] % word_bits))
    words = (padded.unflatten(-1, (-1, word_bits)).long() << torch.arange(word_bits)).sum(-1)
    return words.int() if word_bits == 32 else words


def random_options(seed, rows, vocabulary, *, logits=True):
    """Some of the options that `sample` and `score` share, each in one of its forms."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def numbers(*values):
        each = [rng.choice(values) for _ in range(rows)]
        return rng.choice([each[0], [None, *each[1:]], torch.tensor(each), torch.tensor(each[0])])

    def ids():
        padded = torch.randint(-1, min(vocabulary, rng.choice([9, 10**6])), (rows, 40))
        ragged = [None] + [row[: rng.randrange(1, 40)] for row in padded.tolist()[1:]]
        return rng.choice([padded, padded.int(), padded[0], padded[0].tolist(), ragged])

    def bias():
        values = [-3.5, 4.0, 9.0, -torch.inf]
        dicts = [{rng.randrange(vocabulary): rng.choice(values) for _ in range(5)} for _ in "ab"]
        dense = torch.randn(rows, vocabulary) * (torch.rand(rows, vocabulary) < 0.1)
        return rng.choice([dicts[0], [rng.choice([*dicts, None]) for _ in range(rows)], dense])

    offered = {
        "top_k": numbers(0, 1, 5, 50, 300, vocabulary + 1),
        "top_p": numbers(0.0, 0.5, 0.9, 1.0),
        "min_p": numbers(0.0, 0.05),
        "logprobs": rng.choice([0, 3, 32]),
        "logprobs_mode": rng.choice(["raw", "processed"]),
        "kept": rng.choice([0, 7, 200]),
    }
    if logits:
        allowed = torch.rand(rng.choice([1, rows]), vocabulary) < 0.5
        sets = [
            ("allowed_tokens", allowed),
            ("allowed_bitmask", bitmask(allowed, rng.choice([32, 64]))),
            ("allowed_ids", ids()),
        ]
        offered |= dict([rng.choice(sets)]) | {
            "temperature": numbers(0.0, 0.6, 1.0, 1.7),
            "repetition_penalty": numbers(1.0, 1.3),
            "frequency_penalty": numbers(0.0, 0.4),
            "presence_penalty": numbers(-0.5, 0.5),
            "prompt_tokens": ids(),
            "output_tokens": ids(),
            "logit_bias": bias(),
        }
    return {name: value for name, value in offered.items() if rng.random() < 0.5}


def random_seeds(seed, rows):
    rng = random.Random(seed)
    own = torch.randint(-(2**62), 2**62, (rows,))
    step = rng.choice([3, 2**64 - 1, torch.arange(rows), torch.tensor(5, dtype=torch.int32)])
    forms = [{"seed": 2**63 + seed, "first_row": 11}, {"seed": own[0]}, {"row_seeds": own}]
    return rng.choice([*forms, {"row_seeds": own.tolist()}]) | {"step": step}
