"""A worker process: one caller or many on one ledger, as tasks or as threads, until it is killed."""

import asyncio
import os
import sys
import threading
import traceback
from pathlib import Path
from random import Random

from chaos import child
from chaos.journal import Journal


def main(name, style, callers, rest_seconds):
    from chaos import stories
    from chaos.caller import Caller
    from holdkeeper import AsyncLedger, Ledger

    url, journal = os.environ["DATABASE_URL"], Journal(Path(), name)
    # Shorter than some outages, so that calls also end with an unknown outcome.
    ledger = (AsyncLedger if style == "async" else Ledger)(url, timeout=2)
    # Without a rest, calls that are not batched would keep the budgets locked, and jobs would outrun the policy.
    rested = [(stories.ON_A_CONNECTION, 0.1), (stories.ON_JOBS, 0.05)] if callers > 1 else []

    async def keep_calling(number):
        caller = Caller(f"{name}.{number}", url, ledger, journal, Random(f"{name}.{number}"))
        mix, rest = rested[number] if number < len(rested) else (stories.ON_THE_LEDGER, rest_seconds)
        try:
            while True:
                [story] = caller.random.choices(list(mix), list(mix.values()))
                await story(caller)
                await asyncio.sleep(rest)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    async def all_as_tasks():
        await asyncio.gather(*map(keep_calling, range(callers)))

    if style == "async":
        asyncio.run(all_as_tasks())
    else:
        for number in range(callers):
            threading.Thread(target=asyncio.run, args=[keep_calling(number)], daemon=True).start()
        threading.Event().wait()


if __name__ == "__main__":
    child.begin()
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
