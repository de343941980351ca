import asyncio
import time
from contextlib import suppress
from decimal import Decimal

import anyio
import pytest
from support import sql, wait_until
from support.clients import locked, totals, until, waiters
from support.holds import states

from holdkeeper import AsyncLedger, Ledger


def run(scenario, url, **options):
    async def main():
        async with AsyncLedger(url, **options) as ledger:
            await ledger.adjust("acme", 0)  # Connected, so that the next call is sent at once.
            await scenario(ledger)

    asyncio.run(main())


async def begin(call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0)
    return task


async def cancel(task):
    """Return once the task has had the cancellation."""
    task.cancel()
    await asyncio.sleep(0)


async def ends_cancelled(task):
    with pytest.raises(asyncio.CancelledError):
        await task


def test_a_reserve_cancelled_in_the_queue_is_never_sent(url, proxy):
    async def scenario(ledger):
        proxy.silence()
        ahead = await begin(ledger.adjust("acme", 1))
        await until(lambda: ledger._database._busy.members)
        task = await begin(ledger.reserve("acme", 10, ttl=None))
        await cancel(task)
        proxy.heal()
        await ends_cancelled(task)
        await ahead

    run(scenario, proxy.url)
    assert states(url) == []


def test_a_reserve_cancelled_on_the_wire_leaves_no_hold_open(url, proxy):
    async def scenario(ledger):
        proxy.silence()
        task = await begin(ledger.reserve("acme", 10, ttl=None))
        await until(lambda: ledger._database._busy.members)
        await cancel(task)
        proxy.heal()
        await ends_cancelled(task)

    run(scenario, proxy.url)
    assert (totals(url), states(url)) == ((0, 0), ["refunded"])
    assert sql(url, "SELECT refund_reason FROM cost_ledger_hold") == [("cancelled",)]


def test_a_reserve_cancelled_while_it_waits_for_a_lock_leaves_no_hold_open(url):
    async def scenario(ledger):
        with locked(url, "acme"):
            task = await begin(ledger.reserve("acme", 10, ttl=None))
            await until(lambda: waiters(url))
            await cancel(task)
        await ends_cancelled(task)

    run(scenario, url)
    assert totals(url) == (0, 0)


def test_a_reserve_cancelled_after_its_commit_leaves_no_hold_open(url):
    async def scenario(ledger):
        task = await begin(ledger.reserve("acme", 10, ttl=None))
        wait_until(lambda: states(url))  # This blocks the loop, so the task has not heard.
        await cancel(task)
        await ends_cancelled(task)

    run(scenario, url)
    assert states(url) == ["refunded"]


def test_a_reserve_cancelled_after_its_reply_was_lost_is_released_when_a_long_outage_ends(url, proxy):
    async def scenario(ledger):
        proxy.refuse()
        lost = proxy.lose_reply('"reserve"')
        task = await begin(ledger.reserve("acme", 10, ttl=None))
        await until(lost.is_set)
        await cancel(task)
        await ends_cancelled(task)  # This takes longer than the ledger's timeout.
        assert states(url) == ["held"]
        proxy.heal()
        await until(lambda: states(url) == ["refunded"])

    run(scenario, proxy.url, timeout=1)


def test_a_cancelled_reserve_is_released_though_a_repeat_of_it_was_answered_too_late(url, proxy):
    async def scenario(ledger):
        proxy.refuse()
        lost = proxy.lose_reply('"reserve"')
        task = await begin(ledger.reserve("acme", 10, ttl=None))
        await until(lost.is_set)
        await cancel(task)
        await ends_cancelled(task)
        batcher = ledger._engine().batcher

        def send_late(lane, batch, send=batcher._send):
            del batcher._send
            wait_until(lambda: batch[0].is_done)
            proxy.heal()
            send(lane, batch)

        batcher._send = send_late
        await until(lambda: states(url) == ["refunded"])

    run(scenario, proxy.url, timeout=1)


@pytest.mark.parametrize("other_is_first", [True, False])
def test_a_cancelled_reserve_leaves_a_hold_that_another_caller_has_been_given(url, other_is_first):
    async def scenario(ledger):
        with Ledger(url) as other:
            if other_is_first:
                other.reserve("acme", 10, ttl=None, reference="job:1")
            before = sql(url, "SELECT version FROM cost_ledger_hold")
            task = await begin(ledger.reserve("acme", 10, ttl=None, reference="job:1"))
            wait_until(lambda: sql(url, "SELECT version FROM cost_ledger_hold") != before)
            if not other_is_first:
                assert other.reserve("acme", 10, ttl=None, reference="job:1").replayed
        await cancel(task)
        await ends_cancelled(task)

    run(scenario, url)
    assert states(url) == ["held"]


def test_a_cancelled_settle_is_recorded(url):
    async def scenario(ledger):
        hold = await ledger.reserve("acme", 10, ttl=None)
        with locked(url, "acme"):
            task = await begin(ledger.settle(hold.id, 7))
            await cancel(task)
            await ends_cancelled(task)

    run(scenario, url)
    assert totals(url) == (7, 0)


def test_a_cancelled_settle_that_fails_is_logged(url, caplog):
    async def scenario(ledger):
        hold = await ledger.reserve("acme", 10, ttl=None)
        with locked(url, "acme"):
            await cancel(await begin(ledger.settle(hold.id, "7.25")))
            await until(lambda: "7.25" in caplog.text)

    run(scenario, url, timeout=1)


def test_a_cancelled_set_budget_is_not_retried_over_a_later_one(url, proxy):
    async def scenario(ledger):
        proxy.refuse()
        proxy.drop_connections()
        before = proxy.accepted
        task = await begin(ledger.set_budget("acme", cap=5))
        await until(lambda: proxy.accepted > before)
        await cancel(task)
        with Ledger(url) as other:
            other.set_budget("acme", cap=7)
        proxy.heal()

    run(scenario, proxy.url)
    assert sql(url, "SELECT cap FROM holdkeeper.balance('acme')") == [(7,)]


async def stream(ledger, noted):
    async with ledger.hold("acme", 10) as hold:
        hold.note("1.50")
        noted.set()
        await asyncio.Event().wait()


def test_the_exit_survives_one_cancellation_after_another(url):
    async def scenario(ledger):
        task = await begin(stream(ledger, noted := asyncio.Event()))
        await noted.wait()
        with locked(url, "acme"):
            for _ in range(3):
                await cancel(task)
                await until(lambda: waiters(url))
            assert not task.done()
        await ends_cancelled(task)
        assert totals(url) == (Decimal("1.5"), 0)

    run(scenario, url)


def test_the_exit_survives_an_anyio_scope(url):
    async def scenario(ledger):
        async with anyio.create_task_group() as group:
            group.start_soon(stream, ledger, noted := asyncio.Event())
            await noted.wait()
            group.cancel_scope.cancel()
        assert totals(url) == (Decimal("1.5"), 0)

    run(scenario, url)


def test_the_exit_survives_asyncio_run_shutting_down(url):
    ledger, kept = AsyncLedger(url), []

    async def chunks():
        async with ledger.hold("acme", 10) as hold:
            hold.note(2)
            yield

    async def main():
        kept.extend([await begin(stream(ledger, noted := asyncio.Event())), chunks()])
        await noted.wait()
        await anext(kept[1])

    asyncio.run(main())
    assert totals(url) == (Decimal("3.5"), 0)
    asyncio.run(ledger.close())


@pytest.mark.parametrize("block_fails", [True, False])
def test_a_cancellation_during_the_exit_arrives_after_the_blocks_own_exception(url, block_fails):
    caught = []

    async def scenario(ledger):
        async def work():
            try:
                async with ledger.hold("acme", 10) as hold:
                    hold.note(1)
                    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
                    if block_fails:
                        raise KeyError
            except KeyError as error:
                caught.append(error)
            await asyncio.sleep(20)

        await ends_cancelled(await begin(work()))

    run(scenario, url)
    assert (len(caught), totals(url)) == (block_fails, (1, 0))


def test_a_timeout_during_the_exit_hides_no_exception_and_cancels_nothing_later(url):
    async def scenario(ledger):
        with pytest.raises(KeyError):
            async with asyncio.timeout(None) as timeout, ledger.hold("acme", 10):
                timeout.reschedule(0)
                raise KeyError
        with pytest.raises(KeyError), anyio.CancelScope() as scope:
            async with ledger.hold("acme", 10):
                scope.cancel()
                raise KeyError
        assert (await ledger.balance("acme")).held == 0

    run(scenario, url)


def test_a_cancelled_close_still_waits_for_the_calls_in_flight(url):
    async def scenario(ledger):
        hold = await ledger.reserve("acme", 10, ttl=None)
        with locked(url, "acme"):
            await cancel(await begin(ledger.settle(hold.id, 7)))
            await cancel(closing := await begin(ledger.close()))
            await until(lambda: waiters(url))
            assert not closing.done()
        with suppress(asyncio.CancelledError):
            await closing
        assert totals(url) == (7, 0)

    run(scenario, url)


def test_a_block_whose_loop_was_slow_to_enter_it_renews_at_once(url):
    async def scenario(ledger):
        entering = await begin(ledger.hold("acme", 10, ttl=9).__aenter__())
        time.sleep(3)  # A third of the lease.
        hold = await entering
        wait_until(lambda: sql(url, "SELECT FROM cost_ledger_hold WHERE version > 0"), timeout=2.5)
        await hold.__aexit__(KeyError, KeyError(), None)

    run(scenario, url)
