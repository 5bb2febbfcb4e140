"""The two ways to wait.

The client's logic is written once, as coroutines that wait only through a Runtime. With Asyncio
they are ordinary coroutines. With Blocking they never suspend, so `run` takes one to its end on the
calling thread, with no event loop.
"""

import asyncio
import concurrent.futures
import functools
import queue
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

import grpc

from warpline._direct.http2 import Http2Stream
from warpline._direct.line import Line, TaskLine, ThreadLine
from warpline._threads import OnCaller, OnHelper, Threads

T = TypeVar("T")
Worker = Callable[[], Coroutine[Any, Any, None]]
# Queues messages for a stream; each is drawn only when it is about to be sent. None ends them.
Send = Callable[[Iterable[bytes] | None], None]

# gRPC cannot close a channel while a write is stuck in its socket, so closing waits only this long.
_CLOSE_SECONDS = 0.25
_STOP_SECONDS = 2.0  # Workers notice within a tick of the watchdog.
# A smaller copy takes less time than the way to another thread and back.
_LONG_COPY_BYTES = 1 << 20


class Runtime(Protocol):
    channels: Any  # The module that makes channels: grpc or grpc.aio.

    def check_caller(self) -> None:
        """Raises if the channels that were opened so far cannot be used from here."""

    def make_line(self, stream: Http2Stream) -> Line:
        """Any thread may call it."""

    def start_unary(self, method: Any, request: bytes, options: dict[str, Any]) -> Any:
        """Starts an RPC that can be polled with `done` and ended with `cancel`."""

    def start_quickly(
        self, method: Any, request: bytes, options: dict[str, Any], channel: Any, can_stick: bool
    ) -> Any:
        """As `start_unary`, but cheaper. It cannot be polled, and `cancel` may close `channel`.

        `can_stick` says whether the write could block if the server stopped reading.
        """

    async def reply(self, unary: Any) -> bytes:
        """Waits for the reply of a unary RPC."""

    async def read(self, stream: Any) -> bytes | None:
        """The next reply, or None after the last."""

    async def result(self, returned: Any) -> Any:
        """The outcome of a method that blocks in grpc and is awaited in grpc.aio."""

    def outbox(self) -> tuple[Send, Any]:
        """A way to send, and the request iterator that it feeds."""

    async def sleep(self, seconds: float) -> None: ...

    async def wait(self, future: "concurrent.futures.Future[Any]", seconds: float) -> None:
        """Returns when `future` is done, or after `seconds`."""

    async def compute(self, size: int, copy: Callable[..., None], *arguments: Any) -> None:
        """Calls `copy`, which moves `size` bytes, beside other workers. It never outlasts this."""

    async def gather(self, workers: Sequence[Worker], stop: Callable[[], None]) -> None:
        """Runs the workers at the same time. `stop` makes them end, if the caller has to leave."""

    def current_task(self) -> "asyncio.Task[Any] | None":
        """None if waits do not run in tasks."""

    def spawn(self, work: Worker) -> None:
        """Runs `work` in the background. It never keeps the process from exiting."""

    def repeat(self, seconds: float, method: Callable[[], None]) -> None:
        """Calls `method` at this interval, until `close` or until its object is collected."""

    async def close(self) -> None:
        """Gives the background work a moment to end."""


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking call suspended")


def _call_if_alive(reference: "weakref.WeakMethod[Callable[[], None]]") -> bool:
    if method := reference():
        method()
    return method is not None


class Blocking:
    channels: Any = grpc

    def __init__(self) -> None:
        self._threads = Threads()
        self._background: set[concurrent.futures.Future[None]] = set()
        self._closed = threading.Event()

    def check_caller(self) -> None:
        """Any thread will do."""

    def make_line(self, stream: Http2Stream) -> Line:
        return ThreadLine(stream)

    def start_unary(self, method: Any, request: bytes, options: dict[str, Any]) -> Any:
        return method.future(request, **options)

    def start_quickly(
        self, method: Any, request: bytes, options: dict[str, Any], channel: Any, can_stick: bool
    ) -> Any:
        # While its write is stuck, a blocking RPC outlasts its deadline and even its channel.
        rpc = functools.partial(method, request, **options)
        return OnHelper(self._threads, rpc) if can_stick else OnCaller(self._threads, rpc, channel)

    async def reply(self, unary: Any) -> bytes:
        return cast(bytes, unary.result())

    async def read(self, stream: Any) -> bytes | None:
        return next(stream, None)

    async def result(self, returned: Any) -> Any:
        return returned

    def outbox(self) -> tuple[Send, Any]:
        batches: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()

        def messages() -> Iterator[bytes]:
            while (batch := batches.get()) is not None:
                yield from batch

        return batches.put, messages()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, future: "concurrent.futures.Future[Any]", seconds: float) -> None:
        concurrent.futures.wait([future], seconds)

    async def compute(self, size: int, copy: Callable[..., None], *arguments: Any) -> None:
        copy(*arguments)

    async def gather(self, workers: Sequence[Worker], stop: Callable[[], None]) -> None:
        others = []
        try:
            for worker in workers[1:]:
                others.append(self._submit(worker))
            await workers[0]()
            for other in others:
                other.result()
        except BaseException:
            # Ctrl-C reaches only the caller's thread, and the others may be writing to its arrays.
            stop()
            concurrent.futures.wait(others, _STOP_SECONDS)
            raise

    def current_task(self) -> None:
        return None

    def spawn(self, work: Worker) -> None:
        self._background.add(future := self._submit(work))
        future.add_done_callback(self._background.discard)

    def _submit(self, work: Worker) -> "concurrent.futures.Future[None]":
        return self._threads.submit(lambda: run(work()))

    def repeat(self, seconds: float, method: Callable[[], None]) -> None:
        reference, closed = weakref.WeakMethod(method), self._closed

        def loop() -> None:
            while not closed.wait(seconds) and _call_if_alive(reference):
                pass

        threading.Thread(target=loop, name="warpline", daemon=True).start()

    async def close(self) -> None:
        self._closed.set()
        concurrent.futures.wait(self._background.copy(), _CLOSE_SECONDS)
        self._threads.close()


class Asyncio:
    channels: Any = grpc.aio

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._background: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._threads = Threads()

    def check_caller(self) -> None:
        loop = asyncio.get_running_loop()
        self._loop = self._loop or loop
        if loop is not self._loop:
            raise RuntimeError("this AsyncClient belongs to another event loop; make one for each")

    def make_line(self, stream: Http2Stream) -> Line:
        assert self._loop, "a call has begun"
        return TaskLine(stream, self._loop)

    def start_unary(self, method: Any, request: bytes, options: dict[str, Any]) -> Any:
        return method(request, **options)

    def start_quickly(
        self, method: Any, request: bytes, options: dict[str, Any], channel: Any, can_stick: bool
    ) -> Any:
        return method(request, **options)

    async def reply(self, unary: Any) -> bytes:
        return cast(bytes, await unary)

    async def read(self, stream: Any) -> bytes | None:
        reply = await stream.read()
        return reply if isinstance(reply, bytes) else None

    async def result(self, returned: Any) -> Any:
        return await returned

    def outbox(self) -> tuple[Send, Any]:
        batches: asyncio.Queue[Iterable[bytes] | None] = asyncio.Queue()

        async def messages() -> AsyncIterator[bytes]:
            while (batch := await batches.get()) is not None:
                for message in batch:
                    yield message

        return batches.put_nowait, messages()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait(self, future: "concurrent.futures.Future[Any]", seconds: float) -> None:
        await asyncio.wait([asyncio.wrap_future(future)], timeout=seconds)

    async def compute(self, size: int, copy: Callable[..., None], *arguments: Any) -> None:
        if size < _LONG_COPY_BYTES:
            return copy(*arguments)
        future = self._threads.submit(lambda: copy(*arguments))
        try:
            await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            concurrent.futures.wait([future])  # A copy is over in moments.
            raise

    async def gather(self, workers: Sequence[Worker], stop: Callable[[], None]) -> None:
        try:
            await asyncio.gather(*(worker() for worker in workers))
        except BaseException:
            stop()
            raise

    def current_task(self) -> "asyncio.Task[Any] | None":
        return asyncio.current_task()

    def spawn(self, work: Worker) -> None:
        task = asyncio.create_task(work())
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def repeat(self, seconds: float, method: Callable[[], None]) -> None:
        reference, loop = weakref.WeakMethod(method), asyncio.get_running_loop()

        def fire() -> None:
            if _call_if_alive(reference):
                self._timer = loop.call_later(seconds, fire)

        self._timer = loop.call_later(seconds, fire)

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._threads.close()
        loop = asyncio.get_running_loop()
        if tasks := [task for task in self._background if task.get_loop() is loop]:
            await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)
        for task in tasks:
            task.cancel()
