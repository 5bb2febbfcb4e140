"""Times the CPU sampler against NumPy's argpartition, which only finds the top k."""

import argparse
import statistics
import time
from collections.abc import Callable
from ctypes import byref, c_void_p

import numpy as np
import sampler_lib

ROWS, VOCABULARY = 64, 128256


def microseconds_per_row(sides: list[Callable[[], object]]) -> list[float]:
    """Medians, with the sides taking turns."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(15):
        for side, seen in zip(sides, times, strict=True):
            start = time.perf_counter()
            side()
            seen.append(time.perf_counter() - start)
    return [statistics.median(seen) * 1e6 / ROWS for seen in times]


def compare(sigma: float, k: int, threads: int) -> list[float]:
    library = sampler_lib.load()
    library.NewPool.restype = c_void_p
    one, many = (c_void_p(library.NewPool(count)) for count in (1, threads))
    probs = np.exp(sigma * np.random.default_rng(0).standard_normal((ROWS, VOCABULARY), np.float32))
    probs /= probs.sum(axis=1, keepdims=True)
    params = sampler_lib.row_params(ROWS, {"top_k": k})
    results = np.zeros((ROWS, sampler_lib.RESULT_WORDS), np.int32)
    args = sampler_lib.SampleArgs(
        dtype=sampler_lib.F32,
        input=probs.ctypes.data,
        rows=ROWS,
        vocabulary=VOCABULARY,
        row_stride=VOCABULARY,
        params=params.ctypes.data,
        results=results.ctypes.data,
        head=sampler_lib.NO_HEAD,
    )
    times = microseconds_per_row(
        [
            lambda: [np.argpartition(row, -k)[-k:].copy() for row in probs],
            lambda: library.SampleOnCpu(one, byref(args)),
            lambda: library.SampleOnCpu(many, byref(args)),
        ]
    )
    drawn = probs[np.arange(ROWS), results[:, 0]]
    assert ((probs > drawn[:, None]).sum(axis=1) < k).all(), "a token is outside the top k"
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8)
    threads = parser.parse_args().threads
    print(f"| µs a row | NumPy {np.__version__} | 1 thread | {threads} threads |")
    print("|---|---|---|---|")
    for name, sigma in ("peaked", 8), ("flat", 1):
        for k in 50, 1000:
            cells = " | ".join(f"{time:.0f}" for time in compare(sigma, k, threads))
            print(f"| {name}, k = {k} | {cells} |")


if __name__ == "__main__":
    main()
