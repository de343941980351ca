"""A worker process: one caller or many on one ledger, as tasks or as threads, until it is killed."""

import asyncio
import json
import os
import sys
import threading
import traceback
from pathlib import Path
from random import Random
from typing import NamedTuple

from chaos import child
from chaos.journal import Journal
from chaos.plan import SERVERS_FILE


class Shape(NamedTuple):
    style: str  # "async" or "sync"
    callers: int
    rest_seconds: float = 0  # between stories
    http_callers: int = 0  # beside the others, if the run has servers
    on_outage: str = "refuse"
    is_bulk: bool = False


def main(name, shape):
    from chaos import stories
    from chaos.caller import TIMEOUT_SECONDS, Caller
    from chaos.http_caller import HttpCaller
    from holdkeeper import AsyncLedger, Ledger

    url, journal = os.environ["DATABASE_URL"], Journal(Path(), name)
    kind = AsyncLedger if shape.style == "async" else Ledger
    ledger = kind(url, timeout=TIMEOUT_SECONDS, on_outage=shape.on_outage)
    # Without a rest, calls that are not batched would keep the budgets locked, and jobs would outrun the policy.
    rested = (
        [(stories.ON_A_CONNECTION, 0.1), (stories.ON_JOBS, 0.05)] if shape.callers > 1 and not shape.is_bulk else []
    )
    if shape.on_outage == "allow":  # the others spend most of an outage in one call
        rested += [(stories.ON_BLOCKS, 0.3)] * 2
    usual = stories.IN_BULK if shape.is_bulk else stories.ON_THE_LEDGER
    servers = Path(SERVERS_FILE).exists() and json.loads(Path(SERVERS_FILE).read_text())

    async def keep_calling(number):
        own_name = f"{name}.{number}"
        if number < shape.callers:
            caller = Caller(own_name, url, ledger, journal, Random(own_name))
            mix, rest = rested[number] if number < len(rested) else (usual, shape.rest_seconds)
        else:
            caller = HttpCaller(own_name, servers["ports"], servers["secrets"], journal, Random(own_name))
            mix, rest = stories.ON_HTTP, shape.rest_seconds
        try:
            while True:
                [story] = caller.random.choices(list(mix), list(mix.values()))
                await story(caller)
                await asyncio.sleep(rest)
                caller.confirm_what_is_sent()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    numbers = range(shape.callers + (shape.http_callers if servers else 0))

    async def all_as_tasks():
        await asyncio.gather(*map(keep_calling, numbers))

    if shape.style == "async":
        asyncio.run(all_as_tasks())
    else:
        for number in numbers:
            threading.Thread(target=asyncio.run, args=[keep_calling(number)], daemon=True).start()
        threading.Event().wait()


if __name__ == "__main__":
    child.begin()
    main(sys.argv[1], Shape(*json.loads(sys.argv[2])))
