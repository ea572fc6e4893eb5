"""JSON responses, and error responses in OpenAI's format."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from minigpt.errors import MiniGPTError

Json = dict[str, Any]

ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}  # by HTTP status


def encode_json(content: Any) -> str:
    """Serialise `content` as ASCII, so that no client treats a character such as U+2028 as a line terminator."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


def create_json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


class APIError(MiniGPTError):
    """An error with the name of the invalid field (`param`), an HTTP status and an OpenAI error code."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def create_body(self) -> Json:
        error_type = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def create_response(self) -> Response:
        headers = {"Retry-After": "1"} if self.status == 429 else None
        return create_json_response(self.create_body(), self.status, headers)


def convert_exception(error: Exception) -> APIError:
    """Return the `APIError` to send for `error`. An unexpected exception maps to status 500."""
    match error:
        case APIError():
            return error
        case MiniGPTError():
            return APIError(str(error))
        case HTTPException(__cause__=UnicodeDecodeError()):
            return APIError("the body is not valid UTF-8")
        case HTTPException():
            return APIError(error.detail, status=error.status_code)
        case RequestValidationError():
            return _convert_validation_error(error.errors()[0])
    return APIError(f"internal server error ({type(error).__name__}): see the server's log", status=500)


def _convert_validation_error(details: Json) -> APIError:
    field = ".".join(map(str, details["loc"][1:]))[:80]
    if details["type"] == "json_invalid":
        return APIError(f"the body is not valid JSON: {details['ctx']['error']} at character {field}")
    if not field:
        return APIError("the body must be a JSON object")
    if details["type"] == "extra_forbidden":
        return APIError(f"this server does not support the field {field}", field, code="unsupported_parameter")
    if details["type"] == "missing":
        return APIError(f"{field} is required", field, code="missing_required_parameter")
    return APIError(f"{details['msg'].replace('Input', field, 1)}, not {details['input']!r:.40}", field)


def add_exception_handlers(app: FastAPI) -> None:
    async def handle_exception(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            message = f"this server has no route {request.method} {request.url.path:.80}"
            error = APIError(message, status=error.status_code)
        return convert_exception(error).create_response()

    for exception_class in MiniGPTError, HTTPException, RequestValidationError, Exception:
        app.add_exception_handler(exception_class, handle_exception)
