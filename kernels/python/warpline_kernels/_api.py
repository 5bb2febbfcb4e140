"""The public calls. They check types and shapes; the native module checks values."""

import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from warpline_kernels import _direct, _launch, _options
from warpline_kernels._compile import traced
from warpline_kernels._head import FLOATS, MAX_DIMENSION, Head, check_weights, parts_of
from warpline_kernels._options import Shape
from warpline_kernels._results import KeptSets, SampleResult, ScoreResult, TopResult

Numbers: TypeAlias = float | Tensor | Sequence[Any]
Lists: TypeAlias = Tensor | Sequence[Any] | Set[int]
LogitBias: TypeAlias = Mapping[int, float] | Sequence[Mapping[int, float] | None] | Tensor
LogprobsMode = Literal["raw", "processed"]

_MODES = {None: 0, "raw": 0, "processed": 1}
_NO_LISTS = (None,) * 7
_NO_NUMBERS = (None,) * 11


def sample(
    probs: Tensor | None = None,
    *,
    logits: Tensor | None = None,
    hidden: Tensor | None = None,
    head: Head | Tensor | None = None,
    top_k: Numbers | None = None,
    top_p: Numbers | None = None,
    min_p: Numbers | None = None,
    temperature: Numbers | None = None,
    seed: int | Tensor | None = None,
    row_seeds: Numbers | None = None,
    step: Numbers | None = None,
    allowed_tokens: Lists | None = None,
    allowed_ids: Lists | None = None,
    allowed_bitmask: Lists | None = None,
    logit_bias: LogitBias | None = None,
    prompt_tokens: Lists | None = None,
    output_tokens: Lists | None = None,
    repetition_penalty: Numbers | None = None,
    frequency_penalty: Numbers | None = None,
    presence_penalty: Numbers | None = None,
    logprobs: int | None = None,
    logprobs_mode: LogprobsMode | None = None,
    kept: int | None = None,
    first_row: int = 0,
) -> SampleResult:
    """Draws a token for each row of `probs`, of `logits`, or of the logits of `hidden` and `head`.

    Options from `top_k` to `presence_penalty` take one value, or one for each row, in host memory
    or on the input's GPU. None is off. In lists of ids, negative ones are padding. A bad row gives
    token -1, and the result's `status` says why.

    Args:
        seed: One for the call; needs `step`. Without it or `row_seeds`, PyTorch's generator for the
            device picks one.
        row_seeds: One for each row, so that a row draws alike in any batch; needs `step`.
        step: The position in the decode loop.
        allowed_tokens: The tokens that may be drawn, as a bool for each token.
        allowed_ids: The same, as a list of ids.
        allowed_bitmask: The same, as 32- or 64-bit words, low bit first.
        logit_bias: Values to add to logits: a dict by token id, or a float for each token.
        prompt_tokens: Ids that get the repetition penalty.
        output_tokens: Ids that get all three penalties.
        logprobs: Returns each token's log-probability, each row's entropy, and this many (0 to 32)
            of the likeliest tokens.
        logprobs_mode: "raw", the default, describes the input's own distribution. "processed"
            describes the one that is drawn from, after every option. Implies logprobs=0.
        kept: Returns how many tokens could be drawn, and up to this many (0 to 1,024) of them.
        first_row: The rows draw as if they began here in a larger batch.
    """
    if (
        None is hidden is head is allowed_tokens is allowed_ids is allowed_bitmask is logit_bias
        and None is prompt_tokens is output_tokens is logprobs is kept
        and logprobs_mode is None
        and None is repetition_penalty is frequency_penalty is presence_penalty
        and (probs is None or logits is None)
        and (seed is not None or row_seeds is not None)
        and not first_row
        and not is_compiling()
    ):
        rows, kind = (logits, _launch.LOGITS) if probs is None else (probs, _launch.PROBS)
        if drawn := _direct.draw(
            rows, kind, seed, row_seeds, step, top_k, top_p, min_p, temperature
        ):
            return drawn
    source, kind, parts = _input(probs, logits, hidden, head)
    if seed is None and row_seeds is None:
        seed = torch.randint(2**63 - 1, (), device=source.device)
        step = 0 if step is None else step
    numbers = [
        top_k,
        top_p,
        min_p,
        temperature,
        repetition_penalty,
        frequency_penalty,
        presence_penalty,
        seed,
        row_seeds,
        step,
        None,
    ]
    _options.numbers(numbers, source)
    if type(seed) is not int and isinstance(seeds := numbers[7], Tensor) and seeds.numel() != 1:
        raise ValueError("seed: expected one number; row_seeds takes one for each row")
    if logprobs is None and logprobs_mode is not None:
        logprobs = 0
    if logprobs is not None or kept is not None:
        _refuse_gradients("sample with logprobs", source, *parts)
    lists = (allowed_tokens, allowed_bitmask, allowed_ids, logit_bias, prompt_tokens, output_tokens)
    out = _rows(
        source, _launch.DRAW, logprobs, kept, kind, first_row, logprobs_mode, numbers, lists, parts
    )
    return SampleResult(out[1], out[0], seed, out[2], out[3], out[5], out[6], _kept_sets(out))


def score(
    tokens: Tensor | Sequence[Any],
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    hidden: Tensor | None = None,
    head: Head | Tensor | None = None,
    logprobs_mode: LogprobsMode | None = None,
    logprobs: int | None = None,
    kept: int | None = None,
    top_k: Numbers | None = None,
    top_p: Numbers | None = None,
    min_p: Numbers | None = None,
    temperature: Numbers | None = None,
    allowed_tokens: Lists | None = None,
    allowed_ids: Lists | None = None,
    allowed_bitmask: Lists | None = None,
    logit_bias: LogitBias | None = None,
    prompt_tokens: Lists | None = None,
    output_tokens: Lists | None = None,
    repetition_penalty: Numbers | None = None,
    frequency_penalty: Numbers | None = None,
    presence_penalty: Numbers | None = None,
) -> ScoreResult:
    """Gives the log-probability of one token for each row, and the row's entropy.

    With the same row and options, these are the very bits that `sample` reports for the token. The
    options are `sample`'s. They change the scores only with logprobs_mode="processed". There are no
    gradients, so a tensor that needs one is refused.

    Args:
        tokens: One id for each row, in the input's leading shape. A negative one is padding, and
            scores 0.
    """
    source, kind, parts = _input(probs, logits, hidden, head)
    floats = (top_p, min_p, temperature, repetition_penalty, frequency_penalty, presence_penalty)
    lists = (allowed_tokens, allowed_bitmask, allowed_ids, logit_bias, prompt_tokens, output_tokens)
    _refuse_gradients("score", source, logit_bias, *floats, *parts)
    has_options = any(option is not None for option in (top_k, *floats, *lists))
    if has_options and logprobs_mode is None and not is_compiling():
        warnings.warn(
            "score gives raw log-probabilities, which sampling options do not change. Pass "
            'logprobs_mode="processed" to make them count, or "raw" to silence this',
            stacklevel=2,
        )
    leading = source.shape[:-1]
    if isinstance(tokens, Tensor) and tokens.ndim > 1 and tokens.numel() != leading.numel():
        raise ValueError(f"tokens: got shape {list(tokens.shape)}; expected {list(leading)}")
    numbers = [top_k, *floats, None, None, None, tokens]
    _options.numbers(numbers, source)
    logprobs = 0 if logprobs is None else logprobs
    out = _rows(
        source, _launch.SCORE, logprobs, kept, kind, 0, logprobs_mode, numbers, lists, parts
    )
    return ScoreResult(out[2], out[3], out[0], out[5], out[6], _kept_sets(out))


def top(
    hidden: Tensor,
    head: Head | Tensor,
    n: int = 10,
    *,
    allowed_tokens: Lists | None = None,
    allowed_ids: Lists | None = None,
    allowed_bitmask: Lists | None = None,
) -> TopResult:
    """Lists the `n` largest logits of each row of `hidden`, with their ids. `n` is 1 to 1,024.

    With vectors as `head` and queries as `hidden`, this is exact search by inner product.
    """
    source, kind, parts = _input(None, None, hidden, head)
    _refuse_gradients("top", source, *parts)
    n = _options.integer("n", n)
    lists = (allowed_tokens, allowed_bitmask, allowed_ids, None, None, None)
    out = _rows(source, _launch.TOP, None, n, kind, 0, None, _NO_NUMBERS, lists, parts)
    return TopResult(out[7], out[8], out[0])


def gemm(a: Tensor, b: Head | Tensor, *, result_dtype: torch.dtype | None = None) -> Tensor:
    """Returns `a @ b.T`. A row's bits do not depend on the other rows, or on how many there are.

    There are no gradients, so a tensor that needs one is refused.

    Args:
        a: [..., K], which gives [..., N]. float32 is first rounded to the type of `b`.
        b: [N, K] of float16 or bfloat16, or a Head, which gives its logits.
        result_dtype: float32, or the type of `b`, which is the default.
    """
    if result_dtype is None and not is_compiling() and (direct := _direct.gemm(a, b)) is not None:
        return direct
    if isinstance(b, Head):
        weight, _screen, *rest = b.parts()
    else:
        check_weights("b", b)
        weight, rest = b, []
    _check_product("a", a, "b", weight)
    _refuse_gradients("gemm", a, weight, *rest)
    is_f32 = result_dtype is torch.float32
    if result_dtype is not None and not is_f32 and result_dtype is not weight.dtype:
        raise TypeError(f"result_dtype: got {result_dtype}; expected {weight.dtype} or float32")
    if is_compiling():
        c: Tensor = traced("gemm", a, is_f32, weight, *rest)[0]
        return c
    return _launch.gemm(a, is_f32, weight, *rest)[0]


def _check_rows(name: str, rows: Any) -> None:
    if not isinstance(rows, Tensor):
        raise TypeError(f"{name}: got {type(rows).__name__}; expected a tensor")
    if rows.dtype not in FLOATS:
        raise TypeError(f"{name}: dtype is {rows.dtype}; expected float32, float16 or bfloat16")
    if rows.ndim == 0:
        raise ValueError(f"{name}: got one number; expected a row, or rows")


def _check_product(name: str, rows: Tensor, weight_name: str, weight: Tensor) -> None:
    _check_rows(name, rows)
    if rows.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{name} is {list(rows.shape)} but {weight_name} is {list(weight.shape)}; "
            f"{weight_name} must be [N, {rows.shape[-1]}], since it is transposed in the product"
        )
    if rows.dtype is not weight.dtype and rows.dtype is not torch.float32:
        raise TypeError(
            f"{name} is {rows.dtype} but {weight_name} is {weight.dtype}; give {name} as "
            f"{weight.dtype} or float32"
        )
    if rows.device != weight.device:
        raise ValueError(f"{name} is on {rows.device} but {weight_name} is on {weight.device}")


def _refuse_gradients(operation: str, *values: Any) -> None:
    if not torch.is_grad_enabled():
        return
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(
                f"{operation} has no gradients, but a tensor given to it needs one; detach that "
                "tensor, or call this under torch.no_grad()"
            )


def _input(probs: Any, logits: Any, hidden: Any, head: Any) -> tuple[Tensor, int, tuple[Any, ...]]:
    """The rows, their kind, and the parts of the head if there is one."""
    if (probs is None) + (logits is None) + (hidden is None) != 2:
        raise TypeError("input: give exactly one of probs, logits and hidden")
    if (hidden is None) != (head is None):
        raise TypeError("head: goes with hidden, and with no other input")
    parts: tuple[Any, ...]
    if hidden is None:
        name, source = ("logits", logits) if probs is None else ("probs", probs)
        _check_rows(name, source)
        parts, vocabulary = (), source.shape[-1]
    else:
        name, source, parts = "head", hidden, parts_of("head", head)
        _check_product("hidden", hidden, name, parts[0])
        vocabulary = parts[0].shape[0]
    if not 0 < vocabulary <= MAX_DIMENSION:
        raise ValueError(f"{name}: has {vocabulary} tokens; expected 1 to {MAX_DIMENSION}")
    return source, _launch.LOGITS if probs is None else _launch.PROBS, parts


def _lists(given: tuple[Any, ...], source: Tensor, vocabulary: int) -> tuple[Any, ...]:
    """The options that are lists, in the order of ListOptions in native/call.h."""
    bools, words, allowed, bias, prompt, output = given
    if (bools is None) + (words is None) + (allowed is None) < 2:
        raise TypeError("give only one of allowed_tokens, allowed_ids and allowed_bitmask")
    leading: Shape = source.shape[:-1]

    def ids(name: str, value: Any) -> tuple[Tensor | None, Tensor | None]:
        return (None, None) if value is None else _options.id_lists(name, value, source, leading)

    name, mask = ("allowed_tokens", bools) if words is None else ("allowed_bitmask", words)
    return (
        None if mask is None else _options.mask(name, mask, source, leading, vocabulary),
        *ids("allowed_ids", allowed),
        *((None, None) if bias is None else _options.biases(bias, source, leading, vocabulary)),
        ids("prompt_tokens", prompt)[0],
        ids("output_tokens", output)[0],
    )


def _size(name: str, value: Any) -> int:
    """The native module checks its range, as a 32-bit integer."""
    return max(min(_options.integer(name, value), 2**31 - 1), -(2**31))


def _rows(
    source: Tensor,
    task: int,
    logprobs: Any,
    list_size: Any,
    kind: int,
    first_row: Any,
    mode: Any,
    numbers: Sequence[Any],
    lists: tuple[Any, ...],
    head: tuple[Any, ...],
) -> list[Any]:
    """Converts all but `numbers`, which are ready, and runs the call."""
    if mode not in _MODES:
        raise ValueError(f'logprobs_mode: got {mode!r:.80}; expected "raw" or "processed"')
    for value in lists:
        if value is not None:
            lists = _lists(lists, source, head[0].shape[0] if head else source.shape[-1])
            break
    else:
        lists = _NO_LISTS
    args = (
        source,
        task,
        None if logprobs is None else _size("logprobs", logprobs),
        None if list_size is None else _size("kept", list_size),
        kind,
        _options.bits("first_row", first_row, signed=False) if first_row else 0,
        _MODES[mode],
        *numbers,
        *lists,
        *head,
    )
    return traced("rows", *args) if is_compiling() else _launch.rows(*args)


def _kept_sets(outputs: list[Any]) -> KeptSets | None:
    return None if outputs[4] is None else KeptSets(outputs[4], outputs[7], outputs[8])
