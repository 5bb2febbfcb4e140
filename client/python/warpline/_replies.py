"""Reads the messages that come back on a Run stream."""

from warpline._errors import Error, from_status
from warpline._wire import split
from warpline.v1 import warpline_pb2 as pb

# A response, and the elements of its GEMM result if they were left out of it to save copies.
Reply = tuple[pb.RunResponse, memoryview | None]

_LARGE_BYTES = 64 << 10


def decode(message: bytes | memoryview) -> list[Reply]:
    """The replies in a message: one, or those of a bundle."""
    if len(message) < _LARGE_BYTES:
        response = pb.RunResponse.FromString(bytes(message))
    else:
        response, body = split(pb.RunResponse, memoryview(message), "gemm")
        if body:
            gemm, body = split(pb.GemmResponse, body, "c")
            c, data = split(pb.Tensor, body, "data")
            response.gemm.CopyFrom(gemm)
            response.gemm.c.CopyFrom(c)
            return [(response, data)]
    if response.tag:
        return [(response, None)]
    return [(one, None) for one in response.bundle] or [(response, None)]


def error_of(response: pb.RunResponse) -> Error:
    """For a response that has an error."""
    failure = response.error
    error = from_status(failure.code, failure.message, retryable=failure.retryable)
    error._is_last_reply = True
    return error
