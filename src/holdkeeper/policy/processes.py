"""End a process together with all that it started."""

import os
import signal
from contextlib import suppress


def kill_tree(leader_pid: int) -> None:
    """`leader_pid` leads a process group, and has not been waited for, so its id cannot be another's by now."""
    import psutil

    # The group has the orphans; the tree has those that left the group.
    with suppress(psutil.Error):
        for child in psutil.Process(leader_pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)
