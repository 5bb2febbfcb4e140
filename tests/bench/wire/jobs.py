"""The jobs that every contender runs, their inputs, and the check of their answers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# Makes one call, with inputs that it was given beforehand.
Call = Callable[[], Array]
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
            shape = (self.rows, self.n)
            weights = np.exp(8 * np.random.default_rng(0).standard_normal(shape, np.float32))
            return [weights / weights.sum(axis=1, keepdims=True)]
        a = halves(self.rows, self.k)
        return [a, halves(self.n, self.k)] if self.kind == "gemm-inline" else [a]

    def check(self, inputs: list[Array], result: Array) -> None:
        """A contender with the wrong answer gets no time."""
        last = inputs[0][-1].astype(np.float32)
        if self.kind == "probs":
            assert (last > last[result[-1]]).sum() < TOP_K
        elif self.kind == "hidden":
            logits = np.correlate(_values(self.n, self.k).astype(np.float32), last)
            assert (logits > logits[result[-1]] + 0.001).sum() < TOP_K
        else:
            expected = halves(64, self.k).astype(np.float32) @ last
            np.testing.assert_allclose(result[-1, :64], expected, rtol=0.01, atol=0.002)


def _values(rows: int, columns: int) -> Array:
    normal = np.random.default_rng(1).standard_normal(rows + columns - 1, np.float32)
    return (normal / math.sqrt(columns)).astype(np.float16)


def halves(rows: int, columns: int) -> Array:
    """Random f16 values. A gigabyte is slow to draw, so each row is the last one moved by one."""
    return np.lib.stride_tricks.sliding_window_view(_values(rows, columns), columns).copy()
