import asyncio
import socket
import time
from contextlib import suppress
from decimal import Decimal

import anyio
import pytest
from support import Proxy, sql, wait_until
from support.clients import locked, outage_is_over, totals, until, waiters
from support.databases import with_ports
from support.holds import states

from holdkeeper import AsyncLedger, Ledger, Unavailable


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
        await until(lambda: ledger._database.pool.lent)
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
        await until(lambda: ledger._database.pool.lent)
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


def test_a_cancelled_reserve_is_released_though_its_withdrawal_loses_a_reply_too(url, proxy):
    async def scenario(ledger):
        task = await begin(ledger.reserve("acme", 10, ttl=None))
        wait_until(lambda: states(url))
        lost = proxy.lose_reply('"withdraw"')
        await cancel(task)
        await ends_cancelled(task)
        await until(lost.is_set)

    run(scenario, proxy.url)
    assert (totals(url), states(url)) == ((0, 0), ["refunded"])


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


async def take(ledger, way):
    """Use the reference "r", and settle at 1."""
    if way == "reserve":
        hold = await ledger.reserve("acme", 10, ttl=None, reference="r")
        assert not hold.replayed
        await ledger.settle(hold.id, 1)
    else:
        async with ledger.hold("acme", 10, ttl=None, reference="r") as hold:
            await hold.settle(1)


both_ways = pytest.mark.parametrize("way", ["reserve", "hold"])


@both_ways
@pytest.mark.parametrize("when", ["at once", "once it has heard", "once it has ended"])
def test_the_repeat_of_a_cancelled_reserve_takes_a_fresh_hold(url, way, when):
    async def scenario(ledger):
        task = await begin(take(ledger, way))
        wait_until(lambda: states(url))
        task.cancel()
        if when == "once it has heard":
            await asyncio.sleep(0)
        elif when == "once it has ended":
            await ends_cancelled(task)
        await take(ledger, way)
        await ends_cancelled(task)

    run(scenario, url)
    assert (totals(url), states(url)) == ((1, 0), ["refunded", "reconciled"])


@both_ways
def test_a_repeat_during_an_outage_takes_a_fresh_hold_when_it_ends(url, proxy, way):
    async def scenario(ledger):
        proxy.refuse()
        lost = proxy.lose_reply('"reserve"')
        task = await begin(take(ledger, way))
        await until(lost.is_set)
        await cancel(task)
        with pytest.raises(Unavailable) as raised:
            await take(ledger, way)
        assert (raised.value.operation, raised.value.reference) == (way, "r")
        repeat = await begin(take(ledger, way))
        proxy.heal()
        await repeat
        await ends_cancelled(task)

    run(scenario, proxy.url, timeout=2)
    assert (totals(url), states(url)) == ((1, 0), ["refunded", "reconciled"])


@both_ways
def test_a_cancelled_attempt_that_the_network_delivers_after_its_withdrawal_is_withdrawn_too(url, way):
    with Proxy(url) as slow, Proxy(url) as other:

        async def scenario(ledger):
            slow.silence()
            slow.refuse()
            task = await begin(take(ledger, way))
            await until(lambda: ledger._database.pool.lent)
            [session] = ledger._database.pool.lent
            await until(lambda: session.connection.info.transaction_status.name == "ACTIVE")
            await cancel(task)
            session.socket.shutdown(socket.SHUT_RDWR)  # The client sees the connection break; its bytes live on.
            await until(withdrawn.is_set)
            slow.heal()
            await until(lambda: states(url))
            await take(ledger, way)
            await ends_cancelled(task)

        withdrawn = other.lose_reply('"withdraw"')
        run(scenario, with_ports(url, slow.port, other.port))
    assert (totals(url), states(url)) == ((1, 0), ["refunded", "reconciled"])


def test_cancelling_the_repeat_of_a_block_withdraws_the_hold_of_its_first_attempt(url, proxy):
    async def scenario(ledger):
        proxy.refuse()
        proxy.lose_reply('"reserve"')
        with pytest.raises(Unavailable):
            await take(ledger, "hold")
        await cancel(task := await begin(take(ledger, "hold")))
        await ends_cancelled(task)
        proxy.heal()
        await until(lambda: outage_is_over(ledger))
        await take(ledger, "hold")

    run(scenario, proxy.url, timeout=1.5)
    assert (totals(url), states(url)) == ((1, 0), ["refunded", "reconciled"])


def test_a_cancelled_settle_is_recorded(url):
    async def scenario(ledger):
        hold = await ledger.reserve("acme", 10, ttl=None)
        with locked(url, "acme"):
            task = await begin(ledger.settle(hold.id, 7))
            await cancel(task)
            await ends_cancelled(task)

    run(scenario, url)
    assert totals(url) == (7, 0)


def test_a_cancelled_settle_that_outlasts_its_timeout_is_logged_and_recorded(url, caplog):
    async def scenario(ledger):
        hold = await ledger.reserve("acme", 10, ttl=None)
        with locked(url, "acme"):
            await cancel(await begin(ledger.settle(hold.id, "7.25")))
            await until(lambda: "7.25" in caplog.text)
        await until(lambda: totals(url) == (Decimal("7.25"), 0))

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
