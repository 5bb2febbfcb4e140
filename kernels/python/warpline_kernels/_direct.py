"""The commonest calls, passed to the native module before anything has been checked.

A small call waits for the host, and checking a tensor takes far longer in Python than in C++. Each
function here returns None if an argument is wrong or must be converted. The caller then takes the
general path, which does that or names the fault.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from warpline_kernels import _native
from warpline_kernels._results import SampleResult

_INTEGERS = (type(None), int, Tensor)
_FLOATS = (type(None), float)
# The types that `draw` passes on, for its options in order.
_DRAW_FORMS = frozenset(itertools.product(*[_INTEGERS] * 4, *[_FLOATS] * 3))


def draw(
    rows: Any,
    kind: int,
    seed: Any,
    row_seeds: Any,
    step: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    temperature: Any,
) -> SampleResult | None:
    form = (
        type(seed),
        type(row_seeds),
        type(step),
        type(top_k),
        type(top_p),
        type(min_p),
        type(temperature),
    )
    if form not in _DRAW_FORMS or not isinstance(rows, Tensor) or len(shape := rows.shape) < 2:
        return None
    # PyTorch reads separate sizes sooner than a tuple of them.
    if len(shape) == 2:
        status = rows.new_empty(shape[0], dtype=torch.int32)
    else:
        status = rows.new_empty(*shape[:-1], dtype=torch.int32)
    tokens = torch.empty_like(status, dtype=torch.int64)
    if not _native.call(
        "draw", rows, seed, row_seeds, step, top_k, top_p, min_p, temperature, kind, status, tokens
    ):
        return None
    return SampleResult(tokens, status, seed, None, None, None, None, None)


def gemm(a: Any, b: Any) -> Tensor | None:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return None
    if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
        return None
    rows, weight = a.shape, b.shape
    if len(weight) != 2:
        return None
    c = a.new_empty(rows[0], weight[0]) if len(rows) == 2 else a.new_empty(*rows[:-1], weight[0])
    return c if _native.call("gemm", a, c, b) else None
