"""A newer schema may answer with a status that this release has never heard of. That is never a success."""

import psycopg
import pytest
from support import sql, wait_until
from support.clients import answering, totals, wait_for_renewals

from holdkeeper import Ledger, SchemaError

FROZEN = """
    RETURN (SELECT json_agg('{"status": "frozen", "message": "It is frozen."}'::json)
            FROM json_array_elements(batch))"""


def unknown():
    return pytest.raises(SchemaError, match="'frozen', which this release does not know; upgrade")


def test_every_call_raises_and_a_cost_is_kept(ledger, url):
    hold = ledger.reserve("acme", 10, ttl=60)
    calls = [
        lambda: ledger.reserve("acme", 1, ttl=60),
        lambda: ledger.hold("acme", 1).__enter__(),
        lambda: ledger.attach(hold.id).__enter__(),
        lambda: ledger.heartbeat(hold.id),
        lambda: ledger.resize(hold.id, 20),
        lambda: ledger.release(hold.id),
        lambda: ledger.refund(hold.id),
        lambda: ledger.grant("acme", 1),
        lambda: ledger.adjust("acme", 1, reference="fee"),
        lambda: ledger.progress(hold.id, 1),
        lambda: ledger.settle(hold.id, 2),
    ]
    with answering(url, FROZEN):
        for call in calls:
            with unknown():
                call()
    wait_until(lambda: totals(url) == (3, 0))


def test_a_call_in_the_callers_transaction_raises(url):
    with answering(url, FROZEN), Ledger(url) as ledger, psycopg.connect(url) as connection, unknown():
        ledger.using(connection).reserve("acme", 1, ttl=60)


def test_balance_raises(ledger, url):
    sql(
        url,
        """ALTER FUNCTION holdkeeper.balance_of RENAME TO real_balance;
           CREATE FUNCTION holdkeeper.balance_of(tenant text) RETURNS json
           LANGUAGE sql AS $$ SELECT holdkeeper.refusal('frozen', NULL) $$""",
    )
    with unknown():
        ledger.balance("acme")


def test_a_block_counts_neither_a_renewal_nor_a_note_as_confirmed(ledger, url, caplog):
    with ledger.hold("acme", 10, ttl=1) as hold:
        with answering(url, FROZEN):
            hold.note(2)
            wait_until(lambda: hold.lapsed and "was not renewed" in caplog.text and "goes on sending" in caplog.text)
        wait_for_renewals(url, hold.id)
        wait_until(lambda: totals(url) == (2, 8))
        assert not hold.lost
