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
# How many of the arguments of `rows` lie between `source` and a head's parts.
_BEFORE_HEAD = 24
# The native module refuses larger sizes, but only once the outputs have been made.
_MAX_LIST = 1024


def row_outputs(
    source: Tensor, task: int, logprobs: int | None, list_size: int | None, *_: Any
) -> list[Tensor | None]:
    """Status, tokens, log-probabilities, entropy, kept counts, and two pairs of ids and values."""
    *shape, _columns = source.shape
    new, like = source.new_empty, torch.empty_like
    # PyTorch reads separate sizes sooner than a list of them.
    status = new(*shape, dtype=torch.int32) if shape else new((), dtype=torch.int32)
    tokens = like(status, dtype=torch.int64) if task == DRAW else None
    outputs = [status, tokens, None, None, None, None, None, None, None]
    if logprobs is None and list_size is None:
        return outputs
    if logprobs is not None:
        outputs[2:4] = like(status, dtype=torch.float32), like(status, dtype=torch.float32)
    if list_size is not None and task != TOP:
        outputs[4] = like(status, dtype=torch.int64)
    for at, places in ((5, logprobs or None), (7, list_size)):
        if places is not None:
            size = (*shape, min(max(places, 0), _MAX_LIST))
            outputs[at : at + 2] = new(*size, dtype=torch.int64), new(*size, dtype=torch.float32)
    return outputs


def _matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return tensor.unsqueeze(0) if tensor.ndim == 1 else tensor.flatten(0, -2)


def _operand(tensor: Tensor, weight: Tensor) -> Tensor:
    if tensor.dtype is not weight.dtype:
        tensor = tensor.to(weight.dtype)
    return dense(_matrix(tensor))


def rows(source: Tensor, *args: Any) -> list[Tensor | None]:
    """After `source` come the task, `logprobs`, the size of lists, other settings, and options."""
    outputs = row_outputs(source, args[0], args[1], args[2])
    if len(args) > _BEFORE_HEAD:
        head = args[_BEFORE_HEAD:]
        matrix = _operand(source, head[0])
        _native.call("rows", matrix, *args[:_BEFORE_HEAD], *outputs, *native_head(*head))
        return outputs
    matrix = source if source.ndim == 2 else _matrix(source)
    if not matrix.is_contiguous() and (matrix.stride(1) != 1 or matrix.stride(0) < matrix.shape[1]):
        matrix = matrix.contiguous()
    _native.call("rows", matrix, *args, *outputs)
    return outputs


def gemm_outputs(a: Tensor, is_f32: bool, weight: Tensor, *_: Any) -> list[Tensor]:
    dtype = torch.float32 if is_f32 else weight.dtype
    *shape, _columns = a.shape
    return [torch.empty(*shape, weight.shape[0], dtype=dtype, device=a.device)]


def gemm(a: Tensor, is_f32: bool, weight: Tensor, *rest: Any) -> list[Tensor]:
    """`rest` is a head's parts after its screen, or nothing for a bare matrix."""
    outputs = gemm_outputs(a, is_f32, weight)
    b = native_head(weight, None, *rest) if rest else (dense(weight),)
    if not _native.call("gemm", _operand(a, weight), outputs[0], *b):
        raise ValueError("gemm: the kernels cannot read these operands")
    return outputs
