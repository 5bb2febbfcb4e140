"""Turns the forms that callers give sampling options in into values of the requests' fields.

Except where a function takes a `name`, it raises Python's own errors, which its caller names.
"""

import functools
import math
import operator
import random
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from warpline._arrays import BFLOAT16, Array, as_array
from warpline._errors import InvalidArgumentError
from warpline._fork import watch_forks
from warpline._wire import SMALL_NUMBERS, delimited, pack_small
from warpline.v1 import warpline_pb2 as pb

PerRow = ArrayLike | Sequence[Any]
LogitBias = Mapping[int, float] | Sequence[Mapping[int, float] | None] | ArrayLike
LogprobsMode = Literal["raw", "processed"]

_MODES = {"raw": pb.LOGPROBS_MODE_RAW, "processed": pb.LOGPROBS_MODE_PROCESSED}
# The options that are a number for each row, with the number that has no effect.
_NO_EFFECT = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "temperature": 1.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
# For each option, the types that stand for one number for all rows, and that protobuf can check.
ONE_NUMBER: dict[str, tuple[type, ...]] = dict.fromkeys(_NO_EFFECT, (int, float))
ONE_NUMBER |= {"top_k": (int,), "step": (int,)}
LIST_OPTIONS = ("allowed_ids", "logit_bias", "prompt_tokens", "output_tokens")
_HasIds = pb.TokenList | pb.AllowedIds | pb.LogitBias
_NUMBERS = (int, float)
# From this length, NumPy encodes a list of ids sooner than protobuf takes them one by one.
_LONG_LIST = 128


class _Seeds(random.Random):
    """Asking the system for each seed is slow, and the program may have seeded `random` itself."""

    def forked(self) -> None:
        self.seed()


watch_forks(_seeds := _Seeds())
fresh_seed = functools.partial(_seeds.getrandbits, 64)


def plain(value: Any) -> Any:
    """Arrays and tensors as Python lists and numbers, which keep all 64 bits of a seed."""
    if type(value) in _NUMBERS:
        return value
    if isinstance(value, str | bytes):
        raise TypeError(f"got {value!r}; expected numbers")
    return value.tolist() if hasattr(value, "tolist") else value


def _is_list(value: Any) -> bool:
    return type(value) not in _NUMBERS and isinstance(value, Sequence)


def _is_host_array(value: Any) -> bool:
    """Options may also be tensors on a GPU, which only `plain` can read."""
    return type(value) is np.ndarray or getattr(value, "is_cpu", False)


def integer(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value := plain(value), bool):
        raise TypeError(f"got {value}; expected an integer")
    return operator.index(value)


def unsigned(value: Any) -> int:
    if not 0 <= (number := integer(value)) < 2**64:
        raise ValueError(f"got {number}; expected 0 to 2^64 - 1")
    return number


def seed_bits(value: Any) -> int:
    """A negative seed stands for its 64 bits."""
    if type(value) is not int and _is_list(value := plain(value)):
        raise TypeError("expected one number; row_seeds takes one for each row")
    if not -(2**63) <= (number := integer(value)) < 2**64:
        raise ValueError(f"{number} does not fit in 64 bits")
    return number % 2**64


def check_first_row(value: Any, rows: int) -> int:
    if value is None:
        return 0
    try:
        first = unsigned(value)
        if first + rows > 2**64:
            raise ValueError(f"{first} plus {rows} rows does not fit in 64 bits")
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"first_row: {error}") from None
    return first


def list_size(value: Any) -> int:
    """The server checks its range."""
    if value is None or isinstance(value, bool):
        raise TypeError(f"got {value}; expected an integer, the number of entries for each row")
    return integer(value)


def logprobs_mode(value: Any) -> pb.LogprobsMode:
    if not isinstance(value, str) or value not in _MODES:
        raise ValueError(f'got {value!r:.80}; expected "raw" or "processed"')
    return _MODES[value]


def scored_tokens(value: Any, leading: tuple[int, ...]) -> Array:
    """`score`'s tokens as a vector. Their shape is `leading`, with or without a 1 after it."""
    tokens = as_array("tokens", value)
    if tokens.size and tokens.dtype.kind not in "iu":
        got = "None" if value is None else tokens.dtype
        raise TypeError(f"got {got}; expected integers, with a negative one for padding")
    if tokens.shape not in (leading, (*leading, 1)) and (tokens.shape, leading) != ((), (1,)):
        raise ValueError(
            f"got shape {list(tokens.shape)}; expected {list(leading or (1,))}, one for each row"
        )
    if tokens.dtype.kind == "u" and tokens.max(initial=0) >= 2**63:
        raise ValueError(f"{tokens.max()} is not a token's id")
    return tokens.reshape(-1)


def flatten(name: str, value: Any, leading: tuple[int, ...]) -> Any:
    """Lays an array that has the input's leading dimensions out by row, repeating any of size 1.

    Any other value comes back as it is.
    """
    is_number = name in _NO_EFFECT
    if hasattr(value, "ndim"):
        array = as_array(name, value)
    elif is_number and _is_list(value):
        array = np.array(value, object)
    else:
        return value
    if array.ndim != len(leading) + (not is_number):
        return value
    given, entry = array.shape[: len(leading)], array.shape[len(leading) :]
    if any(size not in (1, wanted) for size, wanted in zip(given, leading, strict=True)):
        raise ValueError(
            f"got shape {list(array.shape)}; expected it to begin with {list(leading)}, "
            "or with a 1 in place of any of those"
        )
    if math.prod(given) == 1:
        return array.reshape(1, *entry)
    return np.broadcast_to(array, leading + entry).reshape(math.prod(leading), *entry)


def ready_numbers(name: str, value: Any) -> Array | None:
    """An array with a number for each of several rows, if its type shows that all can be sent.

    It saves looking at each one. For None, use `by_row`.
    """
    if name in LIST_OPTIONS or not _is_host_array(value) or value.ndim != 1 or len(value) < 2:
        return None
    numbers = as_array(name, value)
    kind = "f" if numbers.dtype == BFLOAT16 else numbers.dtype.kind
    if name == "row_seeds":
        return numbers.astype(np.uint64) if kind in "iu" else None
    if name == "step":
        return numbers if kind in "iu" and numbers.min() >= 0 else None
    return numbers if kind in ("i" if name == "top_k" else "if") else None


def numbers_by_row(value: Any) -> list[Any]:
    """One number, [B] or [B, 1], as a list. A row may be None."""
    if not _is_list(value := plain(value)):
        return [value]
    rows = map(plain, value)
    return [plain(row[0]) if _is_list(row) and len(row) == 1 else row for row in rows]


def by_row(name: str, value: Any) -> list[Any]:
    """The option's one value, or its value for each row. A row may be None."""
    if name == "logit_bias":
        return _biases_by_row(value)
    return _ids_by_row(value) if name in LIST_OPTIONS else numbers_by_row(value)


def entries(name: str, rows: list[Any]) -> list[Any]:
    """What `by_row` gave, as the entries of the repeated field `name`, if those are numbers."""
    if name == "row_seeds":
        return [fresh_seed() if row is None else seed_bits(row) for row in rows]
    if name == "step":
        return [0 if row is None else unsigned(row) for row in rows]
    convert = integer if name == "top_k" else plain
    return [_NO_EFFECT[name] if row is None else convert(row) for row in rows]


def list_entries(name: str, rows: list[Any]) -> list[bytes]:
    """As `entries`, for LIST_OPTIONS. Each is a serialized message, which is cheap to pass on."""
    if name == "logit_bias":
        return [_bias_entry(row) for row in rows]
    if name == "allowed_ids":
        everything = pb.AllowedIds(all=True).SerializeToString()
        return [everything if row is None else _id_entry(pb.AllowedIds, row) for row in rows]
    return [b"" if row is None else _id_entry(pb.TokenList, row) for row in rows]


def _id_entry(kind: type[_HasIds], ids: Sequence[int] | Array) -> bytes:
    """A message of `kind` with these `tokens`, none of which is negative."""
    if len(ids) >= _LONG_LIST and (array := np.asarray(ids)).max() < SMALL_NUMBERS:
        return b"".join(delimited(kind, "tokens", [pack_small(array)]))
    return kind(tokens=plain(ids)).SerializeToString()


def _bias_entry(row: Any) -> bytes:
    if row is None:
        return b""
    if isinstance(row, Mapping):
        return pb.LogitBias(tokens=row.keys(), values=row.values()).SerializeToString()
    ids = np.flatnonzero(row)
    with np.errstate(over="ignore"):  # Protobuf too would make such a value infinite.
        values = row[ids].astype("<f4").tobytes()
    return b"".join([_id_entry(pb.LogitBias, ids), *delimited(pb.LogitBias, "values", [values])])


def _long_ids(value: Any) -> Array | None:
    """`value` as an array, if it is one already and its rows are long lists of integers."""
    if _is_host_array(value) and value.ndim in (1, 2) and value.shape[-1] >= _LONG_LIST:
        array = as_array("ids", value)
        return array if array.dtype.kind in "iu" else None
    return None


def _ids_by_row(value: Any) -> list[Any]:
    """One list of ids, or one for each row, without their padding. A row may be None."""
    if (array := _long_ids(value)) is not None:
        rows = np.atleast_2d(array)
        return list(rows) if rows.min(initial=0) >= 0 else [row[row >= 0] for row in rows]
    value = plain(value)
    if not isinstance(value, Sequence | Set):
        value = [value]
    first = plain(next(iter(value), 0))
    is_one_list = first is not None and not isinstance(first, Sequence | Set)
    return [None if row is None else _ids(row) for row in ([value] if is_one_list else value)]


def _ids(row: Any) -> Sequence[int] | Array:
    if (array := _long_ids(row)) is not None and array.ndim == 1:
        return array[array >= 0]
    if not isinstance(row := plain(row), Sequence | Set):
        raise TypeError(f"got {row!r} for a row; expected a list of ids or None")
    ids = list(row)
    if not set(map(type, ids)) <= {int}:
        ids = [integer(token) for token in ids]
    return ids if min(ids, default=0) >= 0 else [token for token in ids if token >= 0]


def _biases_by_row(value: Any) -> list[Any]:
    """A dict, one for each row, or an array with a value for each token. A row may be None."""
    if isinstance(value, Mapping):
        return [value]
    if isinstance(value, Sequence) or getattr(value, "dtype", None) == np.object_:
        if not all(isinstance(row, Mapping | None) for row in value):
            raise TypeError("expected a dict from id to value, one for each row, or an array")
        return list(value)
    dense = np.atleast_2d(as_array("logit_bias", value))
    if dense.ndim != 2 or dense.dtype.kind in "biu":
        raise ValueError(f"got {dense.dtype} {list(dense.shape)}; expected a float for each token")
    return list(dense)
