"""Tells a client's server about regions, over the socket PATH.regions, and keeps a pool of them."""

import concurrent.futures
import contextlib
import math
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable

from google.protobuf.message import DecodeError

from warpline._fork import watch_forks
from warpline._shared.memory import Memfd, Region
from warpline._threads import Threads
from warpline.v1 import warpline_pb2 as pb

_POOL_BYTES = 256 << 20
_POOL_REGIONS = 64  # Each holds a file descriptor.

# All in seconds.
_ANSWER_SECONDS = 60.0
_BETWEEN_TRIES = 2.0  # After finding no socket, or being refused.


class Offer:
    """One try at adding a region to the server."""

    def __init__(self) -> None:
        self.outcome: concurrent.futures.Future[bool] = concurrent.futures.Future()  # If it worked.
        self.made_at = time.monotonic()
        self.accepted = False  # The same, and quicker to ask.

    @property
    def may_be_repeated(self) -> bool:
        has_failed = self.outcome.done() and not self.accepted
        return has_failed and time.monotonic() >= self.made_at + _BETWEEN_TRIES


class Regions:
    """Thread-safe, and never blocks: the socket is used by threads in the background."""

    def __init__(self, path: str) -> None:
        self.key = secrets.token_hex(16)
        self.connection = 0  # Changes when the server forgets our regions.
        self._path = path + ".regions"
        self._threads = Threads()
        self._mutex = threading.Lock()  # For what follows.
        self._offers: dict[int, Offer] = {}  # By region number.
        self._absent_until = -math.inf
        self._spare: list[Region] = []  # The pool's free regions, the longest unused first.
        self._pool_bytes = 0  # These two include the regions that are lent.
        self._pool_regions = 0
        self._freed: list[int] = []  # Regions to remove. Finalizers add to it, with no lock.
        self._talking = threading.Lock()  # For what follows.
        self._socket: socket.socket | None = None
        self._close_socket: Callable[[], object] = lambda: None
        self._socket_connection = 0
        watch_forks(self)

    @property
    def may_exist(self) -> bool:
        """False for a while after the server turned out to have no socket for regions."""
        return time.monotonic() >= self._absent_until

    @property
    def is_lending(self) -> bool:
        """Whether any of the pool is in use, and so will come back."""
        with self._mutex:
            return self._pool_bytes > sum(map(len, self._spare))

    def offer(self, memfd: Memfd) -> Offer:
        """Begins to add a region to the server, unless that is done or was tried just now."""
        if (offer := self._offers.get(memfd.number)) and offer.accepted:
            return offer
        with self._mutex:
            offer = self._offers.get(memfd.number)
            if offer is None:
                weakref.finalize(memfd, self._freed.append, memfd.number).atexit = False
            elif not offer.may_be_repeated:
                return offer
            self._offers[memfd.number] = new = Offer()
        self._threads.start(lambda: self._add(memfd, new))
        return new

    def start_over(self, connection: int) -> None:
        """The server lacks a region of this connection, so another has taken its place."""
        with self._mutex:
            if connection == self.connection:
                self.connection += 1
                self._offers = {}

    def borrow(self, size: int) -> Region | None:
        """A region of the pool with at least this size, unless the pool is used up."""
        size = 1 << (size - 1).bit_length()
        with self._mutex:
            for index in reversed(range(len(self._spare))):
                if len(self._spare[index]) == size:
                    return self._spare.pop(index)
            if self._pool_bytes - sum(map(len, self._spare)) + size > _POOL_BYTES:
                return None
            while self._pool_bytes + size > _POOL_BYTES or self._pool_regions == _POOL_REGIONS:
                if not self._spare:
                    return None
                self._pool_regions -= 1
                self._pool_bytes -= len(self._spare.pop(0))
            try:
                region = Region(size)
            except OSError:  # Such as too many open files.
                return None
            self._pool_bytes += size
            self._pool_regions += 1
            return region

    def give_back(self, region: Region, *, reusable: bool) -> None:
        with self._mutex:
            if reusable and self._absent_until != math.inf:
                self._spare.append(region)
            else:
                self._pool_bytes -= len(region)
                self._pool_regions -= 1

    def tick(self) -> None:
        """Lets the server free the regions that are gone here."""
        if self._freed and not self._talking.locked():
            self._threads.submit(lambda: self._talk(self._remove_freed))

    def close(self) -> None:
        self._absent_until = math.inf
        self._spare = []
        if connected := self._socket:
            with contextlib.suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)  # Wakes a thread that waits for an answer.
        self._threads.close()

    def forked(self) -> None:
        self._spare = []
        self._disconnect()

    def _add(self, memfd: Memfd, offer: Offer) -> None:
        def add() -> None:
            self._remove_freed()  # They count against the server's limit.
            if self._socket is None and not self._connect():
                return
            if self._offers.get(memfd.number) is offer:
                request = pb.RegionRequest(add=memfd.number)
                offer.accepted = not self._ask(request, [memfd.descriptor]).HasField("error")

        if not self._talk(add):
            # The server has gone since the last exchange, and there may be a new one.
            with self._mutex:
                self._offers.setdefault(memfd.number, offer)
            self._talk(add)
        offer.outcome.set_result(offer.accepted)

    def _talk(self, exchange: Callable[[], None]) -> bool:
        """False if the connection was lost."""
        with self._talking:
            if self._socket_connection != self.connection:
                self._disconnect()
                self._socket_connection = self.connection
            try:
                exchange()
            except (OSError, DecodeError):
                self._disconnect()
                self.start_over(self._socket_connection)
                return False
            return True

    def _connect(self) -> bool:
        if not self.may_exist:
            return False
        try:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._close_socket = weakref.finalize(self, self._socket.close)
            self._socket.settimeout(_ANSWER_SECONDS)
            self._socket.connect(self._path)
        except OSError:
            self._disconnect()
            self._absent_until = max(self._absent_until, time.monotonic() + _BETWEEN_TRIES)
        return self._socket is not None

    def _disconnect(self) -> None:
        if self._socket:
            self._close_socket()
            self._socket = None

    def _remove_freed(self) -> None:
        while self._freed:
            offer = self._offers.pop(number := self._freed.pop(), None)
            if offer and offer.accepted and self._socket:
                self._ask(pb.RegionRequest(remove=number), [])

    def _ask(self, request: pb.RegionRequest, descriptors: list[int]) -> pb.RegionResponse:
        assert self._socket
        request.key = self.key
        if descriptors:
            socket.send_fds(self._socket, [request.SerializeToString()], descriptors)
        else:
            self._socket.send(request.SerializeToString())
        if not (answer := self._socket.recv(4096)):
            raise ConnectionResetError("the server closed the connection")
        return pb.RegionResponse.FromString(answer)
