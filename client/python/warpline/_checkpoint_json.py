"""What a checkpoint's two JSON files say. The twin of tensor/file/checkpoint_json.h.

Errors do not repeat the file's path.
"""

import functools
import json
import math
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from warpline._errors import InvalidArgumentError
from warpline._tensor_file import LFS_POINTER, LFS_START, file_size, printable

_MAX_JSON_BYTES = 64 << 20
_MAX_JSON_VALUES = 1_000_000  # A parsed value takes far more memory than its text.
_SMALLEST_F32 = 2.0**-126

_Object = dict[str, Any]


@dataclass(frozen=True)
class HeadConfig:
    """The head that config.json describes, with the defaults of its model type filled in."""

    # The names under which each module may be stored. Its matrix is NAME.weight.
    heads: list[str]
    embeddings: list[str]

    tied: bool  # Whether the embedding stands in for a head that is not stored.
    has_bias: bool
    rows: int
    columns: int
    scale: float | None
    soft_cap: float | None


def cannot_find_head(cause: str) -> InvalidArgumentError:
    """The error for a head that only the user can describe."""
    return InvalidArgumentError(
        f"{cause}. To describe the head yourself, name its matrix as PATH:TENSOR and give "
        "bias=, scale= and soft_cap= as needed"
    )


def read_json_text(path: str) -> bytes:
    try:
        if (size := file_size(path)) > _MAX_JSON_BYTES:
            raise InvalidArgumentError(f"has {size} bytes; the limit for JSON is {_MAX_JSON_BYTES}")
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot open: {error.strerror}") from None


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise OverflowError
    return number


def _parse_object(text: bytes) -> _Object:
    if text.startswith(LFS_START):
        raise InvalidArgumentError(LFS_POINTER)
    if sum(map(text.count, b",[{")) > _MAX_JSON_VALUES:
        raise InvalidArgumentError(f"has too many JSON values; the limit is {_MAX_JSON_VALUES}")
    try:
        value = json.loads(text.decode("utf-8-sig"), parse_float=_finite)
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise InvalidArgumentError(f"is not valid JSON in UTF-8, at line {line}") from None
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"is not valid JSON in UTF-8, at line {error.lineno}") from None
    except (OverflowError, ValueError):
        raise InvalidArgumentError("has a number that does not fit f64") from None
    except RecursionError:
        raise InvalidArgumentError("has JSON that is nested too deeply") from None
    if not isinstance(value, dict):
        raise InvalidArgumentError("is not a JSON object")
    return value


def _is_set(value: object) -> bool:
    return value not in (None, [], {})


@functools.cache
def families() -> dict[str, _Object]:
    """The table's entry for each model type, with every field present."""
    table = json.loads((resources.files("warpline") / "_model_families.json").read_bytes())
    return {name: table["usual"] | own for name, own in table["families"].items()}


def _check_model_class(config: _Object, expected: str) -> None:
    """Checks that the family's own language model is what reads these weights.

    `auto_map` is no objection: transformers has this class built in, and runs a folder's own code
    only when asked to.
    """
    classes = config.get("architectures")
    if not (classes and isinstance(classes, list) and all(isinstance(c, str) for c in classes)):
        raise cannot_find_head(
            f"architectures does not name the model's class; expected {expected}"
        )
    for name in classes:
        if name != expected:
            raise cannot_find_head(
                f"architectures has '{printable(name)}', which is not the causal language model "
                f"{expected}"
            )
    if _is_set(config.get("transformers_weights")):
        raise cannot_find_head("transformers_weights says that the weights are in another file")


def _read_size(section: _Object, key: str, absent: int) -> int:
    value = section.get(key, absent)
    if type(value) is not int or not 0 < value < 2**63:
        raise InvalidArgumentError(f"{key} must be a positive integer")
    return value


def _read_factor(section: _Object, key: str, absent: float | None) -> float:
    """Both the number and its reciprocal fit f32."""
    value: Any = section.get(key, absent)
    if type(value) not in (int, float) or not _SMALLEST_F32 <= value <= 1 / _SMALLEST_F32:
        raise InvalidArgumentError(f"{key} must be a positive number that fits f32")
    return float(value)


def _read_scale(section: _Object, family: _Object) -> float | None:
    scale = _read_factor(section, *family["multiply_by"]) if family["multiply_by"] else 1.0
    if family["divide_by"]:
        scale /= _read_factor(section, *family["divide_by"])
    scale = float(np.float32(scale))
    return None if scale == 1 else scale


def _read_soft_cap(section: _Object, family: _Object) -> float | None:
    # A null cap turns capping off, even in a family that caps by default.
    if not family["soft_cap"] or section.get(*family["soft_cap"]) is None:
        return None
    return float(np.float32(_read_factor(section, *family["soft_cap"])))


def parse_model_config(text: bytes) -> HeadConfig:
    config = _parse_object(text)
    if not isinstance(model_type := config.get("model_type"), str):
        raise cannot_find_head("has no model_type")
    if (family := families().get(model_type)) is None:
        raise cannot_find_head(
            f"model type '{printable(model_type)}' has not been checked, and its head may be more "
            "than a product"
        )
    _check_model_class(config, family["architecture"])

    # transformers takes this from the top even in a multimodal model, and takes null for false.
    tied = config.get("tie_word_embeddings", family["tied"])
    if not isinstance(tied, bool | None):
        raise InvalidArgumentError("tie_word_embeddings must be true or false")

    section = config.get(family["section"]) if family["section"] else config
    if not isinstance(section, dict | None):
        raise InvalidArgumentError(f"{family['section']} must be an object")
    section = section or {}
    return HeadConfig(
        heads=family["heads"],
        embeddings=family["embeddings"],
        tied=bool(tied),
        has_bias=family["bias"],
        rows=_read_size(section, "vocab_size", family["shape"][0]),
        columns=_read_size(section, family["width"], family["shape"][1]),
        scale=_read_scale(section, family),
        soft_cap=_read_soft_cap(section, family),
    )


def _stays_in_folder(shard: object) -> bool:
    """Judged by the name alone, since the hub's cache links each file to a place outside."""
    return (
        isinstance(shard, str)
        and shard[:1] not in ("", "/")
        and ".." not in shard.split("/")
        and not re.search("[\x00-\x1f\x7f\ud800-\udfff]", shard)
    )


def parse_shard_index(text: bytes) -> dict[str, str]:
    """For each tensor's name, the path of its shard inside the checkpoint's folder."""
    shards = _parse_object(text).get("weight_map")
    if not (shards and isinstance(shards, dict)):
        raise InvalidArgumentError(
            "has no weight_map; name the model's folder or its model.safetensors.index.json"
        )
    if wrong := [name for name, shard in shards.items() if not _stays_in_folder(shard)]:
        raise InvalidArgumentError(
            f"the shard of '{printable(min(wrong))}' must be the name of a file inside the folder"
        )
    return shards
