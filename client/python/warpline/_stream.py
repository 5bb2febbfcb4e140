"""A Run stream: the way to make several requests of the same replica."""

import contextlib
import itertools
from collections.abc import Callable, Iterable

from warpline._call import Backoff, Call
from warpline._channel import Route
from warpline._errors import Error, ResourceExhaustedError, UnavailableError
from warpline._replies import Reply, decode, error_of
from warpline._rpc import Rpc
from warpline._wire import Parts, frame
from warpline.v1 import warpline_pb2 as pb

# Cancels a tag that is never used. It has no reply, but shows the server that we are still here.
_SIGN_OF_LIFE = pb.RunRequest(tag=2**64 - 1, cancel=pb.Cancel()).SerializeToString()


class Stream:
    """Carries one request at a time. It opens when made, and ends with its `async with` block."""

    def __init__(self, call: Call, route: Route, *, outlives_deadline: bool = False) -> None:
        self.call = call
        self._tags = itertools.count()
        self._at_end: list[tuple[str, Parts]] = []
        self._send, messages = call.runtime.outbox()
        options = {"timeout": None} if outlives_deadline else {}
        self._rpc = Rpc(call, route, "Run", messages, **options)

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await self.close(gracefully=failure is None)

    async def close(self, *, gracefully: bool = True) -> None:
        """Closing gracefully waits until the server has freed what the stream owned."""
        self._rpc.while_idle = None
        if not self.call.pool.is_usable():
            self._send(None)
            return
        with self._rpc:
            self._send([self._tagged(next(self._tags), *request) for request in self._at_end])
            self._send(None)
            self._rpc.bytes_under_way = 0
            # Every request has its answer, so how the stream ends no longer matters.
            with contextlib.suppress(Error):
                while gracefully and await self._rpc.read() is not None:
                    pass

    def own(self, undo: str, weights_id: str) -> None:
        """Notes that the stream keeps weights on its replica, which the request `undo` frees.

        The end of the stream would free them too, but only some time after the call has returned.
        """
        self._at_end.append((undo, [weights_id.encode()]))
        self._rpc.while_idle = lambda: self._send([_SIGN_OF_LIFE])

    async def replica(self) -> str:
        """Which replica the stream has reached."""
        if (replica := await self._rpc.header("warpline-replica")) is not None:
            return replica
        await self._read()  # Raises what kept the stream from opening.
        raise UnavailableError(f"{self.call.pool.target} is not a Warpline server")

    async def ask(
        self,
        kind: str,
        message: Parts,
        *,
        size: int = 0,
        priority: pb.Priority = pb.PRIORITY_UNSPECIFIED,
    ) -> list[Reply]:
        """As `ask_in_parts`, for a request of one message. `size` need only cover the replies."""
        size = max(size, sum(map(len, message)))
        return await self.ask_in_parts(kind, lambda: [message], size, priority)

    async def ask_for_weights(self, kind: str, message: Parts) -> pb.TensorInfo:
        return (await self.ask(kind, message))[-1][0].put.tensor

    async def ask_in_parts(
        self,
        kind: str,
        messages: Callable[[], Iterable[Parts]],
        size: int,
        priority: pb.Priority = pb.PRIORITY_UNSPECIFIED,
    ) -> list[Reply]:
        """Sends `messages()` as the RunRequest field `kind`, again while the replica is busy.

        `size` is about how many bytes travel, in both directions.
        """
        self._rpc.bytes_under_way = size
        backoff = Backoff(self.call)
        while True:
            replies = await self._exchange(kind, messages(), priority)
            if not (last := replies[-1][0]).HasField("error"):
                return replies
            if not isinstance(error := error_of(last), ResourceExhaustedError):
                raise error  # If it may be retried, then on another stream.
            await backoff.pause_or_raise(error)

    async def _exchange(
        self, kind: str, messages: Iterable[Parts], priority: pb.Priority
    ) -> list[Reply]:
        tag, ended = next(self._tags), False
        # The rest of a refused upload is not worth sending.
        wanted = itertools.takewhile(lambda _: not ended, messages)
        self._send(self._tagged(tag, kind, message, priority) for message in wanted)
        try:
            replies = decode(await self._read())
            while not replies[-1][0].done:
                replies += decode(await self._read())
            return replies
        finally:
            ended = True

    @staticmethod
    def _tagged(
        tag: int, kind: str, message: Parts, priority: pb.Priority = pb.PRIORITY_UNSPECIFIED
    ) -> bytes:
        return b"".join(frame(pb.RunRequest(tag=tag, priority=priority), **{kind: message}))

    async def _read(self) -> bytes:
        if (data := await self._rpc.read()) is None:
            raise UnavailableError(f"{self.call.pool.target} ended the stream")
        return data
