"""End a process together with all that it started."""

import os
import signal
from contextlib import suppress


def kill_tree(leader_pid: int) -> None:
    """`leader_pid` leads a process group, and has not been waited for, so its id cannot be another's by now."""
    import psutil

    # The group has the orphans; the tree has those that left the group.
    with suppress(psutil.Error):
        leader = psutil.Process(leader_pid)
        own_children = leader.children()
        for child in leader.children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        # The leader collects them. Left to a container's first process, they might stay as zombies for ever.
        psutil.wait_procs(own_children, timeout=0.25)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)
