"""Crashes and freezes a LocalPostgres."""

import signal
from contextlib import contextmanager

import psutil

from holdkeeper.local.guard import signal_tree
from support.waiting import wait_until


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _signal(server, number):
    pid = server.pid
    assert pid, "The server is not running."
    return signal_tree(pid, number)


def crash(server):
    """Kill every process of the server at once, losing unwritten WAL. `server.start()` recovers."""
    freeze(server)  # No backend gets to react to another's death.
    processes = _signal(server, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, processes)), what="the server to die")
    server.stop()


def freeze(server):
    """Stop every process of the server. Its sockets stay open and answer nothing."""
    processes = _signal(server, signal.SIGSTOP)
    wait_until(lambda: all(map(_halted, processes)), what="the server to freeze")


def thaw(server):
    _signal(server, signal.SIGCONT)


@contextmanager
def frozen(server):
    freeze(server)
    try:
        yield
    finally:
        thaw(server)


def _halted(process):
    try:
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
