"""Shows a call to torch.compile as one custom operator, which it then leaves as it is.

An option may be a number in one call and a tensor in the next, but an operator's arguments have
fixed types. So they travel in one list for each type, with a letter for each that says which.
Eager calls skip all this, since dispatching an operator takes longer than the kernels do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpline_kernels import _launch

# By name: the function, and the one that only makes its outputs.
_FUNCTIONS: dict[str, Any] = {
    "rows": (_launch.rows, _launch.row_outputs),
    "gemm": (_launch.gemm, _launch.gemm_outputs),
}


def _apply(function: Any, letters: str, tensors: Any, integers: Any, floats: Any) -> list[Tensor]:
    lists = {"t": iter(tensors), "i": iter(integers), "f": iter(floats)}
    constants = {"-": None, "0": False, "1": True}
    args = [next(lists[letter]) if letter in lists else constants[letter] for letter in letters]
    return [output for output in function(*args) if output is not None]


def _run(
    name: str,
    letters: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
) -> list[Tensor]:
    return _apply(_FUNCTIONS[name][0], letters, tensors, integers, floats)


def _outputs_only(name: str, letters: str, *lists: Any) -> list[Tensor]:
    return _apply(_FUNCTIONS[name][1], letters, *lists)


_operator = torch.library.custom_op("warpline::call", _run, mutates_args=())
_operator.register_fake(_outputs_only)


def traced(name: str, *args: Any) -> list[Any]:
    """Stands for the function of _launch with this name, while torch.compile traces."""
    letters, tensors, integers, floats = "", [], [], []
    for value in args:
        if isinstance(value, Tensor):
            letters += "t"
            tensors.append(value.detach())
        elif value is None or isinstance(value, bool):
            letters += "-" if value is None else "1" if value else "0"
        elif isinstance(value, float):
            letters += "f"
            floats.append(value)
        else:
            letters += "i"
            integers.append(value)
    results = iter(_operator(name, letters, tensors, integers, floats))
    # These only show which outputs there are. The compiler drops them, since nothing reads them.
    places = _FUNCTIONS[name][1](*args)
    return [None if place is None else next(results) for place in places]
