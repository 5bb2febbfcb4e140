"""Times the CPU GEMM on f16 against NumPy's product of the same values in f32. Prints Markdown."""

import argparse
import ctypes
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np


def milliseconds(call: Callable[[], object]) -> float:
    # OpenBLAS's threads spin for a while after a product, which would slow the other side.
    time.sleep(0.25)
    call()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.05:
        call()
        calls += 1
    return 1000 * elapsed / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", help="the path of libgemm_cpu_module.so")
    module = ctypes.CDLL(parser.parse_args().module)
    module.NewPool.restype = ctypes.c_void_p
    threads = len(os.sched_getaffinity(0))
    pool = ctypes.c_void_p(module.NewPool(threads))
    random = np.random.default_rng(1)

    print(f"{threads} threads, NumPy {np.__version__}; ms\n")
    print("| M | N | K | Warpline | NumPy | Ratio |\n|---|---|---|---|---|---|")
    for n, k in [(4096, 4096), (5120, 2048)]:
        b = random.standard_normal((n, k), np.float32).astype(np.float16)
        for m in [1, 16, 972]:
            a = random.standard_normal((m, k), np.float32).astype(np.float16)
            c, expected = np.empty((m, n), np.float16), np.empty((m, n), np.float32)
            pointers = [ctypes.c_void_p(array.ctypes.data) for array in (a, b, c)]
            sides = [
                partial(module.MultiplyF16, pool, *pointers, m, n, k),
                partial(np.matmul, a.astype(np.float32), b.astype(np.float32).T, out=expected),
            ]
            turns = [[milliseconds(side) for side in sides] for _ in range(5)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            np.testing.assert_allclose(c, expected, rtol=0.01, atol=0.01)
            print(f"| {m} | {n} | {k} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")
    module.DeletePool(pool)


if __name__ == "__main__":
    main()
