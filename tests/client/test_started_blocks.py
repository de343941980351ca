"""Blocks that separate callbacks start and end."""

import asyncio
import gc
import time
from decimal import Decimal

import pytest
from support import wait_until
from support.clients import cut_off, locked, run_program, start, totals, until, wait_for_renewals
from support.holds import states

from holdkeeper import AsyncLedger, InvalidInput, OverBudget


def test_end_settles_or_releases_from_any_thread_and_more_than_once(ledger, url, caplog):
    settled, released, free = (ledger.hold("acme", 10, ttl=None).start(deadline=600) for _ in range(3))
    assert (totals(url), settled.reserved) == ((0, 30), True)
    settled.note(5)
    released.note("0.12")
    for ending in [start(*call) for call in [(settled.end, "0.31"), (released.end,), (free.end,)] * 3]:
        ending.result()
    settled.end()
    assert (totals(url), states(url)) == ((Decimal("0.43"), 0), ["reconciled", "refunded", "refunded"])
    assert not (settled.lost or released.lost or caplog.records)
    settled.end(9)
    assert totals(url) == (Decimal("0.43"), 0)
    assert "was settled at 0.31, not 9" in caplog.text


def test_a_refusal_or_bad_input_starts_and_ends_nothing(ledger, url):
    with pytest.raises(OverBudget):
        ledger.hold("acme", 101).start(deadline=60)
    for deadline in (0, -1, None, "60"):
        with pytest.raises(InvalidInput, match="deadline"):
            ledger.hold("acme", 1).start(deadline=deadline)
    hold = ledger.hold("acme", 1).start(deadline=60)
    with pytest.raises(InvalidInput, match="actual"):
        hold.end(-1)
    assert states(url) == ["held"]


def test_a_silent_block_ends_by_itself_and_its_late_costs_count(ledger, url, caplog):
    hold = ledger.hold("acme", 10, ttl=None).start(deadline=0.2)
    hold.note(1)
    wait_until(lambda: totals(url) == (1, 0))
    assert "reported nothing for 0.2 s" in caplog.text
    assert not ledger._engine().open_blocks.members
    hold.note(3)
    wait_until(lambda: totals(url) == (3, 0))
    hold.end(2)
    assert (totals(url), hold.lost) == ((2, 0), False)


@pytest.mark.parametrize("report", ["note", "progress", "resize"])
def test_each_report_puts_off_the_deadline(ledger, report):
    hold = ledger.hold("acme", 10).start(deadline=600)
    overdue = time.monotonic() + 600
    assert hold._deadline.cause_to_end(overdue)
    getattr(hold, report)(1)
    assert not hold._deadline.cause_to_end(overdue)


def test_a_block_is_renewed_until_it_is_dropped_and_then_charges_what_it_noted(ledger, url):
    hold = ledger.hold("acme", 10, ttl=1).start(deadline=600)
    wait_for_renewals(url, hold.id)
    hold.note(2)
    cycle = [hold]
    cycle.append(cycle)
    del hold, cycle
    wait_until(lambda: gc.collect() is not None and totals(url) == (2, 0))


def test_an_attached_block_closes_its_hold_only_with_a_cost(ledger, url):
    job = ledger.reserve("acme", 10, ttl=None)
    first = ledger.attach(job.id).start(deadline=600)
    first.note(1)
    first.end()
    assert totals(url) == (1, 9)
    ledger.attach(job.id).start(deadline=600).end(2)
    assert totals(url) == (2, 0)


def test_end_raises_for_no_outage_and_its_cost_is_kept(connect, proxy, url, caplog):
    hold = connect(proxy.url, timeout=1).hold("acme", 10, ttl=None).start(deadline=600)
    cut_off(proxy)
    hold.end(2)
    wait_until(lambda: "goes on sending ledger.settle(" in caplog.text)
    proxy.heal()
    wait_until(lambda: totals(url) == (2, 0))


def test_a_cancelled_end_on_another_event_loop_still_counts(url):
    ledger = AsyncLedger(url)
    early, late = (asyncio.run(ledger.hold("acme", 10, ttl=None).start(deadline=600)) for _ in range(2))

    async def cancel_both():
        with locked(url, "acme"):
            tasks = [asyncio.create_task(late.end(2))]
            await asyncio.sleep(0)
            tasks.append(asyncio.create_task(early.end(1)))
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        await until(lambda: totals(url) == (3, 0))
        await ledger.close()

    asyncio.run(cancel_both())


def test_the_programs_exit_ends_a_started_block_and_a_forked_child_cannot(url):
    source = """
        import logging, warnings
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        hold = Ledger().hold("acme", 10, ttl=None).start(deadline=600)
        hold.note(2)
        if not os.fork():
            try:
                hold.end(5)
            except HoldkeeperError as error:
                sys.exit(print(error))
        os.wait()
    """
    assert "Only the process that started" in run_program(url, source)
    assert (totals(url), states(url)) == ((2, 0), ["refunded"])
