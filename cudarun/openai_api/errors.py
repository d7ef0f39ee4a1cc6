"""Errors as HTTP statuses, with bodies in OpenAI's shape."""

import json

from cudarun.errors import DeviceError, RequestError

_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}


class Refusal(RequestError):
    """A RequestError that has its own HTTP status, or that names the field at fault."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param


def status_of(error: BaseException) -> int:
    if isinstance(error, Refusal):
        return error.status
    if isinstance(error, RequestError):
        return 400
    return 503 if isinstance(error, DeviceError) else 500


def error_body(error: BaseException) -> str:
    status = status_of(error)
    param = error.param if isinstance(error, Refusal) else None
    details = {
        "message": str(error) or type(error).__name__,
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": param,
        "code": "model_not_found" if param == "model" else _CODES.get(status),
    }
    return json.dumps({"error": details}, separators=(",", ":"))
