"""A line: one Run stream that carries many callers' requests at once.

Requests that are waiting when the stream can take a message leave together, as a bundle. There is
no timer, and no thread of the line's own: callers do the writing and the reading.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
import math
import queue
import select
import struct
import threading
import time
from collections.abc import Callable
from typing import Protocol

from google.protobuf.message import DecodeError

from warpline._direct.http2 import Http2Stream
from warpline._errors import DeadlineExceededError
from warpline._replies import Reply, decode
from warpline._wire import Parts, prefix
from warpline.v1 import warpline_pb2 as pb

# A full bundle leaves at once, so that the server works while the next one is being made. With a
# few bytes for each request, this still fits a server's smallest limit on a message.
_BUNDLE_BYTES = 112 << 10
_BUNDLE_REQUESTS = 1024

# All in seconds.
_GRACE = 0.05  # Lets the server's own error for a deadline, which says more, come first.
_LONGEST_TIMEOUT = 1e8
_LONGEST_WAIT = 0.25  # Another thread may bring a call's deadline forward.
_LATE = 0.5  # After this much silence, the server is probed.
_PROBE_SECONDS = 1.25

_BROKEN = (OSError, struct.error, DecodeError, IndexError)
_TOO_LATE = "the timeout passed with no answer"


class _Timed(Protocol):
    deadline: float


class Line:
    """What the lines for threads and for tasks share."""

    def __init__(self, stream: Http2Stream) -> None:
        self.usable = True  # Whether it takes new requests.
        self.ended = False
        self._stream = stream
        self._io = threading.Lock()  # For the stream. Its holder never waits.
        self._tags = itertools.count(1)
        # By tag: the replies so far, and what to call after the last one.
        self._pending: dict[int, tuple[list[Reply], Callable[[None], None]]] = {}
        self._unsent: collections.deque[tuple[int, Parts, int]] = collections.deque()
        self._reads_at_request = -1  # While this is `stream.reads`, something is unanswered.
        self._quiet = (-1, math.inf)  # A count of reads, and when a tick first saw it.
        self._probed_at = math.inf
        self._server_is_old = False

    async def ask(
        self, call: _Timed, kind: str, message: Parts, size: int, priority: pb.Priority
    ) -> list[Reply] | None:
        """Sends `size` bytes as the RunRequest field `kind`. None if the line is lost first."""
        raise NotImplementedError

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def end(self) -> None:
        """Loses the requests that are under way."""
        self.usable, self.ended = False, True
        self.shut_down()
        for _, wake in list(self._pending.values()):
            wake(None)

    def close(self) -> None:
        """As `end`, because the client is closing."""
        self.end()

    def shut_down(self) -> None:
        """Makes the line end soon. Any thread may call it."""
        self._stream.link.shut_down()

    def tick(self, now: float) -> bool:
        """Keeps the connection in order, several times a second. True if it is of no use."""
        self._read_if_free()
        if not self.usable and not self._pending:
            self.end()
        reads = self._stream.reads
        if reads != self._quiet[0] or not (self._pending or reads == self._reads_at_request):
            self._quiet, self._probed_at = (reads, now), math.inf
        elif now - self._quiet[1] >= _LATE and self._probed_at == math.inf:
            self._probed_at = now
            self._use_stream(self._stream.probe)
        is_silent = not self.ended and now - self._probed_at >= _PROBE_SECONDS
        return is_silent or self._server_is_old

    def _add(
        self,
        deadline: float,
        kind: str,
        message: Parts,
        size: int,
        priority: pb.Priority,
        waiter: tuple[list[Reply], Callable[[None], None]],
    ) -> int:
        tag = next(self._tags)
        request = pb.RunRequest(tag=tag, priority=priority)
        if deadline != math.inf and (left := deadline - time.monotonic()) < _LONGEST_TIMEOUT:
            request.timeout_us = int(max(left * 1e6, 1))
        head = request.SerializeToString() + prefix(pb.RunRequest, kind, size)
        self._pending[tag] = waiter
        self._unsent.append((tag, [head, *message], len(head) + size))
        return tag

    def _cancel(self, tag: int) -> None:
        """If the request has not left yet, it never does, and the server ignores this."""
        if self._pending.pop(tag, None):
            message = pb.RunRequest(tag=tag, cancel=pb.Cancel()).SerializeToString()
            self._unsent.append((0, [message], len(message)))
            self._send()

    def _send(self) -> None:
        """A thread that finds the stream in use leaves its request to the one that has it."""
        while self._unsent and not (self._stream.congested or self.ended):
            if not self._io.acquire(blocking=False):
                return
            try:
                self._send_bundle()
            except _BROKEN:
                self.end()
            finally:
                self._io.release()

    def _send_bundle(self) -> None:
        unsent, total = self._unsent, 0
        taken: list[tuple[Parts, int]] = []
        while unsent and len(taken) < _BUNDLE_REQUESTS:
            if taken and total + unsent[0][2] > _BUNDLE_BYTES:
                break
            tag, parts, size = unsent.popleft()
            if not tag or tag in self._pending:
                taken.append((parts, size))
                total += size
        if len(taken) > 1:
            bundle: Parts = []
            for parts, size in taken:
                bundle.append(key := prefix(pb.RunRequest, "bundle", size))
                bundle += parts
                total += len(key)
            self._stream.send(bundle, total)
        elif taken:
            self._stream.send(*taken[0])
        self._reads_at_request = self._stream.reads

    def _use_stream(self, use: Callable[[], None]) -> None:
        # Ctrl-C can leave the lock held, but then it ends the line too.
        while not self.ended:
            if self._io.acquire(timeout=_LONGEST_WAIT):
                try:
                    use()
                except _BROKEN:
                    self.end()
                finally:
                    self._io.release()
                return self._send()

    def _read_if_free(self) -> None:
        raise NotImplementedError

    def _read(self) -> None:
        stream, pending = self._stream, self._pending
        for message in stream.receive():
            for reply in decode(message):
                response = reply[0]
                if waiter := pending.get(tag := response.tag):
                    waiter[0].append(reply)
                    if response.done:
                        pending.pop(tag, None)
                        waiter[1](None)
                elif not tag:
                    self._server_is_old = True
                    raise ConnectionError("the server is too old to read a bundle")
        if stream.ended:
            raise ConnectionError("the stream has ended")
        if stream.going_away:
            self.usable = False
        if stream.congested:
            stream.flush()


def _complete(replies: list[Reply]) -> list[Reply] | None:
    return replies if replies and replies[-1][0].done else None


class ThreadLine(Line):
    """One waiting thread at a time reads for all, so a lone caller never wakes another thread."""

    def __init__(self, stream: Http2Stream) -> None:
        super().__init__(stream)
        self._reading = threading.Lock()
        self._poller = select.poll()

    async def ask(
        self, call: _Timed, kind: str, message: Parts, size: int, priority: pb.Priority
    ) -> list[Reply] | None:
        replies: list[Reply] = []
        wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            tag = self._add(call.deadline, kind, message, size, priority, (replies, wakes.put))
            self._send()
            while tag in self._pending and not self.ended:
                if (left := call.deadline + _GRACE - time.monotonic()) <= 0:
                    self._cancel(tag)
                    break
                self._wait(tag, wakes, min(left, _LONGEST_WAIT))
            else:
                return _complete(replies)
        except BaseException:
            self.end()  # Ctrl-C may have come halfway through a frame.
            raise
        finally:
            self._find_a_reader()
        raise DeadlineExceededError(_TOO_LATE)

    def _wait(self, tag: int, wakes: "queue.SimpleQueue[None]", seconds: float) -> None:
        link = self._stream.link
        if self._reading.acquire(blocking=False):
            try:
                if tag in self._pending:  # The last reader may have brought the reply just now.
                    events = select.POLLIN | select.POLLOUT if link.unsent else select.POLLIN
                    self._poller.register(link.descriptor, events)
                    self._poller.poll(seconds * 1000)
                    self._use_stream(self._read)
            finally:
                self._reading.release()
        elif link.unsent:
            # The reader may have begun to wait before the socket filled.
            poller = select.poll()
            poller.register(link.descriptor, select.POLLOUT)
            poller.poll(min(seconds, _GRACE) * 1000)
            self._use_stream(self._stream.flush)
        else:
            try:  # noqa: SIM105 (suppress is slow)
                wakes.get(timeout=seconds)
            except queue.Empty:
                pass

    def _find_a_reader(self) -> None:
        if self._pending and not self._reading.locked():
            for _, wake in list(self._pending.values())[:1]:
                wake(None)

    def _read_if_free(self) -> None:
        if self._reading.acquire(blocking=False):
            try:
                self._use_stream(self._read)
            finally:
                self._reading.release()
            self._find_a_reader()


def _settle(future: "asyncio.Future[bool]", in_time: bool | None = None) -> None:
    if not future.done():
        future.set_result(in_time is not False)


class TaskLine(Line):
    """Requests that are made in one turn of the loop leave together. It may be made elsewhere."""

    def __init__(self, stream: Http2Stream, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(stream)
        self._loop = loop
        self._is_closed = False
        self._is_watched = False  # Whether the loop calls us when the socket has data.
        self._awaits_room = False  # The same, for room.
        self._will_send = False
        self._gathered_bytes = 0

    async def ask(
        self, call: _Timed, kind: str, message: Parts, size: int, priority: pb.Priority
    ) -> list[Reply] | None:
        loop, deadline = self._loop, call.deadline
        if not self._is_watched and not self.ended:
            self._is_watched = True
            loop.add_reader(self._stream.link.descriptor, self._use_stream, self._read)
        replies: list[Reply] = []
        future: asyncio.Future[bool] = loop.create_future()
        wake = functools.partial(_settle, future)
        if self._gathered_bytes + size > _BUNDLE_BYTES:
            self._send()
        tag = self._add(deadline, kind, message, size, priority, (replies, wake))
        self._gathered_bytes += self._unsent[-1][2]
        if self.ended:  # Since it was picked, or in that send.
            wake(None)
        elif len(self._pending) == 1:
            self._send()
        elif not self._will_send:
            self._will_send = True
            loop.call_soon(self._send_gathered)
        timer = None
        if deadline != math.inf:
            timer = loop.call_later(deadline + _GRACE - time.monotonic(), wake, False)
        try:
            in_time = await future
        except asyncio.CancelledError:
            self._cancel(tag)
            raise
        finally:
            if timer:
                timer.cancel()
        if (complete := _complete(replies)) is None:
            self._cancel(tag)
            if self._is_closed:
                raise asyncio.CancelledError
            if not in_time:
                raise DeadlineExceededError(_TOO_LATE)
        return complete

    def _send_gathered(self) -> None:
        self._will_send = False
        self._send()

    def _send(self) -> None:
        self._gathered_bytes = 0
        super()._send()
        link = self._stream.link
        if bool(link.unsent) != self._awaits_room and not self.ended:
            self._awaits_room = not self._awaits_room
            if self._awaits_room:
                self._loop.add_writer(link.descriptor, self._use_stream, self._stream.flush)
            else:
                self._loop.remove_writer(link.descriptor)

    def _read_if_free(self) -> None:
        self._use_stream(self._read)

    def end(self) -> None:
        if self._is_watched and not self.ended:
            self._loop.remove_reader(self._stream.link.descriptor)
        if self._awaits_room and not self.ended:
            self._loop.remove_writer(self._stream.link.descriptor)
        with contextlib.suppress(RuntimeError):  # The loop has closed, and its tasks with it.
            super().end()

    def close(self) -> None:
        self._is_closed = True
        self.end()
