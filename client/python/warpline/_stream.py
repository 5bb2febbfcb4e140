"""A Run stream: the way to make several requests of the same replica."""

import contextlib
import itertools
from collections.abc import Callable, Iterable

from warpline._call import Accept, Backoff, Call
from warpline._errors import Error, UnavailableError, from_status, is_busy
from warpline._pool import Channel
from warpline._wire import Parts, frame, split
from warpline.v1 import warpline_pb2 as pb


class Stream:
    """Carries one request at a time. It opens when made, and ends with its `async with` block."""

    def __init__(self, call: Call, channel: Channel) -> None:
        self._call = call
        self._tags = itertools.count()
        self._send, messages = call.runtime.outbox()
        self._rpc = call.start(channel, "stream_stream", "Run", messages)

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._send(None)
        try:
            if failure is None:
                # Every request has its answer, so how the stream ends no longer matters.
                with contextlib.suppress(Error):
                    await self._call.read(self._rpc)
        finally:
            self._rpc.cancel()

    async def replica(self) -> str:
        """Which replica the stream has reached."""
        for key, value in await self._call.runtime.result(self._rpc.initial_metadata()) or ():
            if key == "warpline-replica":
                self._call.pool.answered = True
                return str(value)
        await self._read()  # Raises what kept the stream from opening.
        raise UnavailableError(f"{self._call.pool.target} is not a Warpline server")

    async def ask(
        self, kind: str, messages: Callable[[], Iterable[Parts]], accept: Accept | None = None
    ) -> pb.RunResponse:
        """Sends `messages()` as the RunRequest field `kind`, again while the replica is busy.

        `accept` gets each serialized `sample` or `gemm` reply. Returns the rest of the last reply.
        """
        backoff = Backoff(self._call)
        while True:
            reply = await self._exchange(kind, messages(), accept)
            if not reply.HasField("error"):
                return reply
            error = from_status(reply.error.code, reply.error.message)
            if not is_busy(error):
                raise error
            await backoff.pause_or_raise(error)

    async def _exchange(
        self, kind: str, messages: Iterable[Parts], accept: Accept | None
    ) -> pb.RunResponse:
        tagged = pb.RunRequest(tag=next(self._tags))
        self._send(b"".join(frame(tagged, **{kind: message})) for message in messages)
        while True:
            data = await self._read()
            if accept is None:
                return pb.RunResponse.FromString(data)
            reply, body = split(pb.RunResponse, memoryview(data), kind)
            if not reply.HasField("error"):
                accept(body)
            if reply.done:
                return reply

    async def _read(self) -> bytes:
        if (data := await self._call.read(self._rpc)) is None:
            raise UnavailableError(f"{self._call.pool.target} ended the stream")
        return data
