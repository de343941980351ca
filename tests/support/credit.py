"""For tests of credit."""

from datetime import timedelta

from holdkeeper.testing import set_clock
from support.books import utc
from support.databases import sql

START = utc("2026-01-01 12:00")
DAY = timedelta(days=1)
MICROSECOND = timedelta(microseconds=1)


def day(number):
    return START + number * DAY


def available_at(ledger, at, tenant="acct"):
    """Moves the clock, and only reads."""
    set_clock(ledger, at)
    return ledger.balance(tenant).available


def parts(ledger, tenant="acct"):
    """Used, expired, taken back and remaining, for each grant's reference."""
    return {
        grant.reference.removeprefix("holdkeeper:"): (grant.used, grant.expired, grant.taken_back, grant.remaining)
        for grant in ledger.grants(tenant)
    }


def moves(url, *kinds, tenant="acct"):
    """The kind, amount and time of each move of these kinds, stored or due."""
    query = """SELECT kind, amount, at FROM (
                   (SELECT * FROM holdkeeper.credit_move WHERE tenant_id = %s ORDER BY at, id)
                   UNION ALL
                   SELECT due.* FROM holdkeeper.budget, holdkeeper.due_moves(budget, holdkeeper.clock()) due
                   WHERE budget.tenant_id = %s) every WHERE kind = ANY (%s)"""
    return sql(url, query, tenant, tenant, list(kinds))


def catch_up(url):
    """As the daemon does. Returns how many budgets had something due."""
    return sql(url, "SELECT holdkeeper.catch_up_credit()")[0][0]
