"""Follow a request on its way out, by the `trace` extension of httpx2."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# As in Anthropic's SDK. A long answer leaves its connection silent, and some networks drop those.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}


class Trace:
    """Knows whether the provider has the request. It also turns on keep-alive, through a proxy or not."""

    def __init__(self, callers_trace: Callable[..., Any] | None) -> None:
        self._callers_trace = callers_trace
        self._on_sent: Callable[[], None] | None = None
        self.awaits_reply = False

    @contextmanager
    def telling(self, on_sent: Callable[[], None]) -> Iterator[None]:
        """Call `on_sent` once the request has gone. The pool keeps this trace, which must not keep `on_sent` too."""
        self._on_sent = on_sent
        try:
            yield
        finally:
            self._on_sent = None

    def blocking(self, event: str, info: Mapping[str, Any]) -> None:
        self._observe(event, info)
        if self._callers_trace:
            self._callers_trace(event, info)

    async def awaited(self, event: str, info: Mapping[str, Any]) -> None:
        self._observe(event, info)
        if self._callers_trace:
            await self._callers_trace(event, info)

    def _observe(self, event: str, info: Mapping[str, Any]) -> None:
        if event.endswith(".connect_tcp.complete"):
            _keep_alive(info["return_value"].get_extra_info("socket"))
        elif event.endswith(".receive_response_headers.complete"):
            self.awaits_reply = False
        elif event.endswith(".receive_response_headers.started") and info["request"].method != b"CONNECT":
            self.awaits_reply = True
            if self._on_sent:
                self._on_sent()


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # each system has only some of them
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
