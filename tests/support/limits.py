"""Reading what limits leave behind, and syncing many at once."""

import json
from uuid import uuid4

from holdkeeper.db.connection import Database
from support.databases import sql


def events(url, *fields):
    """Each event's type and tenant, and the named fields of its data."""
    rows = sql(url, "SELECT type, tenant_id, data FROM holdkeeper.event ORDER BY seq")
    return [(kind, tenant, *(data.get(field) for field in fields)) for kind, tenant, data in rows]


def refusals(url):
    """(refused, observed) for each tenant and day."""
    return {(tenant, str(day)): counts for tenant, day, *counts in sql(url, "SELECT * FROM holdkeeper.refusals")}


def sync(url, **plan):
    with Database(url, timeout=120) as database:
        return sync_through(database, **plan)


def sync_through(database, **plan):
    """Sends the plan until it is no longer busy, and returns the answer."""
    batch = json.dumps([{"op": "sync", "reference": uuid4().hex, **plan}], default=str)
    answer = {"status": "busy"}
    while answer["status"] == "busy":
        [answer] = database.submit("settings", batch, answer.get("message"))
    return answer


def add_followers(url, first, last):
    """Copies of user:0's row, since using each would take a minute."""
    sql(
        url,
        """INSERT INTO holdkeeper.budget
           SELECT (jsonb_populate_record(budget, jsonb_build_object('tenant_id', 'user:' || n))).*
           FROM holdkeeper.budget, generate_series(%s::integer, %s) n WHERE tenant_id = 'user:0'""",
        first,
        last,
    )
