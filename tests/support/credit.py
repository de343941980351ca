"""For tests of credit."""

from datetime import timedelta

from holdkeeper import Ledger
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


def add_grants(url, tenant, count, *, are_spent):
    """Grants of 1, stored as one change, since a call for each would take too long. They have no receipts."""
    sql(
        url,
        """SELECT holdkeeper.save_credit(budget, ROW(
               jsonb_populate_record(account, jsonb_build_object('last_grant', last_grant + %s)), grants, moves), at)
           FROM holdkeeper.budget, holdkeeper.account_of(budget) account, holdkeeper.clock() at, LATERAL (
               SELECT array_agg(holdkeeper.new_grant(account.tenant_id, n, n::text, 1, '{"priority": 2}', at, NULL)),
                      array_agg(holdkeeper.new_move('granted', n, 1, at))
               FROM generate_series(last_grant + 1, last_grant + %s) n) made(grants, moves)
           WHERE budget.tenant_id = %s""",
        count,
        count,
        tenant,
    )
    with Ledger(url) as ledger:
        ledger.adjust(tenant, count if are_spent else 0)
        ledger.grant(tenant, 0)  # at which the grants pay
