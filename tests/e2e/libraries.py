"""Gives every client library the Python client's interface, so that one scenario can test them all.

The C++ library runs in tests/scenarios/driver.cc. It must be told the N of weights that go by id or
name, since its caller supplies the result's memory: pass `Named("head", n)` for those.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import python_clients
from warpline._errors import from_status

LIBRARIES = [*python_clients.FORMS, "cpp"]

_TYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "bool": "bool"}
_TYPE_NAMES |= {"int32": "i32", "uint32": "i32", "int64": "i64", "uint64": "i64"}
_MATRICES = ("probs", "logits", "hidden", "allowed_tokens", "allowed_bitmask")
_WHOLE_CALL = ("seed", "first_row", "skip_bad_rows", "logprobs", "timeout")
_WHOLE_CALL += ("logprobs_mode", "kept", "n")


class Named(str):
    """The id or name of [n, K] weights."""

    def __new__(cls, name, n):
        self = super().__new__(cls, name)
        self.shape = (n, None)
        return self


class _Shared(np.ndarray):
    """An array that the driver puts in a SharedMatrix."""


@dataclasses.dataclass
class _Handle:
    id: str
    names: list
    shape: tuple
    has_bias: bool
    scale: float | None
    soft_cap: float | None
    preloaded: bool
    age_seconds: float
    idle_seconds: float | None
    missed_replicas: int
    handle: int | None = None
    array: np.ndarray | None = None
    path: Path | None = None


def _handle(reply, **more):
    return _Handle(**{**reply, "shape": tuple(reply["shape"])}, **more)


def _by_row(name, value):
    """An option in Python's form, as the C++ vector with one entry or one for each row."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "logit_bias":
        rows = [value] if isinstance(value, dict) else value
        return [{"tokens": list(row), "values": list(row.values())} for row in rows]
    if name.endswith(("_tokens", "_ids")):
        return value if value and not isinstance(value[0], int) else [value]
    return value if isinstance(value, list) else [value]


def _floats(bits):
    return np.array(bits, np.uint32).view(np.float32)


def _kept_sets(sets, places):
    """Pads the C++ library's lists into Python's arrays."""
    kept = SimpleNamespace(
        counts=np.array([count for count, _, _ in sets], np.int64),
        tokens=np.full((len(sets), places), -1),
        logprobs=np.full((len(sets), places), -np.inf, np.float32),
    )
    for row, (_, tokens, bits) in enumerate(sets):
        kept.tokens[row, : len(tokens)] = tokens
        kept.logprobs[row, : len(bits)] = _floats(bits)
    return kept


def _distribution(reply, kept):
    """What the results of sample and score share."""
    return {
        "logprobs": _floats(reply["logprobs"]),
        "entropy": _floats(reply["entropy"]),
        "top_logprobs": [
            dict(zip(tokens, _floats(bits).tolist(), strict=True))
            for tokens, bits in reply["top_logprobs"]
        ],
        "kept": None if kept is None else _kept_sets(reply["kept"], kept),
    }


class _CppClient:
    """Thread-safe, as the library is."""

    def __init__(self, program, target, tls=None, **options):
        if tls:
            options["tls"] = {key: str(value) for key, value in vars(tls).items() if value}
        self._folder = tempfile.TemporaryDirectory()
        self._numbers = itertools.count()
        self._mutex = threading.Lock()
        self._replies = {None: (started := concurrent.futures.Future())}
        command = [program, json.dumps({"target": target, **options})]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        threading.Thread(target=self._read_replies, daemon=True).start()
        try:
            self._result_of(started)
        except BaseException:
            self.close()
            raise

    def close(self):
        self._process.stdin.close()
        try:
            assert self._process.wait(timeout=60) == 0
        finally:
            self._process.kill()
            self._folder.cleanup()

    def _read_replies(self):
        for reply in map(json.loads, self._process.stdout):
            self._replies.pop(reply["tag"]).set_result(reply)
        for future in list(self._replies.values()):
            future.set_exception(AssertionError("the driver has exited"))

    @staticmethod
    def _result_of(future):
        reply = future.result(timeout=180)
        if reply["code"]:
            raise from_status(reply["code"], reply["message"], retryable=False)
        return reply["result"]

    def _ask(self, op, **fields):
        tag, future = next(self._numbers), concurrent.futures.Future()
        self._replies[tag] = future
        given = {key: value for key, value in fields.items() if value is not None}
        with self._mutex:
            print(json.dumps({"tag": tag, "op": op, **given}), file=self._process.stdin, flush=True)
        return self._result_of(future)

    def _describe(self, dtype, rows, columns):
        path = f"{self._folder.name}/{next(self._numbers)}"
        return {"dtype": _TYPE_NAMES[dtype.name], "rows": rows, "columns": columns, "path": path}

    def _matrix(self, array):
        matrix = self._describe(array.dtype, *np.atleast_2d(array).shape)
        Path(matrix["path"]).write_bytes(array.tobytes())
        return matrix | {"shared": isinstance(array, _Shared)}

    def _right(self, weights):
        """The fields that name an [N, K] operand."""
        if isinstance(weights, np.ndarray):
            return {"b": self._matrix(weights)}
        if not isinstance(weights, _Handle):
            return {"weights": weights}
        # A Python handle sees changes to its array, so the driver's must too.
        if weights.path and weights.path.read_bytes() != weights.array.tobytes():
            weights.path.write_bytes(weights.array.tobytes())
        return {"weights": weights.id if weights.handle is None else weights.handle}

    def _ask_for_rows(self, op, weights=None, **options):
        """The reply, and the attributes that the results of sample, score and top share."""
        fields = self._right(weights)
        for name, value in options.items():
            if value is not None and name not in _WHOLE_CALL:
                value = self._matrix(value) if name in _MATRICES else _by_row(name, value)
            fields[name] = value
        reply = self._ask(op, **fields)
        return reply, {"weights": reply["weights"] or None, "bad_rows": dict(reply["bad_rows"])}

    @staticmethod
    def shared_array(shape, dtype):
        return np.zeros(shape, dtype).view(_Shared)

    def sample(self, probs=None, *, kept=None, **options):
        reply, shared = self._ask_for_rows("sample", probs=probs, kept=kept, **options)
        tokens = np.array(reply["tokens"], np.int64)
        return SimpleNamespace(
            tokens=tokens, seed=reply["seed"], **shared, **_distribution(reply, kept)
        )

    def score(self, tokens, *, kept=None, **options):
        reply, shared = self._ask_for_rows("score", tokens=tokens, kept=kept, **options)
        return SimpleNamespace(**shared, **_distribution(reply, kept))

    def top(self, hidden, weights, n=10, **options):
        reply, shared = self._ask_for_rows("top", weights, hidden=hidden, n=n, **options)
        ids, scores = np.array(reply["ids"], np.int64), _floats(reply["scores"])
        return SimpleNamespace(ids=ids.reshape(-1, n), scores=scores.reshape(-1, n), **shared)

    def gemm(self, a, b, *, result_dtype=None, out=None, **options):
        usual = ml_dtypes.bfloat16 if a.dtype == ml_dtypes.bfloat16 else np.float16
        dtype = np.dtype(result_dtype or usual)
        c = self._describe(dtype, len(a), b.shape[0]) | {"shared": isinstance(out, _Shared)}
        options["refuse_overflow"] = result_dtype is None and a.dtype == np.float32
        self._ask("gemm", a=self._matrix(a), c=c, **self._right(b), **options)
        result = np.fromfile(c["path"], dtype).reshape(len(a), b.shape[0])
        if out is not None:
            out[...] = result
        return result

    def put(self, weights, *, bias=None, **options):
        options["bias"] = None if bias is None else np.float32(bias).view(np.uint32).tolist()
        if not isinstance(weights, np.ndarray):
            return _handle(self._ask("put", path=str(weights), **options))
        matrix = self._matrix(weights)
        reply = self._ask("put", matrix=matrix, **options)
        return _handle(reply, array=weights, path=Path(matrix["path"]))

    @contextlib.contextmanager
    def hold(self, name, **options):
        held = _handle(self._ask("hold", name=name, **options))
        try:
            yield held
        finally:
            self._ask("release", weights=held.handle)

    def list(self, **options):
        return [_handle(reply) for reply in self._ask("list", **options)]

    def delete(self, weights, **options):
        self._ask("delete", id=getattr(weights, "id", weights), **options)

    def info(self, **options):
        return SimpleNamespace(**self._ask("info", **options))


def connect(library, bin_dir, target, **options):
    """A context manager for a client. Its failures are warpline.Error, whatever the library."""
    if library in python_clients.FORMS:
        return python_clients.connect(library, target, **options)
    return contextlib.closing(_CppClient(bin_dir / "scenario-driver", target, **options))
