"""Puts payloads into serialized messages and takes them out, without protobuf's copies."""

import functools
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

# A serialized message, in parts that still refer to the caller's memory.
Parts = list[bytes | memoryview]
MessageT = TypeVar("MessageT", bound=Message)

_VARINT, _FIXED64, _DELIMITED = 0, 1, 2
# What three bytes of a varint hold. Every token's id is below it.
SMALL_NUMBERS = 1 << 21


def varint(value: int) -> bytes:
    if value <= 0x7F:
        return bytes((value,))
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def pack_small(numbers: NDArray[Any]) -> bytes:
    """The body of a packed field of integers, from 0 to below SMALL_NUMBERS.

    A varint may be longer than it needs to be, so each gets three bytes.
    """
    numbers = numbers.astype(np.uint32)
    digits = np.empty((len(numbers), 3), np.uint8)
    digits[:, 0] = numbers | 0x80
    digits[:, 1] = numbers >> 7 | 0x80
    digits[:, 2] = numbers >> 14
    return digits.tobytes()


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7


@functools.cache
def _key(descriptor: Any, field: str) -> int:
    return int(descriptor.fields_by_name[field].number) << 3 | _DELIMITED


@functools.lru_cache(maxsize=1024)
def prefix(kind: Any, field: str, size: int) -> bytes:
    """What comes before the `size` bytes of a field that is not a number."""
    return varint(_key(kind.DESCRIPTOR, field)) + varint(size)


def delimited(kind: Any, field: str, body: Parts) -> Parts:
    """One field of a `kind`: bytes, a string, a message or packed numbers, serialized already."""
    return [prefix(kind, field, sum(map(len, body))), *body]


def frame(message: Message, **fields: Parts) -> Parts:
    """Serializes `message`, followed by bytes or message fields that are serialized already."""
    parts: Parts = [message.SerializeToString()]
    for field, body in fields.items():
        parts += delimited(type(message), field, body)
    return parts


def split(kind: type[MessageT], data: memoryview, field: str) -> tuple[MessageT, memoryview]:
    """Parses all of `data` but one bytes or message field, which comes back as a view."""
    message = kind()
    wanted = _key(message.DESCRIPTOR, field)
    at = 0
    while at < len(data):
        start = at
        key, at = _read_varint(data, at)
        if key & 7 == _VARINT:
            _, at = _read_varint(data, at)
        elif key & 7 == _DELIMITED:
            size, at = _read_varint(data, at)
            at += size
            if key == wanted:
                message.ParseFromString(b"".join([data[:start], data[at:]]))
                return message, data[at - size : at]
        else:
            at += 8 if key & 7 == _FIXED64 else 4
    message.ParseFromString(bytes(data))
    return message, data[:0]
