"""Skerry's errors in E2B's shapes. The SDKs choose an exception by the status, or by the code."""

from typing import Any, NamedTuple

from aiohttp import web

from skerry import errors


class Failure(NamedTuple):
    status: int
    # As the Connect protocol names it.
    code: str
    message: str
    headers: dict[str, str] | None = None

    def as_response(self) -> web.Response:
        fields = {"code": self.status, "message": self.message}
        return web.json_response(fields, status=self.status, headers=self.headers)

    def as_connect_error(self) -> dict[str, Any]:
        return {"code": self.code, "message": self.message}


_STATUSES = {
    errors.InvalidArgumentError: 400,
    errors.OutOfRangeError: 400,
    errors.UnauthenticatedError: 401,
    errors.PermissionDeniedError: 403,
    errors.NotFoundError: 404,
    errors.AlreadyExistsError: 409,
    errors.FailedPreconditionError: 409,
    errors.AbortedError: 409,
    errors.ResourceExhaustedError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}
_INVALID = (400, "invalid_argument")
_BY_REASON = {
    errors.NO_CAPACITY: (503, "unavailable"),
    "SANDBOX_DISK_FULL": (507, "resource_exhausted"),
    "NOT_A_FILE": _INVALID,
    "NOT_A_FOLDER": _INVALID,
    "WORKING_FOLDER_NOT_FOUND": _INVALID,
    "TOKEN_TOO_NARROW": (401, "unauthenticated"),
    "BAD_GATEWAY": (502, "unavailable"),
}
_REWORDED = {
    "API_KEY_INVALID": 'the API key is not valid here; set E2B_API_KEY with eval "$(skerry env)"',
    "SIGNATURE_EXPIRED": "signature is already expired",
}


def of(error: errors.SkerryError) -> Failure:
    usual = (_STATUSES.get(type(error), 500), error.code.name.lower())
    message = _REWORDED.get(error.reason, str(error))
    headers = {"Retry-After": str(error.retry_after_seconds)} if error.retry_after_seconds else {}
    if error.reason == "TEMPLATE_BUILDING":
        # A second wait would outlast the SDK's timeout, and its user would never see the progress.
        headers["Should-Retry"] = "false"
    return Failure(*_BY_REASON.get(error.reason, usual), message, headers)


def of_guest(error: errors.SkerryError) -> Failure:
    """For a call about the inside of a sandbox. The SDKs look for these opening words."""
    if error.reason in ("SANDBOX_NOT_FOUND", "SANDBOX_NOT_RUNNING"):
        return Failure(502, "unavailable", f"The sandbox was not found: {error}")
    if error.reason == "PORT_CLOSED":
        return Failure(502, "unavailable", f"The sandbox is running but port is not open: {error}")
    if error.reason == "USER_NOT_FOUND":
        return Failure(401, "unauthenticated", f"invalid username: {error}")
    return of(error)


def of_volume(error: errors.SkerryError) -> Failure:
    if error.reason == "SANDBOX_NOT_RUNNING":
        advice = "resume that if it is paused, and try again"
        return Failure(409, "aborted", f"the volume is served by a sandbox, and {error}; {advice}")
    return of(error)


def unsupported(feature: str, advice: str = "") -> errors.InvalidArgumentError:
    return errors.InvalidArgumentError(
        f"Skerry does not support {feature}; {advice or 'leave it out'}", "UNSUPPORTED"
    )
