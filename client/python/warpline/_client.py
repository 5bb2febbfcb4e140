"""The public clients. AsyncClient has the methods, and Client runs the same ones to their end."""

import builtins
import functools
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from warpline._arrays import BFLOAT16, Array, as_matrix, like, wire_type
from warpline._call import Call
from warpline._dispatch import dispatch
from warpline._errors import InvalidArgumentError
from warpline._gemm import GemmJob
from warpline._pool import Pool
from warpline._replicas import ask_each
from warpline._runtime import Asyncio, Blocking, Runtime, run
from warpline._sampling import LogitBias, SampleJob, SampleResult
from warpline._stream import Stream
from warpline._tls import Tls
from warpline._weights import Source, Weights, describe, upload
from warpline.v1 import warpline_pb2 as pb

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
T = TypeVar("T")
ArrayT = TypeVar("ArrayT", Array, "torch.Tensor")


class _Connected:
    _runtime: Callable[[], Runtime]

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        tls: Tls | None = None,
        connections: int = 8,
        piece_bytes: int = 2 << 20,
        retry_for: float = 10.0,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Checks the options. The first call connects.

        Args:
            target: HOST:PORT, unix:PATH, or several replicas: dns:///NAME:PORT or
                ipv4:ADDR:PORT,ADDR:PORT.
            tls: None is plaintext.
            connections: The most connections to each replica.
            piece_bytes: The size of the row ranges that a large call is cut into.
            retry_for: Seconds to keep retrying a busy or lost server, within a call's `timeout`.
            metadata: Sent with every request. The server logs `traceparent` and `x-request-id`.
        """
        self._pool = Pool(
            self._runtime(),
            target,
            tls=tls,
            connections=connections,
            piece_bytes=piece_bytes,
            retry_for=retry_for,
            metadata=metadata,
        )


def _operand(name: str, value: str | Weights | ArrayLike, left: Array) -> str | Weights | Source:
    if isinstance(value, str | Weights):
        return value
    f32_as = pb.D_TYPE_BF16 if left.dtype == BFLOAT16 else pb.D_TYPE_F16
    return Source(as_matrix(name, value, operand=True), f32_as)


def _vocabulary(rows: Array, head: str | Weights | Source | None) -> int | None:
    """None if only the server knows it."""
    if isinstance(head, str):
        return None
    return int(rows.shape[1]) if head is None else head.shape[0]


class AsyncClient(_Connected):
    """An asyncio client, for one event loop. Cancelling a task cancels its call.

    Arrays are NumPy's or CPU torch tensors, in any layout, and must not change during a call. Each
    `timeout` is in seconds and covers the whole call with its retries. Failures raise `Error`.
    """

    _runtime = Asyncio

    async def sample(
        self,
        probs: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        hidden: ArrayLike | None = None,
        weights: str | Weights | ArrayLike | None = None,
        top_k: ArrayLike | None = None,
        top_p: ArrayLike | None = None,
        min_p: ArrayLike | None = None,
        temperature: ArrayLike | None = None,
        seed: int | None = None,
        row_seeds: ArrayLike | None = None,
        step: ArrayLike | None = None,
        allowed_tokens: ArrayLike | None = None,
        logit_bias: LogitBias | None = None,
        prompt_tokens: ArrayLike | None = None,
        output_tokens: ArrayLike | None = None,
        repetition_penalty: ArrayLike | None = None,
        frequency_penalty: ArrayLike | None = None,
        presence_penalty: ArrayLike | None = None,
        logprobs: int | None = None,
        skip_bad_rows: bool = False,
        timeout: float | None = None,
    ) -> SampleResult:
        """Draws a token for each row of `probs`, of `logits`, or of `hidden @ weights.T`.

        Options from `top_k` to `presence_penalty` take one value, or one for each row. None is off.

        Args:
            weights: With `hidden`: [V, K], as `b` in `gemm`.
            seed: One for the call; needs `step`. Without it or `row_seeds`, a fresh one is picked.
            row_seeds: One for each row, so that a row draws alike in any batch; needs `step`.
            step: The position in the decode loop.
            allowed_tokens: A bool for each token, or int32 words of 32 tokens, low bit first.
            logit_bias: Values to add to logits, by token id.
            prompt_tokens: Ids that get the repetition penalty.
            output_tokens: Ids that get all three penalties.
            logprobs: Returns each token's log-probability, and this many of the likeliest tokens.
            skip_bad_rows: A row with NaN, +inf or no mass gives -1 instead of failing the call.
        """
        call = Call(self._pool, timeout)
        inputs = {"probs": probs, "logits": logits, "hidden": hidden}
        given = [(name, value) for name, value in inputs.items() if value is not None]
        if len(given) != 1:
            raise InvalidArgumentError("sample: give exactly one of probs, logits and hidden")
        if (hidden is None) != (weights is None):
            raise InvalidArgumentError("sample: give both hidden and weights, or neither")
        rows = as_matrix(*given[0], operand=hidden is not None)
        head = None if weights is None else _operand("weights", weights, rows)
        options = {
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "temperature": temperature,
            "seed": seed,
            "row_seeds": row_seeds,
            "step": step,
            "allowed_tokens": allowed_tokens,
            "logit_bias": logit_bias,
            "prompt_tokens": prompt_tokens,
            "output_tokens": output_tokens,
            "repetition_penalty": repetition_penalty,
            "frequency_penalty": frequency_penalty,
            "presence_penalty": presence_penalty,
            "logprobs": logprobs,
            "skip_bad_rows": skip_bad_rows,
        }
        job = SampleJob(given[0][0], rows, _vocabulary(rows, head), options, self._pool.piece_bytes)
        await call.bounded(lambda: dispatch(call, job, head))
        return job.result()

    async def gemm(
        self,
        a: ArrayT,
        b: str | Weights | ArrayLike,
        *,
        result_dtype: Any = None,
        timeout: float | None = None,
    ) -> ArrayT:
        """Returns `a @ b.T`, as a torch tensor if `a` is one.

        Args:
            a: [M, K], or one row of K, which gives one row of N.
            b: [N, K]: a handle, the id or name of resident weights, or an array. An array is sent
                once to each replica that takes part, and is not left there.
            result_dtype: float32, or None for the operands' type.
        """
        call = Call(self._pool, timeout)
        rows = as_matrix("a", a, operand=True)
        dtype = pb.D_TYPE_UNSPECIFIED
        if result_dtype is not None:
            dtype = wire_type("result_dtype", result_dtype)
        job = GemmJob(rows, _operand("b", b, rows), dtype, self._pool.piece_bytes)
        await call.bounded(lambda: dispatch(call, job, job.weights))
        return cast(ArrayT, like(a, job.result()[0] if np.ndim(a) == 1 else job.result()))

    async def put(
        self, weights: ArrayLike, *, f32_as: Any = "float16", timeout: float | None = None
    ) -> Weights:
        """Makes [N, K] weights resident on one replica. The handle brings them to the others.

        Args:
            f32_as: float16 or bfloat16: what float32 and float64 weights are rounded to.
        """
        call, channel = Call(self._pool, timeout), self._pool.next_channel()
        source = Source(as_matrix("weights", weights, operand=True), wire_type("f32_as", f32_as))

        async def attempt() -> Weights:
            async with Stream(call, channel) as stream:
                return await upload(stream, source, self._pool.piece_bytes)

        return await call.bounded(lambda: call.retry(attempt))

    async def list(self, *, timeout: float | None = None) -> builtins.list[Weights]:
        """Returns the weights that any connected replica holds, ordered by id."""
        replies = await ask_each(Call(self._pool, timeout), "ListTensors", pb.ListTensorsRequest())
        held = {t.id: t for r in replies for t in pb.ListTensorsResponse.FromString(r).tensors}
        return [describe(held[key]) for key in sorted(held)]

    async def delete(self, weights: str | Weights, *, timeout: float | None = None) -> None:
        """Removes weights from every connected replica. It is an error if none has them."""
        request = pb.DeleteTensorRequest(id=weights if isinstance(weights, str) else weights.id)
        await ask_each(Call(self._pool, timeout), "DeleteTensor", request)

    async def info(self, *, timeout: float | None = None) -> pb.GetServerInfoResponse:
        """Returns one replica's version, back end, devices and limits."""
        call, channel = Call(self._pool, timeout), self._pool.next_channel()
        reply = await call.retry(lambda: call.unary(channel, "GetServerInfo", []))
        return pb.GetServerInfoResponse.FromString(reply)

    async def close(self) -> None:
        """Closes the connections. Calls under way fail, or in asyncio are cancelled."""
        await self._pool.close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def blocking(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        # The methods use only what both classes have from _Connected.
        return run(method(cast(AsyncClient, self), *args, **kwargs))

    return blocking


class Client(_Connected):
    """A blocking client, with AsyncClient's methods. It is thread-safe; share one."""

    _runtime = Blocking

    sample = _blocking(AsyncClient.sample)
    gemm = _blocking(AsyncClient.gemm)
    put = _blocking(AsyncClient.put)
    list = _blocking(AsyncClient.list)
    delete = _blocking(AsyncClient.delete)
    info = _blocking(AsyncClient.info)
    close = _blocking(AsyncClient.close)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
