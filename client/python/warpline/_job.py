"""What an operation gives the dispatcher, and the two ways to send one of its row ranges."""

import functools
from collections.abc import Sequence
from typing import Literal, Protocol

from warpline._call import Call
from warpline._channel import Route
from warpline._rpc import Rpc
from warpline._stream import Stream
from warpline._wire import Parts
from warpline.v1 import warpline_pb2 as pb

Shape = tuple[int, ...]

# A request above this size may keep one of the server's receive slots for a noticeable time.
_LARGE_BYTES = 64 << 10


class Job(Protocol):
    """An operation on rows. Its ranges may run in any order, on any thread, and more than once."""

    @property
    def kind(self) -> Literal["sample", "score", "top", "gemm"]:
        """The field of RunRequest."""

    @property
    def row_count(self) -> int: ...

    @property
    def uses_shape(self) -> bool:
        """Whether a wrong idea of the weights' shape could make the server refuse a request."""

    @property
    def needs_shape(self) -> bool:
        """Whether the job has checks that only `cut` can make, and only given the shape."""

    def cut(self, weights_shape: Shape | None) -> Sequence[slice]:
        """Checks the job against the shape, if known, and forgets any replies so far."""

    def request(self, rows: slice, weights: str | None) -> Parts: ...

    def reply_bytes(self, rows: slice) -> int:
        """About how large the replies for these rows are."""

    def accept(self, rows: slice, reply: memoryview) -> None: ...


async def run_on_stream(stream: Stream, job: Job, rows: slice, weights: str | None) -> None:
    accept = functools.partial(job.accept, rows)
    is_whole = rows.stop - rows.start == job.row_count
    priority = pb.PRIORITY_INTERACTIVE if is_whole else pb.PRIORITY_BACKGROUND
    await stream.ask(job.kind, job.request(rows, weights), accept, job.reply_bytes(rows), priority)


async def run_anywhere(
    call: Call, route: Route, job: Job, rows: slice, weights: str | None
) -> None:
    """Runs the rows on the route's next replica, as an RPC of their own, which is quickest."""
    request = job.request(rows, weights)
    size = sum(map(len, request))
    is_large = size > _LARGE_BYTES
    # The server reads only a few such RPCs at once, for all its callers. A stream takes no slot.
    if is_large and not call.pool.large_unary.acquire(blocking=False):
        async with Stream(call, route) as stream:
            return await run_on_stream(stream, job, rows, weights)
    try:
        with Rpc(call, route, job.kind.capitalize(), b"".join(request)) as rpc:
            rpc.bytes_under_way = size + job.reply_bytes(rows)
            if job.kind == "gemm":
                while (reply := await rpc.read()) is not None:
                    job.accept(rows, memoryview(reply))
            else:
                job.accept(rows, memoryview(await rpc.reply()))
    finally:
        if is_large:
            call.pool.large_unary.release()
