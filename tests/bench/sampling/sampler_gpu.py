"""Times the GPU sampler, FlashInfer and reading the input once. Prints a JSON object a case.

Needs PyTorch and flashinfer-python. sampler_report.py turns the output into tables and a plot.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from ctypes import byref
from pathlib import Path
from typing import Any

import flashinfer
import numpy as np
import sampler_lib
import torch
from flashinfer import cake_sampling
from flashinfer import sampling as fi
from sampler_timing import Launch, Timer, Warpline, batches_of, stream

Options = dict[str, float]
Route = Callable[[torch.Tensor, int], object]

LLAMA = 128256
VOCABULARIES = (50257, LLAMA, 151936, 262144)
BATCHES = (1, 8, 32, 64, 128, 256, 1024)
POOL_ROWS = 4096


def route(function: Any, *args: Any, before: Any = lambda x: x, **kwargs: Any) -> Route:
    return lambda x, i: function(before(x), *args, seed=1, offset=4096 * i, **kwargs)


def cake(k: int) -> Route:
    sample = cake_sampling.top_k_top_p_sampling_from_probs
    return lambda x, i: sample(x, k, 0.9, philox_seed=1, philox_offset=4096 * i)


def either_mode(name: str, function: Any, *args: Any, **kwargs: Any) -> dict[str, Route]:
    return {
        f"{name}, deterministic={mode}": route(function, *args, deterministic=mode, **kwargs)
        for mode in (True, False)
    }


# Each job's options, and FlashInfer's ways to do it. The report takes the quickest for each case.
JOBS: dict[str, tuple[Options, dict[str, Route]]] = {
    "k = 50": ({"top_k": 50}, {"top_k": route(fi.top_k_sampling_from_probs, 50)}),
    **{
        f"k = {k}, p = 0.9": ({"top_k": k, "top_p": 0.9}, {"cake": cake(k)}) for k in (10, 50, 1000)
    },
    "k = 5000": (
        {"top_k": 5000},
        either_mode("top_k", fi.top_k_sampling_from_probs, 5000)
        | {
            "renorm": route(fi.sampling_from_probs, before=lambda x: fi.top_k_renorm_probs(x, 5000))
        },
    ),
    "p = 0.9": ({"top_p": 0.9}, either_mode("top_p", fi.top_p_sampling_from_probs, 0.9)),
    "min-p = 0.05": ({"min_p": 0.05}, either_mode("min_p", fi.min_p_sampling_from_probs, 0.05)),
    "logits, T = 0.7": (
        {"temperature": 0.7},
        either_mode("softmax", fi.sampling_from_probs, before=lambda x: fi.softmax(x, 0.7))
        | {"gumbel": route(fi.sampling_from_logits, before=lambda x: x / 0.7)},
    ),
}


def normal(vocabulary: int) -> torch.Tensor:
    return torch.randn(POOL_ROWS, vocabulary, device="cuda")


def measure(
    timer: Timer,
    inputs: list[torch.Tensor],
    logits: bool,
    options: Options,
    routes: dict[str, Route],
) -> dict[str, float]:
    def launch_of(peer: Route) -> Launch:
        return lambda i: peer(inputs[i], i)

    ours = Warpline(timer, inputs, logits, options)
    sides: dict[str, Launch] = {
        "warpline": ours,
        **{name: launch_of(peer) for name, peer in routes.items()},
    }
    times = timer.microseconds(sides | timer.read_once(inputs), len(inputs))
    ours.check(inputs[0])
    return times


def peers(timer: Timer, real: Path, jobs: list[str]) -> Iterator[dict[str, Any]]:
    def row_sets() -> Iterator[tuple[str, torch.Tensor]]:
        for vocabulary in VOCABULARIES:
            yield "peaked", 8 * normal(vocabulary)
            yield "flat", normal(vocabulary)
        rows = torch.from_numpy(np.load(real)).cuda()
        yield "real", rows[torch.randint(len(rows), (POOL_ROWS,))]

    for name, logit_rows in row_sets():
        prob_rows = logit_rows.softmax(-1)
        for job, batch in itertools.product(jobs, BATCHES):
            options, routes = JOBS[job]
            logits = "temperature" in options
            inputs = batches_of(logit_rows if logits else prob_rows, batch)
            times = measure(timer, inputs, logits, options, routes)
            case = {"job": job, "rows": name, "vocabulary": logit_rows.shape[1], "batch": batch}
            yield {**case, "us": times}


def hard(timer: Timer) -> Iterator[dict[str, Any]]:
    """Logits, which cost more than probabilities, with ties and options chosen to hurt."""
    ids = torch.arange(LLAMA, device="cuda")
    patterns: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "flat": lambda z: z,
        "all equal": torch.zeros_like,
        "a few levels": torch.round,
        "ties under one peak": lambda z: (z == z.amax(1, keepdim=True)).float(),
        "rising": lambda z: 0 * z + ids / LLAMA,
    }
    for name, pattern in patterns.items():
        rows = pattern(normal(LLAMA))
        for k, p, batch in itertools.product(
            (0, 50, 1000, 7000, 100000), (1, 0.9, 1e-4), (1, 1024)
        ):
            times = measure(timer, batches_of(rows, batch)[:16], True, {"top_k": k, "top_p": p}, {})
            yield {"job": f"k = {k}, p = {p}", "rows": name, "batch": batch, "us": times}


def features(timer: Timer) -> Iterator[dict[str, Any]]:
    rows = 8 * normal(LLAMA)
    penalties = {"edit_count": 500, "repetition": 1.1, "frequency": 0.1}
    jobs: dict[str, tuple[torch.Tensor, Options]] = {
        "The plain draw": (rows, {}),
        "From bf16": (rows.bfloat16(), {}),
        "A mask": (rows, {"first_mask_word": 0}),
        "Penalties on 500 tokens": (rows, penalties),
        "The token's log-probability": (rows, {"top_logprobs": 0}),
        "The top 20 log-probabilities": (rows, {"top_logprobs": 20}),
        "Penalties and the token's log-probability": (rows, {**penalties, "top_logprobs": 0}),
        "Penalties and the top 20": (rows, {**penalties, "top_logprobs": 20}),
    }
    # The jobs take turns, so that a drift in the GPU's clock cannot favour one of them.
    for batch in BATCHES:
        inputs = {job: batches_of(values, batch) for job, (values, _) in jobs.items()}
        ours = {
            job: Warpline(timer, inputs[job], True, {"top_k": 50, **options})
            for job, (_, options) in jobs.items()
        }
        times = timer.microseconds(dict(ours), len(batches_of(rows, batch)))
        for job, side in ours.items():
            side.check(inputs[job][0])
            yield {"job": job, "batch": batch, "us": {"warpline": times[job]}}


def head(timer: Timer) -> Iterator[dict[str, Any]]:
    """Hidden states to tokens on one stream, against reading the weights once."""
    width, capacity, launches = 4096, 64, 8
    weights = (torch.randn(LLAMA, width, device="cuda") / 16).half()
    hidden = torch.randn(capacity, width, device="cuda").half()
    logits = torch.empty(capacity, LLAMA, device="cuda")

    def time_batch(batch: int) -> dict[str, float]:
        pointers = hidden.data_ptr(), weights.data_ptr(), logits.data_ptr()
        shape = batch, LLAMA, width, LLAMA, capacity
        args = sampler_lib.GemmArgs(sampler_lib.F16, sampler_lib.F32, *pointers, *shape)
        torch.cuda.synchronize()
        timer.library.PlanGemm(timer.gpu, byref(args))
        sample = Warpline(timer, [logits[:batch]] * launches, True, {"top_k": 50, "top_p": 0.9})

        def gemm(_: int) -> None:
            timer.library.RunGemm(timer.gpu, byref(args), stream())

        def both(i: int) -> None:
            gemm(i)
            sample(i)

        sides = {"warpline": both, "gemm": gemm, **timer.read_once([weights] * launches)}
        times = timer.microseconds(sides, launches)
        sample.check(logits[:batch])
        return times

    for batch in 1, 4, 8, 16, 32, 64:
        yield {"batch": batch, "us": time_batch(batch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="logits from real_rows.py")
    names = ["features", "peers", "head", "hard"]
    parser.add_argument("--suites", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="of peers")
    flags = parser.parse_args()
    torch.manual_seed(0)
    timer = Timer()
    setting = {"card": torch.cuda.get_device_name(), "flashinfer": flashinfer.__version__}
    print(json.dumps({"suite": "setting", **setting}))
    suites = {
        "peers": peers(timer, flags.real, flags.jobs),
        "head": head(timer),
        "features": features(timer),
        "hard": hard(timer),
    }
    for suite in flags.suites:
        for case in suites[suite]:
            print(json.dumps({"suite": suite, **case}), flush=True)


if __name__ == "__main__":
    main()
