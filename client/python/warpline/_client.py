"""The public clients. AsyncClient has the methods, and Client runs the same ones to their end."""

import builtins
import contextlib
import functools
import os
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from numpy.typing import ArrayLike, DTypeLike

from warpline._arrays import Array, Rows, like, wire_type
from warpline._call import Call
from warpline._dispatch import dispatch
from warpline._gemm import GemmJob
from warpline._hold import hold_everywhere
from warpline._operands import name_of, refuse_gradients, right_operand, run_rows
from warpline._options import LogitBias, LogprobsMode, PerRow, check_first_row
from warpline._pool import Pool
from warpline._put import put
from warpline._quick import sample_quickly
from warpline._replicas import ask_each
from warpline._results import SampleResult, ScoreResult, TopResult
from warpline._rpc import unary
from warpline._runtime import Asyncio, Blocking, Runtime, run
from warpline._shared.memory import new_array
from warpline._tls import Tls
from warpline._watchdog import Watchdog
from warpline._weights import Source, Weights, describe_listed
from warpline.v1 import warpline_pb2 as pb

if TYPE_CHECKING:
    import torch

Path = str | os.PathLike[str]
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
            connections: How many connections to each replica a large call is spread over.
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

    def shared_array(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """Returns zeros in memory that a server on a Unix socket reads and writes where it is.

        The array and its contiguous parts serve as inputs and as `gemm`'s `out` with no copy. The
        memory is freed with its last view. With TLS or any other target, it is an ordinary array.
        """
        return new_array(shape, dtype, shared=self._pool.shared_path is not None)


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
        logprobs_mode: LogprobsMode | None = None,
        kept: int | None = None,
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
            logprobs: Returns each token's log-probability, each row's entropy, and this many (0 to
                32) of the likeliest tokens.
            logprobs_mode: "raw", the default, describes the input's own distribution. "processed"
                describes the one that is drawn from, after every option. Implies logprobs=0.
            kept: Returns how many tokens could be drawn, and up to this many (0 to 1,024) of them.
            skip_bad_rows: A row with NaN, +inf or no mass gives -1 instead of failing the call.
            first_row: The rows draw, and are numbered, as if they began here in a larger batch.
        """
        call = Call(self._pool, timeout)
        if (
            None is row_seeds is allowed_tokens is allowed_ids is allowed_bitmask is logit_bias
            and None is prompt_tokens is output_tokens is repetition_penalty is frequency_penalty
            and None is presence_penalty is logprobs is kept is first_row
            and logprobs_mode is None
            and skip_bad_rows is False
        ):
            outcome = await sample_quickly(
                call, probs, logits, hidden, weights, (top_k, top_p, min_p, temperature), seed, step
            )
            if isinstance(outcome, SampleResult):
                return outcome
            seed, step = outcome
            del outcome
        return cast(SampleResult, await run_rows("sample", call, locals()))

    async def score(
        self,
        tokens: ArrayLike,
        *,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        hidden: ArrayLike | None = None,
        weights: str | Weights | ArrayLike | None = None,
        logprobs_mode: LogprobsMode | None = None,
        logprobs: int | None = None,
        kept: int | None = None,
        top_k: PerRow | None = None,
        top_p: PerRow | None = None,
        min_p: PerRow | None = None,
        temperature: PerRow | None = None,
        allowed_tokens: PerRow | None = None,
        allowed_ids: PerRow | Set[int] | None = None,
        allowed_bitmask: PerRow | None = None,
        logit_bias: LogitBias | None = None,
        prompt_tokens: PerRow | None = None,
        output_tokens: PerRow | None = None,
        repetition_penalty: PerRow | None = None,
        frequency_penalty: PerRow | None = None,
        presence_penalty: PerRow | None = None,
        skip_bad_rows: bool = False,
        first_row: int | None = None,
        timeout: float | None = None,
    ) -> ScoreResult:
        """Gives the log-probability of one token for each row, and the row's entropy.

        With the same row and options, these are the very bits that `sample` reports for the token.
        The options are `sample`'s. They change the scores only with logprobs_mode="processed".

        Args:
            tokens: One id for each row, in the input's leading shape: [batch, seq] for an input of
                [batch, seq, K]. A negative one is padding, and scores 0.
        """
        return cast(ScoreResult, await run_rows("score", Call(self._pool, timeout), locals()))

    async def top(
        self,
        hidden: ArrayLike,
        weights: str | Weights | ArrayLike,
        n: int = 10,
        *,
        allowed_tokens: PerRow | None = None,
        allowed_ids: PerRow | Set[int] | None = None,
        allowed_bitmask: PerRow | None = None,
        skip_bad_rows: bool = False,
        first_row: int | None = None,
        timeout: float | None = None,
    ) -> TopResult:
        """Lists the `n` largest logits of each row of `hidden @ weights.T`, with their ids.

        With vectors as `weights` and queries as `hidden`, this is exact search by inner product.
        `hidden` is [..., K], `n` is 1 to 1,024, and the other arguments are as in `sample`.
        """
        return cast(TopResult, await run_rows("top", Call(self._pool, timeout), locals()))

    async def gemm(
        self,
        a: ArrayT,
        b: str | Weights | ArrayLike,
        *,
        result_dtype: Any = None,
        out: ArrayT | None = None,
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
            out: Where to put the result, which is then returned. Its type is the result's. If the
                call fails, what it holds is undefined, but nothing writes to it afterwards.
            first_row: Added to the row numbers in errors, when `a` is part of a larger matrix.
        """
        call = Call(self._pool, timeout)
        refuse_gradients("gemm", {"a": a, "b": b, "out": out})
        rows = Rows("a", a, operand=True, any_rank=True)
        dtype = pb.D_TYPE_UNSPECIFIED
        if result_dtype is not None:
            dtype = wire_type("result_dtype", result_dtype)
        right = right_operand("b", b, rows)
        job = GemmJob(rows, dtype, check_first_row(first_row, rows.shape[0]), self._pool)
        if out is not None:
            job.write_into(out, right.matrix if isinstance(right, Source) else None)
        carried = isinstance(right, Source) and job.try_to_carry(right)
        await dispatch(call, job, None if carried else right)
        c = job.result()
        if isinstance(right, str):  # The next result's size is then known, so it can be shared.
            self._pool.note_shape(right, (c.shape[1], rows.shape[1]))
        if out is not None:
            return out
        return cast(ArrayT, like(a, c.reshape(*rows.leading, c.shape[1])))

    async def put(
        self,
        weights: ArrayLike | Path,
        *,
        name: str | None = None,
        bias: ArrayLike | Path | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        f32_as: Any = "float16",
        timeout: float | None = None,
    ) -> Weights:
        """Makes [N, K] weights resident, so that calls need not carry them.

        They turn a sum into the logit `soft_cap * tanh(scale * (sum + bias) / soft_cap)`, with
        each step left out when it is None.

        Args:
            weights: An array, a torch tensor on any device, a file as PATH[:TENSOR], or a Hugging
                Face checkpoint's folder or index, which gives the model's whole head.
            name: Sends the weights to every replica, and moves this name to them on each. The
                version that had the name is freed once nothing uses it. Without a name, they go to
                one replica, and the handle brings them to the others.
            bias: N values, as an array or a PATH[:TENSOR].
            f32_as: float16 or bfloat16: what float32 and float64 weights are rounded to.
        """
        return await put(Call(self._pool, timeout), weights, name, bias, scale, soft_cap, f32_as)

    def hold(
        self, weights: str | Weights, *, timeout: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[Weights]:
        """Gives a block one version of resident weights, whatever happens to their name meanwhile.

            async with client.hold("head") as head:
                c = await client.gemm(a, head)  # head.id says which version this is.

        `timeout` covers finding the weights, not the block.
        """
        return hold_everywhere(self._pool, name_of("weights", weights), timeout)

    async def list(self, *, timeout: float | None = None) -> builtins.list[Weights]:
        """Returns the weights that any connected replica holds, ordered by id."""
        replies = await ask_each(Call(self._pool, timeout), "ListTensors", pb.ListTensorsRequest())
        copies: dict[str, builtins.list[pb.TensorInfo]] = {}
        for reply in replies:
            for info in pb.ListTensorsResponse.FromString(reply).tensors:
                copies.setdefault(info.id, []).append(info)
        return [describe_listed(copies[key]) for key in sorted(copies)]

    async def delete(self, weights: str | Weights, *, timeout: float | None = None) -> None:
        """Removes weights from every connected replica. It is an error if none has them.

        An id or a handle removes the weights with all their names. A name removes that name, and
        the weights too unless they have another or were also put without one.
        """
        request = pb.DeleteTensorRequest(id=name_of("weights", weights))
        await ask_each(Call(self._pool, timeout), "DeleteTensor", request, to_change=True)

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
    score = _blocking(AsyncClient.score)
    top = _blocking(AsyncClient.top)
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
