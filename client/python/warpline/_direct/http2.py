"""As much of HTTP/2 (RFC 9113) as a client needs for a connection that has a single gRPC stream.

The server's headers are never decoded. The first ones show that the stream is open, and however it
ends, its requests are made again through grpcio.
"""

import base64
import collections
import select
import struct
import time
from collections.abc import Iterable

import numpy as np

from warpline._direct.link import CONNECT_SECONDS, Link
from warpline._wire import Parts, varint

Headers = Iterable[tuple[str, str | bytes]]

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS, _PADDED = 1, 1, 4, 8
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 2, 4, 5
_DEFAULT_WINDOW, _DEFAULT_FRAME_BYTES = 65535, 16384
_STREAM = 1
# Replies are bounded by what was asked for, so we never hold the server back.
_OUR_WINDOW, _OUR_FRAME_BYTES = 1 << 30, (1 << 24) - 1

_FRAME = struct.Struct(">IBI")  # The size with the type in its low byte, the flags, the stream.
_MESSAGE = struct.Struct(">BI")  # gRPC's: whether it is compressed, and its size.
_SETTING = struct.Struct(">HI")
_WORD = struct.Struct(">I")


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return _FRAME.pack(len(body) << 8 | kind, flags, stream) + body


def _literal(text: bytes) -> bytes:
    """A string in HPACK (RFC 7541), whose sizes go on as varints after the first seven bits."""
    return (bytes([len(text)]) if len(text) < 127 else b"\x7f" + varint(len(text) - 127)) + text


def _opening(headers: Headers) -> bytes:
    block = b""
    for name, value in headers:
        text = value.encode() if isinstance(value, str) else base64.b64encode(value).rstrip(b"=")
        block += b"\0" + _literal(name.encode()) + _literal(text)
    settings = {
        _ENABLE_PUSH: 0,
        _INITIAL_WINDOW_SIZE: _OUR_WINDOW,
        _MAX_FRAME_SIZE: _OUR_FRAME_BYTES,
    }
    return (
        _PREFACE
        + _frame(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*one) for one in settings.items()))
        + _frame(_WINDOW_UPDATE, 0, 0, _WORD.pack(_OUR_WINDOW - _DEFAULT_WINDOW))
        + _frame(_HEADERS, _END_HEADERS, _STREAM, block)
    )


class Http2Stream:
    """Only its constructor blocks. Not thread-safe. Failures raise OSError or struct.error."""

    def __init__(self, link: Link, headers: Headers) -> None:
        """Waits for the server's headers, so a frozen replica is never given a request."""
        self.link = link
        self.going_away = False  # The server wants no new work on this connection.
        self.ended = False
        self.reads = 0  # Those that brought something.
        self._open = False
        # Sending.
        self._windows = [_DEFAULT_WINDOW, _DEFAULT_WINDOW]  # The connection's and the stream's.
        self._initial_window = _DEFAULT_WINDOW
        self._frame_bytes = _DEFAULT_FRAME_BYTES
        self._held: collections.deque[bytes | memoryview] = collections.deque()  # By the windows.
        # Receiving.
        self._unparsed = b""  # The start of a frame.
        self._data_left = 0  # Of the DATA frame that is arriving.
        self._to_grant = 0
        self._prefix = b""  # The start of a message's prefix.
        self._message = self._missing = memoryview(b"")  # One that is arriving, and its rest.

        self._write(_opening(headers))
        poller, give_up = select.poll(), time.monotonic() + CONNECT_SECONDS
        while not self._open:
            poller.register(link.descriptor, select.POLLIN | select.POLLOUT * bool(link.unsent))
            if self.ended or not poller.poll(max(give_up - time.monotonic(), 0) * 1000):
                raise ConnectionError("the stream did not open")
            link.flush()
            self.receive()

    @property
    def congested(self) -> bool:
        return bool(self._held or self.link.unsent)

    def send(self, message: Parts, size: int) -> None:
        prefix, windows = _MESSAGE.pack(0, size), self._windows
        size += _MESSAGE.size
        if self._held or size > min(windows[0], windows[1], self._frame_bytes):
            self._held += [prefix, *message]
            return self.flush()
        windows[0] -= size
        windows[1] -= size
        header = _FRAME.pack(size << 8 | _DATA, 0, _STREAM)
        self.link.write([header, prefix, *message], _FRAME.size + size)

    def flush(self) -> None:
        """Sends what the socket and the windows now have room for."""
        self.link.flush()
        held, windows = self._held, self._windows
        frames: Parts = []
        while held and (room := min(*windows, self._frame_bytes)) > 0:
            body: Parts = []
            size = 0
            while held and size < room:
                part = memoryview(held.popleft())
                if size + len(part) > room:
                    held.appendleft(part[room - size :])
                body.append(part[: room - size])
                size += len(body[-1])
            windows[0] -= size
            windows[1] -= size
            frames += [_FRAME.pack(size << 8 | _DATA, 0, _STREAM), *body]
        if frames:
            self.link.write(frames, sum(map(len, frames)))

    def probe(self) -> None:
        """Makes a live server answer. It would hang up on frequent pings, but not on these."""
        self._write(_frame(_SETTINGS, 0, 0))

    def _write(self, frames: bytes) -> None:
        self.link.write([frames], len(frames))

    def receive(self) -> list[bytes | memoryview]:
        """Reads once, and returns the messages that this completes."""
        messages: list[bytes | memoryview] = []
        if not (data := self.link.read()):
            return messages
        self.reads += 1
        if self._unparsed:
            data = memoryview(self._unparsed + data)
        at, end = 0, len(data)
        while at < end:
            if self._data_left:
                piece = data[at : at + self._data_left]
                at += len(piece)
                self._data_left -= len(piece)
                self._take_data(piece, messages)
                continue
            if (body := at + _FRAME.size) > end:
                break
            word, flags, stream = _FRAME.unpack_from(data, at)
            size, kind = word >> 8, word & 0xFF
            if kind == _DATA and not flags & (_PADDED | _END_STREAM):
                at, self._data_left = body, size
                self._to_grant += size
            elif size > _DEFAULT_FRAME_BYTES:
                raise ConnectionError("the peer is not a gRPC server")
            elif body + size > end:
                break
            else:
                at = body + size
                self._take_frame(kind, flags, stream, data[body:at])
        self._unparsed = bytes(data[at:]) if at < end else b""
        if self._to_grant > _OUR_WINDOW // 2:
            grant, self._to_grant = _WORD.pack(self._to_grant), 0
            self._write(b"".join(_frame(_WINDOW_UPDATE, 0, one, grant) for one in (0, _STREAM)))
        return messages

    def _take_frame(self, kind: int, flags: int, stream: int, body: memoryview) -> None:
        if kind == _WINDOW_UPDATE:
            self._windows[stream == _STREAM] += _WORD.unpack(body)[0] & 0x7FFFFFFF
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, bytes(body)))
        elif kind == _SETTINGS and not flags & _ACK:
            for setting, value in _SETTING.iter_unpack(body):
                if setting == _INITIAL_WINDOW_SIZE:
                    self._windows[1] += value - self._initial_window
                    self._initial_window = value
                elif setting == _MAX_FRAME_SIZE:
                    self._frame_bytes = value
            self._write(_frame(_SETTINGS, _ACK, 0))
        elif kind == _GOAWAY:
            self.going_away = True
            self.ended |= _WORD.unpack_from(body)[0] < _STREAM
        elif kind == _HEADERS and not flags & _END_STREAM:
            self._open = True
        elif kind in (_HEADERS, _RST_STREAM, _DATA):  # gRPC neither pads data nor ends with it.
            self.ended = True

    def _take_data(self, data: memoryview, messages: list[bytes | memoryview]) -> None:
        while data:
            if not self._missing:
                wanted = _MESSAGE.size - len(self._prefix)
                self._prefix += data[:wanted]
                if len(data) < wanted:
                    return
                compressed, size = _MESSAGE.unpack(self._prefix)
                if compressed:
                    raise ConnectionError("the peer sent a compressed message")
                self._prefix, data = b"", data[wanted:]
                if size <= len(data):
                    messages.append(bytes(data[:size]))
                    data = data[size:]
                    continue
                self._message = self._missing = np.empty(size, np.uint8).data
            size = min(len(data), len(self._missing))
            self._missing[:size] = data[:size]
            self._missing, data = self._missing[size:], data[size:]
            if not self._missing:
                messages.append(self._message)
                self._message = self._missing = memoryview(b"")
