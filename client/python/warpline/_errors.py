"""The exceptions that calls raise, one for each gRPC code that the server uses."""

from grpc import StatusCode


class Error(Exception):
    """A failed call.

    Attributes:
        code: Its gRPC status code.
        retryable: Whether the same call may succeed later. If so, the client has already retried
            it for `retry_for`.
    """

    code = StatusCode.UNKNOWN
    retryable = False
    # Set once `retry_for` has passed, so that an enclosing retry does not spend it again.
    _given_up = False
    # Whether it is the server's answer to one request on a stream.
    _is_last_reply = False


class InvalidArgumentError(Error, ValueError):
    """The request is wrong. Sending it again cannot help."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(Error, LookupError):
    """No replica holds the weights."""

    code = StatusCode.NOT_FOUND


class FailedPreconditionError(Error):
    """Preloaded weights cannot be deleted or renamed, or a handle's array or file has changed."""

    code = StatusCode.FAILED_PRECONDITION


class ResourceExhaustedError(Error):
    """A server limit was reached. The message names it."""

    code = StatusCode.RESOURCE_EXHAUSTED


class UnavailableError(Error, ConnectionError):
    """No server could be reached."""

    code = StatusCode.UNAVAILABLE
    retryable = True


class DeadlineExceededError(Error, TimeoutError):
    """The call's `timeout` passed."""

    code = StatusCode.DEADLINE_EXCEEDED


_CODES = {code.value[0]: code for code in StatusCode}
_KINDS = {kind.code: kind for kind in Error.__subclasses__()}


def from_status(number: int, message: str, *, retryable: bool) -> Error:
    code = _CODES.get(number, StatusCode.UNKNOWN)
    error = _KINDS[code](message) if code in _KINDS else Error(f"{code.name}: {message}")
    error.code = code
    error.retryable |= retryable
    return error


def should_retry(error: Error) -> bool:
    return error.retryable and not error._given_up
