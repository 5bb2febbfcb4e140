"""A client's threads, and a blocking RPC that its caller can walk away from."""

import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import grpc

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[], None] | None]


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while (work := inbox.get()) is not None:
        work()
        del work  # It may refer to the client, or to a large request.
        idle.append(inbox)


def _stop(inboxes: list[_Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)


class Threads:
    """Runs each piece of work at once, on an idle thread or a new one. Thread-safe.

    ThreadPoolExecutor would keep the process from exiting while one of its threads is stuck.
    """

    def __init__(self) -> None:
        self._inboxes: list[_Inbox] = []
        self._idle: list[_Inbox] = []
        weakref.finalize(self, _stop, self._inboxes).atexit = False

    def start(self, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            self._inboxes.append(inbox := _Inbox())
            arguments = (inbox, self._idle)
            threading.Thread(target=_serve, args=arguments, name="warpline", daemon=True).start()
        inbox.put(work)

    def submit(self, work: Callable[[], T]) -> "concurrent.futures.Future[T]":
        """As `start`, for work that may raise. It cannot be cancelled."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def complete() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self.start(complete)
        return future

    def close(self) -> None:
        """Each thread ends when it has finished its work. Later work gets a new one."""
        stopping, self._idle = self._inboxes.copy(), []
        self._inboxes.clear()
        _stop(stopping)


class OnHelper:
    """A blocking RPC on another thread, with the `result` and `cancel` of gRPC's futures.

    Those start a thread for each RPC, which makes a call a fifth slower.
    """

    def __init__(self, threads: Threads, rpc: Callable[[], bytes]) -> None:
        self._outcomes: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

        def run() -> None:
            try:
                self._outcomes.put(rpc())
            except Exception as error:
                self._outcomes.put(error)

        threads.start(run)

    def result(self) -> bytes:
        if isinstance(outcome := self._outcomes.get(), Exception):
            raise outcome
        return outcome

    def cancel(self) -> None:
        """The RPC itself runs on, until its reply, its deadline or the closing of its channel."""
        self._outcomes.put(grpc.FutureCancelledError())


class OnCaller:
    """As OnHelper, but `result` makes the RPC itself, so its write must not be able to stick."""

    def __init__(self, threads: Threads, rpc: Callable[[], bytes], channel: grpc.Channel) -> None:
        self._threads = threads
        self._rpc = rpc
        self._channel = channel
        self._ended = False

    def result(self) -> bytes:
        try:
            return self._rpc()
        finally:
            self._ended = True

    def cancel(self) -> None:
        """Closes the channel, since nothing else can interrupt a blocking RPC."""
        if not self._ended:
            self._threads.start(self._channel.close)
