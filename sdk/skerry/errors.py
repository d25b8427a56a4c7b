"""Errors, and the one table between them and gRPC's status codes."""

from typing import ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2

DOMAIN = "skerry"
# The reason of a call that the server never answered. Any other reason is the server's own word.
UNREACHABLE = "UNREACHABLE"
NO_CAPACITY = "NO_CAPACITY"
RATE_LIMITED = "RATE_LIMITED"
# By reason: how long a caller should wait before it tries again.
_RETRY_SECONDS = {NO_CAPACITY: 5, RATE_LIMITED: 1}
STATUS_DETAILS_KEY = "grpc-status-details-bin"


class SkerryError(Exception):
    """The message says what failed and what to do. Programs should match on `reason`."""

    code: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or self.code.name
        self.retry_after_seconds = _RETRY_SECONDS.get(reason)


class InvalidArgumentError(SkerryError):
    code = grpc.StatusCode.INVALID_ARGUMENT


class OutOfRangeError(SkerryError):
    code = grpc.StatusCode.OUT_OF_RANGE


class NotFoundError(SkerryError):
    code = grpc.StatusCode.NOT_FOUND


class AlreadyExistsError(SkerryError):
    code = grpc.StatusCode.ALREADY_EXISTS


class UnauthenticatedError(SkerryError):
    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDeniedError(SkerryError):
    code = grpc.StatusCode.PERMISSION_DENIED


class FailedPreconditionError(SkerryError):
    code = grpc.StatusCode.FAILED_PRECONDITION


class ResourceExhaustedError(SkerryError):
    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class AbortedError(SkerryError):
    code = grpc.StatusCode.ABORTED


class UnavailableError(SkerryError):
    code = grpc.StatusCode.UNAVAILABLE


class DeadlineExceededError(SkerryError):
    code = grpc.StatusCode.DEADLINE_EXCEEDED


class DataLossError(SkerryError):
    code = grpc.StatusCode.DATA_LOSS


_BY_CODE = {error.code.name: error for error in SkerryError.__subclasses__()}


def from_parts(code_name: str, reason: str, message: str) -> SkerryError:
    return _BY_CODE.get(code_name, SkerryError)(message, reason)


def from_rpc(error: grpc.RpcError, unreachable: str) -> SkerryError:
    """`unreachable` is the message for a server that could not be reached or went away."""
    code, message = error.code(), error.details() or ""
    for key, value in error.trailing_metadata() or ():  # type: ignore[misc]
        if key == STATUS_DETAILS_KEY:  # type: ignore[has-type]
            info = error_details_pb2.ErrorInfo()
            if any(detail.Unpack(info) for detail in status_pb2.Status.FromString(value).details):  # type: ignore[has-type]
                return from_parts(code.name, info.reason, message)
    # A server that is shutting down cancels the calls that it has not finished.
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return UnavailableError(unreachable, UNREACHABLE)
    return from_parts(code.name, "", message)


def to_status_details(error: SkerryError) -> bytes:
    status = status_pb2.Status(code=error.code.value[0], message=str(error))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=DOMAIN))
    if error.retry_after_seconds:
        status.details.add().Pack(
            error_details_pb2.RetryInfo(retry_delay={"seconds": error.retry_after_seconds})
        )
    return bytes(status.SerializeToString())


def is_unreachable(error: BaseException) -> bool:
    return isinstance(error, UnavailableError) and error.reason == UNREACHABLE


def quoted(text: str) -> str:
    """Someone else's text, made short and safe enough to stand in a message."""
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def printable(text: str, max_length: int = 500) -> str:
    """A guest's or a tool's text, as one line that cannot drive a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:max_length]).strip()
