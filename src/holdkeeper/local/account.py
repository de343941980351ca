"""Who the server runs as. PostgreSQL refuses to run as root."""

import os
import pwd
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def is_root() -> bool:
    return os.geteuid() == 0


def _unprivileged() -> pwd.struct_passwd:
    with suppress(KeyError):
        return pwd.getpwnam("postgres")
    return pwd.getpwnam("nobody")


def process_options() -> dict[str, Any]:
    """Arguments for `subprocess.Popen` that run a program as the server, without the owner's environment."""
    kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    options: dict[str, Any] = {"cwd": "/", "env": {**kept, "LC_ALL": "C"}}
    if is_root():
        account = _unprivileged()
        options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    return options


def hand_over(descriptor: int, path: Path | None = None) -> str:
    """Give an open file, or the open folder `path`, to the server, and return the name it must use.

    A name by descriptor reaches it even below a folder that only root may enter, such as /root.
    """
    if is_root():
        account = _unprivileged()
        os.fchown(descriptor, account.pw_uid, account.pw_gid)
    if path is None or (is_root() and sys.platform == "linux"):
        return f"/dev/fd/{descriptor}"
    return str(path)
