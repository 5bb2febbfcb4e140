"""The kernels' argument structs, and the library through which the benchmarks call them."""

import ctypes
import os
from ctypes import c_bool, c_float, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

F32, F16, BF16 = 1, 2, 3
DRAW, SCORE, TOP = 0, 1, 2
PROCESSED = 1
RESULT_WORDS = 5


def struct(**fields: Any) -> type[ctypes.Structure]:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


RowParams = struct(
    **dict.fromkeys(["seed", "step", "row_key"], c_uint64),
    top_k=c_int32,
    top_p=c_float,
    min_p=c_float,
    top_logprobs=c_int32,
    **dict.fromkeys(["temperature", "repetition", "frequency", "presence"], c_float),
    **dict.fromkeys(["first_edit", "edit_count", "first_mask_word"], c_int32),
    **dict.fromkeys(["task", "token", "mode", "list_size", "first_listed"], c_int32),
)
HeadTransform = struct(bias=c_void_p, scale=c_float, cap=c_float)
NO_HEAD = HeadTransform(scale=1)
SampleArgs = struct(
    logits=c_int32,
    dtype=c_int32,
    input=c_void_p,
    rows=c_int64,
    vocabulary=c_int32,
    row_stride=c_int64,
    **dict.fromkeys(["params", "host_params", "edits", "masks", "results", "top"], c_void_p),
    top_stride=c_int32,
    lists=c_void_p,
    head=HeadTransform,
    only_if=c_void_p,
)
LogitsArgs = struct(
    head=HeadTransform,
    sums=c_void_p,
    sums_stride=c_int64,
    result=c_int32,
    logits=c_void_p,
    **dict.fromkeys(["logits_stride", "rows", "columns"], c_int64),
)
GemmArgs = struct(
    operand=c_int32,
    result=c_int32,
    **dict.fromkeys(["a", "b", "c"], c_void_p),
    **dict.fromkeys(["m", "n", "k", "c_stride", "row_capacity"], c_int64),
    one_off=c_bool,
)


def row_params(rows: int, options: dict[str, float]) -> npt.NDArray[Any]:
    """The same options for every row, and a different random number for each."""
    params: npt.NDArray[Any] = np.zeros(rows, RowParams)
    params["row_key"] = np.arange(rows)
    unset = {"top_p": 1, "top_logprobs": -1, "temperature": 1, "repetition": 1}
    for name, value in {**unset, "first_mask_word": -1, "list_size": -1, **options}.items():
        params[name] = value
    return params


def load() -> ctypes.CDLL:
    folder = Path(os.environ.get("WARPLINE_BIN", "build/bin"))
    return ctypes.CDLL(str(folder / "libwarpline_sampling_bench.so"))
