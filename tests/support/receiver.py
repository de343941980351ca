"""A webhook's receiver on loopback, and events for it."""

import base64
import json
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

from support.databases import sql
from support.waiting import wait_until

FIGURES = {"period": "day", "cap": "5", "spent": "4", "held": "0", "available": "1", "percent": "80"}


def add_events(url, tenant="acme", count=1, *, age="0", **data):
    """Insert warnings as the ledger does, and return their ids."""
    rows = sql(
        url,
        """INSERT INTO holdkeeper.event (at, type, tenant_id, data)
           SELECT holdkeeper.clock() - %s::interval, 'budget.warning', %s, %s::jsonb FROM generate_series(1, %s::int)
           RETURNING id::text""",
        *(age, tenant, json.dumps({"tenant": tenant} | FIGURES | data), count),
    )
    return [id for (id,) in rows]


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def message(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """Keeps each request in `requests`, and answers with `answer(request)`: a status, or the reply's bytes in pieces.

    It has its port from the start, and refuses connections until `listen()`. `with` listens unless it `is_down`.
    """

    request_queue_size = 256

    def __init__(self, answer=lambda request: 200, *, is_down=False, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer, self.is_down = answer, is_down
        self.requests = []
        self.released = threading.Event()
        self.token = secrets.token_hex(12)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/hooks/{self.token}"
        self.secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
        self.env = {"HOLDKEEPER_WEBHOOK_URL": self.url, "HOLDKEEPER_WEBHOOK_SECRET": self.secret, "no_proxy": "*"}

    def __enter__(self):
        if not self.is_down:
            self.listen()
        return self

    def __exit__(self, *_):
        self.released.set()
        if not self.is_down:
            self.shutdown()
        self.server_close()

    def listen(self):
        self.is_down = False
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def hang(self, request):
        """An `answer` that waits for `released`."""
        self.released.wait()
        return 200

    def wait_for(self, count, timeout=60):
        wait_until(lambda: len(self.requests) >= count, timeout, f"request number {count}")
        return self.requests[count - 1]

    def ids(self):
        return [request.id for request in list(self.requests)]

    def verified(self, request):
        return Webhook(self.secret).verify(request.body, request.headers)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        self.server.requests.append(request)
        answer = self.server.answer(request)
        if isinstance(answer, int):
            answer = [f"HTTP/1.1 {answer} X\r\nLocation: {self.server.url}/moved\r\nContent-Length: 0\r\n\r\n".encode()]
        with suppress(OSError):
            for piece in answer:
                self.wfile.write(piece)

    do_GET = do_POST
