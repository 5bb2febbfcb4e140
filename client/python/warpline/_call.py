"""One call of the public API: its deadline, its retries and the RPCs that it makes."""

import collections
import contextlib
import functools
import math
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from warpline._errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    UnavailableError,
    from_status,
    is_busy,
)
from warpline._pool import Channel, Pool
from warpline._wire import Parts

T = TypeVar("T")
Accept = Callable[[memoryview], None]

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
# A target that has never answered is probably wrong. This only covers a replica that was stopping.
_UNANSWERED_RETRY_FOR = 0.25
# gRPC overflows on far deadlines.
_LONGEST_TIMEOUT = 1e8
# Lets a deadline's own error, which says more, come first.
_GRACE = 0.1


class Call:
    def __init__(self, pool: Pool, timeout: float | None) -> None:
        if timeout is not None and math.isnan(timeout):
            raise InvalidArgumentError("timeout: nan is not a number of seconds")
        self.pool = pool
        self.runtime = pool.runtime
        self._deadline = time.monotonic() + (math.inf if timeout is None else timeout)

    async def bounded(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Leaves `work` behind at the deadline, which gRPC misses while a write fills a socket."""
        left = self._deadline - time.monotonic()
        if left >= _LONGEST_TIMEOUT:
            return await work()
        self.pool.check_open()
        try:
            return await self.runtime.within(max(left, 0) + _GRACE, work)
        finally:
            self._deadline = 0  # After Ctrl-C, this stops the work.

    def start(self, channel: Channel, shape: str, method: str, request: Any) -> Any:
        """Starts an RPC with raw bytes as its messages. `shape` is such as "unary_stream"."""
        left = self._deadline - time.monotonic()
        return getattr(channel.get(), shape)(f"/warpline.v1.WarplineService/{method}")(
            request, timeout=left if left < _LONGEST_TIMEOUT else None, metadata=self.pool.metadata
        )

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Surrounds each wait for the server, to raise our exceptions in place of gRPC's."""
        try:
            yield
        except grpc.RpcError as error:
            code, message = error.code(), error.details() or ""
            # gRPC cancels the calls that reach a server as it shuts down, and grpc.aio reports a
            # write that meets a lost connection as an internal error.
            if code.name in ("UNAVAILABLE", "CANCELLED") or message == "Internal error from Core":
                how = "with TLS" if self.pool.credentials else "without TLS"
                raise UnavailableError(
                    f"{self.pool.target} is unavailable {how}: {message}"
                ) from None
            raise from_status(code.value[0], message) from None
        self.pool.answered = True

    async def unary(self, channel: Channel, method: str, request: Parts) -> bytes:
        with self.waiting():
            rpc = self.start(channel, "unary_unary", method, b"".join(request))
            reply: bytes = await self.runtime.result(rpc)
        return reply

    async def replies(self, channel: Channel, method: str, request: Parts, accept: Accept) -> None:
        """Makes a server-streaming RPC."""
        rpc = self.start(channel, "unary_stream", method, b"".join(request))
        try:
            while (reply := await self.read(rpc)) is not None:
                accept(memoryview(reply))
        finally:
            rpc.cancel()

    async def read(self, rpc: Any) -> bytes | None:
        with self.waiting():
            return await self.runtime.read(rpc)

    async def sleep(self, seconds: float, reason: object) -> None:
        left = self._deadline - time.monotonic()
        await self.runtime.sleep(max(min(seconds, left), 0))
        if left <= seconds:
            raise DeadlineExceededError(f"the timeout passed while waiting: {reason}")

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        backoff = Backoff(self)
        while True:
            try:
                return await attempt()
            except Error as error:
                await backoff.pause_or_raise(error)

    async def spread(
        self, tasks: Sequence[T], workers: Sequence[Callable[[T], Awaitable[None]]]
    ) -> None:
        """Gives each task, in order, to the next free worker.

        After a failure no task starts, and the error is that of the earliest task to fail: the one
        that an uncut call would give.
        """
        if len(tasks) == 1:
            return await workers[0](tasks[0])
        pending = collections.deque(enumerate(tasks))
        failures: dict[int, Exception] = {}

        async def drain(worker: Callable[[T], Awaitable[None]]) -> None:
            while not failures:
                try:
                    index, task = pending.popleft()
                except IndexError:
                    return
                try:
                    await worker(task)
                except Exception as error:
                    failures[index] = error

        try:
            await self.runtime.gather([functools.partial(drain, w) for w in workers[: len(tasks)]])
        except BaseException:
            # Ctrl-C reaches only the caller's thread. This stops the others.
            pending.clear()
            self._deadline = 0
            raise
        if failures:
            raise failures[min(failures)]


class Backoff:
    """Paces the retries of one piece of work."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._pause = _FIRST_PAUSE
        self._first_failure = math.inf

    async def pause_or_raise(self, error: Error) -> None:
        pool = self._call.pool
        if is_busy(error):
            pool.answered = True
        elif not isinstance(error, UnavailableError):
            raise error
        now = time.monotonic()
        self._first_failure = min(self._first_failure, now)
        patience = pool.retry_for if pool.answered else min(pool.retry_for, _UNANSWERED_RETRY_FOR)
        if now - self._first_failure >= patience:
            # Without its "try again" at the end, an enclosing retry does not start over.
            raise type(error)(f"{error} (retry_for has passed)") if is_busy(error) else error
        await self._call.sleep(self._pause * random.uniform(0.5, 1), error)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
