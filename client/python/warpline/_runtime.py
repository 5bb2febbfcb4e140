"""The two ways to wait.

The client's logic is written once, as coroutines that wait only through a Runtime. With Asyncio
they are ordinary coroutines. With Blocking they never suspend, so `run` takes one to its end on the
calling thread, with no event loop.
"""

import asyncio
import concurrent.futures
import queue
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import grpc

from warpline._errors import DeadlineExceededError

T = TypeVar("T")
Worker = Callable[[], Coroutine[Any, Any, None]]
# Queues messages for a stream; each is drawn only when it is about to be sent. None ends them.
Send = Callable[[Iterable[bytes] | None], None]

_STUCK = "the timeout passed while the server was not reading"


class Runtime(Protocol):
    channels: Any  # The module that makes channels: grpc or grpc.aio.

    async def result(self, returned: Any) -> Any:
        """The outcome of a method that blocks in grpc and is awaited in grpc.aio."""

    async def read(self, stream: Any) -> bytes | None:
        """The next reply, or None after the last."""

    def outbox(self) -> tuple[Send, Any]:
        """A way to send, and the request iterator that it feeds."""

    async def sleep(self, seconds: float) -> None: ...

    async def gather(self, workers: Sequence[Worker]) -> None:
        """Runs the workers at the same time."""

    async def within(self, seconds: float, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Waits for `work` this long at most."""

    def close(self) -> None: ...


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking call suspended")


class Blocking:
    channels: Any = grpc

    def __init__(self) -> None:
        # Threads start only when none is idle. The bound is far off so that one stalled call's
        # workers cannot keep another call waiting past its deadline.
        self._threads = concurrent.futures.ThreadPoolExecutor(4096, "warpline")

    async def result(self, returned: Any) -> Any:
        return returned

    async def read(self, stream: Any) -> bytes | None:
        return next(stream, None)

    def outbox(self) -> tuple[Send, Any]:
        batches: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()

        def messages() -> Iterator[bytes]:
            while (batch := batches.get()) is not None:
                yield from batch

        return batches.put, messages()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def gather(self, workers: Sequence[Worker]) -> None:
        others = [self._threads.submit(run, worker()) for worker in workers[1:]]
        await workers[0]()
        for other in others:
            other.result()

    async def within(self, seconds: float, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        future = self._threads.submit(lambda: run(work()))
        if not concurrent.futures.wait([future], seconds).done:
            raise DeadlineExceededError(_STUCK)
        return future.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False)


class Asyncio:
    channels: Any = grpc.aio

    async def result(self, returned: Any) -> Any:
        return await returned

    async def read(self, stream: Any) -> bytes | None:
        reply = await stream.read()
        return reply if isinstance(reply, bytes) else None

    def outbox(self) -> tuple[Send, Any]:
        batches: asyncio.Queue[Iterable[bytes] | None] = asyncio.Queue()

        async def messages() -> AsyncIterator[bytes]:
            while (batch := await batches.get()) is not None:
                for message in batch:
                    yield message

        return batches.put_nowait, messages()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def gather(self, workers: Sequence[Worker]) -> None:
        await asyncio.gather(*(worker() for worker in workers))

    async def within(self, seconds: float, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        task = asyncio.create_task(work())
        try:
            done, _ = await asyncio.wait([task], timeout=seconds)
        finally:
            task.cancel()
        if not done:
            raise DeadlineExceededError(_STUCK)
        return task.result()

    def close(self) -> None:
        pass
