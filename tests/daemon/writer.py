"""Stands in for a gateway's audit writer. It keeps its rows in CYBEROS_AI_AUDIT_ROOT, where a file `mood` steers it."""

import json
import os
import signal
import sys
import time
import unicodedata
from pathlib import Path

ESCAPES = {code: f"\\u{code:04x}" for code in range(32)} | str.maketrans(
    {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
)


def spelled(value):
    """The gateway's rule. Its own writer stores any other spelling too, as a row that then fails to verify."""
    match value:
        case str():
            return '"' + unicodedata.normalize("NFC", value).translate(ESCAPES) + '"'
        case list():
            return "[" + ",".join(map(spelled, value)) + "]"
        case dict():
            return "{" + ",".join(f"{spelled(key)}:{spelled(value[key])}" for key in sorted(value)) + "}"
    return json.dumps(value)


def fail(exit_code, code, detail):
    print(json.dumps({"code": code, "detail": detail}), file=sys.stderr)
    sys.exit(exit_code)


root = Path(os.environ["CYBEROS_AI_AUDIT_ROOT"])
line = sys.stdin.buffer.read().decode()
mood, _, number = (root / "mood").read_text().partition(" ")
with (root / "calls").open("a") as calls:
    print(json.dumps({"pid": os.getpid(), "daemon": os.getppid(), "arguments": sys.argv[1:]}), file=calls)

if mood == "slow":
    time.sleep(float(number))
if mood == "busy" and len((root / "calls").read_text().splitlines()) % int(number):
    fail(2, "lock_busy", "try again")
if mood == "broken":
    fail(1, "write_failed", "the disk is full")
if mood == "strict":
    fail(3, "path_rejected", "not under this root")
if line != spelled(json.loads(line)) + "\n":
    fail(1, "bad_payload", "not canonical")
with (root / "rows").open("a", encoding="utf-8") as rows:
    rows.write(line)
if mood == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
print(json.dumps({"seq": 1, "ts_ns": time.time_ns(), "chain": "", "prev_chain": ""}))
