"""An attempt that the network holds back can reach the database after its own retry was answered."""

import time

import pytest
from support import Proxy, sql, wait_until
from support.databases import with_ports

from holdkeeper import Conflict, Ledger, OverBudget


@pytest.mark.parametrize("op", ["reserve", "resize", "refund"])
def test_a_call_that_was_refused_is_not_applied_by_its_own_earlier_attempt(url, op):
    with Proxy(url) as slow, Proxy(url) as other, Ledger(url) as direct:
        direct.set_budget("acme", cap=1)
        hold = direct.reserve("acme", 1, ttl=None)
        direct.progress(hold.id, 1)
        with Ledger(f"{with_ports(url, slow.port, other.port)}?application_name=delayed", timeout=4) as ledger:
            ledger.heartbeat(hold.id)
            [(backend,)] = sql(
                url,
                "SELECT pid FROM pg_stat_activity WHERE application_name = 'delayed' AND datname = current_database()",
            )
            slow.silence()
            slow.refuse()
            with pytest.raises((OverBudget, Conflict)):
                {
                    "reserve": lambda: ledger.reserve("acme", 5, ttl=None),
                    "resize": lambda: ledger.resize(hold.id, 5),
                    "refund": lambda: ledger.refund(hold.id),
                }[op]()

            direct.set_budget("acme", cap=100)  # now it would be granted
            if op == "refund":
                direct.release(hold.id)
            slow.heal()
            wait_until(lambda: not sql(url, "SELECT 1 FROM pg_stat_activity WHERE pid = %s", backend))
        balance = direct.balance("acme")
    assert (balance.held, balance.spent) == (0, 1)


def test_no_refusal_is_final_while_an_unanswered_attempt_could_still_apply(url):
    with Proxy(url) as proxy, Ledger(proxy.url, timeout=6) as ledger:
        ledger.set_budget("acme", cap=1)
        lost, started = proxy.lose_reply('"reserve"'), time.monotonic()
        with pytest.raises(OverBudget):
            ledger.reserve("acme", 5, ttl=None)
        assert lost.is_set()
        assert time.monotonic() - started >= 3  # an attempt has half the timeout
