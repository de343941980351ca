"""One client's connection: uvicorn's HTTP/1.1, with the limits on time and size that it lacks.

This uses uvicorn's internals, so pyproject.toml allows no later release of it than the tests have run on.
"""

import asyncio
import enum
import math
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from holdkeeper.server.problems import Problem, overloaded
from holdkeeper.server.traffic import Traffic

_MOST_HEAD_BYTES = 16 << 10  # the address and the headers
_MOST_HEADERS = 100
_MOST_BODY_BYTES = 64 << 10

_SENDING_SECONDS = 5  # for a whole request to arrive
_READING_SECONDS = 20  # for a whole reply to be taken
_IDLE_SECONDS = 75  # more than the 60 s for which load balancers usually keep a connection
_LINGER_SECONDS = 2  # for the client to close, after the last reply


class HungUp(Exception):
    """The client has gone, and its request is dropped."""


class _Stage(enum.Enum):
    RECEIVING = enum.auto()
    ANSWERING = enum.auto()  # the whole request has come
    ANSWERED = enum.auto()  # though the rest of a refused body may still be coming


class Connection(HttpToolsProtocol):
    task_to_cancel: asyncio.Task[Any] | None = None  # if the client hangs up
    is_lost = False
    authorization = b""  # the header of the request that is being answered

    def __init__(self, *args: Any, traffic: Traffic, most_connections: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app_state = {"connection": self}  # uvicorn gives each request a copy
        self._traffic = traffic
        self._most_connections = most_connections
        self._stage = _Stage.RECEIVING
        self._seconds_left: float = _SENDING_SECONDS
        self._head_bytes = 0
        self._body_length = 0.0  # as its header states it
        self._is_ignoring_input = False
        self._body_problem: Problem | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(1, self._count_second)
        if len(self.connections) > self._most_connections:
            self._refuse(overloaded())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        self.eof_received()

    def eof_received(self) -> None:
        """This comes a turn of the loop before `connection_lost`, in which a reserve could otherwise finish."""
        if self.task_to_cancel and not self.is_lost:
            self.task_to_cancel.cancel()
        self.is_lost = True

    def data_received(self, data: bytes) -> None:
        # The parser keeps a header until it ends, so it is given no more than the limit allows.
        while data and not self._is_ignoring_input:
            room = _MOST_HEAD_BYTES - self._head_bytes
            piece, data = data[:room], data[room:]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + piece[upgrade.args[0] :] + data
            except httptools.HttpParserError as error:
                raised = error.__context__  # by one of the methods below
                self._refuse(raised if isinstance(raised, Problem) else _bad_request())
            if self._head_bytes >= _MOST_HEAD_BYTES:
                self._refuse(_head_too_large())

    def _without_upgrade(self) -> bytes:
        """The request's head again, for a new parser.

        Java's client offers HTTP/2 with each request, and the parser skips the body of a request that does.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        kept = b"".join(b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
        self.parser, self._head_bytes = httptools.HttpRequestParser(self), 0
        return b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, kept)

    def on_message_begin(self) -> None:
        if self._stage is _Stage.ANSWERING or self.flow.write_paused:
            # Pipelined requests, or their replies, would queue without limit. HTTP lets a server close after the first.
            raise _bad_request()
        self._stage, self._seconds_left = _Stage.RECEIVING, _SENDING_SECONDS
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _MOST_HEADERS:
            raise _head_too_large()
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        headers = dict(self.headers)  # now, since trailers are added to them
        self.authorization = headers.get(b"authorization", b"")
        self.expect_100_continue = b"expect" in headers
        self._body_length = float(headers.get(b"content-length", 0))  # int() refuses thousands of leading zeros
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
        elif self.parser.get_method() == b"CONNECT":
            raise _bad_request()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if self._stage is _Stage.RECEIVING:
            self._stage, self._seconds_left = _Stage.ANSWERING, math.inf
        else:
            self._seconds_left = _IDLE_SECONDS
        super().on_message_complete()

    async def read_body(self) -> bytes:
        """Unlike ASGI's `receive`, this gives a whole body even if its client has left, since it may report a cost."""
        cycle = self.cycle
        while self._body_length <= _MOST_BODY_BYTES and len(cycle.body) <= _MOST_BODY_BYTES:
            if not cycle.more_body:
                return bytes(cycle.body)
            if cycle.disconnected:
                raise self._body_problem or HungUp
            if cycle.waiting_for_100_continue and not self.transport.is_closing():
                cycle.waiting_for_100_continue = False
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await cycle.message_event.wait()
            cycle.message_event.clear()
        raise Problem("body_too_large", f"The body must be at most {_MOST_BODY_BYTES >> 10} KiB.")

    def reply(self, status: int, headers: bytes, body: bytes) -> None:
        """In place of ASGI's `send`, which writes the head and the body apart, at twice the system calls."""
        cycle = self.cycle
        if cycle.disconnected:
            return
        cycle.response_started = cycle.response_complete = True
        cycle.body = bytearray()  # or an idle connection would keep it
        if self._stage is _Stage.ANSWERING:
            self._seconds_left = _IDLE_SECONDS
        self._stage = _Stage.ANSWERED
        if self.transport.is_closing():
            return
        # A body that has not been asked for may or may not follow.
        is_last = not cycle.keep_alive or (cycle.waiting_for_100_continue and cycle.more_body)
        head = self._head(status, headers, len(body), is_last=is_last)
        self.transport.write(head if cycle.scope["method"] == "HEAD" else head + body)
        self.flow.resume_reading()  # uvicorn pauses it after 64 KiB of body
        if is_last:
            self._end()

    def all_unread_bytes(self) -> int:
        """Of the replies that wait in memory for their clients, on all connections."""
        return sum(connection.transport.get_write_buffer_size() for connection in self.connections)

    def _head(self, status: int, headers: bytes, length: int, *, is_last: bool) -> bytes:
        for header in self.server_state.default_headers:  # the date
            headers += b"%s: %s\r\n" % header
        if is_last:
            headers += b"connection: close\r\n"
        return b"%s%scontent-length: %d\r\n\r\n" % (STATUS_LINE[status], headers, length)

    def _count_second(self) -> None:
        """Counting, rather than reading a clock, spares the clients when it is this process that was held up."""
        self._timer = self.loop.call_later(1, self._count_second)
        if self.transport.get_write_buffer_size():
            self._seconds_left = min(self._seconds_left, _READING_SECONDS)
        self._seconds_left -= 1
        if self._seconds_left < 0 and self._stage is _Stage.RECEIVING:
            self._refuse(Problem("too_slow", f"The whole request must arrive within {_SENDING_SECONDS} seconds."))
        elif self._seconds_left < 0:
            self.transport.abort()

    def _refuse(self, problem: Problem) -> None:
        """End the connection, with this as the reply to the request that is arriving, if one is."""
        if self._is_ignoring_input:
            return
        self._is_ignoring_input = True
        if self._stage is _Stage.ANSWERING:
            self.cycle.keep_alive = False
            return
        if self.cycle and not self.cycle.response_complete:  # the app is waiting for the body, and counts the request
            self._body_problem, self.cycle.disconnected = problem, True
            self.cycle.message_event.set()
        elif self._stage is _Stage.RECEIVING:
            self._traffic.count("none", problem.status, problem.code, None, None, 0)
        if self._stage is _Stage.RECEIVING and not self.transport.is_closing():
            body = problem.body()
            self.transport.write(self._head(problem.status, problem.headers, len(body), is_last=True) + body)
        self._end()

    def _end(self) -> None:
        """Leave it to the client to close first. Closing while it is still sending could lose the reply."""
        self._is_ignoring_input, self._stage = True, _Stage.ANSWERED
        self._seconds_left = _READING_SECONDS if self.transport.get_write_buffer_size() else _LINGER_SECONDS
        if not self.transport.is_closing():
            self.transport.write_eof()


def _bad_request() -> Problem:
    return Problem("bad_request", "The request is not valid HTTP/1.1. Percent-encode what is not ASCII in its address.")


def _head_too_large() -> Problem:
    limits = f"{_MOST_HEAD_BYTES >> 10} KiB, in at most {_MOST_HEADERS} headers"
    return Problem("headers_too_large", f"The address and the headers must be under {limits}.")
