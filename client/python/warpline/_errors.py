"""The exceptions that calls raise, one for each gRPC code that the server uses."""

from grpc import StatusCode


class Error(Exception):
    """A failed call. `code` is its gRPC status code."""

    code = StatusCode.UNKNOWN


class InvalidArgumentError(Error, ValueError):
    """The request is wrong. Sending it again cannot help."""

    code = StatusCode.INVALID_ARGUMENT


class NotFoundError(Error, LookupError):
    """The replica does not hold the weights."""

    code = StatusCode.NOT_FOUND


class FailedPreconditionError(Error):
    """Preloaded weights cannot be deleted, or a handle's array has changed."""

    code = StatusCode.FAILED_PRECONDITION


class ResourceExhaustedError(Error):
    """A server limit was reached. The message names it."""

    code = StatusCode.RESOURCE_EXHAUSTED


class UnavailableError(Error, ConnectionError):
    """No server could be reached."""

    code = StatusCode.UNAVAILABLE


class DeadlineExceededError(Error, TimeoutError):
    """The call's `timeout` passed."""

    code = StatusCode.DEADLINE_EXCEEDED


_CODES = {code.value[0]: code for code in StatusCode}
_KINDS = {kind.code: kind for kind in Error.__subclasses__()}


def from_status(number: int, message: str) -> Error:
    code = _CODES.get(number, StatusCode.UNKNOWN)
    if code in _KINDS:
        return _KINDS[code](message)
    error = Error(f"{code.name}: {message}")
    error.code = code
    return error


def is_busy(error: Error) -> bool:
    """Whether the server refused for lack of room that it expects to have later."""
    return isinstance(error, ResourceExhaustedError) and str(error).endswith("try again")
