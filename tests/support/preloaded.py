"""Run `holdkeeper` in a process that is forked from one that has done its imports, which are most of a command's cost.

The command still has a process, an environment, a folder, pipes and an exit code of its own. This file is also the
program of the process that forks. That one ends when the test process does.
"""

import functools
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(("PYTHON", "LC_", "LANG", "TZ"))}


_ENVIRONMENT = dict(os.environ)


def suits(env):
    """False if a fresh interpreter would differ in this environment, and in a benchmark, which must time the start."""
    return "PYTEST_CURRENT_TEST" in env and _read_at_start(env) == _read_at_start(_ENVIRONMENT)


def run(command, env, cwd=None):
    """As `subprocess.run` with `capture_output` and `text`."""
    command = [*map(str, command)]
    (stdout, their_stdout), (stderr, their_stderr), (ours, theirs) = os.pipe(), os.pipe(), socket.socketpair()
    descriptors = [theirs.detach(), their_stdout, their_stderr]
    socket.send_fds(_forker()[0], [b"."], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    with ours, ours.makefile("rw") as channel, ThreadPoolExecutor() as readers:
        print(json.dumps([command, env, str(Path(cwd or ".").absolute())]), file=channel, flush=True)
        outputs = readers.map(_read_all, [stdout, stderr])
        pid = int(channel.readline())
        try:
            code = int(channel.readline())
        except BaseException:  # such as the test's timeout
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        return subprocess.CompletedProcess(command, code, *outputs)


def _read_all(descriptor):
    with os.fdopen(descriptor) as pipe:
        return pipe.read()


@functools.cache
def _forker():
    ours, theirs = socket.socketpair()
    with theirs:
        # Its stdout is a pipe, as each command's will be.
        command = [sys.executable, "-P", __file__]
        return ours, subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, env=_ENVIRONMENT)


def _fork_for_each_request():
    """Returns only in a command's process."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            return _start_command(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    sys.exit()


def _start_command(connection, stdout, stderr):
    """Fork once more. The child returns, and this process reports the child's id and then its exit code."""
    with socket.socket(fileno=connection) as caller, caller.makefile("rw") as channel:
        sys.argv, env, cwd = json.loads(channel.readline())
        if pid := os.fork():
            with suppress(OSError):
                print(pid, file=channel, flush=True)
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=channel, flush=True)
            os._exit(0)
    for descriptor, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)


if __name__ == "__main__":
    import holdkeeper.cli.commands

    gc.freeze()  # or each command's collections would copy all the memory that it shares
    _fork_for_each_request()
    holdkeeper.cli.main()
