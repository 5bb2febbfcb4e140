"""A connected socket, with or without TLS, that never blocks."""

import collections
import contextlib
import itertools
import socket
import ssl
import weakref

import numpy as np

from warpline._fork import watch_forks
from warpline._target import Address
from warpline._wire import Parts

CONNECT_SECONDS = 20.0
_READ_BYTES = 512 << 10
_TLS_RECORD_BYTES = 16 << 10
# Up to this size, joining a write's parts is quicker than handing them over one by one.
_JOIN_BYTES = 256 << 10
_MAX_PARTS = 512  # Of one system call.


class Link:
    """Not thread-safe, apart from `shut_down`. Failures raise OSError."""

    def __init__(self, address: Address, tls: ssl.SSLContext | None, server_name: str) -> None:
        """Blocks until it has connected."""
        family, where = address
        self._socket = socket.socket(family, socket.SOCK_STREAM)
        # The descriptor stays open while any thread could still wait on it.
        weakref.finalize(self, self._socket.close)
        watch_forks(self)
        self.descriptor = self._socket.fileno()
        self.unsent: collections.deque[bytes | memoryview] = collections.deque()
        self._received = np.empty(_READ_BYTES, np.uint8).data
        self._socket.settimeout(CONNECT_SECONDS)
        self._socket.connect(where)
        if family != socket.AF_UNIX:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._tls: ssl.SSLObject | None = None
        if tls:
            # An SSLSocket would make a system call for each record.
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._decrypted = np.empty(_READ_BYTES + 2 * _TLS_RECORD_BYTES, np.uint8).data
            self._tls = tls.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
            self._shake_hands(self._tls)
        self._socket.setblocking(False)

    def _shake_hands(self, tls: ssl.SSLObject) -> None:
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return tls.do_handshake()  # Its last bytes leave with the first write.
            self._socket.sendall(self._outgoing.read())
            self._incoming.write(self._receive())

    def write(self, parts: Parts, size: int) -> None:
        """What the socket does not take at once stays in `unsent`, for `flush`."""
        if size <= _JOIN_BYTES:
            parts = [b"".join(parts)]
        if self._tls:
            for part in parts:
                rest = memoryview(part)
                while rest:
                    rest = rest[self._tls.write(rest) :]
            parts = [self._outgoing.read()]
        self.unsent += parts
        self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        while unsent:
            try:
                sent = self._socket.sendmsg(itertools.islice(unsent, _MAX_PARTS))
            except BlockingIOError:
                return
            while unsent and len(unsent[0]) <= sent:
                sent -= len(unsent.popleft())
            if sent:
                unsent[0] = memoryview(unsent[0])[sent:]
                return

    def read(self) -> memoryview:
        """What has arrived, which may be nothing. The next read overwrites it."""
        try:
            data = self._receive()
        except BlockingIOError:
            return self._received[:0]
        if not self._tls:
            return data
        self._incoming.write(data)
        size, room = 0, self._decrypted
        try:
            while self._incoming.pending:
                count: int = self._tls.read(_TLS_RECORD_BYTES, room[size:])  # type: ignore
                if not count:
                    break  # The peer has ended TLS, and will close the socket.
                size += count
        except ssl.SSLWantReadError:
            pass
        return room[:size]

    def _receive(self) -> memoryview:
        if not (size := self._socket.recv_into(self._received)):
            raise ConnectionResetError("the server closed the connection")
        return self._received[:size]

    def shut_down(self) -> None:
        """Ends the connection, and wakes whoever waits on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def forked(self) -> None:
        self._socket.close()
