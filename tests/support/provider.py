"""A mock LLM provider on loopback: OpenAI's chat completions, responses and embeddings, and Anthropic's messages.

with Provider() as provider:
    provider.script(Reply(status=500), Reply(["Hel", "lo"], Usage(input=10, output=2)))
    openai.OpenAI(base_url=provider.openai_url, api_key="x")    # for Anthropic, base_url=provider.url
"""

import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support import provider_formats
from support.waiting import wait_until

KINDS = {"/chat/completions": "chat", "/responses": "responses", "/embeddings": "embeddings", "/messages": "messages"}


@dataclass(frozen=True)
class Usage:
    """`input` includes `cached` and `cache_write`, and `output` includes `reasoning`."""

    input: int = 10
    output: int = 5
    cached: int = 0
    cache_write: int = 0
    reasoning: int = 0


@dataclass
class Reply:
    """One answer, in the format of whichever route is asked. It may be used for many requests.

    `wait_at` and `drop_at` count the `chunks` (or `frames`) sent so far; `len(chunks)` is after the text and before
    the usage. An answer that is not streamed waits before its headers, and drops half-way through its body.
    """

    chunks: list | tuple = ("Hello", ", ", "world.")
    usage: Usage | None = field(default_factory=Usage)
    status: int = 200
    model: str | None = None  # The model that it says answered; by default, the one that was asked.
    wait_at: int | None = None  # Until `go_on()`.
    drop_at: int | None = None
    frames: list | None = None  # A stream of your own: bytes go as they are; a dict or a string becomes one event.
    body: bytes | dict | None = None  # A body of your own.
    headers: dict = field(default_factory=dict)
    _may_go_on: threading.Event = field(default_factory=threading.Event, repr=False)

    @property
    def text(self):
        return "".join(self.chunks)

    def go_on(self):
        self._may_go_on.set()


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    is_waiting: bool = False  # It is at its reply's `wait_at`.

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def kind(self):
        """One of `KINDS`, or None for any other route, which gets an empty list unless the reply has a `body`."""
        path = urlsplit(self.path).path
        return next((kind for end, kind in KINDS.items() if self.method == "POST" and path.endswith(end)), None)


class Provider(ThreadingHTTPServer):
    """Keeps each request in `requests`. It answers with the scripted replies in turn, and then with `default`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.openai_url = f"{self.url}/v1"
        self._given = []
        self.reset()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.reset()
        self.shutdown()
        self.server_close()

    def reset(self):
        """Let every waiting reply go on, and forget the script and the requests."""
        for reply in self._given:
            reply.go_on()
        self.default, self.requests, self._script, self._given = Reply(), [], deque(), []

    def script(self, *replies):
        """Queue these replies, and return the last."""
        self._script.extend(replies)
        return replies[-1]

    def wait_until_waiting(self, count=1, timeout=60):
        """Return once `count` requests are at their reply's `wait_at`."""
        wait_until(lambda: sum(r.is_waiting for r in self.requests) >= count, timeout, f"{count} waiting replies")

    def reply_to(self, request):
        try:
            reply = self._script.popleft()
        except IndexError:
            reply = self.default
        self._given.append(reply)
        self.requests.append(request)
        return reply


def frame(event):
    """The bytes of one server-sent event. As with the providers, an event that has a `type` is named after it."""
    if isinstance(event, bytes):
        return event
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.asked = request = Request(self.command, self.path, headers, self._read_body())
        self.reply = reply = self.server.reply_to(request)
        if reply.frames is not None:
            self._stream([], reply.frames, [])
        elif reply.body is not None:
            self._send(reply.body)
        elif reply.status != 200:
            self._send(provider_formats.error(request.kind, reply.status))
        elif request.kind is None:
            self._send({"object": "list", "data": []})
        elif request.kind in provider_formats.STREAMED and request.json.get("stream"):
            self._stream(*provider_formats.STREAMED[request.kind](request.json, reply))
        else:
            self._send(provider_formats.WHOLE[request.kind](request.json, reply))

    do_GET = do_DELETE = do_CONNECT = do_POST

    def _read_body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(pieces)

    def _send(self, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if self.reply.wait_at is not None:
            self._wait()
        self._send_head({"content-type": "application/json", "content-length": len(body)})
        if self.reply.drop_at is not None:
            body, self.close_connection = body[: len(body) // 2], True
        self.wfile.write(body)

    def _stream(self, opening, texts, closing):
        self._send_head({"content-type": "text/event-stream; charset=utf-8", "transfer-encoding": "chunked"})
        self._send_events(opening)
        for sent in range(len(texts) + 1):
            if sent == self.reply.wait_at:
                self._wait()
            if sent == self.reply.drop_at:
                self.close_connection = True
                return
            self._send_events(texts[sent : sent + 1])
        self._send_events(closing)
        self.wfile.write(b"0\r\n\r\n")

    def _send_head(self, headers):
        self.send_response(self.reply.status)
        for name, value in (headers | {name.lower(): value for name, value in self.reply.headers.items()}).items():
            self.send_header(name, value)
        self.end_headers()

    def _send_events(self, events):
        for data in filter(None, map(frame, events)):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _wait(self):
        self.asked.is_waiting = True
        self.reply._may_go_on.wait()
        self.asked.is_waiting = False
