"""One attempt to post an event: it has a deadline, follows no redirect, and reads little of the reply."""

import functools
import http.client
import io
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.message import Message
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.error import URLError

from holdkeeper.events.message import Event
from holdkeeper.events.webhook import Webhook
from holdkeeper.values import format_duration

REQUEST_SECONDS = 15
_CONNECT_SECONDS = 5  # for each of a host's addresses, so that a dead one leaves time for the next
_LONGEST_REPLY_BYTES = 64 * 1024
_QUOTED_CHARACTERS = 500
_SEARCHED_BYTES = 16 * 1024  # far more than is quoted, since a secret that is cut in two would not be found


@dataclass(frozen=True, slots=True)
class Answer:
    status: int | None  # None if the receiver gave none
    summary: str  # our own wording, since the receiver's or a library's may quote the URL
    body: str = ""
    retry_after: float = 0  # the seconds that the receiver asked to wait

    @property
    def is_delivered(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


def post(webhook: Webhook, event: Event, deadline: float, *, with_body: bool = False) -> Answer:
    """Nothing is sent after `deadline`, a moment of `time.monotonic()`. `with_body` keeps the start of the reply."""
    body = event.body()
    request = urllib.request.Request(webhook.address, body, webhook.headers(event, body))
    opener = urllib.request.OpenerDirector()  # unlike the usual one, it has no handler for redirects
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(_Handler(deadline))
    try:
        with opener.open(request, timeout=_CONNECT_SECONDS) as reply:
            quoted = b""
            if with_body:
                with suppress(OSError, http.client.HTTPException):  # the status alone decides
                    quoted = reply.read(_SEARCHED_BYTES)
            said = webhook.hide_in(quoted.decode(errors="replace"))[:_QUOTED_CHARACTERS]
            return Answer(reply.status, _describe_status(reply.status), said, _seconds_asked(reply.headers))
    except (OSError, http.client.HTTPException) as error:
        return Answer(None, _describe_failure(error.reason if isinstance(error, URLError) else error))


def _seconds_asked(headers: Message) -> float:
    """Retry-After has whole seconds or a date. Anything else counts as 0."""
    text = str(headers.get("Retry-After", "")).strip()
    if text.isdecimal():
        return float(text)
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return 0
    return max(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time(), 0)


def _describe_status(status: int) -> str:
    answered = f"The receiver answered {status} {http.client.responses.get(status, '')}".rstrip()
    if 300 <= status < 400:
        return f"{answered}, and redirects are not followed; give the final URL."
    return f"{answered}."


def _describe_failure(error: object) -> str:
    match error:
        case TimeoutError():
            return (
                f"The receiver did not connect within {format_duration(_CONNECT_SECONDS)}, "
                f"or answer within {format_duration(REQUEST_SECONDS)}."
            )
        case ssl.SSLCertVerificationError():  # the host's name follows a comma
            return f"The receiver's certificate is not trusted ({error.verify_message.partition(',')[0]})."
        case ssl.SSLError():
            return f"The TLS connection to the receiver failed ({error.reason})."
        case http.client.RemoteDisconnected():
            return "The receiver closed the connection without an answer."
        case http.client.HTTPException():
            return "The receiver's answer is not HTTP, or its headers are too long."
        case OSError(strerror=str(cause)):
            return f"The receiver cannot be reached ({cause})."
    return "The receiver cannot be reached through the proxy that the environment names."


class _Handler(urllib.request.AbstractHTTPHandler):
    """Puts one deadline on a whole request. A socket's timeout limits only each read, which a trickle would evade."""

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(functools.partial(_Connection, limit_wait=self._limit_wait), request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(functools.partial(_TlsConnection, limit_wait=self._limit_wait), request, context=_tls())

    def unknown_open(self, request: urllib.request.Request) -> None:
        raise URLError("a proxy of another kind, such as SOCKS")

    def _limit_wait(self, sock: socket.socket) -> None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        sock.settimeout(left)


@functools.cache
def _tls() -> ssl.SSLContext:
    """Shared, since loading the system's certificates takes longer than a request."""
    return ssl.create_default_context()


class _Connection(http.client.HTTPConnection):
    def __init__(self, host: str, *, limit_wait: Callable[[socket.socket], None], **options: Any) -> None:
        super().__init__(host, **options)
        self._limit_wait = limit_wait

    def send(self, data: Any) -> None:
        if self.sock is None:
            self.connect()
        self._limit_wait(self.sock)
        super().send(data)

    def response_class(self, sock: socket.socket, *args: Any, **options: Any) -> http.client.HTTPResponse:  # type: ignore[override]
        response = http.client.HTTPResponse(sock, *args, **options)
        response.fp = io.BufferedReader(_LimitedReader(response.fp, lambda: self._limit_wait(sock)))
        return response


class _TlsConnection(_Connection, http.client.HTTPSConnection):
    pass


class _LimitedReader(io.RawIOBase):
    def __init__(self, source: io.BufferedReader, before_read: Callable[[], None]) -> None:
        self._source = source
        self._before_read = before_read
        self._bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._bytes_read > _LONGEST_REPLY_BYTES:
            raise http.client.HTTPException
        self._before_read()
        count = self._source.readinto1(buffer)
        self._bytes_read += count
        return count

    def close(self) -> None:
        self._source.close()
        super().close()
