"""Checked by mypy and never run. Under --strict, an ignore that is not needed is an error too."""

from decimal import Decimal
from typing import Any, assert_type
from uuid import UUID

import psycopg

from holdkeeper import AsyncHoldBlock, AsyncLedger, Balance, Hold, HoldBlock, Ledger, TickReport


def blocking(connection: psycopg.Connection[Any]) -> int:
    with Ledger() as ledger, ledger.hold("acme", "0.50") as hold:
        assert_type(hold, HoldBlock)
        assert_type(hold.id, UUID)
        assert_type(hold.settle(Decimal(1)), Hold)
        assert_type(ledger.set_budget("acme", cap=None), Balance)
        assert_type(ledger.balance("acme").available, Decimal | None)
        assert_type(ledger.get(hold.id), Hold | None)
        assert_type(ledger.run_tick(), TickReport)
        assert_type(ledger.using(connection).reserve("acme", 1, ttl=None), Hold)
        assert_type(ledger.hold("acme", 1).start(deadline=60), HoldBlock).end("0.31")
        ledger.hold("acme", 1).start()  # type: ignore[call-arg]
        ledger.reserve("acme", 1)  # type: ignore[call-arg]
        ledger.set_budget("acme", period="year")  # type: ignore[arg-type]
        return 1  # Enough, since neither `with` swallows an exception.


async def awaiting(connection: psycopg.AsyncConnection[Any]) -> int:
    async with AsyncLedger() as ledger, ledger.attach("id") as hold:
        assert_type(hold, AsyncHoldBlock)
        assert_type(hold.lost, bool)
        assert_type(hold.lapsed, bool)
        hold.note(1)
        await assert_type(await ledger.hold("acme", 1).start(deadline=60), AsyncHoldBlock).end()
        assert_type(await hold.progress(1.5), Hold)
        assert_type(await ledger.pending_holds(older_than=60), list[Hold])
        assert_type(await ledger.using(connection).settle(hold.id, 1), Hold)
        hold.settle(1)  # type: ignore[unused-coroutine]
        await ledger.settle(hold.id, None)  # type: ignore[arg-type]
        return 1
