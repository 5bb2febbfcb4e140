"""The jobs that every contender runs, their inputs, and how a Python client is timed."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
TOP_K = 50


@dataclass(frozen=True)
class Job:
    kind: str  # As for `warpline bench --job`.
    rows: int
    n: int  # The vocabulary, or the rows of B.
    k: int = 0

    @property
    def weights(self) -> str:
        return f"w{self.n}x{self.k}"

    @property
    def request_bytes(self) -> int:
        if self.kind == "probs":
            return self.rows * self.n * 4
        return (self.rows + (self.n if self.kind == "gemm-inline" else 0)) * self.k * 2

    @property
    def reply_bytes(self) -> int:
        return self.rows * (self.n * 2 if self.kind.startswith("gemm") else 8)

    def flags(self) -> list[object]:
        flags: list[object] = ["--job", self.kind, "--rows", self.rows]
        if self.kind == "probs":
            return [*flags, "--vocab", self.n, "--top-k", TOP_K]
        if self.kind == "gemm-inline":
            return [*flags, "--n", self.n, "--k", self.k]
        return [*flags, "--weights", self.weights]

    def inputs(self) -> list[Array]:
        if self.kind == "probs":
            weights = np.exp(8 * np.random.default_rng(0).standard_normal((self.rows, self.n)))
            return [(weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)]
        a = halves(self.rows, self.k)
        return [a, halves(self.n, self.k)] if self.kind == "gemm-inline" else [a]

    def check(self, inputs: list[Array], result: Array) -> None:
        """A contender with the wrong answer gets no time."""
        last = inputs[0][-1].astype(np.float32)
        if self.kind == "probs":
            assert (last > last[result[-1]]).sum() < TOP_K
        else:
            expected = halves(self.n, self.k)[:64].astype(np.float32) @ last
            np.testing.assert_allclose(result[-1, :64], expected, rtol=0.01, atol=0.01)


def halves(rows: int, columns: int) -> Array:
    """Random f16 values. They repeat after 509 rows, since a gigabyte of them is slow to draw."""
    block = np.random.default_rng(1).standard_normal((509, columns), np.float32)
    return np.resize((block / math.sqrt(columns)).astype(np.float16), (rows, columns))


def median_us(call: Callable[[], object], seconds: float) -> float:
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
