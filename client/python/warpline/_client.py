"""The public clients. AsyncClient has the methods, and Client runs the same ones to their end."""

import builtins
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from numpy.typing import ArrayLike

from warpline._arrays import (
    BFLOAT16,
    Array,
    as_matrix,
    as_rows,
    gradients_are_on,
    like,
    wants_gradient,
    wire_type,
)
from warpline._call import Call
from warpline._dispatch import dispatch
from warpline._errors import InvalidArgumentError
from warpline._gemm import GemmJob
from warpline._hold import hold_everywhere
from warpline._options import check_first_row
from warpline._pool import Pool
from warpline._replicas import ask_each
from warpline._rpc import unary
from warpline._runtime import Asyncio, Blocking, Runtime, run
from warpline._sampling import LogitBias, PerRow, SampleJob, SampleResult
from warpline._stream import Stream
from warpline._tls import Tls
from warpline._watchdog import Watchdog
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
        self._pool.on_first_use(Watchdog(self._pool).start)


def _name_of(argument: str, weights: str | Weights) -> str:
    name = weights.id if isinstance(weights, Weights) else weights
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidArgumentError(f"{argument}: got {name!r:.80}; expected an id or a name")
    return name


def _operand(name: str, value: str | Weights | ArrayLike, left: Array) -> str | Weights | Source:
    if isinstance(value, str):
        return _name_of(name, value)
    if isinstance(value, Weights):
        return value
    f32_as = pb.D_TYPE_BF16 if left.dtype == BFLOAT16 else pb.D_TYPE_F16
    return Source(as_matrix(name, value, operand=True), f32_as)


def _refuse_gradients(result: str, inputs: Mapping[str, Any]) -> None:
    """Raises if autograd expects a gradient to flow from `result` back to one of `inputs`."""
    if not gradients_are_on():
        return
    for name, value in inputs.items():
        was_put_so = isinstance(value, Weights) and value._source and value._source.wants_gradient
        if was_put_so or wants_gradient(value):
            raise InvalidArgumentError(
                f"{name}: {'the tensor that was put' if was_put_so else 'the tensor'} requires "
                f"grad, but no gradient flows back through {result}; detach() it, or call under "
                "torch.no_grad()"
            )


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
        top_k: PerRow | None = None,
        top_p: PerRow | None = None,
        min_p: PerRow | None = None,
        temperature: PerRow | None = None,
        seed: int | None = None,
        row_seeds: PerRow | None = None,
        step: PerRow | None = None,
        allowed_tokens: PerRow | None = None,
        allowed_ids: PerRow | Set[int] | None = None,
        allowed_bitmask: PerRow | None = None,
        logit_bias: LogitBias | None = None,
        prompt_tokens: PerRow | None = None,
        output_tokens: PerRow | None = None,
        repetition_penalty: PerRow | None = None,
        frequency_penalty: PerRow | None = None,
        presence_penalty: PerRow | None = None,
        logprobs: int | None = None,
        skip_bad_rows: bool = False,
        first_row: int | None = None,
        timeout: float | None = None,
    ) -> SampleResult:
        """Draws a token for each row of `probs`, of `logits`, or of `hidden @ weights.T`.

        Options from `top_k` to `presence_penalty` take one value, or one for each row. None is
        off, for the call or for one row. In lists of ids, negative ones are padding.

        Args:
            weights: With `hidden`: [V, K], as `b` in `gemm`.
            seed: One for the call; needs `step`. Without it or `row_seeds`, a fresh one is picked.
            row_seeds: One for each row, so that a row draws alike in any batch; needs `step`.
            step: The position in the decode loop.
            allowed_tokens: The tokens that may be drawn, as a bool for each token.
            allowed_ids: The same, as a list of ids.
            allowed_bitmask: The same, as an array of 32- or 64-bit words, low bit first.
            logit_bias: Values to add to logits, by token id.
            prompt_tokens: Ids that get the repetition penalty.
            output_tokens: Ids that get all three penalties.
            logprobs: Returns each token's log-probability, and this many of the likeliest tokens.
            skip_bad_rows: A row with NaN, +inf or no mass gives -1 instead of failing the call.
            first_row: The rows draw, and are numbered, as if they began here in a larger batch.
        """
        call = Call(self._pool, timeout)
        inputs = {"probs": probs, "logits": logits, "hidden": hidden}
        given = [(name, value) for name, value in inputs.items() if value is not None]
        if len(given) != 1:
            raise InvalidArgumentError("sample: give exactly one of probs, logits and hidden")
        if (hidden is None) != (weights is None):
            raise InvalidArgumentError("sample: give both hidden and weights, or neither")
        if logprobs is not None:
            _refuse_gradients("logprobs", {**inputs, "weights": weights})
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
            "allowed_ids": allowed_ids,
            "allowed_bitmask": allowed_bitmask,
            "logit_bias": logit_bias,
            "prompt_tokens": prompt_tokens,
            "output_tokens": output_tokens,
            "repetition_penalty": repetition_penalty,
            "frequency_penalty": frequency_penalty,
            "presence_penalty": presence_penalty,
            "logprobs": logprobs,
            "skip_bad_rows": None if skip_bad_rows is False else skip_bad_rows,
            "first_row": first_row,
        }
        options = {name: value for name, value in options.items() if value is not None}
        job = SampleJob(given[0][0], rows, options, self._pool.piece_bytes)
        await dispatch(call, job, head)
        return job.result(weights_are_resident=isinstance(head, str | Weights))

    async def gemm(
        self,
        a: ArrayT,
        b: str | Weights | ArrayLike,
        *,
        result_dtype: Any = None,
        first_row: int | None = None,
        timeout: float | None = None,
    ) -> ArrayT:
        """Returns `a @ b.T`, as a torch tensor if `a` is one.

        Args:
            a: [..., K], which gives [..., N].
            b: [N, K]: a handle, the id or name of resident weights, or an array. An array is sent
                once to each replica that takes part, and is not left there.
            result_dtype: float32, or the operands' type. None is the operands' type too, but if
                `a` is float32 or float64, a result that overflows it is then an error.
            first_row: Added to the row numbers in errors, when `a` is part of a larger matrix.
        """
        call = Call(self._pool, timeout)
        _refuse_gradients("gemm", {"a": a, "b": b})
        rows, leading = as_rows("a", a)
        dtype = pb.D_TYPE_UNSPECIFIED
        if result_dtype is not None:
            dtype = wire_type("result_dtype", result_dtype)
        right = _operand("b", b, rows)
        job = GemmJob(rows, dtype, check_first_row(first_row, len(rows)), self._pool.piece_bytes)
        carried = isinstance(right, Source) and job.try_to_carry(right)
        await dispatch(call, job, None if carried else right)
        c = job.result()
        return cast(ArrayT, like(a, c.reshape(*leading, c.shape[1])))

    async def put(
        self, weights: ArrayLike, *, f32_as: Any = "float16", timeout: float | None = None
    ) -> Weights:
        """Makes [N, K] weights resident on one replica. The handle brings them to the others.

        Args:
            f32_as: float16 or bfloat16: what float32 and float64 weights are rounded to.
        """
        call, route = Call(self._pool, timeout), self._pool.next_route()
        matrix = as_matrix("weights", weights, operand=True)
        if (rounded := wire_type("f32_as", f32_as)) == pb.D_TYPE_F32:
            raise InvalidArgumentError("f32_as: got float32; expected float16 or bfloat16")
        source = Source(matrix, rounded, wants_gradient(weights))

        async def attempt() -> Weights:
            async with Stream(call, route) as stream:
                return await upload(stream, source, self._pool.piece_bytes)

        return await call.retry(attempt)

    def hold(
        self, weights: str | Weights, *, timeout: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[Weights]:
        """Gives a block one version of resident weights, whatever happens to their name meanwhile.

            async with client.hold("head") as head:
                c = await client.gemm(a, head)  # head.id says which version this is.

        `timeout` covers finding the weights, not the block.
        """
        return hold_everywhere(self._pool, _name_of("weights", weights), timeout)

    async def list(self, *, timeout: float | None = None) -> builtins.list[Weights]:
        """Returns the weights that any connected replica holds, ordered by id."""
        replies = await ask_each(Call(self._pool, timeout), "ListTensors", pb.ListTensorsRequest())
        held = {t.id: t for r in replies for t in pb.ListTensorsResponse.FromString(r).tensors}
        return [describe(held[key]) for key in sorted(held)]

    async def delete(self, weights: str | Weights, *, timeout: float | None = None) -> None:
        """Removes weights from every connected replica. It is an error if none has them."""
        request = pb.DeleteTensorRequest(id=_name_of("weights", weights))
        await ask_each(Call(self._pool, timeout), "DeleteTensor", request)

    async def info(self, *, timeout: float | None = None) -> pb.GetServerInfoResponse:
        """Returns one replica's version, back end, devices and limits."""
        call, route = Call(self._pool, timeout), self._pool.next_route()
        reply = await call.retry(lambda: unary(call, route, "GetServerInfo", []))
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

    @contextlib.contextmanager
    def hold(self, weights: str | Weights, *, timeout: float | None = None) -> Iterator[Weights]:
        """As AsyncClient's, for a plain `with`."""
        held = AsyncClient.hold(cast(AsyncClient, self), weights, timeout=timeout)
        version = run(held.__aenter__())
        try:
            yield version
        finally:
            run(held.__aexit__(None, None, None))

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
