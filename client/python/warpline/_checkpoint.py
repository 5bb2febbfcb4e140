"""Finds a language-model head in a Hugging Face checkpoint. The twin of tensor/file/checkpoint.h.

A `spec` is PATH[:TENSOR]. PATH is a .npy or .safetensors file, a checkpoint's folder, or the
model.safetensors.index.json in that folder. Every error is an InvalidArgumentError that names the
file and the cause.
"""

import os
import re
from dataclasses import dataclass

from warpline._arrays import Array
from warpline._checkpoint_json import (
    HeadConfig,
    cannot_find_head,
    parse_model_config,
    parse_shard_index,
    read_json_text,
)
from warpline._errors import InvalidArgumentError
from warpline._tensor_file import (
    Entry,
    at_path,
    list_largest,
    map_tensor,
    printable,
    read_entries,
    shape_text,
)

_HUB_NAME = re.compile(r"[A-Za-z0-9][^/:]*/[^/:]*(?<!\.npy)(?<!\.safetensors)")

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True, eq=False)
class Head:
    """A token's logit is soft_cap * tanh(scale * (sum + bias) / soft_cap).

    `sum` is the product of a hidden state and the token's row of `matrix`. A step whose attribute
    is None is left out. The arrays are read-only views of the files, with the types that they were
    saved with; uploading stores a float32 or float64 matrix as float16, unless asked for bfloat16.

    Attributes:
        bias: One value for each row of `matrix`.
        scale, soft_cap: Positive, finite and rounded to float32. The scale is never 1.
    """

    matrix: Array
    bias: Array | None = None
    scale: float | None = None
    soft_cap: float | None = None


def _read_index(path: str) -> dict[str, str]:
    with at_path(path):
        return parse_shard_index(read_json_text(path))


def _read_folder(folder: str) -> dict[str, str]:
    def has(name: str) -> bool:
        # A link to nothing counts here, so that the error names it.
        return os.path.lexists(os.path.join(folder, name))

    # transformers also prefers the single file when a folder has both.
    if has(_SINGLE_FILE):
        with at_path(path := os.path.join(folder, _SINGLE_FILE)):
            return {entry.name: _SINGLE_FILE for entry in read_entries(path)}
    if has(_INDEX_FILE):
        return _read_index(os.path.join(folder, _INDEX_FILE))

    if has("pytorch_model.bin") or has("pytorch_model.bin.index.json"):
        cause = (
            "has its weights only as pytorch_model.bin, a Python pickle; load the model with "
            "transformers and write it again with save_pretrained"
        )
    elif has("adapter_config.json"):
        cause = (
            "holds only an adapter; merge it into its base model with merge_and_unload, and save "
            "that"
        )
    elif has("snapshots"):
        cause = (
            "is a model's place in the hub's cache; name one of the folders in its snapshots folder"
        )
    else:
        cause = (
            f"is a directory with no {_SINGLE_FILE} or {_INDEX_FILE}; name a model's folder, or a "
            ".npy or .safetensors file"
        )
    raise InvalidArgumentError(f"{folder}: {cause}")


class _Shards:
    """The tensors of a folder or an index. A shard is opened only when it is needed."""

    def __init__(self, path: str) -> None:
        is_folder = os.path.isdir(path)
        self.path = path
        # Links are not resolved: in the hub's cache they lead away from the other files.
        self._folder = path if is_folder else os.path.dirname(path)
        self.index = _read_folder(path) if is_folder else _read_index(path)

    def file(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def describe(self, name: str) -> Entry:
        if name not in self.index:
            raise InvalidArgumentError(
                f"{self.path}: has no tensor '{printable(name)}'. Its largest are:{self.listing()}"
            )
        shard = self.file(self.index[name])
        if not os.path.exists(shard):
            raise InvalidArgumentError(
                f"{self.path}: the shard {printable(self.index[name])}, which holds "
                f"'{printable(name)}', is missing; download it"
            )
        with at_path(shard):
            for entry in read_entries(shard):
                if entry.name == name:
                    return entry
            raise InvalidArgumentError(
                f"has no tensor '{printable(name)}', though the index says that it does"
            )

    def open_tensor(self, name: str) -> Array:
        self.describe(name)
        return map_tensor(self.file(self.index[name]), name)

    def listing(self) -> str:
        """Lines to end an error with: the largest tensors of the shards that can be read."""
        shards, entries, unread = set(self.index.values()), [], 0
        for shard in shards:
            try:
                entries += read_entries(self.file(shard))
            except (InvalidArgumentError, OSError):
                unread += 1
        note = f"\n  ({unread} of {len(shards)} shards cannot be read)" if unread else ""
        return list_largest(entries) + note


def _read_config(path: str) -> HeadConfig:
    with at_path(path):
        try:
            text = read_json_text(path)
        except InvalidArgumentError as error:
            raise cannot_find_head(str(error)) from None
        return parse_model_config(text)


def _find_module(index: dict[str, str], modules: list[str], *, may_have_bias: bool) -> str:
    """The one of `modules` whose matrix is stored, or ""."""
    found = ""
    for module in modules:
        for name in sorted(name for name in index if name.startswith(f"{module}.")):
            if name == f"{module}.weight":
                if found:
                    raise cannot_find_head(f"has both '{found}.weight' and '{name}'")
                found = module
            elif name != f"{module}.bias":
                raise InvalidArgumentError(
                    f"has '{printable(name)}', so its head is quantised or has parts that are not "
                    "known; use a checkpoint whose head is a matrix of floats"
                )
            elif not may_have_bias:
                raise cannot_find_head(f"has '{name}', but its model type has no such bias")
    return found


def _find_matrix(index: dict[str, str], config: HeadConfig) -> str:
    """A stored head is used even if the model is tied, as it is by transformers 5."""
    module = _find_module(index, config.heads, may_have_bias=config.has_bias)
    if not module and config.tied:
        module = _find_module(index, config.embeddings, may_have_bias=False)
    if module:
        return f"{module}.weight"
    missing = f"has no '{config.heads[0]}.weight'"
    if config.tied:
        raise cannot_find_head(f"{missing} or '{config.embeddings[0]}.weight'")
    raise cannot_find_head(f"{missing}, and config.json does not tie the head to the embedding")


def _open_part(shards: _Shards, name: str, shape: list[int]) -> Array:
    """Opens the matrix or the bias, which must be floats of the given shape."""
    entry = shards.describe(name)
    if entry.dtype not in ("F16", "BF16", "F32", "F64"):
        raise InvalidArgumentError(
            f"{shards.path}: '{name}' has type {printable(entry.dtype)}, so the head is quantised; "
            "expected F16, BF16, F32 or F64"
        )
    if entry.shape != shape:
        raise InvalidArgumentError(
            f"{shards.path}: '{name}' has shape {shape_text(entry.shape)}, but config.json implies "
            f"{shape_text(shape)}"
        )
    return shards.open_tensor(name)


def _find_head(shards: _Shards) -> Head:
    if os.path.exists(shards.file("adapter_config.json")):
        raise cannot_find_head(
            f"{shards.path}: has an adapter (adapter_config.json) beside the model, which may "
            "change the head"
        )
    config = _read_config(shards.file("config.json"))
    with at_path(shards.path):
        name = _find_matrix(shards.index, config)
    matrix = _open_part(shards, name, [config.rows, config.columns])
    bias = _open_part(shards, f"{config.heads[0]}.bias", [config.rows]) if config.has_bias else None
    return Head(matrix, bias, config.scale, config.soft_cap)


def _split_spec(spec: str) -> tuple[str, str]:
    """Both a path and a name may have colons, so the path is the longest prefix that exists."""
    path = spec
    while not os.path.exists(path):
        path, colon, _ = path.rpartition(":")
        if not colon:
            return spec, ""
    return path, spec[len(path) + 1 :]


def _is_checkpoint(path: str) -> bool:
    return os.path.isdir(path) or (path.endswith(".json") and os.path.exists(path))


def open_head(spec: str | os.PathLike[str]) -> Head:
    """Given a folder or an index and no tensor name, opens the head that config.json describes.

    Anything that leaves the logits in doubt is an error. Only the shards that hold the head need
    to be present. Any other `spec` gives only a matrix, as `open_tensor` does.
    """
    path, name = _split_spec(os.fspath(spec))
    if _is_checkpoint(path) and not name:
        return _find_head(_Shards(path))
    try:
        return Head(open_tensor(spec))
    except InvalidArgumentError as error:
        if _HUB_NAME.fullmatch(os.fspath(spec)) and not os.path.exists(spec):
            error.args = (f"{error}. A model on a hub must be downloaded first",)
        raise


def open_tensor(spec: str | os.PathLike[str]) -> Array:
    """One tensor of a file, a folder or an index. The caller checks its type and shape."""
    path, name = _split_spec(os.fspath(spec))
    if not _is_checkpoint(path):
        return map_tensor(path, name)
    shards = _Shards(path)
    if name:
        return shards.open_tensor(name)
    raise InvalidArgumentError(
        f"{path}: is a checkpoint; choose a tensor with PATH:TENSOR{shards.listing()}"
    )
