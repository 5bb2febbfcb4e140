"""Makes a call's outputs and runs it. Everything that needs a tensor's address or strides is here.

Each function takes only tensors, numbers and None, so that torch.compile can treat it as one step.
The order of the native module's arguments is that of native/module.cc.
"""

from typing import Any

import torch
from torch import Tensor

from warpline_kernels import _native
from warpline_kernels._head import dense, native_head

DRAW, SCORE, TOP = range(3)
PROBS, LOGITS = range(2)
# How many of the arguments of `rows` after `list_size` are options. The rest are a head's parts.
_OPTIONS = 18
# The native module refuses larger sizes, but only once the outputs have been made.
_MAX_LIST = 1024


def row_outputs(
    source: Tensor, task: int, logprobs: int | None, list_size: int | None, *_: Any
) -> list[Tensor | None]:
    """Status, tokens, log-probabilities, entropy, kept counts, and two pairs of ids and values."""
    *shape, _columns = source.shape
    new, like = source.new_empty, torch.empty_like
    outputs: list[Tensor | None] = [None] * 9
    outputs[0] = status = new(shape, dtype=torch.int32)
    if task == DRAW:
        outputs[1] = like(status, dtype=torch.int64)
    if logprobs is not None:
        outputs[2:4] = like(status, dtype=torch.float32), like(status, dtype=torch.float32)
    if list_size is not None and task != TOP:
        outputs[4] = like(status, dtype=torch.int64)
    for at, places in ((5, logprobs or None), (7, list_size)):
        if places is not None:
            size = (*shape, min(max(places, 0), _MAX_LIST))
            outputs[at : at + 2] = new(size, dtype=torch.int64), new(size, dtype=torch.float32)
    return outputs


def _matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return tensor.unsqueeze(0) if tensor.ndim == 1 else tensor.flatten(0, -2)


def _operand(tensor: Tensor, weight: Tensor) -> Tensor:
    if tensor.dtype is not weight.dtype:
        tensor = tensor.to(weight.dtype)
    return dense(tensor if tensor.ndim == 2 else _matrix(tensor))


def rows(
    source: Tensor,
    task: int,
    logprobs: int | None,
    list_size: int | None,
    kind: int,
    first_row: int,
    mode: int,
    *rest: Any,
) -> list[Tensor | None]:
    outputs = row_outputs(source, task, logprobs, list_size)
    head = rest[_OPTIONS:]
    if head:
        matrix, head, rest = _operand(source, head[0]), native_head(*head), rest[:_OPTIONS]
    else:
        matrix = _matrix(source)
        row_stride, column_stride = matrix.stride()
        if column_stride != 1 or row_stride < matrix.shape[1]:
            matrix = matrix.contiguous()
    _native.call(
        "rows", matrix, task, kind, first_row, mode, logprobs, list_size, *rest, *outputs, *head
    )
    return outputs


def gemm_outputs(a: Tensor, is_f32: bool, weight: Tensor, *_: Any) -> list[Tensor]:
    dtype = torch.float32 if is_f32 else weight.dtype
    *shape, _columns = a.shape
    return [torch.empty(*shape, weight.shape[0], dtype=dtype, device=a.device)]


def gemm(a: Tensor, is_f32: bool, weight: Tensor, *rest: Any) -> list[Tensor]:
    """`rest` is a head's parts after its screen, or nothing for a bare matrix."""
    outputs = gemm_outputs(a, is_f32, weight)
    b = native_head(weight, None, *rest) if rest else (dense(weight),)
    _native.call("gemm", _operand(a, weight), outputs[0], *b)
    return outputs
