"""Crashes and freezes a LocalPostgres."""

import signal
from contextlib import contextmanager

import psutil

from holdkeeper.local.guard import signal_tree
from support.databases import sql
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


def stop_background_flushing(server, url):
    """From here on, a crash loses every commit that did not wait for the disk."""
    sql(url, "CHECKPOINT")
    [(pid,)] = sql(url, "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    [writer] = [child for child in psutil.Process(server.pid).children() if child.pid == pid]

    def is_stopped_while_idle():
        """At work it has a lock, which every commit would then wait for."""
        writer.suspend()
        wait_until(lambda: writer.status() == psutil.STATUS_STOPPED)
        is_idle = sql(url, "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'WalWriterMain'", pid)
        if not is_idle:
            writer.resume()
        return is_idle

    wait_until(is_stopped_while_idle)
