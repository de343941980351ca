"""A process that prunes in small steps whenever it is told to, and logs each step, until it is killed."""

import os
import sys
import time
from pathlib import Path

from chaos import child
from chaos.journal import Journal, true_time
from chaos.plan import ARCHIVES

ORDER_FILE = "prune.order"  # in the run's folder, with the time before which to prune
READY, BEGAN, ENDED = "Waiting for orders", "A prune began", "A prune ended"
STEP_ROWS = 10


def order(folder, cut):
    draft = folder / f"{ORDER_FILE}.part"
    draft.write_text(str(cut))
    draft.rename(folder / ORDER_FILE)


def ask(journal, way, cut):
    """Journals a prune. Returns the call's number, and the seconds to keep."""
    keep_seconds = round(true_time() - cut)
    return journal.ask("prune", "prune", way, {"keep_seconds": keep_seconds}), keep_seconds


def _next_order():
    while not Path(ORDER_FILE).exists():
        time.sleep(0.05)
    return float(Path(ORDER_FILE).rename(f"{ORDER_FILE}.taken").read_text())


def _logged(steps, count, title):
    for step in steps:
        print(title, flush=True)
        yield step


def main(name):
    from holdkeeper import Unavailable
    from holdkeeper.db.connection import Database
    from holdkeeper.prune.run import prune

    journal = Journal(Path(), name)
    with Database(os.environ["DATABASE_URL"], timeout=10) as database:
        print(READY, flush=True)
        while True:
            cut, outcome = _next_order(), "unknown"
            print(BEGAN, flush=True)
            while outcome == "unknown":
                number, keep_seconds = ask(journal, "plain", cut)
                try:
                    prune(database, keep_seconds, Path(ARCHIVES), _logged, STEP_ROWS)
                    outcome = "ok"
                except Unavailable:
                    time.sleep(0.2)
                journal.told(number, outcome)
            print(ENDED, flush=True)


if __name__ == "__main__":
    child.begin()
    main(sys.argv[1])
