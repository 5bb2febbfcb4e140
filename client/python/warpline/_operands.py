"""Checks the inputs and weights that callers give an operation, and runs the row operations."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from warpline._arrays import BFLOAT16, Rows, as_matrix, gradients_are_on, wants_gradient
from warpline._call import Call
from warpline._dispatch import dispatch
from warpline._errors import InvalidArgumentError
from warpline._row_job import RowJob, RowKind
from warpline._weights import Source, Weights
from warpline.v1 import warpline_pb2 as pb

_INPUTS = ("probs", "logits", "hidden")
_REQUIRED = {"score": "tokens", "top": "n"}
# The options that make `sample` return numbers which a caller might take to have gradients.
_REPORTS = frozenset({"logprobs", "logprobs_mode", "kept"})
# The options that change a distribution, and so change a score only in processed mode.
_SHAPING = frozenset({"top_k", "top_p", "min_p", "temperature", "logit_bias"})
_SHAPING |= {"allowed_tokens", "allowed_ids", "allowed_bitmask"}
_SHAPING |= {"repetition_penalty", "frequency_penalty", "presence_penalty"}


def name_of(argument: str, weights: str | Weights) -> str:
    name = weights.id if isinstance(weights, Weights) else weights
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidArgumentError(f"{argument}: got {name!r:.80}; expected an id or a name")
    return name


def right_operand(
    name: str, value: str | Weights | ArrayLike, left: Rows
) -> str | Weights | Source:
    # No name has a slash.
    if "/" in value if isinstance(value, str) else isinstance(value, os.PathLike):
        raise InvalidArgumentError(
            f"{name}: {value!s:.200} is a path; upload it with put(), and pass the handle"
        )
    if isinstance(value, str):
        return name_of(name, value)
    if isinstance(value, Weights):
        return value
    f32_as = pb.D_TYPE_BF16 if left.dtype == BFLOAT16 else pb.D_TYPE_F16
    return Source(as_matrix(name, value, operand=True), f32_as)


def refuse_gradients(result: str, inputs: Mapping[str, Any]) -> None:
    """Raises if autograd expects a gradient to flow from `result` back to one of `inputs`."""
    if not gradients_are_on():
        return
    for name, value in inputs.items():
        was_put_so = isinstance(value, Weights) and value._wants_gradient
        if was_put_so or wants_gradient(value):
            raise InvalidArgumentError(
                f"{name}: {'the tensor that was put' if was_put_so else 'the tensor'} requires "
                f"grad, but no gradient flows back through {result}; detach() it, or call under "
                "torch.no_grad()"
            )


async def run_rows(kind: RowKind, call: Call, arguments: dict[str, Any]) -> Any:
    """Runs `sample`, `score` or `top`, given the method's `locals()`."""
    options = {name: value for name, value in arguments.items() if value is not None}
    for name in ("self", "timeout", "call"):
        options.pop(name, None)
    if options.get("skip_bad_rows") is False:
        del options["skip_bad_rows"]
    if required := _REQUIRED.get(kind):
        options[required] = arguments[required]  # So that None is refused, and not "off".

    given = [name for name in _INPUTS if name in options]
    if len(given) != 1 and kind != "top":
        raise InvalidArgumentError(f"{kind}: give exactly one of probs, logits and hidden")
    if not given or (given == ["hidden"]) != ("weights" in options):
        ending = "" if kind == "top" else ", or neither"
        raise InvalidArgumentError(f"{kind}: give both hidden and weights{ending}")
    field = given[0]
    value, weights = options.pop(field), options.pop("weights", None)
    if kind != "sample" or not _REPORTS.isdisjoint(options):
        result = "logprobs" if kind == "sample" else kind
        refuse_gradients(result, {field: value, "weights": weights})

    # [batch, seq, V] given to `sample` is nearly always a forgotten [:, -1].
    rows = Rows(field, value, operand=field == "hidden", any_rank=kind != "sample")
    head = None if weights is None else right_operand("weights", weights, rows)
    job = RowJob(kind, field, rows, options, call.pool)
    await dispatch(call, job, head)
    if kind == "score" and "logprobs_mode" not in options and not _SHAPING.isdisjoint(options):
        warnings.warn(
            "score gave raw log-probabilities, which sampling options do not change. Pass "
            'logprobs_mode="processed" to make them count, or "raw" to silence this',
            stacklevel=1,
        )
    return job.gathered.result(weights_are_resident=isinstance(head, str | Weights))
