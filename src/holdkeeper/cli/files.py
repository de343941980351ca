"""Writing a file that the user has named."""

import os
import secrets
import signal
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from holdkeeper.errors import HoldkeeperError


def write_whole(path: Path, lines: Iterable[str]) -> None:
    """The file gets all the lines, or else stays as it was."""
    try:
        if path.exists() and not path.is_file():  # such as a pipe, which cannot be replaced
            with path.open("w", encoding="utf-8", newline="") as stream:
                stream.writelines(lines)
        else:
            _replace(Path(os.path.realpath(path)), lines)
    except OSError as error:
        raise HoldkeeperError(f"Cannot write {path} ({error.strerror}).") from None


def _replace(path: Path, lines: Iterable[str]) -> None:
    draft = path.with_name(f".holdkeeper-{secrets.token_hex(8)}.part")
    # By default, SIGTERM would end the process before the draft is removed.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with draft.open("x", encoding="utf-8", newline="") as file:
            if path.exists():
                draft.chmod(stat.S_IMODE(path.stat().st_mode))
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
