"""Stands in for a gateway's audit writer. It keeps its rows in CYBEROS_AI_AUDIT_ROOT, where a file `mood` steers it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

root = Path(os.environ["CYBEROS_AI_AUDIT_ROOT"])
line = sys.stdin.read()
mood, _, number = (root / "mood").read_text().partition(" ")
with (root / "calls").open("a") as calls:
    print(json.dumps({"pid": os.getpid(), "daemon": os.getppid(), "arguments": sys.argv[1:]}), file=calls)

if mood == "slow":
    time.sleep(float(number))
if mood == "busy" and len((root / "calls").read_text().splitlines()) % int(number):
    print('{"code": "lock_busy", "detail": "try again"}', file=sys.stderr)
    sys.exit(2)
if mood == "broken":
    print('{"code": "write_failed", "detail": "the disk is full"}', file=sys.stderr)
    sys.exit(1)
with (root / "rows").open("a") as rows:
    rows.write(line)
if mood == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
print(json.dumps({"seq": 1, "ts_ns": time.time_ns(), "chain": "", "prev_chain": ""}))
