"""Runs a command that cannot outlive its owner.

An owner that is killed cleans up nothing, so this file also runs as a small process between the two.
It has a session of its own, which the terminal's Ctrl-C does not reach.
"""

import ctypes
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

_POLL_SECONDS = 0.05
_STOP_SECONDS = 10
_PR_SET_PDEATHSIG = 1


class Guarded:
    """A running command. When this process dies the command is stopped and `throwaway` is deleted.

    `options` go to `subprocess.Popen`. `lock` is a locked descriptor, to hold until the command has ended.
    With no command, the guard only watches over `throwaway`.
    """

    def __init__(
        self,
        command: Sequence[str] = (),
        *,
        options: Mapping[str, Any] | None = None,
        output: IO[bytes] | int = subprocess.DEVNULL,
        stop_signal: int = signal.SIGINT,
        pass_fds: Sequence[int] = (),
        lock: int | None = None,
        throwaway: Path | None = None,
    ) -> None:
        self._guard = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[*pass_fds] if lock is None else [*pass_fds, lock],
            start_new_session=True,
            text=True,
        )
        guard_arguments = {
            "owner": os.getpid(),
            "command": command,
            "options": {**(options or {}), "pass_fds": pass_fds},
            "stop_signal": stop_signal,
            "lock": lock,
            "throwaway": throwaway and str(throwaway),
        }
        assert self._guard.stdin
        with self._guard.stdin as pipe:
            json.dump(guard_arguments, pipe)

    @property
    def running(self) -> bool:
        return self._guard.poll() is None

    @property
    def pid(self) -> int | None:
        """The command's process id, while it has one."""
        children = psutil.Process(self._guard.pid).children() if self.running else []
        return children[0].pid if children else None

    def wait(self) -> bool:
        """Wait for the command to end, and say whether it succeeded."""
        return self._guard.wait() == 0

    def stop(self) -> None:
        self._guard.terminate()
        self._guard.wait()


def signal_tree(pid: int, number: int) -> list[psutil.Process]:
    """Signal a process and its descendants, and return them. PostgreSQL's share no process group."""
    tree = []
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()  # So that it starts no child that the listing would miss.
        tree = [*root.children(recursive=True), root]
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return tree


def _die_with_guard() -> None:
    # Linux sends this signal when the parent *thread* ends. That suits the guard, which has one, but not the owner.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)


def _end(child: subprocess.Popen[bytes], stop_signal: int) -> None:
    signal_tree(child.pid, signal.SIGCONT)
    child.send_signal(stop_signal)
    try:
        child.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        signal_tree(child.pid, signal.SIGKILL)
        child.wait()


def _guard(
    owner: int,
    command: list[str],
    options: dict[str, Any],
    stop_signal: int,
    lock: int | None,
    throwaway: str | None,
) -> int:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
    child = subprocess.Popen(command, preexec_fn=_die_with_guard, **options) if command else None
    # A pipe would not do in place of this poll: the owner's forked children would keep it open.
    while not signals and os.getppid() == owner and (child is None or child.poll() is None):
        time.sleep(_POLL_SECONDS)
    if child and child.poll() is None:
        _end(child, stop_signal)
    if os.getppid() != owner:
        if throwaway:
            shutil.rmtree(throwaway, ignore_errors=True)
        if lock is not None:
            fcntl.flock(lock, fcntl.LOCK_UN)
    return child.returncode if child else 0


if __name__ == "__main__":
    sys.exit(_guard(**json.load(sys.stdin)))
