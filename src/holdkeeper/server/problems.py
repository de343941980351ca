"""Errors as RFC 9457 problem documents."""

import json
from http import HTTPStatus
from typing import Literal, TypeAlias

from holdkeeper.errors import HoldkeeperError, Unavailable
from holdkeeper.values import json_default

MEDIA_TYPE = "application/problem+json"

Code: TypeAlias = Literal[
    "bad_request",
    "unauthorized",
    "over_budget",
    "blocked",
    "forbidden",
    "not_found",
    "unknown_tenant",
    "unknown_hold",
    "method_not_allowed",
    "too_slow",
    "conflict",
    "hold_closed",
    "body_too_large",
    "invalid_input",
    "database_error",
    "headers_too_large",
    "internal_error",
    "unavailable",
]

# Each code's status, and what it means.
CODES: dict[Code, tuple[int, str]] = {
    "bad_request": (400, "The request is not valid HTTP."),
    "unauthorized": (401, "The key is missing, wrong or revoked."),
    "over_budget": (402, "A budget has too little available."),
    "blocked": (402, "A budget is blocked."),
    "forbidden": (403, "The key may not do this."),
    "not_found": (404, "There is no such route or default."),
    "unknown_tenant": (404, "There is no such budget, for this key."),
    "unknown_hold": (404, "There is no such hold, for this key."),
    "method_not_allowed": (405, "The path does not take this method."),
    "too_slow": (408, "The request took too long to arrive."),
    "conflict": (409, "The call contradicts an earlier one."),
    "hold_closed": (409, "The call needs an open hold."),
    "body_too_large": (413, "The body is too large."),
    "invalid_input": (422, "A value is not acceptable. Nothing was changed."),
    "database_error": (424, "The database refuses the server, until its operator has mended that."),
    "headers_too_large": (431, "The address and the headers are too large."),
    "internal_error": (500, "A fault in the server, which its log describes."),
    "unavailable": (503, "The outcome is unknown. Repeat the request as it was."),
}

_HEADERS_BY_STATUS = {401: "www-authenticate: Bearer\r\n", 503: "retry-after: 1\r\n"}


class Problem(Exception):
    """`figures` are further members of the document."""

    def __init__(self, code: Code, detail: str, **figures: object) -> None:
        super().__init__(detail)
        self.code = code
        self.status = CODES[code][0]
        self.headers = f"content-type: {MEDIA_TYPE}\r\n{_HEADERS_BY_STATUS.get(self.status, '')}".encode()
        self._figures = figures

    def body(self) -> bytes:
        about = {"type": "about:blank", "title": HTTPStatus(self.status).phrase, "status": self.status}
        document = about | {"code": self.code, "detail": str(self)} | self._figures
        return json.dumps(document, default=json_default, separators=(",", ":")).encode()


def quoted(text: str) -> str:
    """A caller's text, for a sentence. It may be far longer than any name."""
    return json.dumps(text[:255], ensure_ascii=False)


def database_problem(error: HoldkeeperError) -> Problem:
    """The cause is left to the log, since it can name the database's host and role."""
    if isinstance(error, Unavailable):
        return Problem("unavailable", "The database is unavailable, so the outcome is unknown; repeat the request.")
    return Problem(
        "database_error",
        "The database refuses this server, as when its schema or a right is missing. The server's log has the cause; "
        "repeat the request once that is mended.",
    )


def overloaded() -> Problem:
    return Problem("unavailable", "The server has too much to do, and did nothing with this request; repeat it.")
