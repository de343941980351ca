"""End a process together with all that it started."""

import os
import signal
import time
from contextlib import suppress

_REAP_SECONDS = 0.25


def kill_tree(leader_pid: int) -> None:
    """`leader_pid` must lead a process group. It must not have been waited for, or its id may have been reused."""
    import psutil

    # Walking the tree finds children that left the process group, and killing the group finds orphans.
    with suppress(psutil.Error):
        leader = psutil.Process(leader_pid)
        own_children = leader.children()
        for child in leader.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        # Let the leader reap them. Left to a container's first process, they might stay as zombies for ever.
        # psutil's own wait needs select.poll, which eventlet removes.
        deadline = time.monotonic() + _REAP_SECONDS
        while any(child.is_running() for child in own_children) and time.monotonic() < deadline:
            if leader_pid == os.getpid():
                with suppress(ChildProcessError):
                    os.waitpid(-1, os.WNOHANG)
            time.sleep(0.002)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)
