"""`holdkeeper serve` as a real process, and clients for it."""

import http.client
import json
import secrets
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx

from holdkeeper.db.connection import Database
from holdkeeper.keys import create_key
from support.commands import Daemon
from support.waiting import wait_until

_WITH_SECONDS = """
from unittest.mock import patch
from holdkeeper.cli import main
for name, seconds in {}.items():
    patch(f"holdkeeper.server.{{name}}_SECONDS", seconds).start()
main()
"""


def make_key(url, can="manage", *prefixes, name=None):
    """Returns its secret."""
    with Database(url) as database:
        return create_key(database, name or f"{can}-{secrets.token_hex(4)}", can, prefixes)


class Server(Daemon):
    """`with Server(url) as server:` serves on a free port, or on `port`, at `server.origin`.

    Its log, its metrics and `stop` are as a Daemon's. Leaving the block kills it.
    `seconds={"readers._READ": 3}` shortens `holdkeeper.server.readers._READ_SECONDS`.
    """

    def __init__(self, url, port=0, seconds=None, **options):
        command = ("python", "-c", _WITH_SECONDS.format(seconds)) if seconds else ("holdkeeper",)
        super().__init__(url, "--port", port, command=(*command, "serve"), **options)
        self._clients = ExitStack()

    def __enter__(self):
        """Waits until it listens."""
        wait_until(lambda: self.events("process_start") or self.process.poll() is not None, 60, "the server to start")
        self.origin = self.wait_for("process_start", timeout=0)["address"]
        self.port = urlsplit(self.origin).port
        return self

    def __exit__(self, *error):
        self._clients.close()
        super().__exit__(*error)

    def client(self, key=None):
        """An httpx client that sends this key. It is closed with the server."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # It speaks no TLS, and loading the system's certificates is slow.
        client = httpx.Client(base_url=self.origin, headers=headers, trust_env=False, verify=False, timeout=60)
        return self._clients.enter_context(client)


def answer(reply, status=200, code=None):
    """The reply's JSON, once it is seen to have this status and to be a problem document unless that is 200."""
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == ("application/json" if status == 200 else "application/problem+json")
    if status != 200:
        assert {"type", "title", "detail", "code"} < reply.json().keys()
        assert (reply.json()["status"], reply.json()["code"]) == (status, code or reply.json()["code"])
    return reply.json()


def every_item(client, path, **query):
    """The items of all a list's pages."""
    items = []
    while True:
        page = answer(client.get(path, params=query))
        items += page["items"]
        if page["next"] is None:
            return items
        query["after"] = page["next"]


def reservation(tenant, amount=1, reference=None, **more):
    """The body of a reserve."""
    return {"tenant": tenant, "amount": amount, "ttl": 600, "reference": reference or secrets.token_hex(8)} | more


def raw_request(method, path, key, body=b"", *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"{method} {path} HTTP/1.1", "Host: test", f"Authorization: Bearer {key}", f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode() + body


def send(port, data=b""):
    """Connect and send these bytes. Closing the socket that it returns is a hang-up."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(data)
    return connection


def receive(connection):
    """The next reply on a socket, as httpx would give it."""
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())
