"""Runs first in LiteLLM's proxy, and keeps it from looking up or connecting to anything but the tests' own servers."""

import os
import sys
from pathlib import Path

import uvloop

HOST, PORTS = "127.0.0.1", os.environ["TEST_ALLOWED_PORTS"].split()


def check(host, port=None):
    if host not in (HOST, HOST.encode()) or (port is not None and str(port) not in PORTS):
        with Path(os.environ["TEST_STRAYS_FILE"]).open("a") as strays:
            print(f"{host}:{port}", file=strays)
        raise ConnectionRefusedError(f"{host}:{port} is none of the tests' servers")


def check_address(address):
    check(*address[:2]) if isinstance(address, tuple) else check(address)


def audit(event, args):
    if event in ("socket.connect", "socket.sendto"):
        check_address(args[1])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        check(args[0])


def check_before(name, check_arguments):
    method = getattr(uvloop.Loop, name)

    def checked(loop, *args, **options):
        check_arguments(*args, **options)
        return method(loop, *args, **options)

    setattr(uvloop.Loop, name, checked)


sys.addaudithook(audit)
# uvloop has its own sockets, which raise no audit events.
check_before("getaddrinfo", lambda host, *_, **__: check(host))
check_before("sock_connect", lambda _, address: check_address(address))
check_before("create_connection", lambda _, host=None, port=None, **__: host and check(host, port))
