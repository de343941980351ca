"""The folder that holds a server's data, its log, and its port and password."""

import fcntl
import json
import os
import secrets
import shutil
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from holdkeeper.errors import HoldkeeperError, InvalidInput
from holdkeeper.local.guard import Guarded

HOST = "127.0.0.1"
_ACCESS_FILE = "holdkeeper-server.json"
# Below the ports of outgoing connections, one of which could take ours while the server is down.
_PORTS = range(15000, 32768)
# The server of an owner that was just killed needs a moment to stop.
_LOCK_SECONDS = 2


def free_port() -> int:
    for _ in range(100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port := secrets.choice(_PORTS)))
            return port
    raise HoldkeeperError(f"No port can be opened on {HOST}; check that the loopback interface is up.")


class ServerFolder:
    """A folder that this process has to itself until `close()`. With no path, a throwaway."""

    def __init__(self, path: Path | None) -> None:
        with ExitStack() as undo:
            try:
                self.path = _throwaway(undo) if path is None else Path(path).absolute()
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.lock = self._lock(undo)
                self.port, self.password = self._access()
            except OSError as error:
                raise InvalidInput(
                    f"Cannot keep a database in {path or tempfile.gettempdir()} ({error.strerror}); "
                    "name a folder that you can write to."
                ) from error
            self.close = undo.pop_all().close
        self.throwaway = self.path if path is None else None
        self.data = self.path / "data"
        self.log = self.path / "server.log"

    def _lock(self, undo: ExitStack) -> int:
        lock = os.open(self.path, os.O_RDONLY)
        undo.callback(os.close, lock)
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                undo.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A forked child may share the descriptor.
                return lock
            time.sleep(0.05)
        raise HoldkeeperError(
            f"Another holdkeeper is using the database in {self.path}; stop it, or name another folder."
        )

    def _access(self) -> tuple[int, str]:
        file = self.path / _ACCESS_FILE
        if not any(self.path.iterdir()):
            access = {"port": free_port(), "password": secrets.token_hex(16)}
            file.touch(mode=0o600)
            file.write_text(json.dumps(access))
            (self.path / ".gitignore").write_text("*\n")
        try:
            if file.stat().st_uid != os.geteuid():  # Root would take the data away from its owner.
                raise InvalidInput(
                    f"The database in {self.path} is another user's; run as them, or name another folder."
                )
            access = json.loads(file.read_text())
            return int(str(access["port"])), str(access["password"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InvalidInput(
                f"{self.path} is not empty and has no valid {_ACCESS_FILE}, so it is not holdkeeper's; "
                "name a new or empty folder."
            ) from error


def _throwaway(undo: ExitStack) -> Path:
    path = Path(tempfile.mkdtemp(prefix="holdkeeper-"))
    undo.callback(Guarded(throwaway=path).stop)
    undo.callback(shutil.rmtree, path, ignore_errors=True)
    return path
