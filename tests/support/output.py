"""What the commands print, into a pipe and on a terminal."""

import os
import pty
import re
import subprocess
import termios
from contextlib import suppress

from support.commands import BIN, environment, holdkeeper

HOSTILE = "[red]x\x1b]0;title\x07\x1b[2J\r\n\u202e\x9b:smile:"
ESCAPED = r"[red]x\x1b]0;title\x07\x1b[2J\r\n\u202e\x9b:smile:"


def lines(url, *args, **options):
    """The output, with the padding of tables taken out."""
    return [" ".join(line.split()) for line in holdkeeper(url, *args, **options).stdout.splitlines()]


def on_terminal(url, *args, columns=80):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    env = environment(url, {"TERM": "xterm", "COLUMNS": None})
    with subprocess.Popen([BIN / "holdkeeper", *map(str, args)], env=env, stdout=terminal, stderr=terminal):
        os.close(terminal)
        output = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(screen, 4096):
                output += chunk
    os.close(screen)
    return re.sub(r"\r+\n", "\n", output.decode())  # CSV and the terminal each add a carriage return
