"""A TCP proxy that breaks the way networks do."""

import select
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from holdkeeper.local.folder import HOST, free_port
from support.databases import with_ports

READY_FOR_QUERY = b"Z\x00\x00\x00\x05"
CANCEL_REQUEST = (80877102).to_bytes(4, "big")
POLL_SECONDS = 0.05


class Proxy:
    """Stands in front of the server at `url`. Connect to `.url`; use it in a `with`."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port)
        self._listener = socket.create_server((HOST, free_port()), backlog=256)
        self.port = self._listener.getsockname()[1]
        self.url = with_ports(url, self.port)
        self.accepted = 0  # Connections so far, refused ones included.
        self.round_trip_seconds = 0  # Added to each request.
        self.passes_cancels = True
        self._refusing = False
        self._closed = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._lock = threading.Lock()
        self._trap = None
        self._sockets = set()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def drop_connections(self):
        """Cut every open connection. New ones are not affected."""
        with self._lock:
            for end in self._sockets:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def refuse(self, on=True):
        """Close each new connection at once. Open ones are not affected."""
        self._refusing = on

    def silence(self, on=True):
        """Pass nothing on in either direction, and close nothing. What was held back arrives afterwards."""
        (self._flowing.clear if on else self._flowing.set)()

    def lose_reply(self, containing):
        """Let the next request with these bytes through, and cut its connection once it is answered.

        Returns an event that is set when that has happened. A prepared statement's text is sent only once.
        """
        lost = threading.Event()
        self._trap = (containing.encode() if isinstance(containing, str) else containing, lost)
        return lost

    def heal(self):
        """Switch every fault off."""
        self._trap = None
        self.refuse(False)
        self.silence(False)

    def close(self):
        self._closed = True
        self._acceptor.join()
        self._listener.close()
        self.drop_connections()
        self.heal()

    def _accept(self):
        self._listener.settimeout(POLL_SECONDS)
        while not self._closed:
            with suppress(TimeoutError, ConnectionError):
                client, _ = self._listener.accept()
                self.accepted += 1
                if self._refusing:
                    client.close()
                else:
                    threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            ends = {client, server}
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets |= ends
            try:
                self._relay(client, server)
            finally:
                with self._lock:
                    self._sockets -= ends

    def _relay(self, client, server):
        peers = {client.fileno(): (client, server), server.fileno(): (server, client)}
        poller = select.poll()
        for descriptor in peers:
            poller.register(descriptor, select.POLLIN)
        request = b""
        while not self._closed:
            for descriptor, _ in poller.poll():
                source, sink = peers[descriptor]
                data = source.recv(65536)
                self._flowing.wait()
                if not data or (data[4:8] == CANCEL_REQUEST and not self.passes_cancels):
                    return
                if source is client and not request and self.round_trip_seconds:
                    time.sleep(self.round_trip_seconds)
                # The bytes to look for may straddle two reads.
                request = request[-1024:] + data if source is client else b""
                lost = self._spring_trap(request)
                sink.sendall(data)
                if lost:
                    self._swallow_answer(client, server, lost)
                    return

    def _spring_trap(self, request):
        with self._lock:
            if not (request and self._trap and self._trap[0] in request):
                return None
            (_, lost), self._trap = self._trap, None
            return lost

    def _swallow_answer(self, client, server, lost):
        # Notices and rows can come before the commit; only ReadyForQuery ends the answer.
        poller = select.poll()
        poller.register(client, select.POLLIN)
        poller.register(server, select.POLLIN)
        tail = b""
        while tail[:-1] != READY_FOR_QUERY:
            for descriptor, _ in poller.poll():
                source = client if descriptor == client.fileno() else server
                if not (data := source.recv(65536)):
                    return
                if source is client:
                    server.sendall(data)
                else:
                    tail = (tail + data)[-6:]
        lost.set()
