"""The process in which a policy runs. Each request is pickled, and each answer is JSON: `[kind, detail]`."""

import asyncio
import importlib
import inspect
import json
import os
import pickle
import reprlib
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from holdkeeper.errors import HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.model import Hold, Keep, Release, Settle
from holdkeeper.policy.portable import UnusableRows
from holdkeeper.policy.processes import kill_tree
from holdkeeper.values import to_amount, without_passwords

_MOST_CAUSE_CHARACTERS = 500
_MOST_TRACEBACK_CHARACTERS = 8000


def main(channel_fd: int, caller_pid: int) -> None:
    channel = Connection(channel_fd)
    os.set_inheritable(channel_fd, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if worker_pid := os.fork():
        _guard(channel, worker_pid, caller_pid)
    # A copy that the policy forks must not answer too: the spare answer would be taken for the next hold's.
    os.register_at_fork(after_in_child=channel.close)
    with suppress(EOFError, OSError):
        _serve(channel)
    os._exit(0)


def _guard(channel: Connection, worker_pid: int, caller_pid: int) -> NoReturn:
    """Kill the whole tree when the worker or the caller ends. This is a process, since a policy may hold the GIL."""
    import psutil

    worker = psutil.Process(worker_pid)
    while os.getppid() == caller_pid:
        with suppress(psutil.TimeoutExpired):
            code = int(worker.wait(0.2) or 0)
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            with suppress(OSError):
                _reply(channel, "ended", f"The policy's process {ending}.")
            break
    kill_tree(os.getpid())
    os._exit(1)


def _reply(channel: Connection, kind: str, detail: str | None) -> None:
    channel.send_bytes(json.dumps([kind, detail]).encode())


def _serve(channel: Connection) -> None:
    decide: Callable[[Hold], object]
    loop = asyncio.Runner()  # one for the worker's life, so that an async policy can keep its connections
    while True:
        request = channel.recv()
        if isinstance(request, Hold):
            _reply(channel, *_ask(decide, request, loop))  # noqa: F821
            continue
        try:
            decide = _load(request)
        except BaseException as error:
            _reply(channel, "unavailable" if isinstance(error, Unavailable) else "unloadable", _cause(error))
        else:
            _reply(channel, "loaded", None)


def _cause(error: BaseException) -> str:
    text = str(error) if isinstance(error, HoldkeeperError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())


def _load(loader: bytes) -> Callable[[Hold], object]:
    if "DJANGO_SETTINGS_MODULE" in os.environ:
        importlib.import_module("django").setup()
    importlib.invalidate_caches()
    reconciler = pickle.loads(loader)()
    decide: Callable[[Hold], object] = getattr(reconciler, "decide", reconciler)
    if not callable(decide):
        raise InvalidInput("it is not callable, and has no decide")
    return decide


def _ask(decide: Callable[[Hold], object], hold: Hold, loop: asyncio.Runner) -> tuple[str, str | None]:
    try:
        # Django drops broken and aged connections between requests, and there are no requests here.
        if django_db := sys.modules.get("django.db"):
            django_db.close_old_connections()
        decision = decide(hold)
        if inspect.isawaitable(decision):
            decision = loop.run(_awaited(decision))
    except BaseException as error:
        # The cause goes on the first line, since `status` shows only that.
        cause, trace = without_passwords(_cause(error)), without_passwords(traceback.format_exc())
        return "callback_exit", f"{cause[:_MOST_CAUSE_CHARACTERS]}\n{trace[-_MOST_TRACEBACK_CHARACTERS:]}"
    match decision:
        case Keep():
            return "keep", None
        case Release():
            return "release", None
        case Settle(amount):
            try:
                return "settle", str(to_amount(amount, "The amount to settle"))
            except InvalidInput as error:
                return "callback_invalid", str(error)
        case UnusableRows(problem):
            return "callback_invalid", problem
    return "callback_invalid", f"The policy returned {reprlib.repr(decision)}, not Keep(), Release() or Settle(amount)."


async def _awaited(decision: Awaitable[object]) -> object:
    return await decision
