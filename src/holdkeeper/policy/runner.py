"""A few reused worker processes that run a policy, so that its crash or hang never reaches the caller."""

import json
import os
import queue
import selectors
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from holdkeeper.db.threads import start_thread
from holdkeeper.errors import HoldkeeperError, InvalidInput, Unavailable
from holdkeeper.model import Hold
from holdkeeper.policy.processes import kill_tree
from holdkeeper.policy.reconcilers import Policy
from holdkeeper.values import without_passwords

_MOST_WORKERS = 4
_LOAD_SECONDS = 60
# A fresh interpreter that never imports the caller's script, so the script needs no __main__ guard.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from holdkeeper.policy.worker import main; main(int(sys.argv[2]), int(sys.argv[3]))"
)


@dataclass(frozen=True, slots=True)
class Answer:
    hold: Hold
    kind: str  # keep, release, settle, or the reason for which the hold is kept
    detail: str | None  # the amount to settle, or what went wrong


def _process_context() -> tuple[dict[str, str], tuple[int, int], list[str]]:
    """The environment, folder and import path that a worker inherits. When they change, idle workers are replaced."""
    folder = Path().stat()  # by inode, since asking for its path fails once a deployment has removed it
    return dict(os.environ), (folder.st_dev, folder.st_ino), [os.fspath(entry) for entry in sys.path]


class _Worker:
    def __init__(self) -> None:
        from multiprocessing.connection import Connection  # not at the top: most hosts run no policy

        self.context = _process_context()
        self.loader: bytes | None = None
        self._killing = threading.Lock()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # A default timeout, gevent and eventlet all make sockets non-blocking, and the last two fake `setblocking`.
            os.set_blocking(ours.fileno(), True)
            os.set_blocking(theirs.fileno(), True)
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-Puc",
                    _START,
                    json.dumps(self.context[2]),
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=2,  # the caller's stdout may be JSON
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            self._channel = Connection(ours.detach())

    @property
    def is_alive(self) -> bool:
        """For an idle worker, whose channel becomes readable only when it dies."""
        return self._process.returncode is None and not self._has_reply(0)

    def _has_reply(self, timeout: float) -> bool:
        with selectors.DefaultSelector() as selector:  # unlike the channel's `poll`, this lets other greenlets run
            selector.register(self._channel.fileno(), selectors.EVENT_READ)
            return bool(selector.select(timeout))

    def exchange(self, request: Hold | bytes, timeout: float) -> tuple[str, str | None]:
        try:
            self._channel.send(request)
            if self._has_reply(timeout):
                kind, detail = json.loads(self._channel.recv_bytes())
            else:
                kind, detail = "callback_timeout", f"The policy gave no answer in {timeout:g} s, and was killed."
        except (EOFError, OSError, ValueError):
            kind, detail = "ended", "The policy's process ended."
        except BaseException:
            self.kill()  # or its answer would be taken for the next hold's
            raise
        if kind in ("ended", "callback_timeout"):
            self.kill()
        return "callback_exit" if kind == "ended" else kind, detail and without_passwords(detail)

    def kill(self) -> None:
        with self._killing:
            if self._process.returncode is None:
                kill_tree(self._process.pid)
                self._process.wait()


class Runner:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._is_closed = False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            workers, self._workers, self._idle = self._workers, set(), []
        for worker in workers:
            worker.kill()

    def check(self, policy: Policy) -> None:
        """Raise `InvalidInput` unless a worker can load the policy."""
        self._put_back(self._take(policy))

    def ask(self, policy: Policy, holds: Sequence[Hold], stop: threading.Event) -> Iterator[list[Answer]]:
        """Yield the answers as they come, in groups. After `stop` is set, some holds get none."""
        unasked = deque(holds)
        answers: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()  # None means that a thread has finished

        def work() -> None:
            try:
                self._work_through(policy, unasked, answers, stop)
            finally:
                answers.put(None)

        working = min(len(holds), _MOST_WORKERS)
        for _ in range(working):
            start_thread("policy", work)
        try:
            while working:
                group = [answers.get()] + [answers.get() for _ in range(answers.qsize())]
                working -= group.count(None)
                if answered := [answer for answer in group if answer]:
                    yield answered
        finally:
            unasked.clear()

    def _work_through(
        self,
        policy: Policy,
        unasked: deque[Hold],
        answers: queue.SimpleQueue[Answer | None],
        stop: threading.Event,
    ) -> None:
        worker = None
        try:
            while not stop.is_set():
                try:
                    hold = unasked.popleft()
                except IndexError:
                    return
                try:
                    if worker and not worker.is_alive:
                        self._put_back(worker)
                        worker = None
                    worker = worker or self._take(policy)
                    answers.put(Answer(hold, *worker.exchange(hold, policy.timeout)))
                except Exception as error:  # every hold gets an answer, or the pass would look clean
                    answers.put(Answer(hold, "callback_exit", str(error)))
        finally:
            if worker:
                self._put_back(worker)

    def _take(self, policy: Policy) -> _Worker:
        """A worker with the policy loaded, so that neither starting nor importing counts against its timeout."""
        while True:
            with self._lock:
                if self._is_closed:
                    raise HoldkeeperError("The policy's workers have been closed.")
                if not self._idle:
                    worker = _Worker()
                    self._workers.add(worker)
                    break
                worker = self._idle.pop()
            if worker.is_alive and worker.context == _process_context():
                break
            self._retire(worker)
        if worker.loader != policy.loader:
            kind, detail = worker.exchange(policy.loader, _LOAD_SECONDS)
            if kind != "loaded":
                self._retire(worker)
                cause = str(detail).rstrip(".")
                if kind == "unavailable":
                    raise Unavailable(f"{cause}.")
                raise InvalidInput(f"The reconciler {policy.name} cannot be loaded ({cause}); correct it or its name.")
            worker.loader = policy.loader
        return worker

    def _put_back(self, worker: _Worker) -> None:
        with self._lock:
            if worker.is_alive and not self._is_closed and len(self._idle) < _MOST_WORKERS:
                self._idle.append(worker)
                return
        self._retire(worker)

    def _retire(self, worker: _Worker) -> None:
        with self._lock:
            self._workers.discard(worker)
        worker.kill()
