"""One gRPC call, which raises our exceptions and which the watchdog can see and end."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from warpline._call import Call
from warpline._channel import Channel, Route
from warpline._errors import Error, UnavailableError, from_status
from warpline._wire import Parts

T = TypeVar("T")

# gRPC overflows on far deadlines.
_LONGEST_TIMEOUT = 1e8
_TLS_ADVICE = (
    "If the server is running, check that Tls.ca signed its certificate for this name (or "
    "Tls.server_name), and whether it wants Tls.cert"
)


class Rpc:
    """Starts when made, and ends with `close` or with its `with` block.

    One thread or task uses it. Only `cancel` and `abandon` may come from elsewhere.
    """

    def __init__(
        self, call: Call, where: Route | Channel, method: str, request: Any, **options: Any
    ) -> None:
        """`request` is bytes, or for Run an iterator of them. `options` are gRPC's."""
        self.call = call
        self.waiting_since: float | None = None  # None unless a reply is awaited.
        self.bytes_under_way = 0  # About how much must travel before that reply is here.
        self.while_idle: Callable[[], None] | None = None  # The watchdog calls it at each tick.
        self._abandoned_for: Error | None = None
        self._grpc: Any = None
        self._task: asyncio.Task[Any] | None = None  # The one that waits, until it is cancelled.
        left = call.deadline - time.monotonic()
        options.setdefault("timeout", max(left, 0) if left < _LONGEST_TIMEOUT else None)
        options["metadata"] = call.pool.metadata or None
        self.channel = call.pool.attach(self, where)
        try:
            self._grpc = self.channel.start(method, request, options)
        except BaseException as error:
            call.pool.detach(self, self.channel)
            if isinstance(error, ValueError):  # The channel closed just now.
                raise self._unavailable(str(error)) from None
            raise

    def __enter__(self) -> "Rpc":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.cancel()
        self.call.pool.detach(self, self.channel)

    def cancel(self) -> None:
        if self._grpc is not None:
            self._grpc.cancel()
        # In grpc.aio, a read behind a stuck write outlasts even the cancelling of its RPC.
        if task := self._task:
            self._task = None
            task.cancel()

    def abandon(self, error: Error) -> None:
        """Makes the wait for a reply raise `error`, and retires the channel."""
        self._abandoned_for = error
        self.channel.retired = True  # A stuck write would hold up every later RPC on it.
        self.cancel()

    def done(self) -> bool:
        return bool(self._grpc.done())

    async def reply(self) -> bytes:
        """For a unary method."""
        reply = await self._wait(self.call.runtime.reply(self._grpc))
        self._note_reply()
        return reply

    async def read(self) -> bytes | None:
        """For a streaming method: the next reply, or None after the last."""
        reply = await self._wait(self.call.runtime.read(self._grpc))
        self._note_reply()
        return reply

    async def header(self, key: str) -> str | None:
        """A value from the initial metadata. There is none if the RPC has failed."""

        async def metadata() -> Any:
            return await self.call.runtime.result(self._grpc.initial_metadata())

        if (value := _look_up(await self._wait(metadata()), key)) is not None:
            self._note_reply()
        return value

    async def _wait(self, answer: Awaitable[T]) -> T:
        self.waiting_since = time.monotonic()
        self._task = task = self.call.runtime.current_task()
        try:
            return await answer
        except grpc.RpcError as error:
            raise self._abandoned_for or self._translate(error) from None
        except (grpc.FutureCancelledError, ValueError):  # ValueError is for a closed channel.
            raise self._abandoned_for or self._unavailable("the channel has closed") from None
        except BaseException as error:
            self.channel.note_unanswered()  # The caller may have lost patience, as with wait_for.
            # grpc.aio raises this both for a cancelled task and for a cancelled RPC.
            if task and self._abandoned_for and isinstance(error, asyncio.CancelledError):
                cancelled_by_us = self._task is None
                if not _is_cancelled_by_others(task, cancelled_by_us):
                    raise self._abandoned_for from None
            raise
        finally:
            self.waiting_since = self._task = None

    def _note_reply(self) -> None:
        self.channel.heard_at = self.call.pool.heard_at = time.monotonic()

    def _translate(self, error: Any) -> Error:
        code, message = error.code(), error.details() or ""
        # gRPC cancels the calls that reach a server as it shuts down, and grpc.aio reports a write
        # that meets a lost connection as an internal error.
        if code.name in ("UNAVAILABLE", "CANCELLED") or message == "Internal error from Core":
            return self._unavailable(message)
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            self.channel.note_unanswered()
        else:
            self._note_reply()
        retryable = _look_up(error.trailing_metadata(), "warpline-retryable") == "true"
        return from_status(code.value[0], message, retryable=retryable)

    def _unavailable(self, cause: str) -> Error:
        pool = self.call.pool
        pool.check_usable()
        if not pool.credentials:
            return UnavailableError(f"{pool.target} is unavailable without TLS: {cause}")
        # A server that refuses a certificate only closes the connection.
        cause = pool.credentials.why_out_of_date() or f"{cause}. {_TLS_ADVICE}"
        return UnavailableError(f"{pool.target} is unavailable with TLS: {cause}")


def _is_cancelled_by_others(task: "asyncio.Task[Any]", cancelled_by_us: bool) -> bool:
    """Takes our own request back. Python 3.10 does not count requests, so it cannot tell."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return False
    return (task.uncancel() if cancelled_by_us else task.cancelling()) > 0


def _look_up(metadata: Any, key: str) -> str | None:
    return next((str(value) for name, value in metadata or () if name == key), None)


async def unary(call: Call, route: Route, method: str, request: Parts) -> bytes:
    """Makes an RPC whose request and reply are both small."""
    with Rpc(call, route, method, b"".join(request)) as rpc:
        return await rpc.reply()
