"""An HTTP/1.1 client for making load. A request costs it a small part of what it costs a server, or httpx."""

import asyncio

import httptools

from holdkeeper.local.folder import HOST


def request_head(method, path, key):
    """All but the body's length, which `Connection.send` adds."""
    headers = f"Host: {HOST}\r\nAuthorization: Bearer {key}\r\nContent-Type: application/json\r\n"
    return f"{method} {path} HTTP/1.1\r\n{headers}".encode()


class Connection(asyncio.Protocol):
    """To a port of this machine. It carries one request at a time."""

    @classmethod
    async def open(cls, port):
        return (await asyncio.get_running_loop().create_connection(cls, HOST, port))[1]

    @property
    def is_open(self):
        return not self._transport.is_closing()

    def send(self, head, body):
        """A future of the reply's status and body, or of None if the connection ends first."""
        self._reply, self._body = self._loop.create_future(), b""
        if self.is_open:
            self._transport.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
        else:
            self._answer(None)
        return self._reply

    def close(self):
        self._transport.close()

    def connection_made(self, transport):
        self._transport, self._loop, self._reply = transport, asyncio.get_running_loop(), None
        self._parser = httptools.HttpResponseParser(self)

    def connection_lost(self, _):
        self._answer(None)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        self._answer((self._parser.get_status_code(), self._body))

    def _answer(self, reply):
        if self._reply and not self._reply.done():
            self._reply.set_result(reply)
